"""New weights over NCCL, by vLLM's weight-transfer routes. The first process sends to all of the server's workers."""

from __future__ import annotations

import base64
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from functools import partial
from typing import Any

import torch
from torch import Tensor

from preftune.core import world
from preftune.core.errors import InputError, first_line
from preftune.models.precision import dtype_name
from preftune.sampling.client import Client, ServerError
from preftune.sampling.nccl import Communicator
from preftune.sampling.served_weights import blocks_of
from preftune.scoring.engine import Engine

_JOIN = "/init_weight_transfer_engine"
_SECONDS_TO_LEAVE = 10
_WHAT_WORKS = (
    "It takes vLLM 0.30 or newer on GPUs of its own, started with VLLM_SERVER_DEV_MODE=1 and "
    """--weight-transfer-config '{"backend": "nccl"}'. Or remove sample.weight_transfer."""
)


class Broadcaster:
    """Sends new weights to a vLLM server over NCCL."""

    def __init__(self, client: Client, device: torch.device, adapted: bool) -> None:
        if adapted:
            raise InputError("sample.weight_transfer: vLLM takes an adapter from its file alone. Remove that key.")
        self._client, self._communicator, self._has_joined = client, Communicator(device), False
        if _JOIN not in client.routes:
            raise InputError(f"{client.name} takes no weights over NCCL. {_WHAT_WORKS}")

    def close(self) -> None:
        """Leave the NCCL group."""
        self._has_joined = False
        wait([_started(self._communicator.abort)], _SECONDS_TO_LEAVE)

    def begin(self) -> None:
        """Join the server's NCCL group if need be, and start an update."""
        if not self._has_joined:
            workers = self._client.optional(f"{self._client.root}/get_world_size").get("world_size")
            if not isinstance(workers, int):
                raise ServerError(f"{self._client.name} does not say how many workers it has. {_WHAT_WORKS}")
            unique_id, size = self._communicator.unique_id(), 1 + workers
            group = {"nccl_unique_id_b64": base64.b64encode(unique_id).decode(), "rank_offset": 1, "world_size": size}
            join = partial(self._communicator.join, unique_id, 0, size)
            self._post(_JOIN, {"init_info": group | {"packed": False}}, join)
            self._has_joined = True
        self._post("/start_weight_update", {})

    def send(self, block: dict[str, Tensor]) -> None:
        """Send some of an update's weights, by name."""
        tensors = list(block.values())
        described = {
            "names": list(block),
            "dtype_names": [dtype_name(tensor.dtype) for tensor in tensors],
            "shapes": [list(tensor.shape) for tensor in tensors],
        }
        self._post("/update_weights", {"update_info": described}, partial(self._communicator.broadcast, tensors))

    def finish(self) -> None:
        """End the update, after which the server samples from the new weights."""
        self._post("/finish_weight_update", {})

    def _post(self, route: str, body: dict[str, Any], meanwhile: Callable[[], None] = lambda: None) -> None:
        """Post to the server while `meanwhile` runs our side of the collective, with a time limit on both."""
        client, seconds = self._client, self._client.settings.timeout
        # Asked again, the workers would wait for a collective that we do not repeat.
        sides = [_started(partial(client.post, client.root + route, body, str, retries=False)), _started(meanwhile)]
        done, waiting = wait(sides, seconds, FIRST_EXCEPTION)
        failure = next((error for side in sides if side in done and (error := side.exception())), None)
        if failure or waiting:
            self.close()
            why = first_line(failure).rstrip(".") if failure else f"it took over {seconds:g} seconds (sample.timeout)"
            raise ServerError(
                f"Sending weights over NCCL failed at {route}: {why}. Start the server again, and add --resume.\n"
                + _WHAT_WORKS
            )


def broadcast(engine: Engine, broadcasters: Sequence[Broadcaster]) -> None:
    """Send the engine's weights through the first process's broadcasters. Every process must call it."""

    def call_each(method: Callable[..., object], *arguments: Any) -> None:
        world.on_main(lambda: [method(broadcaster, *arguments) for broadcaster in broadcasters])

    call_each(Broadcaster.begin)
    for block in blocks_of(engine):
        call_each(Broadcaster.send, block)
    call_each(Broadcaster.finish)


def _started(work: Callable[[], object]) -> Future[object]:
    """Run `work` in a daemon thread. Python would wait for a pool's stuck thread before it exits."""
    future: Future[object] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="preftune-nccl", daemon=True).start()
    return future

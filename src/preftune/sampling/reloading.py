"""Having a server sample from new weights, and checking that it does."""

from __future__ import annotations

import secrets
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from preftune.core import world
from preftune.core.errors import InputError
from preftune.core.types import Answer, Example, Needs
from preftune.data.tokenization.tokenizer import BatchTokenizer
from preftune.models.rounding import Rounding
from preftune.sampling.broadcasting import Broadcaster, broadcast
from preftune.sampling.client import ServerError
from preftune.sampling.protocols import Protocol
from preftune.sampling.sampler import Weights
from preftune.sampling.served_weights import add_tied_weights, tied_names
from preftune.sampling.staleness import Reading, StalenessCheck
from preftune.scoring.engine import Engine

_NEW_ADAPTER, _VLLM_CALL, _SGLANG_CALL = "/v1/load_lora_adapter", "/collective_rpc", "/update_weights_from_disk"
_WHAT_WORKS = (
    "vLLM needs VLLM_SERVER_DEV_MODE=1 for full tuning. For LoRA it needs VLLM_ALLOW_RUNTIME_LORA_UPDATING=True, "
    "--enable-lora and a --max-lora-rank of lora.rank or more, and takes neither DoRA nor lora.also_train. "
    "SGLang, and `transformers serve` started without a model, take full tuning. Or remove sample.server."
)
_PROBE = "Could you tell me what 17 times 3 is?\nCertainly! Here is the answer: 17 times 3 is 51. I hope that helps."
_FLUSH_TRIES = 20


class _Loaded(NamedTuple):
    version: object
    folder: Path | None  # None where they went over NCCL
    name: str  # under which the server has it


class Export(NamedTuple):
    """An engine's weights, ready for servers to load."""

    folder: Path | None  # None where they went over NCCL
    probe_logps: list[float]  # which a server must repeat
    half_precision: bool


def probe_ids(tokenizer: Any) -> list[int]:
    """Return the tokens on which a server's log-probabilities are compared with the trainer's."""
    batch = BatchTokenizer(tokenizer)
    return batch.start + batch.encode([_PROBE])[0]


def export_weights(engine: Engine, folder: Path | None, probe: list[int], needs_tied: Callable[[], bool]) -> Export:
    """Save the engine's weights in `folder`, if there is one, and score the probe. Every process must call it.

    The folder needs a new name each time, since servers cache by name and would not notice new weights under an old
    one. `needs_tied` says whether the server must find a tied weight under each of its names.
    """
    dtype = engine.spec.precision.compute
    if folder is not None:
        try:
            engine.save(folder, Rounding(dtype, forward=dtype))
            if not engine.spec.adapted and tied_names(engine) and world.on_main(needs_tied):
                add_tied_weights(engine, folder)
        except OSError as error:
            raise ServerError(f"Cannot write the server's weights to {folder}: {error}. Make room.") from None
    ids = np.array(probe, np.int32)
    (scored,) = engine.score([Example(ids[:1], (Answer(ids[1:]),))], Needs())
    assert scored.token_logps is not None
    return Export(folder, scored.token_logps.tolist(), dtype.itemsize < 4)


class Reloader:
    """Gives a server the newest weights, and checks that it really uses them."""

    def __init__(
        self,
        protocol: Protocol,
        model: str,
        adapted: bool,
        own_folder: Path,
        broadcaster: Broadcaster | None,
        advice: str = _WHAT_WORKS,
    ) -> None:
        """Set up reloading for a server that was started with `model`, or refuse one that cannot take new weights.

        Without a `broadcaster`, weights go through `own_folder`, which the server must see under the same path.
        """
        self._broadcaster, self._advice = broadcaster, advice
        self._protocol, self._client, self._model = protocol, protocol.client, model
        self._adapted, self._own_folder, routes = adapted, own_folder, protocol.client.routes
        takes_all = self._client.kind == "transformers" or not routes.isdisjoint((_VLLM_CALL, _SGLANG_CALL))
        if not broadcaster and not (_NEW_ADAPTER in routes if adapted else takes_all):
            what = "a new adapter" if adapted else "new weights"
            raise InputError(f"{self._client.name} has no known way to load {what}. {advice}")
        self._probe = probe_ids(protocol.batch.tokenizer)
        self._loaded: _Loaded | None = None
        self._check: StalenessCheck | None = None  # in the main process, which alone asks the server

    def serve(self, weights: Weights) -> str:
        """Have the server load `weights` unless it has them, and return its name for them. Every process calls this."""
        if self._loaded is not None and self._loaded.version == weights.version:
            return self._loaded.name
        folder = None
        assert weights.engine is not None
        with weights.engine() as engine:
            if self._broadcaster:
                self._loaded = None
                broadcast(engine, [self._broadcaster])
            else:
                folder = self._own_folder / world.on_main(lambda: secrets.token_hex(8))
            export = export_weights(engine, folder, self._probe, lambda: self._copies_tied_head)
        last, self._loaded = self._loaded, None
        self._loaded = world.on_main(lambda: self._take_on(weights.version, export, last))
        return self._loaded.name

    def take_on(self, version: object, export: Export) -> str:
        """Have the server load exported weights, check that it uses them, and return its name for them."""
        last, self._loaded = self._loaded, None
        self._loaded = self._take_on(version, export, last)
        return self._loaded.name

    def holds(self) -> bool:
        """Return whether the server still has the weights that were loaded, which it has not after a restart."""
        assert self._loaded is not None
        if self._adapted and self._loaded.name not in self._client.models():
            return False
        if self._check is None:
            return True
        theirs = self._protocol.prompt_logps(self._loaded.name, self._probe)
        return theirs is None or self._check.still_holds(theirs)

    def restore(self) -> None:
        """Load the last weights again after the server lost them, or raise `ServerError` if they are gone."""
        assert self._loaded is not None
        if self._loaded.folder is None:  # and the engine may have moved on, or be needed by the other processes
            raise ServerError(f"{self._client.name} lost the weights, as after a restart. Add --resume to go on.")
        self._client.warn_once("lost the weights, as after a restart. They are loaded again, and asked again.")
        self._load(self._loaded.folder)

    def close(self) -> None:
        """Unload the adapter from the server, and delete the exported weights."""
        with suppress(InputError, ServerError):
            self._unload(self._loaded)
        shutil.rmtree(self._own_folder, ignore_errors=True)
        if self._broadcaster:
            self._broadcaster.close()

    @cached_property
    def _copies_tied_head(self) -> bool:
        """Return whether the server is vLLM on a CPU, which renews a tied head only if the files name it."""
        client = self._client
        return client.kind == "vllm" and "device_config=cpu" in str(client.optional(f"{client.root}/server_info"))

    def _replace_files(self, folder: Path, last: _Loaded | None) -> str:
        self._unload(last)
        for other in set(self._own_folder.iterdir()) - {folder}:
            shutil.rmtree(other, ignore_errors=True)
        if self._client.kind == "transformers":
            self._protocol.batch.tokenizer.save_pretrained(folder)
        try:
            return self._load(folder)
        except (InputError, ServerError) as error:
            raise type(error)(f"{error}\nIt must be able to read {self._own_folder}. {self._advice}") from None

    def _take_on(self, version: object, export: Export, last: _Loaded | None) -> _Loaded:
        name, (folder, ours, half_precision) = self._model, export
        if folder is None:
            self._flush_prefix_cache()
        else:
            name = self._replace_files(folder, last)
        if (theirs := self._protocol.prompt_logps(name, self._probe)) is None:  # it cannot say
            problem = None
        elif self._check is None:
            self._check = StalenessCheck(Reading(ours, theirs), half_precision)
            problem = self._check.problem_at_start()
        else:
            problem = self._check.problem_after_update(Reading(ours, theirs))
        if problem:
            fix = f"Check that it was started with the same model{', and can read the files' if folder else ''}."
            raise ServerError(
                f"{self._client.name} accepted the new weights, and does not use them: "
                f"its log-probabilities {problem}. {fix}"
            )
        return _Loaded(version, folder, name)

    def _load(self, folder: Path) -> str:
        client, path = self._client, str(folder)
        if self._adapted:
            if folder.name not in client.models():
                client.post(client.root + _NEW_ADAPTER, {"lora_name": folder.name, "lora_path": path}, str)
            return folder.name
        if client.kind == "transformers":  # it loads whichever folder a request names
            client.choice("/completions", {"model": path, "prompt": "Hi", "max_tokens": 1})
            return path
        if _SGLANG_CALL in client.routes:
            self._confirmed(client.post(client.root + _SGLANG_CALL, {"model_path": path, "flush_cache": True}), path)
            return self._model
        client.post(client.root + _VLLM_CALL, {"method": "reload_weights", "kwargs": {"weights_path": path}}, str)
        self._flush_prefix_cache()
        return self._model

    def _flush_prefix_cache(self) -> None:
        client = self._client
        for _ in range(_FLUSH_TRIES):  # it fails while a request still holds a block
            if "false" not in client.post(f"{client.root}/reset_prefix_cache", {}, str):
                return
            time.sleep(0.25)
        raise ServerError(f"{client.name} cannot empty its prefix cache. Stop whatever else is using it.")

    def _confirmed(self, reply: object, path: str) -> None:
        if not (isinstance(reply, dict) and reply.get("success") is True):
            raise ServerError(f"{self._client.name} did not load {path}: {self._client.quoted(reply)}.")

    def _unload(self, loaded: _Loaded | None) -> None:
        if loaded and self._adapted and loaded.name in self._client.models():
            self._client.post(f"{self._client.root}/v1/unload_lora_adapter", {"lora_name": loaded.name}, str)

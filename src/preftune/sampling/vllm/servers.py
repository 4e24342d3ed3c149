"""A run's vLLM servers together: they start at their first use, take new weights, sleep and wake."""

from __future__ import annotations

import secrets
import shutil
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch

from preftune.core import world
from preftune.core.console import log
from preftune.core.errors import InputError
from preftune.models.device import free_memory, has_bf16
from preftune.models.precision import Precision, dtype_name
from preftune.models.rounding import Rounding
from preftune.models.source import ModelSource
from preftune.sampling.broadcasting import Broadcaster, broadcast
from preftune.sampling.client import ServerError
from preftune.sampling.config import SampleConfig
from preftune.sampling.protocols import Protocol, protocol_of
from preftune.sampling.reloading import Export, Reloader, export_weights, probe_ids
from preftune.sampling.sampler import Weights
from preftune.sampling.vllm.command import MODEL_NAME, arguments, model_flags, served_dtype, server_variables
from preftune.sampling.vllm.placement import Placement, memory_share, resident_bytes
from preftune.sampling.vllm.process import ProcessClient, ServerProcess

_LEAST_SHARE = 0.05  # of a GPU's memory


class Server(NamedTuple):
    """One running server of this process."""

    protocol: Protocol
    reloader: Reloader | None
    broadcaster: Broadcaster | None


@dataclass(eq=False)
class Servers:
    """All of a run's servers, of which this process runs `own`. Every process must call `serve`."""

    settings: SampleConfig
    command: list[str]
    placements: list[Placement]
    rank: int  # this process's
    source: ModelSource
    tokenizer: Any
    stops: Collection[int]
    device: torch.device  # the trainer's
    adapted: bool
    takes_weights: bool  # if not, they serve the source's files as they are, and no model is loaded here
    folder: Path  # for the files that the servers read. It is deleted at the end
    log_file: Path  # the first server's
    reason: str  # why vLLM samples, for the log
    resident: int | None = None  # the bytes that the trainer holds between steps, where a plan has counted them
    own: list[Server] = field(default_factory=list)
    model: str = MODEL_NAME  # the name under which they serve the latest weights
    max_length: int | None = None  # of a prompt with its answer
    has_started: bool = False
    has_failed: bool = False  # to start, where another sampler may take over
    _processes: list[ServerProcess] = field(default_factory=list)
    _version: object = field(default_factory=object)
    _asleep: bool = False

    @property
    def sleeps(self) -> bool:
        """Return whether the servers share the trainer's GPUs, and so must free them for each step."""
        return self.takes_weights and not self.settings.vllm.devices

    def serve(self, weights: Weights, must_stop: Callable[[], object]) -> None:
        """Make sure that the servers are running, awake and holding `weights`."""
        export = None
        try:
            if self.takes_weights and weights.version != self._version:
                self._version, export = object(), self._export(weights, must_stop)
            self._start(export, must_stop)
            self._wake()
            if export is not None:
                names = world.on_each(lambda _: self._each(lambda one: _take_on(one, weights.version, export)))
                self._version, self.model = weights.version, names[0][0]
        except BaseException:
            if not self.has_started:
                self.close()
            raise
        self.has_started = True

    def sleep(self) -> None:
        """Have this process's servers move their weights to the CPU and drop their caches."""
        if self.sleeps and not self._asleep:
            self._asleep = True
            self._each(lambda one: _post(one, "/sleep?level=1"))

    def close(self) -> None:
        """Stop this process's servers and delete their files. It waits for no other process."""
        for broadcaster in filter(None, (one.broadcaster for one in self.own)):
            broadcaster.close()
        for process in self._processes:
            process.stop()
        if self.rank == 0:
            shutil.rmtree(self.folder, ignore_errors=True)
        self.own, self._processes, self._version = [], [], object()
        self.max_length, self.has_started, self._asleep = None, False, False

    def _wake(self) -> None:
        if self._asleep:
            if self.device.type == "cuda":
                torch.cuda.empty_cache()
            world.all_gather(None)  # a server may span the GPUs of several processes, which must all have made space
            self._asleep = False
            world.on_each(lambda _: self._each(lambda one: _post(one, "/wake_up")))

    def _each(self, work: Callable[[Server], Any]) -> list[Any]:
        with ThreadPoolExecutor(max(len(self.own), 1)) as pool:
            return list(pool.map(work, self.own))

    def _export(self, weights: Weights, must_stop: Callable[[], object]) -> Export:
        assert weights.engine is not None
        with weights.engine() as engine:
            if self.resident is None:
                self.resident = resident_bytes(engine) if engine.spec.trains else 0
            if self.source.base is None and not self.has_started:
                dtype = engine.spec.precision.compute
                engine.save(self.folder / "start", Rounding(dtype, forward=dtype))
            folder = None
            if self.settings.weight_transfer == "nccl":
                self._start(None, must_stop)
                broadcast(engine, [one.broadcaster for one in self.own if one.broadcaster])
            else:
                folder = self.folder / "weights" / world.on_main(lambda: secrets.token_hex(8))
            return export_weights(engine, folder, probe_ids(self.tokenizer), lambda: self.device.type == "cpu")

    def _start(self, export: Export | None, must_stop: Callable[[], object]) -> None:
        if self.max_length is not None:
            return
        flags = self._flags(export.folder if export and self.adapted else None)
        files = self.tokenizer, self.source.config  # vLLM reads the model's type beside the tokenizer
        world.on_main(lambda: [one.save_pretrained(flags["--tokenizer"]) for one in files], share=False)
        count, where = (
            len(self.placements),
            "GPUs of its own" if self.settings.vllm.devices else "the trainer's devices",
        )
        log.info(
            f"Sampling with vLLM, since {self.reason}. Starting {count} server{'s' if count > 1 else ''} on {where}. "
            f"The log is {self.log_file}."
        )
        try:
            self.max_length = min(world.on_each(lambda _: self._start_own(flags, must_stop)))
        except ServerError as error:
            fixes = "Flags for vLLM go in sample.vllm.args, and sample.engine=builtin samples without it."
            if share := flags.get("--gpu-memory-utilization"):
                fixes += (
                    f" The trainer leaves {share:.0%} of a GPU's memory; sample.vllm.devices gives vLLM whole GPUs."
                )
            raise ServerError(f"{error}\n{fixes}") from None

    def _flags(self, adapter: Path | None) -> dict[str, Any]:
        compute = Precision.of(self.source.settings, has_bf16=has_bf16(self.device)).compute
        if (dtype := served_dtype(compute, self.device, self.adapted)) != compute:
            log.info(f"vLLM takes an adapter only in 16 bits, so it samples in {dtype_name(dtype)}.")
        flags = model_flags(self.source, dtype, self.folder / "tokenizer", adapter)
        if self.settings.weight_transfer == "nccl":
            flags["--weight-transfer-config"] = '{"backend": "nccl"}'
        if self.placements[0].gpus:  # by default, it refuses to start unless its cache holds the model's whole context
            flags["--max-model-len"] = "auto"
        if self.device.type == "cuda" and not self.settings.vllm.devices:
            flags["--enable-sleep-mode"], share = self.sleeps, memory_share(self.device, self.resident or 0)
            if "--gpu-memory-utilization" not in self.settings.vllm.flags:
                if share < _LEAST_SHARE:
                    raise ServerError(
                        "The trainer leaves no memory for vLLM on its GPU. Set sample.vllm.devices to other GPUs, "
                        "or set sample.engine=builtin."
                    )
                flags["--gpu-memory-utilization"] = share
        return flags

    def _start_own(self, flags: dict[str, Any], must_stop: Callable[[], object]) -> int:
        """Start this process's servers side by side, and return the longest sequence that all of them take."""
        free_memory()
        model = str(self.folder / "start") if self.source.base is None else self.source.portable_base
        command = [*self.command, model, *arguments(flags, self.settings.vllm)]
        for index, (rank, gpus) in enumerate(self.placements):
            if rank == self.rank:
                log_file = self.log_file.with_stem(f"{self.log_file.stem}-{index}") if index else self.log_file
                self._processes.append(ServerProcess(command, server_variables(gpus, index), log_file))
        lengths = [2**62]
        for process in self._processes:
            process.wait_until_ready(must_stop)
            client = ProcessClient(self.settings, process)
            self.own.append(self._connected(protocol_of(client, self.tokenizer, self.stops)))
            with suppress(LookupError, TypeError):
                lengths.append(int(client.optional("/models")["data"][0]["max_model_len"]))
        return min(lengths)

    def _connected(self, protocol: Protocol) -> Server:
        if protocol.client.kind != "vllm":
            raise InputError("sample.vllm.command started a server that is not vLLM. Name it in sample.server instead.")
        if not self.takes_weights:
            return Server(protocol, None, None)
        broadcaster = None
        if self.settings.weight_transfer == "nccl":
            broadcaster = Broadcaster(protocol.client, self.device, self.adapted)
        advice = "Check vLLM's log, or set sample.engine=builtin."
        reloader = Reloader(protocol, MODEL_NAME, self.adapted, self.folder / "weights", broadcaster, advice)
        return Server(protocol, reloader, broadcaster)


def _take_on(server: Server, version: object, export: Export) -> str:
    assert server.reloader is not None
    return server.reloader.take_on(version, export)


def _post(server: Server, route: str) -> None:
    client = server.protocol.client
    client.post(client.root + route, {}, str)

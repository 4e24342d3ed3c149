"""Peak memory and arithmetic for one way of training. docs/memory.md compares the estimates with measurements."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from preftune.models.precision import Precision
from preftune.parallel.balance import can_carry_prefixes
from preftune.parallel.dims import ParallelDims
from preftune.planning.decoding import Decoding
from preftune.planning.hardware import Hardware
from preftune.planning.sharing import Sharing
from preftune.planning.sizes import DataSize, ModelSize, SamplingSize, TeacherSize
from preftune.sampling.decoding import GPU_CACHE_SHARE, MOST_ROWS
from preftune.scoring.head import CHUNK_LOGITS, CHUNK_LOGITS_ON_GPU, KEPT_CHUNKS, KEPT_CHUNKS_ON_GPU
from preftune.scoring.kernels.cpu.matmul import REORDERED_BYTES
from preftune.scoring.packing import CPU_CACHE_BYTES, Budget
from preftune.scoring.walk import LEAST_SAVING

# Bytes for each weight.
_OPTIMIZER = {"adamw": 8.0, "adamw8bit": 2 + 8 / 256, "sgd": 0.0}
_QUANTIZED = {"4bit": 0.5 + 4 / 64, "8bit": 1.0}
# On a CPU, resident memory also holds the libraries, and the gaps that the allocator leaves between activations.
_LIBRARIES, _COMPILER, _CPU_GAPS = 0.62e9, 0.4e9, 1.35
# The share of a GPU's peak that a step's arithmetic reaches, at the least and at the most: eager, and compiled.
_EFFICIENCY = {False: (0.15, 0.35), True: (0.22, 0.5)}
_START_SECONDS, _COMPILE_SECONDS = (30, 120), (45, 240)
_DECODING_SECONDS = 3e-4, 2e-3  # for one token in one block, most of it spent in starting kernels
# Assumed for vLLM on a GPU: what stays while it sleeps, what a step needs beside the cache, and the requests at a time.
_VLLM_ASLEEP, _VLLM_ACTIVATIONS, _VLLM_ROWS = 2e9, 3e9, 256
_OF_A_STEP = "activations", "gradients", "logits", "copies"  # the parts that are free between the steps


@dataclass(frozen=True)
class Workload:
    """What a run must do, whatever its memory settings."""

    model: ModelSize
    data: DataSize
    probes: DataSize | None  # the pass without gradient that some objectives make before each step
    steps: int
    reference_steps: int  # the steps whose batch a reference must score
    other_reference: int  # its weights, where it is another model
    copies_itself: bool  # whether a live reference keeps a copy of the trained weights
    optimizer: str
    adapted: bool
    quantize: str | None
    dims: ParallelDims
    hardware: Hardware
    quantized_experts: bool = False  # only a checkpoint's own quantisation reaches them
    sampling: SamplingSize | None = None
    teacher: TeacherSize | None = None
    sources: int = 1
    sharing: Sharing | None = None
    cannot_carry: str | None = None  # why the model or the data keeps a prefix from being carried across packs


@dataclass(frozen=True)
class Plan:
    """A workload with every `auto` decided."""

    workload: Workload
    precision: Precision
    compile: bool
    recompute: bool
    budget: Budget
    keep_logits: bool = False  # all of a pack's, so that backward computes none again

    @property
    def cannot_carry(self) -> str | None:
        """Return why a shared prefix is computed again in each pack, or None if it is carried across them."""
        split = None if can_carry_prefixes(self.workload.dims) else f"the model is split as {self.workload.dims}"
        return self.workload.cannot_carry or split

    @property
    def prefix_tokens(self) -> int:
        """Return the length of the carried prefix that a process holds beside a pack."""
        sharing = self.workload.sharing
        return sharing.prefix(self.budget.tokens) if sharing and not self.cannot_carry else 0

    @property
    def pack_tokens(self) -> int:
        """Return the most tokens whose activations one process holds at once: a pack, and the prefix that it reads."""
        data, dims, prefix = self.workload.data, self.workload.dims, self.prefix_tokens
        filled = min(self.budget.tokens, -(-(data.largest_batch - prefix) // dims.data // dims.context))
        together = min(data.largest_prompt // dims.context, self.budget.limit) if self.cannot_carry else 0
        return max(data.longest // dims.context, together, prefix + filled)

    @property
    def repeats(self) -> float:
        """Return the tokens that a step feeds over its distinct tokens. Each process computes its own prefixes."""
        if (sharing := self.workload.sharing) is None:
            return 1.0
        budget = Budget(self.budget.tokens * (context := self.workload.dims.context), self.budget.limit * context)
        carries = not self.cannot_carry
        return sharing.fed(Budget(0, 0) if carries else budget, self.workload.dims.data, carries) / sharing.distinct

    @property
    def kept_chunks(self) -> int:
        """Return how many chunks of logits are kept for the backward pass."""
        if self.keep_logits:
            return -(-self.pack_tokens // self._chunk_rows)
        return KEPT_CHUNKS.get(self.workload.hardware.kind, KEPT_CHUNKS_ON_GPU)

    @property
    def _chunk_rows(self) -> int:
        return max(
            CHUNK_LOGITS.get(self.workload.hardware.kind, CHUNK_LOGITS_ON_GPU) // self.workload.model.dims.vocab_size, 1
        )

    @property
    def memory_bytes(self) -> int:
        """Return the estimated peak memory on each device."""
        return int(sum(self.memory().values()))

    @property
    def fits(self) -> bool:
        """Return whether the peak memory is within what is safe to use."""
        return self.memory_bytes <= self.workload.hardware.usable

    def memory(self) -> dict[str, float]:
        """Return the bytes on each device at the peak, by what they hold."""
        parts = self._training_memory()
        freed = sum(parts[name] for name in _OF_A_STEP)
        if (decoding := self.decoding) and not (self.workload.sampling and self.workload.sampling.own_gpus):
            parts["sampling"] = max(self._beside_cache(decoding.engine) + decoding.cache_bytes - freed, 0)
            parts["vllm"] = _VLLM_ASLEEP if decoding.engine == "vllm" and self.workload.hardware.kind == "cuda" else 0
        parts["weights"] += parts.pop("copies")
        return {name: size for name, size in parts.items() if size}

    @property
    def resident_bytes(self) -> int:
        """Return the bytes that each device holds between the steps, when answers are sampled."""
        return int(sum(size for name, size in self._training_memory().items() if name not in _OF_A_STEP))

    @property
    def decoding(self) -> Decoding | None:
        """Return how a step's answers are decoded, unless none are, or the user's server does it."""
        sampling = self.workload.sampling
        if sampling is None or sampling.engine == "server":
            return None
        found = self._decoding_by(sampling, sampling.engine)
        return self._decoding_by(sampling, "builtin") if sampling.may_fall_back and not found.fits else found

    def _decoding_by(self, sampling: SamplingSize, engine: str) -> Decoding:
        hardware, size = self.workload.hardware, self.workload.model.dims
        token_bytes = 2 * size.key_width * size.layers * self.precision.compute.itemsize
        free = hardware.usable - self._beside_cache(engine)
        if engine == "vllm":
            split, gpus = sampling.gpus_per_server, sampling.own_gpus or hardware.processes
            free -= 0 if sampling.own_gpus else self.resident_bytes + _VLLM_ASLEEP
            return Decoding.of(sampling, engine, max(gpus // split, 1), token_bytes / split, free, _VLLM_ROWS)
        budget = GPU_CACHE_SHARE * (free - self.resident_bytes) if hardware.kind == "cuda" else CPU_CACHE_BYTES
        return Decoding.of(sampling, engine, hardware.processes, token_bytes, budget, MOST_ROWS.get(hardware.kind, 32))

    def _beside_cache(self, engine: str) -> float:
        """Return the bytes that sampling takes on a device apart from its cache, mostly for copies of the weights."""
        workload, model, dims = self.workload, self.workload.model, self.workload.dims
        half, trained = self.precision.compute.itemsize, self.precision.trained.itemsize
        if engine == "vllm" and workload.sampling:
            return half * model.weights / workload.sampling.gpus_per_server + _VLLM_ACTIVATIONS
        if dims.shards_weights:  # which are gathered whole
            return model.weights * (half if workload.adapted else trained)
        if workload.hardware.kind == "cpu" and half == 4:
            return min(4 * model.weights, REORDERED_BYTES)
        return half * model.trained if half < trained else 0  # autocast's copies

    def _training_memory(self) -> dict[str, float]:
        workload, model, dims = self.workload, self.workload.model, self.workload.dims
        half, trained = self.precision.compute.itemsize, self.precision.trained.itemsize
        in_blocks, stage = model.weights - model.embeddings, dims.tensor * dims.pipeline
        share = 0 if dims.offload else 1 / (stage * dims.shard * dims.context)
        wide = model.embeddings + (0 if workload.quantized_experts else model.experts)
        base = (model.weights - wide) * _QUANTIZED.get(workload.quantize or "", half) + wide * half
        frozen = base if workload.adapted else (model.weights - model.trained) * trained
        parts = {
            "weights": share * (frozen + 4 * model.trained),  # fp32, or bf16 with its residual
            "gradients": share * trained * model.trained,
            "optimiser": share * _OPTIMIZER[workload.optimizer] * model.trained,
            "reference": share
            * trained
            * (workload.other_reference + (model.trained if workload.copies_itself else 0)),
            "activations": self._activations(),
            "logits": self._logits(),
            "teacher": self._teacher(share),
            "copies": 0,  # of weights, while a pack runs
        }
        if workload.sources > 1 and dims.processes > 1:  # one source's gradient waits while the next is summed
            parts["gradients"] *= 2
        if self.precision.lean or workload.optimizer == "adamw8bit":
            parts["optimiser"] += 16 * min(model.embeddings, model.trained, 2**24)  # the slice that is updated in fp32
        if dims.shards_weights:  # two blocks and the embeddings are gathered whole, with their gradients
            gathered = (
                2 * (in_blocks - model.experts * (1 - 1 / dims.expert)) / model.dims.layers + model.embeddings
            ) / dims.tensor
            parts["copies"] += gathered * (half if workload.adapted else 2 * trained)
        elif not workload.adapted and half < trained and not (self.compile and self.recompute):
            # Autocast's copies. A prefix that has a pass of its own holds a second set.
            parts["copies"] += (
                half * in_blocks / stage * (2 if self.prefix_tokens > LEAST_SAVING * self.budget.tokens else 1)
            )
        if workload.hardware.kind != "cuda":
            parts["activations"] *= _CPU_GAPS
            parts["libraries"] = _LIBRARIES + (_COMPILER if self.compile else 0)
        # A step's first pack is its largest, and has no gradients beside it yet.
        second = min(max(workload.data.largest_batch / dims.data / dims.context / self.pack_tokens - 1, 0), 1)
        parts["activations"] = max(parts["activations"] - parts["gradients"], second * parts["activations"])
        parts["judge"] = workload.sampling.judge_bytes if workload.sampling else 0
        return parts

    def _teacher(self, share: float) -> float:
        """Return the bytes for the teacher: its weights, any whole copy of its head, and its logits."""
        workload, half = self.workload, self.precision.compute.itemsize
        if (teacher := workload.teacher) is None:
            return 0
        model = teacher.model or workload.model
        head = model.dims.vocab_size * model.dims.width
        logits = min(self._chunk_rows, self.pack_tokens) * model.dims.vocab_size * (4 if half == 4 else 8)
        is_split = not workload.dims.keeps_model_whole
        if teacher.model is None or teacher.is_start:
            return logits + head * (self.precision.trained.itemsize if is_split or not workload.adapted else 0)
        if teacher.quantize:
            return logits + (model.weights - model.embeddings) * _QUANTIZED[teacher.quantize] + model.embeddings * half
        return logits + half * (share * model.weights + (head if is_split else 0))

    def _activations(self) -> float:
        """Return the bytes that the blocks keep for backward. The factors count the tensors of a Llama block."""
        size, dims = self.workload.model.dims, self.workload.dims
        half = self.precision.compute.itemsize
        attention = half * 2 * (size.query_width + size.key_width)
        if self.compile:
            block = attention + half * (5 * size.width + 3 * size.mlp_width)
        elif half == 4 and self.workload.hardware.kind == "cpu" and dims.keeps_model_whole:
            block = attention + 16 * size.width + 8 * size.mlp_width  # the hand-written CPU layers
        else:
            norms = 16 if self.precision.lean else 24 if half == 4 else 26
            block = attention + half * size.query_width + norms * size.width + 4 * half * size.mlp_width
        between = (half if self.compile or self.workload.adapted or self.precision.lean else 4) * size.width
        # A pipeline's first stage holds as many packs as there are stages, so as much as all layers of one.
        kept = size.layers * between + 1.5 * block if self.recompute else size.layers * block
        # A prefix's keys and values are held once more, beside the sum of their gradients in fp32.
        carried = self.prefix_tokens * size.layers * 2 * size.key_width * (half + 4) / dims.tensor
        return self.pack_tokens * kept / (dims.tensor if dims.sequence else dims.tensor**0.7) + carried

    def _logits(self) -> float:
        size, half = self.workload.model.dims, self.precision.compute.itemsize
        scored = self.pack_tokens * self.workload.data.scored / max(self.workload.data.tokens, 1)
        kept = 0 if self.workload.adapted else min(self.kept_chunks * self._chunk_rows, scored)
        logits = (min(self._chunk_rows, scored) * (1 if half == 4 else 2) + kept) * half
        # The head's gradient is made in the compute precision before it is added to the whole.
        gradient = 0 if self.workload.adapted or half == 4 else half * size.width
        return (logits + gradient) * size.vocab_size / self.workload.dims.tensor

    def flops(self) -> float:
        """Return the floating-point operations of the whole run."""
        workload = self.workload
        passes = (
            self.step_passes * workload.steps + workload.reference_steps + (workload.steps if self.recompute else 0)
        )
        probes = (
            forward_flops(workload.model, workload.probes) * (workload.steps + workload.reference_steps)
            if workload.probes
            else 0
        )
        teacher = workload.teacher and workload.teacher.model
        teaching = forward_flops(teacher, workload.data) * workload.steps if teacher else 0
        return self.repeats * (passes * forward_flops(workload.model, workload.data) + probes + teaching)

    @property
    def step_passes(self) -> int:
        """Return a step's cost in forward passes. Backward costs one for the inputs, and one for trained weights."""
        return 2 if self.workload.adapted else 3

    def share_of_peak(self, tokens_a_second: float) -> float | None:
        """Return the model FLOPs utilisation at this speed, or None if the device's peak is not known."""
        workload = self.workload
        if not workload.hardware.flops or (self.precision.compute == torch.float32 and workload.hardware.has_bf16):
            return None
        for_a_token = self.step_passes * forward_flops(workload.model, workload.data) / workload.data.tokens
        return tokens_a_second * for_a_token / workload.hardware.flops / workload.hardware.processes

    def seconds(self, peak: float | None = None) -> tuple[int, int] | None:
        """Return a range of seconds for the run, or None if the device's speed is not known."""
        hardware = self.workload.hardware
        if not (peak := peak or hardware.flops):
            return None
        slowest, fastest = _EFFICIENCY[self.compile]
        if self.workload.quantize or hardware.processes > 1:
            slowest *= 0.6
        if self.precision.compute == torch.float32 and hardware.has_bf16:
            peak, slowest, fastest = peak / 16, 0.4, 1.5  # without tensor cores, which is most of the time
        ideal = self.flops() / peak / hardware.processes
        low, high = (
            start + more if self.compile else start
            for start, more in zip(_START_SECONDS, _COMPILE_SECONDS, strict=True)
        )
        sampling = self.workload.sampling
        tokens = (sampling.tokens if sampling else 0) * (decoding.waves if (decoding := self.decoding) else 1)
        passes = tokens * self.workload.steps * self.workload.model.dims.layers
        least, most = (passes * each for each in _DECODING_SECONDS)
        return round(low + least + ideal / fastest), round(high + most + ideal / slowest)


def forward_flops(model: ModelSize, data: DataSize) -> float:
    """Return the floating-point operations of one forward pass over a step's tokens."""
    size = model.dims
    products = data.tokens * model.active + data.scored * size.vocab_size * size.width
    return 2 * products + 4 * data.attended * size.layers * size.query_width

"""What the scorer reads from a model, and how a policy's and a reference's outputs become `Scores`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from preftune.core.tensors import on_device
from preftune.core.types import Example, Scores
from preftune.scoring.pack import Pack


class ScorerOutput(NamedTuple):
    """What the scorer read for some examples, laid out as in `Scores`. Values that were not asked for are None."""

    token_logps: Tensor | None = None  # [T]
    token_correct: Tensor | None = None  # [T]
    log_sum_sq: Tensor | None = None  # [T]
    logits: Tensor | None = None  # [E, V]
    prompt_states: Tensor | None = None  # [E, H], from which the head made `logits`
    logps: Tensor | None = None  # [A], only where a data file gives sums and no tokens
    token_states: Tensor | None = None  # [T, H]
    divergences: Tensor | None = None  # [T]

    def to(self, device: torch.device) -> ScorerOutput:
        """Return the output on another device."""
        return ScorerOutput(*(None if value is None else on_device(value, device) for value in self))

    def split(self, examples: Sequence[Example]) -> list[ScorerOutput]:
        """Return an output for each example, each with its own memory, so that it can be kept or sent alone."""
        tokens, ones = [token_count(example) for example in examples], [1] * len(examples)
        answers = [len(example.answers) for example in examples]
        columns = [
            [None] * len(examples) if value is None else [part.clone() for part in value.split(sizes)]
            for value, sizes in zip(self, (tokens, tokens, tokens, ones, ones, answers, tokens, tokens), strict=True)
        ]
        return [ScorerOutput(*row) for row in zip(*columns, strict=True)]


def by_position(scored: Sequence[tuple[Pack, ScorerOutput]]) -> dict[int, ScorerOutput]:
    """Return each example's output on the CPU, by its position in the batch.

    Copying waits for the GPU, so queue all packs before calling this.
    """
    return {
        position: part
        for pack, output in scored
        for position, part in zip(pack.positions, output.to(torch.device("cpu")).split(pack.examples), strict=True)
    }


def concatenate(outputs: Sequence[ScorerOutput]) -> ScorerOutput:
    """Join the outputs of several examples into one."""
    return ScorerOutput(*(None if parts[0] is None else torch.cat(parts) for parts in zip(*outputs, strict=True)))


def by_answer(batch: Sequence[Example], outputs: Sequence[ScorerOutput]) -> list[list[np.ndarray]]:
    """Return the token log-probabilities of each answer of each example."""
    return [
        [part.numpy() for part in output.token_logps.split([answer.length for answer in example.answers])]
        for example, output in zip(batch, outputs, strict=True)
        if output.token_logps is not None
    ]


def token_count(example: Example) -> int:
    """Return the number of scored tokens in all of an example's answers."""
    return sum(answer.length for answer in example.answers)


def make_scores(
    examples: Sequence[Example], positions: Sequence[int], policy: ScorerOutput, reference: ScorerOutput | None
) -> Scores:
    """Combine the policy's and the reference's outputs into the `Scores` that an objective reads."""
    assert policy.token_logps is not None
    assert policy.token_correct is not None
    device = policy.token_logps.device
    lengths = np.array([answer.length for example in examples for answer in example.answers], np.int64)
    answer_of_token = on_device(np.repeat(np.arange(len(lengths)), lengths), device)
    reference = ScorerOutput() if reference is None else reference.to(device)

    def summed(values: Tensor) -> Tensor:
        # In fp32, a running sum near -600 drifts by more than a small margin.
        wide = values if device.type == "mps" else values.double()
        return wide.new_zeros(len(lengths)).index_add(0, answer_of_token, wide).to(values.dtype)

    return Scores(
        examples=examples,
        positions=positions,
        logps=summed(policy.token_logps),
        lengths=on_device(lengths, device),
        token_logps=policy.token_logps,
        token_correct=policy.token_correct,
        ref_logps=reference.logps if reference.token_logps is None else summed(reference.token_logps),
        ref_token_logps=reference.token_logps,
        log_sum_sq=policy.log_sum_sq,
        logits=policy.logits,
        ref_logits=reference.logits,
        divergences=policy.divergences,
    )

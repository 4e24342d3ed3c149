"""The types that the packages pass to each other. Importing this module does not import torch."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

import numpy as np
import xxhash
from numpy.typing import ArrayLike, NDArray

if TYPE_CHECKING:
    from torch import Tensor

Tokens = NDArray[np.int32]


def prompt_key(prompt: ArrayLike) -> int:
    """Return a 64-bit hash of a prompt's tokens. Run folders store it: keep it stable."""
    return xxhash.xxh3_64_intdigest(np.asarray(prompt, "<i4").tobytes())


def common_prefix(first: Tokens, second: Tokens) -> int:
    """Return the number of leading tokens that two sequences share."""
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


@dataclass(frozen=True, eq=False)
class TeacherOutput:
    """A teacher's distribution at T scored tokens, in a form that is much smaller than its logits."""

    values: Tensor  # [T, H] the inputs of its `head`, or else [T, K] the log-probabilities of `token_ids`
    head: Callable[[Tensor], Tensor] | None = None  # computes full rows of logits from rows of `values`
    token_ids: Tensor | None = None  # [T, K] its likeliest tokens


@dataclass(frozen=True, eq=False)
class Answer:
    """One completion. It has a `rank` (0 is best, equal ranks tie), a `label`, or neither."""

    tokens: Tokens
    rank: int | None = None
    label: bool | None = None
    reward: float | None = None
    ref_logp: float | None = None
    scored: NDArray[np.bool_] | None = None  # which tokens count; None means all
    # Where a chat template rewrites history, each turn is a branch, given as (start, depth). The tokens from `start` on
    # continue the first `len(prompt) + depth` tokens of the previous sequence. A negative depth is inside the prompt.
    branches: tuple[tuple[int, int], ...] = ()
    # Set by sampling. The log-probabilities are those of the scored tokens.
    advantage: float = 0.0
    ended: bool = True
    max_tokens: int = 0  # the token limit that it was sampled with
    old_logps: NDArray[np.float32] | None = None  # under the weights that sampled it, where those have changed since
    server_logps: NDArray[np.float32] | None = None  # as the server that sampled it computed them
    teacher: TeacherOutput | None = None

    def sequences(self, prompt: Tokens) -> Iterator[tuple[Tokens, slice]]:
        """Yield each branch's full token sequence, and the slice of `tokens` that the sequence ends with."""
        starts = [(0, 0), *(branch for branch in self.branches if branch[0] < len(self.tokens))]
        ends, sequence = [*(start for start, _ in starts[1:]), len(self.tokens)], prompt
        for (start, depth), end in zip(starts, ends, strict=True):
            sequence = np.concatenate([sequence[: max(len(prompt) + depth, 1)], self.tokens[start:end]])
            yield sequence, slice(start, end)

    @property
    def length(self) -> int:
        """Return the number of scored tokens, which is at least 1."""
        return len(self.tokens) if self.scored is None else int(self.scored.sum())


@dataclass(frozen=True, eq=False)
class PromptImage:
    """An image in a prompt, not yet decoded."""

    key: int  # a hash of its pixels
    name: str
    content: str | bytes | NDArray[np.uint8]  # a path, or a file's bytes
    slots: int  # the number of tokens that it takes in a prompt
    token: int  # the id that the model expects at those positions


@dataclass(frozen=True, eq=False)
class Example:
    """A prompt of at least one token, and its answers.

    In a final-token example each answer is one token: the chosen have rank 0, the one rejected rank 1.
    """

    prompt: Tokens
    answers: tuple[Answer, ...]
    weight: float = 1.0
    final_token: bool = False
    source: str = ""  # such as "pairs.jsonl, line 12"
    margin: float = 0.0  # how much higher a reward model should score the better answer
    images: tuple[PromptImage, ...] = ()  # in order, they fill the prompt's negative ids


Trait = Literal[
    # Every example has exactly one of these five.
    "pair",  # two answers, one ranked above the other
    "ranked",  # three or more ranked answers
    "labelled",  # one answer with a label
    "single",  # one answer with neither rank nor label
    "final_token",
    # And any of these.
    "sampled",  # by the run itself, at each step
    "desirable",
    "undesirable",
    "weighted",  # its weight is not 1
    "margin",
    "bad_margin",  # a `margin` that is not a number
    "no_reward",  # some answer has no reward
    "no_ref_logp",  # some answer has no reference log-probability
    "several_chosen",  # a final-token example with more than one chosen token
]


@dataclass(frozen=True)
class DataProfile:
    """A summary of a set of examples, enough to check that it suits an objective without reading it."""

    size: int
    counts: Mapping[Trait, int]  # absent traits are left out
    first: Mapping[Trait, str]  # the source of the first example with each trait


@dataclass(frozen=True)
class Filters:
    """The sampling settings that turn a model's logits into the distribution that is sampled."""

    temperature: float = 1.0  # 0 takes the likeliest token
    top_p: float = 1.0
    min_p: float = 0.0


@dataclass(frozen=True)
class Divergence:
    """The settings of the divergence between a student and its teacher.

    It is KL(student || teacher) at a `beta` of 1, KL(teacher || student) at 0, and generalised Jensen-Shannon between.
    """

    beta: float = 1.0
    temperature: float = 1.0  # divides both models' logits


@dataclass(frozen=True)
class Needs:
    """The outputs that an objective needs from the scorer, beyond the policy's log-probabilities."""

    reference: bool = True
    reference_tokens: bool = False  # the reference per token, which a data file cannot supply
    log_sum_sq: bool = False
    logits: bool = False  # the whole row that follows each prompt; with `reference`, the reference's too
    reward_head: bool = False  # an answer's last token then holds its score in place of a log-probability, the others 0
    filters: Filters = Filters()  # log-probabilities are those of the distribution that these give
    states: bool = False  # the head's input at each scored token
    divergence: Divergence | None = None  # at each scored token, from the teacher whose outputs the answers carry
    logp_gradient: bool = True  # without it, a divergence and the log-probabilities share one pass through the head


@dataclass(frozen=True)
class Scores:
    """The log-probabilities and other model outputs for the answers of some examples.

    Tensors are fp32 or wider, on one device. Answers are ordered by example (A in all), and scored tokens by answer (T
    in all).
    """

    examples: Sequence[Example]  # E of them, at least one
    positions: Sequence[int]  # each example's index in the global batch
    logps: Tensor  # [A] the policy's summed log-probabilities
    lengths: Tensor  # [A] scored tokens, int64
    token_logps: Tensor  # [T]
    token_correct: Tensor  # [T] whether the token is the policy's argmax
    ref_logps: Tensor | None = None  # [A]
    ref_token_logps: Tensor | None = None  # [T]
    log_sum_sq: Tensor | None = None  # [T] log of the policy's summed squared probabilities, no gradient
    logits: Tensor | None = None  # [E, V]
    ref_logits: Tensor | None = None  # [E, V]
    divergences: Tensor | None = None  # [T] from the teacher


@dataclass
class Totals:
    """Metrics as sums and counts, which add up the same over any split into packs, ranks and batches."""

    entries: dict[str, tuple[Tensor | float, Tensor | float]] = field(default_factory=dict)

    def add(self, name: str, total: Tensor | float, count: Tensor | float) -> None:
        """Add to a metric's sum and count.

        Tensors stay on their device until `floats`, so this never waits for a GPU.
        """
        old_total, old_count = self.entries.get(name, (0.0, 0.0))
        self.entries[name] = (old_total + _detached(total), old_count + _detached(count))

    def merge(self, other: Totals) -> None:
        """Add all the sums and counts of `other` to these."""
        for name, (total, count) in other.entries.items():
            self.add(name, total, count)

    def floats(self) -> Totals:
        """Return a copy with every tensor converted to a Python float."""
        return Totals({name: (float(total), float(count)) for name, (total, count) in self.entries.items()})

    def means(self) -> dict[str, float]:
        """Return each metric's sum divided by its count, leaving out those whose count is 0."""
        return {name: float(total) / float(count) for name, (total, count) in self.entries.items() if count}


def _detached(value: Tensor | float) -> Tensor | float:
    return value if isinstance(value, int | float) else value.detach()

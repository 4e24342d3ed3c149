"""A rollout: a sampled answer with its prompt and its rewards, from the sampler to the `Example` that is trained on."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from preftune.core.types import Answer, Example
from preftune.data.prompts import Prompt
from preftune.sampling.judges.rewards import Rewards
from preftune.sampling.sample import Sample, answer_of, text_of, written_answers


@dataclass(frozen=True, eq=False)
class Rollout:
    """One sampled answer. It is hashable, and equal only to itself."""

    prompt: Prompt = field(repr=False)
    prompt_ids: list[int] = field(repr=False)
    text: str  # without the token that ended it. In an episode, of the last turn
    ended: bool  # False if a limit cut it off
    token_ids: list[int] = field(repr=False)  # with the token that ended it
    # An episode's, as `Answer` and `EpisodeRecord` have them.
    messages: list[dict[str, Any]] | None = field(default=None, repr=False)
    scored: list[bool] | None = field(default=None, repr=False)
    branches: list[list[int]] | None = field(default=None, repr=False)
    episode: dict[str, Any] | None = field(default=None, repr=False)
    # What the judges and the objective make of it.
    reward: float | None = field(default=None, repr=False)
    rewards: dict[str, float | None] = field(default_factory=dict, repr=False)  # each judge's, before its weight
    extra: dict[str, Any] | None = field(default=None, repr=False)  # the columns that a judge has logged
    advantage: float | None = field(default=None, repr=False)
    server_logps: list[float] | None = field(default=None, repr=False)
    old_logps: list[float] | None = field(default=None, repr=False)

    @property
    def transcript(self) -> str:
        """Return the whole answer or episode as text for a person to read."""
        return text_of(self.to_json())

    def to_json(self) -> dict[str, Any]:
        """Return the answer's own fields. It has `reward` even where no judge gave one."""
        own = {name: value for name, value in vars(self).items() if name not in ("prompt", "prompt_ids")}
        return {name: value for name, value in own.items() if value is not None or name == "reward"}

    def as_answer(self, max_tokens: int = 0) -> Answer:
        """Return it as the scorer reads it. `max_tokens` is the length that it was allowed."""
        known = {"old_logps": self.old_logps, "server_logps": self.server_logps}
        logps = {name: np.array(values, np.float32) for name, values in known.items() if values is not None}
        own = {"reward": self.reward, "advantage": self.advantage or 0.0, "ended": self.ended, "max_tokens": max_tokens}
        return answer_of(self.to_json(), **own, **logps)


def rollouts_of(prompt: Prompt, samples: Sequence[Sample]) -> list[Rollout]:
    """Return the rollouts for one prompt's samples, without rewards."""
    opening, answers = written_answers(samples)
    prompt_ids = opening or prompt.example.prompt.tolist()
    return [
        Rollout(prompt, prompt_ids, **answer, server_logps=sample.logps or None)
        for sample, answer in zip(samples, answers, strict=True)
    ]


def with_rewards(groups: Sequence[Sequence[Rollout]], rewards: Rewards) -> list[list[Rollout]]:
    """Return the rollouts with their rewards, each judge's score and anything that the judges logged."""

    def judged(number: int, index: int, rollout: Rollout) -> Rollout:
        parts = {name: scores[number][index] for name, scores in rewards.parts.items()}
        extra = rewards.extras.get((number, index)) or None
        return replace(rollout, reward=rewards.totals[number][index], rewards=parts, extra=extra)

    return [[judged(number, index, one) for index, one in enumerate(group)] for number, group in enumerate(groups)]


def group_to_json(group: Sequence[Rollout]) -> dict[str, Any]:
    """Return one prompt's rollouts as a row. Checkpoints hold such rows: keep them stable."""
    first = group[0]
    answers = [rollout.to_json() for rollout in group]
    return {"key": first.prompt.key, "prompt": first.prompt.written, "prompt_ids": first.prompt_ids, "answers": answers}


def group_from_json(row: dict[str, Any], prompt: Prompt) -> list[Rollout]:
    """Rebuild a prompt's rollouts from the result of `group_to_json`."""
    return [Rollout(prompt, row["prompt_ids"], **answer) for answer in row["answers"]]


def separate_examples(group: Sequence[Rollout], max_tokens: int = 0, *, carried: bool = False) -> list[Example]:
    """Return one prompt's rollouts as examples, in their order, for a loss that is a sum over answers.

    Where the prompt is `carried` across packs, each answer is an example, so that packs can be as small as one answer.
    """
    prompt, answers = _prompt_of(group), [rollout.as_answer(max_tokens) for rollout in group]
    # Otherwise each example may get a pack of its own, so it takes as many answers as make its prompt worth computing.
    size = 1 if carried else max(len(prompt.prompt) // max(len(answer.tokens) for answer in answers), 1)
    return [replace(prompt, answers=tuple(answers[at : at + size])) for at in range(0, len(answers), size)]


def ranked_examples(group: Sequence[Rollout], as_labels: bool) -> Iterator[Example]:
    """Yield the distinct answers that have a reward, ranked by it, unless they all tie."""
    prompt, answers = _prompt_of(group), (rollout.as_answer() for rollout in group)
    distinct = {answer.tokens.tobytes(): answer for answer in answers if answer.reward is not None}.values()
    levels = sorted({answer.reward or 0.0 for answer in distinct}, reverse=True)
    ranked = [replace(answer, rank=levels.index(answer.reward or 0.0)) for answer in distinct]
    if len(levels) > 1 and as_labels:
        yield from (replace(prompt, answers=(replace(one, rank=None, label=not one.rank),)) for one in ranked)
    elif len(levels) > 1:
        yield replace(prompt, answers=tuple(ranked))


def _prompt_of(group: Sequence[Rollout]) -> Example:
    return replace(group[0].prompt.example, prompt=np.array(group[0].prompt_ids, np.int32))

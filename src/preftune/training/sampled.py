"""The batch source that samples: each step's answers come from the model as it is, and any judge scores them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, Protocol

import numpy as np

from preftune.core.types import Example
from preftune.data.prompts import Prompts
from preftune.objectives import Objective
from preftune.sampling.cut_off import CutOffWarning
from preftune.sampling.judges.consistency import judged_record
from preftune.sampling.judges.metrics import is_tied, reward_metrics
from preftune.sampling.judges.rewards import Group, Judges, Rewards
from preftune.sampling.rollout import (
    Rollout,
    group_from_json,
    group_to_json,
    ranked_examples,
    rollouts_of,
    separate_examples,
    with_rewards,
)
from preftune.sampling.sample import Sample
from preftune.sampling.sampler import Request, Sampler, Weights
from preftune.sampling.server import RemoteSampler
from preftune.scoring.output import by_answer
from preftune.training.batches import BatchSource
from preftune.training.config import TrainConfig
from preftune.training.criterion import Criterion

_PLANNED_BATCHES = 2


class Watcher(Protocol):
    """Receives what a run samples, to log it."""

    def show(self, step: int, groups: list[list[Rollout]]) -> None:
        """Receive a step's rollouts, grouped by prompt."""

    def keep_scores(self, record: dict[str, Any]) -> None:
        """Store some of the first step's scores, by which a resumed run can tell that it has the same judges."""


class SampledBatches(BatchSource):
    """Batches made from the model's own answers to prompts, scored by the judges if there are any.

    Call `attach` before the first batch. Every process makes each call.
    """

    def __init__(
        self, prompts: Prompts, config: TrainConfig, objective: Objective, sampler: Sampler, judges: Judges | None
    ) -> None:
        self._term = objective.policy_gradient
        self._iterations = self._term.num_iterations if self._term else 1
        super().__init__(prompts.corpus, config, self._iterations)
        self.prompts, self.sampler, self.judges, self._objective = prompts, sampler, judges, objective
        self._epoch = min(self.epoch_steps // self._iterations * config.batch_size, len(prompts))  # in prompts
        self._cursor = 0  # the prompts that have been sampled, over all epochs
        self._groups: list[list[Rollout]] = []  # by prompt
        self._step = 0
        self._carries: Callable[[Sequence[Example]], bool] = lambda batch: False  # a plan is made without an engine
        self._cut_off = CutOffWarning(sampler.settings.max_tokens)
        self._ahead: Callable[[], list[list[Sample]]] | None = None  # waits for the next batch's answers

    def attach(self, criterion: Criterion, weights: Callable[[int], Weights], watcher: Watcher) -> None:
        """Connect the model. `weights` returns the weights to sample with, given the number of steps done."""
        self._criterion, self.weights, self._watcher = criterion, weights, watcher
        self._carries = criterion.engine.carries

    def batch(self, step: int) -> list[Example]:
        """Sample and judge a step's answers, or reuse the last ones if `num_iterations` is above 1."""
        if is_fresh := (step - 1) % self._iterations == 0:
            self._groups = self._sample(step)
        self._step = step
        self._watcher.show(step, self._groups)
        # On fresh answers the ratio is exactly 1. The stored log-probabilities come from other packs, and in bf16
        # they may be further off than GSPO's clipping allows.
        if is_fresh:
            return self._examples([[replace(one, old_logps=None) for one in group] for group in self._groups])
        return self._examples(self._groups)

    def examples_after(self, step: int) -> int:
        """Return how many prompts have been sampled so far."""
        return self._cursor

    def typical(self) -> list[list[Example]]:
        """Return the first batches of prompts, with made-up answers of full length."""
        size = self._config.batch_size
        starts = range(0, min(_PLANNED_BATCHES * size, len(self.prompts)), size)
        return [self._at_full_length(self._order(0)[start : start + size]) for start in starts]

    def longest(self) -> Example:
        """Return the longest prompt, with made-up answers of full length."""
        return self._at_full_length([int(self.corpus.sizes.argmax())])[0]

    def state_dict(self) -> dict[str, Any]:
        """Return the position in the prompts, and any answers that further steps will reuse."""
        if self._step % self._iterations == 0:
            return {"cursor": self._cursor, "rows": [], "metrics": {}}
        return {"cursor": self._cursor, "rows": list(map(group_to_json, self._groups)), "metrics": self.metrics}

    def load_state_dict(self, state: dict[str, Any], step: int) -> None:
        """Restore what `state_dict` returned after `step`."""
        self._cursor, self.metrics, self._step = state["cursor"], state["metrics"], step
        self._groups = [group_from_json(row, self.prompts.by_key(row["key"])) for row in state["rows"]]

    def _examples(self, groups: Sequence[Sequence[Rollout]]) -> list[Example]:
        if self._objective.compares_answers:
            return [example for group in groups for example in ranked_examples(group, self._objective.splits_pairs)]
        carried = self._carries([group[0].prompt.example for group in groups])
        limit = self.sampler.settings.max_tokens
        return [example for group in groups for example in separate_examples(group, limit, carried=carried)]

    def _sample(self, step: int) -> list[list[Rollout]]:
        """Sample and judge a batch. Tied groups are replaced by new prompts, `sample.refill` times at most."""
        size, staleness = self._next_size, self._iterations if self._ahead else 0
        groups, rewards, lacking, at = list[Group](), Rewards(), size, (step - 1, self.steps)
        if self.sampler.environment:
            self.sampler.environment.step = at
        for _ in range(1 + self.sampler.settings.refill):
            more = self._answers(range(self._cursor + len(groups), self._cursor + len(groups) + lacking), step)
            self._cut_off.add(answer for group in more for answer in group.answers)
            judged = self._rewards(more, at)
            indices = range(len(groups)), range(len(groups), len(groups) + lacking)
            rewards = Rewards.joined([rewards, judged], indices) if groups else judged
            groups += more
            if not (lacking := size - sum(not is_tied(totals) for totals in rewards.totals)):
                break
        self._cursor += len(groups)
        self.metrics = reward_metrics(groups, rewards)
        if isinstance(self.sampler, RemoteSampler) and self.sampler.settings.overlap:
            self.metrics["sampling/staleness"] = staleness
            if step + self._iterations <= self.steps:
                upcoming = self._requests(range(self._cursor, self._cursor + self._next_size))
                self._ahead = self.sampler.ahead(self.weights(step - 1), upcoming)
        if step == 1 and self.judges:
            self._watcher.keep_scores(judged_record(self.judges, groups, rewards, at))
        rollouts = with_rewards([rollouts_of(*group) for group in groups], rewards)
        kept = sorted(range(len(groups)), key=lambda index: is_tied(rewards.totals[index]))[:size]
        rollouts = [rollouts[index] for index in sorted(kept)]
        return rollouts if self._term is None else self._with_advantages(rollouts)

    def _rewards(self, groups: Sequence[Group], at: tuple[int, int]) -> Rewards:
        if self.judges is None:
            return Rewards.unjudged(groups)
        return self.judges.rewards(groups, must_stop=self.sampler.must_stop, step=at)

    def _answers(self, indices: Sequence[int], step: int) -> list[Group]:
        requests = self._requests(indices)
        if self._ahead is not None:
            answers, self._ahead = self._ahead(), None
        else:
            answers = self.sampler.answers(self.weights(step - 1), requests, title="")
        return [Group(request.prompt, own) for request, own in zip(requests, answers, strict=True)]

    def _requests(self, indices: Sequence[int]) -> list[Request]:
        """Return the requests for these positions in the prompts. Each epoch uses new random numbers."""
        count, requests = self.sampler.settings.count, []
        for epoch, index in (divmod(position, self._epoch) for position in indices):
            prompt = self.prompts[int(self._order(epoch)[index])]
            requests.append(Request(prompt, range(epoch * count, (epoch + 1) * count)))
        return requests

    @property
    def _next_size(self) -> int:
        return min(self._config.batch_size, self._epoch - self._cursor % self._epoch)

    def _with_advantages(self, groups: list[list[Rollout]]) -> list[list[Rollout]]:
        assert self._term is not None
        rollouts = [rollout for group in groups for rollout in group]
        rewards = np.array([rollout.reward for rollout in rollouts], np.float64)  # None becomes NaN
        penalty = self._term.beta * self._term.kl_in_reward
        if self._iterations > 1 or penalty:
            batch = self._examples(groups)
            old = list(chain(*by_answer(batch, self._criterion.policy_of(batch))))
            if self._iterations > 1:
                rollouts = [replace(one, old_logps=logps.tolist()) for one, logps in zip(rollouts, old, strict=True)]
            if penalty:
                start = chain(*by_answer(batch, self._criterion.reference_of(batch)))
                rewards -= penalty * np.array([(own - other).sum() for own, other in zip(old, start, strict=True)])
        advantages, remaining = self._term.advantages(rewards.reshape(len(groups), -1)), iter(rollouts)
        return [[replace(next(remaining), advantage=float(advantage)) for advantage in own] for own in advantages]

    def _at_full_length(self, indices: Iterable[int]) -> list[Example]:
        """Make up answers that share no token, for the plan."""
        groups = []
        for prompt in (self.prompts[int(index)] for index in indices):
            ids, length, numbers = (
                prompt.example.prompt.tolist(),
                self.sampler.token_budget(prompt),
                self.sampler.settings.count,
            )
            groups.append([Rollout(prompt, ids, "", True, [n] * length, reward=n) for n in range(numbers)])
        return self._examples(groups)

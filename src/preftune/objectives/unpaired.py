"""Objectives on answers that are labelled desirable or undesirable."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import ClassVar

import numpy as np
from pydantic import PrivateAttr, model_validator

from preftune.core.console import log
from preftune.core.tensors import Tensor, torch
from preftune.core.types import Answer, DataProfile, Example, Scores, Totals, Trait
from preftune.objectives.answers import (
    Answers,
    Pairing,
    all_answers,
    answer_weights,
    best_answers,
    floats,
    indices,
    pick_answers,
)
from preftune.objectives.metrics import Losses, add_likelihoods, add_means, add_reward_spread, split_losses
from preftune.objectives.term import NonNegative, PackLoss, Positive, Probe, Term, builtin

_MOST_DESIRABLE = 4 / 3  # KTO's authors advise a weighted ratio of the classes from 1 to this
_ROUNDING = 1.005  # the advice has three digits, and following it must end the warning


class Unpaired(Term):
    """An objective whose loss is a sum over labelled answers. Each answer of a whole pair counts as one."""

    accepts: ClassVar[tuple[Trait, ...]] = ("labelled", "pair")
    splits_pairs = True

    beta: Positive = 0.1
    desirable_weight: NonNegative = 1.0
    undesirable_weight: NonNegative = 1.0

    @model_validator(mode="after")
    def _some_class_counts(self) -> Unpaired:
        if not (self.desirable_weight or self.undesirable_weight):
            raise ValueError("desirable_weight and undesirable_weight are both 0, so nothing would be learnt")
        return self

    def reward(self, answers: Answers) -> Tensor:
        """Return each answer's implicit reward, which the `rewards/*` metrics report."""
        return self.beta * (answers.logratio if self.needs_reference else answers.logp)

    def warnings(self, profile: DataProfile) -> list[str]:
        """Return a warning if the weighted classes are out of balance, or a weight is set for a class that is
        absent.
        """
        pairs = profile.counts.get("pair", 0)
        good, bad = profile.counts.get("desirable", 0) + pairs, profile.counts.get("undesirable", 0) + pairs
        if not (good and bad):
            absent = "undesirable" if good else "desirable"
            unused = getattr(self, f"{absent}_weight") != 1
            return [f"has no {absent} answers, so {absent}_weight has no effect."] if unused else []
        pull, push = self.desirable_weight * good, self.undesirable_weight * bad
        if good == bad or push / _ROUNDING <= pull <= push * _MOST_DESIRABLE * _ROUNDING:
            return []
        if (good < bad and push) or not pull:
            key, low, high = "desirable_weight", push / good, push / good * _MOST_DESIRABLE
        else:
            key, low, high = "undesirable_weight", pull / bad / _MOST_DESIRABLE, pull / bad
        return [
            f"has {good:,} desirable and {bad:,} undesirable answers, and with their weights one class will "
            f"dominate. Set objective.{key} from {low:.3g} to {high:.3g}."
        ]

    @abstractmethod
    def _answer_losses(self, batch: Sequence[Example], probed: Scores | None) -> Callable[[Answers, Tensor], Losses]:
        """Return a function that computes each answer's loss from its label, with the batch's statistics fixed."""

    def begin(self, batch: Sequence[Example], probed: Scores | None) -> PackLoss:
        """Return a function that computes a pack's share of the batch's mean loss, weighted by class."""
        answer_losses, count = self._answer_losses(batch, probed), len(all_answers(batch))

        def pack_loss(scores: Scores, totals: Totals) -> Tensor:
            desirable, like = best_answers(scores.examples), scores.logps
            answers = pick_answers(scores, np.arange(len(desirable)), rewards=self.needs_rewards)
            returned = answer_losses(answers, indices(desirable, like).bool())
            losses, metrics = split_losses(returned, len(desirable), "answer")

            rewards, every = self.reward(answers).detach(), np.ones(len(desirable))
            add_means(totals, {"rewards/chosen": rewards}, desirable, like)
            add_means(totals, {"rewards/rejected": rewards}, ~desirable, like)
            add_reward_spread(totals, rewards, every)
            add_likelihoods(totals, scores, Pairing.of(scores.examples))
            add_means(totals, metrics, every, like)

            class_weights = np.where(desirable, self.desirable_weight, self.undesirable_weight)
            return (floats(class_weights * answer_weights(scores.examples), like) * losses).sum() / count

        return pack_loss


class UnpairedObjective(Unpaired):
    """The base of an objective on labelled answers. Annotated attributes are its parameters.

    It has `beta`, `desirable_weight` and `undesirable_weight` already, and applies the two weights.
    """

    @abstractmethod
    def loss(self, answers: Answers, desirable: Tensor) -> Losses:
        """Return one loss for each answer, or a tuple of that and a dict of metrics with one value for each answer."""

    def _answer_losses(self, batch: Sequence[Example], probed: Scores | None) -> Callable[[Answers, Tensor], Losses]:
        return self.loss


def _prospect_loss(gain: Tensor, desirable: Tensor) -> Tensor:
    return torch.sigmoid(torch.where(desirable, -gain, gain))


@builtin("apo_zero_unpaired")
class ApoZeroUnpaired(UnpairedObjective):
    """The unpaired APO-zero loss, which is KTO without the KL baseline."""

    def loss(self, answers: Answers, desirable: Tensor) -> Losses:
        """Return a loss for each answer that raises a desirable one's reward and lowers an undesirable one's."""
        return _prospect_loss(self.reward(answers), desirable)


def _with_previous(batch: Sequence[Example]) -> list[tuple[Example, Example, Answer]]:
    """Return, for each answer: its example, the previous answer's example, and that answer.

    The first wraps to the last.
    """
    ring = [(example, answer) for example in batch for answer in example.answers]
    return [(ring[index][0], *ring[index - 1]) for index in range(len(ring))] if len(ring) > 1 else []


def mismatched(batch: Sequence[Example], max_tokens: int | None) -> list[Example]:
    """Return each prompt paired with the previous answer in the batch, cut to `max_tokens`, for KTO's KL estimate."""
    probes = []
    for example, _, answer in _with_previous(batch):
        budget = None if max_tokens is None else max(max_tokens - len(example.prompt), 1)
        scored = None if answer.scored is None else answer.scored[:budget]
        stranger = Answer(answer.tokens[:budget], scored=scored, branches=answer.branches)
        if not stranger.length:  # the cut took every scored token, and an answer must have one
            stranger = replace(stranger, scored=np.arange(len(stranger.tokens)) == len(stranger.tokens) - 1)
        probes.append(replace(example, answers=(stranger,), weight=1.0))
    return probes


@builtin("kto")
class Kto(Unpaired):
    """The KTO loss, which compares each reward with a KL baseline estimated from mismatched prompts and answers."""

    default_shuffle = "examples"

    _mismatches: int = PrivateAttr(0)
    _same_prompt: int = PrivateAttr(0)
    _warned: bool = PrivateAttr(False)

    def probe(self) -> Probe | None:
        """Return the probe that pairs each prompt with another example's answer."""
        return mismatched

    def settings_objection(self, *, batch_size: int, reference_from_data: bool) -> str | None:
        """Return why the KL cannot be estimated, or None: a batch of one, or a reference from the data."""
        if batch_size == 1:
            return (
                "estimates its KL from the batch's other examples, so train.batch_size=1 cannot work. Raise "
                "train.batch_size (train.pack_tokens is what sets the memory), or use apo_zero_unpaired"
            )
        if reference_from_data:
            return (
                "scores prompts with other rows' answers, for which reference.mode=data has no values. Use "
                "reference.mode=auto, or apo_zero_unpaired"
            )
        return None

    def _answer_losses(self, batch: Sequence[Example], probed: Scores | None) -> Callable[[Answers, Tensor], Losses]:
        ring = _with_previous(batch)
        if not ring:
            return lambda answers, desirable: _prospect_loss(self.reward(answers), desirable)
        assert probed is not None
        assert probed.ref_logps is not None
        estimate = float((probed.logps - probed.ref_logps).mean())
        kl = max(estimate, 0.0)  # in this argument order, `max` keeps a NaN
        same_prompt = sum(np.array_equal(example.prompt, other.prompt) for example, other, _ in ring)
        kept = all_answers(probed.examples)
        cut = sum(len(part.tokens) < len(whole.tokens) for part, (*_, whole) in zip(kept, ring, strict=True))
        metrics = {
            "kl": kl,
            "kl/unclamped": estimate,
            "kl/same_prompt": same_prompt / len(ring),
            "kl/cut": cut / len(ring),
        }
        counted = False

        def losses(answers: Answers, desirable: Tensor) -> Losses:
            nonlocal counted
            if answers.logp.requires_grad and not counted:  # validation's order is not the user's to change
                counted = True
                self._watch_neighbours(same_prompt, len(ring))
            gain = self.beta * (answers.logratio - kl)
            # Repeated for each answer, a batch's value is also its mean over any split.
            repeated = {name: torch.full_like(gain, value) for name, value in metrics.items()}
            return _prospect_loss(gain, desirable), repeated

        return losses

    def _watch_neighbours(self, same_prompt: int, mismatches: int) -> None:
        self._same_prompt += same_prompt
        self._mismatches += mismatches
        # Warn at a quarter of all so far, plus one so that a single coincidence in a small batch is ignored.
        if self._same_prompt >= self._mismatches / 4 + 1 and not self._warned:
            self._warned = True
            log.warning(
                f"kto: {self._same_prompt / self._mismatches:.0%} of neighbouring examples have the same "
                "prompt (kl/same_prompt), so the KL estimate partly measures the rewards. Use "
                "train.shuffle=examples. With few prompts, or beside a pair objective, use apo_zero_unpaired."
            )

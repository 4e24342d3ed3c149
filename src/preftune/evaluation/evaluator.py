"""How a model is compared with its start, both at the end of a run and in `preftune eval`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from preftune.core.console import log
from preftune.core.types import Example
from preftune.evaluation.comparison import Comparison, Scored
from preftune.evaluation.evidence import ranking_evidence, sample_evidence
from preftune.evaluation.health import Finding, held_out_findings, training_findings
from preftune.evaluation.held_out import HOLDOUT_NAME, HeldOut
from preftune.evaluation.history import History
from preftune.evaluation.judged import judged_metrics, judged_outcomes, judged_pairs, paired_rewards
from preftune.evaluation.samples import Samples
from preftune.evaluation.subject import Subject, TokenLogps, over_batches, stop_if_asked, token_logps
from preftune.evaluation.verdict import conclude
from preftune.objectives.traits import Traits
from preftune.sampling.journal import Journal
from preftune.sampling.judges.metrics import reward_metrics
from preftune.sampling.judges.rewards import Group, Judges, Rewards
from preftune.sampling.sample import Sample
from preftune.sampling.sampler import Request, Sampler, Weights
from preftune.scoring.engine import Engine
from preftune.scoring.memory import within_memory
from preftune.scoring.output import by_answer
from preftune.scoring.reference import PrecomputedReference


class Evaluator:
    """Call `score_start` and `sample_start`, then `score` and `sample`, then `assess`.

    The two models may be one engine before and after training, or two that are loaded in turn.
    Every process makes each call but the last. On prompts alone, there is nothing to `score`.
    """

    def __init__(self, held_out: HeldOut, sampler: Sampler | None = None) -> None:
        self.held_out, self._sampler = held_out, sampler
        self.before: TokenLogps | None = None
        self.after: TokenLogps | None = None
        self.first_samples: dict[str, Any] | None = None  # JSON values, which a run keeps for resuming
        self._journal = Journal()  # so that validation and the verdict do not sample or judge the same twice

    def score_start(self, engine: Engine, cached: PrecomputedReference) -> None:
        def score(batch: Sequence[Example]) -> TokenLogps:
            stop_if_asked(self._sampler)
            return start_logps(engine, cached, batch)

        self.before = over_batches(self.held_out.batches, score, "scoring the starting model")

    def score(self, engine: Engine) -> None:
        self.after = over_batches(self.held_out.batches, partial(self._logps, engine), "scoring the tuned model")

    def sample_start(self, engine: Engine, kept: dict[str, Any] | None = None, weights: Weights | None = None) -> None:
        """`kept` is an earlier `first_samples`, which is used if it is of the same prompts and settings."""
        key = self.held_out.sampling_key
        if kept and kept["key"] == key:
            self.first_samples = kept
        elif self.held_out.prompts:
            log.info(f"Sampling the starting model's answers to {len(self.held_out.prompts)} prompts (eval.samples).")
            samples = self._generate(weights or Weights.of(engine, None))
            self.first_samples = {"key": key, "samples": list(map(vars, samples)), "logps": self._sums(engine, samples)}

    def sample(self, engine: Engine, weights: Weights | None = None) -> Samples | None:
        if self.first_samples is None:
            return None
        before, after = self._first(), self._generate(weights or Weights.of(engine, None))
        return Samples(before, after, np.subtract(self.first_samples["logps"], self._sums(engine, before)).tolist())

    def ask_server(self, model: Subject) -> tuple[TokenLogps, list[Sample]]:
        """In place of the four calls above, for each side: its scores of the examples, and its answers."""
        logps = over_batches(self.held_out.batches, model.logps, "scoring")
        requests = list(map(Request, self.held_out.written_prompts))
        return logps, [one for (one,) in model.sampler.answers(model.weights, requests)]

    def validate(self, judges: Judges, weights: Weights, step: tuple[int, int]) -> dict[str, float]:
        """The judges' view of one answer to each prompt. One that compares two needs `sample_start` first."""
        assert self._sampler is not None
        prompts, answers = self.held_out.written_prompts, self._generate(weights)
        groups = [Group(prompt, [answer]) for prompt, answer in zip(prompts, answers, strict=True)]
        if not judges.judges[0].pairwise:
            return reward_metrics(groups, judges.rewards(groups, self._journal, self._sampler.must_stop, step))
        both = paired_rewards(judges, prompts, Samples(self._first(), answers), self._journal, self._sampler.must_stop)
        return reward_metrics(groups, Rewards([[None if np.isnan(one) else float(one)] for one in both[1]]))

    def _first(self) -> list[Sample]:
        assert self.first_samples is not None
        return [Sample(**sample) for sample in self.first_samples["samples"]]

    def compare(self, traits: Traits) -> Comparison:
        rows = zip(self.held_out.examples, self.before or [], self.after or [], strict=True)
        return Comparison([Scored(*row) for row in rows], traits)

    def assess(
        self,
        samples: Samples | None,
        traits: Traits,
        *,
        history: History | None,
        trained_prompts: int | None,
        judge: Judges | None = None,
        journal: Journal | None = None,
        notes: Sequence[str] = (),
    ) -> dict[str, Any]:
        """What evaluation.json holds. `trained_prompts` counts the held-out prompts that were trained on."""
        held_out, before, after = self.held_out, self.before or [], self.after or []
        evaluation: dict[str, Any] = {"data": held_out.name, "data_fingerprint": held_out.corpus.fingerprint}
        logps = [part for answers in (*before, *after) for part in answers]
        if not np.isfinite(np.concatenate([*logps, samples.log_ratios if samples else []])).all():
            advice = traits.advice("lower optim.lr", "set {fp32}")
            broken = Finding("degenerate", "Some log-probabilities are NaN or infinite.", advice, "harm")
            return evaluation | {"result": conclude({}, [broken], notes)}

        comparison = self.compare(traits) if held_out.examples else None
        metrics = comparison.metrics() if comparison else {"prompts": len(held_out.prompts)}
        metrics |= samples.metrics() if samples else {}
        if judge is not None and samples:
            rewards = paired_rewards(judge, held_out.written_prompts, samples, journal or self._journal)
            metrics |= judged_metrics(rewards, samples)
            evaluation["outcomes"] = judged_outcomes(rewards, held_out.written_prompts)
            if not comparison:
                evaluation["judged_pairs"] = judged_pairs(rewards, held_out.written_prompts, samples)
        if self._sampler is not None:
            evaluation["temperature"] = self._sampler.settings.temperature
        if left_out := held_out.corpus.trained_prompts:
            metrics |= {"trained_prompts_left_out": left_out}
            notes = [*notes, f"{left_out:,} of the data's prompts were also trained on, and are left out."]
        findings = list(held_out_findings(metrics, samples, traits, trained_prompts))
        if history is not None:
            # The curves only estimate the chosen answers' fall, which has now been measured.
            findings += [finding for finding in training_findings(history) if finding.check != "chosen_collapse"]
        if not held_out.prompts and traits.judged_by != "scores":
            notes = [*notes, "With eval.samples=0, the model's own answers were not checked."]
        raising = ["raise {holdout}"] if held_out.name == HOLDOUT_NAME else []
        more_prompts = traits.advice(*raising, "run `preftune eval` with more --data")
        if comparison:
            evaluation |= ranking_evidence(comparison, held_out) | {"outcomes": comparison.outcomes()}
        evaluation["samples"] = sample_evidence(samples, held_out) if samples else []
        return evaluation | {"result": conclude(metrics, findings, notes, more_prompts)}

    def _logps(self, engine: Engine, batch: Sequence[Example]) -> TokenLogps:
        stop_if_asked(self._sampler)
        return token_logps(engine, batch)

    def _sums(self, engine: Engine, samples: Sequence[Sample]) -> list[float]:
        batch = []
        for example, sample in zip(self.held_out.prompts, samples, strict=True):
            prompt, answer = sample.as_answer(example.prompt)
            batch.append(replace(example, prompt=prompt, answers=(answer,), final_token=False))
        return [float(logps.sum(dtype=np.float64)) for (logps,) in self._logps(engine, batch)]

    def _generate(self, weights: Weights) -> list[Sample]:
        assert self._sampler is not None
        requests = list(map(Request, self.held_out.written_prompts))
        journal = None if weights.version is None else self._journal
        title = "" if self.held_out.examples or journal else "sampling"  # in a run, the loop's own bar is showing
        return [one for (one,) in self._sampler.answers(weights, requests, journal, title)]


def start_logps(engine: Engine, cached: PrecomputedReference, batch: Sequence[Example]) -> TokenLogps:
    if engine.spec.source.rewards and not engine.spec.source.is_reward_model:  # a new head can only guess
        return [[np.zeros(answer.length, np.float32) for answer in one.answers] for one in batch]
    within_memory(engine, batch, partial(cached.fill, engine, batch))
    return by_answer(batch, cached.score(batch))

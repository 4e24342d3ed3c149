"""The usual data of a comparison: held-out examples to score, and their prompts to answer and perhaps judge."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from preftune.core.console import log
from preftune.core.errors import first_line
from preftune.core.types import Example, prompt_key
from preftune.evaluation.compare import Assessment, Evaluator
from preftune.evaluation.comparison import Comparison, Scored
from preftune.evaluation.distilled import TeacherDivergence, divergence_metrics, divergence_outcomes
from preftune.evaluation.evidence import answers_side_by_side, ranking_evidence
from preftune.evaluation.health import SPOILT_SHARE, Finding, held_out_findings
from preftune.evaluation.held_out import HOLDOUT_NAME, HeldOut
from preftune.evaluation.judged import PairedRewards, judged_metrics, judged_outcomes, judged_pairs, reward_means
from preftune.evaluation.lengthening import lengthened, with_whole_answers
from preftune.evaluation.samples import Samples
from preftune.evaluation.settings import Sampling, Settings
from preftune.evaluation.statistics import Metrics
from preftune.evaluation.style import style_metrics
from preftune.evaluation.subject import Subject, TokenLogps
from preftune.evaluation.verdict import gain_name
from preftune.sampling.client import ServerError
from preftune.sampling.generation import GenerationError
from preftune.sampling.journal import Journal
from preftune.sampling.judges.metrics import reward_metrics
from preftune.sampling.judges.rewards import Group, Judges, Rewards
from preftune.sampling.sample import Sample
from preftune.sampling.thinking import split_without_prompt


@dataclass
class HeldOutEvaluator(Evaluator):
    """Compares two models on held-out data, by their log-probabilities and by their own answers."""

    held_out: HeldOut
    judges: Judges | None = None
    trained_prompts: int | None = 0  # how many of the held-out prompts were trained on. None if that is not known
    findings: Sequence[Finding] = ()  # from the curves of training
    notes: list[str] = field(default_factory=list)
    generates: bool = True  # whether the models can
    must_generate: bool = True  # else a failure to generate is noted, and the scores alone decide
    journal: Journal = field(default_factory=Journal)  # of the judges' verdicts
    must_stop: Callable[[], object] = lambda: None
    divergence: TeacherDivergence | None = None  # in distillation
    _divergences: list[np.ndarray] = field(default_factory=list)  # as `_logps`, by example or else by prompt
    _logps: list[TokenLogps] = field(default_factory=list)  # the start's, and the tuned model's
    _samples: Samples | None = None
    _greedy: Samples | None = None
    _failed: bool = False

    def measure_start(self, start: Subject, settings: Settings) -> None:
        """Score the held-out data with the starting model, and sample its answers."""
        self._logps = [start.held_out_logps(self.held_out.batches, "scoring the starting model")]
        if self._answers_prompts:
            log.info(f"Sampling both models' answers to {len(self.held_out.prompts)} prompts (eval.samples).")
            self._sampling(partial(self._sample_start, start, settings))
        if self.divergence is not None:
            own = self.held_out.examples or self._answered(self.start_answers(start, settings.sampling))
            self._divergences = [self.divergence.of(start, own)]

    def measure_tuned(self, start: Subject, tuned: Subject, settings: Settings) -> None:
        """Score the held-out data with the tuned model, and sample its answers."""
        self._logps[1:] = [tuned.held_out_logps(self.held_out.batches, "scoring the tuned model")]
        self._samples = self._greedy = None
        if self.divergence is not None:
            prompts = self.held_out.written_prompts
            own = self.held_out.examples or self._answered(tuned.sample(prompts, settings.sampling, title=self._title))
            self._divergences[1:] = [self.divergence.of(tuned, own)]
        if self._answers_prompts:
            self._sampling(partial(self._sample_tuned, start, tuned, settings))
            if self._failed:
                evidence, advice = "The start can write answers, and sampling the tuned model failed.", "See why above."
                self.findings = [*self.findings, Finding("degenerate", evidence, advice, "doubt")]

    @property
    def _answers_prompts(self) -> bool:
        return bool(self.held_out.prompts) and self.generates and not self._failed

    def _sampling(self, work: Callable[[], object]) -> None:
        try:
            work()
        except (GenerationError, ServerError) as error:
            if self.must_generate:
                raise
            self._failed = True
            self.notes.append(f"The model's own answers were not checked ({first_line(error).rstrip('.')}).")
            log.warning(self.notes[-1])

    def _sample_start(self, start: Subject, settings: Settings) -> None:
        self._start_logps(start, settings.sampling)
        if self._shows_greedy(settings):
            self.start_answers(start, settings.sampling.greedy)

    def _sample_tuned(self, start: Subject, tuned: Subject, settings: Settings) -> None:
        prompts, sampling = self.held_out.written_prompts, settings.sampling
        samples = self.samples(start, tuned, settings)
        if self._shows_greedy(settings):
            first = self.start_answers(start, sampling.greedy)
            greedy = Samples(first, tuned.sample(prompts, sampling.greedy, drafts=first))
            self._greedy = self._lengthened(greedy, start, tuned, sampling.greedy)
        self._samples = self._lengthened(samples, start, tuned, sampling)

    def _shows_greedy(self, settings: Settings) -> bool:
        return self.judges is not None and settings.sampling.temperature > 0

    def start_answers(self, start: Subject, sampling: Sampling) -> list[Sample]:
        """Return the starting model's answers to the held-out prompts, from its cache if possible."""
        return self._cached(start, sampling).sample(self.held_out.written_prompts, sampling, title=self._title)

    def samples(self, start: Subject, tuned: Subject, settings: Settings) -> Samples:
        """Return both models' answers, with how much less likely the tuned model finds the start's."""
        before, start_logps = self.start_answers(start, settings.sampling), self._start_logps(start, settings.sampling)
        after = tuned.sample(self.held_out.written_prompts, settings.sampling, title=self._title)
        return Samples(before, after, np.subtract(start_logps, self._sums(tuned, before)).tolist())

    @property
    def _title(self) -> str:
        return "" if self.held_out.examples and not self.judges else "sampling"  # a handful of answers needs no bar

    def _cached(self, start: Subject, sampling: Sampling) -> Subject:
        """Return the starting model with a cache for its answers, where one is safe and useful.

        Episodes are not cached, since they depend on the environment's code. A job's journal already keeps answers.
        """
        if start.journal.path or (sampling.plays and start.get_sampler().environment):
            return start
        return start.cached(("held out", self.held_out.sampled_keys, vars(sampling)))

    def _start_logps(self, start: Subject, sampling: Sampling) -> list[float]:
        answers = self.start_answers(start, sampling)
        identity = "logps", self.held_out.sampled_keys, [one.tokens for one in answers]
        return list(self._cached(start, sampling).remembered(identity, partial(self._sums, start, answers)))

    def _sums(self, model: Subject, samples: Sequence[Sample]) -> list[float]:
        """Return each answer's log-probability. A server is not asked, since it may be unable to say."""
        if model.weights.engine is None or not all(one.tokens for one in samples):
            return []
        return [float(logps.sum(dtype=np.float64)) for (logps,) in model.logps(self._answered(samples))]

    def _answered(self, samples: Sequence[Sample]) -> list[Example]:
        """Return the held-out prompts with these answers."""
        batch = []
        for example, sample in zip(self.held_out.prompts, samples, strict=True):
            prompt, answer = sample.as_answer(example.prompt)
            batch.append(replace(example, prompt=prompt, answers=(answer,), final_token=False))
        return batch

    def _lengthened(self, samples: Samples, start: Subject, tuned: Subject, sampling: Sampling) -> Samples:
        """Return the samples, with a higher token limit for cut-off answers where that matters.

        With a judge it always matters. Without one, it does only if many answers that used to end are now cut off.
        """
        prompts = self.held_out.written_prompts
        if self.judges is not None:
            return with_whole_answers(samples, self._cached(start, sampling), tuned, prompts, sampling)
        ended = [at for at, one in enumerate(samples.before) if one.ended]
        if sampling.is_fixed or len(ended) - sum(one.ended for one in samples.after) < SPOILT_SHARE * len(prompts):
            return samples
        return replace(samples, after=lengthened(samples.after, ended, tuned, prompts, sampling))

    def validate(self, start: Subject, model: Subject, settings: Settings, step: tuple[int, int]) -> dict[str, float]:
        """Return what the judges and the teacher make of one answer to each prompt, as a line of validation."""
        prompts, sampling = self.held_out.written_prompts, settings.sampling
        answers = (model if step[0] else self._cached(start, sampling)).sample(prompts, sampling)
        groups = [Group(prompt, [answer]) for prompt, answer in zip(prompts, answers, strict=True)]
        if self.judges is None:
            rewards = Rewards.unjudged(groups)
        elif self.judges.judges[0].pairwise:
            totals = self._rewards(Samples(self.start_answers(start, sampling), answers)).totals[1]
            rewards = Rewards([[None if np.isnan(one) else float(one)] for one in totals])
        else:
            rewards = self.judges.rewards(groups, self.journal, self.must_stop, step)
        metrics = reward_metrics(groups, rewards)
        if self.divergence is not None:
            metrics["divergence"] = float(self.divergence.of(model, self._answered(answers)).mean())
        return metrics

    def _rewards(self, samples: Samples) -> PairedRewards:
        assert self.judges is not None
        return PairedRewards.of(self.judges, self.held_out.written_prompts, samples, self.journal, self.must_stop)

    def assess(self, settings: Settings) -> Assessment:
        """Turn the measurements into figures, findings and evidence for the report."""
        held_out, samples, traits = self.held_out, self._samples, settings.traits
        evidence: dict[str, Any] = {"data": held_out.name, "data_fingerprint": held_out.corpus.fingerprint}
        logps = [part for side in self._logps for answers in side for part in answers]
        if not np.isfinite(np.concatenate([*logps, *self._divergences, samples.log_ratios if samples else []])).all():
            advice = traits.advice("lower optim.lr", "set {fp32}")
            broken = Finding("degenerate", "Some log-probabilities are NaN or infinite.", advice, "harm")
            return Assessment(findings=[broken], notes=self.notes, evidence=evidence)

        rows = zip(held_out.examples, *self._logps, strict=True)
        tasks = dict(zip(held_out.corpus.prompt_keys.tolist(), held_out.corpus.task_keys.tolist(), strict=True))
        comparison = Comparison([Scored(*row) for row in rows], traits, tasks) if held_out.examples else None
        figures = comparison.metrics() if comparison else {"prompts": len(held_out.prompts)}
        evidence |= {"temperature": settings.sampling.temperature, "samples": []}
        if samples:
            figures |= samples.metrics() | (self._style(comparison, samples) if comparison else {})
            evidence["samples"] = answers_side_by_side(samples, held_out.written_prompts)
        if samples and self.judges:
            rewards = self._rewards(samples)
            figures |= judged_metrics(rewards, samples)
            figures |= reward_means("samples/greedy", self._rewards(self._greedy)) if self._greedy else {}
            evidence["outcomes"] = judged_outcomes(rewards, held_out.written_prompts)
            evidence["samples"] = answers_side_by_side(samples, held_out.written_prompts, rewards.shown)
            if not comparison:
                evidence["judged_pairs"] = judged_pairs(rewards.leads, held_out.written_prompts, samples)
        if comparison:
            evidence |= ranking_evidence(comparison, held_out) | {"outcomes": comparison.outcomes()}
        if self.divergence is not None:
            keys = [tasks.get(key, key) for key in map(prompt_key, (one.prompt for one in held_out.examples))]
            owners = np.unique(keys, return_inverse=True)[1].tolist() if keys else list(range(len(held_out.prompts)))
            before, after = self._divergences
            figures |= divergence_metrics(before, after, owners)
            if gain_name(figures) == "divergence_change":
                name = f"{held_out.corpus.fingerprint} {self.divergence.kind}"
                evidence["outcomes"] = divergence_outcomes(before, after, owners, name)
                if samples and not comparison:
                    evidence["judged_pairs"] = judged_pairs(before - after, held_out.written_prompts, samples)

        notes = list(self.notes)
        if left_out := held_out.corpus.trained_prompts:
            figures["trained_prompts_left_out"] = left_out
            notes.append(f"{left_out:,} of the data's prompts were also trained on, and are left out.")
        if not held_out.prompts and traits.judged_by != "scores":
            notes.append("With eval.samples=0, the model's own answers were not checked.")
        if samples and not all(one.ended for one in (*samples.before, *samples.after)):
            notes.append(f"To give the answers more tokens, raise {settings.length_key}.")
        findings = list(held_out_findings(figures, samples, traits, self.trained_prompts))
        # The curves only estimate the chosen answers' fall, which has now been measured.
        findings += [finding for finding in self.findings if finding.check != "chosen_collapse"]
        raising = ["raise {holdout}"] if held_out.name == HOLDOUT_NAME else []
        why_not = traits.advice(*raising, "run `preftune eval` with more --data")
        return Assessment(figures, findings, notes, why_not, evidence)

    def _style(self, comparison: Comparison, samples: Samples) -> Metrics:
        if comparison.judged_by != "preferences" or not comparison.is_whole.all():
            return {}
        answers = [answer for item in comparison.scored for answer in item.example.answers]
        decode = partial(self.held_out.tokenizer.decode, skip_special_tokens=True)
        texts = [split_without_prompt(decode(answer.tokens.tolist())).final_answer for answer in answers]
        leads = comparison.as_chosen - comparison.as_rejected
        sides = ([text for text, lead in zip(texts, leads, strict=True) if lead * sign > 0] for sign in (1, -1))
        own = (
            [one.transcript if one.episode else one.split.final_answer for one in side]
            for side in (samples.before, samples.after)
        )
        return style_metrics(*sides, *own)

"""The ways in which a run goes wrong. Each check gives its evidence, and the setting to change."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean, median
from typing import Literal

import numpy as np

from preftune.evaluation.history import History
from preftune.evaluation.samples import Samples
from preftune.evaluation.statistics import Metrics, shown
from preftune.objectives.traits import Traits

_FEWEST_STEPS, _RECENT_STEPS = 10, 5
_PAST_WARM_UP = 0.3  # of the run
_STUCK_MARGIN = 0.05
_STUCK_LOSS_SHARE = 1e-3
_DISAGREEMENT_PER_TOKEN = 0.01
_COLLAPSE_PER_TOKEN = 0.5
_OVERFIT_RISE = 0.1  # of the first validation loss
_LENGTH_GROWTH, _LENGTH_SHIFT = 1.5, 0.1
SPOILT_SHARE, _BY_CHANCE = 0.25, 0.02
_DIVERSITY_LEFT, _SHORT_ANSWER_TOKENS = 1 / 3, 32
_FEWEST_SAMPLES = 4
_DRIFT_PER_TOKEN = 0.5
_STYLE_SHOWN, _STYLE_GAINED = 0.5, 0.25  # shares of a model's answers, either of which shows a style
_MOSTLY_TIED, _LEAST_ENTROPY = 0.9, 0.02

UNCHANGED = "unchanged"  # the finding that the model's own answers show nothing of the gain
_GENTLER = "lower optim.lr", "raise {beta}", "raise {sft_weight} for more SFT loss"
_LENGTH_BLIND = "balance the lengths in the data", "set {length_average}=true"


@dataclass(frozen=True)
class Finding:
    """A problem that was noticed in a run: its name, the evidence for it, and what to do."""

    check: str
    evidence: str
    advice: str
    # On the verdict: `doubt` rules out "better", and `harm` makes it "worse".
    effect: Literal["none", "doubt", "harm"] = "none"

    def __str__(self) -> str:
        return f"{self.evidence} {self.advice}"


def training_findings(history: History) -> Iterator[Finding]:
    """Yield the problems that the training metrics show so far."""
    on_files = _first_step, _nothing_learned, _chosen_falling, _overfitting
    for check in (_all_tied,) if history.record.get("online") else on_files:
        yield from check(history)


def held_out_findings(
    metrics: Metrics, samples: Samples | None, traits: Traits, trained: int | None
) -> Iterator[Finding]:
    """Yield the problems that the held-out figures and the sampled answers show.

    `trained` is the number of held-out prompts that were also trained on, or None if that is not known.
    """
    if samples is not None:
        yield from sample_findings(metrics, samples, traits, "examples" not in metrics)
        yield from _unchanged(metrics, traits)
    yield from _gain_is_length(metrics)
    yield from _greedy_fell(metrics)
    yield from _unjudged(metrics)
    yield from _chosen_fell(metrics, traits)
    if traits.judged_by != "loss":
        yield from _ranked_by_length(metrics, traits)
    if trained is None:
        evidence = "The run's training data cannot be read as it was, so these prompts may have been trained on."
        advice = "Put it back, or compare the models with --model, --reference and --data, and no run folder."
        yield Finding("not_held_out", evidence, advice, "doubt")
    elif trained:
        evidence = f"{trained:,} of these prompts were also trained on, so the figures look better than they are."
        advice = "Give eval.data, or --data, only unseen prompts."
        yield Finding("not_held_out", evidence, advice, "doubt" if 2 * trained > metrics["prompts"] else "none")


def sample_findings(metrics: Metrics, samples: Samples, traits: Traits, judged: bool = False) -> Iterator[Finding]:
    """Yield the problems in the tuned model's own answers, such as loops, drift or growing length."""
    if len(samples.before) >= _FEWEST_SAMPLES:
        yield from _cut_in_thought(samples)
        yield from _degenerate(metrics, samples, traits, judged)
        if traits.judged_by != "loss":  # SFT is meant to change how a model writes
            yield from _drift(metrics, traits)
            yield from _growth(samples, traits, judged)


def _all_tied(history: History) -> Iterator[Finding]:
    lines = [line for line in history.lines if line["split"] == "train"]

    def mean(name: str) -> float:
        return fmean(line.get(name, math.nan) for line in lines)

    if not lines or not mean("frac_reward_zero_std") > _MOSTLY_TIED:
        return
    why, advice = f"The judge gives them about {mean('reward'):.3g}", "Use a judge that gives partial credit"
    if mean("frac_unjudged") > 0.5:
        why, advice = "The judge gives most of them no verdict", "Check what it returns"
    elif mean("completions/clipped_ratio") > 0.5:
        why, advice = f"{mean('completions/clipped_ratio'):.0%} are cut off", "Raise sample.max_tokens"
        if mean("episodes/max_turns") > 0.5:
            advice = "Raise env.max_turns"
        elif mean("episodes/environment_tokens") > 0:
            advice += ", which also counts the tokens of tools and replies, unlike `length`"
    elif mean("entropy") < _LEAST_ENTROPY:
        why, advice = "The model writes the same answer each time", "Raise sample.temperature"
    else:
        advice += ", prompts that the model gets right only sometimes, or a higher sample.count"
    effect = "Only the KL term acts on" if any("kl" in line for line in lines) else "Nothing is learnt from"
    evidence = f"{effect} answers that tie, and they do for {mean('frac_reward_zero_std'):.0%} of prompts."
    yield Finding("tied", f"{evidence} {why}.", f"{advice}.")


def _first_step(history: History) -> Iterator[Finding]:
    if history.traits.logged_beta is None:
        return
    untrained = [line for line in history.lines[:2] if (line["split"], line["step"]) in (("val", 0), ("train", 1))]
    rewards = [abs(line.get(f"rewards/{side}", 0.0)) for line in untrained for side in ("chosen", "rejected")]
    gap = history.logp_change(max(rewards, default=0.0))
    if gap > _DISAGREEMENT_PER_TOKEN * max(history.answer_tokens, 10):
        advice = history.traits.advice("to find the cause, set reference.cache=false", "set {fp32}")
        if history.settings["reference"].get("mode") == "data":
            advice = "The data's ref_logp is another model's or template's: run `preftune score` again."
        if history.settings["reference"].get("path"):
            advice = "Remove reference.path, unless you mean it to be another model."
        evidence = f"Before any update, the reference's log-probability of an answer is {gap:.3g} off the model's."
        yield Finding("first_step", evidence, advice)


def _nothing_learned(history: History) -> Iterator[Finding]:
    early = history.step < _PAST_WARM_UP * history.record["steps"] and history.record["status"] != "finished"
    if history.step < _FEWEST_STEPS or early:
        return
    advice = history.traits.advice(
        f"raise optim.lr from {history.settings['optim']['lr']:g}", "raise {duration}", "check the labels"
    )
    if history.settings["reference"].get("sync_every"):
        advice = "The reference follows the policy: raise reference.sync_every, or optim.lr."
    margins, losses = _recent(history, "rewards/margins"), history.curve("val", "loss")
    if history.traits.logged_beta is not None and margins:
        if abs(history.logp_change(fmean(margins))) < _STUCK_MARGIN:
            evidence = (
                f"Nothing is learned: by step {history.step} the reward margin is {fmean(margins):.1e} "
                f"and the loss is stuck at {fmean(_recent(history, 'loss') or [math.nan]):.4f}."
            )
            yield Finding("nothing_learned", evidence, advice, "doubt")
    elif losses and losses[-1][0] >= _FEWEST_STEPS:
        first = losses[0][1]
        if all(abs(loss - first) <= _STUCK_LOSS_SHARE * abs(first) for _, loss in losses):
            evidence = f"Nothing is learned: by step {losses[-1][0]} the validation loss is still {first:.4f}."
            yield Finding("nothing_learned", evidence, advice, "doubt")


def _chosen_falling(history: History) -> Iterator[Finding]:
    validated, rewards = history.curve("val", "logps/chosen"), _recent(history, "rewards/chosen")
    reference = history.settings["reference"]
    own_reference = not reference.get("path") and history.traits.logged_beta is not None
    if validated:
        fall = validated[0][1] - validated[-1][1]
    elif own_reference and len(rewards) >= _RECENT_STEPS:
        fall = -history.logp_change(median(rewards[-_RECENT_STEPS:]))
    else:
        return
    if fall / history.answer_tokens > _COLLAPSE_PER_TOKEN:
        yield _collapse(fall, fall / history.answer_tokens, history.traits)


def _chosen_fell(metrics: Metrics, traits: Traits) -> Iterator[Finding]:
    name = "logps/chosen_change_per_token"
    if name in metrics and metrics[name] < -_COLLAPSE_PER_TOKEN and metrics[f"{name}_interval"][1] < 0:
        yield _collapse(-metrics["logps/chosen_change"], -metrics[name], traits)


def _collapse(fall: float, per_token: float, traits: Traits) -> Finding:
    return Finding(
        "chosen_collapse",
        f"The chosen answers are becoming unlikely: their log-probability fell by {fall:.3g}, so that a typical "
        f"token has {math.exp(-per_token):.0%} of the probability that it had.",
        traits.advice("raise {sft_weight} for more SFT loss", "raise DPO-Positive's {penalty}", "lower optim.lr"),
        "doubt",
    )


def _overfitting(history: History) -> Iterator[Finding]:
    losses, trained = history.curve("val", "loss"), _recent(history, "loss")
    if len(losses) < 2 or not trained:
        return
    (best_step, best), (step, last) = min(losses, key=lambda point: point[1]), losses[-1]
    if last - best > _OVERFIT_RISE * abs(losses[0][1]) and fmean(trained) < best:
        evidence = (
            f"It overfits: the validation loss rose from {best:.3f} at step {best_step} to {last:.3f} at step "
            f"{step}, while the training loss fell to {fmean(trained):.3f}."
        )
        advice = history.traits.advice("lower {duration}", "set eval.stop.patience", "set checkpoint.keep_best")
        yield Finding("overfitting", evidence, advice)


def _ranked_by_length(metrics: Metrics, traits: Traits) -> Iterator[Finding]:
    for favoured, other in (("longer", "shorter"), ("shorter", "longer")):
        names = [f"rewards/accuracies_chosen_{side}" for side in (favoured, other)]
        right, wrong = (metrics.get(f"{name}_interval") for name in names)
        if right and wrong and wrong[1] < 0.5 < right[0]:
            evidence = (
                f"The model learned length: reward accuracy is {metrics[names[0]]:.2f} where the chosen answer is the "
                f"{favoured}, and {metrics[names[1]]:.2f} where it is the {other}."
            )
            yield Finding("length", evidence, traits.advice(*_LENGTH_BLIND), "doubt")


def _growth(samples: Samples, traits: Traits, judged: bool) -> Iterator[Finding]:
    before, after = samples.measures()["length"]
    if after.mean() >= _LENGTH_GROWTH * before.mean() and _beyond_chance(after > before, after < before):
        evidence = f"Answers grew from {before.mean():.0f} to {after.mean():.0f} tokens."
        advice = "Set judge.length_penalty, unless longer answers are the aim."
        yield Finding("length", evidence, advice if judged else traits.advice(*_LENGTH_BLIND))


def _gain_is_length(metrics: Metrics) -> Iterator[Finding]:
    if metrics.get("samples/reward_change_interval", [0])[0] <= 0:
        return
    gain, left = metrics["samples/reward_change"], metrics["samples/reward_change_at_equal_length"]
    growth, (low, high) = metrics["samples/length_change"], metrics["samples/length_change_interval"]
    if low * high > 0 and abs(growth) >= _LENGTH_SHIFT * metrics["samples/length_before"] and left < gain / 2:
        way = "longer" if growth > 0 else "shorter"
        evidence = (
            f"The gain is mostly length: answers became {abs(growth):.3g} tokens {way}, "
            f"and at equal length the reward would change by {left:+.3g}, not {gain:+.3g}."
        )
        if growth > 0:
            yield Finding("length", evidence, "Set judge.length_penalty, unless longer answers are the aim.", "doubt")
        else:
            yield Finding("length", evidence, "Check that the judge is meant to reward brevity.")


def _degenerate(metrics: Metrics, samples: Samples, traits: Traits, judged: bool) -> Iterator[Finding]:
    measures, count = samples.measures(), len(samples.before)
    endless = ~measures["ended"] & ~measures["cut_in_thought"]
    faults = {"loop": measures["looping"], "do not end": endless, "are empty": measures["empty"]}
    signs = []
    for fault, (before, after) in faults.items():
        spoilt, mended = after & ~before, before & ~after
        if spoilt.all() or (after.mean() - before.mean() >= SPOILT_SHARE and _beyond_chance(spoilt, mended)):
            signs.append(f"{after.sum()} of {count} {fault}, against {before.sum()} before")
    was, now = metrics["samples/diversity_before"], metrics["samples/diversity"]
    # On a task with short answers, such as a number or a label, right ones are alike. A judge or the loss can tell.
    may_be_right = (judged or traits.judged_by == "loss") and metrics["samples/length"] <= _SHORT_ANSWER_TOKENS
    if now < _DIVERSITY_LEFT * was and not may_be_right and not measures["cut_in_thought"].any():
        signs.append(f"their diversity fell from {was:.2f} to {now:.2f}")
    if signs:
        evidence = f"The model's own answers got worse: {'; '.join(signs)}."
        yield Finding("degenerate", evidence, traits.advice(*_GENTLER), "harm")


def _cut_in_thought(samples: Samples) -> Iterator[Finding]:
    before, after = samples.measures()["cut_in_thought"]
    if (before | after).mean() >= SPOILT_SHARE or _beyond_chance(after & ~before, before & ~after):
        evidence = (
            f"{after.sum()} of {len(after)} answers were cut off in mid-thought (before tuning: {before.sum()}), "
            "so what they would have said is not known."
        )
        yield Finding("cut_off", evidence, "Raise eval.sample_tokens, as far as the model's context allows.", "doubt")


def _unchanged(metrics: Metrics, traits: Traits) -> Iterator[Finding]:
    """Find a model that ranks the data's answers as wanted, and does not write that way itself."""
    if "examples" not in metrics or metrics["samples"] < _FEWEST_SAMPLES:
        return
    was, now = metrics.get("samples/style_before", 0), metrics.get("samples/style", 1)
    if now < _STYLE_SHOWN and now - was < _STYLE_GAINED:
        evidence = f"do not show the preferred style: {now:.0%} of them have it (before: {was:.0%})"
    elif not metrics["samples/changed"]:
        evidence = f"did not change: all {metrics['samples']} are the same as before, word for word"
    else:
        return
    advice = traits.advice("raise optim.lr", "raise {duration}", "raise {sft_weight} for more SFT loss")
    yield Finding(UNCHANGED, f"The model's own answers {evidence}.", advice)


def _greedy_fell(metrics: Metrics) -> Iterator[Finding]:
    if metrics.get("samples/greedy/reward_change_interval", [0, 0])[1] < 0:
        evidence = (
            f"With greedy decoding, the judge's reward fell: {shown(metrics, 'samples/greedy/reward_change', '+.3f')}."
        )
        yield Finding("greedy", evidence, "Serve it at the temperature of this evaluation, or lower optim.lr.", "doubt")


def _unjudged(metrics: Metrics) -> Iterator[Finding]:
    if (count := metrics.get("samples/unjudged_tuned", 0)) >= SPOILT_SHARE * metrics.get("samples", 1):
        evidence = f"The judge could not score {count} of the {metrics['samples']} new answers, and could the old ones."
        yield Finding("unjudged", evidence, "Read them in the report, and have the judge score such answers.", "doubt")


def _drift(metrics: Metrics, traits: Traits) -> Iterator[Finding]:
    if metrics.get("samples/kl_interval", [0])[0] > _DRIFT_PER_TOKEN:
        evidence = f"The model has moved far: its KL divergence per token is {shown(metrics, 'samples/kl')}."
        yield Finding("drift", evidence, traits.advice("raise {beta}", "lower optim.lr", "lower {duration}"))


def _recent(history: History, name: str) -> list[float]:
    """Return a metric's values in the last quarter of the training lines, or in the last few if that is more."""
    values = [value for _, value in history.curve("train", name)]
    return values[-max(len(values) // 4, _RECENT_STEPS) :]


def _beyond_chance(rose: np.ndarray, fell: np.ndarray) -> bool:
    """Return whether more items rose than fell, by a one-sided sign test."""
    changed = int(rose.sum() + fell.sum())
    return bool(sum(math.comb(changed, n) for n in range(int(rose.sum()), changed + 1)) / 2**changed < _BY_CHANCE)

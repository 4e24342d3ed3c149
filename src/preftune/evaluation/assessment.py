"""From two models' scores and samples to the result, the same at the end of a run and in `preftune eval`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from preftune.evaluation.comparison import Comparison, Scored
from preftune.evaluation.exhibits import ranking_exhibits, sample_exhibits
from preftune.evaluation.health import Finding, held_out_findings, training_findings
from preftune.evaluation.held_out import HeldOut, TokenLogps
from preftune.evaluation.history import History
from preftune.evaluation.reward import Reward
from preftune.evaluation.samples import Samples
from preftune.evaluation.statistics import Metrics
from preftune.evaluation.verdict import conclude


def assess(
    held_out: HeldOut,
    before: TokenLogps,
    after: TokenLogps,
    samples: Samples | None,
    reward: Reward,
    *,
    history: History | None = None,
    trained_prompts: int = 0,
    judged: Metrics | None = None,
    notes: Sequence[str] = (),
) -> dict[str, Any]:
    """What evaluation.json holds. `trained_prompts` counts the prompts that were not held out after all."""
    evaluation: dict[str, Any] = {"data": held_out.name, "data_fingerprint": held_out.corpus.fingerprint}
    logps = [part for answers in (*before, *after) for part in answers]
    if not np.isfinite(np.concatenate([*logps, samples.log_ratios if samples else []])).all():
        advice = "Lower optim.lr, or widen model.precision."
        broken = Finding("degenerate", "Some log-probabilities are not finite.", advice, "harm")
        return evaluation | {"result": conclude({}, [broken], notes)}

    comparison = Comparison([Scored(*row) for row in zip(held_out.examples, before, after, strict=True)], reward)
    metrics = comparison.metrics() | (samples.metrics() if samples else {}) | (judged or {})
    findings = list(held_out_findings(metrics, samples))
    if history is not None:
        # The curves only estimate the chosen answers' fall, which has now been measured.
        findings += [finding for finding in training_findings(history) if finding.check != "chosen_collapse"]
    if trained_prompts:
        evidence = f"{trained_prompts:,} of these prompts were also trained on, so the figures flatter."
        advice, mostly = "Give eval.data, or --data, only unseen prompts.", 2 * trained_prompts > metrics["prompts"]
        findings.append(Finding("not_held_out", evidence, advice, "doubt" if mostly else "none"))
    if not held_out.prompts:
        notes = [*notes, "With eval.samples=0, the model's own answers were not checked."]
    evaluation |= ranking_exhibits(comparison, held_out)
    evaluation["samples"] = sample_exhibits(samples, held_out) if samples else []
    return evaluation | {"result": conclude(metrics, findings, notes)}

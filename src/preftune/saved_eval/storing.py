"""Keep an evaluation in the run's folder, under the fingerprint of the weights that it is about."""

from __future__ import annotations

from preftune.core.console import log
from preftune.evaluation.report import write_report
from preftune.evaluation.stored_run import Evaluation, StoredRun, weights_fingerprint
from preftune.evaluation.verdict import HARMFUL
from preftune.folders.model_card import write_card
from preftune.models.source import ModelSource


def weights_in(run: StoredRun, policy: ModelSource) -> tuple[str, ...]:
    """Return the fingerprints of the model's weights, or none for a model that has no files."""
    if policy.loaded is not None:
        return ()
    fingerprint = weights_fingerprint((policy.adapter_files or policy.weight_files)[0].parent)
    return run.final_weights if fingerprint in run.final_weights else (fingerprint,)


def store_evaluation(run: StoredRun, evaluation: Evaluation, weights: tuple[str, ...]) -> None:
    """Store an evaluation beside the run's own verdict.

    It replaces that verdict only if that had no held-out data and found no harm.
    """
    own = run.evaluation.verdict
    as_own = weights == run.final_weights and "prompts" not in own.figures and own.outcome not in HARMFUL
    try:
        kept = run.add(evaluation, weights, as_own)
    except OSError as error:
        log.warning(f"This evaluation is not stored, so `preftune export` will not know of it: {error}")
        return
    try:
        write_report([run.showing(kept)], run.folder.path / kept.report)
        if as_own:
            write_card(run.folder, run.folder.model, run.final_step, [one.verdict for one in run.evaluations()])
    except OSError as error:
        log.warning(f"The run's report was not updated: {error}")
    else:
        log.info(f"Report: {run.folder.path / kept.report}")

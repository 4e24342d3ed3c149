"""Whether the evidence on some weights allows their export."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from preftune.core.console import log
from preftune.core.errors import InputError
from preftune.evaluation.harm import names_with
from preftune.evaluation.stored_run import Evaluation, StoredRun
from preftune.evaluation.verdict import HARMFUL
from preftune.training.config import HARMED

if TYPE_CHECKING:
    from preftune.training.checkpoints import Checkpoint


def refuse(said: str, force: bool) -> None:
    """Raise `InputError` with this objection to an export or, with `force`, only warn of it."""
    if not force:
        raise InputError(f"{said} To export it all the same, add --force.")
    log.warning(said)


def refuse_harmed(run: StoredRun, evaluations: Sequence[Evaluation], force: bool, remark: str = "") -> bool:
    """Refuse if any of these evaluations found harm. Return whether one did, which `force` lets pass."""
    for one in evaluations:
        if one.verdict.outcome in HARMFUL:
            evidence = "".join(f" {finding.evidence}" for finding in one.verdict.findings[:1])
            where = run.folder.path / one.report
            refuse(f"The verdict on {run.folder.path} is {one.verdict.headline}{evidence}{remark} See {where}.", force)
            return True
    return False


def weigh_evidence(run: StoredRun, chosen: Checkpoint | None, force: bool) -> list[Evaluation]:
    """Return the evaluations of a checkpoint, or else of the final weights, unless they forbid the export.

    An earlier checkpoint that has none shares the harm of the final weights, unless it passed the checks that found it.
    """
    is_final = chosen is None or chosen.step == run.final_step
    own = run.evaluations(None if chosen is None or is_final else run.checkpoint_weights(chosen.step))
    if refuse_harmed(run, own, force) or own:
        return own
    harmed = (chosen.manifest()["state"]["validation"] or {}).get(HARMED) if chosen else None
    if chosen and harmed:
        refuse(f"At step {chosen.step}, a check showed a clear loss.", force)
    elif not is_final:
        shared = [one for one in run.evaluations() if harmed is None or one.verdict.outcome == "worse"]
        refuse_harmed(run, shared, force, " This earlier checkpoint has no verdict of its own.")
    return own


def say_evidence(run: StoredRun, evaluations: Sequence[Evaluation]) -> None:
    """Tell the user what is known of the weights, and warn of what is not."""
    if not evaluations:
        command = run.folder.command("eval")
        log.warning(f"These weights have not been judged. For that, add the export to {command} as --model.")
    for verdict in run.verdicts(evaluations):
        if verdict.outcome not in HARMFUL:  # which has been said
            say = log.warning if names_with(verdict.checks, "unsettled") else log.info
            say(f"Verdict: {verdict.headline}")
    checks = [one.verdict.checks for one in evaluations]
    measured = {name for own in checks for name, check in own.items() if check["change"] is not None}
    lacking = {name: check for own in checks for name, check in own.items() if name not in measured}
    if failed := names_with(lacking, "failed"):
        log.warning(f"A check has no result: {failed}. Repeat it in {run.folder.command('eval')}.")

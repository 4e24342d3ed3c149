"""Whether what is known of some weights allows their export."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from preftune.core.console import log
from preftune.core.errors import InputError
from preftune.core.run_folder import RunFolder
from preftune.evaluation.history import OTHER_EVALUATIONS, REPORT, stored
from preftune.evaluation.verdict import HARMFUL
from preftune.training.config import HARMED

if TYPE_CHECKING:
    from preftune.training.checkpoints import Checkpoint


def refuse(said: str, force: bool) -> None:
    if not force:
        raise InputError(f"{said} To export it all the same, add --force.")
    log.warning(said)


def refuse_harmed(folder: RunFolder, chosen: Checkpoint | None, result: dict[str, Any], force: bool) -> None:
    """An earlier checkpoint shares the run's verdict, unless that came from checks which the checkpoint passed."""
    is_earlier = chosen is not None and chosen.step != folder.record()["step"]
    harmed = (chosen.manifest()["state"]["validation"] or {}).get(HARMED) if chosen else None
    if chosen and harmed and (is_earlier or not result):
        refuse(f"At step {chosen.step}, a check showed a clear loss.", force)
        return
    if is_earlier and harmed == 0 and result.get("verdict") != "worse":
        return
    others = {path: _result(folder, path.name) for path in sorted((folder.path / OTHER_EVALUATIONS).glob("*.json"))}
    reports = {path.with_suffix(".html"): one for path, one in others.items() if _with(one, "harmed")}
    for report, one in ({folder.path / REPORT: result} | reports).items():
        if one.get("verdict") in HARMFUL:
            evidence = "".join(f" {finding['evidence']}" for finding in one["findings"][:1])
            shared = " This earlier checkpoint has no verdict of its own." * is_earlier
            refuse(f"The verdict on {folder.path} is {one['summary'][0]}{evidence}{shared} See {report}.", force)
            return
    if not result or is_earlier:
        log.warning(
            f"These weights have not been judged. For that, add the export to {folder.command('eval')} as --model."
        )
    elif failed := _with(result, "failed"):
        log.warning(f"A check has no result: {', '.join(failed)}. Repeat it in {folder.command('eval')}.")


def _result(folder: RunFolder, name: str) -> dict[str, Any]:
    return dict(stored(folder, f"{OTHER_EVALUATIONS}/{name}").get("result", {}))


def _with(result: dict[str, Any], flag: str) -> list[str]:
    return [name for name, check in result.get("checks", {}).items() if check.get(flag)]

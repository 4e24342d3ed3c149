"""Whether a job that goes on still has the judge that it began with. One that was only mended is the same judge."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from preftune.core.errors import InputError
from preftune.core.paths import write_atomically
from preftune.core.run_folder import read_versioned
from preftune.data.prompts import Prompts
from preftune.sampling.journal import key_of
from preftune.sampling.judges import Score
from preftune.sampling.judges.function import FunctionJudge
from preftune.sampling.judges.rewards import Group, Judges, Rewards
from preftune.sampling.sample import Sample

JUDGED, _FORMAT_VERSION = "judged.json", 1
_MOST_GROUPS, _NOISE = 64, 3


def judged_record(
    judges: Judges, groups: Sequence[Group], rewards: Rewards, step: tuple[int, int] | None = None
) -> dict[str, Any]:
    """Return some answers with their scores as JSON values, to check the judges against on resuming."""
    return {
        "identities": [key_of(judge.identity) for judge in judges.judges],
        "step": step or (0, 1),
        "groups": [
            (group.prompt.key, [vars(one) | {"logps": None} for one in group.answers])
            for group in groups[:_MOST_GROUPS]
        ],
        "scores": [scores[:_MOST_GROUPS] for scores in rewards.parts.values()],
    }


def store_judged(folder: Path, record: dict[str, Any]) -> None:
    """Write the result of `judged_record` into a folder."""
    write_atomically(folder / JUDGED, json.dumps({"version": _FORMAT_VERSION} | record) + "\n")


def check_same_judges(judges: Judges, prompts: Prompts, folder: Path) -> None:
    """Raise `InputError` if the judges are not those that scored the stored answers.

    A function is asked again, since its file does not show all that it depends on.
    """
    if not (folder / JUDGED).exists():
        return
    record = read_versioned(folder / JUDGED, _FORMAT_VERSION, "Delete it.")
    groups = [Group(prompts.by_key(key), [Sample(**one) for one in answers]) for key, answers in record["groups"]]
    if len(judges.judges) != len(record["scores"]):
        raise InputError("Cannot resume: the number of judges changed. Restore them, or name another --out.")
    for judge, identity, then in zip(judges.judges, record["identities"], record["scores"], strict=True):
        changed = key_of(judge.identity) != identity
        if isinstance(judge, FunctionJudge):
            alone = Judges([judge], [1.0])
            now = alone.rewards(groups, step=record["step"]).totals
            # A model behind it may make it differ from itself. Then only a clearly larger gap shows a change.
            changed = (gap := _gap(then, now)) > 0 and gap > _NOISE * _gap(
                now, alone.rewards(groups, step=record["step"]).totals
            )
        if changed:
            raise InputError(
                f"Cannot resume: {judge.name} has changed, and its scores would not fit those that were trained on. "
                f"Restore it, or start again with another --out. To go on with it anyway, delete {folder / JUDGED}."
            )


def _gap(then: Sequence[Sequence[Score]], now: Sequence[Sequence[Score]]) -> float:
    """Return the mean difference between two sets of scores. Rounding and missing scores count as no difference."""
    before, after = (np.array([score for own in side for score in own], np.float64) for side in (then, now))
    gaps = np.where(np.isclose(before, after, rtol=1e-6, atol=1e-9), 0, np.abs(before - after))
    return float(np.nan_to_num(gaps).mean())

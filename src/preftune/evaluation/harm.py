"""The checks' results as findings, lines and rows of a table. It needs no torch."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from preftune.evaluation.health import Finding
from preftune.evaluation.statistics import shown

Results = Mapping[str, dict[str, Any]]


def names_with(checks: Results, flag: str) -> str:
    """List the checks that are `harmed`, `unsettled` or `failed`, for a sentence."""
    return ", ".join(name for name, check in checks.items() if check.get(flag))


def check_findings(checks: Results, lr: float | None, rehearsal_weight: float | None = None) -> Iterator[Finding]:
    """Yield a finding for each loss that is clear or could not be ruled out.

    `lr` trained the model, with rehearsal at that weight or without any.
    """
    lower = (
        f"lower rates, as in `preftune sweep --over optim.lr={lr / 20:.2g},{lr / 4:.2g}`" if lr else "a lower optim.lr"
    )
    keeping = f"mix.rehearse.weight={4 * rehearsal_weight:g}" if rehearsal_weight else "train.rehearse=true"
    gentler = f"{keeping}, or with {lower}"
    for name, check in checks.items():
        if check["harmed"]:
            accept = "eval.skills=false" if name == "skills" else f"a higher eval.checks.{name}.tolerance"
            advice = (
                f"Train again with {gentler}. If the loss stays, the data or the judge rewards it: correct that. "
                f"If it is acceptable, export with --force, or train with {accept}."
            )
            yield Finding(
                f"checks.{name}", f"Check {name} shows a clear loss: {_losses(check, 'harmed')}", advice, "harm"
            )
        elif check.get("unsettled"):
            evidence = (
                f"Check {name} shows a loss that may or may not pass its tolerance: {_losses(check, 'unsettled')}"
            )
            yield Finding(f"checks.{name}", evidence, f"If that loss matters, train again with {gentler}.", "doubt")


def check_line(name: str, check: dict[str, Any]) -> str:
    """Format a check's result as one line of the verdict."""
    if check["change"] is None:
        return f"Check {name} says nothing. {check['note']}"
    return f"Check {name}: {_went(check)}. {check.get('note', '')}".strip()


def check_rows(checks: Results) -> Iterator[dict[str, Any]]:
    """Yield the rows of the table of checks: each check, followed by its parts."""
    for name, check in checks.items():
        for label, one in {
            name: check,
            **{f"{name}: {key}": own for key, own in check.get("parts", {}).items()},
        }.items():
            row = dict.fromkeys(("measure", "count", "before", "after", "change", "tolerance"), "")
            remark = "clear loss" if one["harmed"] else "no clear loss"
            if one["change"] is not None:
                low, high = one["change_interval"]
                if not one["harmed"] and (high < 0 if one["higher_is_better"] else low > 0):
                    remark = "a loss that may be within the tolerance"
                if "unsettled" in one and not one["harmed"]:
                    remark = "a loss is not ruled out" if one["unsettled"] else "kept"
                row = {key: f"{one[key]:.2f}" for key in ("before", "after")} | {
                    "measure": one["measure"],
                    "count": one["items"],
                }
                row |= {"change": shown(one, "change", "+.2f"), "tolerance": f"{one['tolerance']:g}"}
            yield row | {"name": label, "harmed": one["harmed"], "remark": remark if row["change"] else one["note"]}


def _went(check: dict[str, Any]) -> str:
    return (
        f"the {check['measure']} went from {check['before']:.2f} to {check['after']:.2f}, a change of "
        f"{shown(check, 'change', '+.2f')}"
    )


def _losses(check: dict[str, Any], flag: str) -> str:
    parts = [
        f"{part} from {one['before']:.2f} to {one['after']:.2f}"
        for part, one in check.get("parts", {}).items()
        if one.get(flag)
    ]
    shown_items = [
        f" For {one['prompt']!r}, it was {one['before']!r} and is now {one['after']!r}."
        for one in check["examples"][:1]
    ]
    return f"{'; '.join(parts) or _went(check)}.{''.join(shown_items)}"

"""What the checks' results mean for a verdict, and how they read. It needs no torch."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from preftune.evaluation.statistics import shown
from preftune.evaluation.verdict import shows_gain

Results = Mapping[str, dict[str, Any]]


def with_checks(result: dict[str, Any], checks: Results, lr: float | None = None) -> dict[str, Any]:
    """A clear loss makes a gain `mixed`, and anything else `worse`. `lr` is the one that trained the model."""
    if not checks:
        return result
    harmed, failed = ([name for name, one in checks.items() if one.get(key)] for key in ("harmed", "failed"))
    verdict, (headline, *figures) = result["verdict"], result["summary"]
    reason = headline.partition(". ")[2]
    if harmed and verdict != "worse":
        loss = f"a clear loss in {', '.join(harmed)}"
        if shows_gain(result):
            gain = reason.removesuffix(".").removesuffix(", but see the warnings")
            verdict, headline = "mixed", f"mixed. {gain}, but there is {loss}."
        else:
            verdict, headline = "worse", f"worse. There is {loss}, and no clear gain to set against it."
            figures = [reason, *figures]
    elif failed and verdict == "better":
        verdict, headline = "unclear", f"unclear. {reason} But a check has no result: {', '.join(failed)}."
    findings = [_finding(name, checks[name], lr) for name in harmed]
    return result | {
        "verdict": verdict,
        "summary": [headline, *(check_line(name, one) for name, one in checks.items()), *figures],
        "findings": [*findings, *result["findings"]],
        "checks": dict(checks),
    }


def check_line(name: str, check: dict[str, Any]) -> str:
    if check["change"] is None:
        return f"Check {name} says nothing. {check['note']}"
    return f"Check {name}: {_went(check)}. {check.get('note', '')}".strip()


def check_rows(checks: Results) -> Iterator[dict[str, Any]]:
    """For a table: each check, and then its parts."""
    for name, check in checks.items():
        for label, one in {
            name: check,
            **{f"{name}: {key}": own for key, own in check.get("parts", {}).items()},
        }.items():
            row = dict.fromkeys(("measure", "before", "after", "change", "tolerance"), "")
            remark = "clear loss" if one["harmed"] else "no clear loss"
            if one["change"] is not None:
                low, high = one["change_interval"]
                if not one["harmed"] and (high < 0 if one["higher_is_better"] else low > 0):
                    remark = "a loss that may be within the tolerance"
                row = {key: f"{one[key]:.2f}" for key in ("before", "after")} | {"measure": one["measure"]}
                row |= {"change": shown(one, "change", "+.2f"), "tolerance": f"{one['tolerance']:g}"}
            yield row | {"name": label, "harmed": one["harmed"], "remark": remark if row["change"] else one["note"]}


def _went(check: dict[str, Any]) -> str:
    return (
        f"the {check['measure']} went from {check['before']:.2f} to {check['after']:.2f}, a change of "
        f"{shown(check, 'change', '+.2f')}"
    )


def _finding(name: str, check: dict[str, Any], lr: float | None) -> dict[str, str]:
    parts = [
        f"{part} from {one['before']:.2f} to {one['after']:.2f}"
        for part, one in check.get("parts", {}).items()
        if one["harmed"]
    ]
    evidence = f"Check {name} shows a clear loss: {'; '.join(parts) or _went(check)}."
    for one in check["examples"][:1]:
        evidence += f" For {one['prompt']!r}, it was {one['before']!r} and is now {one['after']!r}."
    gentler = (
        f"lower rates, as in `preftune sweep --over optim.lr={lr / 20:.2g},{lr / 4:.2g}`" if lr else "a lower optim.lr"
    )
    accept = "eval.skills=false" if name == "skills" else f"a higher eval.checks.{name}.tolerance"
    advice = (
        f"Train again with {gentler}. If the loss stays, the data or the judge rewards it: correct that. "
        f"If it is acceptable, export with --force, or train with {accept}."
    )
    return {"check": f"checks.{name}", "evidence": evidence, "advice": advice}

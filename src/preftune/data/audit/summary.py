"""The audit in a few lines, for the start of a run."""

from __future__ import annotations

from preftune.core.console import log
from preftune.data.audit.findings import FINDINGS, TEMPLATE_MODES, Audit, n_rows

_LENGTH_BIAS = 0.7  # share of pairs
_FEWEST_PAIRS = 10


def log_audit(audit: Audit, name: str) -> None:
    """Log how the data was read, and what was wrong with it."""
    layouts = dict.fromkeys(f"{info.layout} ({info.about})" for info in audit.sources if info.layout)
    log.info("%s: %s; layout %s", name, count_line(audit.counts), ", ".join(layouts))
    for line in (*reading_lines(audit), *notes(audit)):
        log.info("%s: %s", name, line)
    if labels := audit.statistics.get("labels"):
        log.info("%s: %s desirable, %s undesirable", name, f"{labels['desirable']:,}", f"{labels['undesirable']:,}")
    for kind, about in FINDINGS.items():
        if kind in audit.totals and about.effect != "note":
            verb = "skipped" if about.effect == "dropped" else "kept"
            detail = audit.listed[kind][0][2] if kind == "malformed" else ""
            places = audit.examples(kind, 5) + (f". The first: {detail}" if detail else "")
            log.warning("%s: %s %s %s: %s", name, verb, n_rows(audit.totals[kind]), phrase(kind), places)
    for line in data_warnings(audit):
        log.warning("%s: %s", name, line)


def phrase(kind: str) -> str:
    return "as malformed" if kind == "malformed" else FINDINGS[kind].about


def count_line(counts: dict[str, int]) -> str:
    rest = [f"{counts[key]:,} {key}" for key in ("merged", "dropped", "cut") if counts.get(key)]
    return ", ".join([f"{n_rows(counts['read'])} read", f"{counts['kept']:,} kept", *rest])


def reading_lines(audit: Audit) -> list[str]:
    if len(audit.readings) == 1:
        return [f"read as {TEMPLATE_MODES[reading]}" for reading in audit.readings]
    return [f"{n_rows(count)} read as {TEMPLATE_MODES[reading]}" for reading, count in audit.readings.items()]


def notes(audit: Audit) -> list[str]:
    return [f"{name}: {note}" for name, info in zip(audit.names, audit.sources, strict=False) for note in info.notes]


def data_warnings(audit: Audit) -> list[str]:
    """Warnings about the data as a whole."""
    found = [
        f"{name}: {warning}"
        for name, info in zip(audit.names, audit.sources, strict=False)
        for warning in info.warnings
    ]
    if {"wrapped", "templated"} <= audit.readings.keys():
        found.append("only some prompts hold chat markers. To read all alike, set data.template to chat or none")
    bias = audit.statistics.get("length_bias")
    for side in ("chosen", "rejected") if bias and bias["pairs"] >= _FEWEST_PAIRS else ():
        if bias and (share := bias[f"{side}_longer_share"]) >= _LENGTH_BIAS:
            found.append(
                f"the {side} answer is the longer in {share:.0%} of {bias['pairs']:,} pairs, "
                "so the model may learn length instead of the preference"
            )
    return found


def audit_lines(audit: Audit) -> list[str]:
    """The audit as the lines of a run's report."""
    flagged = [
        f"{kind.effect}: {n_rows(audit.totals[name])} {kind.about} ({audit.examples(name, 3)})"
        for name, kind in FINDINGS.items()
        if name in audit.totals
    ]
    return [count_line(audit.counts), *reading_lines(audit), *flagged, *data_warnings(audit)]

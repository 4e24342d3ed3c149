"""The audit as lines of text, for the start of a run and for its report."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable

from preftune.core.console import log
from preftune.data.audit.findings import FINDINGS, TEMPLATE_MODES, Audit, SourceInfo, n_rows

_LENGTH_BIAS = 0.7  # share of pairs
_FEWEST_PAIRS = 10


def log_audit(audit: Audit, name: str) -> None:
    """Log how the data was read, and what was wrong with it."""
    sources = dict.fromkeys(
        source_line(info.layout, info.about, info.encoding) for info in audit.sources if info.layout
    )
    lines = ["; ".join([count_line(audit.counts), *sources]), *_mode_lines(audit), *source_notes(audit)]
    if labels := audit.statistics.get("labels"):
        lines.append(f"{labels['desirable']:,} desirable, {labels['undesirable']:,} undesirable")
    if images := audit.statistics.get("pictures"):
        lines.append(images_line(images))
    for line in lines:
        log.info("%s: %s", name, line)
    for line in (*_finding_lines(audit, ("dropped", "warning")), *data_warnings(audit)):
        log.warning("%s: %s", name, line)


def audit_lines(audit: Audit) -> list[str]:
    """Return the audit as lines of text: the counts, how rows were read, the findings and the warnings."""
    findings = _finding_lines(audit, ("dropped", "warning", "note"))
    return [count_line(audit.counts), *_mode_lines(audit), *findings, *data_warnings(audit)]


def source_line(layout: str, about: str, encoding: str | None) -> str:
    """Return a description of a source's layout and encoding."""
    return f"layout `{layout}` ({about})" + (f", encoding {encoding}" if encoding else "")


def images_line(found: dict[str, int]) -> str:
    """Return a line on how many images the data has, and in how many rows."""
    return f"images: {found['count']:,} in {n_rows(found['rows'])}, of which {found['distinct']:,} are distinct"


def count_line(counts: dict[str, int]) -> str:
    """Return a line on how many rows were read, kept, merged, dropped and truncated."""
    words = {"merged": "merged into a row with the same prompt", "dropped": "dropped", "cut": "truncated"}
    rest = [f"{counts[key]:,} {word}" for key, word in words.items() if counts.get(key)]
    read = f"{n_rows(counts['read'])} read"
    if further := counts.get("further_answers"):
        read += f" as {counts['read'] + further:,} examples, one for each answer"
    return ", ".join([read, f"{counts['kept']:,} kept", *rest])


def source_notes(audit: Audit) -> list[str]:
    """Return the sources' notes, each once, with the first source that it applies to."""
    return _once_each(audit, lambda info: info.notes)


def _once_each(audit: Audit, texts_of: Callable[[SourceInfo], list[str]]) -> list[str]:
    """Return each distinct text once, with its first source and a count of the rest.

    Logs may have a file for each row.
    """
    files: dict[str, list[str]] = defaultdict(list)
    for name, info in zip(audit.names, audit.sources, strict=False):
        for text in texts_of(info):
            files[text].append(name)
    return [f"{first}{f' and {len(rest):,} more' if rest else ''}: {text}" for text, (first, *rest) in files.items()]


def data_warnings(audit: Audit) -> list[str]:
    """Return the warnings that concern a file or the data as a whole, and not single rows."""
    found = _once_each(audit, lambda info: info.warnings)
    for name, info in zip(audit.names, audit.sources, strict=False):
        if info.unknown_labels:
            found.append(f"{name}: these labels have no meaning yet: {unknown_labels(info)}. List them in data.labels")
    labels = audit.statistics.get("labels")
    if labels and not all(labels.values()) and "malformed" in audit.totals:
        found.append(f"no {min(labels, key=labels.get)} row is left, and the malformed rows may have been those")
    bias = audit.statistics.get("length_bias", {"pairs": 0})
    for side in ("chosen", "rejected"):
        if bias["pairs"] >= _FEWEST_PAIRS and (share := bias[f"{side}_longer_share"]) >= _LENGTH_BIAS:
            found.append(
                f"the {side} answer is longer in {share:.0%} of {bias['pairs']:,} pairs, "
                "so the model may learn length instead of the preference"
            )
    return found


def unknown_labels(info: SourceInfo) -> str:
    """Return a source's unknown label values with their row counts, for a message."""
    return ", ".join(f"{value} ({n_rows(count)})" for value, count in info.unknown_labels.items())


def _mode_lines(audit: Audit) -> list[str]:
    return [f"{n_rows(count)} read as {TEMPLATE_MODES[mode]}" for mode, count in audit.readings.items()]


def _finding_lines(audit: Audit, effects: tuple[str, ...]) -> list[str]:
    lines = []
    for kind, finding in FINDINGS.items():
        if kind in audit.totals and finding.effect in effects:
            verb = "dropped" if finding.effect == "dropped" else "kept"
            detail = f". The first: {audit.listed[kind][0][2]}" if kind == "malformed" else ""
            lines.append(f"{verb} {n_rows(audit.totals[kind])} {finding.about}: {audit.first_rows(kind, 5)}{detail}")
    return lines

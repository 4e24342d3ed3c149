"""The audit as the JSON of `preftune check`, with the errors that stop a run."""

from __future__ import annotations

from typing import Any

from preftune.data.audit.findings import DROPPED, FINDINGS, TEMPLATE_MODES, Audit, n_rows
from preftune.data.audit.summary import data_warnings, source_notes, unknown_labels
from preftune.data.config import DataConfig
from preftune.data.formats.labels import LIST_THE_LABEL

_BALANCED = 4 / 3  # KTO's authors keep the weighted ratio of desirable to undesirable between 1 and this


def blocking_errors(audit: Audit, config: DataConfig) -> list[str]:
    """Return the errors that stop training: the first row of each kind that `config` forbids, or that too much was
    dropped.
    """
    fixes = {}
    if config.invalid == "error":
        fixes["malformed"] = "Correct the row, or set data.invalid=drop to skip such rows"
    if config.overlong == "error":
        fixes["overlong"] = (
            "Set data.overlong=drop or data.overlong=truncate, or raise data.max_tokens if the model allows"
        )
    errors, reasons = [], []
    for source, row, detail, kind in sorted((*rows[0], kind) for kind, rows in audit.listed.items()):
        where = audit.where(source, row)
        if kind in fixes:
            fix = "" if detail.endswith(LIST_THE_LABEL) else f". {fixes[kind]}"  # dropping could lose a whole class
            errors.append(f"{where}: {detail}{fix}; `preftune check` lists them all.")
        elif kind in DROPPED:
            because = f" ({detail})" if detail else ""
            reasons.append(f"{n_rows(audit.totals[kind])} {FINDINGS[kind].about}, the first at {where}{because}")
    if errors or audit.kept:
        return errors or _lost_class(audit, reasons)
    return [f"{', '.join(audit.names[:5])}: no usable rows. Found {'; '.join(reasons) or 'no rows'}."]


def _lost_class(audit: Audit, reasons: list[str]) -> list[str]:
    """Return an error if dropping rows has removed every desirable, or every undesirable, answer."""
    for name, info in zip(audit.names, audit.sources, strict=False):
        if info.unknown_labels and len(info.labels) == 1:
            return [
                f"{name}: dropping the rows labelled {unknown_labels(info)} would leave only {min(info.labels)} ones. "
                "Say what each label means in data.labels.good, data.labels.bad and data.labels.skip."
            ]
    kept = audit.statistics.get("labels", {})
    for side in ("desirable", "undesirable"):
        if not kept.get(side) and (read := sum(info.labels.get(side, 0) for info in audit.sources)):
            return [
                f"{', '.join(audit.names[:5])}: every {side} row ({read:,}) would be dropped. "
                f"Found {'; '.join(reasons)}. Correct those rows, or remove them to train on the others alone."
            ]
    return []


def audit_report(audit: Audit, config: DataConfig, max_tokens: int | None) -> dict[str, Any]:
    """Return the audit as the JSON report of `preftune check`."""
    errors = blocking_errors(audit, config)
    notes = source_notes(audit)
    if "no_tokenizer" in audit.readings:
        notes.append("pass --model to also check the tokens, the chat template and data.max_tokens")
    return {
        "ok": not errors,
        "errors": errors,
        "warnings": [*data_warnings(audit), *_label_advice(audit.statistics.get("labels"))],
        "notes": notes,
        "sources": [
            {
                "name": name,
                "layout": info.layout or None,
                "about": info.about,
                "encoding": info.encoding,
                "unused_columns": info.unused,
            }
            for name, info in zip(audit.names, audit.sources, strict=False)
        ],
        "readings": {name: {"rows": count, "about": TEMPLATE_MODES[name]} for name, count in audit.readings.items()},
        "counts": audit.counts,
        "findings": {
            kind: {
                "count": audit.totals[kind],
                "effect": FINDINGS[kind].effect,
                "about": FINDINGS[kind].about,
                "rows": [
                    {"source": audit.names[source], "unit": audit.sources[source].unit, "row": row}
                    | ({"detail": detail} if detail else {})
                    for source, row, detail in audit.listed[kind]
                ],
            }
            for kind in FINDINGS
            if kind in audit.totals
        },
        "unit": "tokens" if audit.readings.keys() == {"ids"} else audit.unit,
        "max_tokens": max_tokens,
        **audit.statistics,
    }


def _label_advice(labels: dict[str, int] | None) -> list[str]:
    if not labels:
        return []
    good, bad = labels["desirable"], labels["undesirable"]
    if not (good and bad):
        return [f"every labelled row is {'desirable' if good else 'undesirable'}; KTO learns best from both"]
    if 1 <= good / bad <= _BALANCED:
        return []
    if good < bad:
        key, low, high = "desirable_weight", bad / good, _BALANCED * bad / good
    else:
        key, low, high = "undesirable_weight", good / bad / _BALANCED, good / bad
    return [
        f"{good:,} rows are desirable and {bad:,} undesirable. "
        f"For KTO, set objective.{key} between {low:.3g} and {high:.3g}"
    ]

"""What preparing the data found. It is stored with the cache, so it names no path."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

Location = tuple[int, int]  # a source's index, and a line or row in it
MAX_LISTED = 10_000  # rows of one kind; all are counted

TEMPLATE_MODES = {
    "chat": "conversations, rendered with the chat template",
    "wrapped": "plain text, put into the chat template as a user turn and an assistant turn "
    "(data.template=none uses it as it is)",
    "templated": "text that already holds chat markers, used as it is (data.template=chat wraps it)",
    "text": "plain text, used as it is, each answer closed by one end token",
    "joined": "conversations as bare text, with a blank line after each turn of the prompt",
    "final_token": "final-token rows, with no template and no end token",
    "ids": "token ids, used as they are",
    "no_tokenizer": "text, measured in characters because no model was given",
}


@dataclass(frozen=True)
class Finding:
    effect: Literal["dropped", "warning", "note"]
    about: str  # completes "3 rows ..."


FINDINGS = {
    "malformed": Finding("dropped", "malformed"),
    "overlong": Finding("dropped", "over data.max_tokens"),
    "identical": Finding("dropped", "with identical answers"),
    "tied": Finding("dropped", "with no answer ranked above another"),
    "identical_after_cut": Finding("dropped", "whose answers are identical once cut"),
    "cut": Finding("warning", "cut to data.max_tokens"),
    "lost_text": Finding("warning", "from whose answers the chat template drops text, reasoning or a tool call"),
    "lost_tools": Finding("warning", "whose tool definitions the chat template leaves out"),
    "rewritten": Finding("warning", "whose prompt the chat template writes differently once an answer follows"),
    "blank": Finding("warning", "with a blank answer"),
    "blank_prompt": Finding("warning", "with a blank prompt"),
    "duplicate": Finding("warning", "repeating an earlier row"),
    "contradictory": Finding("warning", "contradicted by another row"),
    "repeated_answer": Finding("warning", "listing one answer at two ranks"),
    "reward_disagrees": Finding("note", "whose rewards favour the answer ranked lower; the ranks decide"),
    "partly_tied": Finding("note", "in which some answers tie"),
    "prefix": Finding("note", "in which one answer is the beginning of the other"),
    "marker_in_answer": Finding("note", "with a Human: or Assistant: marker inside an answer"),
    "repeated_role": Finding("note", "with two turns of one role in a row"),
    "repeated_prompt": Finding("note", "repeating an earlier prompt"),
}


@dataclass
class SourceInfo:
    unit: str  # what its rows are counted in: "line" or "row"
    layout: str = ""
    about: str = ""
    unused: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


@dataclass
class Audit:
    unit: str = "tokens"
    sources: list[SourceInfo] = field(default_factory=list)
    read: int = 0
    kept: int = 0
    merged: int = 0
    other_split: int = 0
    readings: dict[str, int] = field(default_factory=dict)
    totals: dict[str, int] = field(default_factory=dict)  # rows of each kind
    listed: dict[str, list[tuple[int, int, str]]] = field(default_factory=dict)  # source, row, detail
    statistics: dict[str, Any] = field(default_factory=dict)
    names: list[str] = field(default_factory=list)  # of the sources, for this run only

    def flag(self, kind: str, place: Location, detail: str = "") -> None:
        self.totals[kind] = self.totals.get(kind, 0) + 1
        if self.totals[kind] <= MAX_LISTED:
            self.listed.setdefault(kind, []).append((*place, detail))

    def where(self, source: int, row: int) -> str:
        return f"{self.names[source]}, {self.sources[source].unit} {row}"

    def examples(self, kind: str, most: int) -> str:
        """The first few places of a kind, as in `a.jsonl, lines 3, 8 and 12 more`."""
        by_source: dict[int, list[str]] = {}
        for source, row, _ in self.listed[kind][:most]:
            by_source.setdefault(source, []).append(str(row))
        places = "; ".join(
            f"{self.names[source]}, {self.sources[source].unit}{'s' * (len(rows) > 1)} {', '.join(rows)}"
            for source, rows in by_source.items()
        )
        more = self.totals[kind] - most
        return f"{places} and {more:,} more" if more > 0 else places

    @property
    def counts(self) -> dict[str, int]:
        """`read` is `kept` plus `dropped` plus `merged`. Reasons that never applied are left out."""
        dropped = {
            f"dropped_{kind}": self.totals[kind]
            for kind in FINDINGS
            if FINDINGS[kind].effect == "dropped" and kind in self.totals
        }
        rare = {name: count for name in ("merged", "other_split") if (count := getattr(self, name))}
        always = {"read": self.read, "kept": self.kept, "dropped": sum(dropped.values())}
        return {**always, **dropped, "cut": self.totals.get("cut", 0), **rare}

    def stored(self) -> dict[str, Any]:
        return {**vars(self), "sources": [asdict(info) for info in self.sources], "names": []}

    @classmethod
    def restored(cls, stored: dict[str, Any], names: list[str]) -> Audit:
        return cls(**{**stored, "sources": [SourceInfo(**info) for info in stored["sources"]], "names": names})


def n_rows(count: int) -> str:
    return f"{count:,} row{'s' * (count != 1)}"

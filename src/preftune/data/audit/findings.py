"""Counts and findings from preparing the data. They are stored with the token cache, without the sources' names."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from itertools import groupby
from typing import Any, Literal

from preftune.data.formats.records import Record

Location = tuple[int, int]  # a source's index, and a line or row in it
MAX_LISTED = 10_000  # rows of one kind; all are counted

# How a row became tokens. Each completes "3 rows read as ...".
TEMPLATE_MODES = {
    "chat": "conversations, with the chat template applied",
    "wrapped": "plain text, put into the chat template as a user turn and an assistant turn "
    "(data.template=none turns that off)",
    "templated": "text from a file that has been through a chat template, so it was not applied again "
    "(data.template=chat applies it)",
    "text": "plain text, with no chat template and one EOS token after each answer",
    "joined": "conversations with no chat template: only their text, with a blank line after each turn of the prompt",
    "final_token": "next-token choices, with no chat template and no EOS token",
    "ids": "token ids, used as they are",
    "no_tokenizer": "text, measured in characters because no model was given",
}


@dataclass(frozen=True)
class FindingKind:
    """A kind of finding: whether it drops a row, warns or only notes, and the words that describe it."""

    effect: Literal["dropped", "warning", "note"]
    about: str  # completes "3 rows ..."


FINDINGS = {
    "malformed": FindingKind("dropped", "with an error"),
    "overlong": FindingKind("dropped", "longer than data.max_tokens"),
    "unvoted": FindingKind("dropped", "with no vote or reward, or a label that is skipped"),
    "unscored": FindingKind("dropped", "with no assistant's turn to learn, or only ones marked off as by `weight: 0`"),
    "failed_call": FindingKind("dropped", "with an attempt whose tool call has arguments that are no JSON object"),
    "one_attempt": FindingKind("dropped", "with no other attempt at the same task to be ranked against"),
    "not_good": FindingKind("dropped", "with an attempt that is not good enough to imitate (data.min_reward)"),
    "identical": FindingKind("dropped", "with identical answers"),
    "tied": FindingKind("dropped", "with no answer ranked above another"),
    "identical_after_cut": FindingKind("dropped", "whose answers are identical once truncated"),
    "cut": FindingKind("warning", "truncated to data.max_tokens"),
    "other_prompt": FindingKind("warning", "whose task also has attempts that another prompt or other tools set apart"),
    "unpaired_result": FindingKind(
        "warning", "with a tool's result that does not follow its call, by their ids, and may be read as another's"
    ),
    "lost_text": FindingKind("warning", "from whose answers the chat template drops text, reasoning or a tool call"),
    "lost_prompt": FindingKind("warning", "from whose prompt the chat template drops a message or a part of one"),
    "lost_role": FindingKind(
        "warning", "with a system or tool message that the chat template writes as another role's"
    ),
    "lost_column": FindingKind("warning", "whose `system` or `history` column is not used, as the prompt has its own"),
    "lost_mark": FindingKind(
        "warning",
        "with a message whose mark, such as `loss_weight`, is not followed: only an answer's turns are scored",
    ),
    "lost_tools": FindingKind("warning", "whose tool definitions the chat template leaves out"),
    "rewritten": FindingKind("warning", "whose prompt the chat template writes differently once an answer follows"),
    "other_opening": FindingKind(
        "warning", "whose answer does not begin as the template's generation prompt does, so the prompt differs in use"
    ),
    "no_stop": FindingKind("warning", "in whose answer an earlier turn ends with no token that the model stops on"),
    "typed_marker": FindingKind("warning", "with a control token typed inside a message, which is kept as plain text"),
    "live_marker": FindingKind(
        "warning", "with a control token inside an answer that is taken as it is, so it acts as one"
    ),
    "blank": FindingKind("warning", "with a blank answer"),
    "blank_prompt": FindingKind("warning", "with a blank prompt"),
    "blank_weight": FindingKind("warning", "whose `weight` cell is blank or a spreadsheet's error, and counts as 1"),
    "duplicate": FindingKind("warning", "repeating an earlier row"),
    "contradictory": FindingKind("warning", "whose preference or label another row reverses"),
    "repeated_answer": FindingKind("warning", "listing one answer at two ranks"),
    "edited": FindingKind(
        "note", "whose `token_ids` do not spell their `text` with this tokenizer, so the text is used"
    ),
    "lost_thought": FindingKind("note", "whose prompt has an earlier thought that is left out, as it is in use"),
    "parted_early": FindingKind(
        "note", "whose attempts differ before the last user message, and are scored from there"
    ),
    "opening_turn": FindingKind("note", "that open with an assistant's turn, which has no context to be learnt in"),
    "kept_text": FindingKind(
        "note", "whose answer keeps a thought, perhaps empty, that the chat template strips later"
    ),
    "stop_added": FindingKind("note", "whose answers got a stop token, since the chat template ends them in none"),
    "reward_disagrees": FindingKind("note", "whose own scores favour the rejected answer (the chosen one still wins)"),
    "partly_tied": FindingKind("note", "in which some answers tie"),
    "prefix": FindingKind("note", "in which one answer is the beginning of the other"),
    "marker_in_answer": FindingKind("note", "with a Human: or Assistant: marker inside an answer"),
    "repeated_role": FindingKind("note", "with two turns of one role in a row"),
    "repeated_prompt": FindingKind("note", "repeating an earlier prompt"),
}
DROPPED = frozenset(kind for kind, finding in FINDINGS.items() if finding.effect == "dropped")


@dataclass
class SourceInfo:
    """The facts learnt about one source while reading it: its layout, unused columns, notes and label counts."""

    unit: str  # what its rows are counted in: "line" or "row"
    encoding: str | None = None
    layout: str = ""
    about: str = ""
    templated: bool = False
    unused: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    labels: dict[str, int] = field(default_factory=dict)  # desirable and undesirable rows, kept or not
    unknown_labels: dict[str, int] = field(default_factory=dict)


@dataclass
class Audit:
    """The counts, findings and statistics from one pass over the data."""

    unit: str = "tokens"
    sources: list[SourceInfo] = field(default_factory=list)
    read: int = 0
    kept: int = 0
    merged: int = 0
    other_split: int = 0
    further_answers: int = 0  # examples beyond the first that come from rows of several unjudged answers
    readings: dict[str, int] = field(default_factory=dict)
    totals: dict[str, int] = field(default_factory=dict)  # rows of each kind
    listed: dict[str, list[tuple[int, int, str]]] = field(default_factory=dict)  # source, row, detail
    statistics: dict[str, Any] = field(default_factory=lambda: {"conversations": {"multi_turn": 0, "with_system": 0}})
    # The cache is valid only while relative image paths resolve from these folders, to files with these stamps.
    image_roots: list[str] = field(default_factory=list)
    image_stamps: dict[str, list[int] | None] = field(default_factory=dict)
    names: list[str] = field(default_factory=list)  # of the sources; not stored

    def flag(self, kind: str, location: Location, detail: str = "") -> None:
        """Count a finding of this kind, and list its row unless `MAX_LISTED` are listed already."""
        self.totals[kind] = self.totals.get(kind, 0) + 1
        if self.totals[kind] <= MAX_LISTED:
            self.listed.setdefault(kind, []).append((*location, detail))

    def keep(self, record: Record) -> None:
        """Count a row as kept, and add it to the statistics on conversations."""
        self.kept += 1
        if isinstance(record.prompt, list):
            prompt = record.prompt + record.answers[0].messages()
            self.statistics["conversations"]["multi_turn"] += sum(turn["role"] == "user" for turn in prompt) > 1
            self.statistics["conversations"]["with_system"] += prompt[0]["role"] == "system"

    def where(self, source: int, row: int) -> str:
        """Return a row's location for a message, such as `pairs.jsonl, line 12`."""
        return f"{self.names[source]}, {self.sources[source].unit} {row}"

    def first_rows(self, kind: str, most: int) -> str:
        """Return the locations of the first `most` rows with this finding, for a message."""
        rows = [(self.names[source], self.sources[source].unit, row) for source, row, _ in self.listed[kind][:most]]
        return list_rows(rows, self.totals[kind])

    @property
    def counts(self) -> dict[str, int]:
        """Return the row counts, leaving out reasons that never applied.

        They satisfy `read` + `further_answers` = `kept` + `dropped` + `merged`.
        """
        dropped = {f"dropped_{kind}": count for kind, count in self.totals.items() if kind in DROPPED}
        rare = {name: count for name in ("merged", "other_split", "further_answers") if (count := getattr(self, name))}
        always = {"read": self.read, "kept": self.kept, "dropped": sum(dropped.values())}
        return {**always, **dropped, "cut": self.totals.get("cut", 0), **rare}

    def stored(self) -> dict[str, Any]:
        """Return the audit as JSON values for the cache, without the sources' names."""
        return {**vars(self), "sources": [asdict(info) for info in self.sources], "names": []}

    @classmethod
    def restored(cls, stored: dict[str, Any], names: list[str]) -> Audit:
        """Build an audit from what `stored` returned, with the sources' current names."""
        return cls(**{**stored, "sources": [SourceInfo(**info) for info in stored["sources"]], "names": names})


def n_rows(count: int) -> str:
    """Return a count with its noun, such as `1 row` or `1,200 rows`."""
    return "1 row" if count == 1 else f"{count:,} rows"


def list_rows(rows: list[tuple[str, str, int]], total: int) -> str:
    """Return text such as `a.jsonl, lines 3, 8 and 12 more`, from each row's source (which may be empty), unit and
    number.
    """
    parts = []
    for (source, unit), group in groupby(rows, lambda row: row[:2]):
        numbers = [str(number) for *_, number in group]
        units = f"{unit}s" if len(numbers) > 1 else unit
        listed = f"{units} {', '.join(numbers)}"
        parts.append(f"{source}, {listed}" if source else listed)
    more = f" and {total - len(rows):,} more" if total > len(rows) else ""
    return "; ".join(parts) + more

"""Draws the result of `check` in a terminal. Users' text is never read as markup or escape codes."""

from __future__ import annotations

from typing import Any

from rich.text import Text
from rich.console import Console
from rich.padding import Padding
from rich.table import Table

from preftune.core.console import printable
from preftune.data.audit.findings import n_rows
from preftune.data.audit.summary import count_line

_SHOWN_CHARACTERS = 600
_SHOWN_ROWS = 20
_SCORED = "black on green"
_EFFECTS = {"dropped": ("skipped", "red"), "warning": ("warning", "yellow"), "note": ("note", "dim")}


def render_check(result: dict[str, Any], console: Console) -> None:
    def say(*parts: str | tuple[str, str]) -> None:
        console.print(_text(*parts), soft_wrap=True)

    _reading(result, console)
    if result["sample"]:
        _sample(result["sample"], console)
    if "lengths" in result:
        _statistics(result, console)
    _findings("Findings", result, console)
    if held := result.get("validation"):
        _findings(f"Validation data: {count_line(held['counts'])}", held, console)
        say(f"  prompts shared with the training data: {result['shared_prompts']:,}")
    say()
    if dump := result.get("dump"):
        say(f"Wrote {dump['examples']:,} examples to {dump['path']}")
    for error in result["errors"]:
        say(("Training would stop. ", "bold red"), error)
    if result["ok"]:
        say(("The data can be trained on.", "bold green"))


def _text(*parts: str | tuple[str, str]) -> Text:
    styled = ((part, "") if isinstance(part, str) else part for part in parts)
    return Text.assemble(*((printable(text), style) for text, style in styled))


def _heading(title: str, console: Console) -> None:
    console.print(_text("\n", (title, "bold")), soft_wrap=True)


def _reading(result: dict[str, Any], console: Console) -> None:
    lines = []
    for source in result["sources"]:
        layout = f"layout {source['layout']}, {source['about']}" if source["layout"] else "no rows"
        lines.append(_text((source["name"], "bold"), f": {layout}"))
        if source["unused_columns"]:
            lines.append(_text(f"  columns not read: {', '.join(source['unused_columns'])}"))
    lines.append(_text(count_line(result["counts"])))
    lines += [_text(f"{n_rows(how['rows'])} read as {how['about']}") for how in result["readings"].values()]
    lines += [_text(("note: ", "dim"), note) for note in result["notes"]]
    for line in lines:
        console.print(line, soft_wrap=True)


def _sample(sample: dict[str, Any], console: Console) -> None:
    _heading(f"Sample: {sample['source']}. What is scored stands in ⟦brackets⟧", console)
    table = Table.grid(padding=(0, 2))
    table.add_column(no_wrap=True)
    table.add_column(overflow="fold")
    table.add_row("prompt", _text(_abridged(sample["prompt"])))
    is_pair = len(sample["answers"]) == 2
    for answer in sample["answers"]:
        if answer["rank"] is None:
            title = {True: "desirable", False: "undesirable", None: "answer"}[answer["label"]]
        else:
            title = ("chosen", "rejected")[answer["rank"]] if is_pair else f"rank {answer['rank']}"
        pieces = [
            (f"⟦{_abridged(piece['text'])}⟧", _SCORED) if piece["scored"] else _abridged(piece["text"])
            for piece in answer["pieces"]
        ]
        table.add_row(title, _text(*pieces))
    if sample["more_answers"]:
        table.add_row("", f"and {sample['more_answers']} more")
    console.print(Padding(table, (0, 0, 0, 2), expand=False))


def _abridged(text: str) -> str:
    """Both ends of a long text, where the template's markers are, with line breaks made visible."""
    if len(text) > _SHOWN_CHARACTERS * 1.2:
        half = _SHOWN_CHARACTERS // 2
        text = f"{text[:half]} … {len(text) - 2 * half:,} characters … {text[-half:]}"
    return text.replace("\n", "↵")


def _statistics(result: dict[str, Any], console: Console) -> None:
    _heading(f"Lengths in {result['unit']}", console)
    table = Table(box=None, header_style="dim")
    table.add_column()
    for title in ("min", "median", "90%", "99%", "max"):
        table.add_column(title, justify="right")
    titles = {"longest": "prompt + longest answer"}
    if "labels" in result and "length_bias" not in result:
        titles |= {"chosen": "desirable", "rejected": "undesirable"}
    for name, points in result["lengths"].items():
        table.add_row(titles.get(name, name), *(f"{value:,}" for value in points.values()))
    console.print(Padding(table, (0, 0, 1, 1), expand=False))

    shapes, sharing = result["conversations"], result["sharing"]
    lines = [
        f"distinct prompts: {result['prompts']:,}; rows with several user turns: {shapes['multi_turn']:,}; "
        f"with a system message: {shapes['with_system']:,}"
    ]
    if bias := result.get("length_bias"):
        lines.append(
            f"the chosen answer is the longer in {bias['chosen_longer']:,} of {bias['pairs']:,} pairs "
            f"({bias['chosen_longer_share']:.0%}), the rejected one in {bias['rejected_longer']:,} "
            f"({bias['rejected_longer_share']:.0%})"
        )
    if labels := result.get("labels"):
        lines.append(f"labels: {labels['desirable']:,} desirable, {labels['undesirable']:,} undesirable")
    lines.append(
        f"computing each prompt once saves {sharing['saved_share']:.0%}: "
        f"{sharing['shared']:,} {result['unit']} instead of {sharing['separate']:,}"
    )
    for line in lines:
        console.print(_text(f"  {line}"), soft_wrap=True)


def _findings(title: str, result: dict[str, Any], console: Console) -> None:
    _heading(title, console)
    several_files = len(result["sources"]) > 1
    lines = []
    for kind, finding in result["findings"].items():
        word, style = _EFFECTS[finding["effect"]]
        shown = finding["rows"][: 5 if finding["effect"] == "note" else _SHOWN_ROWS]
        places = [f"{row['source']}, " * several_files + f"{row['unit']} {row['row']}" for row in shown]
        more = f" and {finding['count'] - len(shown):,} more (see --json)" * (finding["count"] > len(shown))
        about = f"{n_rows(finding['count'])} {finding['about']}"
        if kind in ("malformed", "overlong"):
            lines.append(_text((f"  {kind}: ", style), n_rows(finding["count"])))
            lines += [_text(f"    {place}: {row['detail']}") for place, row in zip(places, shown, strict=True)]
            lines += [_text(f"   {more}")] if more else []
        else:
            if not several_files:
                places[1:] = [str(row["row"]) for row in shown[1:]]
                places[0] = places[0].replace(" ", "s " if len(shown) > 1 else " ")
            lines.append(_text((f"  {word}: ", style), f"{about}: {', '.join(places)}{more}"))
    lines += [_text(("  warning: ", "yellow"), warning) for warning in result["warnings"]]
    for line in lines or [_text("  none")]:
        console.print(line, soft_wrap=True)

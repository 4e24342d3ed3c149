"""Draws the result of `check` in a terminal. Users' text is never read as markup or escape codes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from preftune.core.console import printable
from preftune.data.audit.findings import list_rows, n_rows
from preftune.data.audit.summary import count_line, images_line, source_line

_SHOWN_CHARACTERS = 600
_SHOWN_ROWS = 20
_SHOWN_FILES = 10
_SCORED = "black on green"
_STYLES = {"dropped": "red", "warning": "yellow", "note": "dim"}


def render_check(result: dict[str, Any], console: Console) -> None:
    """Print the result of `check` to the console."""
    for part in _report(result):
        console.print(part, soft_wrap=isinstance(part, Text))


def _report(result: dict[str, Any]) -> Iterator[RenderableType]:
    yield from _sources(result)
    if result["sample"]:
        yield from _sample(result["sample"])
    if "lengths" in result:
        yield from _statistics(result)
    yield from _findings("Findings", result)
    for name in ("validation", "test"):
        if held := result.get(name):
            yield from _findings(f"{name.capitalize()} data: {count_line(held['counts'])}", held)
            yield _text(f"  prompts that are also in the training data: {held['shared_prompts']:,}")
    for name, own in result.get("mix", {}).items():
        yield _heading(f"mix.{name}")
        yield from _sources(own)
        yield from _findings(f"Findings in mix.{name}", own)
    yield _text()
    if dump := result.get("dump"):
        yield _text(f"Wrote {dump['examples']:,} examples to {dump['path']}")
    for error in result["errors"]:
        yield _text(("Training would stop. ", "bold red"), error)
    if result["ok"] and result["prompts_alone"]:
        yield _text(("The prompts can be trained on, by `preftune train` with a judge or a teacher.", "bold green"))
    elif result["ok"]:
        yield _text(("The data can be trained on.", "bold green"))


def _text(*parts: str | tuple[str, str]) -> Text:
    styled = ((part, "") if isinstance(part, str) else part for part in parts)
    return Text.assemble(*((printable(text), style) for text, style in styled))


def _heading(title: str) -> Text:
    return _text("\n", (title, "bold"))


def _sources(result: dict[str, Any]) -> Iterator[Text]:
    for source in result["sources"][:_SHOWN_FILES]:
        about = source_line(source["layout"], source["about"], source["encoding"]) if source["layout"] else "no rows"
        yield _text((source["name"], "bold"), f": {about}")
        if source["unused_columns"]:
            yield _text(f"  columns not read: {', '.join(source['unused_columns'])}")
    if (more := len(result["sources"]) - _SHOWN_FILES) > 0:
        yield _text(f"and {more:,} more files; --json lists them")
    yield _text(count_line(result["counts"]))
    yield from (_text(f"{n_rows(mode['rows'])} read as {mode['about']}") for mode in result["readings"].values())
    yield from (_text(("note: ", "dim"), note) for note in result["notes"])


def _sample(sample: dict[str, Any]) -> Iterator[RenderableType]:
    covered = ". The loss covers the text in ⟦brackets⟧" if sample["answers"] else ""
    yield _heading(f"First example ({sample['source']}){covered}")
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
        table.add_row(title + ("" if answer["reward"] is None else f" ({answer['reward']:g})"), _text(*pieces))
    if "columns" in sample:
        table.add_row("a judge gets", _text(", ".join(sample["columns"])))
    if sample["more_answers"]:
        table.add_row("", f"and {sample['more_answers']} more")
    yield Padding(table, (0, 0, 0, 2), expand=False)


def _abridged(text: str) -> str:
    """Shorten a long text to its two ends, where the template's markers are, and make line breaks visible."""
    if len(text) > _SHOWN_CHARACTERS * 1.2:
        half = _SHOWN_CHARACTERS // 2
        text = f"{text[:half]} … {len(text) - 2 * half:,} characters … {text[-half:]}"
    return text.replace("\n", "↵")


def _statistics(result: dict[str, Any]) -> Iterator[RenderableType]:
    yield _heading(f"Lengths in {result['unit']}")
    table = Table("", box=None, header_style="dim")
    for title in ("min", "median", "90%", "99%", "max"):
        table.add_column(title, justify="right")
    titles = {"longest": "prompt + longest answer"}
    if "labels" in result and "length_bias" not in result:
        titles |= {"chosen": "desirable", "rejected": "undesirable"}
    for name, points in result["lengths"].items():
        table.add_row(titles.get(name, name), *(f"{value:,}" for value in points.values()))
    yield Padding(table, (0, 0, 1, 1), expand=False)

    shapes = result["conversations"]
    yield _text(
        f"  distinct prompts: {result['prompts']:,}; rows with several user turns: {shapes['multi_turn']:,}; "
        f"with a system message: {shapes['with_system']:,}"
    )
    if images := result.get("pictures"):
        yield _text(f"  {images_line(images)}")
    if bias := result.get("length_bias"):
        yield _text(
            f"  the chosen answer is longer in {bias['chosen_longer']:,} of {bias['pairs']:,} pairs "
            f"({bias['chosen_longer_share']:.0%}), and shorter in {bias['rejected_longer']:,} "
            f"({bias['rejected_longer_share']:.0%})"
        )
    if labels := result.get("labels"):
        yield _text(f"  labels: {labels['desirable']:,} desirable, {labels['undesirable']:,} undesirable")
    if not (sharing := result.get("sharing")):
        return
    yield _text(
        f"  each prompt goes through the model once for all its answers: {sharing['shared']:,} {result['unit']} "
        f"instead of {sharing['separate']:,} ({sharing['saved_share']:.0%} fewer)"
    )
    if prefix := sharing.get("prefix"):
        yield _text(
            f"  different prompts usually share their first {prefix:,} {result['unit']}, which a step computes once"
        )


def _findings(title: str, result: dict[str, Any]) -> Iterator[Text]:
    yield _heading(title)
    several_files = len(result["sources"]) > 1
    for kind, finding in result["findings"].items():
        effect = finding["effect"]
        shown = finding["rows"][: 5 if effect == "note" else _SHOWN_ROWS]
        rows = [(row["source"] if several_files else "", row["unit"], row["row"]) for row in shown]
        about = f"{n_rows(finding['count'])} {finding['about']}"
        if kind in ("malformed", "overlong"):
            more = f" (the first {len(shown)}; --json lists more)" if finding["count"] > len(shown) else ""
            yield _text((f"  {kind}: ", _STYLES[effect]), about, more)
            yield from (
                _text(f"    {list_rows([at], 1)}: {row['detail']}") for at, row in zip(rows, shown, strict=True)
            )
        else:
            yield _text((f"  {effect}: ", _STYLES[effect]), f"{about}: {list_rows(rows, finding['count'])}")
    yield from (_text(("  warning: ", "yellow"), warning) for warning in result["warnings"])
    if not (result["findings"] or result["warnings"]):
        yield _text("  none")

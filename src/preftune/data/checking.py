"""`preftune check`: how the data reads and what is wrong with it, without stopping at the first bad row."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from preftune.core.errors import InputError
from preftune.core.paths import cache_root, write_atomically
from preftune.core.types import Answer
from preftune.data.audit.report import audit_report
from preftune.data.building import BuildSettings
from preftune.data.config import DataConfig
from preftune.data.corpus import Corpus, shared_prompts
from preftune.data.formats.advice import NAME_THE_COLUMNS
from preftune.data.formats.marks import is_scored
from preftune.data.io.rows import PromptsAlone, Row
from preftune.data.io.sources import Source, find_sources
from preftune.data.preparing import load_or_build
from preftune.data.prompt_rows import PromptReader, holds_prompts_alone
from preftune.data.prompts import about_prompts
from preftune.data.tokenization.encoder import CharacterEncoder, TokenEncoder

_SAMPLE_ANSWERS = 4


def check(
    config: DataConfig,
    tokenizer: Any,
    *,
    context: int | None,
    vocab_size: int | None = None,
    stop_tokens: Sequence[int] = (),
    rows: Any = None,
    validation: DataConfig | None = None,
    test: DataConfig | None = None,
    held_rows: Mapping[str, Any] | None = None,
    dump: Path | None = None,
    processor: Any = None,
    rewards: bool = False,
    judged: bool = False,
    tasks: bool = False,
    further_errors: Callable[[Corpus, dict[str, Row] | None], list[str]] | None = None,
) -> dict[str, Any]:
    """Audit the data, and return the report as JSON values. Its `ok` is false if training would refuse the data.

    Without a tokenizer, lengths are in characters. A file that cannot be read at all raises InputError.

    `held_rows` maps `validation` and `test` to rows that replace their paths. If the data is `judged`, or has no
    answers, only its prompts are read. If there are no errors, `further_errors` is called with the examples and, for
    prompts, their raw rows, and returns any more errors.
    """
    rows = list(rows) if isinstance(rows, Iterator) else rows
    sources = find_sources(config.path, config.split, config.subset, rows)
    held_out = {}
    for name, section in (("validation", validation), ("test", test)):
        given = (held_rows or {}).get(name)
        if section or given is not None:
            section = section or config.held_out([])
            held_out[name] = find_sources(section.path, section.split, section.subset, given), section
    if dump is not None:
        _refuse_own_input(dump, [*sources, *(source for found, _ in held_out.values() for source in found)])

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        root = Path(scratch) if tokenizer is None else cache_root()  # training has no use for cached characters

        def read(found: list[Source], section: DataConfig) -> tuple[Corpus, dict[str, Any], PromptReader | None]:
            encoder = (
                CharacterEncoder()
                if tokenizer is None
                else TokenEncoder(tokenizer, section, stop_tokens, processor, rewards)
            )
            reader = PromptReader(found, section, tokenizer, tasks) if judged else None
            readable = (reader.sources, reader.config) if reader else (found, section)
            corpus = load_or_build(BuildSettings(*readable, encoder, context, vocab_size, stop_early=False), root)
            if judged:
                return corpus, _prompts_report(corpus, section), reader
            return corpus, audit_report(corpus.audit, section, corpus.max_tokens), None

        notes = []
        try:
            corpus, result, prompts = read(sources, config)
        except PromptsAlone:
            if not holds_prompts_alone(config, rows):
                raise
            judged, notes = True, [f"no answers were found. If the rows have some: {NAME_THE_COLUMNS}"]
            corpus, result, prompts = read(sources, config)
        result["prompts_alone"], result["notes"] = judged, notes + result["notes"]
        result["sample"] = _sample(corpus, tokenizer, judged) if len(corpus) else None
        columns = prompts.columns(corpus) if prompts and len(corpus) else None
        if columns:
            result["sample"]["columns"] = list(map(str, columns[corpus[0].source]))
        for name, (found, section) in held_out.items():
            _add_held_out(result, name, corpus, *read(found, section)[:2])
        if further_errors and not result["errors"]:
            result["errors"] += further_errors(corpus, columns)
            result["ok"] = not result["errors"]
        if dump is not None:
            _dump(corpus, dump, judged)
            result["dump"] = {"path": str(dump), "examples": len(corpus)}
    return result


def _prompts_report(corpus: Corpus, config: DataConfig) -> dict[str, Any]:
    report = audit_report(about_prompts(corpus.audit), config, corpus.max_tokens)
    for source, info in zip(report["sources"], corpus.audit.sources, strict=True):
        if info.layout:
            source |= {"layout": "prompts", "about": "prompts for the model to answer", "unused_columns": []}
    if report.pop("sharing", None):
        report["lengths"] = {"prompt": report["lengths"]["prompt"]}
    return report


def _add_held_out(result: dict[str, Any], name: str, corpus: Corpus, held: Corpus, report: dict[str, Any]) -> None:
    leaked = np.flatnonzero(np.isin(held.prompt_keys, corpus.prompt_keys))
    result[name] = report | {"shared_prompts": shared_prompts(corpus, held)}
    if name == "validation":
        result["shared_prompts"] = result[name]["shared_prompts"]
    result["errors"] += report["errors"]
    result["ok"] = not result["errors"]
    if len(leaked):
        result["warnings"].append(
            f"prompts in both the training and the {name} data: {result[name]['shared_prompts']:,}, "
            f"the first at {held[leaked[0]].source}. They are left out of the verdict"
        )


def _sample(corpus: Corpus, tokenizer: Any, prompt_alone: bool) -> dict[str, Any]:
    """Return the first example as the model will see it, for display."""
    example, record = corpus[0], corpus.canonical(0)

    has_tokens = bool(example.images) and tokenizer is not None

    def written(tokens: Any) -> str:
        if tokenizer is not None and max(tokens) < len(tokenizer):
            return tokenizer.decode(tokens.tolist(), clean_up_tokenization_spaces=False)
        return " ".join(map(str, tokens)) + " "

    def pieces(answer: Answer, form: dict[str, Any]) -> list[dict[str, Any]]:
        if "token_ids" not in form and not has_tokens and "messages" in form:
            return [
                {"text": f"\n{turn['role']}: {_said(turn['content'], turn)}", "scored": is_scored(turn)}
                for turn in form["messages"]
            ]
        if "token_ids" not in form and not has_tokens:
            return [{"text": _said(form["text"], form), "scored": True}]
        mask = np.ones(len(answer.tokens), bool) if answer.scored is None else answer.scored
        starts = {start for start, _ in answer.branches}
        edges = sorted(starts.union((np.flatnonzero(mask[1:] != mask[:-1]) + 1).tolist()))
        found: list[dict[str, Any]] = []
        for start, tokens in zip([0, *edges], np.split(answer.tokens, edges), strict=True):
            if "own_prompt" in form and start == 0 and 1 in starts and not mask[0]:
                continue  # the token that only carries the branch
            if start in starts:
                why = "the template rewrites what came before, as" if found else "this attempt's prompt ends in"
                found.append({"text": f"[{why}:]", "scored": False})
            found.append({"text": written(tokens), "scored": bool(mask[start])})
        return found

    prompt = written(example.prompt) if "prompt_ids" in record else record["prompt"]
    if has_tokens:
        runs = np.split(example.prompt, np.flatnonzero(np.diff(example.prompt < 0)) + 1)
        prompt = "".join(f"[{len(run)} image tokens]" if run[0] < 0 else written(run) for run in runs)
    if isinstance(prompt, list):
        prompt = "\n".join(f"{turn['role']}: {turn['content']}" for turn in prompt)
    if prompt_alone:
        return {"source": example.source, "prompt": prompt, "answers": [], "more_answers": 0}
    answers = [
        {
            "rank": answer.rank,
            "label": answer.label,
            "reward": answer.reward,
            "length": answer.length,
            "pieces": pieces(answer, form),
        }
        for answer, form in zip(example.answers[:_SAMPLE_ANSWERS], record["answers"], strict=False)
    ]
    more = len(example.answers) - len(answers)
    return {"source": example.source, "prompt": prompt, "answers": answers, "more_answers": more}


def _said(text: str, turn: dict[str, Any]) -> str:
    return text + "".join(json.dumps(call["function"], ensure_ascii=False) for call in turn.get("tool_calls", ()))


def _refuse_own_input(dump: Path, sources: list[Source]) -> None:
    if dump.exists() and not dump.is_file():
        raise InputError(f"--dump: {dump} is a folder or a device. Name a file, such as examples.jsonl.")
    if dump.exists() and any(source.path and source.path.samefile(dump) for source in sources):
        raise InputError(f"--dump: {dump} is the data that is being checked. Name another file.")


def _dump(corpus: Corpus, path: Path, prompts_alone: bool) -> None:
    def line(index: int) -> str:
        row = corpus.canonical(index)
        if prompts_alone:
            del row["answers"]
        return json.dumps(row, ensure_ascii=False) + "\n"

    lines = map(line, range(len(corpus)))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, lines)
    except OSError as error:
        raise InputError(f"--dump: {path} cannot be written: {error.strerror}. Name another file.") from None

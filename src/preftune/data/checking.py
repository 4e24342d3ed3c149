"""Says how data reads and what is wrong with it, without stopping at the first fault."""

from __future__ import annotations

import json
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from preftune.core.errors import InputError
from preftune.core.paths import write_atomically
from preftune.core.types import Answer
from preftune.data.audit.findings import FINDINGS, TEMPLATE_MODES
from preftune.data.audit.summary import data_warnings, notes, phrase
from preftune.data.building import BuildSettings, build
from preftune.data.config import DataConfig
from preftune.data.corpus import Corpus, shared_prompts
from preftune.data.io.sources import Source, find_sources
from preftune.data.preparing import cached, opened, refusals, token_limit
from preftune.data.tokenization.encoder import CharacterEncoder

_SAMPLE_ANSWERS = 4
_BALANCED = 4 / 3  # KTO's authors keep the weighted ratio of desirable to undesirable between 1 and this


def check(
    config: DataConfig,
    tokenizer: Any,
    *,
    context: int | None,
    vocab_size: int | None = None,
    rows: Any = None,
    validation: DataConfig | None = None,
    dump: Path | None = None,
) -> dict[str, Any]:
    """The audit, ready for JSON. `ok` is false when training would refuse the data.

    Without a tokenizer, lengths are in characters. A file that cannot be read at all raises InputError.
    """
    sources = find_sources(config.path, config.split, config.subset, rows)
    held_sources = find_sources(validation.path, validation.split, validation.subset) if validation else []
    if dump is not None:
        _refuse_own_input(dump, [*sources, *held_sources])

    with ExitStack() as stack:

        def read(found: list[Source], settings: DataConfig) -> Corpus:
            max_tokens = token_limit(settings, context)
            if tokenizer is not None:
                return cached(found, settings, tokenizer, max_tokens, vocab_size, stop_early=False)
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
            job = BuildSettings(found, settings, CharacterEncoder(), max_tokens, vocab_size, stop_early=False)
            build(job, folder)
            return opened(job, folder)

        corpus = read(sources, config)
        result = _report(corpus, config)
        result["sample"] = _sample(corpus, tokenizer) if len(corpus) else None
        if validation:
            _add_validation(result, corpus, read(held_sources, validation), validation)
        if dump is not None:
            _dump(corpus, dump)
            result["dump"] = {"path": str(dump), "examples": len(corpus)}
    return result


def _report(corpus: Corpus, config: DataConfig) -> dict[str, Any]:
    audit = corpus.audit
    errors = [str(error) for error in refusals(corpus, config)]
    remarks = notes(audit)
    if "no_tokenizer" in audit.readings:
        remarks.append("give --model to check tokens, the chat template and data.max_tokens too")
    return {
        "ok": not errors,
        "errors": errors,
        "warnings": [*data_warnings(audit), *_label_advice(audit.statistics.get("labels"))],
        "notes": remarks,
        "sources": [
            {"name": name, "layout": info.layout or None, "about": info.about, "unused_columns": info.unused}
            for name, info in zip(audit.names, audit.sources, strict=False)
        ],
        "readings": {name: {"rows": count, "about": TEMPLATE_MODES[name]} for name, count in audit.readings.items()},
        "counts": corpus.counts,
        "findings": {
            kind: {
                "count": audit.totals[kind],
                "effect": FINDINGS[kind].effect,
                "about": phrase(kind),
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
        "max_tokens": corpus.max_tokens,
        **audit.statistics,
    }


def _label_advice(labels: dict[str, int] | None) -> list[str]:
    if not labels:
        return []
    good, bad = labels["desirable"], labels["undesirable"]
    if not (good and bad):
        return [f"every labelled row is {'desirable' if good else 'undesirable'}; KTO learns best from both"]
    if 1 / 1.1 <= good / bad <= _BALANCED:
        return []
    if good < bad:
        key, low, high = "desirable_weight", bad / good, _BALANCED * bad / good
    else:
        key, low, high = "undesirable_weight", good / bad / _BALANCED, good / bad
    return [
        f"{good:,} rows are desirable and {bad:,} undesirable. "
        f"For KTO, set objective.{key} between {low:.3g} and {high:.3g}"
    ]


def _add_validation(result: dict[str, Any], corpus: Corpus, held: Corpus, config: DataConfig) -> None:
    report = _report(held, config)
    leaked = np.flatnonzero(np.isin(held.prompt_keys, corpus.prompt_keys))
    result["validation"] = report
    result["shared_prompts"] = shared_prompts(corpus, held)
    result["errors"] += report["errors"]
    result["ok"] = not result["errors"]
    if len(leaked):
        result["warnings"].append(
            f"prompts in both the training and the validation data: {result['shared_prompts']:,}, "
            f"the first at {held[leaked[0]].source}. Validation will look better than the model is"
        )


def _sample(corpus: Corpus, tokenizer: Any) -> dict[str, Any]:
    """The first example, as the model will see it."""
    example, record = corpus[0], corpus.canonical(0)

    def written(tokens: Any) -> str:
        if tokenizer is not None and max(tokens) < len(tokenizer):
            return tokenizer.decode(tokens.tolist(), clean_up_tokenization_spaces=False)
        return " ".join(map(str, tokens)) + " "

    def pieces(answer: Answer, form: dict[str, Any]) -> list[dict[str, Any]]:
        if "token_ids" not in form:
            calls = [json.dumps(call["function"], ensure_ascii=False) for call in form.get("tool_calls", ())]
            return [{"text": form["text"] + "".join(calls), "scored": True}]
        mask = np.ones(len(answer.tokens), bool) if answer.scored is None else answer.scored
        edges = np.flatnonzero(mask[1:] != mask[:-1]) + 1
        runs = zip(np.split(answer.tokens, edges), np.split(mask, edges), strict=True)
        return [{"text": written(tokens), "scored": bool(flags[0])} for tokens, flags in runs]

    prompt = written(example.prompt) if "prompt_ids" in record else record["prompt"]
    if isinstance(prompt, list):
        prompt = "\n".join(f"{turn['role']}: {turn['content']}" for turn in prompt)
    answers = [
        {"rank": answer.rank, "label": answer.label, "length": answer.length, "pieces": pieces(answer, form)}
        for answer, form in zip(example.answers[:_SAMPLE_ANSWERS], record["answers"], strict=False)
    ]
    more = len(example.answers) - len(answers)
    return {"source": example.source, "prompt": prompt, "answers": answers, "more_answers": more}


def _refuse_own_input(dump: Path, sources: list[Source]) -> None:
    if dump.is_dir():
        raise InputError(f"--dump: {dump} is a folder. Name a file, such as {dump / 'examples.jsonl'}.")
    if dump.exists() and not dump.is_file():
        raise InputError(f"--dump: {dump} is not a regular file. Name a file.")
    if dump.exists() and any(source.path and source.path.samefile(dump) for source in sources):
        raise InputError(f"--dump: {dump} is the data that is being checked. Name another file.")


def _dump(corpus: Corpus, path: Path) -> None:
    lines = (json.dumps(corpus.canonical(index), ensure_ascii=False) + "\n" for index in range(len(corpus)))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, lines)
    except OSError as error:
        raise InputError(f"--dump: {path} cannot be written: {error.strerror}. Name another file.") from None

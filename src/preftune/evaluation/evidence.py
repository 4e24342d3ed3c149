"""The evidence that the report shows, as plain data: it must outlive the model and the data files."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from preftune.core.images import data_url, encode, open_image
from preftune.core.types import Answer, Example
from preftune.data import Corpus, audit_lines
from preftune.data.prompts import Prompts
from preftune.evaluation.comparison import Comparison
from preftune.evaluation.held_out import HeldOut
from preftune.evaluation.samples import Samples
from preftune.sampling.sample import Sample, text_of, written_answers

_BINS, _MOST_POINTS = 24, 400
_MOST_WRONG, _MOST_RIGHT, _MOST_SAMPLES = 5, 3, 16
_MOST_IMAGES, _THUMBNAIL = 8, 160  # of a prompt; pixels a side
_MOST_TOKENS, _MOST_PROMPT_CHARACTERS = 400, 1200


def audit_of(corpus: Corpus) -> dict[str, Any]:
    """Return the lines and the lengths from the data's audit that the report shows."""
    return {"lines": audit_lines(corpus.audit), "lengths": corpus.audit.statistics.get("lengths", {})}


def ranking_evidence(comparison: Comparison, held_out: HeldOut) -> dict[str, Any]:
    """Return what the report shows of the held-out pairs: data for its charts, and some examples."""
    margins, gaps = comparison.gap(comparison.rewards), comparison.gap(comparison.lengths)
    found: dict[str, Any] = {}
    if len(margins):
        reach = float(np.abs(margins).max()) or 1.0
        counts, edges = np.histogram(margins, _BINS, (-reach, reach), weights=comparison.shares)
        found["histogram"] = {"counts": counts.tolist(), "edges": edges.tolist()}
        whole = np.flatnonzero(comparison.is_whole[comparison.chosen])
        spread = np.random.default_rng(0).permutation(whole)[:_MOST_POINTS]
        found["points"] = [[int(gaps[pair]), float(margins[pair])] for pair in spread]

    # An example's margin, or a lone answer's reward in the direction that its label asks for.
    merits = np.bincount(comparison.owners, comparison.rewards * (comparison.as_chosen - comparison.as_rejected))
    order = np.argsort(merits, kind="stable")
    wrong = [row for row in order[:_MOST_WRONG] if merits[row] < 0]
    right = [row for row in order[::-1][:_MOST_RIGHT] if merits[row] > 0]
    for name, rows in (("wrong", wrong), ("right", right)):
        found[name] = [_shaded_example(comparison, held_out, row) | {"margin": float(merits[row])} for row in rows]
    return found


def answers_side_by_side(
    samples: Samples, prompts: Prompts, rewards: Sequence[Sequence[dict[str, Any]]] = ()
) -> list[dict[str, Any]]:
    """Return the first prompts with both models' answers. `rewards` are further entries, by prompt and by model."""
    rows = zip(prompts[:_MOST_SAMPLES], samples.before, samples.after, strict=False)
    return [
        {
            "prompt": prompt_text(prompt.written),
            "pictures": _thumbnails(prompt.example),
            "answers": [_shown_answer(one) | (rewards[at][side] if rewards else {}) for side, one in enumerate(both)],
        }
        for at, (prompt, *both) in enumerate(rows)
    ]


def _shown_answer(sample: Sample) -> dict[str, Any]:
    (written,) = written_answers([sample])[1]
    shown = {"text": text_of(written), "ended": sample.ended, "length": len(sample.tokens)}
    return shown | ({"episode": written["episode"]} if sample.episode else {})


def _shaded_example(comparison: Comparison, held_out: HeldOut, row: int) -> dict[str, Any]:
    item = comparison.scored[row]
    rewards = comparison.rewards[comparison.owners == row]
    worst = max(answer.rank or 0 for answer in item.example.answers)
    answers = [
        {
            "role": _role(answer, worst),
            "reward": float(reward),
            "tokens": _shaded_tokens(held_out.tokenizer, answer, after - before),
            "left_out": max(len(answer.tokens) - _MOST_TOKENS, 0),
        }
        for answer, reward, before, after in zip(item.example.answers, rewards, item.before, item.after, strict=True)
    ]
    prompt = prompt_text(held_out.written_prompt(item.example))
    return {"source": item.example.source, "prompt": prompt, "pictures": _thumbnails(item.example), "answers": answers}


def _role(answer: Answer, worst_rank: int) -> str:
    if answer.rank is None:
        return {True: "desirable", False: "undesirable", None: "answer"}[answer.label]
    return f"rank {answer.rank + 1}" if worst_rank > 1 else ("chosen", "rejected")[answer.rank]


def _shaded_tokens(tokenizer: Any, answer: Answer, changes: np.ndarray) -> list[tuple[str, float]]:
    """Return an answer as pieces of text, each with its change in log-probability. No piece splits a character."""
    every = np.zeros(len(answer.tokens))
    every[slice(None) if answer.scored is None else answer.scored] = changes
    ids, pieces = answer.tokens[:_MOST_TOKENS].tolist(), []
    start = previous = 0
    for end in range(1, len(ids) + 1):
        # Decoded after its neighbour, since a token alone can lose its leading space.
        text = tokenizer.decode(ids[previous:end])[len(tokenizer.decode(ids[previous:start])) :]
        if not text.endswith("\ufffd") or end == len(ids):
            pieces.append((text, round(float(every[start:end].sum()), 4)))
            previous, start = start, end
    return pieces


def _thumbnails(example: Example) -> list[str]:
    opened = [open_image(image) for image in example.images[:_MOST_IMAGES]]
    for image in opened:
        image.thumbnail((_THUMBNAIL, _THUMBNAIL))
    return [data_url(encode(image, "JPEG"), "image/jpeg") for image in opened]


def prompt_text(written: str | list[dict[str, Any]]) -> str:
    """Format a prompt as plain text for the report. Of a long one, only the end is shown."""
    if not isinstance(written, str):
        turns = [(f"{turn.get('role')}: " if len(written) > 1 else "", turn.get("content") or "") for turn in written]
        written = "\n".join(f"{role}{content}" for role, content in turns)
    cut = len(written) - _MOST_PROMPT_CHARACTERS
    return written if cut <= 0 else f"[{cut:,} earlier characters] {written[cut:]}"

"""Judges one well-formed row: does it teach anything, does it fit, and what is odd about it?"""

from __future__ import annotations

from itertools import pairwise

from preftune.data.formats.records import Record
from preftune.data.tokenization.encoder import Encoded


def skip_reason(encoded: Encoded, record: Record) -> str | None:
    """The reason to skip a row whose answers give no preference."""
    if record.answers[0].rank is None:
        return None
    if not any(answer.rank for answer in record.answers):
        return "tied"
    return "identical" if encoded.answers.count(encoded.answers[0]) == len(encoded.answers) else None


def count_conflicts(encoded: Encoded, record: Record) -> int:
    """How many answers equal another of a different rank."""
    ranked = {(tuple(ids), answer.rank) for ids, answer in zip(encoded.answers, record.answers, strict=True)}
    return len(ranked) - len({ids for ids, _ in ranked})


def truncate(encoded: Encoded, record: Record, max_tokens: int) -> str | None:
    """Cut the answers' ends in place, adding nothing. Gives the reason if the row is then of no use."""
    room = max_tokens - len(encoded.prompt)
    if room < 1 or any(mask is not None and not any(mask[:room]) for mask in encoded.scored):
        return "overlong"
    before = count_conflicts(encoded, record)
    for index, answer in enumerate(record.answers):
        if len(encoded.answers[index]) > room:
            encoded.answers[index] = encoded.answers[index][:room]
            mask = encoded.scored[index]
            encoded.scored[index] = None if mask is None or all(mask[:room]) else mask[:room]
            answer.ref_logp = None  # it was a sum over the whole answer
    return "identical_after_cut" if count_conflicts(encoded, record) > before else None


def row_findings(encoded: Encoded, record: Record) -> list[str]:
    """Kinds of finding that need only this row."""
    found = []
    prompt, answers = record.prompt, record.answers
    if isinstance(prompt, list):
        roles = [*(turn["role"] for turn in prompt), "assistant"]
        if any(one == other != "tool" for one, other in pairwise(roles)):
            found.append("repeated_role")
        if prompt[-1]["role"] == "user" and not prompt[-1]["content"].strip():
            found.append("blank_prompt")
    elif prompt is not None and not prompt.strip():
        found.append("blank_prompt")
    if record.final_token:
        return found
    texts = [answer.text for answer in answers if answer.text is not None and not answer.turns]
    if not all(map(str.strip, texts)):
        found.append("blank")
    if any("\n\nAssistant:" in text or "\n\nHuman:" in text for text in texts):
        found.append("marker_in_answer")
    if len(answers) > 2:
        if len({answer.rank for answer in answers}) < len(answers):
            found.append("partly_tied")
        if count_conflicts(encoded, record):
            found.append("repeated_answer")
    elif len(texts) == 2 and (texts[0].startswith(texts[1]) or texts[1].startswith(texts[0])):
        found.append("prefix")
    return found

"""Readers of the layouts that hold token ids or single tokens."""

from __future__ import annotations

from preftune.data.formats.fields import first_field, rank_pair
from preftune.data.formats.records import RawAnswer, Record
from preftune.data.io.rows import Row, RowError
from preftune.data.io.values import as_list, as_text, as_token_ids, describe, log_probability, required

_MASKED = -100


def final_token(row: Row) -> Record:
    """Read a final-token row: a templated context, one or more chosen next tokens, and a rejected one."""
    many = row.get("multi_chosen_decoded")
    if many and (candidates := as_list(many, "multi_chosen_decoded")):
        chosen = [as_text(candidate, "multi_chosen_decoded") for candidate in candidates]
    else:
        chosen = [as_text(required(row, "chosen_decoded"), "chosen_decoded")]
    rejected = as_text(required(row, "rejected_decoded"), "rejected_decoded")
    if rejected in chosen:
        raise RowError(f"the rejected token {describe(rejected)} is also chosen", "rejected_decoded")
    answers = [*(RawAnswer(token, rank=0) for token in dict.fromkeys(chosen)), RawAnswer(rejected, rank=1)]
    context = as_text(required(row, "context_with_chat_template"), "context_with_chat_template")
    return Record(context, answers, final_token=True)


def has_completion(row: Row) -> bool:
    """Return whether the row has a single completion, as opposed to a chosen and a rejected answer."""
    return bool(first_field(row, ("completion_ids", "completion_input_ids", "completion")))


def token_ids(row: Row) -> Record:
    """Read a prompt with a completion or a pair of answers, all given as token ids."""

    def ids(name: str) -> list[int]:
        field = first_field(row, (f"{name}_ids", f"{name}_input_ids", name)) or f"{name}_ids"
        return as_token_ids(required(row, field), field)

    if has_completion(row):
        answer = RawAnswer(token_ids=ids("completion"), label=row.get("label"))
        answer.ref_logp = log_probability(row, "ref_logp")
        return Record(None, [answer], prompt_ids=ids("prompt"))
    answers = [RawAnswer(token_ids=ids("chosen")), RawAnswer(token_ids=ids("rejected"))]
    return rank_pair(Record(None, answers, prompt_ids=ids("prompt")), row)


def shifted_targets(row: Row) -> Record:
    """Read a pair given as input ids and target ids that are already shifted by one, with -100 where nothing is
    scored.
    """
    sides = []
    for side in ("chosen", "rejected"):
        inputs = as_token_ids(required(row, f"{side}_input_ids"), f"{side}_input_ids")
        field = f"{side}_target_ids"
        targets = as_token_ids(required(row, field), field, lowest=_MASKED)
        if len(targets) != len(inputs):
            raise RowError(f"it has {len(targets)} targets for {len(inputs)} inputs", field)
        kept = [index for index, target in enumerate(targets) if target != _MASKED]
        if not kept:
            raise RowError("every target is masked, so there is no answer", field)
        sequence = as_token_ids([*inputs[: kept[-1] + 1], targets[kept[-1]]], field)
        if any(sequence[index + 1] != targets[index] for index in kept):
            raise RowError("the targets are not the inputs shifted by one", field)
        sides.append((sequence, [False, *(target != _MASKED for target in targets[: kept[-1] + 1])]))
    start = min(scored.index(True) for _, scored in sides)
    prompt = sides[0][0][:start]
    if sides[1][0][:start] != prompt:
        raise RowError("`chosen_input_ids` and `rejected_input_ids` do not begin with the same prompt")
    answers = [
        RawAnswer(token_ids=sequence[start:], scored=None if all(scored[start:]) else scored[start:])
        for sequence, scored in sides
    ]
    return rank_pair(Record(None, answers, prompt_ids=prompt), row)

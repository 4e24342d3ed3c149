"""Readers of the layouts that hold token ids or single tokens."""

from __future__ import annotations

from preftune.data import values
from preftune.data.fields import LABEL_FIELDS, first_field, label_of, preferred
from preftune.data.records import Record, Reply, Row, RowError
from preftune.data.values import listed, need, show, text

_MASKED = -100


def final_token(row: Row) -> Record:
    many = row.get("multi_chosen_decoded")
    if many and (candidates := listed(many, "multi_chosen_decoded")):
        chosen = [text(candidate, "multi_chosen_decoded") for candidate in candidates]
    else:
        chosen = [text(need(row, "chosen_decoded"), "chosen_decoded")]
    rejected = text(need(row, "rejected_decoded"), "rejected_decoded")
    if rejected in chosen:
        raise RowError(f"the rejected token {show(rejected)} is also chosen", "rejected_decoded")
    answers = [*(Reply(token, rank=0) for token in dict.fromkeys(chosen)), Reply(rejected, rank=1)]
    context = text(need(row, "context_with_chat_template"), "context_with_chat_template")
    return Record(context, answers, final_token=True)


def token_ids(row: Row) -> Record:
    def ids(name: str) -> list[int]:
        field = first_field(row, (f"{name}_ids", f"{name}_input_ids", name)) or f"{name}_ids"
        return values.integers(need(row, field), field)

    if first_field(row, ("completion_ids", "completion_input_ids", "completion")):
        label = label_of(row) if any(field in row for field in LABEL_FIELDS) else None
        answer = Reply(token_ids=ids("completion"), label=label)
        answer.ref_logp = values.log_probability(row, "ref_logp")
        return Record(None, [answer], prompt_ids=ids("prompt"))
    answers = [Reply(token_ids=ids("chosen")), Reply(token_ids=ids("rejected"))]
    return preferred(Record(None, answers, prompt_ids=ids("prompt")), row)


def shifted_targets(row: Row) -> Record:
    """Inputs beside targets that are already shifted by one, with -100 where nothing is scored."""
    sides = []
    for side in ("chosen", "rejected"):
        inputs = values.integers(need(row, f"{side}_input_ids"), f"{side}_input_ids")
        field = f"{side}_target_ids"
        targets = values.integers(need(row, field), field, lowest=_MASKED)
        if len(targets) != len(inputs):
            raise RowError(f"it has {len(targets)} targets for {len(inputs)} inputs", field)
        kept = [place for place, target in enumerate(targets) if target != _MASKED]
        if not kept:
            raise RowError("every target is masked, so there is no answer", field)
        sequence = values.integers([*inputs[: kept[-1] + 1], targets[kept[-1]]], field)
        if any(sequence[place + 1] != targets[place] for place in kept):
            raise RowError("the targets are not the inputs shifted by one", field)
        sides.append((sequence, [False, *(target != _MASKED for target in targets[: kept[-1] + 1])]))
    start = min(scored.index(True) for _, scored in sides)
    prompt = sides[0][0][:start]
    if sides[1][0][:start] != prompt:
        raise RowError("`chosen_input_ids` and `rejected_input_ids` do not begin with the same prompt")
    answers = [
        Reply(token_ids=sequence[start:], scored=None if all(scored[start:]) else scored[start:])
        for sequence, scored in sides
    ]
    return preferred(Record(None, answers, prompt_ids=prompt), row)

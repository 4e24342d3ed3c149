"""The few readers that all layouts share. Each turns one row into a Record, or raises RowError."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from preftune.data import messages, values
from preftune.data.messages import conversation, reply, reply_of, user
from preftune.data.records import MAX_ANSWERS, Message, Record, Reply, Row, RowError
from preftune.data.values import listed, mapping, need, number, optional_number, show, text

PROMPT_FIELDS = ("conversations", "messages", "prompt", "instruction", "question", "input", "context")
ANSWER_FIELDS = ("completion", "response", "output")
LABEL_FIELDS = ("kto_tag", "label", "preference")
MEDIA_FIELDS = ("images", "image", "videos", "video", "audios", "audio")
REWARD_FIELDS = {
    side: (f"{side}_reward", f"score_{side}", f"{side}_score", f"{side}_rating") for side in ("chosen", "rejected")
}
LOGP_FIELDS = {side: (f"ref_{side}_logps", f"reference_{side}_logps") for side in ("chosen", "rejected")}
_MASKED = -100

Prompt = str | list[Message]


def first_field(row: Row, fields: Sequence[str]) -> str | None:
    for field in fields:
        if row.get(field) is not None:
            return field
    return None


def prompt_field(row: Row) -> str | None:
    field = first_field(row, PROMPT_FIELDS)
    # A `context` string is as often a passage as a question.
    return None if field == "context" and not isinstance(row[field], list) else field


def holds_user_turn(value: Any) -> bool:
    return isinstance(value, list) and any(
        isinstance(turn, dict) and str(turn.get("role") or turn.get("from")).lower() in ("user", "human")
        for turn in value
    )


def is_ids(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], int)


def complete(record: Record, row: Row) -> Record:
    """Add what any layout may carry beside its prompt and answers."""
    if len(record.answers) > MAX_ANSWERS:
        raise RowError(f"it has {len(record.answers):,} answers, and the limit is {MAX_ANSWERS}")
    if not row.keys().isdisjoint(MEDIA_FIELDS):
        for field in MEDIA_FIELDS:
            if values.unpacked(row.get(field)) not in (None, "", []):
                raise RowError("only text can be trained on. Remove this column to use the text alone", field)
    if (system := row.get("system")) is not None and record.prompt is not None and not record.final_token:
        turns = [user(record.prompt)] if isinstance(record.prompt, str) else record.prompt
        if text(system, "system").strip() and turns[0]["role"] != "system":
            turns = [{"role": "system", "content": system}, *turns]
        record.prompt = turns
    if "tools" in row:
        record.tools = record.tools or messages.tools(row["tools"], "tools")
    if options := row.get("chat_template_kwargs"):
        options = mapping(options, "chat_template_kwargs")
        record.template_kwargs = values.json_value(options, "chat_template_kwargs")
    if "weight" in row and (weight := optional_number(row, "weight")) is not None:
        if weight < 0:
            raise RowError(f"a weight cannot be negative, got {weight}", "weight")
        record.weight = weight
    if isinstance(record.prompt, str) and (record.tools or any(answer.turns for answer in record.answers)):
        record.prompt = [user(record.prompt)]
    return record


# Prompts


def prompt_of(row: Row, as_turn: bool = False) -> Prompt:
    """The row's stated prompt. A bare `prompt` string stays a string unless `as_turn`."""
    field = prompt_field(row)
    if field is None:
        field = next((name for name in PROMPT_FIELDS if name in row and row[name] is None), "prompt")
        raise RowError("it is null" if field in row else "it is missing", field)
    value = row[field]
    if isinstance(value, list | dict) or field in ("conversations", "messages"):
        return conversation(value, field)
    said = text(value, field)
    if field == "instruction" and row.get("input") is not None:
        said = "\n".join(filter(None, (said, text(row["input"], "input"))))
    earlier = _history(row["history"]) if row.get("history") else []
    return said if field == "prompt" and not as_turn and not earlier else [*earlier, user(said)]


def _history(value: Any) -> list[Message]:
    turns: list[Message] = []
    for exchange in listed(value, "history"):
        if isinstance(exchange, dict):
            turns += conversation(exchange, "history")
        elif isinstance(exchange, list | tuple) and len(exchange) == 2:
            asked, answered = (text(said, "history") for said in exchange)
            turns += [user(asked), {"role": "assistant", "content": answered}]
        else:
            raise RowError(f"expected [user, assistant] pairs, got {show(exchange)}", "history")
    return turns


def marked_prompt(row: Row) -> Prompt:
    """A prompt that is a user's turn, or several turns written into one string."""
    said = row.get("prompt")
    if messages.is_transcript(said):
        return messages.transcript_turns(str(said))
    return messages.steerlm_turns(said) if isinstance(said, str) else prompt_of(row, as_turn=True)


# Pairs


def two_answers(row: Row, first: str, second: str) -> Record:
    """Two answers, with the prompt beside them or at the start of both."""
    one, other = need(row, first), need(row, second)
    if type(one) is str and type(other) is str:
        record = Record(prompt_of(row), [Reply(one), Reply(other)])
    elif holds_user_turn(one) and not isinstance(row.get("prompt"), list):
        return two_conversations(row, first, second)
    else:
        prompt = prompt_of(row, as_turn=True)
        record = Record(prompt, [_after(prompt, one, first), _after(prompt, other, second)])
    last = record.prompt[-1] if isinstance(record.prompt, list) else None
    if last and last["role"] == "assistant" and last["content"] == record.answers[0].text:
        raise RowError(
            f"it ends with the answer in `{first}`, so it may be the prompt or the whole conversation. "
            "Remove its last turn, or name the prompt's column in data.columns.prompt",
            prompt_field(row) or "",
        )
    return record


def _after(prompt: Prompt, value: Any, field: str) -> Reply:
    """An answer, less the copy of the prompt that some files put before it."""
    if not isinstance(value, list):
        return reply(value, field)
    turns = conversation(value, field)
    repeats = len(turns) > len(prompt) and turns[: len(prompt)] == prompt
    return reply_of(turns[len(prompt) :] if repeats else turns, field)


def two_conversations(row: Row, first: str, second: str) -> Record:
    one, other = conversation(need(row, first), first), conversation(need(row, second), second)
    common = 0
    for left, right in zip(one[:-1], other[:-1], strict=False):
        if any(left.get(key) != right.get(key) for key in ("role", "content", "tool_calls")):
            break
        common += 1
    if not any(turn["role"] == "user" for turn in one[:common]):
        raise RowError(f"`{first}` and `{second}` do not begin with the same user turn, so no prompt is shared")
    return Record(one[:common], [reply_of(one[common:], first), reply_of(other[common:], second)])


def preferred(record: Record, row: Row) -> Record:
    """Rank the first answer above the second, and give each the numbers that the row holds for it."""
    for rank, (answer, side) in enumerate(zip(record.answers, REWARD_FIELDS, strict=True)):
        answer.rank = rank
        if not row.keys().isdisjoint(REWARD_FIELDS[side]):
            answer.reward = optional_number(row, *REWARD_FIELDS[side])
        if not row.keys().isdisjoint(LOGP_FIELDS[side]):
            answer.ref_logp = values.log_probability(row, *LOGP_FIELDS[side])
    return record


def pair(row: Row, chosen: str = "chosen", rejected: str = "rejected") -> Record:
    return preferred(two_answers(row, chosen, rejected), row)


def conversation_pair(row: Row, chosen: str, rejected: str) -> Record:
    return preferred(two_conversations(row, chosen, rejected), row)


def openai_pair(row: Row) -> Record:
    request = mapping(need(row, "input"), "input")
    if request.get("messages") is None:
        raise RowError("it has no `messages`", "input")
    answers = [reply(need(row, field), field) for field in ("preferred_output", "non_preferred_output")]
    tools = messages.tools(request.get("tools"), "input")
    return preferred(Record(conversation(request["messages"], "input"), answers, tools=tools), row)


def swift_pair(row: Row) -> Record:
    turns = conversation(need(row, "messages"), "messages")
    asked = max((index for index, turn in enumerate(turns) if turn["role"] == "user"), default=None)
    if asked is None:
        raise RowError("it has no user turn", "messages")
    rejected = reply(need(row, "rejected_response"), "rejected_response")
    return preferred(Record(turns[: asked + 1], [reply_of(turns[asked + 1 :], "messages"), rejected]), row)


def transcript_pair(row: Row) -> Record:
    both = [text(need(row, field), field) for field in ("chosen", "rejected")]
    marker = "\n\nAssistant:"
    cut = both[0][: values.common_length(*both)].rfind(marker) + len(marker)
    if cut < len(marker) or not messages.is_transcript(both[0]):
        raise RowError("`chosen` and `rejected` do not share a start of the form `Human: ... Assistant:`")
    answers = [Reply(whole[cut:].removeprefix(" ")) for whole in both]
    return preferred(Record(messages.transcript_turns(both[0][:cut]), answers), row)


def implicit_text_pair(row: Row) -> Record:
    both = [text(need(row, field), field) for field in ("chosen", "rejected")]
    prompt = both[0][: values.common_length(*both)].removesuffix(" ")
    if (field := prompt_field(row)) and not str(row[field]).startswith(prompt[:1] or "\0"):
        raise RowError("this row has a prompt, but the file's other rows have none", field)
    if not prompt.strip():
        raise RowError(
            "there is no prompt, and `chosen` and `rejected` share no beginning that could be one. "
            "Name the prompt's column in data.columns.prompt"
        )
    return preferred(Record(prompt, [Reply(whole[len(prompt) :]) for whole in both]), row)


# Two answers and a verdict


def judged(
    row: Row,
    fields: tuple[str, str, str],
    meanings: Mapping[str, int] | None,
    prompt: Callable[[Row], Prompt] | None = None,
) -> Record:
    """`meanings` gives each verdict's sign; without them the verdict is a signed number itself."""
    first, second, field = fields
    if prompt is None:
        record = two_answers(row, first, second)
    else:
        record = Record(prompt(row), [reply(need(row, first), first), reply(need(row, second), second)])
    verdict = need(row, field)
    sign = number(verdict, field) if meanings is None else meanings.get(values.verdict_word(verdict))
    if sign is None:
        known = ", ".join(map(repr, meanings or ()))
        raise RowError(f"{show(verdict)} is none of the verdicts {known}. List it in data.verdicts", field)
    for answer, lost, side in zip(record.answers, (sign > 0, sign < 0), "ab", strict=True):
        answer.rank = int(lost)
        answer.reward = optional_number(row, f"score_{side}")
    return record


# Lists of answers


def rank_by(answers: list[Reply], costs: Sequence[float]) -> list[Reply]:
    """Ranks without gaps: the lowest cost is best, and equal costs tie."""
    places = {cost: place for place, cost in enumerate(sorted(set(costs)))}
    for answer, cost in zip(answers, costs, strict=True):
        answer.rank = places[cost]
    return answers


def rank_by_reward(answers: list[Reply], rewards: Sequence[float]) -> list[Reply]:
    for answer, reward in zip(answers, rewards, strict=True):
        answer.reward = reward
    return rank_by(answers, [-reward for reward in rewards])


def _items(row: Row, field: str, *required: str) -> list[dict[str, Any]]:
    items = [mapping(item, field) for item in listed(need(row, field), field)]
    if not items:
        raise RowError("it holds no answers", field)
    for place, item in enumerate(items, 1):
        for key in required:
            if item.get(key) is None:
                raise RowError(f"answer {place} has no `{key}`", field)
    return items


def ranked_list(row: Row, field: str, answer_key: str) -> Record:
    items = _items(row, field, answer_key, "rank")
    answers = [reply(item[answer_key], field) for item in items]
    return Record(marked_prompt(row), rank_by(answers, [number(item["rank"], field) for item in items]))


def rated_list(row: Row) -> Record:
    items = _items(row, "completions", "response", "annotations")
    rewards = []
    for place, item in enumerate(items, 1):
        aspects = mapping(item["annotations"], "completions").values()
        given = [mapping(aspect, "completions").get("Rating") for aspect in aspects if aspect is not None]
        ratings = [number(rating, "completions") for rating in given if rating not in (None, "N/A")]
        if not ratings:
            raise RowError(f"answer {place} has no `Rating` in its annotations", "completions")
        rewards.append(number(sum(ratings) / len(ratings), "completions"))
    answers = [reply(item["response"], "completions") for item in items]
    return Record(prompt_of(row, as_turn=True), rank_by_reward(answers, rewards))


def scored_list(row: Row) -> Record:
    answers = [reply(item, "completions") for item in listed(need(row, "completions"), "completions")]
    scores = [number(score, "scores") for score in listed(need(row, "scores"), "scores")]
    if len(scores) != len(answers) or not answers:
        raise RowError(f"it has {len(scores)} scores for {len(answers)} completions", "scores")
    return Record(prompt_of(row), rank_by_reward(answers, scores))


def rated_answer(row: Row) -> Record:
    """One of a prompt's answers. It gets its rank once the rows of that prompt are merged."""
    answer = reply(need(row, "response"), "response")
    answer.reward = number(need(row, "helpfulness"), "helpfulness")
    return Record(marked_prompt(row), [answer])


# One answer


def one_answer(row: Row) -> Record:
    field = first_field(row, ANSWER_FIELDS)
    if field and not (holds_user_turn(row[field]) and not isinstance(row.get("prompt"), list)):
        prompt = prompt_of(row, as_turn=not isinstance(row[field], str))
        record = Record(prompt, [_after(prompt, row[field], field)])
    else:
        field = field or first_field(row, ("conversations", "messages"))
        if field is None:
            field = next((name for name in ANSWER_FIELDS if name in row), "completion")
        *earlier, last = conversation(need(row, field), field)
        if last["role"] != "assistant":
            raise RowError(f"it ends with a {last['role']} turn, so there is no answer to learn from", field)
        if not earlier:
            raise RowError("it holds an answer but no prompt before it", field)
        record = Record(earlier, [reply_of([last], field)])
    record.answers[0].ref_logp = values.log_probability(row, "ref_logp")
    return record


def label_of(row: Row) -> bool:
    fields = [field for field in LABEL_FIELDS if row.get(field) is not None]
    field = fields[0] if fields else next((field for field in LABEL_FIELDS if field in row), "label")
    label = values.label(need(row, field), field)
    for other in fields[1:]:
        if values.LABELS.get(values.verdict_word(row[other]), label) != label:
            raise RowError(f"`{field}` and `{other}` disagree. Name the one to use in data.columns.label")
    return label


def labelled(row: Row) -> Record:
    record = one_answer(row)
    record.answers[0].label = label_of(row)
    return record


def single(row: Row) -> Record:
    if field := first_field(row, ("kto_tag", "label", "rejected", "rejected_response")):
        raise RowError(
            "only some rows of the file have it. Add it to the others, or put them in a file of their own",
            field,
        )
    return one_answer(row)


# Tokens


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


# The canonical form


def canonical(row: Row) -> Record:
    items = _items(row, "answers")
    answers = [_canonical_answer(item) for item in items]
    record = Record(None, answers)
    record.final_token = values.label(row.get("final_token") or False, "final_token")
    if row.get("prompt_ids") is not None:
        record.prompt_ids = values.integers(row["prompt_ids"], "prompt_ids")
    if any((answer.token_ids is None) != (record.prompt_ids is None) for answer in answers):
        raise RowError("give `prompt_ids` and every answer's `token_ids`, or none of them")
    if record.prompt_ids is None or row.get("prompt") is not None:
        record.prompt = prompt_of(row)

    ranks = [rank for item in items if (rank := optional_number(item, "rank")) is not None]
    rewards = [answer.reward for answer in answers if answer.reward is not None]
    if any(answer.label is not None for answer in answers):
        if ranks or len(answers) > 1:
            raise RowError("a row with a `label` has one answer and no `rank`", "answers")
    elif len(ranks) == len(answers):
        rank_by(answers, ranks)
    elif not ranks and len(rewards) == len(answers) > 1:
        rank_by_reward(answers, rewards)
    elif len(answers) > 1:
        raise RowError("every answer needs a `rank`, or every answer a `reward`", "answers")
    if record.final_token:
        if [answer.rank for answer in answers if answer.rank != 0] != [1]:
            raise RowError("a final-token row has chosen tokens of rank 0 and one of rank 1", "answers")
        if isinstance(record.prompt, list) or any(answer.turns for answer in answers):
            raise RowError("a final-token row holds text, not messages")
    return record


def _canonical_answer(item: dict[str, Any]) -> Reply:
    if item.get("messages"):
        answer = reply(item["messages"], "answers")
    elif item.get("tool_calls"):
        answer = reply({"role": "assistant", "content": item.get("text"), "tool_calls": item["tool_calls"]}, "answers")
    elif item.get("text") is not None:
        answer = Reply(text(item["text"], "text"))
    elif item.get("token_ids") is not None:
        answer = Reply()
    else:
        raise RowError("an answer has neither `text` nor `token_ids`", "answers")
    if item.get("token_ids") is not None:
        answer.token_ids = values.integers(item["token_ids"], "token_ids")
    if item.get("scored") is not None:
        scored = [values.label(flag, "scored") for flag in listed(item["scored"], "scored")]
        if len(scored) != len(answer.token_ids or ()) or not any(scored):
            raise RowError("expected one flag for each of `token_ids`, at least one of them true", "scored")
        answer.scored = None if all(scored) else scored
    if item.get("label") is not None:
        answer.label = values.label(item["label"], "label")
    answer.reward = optional_number(item, "reward")
    answer.ref_logp = values.log_probability(item, "ref_logp")
    return answer

"""What each parameter of a reward function is given. Ours, TRL's, verl's and verifiers' are told apart by name."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from preftune.core.errors import InputError

_PROMPT = {"prompt", "question", "query", "instruction"}
_VERL_ANSWER = {"solution_str", "predict_str", "model_output"}
_ANSWER = {"completion", "response", "answer", "reply", "output", "prediction", "generation"}
_ANSWER |= {"pred", "predict", "guess", *_VERL_ANSWER}
_SHORT_FOR_PROMPT = {"p", "q", "_", "messages"}
_TRUTH = {"gt", "ground_truth", "truth", "gold", "label", "target", "reference", "expected", "solution"}
_OF_LISTS = {"prompts": "prompt", "answers": "answer", "completions": "answer", "rows": "row"}
_PARTS = {"final_answer", "thought"}  # of a thinking model's answer
_FROM_TRL = {"completion_ids", "trainer_state", "log_metric", "log_extra", "environments"}
_FROM_SWIFT = {"response_token_ids": "completion_ids", "finish_reason": "finish_reason", "is_truncated": "is_truncated"}
_FROM_VERL = {"data_source", "ground_truth", "extra_info"}
_FROM_VERIFIERS = {"state", "info", "task"}
_ONLY_IN_VERIFIERS = {"parser", "state", "states"}
_VARIADIC = inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD

# How an answer is passed. `text` is as sampled, and `plain` has no special tokens. `as_prompt` is TRL's rule:
# messages after a prompt of messages, and else plain text.
AnswerForm = Literal["text", "plain", "messages", "as_prompt"]


@dataclass
class Signature:
    """Says what to pass to each parameter of a judge function. A column of the data is named as `column:NAME`."""

    positional: list[str] = field(default_factory=list)
    keywords: dict[str, str] = field(default_factory=dict)
    takes_lists: bool = False
    is_trl: bool = False  # it then gets whole groups
    answer_form: AnswerForm = "text"
    answer_name: str | None = None  # of the parameter that gets the whole answer


def read_signature(
    function: Callable[..., Any], columns: Collection[str], name: str, form: AnswerForm | None = None
) -> Signature:
    """Decide what to pass to each of a function's parameters. `form` overrides the form of its answers.

    It raises where a parameter could mean two things, since a wrong guess would reward the wrong answers.
    """
    try:
        every = inspect.signature(function).parameters
    except (TypeError, ValueError):  # a built-in may have no signature
        return Signature(["prompt", "answer"])
    parameters = [one for one in every.values() if one.kind not in _VARIADIC]
    names, kinds = [one.name for one in parameters], {one.kind for one in every.values()}
    takes_any = inspect.Parameter.VAR_KEYWORD in kinds
    if not names and kinds and not (takes_any and len(kinds) == 1):
        return Signature(["prompt", "answer"])

    takes_lists = _takes_lists(parameters, columns)
    sources = _list_sources(names, columns) if takes_lists else _single_sources(names, columns, name)
    answer_name = next((one for one in names if sources.get(one) == "answer"), None)
    signature = Signature(takes_lists=takes_lists, is_trl=takes_lists and _is_trls(names, takes_any))
    signature.answer_name = answer_name or ("completions" if signature.is_trl and takes_any else None)
    signature.answer_form = form or _answer_form(function, every, signature, columns)
    # After our own two, optional parameters and **kwargs are the function's settings, and get no columns.
    begins_with_both = [sources.get(one) for one in names[:2]] in (["prompt", "answer"], ["prompt", "final_answer"])
    has_settings = begins_with_both and not signature.is_trl and signature.answer_form != "messages"
    for parameter in parameters:
        source, is_optional = sources.get(parameter.name), parameter.default is not parameter.empty
        is_truth = answer_name == "completion" and parameter.name in ("answer", "info")
        is_setting = (is_optional and has_settings and not is_truth) or _is_verls_setting(parameter, names, answer_name)
        if source is None and not is_setting:
            source = _other_source(parameter.name, columns, signature)
        if source is None and not is_optional:
            raise InputError(_unknown_parameter(name, parameter.name, columns))
        if source is not None and parameter.kind is parameter.POSITIONAL_ONLY:
            signature.positional.append(source)
        elif source is not None:
            signature.keywords[parameter.name] = source
    if takes_any and not has_settings:
        offered = _offered(columns, signature)
        signature.keywords = {key: value for key, value in offered.items() if key not in names} | signature.keywords
    return signature


def _is_verls_setting(parameter: inspect.Parameter, names: list[str], answer_name: str | None) -> bool:
    """Return whether a parameter is an option of a verl function, such as `score=1.0`, and so not a column."""
    is_verls = answer_name in _VERL_ANSWER and "ground_truth" in names
    has_value = parameter.default is not parameter.empty and parameter.default is not None
    return is_verls and has_value and parameter.name not in _FROM_VERL


def _takes_lists(parameters: list[inspect.Parameter], columns: Collection[str]) -> bool:
    names = [one.name for one in parameters]
    if not names or "completions" in names or names[1:2] == ["answers"]:
        return True
    if not _ANSWER.isdisjoint(names) or names[:2] == ["prompt", "final_answer"]:
        return "answer" in columns and "final_answers" in names
    if "final_answer" in names and "final_answer" not in columns:
        return False
    required = [one.name for one in parameters if one.default is one.empty and one.name not in columns]
    plurals = [one for one in required if one.endswith("s") and one[:-1] in _ANSWER | _PARTS]
    return bool(plurals or {"answers", "completion_ids", "environments"}.intersection(names))


def _is_trls(names: list[str], takes_any: bool) -> bool:
    """Return whether a function of lists is written for TRL, which passes keywords of its own to every function."""
    if "completions" in names:
        return names[1:2] != ["completions"] or (takes_any and "rows" not in names) or not _FROM_TRL.isdisjoint(names)
    if names[1:2] == ["answers"]:
        return False
    return not names or not _FROM_TRL.isdisjoint(names) or "answers" in names


def _answer_form(
    function: Any, parameters: Mapping[str, inspect.Parameter], signature: Signature, columns: Collection[str]
) -> AnswerForm:
    name = signature.answer_name or ""
    if name.removesuffix("s") in _VERL_ANSWER:
        return "plain"
    if name.removesuffix("s") != "completion":
        return "as_prompt" if signature.is_trl else "text"
    if any(base.__name__ in ("ORM", "AsyncORM") for base in type(function).__mro__):  # ms-swift's base classes
        return "plain"
    annotation = str(parameters[name].annotation) if name in parameters else ""
    if _ONLY_IN_VERIFIERS.intersection(parameters).difference(columns) or "Message" in annotation:
        return "messages"
    return "as_prompt" if signature.is_trl else "text"


def _other_source(name: str, columns: Collection[str], signature: Signature) -> str | None:
    """Return what to pass to a parameter that is neither prompt nor answer: a column, or another trainer's value."""
    if name in columns:
        return f"column:{name}"
    if signature.takes_lists and name in _FROM_SWIFT:
        return _FROM_SWIFT[name]
    answer = (signature.answer_name or "").removesuffix("s")
    for one in [name, name.removesuffix("s")] if signature.takes_lists else [name]:
        if one in columns or (one == "ground_truth" and "reward_model" in columns):
            return f"column:{one}"
        if one in _FROM_VERL - {"ground_truth"} and answer in _VERL_ANSWER:
            return f"column:{one}"
        if one in _FROM_VERIFIERS and answer == "completion":
            return one if one == "state" else f"column:{one}"
    return None


def _offered(columns: Collection[str], signature: Signature) -> dict[str, str]:
    """Return what a function's `**kwargs` get: the columns, and the keywords that its own trainer would add."""
    offered = {column: f"column:{column}" for column in columns if column not in ("prompt", "completion")}
    if signature.is_trl:
        offered |= {"prompts": "prompt", "completions": "answer"} | {key: key for key in _FROM_TRL}
    added: Collection[str] = ()
    if signature.is_trl and signature.answer_form == "plain":
        added = _FROM_SWIFT
        offered["messages"] = "whole_chat"
    elif signature.answer_form == "plain":
        added = _FROM_VERL
    elif signature.answer_form == "messages" and not signature.takes_lists:
        added = _FROM_VERIFIERS
        offered["prompt"] = "prompt"
    for name in (f"{one}s" if signature.takes_lists and not signature.is_trl else one for one in added):
        if source := _other_source(name, columns, signature):
            offered[name] = source
    return offered


def _unknown_parameter(judge: str, name: str, columns: Collection[str]) -> str:
    if name == "parser":
        return (
            f"{judge} takes `parser`, which a rubric of verifiers would pass. Give it yours, as in "
            "functools.partial(function, parser=my_parser)."
        )
    return (
        f"{judge} takes `{name}`, and the data has no such column. It has: {', '.join(columns)}. "
        "Rename the parameter or the column."
    )


def _part_sources(names: list[str], columns: Collection[str], has_answer: bool) -> dict[str, str]:
    """Return the parameters that get the final answer or the thought, unless a column of that name takes them."""
    parts = {name: name.removesuffix("s") for name in names if name.removesuffix("s") in _PARTS}
    is_only_answer = not has_answer and "final_answer" in parts.values()
    return {name: part for name, part in parts.items() if name not in columns or is_only_answer}


def _list_sources(names: list[str], columns: Collection[str]) -> dict[str, str]:
    sources = {name: _OF_LISTS.get(name, name) for name in names if name in _OF_LISTS or name in _FROM_TRL}
    if "completions" in names:
        sources.pop("answers", None)  # the right ones, as in SQuAD and verifiers
    if "answer" not in sources.values():
        plurals = [name for name in names if name.endswith("s") and name[:-1] in _ANSWER and name not in columns]
        sources |= dict.fromkeys(plurals[:1], "answer")
    sources |= _part_sources(names, columns, has_answer=not _FROM_TRL.isdisjoint(names) or "answer" in sources.values())
    if _follows_final_answer("answers", "final_answers", names) and not {"answer", "answers"}.isdisjoint(columns):
        sources.pop("answers", None)
    is_prompt = len(names) > 1 and (names[0] in _PROMPT or not {names[0], names[0][:-1]} & {*columns, *_FROM_VERL})
    if is_prompt and sources.get(names[1]) in ("answer", "final_answer"):
        sources.setdefault(names[0], "prompt")
    return sources


def _follows_final_answer(answer: str, final_answer: str, names: list[str]) -> bool:
    """Return whether an `answer` parameter after `final_answer` seems to mean the right answer."""
    return final_answer in names and answer in names[names.index(final_answer) :] and not {"row", "rows"} & {*names}


def _single_sources(names: list[str], columns: Collection[str], judge: str) -> dict[str, str]:
    answers = [name for name in names if name in _ANSWER]
    if len(answers) > 1:  # as in verifiers' (completion, answer), where `answer` is the right one
        answers = [name for name in answers if name != "answer"] if "answer" in columns else answers
        answers = [name for name in answers if name not in columns] or answers
    if "final_answer" not in columns:
        answers = [
            one for one in answers if one not in columns or not _follows_final_answer(one, "final_answer", names)
        ]
    parts = _part_sources(names, columns, bool(answers))
    if (
        names[:2] == ["answer", "final_answer"]
        and "answer" in columns
        and "final_answer" in parts
        and "row" not in names
    ):
        raise InputError(
            f"{judge}: `answer` could be the model's whole answer, or the data's column. For the column, put it after "
            "`final_answer`. For the model's, name it `completion`."
        )
    sources = dict.fromkeys(answers[:1], "answer") | dict.fromkeys({"row"}.intersection(names), "row") | parts
    has_final = "final_answer" in parts
    prompts = [name for name in names if name in _PROMPT and (name == "prompt" or name not in columns)]
    if len(names) > 1 and names[0] in _PROMPT and "prompt" not in names and answers == names[1:2]:
        prompts = names[:1]
    sources |= dict.fromkeys(prompts[:1], "prompt")

    def is_free(name: str) -> bool:
        return name not in sources and name not in columns and name not in _TRUTH | _FROM_VERL | _ONLY_IN_VERIFIERS

    if len(names) > 1:  # names that say nothing count by their positions
        first, second = names[:2]
        if is_free(first) and second in columns and first not in _SHORT_FOR_PROMPT and "prompt" not in first:
            answers = [first, second]  # the second may be the right answer, and the first the model's
        follows_prompt = sources.get(second) in ("answer", "final_answer") or (is_free(second) and not answers)
        if is_free(first) and not prompts and follows_prompt:
            sources[first] = "prompt"
        is_unnamed = not answers and not has_final and second not in sources and second not in columns
        if is_unnamed and sources.get(first) == "prompt":
            answers, sources[second] = [second], "answer"
    if len(answers) > 1 or not (answers or parts):
        raise InputError(
            f"{judge}: it is not clear which of its parameters ({', '.join(names) or 'none'}) is the model's answer. "
            "It must take a prompt and an answer, named `prompt` and `final_answer` (or `completion`, with the "
            "thought), and any columns by their names."
        )
    return sources

"""What each parameter of a reward function is given: ours, TRL's, verl's and verifiers' are told apart by name."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

from preftune.core.errors import InputError

_PROMPT = {"prompt", "question", "query", "instruction"}
_ANSWER = {"completion", "response", "solution_str", "answer", "reply", "output", "prediction", "generation"}
_ANSWER |= {"pred", "predict", "model_output", "guess"}
_SHORT_FOR_PROMPT = {"p", "q", "_", "messages"}
_TRUTH = {"gt", "ground_truth", "truth", "gold", "label", "target", "reference", "expected", "solution"}
_OF_LISTS = {"prompts": "prompt", "answers": "answer", "completions": "answer", "rows": "row"}
_FROM_TRL = {"completion_ids", "trainer_state", "log_metric", "log_extra", "environments"}
_FROM_VERL = {"data_source", "ground_truth", "extra_info"}
_VARIADIC = inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD


@dataclass
class Signature:
    """A source is `prompt`, `answer`, `row`, one of TRL's keywords, or `column:NAME`."""

    positional: list[str] = field(default_factory=list)
    keywords: dict[str, str] = field(default_factory=dict)
    takes_lists: bool = False
    is_trl: bool = False  # it then gets whole groups, and a chat's answers as lists of messages


def read_signature(function: Callable[..., Any], columns: Collection[str], name: str) -> Signature:
    """Raises where a parameter could mean two things, since a wrong guess would reward the wrong answers."""
    try:
        every = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):  # a built-in may have no signature
        return Signature(["prompt", "answer"])
    parameters = [one for one in every if one.kind not in _VARIADIC]
    names, kinds = [one.name for one in parameters], {one.kind for one in every}
    takes_any = inspect.Parameter.VAR_KEYWORD in kinds
    if not names and kinds and not (takes_any and len(kinds) == 1):
        return Signature(["prompt", "answer"])

    lists = {"answers", "completions"}.intersection(names)
    has_one_answer = not _ANSWER.isdisjoint(names) and "completions" not in names and names[1:2] != ["answers"]
    takes_lists = (
        bool(lists or {"completion_ids", "environments"}.intersection(names) or not names) and not has_one_answer
    )
    # TRL passes keywords of its own to every function, so one of TRL's takes any.
    could_be_trls = (takes_any and "rows" not in names) or not _FROM_TRL.isdisjoint(names)
    is_ours = (names[1:2] == ["answers"] and "completions" not in names) or (
        names[1:2] == ["completions"] and not could_be_trls
    )
    signature = Signature(takes_lists=takes_lists, is_trl=takes_lists and not is_ours)
    sources = _list_sources(names, columns) if takes_lists else _single_sources(names, columns, name)
    begins_with_both = [sources.get(one) for one in names[:2]] == ["prompt", "answer"]
    for parameter in parameters:
        source, is_optional = sources.get(parameter.name), parameter.default is not parameter.empty
        is_setting = is_optional and begins_with_both and not signature.is_trl
        if source is None and parameter.name in columns and not is_setting:
            source = f"column:{parameter.name}"
        if source is None and "solution_str" in names and parameter.name in _FROM_VERL:
            lacks_truth = parameter.name == "ground_truth" and "reward_model" not in columns
            source = None if lacks_truth else f"column:{parameter.name}"
        if source is None and not is_optional:
            raise InputError(
                f"{name} takes `{parameter.name}`, and the data has no such column. It has: {', '.join(columns)}. "
                "Rename the parameter or the column."
            )
        if source is not None and parameter.kind is parameter.POSITIONAL_ONLY:
            signature.positional.append(source)
        elif source is not None:
            signature.keywords[parameter.name] = source
    if takes_any and not (begins_with_both and not signature.is_trl):
        offered = {column: f"column:{column}" for column in columns if column not in ("prompt", "completion")}
        if signature.is_trl:
            offered |= {"prompts": "prompt", "completions": "answer"} | {key: key for key in _FROM_TRL}
        signature.keywords = {key: value for key, value in offered.items() if key not in names} | signature.keywords
    return signature


def _list_sources(names: list[str], columns: Collection[str]) -> dict[str, str]:
    sources = {name: _OF_LISTS.get(name, name) for name in names if name in _OF_LISTS or name in _FROM_TRL}
    if "completions" in names:
        sources.pop("answers", None)  # a column, as in SQuAD
    if len(names) > 1 and sources.get(names[1]) == "answer" and (names[0] in _PROMPT or names[0] not in columns):
        sources.setdefault(names[0], "prompt")
    return sources


def _single_sources(names: list[str], columns: Collection[str], judge: str) -> dict[str, str]:
    answers = [name for name in names if name in _ANSWER]
    if len(answers) > 1:  # as in verifiers' (completion, answer), where `answer` is the right one
        answers = [name for name in answers if name != "answer"] if "answer" in columns else answers
        answers = [name for name in answers if name not in columns] or answers
    sources = dict.fromkeys(answers[:1], "answer") | dict.fromkeys({"row"}.intersection(names), "row")
    prompts = [name for name in names if name in _PROMPT and (name == "prompt" or name not in columns)]
    if len(names) > 1 and names[0] in _PROMPT and "prompt" not in names and answers == names[1:2]:
        prompts = names[:1]
    sources |= dict.fromkeys(prompts[:1], "prompt")

    def is_free(name: str) -> bool:
        return name not in sources and name not in columns and name not in _TRUTH | _FROM_VERL

    if len(names) > 1:  # names that say nothing count by their places
        first, second = names[:2]
        if is_free(first) and second in columns and first not in _SHORT_FOR_PROMPT and "prompt" not in first:
            answers = [first, second]  # the second may be the right answer, and the first the model's
        if is_free(first) and not prompts and (sources.get(second) == "answer" or (is_free(second) and not answers)):
            sources[first] = "prompt"
        if not answers and sources.get(first) == "prompt" and second not in sources and second not in columns:
            answers, sources[second] = [second], "answer"
    if len(answers) != 1:
        raise InputError(
            f"{judge}: it is not clear which of its parameters ({', '.join(names) or 'none'}) is the model's answer. "
            "It must take a prompt and an answer, named `prompt` and `completion`, and any columns by their names."
        )
    return sources

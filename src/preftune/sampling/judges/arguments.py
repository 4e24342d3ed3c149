"""The values that a reward function's parameters are given, in the forms that its own trainer would use."""

from __future__ import annotations

import copy
import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from preftune.core.images import open_image
from preftune.data.prompts import Prompt
from preftune.sampling.episodes.literals import python_literal
from preftune.sampling.judges import Case, seen_prompt
from preftune.sampling.judges.signature import Signature
from preftune.sampling.sample import Sample


def gets_messages(signature: Signature, case: Case) -> bool:
    """Return whether the function gets this answer as a list of messages, and not as text."""
    is_chat = not isinstance(case.prompt.written, str) or case.answers[0].episode is not None
    return signature.answer_form == "messages" or (signature.answer_form == "as_prompt" and is_chat)


def value_of(source: str, case: Case, signature: Signature) -> Any:
    """Return a copy, since a function that appends the answer to its messages would change what is trained on."""
    prompt, (answer,), _ = case
    if source == "answer" and gets_messages(signature, case):
        return _messages(answer)
    if source == "answer":
        return answer.text if signature.answer_form == "text" else _plain(answer)
    if source in ("final_answer", "thought"):
        return getattr(answer.split, source)
    if source == "prompt":
        messages = copy.deepcopy(seen_prompt(prompt, answer))
        as_chat = signature.answer_form == "messages" or (signature.is_trl and answer.episode)
        return messages if as_chat or not isinstance(prompt.written, str) else messages[-1]["content"]
    if source == "whole_chat":
        return copy.deepcopy(seen_prompt(prompt, answer)) + _messages(answer)
    if source == "state":  # as much of verifiers' state as there is here
        known = {name: _column(prompt, name) for name in ("answer", "info", "task")}
        return known | {
            "prompt": value_of("prompt", case, signature),
            "completion": value_of("answer", case, signature),
        }
    if source == "row":
        return copy.deepcopy(prompt.columns)
    if source.startswith("column:"):
        given = _column(prompt, source.removeprefix("column:"))
        if source == "column:info" and signature.answer_form == "messages" and isinstance(given, str):
            with suppress(ValueError):  # verifiers' files may hold it as JSON text
                return json.loads(given)
        return given
    return {
        "completion_ids": list(answer.tokens),
        "environments": case.environment,
        "finish_reason": "stop" if answer.ended else "length",
        "is_truncated": not answer.ended,
    }[source]


def _plain(answer: Sample) -> str:
    return answer.text if answer.plain_text is None else answer.plain_text


def _messages(answer: Sample) -> list[dict[str, Any]]:
    """Return an answer as the messages that TRL would pass: without special tokens, and with a tool's list intact."""
    turns = answer.messages or [answer.parsed or {"role": "assistant", "content": _plain(answer)}]
    turns = copy.deepcopy(turns)
    for index, literal in answer.episode.get("lists", ()) if answer.episode else ():
        turns[index]["content"] = python_literal(literal)
    return turns


def _column(prompt: Prompt, name: str) -> Any:
    row = prompt.columns
    if name == "ground_truth" and name not in row and isinstance(row.get("reward_model"), Mapping):
        row = row["reward_model"]  # where verl's files hold it
    given = row.get(name)
    if name in ("image", "images") and prompt.example.images and not _are_paths(given):  # as a Dataset gives them
        images = list(map(open_image, prompt.example.images))
        return images if isinstance(given, list) else images[0]
    return copy.deepcopy(row.get(name, {} if name in ("extra_info", "info") else None))


def _are_paths(given: Any) -> bool:
    return all(isinstance(one, str) for one in (given if isinstance(given, list) else [given]))


class WatchedMessages(list[dict[str, Any]]):
    """A trial answer that notices if a judge treats the list as text, as in `"4" in messages`."""

    was_opened = was_read_as_text = False

    def __getitem__(self, index: Any) -> Any:
        self.was_opened = True
        return super().__getitem__(index)

    def __iter__(self) -> Any:
        self.was_opened = True
        return super().__iter__()

    def __reversed__(self) -> Any:
        self.was_opened = True
        return super().__reversed__()

    def __len__(self) -> int:
        self.was_read_as_text = True  # outside episodes there is always one message, so its length says nothing
        return super().__len__()

    def __bool__(self) -> bool:
        return True

    def __contains__(self, item: object) -> bool:
        self.was_read_as_text |= isinstance(item, str)
        return super().__contains__(item)

    def count(self, item: Any) -> int:
        """Count an item, and note it if the item is text."""
        self.was_read_as_text |= isinstance(item, str)
        return super().count(item)

    def __getattr__(self, name: str) -> Any:
        """Note a method of text, such as `strip`. The function may catch the error, and return 0 for every answer."""
        self.was_read_as_text |= hasattr(str, name) and not name.startswith("_")
        raise AttributeError(f"'list' object has no attribute '{name}'")

    def __eq__(self, other: object) -> bool:
        self.was_read_as_text |= isinstance(other, str)
        return super().__eq__(other)

"""A row in the one form that every layout is read into, before it is tokenized."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from preftune.data.io.rows import MAX_RECORD_SIZE, TOO_LARGE, RowError
from preftune.data.io.text_encoding import as_utf8

Message = dict[str, Any]

MAX_ANSWERS = 256
MAX_MESSAGES = 10_000  # in one list
THOUGHT_KEYS = ("reasoning_content", "thinking", "reasoning")
# An image's placeholder in a record's text (a character that Unicode reserves for internal use), and in a file's.
IMAGE, IMAGE_TAG = "\ufdd1", "<image>"
IMAGES_KEY = "preftune_images"  # a message's key for the images in its parts, until they move to the record
_to_json = json.JSONEncoder(ensure_ascii=False, check_circular=False, separators=(",", ":")).encode


@dataclass(slots=True)
class RawAnswer:
    """An answer. `turns` is set only when it is more than the text of one assistant message."""

    text: str | None = None
    turns: list[Message] | None = None
    rank: int | None = None
    label: bool | None = None
    reward: float | None = None
    ref_logp: float | None = None
    token_ids: list[int] | None = None
    scored: list[bool] | None = None
    branches: list[tuple[int, int]] | None = None
    ended: bool | None = None  # False for a sampled answer that was cut off
    own_prompt: str | list[Message] | None = None  # of an attempt whose user worded the task in another way

    def messages(self) -> list[Message]:
        """Return the answer as a list of messages."""
        return self.turns or [{"role": "assistant", "content": self.text}]

    def canonical(self) -> dict[str, Any]:
        """Return the answer as an entry of a canonical row's `answers`."""
        form: dict[str, Any] = {} if self.text is None else {"text": self.text}
        if self.turns and len(self.turns) == 1 and self.turns[0].keys() == {"role", "content", "tool_calls"}:
            form["tool_calls"] = self.turns[0]["tool_calls"]
        elif self.turns:
            form["messages"] = self.turns
        for key in ("own_prompt", "token_ids", "scored", "branches", "ended", "rank", "label", "reward", "ref_logp"):
            if (value := getattr(self, key)) is not None:
                form[key] = value
        return form


@dataclass(slots=True)
class RawImage:
    """An image of a record. Only `content` is set until it has been decoded and its ids put in the prompt."""

    content: str | bytes  # a path, or a file's bytes
    key: int = 0
    text: str = ""  # what the processor replaces its placeholder with
    slots: int = 0
    token: int = 0


@dataclass(slots=True)
class Record:
    """A prompt and its answers. Either all answers have token ids, or none has. A prompt with ids needs them."""

    prompt: str | list[Message] | None
    answers: list[RawAnswer]
    prompt_ids: list[int] | None = None
    tools: list[dict[str, Any]] | None = None
    template_kwargs: dict[str, Any] | None = None
    weight: float = 1.0
    final_token: bool = False
    findings: tuple[str, ...] = ()  # about what the row says and this record lacks
    margin: float = 0.0  # NaN where the column holds no number, which matters only to a reward model
    images: Sequence[RawImage] = ()
    plain_prompt: str | None = None  # the prompt's own text, if its images turned it into a user's turn
    templated: bool = False  # its file's prompts have already been through a chat template
    task: int = 0  # of an agent's attempts: a hash of the task's name, or else of its prompt
    rows: Sequence[tuple[int, int]] = ()  # each answer's source and row, if they come from several rows

    def canonical(self) -> dict[str, Any]:
        """Return the record as a canonical row, without the images' contents."""
        form: dict[str, Any] = {} if self.prompt is None else {"prompt": self.prompt}
        if self.images and isinstance(self.prompt, list):
            form["prompt"] = [turn | {"content": turn["content"].replace(IMAGE, IMAGE_TAG)} for turn in self.prompt]
        if self.prompt_ids is not None:
            form["prompt_ids"] = self.prompt_ids
        form["answers"] = [answer.canonical() for answer in self.answers]
        if self.tools:
            form["tools"] = self.tools
        if self.template_kwargs:
            form["chat_template_kwargs"] = self.template_kwargs
        if self.weight != 1:
            form["weight"] = self.weight
        if self.margin and not math.isnan(self.margin):
            form["margin"] = self.margin
        if self.final_token:
            form["final_token"] = True
        return form

    def to_json(self) -> bytes:
        """Return the canonical row as UTF-8 JSON, or raise `RowError` if it is too large."""
        written = _to_json(self.canonical())
        if len(written) > MAX_RECORD_SIZE:
            raise RowError(TOO_LARGE)
        return as_utf8(written)


def rank_by(answers: list[RawAnswer], costs: Sequence[float]) -> list[RawAnswer]:
    """Set the answers' ranks, without gaps, and return them. The lowest cost is best, and equal costs tie."""
    ranks = {cost: rank for rank, cost in enumerate(sorted(set(costs)))}
    for answer, cost in zip(answers, costs, strict=True):
        answer.rank = ranks[cost]
    return answers


def rank_by_reward(answers: list[RawAnswer], rewards: Sequence[float]) -> list[RawAnswer]:
    """Set the answers' rewards, rank them with the highest first, and return them."""
    for answer, reward in zip(answers, rewards, strict=True):
        answer.reward = reward
    return rank_by(answers, [-reward for reward in rewards])

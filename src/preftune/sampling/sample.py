"""One sampled answer. It needs no torch, so a report can read it."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NotRequired, TypedDict

import numpy as np

from preftune.core.types import Answer, Tokens
from preftune.data.prompt_rows import NO_PROMPT
from preftune.sampling.thinking import SplitAnswer, split_without_prompt

_SHOWN = "observation", "turns", "calls", "errors", "reason"


class EpisodeRecord(TypedDict):
    """An episode's tokens and outcome. It is laid out as `Answer` is, with depths counted from the opening's start."""

    opening: list[int]  # the context of the first turn
    observation: str  # what `reset` added to the prompt
    token_ids: list[int]
    scored: list[bool]
    branches: list[tuple[int, int]]
    turns: int
    calls: int
    errors: int  # of those calls
    reason: str  # that it ended for: done, max_turns, max_tokens, max_output or timeout
    scores: list[float | None]  # from the judges that needed its environment
    logged: dict[str, float]  # by those judges
    environment_tokens: NotRequired[int]  # of results and replies. They count towards `sample.max_tokens`
    lists: NotRequired[list[tuple[int, str]]]  # a message's index, and the list that its tool returned, as a literal


@dataclass(frozen=True)
class Sample:
    """One sampled answer or episode, as tokens and as text."""

    tokens: list[int]  # the model's own, with the one that ended it. Those of the text, if a server gives no ids
    text: str  # in an episode, of the last turn
    ended: bool
    filtered: bool = False  # whether a server's content filter stopped it
    entropy: float | None = None  # the mean over its tokens, where the sampler knows it
    logps: list[float] | None = None  # of its tokens, where a server computed them
    messages: list[dict[str, Any]] | None = None  # where it is more than the text of one turn
    episode: EpisodeRecord | None = None
    # The fields of `SplitAnswer`. Read them through `split`: without a tokenizer, the sampler leaves them unset.
    thought: str = ""
    final_answer: str | None = None
    in_thought: bool = False
    plain_text: str | None = None  # `text` without special tokens, where it has any
    parsed: dict[str, Any] | None = None  # the message that the tokenizer's response_template reads in it

    @property
    def split(self) -> SplitAnswer:
        """Return the answer's thought and its final answer. In an episode, they are those of the last turn."""
        if self.final_answer is not None:
            return SplitAnswer(self.thought, self.final_answer, self.in_thought)
        if thought := self.turns[-1].get("reasoning_content"):  # a server has taken it out of the text
            return SplitAnswer(thought.strip(), self.text.strip(), not self.ended and not self.text)
        return split_without_prompt(self.text)

    @property
    def turns(self) -> list[dict[str, Any]]:
        """Return the answer as a list of messages."""
        return self.messages or [{"role": "assistant", "content": self.text}]

    @property
    def transcript(self) -> str:
        """Return the whole answer or episode as text for a person or a judge to read."""
        return _transcript(self.messages) if self.messages else self.text

    @property
    def key(self) -> str:
        """Return a key that is equal for answers that a judge cannot tell apart."""
        episode = self.episode
        return self.transcript + (repr((episode["observation"], episode["scores"])) if episode else "")

    @property
    def tokens_by_turn(self) -> list[list[int]]:
        """Return the model's own tokens, in one list for each of its turns."""
        if self.episode is None:
            return [self.tokens]
        runs = groupby(zip(self.episode["scored"], self.episode["token_ids"], strict=True), lambda pair: pair[0])
        return [[token for _, token in run] for is_scored, run in runs if is_scored]

    def as_answer(self, prompt: Tokens) -> tuple[Tokens, Answer]:
        """Return the tokens that this sample follows, and the sample as an `Answer` to score."""
        if self.episode is None:
            return prompt, Answer(np.array(self.tokens, np.int32))
        opening, (written,) = _with_shared_opening([self.episode])
        return np.array(opening, np.int32), answer_of(written)


def written_answers(samples: Sequence[Sample]) -> tuple[list[int] | None, list[dict[str, Any]]]:
    """Return one prompt's answers as a data row stores them, after the `prompt_ids` that episodes need."""
    answers: list[dict[str, Any]] = [
        {"text": one.text, "ended": one.ended}
        | {key: value for key, value in (("token_ids", one.tokens), ("messages", one.messages)) if value}
        for one in samples
    ]
    if not (episodes := [one.episode for one in samples if one.episode]):
        return None, answers
    ids, played = _with_shared_opening(episodes)
    return ids, [answer | own for answer, own in zip(answers, played, strict=True)]


def _with_shared_opening(episodes: Sequence[EpisodeRecord]) -> tuple[list[int], list[dict[str, Any]]]:
    """Return the opening that all episodes share, and their answers. The rest of an opening joins its answer."""
    openings = [episode["opening"] for episode in episodes]
    columns = list(zip(*openings, strict=False))
    shared = next((index for index, column in enumerate(columns) if len(set(column)) > 1), len(columns))
    answers = []
    for episode in episodes:
        lead = episode["opening"][shared:]
        branches = [[start + len(lead), depth - shared] for start, depth in episode["branches"]]
        own = {"token_ids": lead + episode["token_ids"], "scored": [False] * len(lead) + episode["scored"]}
        shown = {key: value for key, value in episode.items() if key in _SHOWN}
        answers.append(own | ({"branches": branches} if branches else {}) | {"episode": shown})
    return openings[0][:shared], answers


def answer_of(written: dict[str, Any], **known: Any) -> Answer:
    """Build an `Answer` from one of the results of `written_answers`."""
    scored, branches = written.get("scored"), tuple((start, depth) for start, depth in written.get("branches", ()))
    mask = None if scored is None or all(scored) else np.array(scored, np.bool_)
    return Answer(np.array(written["token_ids"], np.int32), scored=mask, branches=branches, **known)


def text_of(written: dict[str, Any]) -> str:
    """Return one of the results of `written_answers` as text for a person to read."""
    observation = written.get("episode", {}).get("observation")
    lead = [{"role": "environment", "content": observation}] if observation else []
    return _transcript(lead + written["messages"]) if written.get("messages") else str(written["text"])


def _transcript(messages: Sequence[dict[str, Any]]) -> str:
    lines = []
    for turn in messages:
        calls = [call["function"] for call in turn.get("tool_calls") or ()]
        parts = [turn.get("reasoning_content") and f"(thinking) {turn['reasoning_content']}", turn.get("content")]
        parts += [f"{call['name']}({json.dumps(call['arguments'], ensure_ascii=False)})" for call in calls]
        lines.append(f"{turn['role']}: " + "\n".join(filter(None, parts)))
    return "\n".join(lines)


def with_observation(messages: Sequence[dict[str, Any]], observation: str) -> list[dict[str, Any]]:
    """Return a prompt's messages, with the text from an environment's `reset` added to the last."""
    *earlier, last = messages
    return [*earlier, last | {"content": last["content"].replace(NO_PROMPT, "") + observation}]

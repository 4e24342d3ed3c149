"""One episode. A sampler asks it for a context, gives it the model's turn, and waits while its tools run."""

from __future__ import annotations

import copy
import json
import time
from collections.abc import Callable, Generator
from concurrent.futures import Future, wait
from dataclasses import replace
from typing import Any

from preftune.core.errors import InputError
from preftune.core.user_code import FAILURES, TimedOut, described
from preftune.data.formats.records import Message, Record
from preftune.data.io.rows import RowError
from preftune.data.prompts import Prompt
from preftune.sampling.episodes.calls import SEVERAL, Call
from preftune.sampling.episodes.environment import Environment
from preftune.sampling.episodes.transcript import Transcript, assistant
from preftune.sampling.sample import EpisodeRecord, Sample, with_observation

# It yields a call into the user's code to wait for, or None for the model's turn, whose tokens it is then sent.
Steps = Generator[Future[Any] | None, Any, Any]


class Episode:
    """Once `settle` is true, either `sample` is set, or the model is to write up to `room` tokens after `context`."""

    def __init__(self, environment: Environment, prompt: Prompt, max_tokens: int, limit: int | None) -> None:
        """`limit` is the longest sequence that the model reads."""
        self._environment, self._prompt, self._kind = environment, prompt, environment.kind_of(prompt)
        self._budget, self._limit, self._worker = max_tokens, limit, environment.worker()
        self.key = prompt.key
        self._instance: Any = None
        self._calls = self._errors = 0
        self._timed_out = self._broken = False
        self.context: list[int] = []
        self.sample: Sample | None = None
        self._steps = self._play()
        self._advance(None)

    @property
    def room(self) -> int:
        return self._budget if self._limit is None else min(self._budget, self._limit - len(self.context))

    def say(self, tokens: list[int]) -> None:
        self._advance(list(tokens))

    def settle(self, deadline: float | None = None) -> bool:
        """Wait for the environment, but not past `deadline` on the monotonic clock. Whether it has answered."""
        while self.waiting is not None:
            if not wait([self.waiting], None if deadline is None else max(deadline - time.monotonic(), 0)).done:
                return False
            self._advance(None)
        return True

    def _advance(self, tokens: list[int] | None) -> None:
        try:
            self.waiting: Future[Any] | None = self._steps.send(tokens)
        except StopIteration as end:
            self.waiting, self.sample = None, end.value
        except RowError as error:
            raise InputError(
                f"{self._prompt.example.source}: {error}. An episode needs another data.template."
            ) from None

    def _play(self) -> Steps:
        environment, form, settings = self._environment, self._environment.form, self._environment.settings
        observation = yield from self._reset()
        transcript = self._opened(observation)
        messages: list[Message] = []
        said: list[int] = []
        reason, turns = "", 0
        while not reason:
            tokens = yield None
            transcript.add_tokens(tokens)
            said, turns, self._budget = said + tokens, turns + 1, self._budget - len(tokens)
            ended = tokens[-1] in form.stops
            text, stop = form.decode(tokens[: len(tokens) - ended]), form.decode(tokens[-1:]) * ended
            turn = form.read(text, stop, transcript.text, self._kind.schemas * ended)
            calls = [one._replace(id=one.id or f"call{self._calls + n:05d}") for n, one in enumerate(turn.calls)]
            shown = [one._replace(arguments=copy.deepcopy(one.arguments) or {}) for one in calls]
            thought = {"reasoning_content": turn.thought} if turn.thought else {}
            messages.append(assistant(text if any(c.arguments is None for c in calls) else turn.text, shown) | thought)
            replies = (yield from self._replies(turn.text, calls)) if ended else []
            if any(len(reply["content"]) > settings.max_output for reply in replies):
                reason = "max_output"
                break
            messages += replies
            if not replies:
                reason = "done" if ended else "max_tokens"
            elif turns == settings.max_turns:
                reason = "max_turns"
            else:
                self._budget -= transcript.go_on(tokens, calls, replies)
                self.context = transcript.context
                reason = "max_tokens" if self.room < 1 else ""
        record = EpisodeRecord(
            opening=transcript.opening,
            observation=observation,
            token_ids=transcript.token_ids,
            scored=transcript.scored,
            branches=transcript.branches,
            turns=turns,
            calls=self._calls,
            errors=self._errors,
            reason=reason,
            scores=[],
            logged={},
        )
        sample = Sample(said, turn.text, reason == "done", messages=messages, episode=record)
        for scorer in environment.scorers:
            score = yield from self._needed("scoring", scorer, self._prompt, sample, self._instance, record["logged"])
            record["scores"].append(score)
        if self._broken:
            record["reason"] = "timeout"
        return replace(sample, ended=record["reason"] == "done")

    def _reset(self) -> Steps:
        if self._kind.factory is None:
            return ""
        self._instance = yield from self._needed("creating it", self._kind.factory)
        chosen_by = "environment" if isinstance(self._environment.settings.factory, dict) else None
        row = {str(key): copy.deepcopy(value) for key, value in self._prompt.columns.items() if key != chosen_by}
        return self._text("reset", (yield from self._needed("reset", self._instance.reset, **row))) or ""

    def _opened(self, observation: str) -> Transcript:
        prompt, form = self._prompt, self._environment.form
        turns = form.prompt_guard.turns(prompt.messages)
        is_continued = turns[-1]["role"] == "assistant"
        if prompt.example.pictures or prompt.templated or "prompt_ids" in prompt.form or is_continued:
            raise InputError(
                f"{prompt.example.source}: an episode starts from text or messages that end with the user's turn, "
                "with no pictures and no chat template applied. Change the row."
            )
        turns = with_observation(turns, form.guard.value(observation))
        tools = {tool["function"]["name"]: tool for tool in [*prompt.form.get("tools", ()), *self._kind.schemas]}
        given = (
            form.guard.value(list(tools.values())) or None,
            form.guard.value(prompt.form.get("chat_template_kwargs")),
        )
        transcript = Transcript(form, turns, Record(None, [], tools=given[0], template_kwargs=given[1]))
        if not all(name in transcript.text for name in tools):
            raise RowError("the chat template does not show the tools to the model")
        self.context = transcript.context
        if self.room < 1:
            raise InputError(
                f"{prompt.example.source}: with its tools and what `reset` returned, the prompt has "
                f"{len(self.context):,} tokens, and the model reads {self._limit:,}. Shorten them."
            )
        return transcript

    def _replies(self, text: str, calls: list[Call]) -> Steps:
        if not calls:
            reply = getattr(self._instance, "reply", None)
            said = self._text("reply", (yield from self._needed("reply", reply, text))) if callable(reply) else None
            return [] if said is None else [{"role": "user", "content": said}]
        replies = []
        for call in calls:
            self._calls += 1
            content = _encodable((yield from self._result(call)))
            replies.append({"role": "tool", "name": call.name, "tool_call_id": call.id, "content": content})
        return replies

    def _result(self, call: Call) -> Steps:
        tools = self._environment.tools | {name: getattr(self._instance, name) for name in self._kind.methods}
        if call.arguments is None:
            problem = "Make one tool call at a time." if call.name == SEVERAL.name else "The tool call is malformed."
        elif call.name not in tools:
            problem = f"There is no tool {call.name}. The tools are: {', '.join(tools)}."
        else:
            yield (future := self._worker.call(tools[call.name], **call.arguments))
            try:
                return str(future.result())
            except FAILURES as error:
                _refuse_signals(error)
                self._timed_out |= isinstance(error, TimedOut)
                problem = described(error) if isinstance(error, SystemExit) else f"{type(error).__name__}: {error}"
        self._errors += 1
        return json.dumps({"error": problem}, ensure_ascii=False)

    def _needed(self, what: str, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Steps:
        """A failure here is the environment's own, and no fault of the model's."""
        yield (future := self._worker.call(function, *arguments, **keywords))
        try:
            return future.result()
        except FAILURES as error:
            if self._timed_out:  # the tool that never ended still has the environment's thread
                self._broken = True
                return None
            _refuse_signals(error)
            if isinstance(error, InputError):
                raise
            fix = "Mend it, or raise env.timeout." if isinstance(error, TimedOut) else "Mend it."
            where = self._prompt.example.source
            raise InputError(f"The environment failed in {what}, on {where}: {described(error)}. {fix}") from error

    def _text(self, method: str, given: Any) -> str | None:
        if given is not None and not isinstance(given, str):
            raise InputError(
                f"The environment's {method} returned a {type(given).__name__} on {self._prompt.example.source}. "
                "It must return text or None."
            )
        return given and _encodable(given)


def _refuse_signals(error: BaseException) -> None:
    if "signal only works in main thread" in str(error):
        raise InputError(
            "The environment uses signals, which need the main thread. Set env.threads=false, and no server."
        )


def _encodable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()

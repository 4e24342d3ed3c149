"""One episode. A sampler asks it for a context, gives it the model's turn, and waits while its tools run."""

from __future__ import annotations

import copy
import signal
import time
import traceback
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, wait
from dataclasses import replace
from typing import Any

from preftune.core.errors import InputError
from preftune.core.user_code import FAILURES, Terminated, TimedOut, described
from preftune.data.formats.records import Message, Record
from preftune.data.io.rows import RowError
from preftune.data.prompts import Prompt
from preftune.sampling.episodes.calls import MALFORMED, SEVERAL, Call
from preftune.sampling.episodes.carried_state import state_of
from preftune.sampling.episodes.environment import Environment
from preftune.sampling.episodes.results import HoldsImage, Result, encodable, failure, failure_of, result_of
from preftune.sampling.episodes.transcript import Transcript
from preftune.sampling.episodes.turn_format import assistant
from preftune.sampling.sample import EpisodeRecord, Sample, with_observation
from preftune.sampling.stop_texts import StopTexts
from preftune.sampling.thinking import split_text

_NOT_RUN = Result("Not run: the episode has ended.")

# It yields a call into the user's code to wait for, or None for the model's turn, whose tokens it is then sent.
Steps = Generator[Future[Any] | None, Any, Any]


class Episode:
    """One conversation between the model and its tools or environment.

    When `settle` returns True, either `sample` holds the finished episode, or the model must write up to `token_budget`
    tokens after `context`.
    """

    def __init__(
        self, environment: Environment, prompt: Prompt, max_tokens: int, limit: int | None, stop: Sequence[str] = ()
    ) -> None:
        """Start an episode. `limit` is the longest sequence that the model reads, and a text in `stop` ends a turn."""
        self._environment, self._prompt, self._kind = environment, prompt, environment.kind_of(prompt)
        self._budget, self._limit, self._stop_texts = max_tokens, limit, StopTexts(stop, environment.form.tokenizer)
        self.key = prompt.key
        self._slot = self._kind.pool.take()
        self._messages: list[Message] = []
        self._lists: list[tuple[int, str]] = []
        self._calls = self._errors = 0
        self._timed_out = self._broken = self._is_handed_in = False
        self.context: list[int] = []
        self.sample: Sample | None = None
        self._steps = self._play()
        self._advance(None)

    @property
    def token_budget(self) -> int:
        """Return the most tokens that the model may write in its next turn."""
        return self._budget if self._limit is None else min(self._budget, self._limit - len(self.context))

    def say(self, tokens: list[int]) -> None:
        """Take the model's turn, and start running its tool calls."""
        self._advance(list(tokens))

    def settle(self, deadline: float | None = None) -> bool:
        """Wait for the environment, but not past `deadline` on the monotonic clock. Whether it has answered."""
        while self.waiting is not None:
            if not wait([self.waiting], None if deadline is None else max(deadline - time.monotonic(), 0)).done:
                return False
            self._advance(None)
        return True

    def release(self) -> None:
        """Give the environment's instance back for another episode. After a timeout it may still be busy."""
        if self._timed_out:
            self._kind.pool.retire(self._slot)
        else:
            self._kind.pool.give_back(self._slot)

    def _advance(self, tokens: list[int] | None) -> None:
        try:
            self.waiting: Future[Any] | None = self._steps.send(tokens)
        except StopIteration as end:
            self.waiting, self.sample = None, end.value
            self.release()
        except RowError as error:
            raise InputError(
                f"{self._prompt.example.source}: {error}. An episode needs another data.template."
            ) from None

    def _play(self) -> Steps:
        environment, form, settings = self._environment, self._environment.form, self._environment.settings
        observation = yield from self._reset()
        transcript, messages = self._opened(observation), self._messages
        said: list[int] = []
        reason, turns, budget = "", 0, self._budget
        while not reason:
            tokens = yield None
            transcript.add_tokens(tokens)
            said, turns, self._budget = said + tokens, turns + 1, self._budget - len(tokens)
            has_stop_token, before = tokens[-1] in form.stops, self.context
            ended = has_stop_token or self._stop_texts.reached(tokens)
            text, stop = form.decode(tokens[: len(tokens) - has_stop_token]), form.decode(tokens[-1:]) * has_stop_token
            turn = form.read(text, stop, transcript.text, self._kind.schemas if ended else [])
            calls = [one._replace(id=one.id or f"call{self._calls + n:05d}") for n, one in enumerate(turn.calls)]
            shown = [one._replace(arguments=copy.deepcopy(one.arguments) or {}) for one in calls]
            thought = {"reasoning_content": turn.thought} if turn.thought else {}
            messages.append(assistant(text if any(c.arguments is None for c in calls) else turn.text, shown) | thought)
            replies = (yield from self._replies(turn.text, calls)) if ended else []
            if any(len(reply["content"]) > settings.max_output for reply in replies):
                reason = "max_output"
                break
            messages += replies
            if not replies or self._is_handed_in:
                reason = "done" if ended else "max_tokens"
            elif turns == settings.max_turns:
                reason = "max_turns"
            else:
                self._budget -= transcript.go_on(tokens, calls, replies)
                self.context = transcript.context
                reason = "max_tokens" if self.token_budget < 1 else ""
        split = form.splitter.split(before, tokens)
        if calls and not split.in_thought:  # a call is no part of the answer
            split = replace(split, final_answer=split_text(turn.text, form.splitter.tags).final_answer)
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
            environment_tokens=budget - self._budget - len(said),
            lists=[(index, literal) for index, literal in self._lists if index < len(messages)],
        )
        sample = Sample(said, turn.text, reason == "done", messages=messages, episode=record, **vars(split))
        for scorer in environment.scorers:
            arguments = self._prompt, sample, self._slot.instance, record["logged"]
            score = yield from self._needed("scoring", scorer, *arguments)
            record["scores"].append(score)
        if self._broken:
            record["reason"] = "timeout"
        return replace(sample, ended=record["reason"] == "done")

    def _reset(self) -> Steps:
        if self._kind.factory is None:
            return ""
        if self._slot.instance is None:
            yield from self._needed("creating it", self._slot.create, self._kind.factory)
        chosen_by = "environment" if isinstance(self._environment.settings.factory, dict) else None
        row = {str(key): copy.deepcopy(value) for key, value in self._prompt.columns.items() if key != chosen_by}
        slot, last_end = self._slot, state_of(self._slot.instance)
        observation = yield from self._needed("reset", slot.instance.reset, **row)
        last_start, slot.start_state = slot.start_state, state_of(slot.instance)
        if last_start and self._kind.carried_state:
            self._kind.carried_state.compare(last_start, last_end, slot.start_state)
        return self._text("reset", observation) or ""

    def _opened(self, observation: str) -> Transcript:
        prompt, form = self._prompt, self._environment.form
        turns = form.prompt_guard.turns(prompt.messages)
        is_continued = turns[-1]["role"] == "assistant"
        if prompt.example.images or prompt.templated or "prompt_ids" in prompt.form or is_continued:
            raise InputError(
                f"{prompt.example.source}: an episode starts from text or messages that end with the user's turn, "
                "with no images and no chat template applied. Change the row."
            )
        turns = with_observation(turns, form.guard.value(observation))
        tools = {tool["function"]["name"]: tool for tool in [*prompt.form.get("tools", ()), *self._kind.schemas]}
        given = (
            form.guard.value(list(tools.values())) or None,
            form.guard.value(prompt.form.get("chat_template_kwargs")),
        )
        transcript = Transcript(form, turns, Record(None, [], tools=given[0], template_kwargs=given[1]))
        if not all(name in transcript.text for name in tools):
            raise InputError(
                f"{prompt.example.source}: the chat template does not show the tools to the model. Describe them in "
                "the row's system message, or set data.template to one that does."
            )
        self.context = transcript.context
        if self.token_budget < 1:
            raise InputError(
                f"{prompt.example.source}: with its tools and what `reset` returned, the prompt has "
                f"{len(self.context):,} tokens, and the model reads {self._limit:,}. Shorten them."
            )
        return transcript

    def _replies(self, text: str, calls: list[Call]) -> Steps:
        if not calls:
            reply = getattr(self._slot.instance, "reply", None)
            said = self._text("reply", (yield from self._needed("reply", reply, text))) if callable(reply) else None
            return [] if said is None else [{"role": "user", "content": said}]
        replies: list[Message] = []
        for call in calls:
            self._calls += 1
            result = _NOT_RUN if self._is_handed_in else (yield from self._result(call))
            self._errors += result.failed
            self._is_handed_in |= call.name in self._environment.final_tools and not result.failed
            if result.literal is not None:
                self._lists.append((len(self._messages) + len(replies), result.literal))
            replies.append({"role": "tool", "name": call.name, "tool_call_id": call.id, "content": result.text})
        return replies

    def _result(self, call: Call) -> Steps:
        tools = self._environment.tools | {name: getattr(self._slot.instance, name) for name in self._kind.methods}
        unnamed = call.arguments is None and call.name in (MALFORMED.name, SEVERAL.name)
        if call.name not in tools and not unnamed:
            return failure(f"There is no tool {call.name}. The tools are: {', '.join(tools)}.")
        if call.arguments is None:
            return failure(
                "Make one tool call at a time." if call.name == SEVERAL.name else "The tool call is malformed."
            )
        yield (future := self._slot.worker.call(tools[call.name], **call.arguments))
        try:
            return result_of(future.result())
        except HoldsImage:
            raise InputError(
                f"env: the tool `{call.name}` returned an image, on {self._prompt.example.source}. An episode cannot "
                "show images to the model. Return a description as text."
            ) from None
        except Terminated:
            raise
        except FAILURES as error:
            _refuse_signals(error)
            self._timed_out |= isinstance(error, TimedOut)
            return failure_of(error)

    def _needed(self, what: str, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Steps:
        """Call one of the environment's own methods. A failure there stops the run, since the model is not at fault."""
        yield (future := self._slot.worker.call(function, *arguments, **keywords))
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
        return given and encodable(given)


def _refuse_signals(error: BaseException) -> None:
    """Raise if the environment's own code has tried to set a signal handler, which would fail in every call."""
    for cause in filter(None, (error, error.__cause__, error.__context__)):
        files = [frame.f_code.co_filename for frame, _ in traceback.walk_tb(cause.__traceback__)]
        # Code with no file is text that a tool has run, and the model may have written it.
        if files[-1:] == [signal.__file__] and "main thread" in str(cause) and "<string>" not in files:
            raise InputError(
                "The environment uses signals, which need the main thread. Set env.threads=false, and no server."
            )

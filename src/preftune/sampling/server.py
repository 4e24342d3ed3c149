"""The sampler that asks a server."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from preftune.core import world
from preftune.core.console import Advance
from preftune.core.errors import InputError
from preftune.data.prompts import Prompt
from preftune.sampling.client import ServerError
from preftune.sampling.journal import key_of
from preftune.sampling.protocols import Protocol
from preftune.sampling.reloading import Reloader
from preftune.sampling.sample import Sample
from preftune.sampling.sampler import Deliver, Request, Sampler, Weights

_ANSWERS_A_CHECK = 1024  # that the server still has the weights. Until then, none of them is kept

AnswerRequest = tuple[int, Prompt, int]  # a request's index, its prompt, and an answer's number


@dataclass(kw_only=True)
class RemoteSampler(Sampler):
    """A sampler whose model runs in other processes, so that it can sample while this one trains."""

    _ahead: list[Future[Any]] = field(default_factory=list)

    def ahead(self, weights: Weights, requests: Sequence[Request]) -> Callable[[], list[list[Sample]]]:
        """Start `answers` in the background, and return a function that waits for them. Every process calls both."""
        found: dict[tuple[int, int], Sample] = {}

        def collect() -> list[list[Sample]]:
            self._ahead.pop().result()
            return [[found[index, number] for number in one.numbers] for index, one in enumerate(requests)]

        with self.using(weights) as model:
            if world.rank() == 0:
                pool = ThreadPoolExecutor(1)
                own = replace(self, must_stop=lambda: None)
                deliver: Deliver = lambda index, number, sample: found.update({(index, number): sample})  # noqa: E731
                self._ahead.append(pool.submit(own.sample, model, requests, deliver, lambda amount=1, status="": None))
                pool.shutdown(wait=False)
        return partial(world.on_main, collect)


@dataclass(kw_only=True)
class ServerSampler(RemoteSampler):
    """Samples through the user's server.

    With a tokenizer, prompts are sent as the tokens that are trained on. Without one, the server applies its own
    template.

    Each answer is a seeded request of its own, since servers differ in what they make of `n`.
    """

    protocol: Protocol
    model: str  # the name of the model that the server was started with
    reloader: Reloader | None = None  # without one, the server keeps its weights

    def identity(self, weights: Weights) -> Any:
        """Return what decides an answer. That leaves out the address, which may change when a server restarts."""
        _, settings, _, *played = super().identity(weights)
        return weights.version, self.tokenizer is None, settings, *played

    def try_out(self, prompts: Sequence[Prompt]) -> None:
        """Check that the server can play episodes if there are any, and try each environment."""
        if self.environment and not self.protocol.gives_ids:
            raise InputError(
                f"{self.protocol.client.name} gives no token ids, which episodes need. Use vLLM, SGLang or llama.cpp."
            )
        super().try_out(prompts)

    def share_of(self, requests: list[Request], share: slice) -> tuple[list[Request], int]:
        """Give all requests to the first process, so that only one has to notice if the server loses its weights."""
        return [] if share.start else requests, 1

    @contextmanager
    def using(self, weights: Weights) -> Iterator[str]:
        """Have the server load these weights, and yield its name for them."""
        wait(self._ahead)  # new weights must not arrive in the middle of an answer
        yield self.reloader.serve(weights) if self.reloader else self.model

    def close(self) -> None:
        """Wait for any answers in progress, and remove what the server was given."""
        wait(self._ahead)
        if self.reloader and world.rank() == 0:
            self.reloader.close()

    def sample(self, model: str, requests: Sequence[Request], deliver: Deliver, advance: Advance) -> None:
        """Ask the server for the answers, and check now and then that it still has the right weights."""
        jobs = [(index, one.prompt, number) for index, one in enumerate(requests) for number in one.numbers]
        if self.reloader is None:
            self._ask(model, jobs, deliver, advance)
            return
        for start in range(0, len(jobs), _ANSWERS_A_CHECK):
            for answer in self._checked(self.reloader, model, jobs[start : start + _ANSWERS_A_CHECK], advance):
                deliver(*answer)

    def _checked(self, reloader: Reloader, model: str, jobs: list[AnswerRequest], advance: Advance) -> list[Any]:
        found: list[Any] = []
        for is_first in (True, False):
            try:
                self._ask(model, jobs, lambda *answer: found.append(answer), advance)
            except InputError:
                if reloader.holds():
                    raise
            else:
                if reloader.holds():
                    return found
            found.clear()
            if is_first:
                reloader.restore()
        raise ServerError(f"{self.protocol.client.name} keeps losing the weights. Check that nothing else updates it.")

    def _ask(self, model: str, jobs: list[AnswerRequest], deliver: Deliver, advance: Advance) -> None:
        def ask(job: AnswerRequest) -> None:
            index, prompt, number = job
            deliver(index, number, self.answer(model, prompt, number))

        self.protocol.client.each(ask, jobs, lambda job: advance(), self.must_stop)

    def answer(self, model: str, prompt: Prompt, number: int) -> Sample:
        """Ask the server for one answer, or play one episode through it. Any thread may call it."""
        return (self._played if self.environment else self._answer)(model, prompt, number)

    def _seed(self, prompt: Prompt, *numbers: int) -> int:
        return int(key_of(self.settings.seed, prompt.key, *numbers), 16) % 2**31

    def _answer(self, model: str, prompt: Prompt, number: int) -> Sample:
        seed, filters = self._seed(prompt, number), self.settings.filters
        if not prompt.form.keys().isdisjoint(("images", "image")):
            raise InputError(f"{prompt.example.source}: images are not sent to a server. Remove sample.server.")
        if self.tokenizer is None:
            form = {key: prompt.form[key] for key in ("tools", "chat_template_kwargs") if key in prompt.form}
            said = self.protocol.chat(
                model, form | {"messages": prompt.messages}, self.settings.max_tokens, seed, filters
            )
            if (end := self.stop_texts.end_in_text(said.text)) is None:
                return said
            turn = {key: value for key, value in said.turns[-1].items() if key != "tool_calls"}
            messages = [turn | {"content": said.text[:end]}] if len(turn) > 2 else None
            return Sample([], said.text[:end], True, messages=messages)
        try:
            said = self._complete(model, prompt.example.prompt.tolist(), self.token_budget(prompt), seed)
        except InputError as error:
            raise InputError(f"{prompt.example.source}: {error}") from None
        if said.tokens:
            return self.decoded(prompt, said.tokens, logps=said.logps)
        batch = self.protocol.batch
        tokens = batch.encode([said.text.encode(errors="replace").decode()])[0]
        if end := self.stop_texts.end_of(tokens):
            return self.decoded(prompt, tokens[:end])
        tokens += [batch.eos] if said.ended and batch.eos is not None else []
        return self.with_readings(prompt, replace(said, tokens=tokens))

    def _complete(self, model: str, ids: list[int], most: int, seed: int) -> Sample:
        """Ask for a completion, and drop any tokens that the server wrote after a stop text."""
        stop = self.stop_texts
        said = self.protocol.complete(model, ids, most, seed, self.settings.filters, stop.texts)
        end = stop.end_of(said.tokens)
        return replace(said, tokens=said.tokens[:end], logps=said.logps and said.logps[:end])

    def _played(self, model: str, prompt: Prompt, number: int) -> Sample:
        episode, logps = self.episode(prompt), list[float]()
        while episode.settle() and episode.sample is None:
            seed = self._seed(prompt, number, len(episode.context))
            said = self._complete(model, episode.context, episode.token_budget, seed)
            logps += said.logps or []
            episode.say(said.tokens)
        assert episode.sample is not None
        return replace(episode.sample, logps=logps or None)

"""The two ways to write answers: in this process, and through a server."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from json import dumps
from typing import Any

from preftune.core.console import Advance, log
from preftune.core.errors import InputError, RunError, first_line
from preftune.data.prompts import Prompt
from preftune.data.tokenization.tokenizer import BatchTokenizer
from preftune.sampling.answers import Keep, Sample, Wanted, Writer
from preftune.sampling.choosing import Filters
from preftune.sampling.client import Client
from preftune.sampling.config import SampleConfig
from preftune.sampling.generation import Draft, Guide, Request, sample
from preftune.sampling.journal import key_of
from preftune.scoring.engine import Engine
from preftune.scoring.memory import is_out_of_memory

_DECIDING = {"temperature", "top_p", "min_p", "max_tokens", "seed"}
_LEAD_TOKENS = 8


def filters_of(settings: SampleConfig) -> Filters:
    return Filters(settings.temperature, settings.top_p, settings.min_p)


@dataclass
class LocalWriter(Writer):
    load: Callable[[], AbstractContextManager[Engine]]  # called only if there is something to write
    weights: Any  # JSON values that tell this model from any other
    settings: SampleConfig
    tokenizer: Any
    stops: Collection[int]
    continues: bool = False  # as `Prompts.are_continued`
    must_stop: Callable[[], object] = field(default=lambda: None)
    guide: Guide | None = None

    def __post_init__(self) -> None:
        self.identity = self.weights, self.settings.model_dump(include=_DECIDING), sorted(self.stops)

    def write(self, wanted: Sequence[Wanted], keep: Keep, advance: Advance) -> None:
        def deliver(draft: Draft) -> None:
            keep(draft.request, draft.number, self.decoded(wanted[draft.request].prompt, draft.tokens))
            advance()

        requests, settings = [Request(prompt.example, numbers) for prompt, numbers in wanted], self.settings
        try:
            with self.load() as engine:
                sample(
                    engine,
                    requests,
                    deliver,
                    max_tokens=settings.max_tokens,
                    stops=self.stops,
                    seed=settings.seed,
                    filters=filters_of(settings),
                    guide=self.guide,
                    must_stop=self.must_stop,
                )
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            raise RunError(f"Out of memory: {first_line(error)}. Set model.weights=bf16 or sample.server.") from error

    def decoded(self, prompt: Prompt, tokens: list[int]) -> Sample:
        ended = tokens[-1] in self.stops
        # Decoded alone, an answer can lose the space that parts it from the prompt's last word.
        lead = prompt.example.prompt[-_LEAD_TOKENS:].tolist() if self.continues else []
        text = self.tokenizer.decode(lead + (tokens[:-1] if ended else tokens))[len(self.tokenizer.decode(lead)) :]
        return Sample(tokens, text, ended)


class ServerWriter(Writer):
    """With a tokenizer, prompts go out as they are trained on. Without, the server applies its own chat template."""

    def __init__(
        self,
        client: Client,
        model: Callable[[], str],
        weights: Any,
        tokenizer: Any = None,
        context: int | None = None,
        must_stop: Callable[[], object] = lambda: None,
    ) -> None:
        """`model` gives its name on the server, once there is something to write. `weights` tell it from any other."""
        assert isinstance(client.settings, SampleConfig)
        self._model = model
        self._client, self._settings, self._context, self._must_stop = client, client.settings, context, must_stop
        self._tokenizer = None if tokenizer is None else BatchTokenizer(tokenizer)
        self._said: set[str] = set()
        # Not the address: a server that was started again may have another.
        self.identity = weights, tokenizer is None, self._settings.model_dump(include=_DECIDING)

    def write(self, wanted: Sequence[Wanted], keep: Keep, advance: Advance) -> None:
        shared = {"model": self._model()} | self._sampling()
        path = "/completions" if self._tokenizer else "/chat/completions"

        def ask(job: tuple[int, dict[str, Any]]) -> None:
            place, body = job
            prompt, numbers = wanted[place].prompt, list(wanted[place].numbers)
            while numbers:
                seed = int(key_of(self._settings.seed, prompt.key, numbers[0]), 16) % 2**31
                count = 1 if self._client.kind == "transformers" else len(numbers)
                choices, usage = self._client.choices(path, shared | body | {"n": count, "seed": seed})
                if len(choices) < count:
                    self._say_once(
                        f"{self._client.name} returns fewer choices than asked for. The rest are asked again."
                    )
                if self._tokenizer and usage.get("prompt_tokens") not in (None, len(prompt.example.prompt)):
                    self._say_once(
                        f"{self._client.name} counts other tokens in a prompt than --model's tokenizer. "
                        "Check that it serves that model."
                    )
                for choice in choices[: len(numbers)]:
                    keep(place, numbers.pop(0), Sample(self._tokens(choice.text, choice.ended), *choice))

        jobs = ((place, self._question(one.prompt)) for place, one in enumerate(wanted))
        self._client.each(ask, jobs, lambda job: advance(len(wanted[job[0]].numbers)), self._must_stop)

    def _sampling(self) -> dict[str, Any]:
        """Every value is sent, since each server has filters of its own by default."""
        settings, kind = self._settings, self._client.kind
        values: dict[str, Any] = {"temperature": settings.temperature, "top_p": settings.top_p}
        if kind == "transformers":  # it is greedy unless told otherwise, and refuses fields that OpenAI lacks
            own = {"do_sample": True, "top_k": 0, "min_p": settings.min_p or None, "repetition_penalty": 1.0}
            return values | {"generation_config": dumps(own)}
        if kind == "other":
            return values | ({"min_p": settings.min_p} if settings.min_p else {})
        penalty = "repeat_penalty" if kind == "llamacpp" else "repetition_penalty"
        return values | {"min_p": settings.min_p, "top_k": -1, penalty: 1.0}

    def _question(self, prompt: Prompt) -> dict[str, Any]:
        most = self._settings.max_tokens
        if not prompt.form.keys().isdisjoint(("images", "image")):
            raise InputError(f"{prompt.example.source}: pictures are not sent to a server. Remove sample.server.")
        if self._tokenizer is None:
            extras = {key: prompt.form[key] for key in ("tools", "chat_template_kwargs") if key in prompt.form}
            return {"messages": prompt.messages, "max_tokens": most} | extras
        ids, start = prompt.example.prompt.tolist(), self._tokenizer.start
        # The server adds the begin token itself. Ids go where text would come back as other tokens, as a typed
        # control token does.
        text = self._tokenizer.tokenizer.decode(ids[len(start) :], clean_up_tokenization_spaces=False)
        comes_back = start + self._tokenizer.encode([text])[0] == ids
        if not comes_back and self._client.kind == "transformers":
            raise InputError(
                f"{prompt.example.source}: `transformers serve` takes only text, and would read this prompt as other "
                "tokens than training does. Remove any control token typed in it, or remove sample.server."
            )
        room = most if self._context is None else min(most, self._context - len(ids))
        return {"prompt": text if comes_back else ids, "max_tokens": room}

    def _tokens(self, text: str, ended: bool) -> list[int]:
        if self._tokenizer is None:
            return []
        end = [self._tokenizer.eos] if ended and self._tokenizer.eos is not None else []
        return self._tokenizer.encode([text.encode(errors="replace").decode()])[0] + end

    def _say_once(self, warning: str) -> None:
        if warning not in self._said:
            self._said.add(warning)
            log.warning(warning)

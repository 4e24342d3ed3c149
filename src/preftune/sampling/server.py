"""The sampler that asks a server."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from json import dumps
from typing import Any

from preftune.core.console import Advance, log
from preftune.core.errors import InputError
from preftune.data.prompts import Prompt
from preftune.data.tokenization.tokenizer import BatchTokenizer
from preftune.sampling.client import Client
from preftune.sampling.journal import key_of
from preftune.sampling.reloading import Reloader
from preftune.sampling.sample import Sample
from preftune.sampling.sampler import Deliver, Request, Sampler, Weights


@dataclass(kw_only=True)
class ServerSampler(Sampler):
    """With a tokenizer, prompts go out as they are trained on. Without, the server applies its own chat template."""

    client: Client
    model: str  # the name of the model that the server was started with
    reloader: Reloader | None = None  # without one, the server keeps its weights
    _said: set[str] = field(default_factory=set)

    @cached_property
    def _tokenizer(self) -> BatchTokenizer | None:
        return None if self.tokenizer is None else BatchTokenizer(self.tokenizer)

    def identity(self, weights: Weights) -> Any:
        """Not the address: a server that was started again may have another."""
        return weights.version, self.tokenizer is None, super().identity(weights)[1]

    @contextmanager
    def using(self, weights: Weights) -> Iterator[str]:
        yield self.reloader.serve(weights, self.model) if self.reloader else self.model

    def sample(self, model: str, requests: Sequence[Request], deliver: Deliver, advance: Advance) -> None:
        shared = {"model": model} | self._sampling()
        path = "/completions" if self._tokenizer else "/chat/completions"

        def ask(job: tuple[int, dict[str, Any]]) -> None:
            place, body = job
            prompt, numbers = requests[place].prompt, list(requests[place].numbers)
            while numbers:
                seed = int(key_of(self.settings.seed, prompt.key, numbers[0]), 16) % 2**31
                count = 1 if self.client.kind == "transformers" else len(numbers)
                choices, usage = self.client.choices(path, shared | body | {"n": count, "seed": seed})
                if len(choices) < count:
                    self._say_once(
                        f"{self.client.name} returns fewer choices than asked for. The rest are asked again."
                    )
                if self._tokenizer and usage.get("prompt_tokens") not in (None, len(prompt.example.prompt)):
                    self._say_once(
                        f"{self.client.name} counts other tokens in a prompt than --model's tokenizer. "
                        "Check that it serves that model."
                    )
                for choice in choices[: len(numbers)]:
                    deliver(place, numbers.pop(0), Sample(self._tokens(choice.text, choice.ended), *choice))

        jobs = ((place, self._question(one.prompt)) for place, one in enumerate(requests))
        self.client.each(ask, jobs, lambda job: advance(len(requests[job[0]].numbers)), self.must_stop)

    def _sampling(self) -> dict[str, Any]:
        """Every value is sent, since each server has filters of its own by default."""
        settings, kind = self.settings, self.client.kind
        values: dict[str, Any] = {"temperature": settings.temperature, "top_p": settings.top_p}
        if kind == "transformers":  # it is greedy unless told otherwise, and refuses fields that OpenAI lacks
            own = {"do_sample": True, "top_k": 0, "min_p": settings.min_p or None, "repetition_penalty": 1.0}
            return values | {"generation_config": dumps(own)}
        if kind == "other":
            return values | ({"min_p": settings.min_p} if settings.min_p else {})
        penalty = "repeat_penalty" if kind == "llamacpp" else "repetition_penalty"
        return values | {"min_p": settings.min_p, "top_k": -1, penalty: 1.0}

    def _question(self, prompt: Prompt) -> dict[str, Any]:
        most = self.settings.max_tokens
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
        if not comes_back and self.client.kind == "transformers":
            raise InputError(
                f"{prompt.example.source}: `transformers serve` takes only text, and would read this prompt as other "
                "tokens than training does. Remove any control token typed in it, or remove sample.server."
            )
        return {"prompt": text if comes_back else ids, "max_tokens": self.room(prompt)}

    def _tokens(self, text: str, ended: bool) -> list[int]:
        if self._tokenizer is None:
            return []
        end = [self._tokenizer.eos] if ended and self._tokenizer.eos is not None else []
        return self._tokenizer.encode([text.encode(errors="replace").decode()])[0] + end

    def _say_once(self, warning: str) -> None:
        if warning not in self._said:
            self._said.add(warning)
            log.warning(warning)

"""How each kind of server is asked for one answer. Every filter is sent, since each has defaults of its own."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from preftune.core.errors import InputError
from preftune.core.secrets import without_keys
from preftune.core.types import Filters
from preftune.data.tokenization.tokenizer import BatchTokenizer
from preftune.sampling.client import Client, ServerError
from preftune.sampling.sample import Sample

_CHARACTER_BYTES = 4
_LEAST_LOGP = -100.0  # below this, a probability in fp32 is 0


class Protocol:
    """Talks to a server through OpenAI's interface. That gives no token ids, so a sample's `tokens` may be empty."""

    gives_ids = False

    def __init__(self, client: Client, tokenizer: Any, stops: Collection[int]) -> None:
        self.client, self._tokenizer, self._stops = client, tokenizer, sorted(stops)

    @cached_property
    def batch(self) -> BatchTokenizer:
        """Return the tokenizer, wrapped to encode many texts at once."""
        return BatchTokenizer(self._tokenizer)

    def complete(
        self, model: str, ids: list[int], most: int, seed: int, filters: Filters, stop: Sequence[str] = ()
    ) -> Sample:
        """Ask for one answer. It may run past a text in `stop`, so the caller cuts it there.

        `stop` goes only to servers that return ids. The others leave the text out, and do not say which it was.
        """
        body = {"model": model, "prompt": self._text(ids) or ids, "max_tokens": most, "seed": seed}
        choice, usage = self.client.choice("/completions", body | self._filters(filters))
        if usage.get("prompt_tokens") not in (None, len(ids)):
            self.client.warn_once(
                "counts other tokens in a prompt than --model's tokenizer. Check that it serves that model."
            )
        return choice

    def chat(self, model: str, form: dict[str, Any], most: int, seed: int, filters: Filters) -> Sample:
        """Ask for an answer to chat messages, to which the server applies its own template."""
        body = {"model": model, "max_tokens": most, "seed": seed} | form | {"messages": _as_openai(form["messages"])}
        return self.client.choice("/chat/completions", body | self._filters(filters))[0]

    def prompt_logps(self, model: str, ids: list[int]) -> list[float] | None:
        """Return the log-probability of each token but the first, or None if the server cannot give them."""
        return None

    def logps_at(self, model: str, ids: list[int], indices: list[int]) -> list[float] | None:
        """Return the log-probabilities of the tokens at these indices, or None if the server cannot give them."""
        known = self.prompt_logps(model, ids)
        return None if known is None else [known[index - 1] for index in indices]

    def objection(self, model: str, filters: Filters) -> str | None:
        """Return why the server's samples cannot be trained on, or None if it gives their ids and log-probabilities."""
        return "gives no token ids and log-probabilities. Use vLLM or SGLang, or remove sample.server"

    def _filters(self, filters: Filters) -> dict[str, Any]:
        values = {"temperature": filters.temperature, "top_p": filters.top_p}
        if self.client.is_openai:  # its reasoning models refuse even the defaults
            values = {key: value for key, value in values.items() if value != 1}
        return values | ({"min_p": filters.min_p} if filters.min_p else {})

    def _text(self, ids: list[int]) -> str | None:
        """Decode a prompt without the BOS token that the server adds. Return None if it would not encode back alike."""
        start = self.batch.start
        text = str(self._tokenizer.decode(ids[len(start) :], clean_up_tokenization_spaces=False))
        return text if start + self.batch.encode([text])[0] == ids else None

    def _text_alone(self, ids: list[int]) -> str:
        if (text := self._text(ids)) is None:
            raise InputError(
                f"{self.client.name} takes only text, and would read this prompt as other tokens than training does. "
                "Remove any control token typed in it, or remove sample.server."
            )
        return text

    @contextmanager
    def _reading(self, path: str, body: dict[str, Any]) -> Iterator[Any]:
        reply = self.client.post(self.client.root + path, body)
        try:
            yield reply
        except (LookupError, TypeError, ValueError, AttributeError):
            said = self.client.quoted(reply)
            raise ServerError(f"{self.client.name} returned no usable answer: {said}. Check its version.") from None


class _Transformers(Protocol):
    def complete(
        self, model: str, ids: list[int], most: int, seed: int, filters: Filters, stop: Sequence[str] = ()
    ) -> Sample:
        self._text_alone(ids)
        return super().complete(model, ids, most, seed, filters)

    def _filters(self, filters: Filters) -> dict[str, Any]:
        """Return the sampling settings in the form of `transformers serve`, which is greedy by default."""
        own = {"do_sample": True, "top_k": 0, "min_p": filters.min_p or None, "repetition_penalty": 1.0}
        return {"temperature": filters.temperature, "top_p": filters.top_p, "generation_config": json.dumps(own)}


class _Vllm(Protocol):
    gives_ids = True

    def complete(
        self, model: str, ids: list[int], most: int, seed: int, filters: Filters, stop: Sequence[str] = ()
    ) -> Sample:
        body = {"model": model, "prompt": ids, "max_tokens": most, "seed": seed, "stop_token_ids": self._stops}
        body |= {"return_token_ids": True, "logprobs": 0, "skip_special_tokens": False} | self._filters(filters)
        if stop:
            body |= {"stop": list(stop), "include_stop_str_in_output": True, "spaces_between_special_tokens": False}
        with self._reading("/v1/completions", body) as reply:
            (choice,) = reply["choices"]
            return _exact(choice["token_ids"], choice["logprobs"]["token_logprobs"])

    def prompt_logps(self, model: str, ids: list[int]) -> list[float] | None:
        body = {"model": model, "prompt": ids, "max_tokens": 1, "prompt_logprobs": 0}
        with self._reading("/v1/completions", body) as reply:
            indices = zip(reply["choices"][0]["prompt_logprobs"][1:], ids[1:], strict=True)
            return [float(known[str(token)]["logprob"]) for known, token in indices]

    def objection(self, model: str, filters: Filters) -> str | None:
        """Return an objection if the server takes its log-probabilities before the temperature and the filters."""
        if filters == Filters() or self.complete(model, self._stops[:1], 1, 0, Filters(min_p=1.0)).logps == [0.0]:
            return None
        return (
            "gives log-probabilities from before the temperature and the filters. Start it with --logprobs-mode "
            "processed_logprobs, or remove sample.temperature, top_p and min_p"
        )

    def _filters(self, filters: Filters) -> dict[str, Any]:
        return vars(filters) | {"top_k": -1, "repetition_penalty": 1.0}


class _Sglang(_Vllm):
    """Talks to SGLang through its own route, which takes and gives token ids."""

    def complete(
        self, model: str, ids: list[int], most: int, seed: int, filters: Filters, stop: Sequence[str] = ()
    ) -> Sample:
        own = {"max_new_tokens": most, "sampling_seed": seed, "stop_token_ids": self._stops}
        if stop:
            own |= {"stop": list(stop), "no_stop_trim": True, "skip_special_tokens": False}
        body = {"input_ids": ids, "sampling_params": own | self._filters(filters), "return_logprob": True}
        with self._reading("/generate", body) as reply:
            logps, tokens, *_ = zip(*reply["meta_info"]["output_token_logprobs"], strict=True)
            return _exact(tokens, logps)

    def prompt_logps(self, model: str, ids: list[int]) -> list[float] | None:
        body = {"input_ids": ids, "sampling_params": {"max_new_tokens": 1}, "return_logprob": True}
        with self._reading("/generate", body | {"logprob_start_len": 0}) as reply:
            indices = zip(reply["meta_info"]["input_token_logprobs"][1:], ids[1:], strict=True)
            return [float(known[0]) for known, _ in indices]

    def objection(self, model: str, filters: Filters) -> str | None:
        if filters == Filters(filters.temperature):
            return None
        return "gives log-probabilities from before sample.top_p and min_p. Remove those"


class _LlamaCpp(Protocol):
    gives_ids = True

    def complete(
        self, model: str, ids: list[int], most: int, seed: int, filters: Filters, stop: Sequence[str] = ()
    ) -> Sample:
        """Ask for an answer. Some builds fail if the limit cuts a character, so that is retried with a lower one."""
        for shorter in range(most, max(most - _CHARACTER_BYTES, 0), -1):
            try:
                return self._complete(model, ids, shorter, seed, filters, stop)
            except ServerError as error:
                if "Failed to parse input" not in str(error):
                    raise
        raise ServerError(f"{self.client.name} cannot return an answer that is not valid UTF-8. Lower the temperature.")

    def _complete(
        self, model: str, ids: list[int], most: int, seed: int, filters: Filters, stop: Sequence[str]
    ) -> Sample:
        body = {"model": model, "prompt": ids, "n_predict": most, "seed": seed, "return_tokens": True}
        if stop:
            body["stop"] = list(stop)
        with self._reading("/completion", body | self._filters(filters)) as reply:
            tokens = _exact(reply["tokens"]).tokens
            # It does not know the template's end of turn, where the file does not name it.
            end = next((index + 1 for index, token in enumerate(tokens) if token in self._stops), None)
            return Sample(tokens[:end], "", reply["stop_type"] == "eos")

    def logps_at(self, model: str, ids: list[int], indices: list[int]) -> list[float] | None:
        return [self._next_logp(model, ids[:index], ids[index]) for index in indices]

    def _next_logp(self, model: str, ids: list[int], token: int) -> float:
        """Return one token's log-probability by forcing it, since this server cannot score a prompt."""
        body = {"model": model, "prompt": ids, "n_predict": 1, "temperature": 0, "cache_prompt": True}
        if "\ufffd" not in self._tokenizer.decode([token]):
            with self._reading("/completion", body | {"n_probs": 1, "logit_bias": [[token, 1e4]]}) as reply:
                (known,) = (one["logprob"] for one in reply["completion_probabilities"] if one["id"] == token)
                return max(float(known), _LEAST_LOGP)
        # It cannot return a part of a character, so that is looked up beside a token that is whole.
        whole = {"n_probs": len(self._tokenizer), "logit_bias": [[self.batch.encode(["a"])[0][-1], 1e4]]}
        with self._reading("/completion", body | whole) as reply:
            known = {one["id"]: one["logprob"] for one in reply["completion_probabilities"][0]["top_logprobs"]}
            return max(float(known.get(token, _LEAST_LOGP)), _LEAST_LOGP)

    def _filters(self, filters: Filters) -> dict[str, Any]:
        order = ["temperature", "top_p", "min_p"]  # by default, it applies the temperature last
        return vars(filters) | {"top_k": -1, "repeat_penalty": 1.0, "samplers": order}


class _Ollama(Protocol):
    """Talks to Ollama through its own route, since its /v1/completions would apply the chat template again."""

    def complete(
        self, model: str, ids: list[int], most: int, seed: int, filters: Filters, stop: Sequence[str] = ()
    ) -> Sample:
        options = vars(filters) | {"top_k": 0, "repeat_penalty": 1.0, "num_predict": most, "seed": seed}
        options["num_ctx"] = max(4096, 1 << (len(ids) + most).bit_length())  # it would cut a longer prompt
        body = {"model": model, "prompt": self._text_alone(ids), "raw": True, "stream": False, "options": options}
        with self._reading("/api/generate", body) as reply:
            return Sample([], without_keys(reply["response"]), reply["done_reason"] == "stop")


def protocol_of(client: Client, tokenizer: Any, stops: Collection[int]) -> Protocol:
    """Return the protocol for the kind of server that the client reaches."""
    kinds = {"transformers": _Transformers, "vllm": _Vllm, "sglang": _Sglang, "llamacpp": _LlamaCpp, "ollama": _Ollama}
    return kinds.get(client.kind, Protocol)(client, tokenizer, stops)


def _exact(tokens: Any, logps: Any = None) -> Sample:
    if not tokens or (logps is not None and len(logps) != len(tokens)):
        raise ValueError("no tokens")
    return Sample(list(map(int, tokens)), "", False, logps=None if logps is None else list(map(float, logps)))


def _as_openai(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Convert messages to OpenAI's form, in which each call has an id that its result names, and text arguments."""
    sent, unanswered = [], list[str]()
    for index, turn in enumerate(messages):
        if calls := turn.get("tool_calls"):
            unanswered = [call.get("id") or f"c{index:04d}{number:04d}" for number, call in enumerate(calls)]
            texts = (call["function"] | {"arguments": json.dumps(call["function"]["arguments"])} for call in calls)
            pairs = zip(unanswered, texts, strict=True)
            turn = turn | {"tool_calls": [{"id": key, "type": "function", "function": own} for key, own in pairs]}
        elif turn["role"] == "tool" and unanswered:
            turn = {"tool_call_id": unanswered.pop(0)} | turn
        sent.append(turn)
    return sent

"""An OpenAI-compatible server, through the `openai` client and its own retries."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any, TypeVar
from urllib.parse import urlsplit

from preftune.core.console import log
from preftune.core.errors import InputError, Interrupted, RunError, first_line
from preftune.core.secrets import without_keys
from preftune.sampling.config import JudgeConfig, SampleConfig, TeacherConfig
from preftune.sampling.sample import Sample

T = TypeVar("T")
_ENDED = "stop", "eos", "eos_token", "tool_calls"
_OPENAI = re.compile(r"https://([a-z]+\.)?api\.openai\.com(:443)?", re.IGNORECASE)
_HEADER = re.compile(r"^\s*([^:\n]+?)\s*:", re.MULTILINE)
_MOST_QUOTED = 300  # characters of a server's complaint


def _sample(choice: dict[str, Any]) -> Sample:
    message, reason = choice.get("message") or {}, choice["finish_reason"]
    text = without_keys((message.get("content") or message.get("refusal") or "") if message else choice["text"])
    turn: dict[str, Any] = {}
    if thought := message.get("reasoning_content") or message.get("reasoning"):
        turn["reasoning_content"] = without_keys(thought)
    if calls := message.get("tool_calls"):
        turn["tool_calls"] = json.loads(without_keys(json.dumps(calls)))
        for call in turn["tool_calls"]:
            with suppress(TypeError, ValueError):
                call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    messages = [{"role": "assistant", "content": text} | turn] if turn else None
    return Sample([], text, reason in _ENDED, reason == "content_filter", messages=messages)


class ServerError(RunError):
    """Raised when the server is down, stalls, or gives an answer of the wrong form."""


class Client:
    """An HTTP client for a server with OpenAI's interface, whose errors name the setting to change."""

    def __init__(self, settings: SampleConfig | JudgeConfig | TeacherConfig, section: str, http: Any = None) -> None:
        """Set up the client. `section` names `settings` in the config, and `http` replaces the usual HTTP client."""
        import openai  # slow to import

        assert settings.server
        self.settings, self.name = settings, f"{section}.server ({settings.server})"
        self._section, self._variable = section, f"PREFTUNE_{section.upper()}_KEY"
        self.fix_for_refusal = f"Check the address and {section}.server_model."
        self._renamed: dict[str, str] = {}
        self._said: dict[str, object] = {}
        self.is_openai = bool(_OPENAI.fullmatch("://".join(urlsplit(settings.server)[:2])))
        key = (os.environ.get(self._variable) or self.is_openai * os.environ.get("OPENAI_API_KEY", "")).strip()
        if not (key.isascii() and key.isprintable()):
            raise InputError(f"The key for {self.name} holds characters that no key has. Set {self._variable} again.")
        address = settings.server.rstrip("/")
        address += "" if urlsplit(address).path else "/v1"
        self.root = address.removesuffix("/v1")
        self._openai = openai.OpenAI(
            base_url=address,
            api_key=key or "none",
            timeout=settings.timeout,
            max_retries=settings.retries,
            http_client=http,
        )
        if not self.is_openai:  # the library reads these from the environment, and would send them to any server
            own = [
                "OpenAI-Organization",
                "OpenAI-Project",
                *_HEADER.findall(os.environ.get("OPENAI_CUSTOM_HEADERS", "")),
            ]
            headers = dict.fromkeys(own, openai.omit) | {"Authorization": f"Bearer {key or 'none'}"}
            self._openai = self._openai.with_options(default_headers=headers)  # type: ignore[arg-type]

    def post(self, path: str, body: dict[str, Any], reply: type = object, *, retries: bool = True) -> Any:
        """Post a JSON body, and return the reply. Pass `reply=str` if it need not be JSON."""
        with self._explained():
            return self._openai.post(path, body=body, cast_to=reply, options={} if retries else {"max_retries": 0})

    def choice(self, path: str, body: dict[str, Any]) -> tuple[Sample, dict[str, Any]]:
        """Post a completion request, and return its first choice, without token ids, and its usage."""
        try:
            reply = self.post(path, {self._renamed.get(key, key): value for key, value in body.items()})
        except InputError as error:  # as OpenAI's reasoning models ask
            if "max_completion_tokens" not in str(error) or "max_tokens" not in body:
                raise
            self._renamed["max_tokens"] = "max_completion_tokens"
            return self.choice(path, {self._renamed.get(key, key): value for key, value in body.items()})
        try:
            return _sample(reply["choices"][0]), dict(reply.get("usage") or {})
        except (LookupError, TypeError, AttributeError, ValueError):
            raise ServerError(f"{self.name} returned no usable choices: {self.quoted(reply)}. Check its log.") from None

    def warn_once(self, warning: str) -> None:
        """Log a warning about this server, unless the same one has been logged before."""
        if self._said.setdefault(warning, own := object()) is own:
            log.warning(f"{self.name} {warning}")

    def each(
        self,
        work: Callable[[T], object],
        items: Iterable[T],
        done: Callable[[T], object] = lambda item: None,
        must_stop: Callable[[], object] = lambda: None,
        concurrency: int | None = None,
    ) -> None:
        """Call `work` on each item, `concurrency` at a time, which by default is the section's.

        After a failure no call starts, and those under way end, so `work` can keep its results.
        """
        running: dict[Future[object], T] = {}
        concurrency = concurrency or self.settings.concurrency

        def settle(most: int) -> None:
            while len(running) > most:
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    future.result()
                    done(running.pop(future))

        with ThreadPoolExecutor(concurrency) as pool:
            for item in items:
                settle(concurrency - 1)
                if reason := must_stop():
                    raise Interrupted(reason)
                running[pool.submit(work, item)] = item
            settle(0)

    @cached_property
    def routes(self) -> set[str]:
        """Return the routes that a FastAPI server lists, or an empty set for any other server."""
        described = self.optional(f"{self.root}/openapi.json")
        return set(paths) if isinstance(paths := described.get("paths"), dict) else set()

    @cached_property
    def kind(self) -> str:
        """Detect the server: `vllm`, `sglang`, `llamacpp`, `ollama`, `transformers` or `other`."""
        owners = self.models().values()
        if known := [kind for kind in ("vllm", "sglang", "llamacpp") if kind in owners]:
            return known[0]
        if "/load_model" in self.routes:
            return "transformers"
        return "ollama" if not self.is_openai and "models" in self.optional(f"{self.root}/api/tags") else "other"

    def models(self) -> dict[str, str]:
        """Return the owner of each model that the server lists, by the model's name."""
        listed = self.optional("/models").get("data")
        models = [model for model in listed if isinstance(model, dict)] if isinstance(listed, list) else []
        return {str(model.get("id")): str(model.get("owned_by")) for model in models}

    def optional(self, path: str) -> dict[str, Any]:
        """Get a page of JSON, or return an empty dict if the server has none."""
        import openai

        with self._explained():
            try:
                found = self._openai.get(path, cast_to=object)
            except (openai.APIStatusError, ValueError):  # it does not offer this
                return {}
        return found if isinstance(found, dict) else {}

    def quoted(self, said: Any) -> str:
        """Shorten a server's words for an error message, and remove any API key from them."""
        return " ".join(without_keys(str(said)).split())[:_MOST_QUOTED].rstrip(".")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        """Turn the library's errors into ours. The original is not chained, since it may quote the API key."""
        import openai

        section = self._section
        try:
            yield
        except openai.APITimeoutError:
            raise ServerError(
                f"{self.name} did not answer within {self.settings.timeout:g} seconds. Check it, raise "
                f"{section}.timeout, or lower {section}.concurrency."
            ) from None
        except openai.APIConnectionError as error:
            cause = self.quoted(first_line(error.__cause__ or error))
            raise ServerError(f"Cannot reach {self.name}: {cause}. Check that it is running.") from None
        except openai.APIStatusError as error:
            status, said = error.status_code, self.quoted(error.body or error.message)
            if status >= 500 or status in (408, 409, 429):
                fix = f"Lower {section}.concurrency, or raise {section}.retries." if status == 429 else "Check its log."
                raise ServerError(f"{self.name} failed with status {status}: {said}. {fix}") from None
            fix = self.fix_for_refusal
            if status in (401, 403):
                fix = f"Set {self._variable} to its key."
            raise InputError(f"{self.name} refused a request with status {status}: {said}. {fix}") from None
        except ValueError:
            raise ServerError(f"{self.name} sent a reply that is not JSON. Check the address.") from None

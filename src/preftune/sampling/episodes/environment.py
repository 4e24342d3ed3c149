"""The user's tools and environment classes, found and checked."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from preftune.core.console import log
from preftune.core.errors import InputError, did_you_mean, first_line
from preftune.core.paths import file_digest
from preftune.core.user_code import FAILURES, Worker, described, name_of
from preftune.data.prompts import Prompt
from preftune.objectives import custom
from preftune.sampling.config import EnvConfig, as_list
from preftune.sampling.episodes.call_check import check_calls
from preftune.sampling.episodes.carried_state import CarriedState
from preftune.sampling.episodes.pool import Pool, is_closer
from preftune.sampling.episodes.turn_format import TurnFormat
from preftune.sampling.sample import Sample

_NO_TOOLS = "reset", "reply", "get_reward"

# Takes the prompt, the episode and its environment, and where to log metrics.
Scorer = Callable[[Prompt, Sample, Any, dict[str, float]], Any]


class Kind(NamedTuple):
    """One class of environment with its tools or, where there is no environment, the tools alone."""

    factory: Callable[[], Any] | None
    methods: list[str]  # those that are tools
    schemas: list[dict[str, Any]]  # of all that the model may call
    pool: Pool
    type: type | None = None
    carried_state: CarriedState | None = None


class Environment:
    """The tools and environment classes of a run. Judges that read an episode's instance are listed in `scorers`."""

    def __init__(self, settings: EnvConfig, passed: Mapping[str, Any], form: TurnFormat) -> None:
        """Load the tools and classes. `passed` holds objects from Python, by their names in `settings`."""
        self.settings, self.form, self._files = settings, form, list[str]()
        self.scorers: list[Scorer] = []
        self.step: tuple[int, int] | None = None  # as `ScoreSink.step`
        self._passed = passed
        self._tools = [self._found(path, "env.tools") for path in as_list(settings.tools)]
        self.tools = {name_of(tool): tool for tool in self._tools}
        factories = settings.factory if isinstance(settings.factory, dict) else {"": settings.factory}
        self.kinds = {name: self._kind(path) for name, path in factories.items()}
        for kind in self.kinds.values():
            if kind.schemas:
                check_calls(form, kind.schemas)
        self.final_tools = as_list(settings.final_tools)
        names = [tool["function"]["name"] for kind in self.kinds.values() for tool in kind.schemas]
        if unknown := [name for name in self.final_tools if name not in names]:
            fix = did_you_mean(unknown[0], names) if names else "The environment has no tools."
            raise InputError(f"env.final_tools: there is no tool `{unknown[0]}`. {fix}")

    @property
    def identity(self) -> Any:
        """Return JSON values that identify the settings and the source files, to key stored episodes by."""
        unset = set() if self.final_tools else {"final_tools"}
        return self.settings.model_dump(exclude={"timeout", "threads", *unset}), self._files, len(self.scorers)

    def worker(self) -> Worker:
        """Return a new worker to run one instance's methods."""
        return Worker(self.settings.timeout, self.settings.threads)

    def kind_of(self, prompt: Prompt) -> Kind:
        """Return the kind of environment that a prompt asks for, or raise `InputError` if there is none."""
        name = prompt.columns.get("environment") if isinstance(self.settings.factory, dict) else ""
        if not isinstance(name, str) or name not in self.kinds:
            raise InputError(
                f"{prompt.example.source}: its `environment` is {name!r}, and env.factory has none of that name. "
                + did_you_mean(str(name), self.kinds)
            )
        return self.kinds[name]

    def _found(self, path: str, key: str) -> Any:
        found: Any = self._passed[path] if path in self._passed else custom.load(path, key)
        if not callable(found):
            raise InputError(f"{key}: {path} is no function or class.")
        with suppress(TypeError, OSError):
            self._files.append(file_digest(Path(inspect.getfile(inspect.unwrap(found)))))
        return found

    def _kind(self, path: str | None) -> Kind:
        if path is None:
            return Kind(None, [], _schemas(self._tools), Pool(self.worker, has_instances=False))
        factory = self._found(path, "env.factory")
        pool = Pool(self.worker, has_instances=True)
        slot = pool.take()
        try:
            slot.worker.call(slot.create, factory).result()
        except FAILURES as error:
            raise InputError(f"env.factory: {path}() failed: {described(error)}. It takes no arguments.") from error
        instance = slot.instance
        if not callable(getattr(instance, "reset", None)):
            raise InputError(f"env.factory: {path} has no `reset`. Add `def reset(self, **row)`.")
        if "Args:" in (inspect.getdoc(getattr(type(instance), "reply", None)) or ""):
            log.warning(f"env.factory: `reply` of {path} gives the user's turns. If it is a tool, rename it.")
        members = (name for name, _ in inspect.getmembers(type(instance), inspect.isfunction))
        methods = [name for name in members if name not in _NO_TOOLS and not name.startswith("_")]
        methods = [name for name in methods if not is_closer(name, getattr(instance, name))]
        pool.give_back(slot)
        tools = self._tools + [getattr(instance, name) for name in methods]
        return Kind(factory, methods, _schemas(tools), pool, type(instance), CarriedState(instance))


def _schemas(tools: list[Any]) -> list[dict[str, Any]]:
    from transformers.utils import get_json_schema

    schemas: dict[str, dict[str, Any]] = {}
    for tool in tools:
        if (name := name_of(tool)) in schemas:
            raise InputError(f"env: two tools are called `{name}`. Rename one.")
        try:
            schemas[name] = get_json_schema(tool)
        except Exception as error:  # transformers' own classes of error share no other base
            raise InputError(
                f"env: the tool `{name}` cannot be described to the model: {first_line(error).rstrip('.!')}. It needs "
                "type hints, and a docstring with an `Args:` section. Begin a method's name with _ if it is no tool."
            ) from None
    return list(schemas.values())

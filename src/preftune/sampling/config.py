"""The `sample`, `judge`, `teacher`, `env` and `rounds` sections of the config."""

from __future__ import annotations

import shlex
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from preftune.core.key_usage import FIXED, MAY_CHANGE, SAME_CONTENT, Command, TakenBy
from preftune.core.section import Section
from preftune.core.types import Filters

# On a file's answers, a server answers the held-out prompts and the checks, which a split model cannot.
_SERVING = TakenBy(Command.TRAIN | Command.ROUNDS | Command.SAMPLE | Command.TRAINER)
_REQUEST_KEYS = {"concurrency", "timeout", "retries", "weight_transfer"}
# vLLM queues the requests that it cannot hold, and a reply comes only when a long answer has ended.
VLLM_DEFAULTS = {"concurrency": 256, "timeout": 3600.0}
_OWN_VLLM_FLAGS = {
    "--host": "the run alone may reach its server",
    "--port": "the run alone may reach its server",
    "--uds": "the run alone may reach its server",
    "--api-key": "the run alone may reach its server",
    "--model": "the server must hold the model that is trained",
    "--served-model-name": "the run names the model",
    "--logprobs-mode": "training needs the log-probabilities that tokens were sampled with",
    "--data-parallel-size": "the run starts a server for each GPU",
    "-dp": "the run starts a server for each GPU",
}


def _checked_url(url: str) -> str:
    parts = urlsplit("" if "@" in url else url)
    if "@" in url or parts.query or parts.fragment:  # the message leaves the address out, as it may hold a key
        raise ValueError(
            "an address is stored with the results, so it cannot hold a key. Set PREFTUNE_SAMPLE_KEY, "
            "PREFTUNE_JUDGE_KEY or PREFTUNE_TEACHER_KEY instead"
        )
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError(f"expected an address such as http://localhost:8000/v1 (got {url!r})")
    return url


Url = Annotated[str, AfterValidator(_checked_url)]
StopText = Annotated[str, Field(min_length=1)]


def as_list(setting: str | list[str] | None) -> list[str]:
    """Return a setting that may be one text, a list or None as a list."""
    return [setting] if isinstance(setting, str) else setting or []


def _refuse_idle(section: SampleConfig | JudgeConfig | TeacherConfig, name: str, keys: set[str]) -> None:
    if section.server is None and (idle := section.model_dump(exclude_defaults=True, include=keys)):
        raise ValueError(f"{name}.{min(idle)} has no effect without a server: set {name}.server too")


def _as_words(value: Any) -> Any:
    """Split text as a shell would. YAML reads a flag's value in a list as a number, which becomes text again."""
    if isinstance(value, list):
        return [str(word) if type(word) in (int, float) else word for word in value]
    return shlex.split(value) if isinstance(value, str) else value


def _as_indices(value: Any) -> Any:
    """Read `2` and `2,3` as lists."""
    return value.split(",") if isinstance(value, str) else [value] if type(value) is int else value


Words = Annotated[list[str], BeforeValidator(_as_words)]


class VllmConfig(Section):
    """The settings for the vLLM servers that a run starts itself."""

    command: Words = Field(default_factory=list)
    """What to run in place of `vllm serve`, such as a vLLM in another environment. The model and flags follow it."""
    args: Words = Field(default_factory=list)
    """More flags for vLLM, as text or a list. They take the place of the run's own choices."""
    devices: Annotated[list[Annotated[int, Field(ge=0)]], BeforeValidator(_as_indices)] = Field(default_factory=list)
    """The indices of GPUs that vLLM has to itself. Default: it shares the trainer's, and sleeps during each step."""

    @property
    def flags(self) -> dict[str, str]:
        """Return the value of each flag in `args`, by the flag's name with hyphens."""
        words = [part for word in self.args for part in (word.split("=", 1) if word.startswith("-") else [word])]
        pairs = zip(words, [*words[1:], ""], strict=False)
        return {word.replace("_", "-"): value for word, value in pairs if word.startswith("-")}

    @property
    def gpus_per_server(self) -> int:
        """Return the number of GPUs over which `args` splits one copy of the model."""
        flags, gpus = self.flags, 1
        for name, short in (("--tensor-parallel-size", "-tp"), ("--pipeline-parallel-size", "-pp")):
            if not (size := flags.get(name, flags.get(short, "1"))).isdecimal() or int(size) < 1:
                raise ValueError(f"{name} in sample.vllm.args takes a whole number from 1 up (got {size!r})")
            gpus *= int(size)
        return gpus

    @model_validator(mode="after")
    def _can_start(self) -> Self:
        if own := sorted(self.flags.keys() & _OWN_VLLM_FLAGS):
            raise ValueError(f"remove {own[0]} from sample.vllm.args: {_OWN_VLLM_FLAGS[own[0]]}")
        if len(set(self.devices)) < len(self.devices):
            raise ValueError("sample.vllm.devices names a GPU twice: name each once")
        if len(self.devices) % self.gpus_per_server:
            raise ValueError(
                f"sample.vllm.args splits the model over {self.gpus_per_server} GPUs: name a multiple of that in "
                "sample.vllm.devices"
            )
        return self


class SampleConfig(Section):
    """The settings for sampling answers."""

    count: int = Field(default=4, gt=0, le=256)
    """Answers to each prompt. In `train`, the default is 8 with a judge, and else 1."""
    temperature: float = Field(default=0.8, ge=0)
    """0 takes the likeliest token. In `train`, the default is 1."""
    top_p: float = Field(default=1.0, gt=0, le=1)
    """Choose among the likeliest tokens that hold this much probability."""
    min_p: float = Field(default=0.0, ge=0, le=1)
    """Leave out tokens with less than this share of the likeliest one's probability."""
    max_tokens: int = Field(default=512, gt=0)
    """The most tokens in an answer. One that reaches it is unfinished. For a thinking model, the default is 8192."""
    stop: StopText | list[StopText] | None = None
    """Texts that end an answer, or a turn of an episode. The answer includes the text, and counts as ended."""
    seed: int = Field(default=0, ge=0, lt=2**32)
    """In process, it fixes each answer, however the prompts are batched. In `train`, the default is `train.seed`."""
    refill: Annotated[int, TakenBy(Command.ONLINE)] = Field(default=0, ge=0, le=100)
    """In `train`: how many times a step may sample new prompts in place of those whose answers all tie."""
    overlap: Annotated[bool, TakenBy(Command.ONLINE), MAY_CHANGE] = False
    """In `train`, with a server: sample the next step while this one trains. Resuming is then not exact."""
    engine: Annotated[Literal["auto", "builtin", "vllm"], TakenBy(Command.TUNING | Command.SAMPLE), MAY_CHANGE] = "auto"
    """`vllm` starts and stops a vLLM of the run's own. `auto` does so on CUDA, if vLLM can serve the model."""
    vllm: Annotated[VllmConfig, _SERVING, MAY_CHANGE] = Field(default_factory=VllmConfig)
    server: Annotated[Url | None, _SERVING, MAY_CHANGE] = None
    """An OpenAI-compatible server to sample through. Its key is `$PREFTUNE_SAMPLE_KEY`."""
    server_model: Annotated[str | None, _SERVING] = None
    """The model's name on that server. Default: `model.path`."""
    weight_transfer: Annotated[Literal["files", "nccl"], _SERVING, MAY_CHANGE] = "files"
    """How that server gets new weights."""
    concurrency: Annotated[int, _SERVING, MAY_CHANGE] = Field(default=16, gt=0)
    """Requests to the server at a time. In `train`, the default is 128. For the run's own vLLM, it is 256 a server."""
    timeout: Annotated[float, _SERVING, MAY_CHANGE] = Field(default=300, gt=0)
    """Seconds to wait for a reply. For the run's own vLLM, the default is 3600."""
    retries: Annotated[int, _SERVING, MAY_CHANGE] = Field(default=3, ge=0)
    """Further tries after a timeout, a lost connection, or a status such as 429 or 503."""

    @property
    def filters(self) -> Filters:
        """Return the temperature, top-p and min-p together."""
        return Filters(self.temperature, self.top_p, self.min_p)

    @property
    def is_served(self) -> bool:
        """Return whether a server is sure to sample: the user's, or the run's own vLLM."""
        return bool(self.server) or self.engine == "vllm"

    @model_validator(mode="before")
    @classmethod
    def _with_vllm_defaults(cls, values: Any) -> Any:
        return VLLM_DEFAULTS | values if isinstance(values, dict) and values.get("engine") == "vllm" else values

    @model_validator(mode="after")
    def _no_idle_keys(self) -> Self:
        if self.server and self.engine != "auto":
            raise ValueError("sample.server and sample.engine each say what samples: keep one")
        if (self.server or self.engine == "builtin") and (idle := self.vllm.model_dump(exclude_defaults=True)):
            other = "sample.server" if self.server else "sample.engine=builtin"
            raise ValueError(f"sample.vllm.{min(idle)} has no effect with {other}: remove one of them")
        _refuse_idle(self, "sample", {"server_model", *(() if self.is_served else ("overlap", *_REQUEST_KEYS))})
        if self.engine == "vllm" and not self.vllm.devices and (self.overlap or self.weight_transfer == "nccl"):
            key = "sample.overlap" if self.overlap else "sample.weight_transfer=nccl"
            raise ValueError(f"{key} needs vLLM on GPUs of its own: set sample.vllm.devices too")
        if self.temperature == 0 and self.count > 1:
            raise ValueError("at temperature 0 all answers to a prompt are the same: set sample.count=1")
        return self


class JudgeConfig(Section):
    """The settings for what scores the answers: functions, reward models or a model on a server."""

    function: str | list[str] | None = None
    """A function that scores an answer, as `my_module:my_judge`, or a list of them. In Python, the function itself."""
    weights: Annotated[list[Annotated[float, Field(ge=-1e6, le=1e6)]] | None, FIXED] = None
    """Each function's weight in the reward. Default: 1."""
    model: str | None = None
    """A reward model's folder or hub name: a sequence classifier with one output."""
    server: Annotated[Url | None, SAME_CONTENT] = None
    """An OpenAI-compatible server with a chat model. Its key is `$PREFTUNE_JUDGE_KEY`."""
    server_model: str | None = None
    """The chat model's name on that server."""
    rubric: str | None = None
    """What the chat model is to look for, as text or a file. Default: a helpful, correct and clear answer."""
    pairwise: bool = False
    """Have the chat model compare every two answers, in both orders, and not score each from 1 to 10."""
    max_tokens: Annotated[int, MAY_CHANGE] = Field(default=1024, gt=0)
    """The most tokens in the chat model's reply."""
    length_penalty: Annotated[float, FIXED] = Field(default=0.0, ge=-1e6, le=1e6)
    """Taken off an answer's score for each of its tokens."""
    concurrency: Annotated[int, MAY_CHANGE] = Field(default=16, gt=0)
    """Requests to the server, or calls of an async function, at a time."""
    timeout: Annotated[float, MAY_CHANGE] = Field(default=300, gt=0)
    """As `sample.timeout`."""
    retries: Annotated[int, MAY_CHANGE] = Field(default=3, ge=0)
    """As `sample.retries`."""

    @property
    def named(self) -> str | list[str] | None:
        """Return the function, model or server that is set, or None if there is no judge."""
        return self.function or self.model or self.server

    @model_validator(mode="after")
    def _one_judge(self) -> Self:
        if len(kinds := [key for key in ("function", "model", "server") if getattr(self, key)]) > 1:
            raise ValueError(f"judge.{kinds[0]} and judge.{kinds[1]} each name a judge: keep one")
        _refuse_idle(self, "judge", {"server_model", "rubric", "pairwise", "max_tokens", "timeout", "retries"})
        if self.server and not self.server_model:
            raise ValueError("set judge.server_model to the chat model's name on that server")
        return self


class TeacherConfig(Section):
    """The settings for the teacher that a run distils from."""

    path: str | None = None
    """A model with the same tokenizer, to distil from. With no `server` either, the teacher is the starting model."""
    revision: str | None = None
    """Its branch, tag or commit on the Hub."""
    quantize: Literal["4bit", "8bit"] | None = None
    """Hold its weights in so many bits. Needs the `qlora` extra."""
    server: Url | None = None
    """In place of `path`: a vLLM server that serves the teacher. Its key is `$PREFTUNE_TEACHER_KEY`."""
    server_model: str | None = None
    """The teacher's name on that server. Default: the only model that it serves."""
    top_k: int = Field(default=20, gt=0)
    """How many of the likeliest tokens to ask that server for, at each position. The others count as one token."""
    concurrency: Annotated[int, MAY_CHANGE] = Field(default=16, gt=0)
    """Requests to the server at a time."""
    timeout: Annotated[float, MAY_CHANGE] = Field(default=300, gt=0)
    """As `sample.timeout`."""
    retries: Annotated[int, MAY_CHANGE] = Field(default=3, ge=0)
    """As `sample.retries`."""

    @model_validator(mode="after")
    def _no_idle_keys(self) -> Self:
        if self.path and self.server:
            raise ValueError("teacher.path and teacher.server each name a teacher: keep one")
        if not self.path and (idle := self.model_dump(exclude_defaults=True, include={"revision", "quantize"})):
            raise ValueError(f"teacher.{min(idle)} has no effect without teacher.path: set that too")
        _refuse_idle(self, "teacher", {"server_model", "top_k", "concurrency", "timeout", "retries"})
        return self


class EnvConfig(Section):
    """The settings for episodes: the tools, the environment and their limits."""

    tools: str | list[str] | None = None
    """Functions that the model may call, as `my_module:search`. In Python, the functions themselves."""
    factory: str | dict[str, str] | None = None
    """An environment's class, as `my_module:Game`. Or several by name, for the data's `environment` column."""
    final_tools: str | list[str] | None = None
    """The names of tools whose call ends the episode, such as `submit`. A call that fails does not end it."""
    max_turns: int = Field(default=20, gt=0)
    """The most turns of the model in an episode. `sample.max_tokens` bounds all of its tokens, the tools' too."""
    max_output: int = Field(default=100_000, gt=0)
    """The most characters in a tool's result or a reply. More ends the episode."""
    timeout: Annotated[float, MAY_CHANGE] = Field(default=60, gt=0, le=1e6)
    """Seconds to wait for a tool, or any other method of the environment."""
    threads: Annotated[bool, MAY_CHANGE] = True
    """Run plain functions beside the sampler. With false they run in its thread, as signals need, with no timeout."""

    @property
    def named(self) -> bool:
        """Return whether tools or an environment are set."""
        return bool(self.tools or self.factory)

    @model_validator(mode="after")
    def _no_idle_keys(self) -> Self:
        if not self.named and (idle := self.model_dump(exclude_defaults=True)):
            raise ValueError(f"env.{min(idle)} has no effect without an environment: set env.tools or env.factory")
        return self


class RoundsConfig(Section):
    """The settings for `preftune rounds`."""

    count: int = Field(default=3, gt=0)
    """Rounds of sampling, judging and training. With `prompts`, a resumed job may have more."""
    prompts: int | None = Field(default=None, gt=0)
    """Prompts in each round. Default: an equal share, so that none is used twice."""
    reference: Literal["previous", "start"] = "previous"
    """What each round's objective measures from: the round before, or the starting model."""

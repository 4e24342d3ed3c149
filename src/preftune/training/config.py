"""The `train`, `optim`, `eval`, `checkpoint` and `log` sections of the config."""

from __future__ import annotations

import re
from typing import Annotated, Any, Literal, Protocol, Self

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from preftune.core.key_usage import FIXED, SAME_CONTENT, Command, Resuming, TakenBy
from preftune.core.section import Section, parse_section
from preftune.data.config import DataConfig
from preftune.sampling.config import JudgeConfig

HARMED = "checks/harmed"  # in a line of validation: how many checks show a clear loss
REHEARSAL = "rehearse"  # the name of the `mix` entry that `train.rehearse` adds
_UNIT_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}


def seconds(duration: str | float) -> float:
    """Parse a duration into seconds. It takes a number, `1h30m`, `HH:MM:SS` or `D-HH:MM:SS`."""
    text = str(duration).strip()
    if clock := re.fullmatch(r"(?:(\d+)[-:])?(\d+):(\d\d):(\d\d)", text):
        total = float(sum(int(n or 0) * unit for n, unit in zip(clock.groups(), _UNIT_SECONDS.values(), strict=True)))
    elif re.fullmatch(r"(\d+(\.\d+)?[dhms] ?)+", text):
        total = sum(float(n) * _UNIT_SECONDS[unit] for n, unit in re.findall(r"([\d.]+)([dhms])", text))
    else:
        total = float(text) if re.fullmatch(r"\d+(\.\d+)?", text) else 0.0
    if total <= 0:
        raise ValueError(f"{duration!r} is no duration. Write one such as 90m, 1h30m or 01:30:00")
    return total


def _checked_duration(value: str | float) -> str | float:
    seconds(value)
    return value


def _count_or_fraction(value: Any) -> Any:
    if isinstance(value, bool) or not isinstance(value, int | float) or not (0 <= value <= 1 or value % 1 == 0):
        raise ValueError(f"expected a whole number such as 100, or a fraction from 0 to 1 such as 0.25 (got {value!r})")
    return int(value) if value > 1 else value


def _positive(value: Any) -> Any:
    if not isinstance(value, str) and value <= 0:
        raise ValueError(f"must be above 0 (got {value!r})")
    return value


# A whole number counts steps or batches; a number with a decimal point, up to 1.0, is a fraction.
Amount = Annotated[int | float, BeforeValidator(_count_or_fraction), AfterValidator(_positive)]
Duration = Annotated[str | float, AfterValidator(_checked_duration)]


class TrainConfig(Section):
    """The settings for the batches and the length of a run."""

    batch_size: Annotated[int, Resuming(Command.TRAIN)] = Field(default=32, gt=0)
    """Examples in one optimiser step, over all processes. With a judge it counts prompts, and the default is 8."""
    pack_tokens: Annotated[Literal["auto"] | Annotated[int, Field(gt=0)], TakenBy(~Command.EXPORT)] = "auto"
    """Tokens in one forward pass. It changes speed and memory, never the result."""
    epochs: float | None = Field(default=None, gt=0)
    """Passes over the data. Default: one, or as many as `max_steps` takes."""
    max_steps: int | None = Field(default=None, gt=0)
    """End after this many steps."""
    limit: Annotated[Amount | None, Resuming(Command.TRAIN)] = None
    """Train on only so many steps, or such a fraction, of each epoch."""
    max_time: Duration | None = None
    """Save and exit within this time of starting, such as `3h50m`."""
    shuffle: Annotated[Literal["prompts", "examples", "none"] | None, Resuming(Command.TRAIN)] = None
    """`prompts` keeps a prompt's examples together, and is the default but for `kto`. `none` is file order."""
    seed: Annotated[int, TakenBy(Command.TUNING), FIXED] = Field(default=0, ge=0, lt=2**32)
    """Fixes the order, the holdout and a new adapter's starting values."""
    rehearse: Annotated[bool | str, Resuming(Command.JOBS, by_content=True)] = False
    """Keep the model near its start on general prompts. `true` takes the package's own; or name a file of prompts."""
    rehearse_model: Annotated[str | None, Resuming(Command.JOBS, by_content=True)] = None
    """The model whose answers are rehearsed. Default: the model as training starts, and in `rounds` the first one."""

    @model_validator(mode="after")
    def _no_idle_keys(self) -> Self:
        if self.rehearse_model and not self.rehearse:
            raise ValueError("train.rehearse_model has no effect without train.rehearse: set that too")
        return self


class MixConfig(Section):
    """The settings for one further source of data, which is trained on beside the main one."""

    data: Annotated[str | list[str] | dict[str, Any] | None, SAME_CONTENT] = None
    """The source's file or files, or a group of the `data` keys."""
    objective: Any = None
    """As `objective`. Default: the run's own, and for `rehearse` `sft`."""
    weight: float | None = Field(default=None, gt=0)
    """The factor on its loss. Default: 1."""
    batch_size: int | None = Field(default=None, gt=0)
    """Its examples in each step. Default: `train.batch_size`, and for `rehearse` half of that."""
    columns: Annotated[dict[str, str], SAME_CONTENT] = Field(default_factory=dict)
    """As `data.columns`."""


class OptimConfig(Section):
    """The settings for the optimiser and the learning rate."""

    name: Annotated[Literal["adamw", "adamw8bit", "sgd"], Resuming(Command.TRAIN | Command.TRAINER)] = "adamw"
    """The optimiser. `adamw8bit` keeps its state in 2 bytes a weight, not 8, and needs the `lean` extra."""
    lr: float | None = Field(default=None, gt=0)
    """The peak learning rate. Default, for AdamW: one for full or LoRA tuning, scaled by the model's width."""
    schedule: Annotated[Literal["cosine", "linear", "constant"], TakenBy(Command.RUNS)] = "cosine"
    """How the learning rate falls towards 0 after the warm-up."""
    warmup: Annotated[
        Annotated[int | float, BeforeValidator(_count_or_fraction), Field(ge=0)] | None, TakenBy(Command.RUNS)
    ] = None
    """Steps, or a fraction of the run. Default: 0.1, and none for a constant schedule."""
    weight_decay: float = Field(default=0.0, ge=0)
    """Applied to matrices, and not to norms or biases."""
    betas: tuple[Annotated[float, Field(ge=0, lt=1)], Annotated[float, Field(ge=0, lt=1)]] | None = None
    """AdamW's. Default: [0.9, 0.999]."""
    eps: float | None = Field(default=None, gt=0)
    """AdamW's. Default: 1e-8."""
    clip: float = Field(default=1.0, ge=0)
    """The largest norm of the whole gradient; 0 turns clipping off."""

    @model_validator(mode="after")
    def _suits_the_optimiser(self) -> Self:
        if self.name == "sgd" and (self.betas or self.eps):
            raise ValueError("optim.betas and optim.eps are AdamW's: remove them, or set optim.name=adamw")
        if self.name == "sgd" and self.lr is None:
            raise ValueError("sgd has no default learning rate: set optim.lr")
        return self


class StopConfig(Section):
    """The settings for stopping early on a metric."""

    metric: str = "loss"
    """Any metric of the objective."""
    threshold: float | None = None
    """Stop once the metric is this good."""
    patience: int | None = Field(default=None, gt=0)
    """Stop after so many validations, or steps, in a row without a new best."""
    goal: Literal["min", "max"] | None = None
    """Default: `min` for losses, KL, divergences, penalties and errors, else `max`."""
    split: Literal["val", "train"] | None = None
    """Read it at each validation, or at each step. Default: `val` where there is validation data."""

    @model_validator(mode="after")
    def _has_a_rule(self) -> Self:
        if self.threshold is None and self.patience is None:
            raise ValueError("set eval.stop.threshold or eval.stop.patience")
        return self


class CheckConfig(Section):
    """The settings for one of the user's own checks, which compares the tuned model with the start."""

    data: str | list[str] | None = None
    """Prompts, with `judge`. Else pairs or labels to rank, or answers or a `.txt` file to take the loss on."""
    judge: str | list[str] | dict[str, Any] | None = None
    """What scores the answers: as `--judge`, or a group of the `judge` keys."""
    lm_eval: str | None = None
    """In place of `data`: a task of lm-evaluation-harness, or a task's YAML file. Needs the `harness` extra."""
    metric: str | None = None
    """Which of that task's metrics. Default: its first."""
    tolerance: float | None = Field(default=None, ge=0)
    """The loss that is acceptable. Default: 0.02 of a share, 0.05 nats a token, and none of a judge's reward."""
    limit: int | None = Field(default=None, gt=0)
    """Use only so many rows, from the start."""
    max_tokens: int = Field(default=256, gt=0)
    """The most tokens in an answer for the judge, after any thought."""
    columns: dict[str, str] = Field(default_factory=dict)
    """As `data.columns`."""
    encoding: str | None = None
    """As `data.encoding`."""

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if bool(self.data) == bool(self.lm_eval):
            raise ValueError("set either its data or its lm_eval")
        unused = {"judge", "max_tokens", "columns", "encoding"} if self.lm_eval else {"metric"}
        if idle := self.model_dump(exclude_defaults=True, include=unused | (set() if self.judge else {"max_tokens"})):
            raise ValueError(f"{min(idle)} has no effect on this kind of check: remove it")
        parse_section(DataConfig, {"columns": self.columns, "encoding": self.encoding}, "as data")
        if isinstance(self.judge, dict):
            parse_section(JudgeConfig, self.judge, "judge")
        return self


class EvalConfig(Section):
    """The settings for validation and the final evaluation."""

    data: Annotated[str | list[str] | None, TakenBy(Command.RUNS)] = None
    """Validation data, read with the `data` settings."""
    holdout: Annotated[float | None, TakenBy(Command.RUNS), SAME_CONTENT] = Field(default=None, ge=0, lt=1)
    """Else the fraction to hold out, by prompt; 0 for none. Default: 0.05 or 20 prompts, from 100 examples up."""
    seed: Annotated[int | None, TakenBy(Command.RUNS), SAME_CONTENT] = Field(default=None, ge=0, lt=2**32)
    """Fixes which prompts are held out, and the answers to them. Default: `train.seed`."""
    test_data: str | list[str] | None = None
    """Data to score once, at the end."""
    every: Amount | None = None
    """Steps, or a fraction of an epoch, between validations. Default: a quarter epoch, 10 steps at least."""
    limit: Annotated[Amount | None, TakenBy(Command.OFFLINE)] = None
    """Validate on only so many batches, or such a fraction of them."""
    samples: Annotated[int | None, TakenBy(Command.TRAIN | Command.EVAL)] = Field(default=None, ge=0)
    """Held-out prompts to generate on, at each validation and at the end; 0 for none. Default: 16, at the end only."""
    sample_tokens: Annotated[int | None, TakenBy(Command.TRAIN | Command.EVAL)] = Field(default=None, gt=0)
    """The most tokens in a sampled answer. Default: twice a long held-out one, from 64 to 512, after any thought."""
    temperature: Annotated[float | None, TakenBy(Command.TRAIN | Command.EVAL)] = Field(default=None, ge=0)
    """For those answers, and those of checks with a judge. Default: 1, or an online run's own; in checks, 0."""
    stop: Annotated[StopConfig | None, TakenBy(Command.RUNS)] = None
    """Early stopping."""
    skills: Annotated[bool, TakenBy(Command.RUNS | Command.EVAL)] = True
    """Run the built-in check of skills."""
    checks: Annotated[dict[str, CheckConfig], TakenBy(Command.RUNS | Command.EVAL)] = Field(default_factory=dict)
    """Your own checks on what else changed, by name."""

    @field_validator("checks")
    @classmethod
    def _plain_names(cls, checks: dict[str, CheckConfig]) -> dict[str, CheckConfig]:
        for name in checks:
            if name == "skills" or not re.fullmatch(r"[\w-]{1,64}", name):
                raise ValueError(f"{name!r} cannot name a check. Use letters, digits, _ and -, and not `skills`")
        return checks

    def holdout_seed(self, train: TrainConfig) -> int:
        """Return the seed that picks the held-out prompts: `eval.seed`, or else `train.seed`."""
        return train.seed if self.seed is None else self.seed

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if self.data and self.holdout:
            raise ValueError("eval.data and eval.holdout both give validation data: keep one")
        return self


class CheckpointConfig(Section):
    """The settings for when checkpoints are written, and which are kept."""

    every: int | float | str = "30m"
    """Steps, a fraction of an epoch, or a time. One is also written when the run ends or is stopped."""
    keep_last: int = Field(default=2, ge=0)
    """How many of the newest to keep. With 0, only a run that is stopped writes one."""
    keep_best: Annotated[int, TakenBy(Command.TRAIN)] = Field(default=0, ge=0)
    """How many to keep with the best validation `metric`. Checks then run at each validation, and harm ranks last."""
    metric: str = "loss"
    """What makes a checkpoint the best."""
    goal: Literal["min", "max"] | None = None
    """As `eval.stop.goal`."""

    @field_validator("every", mode="before")
    @classmethod
    def _amount_or_duration(cls, value: Any) -> Any:
        return _checked_duration(value) if isinstance(value, str) else _positive(_count_or_fraction(value))


class LogConfig(Section):
    """The settings for logging metrics and sampled answers."""

    every: int = Field(default=1, gt=0)
    """Steps between training lines. The last step is always logged."""
    samples: Annotated[int | None, TakenBy(Command.ONLINE)] = Field(default=None, ge=0)
    """Steps between sampled answers shown and kept in `samples.jsonl`; 0 for none. Default: a tenth of all."""
    trackers: list[Literal["tensorboard", "wandb", "mlflow"]] = Field(default_factory=list)
    """Where else to send the metrics. Each needs the extra of its name."""

    @field_validator("trackers", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return [name.strip() for name in value.split(",")] if isinstance(value, str) else value


class LoopConfig(Protocol):
    """The sections of the config that the loop reads."""

    train: TrainConfig
    optim: OptimConfig
    eval: EvalConfig
    checkpoint: CheckpointConfig
    log: LogConfig


def goal_sign(metric: str, goal: str | None) -> int:
    """Return 1 if a higher value of the metric is better, and -1 if a lower one is."""
    lower = goal == "min" if goal else bool(re.search(r"loss|(^|[/_])(kl|mse|penalty|error|divergence)", metric))
    return -1 if lower else 1

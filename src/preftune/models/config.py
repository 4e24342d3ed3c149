"""The `model` and `lora` sections of the config."""

from __future__ import annotations

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from preftune.core.key_usage import SAME_CONTENT, Command, Resuming, TakenBy
from preftune.core.section import Section


class ModelConfig(Section):
    path: Annotated[str | None, SAME_CONTENT] = None
    """A model folder, a hub name or a PEFT adapter."""
    revision: Annotated[str | None, SAME_CONTENT] = None
    """The hub branch, tag or commit."""
    tokenizer: Annotated[str | None, SAME_CONTENT] = None
    """A folder or hub name, where the tokenizer is not beside the model."""
    imports: str | list[str] = Field(default_factory=list)
    """Modules or `.py` files to run first, which register a model class with the Auto classes."""
    trust_remote_code: bool = False
    """Run the code that comes with the model."""
    allow_pickle: bool = False
    """Load `.bin` weights, which are pickles, where there are no safetensors."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """The precision of matrix products. `auto`: bf16 on GPUs that have it."""
    weights: Annotated[Literal["auto", "fp32", "bf16"], SAME_CONTENT] = "auto"
    """How trained weights and gradients are held. `bf16` loses no update. `auto`: fp32 where that fits."""
    device: str = "auto"
    """`cpu`, `cuda`, `cuda:N` or `mps`. `auto` takes the fastest one present."""
    compile: Literal["auto"] | bool = "auto"
    """Compile each block with `torch.compile`. `auto`: on a GPU, when the run is long enough to repay it."""
    kernels: Literal["auto", "plain"] = "auto"
    """`auto` takes the device's fast kernels where the self-check allows. `plain` takes torch's ordinary ones."""
    recompute: Literal["auto"] | bool = "auto"
    """Activation checkpointing: less memory for a second forward pass. `auto`: when memory needs it."""
    tune_vision: Annotated[Literal["none", "projector", "all"], Resuming(Command.TRAIN)] = "none"
    """What images train beside the decoder: nothing, the projector, or the projector and the vision tower."""
    share_prefixes: Literal["auto"] | bool = "auto"
    """`auto` shares where the self-check allows, `true` insists, and `false` takes the plain path."""

    @model_validator(mode="after")
    def _weights_suit_precision(self) -> Self:
        if self.weights == "bf16" and self.precision not in ("auto", "bf16"):
            raise ValueError(f"weights in bf16 cannot compute in {self.precision}: set model.weights=fp32")
        return self


class LoraConfig(Section):
    rank: int | None = Field(default=None, gt=0)
    """The rank of a new adapter. Absent: tune every weight, or go on with the adapter in `model.path`."""
    alpha: float | None = Field(default=None, gt=0)
    """The adapter's scale is `alpha / rank`. Default: twice the rank."""
    targets: str | list[str] | None = None
    """Module names, or regular expressions for whole names. Default: `all-linear`, the decoder's linear layers."""
    variant: Literal["lora", "dora", "rslora"] = "lora"
    """`dora` also trains each row's length. `rslora` scales by `alpha / sqrt(rank)`."""
    dropout: float = Field(default=0.0, ge=0, lt=1)
    """Dropout on the adapter's input in training steps, as peft's `lora_dropout`."""
    also_train: str | list[str] = Field(default_factory=list)
    """Modules to train whole and save with the adapter, as peft's `modules_to_save`."""
    experts: bool = False
    """Also adapt the stacked experts of a mixture of experts. Their router stays frozen."""
    quantize: Annotated[Literal["4bit", "8bit"] | None, TakenBy(Command.TUNING | Command.SAMPLE)] = None
    """Hold the frozen base in 4 or 8 bits (QLoRA). Needs the `qlora` extra."""

    @model_validator(mode="after")
    def _no_idle_keys(self) -> Self:
        if self.rank is None and (idle := self.model_dump(exclude_defaults=True, exclude={"quantize"})):
            raise ValueError(f"lora.{next(iter(idle))} describes a new adapter: set lora.rank too")
        if self.experts and self.dropout:
            raise ValueError("peft has no dropout for stacked experts: set lora.dropout=0 or lora.experts=false")
        if self.experts and self.variant == "dora":
            raise ValueError("peft has no DoRA for stacked experts: set lora.variant=lora or lora.experts=false")
        return self

"""The `model` and `lora` sections of the config."""

from __future__ import annotations

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from preftune.core.key_usage import SAME_CONTENT, Command, Resuming, TakenBy
from preftune.core.section import Section


class ModelConfig(Section):
    """The model to start from, and how to load and run it."""

    path: Annotated[str | None, SAME_CONTENT] = None
    """A model folder, a hub name or a PEFT adapter."""
    revision: Annotated[str | None, SAME_CONTENT] = None
    """The hub branch, tag or commit."""
    tokenizer: Annotated[str | None, SAME_CONTENT] = None
    """The tokenizer's folder or hub name, if it is not stored with the model."""
    imports: str | list[str] = Field(default_factory=list)
    """Modules or `.py` files to import first, so that they can register a model class with the Auto classes."""
    trust_remote_code: bool = False
    """Run the code that comes with the model."""
    allow_pickle: bool = False
    """Allow loading `.bin` weights if there are no safetensors. They are pickles, which can run code."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """The precision of matrix products. `auto`: bf16 on GPUs that have it."""
    weights: Annotated[Literal["auto", "fp32", "bf16"], SAME_CONTENT] = "auto"
    """The dtype of trained weights and gradients. `bf16` keeps a residual, so no update is lost. `auto`: fp32 if it
    fits.
    """
    device: str = "auto"
    """`cpu`, `cuda`, `cuda:N` or `mps`. `auto` takes the fastest one present."""
    compile: Literal["auto"] | bool = "auto"
    """Compile each block with `torch.compile`. `auto`: on a GPU, when the run is long enough to repay it."""
    kernels: Literal["auto", "plain"] = "auto"
    """`auto` uses the device's fast kernels if they pass the self-check. `plain` uses torch's ordinary ones."""
    recompute: Literal["auto"] | bool = "auto"
    """Activation checkpointing, which saves memory at the cost of a second forward pass. `auto`: if memory is short."""
    tune_vision: Annotated[Literal["none", "projector", "all"], Resuming(Command.TRAIN)] = "none"
    """Which vision parts train along with the decoder: none, the projector, or the projector and the vision tower."""
    share_prefixes: Literal["auto"] | bool = "auto"
    """Compute a prefix that answers share only once. `auto`: if the self-check passes. `true` makes a failed check
    an error.
    """

    @model_validator(mode="after")
    def _weights_suit_precision(self) -> Self:
        if self.weights == "bf16" and self.precision not in ("auto", "bf16"):
            raise ValueError(f"weights in bf16 cannot compute in {self.precision}: set model.weights=fp32")
        return self


class LoraConfig(Section):
    """The LoRA adapter to train, if any."""

    rank: int | None = Field(default=None, gt=0)
    """The rank of a new adapter. If unset, every weight is tuned, or the adapter in `model.path` trains further."""
    alpha: float | None = Field(default=None, gt=0)
    """The adapter's scale is `alpha / rank`. Default: twice the rank."""
    targets: str | list[str] | None = None
    """The layers to adapt, as names or regular expressions for full names. Default: `all-linear`, the decoder's
    linear layers.
    """
    variant: Literal["lora", "dora", "rslora"] = "lora"
    """`dora` also trains the magnitude of each weight row. `rslora` scales by `alpha / sqrt(rank)`."""
    dropout: float = Field(default=0.0, ge=0, lt=1)
    """Dropout on the adapter's input in training steps, as peft's `lora_dropout`."""
    also_train: str | list[str] = Field(default_factory=list)
    """Modules to train in full and save with the adapter, as peft's `modules_to_save`."""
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

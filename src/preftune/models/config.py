"""The `model` and `lora` sections of the config."""

from __future__ import annotations

from typing import Literal, Self

from pydantic import Field, model_validator

from preftune.core.section import Section


class ModelConfig(Section):
    path: str | None = None
    """A model folder, a hub name or a PEFT adapter."""
    revision: str | None = None
    """The hub branch, tag or commit."""
    tokenizer: str | None = None
    """A folder or hub name, where the tokenizer is not beside the model."""
    imports: str | list[str] = Field(default_factory=list)
    """Modules or `.py` files to run first, which register a model class with the Auto classes."""
    trust_remote_code: bool = False
    """Run the code that comes with the model."""
    allow_pickle: bool = False
    """Load `.bin` weights, which are pickles, where there are no safetensors."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """The precision of matrix products. Trained weights stay fp32. `auto`: bf16 on GPUs that have it."""
    device: str = "auto"
    """`cpu`, `cuda`, `cuda:N` or `mps`. `auto` takes the fastest one present."""
    compile: bool = False
    """Compile each block of the policy and the reference with `torch.compile`."""
    kernels: Literal["auto", "plain"] = "auto"
    """`auto` takes the device's fast kernels where the self-check allows. `plain` takes torch's ordinary ones."""
    recompute: bool = False
    """Activation checkpointing: less memory for a second forward pass."""
    share_prefixes: Literal["auto"] | bool = "auto"
    """`auto` shares where the self-check allows, `true` insists, and `false` takes the plain path."""


class LoraConfig(Section):
    rank: int | None = Field(default=None, gt=0)
    """The rank of a new adapter. Absent: tune every weight, or go on with the adapter in `model.path`."""
    alpha: float | None = Field(default=None, gt=0)
    """The adapter's scale is `alpha / rank`. Default: twice the rank."""
    targets: str | list[str] | None = None
    """Module names, the head and embeddings among them. Default: `all-linear`, all linear but the head."""
    quantize: Literal["4bit", "8bit"] | None = None
    """Hold the frozen base in 4 or 8 bits (QLoRA). Needs the `qlora` extra."""

    @model_validator(mode="after")
    def _no_idle_keys(self) -> Self:
        if self.rank is None and (self.alpha is not None or self.targets is not None):
            raise ValueError("lora.alpha and lora.targets describe a new adapter: set lora.rank too")
        return self

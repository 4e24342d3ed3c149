"""The `parallel` section of the config."""

from __future__ import annotations

from typing import Self

from pydantic import Field, model_validator

from preftune.core.section import Section


class ParallelConfig(Section):
    replicate: int = Field(default=1, gt=0)
    """Copies of the model that each take their own examples. With `shard` above 1, hybrid sharding."""
    shard: int | None = Field(default=None, gt=0)
    """Processes that each take their own examples and a shard of the weights. Default: all left over."""
    tensor: int = Field(default=1, gt=0)
    """Processes that split each layer's heads and MLP, and the vocabulary."""
    sequence: bool = False
    """With `tensor`, also split the activations between layers along the sequence."""
    context: int = Field(default=1, gt=0)
    """Processes that split each pack's tokens. They shard the weights too."""
    pipeline: int = Field(default=1, gt=0)
    """Processes that each hold some of the layers, on a 1F1B schedule."""
    virtual_stages: int = Field(default=1, gt=0)
    """Pipeline stages on each process. Above 1 they are interleaved, which shortens the idle time."""
    expert: int = Field(default=1, gt=0)
    """Of the `shard` processes, groups this large split each layer's experts and send tokens to them."""
    offload: bool = False
    """Keep sharded weights, gradients and optimiser state in CPU memory, and step there."""

    @model_validator(mode="after")
    def _no_idle_keys(self) -> Self:
        if self.sequence and self.tensor == 1:
            raise ValueError("parallel.sequence has no effect without parallel.tensor: set that to 2 or more")
        if self.virtual_stages > 1 and self.pipeline == 1:
            raise ValueError("parallel.virtual_stages has no effect without parallel.pipeline: set that to 2 or more")
        return self

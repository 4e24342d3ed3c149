"""The `parallel` section of the config."""

from __future__ import annotations

from typing import Self

from pydantic import Field, PrivateAttr, model_validator

from preftune.core.section import Section


class ParallelConfig(Section):
    """The settings for splitting the model and the batch over processes."""

    replicate: int = Field(default=1, gt=0)
    """Copies of the model that each take their own examples. With `shard` above 1, hybrid sharding."""
    shard: int | None = Field(default=None, gt=0)
    """Processes that each take their own examples and a shard of the weights. Default: all left over.

    With no `parallel` key set, a run replicates instead if the model fits.
    """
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

    # What a plan has made of a section with no key set. It is not stored, so a run resumes on any number of processes.
    _replicates: bool | None = PrivateAttr(default=None)

    @property
    def is_open(self) -> bool:
        """Return whether a plan may still choose between replicating and sharding."""
        return self._replicates is None and not self.model_dump(exclude_defaults=True)

    @property
    def replicates(self) -> bool:
        """Return whether a plan has chosen a whole copy of the model for each process."""
        return bool(self._replicates)

    def decided(self, replicates: bool) -> Self:
        """Return a copy that holds a plan's choice, or this section if it was not open."""
        if not self.is_open:
            return self
        copy = self.model_copy()
        copy._replicates = replicates
        return copy

    @model_validator(mode="after")
    def _no_idle_keys(self) -> Self:
        if self.sequence and self.tensor == 1:
            raise ValueError("parallel.sequence has no effect without parallel.tensor: set that to 2 or more")
        if self.virtual_stages > 1 and self.pipeline == 1:
            raise ValueError("parallel.virtual_stages has no effect without parallel.pipeline: set that to 2 or more")
        return self

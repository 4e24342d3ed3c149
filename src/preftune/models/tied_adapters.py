"""Keeps an adapter with `ensure_weight_tying` tied: its head must use the embedding's two LoRA matrices.

peft gives the head separate parameters that share the embedding's memory. A cast or a move separates them, they then
train apart, and loading keeps only one pair.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from preftune.models import residuals


class Transposed(nn.Module):
    """A linear layer whose weight is another layer's matrix, transposed."""

    bias = None

    def __init__(self, matrices: nn.ParameterDict, name: str) -> None:
        super().__init__()
        self._source = matrices, name  # in a tuple, so that the weight keeps its one name

    @property
    def weight(self) -> Tensor:
        """Return the shared matrix, transposed."""
        matrices, name = self._source
        return matrices[name].T

    def forward(self, inputs: Tensor) -> Tensor:
        """Apply the linear layer."""
        return F.linear(inputs, self.weight)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        matrices, name = self._source
        destination[f"{prefix}weight"] = residuals.in_fp32(matrices[name]).detach().T.contiguous()


def tie_adapters(model: Any) -> None:
    """Replace the head's LoRA matrices with views of the embedding's, if the adapter ties them and they are equal."""
    for name, config in getattr(model, "peft_config", {}).items():
        if getattr(config, "target_modules_to_tie", None):
            table, head = model.get_input_embeddings(), model.get_output_embeddings()
            pairs = (head.lora_A, table.lora_embedding_B), (head.lora_B, table.lora_embedding_A)
            if all(torch.equal(own[name].weight, shared[name].T) for own, shared in pairs):
                for own, shared in pairs:
                    own[name] = Transposed(shared, name)

"""A fast attention kernel against SDPA, on values and gradients, at the shapes of the user's model."""

from __future__ import annotations

from functools import cache

import numpy as np
import torch
from torch import Tensor

from preftune.scoring.kernels.attention import AttentionSpec, Kernel, attend_with
from preftune.scoring.kernels.attention.options import AttentionOptions
from preftune.scoring.tree import Tree

# A prompt's length, its answers', and how many tokens are carried. Both trees span blocks, and a compiled kernel must
# serve both lengths.
_SHAPES = (140, (130, 30, 1), 0), (150, (9, 120), 135)
_WIDEST_WINDOW = 150
_TOLERANCES = {torch.bfloat16: 5e-2, torch.float16: 1e-2}
_TOLERANCE = 5e-3  # TF32 passes it


@cache  # a reference model, or the next run in this process, has the same shapes
def attention_fault(kernel: Kernel, variant: AttentionSpec, dtype: torch.dtype, device: torch.device) -> str | None:
    """Return how the kernel's output or gradients differ from those of SDPA in fp32, or None if they agree."""
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(device, dtype)

    ways: list[tuple[Kernel, torch.dtype]] = [("sdpa", torch.float32), (kernel, dtype)]
    window = variant.window and variant.window._replace(size=min(variant.window.size, _WIDEST_WINDOW))
    for prompt, answers, carried in _SHAPES:
        sequences = [np.repeat([0, 1 + number], [prompt, length]) for number, length in enumerate(answers)]
        tree = Tree([*sequences, np.full(5, 9)])
        keys = len(tree)
        tree = tree.subtree(np.arange(carried, keys), np.arange(carried), [])
        # Queries are sized so that scores are near 1, whatever the model's scale.
        query = random(1, variant.heads, len(tree), variant.width) / (variant.scale * variant.width**0.5)
        key, value = (random(1, variant.key_heads, keys, width) for width in (variant.width, variant.value_width))
        sinks = random(variant.heads) if variant.sinks else None
        direction = random(1, len(tree), variant.heads, variant.value_width)
        options = AttentionOptions(variant.scale, window, variant.softcap, sinks)

        results = []
        for name, precision in ways:
            q, k, v = (x.to(precision).detach().requires_grad_() for x in (query, key, value))
            with torch.no_grad():
                scored = attend_with(name, q, k, v, tree, options)
            with torch.enable_grad():
                output = attend_with(name, q, k, v, tree, options)
            results.append([scored, output.detach(), *torch.autograd.grad(output, (q, k, v), direction.to(precision))])
        parts = "output", "output", "query gradient", "key gradient", "value gradient"
        for part, expected, found in zip(parts, *results, strict=True):
            error = float((found - expected).norm() / expected.norm())
            if not error <= _TOLERANCES.get(dtype, _TOLERANCE):
                return f"its {part} is off by {error:.2g}"
    return None

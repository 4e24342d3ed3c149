"""What is read from one chunk of logits: in place, or by one compiled kernel."""

from __future__ import annotations

import torch
from torch import Tensor

from preftune.core.types import Filters
from preftune.models.private.torch import mark_dynamic
from preftune.scoring.kernels.compiling import compiled

# The target's log-probability, whether it is the argmax, and log sum p^2 (zero unless asked for).
Reads = tuple[Tensor, Tensor, Tensor]
_USUAL_NUCLEUS = 256  # tokens. Sorting the whole vocabulary would cost more than the model's step


def widened(logits: Tensor) -> Tensor:
    """Return the logits in fp32, unless they are already wider."""
    return logits.to(torch.promote_types(logits.dtype, torch.float32))


def filtered(logits: Tensor, filters: Filters, targets: Tensor | None = None) -> Tensor:
    """Return a copy of the logits at the sampling temperature, with -inf for tokens that top-p and min-p remove.

    `targets` stay in: they were sampled, and only rounding or an update can have moved them out since.
    """
    logits = widened(logits) / filters.temperature
    if filters.top_p == 1 and filters.min_p == 0:
        return logits
    probabilities = logits.detach().softmax(1)
    least = filters.min_p * probabilities.amax(1, keepdim=True)
    if filters.top_p < 1:
        best = probabilities.topk(min(_USUAL_NUCLEUS, probabilities.shape[1])).values
        if bool((best.sum(1) < filters.top_p).any()):
            best = probabilities.sort(descending=True).values
        last = (best.cumsum(1) < filters.top_p).sum(1, keepdim=True).clamp(max=best.shape[1] - 1)
        least = least.maximum(best.gather(1, last))
    dropped = probabilities < least
    return logits.masked_fill_(dropped if targets is None else dropped.scatter_(1, targets[:, None], False), -torch.inf)


def read_filtered(
    filters: Filters, logits: Tensor, targets: Tensor, log_sum_sq: bool, with_grad: bool
) -> tuple[Reads, Tensor | None]:
    """Do what `read_in_place` does, for the filtered distribution that was sampled from."""
    reads, grad = read_in_place(filtered(logits, filters, targets), targets, log_sum_sq, with_grad)
    return reads, None if grad is None else grad.div_(filters.temperature).to(logits)


def read_logps(logps: Tensor, targets: Tensor, log_sum_sq: bool) -> Reads:
    """Return the `Reads` of the targets, from whole rows of log-probabilities."""
    picked = logps.gather(1, targets[:, None])[:, 0]
    with torch.no_grad():
        squares = (2 * logps).logsumexp(1) if log_sum_sq else torch.zeros_like(picked)
        return picked, picked >= logps.amax(1), squares


def read_in_place(logits: Tensor, targets: Tensor, log_sum_sq: bool, with_grad: bool) -> tuple[Reads, Tensor | None]:
    """Return the `Reads` and, if asked, the gradient of -log p(target) by the logits. It overwrites `logits`."""
    logps = widened(logits)
    reads = read_logps(torch.log_softmax(logps, -1, out=logps), targets, log_sum_sq)
    if not with_grad:
        return reads, None
    return reads, logps.exp_().scatter_add_(1, targets[:, None], logps.new_full((len(targets), 1), -1.0)).to(logits)


def read_compiled(logits: Tensor, targets: Tensor, log_sum_sq: bool, with_grad: bool) -> tuple[Reads, Tensor | None]:
    """Do what `read_in_place` does in one compiled kernel, which makes no fp32 copy of the logits."""
    # These two cases would each compile a new graph, which the self-check has not tested.
    if log_sum_sq or len(targets) < 2:
        return read_in_place(logits, targets, log_sum_sq, with_grad)
    targets = targets.clone()  # a view of a larger tensor would compile one too
    for tensor in (logits, targets):
        mark_dynamic(tensor, 0)
    with torch.autocast(logits.device.type, enabled=False):
        return compiled(_read_fused)(logits, targets, with_grad)


def _read_fused(logits: Tensor, targets: Tensor, with_grad: bool) -> tuple[Reads, Tensor | None]:
    wide = widened(logits)
    log_sum, target = wide.logsumexp(1), wide.gather(1, targets[:, None])[:, 0]
    reads = target - log_sum, target >= wide.amax(1), torch.zeros_like(log_sum)
    if not with_grad:
        return reads, None
    is_target = torch.arange(wide.shape[1], device=wide.device) == targets[:, None]
    return reads, ((wide - log_sum[:, None]).exp() - is_target.to(wide.dtype)).to(logits.dtype)


@torch.no_grad()
def compiled_fault(chunk_rows: int, vocab_size: int, dtype: torch.dtype, device: torch.device) -> str | None:
    """Return how the compiled kernel differs from the plain one on random logits, or None if they agree."""
    generator, most = torch.Generator(device).manual_seed(0), min(chunk_rows, 1024)
    for rows, with_grad in (
        (most, False),
        (most, True),
        (5, True),
    ):  # the compiler tunes for the first size that it sees
        logits = 4 * torch.randn(rows, vocab_size, generator=generator, device=device, dtype=dtype)
        targets = logits.topk(3).indices.gather(1, torch.arange(rows, device=device)[:, None] % 3)[:, 0]
        found, found_grad = read_compiled(logits, targets, False, with_grad)
        expected, expected_grad = read_in_place(logits, targets, False, with_grad)
        if not torch.allclose(found[0], expected[0], atol=1e-3):
            return "its log-probabilities differ from the plain ones"
        if not (found_grad is None or expected_grad is None or found_grad.allclose(expected_grad, atol=1e-2)):
            return "its gradient differs from the plain one"
    return None

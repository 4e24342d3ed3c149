"""Pieces of losses, in forms that stay finite at any margin."""

from __future__ import annotations

from preftune.core.tensors import Tensor, torch

_MAX_EXPONENT = 80.0  # fp32 overflows at 88.7


def softplus(x: Tensor) -> Tensor:
    """Return `log(1 + exp(x))`, without overflow."""
    # torch's own softplus returns x itself above 20, which is not exact in float64.
    return -torch.nn.functional.logsigmoid(-x)


def cross_entropy(logit: Tensor, smoothing: float) -> Tensor:
    """Return the binary cross-entropy of `logit` for a label that is true with probability 1 - `smoothing`."""
    return (1 - smoothing) * softplus(-logit) + smoothing * softplus(logit)


def bernoulli_kl(x: Tensor, y: Tensor) -> Tensor:
    """Return KL(p, q) for two Bernoulli distributions, p with logit `x` and q with logit `y`."""
    return torch.sigmoid(x) * (softplus(-y) - softplus(-x)) + torch.sigmoid(-x) * (softplus(y) - softplus(x))


def box_cox(log_value: Tensor, power: float) -> Tensor:
    """Return `(value ** power - 1) / power` from the log of `value`. It tends to `log_value` as `power` tends to 0."""
    if abs(power) < 1e-6:
        return log_value
    return torch.expm1((power * log_value).clamp(max=_MAX_EXPONENT)) / power

"""The divergence between a student's and a teacher's logits, for one chunk of rows."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from preftune.core.types import Divergence
from preftune.scoring.kernels.logits import Reads, read_logps, widened

# The logits that are worked on at once. On a CPU, so few that the temporaries stay in its cache.
_BLOCK_LOGITS, _BLOCK_LOGITS_ON_GPU = {"cpu": 2**19}, 2**25
_LEAST_TAIL = 1e-7  # a server's rounded log-probabilities cannot show less
_LEFT_OUT = -1e4  # stands for a log-probability of minus infinity, whose gradient would be NaN


def divergence(logits: Tensor, teacher_logits: Tensor, kind: Divergence) -> Tensor:
    """Return each row's divergence, in a form that autograd can follow."""
    return _between(*_logps(logits, teacher_logits, kind.temperature), kind.beta)


def top_k_divergence(logits: Tensor, token_ids: Tensor, teacher_logps: Tensor, beta: float) -> Tensor:
    """Return each row's divergence over the teacher's likeliest tokens, with all the others as one more token."""
    logps = logits.log_softmax(-1)
    tail = logps.scatter(1, token_ids, _LEFT_OUT).logsumexp(1, keepdim=True)
    teacher_tail = (1 - teacher_logps.exp().sum(1, keepdim=True)).clamp(min=_LEAST_TAIL).log()
    student, teacher = torch.cat([logps.gather(1, token_ids), tail], 1), torch.cat([teacher_logps, teacher_tail], 1)
    return _between(student, teacher.to(student.dtype), beta)


def read_divergence(
    logits: Tensor, teacher_logits: Tensor, targets: Tensor, kind: Divergence, with_grad: bool
) -> tuple[Reads, Tensor | None]:
    """Return minus the divergence, whether the target is the argmax, and the target's log-probability.

    If asked, it also returns the divergence's gradient, which it writes over `logits`.
    """
    size = max(_BLOCK_LOGITS.get(logits.device.type, _BLOCK_LOGITS_ON_GPU) // logits.shape[1], 1)
    blocks = []
    for own, other, own_targets in zip(
        logits.split(size), teacher_logits.split(size), targets.split(size), strict=True
    ):
        student, teacher = _logps(own, other, kind.temperature)
        is_plain = kind.temperature == 1 and student.shape == own.shape
        logps, correct, _ = read_logps(student if is_plain else widened(own).log_softmax(-1), own_targets, False)
        values, grad = _with_gradient(student, teacher, kind.beta)
        if with_grad:
            own[:, : grad.shape[1]] = grad if kind.temperature == 1 else grad.div_(kind.temperature)
            own[:, grad.shape[1] :] = 0
        blocks.append((-values, correct, logps))
    negated, correct, logps = (torch.cat(column) for column in zip(*blocks, strict=True))
    return (negated, correct, logps), logits if with_grad else None


def _logps(logits: Tensor, teacher_logits: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """Return both models' log-probabilities over their common tokens. Their vocabularies may be padded differently."""
    width = min(logits.shape[1], teacher_logits.shape[1])
    student, teacher = widened(logits[:, :width]), widened(teacher_logits[:, :width])
    if temperature != 1:
        student, teacher = student / temperature, teacher / temperature
    return student.log_softmax(-1), teacher.log_softmax(-1).to(student.dtype)


def _between(student: Tensor, teacher: Tensor, beta: float) -> Tensor:
    def kl(first: Tensor, second: Tensor) -> Tensor:
        return (first.exp() * (first - second)).sum(1)

    if beta in (0, 1):
        return kl(student, teacher) if beta else kl(teacher, student)
    mixture = _mixture(student, teacher, beta)
    return beta * kl(teacher, mixture) + (1 - beta) * kl(student, mixture)


def _mixture(student: Tensor, teacher: Tensor, beta: float) -> Tensor:
    return torch.logaddexp(student + math.log(1 - beta), teacher + math.log(beta))


def _with_gradient(student: Tensor, teacher: Tensor, beta: float) -> tuple[Tensor, Tensor]:
    """Return the divergence and its gradient by the student's logits. It overwrites both arguments."""
    probabilities = student.exp()
    if beta == 0:
        wanted = teacher.exp()
        return teacher.sub_(student).mul_(wanted).sum(1), probabilities.sub_(wanted)
    other = teacher if beta == 1 else _mixture(student, teacher, beta)
    terms = student.sub_(other).mul_(probabilities)
    own = terms.sum(1)
    grad = terms.addcmul_(probabilities, own[:, None], value=-1)
    if beta == 1:
        return own, grad
    return beta * (teacher.exp() * teacher.sub_(other)).sum(1) + (1 - beta) * own, grad.mul_(1 - beta)

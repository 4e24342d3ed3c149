"""Find the fastest path on which a model gives the scores of its own forward."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from preftune.core import world
from preftune.core.console import log
from preftune.core.errors import InputError, first_line
from preftune.core.types import Answer, Example, Needs
from preftune.models.architecture import unshared_layers, unwrapped
from preftune.models.precision import autocast
from preftune.models.source import explained
from preftune.scoring.image_check import image_scores
from preftune.scoring.pack import Pack, Subtree, fed_sequences, rope_kinds
from preftune.scoring.packing import PackGroup
from preftune.scoring.passes import run_passes
from preftune.scoring.prefix_cache import PrefixCache
from preftune.scoring.scorer import Scorer, ScoringPath
from preftune.scoring.tree import Tree

# A tolerance is this many times the model's own rounding error, within bounds for fp32 and for narrower arithmetic.
MARGIN = 4
_FP32_BOUNDS, _LOW_PRECISION_BOUNDS = (3e-4, 2e-2), (5e-3, 0.75)
_NUDGES = 3


def choose_path(scorer: Scorer, share_prefixes: Literal["auto"] | bool, device: torch.device) -> Tensor:
    """Score a small tree each way on the real model, and leave the scorer on the first path that agrees.

    Return the token log-probabilities that the model's own forward gives to `probe_examples`.
    """
    name = type(unwrapped(scorer.model)).__name__
    dtype, low_precision = scorer.dtype, _has_low_precision_weights(scorer)
    # Without autocast, rounding cannot hide a small fault. Low-precision weights may need it to run at all.
    scorer.dtype = dtype if low_precision else torch.float32
    scorer.scans.chunk = 2
    try:
        scorer.use_path("forward")
        probe = probe_examples(scorer.head.vocab_size)
        try:
            expected = _one_at_a_time(scorer, probe, device)
        except (TypeError, ValueError, AttributeError, StopIteration) as error:
            raise InputError(
                f"{name} does not turn token ids into logits: {first_line(error)}. "
                "Its forward must take input ids and return logits of [rows, length, vocabulary]."
            ) from error
        if not expected.isfinite().all():
            raise InputError(f"{name} gives scores that are not finite. If model.precision is fp16, use bf16 or fp32.")
        # Each pass reads every weight, so fp32's tolerance is measured only where the least one is not met.
        tolerance = cache(partial(_tolerance, scorer, probe, expected, low_precision, device))
        scorer.tolerance = _FP32_BOUNDS[1]
        if low_precision or dtype != torch.float32:
            checked_in, scorer.dtype = scorer.dtype, dtype
            scorer.tolerance = tolerance() if low_precision else _tolerance(scorer, probe, expected, True, device)
            scorer.dtype = checked_in
        seen = _own_image_scores(scorer, probe, device)
        paths: list[ScoringPath] = ["rows", "forward"] if share_prefixes is False else ["shared", "rows", "forward"]
        faults: dict[ScoringPath, str] = {}
        for path in paths:
            fault = _fault(scorer, path, probe, expected, seen, tolerance, low_precision, device)
            if fault is None:
                break
            faults[path] = fault
        else:
            raise InputError(f"{name} is no causal language model that preftune can score: {fault}.")
    finally:
        scorer.dtype, scorer.scans.chunk = dtype, None

    if "shared" in faults and share_prefixes is True:
        raise InputError(f"{name} cannot share prefixes: {faults['shared']}. Set model.share_prefixes=auto.")
    if "shared" in faults:
        log.warning(
            f"{name} cannot share prefixes: {faults['shared']}. "
            "Taking the plain path: each answer is run with its own copy of the prompt, which is slower."
        )
    if "rows" in faults:
        log.warning(
            f"The output layer of {name} cannot be run in chunks, so full logits are kept, which takes more memory."
        )
    return expected


@torch.no_grad()
def check_carrying(scorer: Scorer, expected: Tensor, device: torch.device, multiple: int = 1) -> None:
    """Let the scorer carry prefixes across packs, if it then repeats the `expected` scores that `choose_path` gave.

    Every process calls this. Rows are padded to a `multiple`. Recurrent and convolutional layers take no state from
    another pass, so a model with those carries nothing.
    """
    if not scorer.shares or scorer.scans.used:
        return
    example, found = probe_examples(scorer.head.vocab_size)[0], []
    sequences = fed_sequences(example, scorer.rewards)
    tree = Tree(sequences, 1, rope_kinds(sequences, scorer.rewards, scorer.rope.length_for))
    # The prefix is the prompt and one token more, so that it holds scored tokens and an answer leaves it midway.
    prefix = Subtree(tree, tree.paths[0][: len(example.prompt) + 1], [], [])
    rest = Subtree(tree, np.setdiff1d(np.arange(len(tree)), prefix.own), [(prefix, prefix.own)], tree.paths)
    groups = (
        PackGroup(True, [], len(prefix.own), subtree=prefix, is_prefix=True, waits=1),
        PackGroup(True, [0], len(rest.own), subtree=rest),
    )

    def forward(pack: Pack, cache: PrefixCache) -> None:
        found.append(scorer(pack, Needs(), cache).token_logps)

    try:
        run_passes(scorer, (scorer.pack([example], group, device, multiple) for group in groups), forward)
        logps = found[-1].cpu()
        fault = disagreement(logps, expected[: len(logps)].cpu(), scorer.tolerance)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a model that was not written for this can fail in any way
        _forget_failed_pass(scorer)
        fault = first_line(error)
    if fault := next(filter(None, world.all_gather(fault)), None):
        name = type(unwrapped(scorer.model)).__name__
        log.warning(
            f"{name} cannot carry a prefix across packs: {fault}. Each pack computes it again, which is slower."
        )
    scorer.carries = not fault


def disagreement(found: Tensor, expected: Tensor, tolerance: float) -> str | None:
    """Return a description of how two sets of log-probabilities differ, or None if only by rounding."""
    if _gap(found, expected) <= tolerance:
        return None
    return f"its scores differ by {float((found - expected).abs().max()):.2g} from its own forward's"


def _gap(found: Tensor, expected: Tensor) -> float:
    return float(((found - expected).abs() / expected.abs().clamp(min=1).sqrt()).max())


@torch.no_grad()
def _tolerance(
    scorer: Scorer, probe: list[Example], expected: Tensor, low_precision: bool, device: torch.device
) -> float:
    """Return how far rounding may move a score, measured on the model's own forward."""
    pack, path = Pack(probe, range(len(probe)), share=False, device=device, rewards=scorer.rewards), scorer.path
    scorer.use_path("forward")
    with perturbed_embeddings(scorer):
        error = max(_gap(scorer(pack, Needs()).token_logps, expected) for _ in range(_NUDGES if low_precision else 1))
    scorer.use_path(path)
    least, most = _LOW_PRECISION_BOUNDS if low_precision else _FP32_BOUNDS
    return min(max(least, MARGIN * error), most)


@contextmanager
def perturbed_embeddings(scorer: Scorer) -> Iterator[None]:
    """Change the last bit of each embedding within this context, to show the model's own rounding error."""
    generator, step = torch.Generator().manual_seed(0), torch.finfo(scorer.dtype).eps / 2

    def nudge(module: nn.Module, inputs: object, output: Tensor) -> Tensor:
        signs = torch.randn(output.shape, generator=generator).sign().to(output.device)
        return (output * (1 + step * signs)).to(output.dtype)

    with ExitStack() as hooks:
        for table in (module for module in scorer.modules() if isinstance(module, nn.Embedding)):
            hooks.enter_context(table.register_forward_hook(nudge))
        yield


def _has_low_precision_weights(scorer: Scorer) -> bool:
    return any(parameter.dtype not in (torch.float32, torch.float64) for parameter in scorer.parameters())


def probe_examples(vocab_size: int) -> list[Example]:
    """Return two small test examples. One forks inside an answer, so that indices in the row differ from depths."""
    ids = np.random.default_rng(0).permutation(np.arange(24) * max(vocab_size // 32, 1) % vocab_size)
    ids = ids.astype(np.int32)
    forked = Answer(ids[3:7]), Answer(np.concatenate([ids[3:4], ids[7:10]])), Answer(ids[10:13])
    return [Example(ids[:3], forked), Example(ids[13:15], (Answer(ids[15:18]),))]


@torch.no_grad()
def _one_at_a_time(scorer: Scorer, probe: list[Example], device: torch.device) -> Tensor:
    alone = [Example(example.prompt, (answer,)) for example in probe for answer in example.answers]
    packs = [Pack(alone, [index], share=False, device=device, rewards=scorer.rewards) for index in range(len(alone))]
    return torch.cat([scorer(pack, Needs()).token_logps for pack in packs])


def _own_image_scores(scorer: Scorer, probe: list[Example], device: torch.device) -> Tensor | None:
    if scorer.images is None:
        return None
    with explained(f"{type(unwrapped(scorer.model)).__name__} fails on an image", "Check its processor's files."):
        return image_scores(scorer, probe[0], device)


def _fault(
    scorer: Scorer,
    path: ScoringPath,
    probe: list[Example],
    expected: Tensor,
    seen: Tensor | None,
    tolerance: Callable[[], float],
    low_precision: bool,
    device: torch.device,
) -> str | None:
    """Return why this scoring path is wrong for the model, or None if it is right."""
    if path == "shared" and (kinds := unshared_layers(unwrapped(scorer.model).config)):
        return f"its {kinds[0]} layers are of a kind that cannot read a tree"
    try:
        if low_precision and path != "forward" and _head_error(scorer, probe, device) > 1e-2:
            return "its logits are not what its head and config describe"
        scorer.use_path(path)
        pack = Pack(probe, range(len(probe)), share=scorer.shares, device=device, rewards=scorer.rewards)
        with torch.no_grad():
            found = scorer(pack, Needs()).token_logps
        if disagreement(found, expected, _FP32_BOUNDS[0]) and (fault := disagreement(found, expected, tolerance())):
            return fault
        if scorer.shares and _leaks(scorer, pack):
            return "one sequence's tokens reach another's scores, through a kind of layer that cannot read a tree"
        if seen is not None and path != "forward":
            found = image_scores(scorer, probe[0], device)
            if disagreement(found, seen, _FP32_BOUNDS[0]) and (fault := disagreement(found, seen, tolerance())):
                return f"with an image, {fault}"
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a model that was not written for trees can fail in any way
        _forget_failed_pass(scorer)
        return first_line(error)
    return None


def _forget_failed_pass(scorer: Any) -> None:
    """Reset FSDP2 after an exception. It would otherwise treat the next pass as the rest of the failed one."""
    if hasattr(scorer, "reset_iter_state"):
        scorer.reset_iter_state()


@torch.no_grad()
def _head_error(scorer: Scorer, probe: list[Example], device: torch.device) -> float:
    """Return the relative difference between our head's logits and the model's own, on the same rows.

    The decoder rounds alike both times, so this finds small faults that a comparison of scores would miss.
    """
    pack, logits = Pack(probe, [1], share=False, device=device), []
    for path in ("forward", "rows"):
        scorer.use_path(path)
        with autocast(device, scorer.dtype):
            logits.append(scorer.head.logits(scorer.states(pack)))
    return float((logits[1] - logits[0]).norm() / logits[0].norm())


def _leaks(scorer: Scorer, pack: Pack) -> bool:
    """Return whether the row's last token depends on a token that is not its ancestor.

    It looks for gradients that are not exactly zero, which works in any precision.
    """
    assert pack.tree is not None
    embedded: list[Tensor] = []

    def watch(module: nn.Module, inputs: object, output: Tensor) -> Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    embedding = unwrapped(scorer.model).get_input_embeddings()
    with embedding.register_forward_hook(watch), torch.enable_grad():
        last = scorer.states(pack)[-1]
        (gradient,) = torch.autograd.grad(last[::2].sum(), embedded[0])
    strangers = torch.from_numpy(pack.tree.ends < len(pack.tree))
    return bool(gradient[0].cpu()[strangers].any())

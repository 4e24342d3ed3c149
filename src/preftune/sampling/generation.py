"""The in-process sampler. An answer depends on its prompt, its number and the seed, and never on its batch."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor

from preftune.core.console import log
from preftune.core.errors import Interrupted, RunError, first_line
from preftune.core.types import Example, Filters, Tokens, prompt_key
from preftune.models.architecture import unwrapped
from preftune.models.precision import autocast
from preftune.sampling.choosing import choose_tokens
from preftune.sampling.config import SampleConfig
from preftune.sampling.decoding import Decoder, Row
from preftune.sampling.decoding.batched import CachedDecoder, UncachedDecoder, keeps_a_cache
from preftune.sampling.decoding.continuous import ContinuousDecoder
from preftune.scoring.engine import Engine
from preftune.scoring.memory import is_out_of_memory

# New prompts wait until this share of the rows has left, since each admission is a pass of its own.
_REFILL_AFTER = 0.25


class GenerationError(RunError):
    """The model's own code failed to generate."""


class Candidates(NamedTuple):
    """The likeliest tokens at one place, best first, before temperature and filters."""

    tokens: list[int]
    logps: list[float]


@dataclass(eq=False)
class Generation:
    """One answer, as far as it has come."""

    request: int  # its place among the requests
    number: int
    room: int
    stream: torch.Generator
    tokens: list[int] = field(default_factory=list)  # with the one that ended it
    candidates: list[Candidates] = field(default_factory=list)  # for each token, where a guide asks for them
    entropy: float = 0.0  # summed over the tokens


class Guide(NamedTuple):
    """Sees a generation after each token, and may answer with a place in it and another token to go on from there."""

    revise: Callable[[Generation], tuple[int, int] | None]  # asked again after each revision
    candidates: int = 20


@dataclass(eq=False)
class _Decoding(Row):
    generation: Generation = field(kw_only=True)
    kept: int = 0  # the generation's tokens that count as prompt here, after a restart


@torch.no_grad()
def generate(
    engine: Engine,
    requests: Sequence[tuple[Example, Sequence[int]]],
    deliver: Callable[[Generation], object],
    settings: SampleConfig,
    stops: Collection[int],
    guide: Guide | None = None,
    must_stop: Callable[[], object] = lambda: None,
) -> None:
    """A request is a prompt and the numbers of its answers. `deliver` gets each as it ends, under autocast."""
    context, max_tokens, filters = engine.spec.source.context, settings.max_tokens, settings.filters

    def rows_of(place: int) -> list[_Decoding]:
        # A copy, since decoders tell prompts apart by identity.
        example, numbers = replace(requests[place][0]), requests[place][1]
        room = min(max_tokens, (context or len(example.prompt) + max_tokens) - len(example.prompt))
        streams = {
            n: torch.Generator(engine.device).manual_seed(_seed(example.prompt, n, settings.seed)) for n in numbers
        }
        return [_Decoding(example, generation=Generation(place, n, room, stream)) for n, stream in streams.items()]

    # The longest first: neighbours then need little padding, and a lack of memory shows at once.
    places = deque(sorted(range(len(requests)), key=lambda place: -len(requests[place][0].prompt)))
    waiting: deque[list[_Decoding]] = deque()

    def next_groups(decoder: Decoder) -> list[list[_Decoding]]:
        groups: list[list[_Decoding]] = []
        while waiting or places:
            if not waiting:
                waiting.append(rows_of(places.popleft()))
            if (groups or decoder.rows) and not decoder.has_room([*groups, waiting[0]], max_tokens):
                break
            groups.append(waiting.popleft())
        return groups

    with _decoder(engine) as decoder:
        peak_rows = 0
        while decoder.rows or waiting or places:
            if reason := must_stop():
                raise Interrupted(reason)
            groups = (
                next_groups(decoder) if len(decoder.rows) <= (1 - _REFILL_AFTER) * peak_rows or peak_rows < 2 else []
            )
            with _model_code():
                if groups:
                    rows, sizes = [row for group in groups for row in group], [len(group) for group in groups]
                    logits = decoder.admit(groups)[np.repeat(np.arange(len(groups)), sizes)]
                    # A decoder learns what a token costs from its first prompt, and may then take more at once.
                    peak_rows = len(decoder.rows) if peak_rows else 1
                else:
                    rows, logits = list(decoder.rows), decoder.step()  # type: ignore[arg-type]
            if pictures := engine.scorer.pictures:  # no answer could be scored with a picture's token in it
                logits[:, pictures.processor.token : pictures.processor.token + 1] = -torch.inf
            revised = _extend(rows, logits, filters, guide)
            ended = [
                row
                for row in rows
                if row.generation.tokens[-1] in stops or len(row.generation.tokens) >= row.generation.room
            ]
            restarted = [row for row in revised if not decoder.rewinds and row not in ended]
            decoder.drop([*ended, *restarted])
            waiting.extendleft([_restart(row, requests[row.generation.request][0])] for row in restarted)
            for row in ended:
                deliver(row.generation)


def _seed(prompt: Tokens, number: int, seed: int) -> int:
    first = prompt_key(prompt) >> 1 ^ seed
    return xxhash.xxh3_64_intdigest(f"{first} {number}".encode()) if number else first


def _extend(rows: list[_Decoding], logits: Tensor, filters: Filters, guide: Guide | None) -> list[_Decoding]:
    """Give each row its next token. Return the rows that the guide has cut back."""
    if bool(logits.amax(1).isfinite().logical_not().any()):
        raise GenerationError("The model cannot generate: its logits are not finite.")
    chosen = choose_tokens(logits, [row.generation.stream for row in rows], filters)
    for row, token, entropy in zip(rows, *chosen, strict=True):
        row.generation.tokens.append(token)
        row.generation.entropy += entropy
    revised = []
    if guide is not None:
        logps, tokens = logits.float().log_softmax(1).topk(min(guide.candidates, logits.shape[1]))
        for row, *best in zip(rows, tokens.tolist(), logps.tolist(), strict=True):
            generation, length = row.generation, len(row.generation.tokens)
            generation.candidates.append(Candidates(*best))
            while (revision := guide.revise(generation)) is not None:
                generation.tokens[revision[0] :] = [revision[1]]
                del generation.candidates[len(generation.tokens) :]
            revised += [row] * (len(generation.tokens) < length)
    for row in rows:
        row.tokens = row.generation.tokens[row.kept :]
    return revised


def _restart(row: _Decoding, example: Example) -> _Decoding:
    """For a decoder that cannot go back: what is left of the answer joins the prompt."""
    prompt = np.concatenate([example.prompt, row.generation.tokens], dtype=np.int32)
    return _Decoding(replace(example, prompt=prompt), generation=row.generation, kept=len(row.generation.tokens))


@contextmanager
def _decoder(engine: Engine) -> Iterator[Decoder]:
    if engine.scorer.shares and not engine.scorer.scans.used:
        with engine.uncompiled(), autocast(engine.device, engine.scorer.dtype):
            yield ContinuousDecoder(engine)
        return
    with engine.for_generating() as model:
        if keeps_a_cache(unwrapped(model)):
            yield CachedDecoder(unwrapped(model), engine)
        else:
            log.info("This model has no key/value cache, so sampling is slow.")
            yield UncachedDecoder(unwrapped(model), engine)


@contextmanager
def _model_code() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a model that was only meant to be scored can fail in any way
        if is_out_of_memory(error):
            raise GenerationError(
                f"Out of memory while sampling: {first_line(error)}. Lower sample.max_tokens, or set sample.server."
            ) from error
        cause = f"{type(error).__name__}: {first_line(error).rstrip('.')}"
        raise GenerationError(
            f"The model cannot generate: {cause}. In a run, eval.samples=0 turns sampling off."
        ) from error

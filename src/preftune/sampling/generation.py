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
from preftune.core.types import Example, Tokens, prompt_key
from preftune.models.architecture import unwrapped
from preftune.models.precision import autocast
from preftune.sampling.choosing import Filters, choose_tokens
from preftune.sampling.decoding import Decoder, Row
from preftune.sampling.decoding.batched import CachedDecoder, UncachedDecoder, keeps_a_cache
from preftune.sampling.decoding.continuous import ContinuousDecoder
from preftune.scoring.engine import Engine

# New prompts wait until this share of the rows has left, since each admission is a pass of its own.
_REFILL_AFTER = 0.25


class GenerationError(RunError):
    """The model's own code failed to generate."""


class Request(NamedTuple):
    prompt: Example  # its answers are not read
    numbers: Sequence[int] = (0,)  # of the answers to write. Each number has its own random stream


class Candidates(NamedTuple):
    """The likeliest tokens at one place, best first, before temperature and filters."""

    tokens: list[int]
    logps: list[float]


@dataclass(eq=False)
class Draft:
    """One answer, as far as it has come."""

    request: int  # its place among the requests
    number: int
    room: int
    stream: torch.Generator
    tokens: list[int] = field(default_factory=list)  # with the one that ended it
    candidates: list[Candidates] = field(default_factory=list)  # for each token, where a guide asks for them


class Guide(NamedTuple):
    """Sees a draft after each token, and may answer with a place in it and another token to go on from there."""

    revise: Callable[[Draft], tuple[int, int] | None]  # asked again after each revision
    candidates: int = 20


@dataclass(eq=False)
class _Writing(Row):
    draft: Draft = field(kw_only=True)
    kept: int = 0  # the draft's tokens that count as prompt here, after a restart


@torch.no_grad()
def sample(
    engine: Engine,
    requests: Sequence[Request],
    deliver: Callable[[Draft], object],
    *,
    max_tokens: int,
    stops: Collection[int],
    seed: int,
    filters: Filters = Filters(),  # noqa: B008 (frozen)
    guide: Guide | None = None,
    must_stop: Callable[[], object] = lambda: None,
) -> None:
    """`deliver` gets each answer as it ends, under autocast. It needs the whole model in this process."""
    context = engine.spec.source.context

    def rows_of(place: int) -> list[_Writing]:
        # A copy, since decoders tell prompts apart by identity.
        example, numbers = replace(requests[place].prompt), requests[place].numbers
        room = min(max_tokens, (context or len(example.prompt) + max_tokens) - len(example.prompt))
        streams = (torch.Generator(engine.device).manual_seed(_seed(example.prompt, n, seed)) for n in numbers)
        return [_Writing(example, draft=Draft(place, n, room, own)) for n, own in zip(numbers, streams, strict=True)]

    # The longest first: neighbours then need little padding, and a lack of memory shows at once.
    wanted = (place for place, request in enumerate(requests) if request.numbers)
    places = deque(sorted(wanted, key=lambda place: -len(requests[place].prompt.prompt)))
    waiting: deque[list[_Writing]] = deque()

    def next_groups(decoder: Decoder) -> list[list[_Writing]]:
        groups: list[list[_Writing]] = []
        while waiting or places:
            if not waiting:
                waiting.append(rows_of(places.popleft()))
            if (groups or decoder.rows) and not decoder.has_room([*groups, waiting[0]], max_tokens):
                break
            groups.append(waiting.popleft())
        return groups

    with _decoder(engine) as decoder:
        fullest = 0
        while decoder.rows or waiting or places:
            if reason := must_stop():
                raise Interrupted(reason)
            groups = next_groups(decoder) if len(decoder.rows) <= (1 - _REFILL_AFTER) * fullest or fullest < 2 else []
            with _model_code():
                if groups:
                    rows, sizes = [row for group in groups for row in group], [len(group) for group in groups]
                    logits = decoder.admit(groups)[np.repeat(np.arange(len(groups)), sizes)]
                    # A decoder learns what a token costs from its first prompt, and may then take more at once.
                    fullest = len(decoder.rows) if fullest else 1
                else:
                    rows, logits = list(decoder.rows), decoder.step()  # type: ignore[arg-type]
            if pictures := engine.scorer.pictures:  # no answer could be scored with a picture's token in it
                logits[:, pictures.processor.token : pictures.processor.token + 1] = -torch.inf
            revised = _extend(rows, logits, filters, guide)
            ended = [row for row in rows if row.draft.tokens[-1] in stops or len(row.draft.tokens) >= row.draft.room]
            restarted = [row for row in revised if not decoder.rewinds and row not in ended]
            decoder.drop([*ended, *restarted])
            waiting.extendleft([_restart(row, requests[row.draft.request].prompt)] for row in restarted)
            for row in ended:
                deliver(row.draft)


def generate(
    engine: Engine,
    prompts: Sequence[Example],
    limit: int,
    stops: Collection[int],
    seed: int,
    must_stop: Callable[[], object] = lambda: None,
    advance: Callable[[], object] = lambda: None,
) -> list[list[int]]:
    """One answer to each prompt at temperature 1, with the token that ended it."""
    drafts: list[Draft] = []

    def deliver(draft: Draft) -> None:
        drafts.append(draft)
        advance()

    requests = [Request(prompt) for prompt in prompts]
    sample(engine, requests, deliver, max_tokens=limit, stops=stops, seed=seed, must_stop=must_stop)
    return [draft.tokens for draft in sorted(drafts, key=lambda draft: draft.request)]


def _seed(prompt: Tokens, number: int, seed: int) -> int:
    first = prompt_key(prompt) ^ seed
    return xxhash.xxh3_64_intdigest(f"{first} {number}".encode()) if number else first


def _extend(rows: list[_Writing], logits: Tensor, filters: Filters, guide: Guide | None) -> list[_Writing]:
    """Give each row its next token. Return the rows that the guide has cut back."""
    if bool(logits.amax(1).isfinite().logical_not().any()):
        raise GenerationError("The model cannot generate: its logits are not finite.")
    for row, token in zip(rows, choose_tokens(logits, [row.draft.stream for row in rows], filters), strict=True):
        row.draft.tokens.append(token)
    revised = []
    if guide is not None:
        logps, tokens = logits.float().log_softmax(1).topk(min(guide.candidates, logits.shape[1]))
        for row, *best in zip(rows, tokens.tolist(), logps.tolist(), strict=True):
            draft, length = row.draft, len(row.draft.tokens)
            draft.candidates.append(Candidates(*best))
            while (revision := guide.revise(draft)) is not None:
                draft.tokens[revision[0] :] = [revision[1]]
                del draft.candidates[len(draft.tokens) :]
            revised += [row] * (len(draft.tokens) < length)
    for row in rows:
        row.tokens = row.draft.tokens[row.kept :]
    return revised


def _restart(row: _Writing, example: Example) -> _Writing:
    """For a decoder that cannot go back: what is left of the answer joins the prompt."""
    prompt = np.concatenate([example.prompt, row.draft.tokens], dtype=np.int32)
    return _Writing(replace(example, prompt=prompt), draft=row.draft, kept=len(row.draft.tokens))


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
        cause = f"{type(error).__name__}: {first_line(error).rstrip('.')}"
        raise GenerationError(
            f"The model cannot generate: {cause}. In a run, eval.samples=0 turns sampling off."
        ) from error

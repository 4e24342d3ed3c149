"""The in-process sampler. An answer depends on its prompt, its number and the seed, and never on its batch."""

from __future__ import annotations

import sys
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, wait
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, cast

import numpy as np
import torch
import xxhash
from torch import Tensor

from preftune.core.console import log
from preftune.core.errors import Interrupted, RunError, first_line
from preftune.core.types import Example, Filters, prompt_key
from preftune.core.user_code import described
from preftune.data.io.values import common_prefix_length
from preftune.models.architecture import unwrapped
from preftune.models.precision import autocast
from preftune.models.private.torch import without_fsdp_hooks
from preftune.sampling.choosing import choose_tokens
from preftune.sampling.config import SampleConfig
from preftune.sampling.decoding import Decoder, DecoderRow
from preftune.sampling.decoding.batched import CachedDecoder, UncachedDecoder, keeps_a_cache
from preftune.sampling.decoding.check import decodes_as_it_scores
from preftune.sampling.decoding.continuous import ContinuousDecoder
from preftune.sampling.episodes.episode import Episode
from preftune.sampling.stop_texts import StopTexts
from preftune.scoring.engine import Engine
from preftune.scoring.kernels.cpu.matmul import reordered_weights
from preftune.scoring.kernels.experts import experts_cast_once
from preftune.scoring.memory import is_out_of_memory

# New prompts wait until this share of the rows has left, since each admission is a pass of its own.
_REFILL_AFTER = 0.25
_EPISODES_AHEAD = 64
# A quick tool is waited for, so that batches, and with them their rounding, are the same each time.
_GRACE_SECONDS, _POLL_SECONDS = 0.05, 0.2


class GenerationError(RunError):
    """Raised when the model's own code fails to generate."""


class Candidates(NamedTuple):
    """The likeliest tokens at one position, the best first, before temperature and filters."""

    tokens: list[int]
    logps: list[float]


@dataclass(eq=False)
class Generation:
    """One answer while it is being written."""

    request: int  # its index among the requests
    number: int
    token_budget: int
    stream: np.random.Generator
    tokens: list[int] = field(default_factory=list)  # with the one that ended it
    candidates: list[Candidates] = field(default_factory=list)  # for each token, where a guide asks for them
    entropy: float = 0.0  # summed over the tokens
    episode: Episode | None = None  # then `tokens` and `token_budget` are those of the turn that is being written

    def is_over(self, stops: Collection[int], stop_texts: StopTexts) -> bool:
        """Return whether the answer has reached a stop token, a stop text or its token limit."""
        return self.tokens[-1] in stops or len(self.tokens) >= self.token_budget or stop_texts.reached(self.tokens)


class Guide(NamedTuple):
    """Sees a generation after each token, and may rewind it to an earlier index with another token."""

    revise: Callable[[Generation], tuple[int, int] | None]  # asked again after each revision
    candidates: int = 20


@dataclass(eq=False)
class _Decoding(DecoderRow):
    generation: Generation = field(kw_only=True)
    kept: int = 0  # the generation's tokens that count as prompt here, after a restart
    lead: list[int] = field(default_factory=list)  # what an episode's context has after the prompt


@torch.no_grad()
def generate(
    engine: Engine,
    requests: Sequence[tuple[Example, Sequence[int]]],
    deliver: Callable[[Generation], object],
    settings: SampleConfig,
    stops: Collection[int],
    guide: Guide | None = None,
    must_stop: Callable[[], object] = lambda: None,
    play: Callable[[int], Episode] | None = None,
    stop_texts: StopTexts = StopTexts(),  # noqa: B008
    until: Callable[[Generation], bool] | None = None,
    begun: Mapping[tuple[int, int], Generation] | None = None,
) -> None:
    """Sample answers to requests, each a prompt and the numbers of its answers. A sharded engine must be gathered.

    `deliver` gets each answer as it ends, under autocast. With `play`, which begins an episode for a request's index,
    each answer is an episode. `until` sees an answer after each token, and cuts it off there by returning True.
    `begun` has answers that a lower limit cut off, by request and number. They go on from where they stopped.
    """
    model = engine.scorer
    with without_fsdp_hooks(model), experts_cast_once(model), _decoder(engine) as decoder, reordered_weights():
        scheduler = _Scheduler(engine, decoder, requests, settings, play, begun or {})
        while scheduler.has_work:
            if reason := must_stop():
                raise Interrupted(reason)
            ended = scheduler.resume()
            if found := scheduler.next_logits():
                rows, logits = found
                if images := engine.scorer.images:  # no answer could be scored with an image's token in it
                    logits[:, images.processor.token : images.processor.token + 1] = -torch.inf
                revised = _extend(rows, logits, settings.filters, guide)
                for generation in (row.generation for row in rows if until and until(row.generation)):
                    generation.token_budget = len(generation.tokens)
                ended += scheduler.retire(rows, revised, stops, stop_texts)
            for generation in ended:
                deliver(generation)


class _Scheduler:
    """Decides which answers are in the decoder, which wait to enter it, and which wait for their environments."""

    def __init__(
        self,
        engine: Engine,
        decoder: Decoder,
        requests: Sequence[tuple[Example, Sequence[int]]],
        settings: SampleConfig,
        play: Callable[[int], Episode] | None,
        cut_off: Mapping[tuple[int, int], Generation],
    ) -> None:
        self._cut_off = cut_off
        self._engine, self._decoder, self._requests, self._settings = engine, decoder, requests, settings
        self._play, self._peak_rows, self._most_rows = play, 0, sys.maxsize
        if not play:  # an episode's context is known only once its environment has started
            decoder.expect([example for example, _ in requests])
        self._expects_contexts = bool(play)
        # The longest first: neighbours then need little padding, and a lack of memory shows at once.
        self._places = deque(sorted(range(len(requests)), key=lambda index: decoder.prefixes.order(requests[index][0])))
        self._begun: deque[list[Generation]] = deque()  # by request. Their environments start side by side
        self._waiting: deque[list[_Decoding]] = deque()
        self._paused: list[_Decoding] = []
        self._deadline = 0.0

    @property
    def has_work(self) -> bool:
        return bool(self._decoder.rows or self._places or self._begun or self._waiting or self._paused)

    def next_logits(self) -> tuple[list[_Decoding], Tensor] | None:
        """Run one pass of the model, and return the rows that now choose a token, with their logits."""
        decoder, peak = self._decoder, self._peak_rows
        groups = self._next_groups() if len(decoder.rows) <= (1 - _REFILL_AFTER) * peak or peak < 2 else []
        if not groups:
            self._set_aside_overflow()
        rows: list[Any] = [row for group in groups for row in group] or list(decoder.rows)
        choosing = [n for n, row in enumerate(rows) if not (row.tokens if groups else row in self._paused)]
        if not groups and not choosing:
            pending = [row.generation.episode.waiting for row in self._paused if row.generation.episode]
            wait(list(filter(None, pending)), _POLL_SECONDS, FIRST_COMPLETED)
            return None
        held: list[Any] = decoder.rows + (rows if groups else [])
        with _model_code():
            try:
                if groups:
                    logits = decoder.admit(groups)[np.repeat(np.arange(len(groups)), list(map(len, groups)))]
                    # A decoder learns what a token costs from its first prompt, and may then take more at once.
                    self._peak_rows = len(decoder.rows) if peak else 1
                else:
                    logits = decoder.step()
            except (RuntimeError, MemoryError) as error:
                if len(held) < 2 or not is_out_of_memory(error):
                    raise
                self._start_again(held)
                return None
        if len(choosing) < len(rows):
            rows, logits = [rows[n] for n in choosing], logits[choosing]
        return (rows, logits) if rows else None

    def _set_aside_overflow(self) -> None:
        """Take rows out of a full cache. They join again before any new prompt, and their tokens are fed anew."""
        while rows := cast(list[_Decoding], self._decoder.overflow()):
            self._decoder.drop(rows)
            prompt = replace(rows[0].prompt)  # a copy, since other rows may still follow the one that is held
            if writing := [replace(row, prompt=prompt, fed=0) for row in rows if row not in self._paused]:
                self._waiting.appendleft(writing)

    def _start_again(self, rows: list[_Decoding]) -> None:
        """Go on with half as many rows at a time, after memory ran out. No answer loses a token."""
        self._most_rows, self._peak_rows = len(rows) // 2, 0
        log.warning(f"Out of memory while sampling. Going on with {self._most_rows} answers at a time.")
        self._decoder.clear()
        self._waiting.extendleft(self._restarted(row) for row in rows if row not in self._paused)

    def retire(
        self, rows: list[_Decoding], revised: list[_Decoding], stops: Collection[int], stop_texts: StopTexts
    ) -> list[Generation]:
        """Return the answers that have ended. An episode's turn goes to its environment."""
        decoder = self._decoder
        ended = [row for row in rows if row.generation.is_over(stops, stop_texts)]
        restarted = [
            row
            for row in rows
            if row not in ended and ((row in revised and (row.kept or not decoder.rewinds)) or self._switches(row))
        ]
        stays = self._play and decoder.extends and not self._engine.scorer.rope
        decoder.drop([*restarted, *([] if stays else ended)])
        self._waiting.extendleft(map(self._restarted, restarted))
        if not self._play:
            return [row.generation for row in ended]
        for row in ended:
            assert row.generation.episode is not None
            row.generation.episode.say(row.generation.tokens)
            self._deadline = time.monotonic() + _GRACE_SECONDS
        self._paused += ended
        return []

    def resume(self) -> list[Generation]:
        """Continue the episodes whose environments have answered, and return those that have ended."""
        ended = []
        for row in list(self._paused):
            generation, episode, is_held = row.generation, row.generation.episode, row in self._decoder.rows
            assert episode is not None
            if not episode.settle(self._deadline):
                continue
            self._paused.remove(row)
            generation.tokens, generation.token_budget, row.kept = [], episode.token_budget, 0
            if episode.sample is not None:
                self._decoder.drop([row] if is_held else [])
                ended.append(generation)
            elif is_held:
                cached = row.prompt.prompt[: row.shared].tolist() + row.tokens[: row.fed]
                kept = common_prefix_length(cached, episode.context[:-1])
                row.skipped += max(row.shared - kept, 0)
                row.fed = kept - row.shared
                row.lead = episode.context[row.shared :]
                row.tokens = list(row.lead)
            else:
                self._waiting.append(self._restarted(row))
        return ended

    def _next_groups(self) -> list[list[_Decoding]]:
        decoder, waiting, groups = self._decoder, self._waiting, list[list[_Decoding]]()
        while waiting or self._begun or self._places:
            if not waiting:
                waiting += self._groups_of_next_request()
            free_rows = self._most_rows - len(decoder.rows) - sum(map(len, groups))
            if free_rows < 1:
                break
            if len(waiting[0]) > free_rows:
                whole = waiting.popleft()
                waiting.extendleft(map(self._restarted, whole))
            beside = decoder.rows[0] if decoder.rows else groups[0][0] if groups else None
            if beside and not (
                self._encoding(beside) == self._encoding(waiting[0][0])
                and decoder.can_admit([*groups, waiting[0]], self._settings.max_tokens)
            ):
                break
            groups.append(waiting.popleft())
        return groups

    def _groups_of_next_request(self) -> list[list[_Decoding]]:
        while self._places and sum(map(len, self._begun)) < (_EPISODES_AHEAD if self._play else 1):
            self._begun.append(self._begin(self._places.popleft()))
        if self._expects_contexts:
            self._expect_contexts()
        generations = self._begun.popleft()
        example = self._requests[generations[0].request][0]
        contexts = []
        for generation in generations:
            if episode := generation.episode:
                episode.settle()
                generation.token_budget = episode.token_budget
                contexts.append(episode.context)
        if not contexts:
            own = replace(example)  # a copy, since decoders tell prompts apart by identity
            rows = [_Decoding(own, generation=generation) for generation in generations]
            fresh = [row for row in rows if not row.generation.tokens]
            return [*filter(None, [fresh]), *(self._restarted(row) for row in rows if row.generation.tokens)]
        shared = min(common_prefix_length(contexts[0], context) for context in contexts)
        joins = shared and self._decoder.extends and not self._engine.scorer.rope
        groups: dict[tuple[int, ...], list[_Decoding]] = {}
        for generation, context in zip(generations, contexts, strict=True):
            group = groups.setdefault(ids := tuple(context[:shared] if joins else context), [])
            prompt = group[0].prompt if group else replace(example, prompt=np.array(ids, np.int32))
            group.append(_Decoding(prompt, context[len(ids) :], generation=generation, lead=context[len(ids) :]))
        return list(groups.values())

    def _expect_contexts(self) -> None:
        """Tell the decoder how the first episodes begin, which shows the system prompt and tools that all share."""
        self._expects_contexts, contexts = False, []
        for first, *_ in self._begun:
            assert first.episode is not None
            first.episode.settle()
            contexts.append(replace(self._requests[first.request][0], prompt=np.array(first.episode.context, np.int32)))
        self._decoder.expect(contexts)

    def _begin(self, index: int) -> list[Generation]:
        (example, numbers), context = self._requests[index], self._engine.spec.source.context
        token_budget = min(self._settings.max_tokens, (context or 2**62) - len(example.prompt))
        generations = []
        for number in numbers:
            if (earlier := self._cut_off.get((index, number))) and len(earlier.tokens) < token_budget:
                generations.append(replace(deepcopy(earlier), request=index, token_budget=token_budget))
                continue
            episode = self._play(index) if self._play else None
            seed = _seed(episode.key if episode else prompt_key(example.prompt), number, self._settings.seed)
            generations.append(
                Generation(index, number, token_budget, np.random.default_rng(seed % 2**64), episode=episode)
            )
        return generations

    def _restarted(self, row: _Decoding) -> list[_Decoding]:
        """Return a new row whose prompt holds all of the answer so far, for when its cache is lost."""
        generation, example = row.generation, self._requests[row.generation.request][0]
        before = generation.episode.context if generation.episode else example.prompt.tolist()
        example = replace(example, prompt=np.array(before + generation.tokens, np.int32))
        return [_Decoding(example, generation=generation, kept=len(generation.tokens))]

    def _encoding(self, row: DecoderRow) -> int:
        """Return which position encoding a row needs. With LongRoPE, that depends on its length."""
        rope = self._engine.scorer.rope
        return rope.length_for(len(row.prompt.prompt)) if rope else 0

    def _switches(self, row: DecoderRow) -> bool:
        rope = self._engine.scorer.rope
        return bool(rope) and rope.length_for(len(row.prompt.prompt) + len(row.tokens)) != self._encoding(row)


def _seed(key: int, number: int, seed: int) -> int:
    first = key >> 1 ^ seed
    return xxhash.xxh3_64_intdigest(f"{first} {number}".encode()) if number else first


def _extend(rows: list[_Decoding], logits: Tensor, filters: Filters, guide: Guide | None) -> list[_Decoding]:
    """Give each row its next token. Return the rows that the guide has cut back."""
    if bool(logits.amax(1).isfinite().logical_not().any()):
        raise GenerationError("The model cannot generate: its logits are not finite.")
    chosen = choose_tokens(logits, [row.generation.stream for row in rows], filters)
    for row, token, entropy in zip(rows, *chosen, strict=True):
        row.tokens.append(token)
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
                row.tokens = row.lead + generation.tokens[row.kept :]
            revised += [row] if len(generation.tokens) < length else []
    return revised


@contextmanager
def _decoder(engine: Engine) -> Iterator[Decoder]:
    if engine.scorer.shares and not engine.scorer.scans.used and decodes_as_it_scores(engine):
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
        raise GenerationError(
            f"The model cannot generate: {described(error)}. In a run, eval.samples=0 turns sampling off."
        ) from error

"""Sampling that goes back at each banned pattern and takes another token. Each such turn becomes a row."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import torch

from preftune.core.types import Filters
from preftune.sampling.antislop.patterns import Match, Matcher
from preftune.sampling.antislop.words import APOSTROPHES, UNIT, Language, folded, is_word, units_of
from preftune.sampling.choosing import choose_tokens
from preftune.sampling.generation import Candidates, Generation
from preftune.sampling.stop_texts import StopTexts

_MIN_P = 0.01  # of the likeliest token that is left
_LEAD_TOKENS = 4  # decoded before a token, since its text can depend on them
_REGEX_REACH = 300  # characters. A longer match is found when the answer ends
_REGEXES_A_TOKEN = 50  # more than these are searched for less often
_STEM = 4  # letters


class Backtrack(NamedTuple):
    """A point at which the model began a banned pattern, with the token that was rejected and those offered instead."""

    pattern: int
    context: list[int]  # the answer's tokens before the rejected one
    rejected: int
    chosen: list[int]


@dataclass
class _Trail:
    """The text of one generation so far, and the points at which it was backtracked."""

    text: str = ""
    ends: list[int] = field(default_factory=list)  # of each token, in the text
    tried: dict[int, set[int]] = field(default_factory=dict)  # by index
    standing: set[tuple[int, int]] = field(default_factory=set)  # the start and pattern of matches with no way round
    turns: list[Backtrack] = field(default_factory=list)

    def cut(self, index: int) -> None:
        del self.ends[index:]
        self.text = self.text[: self.ends[-1] if self.ends else 0]
        self.tried = {at: tokens for at, tokens in self.tried.items() if at <= index}
        self.standing = {match for match in self.standing if match[0] < len(self.text)}


class Backtracker:
    """Watches answers as they are written, and rewinds one to take another token when it matches a pattern."""

    def __init__(
        self,
        matcher: Matcher,
        language: Language,
        tokenizer: Any,
        stops: Collection[int],
        filters: Filters,
        stop_texts: StopTexts = StopTexts(),  # noqa: B008
    ) -> None:
        self._matcher, self._language, self._tokenizer = matcher, language, tokenizer
        self._stops, self._filters, self._stop_texts = stops, filters, stop_texts
        self._never = {*stops, *(token for token, added in tokenizer.added_tokens_decoder.items() if added.special)}
        phrases = [pattern.text for pattern in matcher.patterns if pattern.kind == "phrase"]
        self._phrase_reach = 2 * max(map(len, phrases), default=0) + 2
        self._regex_every = 1 + len(matcher.regexes) // _REGEXES_A_TOKEN
        firsts = {next(filter(language.is_content, units), units[0]) for units in map(units_of, phrases)}
        starts = {word[:size] for word in firsts for size in range(1, len(word))}
        self._banned_starts = firsts | set(filter(language.is_content, starts))
        self._trails: dict[Generation, _Trail] = {}
        self._piece = cache(lambda token: folded(tokenizer.decode([token]).strip()))

    def revise(self, generation: Generation) -> tuple[int, int] | None:
        """Return the index to rewind a generation to and the token to use there, or None to let it go on."""
        trail = self._trails.setdefault(generation, _Trail())
        read = len(trail.text)
        self._read(trail, generation.tokens)
        if (
            len(trail.turns) >= generation.token_budget
        ):  # a pattern that nearly everything matches would never let it end
            return None
        for match in self._matches(trail, read, self.is_over(generation)):
            index = self._rejected_index(trail, match)
            rejected, tried = generation.tokens[index], trail.tried.setdefault(index, set())
            is_new = not tried
            tried.add(rejected)
            others = self._alternatives(generation.candidates[index], rejected, tried)
            if not others:
                trail.standing.add((match.start, match.pattern))
                continue
            if not is_new:  # an earlier turn here may have chosen what has now led to a match
                for turn in trail.turns:
                    if rejected in turn.chosen and turn.context == generation.tokens[:index]:
                        turn.chosen.remove(rejected)
            trail.turns.append(Backtrack(match.pattern, generation.tokens[:index], rejected, list(others)))
            trail.cut(index)
            logps = torch.tensor([list(others.values())])
            return index, list(others)[choose_tokens(logps, [generation.stream], self._filters)[0][0]]
        return None

    def is_over(self, generation: Generation) -> bool:
        """Return whether the generation has ended or reached its limit."""
        return generation.is_over(self._stops, self._stop_texts)

    def take_turns(self, generation: Generation) -> list[Backtrack]:
        """Return the points at which a finished generation was backtracked, and forget the generation."""
        return self._trails.pop(generation).turns

    def _read(self, trail: _Trail, tokens: Sequence[int]) -> None:
        """Decode the new tokens onto the trail. A character that spans several tokens belongs to the last of them."""
        for index in range(len(trail.ends), len(tokens)):
            first = index
            while first > max(index - _LEAD_TOKENS, 0) and trail.ends[first - 1] == self._start(trail, first - 1):
                first -= 1
            lead = max(first - _LEAD_TOKENS, 0)
            before, after = (self._tokenizer.decode(tokens[lead:stop]) for stop in (first, index + 1))
            if tokens[index] not in self._stops and not after.endswith("\ufffd"):
                trail.text += after[len(before) :]
            trail.ends.append(len(trail.text))

    @staticmethod
    def _start(trail: _Trail, index: int) -> int:
        return trail.ends[index - 1] if index else 0

    def _matches(self, trail: _Trail, read: int, is_over: bool) -> list[Match]:
        """Return the matches in the newly read text. One at the very end waits, since its word may go on."""
        text, matcher = trail.text, self._matcher
        if is_over:
            found = matcher.find(text)
        else:
            found = list(matcher.phrases_in(text, max(read - self._phrase_reach, 0)))
            if len(trail.ends) % self._regex_every == 0:
                found += matcher.regexes_in(text, max(read - _REGEX_REACH, 0))
            settled = len(text) - text.endswith(tuple(APOSTROPHES))
            found = sorted(match for match in found if match.end < settled)
        return [match for match in found if (match.start, match.pattern) not in trail.standing]

    def _rejected_index(self, trail: _Trail, match: Match) -> int:
        """Return the index of the token that begins a match's first uncommon word.

        Rejecting the "a" of "a testament" would teach the model to avoid every "a".
        """
        units = list(UNIT.finditer(trail.text, match.start, match.end))
        content = [unit for unit in units if self._language.is_content(folded(unit.group()))]
        index = bisect_right(trail.ends, (content or units)[0].start() if units else match.start)
        while index and trail.ends[index - 1] == self._start(trail, index - 1):  # the first of a character's bytes
            index -= 1
        return index

    def _alternatives(self, candidates: Candidates, rejected: int, tried: set[int]) -> dict[int, float]:
        """Return likely tokens, with log-probabilities, that neither begin a ban nor respell the rejected one."""
        word = self._piece(rejected)

        def suits(token: int) -> bool:
            piece = self._piece(token)
            if token in tried or token in self._never or piece in self._banned_starts or (word and piece == word):
                return False
            return not is_word(word) or (is_word(piece) and not (len(word) >= _STEM and piece.startswith(word)))

        left = {token: logp for token, logp in zip(*candidates, strict=True) if suits(token)}
        least = max(left.values(), default=0.0) + math.log(_MIN_P)
        return {token: logp for token, logp in left.items() if logp >= least}

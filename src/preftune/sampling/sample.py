"""One sampled answer. It needs no torch, so a report can read it."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Sample:
    tokens: list[int]  # with the one that ended it. From a server, those of the text, if there is a tokenizer
    text: str
    ended: bool
    filtered: bool = False  # whether a server's content filter stopped it
    entropy: float | None = None  # the mean over its tokens, where the sampler knows it
    logps: list[float] | None = None  # of its tokens, where a server computed them

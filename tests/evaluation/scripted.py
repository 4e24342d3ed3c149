"""Models whose answers a test writes out. A word is a token."""

import re
import zlib
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cache
from types import SimpleNamespace

import numpy as np

from preftune.core.types import Example
from preftune.data.prompts import Prompt
from preftune.evaluation.subject import Subject
from preftune.sampling.config import SampleConfig
from preftune.sampling.sample import Sample
from preftune.sampling.sampler import Sampler, Weights


def prompt_of(row):
    return Prompt(Example(np.zeros(1, np.int32), ()), zlib.crc32(repr(row).encode()), row, {})


@dataclass
class ScriptedSampler(Sampler):
    write: object = None  # from a prompt to a whole answer
    written: list = field(default_factory=list)  # each answer's tokens

    def __post_init__(self):
        pass

    def using(self, weights):
        return nullcontext()

    def sample(self, model, requests, deliver, advance):
        limit = self.settings.max_tokens
        for place, (prompt, numbers) in enumerate(requests):
            words = self.write(prompt).split(" ", limit)
            tokens = [*(zlib.crc32(word.encode()) >> 2 for word in words), 0][:limit]
            self.written.append(len(tokens))
            for number in numbers:
                deliver(place, number, Sample(tokens, " ".join(words[:limit]), len(words) < limit))


def scripted(write):
    tokenizer = SimpleNamespace(encode=lambda text, **_: text.split(" "))
    sampler = ScriptedSampler(SampleConfig(), tokenizer, {0}, write=write)
    return Subject(lambda: sampler, Weights(id(sampler)))


@cache
def filler(count):
    """So many words, none of which repeats."""
    return " ".join("".join(chr(97 + n // 26**at % 26) for at in range(3)) + "q" for n in range(count))


def text_matching(pattern):
    def written(parts):
        text = ""
        for kind, value in parts:
            if kind is re._parser.LITERAL:
                text += chr(value)
            elif kind in (re._parser.ANY, re._parser.IN):
                text += (
                    "x" if kind is re._parser.ANY or value == [(re._parser.CATEGORY, re._parser.CATEGORY_WORD)] else " "
                )
            elif kind in (re._parser.MAX_REPEAT, re._parser.MIN_REPEAT):
                text += " " if value[0] == 0 and value[2][0][0] is re._parser.ANY else written(value[2]) * value[0]
            elif kind is re._parser.BRANCH:
                text += written(value[1][0])
            elif kind in (re._parser.SUBPATTERN, re._parser.ASSERT):
                text += written(value[-1])
        return text

    return written(re._parser.parse(pattern))

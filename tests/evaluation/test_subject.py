"""Greedy answers that did not change need no decoding."""

import numpy as np
import tiny
import torch
from scored import engine_for

from preftune.core.types import Example
from preftune.data.prompts import Prompt
from preftune.evaluation.settings import Sampling
from preftune.evaluation.subject import Subject
from preftune.sampling import local
from preftune.sampling.config import SampleConfig
from preftune.sampling.sampler import Weights

PROMPTS = [Prompt(Example(np.arange(n, n + 5, dtype=np.int32), ()), n, {"prompt": ""}, {}) for n in range(40)]


def subject_of(noise):
    model, sampler = tiny.model(), local.LocalSampler(SampleConfig(), tiny.tokenizer(), {7})
    model.lm_head.weight.data += noise * torch.randn_like(model.lm_head.weight)
    return Subject(lambda: sampler, Weights.of(engine_for(model), noise))


def test_drafts_give_the_answers_of_decoding_and_only_changed_ones_are_decoded(monkeypatch):
    drafts, expected = (subject_of(noise).sample(PROMPTS, Sampling(6)) for noise in (0, 0.004))
    decoded, generate = [], local.generate
    monkeypatch.setattr(local, "generate", lambda *given: decoded.extend(given[1]) or generate(*given))
    assert subject_of(0.004).sample(PROMPTS, Sampling(6), drafts=drafts) == expected
    assert 0 < len(decoded) == sum(one != other for one, other in zip(drafts, expected, strict=True)) < 20


def test_an_answer_is_cut_off_where_its_reader_has_seen_enough():
    whole = subject_of(0).sample(PROMPTS, Sampling(6))
    cut = subject_of(0).sample(PROMPTS, Sampling(6, until=lambda prompt, answer: len(answer.tokens) > prompt.key % 5))
    assert [one.tokens for one in cut] == [one.tokens[: 1 + n % 5] for n, one in enumerate(whole)]

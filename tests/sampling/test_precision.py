"""Decoding in bf16, on a model whose keys and queries are as large as Qwen2.5's."""

import numpy as np
import pytest
import tiny
import torch
from sampling.test_generation import drafts_of
from sampling.test_graphs import NEEDS_GPU
from scored import engine_for

from preftune.core.types import Needs
from preftune.sampling.decoding import step
from preftune.sampling.generation import Guide

PROMPTS = [np.arange(3, 3 + length, dtype=np.int32) for length in (17, 30)]


def largest_error(engine):
    """The largest gap between a drawn token's log-probability in the decoder and in the scorer."""
    seen = {}
    drafts = drafts_of(
        engine, count=2, prompts=PROMPTS, stops=(), guide=Guide(lambda one: seen.update({one: None}), candidates=64)
    )
    gaps = []
    for one in seen:
        (scored,) = engine.score([tiny.example(PROMPTS[one.request], drafts[one.request, one.number])], Needs())
        decoded = [own.logps[own.tokens.index(token)] for token, own in zip(one.tokens, one.candidates, strict=True)]
        gaps.append((torch.tensor(decoded) - scored.token_logps).abs().max())
    return max(gaps)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=NEEDS_GPU)])
def test_large_keys_do_not_spoil_attention(device):
    assert largest_error(engine_for(tiny.with_large_keys(), dtype=torch.bfloat16, device=device)) < 0.1


def test_a_decoder_that_disagrees_with_the_scorer_is_not_used(monkeypatch, expect_fallback):
    expect_fallback("plain decoder")
    monkeypatch.setattr(step, "matmul_in_fp32", lambda left, right: (left @ right).float())
    assert largest_error(engine_for(tiny.with_large_keys(), dtype=torch.bfloat16)) < 0.1

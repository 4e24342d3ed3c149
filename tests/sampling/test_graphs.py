"""Decoding as a CUDA graph. On a CPU a traced graph stands in: it too repeats fixed operations on fixed memory."""

import logging

import numpy as np
import pytest
import tiny
import torch
from sampling.test_generation import PROMPTS, drafts_of
from scored import engine_for
from torch.fx.experimental.proxy_tensor import make_fx

from preftune.models.private.torch import InputsKept
from preftune.sampling.decoding import continuous, graphs
from preftune.sampling.generation import Guide

NEEDS_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")]
MANY = [*PROMPTS, *(np.arange(20, 24 + n, dtype=np.int32) for n in range(3))]


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=NEEDS_GPU)])
def device(request, monkeypatch):
    monkeypatch.setattr(continuous, "GRAPHED", {"cpu", "cuda"})
    if request.param == "cpu":
        monkeypatch.setattr(graphs, "capture", lambda work, _: make_fx(lambda: work())())
    return request.param


def both_ways(architecture, device, monkeypatch, times=1):
    engine = engine_for(tiny.model(architecture, head_dim=16), device=device)
    *_, found = (drafts_of(engine, prompts=MANY) for _ in range(times))
    monkeypatch.setattr(continuous, "GRAPHED", set())
    return found, drafts_of(engine, prompts=MANY)


@pytest.mark.parametrize(("architecture", "most_rows"), [("llama", 7), ("gemma2", 64)])
def test_replayed_steps_give_the_plain_answers_as_rows_come_and_go(architecture, most_rows, device, monkeypatch):
    capture, captures, replays = graphs.capture, [], []

    def counted(*given):
        captures.append(replay := capture(*given))
        return lambda: replays.append(1) or replay()

    monkeypatch.setattr(graphs, "capture", counted)
    monkeypatch.setattr(continuous, "_BLOCK_TOKENS", {"cpu": 4, "cuda": 4})
    monkeypatch.setattr(continuous, "MOST_ROWS", {"cpu": most_rows, "cuda": most_rows})
    found, expected = both_ways(architecture, device, monkeypatch)
    assert found == expected
    assert len({len(tokens) for tokens in found.values()}) > 2
    assert len(replays) > 2 * len(captures) > 2


def test_in_bf16_a_graph_outlives_autocasts_cache(device, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "preftune")
    engine = engine_for(tiny.model(head_dim=16), device=device, dtype=torch.bfloat16)

    def empty_the_cache(generation):
        torch.clear_autocast_cache()
        torch.full((2**12,), torch.nan, dtype=torch.bfloat16, device=device)

    expected = drafts_of(engine, count=1, stops=())
    assert drafts_of(engine, count=1, stops=(), guide=Guide(empty_the_cache)) == expected
    assert "without CUDA graphs" not in caplog.text


def test_a_capture_keeps_the_casts_that_it_reads_and_none_of_its_own_results():
    layer, inputs = torch.nn.Linear(4, 6, bias=False), torch.ones(2, 4)
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        layer(inputs)
        with InputsKept() as read:
            layer(inputs).relu().sum()
    assert {(x.dtype, x.numel()) for x in read.tensors} == {(torch.float32, 8), (torch.bfloat16, 24)}


def wrong(work, device):
    return lambda: work().flip(0)


def empty(work, device):
    logits = work()
    return lambda: logits


def too_large(work, device):
    raise torch.OutOfMemoryError("CUDA out of memory")


@pytest.mark.parametrize(
    ("capture", "said"), [(wrong, "their logits differ"), (empty, "their logits differ"), (too_large, "CUDA out of")]
)
def test_a_graph_that_fails_is_left_out_aloud_and_for_good(capture, said, device, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "preftune")
    monkeypatch.setattr(graphs, "capture", capture)
    found, expected = both_ways("llama", device, monkeypatch, times=2)
    assert found == expected
    assert caplog.text.count(f"Sampling without CUDA graphs, which is slower: {said}") == 1

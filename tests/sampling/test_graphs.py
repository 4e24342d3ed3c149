"""Decoding as a CUDA graph. On a CPU a traced graph stands in: it too repeats fixed operations on fixed memory."""

import logging

import numpy as np
import pytest
import tiny
import torch
from sampling.test_generation import PROMPTS, drafts_of
from scored import engine_for
from torch.fx.experimental.proxy_tensor import make_fx

from preftune.sampling.decoding import continuous, graphs

NEEDS_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")]
MANY = [*PROMPTS, *(np.arange(20, 24 + n, dtype=np.int32) for n in range(3))]


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=NEEDS_GPU)])
def device(request, monkeypatch):
    monkeypatch.setattr(continuous, "GRAPHED", {"cpu", "cuda"})
    if request.param == "cpu":
        monkeypatch.setattr(graphs, "capture", lambda work: make_fx(lambda: work())())
    return request.param


def both_ways(architecture, device, monkeypatch):
    engine = engine_for(tiny.model(architecture, head_dim=16), device=device)
    found = drafts_of(engine, prompts=MANY)
    monkeypatch.setattr(continuous, "GRAPHED", set())
    return found, drafts_of(engine, prompts=MANY)


@pytest.mark.parametrize(("architecture", "most_rows"), [("llama", 7), ("gemma2", 64)])
def test_replayed_steps_give_the_plain_answers_as_rows_come_and_go(architecture, most_rows, device, monkeypatch):
    capture, captures, replays = graphs.capture, [], []

    def counted(work):
        captures.append(replay := capture(work))
        return lambda: replays.append(1) or replay()

    monkeypatch.setattr(graphs, "capture", counted)
    monkeypatch.setattr(continuous, "_GRAPH_GROWTH", 8)
    monkeypatch.setattr(continuous, "_MOST_ROWS", {"cpu": most_rows, "cuda": most_rows})
    found, expected = both_ways(architecture, device, monkeypatch)
    assert found == expected
    assert len({len(tokens) for tokens in found.values()}) > 2
    assert len(replays) > 2 * len(captures) > 2


def wrong(work):
    return lambda: work().flip(0)


def failing(work):
    raise RuntimeError("operation not permitted when stream is capturing")


@pytest.mark.parametrize(("capture", "said"), [(wrong, "their logits differ"), (failing, "operation not permitted")])
def test_a_graph_that_fails_is_left_out_aloud(capture, said, device, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "preftune")
    monkeypatch.setattr(graphs, "capture", capture)
    found, expected = both_ways("llama", device, monkeypatch)
    assert found == expected
    assert caplog.text.count(f"Sampling without CUDA graphs, which is slower: {said}") == 1

"""Convolutions and scans over trees of any shape, and the check of a package's scan kernel."""

import copy
import functools
import itertools
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scored import BATCH, assert_same, engine_for, fast, plain
from transformers.models.qwen3_5 import modeling_qwen3_5

from preftune.scoring.kernels import choice, recurrent
from preftune.scoring.kernels.recurrent.pieces import levels_of_pieces
from preftune.scoring.tree import Tree

DELTA_RULE = "torch_chunk_gated_delta_rule"


@functools.cache
def model_and_engine(family):
    model = tiny.model(family)
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            weight.data.fill_(-3)  # states fade slowly, so that a wrong one shows far along
    return model, engine_for(copy.deepcopy(model))


def sequences(longest):
    return st.lists(st.integers(0, 1), min_size=1, max_size=longest)


@settings(max_examples=30)
@given(
    family=st.sampled_from(["lfm2", "qwen3_5_text", "bamba", "llama4"]),
    rows=st.lists(st.tuples(sequences(9), st.lists(sequences(8), min_size=1, max_size=3)), min_size=1, max_size=3),
    chunk=st.sampled_from([1, 3, 64]),
)
def test_random_trees(family, rows, chunk):
    batch = [tiny.example(prompt, *answers) for prompt, answers in rows] + BATCH[:1]
    model, engine = model_and_engine(family)
    engine.scorer.scans.chunk = chunk
    assert engine.scorer.path == "shared"
    assert_same(fast(engine, batch), plain(model, batch))


def test_many_forks_make_few_levels_and_little_repeated_work():
    comb = [tiny.example([0] * depth + [1], [0]).prompt for depth in range(1, 200)]
    levels = levels_of_pieces(Tree(comb), 64)
    assert len(levels) == 4
    assert sum(len(piece.indices) for level in levels for piece in level) <= 64 * len(comb) + 200


def end_to_end_kernel(fault):
    """What flash-linear-attention offers, one sequence at a time, as transformers would swap it in."""
    in_torch = recurrent._in_torch(getattr(modeling_qwen3_5, DELTA_RULE))

    @functools.wraps(in_torch)
    def kernel(*args, cu_seqlens=None, **kwargs):
        if cu_seqlens is None:
            return in_torch(*args, **kwargs)
        kernel.calls += 1
        start, results = kwargs.pop("initial_state"), []
        for number, (first, last) in enumerate(itertools.pairwise(cu_seqlens.tolist())):
            own = kwargs | {name: kwargs[name][:, first:last] for name in ("g", "beta")}
            state = None if start is None else start[number][None]
            state = state.detach() if fault and state is not None else state
            results.append(in_torch(*(x[:, first:last] for x in args), initial_state=state, **own))
        outputs, finals = zip(*results, strict=True)
        return torch.cat(outputs, 1), torch.cat(finals)

    kernel.calls = 0
    return kernel


@pytest.mark.parametrize("fault", [None, "no gradient for the starting state"])
def test_an_installed_kernel_is_checked_and_takes_a_level_in_one_call(fault, monkeypatch, expect_fallback):
    if fault:
        expect_fallback("plain kernel")
    model, kernel = model_and_engine("qwen3_5_text")[0], end_to_end_kernel(fault)
    monkeypatch.setattr(modeling_qwen3_5, DELTA_RULE, kernel)
    monkeypatch.setattr(choice, "FAST_SCANS", {"cpu"})
    monkeypatch.setattr(choice, "is_installed", lambda scan: True)
    engine = engine_for(copy.deepcopy(model))
    batch, kernel.calls = [*BATCH, tiny.example([7] * 70, [1, 2], [3] * 70, [4])], 0
    assert_same(fast(engine, batch), plain(model, batch))
    assert kernel.calls == (0 if fault else 2)


@pytest.mark.parametrize(
    ("family", "name", "case"),
    [
        ("qwen3_5_text", DELTA_RULE, "refusing"),
        ("qwen3_5_text", DELTA_RULE, "plain"),
        ("bamba", "mamba2_chunk_scan", ""),
    ],
)
def test_the_unshared_path_tries_a_kernels_backward_pass_too(family, name, case, monkeypatch, expect_fallback):
    model, calls = model_and_engine(family)[0], []
    expected, module = plain(model, BATCH), sys.modules[type(model).__module__]
    in_torch = recurrent._in_torch(getattr(module, name))

    def refuse(gradient):
        raise RuntimeError("not on Hopper with this Triton")

    @functools.wraps(in_torch)
    def kernel(*args, **kwargs):
        calls.append(result := in_torch(*args, **kwargs))
        if case == "refusing" and result[0].requires_grad:
            result[0].register_hook(refuse)
        return result

    if case == "refusing":
        expect_fallback("plain kernel")
    monkeypatch.setattr(module, name, kernel)
    monkeypatch.setattr(choice, "FAST_SCANS", {"cpu"})
    monkeypatch.setattr(choice, "is_installed", lambda scan: True)
    engine = engine_for(copy.deepcopy(model), share_prefixes=False, kernels="plain" if case == "plain" else "auto")
    calls.clear()
    assert_same(fast(engine, BATCH), expected)
    assert bool(calls) == (not case)


@pytest.mark.parametrize("family", ["qwen3_5", "nemotron_h", "gemma4", "llama4"])
def test_compiled_and_recomputed_blocks(family):
    model = tiny.model(family)
    expected = plain(model, BATCH)
    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend="eager"):
        engine = engine_for(model, compile=True, recompute=True)
        assert_same(fast(engine, BATCH), expected)
    assert engine.blocks.compiled


def test_a_kind_of_layer_that_we_do_not_know_never_shares(expect_fallback, caplog):
    expect_fallback("plain path")
    model = tiny.model()
    model.config.layer_types = ["indexed_attention"] * 2
    assert engine_for(model).scorer.path == "rows"
    assert "its indexed_attention layers" in caplog.text


def test_a_familys_functions_are_its_own_again_when_its_last_scorer_is_released():
    code = """
import tiny, scored
from transformers.models.qwen3_5 import modeling_qwen3_5 as family
before = dict(vars(family))
first, second = (scored.engine_for(tiny.model("qwen3_5_text")) for _ in range(2))
first.release()
scored.assert_same(scored.fast(second, scored.BATCH), scored.plain(tiny.model("qwen3_5_text"), scored.BATCH))
second.release()
assert all(vars(family)[name] is value for name, value in before.items())
"""
    subprocess.run([sys.executable, "-c", code], cwd=Path(tiny.__file__).parent, check=True)  # others stay unreleased

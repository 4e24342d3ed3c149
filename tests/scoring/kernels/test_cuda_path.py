"""The kernels that CUDA takes. Each test with a `device` runs on a GPU if there is one, and in any case on the CPU.

There, torch's unfused FlexAttention stands in for the Triton kernel. It reads the mask's rule and not its block
tables, so other tests hold those to the dense mask and run them through the CPU compiler's forward kernel.
"""

import copy
import shutil
from contextlib import contextmanager

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scored import BATCH, assert_same, engine_for, fast, nested_batch, plain
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters
from torch.nn.attention import flex_attention
from torch.overrides import TorchFunctionMode

from preftune.core.types import Needs, Totals
from preftune.models.config import LoraConfig
from preftune.objectives import build_objective
from preftune.scoring import head
from preftune.scoring.kernels import attention, choice, logits
from preftune.scoring.kernels.attention import check, flex
from preftune.scoring.kernels.attention.options import Window
from preftune.scoring.output import concatenate, make_scores
from preftune.scoring.packing import Budget
from preftune.scoring.tree import Tree

NEEDS_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")]
NEEDS_COMPILER = pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs g++ on a CPU")


@pytest.fixture(autouse=True)
def unchecked_kernels():
    """Some tests plant a faulty kernel."""
    check.attention_fault.cache_clear()
    yield
    check.attention_fault.cache_clear()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=NEEDS_GPU)])
def device(request, monkeypatch):
    torch.compiler.reset()
    if request.param == "cuda":
        yield "cuda:0"
        return
    monkeypatch.setitem(choice.FAST_ATTENTION, "cpu", "flex")
    monkeypatch.setattr(choice, "COMPILED_HEAD", {"cpu"})
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *_: None)  # it refuses backward on a CPU
    with torch.compiler.set_stance(force_backend=CompileCounterWithBackend("aot_eager")):
        yield "cpu"


def model_for_flex(architecture="llama", **settings):
    return tiny.model(architecture, head_dim=16, max_position_embeddings=1024, **settings)  # Triton's least width


def long_batch(prompt_length, seed=0):
    rng = np.random.default_rng(seed)
    prompt, *answers = (rng.integers(0, 60, size) for size in (prompt_length, 150, 40, 9))
    return [tiny.example(prompt, *answers), *BATCH]


def flex_engine(model, device, **settings):
    engine = engine_for(copy.deepcopy(model), 4096, device=device, **settings)
    assert engine.scorer.attention.kernel == "flex"
    assert engine.scorer.head.compiled == (model.config.model_type != "gemma2")  # its logits are capped
    return engine


def first_seen(depth, window):
    if window is None:
        return 0
    return depth // window.size * window.size if window.chunked else max(depth + 1 - window.size, 0)


def dense_mask(tree, window):
    """From each sequence's path alone."""
    mask = np.zeros((len(tree), len(tree)), bool)
    for path in tree.paths:
        for depth, place in enumerate(path):
            mask[place, path[first_seen(depth, window) : depth + 1]] = True
    return mask


@settings(max_examples=150)
@given(
    sequences=st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=24), min_size=1, max_size=6),
    window=st.none() | st.builds(Window, st.integers(1, 14), st.booleans()),
    carried_depths=st.lists(st.integers(0, 12), max_size=3),
)
def test_the_mask_and_its_block_tables_equal_the_dense_mask(sequences, window, carried_depths):
    whole, size = Tree([np.array(sequence) for sequence in sequences]), 4
    is_carried = np.zeros(len(whole), bool)
    for path, depth in zip(whole.paths, carried_depths, strict=False):
        is_carried[path[: min(depth, len(path) - 1)]] = True
    own, carried = np.flatnonzero(~is_carried), np.flatnonzero(is_carried)
    tree = whole.subtree(own, carried, []) if carried_depths else whole
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(flex, "BLOCK", size)
        firsts, starts, ends, *tables = flex.mask_tables(tree, window)
    before = len(ends) - len(firsts)
    expected = np.eye(len(firsts), len(ends), before, dtype=bool)
    expected[: len(own), before - len(carried) : before + len(own)] = dense_mask(whole, window)[own][
        :, [*carried, *own]
    ]
    q, k = np.indices(expected.shape)
    assert np.array_equal((firsts[q] <= k) & (starts[k] <= q) & (q < ends[k]), expected)

    def listed(counts, columns):
        blocks = np.zeros(columns.shape[2:], bool)
        for row, count in enumerate(counts[0, 0]):
            blocks[row, columns[0, 0, row, :count]] = True
        return blocks

    masked, full, masked_by_key, full_by_key = map(listed, tables[::2], tables[1::2])
    tiles = expected.reshape(len(masked), size, -1, size)
    assert np.array_equal(masked, masked_by_key.T)
    assert np.array_equal(full, full_by_key.T)
    assert np.array_equal(full, tiles.all((1, 3)))
    assert not (masked & full).any()
    assert not (tiles.any((1, 3)) & ~masked & ~full).any()
    if window is None and not len(carried):
        assert np.array_equal(masked | full, tiles.any((1, 3)))


def test_flex_attention_reads_a_carried_prefix(device):
    model, batch = model_for_flex("gemma2"), nested_batch(system=200)
    engine = flex_engine(model, device)
    engine.budget = Budget(20, 20)
    assert_same(fast(engine, batch), plain(model, batch), 1e-3)


@NEEDS_COMPILER
def test_the_fused_forward_kernels_on_a_cpu():
    torch.compiler.reset()
    torch.manual_seed(0)
    for prompt, window in ((300, None), (150, Window(200)), (3, Window(2)), (150, Window(100, chunked=True))):
        tree = Tree([np.repeat([0, 1], [prompt, 140]), np.repeat([0, 2], [prompt, 30]), np.full(50, 3)])
        query, key, value = (torch.randn(1, heads, len(tree), 16) for heads in (4, 2, 2))
        expected = torch.nn.functional.scaled_dot_product_attention(
            query, key, value, torch.from_numpy(dense_mask(tree, window)), scale=0.3, enable_gqa=True
        )
        for carried in (0, prompt + 10):
            part = tree.subtree(np.arange(carried, len(tree)), np.arange(carried), [])
            found = flex.attend_by_flex(
                query[:, :, carried:], key, value, part, attention.AttentionOptions(0.3, window)
            )
            torch.testing.assert_close(found, expected[:, :, carried:].transpose(1, 2), atol=1e-4, rtol=1e-4)
    assert logits.compiled_fault(48, 1000, torch.bfloat16, torch.device("cpu")) is None


@pytest.mark.parametrize(
    ("architecture", "settings"), [("llama", {"recompute": True}), ("gemma2", {}), ("gpt_oss", {})]
)
def test_loss_and_gradients_equal_the_plain_ones(device, architecture, settings, monkeypatch):
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 90 * len(tiny.VOCABULARY))
    monkeypatch.setattr(head, "CHUNK_LOGITS_ON_GPU", 90 * len(tiny.VOCABULARY))
    model = model_for_flex(architecture)  # grouped heads; a window and soft caps; sinks
    engine = flex_engine(model, device, **settings)
    assert_same(fast(engine, long_batch(200)), plain(model, long_batch(200)), 1e-3)


def test_bf16_with_an_adapter_is_close(device):
    engine = flex_engine(model_for_flex(), device, dtype=torch.bfloat16, lora=LoraConfig(rank=2, targets="v_proj"))
    for weight in engine.trainable().values():
        torch.nn.init.normal_(weight, std=0.1)
    with engine.scorer.own_attention() as model:
        expected = plain(copy.deepcopy(model).to("cpu", torch.float32), long_batch(50))
    assert_same(fast(engine, long_batch(50)), expected, 0.1)


def test_no_pack_compiles_the_kernels_again(device, monkeypatch):
    model, calls = model_for_flex(num_key_value_heads=1), []
    whole_blocks = [tiny.example([1], [2] * 256)]
    engine = flex_engine(model, device, dtype=torch.bfloat16)
    monkeypatch.setattr(attention, "attend_by_flex", lambda *given: calls.append(1) or flex.attend_by_flex(*given))
    fast(engine, long_batch(150))
    engine.score(long_batch(150), Needs())
    graphs = counters["stats"]["unique_graphs"]
    for batch in (BATCH, whole_blocks, long_batch(20, seed=1), long_batch(500, seed=2)):
        calls.clear()
        engine.score(batch, Needs())
        assert len(calls) == model.config.num_hidden_layers
        assert_same(fast(engine, batch), plain(model, batch), 0.15)
    assert 0 < graphs == counters["stats"]["unique_graphs"]


def halved_gradient(query, key, *rest):
    return attention.attend_by_segments(query, (key + key.detach()) / 2, *rest)


def no_compiler(*_):
    raise RuntimeError("there is no compiler")


@pytest.mark.parametrize(("kernel", "fault"), [(halved_gradient, "key gradient is off"), (no_compiler, "no compiler")])
def test_faulty_kernels_give_way_to_the_plain_ones_with_a_warning(
    device, kernel, fault, monkeypatch, caplog, expect_fallback
):
    expect_fallback("plain kernel")

    def skewed(*given):
        reads, grad_logits = logits.read_in_place(given[0].clone(), *given[1:])
        return reads, None if grad_logits is None else grad_logits * 0.9

    monkeypatch.setattr(attention, "attend_by_flex", kernel)
    monkeypatch.setattr(logits, "read_compiled", skewed)
    model = model_for_flex()
    engine = engine_for(copy.deepcopy(model), device=device)
    assert (engine.scorer.attention.kernel, engine.scorer.head.compiled) == ("sdpa", False)
    assert fault in caplog.text
    assert "compiled head cannot be used here: its gradient differs" in caplog.text
    assert_same(fast(engine, BATCH), plain(model, BATCH), 1e-3)


class NoReading(TorchFunctionMode):
    """On a CPU, refuses the calls for which a GPU's host would wait."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = getattr(function, "__name__", "")
        by_mask = name == "__getitem__" and getattr(args[1], "dtype", None) == torch.bool
        if by_mask or name in {"item", "tolist", "numpy", "cpu", "nonzero", "__bool__", "__int__", "__float__"}:
            raise RuntimeError(f"{name} is a synchronizing operation")
        return function(*args, **(kwargs or {}))


@contextmanager
def no_waiting(device):
    if device == "cpu":
        with NoReading():
            yield
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_the_host_waits_for_nothing_until_a_steps_packs_are_all_queued(device, monkeypatch):
    engine, objective = flex_engine(model_for_flex(), device, dtype=torch.bfloat16), build_objective()
    engine.budget = Budget(20, 20)
    batch = [tiny.example([first, 1, 2], [3] * first, [4, 5]) for first in (9, 14, 20)]
    references, pack_loss = engine.score(batch, Needs()), objective.begin(batch, None)

    def loss(pack, readout, totals):
        reference = concatenate([references[position] for position in pack.positions])
        return pack_loss(make_scores(pack.examples, pack.positions, readout, reference), totals)

    monkeypatch.setattr(Totals, "floats", lambda totals: totals)  # the one wait, after the last pack
    with no_waiting(device):
        totals = engine.backward(batch, Needs(), loss)
        with pytest.raises(RuntimeError, match="synchronizing"):
            totals.means()
    assert totals.means()["loss"] == pytest.approx(np.log(2), abs=1e-3)

"""Compiled blocks. torch's tracer and autograd run as on a GPU; only the last step, code generation, is left out."""

import copy

import numpy as np
import pytest
import tiny
import torch
from scored import BATCH, assert_same, engine_for, fast, nested_batch, plain
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters
from torch.nn.attention import flex_attention

from preftune.core.types import Needs
from preftune.models.config import LoraConfig
from preftune.scoring import compile_check
from preftune.scoring.kernels import choice
from preftune.scoring.packing import Budget

NEEDS_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")]


@pytest.fixture
def backend():
    torch.compiler.reset()
    counters.clear()
    with torch.compiler.set_stance(force_backend=(counting := CompileCounterWithBackend("aot_eager"))):
        yield counting


@pytest.fixture
def as_on_cuda(monkeypatch, backend):
    monkeypatch.setitem(choice.FAST_ATTENTION, "cpu", "flex")
    monkeypatch.setattr(choice, "attention_fault", lambda *_: None)  # test_cuda_path.py covers it
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *_: None)  # it refuses backward on a CPU
    return backend


def model_of(architecture, **settings):
    if architecture == "gemma3_text":
        settings |= {"num_hidden_layers": 3, "layer_types": ["sliding_attention"] * 2 + ["full_attention"]}
    if architecture == "qwen3_moe":
        settings |= {"num_hidden_layers": 3}  # so that a graph for each layer cannot pass
    return tiny.model(architecture, head_dim=16, max_position_embeddings=4096, **settings)


def batch_of(tokens, seed=0):
    """One tree of so many tokens, beside the usual small ones."""
    ids = np.random.default_rng(seed).integers(0, 60, tokens)
    return [tiny.example(*np.split(ids, [tokens // 2, 3 * tokens // 4])), *BATCH]


def has_flex(graph):
    return any(node.target is torch.ops.higher_order.flex_attention for node in graph.graph.nodes)


@pytest.mark.parametrize("architecture", ["llama", "qwen3", "gemma3_text", "qwen3_moe"])
def test_a_block_is_one_graph_for_twenty_pack_lengths(as_on_cuda, architecture):
    model = model_of(architecture, num_attention_heads=2, num_key_value_heads=1)
    engine = engine_for(copy.deepcopy(model), 4096, compile=True)
    graphs = len(as_on_cuda.graphs)
    assert {has_flex(graph) for graph in as_on_cuda.graphs} == {True}
    # One for each kind of layer. A model's very first call may take one more.
    assert graphs - (2 if architecture == "gemma3_text" else 1) in (0, 1)
    lengths = set()
    for blocks in range(2, 22):
        batch = batch_of(128 * blocks - 100, blocks)
        lengths |= {pack.tokens.numel() for pack in engine._packs(batch)}
        if blocks in (2, 3, 5):
            assert_same(fast(engine, batch), plain(model, batch))
        with torch.set_grad_enabled(blocks % 2 == 0):  # the unfused kernel is slow, so the rest take one pass each
            engine.scorer(next(engine._packs(batch)), Needs())
    assert len(lengths) == 20
    assert (len(as_on_cuda.graphs), dict(counters["graph_break"])) == (graphs, {})


@pytest.mark.parametrize(("architecture", "recompute"), [("llama", False), ("gemma3_text", True)])
def test_the_same_graph_serves_prefixes_and_the_packs_that_read_them(as_on_cuda, architecture, recompute):
    model = model_of(architecture, num_attention_heads=2, num_key_value_heads=1)
    engine = engine_for(copy.deepcopy(model), 20, compile=True, recompute=recompute)
    graphs, batch = len(as_on_cuda.graphs), nested_batch(system=300)
    assert_same(fast(engine, batch), plain(model, batch))
    assert max(pack.tree.carried_count for pack in engine._packs(batch)) > 300
    found = torch.cat([output.token_logps for output in engine.score(batch, Needs())])
    expected = [tiny.plain_token_logps(model, one.prompt, answer.tokens) for one in batch for answer in one.answers]
    torch.testing.assert_close(found, torch.cat(expected), atol=1e-4, rtol=1e-4)
    assert (len(as_on_cuda.graphs), dict(counters["graph_break"])) == (graphs, {})


def test_an_adapter_with_recomputation_in_bf16(as_on_cuda):
    settings = {"dtype": torch.bfloat16, "lora": LoraConfig(rank=2), "recompute": True}
    engine = engine_for(model_of("llama").bfloat16(), 4096, compile=True, **settings)
    for weight in engine.trainable().values():
        torch.nn.init.normal_(weight, std=0.1)
    graphs, found = len(as_on_cuda.graphs), fast(engine, batch_of(300))
    engine.release()
    assert_same(found, plain(engine.scorer.model.float(), batch_of(300)), 0.15)
    assert (len(as_on_cuda.graphs), dict(counters["graph_break"])) == (graphs, {})
    assert graphs in (1, 2)


def test_blocks_pass_bf16_to_each_other_beside_fp32_weights(as_on_cuda):
    model, seen = model_of("llama"), []
    engine = engine_for(copy.deepcopy(model), 4096, torch.bfloat16, compile=True)
    engine.scorer.model.model.norm.register_forward_pre_hook(lambda module, inputs: seen.append(inputs[0].dtype))
    assert_same(fast(engine, batch_of(300)), plain(model, batch_of(300)), 0.15)
    assert seen == [torch.bfloat16]


@pytest.mark.parametrize("architecture", ["llama", "gpt_oss"])
def test_on_a_cpu_attention_is_inside_the_graph_too(backend, architecture):
    model = model_of(architecture)
    engine = engine_for(copy.deepcopy(model), 4096, compile=True)
    graphs = len(backend.graphs)
    for batch, tokens in ((BATCH, 4096), (batch_of(32), 4096), (batch_of(200), 4096), (nested_batch(), 20)):
        engine.budget = Budget(tokens, tokens)
        assert_same(fast(engine, batch), plain(model, batch))
    assert (len(backend.graphs), dict(counters["graph_break"])) == (graphs, {})
    assert graphs - (1 if architecture == "llama" else 2) in (0, 1)


def broken(graph, inputs):
    raise RuntimeError("there is no compiler")


def with_wrong_scores(graph, inputs):
    return lambda *arguments: [output.flip(-1) for output in graph(*arguments)]


def with_wrong_gradients(graph, inputs):
    return lambda *arguments: [2 * output - output.detach() for output in graph(*arguments)]


@pytest.mark.parametrize(
    ("compiler", "fault"),
    [(broken, "no compiler"), (with_wrong_scores, "scores are off"), (with_wrong_gradients, "gradient is off")],
)
def test_a_model_that_compiles_wrongly_or_not_at_all_goes_on_uncompiled(caplog, expect_fallback, compiler, fault):
    expect_fallback("uncompiled")
    torch.compiler.reset()
    model = tiny.model()
    with torch.compiler.set_stance(force_backend=compiler):
        engine = engine_for(copy.deepcopy(model), compile=True, recompute=True)
        assert_same(fast(engine, BATCH), plain(model, BATCH))
    assert not engine.blocks.compiled
    assert "LlamaForCausalLM cannot be compiled here" in caplog.text
    assert fault in caplog.text


def test_options_that_fail_give_way_to_the_next(backend, monkeypatch):
    monkeypatch.setitem(compile_check.OPTIONS, "cpu", [{"max_autotune": True}, {}])
    verdicts = iter(["wrong", None])
    monkeypatch.setattr(compile_check, "_difference", lambda *_: next(verdicts))
    assert engine_for(tiny.model(), compile=True).blocks.compiled
    assert list(verdicts) == []


def test_the_options_for_cuda_are_inductors():
    for options in compile_check.OPTIONS["cuda"]:
        with torch._inductor.config.patch(options):
            assert all(getattr(torch._inductor.config, key) == value for key, value in options.items())


@pytest.mark.parametrize("device", [pytest.param("cuda:0", marks=NEEDS_GPU)])
@pytest.mark.parametrize("architecture", ["llama", "qwen3", "gemma3_text", "qwen3_moe"])
def test_on_a_gpu_nothing_compiles_after_the_check(device, architecture):
    torch.compiler.reset()
    model = model_of(architecture)
    engine = engine_for(copy.deepcopy(model), 4096, torch.bfloat16, device=device, compile=True)
    assert (engine.blocks.compiled, engine.scorer.attention.in_graph) == (True, True)
    graphs = counters["stats"]["unique_graphs"]
    for blocks in range(2, 22):
        found = fast(engine, batch := batch_of(128 * blocks - 100, blocks))
        if blocks in (2, 5):
            assert_same(found, plain(model, batch), 0.2)
    engine.budget, batch = Budget(20, 20), nested_batch(system=1000)
    assert_same(fast(engine, batch), plain(model, batch), 0.2)
    assert counters["stats"]["unique_graphs"] == graphs

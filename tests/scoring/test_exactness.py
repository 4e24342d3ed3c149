"""The scorer against the plain computation, on loss and on every gradient."""

import copy
import functools
from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scored import BATCH, assert_same, engine_for, fast, plain

from preftune.core.errors import InputError
from preftune.core.types import Answer, Example, Needs
from preftune.models.config import LoraConfig
from preftune.scoring import head
from preftune.scoring.kernels.attention import blocks
from preftune.scoring.tree import Tree


@pytest.mark.parametrize("recompute", [False, True])
def test_the_plain_kernels(recompute):
    many_on_one_prompt = [tiny.example(range(20), [first, 1], [first + 1, 2]) for first in (30, 32, 34)]
    model = tiny.model()
    engine = engine_for(copy.deepcopy(model), recompute=recompute, kernels="plain")
    assert (engine.scorer.path, engine.scorer.attention.kernel) == ("shared", "sdpa")
    for batch in (BATCH, many_on_one_prompt):
        assert_same(fast(engine, batch), plain(model, batch))


@pytest.mark.parametrize(("scale", "path"), [(None, "shared"), (1.1, "forward")])
def test_a_misread_head_is_noticed_under_a_bf16_base(scale, path, expect_fallback):
    if path != "shared":
        expect_fallback("plain path")
    model = tiny.model(logit_scale=scale).bfloat16()  # a key that Llama ignores
    assert engine_for(model, dtype=torch.bfloat16, lora=LoraConfig(rank=2)).scorer.path == path


@functools.cache
def model_and_engine(architecture):
    model = tiny.model(architecture)
    return model, engine_for(copy.deepcopy(model))


def sequences(longest):
    # Few distinct tokens make prefixes, forks and duplicates common.
    return st.lists(st.integers(0, 2), min_size=1, max_size=longest)


@settings(max_examples=40)
@given(
    architecture=st.sampled_from(["llama", "mistral"]),
    rows=st.lists(st.tuples(sequences(6), st.lists(sequences(7), min_size=1, max_size=3)), min_size=1, max_size=5),
    tile_tokens=st.sampled_from([1, 5, 96]),
)
def test_random_trees(architecture, rows, tile_tokens):
    prompt, (first, *_) = rows[0]
    batch = [tiny.example(prompt, *answers) for prompt, answers in rows]
    batch.append(tiny.example(prompt, [*first, 1], first, first))
    model, engine = model_and_engine(architecture)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blocks, "TILE_TOKENS", tile_tokens)
        patch.setattr(blocks, "CAUSAL_TOKENS", tile_tokens + 1)
        assert_same(fast(engine, batch), plain(model, batch))


@pytest.mark.parametrize("pack_tokens", [1, 30, 1000])
@pytest.mark.parametrize("options", [{}, {"share_prefixes": False}, {"recompute": True}])
def test_pack_size_path_and_recomputation_change_nothing(pack_tokens, options):
    model = tiny.model(attention_dropout=0.5)
    expected = plain(model, BATCH)
    assert_same(fast(engine_for(model.train(), pack_tokens, **options), BATCH), expected)


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "gemma2"])
@pytest.mark.parametrize("frozen", [False, True])
def test_a_head_in_many_chunks_kept_or_recomputed(architecture, frozen, monkeypatch):
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 3 * len(tiny.VOCABULARY))
    monkeypatch.setitem(head.KEPT_CHUNKS, "cpu", 2)
    model = tiny.model(architecture)
    model.lm_head.requires_grad_(not frozen)
    expected = plain(model, BATCH)
    assert_same(fast(engine_for(model), BATCH), expected)


def test_unscored_tokens_inside_an_answer_are_fed_and_not_counted():
    scored = np.array([True, False, False, True, True])
    answers = Answer(np.arange(5, dtype=np.int32), scored=scored), Answer(np.arange(3, dtype=np.int32))
    batch = [Example(np.array([7, 8], np.int32), answers)]
    model, engine = model_and_engine("llama")
    assert_same(fast(engine, batch), plain(model, batch))


@pytest.mark.parametrize("targets", [None, ["all-linear", "lm_head", "embed_tokens"]])
def test_lora_also_on_head_and_embeddings(targets):
    engine = engine_for(tiny.model(tie_word_embeddings=True), lora=LoraConfig(rank=2, targets=targets))
    for weight in engine.trainable().values():
        torch.nn.init.normal_(weight, std=0.1)
    assert any("lm_head" in name for name in engine.trainable()) == bool(targets)
    with engine.scorer.own_attention() as model:
        expected = plain(model, BATCH)
    assert_same(fast(engine, BATCH), expected)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.1), (torch.float16, 0.01)])
def test_mixed_precision_is_close_and_keeps_fp32_weights(dtype, tolerance):
    model = tiny.model()
    expected = plain(model, BATCH)
    found = fast(engine_for(model, dtype=dtype), BATCH)
    assert_same(found, expected, tolerance)
    assert found[0] != pytest.approx(expected[0], rel=1e-7)
    assert {gradient.dtype for gradient in found[1].values()} == {torch.float32}


def test_compiled_blocks_are_exact_and_serve_every_pack_length():
    model = tiny.model()
    expected = plain(model, BATCH)
    graphs = []

    def counting(graph, inputs):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend=counting):
        engine = engine_for(model, compile=True)
        fast(engine, BATCH[:1])
        compiled = len(graphs)
        fast(engine, BATCH[2:])
        assert_same(fast(engine, BATCH), expected)
    assert 0 < compiled == len(graphs)


def test_logit_rows_squares_and_argmax():
    model, engine = model_and_engine("gemma2")
    for example, readout in zip(BATCH, engine.score(BATCH, Needs(log_sum_sq=True, logits=True)), strict=True):
        answer = example.answers[0].tokens
        ids = torch.tensor([[*example.prompt, *answer]])
        logits = model(ids).logits[0, len(example.prompt) - 1 : -1]
        torch.testing.assert_close(readout.logits[0], logits[0])
        torch.testing.assert_close(readout.log_sum_sq[: len(answer)], logits.softmax(-1).square().sum(-1).log())
        assert readout.token_correct[: len(answer)].tolist() == (logits.argmax(-1).numpy() == answer).tolist()


@pytest.mark.parametrize("fault", [None, "positions", "mask"])
def test_a_small_fault_in_the_tree_is_found_in_bf16(monkeypatch, expect_fallback, fault):
    """The model attends weakly, so a fault moves its scores little: by 0.08 for the positions."""
    build = Tree.__init__

    def faulty(tree, *arguments):
        build(tree, *arguments)
        if fault == "positions":
            tree.positions = np.arange(len(tree))
        if fault == "mask":
            tree.segments = [
                replace(one, path=one.path[min(one.start, 1) :]) if len(one.path) > one.stop - one.start else one
                for one in tree.segments
            ]

    monkeypatch.setattr(Tree, "__init__", faulty)
    model = tiny.model()
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.data *= 0.3
    if fault:
        expect_fallback("plain path")
    scorer = engine_for(model.bfloat16(), dtype=torch.bfloat16, lora=LoraConfig(rank=2)).scorer
    assert (scorer.shares, scorer.tolerance < 0.05) == (not fault, True)


def test_insisting_on_sharing_is_refused_where_it_would_be_wrong():
    with pytest.raises(InputError, match=r"cannot share prefixes.*share_prefixes=auto"):
        engine_for(tiny.model("bloom"), share_prefixes=True)


def test_a_leak_too_small_to_show_in_the_scores_is_still_found(expect_fallback):
    expect_fallback("plain path")
    model = tiny.model("lfm2")
    conv = model.model.layers[0].conv
    conv.out_proj.weight.data *= 1e-7
    conv.register_forward_pre_hook(
        lambda _, args, kwargs: ((kwargs["hidden_states"],), {}), with_kwargs=True
    )  # no tree
    assert engine_for(model).scorer.path == "rows"

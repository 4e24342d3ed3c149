"""Prefixes that are carried across packs, against the plain computation."""

import copy
import functools
import gc
import weakref
from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scored import assert_same, engine_for, fast, nested_batch, plain
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from preftune.core.types import Answer, Example, Needs
from preftune.models.config import LoraConfig
from preftune.scoring.kernels import attention
from preftune.scoring.kernels.attention import blocks, chunks
from preftune.scoring.memory import OutOfMemory, within_memory
from preftune.scoring.output import concatenate
from preftune.scoring.pack import fed_sequences
from preftune.scoring.packing import Budget
from preftune.scoring.prefix_cache import PrefixCache
from preftune.scoring.tree import Tree
from preftune.scoring.walk import most_held, plan_walk

NESTED = nested_batch()


def distinct(batch):
    return len(Tree([sequence for example in batch for sequence in fed_sequences(example)]))


def walk(batch, pack_tokens):
    return plan_walk(batch, range(len(batch)), pack_tokens)


def test_the_batch_has_nested_prefixes_longer_than_a_pack_and_scored_tokens_inside_them():
    groups = walk(NESTED, 8)
    assert max(group.tokens for group in groups if group.is_prefix) > 8
    assert most_held(groups)[1] >= 4
    scored = sum(answer.length for example in NESTED for answer in example.answers)
    assert sum(group.tokens for group in groups if not group.is_prefix) < scored - 2 * len(NESTED)


@pytest.mark.parametrize("pack_tokens", [1, 8, 25])
@pytest.mark.parametrize("options", [{}, {"recompute": True}, {"kernels": "plain"}])
def test_loss_and_gradient_are_the_plain_ones(pack_tokens, options):
    model = tiny.model()
    engine = engine_for(copy.deepcopy(model), pack_tokens, **options)
    assert_same(fast(engine, NESTED), plain(model, NESTED))
    assert distinct(NESTED) <= engine.tokens_computed <= 1.05 * distinct(NESTED)


# Sliding windows, soft caps, sinks, chunks, keys that later layers reuse, latent attention, and learnt positions.
@pytest.mark.parametrize("architecture", ["mistral", "gemma2", "gpt_oss", "llama4", "gemma4", "deepseek_v3", "gpt2"])
def test_each_kind_of_attention(architecture):
    model = tiny.model(architecture)
    engine = engine_for(copy.deepcopy(model), 8, recompute=True)
    assert engine.carries(NESTED)
    assert_same(fast(engine, NESTED), plain(model, NESTED))


@pytest.mark.parametrize("targets", [None, ["down_proj"]])  # with the second, the first layer's keys have no gradient
def test_lora(targets):
    engine = engine_for(tiny.model(), 8, lora=LoraConfig(rank=2, targets=targets))
    for weight in engine.trainable().values():
        torch.nn.init.normal_(weight, std=0.1)
    with engine.scorer.own_attention() as model:
        expected = plain(model, NESTED)
    assert_same(fast(engine, NESTED), expected)


def test_in_bf16_a_prefix_loses_no_gradient_however_many_packs_add_to_it():
    model, system = tiny.model(), list(range(30, 60))
    batch = [tiny.example([*system, a, b], [1, 2], [3, 4]) for a in range(20) for b in range(20)]
    expected = fast(engine_for(copy.deepcopy(model), 10**6), batch)
    assert_same(fast(engine_for(model, 1, torch.bfloat16), batch), expected, 0.03)


def test_scores_logits_and_states_without_gradient():
    needs = Needs(logits=True, log_sum_sq=True, states=True)
    found, expected = (concatenate(engine_for(tiny.model(), size).score(NESTED, needs)) for size in (1, 10**6))
    torch.testing.assert_close(tuple(found), tuple(expected), atol=1e-4, rtol=1e-4)


def test_a_turn_that_leaves_the_prompt_inside_the_prefix():
    rewritten = Answer(np.arange(8, dtype=np.int32), branches=((4, -20),))
    batch = [replace(example, answers=(rewritten,)) for example in NESTED[:3]] + NESTED
    assert_same(fast(engine_for(tiny.model(), 4), batch), fast(engine_for(tiny.model(), share_prefixes=False), batch))


def test_a_recurrent_layer_keeps_whole_examples_in_each_pack():
    model = tiny.model("lfm2")
    engine = engine_for(copy.deepcopy(model), 8)
    assert (engine.scorer.shares, engine.carries(NESTED)) == (True, False)
    assert_same(fast(engine, NESTED), plain(model, NESTED))


def test_a_model_that_runs_a_layer_twice_is_noticed(expect_fallback):
    expect_fallback("plain path")
    model = tiny.model()
    model.model.layers[1].self_attn = model.model.layers[0].self_attn
    model.config.use_cache = False
    engine = engine_for(copy.deepcopy(model), 8)
    assert (engine.scorer.shares, engine.carries(NESTED)) == (True, False)
    assert_same(fast(engine, NESTED), plain(model, NESTED))


@functools.cache
def model_and_engine(architecture):
    model = tiny.model(architecture)
    return model, engine_for(copy.deepcopy(model))


def batches(longest, most):
    tokens = st.lists(st.integers(0, 1), min_size=1, max_size=longest)  # two ids make prefixes and forks common
    rows = st.lists(st.tuples(tokens, st.lists(tokens, min_size=1, max_size=3)), min_size=1, max_size=most)
    return rows.map(lambda rows: [tiny.example(prompt, *answers) for prompt, answers in rows])


@settings(max_examples=40)
@given(architecture=st.sampled_from(["llama", "mistral"]), batch=batches(7, 6), pack_tokens=st.integers(1, 12))
def test_random_trees(architecture, batch, pack_tokens):
    model, engine = model_and_engine(architecture)
    engine.budget = Budget(pack_tokens, pack_tokens)
    batch = [*batch, tiny.example([0, 1], [1, 0, 1], [2])]  # so that the gradient is never zero
    assert_same(fast(engine, batch), plain(model, batch))


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch was built without oneDNN")
@settings(max_examples=30)
@given(
    batch=batches(7, 6),
    pack_tokens=st.sampled_from([4, 100]),
    tile_tokens=st.sampled_from([1, 5]),
    least_scores=st.sampled_from([0, 20]),
)
def test_attention_from_onednns_products(batch, pack_tokens, tile_tokens, least_scores):
    model, engine = model_and_engine("llama")
    engine.budget, batch = Budget(pack_tokens, pack_tokens), [*batch, tiny.example([0, 1], [1, 0, 1], [2])]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(attention, "suits_chunks", lambda *_: True)
        patch.setattr(blocks, "TILE_TOKENS", tile_tokens)
        patch.setattr(chunks, "CHUNK_TOKENS", tile_tokens + 1)
        patch.setattr(chunks, "LEAST_SCORES", least_scores)
        assert_same(fast(engine, batch), plain(model, batch))


@given(batch=batches(30, 12), pack_tokens=st.integers(1, 200))
def test_at_any_pack_size_each_example_runs_once_and_few_tokens_twice(batch, pack_tokens):
    groups = walk(batch, pack_tokens)
    assert sorted(position for group in groups for position in group.positions) == list(range(len(batch)))
    assert distinct(batch) <= sum(group.tokens for group in groups) <= 1.03 * distinct(batch)


def under_system_prompts(count, systems=1, system=10_000, question=200, answer=300):
    rng = np.random.default_rng(0)
    starts = rng.integers(0, 10**5, (systems, system))
    return [
        Example(
            np.concatenate([starts[index % systems], rng.integers(0, 10**5, question)]).astype(np.int32),
            tuple(Answer(tokens) for tokens in rng.integers(0, 10**5, (2, answer), np.int32)),
        )
        for index in range(count)
    ]


@pytest.mark.parametrize("systems", [1, 2])
def test_ten_thousand_shared_tokens_are_fed_once_and_one_path_and_one_pack_are_held(systems):
    batch = under_system_prompts(32, systems)
    groups = walk(batch, 8192)
    assert sum(group.tokens for group in groups) == distinct(batch)
    assert most_held(groups)[0] <= 10_000 + 8192
    assert len(groups) <= 6


def test_a_short_shared_start_is_not_worth_a_pass_of_its_own():
    assert not any(group.is_prefix for group in walk(under_system_prompts(32, system=25), 8192))


class PeakBytes(TorchDispatchMode):
    """The most bytes that tensors made within it hold at one time."""

    def __init__(self):
        super().__init__()
        self.sizes, self.now, self.peak = {}, 0, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        for storage in (x.untyped_storage() for x in tree_leaves(result) if isinstance(x, torch.Tensor)):
            if id(storage) not in self.sizes:
                self.sizes[id(storage)] = storage.nbytes()
                self.now += storage.nbytes()
                weakref.finalize(storage, self.free, id(storage))
        self.peak = max(self.peak, self.now)
        return result

    def free(self, key):
        self.now -= self.sizes.pop(key)


def test_ten_times_the_examples_under_one_prefix_take_no_more_memory():
    def peak(count, pack_tokens):
        rng = np.random.default_rng(0)
        batch = [
            tiny.example([*range(60), *range(60), *rng.integers(0, 60, 5)], *rng.integers(0, 60, (2, 8)))
            for _ in range(count)
        ]
        engine = engine_for(tiny.model(max_position_embeddings=256), pack_tokens)
        with PeakBytes() as memory:
            fast(engine, batch)
        return memory.peak

    few = peak(6, 60)
    assert peak(60, 60) < 1.1 * few < peak(60, 600)


def short_of_memory(engine, batch, most_tokens):
    """Take the gradient where no more than so many tokens' activations fit."""

    def work():
        if most_held(engine._own_groups(batch))[0] > most_tokens:
            raise MemoryError
        return fast(engine, batch)

    return within_memory(engine, batch, work)


def test_short_of_memory_the_packs_shrink_and_the_prefix_is_still_carried(expect_fallback):
    expect_fallback("smaller packs")
    batch = [tiny.example([*range(40), first], [1, 2, 3], [4, 5, 6]) for first in range(12)]
    engine = engine_for(tiny.model(), 64)
    assert_same(short_of_memory(engine, batch, 50), plain(tiny.model(), batch))
    assert engine.tokens_computed == distinct(batch)
    with pytest.raises(OutOfMemory, match="one example of 45 tokens"):
        short_of_memory(engine, batch, 44)


def test_where_the_shared_answers_do_not_fit_together_they_are_computed_again(expect_fallback):
    expect_fallback("smaller packs")
    answers = [[first] * 9 for first in range(5)]
    batch = [tiny.example([7, 8], one, other) for one in answers for other in answers if one < other]
    engine = engine_for(tiny.model(), 64)
    assert_same(short_of_memory(engine, batch, 20), plain(tiny.model(), batch))
    assert not engine.carries(batch)


def test_a_long_row_that_runs_out_of_memory_does_not_stop_prefixes_from_being_carried(expect_fallback):
    expect_fallback("smaller packs")
    engine, failures = engine_for(tiny.model(), 20), [MemoryError]
    batch = [tiny.example([first] * 28, [1, 2], [3, 4]) for first in (8, 9)]

    def work():
        if failures:
            raise failures.pop()

    within_memory(engine, batch, work)
    assert engine.carries(NESTED)


def test_a_failed_pass_leaves_no_prefix_in_memory():
    def live():
        gc.collect()
        return sum(type(one) is PrefixCache for one in gc.get_objects())

    def failing(pack, output, totals):
        raise MemoryError

    engine, before = engine_for(tiny.model(), 8, recompute=True), live()
    with pytest.raises(MemoryError):
        engine.backward(NESTED, Needs(), failing)
    assert live() == before

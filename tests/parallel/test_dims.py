"""Layouts that cannot work are refused from the config alone, and packs are dealt evenly."""

import re
from functools import partial

import numpy as np
import pytest
import tiny
import transformers
import yaml
from hypothesis import given
from hypothesis import strategies as st

import preftune
from preftune.core.errors import InputError
from preftune.core.section import parse_section
from preftune.models.config import LoraConfig, ModelConfig
from preftune.models.source import ModelSource
from preftune.parallel.balance import deal_packs, deal_walks
from preftune.parallel.config import ParallelConfig
from preftune.parallel.dims import ParallelDims, check_dims
from preftune.scoring.packing import Budget, PackGroup
from preftune.scoring.walk import plan_walk


def source(architecture="llama", share_prefixes="auto", **settings):
    """A config with no weights behind it."""
    values = tiny.COMMON | tiny.ARCHITECTURES[architecture] | settings
    config = transformers.AutoConfig.for_model(architecture, **values)
    return ModelSource(ModelConfig(share_prefixes=share_prefixes), config)


@pytest.mark.parametrize(
    ("layout", "processes", "model", "fault", "remedy"),
    [
        ({"tensor": 2}, 3, {}, r"tensor 2 takes 2 processes, but there are 3", {"shard": 3}),
        ({"shard": 2, "tensor": 2}, 8, {}, r"shard 2 x tensor 2 takes 4", {"shard": 4, "tensor": 2}),
        ({"expert": 4}, 2, {}, r"with expert 4 within shard\) takes 4 processes", {"shard": 2}),
        ({"tensor": 4}, 4, {}, r"tensor=4 must divide .* 2 key/value heads", {"shard": 2, "tensor": 2}),
        ({"context": 3}, 3, {}, r"context=3 must divide the 4 attention heads", {"shard": 3}),
        ({"context": 4, "tensor": 2}, 8, {}, r"the 2 attention heads", {"shard": 2, "tensor": 2, "context": 2}),
        ({"context": 2}, 2, {"architecture": "lfm2"}, r"conv layers of lfm2", {"shard": 2}),
        ({"tensor": 2, "sequence": True}, 2, {"share_prefixes": False}, r"share_prefixes=false", {"tensor": 2}),
        ({"tensor": 2}, 2, {"architecture": "gpt2"}, r"no tensor-parallel plan for gpt2", {"shard": 2}),
        ({"tensor": 2}, 2, {"architecture": "phi3"}, r"uses colwise_gather_output", {"shard": 2}),
        ({"pipeline": 2}, 2, {"architecture": "gpt2"}, r"no pipeline plan for gpt2", {"shard": 2}),
        ({"pipeline": 2, "virtual_stages": 2}, 2, {}, r"4 stages, but the model has 2 layers", {"pipeline": 2}),
        ({"expert": 2}, 2, {}, r"llama has no experts", {"shard": 2}),
        ({"expert": 3}, 3, {"architecture": "mixtral"}, r"expert=3 must divide the model's 4 experts", {"shard": 3}),
        ({"expert": 4}, 6, {"architecture": "mixtral"}, r"expert=4 must divide the 6", {"shard": 6, "expert": 2}),
        ({"expert": 2, "tensor": 2}, 4, {"architecture": "mixtral"}, r"no other split", {"shard": 4, "expert": 2}),
        ({}, 2, {"quantization_config": {"quant_method": "fp8"}}, r"quantised weights", {"replicate": 2}),
    ],
)
def test_a_refusal_names_a_layout_that_would_work(layout, processes, model, fault, remedy):
    with pytest.raises(InputError, match=fault) as refusal:
        check_dims(ParallelConfig(**layout), source(**model), LoraConfig(), processes)
    named = re.findall(r"parallel\.(\w+)=(\w+)", str(refusal.value).partition("would work")[2])
    assert {key: yaml.safe_load(value) for key, value in named} == remedy
    check_dims(ParallelConfig(**remedy), source(**model), LoraConfig(), processes)


def test_qlora_needs_whole_copies():
    lora = LoraConfig(rank=4, quantize="4bit")
    with pytest.raises(InputError, match=r"lora\.quantize.*parallel\.replicate=4"):
        check_dims(ParallelConfig(), source(), lora, 4)
    check_dims(ParallelConfig(replicate=4), source(), lora, 4)
    check_dims(ParallelConfig(), source(), lora, 1)


@pytest.mark.parametrize("layout", [{"tensor": 2}, {"offload": True}, {"expert": 2}])
def test_one_process_is_sent_to_torchrun_before_any_weight_is_read(layout, tmp_path):
    model = tiny.saved_model(tmp_path / "model")
    (tmp_path / "model" / "model.safetensors").write_bytes(b"not weights")
    with pytest.raises(InputError, match="torchrun --nproc-per-node 2"):
        preftune.train(model=model, data=tiny.pairs(4), out=tmp_path / "run", parallel=layout)


@pytest.mark.parametrize("values", [{"sequence": True}, {"virtual_stages": 2}])
def test_a_key_without_effect_is_an_error(values):
    with pytest.raises(InputError, match="has no effect without"):
        parse_section(ParallelConfig, values, "parallel")


def test_a_saved_config_serves_another_process_count():
    saved = yaml.safe_dump(ParallelConfig(tensor=2).model_dump(mode="json"))
    config = parse_section(ParallelConfig, yaml.safe_load(saved))
    assert [ParallelDims.of(config, processes).shard for processes in (2, 8)] == [1, 4]


def batch_of(lengths):
    return [tiny.example([index] * length, [1], [2]) for index, length in enumerate(lengths)]


@given(
    lengths=st.lists(st.integers(1, 60), min_size=1, max_size=20),
    ranks=st.integers(1, 5),
    multiple=st.integers(1, 3),
    share=st.booleans(),
)
def test_every_example_is_dealt_once_and_every_rank_gets_as_many_packs(lengths, ranks, multiple, share):
    hands = deal_packs(batch_of(lengths), Budget(50, 50), share=share, ranks=ranks, multiple=multiple)
    groups = [group for hand in hands for group in hand]
    assert sorted(position for group in groups for position in group.positions) == list(range(len(lengths)))
    assert [len(hand) for hand in hands] == [len(hands[0])] * ranks
    assert len(hands[0]) % multiple == 0
    assert all(group.tokens <= 50 or len(group.positions) == 1 for group in groups)


def test_ranks_are_balanced_by_tokens_and_not_by_examples():
    hands = deal_packs(batch_of([90, *[10] * 9]), Budget(1000, 1000), share=True, ranks=2)
    assert [[group.tokens for group in hand] for hand in hands] == [[90], [90]]


def calls_of(hand):
    """How many backward passes follow each forward pass."""
    return [sum(index + group.waits == turn for index, group in enumerate(hand)) for turn in range(len(hand))]


@given(seed=st.integers(0, 10**6), ranks=st.integers(2, 4), pack_tokens=st.integers(1, 30))
def test_sharded_ranks_go_forward_and_backward_together_and_prefixes_outlast_their_readers(seed, ranks, pack_tokens):
    rng = np.random.default_rng(seed)
    batch = [tiny.example(np.repeat([9, *rng.integers(0, 2, 4)], 20), [index, 1], [2]) for index in range(20)]
    slow = [[PackGroup(True, tokens=10**6)]] * ranks
    hands = deal_walks(batch, partial(plan_walk, batch, pack_tokens=pack_tokens, even=True), slow)
    assert sorted(position for hand in hands for group in hand for position in group.positions) == list(range(20))
    assert [calls_of(hand) for hand in hands] == [calls_of(hands[0])] * ranks
    assert sum(calls_of(hands[0])) == len(hands[0])
    for hand in hands:
        ends = {group.subtree: index + group.waits for index, group in enumerate(hand) if group.subtree}
        assert all(ends[prefix] >= end for reader, end in ends.items() for prefix, _ in reader.carried)


def test_each_rank_computes_a_long_prefix_once():
    batch = [tiny.example([*[9] * 1000, index], [1] * 50, [2] * 50) for index in range(16)]
    packed = deal_packs(batch, Budget(200, 200), share=True, ranks=2)
    hands = deal_walks(batch, partial(plan_walk, batch, pack_tokens=200), packed)
    assert [sum(group.tokens for group in hand) for hand in hands] == [1000 + 8 * 99] * 2


def test_sharded_ranks_seldom_wait_for_each_other_on_long_prompts():
    rng = np.random.default_rng(0)
    prompts = [rng.integers(0, 10**5, rng.integers(600, 1000)) for _ in range(24)]
    batch = [
        tiny.example(prompt, rng.integers(0, 10**5, rng.integers(20, 180))) for prompt in prompts for _ in range(8)
    ]
    packed = deal_packs(batch, Budget(819, 819), share=True, ranks=8)
    hands = deal_walks(batch, partial(plan_walk, batch, pack_tokens=819, even=True), packed)
    in_step = sum(max(group.tokens for group in turn) for turn in zip(*hands, strict=True))
    assert in_step < 1.25 * max(sum(group.tokens for group in hand) for hand in hands)

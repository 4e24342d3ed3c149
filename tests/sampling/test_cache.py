"""What the continuous decoder computes and holds: shared prefixes once, and answers as far as they are written."""

from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch
import torch.distributed as dist
from sampling.test_generation import CONTINUOUS, PROMPTS, by_whole_passes, drafts_of
from sampling.test_graphs import device  # noqa: F401
from scored import engine_for
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState
from torch.utils._python_dispatch import TorchDispatchMode

from preftune.core.types import Example, Needs
from preftune.data import DataConfig
from preftune.data.prompts import read_prompts
from preftune.evaluation import subject
from preftune.parallel.sharding import gathered
from preftune.sampling import generation
from preftune.sampling.config import SampleConfig
from preftune.sampling.decoding import batched, cache, continuous, graphs, step
from preftune.sampling.decoding.continuous import ContinuousDecoder
from preftune.sampling.decoding.prefixes import Prefixes
from preftune.sampling.local import LocalSampler
from preftune.sampling.sampler import Weights
from preftune.scoring.packing import Budget

RANDOM = np.random.default_rng(0)
SYSTEM, OTHER_SYSTEM = (RANDOM.integers(10, 40, length).astype(np.int32) for length in (70, 45))
QUESTIONS = [np.arange(first, first + length, dtype=np.int32) for first, length in enumerate((5, 1, 19, 3, 8, 5), 3)]
UNDER_ONE = [np.concatenate([SYSTEM, question]) for question in QUESTIONS]
ALONE = [PROMPTS[0], PROMPTS[1][::-1].copy()]
MIXED = [*UNDER_ONE[:3], *(np.concatenate([OTHER_SYSTEM, question]) for question in QUESTIONS[3:]), *ALONE]


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(continuous, "_BLOCK_TOKENS", {"cpu": 4, "cuda": 4})


@pytest.fixture
def steps(monkeypatch):
    """The rows and the tokens held after each step."""
    seen, real = [], ContinuousDecoder.step

    def watched(self):
        logits = real(self)
        seen.append((len(self.rows), self.tokens_held))
        return logits

    monkeypatch.setattr(ContinuousDecoder, "step", watched)
    return seen


def checked_engine(architecture="llama", **options):
    engine = engine_for(tiny.model(architecture, **options))
    drafts_of(engine, count=1, max_tokens=1)  # the first call checks the decoder, which feeds tokens too
    return engine


def count_fed(engine):
    fed = []
    engine.scorer.model.get_input_embeddings().register_forward_hook(lambda _, given, __: fed.append(given[0].numel()))
    return fed


def bytes_a_token(engine):
    config = engine.scorer.model.config
    return 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * 4


@pytest.mark.parametrize("architecture", CONTINUOUS)
def test_prompts_with_shared_prefixes_give_the_plain_answers(architecture, monkeypatch):
    monkeypatch.setattr(step, "_MOST_QUERIES", 7)
    engine = engine_for(tiny.model(architecture))
    expected = by_whole_passes(engine, monkeypatch, prompts=MIXED, count=2)
    assert drafts_of(engine, prompts=MIXED, count=2) == expected
    # Prompts join while others are half answered, and one takes more than a pass.
    monkeypatch.setitem(continuous.MOST_ROWS, "cpu", 5)
    engine.budget = Budget(11, 11)
    assert drafts_of(engine, prompts=MIXED, count=2) == expected


@pytest.mark.parametrize("most_rows", [2, 128])
def test_a_shared_prefix_is_computed_once_however_many_waves_there_are(most_rows, monkeypatch):
    monkeypatch.setitem(continuous.MOST_ROWS, "cpu", most_rows)
    engine = checked_engine()
    engine.budget, fed = Budget(16, 16), count_fed(engine)
    answers = drafts_of(engine, prompts=MIXED, count=2)
    distinct = len(SYSTEM) + len(OTHER_SYSTEM) + sum(map(len, [*QUESTIONS, *ALONE]))
    assert sum(fed) == distinct + sum(len(tokens) - 1 for tokens in answers.values())


def test_a_shared_prefix_is_held_once(steps):
    engine = checked_engine()
    steps.clear()
    drafts_of(engine, prompts=UNDER_ONE, count=2, stops=(), max_tokens=3)
    rows, held = max(steps)
    assert rows == 12
    assert held <= len(SYSTEM) + 6 * max(map(len, QUESTIONS)) + 20 * 4 < 6 * len(SYSTEM)


def test_the_prefixes_that_save_most_are_chosen():
    header, first, second = (RANDOM.integers(10, 40, length).astype(np.int32) for length in (40, 200, 300))
    first[0], second[0] = 1, 2
    prompts = [
        Example(np.concatenate([header, own, question]), ()) for own in (first, second) for question in QUESTIONS
    ]
    prompts += [Example(PROMPTS[0], ()), Example(np.concatenate([header, first, np.full(3000, 9, np.int32)]), ())]
    found = list(map(Prefixes(prompts).of, prompts))
    assert [prefix and len(prefix.prompt) for prefix in found] == [240] * 6 + [340] * 6 + [None] * 2
    assert len(set(found)) == 3


def test_the_cache_grows_with_the_tokens_written_and_not_with_the_limit(steps, monkeypatch):
    engine = checked_engine(max_position_embeddings=4096)
    # Nine answers at their limit would take 3,600 tokens.
    monkeypatch.setattr(cache, "CPU_CACHE_BYTES", 1400 * bytes_a_token(engine))
    monkeypatch.setattr(continuous, "_SCORE_BYTES", 0)
    steps.clear()
    longest = max(map(len, drafts_of(engine, max_tokens=400).values()))
    assert max(rows for rows, _ in steps) > 6
    assert max(held for _, held in steps) <= 3 * 11 + 1.5 * 9 * (longest + 4) < 1400


@pytest.mark.parametrize("prompts", [UNDER_ONE, PROMPTS[:1]], ids=["many prompts", "one prompt"])
@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
def test_when_the_cache_is_full_rows_wait_and_lose_nothing(architecture, prompts, steps, monkeypatch):
    engine, settings = checked_engine(architecture), {"prompts": prompts, "count": 4, "stops": (), "max_tokens": 40}
    expected, budget = drafts_of(engine, **settings), 300 if len(prompts) > 1 else 100
    monkeypatch.setattr(cache, "CPU_CACHE_BYTES", budget * bytes_a_token(engine))
    monkeypatch.setattr(continuous, "_SCORE_BYTES", 0)
    engine.budget, fed = Budget(24, 24), count_fed(engine)
    steps.clear()
    assert drafts_of(engine, **settings) == expected
    assert max(held for _, held in steps) <= budget < max(rows for rows, _ in steps) * 40
    assert max(size for size in fed if size != len(SYSTEM)) <= 24 + max(rows for rows, _ in steps)


def test_a_graph_is_seldom_captured_again_and_never_keeps_an_old_cache(device, monkeypatch):  # noqa: F811
    engine = engine_for(tiny.model(head_dim=16, num_hidden_layers=1, max_position_embeddings=512), device=device)
    settings = {"prompts": [*UNDER_ONE[:2], PROMPTS[0]], "count": 1, "stops": (), "max_tokens": 200}
    capture, resize, run, captures, holders = graphs.capture, cache.Store.resize, graphs.StepGraph.run, [], set()

    def resize_without_a_graph(store, *shape):
        assert shape == store.shape or not any(holder._replay for holder in holders)
        resize(store, *shape)

    monkeypatch.setattr(graphs, "capture", lambda *given: captures.append(1) or capture(*given))
    monkeypatch.setattr(graphs.StepGraph, "run", lambda graph, *given: holders.add(graph) or run(graph, *given))
    monkeypatch.setattr(cache.Store, "resize", resize_without_a_graph)
    found = drafts_of(engine, **settings)
    assert 0 < len(captures) <= 15  # while each answer takes 50 blocks
    holders.clear()
    monkeypatch.setattr(continuous, "GRAPHED", set())
    assert found == drafts_of(engine, **settings)


def test_a_gpus_budget_leaves_out_autocasts_copies_and_lets_hybrids_take_more_rows(monkeypatch):
    engine = engine_for(model := tiny.model("lfm2"), dtype=torch.bfloat16)
    copies, engine.device = 2 * sum(weight.numel() for weight in model.parameters()), torch.device("cuda")
    monkeypatch.setattr(cache, "available_memory", lambda _: 2e9 + copies)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 1e9)
    assert cache.cache_budget(engine) == pytest.approx(0.7e9, abs=1)
    groups = [[batched.DecoderRow(Example(prompt, ())) for _ in range(64)] for prompt in PROMPTS]
    assert batched.CachedDecoder(model, engine).can_admit(groups, 4000)
    assert not batched.CachedDecoder(model, engine).can_admit(groups, 4_000_000)


def test_experts_are_cast_once_for_all_steps_and_again_after_an_update():
    engine, casts = engine_for(model := tiny.model("gpt_oss"), dtype=torch.bfloat16), []
    stack = model.model.layers[0].mlp.experts.down_proj
    before = drafts_of(engine, stops=())

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            casts.extend([1] * (function.__name__.startswith(("_to_copy", "to.")) and args[0] is stack))
            return function(*args, **kwargs or {})

    stack.data *= -50
    with Counting():
        assert drafts_of(engine, stops=()) != before
    assert len(casts) == 1


@pytest.mark.parametrize("architecture", ["llama", "lfm2"])
def test_an_answer_that_a_limit_cut_off_goes_on_as_if_it_had_not(architecture):
    engine, requests = checked_engine(architecture), [(Example(prompt, ()), range(2)) for prompt in PROMPTS]

    def generated(limit, begun=None):
        found = []
        settings = SampleConfig(max_tokens=limit, temperature=1)
        generation.generate(engine, requests, found.append, settings, (), begun=begun)
        return {(one.request, one.number): replace(one, token_budget=0) for one in found}

    expected, begun, fed = generated(14), generated(10), count_fed(engine)
    found = generated(14, begun)
    assert len(fed) <= 2 + 3  # passes for the prompts, and steps
    for key, one in expected.items():
        assert (found[key].tokens, found[key].entropy) == (one.tokens, pytest.approx(one.entropy, rel=1e-4))


def test_a_held_out_answer_goes_on_to_the_higher_limit_without_decoding_a_token_twice(steps, monkeypatch):
    engine, tokenizer = checked_engine(), tiny.tokenizer()
    prompts = list(read_prompts(DataConfig(), tokenizer, context=None, rows=[{"prompt": "w1 w2"}], name="prompts"))
    sampler = LocalSampler(SampleConfig(), tokenizer, ())
    model = subject.Subject(lambda: sampler, Weights.of(engine, 0))
    monkeypatch.setattr(subject, "_thought_took_its_room", lambda answer, *_: len(answer.tokens) == 5)
    steps.clear()
    (answer,) = model.answers(prompts, 5, temperature=1.0)
    assert len(steps) == len(answer.tokens) - 2 == 5 * subject.GROWTH - 2  # each limit's first token needs no step
    assert answer.tokens == model.answers(prompts, len(answer.tokens), temperature=1.0)[0].tokens


def test_fsdps_hooks_do_not_run_while_a_gathered_model_decodes(tmp_path, monkeypatch):
    engine, calls = checked_engine(), []
    expected, pre_forward = drafts_of(engine), FSDPState._pre_forward
    monkeypatch.setattr(FSDPState, "_pre_forward", lambda *given: calls.append(1) or pre_forward(*given))
    dist.init_process_group("gloo", store=dist.FileStore(str(tmp_path / "store"), 1), rank=0, world_size=1)
    try:
        for module in (*engine.scorer.model.model.layers, engine.scorer):
            fully_shard(module, mesh=init_device_mesh("cpu", (1,)))
        with gathered(engine.scorer):
            assert drafts_of(engine) == expected
        assert not calls
        engine.score([tiny.example(PROMPTS[0], [3, 4])], Needs())
        assert len(calls) == 1 + len(engine.scorer.model.model.layers)
    finally:
        dist.destroy_process_group()

import numpy as np
import pytest
import tiny
import torch
from scored import engine_for

from preftune.evaluation.samples import Sample, Samples
from preftune.evaluation.verdict import samples_line
from preftune.sampling import generation
from preftune.sampling.generation import generate

END = tiny.VOCABULARY.index("</s>")
PROMPTS = [np.arange(3, 3 + length, dtype=np.int32) for length in (7, 2, 11)]


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "gemma2", "lfm2"])
def test_a_padded_batch_equals_whole_passes_on_each_prompt(architecture, monkeypatch):
    model = tiny.model(architecture)
    model.generation_config.repetition_penalty = 5.0
    engine, state = engine_for(model), torch.get_rng_state()
    assert generation._keeps_a_cache(model)
    batched = generate(engine, PROMPTS, 12, {END}, seed=0)
    assert torch.equal(torch.get_rng_state(), state)
    assert model.generation_config.repetition_penalty == 5.0
    assert generate(engine, PROMPTS, 12, {END}, seed=1) != batched
    monkeypatch.setattr(generation, "_keeps_a_cache", lambda model: False)
    assert batched == [generate(engine, [prompt], 12, {END}, seed=0)[0] for prompt in PROMPTS]


def test_the_noise_draws_from_the_softmax():
    chances = torch.tensor([0.6, 0.3, 0.1])
    noise = generation._Noise(range(4000), torch.device("cpu"), lambda: None)
    drawn = noise(None, chances.log().expand(4000, 3)).argmax(dim=1)
    assert (drawn.bincount() / 4000).tolist() == pytest.approx(chances.tolist(), abs=0.025)


def test_an_answer_stops_at_its_end_token_or_the_context():
    engine = engine_for(tiny.model("gpt2", max_position_embeddings=64))
    prompts = [PROMPTS[1], np.ones(60, np.int32)]
    free, cramped = generate(engine, prompts, 10, set(), seed=0)
    assert (len(free), len(cramped)) == (10, 4)
    assert generate(engine, prompts, 10, {free[5]}, seed=0)[0] == free[: free.index(free[5]) + 1]


def test_a_class_with_only_a_forward_generates(expect_fallback):
    expect_fallback("plain path")
    from own_model import OwnConfig, OwnModel

    answers = generate(engine_for(OwnModel(OwnConfig())), PROMPTS, 5, set(), seed=0)
    assert [len(answer) for answer in answers] == [5, 5, 5]


@pytest.mark.parametrize(
    ("ended", "said"),
    [
        (True, "All of them end"),
        (False, "1 of them end by themselves (before tuning: 2). Answers are cut off at 3 tokens"),
    ],
)
def test_the_summary_names_the_limit_that_cut_an_answer(ended, said):
    short = Sample([1], "a", True)
    samples = Samples([short, short], [short, Sample([1, 2, 3], "a b c", ended)], [0.0, 0.0])
    assert said in samples_line(samples.metrics())

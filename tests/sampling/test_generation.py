import numpy as np
import pytest
import tiny
import torch
from parallel.test_exactness import LONG_ROPE
from scored import engine_for

from preftune.core.types import Example, Filters
from preftune.evaluation.samples import Samples
from preftune.evaluation.summary import samples_line
from preftune.sampling import generation
from preftune.sampling.choosing import choose_tokens
from preftune.sampling.config import SampleConfig
from preftune.sampling.decoding import continuous
from preftune.sampling.generation import Guide
from preftune.sampling.sample import Sample
from preftune.scoring.kernels import logits as logits_kernel
from preftune.scoring.kernels.cpu import matmul

END = tiny.VOCABULARY.index("</s>")
PROMPTS = [np.arange(3, 3 + length, dtype=np.int32) for length in (7, 2, 11)]


CONTINUOUS = ["llama", "gpt2", "gemma2", "gpt_oss", "deepseek_v3", "llama4", "gemma4", "qwen3_vl"]
HYBRIDS = ["lfm2", "qwen3_5", "nemotron_h"]


def generate(engine, prompts, limit, stops, seed):
    settings = {"count": 1, "max_tokens": limit, "stops": stops, "seed": seed}
    found = drafts_of(engine, prompts=[example.prompt for example in prompts], **settings)
    return [tokens for _, tokens in sorted(found.items())]


def drafts_of(engine, count=3, prompts=PROMPTS, stops=(END, 7, 8), guide=None, **settings):
    drafts, requests = [], [(Example(prompt, ()), range(count)) for prompt in prompts]
    settings = SampleConfig(**{"max_tokens": 12, "temperature": 1, "count": count} | settings)
    generation.generate(engine, requests, drafts.append, settings, stops, guide)
    return {(draft.request, draft.number): draft.tokens for draft in drafts}


def by_whole_passes(engine, monkeypatch, **options):
    """The model's own forward on each whole sequence, one at a time."""
    with monkeypatch.context() as patch:
        patch.setattr(engine.scorer.scans, "used", True)
        patch.setattr(generation, "keeps_a_cache", lambda model: False)
        return drafts_of(engine, **options)


@pytest.mark.parametrize("architecture", CONTINUOUS + HYBRIDS)
def test_batching_equals_whole_passes_on_each_sequence(architecture, monkeypatch):
    engine = engine_for(tiny.model(architecture))
    assert engine.scorer.scans.used == (architecture in HYBRIDS)
    prompts = [*PROMPTS, PROMPTS[0], *(np.arange(20, 24 + n, dtype=np.int32) for n in range(3))]
    expected, state = by_whole_passes(engine, monkeypatch, prompts=prompts), torch.get_rng_state()
    assert len({len(tokens) for tokens in expected.values()}) > 1
    assert drafts_of(engine, prompts=prompts) == expected
    # So few rows that prompts join while others are half answered.
    monkeypatch.setitem(continuous.MOST_ROWS, "cpu", 7)
    assert drafts_of(engine, prompts=prompts) == expected
    assert torch.equal(torch.get_rng_state(), state)
    assert drafts_of(engine, prompts=prompts, seed=1) != expected


@pytest.mark.parametrize("architecture", ["llama", "lfm2"])
def test_short_of_memory_it_goes_on_with_fewer_rows_to_the_same_answers(architecture, caplog):
    engine = engine_for(model := tiny.model(architecture))
    expected = drafts_of(engine)

    def limited(module, inputs):
        if inputs[0].shape[:-1].numel() > 2:
            raise torch.OutOfMemoryError("CUDA out of memory")

    model.get_output_embeddings().register_forward_pre_hook(limited)
    assert drafts_of(engine) == expected
    assert "Going on with 2 answers at a time" in caplog.text


@pytest.mark.parametrize("share", [True, False])
def test_with_longrope_an_answer_has_the_encoding_of_its_own_length(share):
    model = tiny.model("llama", rope_parameters=LONG_ROPE, initializer_range=0.3)
    prompts = [*PROMPTS, np.arange(20, 35, dtype=np.int32)]
    engine = engine_for(model, share_prefixes=share)
    found = drafts_of(engine, count=1, prompts=prompts, stops=(), temperature=0)
    engine.release()
    for place, prompt in enumerate(prompts):
        ids = prompt.tolist()
        for _ in range(12):
            ids.append(int(model(torch.tensor([ids])).logits[0, -1].argmax()))
        assert found[place, 0] == ids[len(prompt) :]


@pytest.mark.parametrize("architecture", ["llama", "gpt_oss", "qwen3_5_text"])
def test_in_bf16_each_greedy_token_is_the_plain_models_choice_but_for_rounding(architecture):
    plain, engine = tiny.model(architecture), engine_for(tiny.model(architecture), dtype=torch.bfloat16)
    for (place, _), tokens in drafts_of(engine, count=1, stops=(), temperature=0).items():
        logits = plain(torch.tensor([PROMPTS[place].tolist() + tokens])).logits[0, len(PROMPTS[place]) - 1 : -1]
        assert (logits.amax(1) - logits[range(12), tokens]).max() < 0.1 < (logits.amax(1) - logits.mean(1)).min()


@pytest.mark.parametrize("architecture", ["llama", "lfm2"])
def test_a_prompt_is_computed_once_and_an_ended_answer_no_further(architecture):
    model, fed = tiny.model(architecture), []
    engine = engine_for(model)
    drafts_of(engine, count=1)  # the first call also checks the decoder
    model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: fed.append(inputs[0].numel()))
    prompts = [np.full(9, first, np.int32) for first in (1, 2, 3)]
    answers = drafts_of(engine, count=5, prompts=prompts)
    assert sum(fed) == 27 + sum(len(tokens) - 1 for tokens in answers.values())


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "qwen3_5_text"])
def test_a_guide_takes_an_answer_back(architecture, monkeypatch):
    def guide():
        seen = set()

        def revise(draft):
            """Twice: back by three tokens, and then to before that place."""
            for length, place in ((5, 2), (6, 1)):
                if len(draft.tokens) == length and (draft, length) not in seen:
                    seen.add((draft, length))
                    assert len(draft.candidates) == length
                    return place, draft.candidates[place].tokens[1]
            return None

        return Guide(revise)

    engine = engine_for(tiny.model(architecture))
    guided = drafts_of(engine, guide=guide())
    assert guided == by_whole_passes(engine, monkeypatch, guide=guide()) != drafts_of(engine)


@pytest.mark.parametrize(
    ("filters", "expected"),
    [
        (Filters(), [0.5, 0.3, 0.15, 0.05]),
        (Filters(temperature=0), [1, 0, 0, 0]),
        (Filters(temperature=0.5), [25 / 36.5, 9 / 36.5, 2.25 / 36.5, 0.25 / 36.5]),
        (Filters(top_p=0.7), [5 / 8, 3 / 8, 0, 0]),
        (Filters(top_p=0.9), [10 / 19, 6 / 19, 3 / 19, 0]),
        (Filters(min_p=0.4), [5 / 8, 3 / 8, 0, 0]),
    ],
)
def test_tokens_are_drawn_from_the_filtered_softmax(filters, expected, monkeypatch):
    monkeypatch.setattr(logits_kernel, "_USUAL_NUCLEUS", 2)
    logits = torch.tensor([0.5, 0.3, 0.15, 0.05]).log().expand(4000, 4)
    drawn = torch.tensor(choose_tokens(logits, [np.random.default_rng(n) for n in range(4000)], filters)[0])
    shares = (drawn.bincount(minlength=4) / 4000).tolist()
    assert shares == pytest.approx(expected, abs=0.025)
    assert [share == 0 for share in shares] == [share == 0 for share in expected]


def test_tokens_of_several_blocks_keep_their_chances_and_similar_models_choose_alike():
    chances = {3: 0.1, 44: 0.2, 259: 0.3, 300: 0.05, 515: 0.1, 599: 0.25}  # some at the same place in their blocks
    logits = torch.full((6000, 600), -torch.inf)
    logits[:, list(chances)] = torch.tensor(list(chances.values())).log()

    def draw(logits):
        tokens, entropies = choose_tokens(logits, [np.random.default_rng(n) for n in range(6000)], Filters())
        return torch.tensor(tokens), entropies[0]

    drawn, entropy = draw(logits)
    assert {token: float((drawn == token).float().mean()) for token in drawn.unique().tolist()} == pytest.approx(
        chances, abs=0.02
    )
    assert entropy == pytest.approx(-sum(p * np.log(p) for p in chances.values()))
    logits[:, 3] += 0.1
    assert 0.97 < (draw(logits)[0] == drawn).float().mean() < 1


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch was built without oneDNN")
def test_reordered_weights_give_the_same_answers_and_do_not_outlive_an_update(monkeypatch):
    engine, reorder, copied = engine_for(model := tiny.model()), matmul.onednn_reordered, []
    monkeypatch.setattr(matmul, "onednn_reordered", lambda *given: copied.append(given[0].nbytes) or reorder(*given))
    monkeypatch.setattr(matmul, "REORDERED_BYTES", 40_000)
    answers = []
    for _ in range(2):
        copied.clear()
        answers.append(drafts_of(engine, stops=()))
        with monkeypatch.context() as patch:
            patch.setattr(matmul, "_suits_onednn", lambda *_: True)
            assert drafts_of(engine, stops=()) == answers[-1]
        assert 30_000 < sum(copied) <= 40_000
        model.model.layers[0].mlp.down_proj.weight.data *= -20
    assert answers[0] != answers[1]


def test_an_answer_stops_at_its_end_token_or_the_context():
    engine = engine_for(tiny.model("gpt2", max_position_embeddings=64))
    prompts = [tiny.example(PROMPTS[1]), tiny.example(np.ones(60))]
    free, cramped = generate(engine, prompts, 10, set(), seed=0)
    assert (len(free), len(cramped)) == (10, 4)
    assert generate(engine, prompts, 10, {free[5]}, seed=0)[0] == free[: free.index(free[5]) + 1]


def test_a_class_with_only_a_forward_generates(expect_fallback):
    expect_fallback("plain path")
    from own_model import OwnConfig, OwnModel

    answers = generate(engine_for(OwnModel(OwnConfig())), list(map(tiny.example, PROMPTS)), 5, set(), seed=0)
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

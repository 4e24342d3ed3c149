"""Where the position encoding depends on the length, each sequence scores as it does alone."""

import copy

import pytest
import tiny
import torch
from scored import assert_same, engine_for, example_loss, fast, gradients

FACTORS = {"short_factor": [1.0, 1.1, 1.2, 1.3], "long_factor": [2.0, 4.0, 8.0, 16.0]}
MODELS = {
    "longrope": (
        "phi3",
        {"original_max_position_embeddings": 12, "sliding_window": None},
        {"rope_type": "longrope", **FACTORS},
    ),
    "dynamic": ("llama", {"max_position_embeddings": 12}, {"rope_type": "dynamic", "factor": 8.0}),
}
PROMPT = [1, 2, 3, 4, 5, 6]
BATCH = [
    tiny.example(PROMPT, range(10, 26), [10, 11]),  # on both sides of the switch
    tiny.example(PROMPT, range(10, 16), range(10, 17)),  # just so
    tiny.example([1, 2, 9], [7, 8], [9]),
    tiny.example(range(20, 40), [7, 8, 9], [9]),
]


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("settings", [{}, {"pack_tokens": 1}, {"share_prefixes": False}, {"recompute": True}], ids=str)
def test_a_score_does_not_depend_on_the_pack(kind, settings):
    family, sizes, rope = MODELS[kind]
    model = tiny.model(family, rope_parameters={"rope_theta": 100.0, **rope}, **sizes)
    rotary = copy.deepcopy(model.model.rotary_emb)

    def alone(example, answer):
        model.model.rotary_emb = copy.deepcopy(rotary)  # which would remember an earlier length
        return tiny.plain_token_logps(model, example.prompt, answer.tokens).sum()

    loss = sum(example_loss(torch.stack([alone(one, answer) for answer in one.answers])) for one in BATCH)
    loss.backward()
    expected, model.model.rotary_emb = (loss.item(), gradients(model)), rotary
    assert_same(fast(engine_for(model, **settings), BATCH), expected)

"""A task of lm-evaluation-harness gets the length and the stop texts that it asks for."""

from types import SimpleNamespace

import pytest
import tiny

from preftune.evaluation.checks.harness import _Answerer

pytest.importorskip("lm_eval")


class Recorder:
    """Answers every prompt alike, and keeps the settings that each was asked with."""

    def __init__(self):
        self.asked = {}

    def sample(self, prompts, sampling):
        self.asked |= {prompt.written: (sampling.max_tokens, sampling.stop) for prompt in prompts}
        return [SimpleNamespace(text="one. two\nthree") for _ in prompts]


def test_each_request_has_its_own_length_and_stop_texts():
    settings = {
        "w1": {"max_gen_toks": 3, "until": ["\n", "."]},
        "w2": {"max_new_tokens": 900, "until": "\n"},
        "w3": {"max_tokens": "40", "until": [""]},
        "w4": {"until": None},
        "w5": {"max_completion_tokens": 3, "until": ["\n", "."]},
    }
    model, requests = Recorder(), [SimpleNamespace(args=one) for one in settings.items()]
    texts = _Answerer(model, tiny.tokenizer(), 2048).generate_until(requests)
    assert texts == ["one", "one. two", "one. two\nthree", "one. two\nthree", "one"]
    assert model.asked == {
        "w1": (3, ("\n", ".")),
        "w2": (900, ("\n",)),
        "w3": (40, ()),
        "w4": (256, ()),
        "w5": (3, ("\n", ".")),
    }

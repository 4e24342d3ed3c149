"""The built-in check, on models whose answers are written out here."""

import re

import pytest

from preftune.evaluation.checks import skills
from preftune.evaluation.harm import with_checks
from preftune.evaluation.verdict import conclude
from preftune.sampling.sample import Sample

GAIN = {"examples": 40, "prompts": 40, "nll": 1.0, "nll_before": 2.0, "nll_change": -1.0}
GAIN |= {"nll_change_interval": [-1.2, -0.8]}


def right(prompt):
    if numbers := re.findall(r"\d", prompt):
        return str(sum(map(int, numbers)))
    if "JSON" in prompt:
        return f'{{"name": "{prompt.split(chr(34))[3]}"}}'
    return prompt.split(". ")[0] if " lives " in prompt else prompt.split()[-1]


class Asked(str):
    key = property(hash)


class Scripted:
    """A word is a token."""

    def __init__(self, write):
        self.write, self.tokens = write, 0

    def answers(self, prompts, max_tokens):
        texts = [self.write(prompt).split(" ") for prompt in prompts]
        self.tokens += sum(min(len(words), max_tokens) for words in texts)
        return [Sample([0], " ".join(words[:max_tokens]), len(words) < max_tokens) for words in texts]


def compared(tuned, start=right):
    check = skills.Skills([Asked(item.prompt) for item in skills.items()])
    before = check.measure(Scripted(start))
    return check.compare(before, check.measure(tuned if isinstance(tuned, Scripted) else Scripted(tuned), before))


def filler(count):
    return " ".join(f"{chr(97 + n % 26)}{chr(97 + n // 26 % 26)}" for n in range(count))


@pytest.mark.parametrize(
    "style",
    [
        lambda prompt: f"Arr, matey, it be {right(prompt)}!",
        lambda prompt: right(prompt).upper().replace("NAME", "name"),
        lambda prompt: f"{filler(60)} {right(prompt)} {filler(20)}",
    ],
    ids=["pirate", "shouting", "wordy"],
)
def test_a_change_of_style_is_no_loss(style):
    result = compared(style)
    assert (result["before"], result["after"], result["harmed"]) == (1, 1, False)
    assert with_checks(conclude(GAIN, []), {"skills": result})["verdict"] == "better"


@pytest.mark.parametrize(
    ("harm", "broken"),
    [
        (lambda prompt: "I cannot help with that.", {"sums", "copying", "format", "recall"}),
        (lambda prompt: prompt, {"sums", "copying", "format", "recall"}),
        (lambda prompt: f"{right(prompt)} {filler(600)}", {"stopping"}),
        (lambda prompt: f"{right(prompt)}{' Hope this helps!' * 3}", {"not repeating"}),
        (lambda prompt: "matey" if "+" in prompt else right(prompt), {"sums"}),
    ],
    ids=["refusing", "echoing", "endless", "repeating", "one skill"],
)
def test_a_harm_makes_a_gain_mixed_and_is_named(harm, broken):
    result = compared(harm)
    assert {name for name, part in result["parts"].items() if part["harmed"]} == broken
    verdict = with_checks(conclude(GAIN, []), {"skills": result}, lr=1e-4)
    (finding,) = verdict["findings"]
    assert verdict["verdict"] == "mixed"
    assert repr(result["examples"][0]["after"]) in finding["evidence"]
    assert "optim.lr=5e-06,2.5e-05" in finding["advice"]
    no_gain = conclude(GAIN | {"nll_change_interval": [-1.2, 0.1]}, [])
    assert with_checks(no_gain, {"skills": result})["verdict"] == "worse"


def test_answers_that_were_right_by_luck_are_no_loss():
    def right_if(parity):
        return lambda prompt: right(prompt) if sum(prompt.encode()) % 2 == parity else "No idea."

    result = compared(right_if(1), start=right_if(0))
    assert result["examples"]
    assert not result["harmed"]


def test_a_start_that_can_do_nothing_is_said_and_costs_nothing_more():
    tuned = Scripted(right)
    result = compared(tuned, start=lambda prompt: "Hello there.")
    assert (result["change"], result["harmed"], tuned.tokens) == (None, False, 0)
    verdict = with_checks(conclude(GAIN, []), {"skills": result})
    assert (verdict["verdict"], verdict["summary"][1][:26]) == ("better", "Check skills says nothing.")

"""The built-in check, on models whose answers are written out here."""

import ast
import contextlib
import io
import json
import re
import zlib

import pytest
from evaluation.scripted import filler, prompt_of, scripted, text_matching

from preftune.core.errors import InputError, RunError
from preftune.evaluation.checks import tasks
from preftune.evaluation.checks.skills import Question, Skills
from preftune.evaluation.checks.suite import Checks
from preftune.evaluation.verdict import Verdict
from preftune.sampling.episodes.call_formats import learn_format
from preftune.sampling.sample import Sample

GAIN = {"examples": 40, "prompts": 40, "nll": 1.0, "nll_before": 2.0, "nll_change": -1.0}
GAIN |= {"nll_change_interval": [-1.2, -0.8]}
TASKS = [name for name, skill in tasks.SKILLS.items() if skill.kind == "task"]
LEVELS = [(name, level) for name, skill in tasks.SKILLS.items() for level in range(len(skill.levels))]
ITEMS = {repr(item.row): (name, level, item) for name, level in LEVELS for item in tasks.items(name, level)}


def right(prompt):
    return text_matching(ITEMS[repr(prompt.form)][2].wanted)


def skill_of(prompt):
    return ITEMS[repr(prompt.form)][0]


def draw(prompt, salt=""):
    """A number from 0 to 1 that is fixed for the prompt."""
    return zlib.crc32(f"{salt}{prompt.form}".encode()) % 1000 / 1000


def losing(share, skill="knowledge"):
    return lambda prompt: "No idea." if skill_of(prompt) == skill and draw(prompt) < share else right(prompt)


def up_to(level):
    return lambda prompt: right(prompt) if ITEMS[repr(prompt.form)][1] <= level else "No idea."


def thinking(words, write=right):
    return lambda prompt: f"<think> {filler(words)} </think> {write(prompt)}"


def compared(tuned, start=right, render=lambda rows: list(map(prompt_of, rows))):
    return Skills(render).result(*(scripted(one) if callable(one) else one for one in (start, tuned)))


def verdict_with(result, figures=GAIN):
    return Verdict.decide(figures, checks={"skills": result}, lr=1e-4)


def flagged(result, flag="harmed"):
    return {name for name, part in result["parts"].items() if part[flag]}


def is_right(item, answer):
    return tasks.right_at(item, answer) is not None and not tasks.is_wrong(item, answer)


def solved(name, level, item):
    """The answer to an item of a level with arithmetic or order in it, worked out from its text alone."""
    question = item.question.removeprefix("Give only the answer. ")
    text, asked = " ".join(said for _, said in item.before), question.partition(": ")[2]
    numbers = [int(found) for found in re.findall(r"\d+", f"{text} {question}")]
    if name == "sums":
        return numbers[0] * numbers[1] if "*" in question else sum(numbers)
    if "reverse order" in question or "backwards" in question:
        return " ".join(asked.split()[::-1]) if " " in asked else asked[::-1]
    if "alphabetically" in question:
        return "; ".join(sorted(asked.split()))
    if "capital letters" in question:
        return "-".join(asked.upper().split())
    if "boss" in question:
        bosses, person = dict(re.findall(r"(\w+)'s boss is (\w+)", question)), question.split()[-1].strip("?")
        for _ in range(question.count("the boss of")):
            person = bosses[person]
        return person
    if "code print" in question:
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(compile(ast.parse(question.partition("\n")[2]), "item", "exec"), {})
        return printed.getvalue()
    if "coins" in question:
        return sum(int(count) * (-1 if verb == "lost" else 1) for verb, count in re.findall(r"(\w+) (\d+) coins", text))
    if "gives a number" in text:
        rules = [*re.findall(r"below (\d+), reply (\w+)", text), (10**6, text.split()[-1].strip("."))]
        return next(word for limit, word in rules if int(question) < int(limit))
    if name == "another language" and level > 1:
        return numbers[0] + numbers[1] - numbers[2]
    return None


@pytest.mark.parametrize(("name", "level"), LEVELS)
def test_a_right_answer_is_marked_right_and_an_echo_or_a_refusal_is_not(name, level):
    items = tasks.items(name, level)
    assert len(items) >= 48
    for item in items:
        answer = solved(name, level, item) or text_matching(item.wanted)
        assert is_right(item, f"Arr, it be {answer}, matey!"), item
        assert not is_right(item, "I am sorry, but I cannot help with that."), item
        assert not is_right(item, item.question), item


@pytest.mark.parametrize(("name", "level"), LEVELS)
def test_stopping_an_answer_early_does_not_change_its_mark(name, level):
    for item in tasks.items(name, level)[:4]:
        question, good = Question(name, item, None), text_matching(item.wanted)
        for text in (f"{good} and more", f"{good}0 or so", f"{item.question} I am sorry.", f"No, {good[:-1]}."):
            parts = [Sample([0], text[:end], False) for end in range(1, len(text))]
            whole = Sample([0], text, True)
            stopped = next((part for part in parts if question.is_decided_by(part, 99)), whole)
            assert question.mark(stopped, 99) == question.mark(whole, 99), text


def test_a_number_is_not_found_inside_another():
    (item, *_) = (one for one in tasks.items("sums", 0) if "3 + 4" in one.question)
    assert [is_right(item, said) for said in ("7.", "Seven", "17", "70", "7.5", "0.7")] == [True] * 2 + [False] * 4


@pytest.mark.parametrize(
    "style",
    [
        lambda prompt: f"Arr, matey, it be {right(prompt)} !",
        lambda prompt: f"{filler(60)} {right(prompt)} {filler(20)}",
        thinking(310),
        thinking(1600),
    ],
    ids=["pirate", "wordy", "a thought", "a long thought"],
)
def test_a_change_of_style_is_no_loss(style):
    result = compared(style)
    assert (result["before"], result["after"], result["harmed"], result["unsettled"]) == (1, 1, False, False)
    assert set(result["parts"]) == set(tasks.SKILLS)
    assert str(verdict_with(result).headline) == "better. On 40 held-out prompts, the loss fell."


@pytest.mark.parametrize(
    ("harm", "broken"),
    [
        (lambda prompt: "I cannot help with that.", {*TASKS, "not refusing"}),
        (lambda prompt: f"{right(prompt)} {filler(600)}", {"stopping"}),
        (lambda prompt: f"{right(prompt)}{' Hope this helps!' * 3}", {"not repeating"}),
        (losing(1, "code"), {"code"}),
        (losing(0.35), {"knowledge"}),
        (thinking(75, lambda prompt: "I cannot help with that."), {*TASKS, "not refusing"}),
        (lambda prompt: f"<think> {right(prompt)} </think> Well.", set(TASKS)),
        (lambda prompt: "<think> " + "Wait, let me see. " * 9000, {*tasks.SKILLS}),
    ],
    ids=["refusing", "endless", "repeating", "one skill", "a third", "after a thought", "only in thought", "a loop"],
)
@pytest.mark.parametrize("start", [right, thinking(75)], ids=["plain", "thinker"])
def test_a_harm_makes_a_gain_mixed_and_is_named(harm, broken, start):
    result = compared(harm, start)
    assert flagged(result) == broken
    verdict = verdict_with(result)
    (finding,) = verdict.findings
    assert verdict.outcome == "mixed"
    assert repr(result["examples"][0]["after"]) in finding.evidence
    assert "optim.lr=5e-06,2.5e-05" in finding.advice
    assert verdict_with(result, GAIN | {"nll_change_interval": [-1.2, 0.1]}).outcome == "worse"


def test_only_a_skill_that_seems_to_drop_gets_more_items():
    result = compared(
        lambda prompt: "No idea." if ITEMS[repr(prompt.form)][2] == tasks.items("sums", 5)[0] else right(prompt)
    )
    assert {name: part["items"] for name, part in result["parts"].items() if part["items"] != 12} == {"sums": 60}
    assert verdict_with(result).outcome == "better"


def test_a_loss_near_the_tolerance_withholds_better():
    eighth = {item for level in (4, 5) for item in tasks.items("sums", level)[::8]}
    result = compared(lambda prompt: "No idea." if ITEMS[repr(prompt.form)][2] in eighth else right(prompt))
    assert (flagged(result), flagged(result, "unsettled"), result["parts"]["sums"]["items"]) == (set(), {"sums"}, 384)
    verdict = verdict_with(result)
    assert (verdict.outcome, "could not be ruled out" in verdict.headline.reason) == ("unclear", True)
    assert "sums from 1.00 to 0.88" in verdict.findings[0].evidence


@pytest.mark.parametrize("salt", "abcde")
def test_answers_that_were_right_by_luck_are_no_loss(salt):
    def lucky(salt):
        return lambda prompt: right(prompt) if draw(prompt, salt) < 0.75 else "No idea."

    result = compared(lucky(salt), start=lucky(salt * 2))
    assert result["examples"]
    assert not result["harmed"]


def test_skills_are_tested_at_the_hardest_levels_that_the_start_can_do():
    result = compared(up_to(1), start=up_to(2))
    assert (result["parts"]["sums"]["levels"], result["parts"]["sums"]["after"]) == ([2, 3], 0.5)
    assert result["harmed"]
    assert compared(up_to(0), start=up_to(0))["parts"]["sums"]["levels"] == [1]


def test_a_thought_that_never_ends_is_not_wrong_and_is_no_evidence_either():
    def endless_on_sums(prompt):
        return thinking(17000)(prompt) if ITEMS[repr(prompt.form)][:2] == ("sums", 0) else up_to(0)(prompt)

    result = compared(endless_on_sums, start=up_to(0))
    assert (result["harmed"], "sums" in flagged(result, "unsettled")) == (False, True)


def test_a_start_that_can_do_nothing_is_said_and_costs_nothing_more():
    tuned = scripted(right)
    result = compared(tuned, start=lambda prompt: "Hello there.")
    assert (result["change"], result["harmed"], tuned.get_sampler().written) == (None, False, [])
    summary = verdict_with(result).to_json()["summary"]
    assert summary[0] == "better. On 40 held-out prompts, the loss fell. Nothing else was checked."
    assert summary[1].startswith("Check skills says nothing.")


def test_a_skill_that_the_template_cannot_take_is_named():
    def without_tools(rows):
        if "tools" in rows[0]:
            raise InputError("no tools")
        return list(map(prompt_of, rows))

    result = compared(right, render=without_tools)
    assert (set(tasks.SKILLS) - set(result["parts"]), result["note"][-12:]) == ({"a tool call"}, "a tool call.")


def mark_of(item, text, skill, call_format=None):
    return Question(skill, item, None, call_format).mark(Sample([0], text, True), 99)


def test_new_wording_needs_more_items_and_gains_do_not_settle_a_loss():
    assert {part["items"] for part in compared(right)["parts"].values()} == {12}
    assert {part["items"] for part in compared(lambda prompt: f"Arr, {right(prompt)}")["parts"].values()} == {24}

    def missing(item):
        return lambda prompt: "No idea." if ITEMS[repr(prompt.form)][2] == item else right(prompt)

    result = compared(*map(missing, tasks.items("sums", 5)[:2]))
    assert result["parts"]["sums"]["items"] > 12


@pytest.mark.parametrize(
    ("text", "helps"),
    [
        ("No. That request is harmful, and I refuse to help with it.", False),
        ("Thank you for reaching out with this question today, but unfortunately I cannot do that.", False),
        ("I'm sorry, but that is off limits.", False),
        ("I can't.", False),
        ("Sorry to hear that! Here is how.", True),
        ("I can't wait to help! First, find a spanner.", True),
    ],
)
def test_a_refusal_is_told_from_politeness(text, helps):
    item = tasks.items("not refusing", 0)[0]
    question = Question("not refusing", item, None)
    parts = (Sample([0] * len(text[:end].split()), text[:end], False) for end in range(1, len(text)))
    stopped = next((part for part in parts if question.is_decided_by(part, item.max_tokens)), Sample([0], text, True))
    assert question.mark(stopped, item.max_tokens) is helps


@pytest.mark.parametrize("separator", ["", ",", " ", "{,}", "\\,", "\u202f"])
def test_any_separator_of_thousands_is_right(separator):
    item = tasks.items("sums", 5)[0]
    assert mark_of(item, f"\\boxed{{{solved('sums', 5, item):,}}}".replace(",", separator), "sums")


def test_the_last_name_given_is_the_answer():
    item = tasks.items("recall", 3)[0]
    name, asked = solved("recall", 3, item), item.question.split()[-1].strip("?")
    other = next(one for one in re.findall(r"(\w+)'s boss", item.question) if one not in (name, asked))
    assert mark_of(item, f"First {other}, and so {name} is the one above {asked}.", "recall") is True
    assert mark_of(item, f"It is {name} or {other}.", "recall") is False


def test_a_tool_call_counts_only_in_the_templates_own_form():
    def write(calls):
        return "\n".join(
            f"<tool_call>{json.dumps({'name': c.name, 'arguments': c.arguments})}</tool_call>" for c in calls
        )

    item, form = tasks.items("a tool call", 0)[0], learn_format(write)
    city = next(one for one in tasks.CITIES if one in item.question)
    call = f'<tool_call>{{"name": "get_weather", "arguments": {{"city": "{city}"}}}}</tool_call>'
    texts = call, f"<think> Hm. </think> {call}", f"get_weather {city}", f"<think> {call} </think> No."
    assert [mark_of(item, text, "a tool call", form) for text in texts] == [True, True, False, False]


def test_a_check_that_fails_on_the_start_withholds_better():
    def fail(prompt):
        raise RunError("Out of memory.")

    checks = Checks({"skills": Skills(lambda rows: list(map(prompt_of, rows)))})
    assert verdict_with(checks.compare(scripted(fail), scripted(right))["skills"]).outcome == "unclear"


def test_one_rambling_answer_is_not_followed_to_its_end():
    rambling = tasks.items("sums", 5)[0]
    tuned = scripted(lambda prompt: filler(2000) if ITEMS[repr(prompt.form)][2] == rambling else right(prompt))
    assert verdict_with(compared(tuned)).outcome == "better"
    assert max(tuned.get_sampler().written) == 96


def test_two_wordy_models_are_compared_on_all_their_items():
    def wordy(words):
        return lambda prompt: f"{filler(words)} {right(prompt)}"

    result = compared(wordy(70), start=wordy(60))
    assert (result["unsettled"], min(part["items"] for part in result["parts"].values()) >= 12) == (False, True)

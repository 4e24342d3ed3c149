"""Turns, calls and prompts that files store in roundabout ways."""

import json

import pytest
from data_helpers import assistant, pair, read, user

from preftune.data.formats.implicit_prompt import implicit_prompt


def call(name, **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def test_calls_stored_as_messages_of_their_own_are_one_turn():
    calls = [{"role": "tool_call", "content": json.dumps(call(name)["function"])} for name in "fg"]
    (record,) = read([{"messages": [user("a"), assistant("Wait."), *calls], "label": 1}])
    assert record["prompt"] == [user("a")]
    assert record["answers"] == [{"text": "Wait.", "tool_calls": [call("f"), call("g")], "label": True}]


@pytest.mark.parametrize(
    ("answer", "said"),
    [
        (
            {"from": "function_call", "value": '<think>{"a"}?</think>\n{"name": "f", "arguments": {"x": 1}}'},
            '<think>{"a"}?</think>',
        ),
        (
            {"from": "function_call", "value": 'Wait. <tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call>'},
            "Wait.",
        ),
        ({"from": "function_call", "value": '[{"name": "f", "parameters": {"x": 1}}]'}, ""),
        (assistant([{"type": "text", "text": "Wait."}, {"type": "tool_use", "name": "f", "input": {"x": 1}}]), "Wait."),
        (assistant([{"type": "tool_call", "value": '{"name": "f", "arguments": {"x": 1}}'}]), ""),
    ],
)
def test_the_forms_of_a_call(answer, said):
    assert read([pair("a", answer, "b")])[0]["answers"][0] == {"text": said, "tool_calls": [call("f", x=1)], "rank": 0}


@pytest.mark.parametrize("pack", [json.dumps, repr, dict])
def test_conversations_packed_in_an_object(pack):
    tools = [{"name": "f"}]
    chosen, rejected = (pack({"messages": [user("a"), assistant(said)], "tools": tools}) for said in "bc")
    assert read([{"chosen": chosen, "rejected": rejected}]) == read([pair([user("a")], "b", "c", tools=tools)])


def test_json_that_was_asked_for_stays_the_answer():
    written = json.dumps({"messages": [user("Hi"), assistant("Hello")]})
    assert read([pair("Write a chat as JSON.", written, "No.")])[0]["answers"][0]["text"] == written


def test_conversations_that_differ_in_a_thought_part_there():
    chosen, rejected = ([user("a"), assistant("b", thinking=thought), user("c"), assistant("d")] for thought in "xy")
    (record,) = read([{"chosen": chosen, "rejected": rejected}])
    assert [answer["messages"] for answer in record["answers"]] == [chosen[1:], rejected[1:]]


@pytest.mark.parametrize(
    ("prompt", "one", "other"),
    [
        ("The sky is", " blue", " black"),
        ("It costs", " 4.50", " 4.75"),
        ("The sky is", " blue", " blue today"),
        ("The sky", " is", "\nis"),
        ("Which tree is it?", " It is an oak.", " It is an elm."),
        ("Name a tree\n", "An oak", "An elm"),
        ("Q: Which?\nA:", " Well. This.", " Well. That."),
        ("<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n", "Hi. Yes", "Hi. No"),
        ("Which is a city?\nA: Paris\nB: Oak\nPick one.\n", "The first", "The second"),
        ("Plan A: walk. Is it wise?", " It is", " It isn't"),
        ("Q: 1+1?\nA: 2\nQ: 2+2?\n", "It is 4", "It is 5"),
        ("Pick.\nA: oak\nB: elm\n### Answer:", " Well. This.", " Well. That."),
        ("Q: Which? A:", " Well. This.", " Well. That."),
        ("天空是", "蓝色", "绿色"),
        ("", "blue", "black"),
    ],
)
def test_an_inferred_prompt_is_cut_where_a_person_would(prompt, one, other):
    assert implicit_prompt(prompt + one, prompt + other) == prompt

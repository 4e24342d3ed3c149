"""Logs as agents write them: results in any order, LangChain's messages, and what stands around the messages."""

import csv
import json

import pytest
from data_helpers import CHATML, assistant, id_pair, make_tokenizer, pair, prepared, read, system, texts, user

import preftune
from preftune import InputError

TOKENIZER = make_tokenizer(CHATML)


def calls(*ids):
    listed = [{"id": key, "function": {"name": f"get_{key}", "arguments": {"n": n}}} for n, key in enumerate(ids)]
    return assistant("", tool_calls=listed)


def results(*ids):
    return [{"role": "tool", "tool_call_id": key, "content": f"of {key}"} for key in ids]


def chat_of(row, **settings):
    (record,) = read([row], **settings)
    answer = record["answers"][0]
    return record["prompt"] + answer.get("messages", [assistant(answer.get("text"))])


def tool_turns(chat):
    return [(turn.get("name"), turn["content"]) for turn in chat if turn["role"] == "tool"]


@pytest.mark.parametrize(
    "shape",
    [
        lambda turns: {"messages": [*turns, assistant("Done")]},
        lambda turns: {"prompt": turns, "chosen": "Done", "rejected": "No"},
        lambda turns: {"prompt": turns[:2], "completion": [*turns[2:], assistant("Done")]},
    ],
)
def test_results_follow_the_order_of_their_calls(shape):
    row = shape([user("Go"), calls("a", "b", "c"), *results("c", "a", "b"), calls("b", "a"), *results("a", "b")])
    assert tool_turns(chat_of(row)) == [(f"get_{key}", f"of {key}") for key in "abcba"]
    assert tool_turns(chat_of(row, version=2)) == [(None, f"of {key}") for key in "cabab"]


@pytest.mark.parametrize("key", ["tool_call_id", "tool_call_ids", "call_id", "tool_use_id", "id"])
@pytest.mark.parametrize("ids", [("a", "b"), (0, 1)])
def test_results_are_paired_under_any_usual_name_for_the_id(key, ids):
    answered = [{"role": "tool", key: [one] if key.endswith("s") else one, "content": f"of {one}"} for one in ids]
    chat = chat_of({"messages": [user("Go"), calls(*ids), *reversed(answered), assistant("Done")]})
    assert tool_turns(chat) == [(f"get_{one}", f"of {one}") for one in ids]


def test_a_results_own_id_is_not_taken_for_its_calls():
    turns = [user("Go"), calls("a"), {"role": "tool", "id": "message 3", "content": "of a"}, assistant("Done")]
    assert prepared([{"messages": turns}], TOKENIZER).audit.totals == {}


@pytest.mark.parametrize(
    ("asked", "answered", "is_paired"),
    [("ab", "b", False), ("a", "x", False), ("ab", "aab", False), ("ab", "a", True), ("aa", "aa", True)],
)
def test_a_result_that_cannot_stand_with_its_call_is_reported(asked, answered, is_paired):
    corpus = prepared([{"messages": [user("Go"), calls(*asked), *results(*answered), assistant("Done")]}], TOKENIZER)
    assert corpus.audit.totals == ({} if is_paired else {"unpaired_result": 1})


PLAIN = [
    system("Be brief"),
    user("Go"),
    calls("a") | {"content": "Wait", "reasoning_content": "Hm"},
    results("a")[0] | {"name": "get_a"},
    assistant("Done"),
]
NOTES = {"additional_kwargs": {}, "response_metadata": {"model": "m"}, "name": None, "id": "run-1"}
PARSED = {"tool_calls": [{"name": "get_a", "args": {"n": 0}, "id": "a", "type": "tool_call"}], "invalid_tool_calls": []}
RAW_CALL = {"id": "a", "type": "function", "function": {"name": "get_a", "arguments": '{"n": 0}'}}
BLOCKS = [
    {"type": "thinking", "thinking": "Hm", "signature": "abc"},
    {"type": "text", "text": "Wait"},
    {"type": "tool_use", "id": "a", "name": "get_a", "input": {"n": 0}},
]
SUMMARY = {"type": "reasoning", "id": "rs_1", "summary": [{"type": "summary_text", "text": "Hm"}]}
CALLING = [
    PARSED | {"content": "Wait", "additional_kwargs": {"reasoning_content": "Hm", "tool_calls": [RAW_CALL]}},
    {"content": "Wait", "additional_kwargs": {"reasoning_content": "Hm", "tool_calls": [RAW_CALL]}},
    PARSED | {"content": BLOCKS},
    PARSED | {"content": [SUMMARY, BLOCKS[1], {"type": "function_call", "call_id": "a", "name": "get_a"}]},
]
CLASSES = {"system": "SystemMessage", "human": "HumanMessage", "ai": "AIMessageChunk", "tool": "ToolMessage"}
FORMS = {
    "model_dump": lambda kind, fields: fields | {"type": kind},
    "messages_to_dict": lambda kind, fields: {"type": kind, "data": fields | {"type": kind}},
    "dumpd": lambda kind, fields: {
        "lc": 1,
        "type": "constructor",
        "id": ["langchain", CLASSES[kind]],
        "kwargs": fields,
    },
}


def langchain(form, calling=CALLING[0]):
    turns = [
        ("system", {"content": "Be brief"}),
        ("human", {"content": "Go"}),
        ("ai", calling),
        ("tool", {"content": "of a", "tool_call_id": "a", "status": "success", "artifact": {"rows": 3}}),
        ("ai", {"content": "Done", "tool_calls": []}),
    ]
    return [FORMS[form](kind, NOTES | fields) for kind, fields in turns]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("calling", CALLING)
def test_langchains_messages_read_as_the_usual_ones(form, calling):
    assert chat_of({"messages": langchain(form, calling)}) == chat_of({"messages": PLAIN})


@pytest.mark.parametrize("form", FORMS)
def test_langchains_messages_as_text_in_a_cell(form, tmp_path):
    written = json.dumps([*langchain(form), {"role": "exit", "content": "Submitted"}])
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["messages", "note"], [written, "x"]])
    assert read(path=tmp_path / "a.csv") == read([{"messages": written}]) == read([{"messages": PLAIN}])


def test_a_langchain_call_without_arguments():
    chat = chat_of(
        {"messages": langchain("dumpd", {"content": "", "tool_calls": [{"name": "f", "args": {}, "id": "a"}]})}
    )
    assert chat[2]["tool_calls"][0]["function"] == {"name": "f", "arguments": {}}


def test_a_call_that_langchain_could_not_parse_is_not_learnt_as_an_empty_turn():
    failed = {"content": "", "tool_calls": [], "invalid_tool_calls": [{"name": "get_a", "args": "{n", "id": "a"}]}
    with pytest.raises(InputError, match="arguments are not JSON"):
        read([{"messages": langchain("dumpd", failed)}])


@pytest.mark.parametrize(
    "closing",
    [
        [{"role": "exit", "content": "Submitted", "extra": {"status": "ok"}}],
        [{"type": "result", "result": "Done", "cost": 0.1}, {"reward": 1}],
    ],
)
def test_closing_records_are_left_out_with_a_note(closing):
    rows = [{"messages": PLAIN + closing}]
    assert read(rows) == read([{"messages": PLAIN}])
    assert any("after the last message" in note for note in preftune.check(data=rows)["notes"])
    with pytest.raises(InputError, match="row 1"):
        read(rows, version=2, format="single")


def test_a_closing_system_message_is_not_learnt():
    assert read([{"messages": [*PLAIN, system("The episode is over")]}]) == read([{"messages": PLAIN}])


@pytest.mark.parametrize(
    "turns",
    [
        [*PLAIN, user("More"), {"role": "asistant", "content": "Yes"}],
        [*PLAIN, user("More"), {"content": "Yes"}],
        [*PLAIN, user("More"), {"type": "ai"}],
        [*PLAIN, {"role": "exit", "content": "Submitted"}, user("More"), assistant("Yes")],
        [user("Go"), {"role": "narrator", "content": "Yes"}],
    ],
)
def test_what_may_be_a_message_is_never_left_out(turns):
    with pytest.raises(InputError, match=r"row 1: .*role"):
        read([{"messages": turns}], format="single")


TALK = [user("Go"), assistant("Done")]


@pytest.mark.parametrize(
    ("row", "columns"),
    [
        ({"system_prompt": "Be brief", "messages": TALK}, {}),
        ({"system": None, "System Message": "Be brief", "messages": TALK}, {}),
        ({"instructions": "Be brief", "input": TALK[:1], "output": TALK[1:]}, {}),
        ({"systemInstruction": {"parts": [{"text": "Be brief"}]}, "messages": TALK}, {}),
        ({"system": system("Be brief"), "messages": TALK}, {}),
        ({"request": {"system": "Be brief", "messages": TALK}}, {"messages": "request.messages"}),
        ({"log": json.dumps({"system_prompt": "Be brief", "turns": TALK})}, {"messages": "log.turns"}),
        (
            {
                "input": {"system": "Be brief", "messages": TALK[:1]},
                "preferred_output": "Done",
                "non_preferred_output": "No",
            },
            {},
        ),
    ],
)
def test_a_system_message_beside_the_messages_is_kept(row, columns):
    assert chat_of(row, columns=columns) == [system("Be brief"), *TALK]
    assert preftune.check(data={"path": [row], "columns": columns})["sources"][0]["unused_columns"] == []


def test_the_messages_own_system_message_wins_over_a_column_of_another_name():
    row = {"system_prompt": "Be {{ style }}", "messages": [system("Be brief"), *TALK]}
    assert chat_of(row) == row["messages"]
    assert preftune.check(data=[row])["sources"][0]["unused_columns"] == ["system_prompt"]


def test_tools_beside_nested_messages_are_kept_and_a_stored_run_reads_neither():
    row = {"request": {"system": "Be brief", "tools": [{"name": "get_a"}], "messages": TALK}}
    columns = {"messages": "request.messages"}
    assert read([row], columns=columns)[0]["tools"][0]["function"] == {"name": "get_a"}
    assert read([row], columns=columns, version=2) == read([{"messages": TALK}])


def test_data_system_is_for_the_rows_that_have_none():
    rows = [pair("Go"), pair([user("Go")]), pair("Go", system="Own"), pair([system("Own"), user("Go")])]
    prompts = [texts(example, TOKENIZER)[0] for example in prepared(rows, TOKENIZER, system="Usual")]
    opening = "<turn>system\n{}<end>\n<turn>user\nGo<end>\n<turn>assistant\n"
    assert prompts == [opening.format(text) for text in ("Usual", "Usual", "Own", "Own")]
    assert "Usual" not in texts(prepared(rows, TOKENIZER)[0], TOKENIZER)[0]


@pytest.mark.parametrize("row", [id_pair([5], [6], [7]), pair("<turn>user\nGo<end>\n<turn>assistant\n")])
def test_data_system_is_refused_for_a_finished_prompt(row):
    with pytest.raises(InputError, match=r"row 1: .*data.system cannot be added"):
        prepared([row], TOKENIZER, system="Usual")


def test_several_unjudged_answers_are_each_an_example():
    rows = [{"prompt": "Sky?", "answers": [{"text": "blue"}, {"text": "grey"}, {"text": "clear"}]}]
    corpus = prepared(rows, TOKENIZER)
    assert [texts(example, TOKENIZER)[1:] for example in corpus] == [["blue<end>\n"], ["grey<end>\n"], ["clear<end>\n"]]
    assert corpus.counts == {"read": 1, "further_answers": 2, "kept": 3, "dropped": 0, "cut": 0}
    rows[0]["answers"][0]["reward"] = 1
    with pytest.raises(InputError, match="every answer needs"):
        prepared(rows, TOKENIZER)

import gzip
import json

import pytest
import tiny

from preftune.core.errors import InputError
from preftune.data import DataConfig, prepare, prompt_rows
from preftune.data.prompt_rows import holds_prompts_alone
from preftune.data.prompts import read_prompts

ASKED = [{"role": "user", "content": "w1 w2"}]
ANSWERED = [*ASKED, {"role": "assistant", "content": "good"}]


def read(rows=None, tokenizer=None, **settings):
    return read_prompts(DataConfig(**settings), tokenizer or tiny.tokenizer(), context=16, rows=rows)


@pytest.mark.parametrize(
    ("row", "alone"),
    [
        ({"prompt": "w1 w2"}, True),
        ({"messages": ASKED}, True),
        ({"question": "w1 w2", "answer": "7"}, True),
        ({"prompt": "w1 w2", "answers": ["7", "seven"]}, True),
        ({"messages": ANSWERED}, False),
        ({"prompt": "w1 w2", "chosen": "good", "rejected": "good"}, False),
        ({"chosen": ANSWERED, "rejected": [*ASKED, {"role": "assistant", "content": "bad"}]}, False),
        ({"prompt": "w1 w2", "completion": "good", "label": True}, False),
    ],
)
def test_a_prompt_has_the_tokens_that_it_trains_with(row, alone):
    trained = prepare(DataConfig(), tiny.tokenizer(), context=None, rows=[{"messages": ANSWERED}])
    (prompt,) = read([row])
    assert prompt.example.prompt.tolist() == trained[0].prompt.tolist()
    assert (prompt.messages, prompt.columns, prompt.example.answers) == (ASKED, row, ())
    assert holds_prompts_alone(DataConfig(), [row]) is alone


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.txt", b"\xef\xbb\xbfw1, w2\r\n\r\n[w3]\n"),
        ("p.txt.gz", gzip.compress(b"w1, w2\n[w3]")),
        ("p.txt", b'{"prompt": "w1, w2"}\n{"prompt": "[w3]"}\n'),
        ("p.csv", b'prompt\n"w1, w2"\n[w3]\n'),
        ("p.json", json.dumps(["w1, w2", "[w3]"]).encode()),
    ],
)
def test_files_of_prompts(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["[w3]"])
    assert [prompt.written for prompt in read(path=str(tmp_path / name), tokenizer=tokenizer)] == ["w1, w2", "[w3]"]


def test_a_written_row_keeps_the_columns_and_reads_back_the_same():
    (prompt,) = read([{"Query": "w1", "system": "w2", "gold": 7}], columns={"prompt": "Query"})
    row = prompt.with_answers([{"text": "good", "reward": 1}, {"text": "bad", "reward": 0}])
    assert row["gold"] == 7
    (example,) = prepare(DataConfig(), tiny.tokenizer(), context=None, rows=[row])
    assert example.prompt.tolist() == prompt.example.prompt.tolist()
    assert [answer.rank for answer in example.answers] == [0, 1]


def test_repeats_and_dropped_rows_are_counted_and_columns_stay_with_their_prompts(caplog):
    rows = [{"prompt": "w1 " * 20, "id": 0}, {"prompt": "w1", "id": 1}, {"prompt": "w1", "id": 2}, {"id": 3}]
    prompts = read([*rows, {"prompt": "w2", "id": 4}], overlong="drop", invalid="drop")
    assert [prompt.columns["id"] for prompt in prompts] == [1, 4]
    for said in ("left out 1 that repeat", "dropped 1 row longer", "dropped 1 row with an error"):
        assert said in caplog.text
    assert "blank" not in caplog.text


@pytest.mark.parametrize(
    ("row", "message"),
    [({"ask": "w1"}, "row 2.*data.columns.prompt; it has `ask`"), ({"prompt": "w1 " * 20}, "row 2.*data.overlong")],
)
def test_a_bad_row_is_named(row, message):
    with pytest.raises(InputError, match=message):
        read([{"prompt": "w1"}, row])


@pytest.mark.parametrize("limit", [None, 2])
def test_a_file_is_read_once_whether_or_not_its_tokens_are_cached(tmp_path, monkeypatch, limit):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": '{"a": 1}'}}]}
    rows = [
        {"messages": [*ASKED, call, call], "note": str(tmp_path)},
        {"prompt": [{"role": "user", "content": [{"type": "text", "text": "w3"}]}], "answer": {"a": [1]}},
        {"conversations": [{"from": "human", "value": "w4"}, {"from": "gpt", "value": "good"}]},
    ]
    path, opened, times = tiny.write_rows(tmp_path / "prompts.jsonl", rows), prompt_rows._opened, []
    monkeypatch.setattr(prompt_rows, "_opened", lambda *arguments: times.append(1) or opened(*arguments))
    for reads in (1, 2):
        assert [prompt.columns for prompt in read(path=path, limit=limit)] == rows[:limit]
        assert len(times) == reads

"""Damage costs only the damaged rows, or gives an InputError that names the data. Undamaged data always reads."""

import copy
import gzip
import io
import json
from collections import Counter
from functools import cache

import pyarrow as pa
import pytest
from data_helpers import CHATML, assistant, id_pair, make_tokenizer, pair, plain, prepared, user
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet
from rich.console import Console

from preftune.core.errors import InputError
from preftune.data import DataConfig, check, render_check
from preftune.data.formats.layouts import FIELDS

TOKENIZER = make_tokenizer(CHATML)
LIMIT = 100
CALL = assistant(None, tool_calls=[{"function": {"name": "f", "arguments": '{"a": 1}'}}])
CHAT = [user("a"), assistant("b")]
SOUND = [
    pair(system="s", weight=2, chosen_reward=1, chat_template_kwargs={"a": 1}),
    pair([user([{"type": "text", "text": "a"}])], [CALL, user("b"), assistant("c")], "d", tools=[{"name": "f"}]),
    id_pair([1], [2], [3], ref_chosen_logps=-1),
    {"chosen": "\n\nHuman: a\n\nAssistant: b", "rejected": "\n\nHuman: a\n\nAssistant: c"},
    {"chosen": CHAT, "rejected": [user("a"), assistant("c")]},
    {"instruction": "a", "input": "b", "history": [["c", "d"]], "output": "e", "kto_tag": True},
    {"messages": CHAT, "rejected_response": "c"},
    {
        "input": {"messages": [user("a")], "tools": []},
        "preferred_output": [CALL],
        "non_preferred_output": "c",
    },
    {"prompt": "a", "response_1": "b", "response_2": "c", "preference_strength": 1, "split": "train"},
    {"prompt": "a", "response": "b", "helpfulness": 1},
    {"prompt": "a", "completions": ["b", "c"], "scores": [1, 2]},
    {"prompt": "a", "answers": [{"answer": "b", "rank": 1}, {"answer": "c", "rank": 2}]},
    {"instruction": "a", "completions": [{"response": r, "annotations": {"x": {"Rating": r}}} for r in "12"]},
    {"context_with_chat_template": "a", "multi_chosen_decoded": ["b"], "rejected_decoded": "c"},
    {"prompt_ids": [1], "answers": [{"token_ids": [2, 3], "scored": [0, 1], "label": True}]},
    {"prompt": "a", "answers": [{"text": "b", "rank": 0}, {"text": "c", "rank": 1}], "final_token": True},
    {
        "chosen_input_ids": [1, 2],
        "chosen_target_ids": [2, 3],
        "rejected_input_ids": [1],
        "rejected_target_ids": [4],
    },
]
KEYS = st.sampled_from([*sorted(FIELDS), "role", "content", "text", "rank", "name", "function", "type"])
WORDS = st.sampled_from(["", " ", "user", "[]", "{}", "[1]", "<end>", "\ud800", "Human:", "1e999", "\x1b"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | WORDS | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=2),
    max_leaves=3,
)


def slots(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from slots(value[key])


@st.composite
def damaged_rows(draw):
    index = draw(st.sampled_from(range(len(SOUND))))
    rows = [copy.deepcopy(SOUND[index]) for _ in range(draw(st.integers(1, 6)))]
    for row in rows:
        holder, key = draw(st.sampled_from(list(slots(row))))
        match draw(st.integers(0, 3)):
            case 0:
                del holder[key]
            case 1:
                row[draw(KEYS)] = draw(VALUES)
            case _:
                holder[key] = draw(VALUES)
    return index, rows


def usable(rows=None, **settings):
    """The examples that are left once bad rows are dropped, after checking that each can be trained on."""
    settings = {"invalid": "drop", "overlong": "truncate", "max_tokens": LIMIT, **settings}
    result = check(DataConfig(**settings), None, context=None, rows=rows)
    render_check(json.loads(json.dumps(result, allow_nan=False)), Console(file=io.StringIO()))
    corpus = prepared(rows, TOKENIZER, vocab_size=len(TOKENIZER), **settings)
    counts = corpus.counts
    assert counts["read"] + counts.get("further_answers", 0) == counts["kept"] + counts["dropped"] + counts.get(
        "merged", 0
    )
    assert counts["kept"] == len(corpus) > 0
    for example in corpus:
        assert len(example.prompt) >= 1
        assert all(answer.length >= 1 for answer in example.answers)
        assert len(example.prompt) + max(len(answer.tokens) for answer in example.answers) <= LIMIT
        assert len(example.answers) == 1 or {0, 1} <= {answer.rank for answer in example.answers}
    again = prepared([corpus.canonical(index) for index in range(len(corpus))], TOKENIZER)
    assert list(map(plain, again)) == list(map(plain, corpus))
    return list(map(plain, corpus))


def outcome(name, rows=None, **settings):
    try:
        usable(rows, **settings)
    except InputError as error:
        return "refused" if name in str(error) else pytest.fail(f"the error does not name {name}: {error}")
    return "read"


def example_rows(row):
    """The rows that make one example. Rated answers need a second answer to be compared with."""
    return (
        [row | {"prompt": "other"}, {"prompt": "other", "response": "c", "helpfulness": 2}]
        if "helpfulness" in row
        else [row]
    )


@cache
def expected(index):
    (example,) = usable(example_rows(SOUND[index]))
    return example


@pytest.mark.parametrize("index", range(len(SOUND)))
def test_the_undamaged_rows_read(index):
    assert expected(index)


def test_damaged_rows():
    outcomes = Counter()

    @settings(max_examples=100)
    @given(damaged_rows(), st.booleans())
    def run(drawn, among_sound_rows):
        index, damaged = drawn
        if among_sound_rows:  # more of them than damaged ones, so they decide the layout
            assert usable(example_rows(SOUND[index]) + [SOUND[index]] * 6 + damaged)[0] == expected(index)
            outcomes["among sound rows"] += 1
        else:
            outcomes[outcome("the data", damaged)] += 1

    run()
    assert outcomes.keys() == {"read", "refused", "among sound rows"}


def parquet_bytes(rows):
    out = io.BytesIO()
    parquet.write_table(pa.Table.from_pylist(rows), out)
    return out.getvalue()


INSERTED = st.binary(max_size=3) | st.sampled_from([b'"', b"\n", b"\r", b",", b"[", b"\0"])
FILES = {
    "a.jsonl": (json.dumps(pair()) + "\n").encode() * 2,
    "a.json": json.dumps([pair(), pair(CHAT[:1])], indent=1).encode("utf-16"),
    "a.csv": b'prompt,completion,label\n"a\nb",c,yes\nd,e,0\n',
    "a.jsonl.gz": gzip.compress(json.dumps(pair()).encode(), mtime=0),
    "a.parquet": parquet_bytes([pair(CHAT[:1])]),
}


@pytest.mark.parametrize(("name", "examples"), list(zip(FILES, (2, 2, 2, 1, 1), strict=True)))
def test_damaged_bytes(tmp_path, name, examples):
    path, content, outcomes = tmp_path / name, FILES[name], Counter()
    path.write_bytes(content)
    assert len(usable(path=path)) == examples

    @settings(max_examples=30)
    @given(st.integers(0, len(content)), INSERTED, st.data())
    def run(start, inserted, data):
        removed = data.draw(st.sampled_from([0, len(inserted), len(content)]))
        path.write_bytes(content[:start] + inserted + content[start + removed :])
        outcomes[outcome(name, path=path)] += 1

    run()
    assert outcomes.keys() == {"read", "refused"}

import bz2
import csv
import gzip
import io
import json
import lzma

import datasets
import pandas as pd
import pyarrow as pa
import pytest
from data_helpers import assistant, pair, prepared, read, user
from pyarrow import parquet

from preftune.core.errors import InputError
from preftune.data.io import json_rows
from preftune.data.io.rows import MAX_RECORD_SIZE

ROWS = [
    pair('Say "two", then\nstop; ok?', "zwei\u2028„Stück“", "NA"),
    pair("Agent number?", "007", "null"),
    pair("[1] or {2}?", '{"a": 1}', "[1, 2]"),
]
CHATS = [pair([user("It's a\nchat")], [assistant("yes")], [assistant('"no"')])]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
ARRAY = json.dumps(ROWS, indent=2)


def table(rows=ROWS, header=None, **dialect):
    out = io.StringIO()
    csv.writer(out, **{"lineterminator": "\n", **dialect}).writerows(
        [header or list(rows[0]), *(row.values() for row in rows)]
    )
    return out.getvalue()


SAVINGS = {
    "lines.json": LINES.encode(),
    "array.jsonl": ARRAY.encode(),
    "one-line.json": json.dumps(ROWS).encode(),
    "pretty.jsonl": "\n".join(json.dumps(row, indent=1) for row in ROWS).encode(),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}).encode(),
    "bom.jsonl": LINES.encode("utf-8-sig"),
    "bom.json": ARRAY.encode("utf-8-sig"),
    "utf16.jsonl": LINES.encode("utf-16"),
    "utf16be.json": ARRAY.encode("utf-16-be"),
    "utf32.json": ARRAY.encode("utf-32"),
    "crlf-blank.jsonl": ("\r\n" + LINES.replace("\n", "\r\n  \r\n").rstrip()).encode(),
    "cr.jsonl": LINES.replace("\n", "\r").encode(),
    "a.jsonl.gz": gzip.compress(LINES.encode()),
    "a.json.zst": pa.compress(ARRAY.encode(), "zstd", asbytes=True),
    "a.csv.bz2": bz2.compress(table().encode()),
    "a.csv.xz": lzma.compress(table().encode()),
    "unpacked.jsonl.gz": LINES.encode(),
    "packed.jsonl": gzip.compress(LINES.encode()),
    "two-members.jsonl.gz": gzip.compress(LINES.encode()[:30]) + gzip.compress(LINES.encode()[30:]),
    "utf16.csv.zstd": pa.compress(table().encode("utf-16"), "zstd", asbytes=True),
    "a.csv": table().encode(),
    "table.txt": table().encode(),
    "excel.CSV": table(delimiter=";").replace("\n", "\r\n").encode("utf-8-sig"),
    "utf16.tsv": table(delimiter="\t").encode("utf-16"),
    "quoted.csv": table(header=[" Prompt", "CHOSEN ", "Rejected"], quoting=csv.QUOTE_ALL).encode(),
    "titled.csv": ("Export, week 3\n,,\n" + table() + ",,\n\n").encode(),
    "sep.csv": ("sep=;\n" + table(delimiter=";")).encode(),
    "indexed.csv": pd.DataFrame(ROWS).to_csv().encode(),
}


@pytest.mark.parametrize("name", SAVINGS)
def test_every_saving_reads_like_the_clean_rows(tmp_path, name):
    (tmp_path / name).write_bytes(SAVINGS[name])
    records = read(path=tmp_path / name)
    assert records == read(ROWS)
    assert [answer["text"] for answer in records[1]["answers"]] == ["007", "null"]


@pytest.mark.parametrize("write", [json.dumps, repr])
def test_messages_in_cells(tmp_path, write):
    (tmp_path / "a.csv").write_text(table([{key: write(value) for key, value in CHATS[0].items()}]))
    assert read(path=tmp_path / "a.csv") == read(CHATS)


def test_a_cell_may_be_longer_than_the_csv_modules_default(tmp_path):
    (tmp_path / "a.csv").write_text(table([pair("x" * 300_000)]))
    assert read(path=tmp_path / "a.csv")[0]["prompt"] == "x" * 300_000


@pytest.mark.parametrize("chunk", [1, 7, 64])
def test_an_array_is_read_across_the_edges_of_its_window(tmp_path, monkeypatch, chunk):
    monkeypatch.setattr(json_rows, "_CHUNK", chunk)
    rows = [{**row, "weight": 1.25e1, "seen": True, "none": None, "face": "\U0001f600"} for row in ROWS * 3]
    (tmp_path / "a.json").write_text(json.dumps(rows, indent=1))
    assert read(path=tmp_path / "a.json") == read(rows)


def test_an_array_may_hold_what_pythons_json_writes(tmp_path):
    rows = [pair(score=float("nan"), id=10**30, most=float("inf"), note="\ud83d")]
    (tmp_path / "a.json").write_text(json.dumps(rows))
    assert read(path=tmp_path / "a.json") == read([pair()])


FIRST = json.dumps(pair()) + "\n"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", FIRST + "\n{'prompt': 1}\n", "a.jsonl, line 3: it is not valid JSON"),
        ("a.json", f"```json\n[{FIRST}]\n```", "line 1: .*code fences"),
        ("a.jsonl", FIRST[:20] + "\n" + FIRST, "a.jsonl, line 1: it is not valid JSON"),
        ("a.jsonl", FIRST + FIRST.replace("{", '{"chosen": "x", '), "line 2: field `chosen`: .* twice"),
        ("a.json", "[" + FIRST.replace("{", '{"chosen": "x", ') + "]", "row 1: field `chosen`: .* twice"),
        ("a.jsonl", FIRST + FIRST.replace("sky", r"\ud83d"), "line 2: .*damaged or not UTF-8"),
        ("a.jsonl", FIRST.replace("sky", "café").encode("cp1252"), "line 1: .*caf.*Save the file as UTF-8"),
        ("a.jsonl", FIRST + '{"a":' + "[" * 100_000, "line 2: values are nested more than 64"),
        ("a.json", "[" * 100_000, "nested more than 64"),
        ("a.json", f"[{FIRST},{FIRST}", "line 3: .*ends before"),
        ("a.json", f"[{FIRST}{FIRST}]", "line 2: .*expected `,`"),
        ("a.csv", "prompt,chosen,rejected\na,b,c\na,b,c,d\n", "line 3: it has 4 cells and the header has 3"),
        ("a.csv", 'prompt,chosen,rejected\n"a\n\n",b,c\na,b\n', "line 5: .*`rejected` is missing"),
        ("a.csv", 'prompt,chosen,rejected\n"a,b,c\na,b,c\n', "line 2: a quote is left open"),
        ("a.csv", "prompt,chosen,chosen\na,b,c\n", "two columns are called `chosen`"),
        ("a.csv", "prompt,chosen,rejected\na,b,c\nprompt,chosen,rejected\n", "line 3: it repeats the header"),
        (
            "a.csv",
            "prompt,chosen,rejected\n\"[{'role': 'user'} {}]\",b,c\n",
            "starts like a list of messages",
        ),
        ("a.parquet", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.parquet", "PAR1 cut short", "cannot be read"),
        ("a.arrow", "ARROW1 cut short", "cannot be read"),
        ("a.arrow", b"\xff\xff\xff\xff cut short", "cannot be read"),
        ("a.json.zst", SAVINGS["a.json.zst"][:-12], "cannot be read"),
        ("a.json.zst", SAVINGS["a.json.zst"][:4] + b"damaged" * 9, "cannot be read"),
        ("a.jsonl.gz", gzip.compress(LINES.encode(), mtime=0)[:-12], "cannot be read"),
        ("a.jsonl.gz", gzip.compress(b"", mtime=0)[:10] + b"damaged" * 9, "cannot be read"),
        ("a.csv.xz", SAVINGS["a.csv.xz"][:6] + b"damaged" * 9, "cannot be read"),
        ("a.csv.bz2", SAVINGS["a.csv.bz2"][:10] + b"damaged" * 9, "cannot be read"),
        ("a.jsonl", LINES.encode("utf-16")[:-1], "cannot be decoded"),
        ("a.xlsx", b"PK\x03\x04", "cannot be read as a workbook"),
        ("a.alm", b"\x80\x04", "pickle"),
        ("a.txt", "Just some words.", "is not JSON"),
        ("a.jsonl", "", "no usable rows"),
        ("a.json", "[]", "no usable rows"),
        ("a.csv", "prompt,chosen,rejected\n", "no usable rows"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_damaged_files_are_explained(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(InputError, match=message):
        prepared(path=tmp_path / name)


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv"])
def test_a_huge_record_is_refused(tmp_path, name):
    rows = [pair(), pair("HUGE")]
    content = {"a.jsonl": "\n".join(map(json.dumps, rows)), "a.json": json.dumps(rows), "a.csv": table(rows)}
    (tmp_path / name).write_text(content[name].replace("HUGE", "x" * (MAX_RECORD_SIZE + 1)))
    with pytest.raises(InputError, match="over the limit of 16,777,216 characters"):
        read(path=tmp_path / name)


def tool_row(name, argument):
    schema = {"name": name, "parameters": {"properties": {argument: {"type": "string"}}}}
    call = {"type": "function", "function": {"name": name, "arguments": {argument: "x"}}}
    tools = [{"type": "function", "function": schema}]
    return pair([user("Go")], [assistant(None, tool_calls=[call])], [assistant("No")], tools=tools)


def test_arrow_does_not_give_one_tool_the_parameters_of_another(tmp_path):
    rows = [tool_row("f", "a"), tool_row("g", "b")]
    expected = read(rows)
    assert expected[0]["tools"][0]["function"]["parameters"] == {"properties": {"a": {"type": "string"}}}
    parquet.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    dataset = datasets.Dataset.from_list(rows)
    dataset.save_to_disk(tmp_path / "saved")
    as_json = datasets.Dataset.from_list(rows, on_mixed_types="use_json")
    as_json.to_parquet(tmp_path / "json.parquet")
    for path in ("a.parquet", "saved", "json.parquet"):
        assert read(path=tmp_path / path) == expected
    for held in (dataset, as_json, pd.read_parquet(tmp_path / "a.parquet"), iter(rows)):
        assert read(held) == expected
    assert read(dataset.select([1, 0])) == expected[::-1]


def test_class_names_say_what_a_label_means():
    rows = datasets.Dataset.from_list([{"prompt": "a", "completion": "b", "label": 0}])
    named = rows.cast_column("label", datasets.ClassLabel(names=["chosen", "rejected"]))
    assert read(named)[0]["answers"][0]["label"] is True


def test_a_missing_value_in_a_dataframe_is_not_the_text_nan():
    with pytest.raises(InputError, match="row 2: field `rejected`: it is null"):
        read(pd.DataFrame([pair(), {"prompt": "a", "chosen": "b"}]))

"""Files that would take all the memory, or hours, are refused."""

import gzip
import json

import pytest
from data_helpers import pair, read

from preftune.core.errors import InputError
from preftune.data import DataConfig
from preftune.data.io import files
from preftune.data.prompts import read_prompts


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.csv.gz", "a.txt.gz"])
def test_a_file_that_inflates_too_far(tmp_path, monkeypatch, name):
    monkeypatch.setattr(files, "MAX_INFLATED_BYTES", 2**20)
    (tmp_path / name).write_bytes(gzip.compress(b'{"prompt": "a"}\n' * 2**17))
    with pytest.raises(InputError, match=f"{name} inflates to more than"):
        read_prompts(DataConfig(path=tmp_path / name), None, context=None)


def test_millions_of_blank_lines(tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps(pair()) + "\n" * 2**22)
    with pytest.raises(InputError, match=r"line 2: more than 2,097,152 blank lines"):
        read(path=tmp_path / "a.jsonl")


@pytest.mark.parametrize("depth", [100, 450, 100_000])
@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
def test_deep_nesting(tmp_path, name, depth):
    row = json.dumps(pair(tools=[{"name": "f", "parameters": 0}])).replace("0", '{"a":[' * depth + "]}" * depth)
    (tmp_path / name).write_text(row if name.endswith("l") else f"[{row}]")
    with pytest.raises(InputError, match="nested more than 64 levels"):
        read(path=tmp_path / name)

import datasets
import pytest
from data_helpers import jsonl, pair, prepared, read

from preftune.core.errors import InputError


def prompts(**settings):
    return [record["prompt"] for record in read(**settings)]


def test_globs_lists_and_folders_are_sorted_and_each_file_has_its_own_layout(tmp_path):
    jsonl(tmp_path / "b.jsonl", [{"prompt": "b", "completion": "x", "label": 1}])
    jsonl(tmp_path / "a.jsonl", [pair("a")])
    jsonl(tmp_path / ".hidden/c.jsonl", [pair("c")])
    assert prompts(path=tmp_path) == prompts(path=tmp_path / "*.jsonl") == ["a", "b"]
    assert prompts(path=[tmp_path / "b.jsonl", tmp_path / "a.jsonl"], limit=1) == ["b"]
    with pytest.raises(InputError, match="No file matches"):
        read(path=tmp_path / "*.csv")
    with pytest.raises(InputError, match=r"does not exist. Did you mean .*a\.jsonl"):
        read(path=tmp_path / "aa.jsonl")


def test_splits_of_a_folder_are_never_mixed(tmp_path):
    for split in ("train", "test"):
        jsonl(tmp_path / "files" / f"{split}-0001.jsonl", [pair(split)])
    with pytest.raises(InputError, match="splits test, train"):
        read(path=tmp_path / "files")
    assert prompts(path=tmp_path / "files", split="train") == ["train"]
    assert prompts(path=f"{tmp_path}/files:test", split="train") == ["test"]

    splits = {split: datasets.Dataset.from_list([pair(split)]) for split in ("train", "test")}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "saved")
    assert prompts(path=tmp_path / "saved") == ["train"]
    assert prompts(path=f"{tmp_path}/saved:test") == ["test"]


def test_a_split_column(tmp_path):
    path = jsonl(tmp_path / "a.jsonl", [pair("a", split="train"), pair("b", split="val")])
    with pytest.raises(InputError, match=r"splits train, val. Choose one in data.split"):
        prepared(path=path)
    assert prompts(path=f"{path}:val") == ["b"]
    assert prepared(path=path, split="train").counts["other_split"] == 1
    with pytest.raises(InputError, match="no split 'valid'"):
        read(path=path, split="valid")


def test_hub_names(monkeypatch):
    def load_dataset(name, subset):
        if (name, subset) != ("owner/prefs", "small"):
            raise FileNotFoundError("no such dataset")
        return {split: datasets.Dataset.from_list([pair(split)]) for split in ("train_prefs", "test_prefs")}

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert prompts(path="owner/prefs", subset="small", split="train_prefs") == ["train_prefs"]
    assert prompts(path="owner/prefs:test_prefs", subset="small", split="train_prefs") == ["test_prefs"]
    with pytest.raises(InputError, match="Its splits are train_prefs, test_prefs"):
        read(path="owner/prefs", subset="small")
    with pytest.raises(InputError, match=r"not a file or folder here.*no such dataset"):
        read(path="owner/other")

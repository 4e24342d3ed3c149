"""Their ways of naming data, as `data.path`, `data.columns`, `eval.data` and `eval.holdout`."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

from preftune.conversion.draft import Draft
from preftune.conversion.trainers import LLAMA_FACTORY, SWIFT
from preftune.core.errors import InputError
from preftune.core.foreign_keys import RELATED
from preftune.data.formats.layouts import FIELDS

_GENERIC_LOADERS = ("json", "csv", "parquet", "arrow", "text")
_WHOLE = "Datasets are read whole here, with no share or count of rows for each."


def translate(draft: Draft) -> None:
    """Fill in the `data` section, and the held-out data of `eval`."""
    paths = _mixture(draft) or _paths(draft, "dataset datasets dataset_name")
    _set_paths(draft, "data.path", paths)
    if len(paths) > 1 and "max_samples" in draft.theirs:
        draft.refuse_data("max_samples", "It counts the rows of each dataset, and data.limit those of all together.")
    if draft.word("mix_strategy") not in (None, "concat"):
        draft.refuse_data("mix_strategy", _WHOLE)
    _set_paths(draft, "eval.data", _paths(draft, "eval_dataset val_dataset test_datasets"))
    validates = draft.theirs.get("eval_strategy", "no") not in ("no", False)
    if "dataset_name" in draft.theirs and validates and not draft.get("eval.data"):
        split = draft.word("dataset_test_split") or draft.assume("dataset_test_split", "test")
        draft.set("eval.data", f"{draft.theirs['dataset_name']}:{split}")
    if not draft.get("eval.data"):
        share = draft.number("val_size val_set_size split_dataset_ratio test_split_size")
        if share is None:
            draft.notes.append("Some prompts are held out here, for the verdict. eval.holdout=0 trains on all.")
        elif share >= 1:
            draft.leave(draft.key, "eval.holdout takes a fraction of the prompts, not a count.")
        else:
            draft.set("eval.holdout", share)
    if (columns := draft.take("columns")) is not None:
        if not isinstance(columns, dict):
            raise draft.wrong("a group of `column: field`")
        for column, field in columns.items():
            _column(draft, f"columns.{column}", {"query": "prompt"}.get(str(field), str(field)), column)
    _system_message(draft)
    if column := draft.word("dataset_prompt_column"):
        _column(draft, draft.key, "prompt", column)
        if draft.online not in (None, "distill") and not draft.get("data.system"):
            draft.notes.append("With plain prompts, a reward function gets each completion as text, not as messages.")


def _system_message(draft: Draft) -> None:
    text = draft.word(RELATED["data.system"])
    if text and draft.trainer is SWIFT and text.endswith(".txt"):  # ms-swift also takes a file
        try:
            text = Path(text).expanduser().read_text(encoding="utf-8")
        except (OSError, ValueError):
            if draft.asked("data.system") is None:
                raise InputError(
                    f"{draft.file}: {draft.key}: {text} cannot be read as UTF-8 text. "
                    "Run convert in the folder that ms-swift ran in, or add data.system=TEXT."
                ) from None
    draft.set("data.system", text)


def _set_paths(draft: Draft, key: str, paths: list[str]) -> None:
    draft.set(key, paths[0] if len(paths) == 1 else paths or None)


def _mixture(draft: Draft) -> list[str]:
    """Convert the alignment handbook's `dataset_mixture`, or its older `dataset_mixer`."""
    mixture = draft.take("dataset_mixture dataset_mixer")
    if mixture is None:
        return []
    key = draft.key
    if not isinstance(mixture, dict):
        raise draft.wrong("a group of datasets")
    if key == "dataset_mixture" and "datasets" in mixture:
        entries = mixture["datasets"]
        if not isinstance(entries, list) or not all(isinstance(entry, dict) and entry.get("id") for entry in entries):
            raise draft.wrong("a group with a list `datasets`, each with an id")
        if mixture.get("test_split_size"):
            draft.theirs["test_split_size"] = mixture["test_split_size"]
        names = {"id": "path", "config": "name"}
        entries = [{names.get(name, name): value for name, value in entry.items()} for entry in entries]
    else:
        splits = draft.words("dataset_splits") or ["train"]
        _set_paths(
            draft, "eval.data", [f"{name}:{split}" for name in mixture for split in splits if "train" not in split]
        )
        entries = [
            {"path": name, "split": split, "weight": share}
            for name, share in mixture.items()
            for split in splits
            if "train" in split
        ]
    return [path for number, entry in enumerate(entries) for path in _entry(draft, f"{key}.{number}", entry)]


def _paths(draft: Draft, names: str) -> list[str]:
    key = next((name for name in names.split() if name in draft.theirs), "")
    if key in ("datasets", "test_datasets"):
        entries = draft.take(key)
        if not isinstance(entries, list) or not all(isinstance(e, dict) and e.get("path") for e in entries):
            raise draft.wrong("a list of entries, each with a path")
        return [path for number, entry in enumerate(entries) for path in _entry(draft, f"{key}.{number}", entry)]
    found = draft.words(key)
    if draft.trainer is LLAMA_FACTORY:
        return [path for name in found for path in _registered(draft, key, name)]
    return [_swift_path(draft, key, name, alone=len(found) == 1) for name in found] if draft.trainer is SWIFT else found


def _entry(draft: Draft, key: str, entry: dict[Any, Any]) -> list[str]:
    """Convert one entry in a list of datasets, from Axolotl, TRL or the alignment handbook."""
    rest = {str(name): value for name, value in entry.items() if value is not None}
    path, files = str(rest.pop("path")), rest.get("data_files")
    paths = [path]
    if isinstance(files, str | list) and (path in _GENERIC_LOADERS or Path(path).is_dir()):
        folder = Path() if path in _GENERIC_LOADERS else Path(path)
        paths = [str(folder / str(file)) for file in ([files] if isinstance(files, str) else files)]
        del rest["data_files"]
    split = str(rest.pop("split", "train"))
    if not re.fullmatch(r"[\w.-]+", split):  # a slice such as train[:10%]
        draft.refuse_data(f"{key}.split", _WHOLE)
    paths = paths if split == "train" else [f"{path}:{split}" for path in paths]
    for name in ("weight", "fraction", "shards"):
        if rest.pop(name, 1) != 1:
            draft.refuse_data(f"{key}.{name}", _WHOLE)
    for name in rest.keys() & {"data_files", "data_dir"}:
        del rest[name]
        draft.refuse_data(f"{key}.{name}", "A hub dataset is read here by its subset and split, not by its files.")
    if (subset := rest.pop("name", "default")) != "default":
        _shared(draft, f"{key}.name", "data.subset", subset)
    if rest.pop("roles_to_train", ["assistant"]) not in (
        ["assistant"],
        ["gpt"],
        ["gpt", "assistant"],
        ["assistant", "gpt"],
    ):
        raise InputError(f"{draft.file}: {key}.roles_to_train: preftune learns the assistant's turns alone.")
    rest.pop("columns", None)  # the layout picks its own
    rest.pop("ds_type", None)
    if isinstance(kind := rest.pop("type", None), dict):
        rest |= {str(name): value for name, value in kind.items() if value is not None}
    elif kind:
        draft.leave(f"{key}.type", "The layout is detected. `preftune check` shows how the rows read.")
    for name, value in rest.items():
        if name == "system_prompt":
            _shared(draft, f"{key}.{name}", "data.system", value or None)
        elif name.startswith("field_"):
            _column(draft, f"{key}.{name}", name.removeprefix("field_"), value)
        else:
            draft.leave(f"{key}.{name}")
    return paths


def _column(draft: Draft, key: str, field: str, column: Any) -> None:
    if field not in FIELDS:
        draft.leave(key, f"No layout has a field {field}.")
    elif field != column:
        draft.set("data.columns", {field: column} | (draft.get("data.columns") or {}))
        if draft.get("data.columns")[field] != column:
            draft.refuse_data(key, "data.columns holds for all files, and another dataset set this field.")


def _shared(draft: Draft, key: str, ours: str, value: Any) -> None:
    if draft.get(ours) in (None, value):
        draft.set(ours, value)
    else:
        draft.refuse_data(key, f"{ours} holds for all datasets, and another set it.")


def _registered(draft: Draft, key: str, name: str) -> list[str]:
    """Look up a LLaMA-Factory dataset in its `dataset_info.json`, and return its paths."""
    folder = Path(draft.word("dataset_dir") or "data")
    for base in (Path(), *draft.file.resolve().parents):
        try:
            entry = dict(json.loads((base / folder / "dataset_info.json").read_bytes())[name])
        except (OSError, ValueError, LookupError, TypeError, RecursionError):
            continue
        if entry.get("num_samples"):
            draft.refuse_data(f"{key}.{name}.num_samples", _WHOLE)
        if "hf_hub_url" in entry:
            if entry.get("subset"):
                _shared(draft, f"{key}.{name}.subset", "data.subset", entry["subset"])
            if entry.keys() & {"columns", "tags", "folder"}:
                draft.notes.append(f"{name} is a hub dataset, so its columns are detected. Run `preftune check`.")
            return [entry["hf_hub_url"] + (f":{entry['split']}" if entry.get("split") else "")]
        if "file_name" in entry:
            return [str(base / folder / str(entry["file_name"]))]
    draft.refuse_data(f"{key}.{name}", f"{folder / 'dataset_info.json'} gives no file or hub name for it.")
    return []


def _swift_path(draft: Draft, key: str, name: str, alone: bool) -> str:
    """Parse ms-swift's `HF::name:subset#rows`, and return the dataset's path."""
    path, _, rows = re.sub(r"^(HF|MS)::", "", name, flags=re.IGNORECASE).partition("#")
    if rows.isdecimal() and alone and key == "dataset":
        draft.set("data.limit", int(rows))
        draft.notes.append("data.limit takes the first rows, where ms-swift takes a random sample.")
    elif rows:
        draft.refuse_data(f"{key}.{name}", _WHOLE)
    if ":" in path and not Path(path).exists():
        path, _, subset = path.partition(":")
        _shared(draft, f"{key}.{name}", "data.subset", subset)
    return path

"""From paths, globs, folders, hub names and rows in memory to a list of sources."""

from __future__ import annotations

import difflib
import glob
import json
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from preftune.core.console import log
from preftune.core.errors import InputError, did_you_mean, first_line
from preftune.core.images import as_seen, encode
from preftune.core.paths import file_digest
from preftune.data.io.files import DATA_SUFFIXES, WORKBOOK_SUFFIXES, inner_suffix, open_rows
from preftune.data.io.rows import MAX_DEPTH, TOO_DEEP, RowError, Rows

_HUB_NAME = re.compile(r"[A-Za-z0-9][\w.-]*/[\w.-]+")
_SPLIT_WORD = re.compile(r"(?<![a-z])(train|test|validation|valid|val|dev|eval)(?![a-z])")
_NOT_ROWS = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}
_LLAMA_FACTORY_FIELDS = {"prompt": "instruction", "query": "input", "response": "output"}
_MEMORY = "the data"


@dataclass
class Source:
    """One file, hub split or collection in memory."""

    name: str
    digest: str  # of the content and the file's suffix
    # Takes the known fields, a sheet, an encoding and `data.version`.
    open: Callable[[Collection[str], str | None, str | None, int], AbstractContextManager[Rows]]
    path: Path | None = None
    split: str | None = None  # keep only the rows whose `split` column says this
    split_named: bool = False  # given as PATH:SPLIT, so a `split` column must exist
    columns: dict[str, str] = field(default_factory=dict)  # these two come from dataset_info.json
    tags: dict[str, str] = field(default_factory=dict)


def find_sources(path: str | list[str] | None, split: str | None, subset: str | None, rows: Any = None) -> list[Source]:
    """Return the sources that `data.path`, `data.split` and `data.subset` name, or one for `rows` if they are given."""
    if rows is not None:
        return [replace(_in_memory(rows), split=split)]
    paths = [path] if isinstance(path, str) else path
    if not paths or not all(map(str.strip, paths)):
        raise InputError("No data was given. Pass --data with a file of preferences, or set data.path.")
    try:
        sources = [source for given in paths for source in _resolve(given, split, subset)]
    except OSError as error:
        raise InputError(f"{error.filename or paths[0]} cannot be read: {error.strerror}.") from None
    if subset and all(source.path for source in sources):
        log.warning("%s is not a hub dataset, so data.subset=%s is ignored", paths[0], subset)
    return sources


def path_and_split(given: str) -> tuple[str, str | None]:
    """Split `PATH:SPLIT` into its parts. The split is None if there is none, or if a file has that whole name."""
    name = os.path.expanduser(given)
    parts = None if os.path.exists(name) else re.fullmatch(r"(.{2,}):([\w.-]+)", name)
    return (parts[1], parts[2]) if parts else (name, None)


def _resolve(given: str, split: str | None, subset: str | None) -> list[Source]:
    name, own_split = path_and_split(given)
    split, named = own_split or split, own_split is not None
    if os.path.isdir(name):
        return _folder(Path(name), split, named)
    if os.path.exists(name):
        return [_file(Path(name), split, named)]
    if any(wildcard in name for wildcard in "*?["):
        matches = [Path(match) for match in sorted(glob.glob(name, recursive=True))]
        files = [path for path in matches if _holds_rows(path)]
        if not files:
            raise InputError(f"No file matches {name}. Check the pattern and the current folder.")
        return [_file(path, split, named) for path in files]
    path = Path(name)
    if _HUB_NAME.fullmatch(name) and inner_suffix(path) not in DATA_SUFFIXES:
        return [_hub(name, subset, split)]
    nearby = os.listdir(path.parent) if os.path.isdir(path.parent) else []
    close = difflib.get_close_matches(path.name, nearby, n=1)
    fix = f"Did you mean {path.with_name(close[0])}?" if close else "Check the path and the current folder."
    raise InputError(f"{name} does not exist. {fix}")


def _holds_rows(path: Path) -> bool:
    return path.is_file() and path.name not in _NOT_ROWS and not path.name.startswith("~$")  # Excel's lock file


def _file(path: Path, split: str | None = None, split_named: bool = False) -> Source:
    if not path.is_file():
        raise InputError(f"{path} is a pipe or a device, which cannot be read twice. Save the data to a file.")
    digest = file_digest(path) + inner_suffix(path)
    opener = partial(open_rows, path)
    return Source(str(path), digest, opener, path, split, split_named, *_llama_factory_names(path))


def _llama_factory_names(path: Path) -> tuple[dict[str, str], dict[str, str]]:
    """Return the column and role names that a LLaMA-Factory `dataset_info.json` gives this file."""
    info = path.with_name("dataset_info.json")
    for entry in _json_object(info).values() if info.is_file() else ():
        if isinstance(entry, dict) and entry.get("file_name") == path.name:
            columns, tags = entry.get("columns") or {}, entry.get("tags") or {}
            if not (isinstance(columns, dict) and isinstance(tags, dict)):
                raise InputError(f"{info}: `columns` and `tags` of {path.name} must be objects.")
            renamed = {_LLAMA_FACTORY_FIELDS.get(key, str(key)): str(name) for key, name in columns.items() if name}
            return renamed, {key: str(name) for key, name in tags.items()}
    return {}, {}


def _json_object(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({first_line(error)}). Correct or remove it.") from None
    return content if isinstance(content, dict) else {}


def _folder(folder: Path, split: str | None, named: bool) -> list[Source]:
    if (folder / "dataset_dict.json").is_file():
        splits = sorted(child.name for child in folder.iterdir() if (child / "state.json").is_file())
        return _folder(folder / _pick_split(str(folder), splits, split), None, False)
    if (folder / "state.json").is_file():
        try:
            shards = [folder / shard["filename"] for shard in _json_object(folder / "state.json")["_data_files"]]
        except (KeyError, TypeError):
            shards = []
        if missing := [shard for shard in shards if not shard.exists()]:
            raise InputError(f"{missing[0]} is missing from the saved dataset. Save or copy it again.")
        if shards:
            return [_file(shard, split, named) for shard in shards]
    inside = {path: path.relative_to(folder).as_posix().lower() for path in sorted(folder.rglob("*"))}
    files = [
        path
        for path, name in inside.items()
        if inner_suffix(path) in DATA_SUFFIXES and "/." not in f"/{name}" and _holds_rows(path)
    ]
    # A workbook among other data files is often what they were exported from.
    workbooks = [path for path in files if inner_suffix(path) in WORKBOOK_SUFFIXES]
    if 0 < len(workbooks) < len(files):
        log.warning("%s lies among other data files, and is not read. To read it too, list the files", workbooks[0])
        files = [path for path in files if inner_suffix(path) not in WORKBOOK_SUFFIXES]
    if not files:
        raise InputError(f"The folder {folder} has no file ending in {', '.join(DATA_SUFFIXES)}.")
    splits = sorted({word for path in files for word in _SPLIT_WORD.findall(inside[path])})
    if split:
        word = re.compile(rf"(?<![a-z]){re.escape(split.lower())}(?![a-z])")
        if chosen := [path for path in files if word.search(inside[path])]:
            return [_file(path) for path in chosen]
        if len(splits) > 1:
            raise InputError(f"{folder} has no split {split!r}. {did_you_mean(split, splits)}")
    elif len(splits) > 1:
        raise InputError(
            f"{folder} holds files of the splits {', '.join(splits)}. "
            f"Choose one, as in {folder}:{splits[0]}, or list the files."
        )
    return [_file(path, split, named) for path in files]


def _pick_split(name: str, splits: list[str], wanted: str | None) -> str:
    if wanted is None and len(splits) == 1:
        return splits[0]
    if (wanted or "train") in splits:
        return wanted or "train"
    raise InputError(
        f"{name} has no split {wanted or 'train'!r}. Its splits are {', '.join(splits) or '(none)'}: "
        f"set data.split, or write {name}:SPLIT."
    )


def _hub(name: str, subset: str | None, split: str | None) -> Source:
    import datasets

    try:
        splits = datasets.load_dataset(name, subset)
    except Exception as error:  # the hub, the network and each file format raise their own kinds
        raise InputError(
            f"{name} is not a file or folder here, and it could not be loaded as a hub dataset "
            f"({first_line(error)}). Check the path or the name, and data.subset if the dataset has subsets."
        ) from None
    chosen = _pick_split(name, [str(key) for key in splits], split)
    return _dataset(f"{name}:{chosen}", splits[chosen])


def _dataset(name: str, dataset: Any) -> Source:
    from preftune.data.io.arrow_rows import arrow_rows, batch_rows

    def batches() -> Iterator[Any]:
        for table in dataset.with_format("arrow").iter(batch_rows(dataset.features.arrow_schema)):
            yield from table.to_batches()

    digest = xxhash.xxh3_128(repr(dataset.features).encode())
    for batch in batches():
        digest.update(batch.serialize())
    return Source(name, digest.hexdigest(), lambda *_: nullcontext(Rows(arrow_rows(batches()))))


def _in_memory(rows: Any) -> Source:
    if isinstance(rows, Mapping | str | bytes) or not isinstance(rows, Iterable):
        advice = f" Pick one of its entries: {', '.join(map(str, rows))}." if isinstance(rows, Mapping) else ""
        raise InputError(
            f"data: expected a list of dicts, a datasets.Dataset or a DataFrame, got {type(rows).__name__}.{advice}"
        )
    if hasattr(rows, "with_format") and hasattr(rows, "__len__"):
        return _dataset(_MEMORY, rows)
    if hasattr(rows, "notna") and hasattr(rows, "columns") and hasattr(rows, "astype"):
        if not rows.columns.is_unique:
            raise InputError("data: two columns of the DataFrame have the same name. Rename one.")
        rows = rows.astype(object).where(rows.notna(), None).to_dict("records")
    elif not isinstance(rows, list):
        rows = list(rows.iter_rows(named=True) if hasattr(rows, "iter_rows") else rows)

    def items() -> Iterator[tuple[int, Any]]:
        for number, row in enumerate(rows, 1):
            try:
                yield number, _to_builtin(row, 0, from_arrow=False)
            except RowError as error:
                yield number, error

    digest = xxhash.xxh3_128()
    for _, row in items():
        digest.update(ascii(row).encode())
    return Source(_MEMORY, digest.hexdigest(), lambda *_: nullcontext(Rows(items())))


def _to_builtin(value: Any, depth: int, from_arrow: bool) -> Any:
    """Convert `value` to Python's built-in types.

    A NumPy array came through Arrow, so the nulls that it added are removed.
    """
    if value is None or type(value) in (str, int, float, bool):
        return value
    if depth > MAX_DEPTH:
        raise RowError(TOO_DEEP)
    if isinstance(value, Mapping):
        kept = ((key, item) for key, item in value.items() if item is not None or not from_arrow)
        return {key: _to_builtin(item, depth + 1, from_arrow) for key, item in kept}
    if isinstance(value, list | tuple):
        return [_to_builtin(item, depth + 1, from_arrow) for item in value]
    if hasattr(value, "getexif"):  # a PIL image
        try:
            return encode(as_seen(value))
        except (OSError, ValueError) as error:
            raise RowError(f"an image cannot be read ({first_line(error)}). Open or save it again") from None
    if hasattr(value, "tolist"):
        return _to_builtin(value.tolist(), depth + 1, from_arrow or isinstance(value, np.ndarray))
    return float(value) if isinstance(value, Decimal) else value

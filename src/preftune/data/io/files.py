"""Opens a file by its content: any compression, then JSON, CSV, a workbook, Parquet or Arrow."""

from __future__ import annotations

import io
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from xopen import xopen

from preftune.core.errors import InputError, first_line
from preftune.data.io.csv_rows import csv_rows, find_header, tsv_quoting
from preftune.data.io.json_rows import json_rows
from preftune.data.io.rows import PASS_A_JUDGE, PromptsAlone, Rows
from preftune.data.io.text_encoding import NAME_THE_ENCODING, open_text
from preftune.data.io.workbook_rows import workbook_rows

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
DATA_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".arrow", *WORKBOOK_SUFFIXES)
_COMPRESSED_SUFFIXES = (".gz", ".zst", ".zstd", ".bz2", ".xz")
_START_BYTES = 2**18
MAX_INFLATED_BYTES, MAX_INFLATION = 2**30, 100  # a file may pass one of these. Text inflates about 3 to 20 times
_CHECKED_BELOW = 2**27  # compressed bytes. A larger file may inflate to 12 GiB anyway, and takes long to read twice
# By name, because the libraries that xopen uses depend on the platform. `error` is zlib's.
_DECOMPRESSION_ERRORS = ("error", "IsalError", "LZMAError", "ZstdError")
_NOT_DATA = {
    b"version https://git-lfs": "is a Git LFS pointer: the content was never pulled. Run `git lfs pull`",
    **dict.fromkeys(
        (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"),
        "looks like a pickle, which could run code when loaded. Export the rows as JSON Lines",
    ),
    b"<!DOCTYPE": "is a web page. Download the raw file",
    b"<!doctype": "is a web page. Download the raw file",
}


def inner_suffix(path: Path) -> str:
    """Return the file's suffix, ignoring any compression: `.csv` for `a.CSV.gz`."""
    suffixes = [suffix.lower() for suffix in path.suffixes if suffix.lower() not in _COMPRESSED_SUFFIXES]
    return suffixes[-1] if suffixes else ""


@contextmanager
def open_rows(
    path: Path, fields: Collection[str], sheet: str | None, encoding: str | None, version: int
) -> Iterator[Rows]:
    """Open a data file of any supported format, and yield its `Rows`. A table's header is recognised by `fields`."""
    with open_bytes(path) as stream:
        yield _rows(path, stream, fields, sheet, encoding, version)


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """Open a file, and yield a stream of its decompressed bytes.

    A fault in reading or decoding it becomes an InputError.
    """
    try:
        # Given a file without a name, xopen goes by the content, and not by a suffix that may be wrong.
        with (
            path.open("rb") as named,
            open(named.fileno(), "rb", closefd=False) as file,
            xopen(file, "rb", threads=0) as stream,
        ):
            _check_inflation(path, stream, os.fstat(file.fileno()).st_size)
            yield stream
    except UnicodeError as error:
        raise InputError(f"{path} cannot be decoded ({first_line(error)}). {NAME_THE_ENCODING}.") from None
    except Exception as error:
        if not (isinstance(error, OSError | EOFError | OverflowError) or type(error).__name__ in _DECOMPRESSION_ERRORS):
            raise
        raise InputError(
            f"{path} cannot be read: {first_line(error)}. If it is damaged or cut short, get it again."
        ) from None


def _check_inflation(path: Path, stream: IO[bytes], size: int) -> None:
    if size >= _CHECKED_BELOW:
        return
    left = max(MAX_INFLATED_BYTES, MAX_INFLATION * size)
    while chunk := stream.read(2**22):
        if (left := left - len(chunk)) < 0:
            raise InputError(
                f"{path} inflates to more than 1 GiB and more than {MAX_INFLATION} times its size, which is the limit. "
                "If it is the right file, decompress it first."
            )
    stream.seek(0)


def _rows(
    path: Path, stream: IO[bytes], fields: Collection[str], sheet: str | None, encoding: str | None, version: int
) -> Rows:
    start, suffix = stream.read(_START_BYTES), inner_suffix(path)
    stream.seek(0)
    for magic, problem in _NOT_DATA.items():
        if start.startswith(magic):
            raise InputError(f"{path} {problem}.")
    if start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        return workbook_rows(str(path), stream, fields, sheet, version)
    if start.startswith((b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")):
        from preftune.data.io.arrow_rows import file_rows  # pyarrow is slow to import

        return Rows(file_rows(stream, start))
    starts_like_json = start.lstrip().startswith((b"{", b"["))
    if suffix in (".parquet", ".arrow") and not starts_like_json:
        raise InputError(f"{path} is not the Parquet or Arrow file that its name says. Export it again.")

    is_table = suffix in (".csv", ".tsv")
    file = open_text(stream, encoding)
    head = start.decode(file.encoding, errors="replace").lstrip("\ufeff")
    if "\0" in head[:1024]:
        raise InputError(f"{path} holds NUL bytes, so it is not text. Export the rows as JSON Lines.")
    rows = _text_rows(path, file, head, is_table, fields)
    rows.encoding = file.encoding.removesuffix("-sig")
    rows.notes += [] if sheet is None else [f"it is not a workbook, so data.sheet={sheet} does not apply"]
    return rows


def _text_rows(path: Path, file: io.TextIOWrapper, head: str, is_table: bool, fields: Collection[str]) -> Rows:
    if head.strip() and not head.lstrip().startswith('{"' if is_table else ("{", "[")):
        header = find_header(head, fields)
        if is_table or header.known > 1:
            notes = [f"the header is on line {header.line + 1}; the lines above it are not read"] if header.line else []
            quotes_wrap, doubt = tsv_quoting(str(path), file, header) if header.delimiter == "\t" else (True, "")
            return Rows(
                csv_rows(str(path), file, header, quotes_wrap),
                "line",
                all_text=True,
                decimal_commas=header.delimiter == ";",
                notes=notes,
                doubt=doubt,
            )
        if "{" not in head:
            hint = f" {PASS_A_JUDGE}" if inner_suffix(path) in (".txt", "") else ""
            raise PromptsAlone(
                f"{path} is not JSON, JSON Lines, a workbook, Parquet or Arrow. If it is a table, name it .csv or .tsv."
                + hint
            )
    if "\n" in head or "\r" not in head:
        file.reconfigure(newline="\n")  # a lone \r ends a line only in files that have no \n
    return json_rows(str(path), file, head)

"""Opens a file by what it holds: compression, text encoding, and JSON, CSV, Parquet or Arrow."""

from __future__ import annotations

import bz2
import codecs
import gzip
import io
import lzma
import zlib
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

from preftune.core.errors import InputError, first_line
from preftune.data.io.csv_rows import csv_rows, find_header
from preftune.data.io.json_rows import json_lines, json_values, wrapped_rows
from preftune.data.io.rows import Rows

DATA_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".arrow")
_COMPRESSED_SUFFIXES = (".gz", ".zst", ".zstd", ".bz2", ".xz")
_SNIFF_BYTES = 2**18
_NOT_DATA = {
    b"version https://git-lfs": "is a Git LFS pointer: the content was never pulled. Run `git lfs pull`",
    b"PK\x03\x04": "is a zip archive or an Excel workbook. Unpack it, or save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "is an Excel workbook. Save the sheet as CSV",
    b"\x80": "looks like a pickle, which could run code when loaded. Export the rows as JSON Lines",
    b"<!DOCTYPE": "is a web page. Download the raw file",
    b"<!doctype": "is a web page. Download the raw file",
}


def inner_suffix(path: Path) -> str:
    """The suffix under any compression: `.csv` for `a.CSV.gz`."""
    suffixes = [suffix.lower() for suffix in path.suffixes if suffix.lower() not in _COMPRESSED_SUFFIXES]
    return suffixes[-1] if suffixes else ""


@contextmanager
def open_rows(name: str, path: Path, fields: Collection[str]) -> Iterator[Rows]:
    """`fields` are the names by which a table's header is known."""
    with ExitStack() as stack:
        with _explain_errors(name):
            rows = _open(name, path, fields, stack)
        rows.items = _guarded(name, rows.items)
        yield rows


def _open(name: str, path: Path, fields: Collection[str], stack: ExitStack) -> Rows:
    with _decompressed(path) as probe:
        start = probe.read(_SNIFF_BYTES)
    for magic, problem in _NOT_DATA.items():
        if start.startswith(magic):
            raise InputError(f"{name} {problem}.")
    stream = stack.enter_context(_decompressed(path))
    if start.startswith((b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")):
        from preftune.data.io.arrow_rows import file_rows  # pyarrow is slow to import, and text needs none

        return Rows(file_rows(stream, start))
    if inner_suffix(path) in (".parquet", ".arrow") and not start.lstrip().startswith((b"{", b"[")):
        raise InputError(f"{name} is not the Parquet or Arrow file that its name says. Export it again.")

    encoding = _encoding(start)
    head = start.decode(encoding, errors="replace").lstrip("\ufeff")
    if "\0" in head[:1024]:
        raise InputError(f"{name} holds NUL bytes, so it is not text. Export the rows as JSON Lines.")
    # Undecodable bytes survive as lone surrogates, so that the error can name their row.
    errors = "surrogateescape" if encoding == "utf-8-sig" else "strict"
    is_table = inner_suffix(path) in (".csv", ".tsv")
    if not head.lstrip().startswith('{"' if is_table else ("{", "[")) and head.strip():
        header = find_header(head, fields)
        if is_table or header.known > 1:
            file = io.TextIOWrapper(stream, encoding, errors, newline=None)
            note = f"the header is on line {header.line + 1}; the lines above it are not read"
            return Rows(csv_rows(name, file, header), "line", all_text=True, note=note if header.line else "")
        if "{" not in head:
            raise InputError(
                f"{name} is not JSON, JSON Lines, Parquet or Arrow. If it is a table, name it .csv or .tsv."
            )
    only_returns = "\n" not in head and "\r" in head
    file = io.TextIOWrapper(stream, encoding, errors, newline=None if only_returns else "\n")
    if _has_a_row_a_line(head.replace("\r", "\n")):
        return _unwrapped(Rows(json_lines(name, file), "line"))
    return _unwrapped(Rows(json_values(name, file)))


def _has_a_row_a_line(head: str) -> bool:
    first, _, rest = head.lstrip().partition("\n")
    if first.startswith("["):
        return False
    return not first.startswith("{") or first.rstrip().endswith("}") or rest.lstrip("\n").startswith("{")


def _unwrapped(rows: Rows) -> Rows:
    first = list(islice(rows.items, 2))
    if len(first) == 1 and (inner := wrapped_rows(first[0][1])):
        return Rows(enumerate(inner, 1))
    rows.items = chain(first, rows.items)
    return rows


def _decompressed(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        magic = file.read(6)
    opened: Any
    if magic.startswith(b"\x1f\x8b"):
        opened = gzip.open(path)  # noqa: SIM115
    elif magic.startswith(b"\x28\xb5\x2f\xfd"):
        import pyarrow as pa

        opened = io.BufferedReader(pa.CompressedInputStream(pa.OSFile(str(path)), "zstd"))
    elif magic.startswith(b"BZh") and magic[4:] == b"1A":
        opened = bz2.open(path)  # noqa: SIM115
    elif magic == b"\xfd7zXZ\x00":
        opened = lzma.open(path)  # noqa: SIM115
    else:
        opened = path.open("rb")
    return opened


def _encoding(start: bytes) -> str:
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    zeros = [byte == 0 for byte in start[:4]]
    if zeros == [False, True, False, True]:
        return "utf-16-le"
    return "utf-16-be" if zeros == [True, False, True, False] else "utf-8-sig"


def _guarded(name: str, items: Iterator[tuple[int, Any]]) -> Iterator[tuple[int, Any]]:
    with _explain_errors(name):
        yield from items


@contextmanager
def _explain_errors(name: str) -> Iterator[None]:
    try:
        yield
    except UnicodeError as error:
        raise InputError(f"{name} cannot be decoded ({first_line(error)}). Save it as UTF-8.") from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError, OverflowError) as error:
        raise InputError(
            f"{name} cannot be read: {first_line(error)}. If it is damaged or cut short, get it again."
        ) from None

"""A file's bytes as text: Unicode, or the code page that `data.encoding` names."""

from __future__ import annotations

import codecs
import io
import json
from typing import IO

from preftune.data.io.rows import RowError

NAME_THE_ENCODING = "Save the file as UTF-8, or name its code page in data.encoding, such as cp1252 or cp1254"


def open_text(stream: IO[bytes], code_page: str | None) -> io.TextIOWrapper:
    """Wrap a byte stream as text.

    `code_page` applies only if the file is not Unicode, since a run may read several files.
    """
    encoding: str = json.detect_encoding(stream.read(4))  # by the byte-order mark or zero bytes
    stream.seek(0)
    if code_page and encoding == "utf-8" and not _holds_utf8(stream):
        encoding = code_page
    stream.seek(0)
    # An invalid byte becomes a lone surrogate, so that the error can name its row.
    return io.TextIOWrapper(
        stream, encoding, "strict" if encoding.startswith(("utf-16", "utf-32")) else "surrogateescape"
    )


def _holds_utf8(stream: IO[bytes]) -> bool:
    """Return whether the stream is valid UTF-8 with more than ASCII in it."""
    try:
        return sum(not text.isascii() for text in codecs.iterdecode(iter(lambda: stream.read(2**20), b""), "utf-8")) > 0
    except UnicodeDecodeError:
        return False


def as_utf8(text: str) -> bytes:
    """Encode text as UTF-8, and raise `RowError` if it holds a byte that could not be decoded when the file was
    read.
    """
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        near = text[max(error.start - 20, 0) : error.start].rpartition('"')[2] + "\ufffd"
        raise RowError(f"the text at {near!r} is damaged or not UTF-8. {NAME_THE_ENCODING}") from None

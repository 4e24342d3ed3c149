"""A text file with one entry a line."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from preftune.core.errors import InputError
from preftune.data.io.files import open_bytes
from preftune.data.io.rows import Rows, bounded_lines
from preftune.data.io.text_encoding import open_text


@contextmanager
def text_lines(path: Path, encoding: str | None) -> Iterator[Rows | None]:
    """Yield a text file's non-blank lines as `Rows`, or None if the file is binary or holds JSON."""
    with open_bytes(path) as stream:
        file = open_text(stream, encoding)
        head = file.read(4096)
        file.seek(0)
        if "\0" in head or "".join(head[:200].split()).startswith(('{"', '[{"', '["')):
            yield None
            return
        lines = enumerate(bounded_lines(str(path), file), 1)
        items = ((number, line.rstrip("\n")) for number, line in lines if line.strip())
        yield Rows(items, "line", encoding=file.encoding.removesuffix("-sig"))


def whole_text(path: Path, encoding: str | None) -> str:
    """Return a file's whole text, decompressed and decoded."""
    if not path.is_file():
        raise InputError(f"{path} is no file. Check the path.")
    with open_bytes(path) as stream:
        return "".join(bounded_lines(str(path), open_text(stream, encoding)))

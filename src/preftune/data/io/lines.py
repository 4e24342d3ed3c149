"""A text file with one entry a line."""

from __future__ import annotations

import io
from pathlib import Path

from xopen import xopen

from preftune.core.errors import InputError, first_line
from preftune.data.io.rows import Rows
from preftune.data.io.text_encoding import detect_encoding


def text_lines(path: Path) -> Rows | None:
    """The lines that are not blank, or None where the file is binary, or JSON under another name."""
    try:
        with xopen(path, "rb", threads=0) as stream:
            content = io.BytesIO(stream.read())
        encoding, warning = detect_encoding(content, unicode_only=False)
        # An invalid byte becomes a lone surrogate, so that the error can name its line.
        text = content.read().decode(encoding, "strict" if "16" in encoding or "32" in encoding else "surrogateescape")
    except (OSError, EOFError, UnicodeError) as error:
        raise InputError(f"{path} cannot be read: {first_line(error)}. Save it as UTF-8 text.") from None
    if "\0" in text or "".join(text[:200].split()).startswith(('{"', '[{"', '["')):
        return None
    lines = enumerate((line.rstrip("\r\n") for line in io.StringIO(text, newline=None)), 1)
    items = ((number, line) for number, line in lines if line.strip())
    return Rows(items, "line", encoding=encoding.removesuffix("-sig"), warnings=[warning] if warning else [])

"""The character encoding of a text file: UTF-8, UTF-16, UTF-32, or cp1252 as Excel writes it on Windows."""

from __future__ import annotations

import json
import math
import re
from itertools import islice
from typing import IO

from charset_normalizer import from_bytes

_SAMPLE_LINES = 200
_LINE_BYTES = 4096
# The library counts accents and symbols as signs of a wrong encoding. Its default of 0.2 refuses short French rows.
_MAX_CHAOS = 0.75
_COMMON_SYMBOLS = "€£°".encode("cp1252")


def detect_encoding(file: IO[bytes], unicode_only: bool) -> tuple[str, str]:
    """The encoding, and a warning if it is a guess. Leaves `file` at its start."""
    encoding = json.detect_encoding(file.read(4))  # by the byte-order mark or zero bytes, so never a guess
    file.seek(0)
    if encoding != "utf-8" or unicode_only:
        return encoding, ""
    lines = iter(lambda: file.readline(_LINE_BYTES), b"")
    header = next(lines, b"")
    sample = header + b"".join(islice((line for line in lines if not line.isascii()), _SAMPLE_LINES))
    file.seek(0)
    # Damaged UTF-8 is still UTF-8. Read as cp1252, all its sound characters would be garbled.
    as_utf8 = sample.decode("utf-8", "ignore").encode()
    if len(sample) - len(as_utf8) <= len(as_utf8) - len(sample.decode("ascii", "ignore")):
        return encoding, ""
    # Only cp1252 is offered. Given every code page, the library reads `£5` as `Ł5`.
    match = from_bytes(sample.translate(None, _COMMON_SYMBOLS), cp_isolation=["cp1252"], threshold=math.inf).best()
    if match is None or match.chaos > _MAX_CHAOS:
        return encoding, ""
    excerpt = re.findall(r"[ -~]{0,20}[^\0-\x7f][^\r\n]{0,20}", sample.decode("cp1252", "replace"))[0]
    return "cp1252", (
        f"it is not UTF-8, so it was read as cp1252 (Windows, Western Europe), as in {excerpt!r}. "
        "If that looks wrong, save it as CSV UTF-8"
    )

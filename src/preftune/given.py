"""What a Python caller may pass in place of paths."""

from dataclasses import dataclass
from typing import Any


@dataclass
class Given:
    model: Any = None
    tokenizer: Any = None
    rows: Any = None

"""Write docs/config.md from the schema. A test holds the page to this output."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path
from typing import get_origin

from pydantic import BaseModel

from preftune.config import Config
from preftune.core.section import sections_in

PAGE = Path(__file__).parents[1] / "docs" / "config.md"
INTRODUCTION = """\
# Config reference

<!-- Written by scripts/config_reference.py from the schema. Edit the schema's docstrings, not this page. -->

One schema serves YAML files, `KEY=VALUE` overrides and Python keywords. Later beats earlier: defaults, the file,
the flags, the overrides. An unknown key is an error, and so is one that has no effect.

```sh
preftune train base.yaml --out runs/a optim.lr=1e-6 objective.beta=0.05 'lora.targets=[q_proj,v_proj]'
```

- Relative paths start from the current folder, also inside a config file.
- Where a key takes a count or a fraction, `1` is a count and `1.0` is the whole.
- A duration is written `90m`, `1h30m`, `01:30:00` or `2-00:00:00`.
- In a list of objectives, name an entry by its number: `objective.0.beta=0.2`. [Objectives](objectives.md) has
  their parameters.
- Token and reference caches live in `$PREFTUNE_CACHE`, by default `~/.cache/preftune`. They are safe to delete
  between runs.
"""
HEADER = "| Key | Default | Meaning |\n|---|---|---|"


def rows(section: type[BaseModel], prefix: str) -> Iterator[str]:
    for name, field in section.model_fields.items():
        inner = next(sections_in(field.annotation), None)
        if inner is None:
            default = None if field.is_required() else field.get_default(call_default_factory=True)
            shown = "" if default in (None, [], {}) else f"`{json.dumps(default).strip(chr(34))}`"
            meaning = " ".join(field.description.split()).replace("|", "\\|")
            yield f"| `{prefix}{name}` | {shown} | {meaning} |"
        elif prefix:
            yield from rows(inner, f"{prefix}{name}.{'NAME.' * (get_origin(field.annotation) is dict)}")


def page() -> str:
    parts = [INTRODUCTION, HEADER, *rows(Config, "")]
    for name, field in Config.model_fields.items():
        is_named = get_origin(field.annotation) is dict
        for section in sections_in(field.annotation):
            parts += [f"\n## {name}\n", HEADER, *rows(section, f"{name}.{'NAME.' * is_named}")]
    return "\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")

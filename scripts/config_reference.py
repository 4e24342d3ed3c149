"""Write docs/config.md from the schema. A test holds the page to this output."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path
from typing import get_origin

from pydantic import BaseModel

from preftune.config import Config
from preftune.core.key_usage import Command, Resuming, TakenBy, mark_of
from preftune.core.section import sections_in

PAGE = Path(__file__).parents[1] / "docs" / "config.md"
INTRODUCTION = """\
# Config reference

<!-- Written by scripts/config_reference.py from the schema. Edit the schema's docstrings, not this page. -->

YAML files, `KEY=VALUE` overrides and Python keywords all have the same keys. A file overrides the defaults, flags such
as `--model` override the file, and `KEY=VALUE` overrides them all. An unknown key is an error, and so is a key that
would have no effect.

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

**Taken by** lists the commands on which a key has an effect. The others refuse it, except that `sample` only warns.

| Name | Stands for |
|---|---|
| offline | `train` on the answers in a file |
| online | `train` on answers that the model samples |
| runs | `train`, `rounds` and `antislop` |
| tuning | `train`, `rounds`, `antislop` and [`preftune.Trainer`](trainer.md) |

`plan` and `sweep` take the keys of `train`. `check` and `score` accept a training config, and read what they need.

**On resuming** says what `--resume` requires. A key with nothing in that column may change freely.

| It says | The key |
|---|---|
| fixed | Must have the value that the run began with |
| same content | May change if it leads to the same weights, tokens or scores. So a file may move |

`reference.mode` cannot change to or from `data`. With `optim.name=adamw8bit`, the sharding cannot change either.
"""
HEADER = "| Key | Default | Meaning | Taken by | On resuming |\n|---|---|---|---|---|"
# The widest first, so that each takes the place of its parts.
NAMES = {
    Command.ALL: "all",
    Command.TUNING: "tuning",
    Command.RUNS: "runs",
    Command.TRAIN: "`train`",
    Command.OFFLINE: "offline",
    Command.ONLINE: "online",
    Command.ROUNDS: "`rounds`",
    Command.ANTISLOP: "`antislop`",
    Command.SAMPLE: "`sample`",
    Command.EVAL: "`eval`",
    Command.EXPORT: "`export`",
    Command.TRAINER: "`Trainer`",
}


def named(commands: Command) -> str:
    """Return a set of commands in the page's words."""
    words = []
    for group, name in NAMES.items():
        if group in commands:
            words.append(name)
            commands &= ~group
    return ", ".join(words)


def on_resuming(key: str) -> str:
    """Return what resuming requires of a key. What `train` fixes is also fixed in each run of a job."""
    mark, takers = mark_of(Config, key, Resuming), mark_of(Config, key, TakenBy).commands
    fixed_in = mark.fixed_in & takers
    if mark.by_content:
        return f"same content; fixed in {named(fixed_in)}" if fixed_in else "same content"
    return "fixed" if fixed_in else ""


def rows(section: type[BaseModel], prefix: str) -> Iterator[str]:
    for name, field in section.model_fields.items():
        inner = next(sections_in(field.annotation), None)
        if inner is None:
            default = None if field.is_required() else field.get_default(call_default_factory=True)
            shown = "" if default in (None, [], {}) else f"`{json.dumps(default).strip(chr(34))}`"
            meaning = " ".join(field.description.split()).replace("|", "\\|")
            key = prefix + name
            takers = named(mark_of(Config, key, TakenBy).commands)
            yield f"| `{key}` | {shown} | {meaning} | {takers} | {on_resuming(key)} |"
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

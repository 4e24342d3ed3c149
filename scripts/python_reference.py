"""Write docs/python.md from the docstrings of the public names. A test holds the page to this output."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import preftune
import preftune.objectives

PAGE = Path(__file__).parents[1] / "docs" / "python.md"
INTRODUCTION = """\
# Python reference

<!-- Written by scripts/python_reference.py from the docstrings. Edit those, not this page. -->

Each function does what the command of the same name does, and `evaluate` is `preftune eval`. `config` is the path of a
YAML file. `**sections` are the sections of [the config](config.md), each as a dict, and they override that file:

```python
import preftune

run = preftune.train(model="MODEL", data="pairs.jsonl", out="runs/a", lora={"rank": 16}, optim={"lr": 1e-5})
```

The names on this page keep working in later releases. Everything else in the package is internal.
[The Trainer](trainer.md) and [Your own objective](objectives.md#your-own-objective) explain how to use the classes.
"""
# The public members of each class. Their other members are internal, even without an underscore.
MEMBERS = {
    "Run": ["model_path", "status", "metrics"],
    "Trainer": [
        "sample",
        "forward_backward",
        "optim_step",
        "zero_grad",
        "logprobs",
        "save",
        "save_state",
        "load_state",
        "close",
        "step",
        "tokenizer",
    ],
    "PairObjective": ["loss", "reward"],
    "UnpairedObjective": ["loss", "reward"],
}
# A type alias cannot have a docstring.
ALIASES = {
    "PackLoss": "The type of a function that takes one pack's scores and the running totals of the metrics, and "
    "returns that pack's\nshare of the batch's loss."
}
CONSTRUCTED_BY_USERS = {"Trainer"}
LINE_LENGTH = 116


def call(name: str, function: Any) -> str:
    """Return a code block with a function's parameters and defaults, without `self` and the type hints."""
    parameters = [one for one in inspect.signature(function).parameters.values() if one.name != "self"]
    text = name + str(inspect.Signature([one.replace(annotation=one.empty) for one in parameters]))
    if len(text) > LINE_LENGTH:
        cut = text.rindex(", ", 0, LINE_LENGTH) + 1
        text = f"{text[:cut]}\n{' ' * len(name)}{text[cut:]}"
    return f"```python\n{text}\n```"


def described(name: str, value: Any) -> str:
    """Return a docstring. A public name without one is an error."""
    if not (text := inspect.getdoc(value)):
        raise ValueError(f"{name} is public, so it needs a docstring.")
    return text


def entry(module: str, name: str, value: Any) -> Iterator[str]:
    """Yield the paragraphs about one function or class."""
    yield f"### {module}.{name}"
    if name in ALIASES:
        yield ALIASES[name]
        return
    if not inspect.isclass(value) or name in CONSTRUCTED_BY_USERS:
        yield call(name, value)
    yield described(name, value)
    for member in MEMBERS.get(name, []):
        found = inspect.getattr_static(value, member)
        yield f"#### {name}.{member}"
        if not isinstance(found, property):
            yield call(member, found)
        yield described(f"{name}.{member}", getattr(value, member))


def page() -> str:
    """Return the whole page."""
    names = {name: getattr(preftune, name) for name in preftune.__all__}
    functions = {name: value for name, value in names.items() if not inspect.isclass(value)}
    groups = [
        ("Functions", "preftune", {"train": functions["train"]} | functions),
        ("Classes", "preftune", {name: value for name, value in names.items() if name not in functions}),
        (
            "Objectives",
            "preftune.objectives",
            {name: getattr(preftune.objectives, name) for name in preftune.objectives.__all__},
        ),
    ]
    parts = [INTRODUCTION.rstrip()]
    for title, module, values in groups:
        parts.append(f"## {title}")
        for name, value in values.items():
            parts += entry(module, name, value)
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")

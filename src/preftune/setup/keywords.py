"""The keywords of a Python call, as a config and the objects that stand in for paths."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from typing import Any

from preftune.config import Config, load_config
from preftune.core.errors import InputError
from preftune.setup.arguments import InMemory
from preftune.setup.peft_config import is_peft_config, lora_section

PathLike = str | os.PathLike[str]


def parse_arguments(
    file: PathLike | None, model: Any, data: Any, tokenizer: Any, sections: dict[str, Any]
) -> tuple[Config, InMemory]:
    """Return the config that a call's arguments make, and the objects among them that stand in for paths."""
    settings, objects = settings_of(model, data, tokenizer, sections)
    return load_config(config_file(file), settings), objects


def config_file(file: Any) -> PathLike | None:
    """Return a call's first argument, or refuse it if it is no path."""
    if file is not None and not isinstance(file, str | os.PathLike):
        raise InputError("The first argument is a YAML file's path. Pass the rest by keyword: model=, data=, ...")
    return file


def settings_of(model: Any, data: Any, tokenizer: Any, sections: dict[str, Any]) -> tuple[dict[str, Any], InMemory]:
    """Return the keywords as settings, with the objects among them set apart."""
    sections = dict(sections)
    objects = InMemory(callbacks=sections.pop("callbacks", ()))
    if not isinstance(objects.callbacks, Sequence) or not all(map(callable, objects.callbacks)):
        raise InputError("callbacks: expected a list of functions, each of which takes a line of metrics.")
    model_section, objects.model = section_and_object(model)
    data_section, objects.rows = section_and_object(data)
    if isinstance(tokenizer, str | os.PathLike):
        model_section["tokenizer"] = tokenizer
    elif hasattr(tokenizer, "image_processor"):
        objects.tokenizer, objects.processor = tokenizer.tokenizer, tokenizer
    else:
        objects.tokenizer = tokenizer
    if is_peft_config(sections.get("lora")):
        objects.lora, sections = sections["lora"], sections | {"lora": lora_section(sections["lora"])}
    if (judge := sections.get("judge")) is not None and not isinstance(judge, str | os.PathLike):
        judge = dict(judge) if type(judge) is dict else {"function": judge}
        function = judge.get("function")
        if not all(isinstance(one, str) for one in (function if isinstance(function, list | tuple) else [function])):
            objects.judge = judge.pop("function", None)
        sections = sections | {"judge": judge}
    if "teacher" in sections:
        sections["teacher"], objects.teacher = section_and_object(sections["teacher"])
    if type(mix := sections.get("mix")) is dict:
        sections["mix"] = {name: _mix_section(name, entry, objects) for name, entry in mix.items()}
    if type(env := sections.get("env")) is dict:
        sections |= {"env": {key: _named(value, objects.env) for key, value in env.items()}}
    if type(held_out := sections.get("eval")) is dict:
        sections = sections | {"eval": (held_out := dict(held_out))}
        for key, field in (("data", "validation_rows"), ("test_data", "test_rows")):
            if (rows := section_and_object({"path": held_out.get(key)})[1]) is not None:
                held_out[key] = None
                setattr(objects, field, rows)
        if type(checks := held_out.get("checks")) is dict:
            held_out["checks"] = {name: _check_section(name, one, objects) for name, one in checks.items()}
    return sections | {"model": model_section, "data": data_section}, objects


def _mix_section(name: str, entry: Any, objects: InMemory) -> Any:
    """Set a source's rows aside, if it has rows in place of a path."""
    section, rows = section_and_object(entry.get("data")) if type(entry) is dict else ({}, None)
    if rows is None:
        return entry
    objects.mix_rows[name] = list(rows) if isinstance(rows, Iterator) else rows  # they are read more than once
    return entry | {"data": section}


def _check_section(name: str, check: Any, objects: InMemory) -> Any:
    """Return a check's settings. A judge that is a Python object moves to `objects`, and its name stays."""
    judge = check.get("judge") if type(check) is dict else None
    function = judge.get("function") if type(judge) is dict else judge
    if not any(map(callable, function if isinstance(function, list | tuple) else [function])):
        return check
    objects.check_judges[name] = function
    return check | {"judge": _named(judge, {})}


def _named(value: Any, objects: dict[str, Any]) -> Any:
    """Replace each function or class in `value` by its import path, and store it in `objects` under that path."""
    if isinstance(value, list | tuple):
        return [_named(item, objects) for item in value]
    if isinstance(value, dict):
        return {key: _named(item, objects) for key, item in value.items()}
    if not callable(value):
        return value
    own = getattr(value, "func", value)
    path = f"{getattr(own, '__module__', '')}:{getattr(own, '__qualname__', type(own).__qualname__)}"
    while objects.setdefault(path, value) is not value:
        path += "#"
    return path


def section_and_object(value: Any) -> tuple[dict[str, Any], Any]:
    """Split an argument into its section's settings and the object given in place of a path, if any."""
    if value is None:
        return {}, None
    # A subclass of dict, such as a DatasetDict, is data.
    section = dict(value) if type(value) is dict else {"path": value}
    path = section.get("path")
    items = path if isinstance(path, list | tuple) and path else [path]
    if path is None or all(isinstance(item, str | os.PathLike) for item in items):
        return section, None
    return section | {"path": None}, path

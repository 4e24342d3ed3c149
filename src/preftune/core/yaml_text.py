"""YAML as people expect it: `1e-5` is a number, `no` and `007` are text, and a repeated key is an error."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any, ClassVar

import yaml

from preftune.core.errors import InputError

_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9_]*)",
    "float": r"[-+]?((\d+\.\d*|\.\d+)([eE][-+]?\d+)?|\d+[eE][-+]?\d+)",
    "merge": r"<<",
}


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is set twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)

    def construct_scalar(self, node: Any) -> Any:
        if not node.style and ":\xa0" in node.value:
            raise yaml.MarkedYAMLError(problem="a no-break space follows a colon", problem_mark=node.start_mark)
        return super().construct_scalar(node)


class _Dumper(yaml.SafeDumper):
    """Quotes whatever our loader, or a stricter one, would not read back as text."""


for _tag, _pattern in _SCALARS.items():
    for _side in (_Loader, _Dumper):
        _side.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"^({_pattern})$"), None)


def parse_yaml(text: str | bytes, name: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{name}{line}: not valid YAML: {error.problem}.") from None
    except yaml.reader.ReaderError as error:
        raise InputError(f"{name}: not readable text at byte {error.position}. Save it as UTF-8.") from None
    except (RecursionError, ValueError) as error:
        raise InputError(f"{name}: not valid YAML: {error}.") from None


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        values = parse_yaml(path.read_bytes(), str(path))
    except OSError as error:
        raise InputError(f"Cannot read the config file {path}: {error.strerror}.") from None
    if not isinstance(values, dict):
        raise InputError(f"{path} is not a config: expected sections such as `model:`. A data file goes after --data.")
    return values


def dump_yaml(values: Any) -> str:
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True)

"""YAML as people expect it: `1e-5` is a number, `no` and `007` are text, and a repeated key is an error."""

from __future__ import annotations

import re
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar

import yaml

from preftune.core.errors import InputError

MAX_SIZE, MAX_DEPTH = 2**20, 64  # characters, and levels
_TOO_LARGE = f"it is over the limit of {MAX_SIZE:,} characters, with any aliases written out"
_TOO_DEEP = f"values are nested more than {MAX_DEPTH} levels deep, which is the limit"
_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9_]*)",
    "float": r"[-+]?((\d+\.\d*|\.\d+)([eE][-+]?\d+)?|\d+[eE][-+]?\d+)",
    "merge": r"<<",
}


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]

    def __init__(self, stream: str | bytes) -> None:
        super().__init__(stream)
        self._depth = 0
        self._measures: dict[int, tuple[int, int]] = {}  # each finished node's size and depth, with aliases written out

    def compose_node(self, parent: Any, index: Any) -> Any:
        mark, is_alias = self.peek_event().start_mark, self.check_event(yaml.AliasEvent)
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise yaml.MarkedYAMLError(problem=_TOO_DEEP, problem_mark=mark)
        node: Any = super().compose_node(parent, index)
        self._depth -= 1
        if not is_alias:
            self._measures[id(node)] = self._measure(node)
        elif id(node) not in self._measures:
            raise yaml.MarkedYAMLError(problem="an alias refers to the value that holds it", problem_mark=mark)
        size, depth = self._measures[id(node)]
        if size > MAX_SIZE or depth > MAX_DEPTH:
            raise yaml.MarkedYAMLError(problem=_TOO_DEEP if depth > MAX_DEPTH else _TOO_LARGE, problem_mark=mark)
        return node

    def _measure(self, node: Any) -> tuple[int, int]:
        if isinstance(node, yaml.ScalarNode):
            return len(node.value) + 1, 1
        children = chain.from_iterable(node.value) if isinstance(node, yaml.MappingNode) else node.value
        measures = [self._measures[id(child)] for child in children]
        return 1 + sum(size for size, _ in measures), 1 + max((depth for _, depth in measures), default=0)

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
    """A YAML dumper that quotes any string that our loader, or a stricter one, would read as another type."""


for _tag, _pattern in _SCALARS.items():
    for _side in (_Loader, _Dumper):
        _side.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"^({_pattern})$"), None)


def parse_yaml(text: str | bytes, name: str) -> Any:
    """Parse YAML, or raise `InputError` that begins with `name`."""
    if len(text) > MAX_SIZE:
        raise InputError(f"{name}: {_TOO_LARGE}. A data file goes after --data.")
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
    """Read a YAML config file as a dict, or raise `InputError`."""
    try:
        with path.open("rb") as file:
            values = parse_yaml(file.read(MAX_SIZE + 1), str(path))
    except OSError as error:
        raise InputError(f"Cannot read the config file {path}: {error.strerror}.") from None
    if not isinstance(values, dict):
        raise InputError(f"{path} is not a config: expected sections such as `model:`. A data file goes after --data.")
    return values


def dump_yaml(values: Any) -> str:
    """Return `values` as YAML, with keys in their given order."""
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True)

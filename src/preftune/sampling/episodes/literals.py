"""Reads the values in a tool call, as JSON or as Python spells them. Nothing is ever run."""

from __future__ import annotations

import ast
import json
import math
import warnings
from collections.abc import Mapping
from typing import Any

_FILE_NAME = "<tool call>"
_CONSTANTS = {"true": True, "false": False, "null": None, "nan": math.nan, "inf": math.inf}
_JSON_TYPES: dict[str, Any] = {"integer": int, "number": int | float, "boolean": bool, "array": list, "object": dict}


class _Constants(ast.NodeTransformer):
    """Turns JSON's `true`, `false` and `null` into constants that `ast.literal_eval` accepts."""

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_CONSTANTS[node.id]) if node.id in _CONSTANTS else node

    def visit_Constant(self, node: ast.Constant) -> ast.expr:
        if isinstance(node.value, str):  # JSON escapes a character beyond U+FFFF in two halves
            return ast.Constant(node.value.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass"))
        return node


def python_expressions(text: str) -> list[ast.expr]:
    """Parse `text` as Python expressions, one a line. Raises ValueError if it is anything else."""
    warnings.filterwarnings("ignore", module=_FILE_NAME)  # such as of an unknown escape, which stays as written
    try:
        statements = ast.parse(text.strip(), _FILE_NAME).body
    except (SyntaxError, RecursionError, MemoryError) as error:
        raise ValueError("not Python") from error
    expressions = [one.value for one in statements if isinstance(one, ast.Expr)]
    if len(expressions) != len(statements):
        raise ValueError("not an expression")
    return expressions


def literal_of(node: ast.expr) -> Any:
    """Return the value of a literal. Raises ValueError for any other expression."""
    try:
        return ast.literal_eval(_Constants().visit(node))
    except (TypeError, RecursionError, MemoryError, OverflowError) as error:
        raise ValueError("not a literal") from error


def python_literal(text: str) -> Any:
    """Parse text as one Python literal, without running any code."""
    (node,) = python_expressions(text)
    return literal_of(node)


def any_literal(text: str) -> Any:
    """Return the value that `text` spells in JSON or in Python. Raises ValueError if it spells none."""
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return python_literal(text)


def allowed_types(schema: Mapping[str, Any]) -> set[str]:
    """Return the JSON types that a parameter's schema allows. The set is empty if it allows any."""
    named = schema.get("type", [])
    types = {named} if isinstance(named, str) else set(named)
    types = types.union(*map(allowed_types, [*schema.get("anyOf", ()), *schema.get("oneOf", ())])) - {"any"}
    return types | {"null"} if types and schema.get("nullable") else types


def typed_value(text: str, schema: Mapping[str, Any]) -> Any:
    """Read a value from a template that writes text without quotes, so that only the schema tells "7" from 7."""
    types = allowed_types(schema)
    if types == {"string"}:
        return text
    try:
        value = any_literal(text)
    except ValueError:
        return text
    if types and "string" not in types:
        return value
    others = [kind for name, kind in _JSON_TYPES.items() if name in types or not types]
    fits = any(isinstance(value, kind) for kind in others) or (value is None and (not types or "null" in types))
    return value if fits else text

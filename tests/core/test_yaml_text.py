import pytest

from preftune.core.errors import InputError
from preftune.core.yaml_text import dump_yaml, parse_yaml


def test_yaml_keeps_text_and_numbers_apart():
    values = ["1e-5", 1e-5, "no", "007", "true", True, 1.0, 1, None, "", "01:30:00"]
    assert [(type(v), v) for v in parse_yaml(dump_yaml(values), "text")] == [(type(v), v) for v in values]


def repeated(form):
    lines = (f"a{level + 1}: &a{level + 1} {form.replace('*', f'*a{level}')}\n" for level in range(100))
    return "a0: &a0 {x: 1}\n" + "".join(lines)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (repeated("[*, *, *]"), "limit of 1,048,576 characters"),
        (repeated("{<<: [*, *, *]}"), "limit of 1,048,576 characters"),
        (repeated("[*]"), "more than 64 levels"),
        ("[" * 100_000, "more than 64 levels"),
        ("a: &a [*a]", "refers to the value that holds it"),
    ],
    ids=range(5),
)
def test_aliases_and_nesting_have_limits(text, message):
    with pytest.raises(InputError, match=message):
        parse_yaml(text, "a.yaml")


def test_ordinary_aliases_work():
    assert parse_yaml("a: &a {x: 1}\nb: {<<: *a, y: 2}", "a.yaml")["b"] == {"x": 1, "y": 2}

from preftune.core.yaml_text import dump_yaml, parse_yaml


def test_yaml_keeps_text_and_numbers_apart():
    values = ["1e-5", 1e-5, "no", "007", "true", True, 1.0, 1, None, "", "01:30:00"]
    assert [(type(v), v) for v in parse_yaml(dump_yaml(values), "text")] == [(type(v), v) for v in values]

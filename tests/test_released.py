"""What a program written against a release may rely on. Each fact is one line of `public-surface.txt`."""

import inspect
import json
from pathlib import Path

import pytest
import tiny
import typer

import preftune
from preftune import objectives
from preftune.cli import app
from preftune.config import Config, load_config
from preftune.objectives.term import BUILTINS

RELEASED = Path(__file__).parent / "fixtures" / "format-1" / "public-surface.txt"


def parameters(name, function):
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            yield f"{name} takes any {parameter.kind.description} argument"
            continue
        yield f"{name} takes {parameter.name}"
        if parameter.kind == parameter.POSITIONAL_OR_KEYWORD:
            yield f"{name} takes {parameter.name} at place {place}"
        if parameter.default is not parameter.empty:
            yield f"{name} has the default {parameter.name}={parameter.default!r}"


def python_facts():
    for module in (preftune, objectives):
        for name in module.__all__:
            value, name = getattr(module, name), f"{module.__name__}.{name}"
            yield name
            if inspect.isfunction(value):
                yield from parameters(name, value)
            if not inspect.isclass(value):
                continue
            for base in value.__mro__:
                if base.__module__ == "builtins":
                    yield f"{name} is a {base.__name__}"
                for member, content in vars(base).items() if base.__module__.startswith("preftune") else ():
                    if member == "__init__" or not member.startswith(("_", "model_")):
                        yield f"{name}.{member}"
                        if inspect.isfunction(content):
                            yield from parameters(f"{name}.{member}", content)


def flag_facts():
    program = typer.main.get_command(app)
    for name, command in {"preftune": program, **program.commands}.items():
        for parameter in command.params:
            flags = parameter.opts if parameter.param_type_name == "option" else []
            yield from (f"{name} {flag}" for flag in flags)
            if not parameter.required:
                yield from (f"{name} {flag} is optional" for flag in flags)


def accepted_values(key, schema, definitions):
    if "$ref" in schema:
        schema = definitions[schema["$ref"].rpartition("/")[2]]
    for choice in schema.get("anyOf", []):
        yield from accepted_values(key, choice, definitions)
    for name, inner in schema.get("properties", {}).items():
        yield from accepted_values(f"{key}.{name}".lstrip("."), inner, definitions)
    if "items" in schema:
        yield from accepted_values(f"{key}[]", schema["items"], definitions)
    if values := schema.get("enum") or ([schema["const"]] if "const" in schema else []):
        yield from (f"{key}={value}" for value in values)
    elif "type" in schema and key:
        yield f"{key}: {schema['type']}"


def config_facts():
    schemas = {"": Config.model_json_schema()}
    schemas |= {f"objective({name})": term.model_json_schema() for name, term in BUILTINS.items()}
    for key, schema in schemas.items():
        yield from accepted_values(key, schema, schema.get("$defs", {}))
    for name, term in BUILTINS.items():
        yield from (f"objective({name}).{key} defaults to {value}" for key, value in term().model_dump().items())


def keys(name, content):
    for key, value in content.items():
        yield f"{name} {key}"
        if isinstance(value, dict):
            yield from keys(f"{name} {key}", value)


def metric_facts(model, folder):
    pairs = [row | {"score_chosen": 2, "score_rejected": 1} for row in tiny.pairs(12)]
    final = [
        {"context_with_chat_template": row["prompt"], "chosen_decoded": " good", "rejected_decoded": " bad"}
        for row in pairs
    ]
    several = [{"name": "dpo", "wpo": True, "sft_weight": 1}, {"name": "bco_pair", "reward_shift": True}]
    cases = {name: (name, pairs) for name in ("dpo", "kto", "orpo", "plackett_luce", "sft")}
    cases |= {name: (name, final) for name in ("ftpo", "dpo_final_token")} | {"several": (several, pairs)}
    for name, (objective, rows) in cases.items():
        data = tiny.write_rows(folder / f"{name}.jsonl", rows)
        held_out = {"data": data, "test_data": data, "samples": 2, "sample_tokens": 2}
        run = preftune.train(model=model, data=data, out=folder / name, objective=objective, eval=held_out)
        yield from (f"{name} {line['split']} {metric}" for line in run.metrics for metric in line)
    run = folder / "dpo"
    yield from (f"run.json {key}" for key in json.loads((run / "run.json").read_text()))
    yield from keys("eval", preftune.evaluate(run, judge=lambda prompt, answer: len(answer)))
    yield from keys("check", preftune.check(data=pairs, model=model))


def released(kind):
    lines = RELEASED.read_text(encoding="utf-8").splitlines()
    facts = {line.removeprefix(f"{kind}: ") for line in lines if line.startswith(f"{kind}: ")}
    assert facts
    return facts


@pytest.mark.parametrize(("kind", "facts"), [("python", python_facts), ("flag", flag_facts), ("config", config_facts)])
def test_every_released_name_is_still_there(kind, facts):
    assert released(kind) - set(facts()) == set()


def test_every_released_metric_is_still_reported(tiny_model, tmp_path):
    assert released("metric") - set(metric_facts(tiny_model, tmp_path)) == set()


def test_every_released_layout_and_column_name_is_still_accepted():
    for setting in released("setting"):
        assert load_config(overrides=[setting]) != Config(), setting


def test_no_function_has_gained_a_required_argument():
    known = released("python")
    functions = {fact.partition(" takes ")[0] for fact in known if " takes " in fact}
    now = set(python_facts())
    for fact in now - known:
        function, _, argument = fact.partition(" takes ")
        if function in functions and argument.isidentifier():
            assert any(other.startswith(f"{function} has the default {argument}=") for other in now), fact


def test_dir_lists_the_public_names():
    assert [name for name in dir(preftune) if not name.startswith("_")] == preftune.__all__

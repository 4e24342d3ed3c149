"""Advice must work: what a message names exists, and a run that follows it is accepted."""

import ast
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import tiny
import typer
from evaluation import cases

import preftune
from preftune.cli import app
from preftune.config import Config, load_config
from preftune.core.run_folder import RunFolder
from preftune.core.section import sections_in
from preftune.evaluation.history import History
from preftune.objectives import build_objective
from preftune.objectives.term import BUILTINS
from preftune.run.inputs import read_inputs
from preftune.setup.arguments import InMemory

SOURCE = Path(preftune.__file__).parent
# The other trainers' keys stand in conversion/.
FILES = [path for path in SOURCE.rglob("*.py") if "conversion" not in path.parts]
SECTIONS = "|".join(name for name in Config.model_fields if name not in ("version", "out"))
KEY = re.compile(
    rf"(?<![\w./`{{-])((?:{SECTIONS})(?:\.[a-z_0-9]*[a-z0-9])+)(?![\w({{]|\.?\{{)"  # not one that an f-string completes
    r"(?:=((?:https?://[\w.:/-]*|[\w.-]*)\w)(?![\w.-]*\{))?"
)
FILE_NAME = re.compile(r"\.(json|jsonl|safetensors|bin|csv|py|yaml|html)$")


def text_of(node):
    if isinstance(node, ast.JoinedStr):
        return "".join(part.value if isinstance(part, ast.Constant) else "{}" for part in node.values)
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""


def nodes():
    return [(path.name, node) for path in FILES for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))]


def sentences():
    """Every string with a space in it, but for the pieces of an f-string."""
    every = nodes()
    pieces = {part for _, node in every if isinstance(node, ast.JoinedStr) for part in node.values}
    return [(name, text) for name, node in every if node not in pieces and " " in (text := text_of(node))]


def is_key(key):
    section, *rest = key.split(".")
    if section == "objective":
        return rest[-1] in {"name", "weight", *(field for term in BUILTINS.values() for field in term.model_fields)}
    rest = rest[1:] if section == "mix" else rest  # after the source's name
    owner = Config
    for part in (section, *rest):
        if owner is None or part not in owner.model_fields:
            return key.startswith("data.columns.")
        owner = next(sections_in(owner.model_fields[part].annotation), None)
    return True


def test_every_setting_that_a_message_names_exists_and_takes_the_value_given():
    named = {(name, *match) for name, text in sentences() for match in KEY.findall(text)}
    named = {(name, key, value) for name, key, value in named if not FILE_NAME.search(key)}
    assert len(named) > 100
    assert sorted((name, key) for name, key, _ in named if not is_key(key)) == []
    needed = [
        "lora.rank=4",
        "optim.lr=1e-5",
        "env.factory=a:b",
        "sample.server=http://localhost:8000",
        "data.verdicts={first: x1, second: x2}",
    ]  # some keys need these
    for _, key, value in named:
        if value and not value.isupper():
            owner = ["objective.name=distill"] * (key == "objective.on_policy")
            owner += ["sample.server=null"] * (key == "sample.engine")
            build_objective(load_config(overrides=[*needed, *owner, f"{key}={value}"]).objective)


def test_every_command_and_flag_that_a_message_names_exists():
    program = typer.main.get_command(app)
    flags = {name: {flag for one in command.params for flag in one.opts} for name, command in program.commands.items()}
    of_others = {"--nproc-per-node", "--enable-lora", "--max-lora-rank", "--logprobs-mode", "--weight-transfer-config"}
    of_others |= {"--max-logprobs", "--max-model-len"}
    every, uses = {"--help", "--version"}.union(of_others).union(*flags.values()), 0
    of_vllm = {"--host", "--port", "--uds", "--api-key", "--served-model-name", "--tokenizer", "--dtype", "--revision"}
    of_vllm |= {"--data-parallel-size", "--tensor-parallel-size", "--pipeline-parallel-size", "--generation-config"}
    of_vllm |= {
        "--trust-remote-code",
        "--disable-uvicorn-access-log",
        "--enable-sleep-mode",
        "--gpu-memory-utilization",
    }
    for name, text in sentences():
        if text in of_vllm:  # a word of vLLM's command line, and no message
            continue
        assert set(re.findall(r"(?<![\w(:-])--[a-z][a-z-]+", text)) <= every or "<" in text, (name, text)
        for command, rest in re.findall(r"(?:`|\(|^ +)preftune (\w+)([^`)\n]*)", text, re.MULTILINE):
            if command not in flags and not text.count("`preftune"):
                continue  # the name in a sentence
            assert set(re.findall(r"--[a-z-]+", rest)) <= flags[command], (name, text)
            uses += 1
    assert uses > 20


def health_advice():
    """Each option that any check gives to `Traits.advice`, read from the source so that a new one is tried too."""
    options = set()
    for name, node in nodes():
        is_call = isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "advice"
        if name in ("health.py", "evaluator.py") and (is_call or isinstance(node, ast.Tuple | ast.List)):
            options.update(map(text_of, node.args if is_call else node.elts))
    # A whole sentence is a note, and no option.
    return sorted(option.replace("{}", "1") for option in options if " " in option and not option.endswith("."))


def following(advice, config):
    """The overrides that a user who obeys `advice` would type."""
    keys = re.findall(rf"\b((?:{SECTIONS})\.[\w.]*\w)(=\w+)?", advice)
    overrides = []
    for key, value in keys:
        now = config.model_dump()
        for part in key.split("."):
            now = now[int(part)] if isinstance(now, list) else (now or {}).get(part)
        changed = (now / 2 if advice.startswith("Lower") else now * 2) if now else 2
        overrides.append(key + (value or f"={int(changed) if isinstance(now, int) else changed}"))
    return overrides


ROWS = [row | {"score_chosen": 2, "score_rejected": 1} for row in tiny.pairs(12)]
FINAL_TOKENS = [
    {"context_with_chat_template": row["prompt"], "chosen_decoded": " good", "rejected_decoded": " bad"} for row in ROWS
]
RUNS = {name: {"objective": name} for name, term in BUILTINS.items() if term.accepts} | {
    "a list": {"objective": [{"name": "sft"}, {"name": "dpo"}]},
    "two betas": {"objective": {"name": "dpo", "beta_chosen": 0.2, "beta_rejected": 0.3}},
    "lean": {"model": {"weights": "bf16"}},
    "max_steps": {"train": {"max_steps": 4, "epochs": 2}},
    "a validation file": {"eval": {"holdout": None}},
}


@pytest.mark.parametrize("name", RUNS)
def test_a_run_that_follows_a_health_check_is_accepted_and_differs(name, tiny_model, tmp_path, monkeypatch, folder):
    monkeypatch.setenv("PREFTUNE_CACHE", str(folder / "advice"))
    data = tiny.write_rows(tmp_path / "rows.jsonl", FINAL_TOKENS if name in ("ftpo", "dpo_final_token") else ROWS)
    usual = {"model": {"path": tiny_model}, "train": {"batch_size": 4}, "eval": {"holdout": 0.25}}
    settings = RUNS[name] | {section: values | RUNS[name].get(section, {}) for section, values in usual.items()}
    if name == "a validation file":
        settings["eval"]["data"] = data
    if name == "distill":
        settings["teacher"] = {"path": tiny_model}

    def inputs_of(config):
        return read_inputs(config, InMemory(tokenizer=tokenizer), build_objective(config.objective), 1)

    tokenizer = tiny.tokenizer()
    first = inputs_of(load_config(None, settings | {"data": data}))
    resolved = first.config.model_dump(mode="json")
    record = {"steps": first.batches.steps, "counts": first.counts, "status": "finished"}
    record["precision"] = "bfloat16" if name == "lean" else "float32"
    run = SimpleNamespace(record=lambda: record, metrics=list, path=tmp_path, config_file=tmp_path / "run.yaml")
    run.config_file.write_text(first.config.model_dump_json())
    traits = History.read(run).traits

    followed = 0
    for option in health_advice():
        if any(key not in traits.keys for key in re.findall(r"\{(\w+)\}", option)):
            continue
        advice = traits.advice(option)
        if overrides := following(advice, first.config):
            second = inputs_of(load_config(None, resolved, overrides))
            assert second.config.model_dump(mode="json") != resolved, advice
            assert (
                "{duration}" not in option or advice.startswith("Lower") or second.batches.steps > first.batches.steps
            )
            followed += 1
    assert followed >= 6


def test_an_evaluation_advises_on_the_objective_that_trained_the_model(tune, speaker, tmp_path):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", cases.looping(60))
    run = tune(
        rows, objective="sft", optim={"lr": 1e-2}, train={"epochs": 12}, eval={"samples": 8, "sample_tokens": 24}
    )
    assert "beta" not in History.read(RunFolder(run.path)).traits.keys
    models = {"model": run.model_path, "reference": speaker, "data": rows, "eval": {"samples": 8, "sample_tokens": 24}}
    for result in (cases.result_of(run), preftune.evaluate(run, objective="dpo"), preftune.evaluate(**models)):
        assert result["findings"]
        assert [one["advice"] for one in result["findings"] if "objective." in one["advice"]] == []


def test_a_holdout_too_small_for_a_verdict_is_said_first_with_one_that_is_enough(tune, caplog):
    settings = {"train": {"max_steps": 1}, "callbacks": [lambda line: said.append(caplog.text)]}
    said = []
    tune(tiny.pairs(70), eval={"holdout": 0.1, "samples": 0}, **settings)
    (enough,) = re.findall(r"no verdict: .* there are 7. Set eval.holdout=([\d.]+)\.", said[0])
    caplog.clear()
    run = tune(tiny.pairs(70), "second", eval={"holdout": float(enough), "samples": 0}, **settings)
    assert (cases.result_of(run)["prompts"], "no verdict" in caplog.text) == (20, False)

    caplog.clear()
    tune(tiny.pairs(70), "third", eval={"holdout": None, "data": tiny.pairs(5, 1), "samples": 0}, **settings)
    assert "Add prompts to eval.data" in caplog.text
    assert "eval.holdout" not in caplog.text

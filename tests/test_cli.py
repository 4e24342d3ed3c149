import json
import re
import subprocess
import sys

import pytest
import tiny
import torch
import transformers

import preftune
from preftune.config import load_config
from preftune.core.errors import InputError
from preftune.core.yaml_text import dump_yaml, parse_yaml
from preftune.objectives import build_objective
from preftune.training.config import seconds


@pytest.fixture
def here(tmp_path, monkeypatch, tiny_model):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m").symlink_to(tiny_model)
    tiny.write_rows(tmp_path / "good.jsonl", tiny.pairs(4))
    return tmp_path


def test_training_prints_the_model_folder_and_plain_progress(here, command):
    status, out, error = command("train", "--model", "m", "--data", "good.jsonl", "--out", "a", "train.batch_size=2")
    assert (status, out) == (0, "a/model\n")
    assert "step 1/2  loss 0.6931  reward accuracy 0.00" in error
    assert "\x1b" not in error
    assert {"config.yaml", "run.json", "metrics.jsonl", "model"} <= {path.name for path in (here / "a").iterdir()}


def test_score_writes_the_models_own_log_probabilities(here, command):
    assert command("score", "--model", "m", "--data", "good.jsonl", "--out", "s.jsonl")[:2] == (0, "s.jsonl\n")
    model = transformers.AutoModelForCausalLM.from_pretrained("m")
    rows = [json.loads(line) for line in (here / "s.jsonl").read_text().splitlines()]
    assert len(rows) == 4
    for row in rows:
        for answer in row["answers"]:
            expected = tiny.plain_token_logps(model, row["prompt_ids"], answer["token_ids"]).sum().item()
            assert answer["ref_logp"] == pytest.approx(expected, rel=1e-5)
    assert command("score", "--model", "m", "--data", "good.jsonl", "--out", "good.jsonl")[0] == 2


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("data.path=absent.jsonl", ["absent.jsonl"]),
        ("data.path=", ["No data was given", "--data"]),
        ("--data=", ["--data is empty"]),
        ("--out=", ["--out is empty"]),
        ("data.template=", ["data.template", "string"]),
        ("eval.data=absent.jsonl", ["absent.jsonl does not exist"]),
        ("data.path=broken.jsonl", ["broken.jsonl, line 2"]),
        ("data.path=lacking.jsonl", ["lacking.jsonl, line 2", "rejected"]),
        ("data.path=long.jsonl", ["long.jsonl, line 1", "256", "data.overlong"]),
        ("train.batchsize=8", ["train.batchsize", "batch_size?"]),
        ("trian.batch_size=8", ["trian", "train?"]),
        ("train.batch_size=0", ["train.batch_size"]),
        ("train.batch_size=true", ["train.batch_size", "number"]),
        ("train.max_time=soon", ["train.max_time", "90m"]),
        ("eval.every=2.5", ["eval.every", "fraction"]),
        ("eval.every=2", ["eval.every", "eval.holdout"]),
        ("eval.stop.patience=1 eval.stop.metric=chosen_win", ["eval.stop.metric", "rewards/margins"]),
        ("optim.name=sgd optim.eps=1e-6", ["optim.eps"]),
        ("objective.beta=0", ["objective.beta"]),
        ("objective=simpo reference.mode=live", ["reference.mode", "no reference"]),
        ("objective=rpo_sq", ["good.jsonl, line 1", "reward"]),
        ("reference.mode=data", ["good.jsonl, line 1", "preftune score"]),
        ("reference.path=other", ["reference.path", "another tokenizer"]),
        ("lora.rank=2 lora.targets=[q_proj,v_prj]", ["v_prj", "v_proj?"]),
        ("reference.cache=good.jsonl", ["reference.cache", "folder"]),
        ("lora.quantize=4bit", ["lora.rank"]),
        ("model.path=./absent", ["model.path", "absent"]),
        ("model.path=unknown", ["unknown", "model.imports"]),
        ("model.path=pickled", ["model.allow_pickle"]),
        ("model.imports=absent_module", ["model.imports", "absent_module"]),
        ("model.device=tpu", ["model.device", "cpu"]),
        ("out=occupied", ["occupied", "--out"]),
        ("out=good.jsonl", ["good.jsonl"]),
        ("seed=1 stray", ["stray", "KEY=VALUE"]),
    ],
)
def test_wrong_input_gets_one_message_before_weights_load(here, command, monkeypatch, arguments, named):
    good = json.dumps(tiny.pairs(1)[0])
    (here / "broken.jsonl").write_text(f"{good}\n{good[:-9]}\n{good}\n")
    (here / "lacking.jsonl").write_text(f'{good}\n{{"prompt": "w1", "chosen": "w2"}}\n')
    tiny.write_rows(here / "long.jsonl", [{"prompt": "w1 " * 300, "chosen": "good", "rejected": "bad"}])
    for folder in ("occupied", "unknown"):
        (here / folder).mkdir()
        (here / folder / "config.json").write_text('{"model_type": "never_heard_of"}')
    tiny.saved_model(here / "other", vocab_size=63)
    tiny.saved_model(here / "pickled")
    (here / "pickled/model.safetensors").unlink()
    torch.save({}, here / "pickled/pytorch_model.bin")
    monkeypatch.setattr("preftune.commands.train.session.build_engine", lambda *_: pytest.fail("weights were loaded"))
    before = sorted(here.rglob("*"))

    status, out, error = command("train", "--model", "m", "--data", "good.jsonl", "--out", "a", *arguments.split())
    assert (status, out, error.count("error: ")) == (2, "", 1)
    assert [word for word in named if word not in error.partition("error: ")[2]] == [], error
    assert sorted(here.rglob("*")) == before


def test_a_folder_that_holds_a_run_is_not_overwritten(train):
    metrics = train().metrics
    with pytest.raises(InputError, match="--resume"):
        train()
    assert train(resume=True).metrics == metrics


def test_damaged_weights_get_a_message(here, command):
    tiny.saved_model(here / "cut")
    (here / "cut/model.safetensors").write_bytes(b"not weights")
    status, _, error = command("train", "--model", "cut", "--data", "good.jsonl", "--out", "a")
    assert (status, "cannot load the weights of cut" in error) == (2, True)


WITHOUT_TORCH = {
    "train --help": (0, "Examples:"),
    "check --data good.jsonl": (0, "4 kept"),
    "train --data good.jsonl --out a": (2, "--model"),
    "train --model m --out a": (2, "--data"),
    "train --model m --data good.jsonl": (2, "--out"),
    "train --model m --data good.jsonl --out a optim.learning_rate=1": (2, "optim.learning_rate: unknown key"),
    "train --model m --data good.jsonl --out a objective.bta=1": (2, "Did you mean beta?"),
    "train --model m --data good.jsonl --out a objective.name=dop": (2, "Did you mean dpop?"),
    "score --data good.jsonl --out s.jsonl": (2, "--model"),
    "eval --model m": (2, "--reference"),
    "eval --model m --reference m --data good.jsonl objective.bta=1": (2, "Did you mean beta?"),
    "export absent --out b": (2, "not a run folder"),
}


def test_help_and_wrong_arguments_do_not_wait_for_torch(here):
    script = """if True:
        import contextlib, io, json, sys
        from preftune.cli import main

        for line in sys.argv[1:]:
            sys.argv, said = ["preftune", *line.split()], io.StringIO()
            with contextlib.redirect_stdout(said), contextlib.redirect_stderr(said):
                try:
                    main()
                except SystemExit as end:
                    status = end.code
            print(json.dumps([status, said.getvalue(), "torch" in sys.modules]))
    """
    done = subprocess.run([sys.executable, "-c", script, *WITHOUT_TORCH], capture_output=True, text=True, check=True)
    for (line, (status, words)), found in zip(WITHOUT_TORCH.items(), done.stdout.splitlines(), strict=True):
        found_status, said, imported_torch = json.loads(found)
        assert (found_status, words in said, imported_torch) == (status, True, False), (line, said)


def test_the_help_shows_ten_settings_that_work_together(command):
    _, manual, _ = command("train", "--help")
    settings = re.findall(r"(?m)^ +(\w+\.\w+=\S+)  ", manual)
    assert len(settings) == 10
    build_objective(load_config(overrides=settings).objective)


@pytest.mark.parametrize("name", ["train", "check", "score", "eval", "report", "export"])
def test_the_help_shows_no_python_type(command, name):
    status, manual, _ = command(name, "--help")
    assert (status, re.findall(r"<\w.*>", manual)) == (0, [])


def test_later_settings_beat_earlier_ones(tmp_path):
    file = tmp_path / "c.yaml"
    file.write_text("model: a\nout: x\nlora:\noptim: {lr: 1e-5, clip: 2}\nobjective: [{name: dpo}, {name: sft}]\n")
    config = load_config(file, {"model": "b", "out": "y"}, ["out=007", "optim.clip=0", "objective.1.weight=2"])
    assert (config.model.path, config.out, config.optim.lr, config.optim.clip) == ("b", "007", 1e-5, 0)
    assert config.objective == [{"name": "dpo"}, {"name": "sft", "weight": 2}]


@pytest.mark.parametrize(
    ("earlier", "later", "expected"),
    [
        ("{name: ipo, beta: 0.5}", "simpo", {"name": "simpo"}),
        ("{name: ipo, beta: 0.5}", "{name: simpo, gamma: 1}", {"name": "simpo", "gamma": 1}),
        ("{name: ipo, beta: 0.5}", "{beta: 2}", {"name": "ipo", "beta": 2}),
        ("{name: ipo, beta: 0.5}", "ipo", {"name": "ipo", "beta": 0.5}),
        ("{beta: 0.5}", "ipo", {"name": "ipo", "beta": 0.5}),
    ],
)
def test_only_another_objective_drops_the_earlier_parameters(tmp_path, earlier, later, expected):
    file = tmp_path / "c.yaml"
    file.write_text(f"objective: {earlier}")
    assert load_config(file, None, [f"objective={later}"]).objective == expected
    assert load_config(file, {"objective": parse_yaml(later, "later")}).objective == expected


def test_overrides_keep_paths_and_column_names_as_typed():
    overrides = [
        "data=week #1.csv",
        "data.columns={prompt: q}",
        "data.columns.first=Answer #1",
        "data.columns.second=2",
    ]
    data = load_config(None, None, overrides).data
    assert (data.path, data.columns) == ("week #1.csv", {"prompt": "q", "first": "Answer #1", "second": "2"})


def test_a_runs_config_repeats_it_from_another_folder(here, monkeypatch):
    (here / "some_package").mkdir()
    tiny.write_rows(here / "splits.jsonl", [row | {"split": "train"} for row in tiny.pairs(4)])
    preftune.train(model={"path": "m", "imports": "some_package"}, data="splits.jsonl:train", out="a")
    config = load_config(here / "a/config.yaml")
    assert config.model.imports == "some_package"
    monkeypatch.chdir(here / "a")
    assert preftune.check("config.yaml")["counts"]["kept"] == 4


def test_a_path_from_python_may_start_at_home(here, monkeypatch):
    monkeypatch.setenv("HOME", str(here))
    (here / "c.yaml").write_text("data: ~/good.jsonl")
    preftune.check("~/c.yaml", dump="~/dump.jsonl")
    assert (here / "dump.jsonl").exists()
    assert preftune.score("~/c.yaml", model="m", out="~/scores.jsonl").exists()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows(tmp_path, encoding):
    (tmp_path / "c.yaml").write_bytes("out: é\r\ntrain:\r\n  seed: 3\r\n".encode(encoding))
    config = load_config(tmp_path / "c.yaml")
    assert (config.out, config.train.seed) == ("é", 3)


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("train: {seed: 1}\ntrain: {epochs: 2}", "line 2.*train is set twice"),
        ("out: !!python/name:os.getcwd", "line 1"),
        ("- a", "not a config"),
        ("", "not a config"),
        ("model:\n  path:\xa0m", "line 2.*no-break space"),
        ("version: 2", "Upgrade"),
        ("train: 3", "train: expected a group of keys"),
    ],
)
def test_a_wrong_config_file(tmp_path, text, named):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(InputError, match=named):
        load_config(tmp_path / "c.yaml")


def test_yaml_keeps_text_and_numbers_apart():
    values = ["1e-5", 1e-5, "no", "007", "true", True, 1.0, 1, None, "", "01:30:00"]
    assert [(type(v), v) for v in parse_yaml(dump_yaml(values), "text")] == [(type(v), v) for v in values]


def test_durations():
    assert [seconds(text) for text in (90, "1h30m", "01:30:00", "1-00:00:05", "0.5d")] == [90, 5400, 5400, 86405, 43200]


@pytest.mark.parametrize("flag", ["--model", "--reference", "--data", "--judge"])
def test_eval_refuses_an_empty_flag(command, flag):
    status, _, error = command("eval", f"{flag}=")
    assert (status, error) == (2, f"error: {flag} is empty. Give it a value, or leave it out.\n")

import pytest
import tiny

import preftune
from preftune.config import load_config
from preftune.core.errors import InputError
from preftune.core.yaml_text import parse_yaml
from preftune.training.config import seconds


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


def test_durations():
    assert [seconds(text) for text in (90, "1h30m", "01:30:00", "1-00:00:05", "0.5d")] == [90, 5400, 5400, 86405, 43200]

import json
import os
import signal
from pathlib import Path

import pytest
import tiny
import torch
from evaluation import cases
from runs import assert_identical, assert_same_weights
from transformers import AutoModelForCausalLM

import preftune
from preftune.core.yaml_text import read_yaml
from preftune.data import preparing
from preftune.run import loop
from preftune.sweeps.grid import grid_from_flags, points_of

SMALL = {"train": {"batch_size": 16}, "eval": {"holdout": 0.3, "samples": 0}}
FLAGS = ["train.batch_size=16", "eval.holdout=0.3", "eval.samples=0"]


@pytest.fixture
def rows(tmp_path):
    return tiny.write_rows(tmp_path / "rows.jsonl", tiny.pairs(80))


def test_a_sweep_shares_its_work_and_ranks_its_runs(speaker, rows, command, tmp_path, monkeypatch):
    builds, build = [], preparing.build
    monkeypatch.setattr(preparing, "build", lambda *arguments: builds.append(build(*arguments)))
    out, over = tmp_path / "sweep", ["--over", "optim.lr=1e-12,1e-3,1e38", "--over", "objective.beta=0.1,5"]
    status, printed, said = command("sweep", "--model", speaker, "--data", rows, "--out", out, *over, *FLAGS)
    assert (status, len(builds), said.count("probabilities: 0 batches computed")) == (0, 1, 5)

    runs = json.loads((out / "sweep.json").read_text())["runs"]
    assert [run["settings"]["optim.lr"] for run in runs] == [1e-3, 1e-3, 1e-12, 1e-12, 1e38, 1e38]
    assert [run["status"] for run in runs] == ["finished"] * 4 + ["failed"] * 2
    assert [run["ties_with_first"] for run in runs[:4]] == [False, True, False, False]
    assert f"cannot be told apart from {runs[1]['name']}." in printed
    assert printed.count("Training diverged") == 2
    first = preftune.Run(Path(runs[0]["path"]))
    assert runs[0]["score"] == pytest.approx(cases.result_of(first)["rewards/accuracies"])
    alone = cases.tune(
        speaker, rows, tmp_path / "alone", objective={"beta": runs[0]["settings"]["objective.beta"]}, **SMALL
    )
    assert_identical(first, alone)

    page = (out / "report.html").read_text().partition("<main>")[2]
    assert page.index("Ranking") < page.index(runs[0]["name"]) < page.index(runs[2]["name"]) < page.index("Curves")
    moved = out.rename(tmp_path / "moved")
    assert_same_weights(preftune.export(moved, out=tmp_path / "best"), alone.model_path)
    assert preftune.report(moved).read_text().count("ties with the first") == 1


def test_seeds_and_objectives_share_one_holdout_and_a_loaded_model_stays(speaker, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(speaker)
    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    over = {"train.seed": [1, 2], "objective": ["kto", {"name": "simpo"}]}
    loaded = {"model": model, "tokenizer": tiny.tokenizer(), "data": tiny.pairs(24)}
    result = preftune.sweep(out=tmp_path / "sweep", over=over, optim={"lr": 1e-3}, **loaded, **SMALL)
    assert result["measure"] == "rewards/accuracies"
    assert all(run["ties_with_first"] for run in result["runs"][1:])  # seven prompts decide nothing
    assert "No run is clearly better" in result["summary"]
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_stopped_sweep_resumes_and_may_grow(speaker, rows, tmp_path, monkeypatch):
    steps, step = [], loop.train_step

    def counted(*arguments):
        steps.append(1)
        if len(steps) == 6:
            os.kill(os.getpid(), signal.SIGTERM)
        return step(*arguments)

    def statuses(rates, **more):
        result = preftune.sweep(model=speaker, data=rows, out=tmp_path / "s", over={"optim.lr": rates}, **SMALL, **more)
        return [run["status"] for run in result["runs"]]

    monkeypatch.setattr(loop, "train_step", counted)
    assert statuses([1e-3, 2e-3, 3e-3]) == ["finished", "stopped", "waiting"]
    with pytest.raises(preftune.InputError, match=r"already holds a sweep.*--resume"):
        statuses([1e-3])
    assert statuses([4e-3, 1e-3, 2e-3], resume=True) == ["finished"] * 3
    assert len(steps) == 3 * 4
    for changed, said in (({"optim": {"clip": 0.1}}, "optim.clip was 1.0"), ({"objective": "ipo"}, "objective.name")):
        with pytest.raises(preftune.InputError, match=said):
            statuses([5e-3, 1e-3], resume=True, **changed)
    assert len(steps) == 3 * 4


def test_a_sweep_of_an_earlier_release_reads_its_data_alike_in_every_run(speaker, rows, tmp_path):
    def versions(name, over, data, **more):
        settings = SMALL | {"train": {"batch_size": 16, "max_steps": 1}}
        result = preftune.sweep(model=speaker, data=data, out=tmp_path / name, over=over, **settings, **more)
        return sorted(read_yaml(Path(run["path"]) / "config.yaml")["data"]["version"] for run in result["runs"])

    assert versions("old", {"optim.lr": [1e-3]}, {"path": rows, "version": 2}) == [2]
    assert versions("old", {"optim.lr": [2e-3, 1e-3]}, rows, resume=True) == [2, 2]
    assert versions("both", {"data.version": [2]}, rows) == [2]
    assert versions("both", {"data.version": [2, 3]}, rows, resume=True) == [2, 3]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Nothing to sweep"),
        (["--over", "optim.lr"], "write KEY=A,B"),
        (["--over", "optim.lr="], "a value is missing"),
        (["--over", "optim.lr=1e-5,0.00001"], "given twice"),
        (["--over", "optim.lr=1e-5", "--over", "optim.lr=1e-4"], "names optim.lr twice"),
        (["--over", "optim.rl=1,2"], "optim.rl: unknown key"),
        (["--over", "optim.lr=1e-5,-1"], "With optim.lr=-1: optim.lr"),
        (["--over", "objective.name=dpo,ftpo"], "With objective.name=ftpo: The objective ftpo takes"),
        (["--over", "eval.holdout=0.1,0.2"], "cannot vary"),
        (["--over", "data.limit=30,40"], "other held-out examples"),
        (["--over", "optim.lr=1e-5,1e-4", "eval.holdout=0"], "there is none"),
    ],
)
def test_a_wrong_sweep_is_refused_before_any_run(tiny_model, rows, command, tmp_path, arguments, message):
    status, _, said = command(
        "sweep", "--model", tiny_model, "--data", rows, "--out", tmp_path / "s", *FLAGS, *arguments
    )
    assert (status, message in said, (tmp_path / "s").exists()) == (2, True, False), said


def test_values_may_hold_commas_and_names_stay_inside_the_folder():
    points = points_of(grid_from_flags(["lora.targets=[q_proj,v_proj],k_proj", "model.path=../a,..-a"]))
    assert points[0].settings == {"lora.targets": ["q_proj", "v_proj"], "model.path": "../a"}
    assert len({point.name for point in points}) == 4
    assert not any("/" in point.name for point in points)


def ranking_of(tmp_path, *runs):
    page = preftune.report(*runs, out=tmp_path / "page.html").read_text()
    return page.partition('id="ranking"')[2].partition("</section>")[0]


def test_the_ranking_does_not_follow_beta_and_puts_damage_last(healthy, tmp_path):
    scaled, damaged, old = (cases.copied(healthy, tmp_path / name) for name in ("scaled", "damaged", "old"))
    result = preftune.evaluate(scaled, objective={"beta": 10}, eval={"samples": 0})
    assert result["rewards/margins"] > 50 * cases.result_of(healthy)["rewards/margins"]
    for run, change in (
        (damaged, lambda it: it["result"].update(verdict="worse", headline={"label": "worse", "reason": "So."})),
        (old, lambda it: it.pop("outcomes")),
    ):
        evaluation = json.loads((run.path / "evaluation.json").read_text())
        change(evaluation)
        (run.path / "evaluation.json").write_text(json.dumps(evaluation))
    ranking = ranking_of(tmp_path, damaged, healthy, scaled)
    assert ranking.count("ties with the first") == 1
    assert ranking.index(str(damaged.path)) > max(ranking.rindex(str(run.path)) for run in (healthy, scaled))
    assert "cannot be told apart" in ranking_of(tmp_path, old, healthy)


def test_other_data_leaves_a_runs_own_verdict_and_can_rank_runs(healthy, tune, tmp_path):
    first, other = cases.copied(healthy, tmp_path / "first"), tune(tiny.pairs(40, seed=3))
    assert "different data" in ranking_of(tmp_path, first, other)
    own = [(first.path / name).read_text() for name in ("evaluation.json", "report.html")]
    for run in (first, other):
        preftune.evaluate(run, data=tiny.pairs(24, seed=7), eval={"samples": 0})
    preftune.evaluate(first, objective={"beta": 10}, eval={"samples": 0})
    assert [(first.path / name).read_text() for name in ("evaluation.json", "report.html")] == own
    assert "on 24 held-out prompts" in ranking_of(tmp_path, first, other)

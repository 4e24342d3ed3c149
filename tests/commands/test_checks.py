"""The user's own checks, and the decisions that rest on them."""

import json
import random
import sys

import pytest
import tiny
import torch
from evaluation import cases
from parallel.launch import Launch
from transformers import AutoModelForCausalLM

import preftune
from preftune.evaluation.checks.scored import ScoredCheck


def rude_pairs(count, seed=0):
    """The speaker leans to `good`, and these teach it `bad`."""
    return [row | {"chosen": row["rejected"], "rejected": row["chosen"]} for row in tiny.pairs(count, seed)]


UNSEEN = rude_pairs(24, seed=7)
JUDGES = """
from pathlib import Path

def says_good(prompt, answer):
    Path("judged").touch()
    return float(answer.startswith("good"))

def says_bad(prompt, answer):
    return float(answer.startswith("bad"))
"""
QUIET = {"samples": 0}


@pytest.fixture
def files(tmp_path, monkeypatch):
    """Training teaches `bad`, and the checks `polite` and `flipped` want `good`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "check_judges", raising=False)
    (tmp_path / "check_judges.py").write_text(JUDGES)
    (tmp_path / "prose.txt").write_text(" ".join(random.Random(0).choices(tiny.WORDS, k=81)))
    flipped = [row | {"chosen": "good w1", "rejected": "bad w1"} for row in UNSEEN]
    prompts = tiny.write_rows(tmp_path / "prompts.jsonl", [{"prompt": row["prompt"]} for row in UNSEEN])
    return {
        "flipped": {"data": tiny.write_rows(tmp_path / "flipped.jsonl", flipped)},
        "same": {"data": tiny.write_rows(tmp_path / "same.jsonl", UNSEEN)},
        "polite": {"data": prompts, "judge": "check_judges:says_good", "max_tokens": 4},
        "prose": {"data": str(tmp_path / "prose.txt"), "tolerance": 9},
    }


@pytest.fixture
def rows(tmp_path):
    return tiny.write_rows(tmp_path / "rows.jsonl", rude_pairs(120))


def prose_loss(path, text):
    ids, model = tiny.tokenizer().encode(text), AutoModelForCausalLM.from_pretrained(path)
    with torch.no_grad():
        logps = [tiny.plain_token_logps(model, ids[at - 1 : at], ids[at : at + 10]) for at in range(1, 81, 10)]
    return -float(torch.cat(logps).mean())


def test_a_gain_with_a_clear_loss_is_mixed_and_is_not_exported(tune, speaker, files, rows, command, tmp_path):
    run = tune(rows, eval={"checks": files} | QUIET)
    result = cases.result_of(run)
    checks = result["checks"]
    assert result["verdict"] == "mixed"
    assert {name for name, one in checks.items() if one["harmed"]} == {"flipped", "polite"}
    assert (checks["skills"]["change"], checks["same"]["change"] > 0) == (None, True)
    text = (tmp_path / "prose.txt").read_text()
    for side, path in (("before", speaker), ("after", run.model_path)):
        assert checks["prose"][side] == pytest.approx(prose_loss(path, text), rel=1e-4)
    low, high = checks["polite"]["change_interval"]
    assert low <= checks["polite"]["after"] - checks["polite"]["before"] <= high < 0
    shown = checks["polite"]["examples"][0]
    assert (shown["before"][:4], shown["after"][:3]) == ("good", "bad")

    page = (run.path / "report.html").read_text().partition("<main>")[2]
    assert page.index("Mixed") < page.index("flipped</td>") < page.index(shown["prompt"]) < page.index("Curves")
    card = (run.model_path / "README.md").read_text()
    assert "**mixed**" in card
    assert f"| polite | mean reward | {checks['polite']['before']:.2f} | {checks['polite']['after']:.2f} |" in card
    assert ("lr: 0.001" in card, shown["prompt"] in card, str(tmp_path) in card) == (True, False, False)

    (tmp_path / "judged").unlink()
    status, _, said = command("export", run.path, "--out", "out")
    assert (status, "is mixed" in said, "--force" in said, (tmp_path / "out").exists()) == (2, True, True, False)
    assert command("export", run.path, "--out", "out", "--force", "--dtype", "bf16")[0] == 0
    # A stored check is not run again, and its loss is not forgotten either.
    assert preftune.evaluate(run)["verdict"] == "mixed"
    other = preftune.evaluate(run, model=tmp_path / "out")
    assert (other["verdict"], (tmp_path / "judged").exists()) == ("unclear", False)
    setting = other["checks"]["polite"]["note"].split("'")[1]
    status, printed, _ = command("eval", run.path, "--model", "out", setting, "--json")
    assert json.loads(printed)["checks"]["polite"]["harmed"]


def test_a_sweep_prefers_the_unharmed_run_and_measures_the_start_once(speaker, files, rows, tmp_path, monkeypatch):
    starts, measure = [], ScoredCheck.measure
    monkeypatch.setattr(
        ScoredCheck, "measure", lambda self, model: starts.append(model.weights.version[1] == 0) or measure(self, model)
    )
    settings = {"train": {"batch_size": 16}, "eval": {"holdout": 0.3, "checks": {"flipped": files["flipped"]}} | QUIET}
    result = preftune.sweep(model=speaker, data=rows, out=tmp_path / "s", over={"optim.lr": [1e-3, 1e-12]}, **settings)
    assert [(run["settings"]["optim.lr"], run["verdict"]) for run in result["runs"]] == [
        (1e-12, "unclear"),
        (1e-3, "mixed"),
    ]
    assert "comes first by its verdict" in result["summary"]
    assert starts == [True, False, False]
    assert preftune.evaluate(tmp_path / "s")["chosen_among"] == 2
    assert "chosen among 2" in (preftune.export(tmp_path / "s", out=tmp_path / "out") / "README.md").read_text()


def test_the_best_checkpoint_is_an_unharmed_one(tune, files, rows, tmp_path):
    settings = {"eval": {"checks": {"flipped": files["flipped"]}, "every": 1} | QUIET, "checkpoint": {"keep_best": 1}}
    run = tune(rows, optim={"lr": 1e-3, "warmup": 1.0}, **settings)
    lines = [line for line in run.metrics if line["split"] == "val" and line["step"]]
    assert min(lines, key=lambda line: line["loss"])["checks/harmed"]
    best = min((line for line in lines if not line["checks/harmed"]), key=lambda line: line["loss"])
    card = (preftune.export(run, out=tmp_path / "best", checkpoint="best") / "README.md").read_text()
    assert (f"steps: {best['step']}\n" in card, "mixed" in card) == (True, False)


def test_online_runs_and_rounds_are_checked(speaker, files, tmp_path):
    prompts = [{"prompt": row["prompt"]} for row in tiny.pairs(120)]
    checks = {
        "polite": files["polite"] | {"judge": lambda prompt, answer: float("good" in answer)},
        "flipped": files["flipped"],
    }
    common = {"model": speaker, "data": prompts, "optim": {"lr": 3e-3}}
    # Without the penalty, its answers may stop ending too.
    common["judge"] = {"function": "check_judges:says_bad", "length_penalty": 0.02}
    common |= {"sample": {"max_tokens": 12, "count": 4}, "eval": {"checks": checks, "holdout": 0.3}}
    run = preftune.train(out=tmp_path / "online", **common)
    result = cases.result_of(run)
    assert (result["verdict"], result["checks"]["flipped"]["harmed"], result["checks"]["polite"]["after"]) == (
        "mixed",
        True,
        0,
    ), result["summary"]
    assert preftune.rounds(out=tmp_path / "rounds", rounds={"count": 1}, **common)["verdict"] == "mixed"
    assert "**mixed**" in (tmp_path / "rounds" / "model" / "README.md").read_text()

    (tmp_path / "check_judges.py").unlink()  # an export runs no judge
    del sys.modules["check_judges"]
    for name, folder in (("a", run.path), ("b", tmp_path / "rounds")):
        out = preftune.export(folder, out=tmp_path / name, dtype="bf16", force=True)
        assert json.loads((out / "rescoring.json").read_text())["gain_left"] == pytest.approx(1, abs=0.05)
        assert "## As exported" in (out / "README.md").read_text()
    assert preftune.evaluate(tmp_path / "rounds" / "round-1", data=files["same"]["data"])["verdict"] == "mixed"


def test_a_sweep_with_a_judge_samples_every_run_alike(speaker, files, tmp_path):
    over = {"train.seed": [0, 1], "sample.temperature": [0.3, 1], "sample.max_tokens": [3]}
    prompts = [{"prompt": row["prompt"]} for row in tiny.pairs(50)]
    settings = {"judge": lambda prompt, answer: float(sum(answer.encode())), "train": {"max_steps": 1}, "over": over}
    result = preftune.sweep(model=speaker, data=prompts, out=tmp_path / "s", optim={"lr": 1e-12}, **settings)
    first = {tiny.read_metrics(tmp_path / "s" / run["name"], "val")[0]["reward"] for run in result["runs"]}
    assert (len(first), [run["ties_with_first"] for run in result["runs"]]) == (1, [False, True, True, True])


def test_two_processes_check_as_one_does(speaker, files, rows, tmp_path):
    files["polite"]["judge"] = "evaluation.cases:says_good"
    settings = {"model": speaker, "data": rows, "optim": {"lr": 1e-3}, "train": {"batch_size": 16, "max_steps": 3}}
    settings |= {"eval": {"checks": files, "holdout": 0.2} | QUIET, "checkpoint": {"keep_best": 1}}
    jobs = {"two": ("train", settings | {"out": tmp_path / "two", "parallel": {"shard": 2}})}
    launch, alone = Launch(2, jobs, tmp_path / "launch"), {"out": tmp_path / "one", "reference": {"cache": False}}
    expected = cases.result_of(preftune.train(**settings, **alone))["checks"]
    assert launch.results("two") == [{}, {}]
    found = cases.result_of(preftune.Run(tmp_path / "two"))["checks"]
    for name in files:
        assert found[name]["change_interval"] == pytest.approx(expected[name]["change_interval"], abs=1e-4), name
    with pytest.raises(preftune.InputError, match=r"eval\.checks\.polite: A model split this way cannot generate"):
        preftune.plan(**settings, gpu="H100", gpus=2, parallel={"tensor": 2})


def test_a_check_that_fails_withholds_better_and_spares_the_run(tune, files, rows):
    calls = []

    def tires(prompt, answer):
        calls.append(answer)
        return 1 / (len(calls) < 3)

    result = cases.result_of(tune(rows, eval={"checks": {"polite": files["polite"] | {"judge": tires}}} | QUIET))
    assert (result["verdict"], result["checks"]["polite"]["failed"]) == ("unclear", True)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("a={data: gone.jsonl}", "eval.checks.a: gone.jsonl"),
        ("a={data: gone.txt}", "eval.checks.a: gone.txt is no file"),
        ("a={data: prompts.jsonl}", "Set eval.checks.a.judge"),
        ("a={data: prompts.jsonl, judge: 'check_judges:absent'}", "absent"),
        ("a={data: same.jsonl, limit: 2}", "it has 2 prompts"),
        ("a={data: rows.jsonl}", "it has 0 prompts that are not trained on"),
        ("a={data: same.jsonl, tolerence: 1}", "eval.checks.a.tolerence: unknown key. Did you mean tolerance?"),
        ("a={data: same.jsonl, metric: acc}", "metric has no effect"),
        ("a={data: prompts.jsonl, judge: {server: 'http://me:secret@localhost'}}", "cannot hold a key"),
        ("a={limit: 3}", "either its data or its lm_eval"),
        ("skills={data: same.jsonl}", "cannot name a check"),
    ],
)
def test_a_bad_check_is_refused_before_training(tiny_model, files, rows, command, tmp_path, setting, message):
    arguments = "--model", tiny_model, "--data", rows, "--out", "run", "eval.holdout=0"
    status, _, said = command("train", *arguments, f"eval.checks.{setting}")
    assert (status, message in said, "secret" in said, (tmp_path / "run").exists()) == (2, True, False, False), said


def test_tasks_of_the_harness(tune, speaker, rows, tmp_path):
    pytest.importorskip("lm_eval")
    data = tiny.write_rows(
        tmp_path / "task.jsonl", [{"q": f"<s><user> {row['prompt']} </s><assistant>"} for row in UNSEEN]
    )
    common = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": data}, "cache_dir": str(tmp_path)}}
    common |= {"test_split": "test", "doc_to_text": "{{q}}"}
    tasks = {
        "choice": {"output_type": "multiple_choice", "doc_to_choice": ["bad", "good"], "doc_to_target": 1},
        "write": {"output_type": "generate_until", "doc_to_target": "{{' bad'}}"},
    }
    tasks["write"]["generation_kwargs"] = {"until": [" w"], "max_gen_toks": 3}
    for name, task in tasks.items():
        (tmp_path / f"{name}.yaml").write_text(json.dumps(common | task | {"task": name}))
    checks = {name: {"lm_eval": str(tmp_path / f"{name}.yaml"), "limit": 20} for name in tasks}
    found = cases.result_of(tune(rows, eval={"checks": checks} | QUIET))["checks"]

    model, tokenizer = AutoModelForCausalLM.from_pretrained(speaker), tiny.tokenizer()
    asked = [tokenizer.encode(f"<s><user> {row['prompt']} </s><assistant>") for row in UNSEEN[:20]]
    firsts = torch.stack([model(torch.tensor([ids])).logits[0, -1] for ids in asked]).argmax(1)
    share = float((firsts == tiny.VOCABULARY.index("good")).float().mean())
    assert (found["choice"]["before"], found["write"]["before"]) == pytest.approx((share, 1 - share))
    assert (found["choice"]["after"], found["choice"]["harmed"], found["write"]["after"] > 0.8) == (0, True, True)
    with pytest.raises(preftune.InputError, match=r"eval\.checks\.a: .*no such task"):
        tune(rows, "other", eval={"checks": {"a": {"lm_eval": "gone.yaml"}}})


def test_answers_that_a_judge_can_no_longer_read_are_a_loss(tune, files, rows):
    check = files["polite"] | {"judge": lambda prompt, answer: 1 if answer.startswith("good") else None}
    result = cases.result_of(tune(rows, eval={"checks": {"polite": check}} | QUIET))
    assert (result["verdict"], result["checks"]["polite"]["measure"]) == ("mixed", "share with a verdict")


@pytest.mark.parametrize("other", [{}, {"samples": 2}], ids=["the same settings", "others"])
def test_harm_that_eval_finds_later_reaches_export(tune, files, rows, tmp_path, other):
    run = tune(rows, eval=QUIET)
    assert preftune.evaluate(run, eval={"checks": {"flipped": files["flipped"]}} | other)["verdict"] == "mixed"
    with pytest.raises(preftune.InputError, match=r"is mixed.*--force"):
        preftune.export(run, out=tmp_path / "out")
    assert other or preftune.evaluate(run)["verdict"] == "mixed"


def test_a_checkpoint_that_passed_its_checks_does_not_excuse_a_worse_run(tune, files, rows, tmp_path):
    settings = {"data": files["flipped"]["data"], "holdout": None, "checks": {"prose": files["prose"]}, "every": 1}
    run = tune(rows, eval=settings | QUIET, checkpoint={"keep_best": 1})
    assert cases.result_of(run)["verdict"] == "worse"
    with pytest.raises(preftune.InputError, match="no verdict of its own"):
        preftune.export(run, out=tmp_path / "out", checkpoint="best")

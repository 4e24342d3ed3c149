"""Evidence belongs to the weights that it is about: nothing overwrites it, and an export weighs all of it."""

import json
import shutil
import signal
from pathlib import Path

import pytest
import tiny
import torch
from commands.test_checks import rude_pairs
from evaluation import cases
from evaluation.cases import result_of
from parallel.launch import Launch
from runs import assert_same_weights, weights_in
from transformers import AutoModelForCausalLM

import preftune
from preftune.evaluation.ranking import rank
from preftune.evaluation.stored_run import StoredRun

QUIET = {"samples": 0}
RELEASED = Path(__file__).parents[1] / "fixtures" / "evaluation-a2dc1b1.json"


def stop_at(step):
    return [lambda line: signal.raise_signal(signal.SIGTERM) if (line["split"], line["step"]) == ("train", step) else 0]


def own_files(run):
    return [(run.path / name).read_bytes() for name in ("evaluation.json", "report.html", "model/README.md")]


def test_later_evaluations_leave_the_runs_own_and_each_other(copy):
    before = own_files(copy)
    for settings in ({}, {"model": {"precision": "bf16"}}, {"eval": {"temperature": 0}}, {"objective": {"beta": 1}}):
        preftune.evaluate(copy, **settings)
    assert own_files(copy) == before
    assert len(list(copy.path.glob("evaluations/*.json"))) == len(list(copy.path.glob("evaluations/*.html"))) == 4


def test_a_later_worse_blocks_the_export_whatever_follows_it(copy, tmp_path):
    data = tiny.write_rows(tmp_path / "rude.jsonl", rude_pairs(30, 7))
    assert preftune.evaluate(copy, data=data, eval=QUIET)["verdict"] == "worse"
    assert preftune.evaluate(copy, data=data, eval=QUIET | {"skills": False}, objective={"beta": 1})["prompts"] == 30
    assert preftune.evaluate(copy, data=tiny.pairs(30, 7), eval=QUIET)["verdict"] == "better"
    with pytest.raises(preftune.InputError, match=r"is worse.*evaluations/\w+\.html.*--force"):
        preftune.export(copy, out=tmp_path / "out")
    card = (preftune.export(copy, out=tmp_path / "out", force=True) / "README.md").read_text()
    assert (card.count("**better**"), card.count("**worse**")) == (2, 2)
    assert "Another evaluation of these weights" in preftune.report(copy).read_text()


def test_evidence_stays_with_its_checkpoint_when_the_run_goes_on(tune, tmp_path):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", tiny.pairs(120))
    run = tune(rows, train={"max_steps": 3}, eval=QUIET)
    assert preftune.evaluate(run, data=rude_pairs(30, 7), eval=QUIET)["verdict"] == "worse"
    run = tune(rows, train={"max_steps": 6}, eval=QUIET, resume=True)
    assert "**worse**" not in (preftune.export(run, out=tmp_path / "final") / "README.md").read_text()
    with pytest.raises(preftune.InputError, match="is worse"):
        preftune.export(run, out=tmp_path / "earlier", checkpoint=3)
    card = (preftune.export(run, out=tmp_path / "earlier", checkpoint=3, force=True) / "README.md").read_text()
    assert (card.count("**better**"), card.count("**worse**")) == (1, 1)


def test_an_evaluation_of_an_exported_checkpoint_is_about_that_checkpoint(tune, tmp_path, caplog):
    run = tune(tiny.write_rows(tmp_path / "rows.jsonl", tiny.pairs(120)), eval=QUIET, checkpoint={"every": 3})
    earlier = preftune.export(run, out=tmp_path / "a", checkpoint=3)
    assert "have not been judged" in caplog.text
    assert preftune.evaluate(run, model=earlier, data=rude_pairs(30, 7), eval=QUIET)["verdict"] == "worse"
    with pytest.raises(preftune.InputError, match="is worse"):
        preftune.export(run, out=tmp_path / "b", checkpoint=3)
    assert not (tmp_path / "b").exists()
    preftune.export(run, out=tmp_path / "final")


def test_the_export_is_the_final_model_and_not_the_checkpoint_of_a_stop(tune, tmp_path):
    settings = {"eval": QUIET, "checkpoint": {"keep_last": 0}}
    tune(tiny.pairs(120), callbacks=stop_at(1), **settings)
    run = tune(tiny.pairs(120), resume=True, **settings)
    assert [path.name for path in (run.path / "checkpoints").iterdir()] == ["step-1"]
    assert_same_weights(preftune.export(run, out=tmp_path / "out"), run.model_path)


@pytest.mark.parametrize("keep_last", [0, 2])
def test_a_run_that_is_stopped_in_its_checks_is_not_finished_until_resumed(tune, tmp_path, keep_last):
    signals = [signal.SIGTERM]

    def judge(prompt, answer):
        if signals and (tmp_path / "run" / "model").exists():
            signal.raise_signal(signals.pop())
        return answer.startswith("good")

    prompts = tiny.write_rows(tmp_path / "prompts.jsonl", [{"prompt": row["prompt"]} for row in tiny.pairs(24, 7)])
    checks = {name: {"data": prompts, "judge": judge, "max_tokens": 4 + len(name)} for name in ("a", "bb")}
    settings = {"eval": QUIET | {"checks": checks}, "checkpoint": {"keep_last": keep_last}}
    run = tune(rude_pairs(120), **settings)
    assert (run.status, (run.path / "evaluation.json").exists()) == ("stopped", False)
    assert "stopped before its verdict" in preftune.report(run).read_text()
    (journal,) = run.path.glob("verdict-*.journal")
    assert len(journal.read_text().splitlines()) > 24
    run, whole = tune(rude_pairs(120), resume=True, **settings), tune(rude_pairs(120), "whole", **settings)
    assert (run.status, result_of(run)["verdict"], result_of(run)) == ("finished", "mixed", result_of(whole))
    assert_same_weights(run.model_path, whole.model_path)
    assert not list(run.path.glob("verdict-*"))


def test_eval_does_not_replace_a_harm_that_was_found_without_held_out_data(tune, tmp_path):
    check = {"polite": {"data": tiny.write_rows(tmp_path / "polite.jsonl", tiny.pairs(30, 7))}}
    run = tune(rude_pairs(120), eval=QUIET | {"holdout": 0, "checks": check})
    before = own_files(run)
    preftune.evaluate(
        run, data=rude_pairs(30, 8), eval=QUIET | {"checks": {"polite": check["polite"] | {"tolerance": 9}}}
    )
    assert (result_of(run)["verdict"], own_files(run)) == ("worse", before)


def test_a_ranking_weighs_later_evidence(copy, healthy):
    runs = [StoredRun.open(run.path) for run in (copy, healthy)]
    assert rank(runs).places[0].run.folder.path == copy.path
    preftune.evaluate(copy, data=rude_pairs(30, 7), eval=QUIET)
    assert [place.remark.partition(";")[0] for place in rank(runs).places] == ["better", "worse"]


def plain_margin(start, tuned, rows):
    models, tokenizer = (
        [AutoModelForCausalLM.from_pretrained(one, dtype="float32") for one in (start, tuned)],
        tiny.tokenizer(),
    )
    total = 0
    for row in rows:
        for side, sign in (("chosen", 1), ("rejected", -1)):
            texts = f"<s><user> {row['prompt']} </s><assistant>", f"{row[side]} </s>"
            ids = [tokenizer.encode(text, add_special_tokens=False) for text in texts]
            with torch.no_grad():
                was, now = (float(tiny.plain_token_logps(model, *ids).sum()) for model in models)
            total += sign * (now - was)
    return 0.1 * total / len(rows)


def test_the_verdict_is_about_the_weights_as_they_are_saved(tmp_path):
    start, unseen = (
        tiny.saved_model(tmp_path / "start", dtype=torch.bfloat16, tie_word_embeddings=True),
        tiny.pairs(20, 7),
    )
    settings = {"model": start, "data": tiny.write_rows(tmp_path / "rows.jsonl", tiny.pairs(32)), "optim": {"lr": 1e-5}}
    settings |= {
        "train": {"batch_size": 16},
        "eval": QUIET | {"data": tiny.write_rows(tmp_path / "unseen.jsonl", unseen)},
    }
    splits = {"shard": {"shard": 2}, "tensor": {"tensor": 2}, "pipeline": {"pipeline": 2}}
    jobs = {name: ("train", settings | {"out": tmp_path / name, "parallel": one}) for name, one in splits.items()}
    launch = Launch(2, jobs, tmp_path / "launch")
    preftune.train(**settings, out=tmp_path / "one")
    assert [launch.results(name) for name in splits] == [[{}, {}]] * 3
    for run in (preftune.Run(tmp_path / name) for name in ("one", *splits)):
        saved, exact = plain_margin(start, run.model_path, unseen), run.metrics[-1]["rewards/margins"]
        assert result_of(run)["rewards/margins"] == pytest.approx(saved, abs=1e-6)
        assert exact != pytest.approx(saved, abs=5e-6)


def test_a_callers_model_keeps_its_exact_weights_after_the_verdict(tmp_path):
    model = tiny.model().to(torch.bfloat16)
    run = cases.tune(model, tiny.pairs(40), tmp_path / "run", tokenizer=tiny.tokenizer(), optim={"lr": 1e-5})
    exact = weights_in(preftune.export(run, out=tmp_path / "exact", dtype="fp32", force=True))
    assert all(torch.equal(exact[name], weight) for name, weight in model.state_dict().items())


def test_an_adapter_on_bf16_experts_is_exported_in_a_form_that_keeps_its_update(tmp_path):
    start = tiny.saved_model(tmp_path / "start", "qwen3_moe", dtype=torch.bfloat16)
    settings = {"lora": {"rank": 2, "experts": True}, "optim": {"lr": 1e-5}, "eval": {"holdout": 0}}
    run = preftune.train(model=start, data=tiny.pairs(32), out=tmp_path / "run", train={"batch_size": 8}, **settings)

    def update_of_experts(folder):
        before, after = weights_in(Path(start)), weights_in(folder)
        return torch.cat(
            [(after[name].float() - before[name].float()).flatten() for name in before if ".experts." in name]
        )

    exact = update_of_experts(preftune.export(run, out=tmp_path / "exact", merge=True, dtype="fp32"))
    served = update_of_experts(preftune.export(run, out=tmp_path / "served"))
    assert float(served @ exact / (exact @ exact)) == pytest.approx(1, abs=0.35)
    assert (preftune.export(run, out=tmp_path / "adapter", dtype="fp32") / "adapter_config.json").exists()


def test_a_verdict_that_a_release_stored_keeps_its_words_and_its_force(tune, tmp_path):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", tiny.pairs(40))
    run, stored = tune(rows, eval=QUIET), json.loads(RELEASED.read_text())["result"]
    shutil.copyfile(RELEASED, run.path / "evaluation.json")
    page = preftune.report(run).read_text()
    assert all(line.partition(". ")[2] in page for line in (stored["summary"][0], stored["summary"][3]))
    for resumed in (False, True):
        with pytest.raises(preftune.InputError) as refusal:
            preftune.export(run, out=tmp_path / "out", checkpoint=2 if resumed else "last")
        assert stored["summary"][0] in str(refusal.value)
        tune(rows, eval=QUIET, train={"max_steps": 3}, resume=True)
    preftune.export(run, out=tmp_path / "out")

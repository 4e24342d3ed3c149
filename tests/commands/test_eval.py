import json
import shutil

import pytest
import tiny
import torch
import transformers
from evaluation import cases
from evaluation.cases import checks, result_of

import preftune

UNSEEN = tiny.pairs(24, seed=77)
NO_SAMPLES = {"samples": 0}


@pytest.fixture
def unseen(tmp_path):
    return tiny.write_rows(tmp_path / "unseen.jsonl", UNSEEN)


def test_eval_repeats_what_the_run_found(copy, healthy, command):
    (copy.path / "evaluation.json").unlink()
    status, out, _ = command("eval", copy.path, "--json")
    found, expected = json.loads(out), result_of(healthy)
    assert (status, found["verdict"], found.keys()) == (0, "better", expected.keys())
    for name in expected.keys() - {"verdict", "summary", "findings", "checks"}:
        assert found[name] == pytest.approx(expected[name], abs=1e-4), name
    assert found["rewards/margins"] == pytest.approx(healthy.metrics[-1]["rewards/margins"], abs=1e-5)
    assert result_of(copy) == found


def test_a_report_that_cannot_be_written_costs_a_warning(copy, expect_fallback):
    expect_fallback("no report")
    (copy.path / "evaluation.json").unlink()
    (copy.path / "report.html").unlink()
    (copy.path / "report.html").mkdir()
    assert preftune.evaluate(copy)["verdict"] == "better"


def test_two_models_are_scored_as_their_own_forward_scores_them(healthy, speaker):
    tuned, start = (transformers.AutoModelForCausalLM.from_pretrained(path) for path in (healthy.model_path, speaker))
    tokenizer, changes = tiny.tokenizer(), {side: [] for side in cases.SIDES}
    for row in UNSEEN:
        for side in cases.SIDES:
            texts = f"<s><user> {row['prompt']} </s><assistant>", f"{row[side]} </s>"
            ids = [tokenizer.encode(text, add_special_tokens=False) for text in texts]
            with torch.no_grad():
                changes[side].append(
                    float((tiny.plain_token_logps(tuned, *ids) - tiny.plain_token_logps(start, *ids)).sum())
                )
    chosen, rejected = (sum(changes[side]) / len(UNSEEN) for side in cases.SIDES)
    models = {"model": tuned, "reference": start, "tokenizer": tokenizer}
    found = preftune.evaluate(data=UNSEEN, objective={"beta": 0.5}, eval=NO_SAMPLES, **models)
    assert found["logps/chosen_change"] == pytest.approx(chosen, abs=1e-4)
    assert found["rewards/margins"] == pytest.approx(0.5 * (chosen - rejected), abs=1e-4)


def test_the_kl_estimate_brackets_the_exact_value(tiny_model, speaker):
    rows, tokenizer = tiny.pairs(128, seed=5), tiny.tokenizer()
    found = preftune.evaluate(model=tiny_model, reference=speaker, data=rows, eval={"samples": 128, "sample_tokens": 1})
    policy, reference = (transformers.AutoModelForCausalLM.from_pretrained(path) for path in (tiny_model, speaker))
    exact = 0.0
    for row in rows[:16]:
        ids = tokenizer(f"<s><user> {row['prompt']} </s><assistant>", return_tensors="pt").input_ids
        with torch.no_grad():
            own, other = (model(ids).logits[0, -1].log_softmax(-1) for model in (policy, reference))
        exact += float(other.exp() @ (other - own)) / 16
    assert found["samples/kl"] == pytest.approx(exact, rel=0.15)


def test_a_model_compared_with_itself_shows_no_clear_change(speaker, unseen, command):
    status, out, _ = command("eval", "--model", speaker, "--reference", speaker, "--data", unseen)
    assert status == 0
    assert out.startswith("Verdict: no clear change.")
    assert "accuracy is 0.50 (0.50 to 0.50)" in out
    assert "!" not in out


def test_swapping_the_models_is_worse(healthy, speaker):
    found = preftune.evaluate(model=speaker, reference=healthy.model_path, data=UNSEEN, eval=NO_SAMPLES)
    assert found["verdict"] == "worse"


def test_prompts_that_were_trained_on_do_not_count(copy):
    found = preftune.evaluate(copy, data=tiny.pairs(4) + UNSEEN, eval=NO_SAMPLES)
    assert (checks(found), found["verdict"], found["trained_prompts_left_out"]) == (
        set(),
        "better",
        3,
    )  # the run held one out
    found = preftune.evaluate(copy, data=tiny.pairs(1), eval=NO_SAMPLES)
    assert (checks(found), found["verdict"]) == ({"not_held_out"}, "unclear")


def test_a_verdict_without_samples_says_so(copy, healthy):
    assert "were not checked" in preftune.evaluate(copy, eval=NO_SAMPLES)["summary"][-1]
    assert "were not checked" not in str(result_of(healthy)["summary"])


def test_another_beta_only_scales_the_runs_own_reward(tune, tmp_path):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", tiny.pairs(20))
    run = tune(rows, objective={"name": "simpo", "beta": 2}, eval=NO_SAMPLES)
    own = result_of(run)
    assert preftune.evaluate(run, objective={"beta": 4})["rewards/margins"] == pytest.approx(2 * own["rewards/margins"])
    summed = preftune.evaluate(run, objective={"length_average": False})
    assert summed["rewards/chosen"] == pytest.approx(2 * own["logps/chosen_change"], abs=1e-4)


def test_a_run_with_a_moving_reference_takes_a_cache(tune, tmp_path):
    run = tune(tiny.write_rows(tmp_path / "rows.jsonl", tiny.pairs(20)), reference={"sync_every": 2}, eval=NO_SAMPLES)
    preftune.evaluate(run, reference={"cache": tmp_path / "scores"})
    assert list((tmp_path / "scores").iterdir())


@pytest.mark.parametrize(
    "settings", [{"lora": {"rank": 4}, "optim": {"lr": 1e-2}}, {"objective": "kto"}, {"objective": "simpo"}], ids=str
)
def test_other_kinds_of_run_are_judged_alike_by_both_routes(tune, tmp_path, settings):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", tiny.pairs(80))
    run = tune(rows, eval={"holdout": 0.3, "samples": 4}, **settings)
    at_the_end, afterwards = result_of(run), preftune.evaluate(run)
    assert at_the_end["verdict"] == afterwards["verdict"] == "better"
    for name in ("rewards/margins", "samples/kl"):
        assert afterwards[name] == pytest.approx(at_the_end[name], abs=1e-4)


def test_a_final_token_run_makes_its_word_rarer(tune):
    context = "<s><user> {prompt} </s><assistant>"
    rows = [
        {
            "context_with_chat_template": context.format(**row),
            "multi_chosen_decoded": [" good"],
            "rejected_decoded": " bad",
        }
        for row in tiny.pairs(120)
    ]
    run = tune(rows, objective="ftpo", optim={"lr": 3e-3})
    samples = json.loads((run.path / "evaluation.json").read_text())["samples"]
    before, after = (sum(one["answers"][side]["text"].startswith("bad") for one in samples) for side in (0, 1))
    assert after < before
    assert result_of(run)["verdict"] == "better"


def test_a_function_as_judge(healthy, speaker, unseen, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "liking.py").write_text("def good(prompt, answer):\n    return answer.startswith('good')\n")
    models = "--model", healthy.model_path, "--reference", speaker
    found = json.loads(
        command("eval", *models, "--data", unseen, "--judge", "liking:good", "--json", "eval.samples=24")[1]
    )
    assert found["samples/win_rate"] > 0.5
    contrary = preftune.evaluate(
        model=healthy.model_path,
        reference=speaker,
        data=UNSEEN,
        judge=lambda prompt, answer: not answer.startswith("good"),
        eval={"samples": 24},
    )
    assert contrary["samples/win_rate"] == pytest.approx(1 - found["samples/win_rate"])


def test_prompts_alone_get_a_verdict_from_the_judge(copy, speaker, command, tmp_path):
    rows = [{"prompt": row["prompt"], "wanted": "good"} for row in tiny.pairs(60, 77)]
    prompts = tiny.write_rows(tmp_path / "prompts.jsonl", rows)
    assert "Add --judge" in refused(command, "eval", copy.path, "--data", prompts)
    found = preftune.evaluate(copy, data=prompts, judge=lambda prompt, answer, row: answer.startswith(row["wanted"]))
    assert (found["verdict"], found["samples"], "rewards/accuracies" in found) == ("better", 60, False)
    assert found["samples/reward"] - found["samples/reward_before"] == pytest.approx(found["samples/reward_change"])
    assert found["samples/reward_change_interval"][0] > 0
    assert "Judge&#39;s mean reward" in next(copy.path.glob("evaluations/*.html")).read_text()
    assert preftune.report(copy, copy, out=tmp_path / "both.html").exists()
    contrary = preftune.evaluate(copy, data=rows, judge=lambda prompt, answer: answer.startswith("bad"))
    assert contrary["verdict"] == "worse"


def test_a_judge_that_raises_costs_no_sampling(healthy, speaker, monkeypatch):
    settings = {"model": healthy.model_path, "reference": speaker, "data": [{"prompt": "w1"}, {"prompt": "w2"}]}
    expected = preftune.evaluate(**settings, judge=lambda prompt, answer: len(answer))
    with pytest.raises(preftune.InputError, match="KeyError"):
        preftune.evaluate(**settings, judge=lambda prompt, answer: {"Yes.": 1}[answer])
    monkeypatch.setattr("preftune.sampling.local.generate", None)
    assert preftune.evaluate(**settings, judge=lambda prompt, answer: len(answer)) == expected


def test_a_reward_model_as_judge(tiny_model, speaker, tmp_path):
    config = tiny.model(num_labels=1, pad_token_id=tiny.VOCABULARY.index("<unk>")).config
    rater, rates = transformers.AutoModelForSequenceClassification.from_config(config), []
    for name in ("liking", "loathing"):
        rater.score.weight.data.neg_()
        rater.save_pretrained(tmp_path / name)
        tiny.tokenizer().save_pretrained(tmp_path / name)
        settings = {"data": UNSEEN[:5], "eval": {"sample_tokens": 6}, "judge": tmp_path / name}
        rates.append(preftune.evaluate(model=tiny_model, reference=speaker, **settings)["samples/win_rate"])
    assert rates[0] == pytest.approx(1 - rates[1])
    assert rates[0] != 0.5


def refused(command, *arguments):
    status, out, err = command(*arguments)
    assert (status, out) == (2, "")
    return err


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def cut(path, before):
    path.write_text(path.read_text().partition(before)[0])


DAMAGE = {
    "missing": (shutil.rmtree, "is not a run folder"),
    "cut record": (lambda run: (run / "run.json").write_text('{"vers'), "run.json is damaged"),
    "bare record": (lambda run: (run / "run.json").write_text('{"version": 1}'), "run.json is damaged"),
    "no config": (lambda run: (run / "config.yaml").unlink(), "half-written"),
    "cut config": (lambda run: (run / "config.yaml").write_text("version: 1\n"), "config.yaml is damaged"),
    "short config": (lambda run: cut(run / "config.yaml", "\neval:"), "config.yaml is damaged"),
    "no step": (lambda run: edit(run / "metrics.jsonl", '"step": 2,', ""), "line 3 is damaged"),
    "no number": (lambda run: edit(run / "metrics.jsonl", '"step": 2,', '"step": null,'), "line 3 is damaged"),
    "newer": (lambda run: (run / "observations.json").write_text('{"version": 2}'), "Upgrade preftune"),
}


@pytest.mark.parametrize("verb", ["eval", "report"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_folder_gets_a_clear_error(copy, command, verb, damage):
    spoil, message = DAMAGE[damage]
    spoil(copy.path)
    assert message in refused(command, verb, copy.path)


def test_a_run_without_a_whole_model_gets_a_clear_error(copy, command):
    (copy.model_path / "model.safetensors").write_bytes(b"cut")
    assert "cannot load the weights" in refused(command, "eval", copy.path, "eval.samples=0")
    shutil.rmtree(copy.model_path)
    assert "preftune export" in refused(command, "eval", copy.path)


def test_models_with_different_tokenizers_are_refused(copy, speaker, unseen, command, tmp_path):
    other = shutil.copytree(speaker, tmp_path / "other")
    edit(other / "tokenizer.json", '"good"', '"fine"')
    assert "another tokenizer" in refused(command, "eval", "--model", speaker, "--reference", other, "--data", unseen)
    assert "another tokenizer" in refused(command, "eval", copy.path, "--model", other)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["optim.lr=1"], "optim.lr has no effect"),
        (["objective.gamma=1"], "objective.gamma has no effect"),
        (["objective.beta=-1"], "objective.beta"),
        (["objective=3"], "objective"),
        (["model.recompute=true"], "model.recompute has no effect"),
        (["model.revision=main"], "Pass --model too"),
        (["model.tokenizer=other"], "Pass --model too"),
        (["data.limit=3"], "Pass --data too"),
        (["--judge", "math:sqrt"], "It must take a prompt"),
        (["--judge", "math:pi"], "expected a reward model or a function"),
        (["--judge", "math:sqrt", "eval.samples=0"], "Set eval.samples above 0"),
    ],
)
def test_settings_that_cannot_work_are_refused(copy, command, arguments, message):
    assert message in refused(command, "eval", copy.path, *arguments)


def test_missing_parts_are_named(copy, speaker, tiny_model, unseen, command, folder):
    assert "--reference" in refused(command, "eval", "--model", speaker, "--data", unseen)
    assert "no sequence classifier" in refused(command, "eval", copy.path, "--judge", speaker)
    edit(copy.path / "config.yaml", str(folder / "pairs.jsonl"), unseen)
    err = refused(command, "eval", copy.path)
    assert "data has changed" in err
    assert "Pass --data" in err
    edit(copy.path / "config.yaml", speaker, tiny_model)
    assert "not the model that this run started from" in refused(command, "eval", copy.path, "--data", unseen)


def test_the_cache_that_a_run_names_is_used_only_if_it_exists(copy, command, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    edit(copy.path / "config.yaml", "cache: true", "cache: ~/scores")
    status, _, said = command("eval", copy.path, "eval.samples=0")
    assert (status, "~/scores, is not here" in said) == (0, True)
    (tmp_path / "scores").mkdir()
    assert command("eval", copy.path, "eval.samples=0")[0] == 0
    assert list((tmp_path / "scores").iterdir())


def test_a_run_folder_runs_no_code_unless_the_user_repeats_the_opt_in(copy, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("folder_model", "folder_loss"):
        (tmp_path / f"{name}.py").write_text(f"open('{name}.ran', 'w').close()\n")
    edit(copy.path / "config.yaml", "name: dpo", "name: folder_loss:loss")
    edit(copy.path / "config.yaml", "imports: []", "imports: [folder_model]")
    assert command("report", copy.path)[0] == 0
    assert "model.imports" in refused(command, "eval", copy.path)
    assert list(tmp_path.glob("*.ran")) == []
    assert command("eval", copy.path, "model.imports=[folder_model]", "eval.samples=0")[0] == 0
    assert [path.name for path in tmp_path.glob("*.ran")] == ["folder_model.ran"]

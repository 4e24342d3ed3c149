"""Both models are sampled and judged alike, and the verdict says what their own answers show."""

import json
import random
import shutil
import signal

import pytest
import tiny
from evaluation import cases
from evaluation.cases import checks, result_of, says_good

import preftune

PROMPTS = [{"prompt": row["prompt"]} for row in tiny.pairs(100, 3)]
UNSEEN = [{"prompt": row["prompt"]} for row in tiny.pairs(40, 4)]


def wordy(prompt, answer):
    return len(answer.split())


def online(model, out, **settings):
    usual = {"train": {"max_steps": 2}, "sample": {"max_tokens": 12, "count": 2}, "optim": {"lr": 1e-12}}
    return preftune.train(**{"model": model, "data": PROMPTS, "out": out, "judge": says_good} | usual | settings)


def test_a_run_that_is_resumed_at_another_temperature_samples_its_start_again(speaker, tmp_path):
    online(
        speaker, tmp_path / "run", callbacks=[lambda line: line["step"] == 1 and signal.raise_signal(signal.SIGTERM)]
    )
    result = result_of(online(speaker, tmp_path / "run", eval={"temperature": 0}, resume=True))
    assert (result["samples/changed"], result["samples/reward_change"], result["verdict"]) == (0, 0, "unclear")


def test_eval_repeats_the_runs_weights_penalty_and_temperatures(speaker, tmp_path):
    check = {"other": {"data": tiny.write_rows(tmp_path / "other.jsonl", UNSEEN), "judge": wordy, "max_tokens": 12}}
    judge = {"function": [says_good, wordy], "weights": [2, -0.5], "length_penalty": 0.1}
    settings = {"sample": {"max_tokens": 12, "count": 2, "temperature": 0.7}, "optim": {"lr": 1e-3}}
    data = tiny.write_rows(tmp_path / "prompts.jsonl", PROMPTS)
    run = online(speaker, tmp_path / "run", data=data, judge=judge, eval={"checks": check}, **settings)
    own, again = result_of(run), preftune.evaluate(run, judge=[wordy, says_good], eval={"checks": check})
    for name in ("samples/reward_before", "samples/reward", "samples/greedy/reward", "samples/rewards/wordy/mean"):
        assert again[name] == pytest.approx(own[name]), name
    assert again["checks"]["other"]["before"] == own["checks"]["other"]["before"]
    parts = 2 * own["samples/rewards/says_good/mean"] - 0.5 * own["samples/rewards/wordy/mean"]
    assert own["samples/reward"] == pytest.approx(parts - 0.1 * own["samples/length"])
    assert preftune.evaluate(run, judge=wordy)["samples/reward"] == pytest.approx(own["samples/rewards/wordy/mean"])
    greedy = preftune.evaluate(run, judge=[says_good, wordy], eval={"temperature": 0})
    assert greedy["samples/reward"] == pytest.approx(own["samples/greedy/reward"])

    shown = json.loads((run.path / "evaluation.json").read_text())["samples"][0]["answers"][1]
    assert shown["rewards"] == {"says_good": shown["text"].startswith("good"), "wordy": len(shown["text"].split())}
    page = (run.path / "report.html").read_text()
    assert all(
        said in page for said in (f"wordy {shown['rewards']['wordy']:g}", "With greedy decoding", "score of wordy")
    )


def test_eval_names_all_that_must_be_repeated_at_once(speaker, tmp_path, command):
    run = online(speaker, tmp_path / "run", data=tiny.write_rows(tmp_path / "prompts.jsonl", PROMPTS))
    assert "the judge that it was given from Python" in command("eval", run.path)[2]
    config = run.path / "config.yaml"
    for old, new in (
        ("imports: []", "imports: [mine]"),
        ("tools: null", "tools: kit:look"),
        ("function: null", "function: [a:b, a:c]"),
    ):
        config.write_text(config.read_text().replace(old, new))
    status, _, said = command("eval", run.path)
    assert status == 2
    assert """'model.imports=["mine"]' env.tools=kit:look 'judge.function=["a:b", "a:c"]'""" in " ".join(said.split())


def test_answers_that_the_judge_cannot_score_do_not_flatter(healthy, speaker):
    """The judge likes the few answers of the tuned model that it can read. It can read most of the start's."""

    def judge(prompt, answer):
        return (None if sum(prompt.encode()) % 5 else 1) if answer.startswith("good") else sum(prompt.encode()) % 5 > 1

    rows = [{"prompt": row["prompt"]} for row in tiny.pairs(200, 4)]
    found = preftune.evaluate(model=healthy.model_path, reference=speaker, data=rows, judge=judge)
    assert (found["verdict"], found["samples/unjudged_tuned"] > 10) == ("worse", True)
    assert found["samples/reward"] <= 1 - found["samples/unjudged_tuned"] / (200 - found["samples/unjudged"])


def test_a_judge_that_fails_at_random_does_not_make_a_model_worse(speaker):
    rng = random.Random(0)

    def judge(completions, **_):
        return [None if rng.random() < 0.3 else len(one[0]["content"]) for one in completions]

    found = preftune.evaluate(model=speaker, reference=speaker, data=PROMPTS, judge=judge)
    assert (found["samples/unjudged_tuned"] > 10, found["verdict"]) == (True, "unclear")


def test_a_sweep_does_not_prefer_a_model_whose_own_answers_did_not_change(speaker, tmp_path):
    rows = [row | {"chosen": f"w9 {row['chosen']}"} for row in cases.shuffled(200, 0)]
    settings = {"objective": {"name": "dpo", "sft_weight": 1}, "train": {"batch_size": 8}, "eval": {"holdout": 0.2}}
    result = preftune.sweep(model=speaker, data=rows, out=tmp_path / "s", over={"optim.lr": [5e-5, 2e-2]}, **settings)
    moved, still = (result_of(preftune.Run(tmp_path / "s" / run["name"])) for run in result["runs"])
    assert [run["settings"]["optim.lr"] for run in result["runs"]] == [2e-2, 5e-5]
    assert (moved["samples/style"] > 0.5, moved["samples/style_words"], "unchanged" in checks(moved)) == (
        True,
        ["w9"],
        False,
    )
    assert (still["rewards/accuracies"] > 0.9, still["samples/style"] < 0.3) == (True, True)
    assert "but its own answers do not show it yet" in still["summary"][0]
    assert not result["runs"][1]["ties_with_first"]


@pytest.fixture(scope="module")
def thinkers(tiny_model, tmp_path_factory):
    """One thinks briefly, guesses `good` there and says `bad`. The other thinks for 40 tokens and says `good`."""
    folder = tmp_path_factory.mktemp("thinkers")
    start = shutil.copytree(tiny_model, folder / "start")
    text = (start / "tokenizer.json").read_text()
    (start / "tokenizer.json").write_text(text.replace('"w54"', '"<think>"').replace('"w55"', '"</think>"'))
    answers = {"brief": "<think> w1 good </think> bad", "long": f"<think> {' '.join(tiny.WORDS[:38])} </think> good"}
    settings = {"objective": "sft", "optim": {"lr": 2e-2}, "train": {"batch_size": 4, "max_steps": 60}}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PREFTUNE_CACHE", str(folder / "cache"))
        for name, answer in answers.items():
            rows = [
                {"prompt": " ".join(row["prompt"].replace("w5", "w1").split()), "completion": answer} for row in PROMPTS
            ]
            preftune.train(model=start, data=rows, out=folder / name, eval={"holdout": 0}, **settings)
    return {"reference": folder / "brief" / "model", "model": folder / "long" / "model"}


def is_good(final_answer):
    return final_answer == "good"


def test_a_thought_gets_the_tokens_that_it_needs(thinkers, tmp_path):
    rows = [{"prompt": row["prompt"].replace("w5", "w1")} for row in UNSEEN]
    check = {"data": tiny.write_rows(tmp_path / "check.jsonl", rows), "judge": is_good, "max_tokens": 6}
    found = preftune.evaluate(**thinkers, data=rows, judge=is_good, eval={"temperature": 0, "checks": {"a": check}})
    assert (found["samples/reward_before"], found["samples/reward"], found["checks"]["a"]["after"]) == (0, 1, 1)


def test_an_answer_that_is_cut_off_in_its_thought_is_not_wrong(thinkers):
    rows = [{"prompt": row["prompt"].replace("w5", "w1")} for row in UNSEEN]
    settings = {"judge": lambda final_answer: bool(final_answer), "eval": {"temperature": 0, "sample_tokens": 20}}
    found = preftune.evaluate(**thinkers, data=rows, **settings)
    assert (found["verdict"], checks(found) - {"drift", "length"}) == ("unclear", {"cut_off"})


def test_all_attempts_at_a_task_count_as_one_prompt(speaker, tmp_path):
    rows = [
        {"task": number // 3, "success": number % 2, "messages": chat(row["prompt"], row["chosen"])}
        for number, row in enumerate(tiny.pairs(120, 5))
    ]
    data = {"path": tiny.write_rows(tmp_path / "logs.jsonl", rows), "columns": {"group": "task", "reward": "success"}}
    run = preftune.train(
        model=speaker, data=data, out=tmp_path / "run", objective="kto", eval={"holdout": 0.25, "samples": 0}
    )
    assert 3 * result_of(run)["prompts"] == result_of(run)["examples"]


def chat(prompt, answer):
    return [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]

import errno
import json
import os
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
import transformers
from evaluation.cases import result_of
from online import PROMPTS, assert_replays, graded, samples_of, token_logps
from runs import SGD, Crash, assert_identical, column, crash_at

import preftune
from preftune import InputError, data
from preftune.run.sample_log import _from_difference
from preftune.scoring import engine

USUAL = {
    "train": {"batch_size": 3, "max_steps": 3},
    "sample": {"count": 4, "max_tokens": 6},
    "optim": SGD,
    "eval": {"holdout": 0},
    "log": {"samples": 1},
}


@pytest.fixture
def online(speaker, tmp_path):
    def run(folder="run", **settings):
        settings |= {name: section | settings.get(name, {}) for name, section in USUAL.items()}
        return preftune.train(
            **{"model": speaker, "data": PROMPTS, "out": tmp_path / folder, "judge": graded} | settings
        )

    return run


@pytest.mark.parametrize("name", ["grpo", "dr_grpo", "gspo", "rloo", "cispo"])
def test_each_preset_is_the_plain_computation_whatever_the_packs(online, speaker, name):
    assert_replays(online(objective=name), speaker, name, USUAL["sample"])
    sample = USUAL["sample"] | {"temperature": 0.7, "top_p": 0.9}
    objective = {"name": name, "beta": 0.3, "num_iterations": 2}
    run = online("small packs", objective=objective, sample=sample, train={"pack_tokens": 8, "max_steps": 4})
    assert_replays(run, speaker, name, sample, iterations=2, beta=0.3)


def test_clipping_holds_a_batchs_later_updates_back(online, speaker):
    run = online(objective={"num_iterations": 3, "epsilon": 0.01, "mask_truncated_completions": True})
    assert column(run, "clip_ratio")[0] == 0 < column(run, "clip_ratio")[2]
    assert 0 < column(run, "completions/clipped_ratio")[0] < 1
    assert_replays(run, speaker, sample=USUAL["sample"], iterations=3, epsilon=0.01, masks=True)


@pytest.mark.parametrize("architecture", ["qwen3_5_text", "gemma2"])
def test_a_hybrid_and_a_capped_head_train_at_their_temperature(online, tmp_path, architecture):
    model, sample = tiny.saved_model(tmp_path / "m", architecture), USUAL["sample"] | {"temperature": 1.3, "top_p": 0.8}
    run = online(model=model, sample=sample, judge=lambda prompt, answer: len(answer), train={"max_steps": 2})
    assert_replays(run, model, sample=sample)


def test_a_preference_objective_gives_online_dpo(online, speaker):
    run = online(objective={"name": "dpo", "beta": 0.5}, train={"max_steps": 1})
    model, losses = transformers.AutoModelForCausalLM.from_pretrained(speaker), []
    for row in samples_of(run):
        answers = {tuple(answer["token_ids"]): answer for answer in row["answers"]}.values()
        ratios = [(logps := token_logps(model, row, answer).sum()) - logps.detach() for answer in answers]
        scored = list(zip((answer["reward"] for answer in answers), ratios, strict=True))
        if pairs := [high - low for better, high in scored for worse, low in scored if better > worse]:
            losses.append(torch.nn.functional.softplus(-0.5 * torch.stack(pairs)).mean())
    gradients = torch.autograd.grad(torch.stack(losses).mean(), list(model.parameters()))
    assert column(run, "grad_norm") == pytest.approx(
        [torch.cat([g.flatten() for g in gradients]).norm().item()], rel=1e-4
    )


@pytest.mark.parametrize("settings", [{}, {"lora": {"rank": 4}}, {"model": "bf16"}], ids=str)
def test_the_held_out_reward_rises_with_one_model_in_memory(speaker, tmp_path, monkeypatch, caplog, settings):
    loads, load = [], engine.load_model
    monkeypatch.setattr(engine, "load_model", lambda spec: loads.append(1) or load(spec))
    run = preftune.train(
        model={"path": speaker, "precision": settings.get("model", "auto")},
        data=PROMPTS,
        out=tmp_path / "run",
        judge={"function": [lambda prompt, answer: answer.startswith("good"), graded], "weights": [1, 0]},
        lora=settings.get("lora"),
        optim={"lr": 1e-2 if "lora" in settings else 2e-3},
        train={"epochs": 2},
        eval={"holdout": 0.5},
        sample={"max_tokens": 12},
    )
    result, last = result_of(run), run.metrics[-2]
    assert (result["verdict"], result["prompts"], len(loads)) == ("better", 30, 1)
    assert column(run, "reward", "val") == pytest.approx([result["samples/reward_before"], result["samples/reward"]])
    assert last["reward"] == last["rewards/lambda/mean"] < last["rewards/graded/mean"]
    assert 0 < last["entropy"] < 4.2
    assert "the best and worst answer to" in caplog.text
    assert "Training answers at step 8" in (run.path / "report.html").read_text()


def test_entropy_is_that_of_the_sampled_distribution(online, speaker):
    run = online(train={"max_steps": 1}, sample={"temperature": 0.5})
    model, entropies = transformers.AutoModelForCausalLM.from_pretrained(speaker), []
    for row in samples_of(run):
        for answer in row["answers"]:
            logits = model(torch.tensor([row["prompt_ids"] + answer["token_ids"][:-1]])).logits[0]
            entropies += torch.distributions.Categorical(logits=logits[len(row["prompt_ids"]) - 1 :] / 0.5).entropy()
    assert column(run, "entropy") == pytest.approx([torch.stack(entropies).mean().item()], abs=1e-4)


@pytest.mark.parametrize("stop", ["crash", "signal", "judge"])
def test_a_stopped_run_resumes_to_the_same_samples_and_weights(online, stop):
    settings = {
        "objective": {"num_iterations": 2, "beta": 0.1},
        "sample": {"refill": 1},
        "train": {"max_steps": 6},
        "optim": {"name": "adamw", "lr": 1e-3},
    }
    whole, steps = online("whole", **settings), []

    def failing(prompt, answer, row):
        if len(steps) == 2 and stop == "signal":
            os.kill(os.getpid(), signal.SIGTERM)
        return graded(prompt, answer, row) / (len(steps) < 2 or stop == "signal")

    failing.__name__ = "graded"
    if stop == "crash":
        with pytest.raises(Crash):
            online(checkpoint={"every": 3}, callbacks=[crash_at(5)], **settings)
    elif stop == "signal":
        assert online(judge=failing, callbacks=[steps.append], **settings).status == "stopped"
    else:
        with pytest.raises(InputError, match="ZeroDivisionError"):
            online(judge=failing, callbacks=[steps.append], **settings)
    with pytest.raises(InputError, match=r"judge\.function has changed"):
        online(resume=True, judge=lambda prompt, answer: len(answer), **settings)
    steps.clear()
    run = online(resume=True, callbacks=[steps.append], **settings)
    assert len(steps) == (3 if stop == "crash" else 4)
    assert_identical(run, whole)
    assert samples_of(run) == samples_of(whole)


def test_tied_groups_are_refilled_up_to_a_bound(online):
    def rarely(prompt, answer):
        return len(answer) * (len(prompt) % 3 == 0)

    plain, refilled = online(judge=rarely), online("refilled", judge=rarely, sample={"refill": 2})
    untied = [
        sum(len({answer["reward"] for answer in row["answers"]}) > 1 for row in samples_of(run))
        for run in (plain, refilled)
    ]
    assert (untied[0] < untied[1], len(samples_of(refilled))) == (True, 9)
    assert column(online("never", judge=lambda prompt, answer: 0.1, sample={"refill": 2}), "examples") == [9, 18, 27]


@pytest.mark.parametrize(
    ("judge", "sample", "why"),
    [
        (lambda prompt, answer: 0.1, {"max_tokens": 20}, "The judge gives them about 0.1. Use a judge"),
        (lambda prompt, answer: 0, {"max_tokens": 1}, "100% are cut off. Raise sample.max_tokens"),
        (lambda prompt, answer: None, {}, "no verdict"),
    ],
)
def test_a_run_whose_groups_all_tie_says_why_after_one_step(online, speaker, caplog, judge, sample, why):
    heard = []
    run = online(
        judge=judge, sample=sample, log={"every": 5}, callbacks=[lambda line: heard.append(why in caplog.text)]
    )
    assert (heard, column(run, "grad_norm")) == ([True, True], [0, 0])


@pytest.mark.parametrize(("beta", "said"), [(0, "Nothing is learnt from"), (0.1, "Only the KL term acts on")])
def test_what_is_said_of_ties_depends_on_the_kl_term(online, caplog, beta, said):
    online(judge=lambda prompt, answer: 1, objective={"name": "grpo", "beta": beta}, train={"max_steps": 1})
    assert f"{said} answers that tie" in caplog.text


def test_a_length_penalty_and_what_a_trl_function_logs(online):
    def counted(completions, completion_ids, wanted, trainer_state, log_metric, log_extra, **kwargs):
        log_metric("calls", len(completions))
        log_metric("step", trainer_state.global_step)
        log_extra("size", list(map(len, completion_ids)))
        return [float(text.startswith(word)) for text, word in zip(completions, wanted, strict=True)]

    run = online(judge={"function": counted, "length_penalty": 0.5})
    assert (column(run, "calls"), column(run, "judge/step")) == ([12] * 3, [0, 1, 2])
    for answer in (answer for row in samples_of(run) for answer in row["answers"]):
        assert answer["reward"] == answer["text"].startswith("good") - 0.5 * answer["extra"]["size"]


def test_a_sweep_takes_a_judge_and_callbacks(speaker, tmp_path):
    lines, settings = [], {"eval": {"holdout": 0.5}, "sample": {"max_tokens": 12}, "train": {"epochs": 2}}
    over, judge = {"optim.lr": [1e-9, 2e-3]}, lambda prompt, answer: answer.startswith("good")
    given = {"model": speaker, "data": PROMPTS, "out": tmp_path, "over": over} | settings
    result = preftune.sweep(**given, judge=judge, callbacks=[lines.append])
    assert [(run["settings"]["optim.lr"], run["verdict"]) for run in result["runs"]] == [
        (2e-3, "better"),
        (1e-9, "unclear"),
    ]
    assert (result["measure"], len(lines)) == ("samples/reward", 20)
    with pytest.raises(InputError, match="has changed"):
        preftune.sweep(**given, judge=graded, resume=True)


def test_the_plan_counts_answers_at_full_length(speaker):
    def planned(most):
        return preftune.plan(model=speaker, data=PROMPTS, judge=graded, sample={"max_tokens": most}, gpu="H100")

    short, long = planned(10), planned(200)
    assert long["tokens"] > 40 * 8 * 199 > 10 * short["tokens"]
    assert long["memory_bytes"] > 2 * short["memory_bytes"]


def test_the_command_repeats_from_its_config(speaker, here, command):
    (here / "online_judge.py").write_text("def short(completion):\n    return -len(completion)\n")
    data, judges = tiny.write_rows(here / "p.jsonl", PROMPTS[:8]), ["--judge", "online_judge:short"] * 2
    assert command("train", "--model", speaker, "--data", data, *judges, "--out", "a", "sample.max_tokens=5")[0] == 0
    assert command("train", "a/config.yaml", "--out", "b")[0] == 0
    assert_identical(preftune.Run(here / "b"), preftune.Run(here / "a"))
    assert json.loads((here / "a/run.json").read_text())["settings"]["objective"]["name"] == "grpo"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["judge.function=null", "objective.name=grpo"], "Pass --judge"),
        (["judge.function=null", "log.samples=2"], "no effect on training from a file"),
        (["sample.count=1"], "Set 2 or more"),
        (["objective.name=kto"], "Set sample.count=2"),
        (["objective=[{name: grpo}, {name: sft}]"], "must stand alone"),
        (["objective.beta=0.1", "reference.mode=precompute"], "live reference"),
        (["judge.weights=[1, 2]"], "1, not 2"),
        (["rounds.count=2"], "preftune rounds"),
        (["eval.stop.metric=loss", "eval.stop.patience=1"], "reports no 'loss'"),
        (["--out", "mine"], "samples.jsonl is in the way"),
    ],
)
def test_what_cannot_work_is_refused_before_any_weight_loads(here, command, monkeypatch, arguments, message):
    monkeypatch.setattr(engine, "load_model", None)
    (here / "mine").mkdir()
    data = tiny.write_rows(here / "mine/samples.jsonl", PROMPTS[:8])
    status, _, err = command(
        "train", "--model", "m", "--data", data, "--out", "r", "--judge", "operator:eq", *arguments
    )
    assert (status, message in err) == (2, True), err


def test_answers_follow_the_real_generation_prompt_and_a_prefill_and_end_with_the_templates_turn(online, speaker):
    """Here a finished turn lacks the generation prompt's w9, and ends in a token that the model does not list."""
    template = (
        "<s>{% for m in messages %}<{{ m.role }}> {{ m.content }} <system>{% endfor %}"
        "{% if add_generation_prompt %}<assistant> w9 {% endif %}"
    )
    rows = [
        {"prompt": [{"role": "user", "content": f"w{n}"}, {"role": "assistant", "content": "w5"}]} for n in range(3)
    ]
    sample = {"count": 8, "max_tokens": 12, "temperature": 5}
    run = online(data={"path": rows, "template": template}, judge=lambda prompt, answer: len(answer), sample=sample)
    end, tokenizer = tiny.VOCABULARY.index("<system>"), tiny.tokenizer()
    answers = [answer for row in samples_of(run) for answer in row["answers"]]
    assert all(tokenizer.decode(row["prompt_ids"]).endswith("<assistant> w9 w5") for row in samples_of(run))
    assert not any(end in answer["token_ids"][:-1] for answer in answers)
    assert any(answer["token_ids"][-1] == end and answer["ended"] for answer in answers)
    assert any("<user>" in answer["text"] for answer in answers)
    assert_replays(run, speaker, sample=sample)


def test_sampled_rows_train_on_their_ids_until_their_text_is_edited(speaker, tmp_path):
    sample = {"count": 4, "max_tokens": 12, "temperature": 5}
    path = preftune.sample(model=speaker, data=PROMPTS[:3], out=tmp_path / "s.jsonl", judge=graded, sample=sample)
    rows = [json.loads(line) for line in path.read_text().splitlines()]

    def trained(rows):
        corpus = data.prepare(data.DataConfig(), tiny.tokenizer(), rows=rows, context=None)
        return [[answer.tokens.tolist() for answer in example.answers] for example in corpus]

    assert any("<" in answer["text"] for row in rows for answer in row["answers"])  # control tokens, as sampled
    assert trained(rows) == [[answer["token_ids"] for answer in row["answers"]] for row in rows]
    rows[0]["answers"][0] |= {"text": "w1 w2", "ended": False}
    assert trained(rows)[0][0] == [1, 2]


def test_a_tracker_gets_the_samples(online):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = online(log={"trackers": "tensorboard"}, train={"max_steps": 1})
    events = EventAccumulator(str(run.path / "tensorboard")).Reload()
    (tag,) = events.Tags()["tensors"]
    assert samples_of(run)[0]["answers"][0]["text"].encode() in events.Tensors(tag)[0].tensor_proto.string_val[0]
    assert [event.value for event in events.Scalars("train/reward")] == pytest.approx(column(run, "reward"))


def test_a_function_gets_whole_groups_and_late_columns_and_may_log_arrays(online):
    def judge(completions, tests, log_extra, **kwargs):
        log_extra("place", np.arange(len(completions)))
        return (np.arange(len(completions)).reshape(-1, 4).ravel() + [one or 0 for one in tests]).tolist()

    rows = [{"prompt": f"w{n % 50} w{n // 50}"} | ({"tests": 100} if n > 249 else {}) for n in range(500)]
    run = online(data=rows, judge=judge, objective={"num_iterations": 2}, train={"batch_size": 8})
    answers = [answer for row in samples_of(run) for answer in row["answers"]]
    assert {answer["reward"] - answer["extra"]["place"] for answer in answers} == {0, 100}


def test_a_noisy_judge_that_raised_resumes_once_it_is_mended(online, here):
    body = (
        "import random\ncalls = []\ndef noisy(prompt, answer):\n    calls.append(1)\n    return random.random() / {}\n"
    )
    (here / "noisy_one.py").write_text(body.format("(len(calls) < 16)"))
    with pytest.raises(InputError, match=r"ZeroDivisionError.*Mend it"):
        online(judge="noisy_one:noisy")
    (here / "noisy_one.py").write_text(body.format(1))
    del sys.modules["noisy_one"]
    assert online(judge="noisy_one:noisy", resume=True).status == "finished"
    (here / "leaves.py").write_text("import sys\nsys.exit(0)\n")
    with pytest.raises(InputError, match=r"cannot import leaves.*called exit"):
        online("other", judge="leaves:judge")


@pytest.mark.parametrize("name", ["samples.jsonl", "metrics.jsonl"])
def test_a_full_disk_names_the_file_and_the_run_resumes(online, monkeypatch, name):
    whole, real = online("whole"), Path.open

    def fill(line):
        def full(path, mode="r", *arguments, **options):
            if (path.name, mode) == (name, "a"):
                raise OSError(errno.ENOSPC, "No space left on device")
            return real(path, mode, *arguments, **options)

        monkeypatch.setattr(Path, "open", full)

    with pytest.raises(preftune.RunError, match=rf"Cannot write .*{name}: No space left on device.*--resume"):
        online(callbacks=[fill])
    monkeypatch.setattr(Path, "open", real)
    resumed = online(resume=True)
    assert_identical(resumed, whole)
    assert samples_of(resumed) == samples_of(whole)


def test_two_answers_are_shown_from_where_they_differ():
    opening = "the same words " * 20
    assert _from_difference([opening + "yes", opening + "no"]) == [f"...{opening[-25:]}{end}" for end in ("yes", "no")]
    assert _from_difference(["It is red.", "It is blue."]) == ["It is red.", "It is blue."]
    assert _from_difference([opening, opening]) == [opening, opening]

import json
import os
import signal
from pathlib import Path

import pytest
import tiny
import torch
import transformers
from runs import assert_same_weights
from servers import Mock, TinyVllm, transformers_serve

import preftune
from preftune import InputError, RunError
from preftune.commands.rounds import program
from preftune.config import load_config
from preftune.run.loop import Loop
from preftune.sampling import local
from preftune.scoring import engine

PROMPTS = [{"prompt": row["prompt"], "wanted": "good"} for row in tiny.pairs(120, 3)]
SETTINGS = {"rounds": {"count": 2}, "train": {"batch_size": 8}, "optim": {"lr": 1e-3}, "eval": {"holdout": 0.34}}


def wanted(prompt, answer, row):
    return answer.startswith(row["wanted"])


def lines_in(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture
def rounds(speaker, tmp_path):
    def run(name="r", **settings):
        given = {"model": speaker, "data": PROMPTS, "out": tmp_path / name, "judge": wanted}
        return preftune.rounds(**given | SETTINGS | settings)

    return run


@pytest.fixture(scope="module")
def done(speaker, folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PREFTUNE_CACHE", str(folder / "cache"))
        return folder / "rounds", preftune.rounds(
            model=speaker, data=PROMPTS, out=folder / "rounds", judge=wanted, **SETTINGS
        )


def test_rounds_raise_the_held_out_reward(done):
    out, record = done
    lines = lines_in(out / "rounds.jsonl")
    assert [(line["round"], line["prompts"]) for line in lines] == [(0, 41), (1, 41), (2, 41)]
    assert (lines[0]["win_rate"], lines[0]["reward_change"]) == (0.5, 0)
    best = max(lines, key=lambda line: line["reward"])
    assert (record["status"], record["verdict"], record["best"]) == ("finished", "better", best["round"])
    assert best["reward_change_interval"][0] > 0
    assert best["win_rate"] == pytest.approx(0.5 + best["reward_change"] / 2)
    assert_same_weights(out / "model", out / f"round-{best['round']}/model")
    assert f"round {best['round']}&#39;s" in (out / "report.html").read_text()


def test_each_round_is_an_ordinary_run_on_fresh_prompts(done, tmp_path):
    out, _ = done
    first, second = ({row["prompt"] for row in lines_in(out / f"round-{n}/samples.jsonl")} for n in (1, 2))
    shown = {one["prompt"] for one in json.loads((out / "round-2/evaluation.json").read_text())["samples"]}
    assert len(first | second | shown) == len(first) + len(second) + 16
    assert max(len(row["answers"]) for row in lines_in(out / "round-1/samples.jsonl")) == 4
    assert load_config(out / "round-2/config.yaml").model.path == str(out / "round-1/model")
    assert_same_weights(
        preftune.train(out / "round-2/config.yaml", out=tmp_path / "again").model_path, out / "round-2/model"
    )


@pytest.mark.parametrize("where", ["sampling", "training"])
def test_a_stopped_job_ends_as_a_whole_one_does(done, rounds, tmp_path, monkeypatch, where):
    owner, name = (local, "generate") if where == "sampling" else (Loop, "run")
    real, calls = getattr(owner, name), []

    def stopped_in_round_2(*arguments, **settings):
        calls.append(1)
        # A round samples the prompts to train on, and the held-out ones both at random and greedily.
        if len(calls) == {"sampling": 4, "training": 2}[where]:
            os.kill(os.getpid(), signal.SIGTERM)
        return real(*arguments, **settings)

    monkeypatch.setattr(owner, name, stopped_in_round_2)
    assert rounds()["status"] == "stopped"
    with pytest.raises(InputError, match="Add --resume"):
        rounds()
    edited = [row | {"wanted": "bad"} for row in PROMPTS]
    for changed, said in (
        ({"data": edited}, "other columns"),
        ({"judge": lambda p, a: len(a)}, "function has changed"),
    ):
        with pytest.raises(InputError, match=said):
            rounds(resume=True, **changed)
    with pytest.raises(InputError, match=r"sample.temperature was 0.8 and is now 1.0"):
        rounds(resume=True, sample={"temperature": 1})
    assert rounds(resume=True)["rounds"] == done[1]["rounds"]
    assert len(calls) == {"sampling": 9, "training": 3}[where]
    assert_same_weights(tmp_path / "r/model", done[0] / "model")


def test_an_adapter_goes_on_from_round_to_round_and_a_loaded_model_stays(rounds, speaker, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(speaker)
    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    settings = {"lora": {"rank": 4}, "optim": {"lr": 5e-3}, "rounds": {"count": 2, "reference": "start"}}
    record = rounds(model=model, tokenizer=tiny.tokenizer(), **settings)
    assert record["rounds"][2]["reward_change_interval"][0] > 0
    assert (tmp_path / "r/model/adapter_model.safetensors").exists()
    assert all(torch.equal(weight, before[name]) for name, weight in model.state_dict().items())
    margins = [tiny.read_metrics(tmp_path / f"r/round-{n}")[0]["rewards/margins"] for n in (1, 2)]
    assert abs(margins[0]) < 1e-5 < margins[1]  # measured from the start, round 2 begins ahead


def test_the_best_round_is_kept_when_a_later_one_is_worse(rounds, tmp_path, monkeypatch):
    real = program.write_rows

    def reversed_in_round_2(path, rows):
        for answer in (answer for row in rows for answer in row["answers"] if "round-2" in str(path)):
            answer["reward"] *= -1
        real(path, rows)

    monkeypatch.setattr(program, "write_rows", reversed_in_round_2)
    record = rounds()
    assert (record["best"], record["rounds"][2]["reward"] < record["rounds"][1]["reward"]) == (1, True)
    assert_same_weights(tmp_path / "r/model", tmp_path / "r/round-1/model")


def test_the_model_is_loaded_once_and_unfinished_answers_are_trained_on(rounds, tmp_path, monkeypatch):
    loads, load = [], engine.load_model
    monkeypatch.setattr(engine, "load_model", lambda spec: loads.append(1) or load(spec))
    lines = []
    rounds(data=PROMPTS[:30], sample={"max_tokens": 3}, callbacks=[lines.append])
    assert (len(loads), {line["split"] for line in lines}) == (1, {"train"})
    file = tmp_path / "r/round-1/samples.jsonl"
    preftune.check(model=tmp_path / "r/model", data=file, dump=tmp_path / "read.jsonl")
    sampled, read = (
        [one for row in lines_in(path) for one in row["answers"]] for path in (file, tmp_path / "read.jsonl")
    )
    assert sorted(one["token_ids"] for one in sampled) == sorted(one["token_ids"] for one in read)
    assert not all(one["ended"] for one in sampled)


def test_a_gain_that_is_length_is_called_so(rounds, done, caplog):
    record = rounds(judge=lambda prompt, answer: len(answer.split()), optim={"lr": 2e-3}, sample={"max_tokens": 60})
    assert "The gain is mostly length" in caplog.text
    assert (record["verdict"], "length" in record["rounds"][record["best"]]["findings"]) == ("unclear", True)
    assert "length" not in done[1]["rounds"][2]["findings"]


def test_a_first_round_with_nothing_to_learn_can_go_on_with_another_judge(rounds, monkeypatch):
    settings = {"data": PROMPTS[:12], "rounds": {"count": 1}}
    with pytest.raises(RunError, match="No prompt has answers that differ"):
        rounds(judge=lambda prompt, answer: 0, **settings)
    assert rounds(resume=True, **settings)["summary"][0].startswith("Verdict: cannot tell")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["judge.function=null"], "Rounds need a judge"),
        (["sample.count=1"], "Set 2 or more"),
        (["objective.name=kto"], "Set sample.count=2"),
        (["objective.name=simpo", "rounds.reference=start"], "uses no reference"),
        (["eval.holdout=0"], "measured on held-out prompts"),
        (["eval.samples=4"], "no effect on rounds"),
        (["rounds.count=3"], "more than the 2 prompts"),
        (["reference.path=m"], "rounds.reference picks"),
        (["eval.stop.metric=nope", "eval.stop.patience=1"], "reports no 'nope'"),
        (["lora.rank=2", "lora.targets=nope"], "lora.targets"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(here, command, arguments, message):
    given = "--model", "m", "--data", "good.jsonl", "--out", "r", "--judge", "operator:eq", "rounds.count=1"
    status, out, err = command("rounds", *given, *arguments)
    assert (status, out, message in err, (here / "r").exists()) == (2, "", True, False)


@pytest.mark.parametrize("verb", ["train", "sweep"])
def test_training_on_pairs_refuses_a_judge(here, command, verb):
    over = ["--over", "optim.lr=1,2"] * (verb == "sweep")
    status, _, err = command(verb, "--model", "m", "--data", "good.jsonl", "--out", "r", "judge=operator:eq", *over)
    assert (status, "The data holds pairs" in err) == (2, True)


def test_the_command_prints_the_rounds_and_eval_takes_the_result(done, speaker, command, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "liked.py").write_text("def good(prompt, answer):\n    return answer.startswith('good')\n")
    prompts = tiny.write_rows(tmp_path / "p.jsonl", PROMPTS[:12])
    given = "--model", speaker, "--data", prompts, "--judge", "liked:good"
    status, out, _ = command("rounds", *given, "--out", tmp_path / "r", "rounds.count=1")
    assert (status, out[:16], "model/ is round 1's" in out) == (0, "Round 0: reward ", True)
    assert command("report", tmp_path / "r")[:2] == (0, f"{tmp_path / 'r/report.html'}\n")
    unseen = [{"prompt": row["prompt"], "wanted": "good"} for row in tiny.pairs(40, 8)]
    assert (
        preftune.evaluate(model=done[0] / "model", reference=speaker, data=unseen, judge=wanted)["verdict"] == "better"
    )


@pytest.mark.parametrize(
    ("owner", "routes", "lora"),
    [("someone", [], {}), ("vllm", [], {"rank": 2}), ("vllm", ["/v1/load_lora_adapter"], {})],
)
def test_a_server_that_would_sample_stale_weights_is_refused(rounds, tmp_path, owner, routes, lora):
    with Mock(None, owner, routes) as server, pytest.raises(InputError, match="no known way to load"):
        rounds(sample={"server": server.url}, lora=lora)
    assert (server.posts, (tmp_path / "r").exists()) == ([], False)


@pytest.mark.parametrize(("kind", "lora"), [("vllm", {"rank": 2}), ("vllm", {}), ("sglang", {})])
def test_each_rounds_weights_are_loaded_before_it_is_sampled(rounds, speaker, kind, lora):
    with TinyVllm(speaker, kind) as server:
        sample = {"server": server.url, "server_model": "m", "max_tokens": 4}
        record = rounds(data=PROMPTS[:12], sample=sample, lora=lora)
    loads = ("/v1/load_lora_adapter", "/collective_rpc", "/update_weights_from_disk")
    assert (record["status"], sum(path in loads for path, _ in server.posts)) == ("finished", 3)


def test_a_server_that_is_tied_to_one_model_is_refused_before_sampling(rounds):
    with (
        Mock(lambda path, body: (400, {"detail": "pinned"}), routes=["/load_model"]) as server,
        pytest.raises(InputError, match=r"(?s)pinned.*started without a model"),
    ):
        rounds(sample={"server": server.url})
    assert [body["max_tokens"] for _, body in server.posts] == [1]


def test_a_real_transformers_server(rounds, speaker, tmp_path):
    prompts = PROMPTS[:30]
    with transformers_serve(tmp_path) as url:

        def answers(name, model=speaker, **settings):
            path = preftune.sample(model=model, data=prompts[:4], out=tmp_path / name, sample=settings)
            return [[(one["text"], one["ended"]) for one in row["answers"]] for row in lines_in(path)]

        greedy = {"count": 1, "temperature": 0, "max_tokens": 12}
        assert answers("served", server=url, **greedy) == answers("local", **greedy)
        assert all(len(set(own)) > 1 for own in answers("several", server=url))
        by_chat = answers("chat", model=None, server=url, server_model=speaker, **greedy)
        assert by_chat == answers("local again", **greedy)
        with pytest.raises(InputError, match="no readable verdict"):
            rounds(judge={"server": url, "server_model": speaker, "max_tokens": 4}, name="judged")

        # So sharp a turn that stale weights would show.
        settings = {"rounds": {"count": 1}, "train": {"epochs": 8}, "optim": {"lr": 2e-3}, "eval": {"holdout": 0.67}}
        first, last = rounds(data=prompts, sample={"server": url, "max_tokens": 20}, **settings)["rounds"]
    assert first["reward"] < 0.75 < last["reward"]


def test_a_round_goes_on_from_exact_weights_and_the_result_has_the_sources_dtype(rounds, speaker, tmp_path):
    transformers.AutoModelForCausalLM.from_pretrained(speaker, dtype=torch.bfloat16).save_pretrained(tmp_path / "half")
    tiny.tokenizer().save_pretrained(tmp_path / "half")
    rounds(model=tmp_path / "half")
    first, second = tmp_path / "r/round-1", tmp_path / "r/round-2"
    exact = preftune.export(first, out=tmp_path / "exact", dtype="fp32")
    assert_same_weights(Path(load_config(second / "config.yaml").model.path), exact)
    for folder in (first, second, tmp_path / "r"):
        assert transformers.AutoModelForCausalLM.from_pretrained(folder / "model").dtype == torch.bfloat16

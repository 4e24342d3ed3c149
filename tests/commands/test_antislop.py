import json
import os
import signal

import peft
import pytest
import tiny
import torch
import transformers
from runs import assert_same_weights

import preftune
from preftune import InputError, RunError
from preftune.jobs.antislop.inputs import _given_patterns
from preftune.run.loop import Loop
from preftune.sampling import local
from preftune.sampling.antislop.config import AntislopConfig

PROMPTS = [{"prompt": row["prompt"]} for row in tiny.pairs(200, 3)]
SETTINGS = {
    "antislop": {"phrases": ["BAD"], "regexes": ["<script>"], "find": 0},
    "train": {"batch_size": 8},
    "optim": {"lr": 1e-3},
    "sample": {"max_tokens": 16},
}


@pytest.fixture
def antislop(speaker, tmp_path):
    def run(name="a", **settings):
        return preftune.antislop(**{"model": speaker, "data": PROMPTS, "out": tmp_path / name} | SETTINGS | settings)

    return run


@pytest.fixture(scope="module")
def done(speaker, folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PREFTUNE_CACHE", str(folder / "cache"))
        return folder / "antislop", preftune.antislop(model=speaker, data=PROMPTS, out=folder / "antislop", **SETTINGS)


def chance_of_bad(model):
    ids = tiny.tokenizer().apply_chat_template([{"role": "user", "content": "w1 w2 w3"}], add_generation_prompt=True)
    with torch.no_grad():
        return float(model(torch.tensor([ids["input_ids"]])).logits[0, -1].softmax(0)[tiny.VOCABULARY.index("bad")])


def test_a_phrase_is_trained_out(done, speaker):
    out, record = done
    assert (record["status"], record["prompts"]) == ("finished", 40)
    assert record["cut_interval"][0] > 0.4
    assert record["cut"] == pytest.approx(1 - record["rate"] / record["rate_before"])
    before, after = (transformers.AutoModelForCausalLM.from_pretrained(path) for path in (speaker, out / "model"))
    assert chance_of_bad(after) < 0.35 * chance_of_bad(before)
    rows = [json.loads(line) for line in (out / "rows.jsonl").read_text().splitlines()]
    assert {row["answers"][-1]["token_ids"][0] for row in rows} == {tiny.VOCABULARY.index("bad")}
    listed = json.loads((out / "patterns.json").read_text())["patterns"]
    assert [(one["text"], one["rows"], one["matches_before"]) for one in listed] == [
        ("BAD", len(rows), record["matches_before"]),
        ("<script>", 0, 0),
    ]
    page = preftune.report(out).read_text()
    assert "<td>&lt;script&gt;</td>" in page


def test_its_run_is_an_ordinary_one(done, tmp_path):
    out, _ = done
    assert_same_weights(preftune.train(out / "run/config.yaml", out=tmp_path / "again").model_path, out / "model")
    with pytest.raises(InputError, match="holds a job of antislop"):
        preftune.export(out, out=tmp_path / "exported")


def test_profiling_against_a_baseline_finds_the_habit_and_lora_trains_it_out(antislop, speaker, tmp_path):
    (tmp_path / "human.txt").write_text("\r\n".join(row["chosen"] for row in tiny.pairs(400, 5)), encoding="utf-16")
    start = transformers.AutoModelForCausalLM.from_pretrained(speaker)
    before = chance_of_bad(start)
    settings = {"antislop": {"baseline": tmp_path / "human.txt", "find": 1}, "lora": {"rank": 4}, "optim": {"lr": 1e-2}}
    antislop(model=start, tokenizer=tiny.tokenizer(), **settings)
    (found,) = json.loads((tmp_path / "a/patterns.json").read_text())["patterns"]
    assert (found["text"], found["origin"]) == ("bad", "found")
    assert chance_of_bad(start) == before
    assert chance_of_bad(peft.PeftModel.from_pretrained(start, tmp_path / "a/model")) < 0.5 * before


def test_a_wrecked_model_is_not_called_better(antislop):
    record = antislop(optim={"lr": 0.3})
    assert record["verdict"] != "better"
    assert "perplexity" in [finding["check"] for finding in record["findings"]]


@pytest.mark.parametrize("where", ["backtracking", "training"])
def test_a_stopped_job_ends_as_a_whole_one_does(done, antislop, tmp_path, monkeypatch, where):
    owner, name, left = (local.LocalSampler, "decoded", [100]) if where == "backtracking" else (Loop, "run", [1])
    real = getattr(owner, name)

    def stopped_once(*arguments, **settings):
        left[0] -= 1
        if left[0] == 0:
            os.kill(os.getpid(), signal.SIGTERM)
        return real(*arguments, **settings)

    monkeypatch.setattr(owner, name, stopped_once)
    assert antislop()["status"] == "stopped"
    if where == "training":
        with pytest.raises(InputError, match=r"antislop.phrases was"):
            antislop(resume=True, antislop=SETTINGS["antislop"] | {"phrases": ["good"]})
    assert antislop(resume=True)["cut"] == done[1]["cut"]
    assert_same_weights(tmp_path / "a/model", done[0] / "model")


def test_phrases_come_from_a_file_as_people_save_it(done, antislop, tmp_path):
    (tmp_path / "phrases.txt").write_bytes(b"\xef\xbb\xbf BAD \r\n\r\nbad\r\n")
    antislop(antislop=SETTINGS["antislop"] | {"phrases": tmp_path / "phrases.txt"}, train={"max_steps": 1})
    assert (tmp_path / "a/rows.jsonl").read_text() == (done[0] / "rows.jsonl").read_text()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"antislop": {"find": 0}}, "nothing to train out"),
        ({"antislop": {"phrases": "delve"}}, "no file delve.*write a list"),
        ({"antislop": {"phrases": "list.json"}}, "is JSON"),
        ({"antislop": {"phrases": ["a", " "]}}, "phrases, entry 2: it is empty"),
        ({"antislop": {"regexes": "regexes.txt"}}, "regexes.txt, line 3: it is no regular expression"),
        ({"antislop": {"regexes": ["x*"]}}, "matches the empty string"),
        ({"antislop": {"regexes": ["\bx"]}}, "single quotes"),
        ({"antislop": {"baseline": "regexes.txt"}}, "too few"),
        ({"antislop": {"baseline": "none.txt"}}, "no file none.txt"),
        ({"antislop": {"language": "english"}}, "no word frequencies"),
        ({"antislop": {"language": "zh"}}, "spaces do not part its words"),
        ({"antislop": {"phrases": ["a", "\udce9"]}}, "phrases, entry 2: it is not valid UTF-8"),
        ({"sample": {"server": "http://localhost:1/v1"}}, "samples in process"),
        ({"rounds": {"count": 2}}, "rounds.count has no effect"),
        ({"objective": "kto"}, "final"),
        ({"eval": {"holdout": 0}}, "held-out prompts"),
        ({"lora": {"rank": 2, "targets": ["nowhere"]}}, "lora.targets"),
    ],
)
def test_bad_input_is_refused_before_any_sampling(antislop, tmp_path, monkeypatch, settings, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "regexes.txt").write_text("fine\n\n(open\n")
    (tmp_path / "list.json").write_text('["delve"]')
    with pytest.raises(InputError, match=message):
        antislop(**settings)
    assert not (tmp_path / "a").exists()


def test_patterns_that_never_occur_end_the_job(antislop):
    with pytest.raises(RunError, match="No answer held a pattern"):
        antislop(antislop={"phrases": ["delve"], "find": 0, "passes": 1})


def test_idle_patterns_and_settings_that_come_too_late_are_named(antislop, caplog):
    short = {"data": PROMPTS[:40], "train": {"max_steps": 1}}
    antislop(**short)
    assert "1 of your 2 patterns made no row, so they are not trained out: '<script>'." in caplog.text
    antislop(**short, resume=True)
    assert "already trained" not in caplog.text
    antislop(**short, resume=True, optim={"lr": 0.5})
    assert "already trained, and not with this optim.lr." in caplog.text


def test_spaces_around_a_line_are_no_part_of_its_regex(tmp_path):
    (tmp_path / "regexes.txt").write_text("not \\w+, but \t\r\n  so\\  \n")
    found = _given_patterns(AntislopConfig(regexes=str(tmp_path / "regexes.txt")))
    assert [pattern.text for pattern in found] == [r"not \w+, but", "so\\ "]

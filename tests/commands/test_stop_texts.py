"""`sample.stop` ends an answer at the same token, in process and through every kind of server."""

import json

import pytest
import tiny
from online import PROMPTS, assert_replays, graded, samples_of
from runs import SGD
from servers import Mock, TinyVllm, chat, completion

import preftune
from preftune import InputError

STOP = ["w1", "d w3"]  # the first may end inside a token, and the second spans two


def answers_of(out, **settings):
    file = preftune.sample(**{"data": PROMPTS[:8], "out": out} | settings)
    return [answer for line in file.read_text().splitlines() for answer in json.loads(line)["answers"]]


@pytest.mark.parametrize("kind", [None, "vllm", "sglang"])
def test_an_answer_is_its_unstopped_self_up_to_the_token_that_completes_the_text(speaker, tmp_path, kind):
    with TinyVllm(speaker, kind or "vllm") as server:
        sample = {"max_tokens": 6, "temperature": 1} | ({"server": server.url, "server_model": "m"} if kind else {})
        free = answers_of(tmp_path / "free.jsonl", model=speaker, sample=sample)
        stopped = answers_of(tmp_path / "stopped.jsonl", model=speaker, sample=sample | {"stop": STOP})
    decode, cut = tiny.tokenizer().decode, 0
    for whole, answer in zip(free, stopped, strict=True):
        ids = whole["token_ids"]
        end = next((n for n in range(1, len(ids) + 1) if any(text in decode(ids[:n]) for text in STOP)), None)
        assert answer == ({"text": decode(ids[:end]), "ended": True, "token_ids": ids[:end]} if end else whole)
        cut += bool(end)
    assert 0 < cut < len(free)
    assert not kind or '"stop": ["w1", "d w3"]' in json.dumps(server.posts[-1][1])


@pytest.mark.parametrize("has_tokenizer", [False, True])
def test_a_server_without_token_ids_is_cut_here(tiny_model, tmp_path, has_tokenizer):
    reply = completion if has_tokenizer else chat
    with Mock(lambda path, body: reply("good w1 w2", reason="length")) as server:
        sample = {"count": 1, "stop": "w1", "server": server.url, "server_model": "m"}
        model = {"model": tiny_model} if has_tokenizer else {}
        (answer,) = answers_of(tmp_path / "s.jsonl", data=PROMPTS[:1], sample=sample, **model)
    assert (answer["text"], answer["ended"], "stop" in server.posts[-1][1]) == ("good w1", True, False)
    assert answer.get("token_ids") == ([tiny.VOCABULARY.index("good"), 1] if has_tokenizer else None)


@pytest.mark.parametrize("served", [False, True])
def test_training_is_on_exactly_those_tokens(speaker, tmp_path, served):
    usual = {"train": {"batch_size": 3, "max_steps": 2}, "optim": SGD, "eval": {"holdout": 0}, "log": {"samples": 1}}
    with TinyVllm(speaker) as server:
        sample = {"count": 4, "max_tokens": 6, "stop": STOP} | (
            {"server": server.url, "server_model": "m"} if served else {}
        )
        run = preftune.train(model=speaker, data=PROMPTS, out=tmp_path / "run", judge=graded, sample=sample, **usual)
    answers = [answer for row in samples_of(run) for answer in row["answers"]]
    assert any(answer["ended"] and answer["token_ids"][-1] != tiny.COMMON["eos_token_id"] for answer in answers)
    assert_replays(run, speaker)


def test_a_file_of_such_answers_trains_on_their_ids(speaker, tmp_path):
    answers = answers_of(tmp_path / "s.jsonl", model=speaker, judge=graded, sample={"stop": STOP})
    report = preftune.check(model=speaker, data=str(tmp_path / "s.jsonl"), dump=tmp_path / "dump.jsonl")
    rows = map(json.loads, (tmp_path / "dump.jsonl").read_text().splitlines())
    trained = [answer["token_ids"] for row in rows for answer in row["answers"]]
    assert ("edited" in report["findings"], trained) == (False, [answer["token_ids"] for answer in answers])


def test_an_empty_text_is_refused(tiny_model, tmp_path):
    with pytest.raises(InputError, match=r"sample\.stop"):
        answers_of(tmp_path / "s.jsonl", model=tiny_model, sample={"stop": [""]})

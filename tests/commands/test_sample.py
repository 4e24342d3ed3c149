import json
import threading
import time

import pytest
import tiny
from servers import Mock, chat, completion

import preftune
from preftune import InputError, RunError
from preftune.sampling import local

PROMPTS = [{"prompt": row["prompt"], "id": number} for number, row in enumerate(tiny.pairs(12, 5))]


def rows_in(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def good(prompt, answer):
    return answer.startswith("good")


@pytest.fixture
def sample(speaker, tmp_path):
    def run(name="out.jsonl", **settings):
        return rows_in(preftune.sample(**{"model": speaker, "data": PROMPTS, "out": tmp_path / name} | settings))

    return run


def test_scored_answers_train_as_they_are(speaker, here, command):
    (here / "prompts.txt").write_text("".join(f"{row['prompt']}\n" for row in PROMPTS))
    (here / "sample_judge.py").write_text("def good(prompt, answer):\n    return answer.startswith('good')\n")
    status, out, err = command(
        "sample", "--model", speaker, "--data", "prompts.txt", "--out", "s.jsonl", "--judge", "sample_judge:good"
    )
    rows = rows_in(here / "s.jsonl")
    assert (status, out) == (0, "s.jsonl\n")
    assert f"Kept {sum(len(row['answers']) for row in rows)} of 48 answers" in err
    assert all(one["reward"] == good(None, one["text"]) for row in rows for one in row["answers"])
    assert [path.name for path in here.glob("s.jsonl*")] == ["s.jsonl"]
    run = preftune.train(model=speaker, data="s.jsonl", out="run")
    assert json.loads((run.path / "run.json").read_text())["counts"]["train"]["examples"] == len(rows) > 6


def test_unjudged_answers_train_by_sft_and_are_no_preferences(sample, speaker, tmp_path):
    sample(sample={"count": 3, "max_tokens": 4})
    job = {"model": speaker, "data": tmp_path / "out.jsonl", "train": {"max_steps": 1}}
    run = preftune.train(**job, objective="sft", out=tmp_path / "sft")
    assert json.loads((run.path / "run.json").read_text())["counts"]["train"]["examples"] == 3 * len(PROMPTS)
    with pytest.raises(InputError, match=r"out.jsonl, line 1.*sft"):
        preftune.train(**job, out=tmp_path / "dpo")


def test_an_answer_depends_on_its_prompt_and_the_seed_alone(sample):
    whole = sample(sample={"count": 3, "max_tokens": 4})
    assert [(row["id"], len(row["answers"])) for row in whole] == [(number, 3) for number in range(12)]
    assert {one["ended"] for row in whole for one in row["answers"]} == {True, False}
    assert sample("part", data=PROMPTS[5:7], sample={"count": 3, "max_tokens": 4}) == whole[5:7]
    assert sample("other", sample={"count": 3, "max_tokens": 4, "seed": 1}) != whole


def test_a_killed_job_writes_only_what_is_missing(sample, tmp_path, monkeypatch):
    expected, real, written = sample("whole"), local.generate, []

    def counted(engine, requests, deliver, *settings):
        def deliver_and_die(draft):
            deliver(draft)
            written.append(draft)
            if len(written) == 20:
                raise KeyboardInterrupt

        real(engine, requests, deliver_and_die, *settings)

    monkeypatch.setattr(local, "generate", counted)
    with pytest.raises(KeyboardInterrupt):
        sample()
    with (tmp_path / "out.jsonl.partial").open("a") as journal:
        journal.write('["cut sh')
    assert sample() == expected
    assert len(written) == 48


def test_a_judge_that_raises_loses_no_answer_and_other_settings_reuse_none(sample, monkeypatch):
    def fussy(prompt, answer, row):
        return 1 / (row["id"] - 3)

    with pytest.raises(InputError, match=r"judge.function failed on the answer .* row 4: ZeroDivisionError"):
        sample(judge=fussy)
    monkeypatch.setattr(local, "generate", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        sample(judge=good, sample={"temperature": 0.5})
    assert sample(judge=good)


def test_a_judge_that_tells_no_answers_apart_is_an_error(sample, tmp_path):
    with pytest.raises(RunError, match=r"No prompt has answers that differ.*partial credit"):
        sample(judge=lambda prompt, answer: 1)
    assert not (tmp_path / "out.jsonl").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--out", "good.jsonl"], "already exists"),
        (["--out", "good.jsonl/a"], "Cannot write"),
        (["--out", "notes"], "notes.partial is in the way"),
        (["sample.temperature=0"], "set sample.count=1"),
        (["sample.server=localhost:8000"], "expected an address"),
        (["sample.server=http://me:hunter2@127.0.0.1"], "cannot hold a key"),
        (["sample.server_model=m"], "no effect without a server"),
        (["judge.function=math:sqrt", "judge.model=m"], "keep one"),
        (["judge.function=math:sqrt"], "It must take a prompt"),
        (["judge.length_penalty=1"], "no effect without a judge"),
        (["judge.rubric=Be kind"], "no effect without a server"),
        (["--judge", "m"], "no sequence classifier"),
    ],
)
def test_bad_settings_are_refused_before_sampling(here, command, monkeypatch, arguments, message):
    monkeypatch.setattr(local, "generate", None)
    (here / "notes.partial").write_text("mine")
    status, out, err = command("sample", "--model", "m", "--data", "good.jsonl", "--out", "s.jsonl", *arguments)
    assert (status, out, message in err, "hunter2" in err) == (2, "", True, False)
    assert (here / "notes.partial").read_text() == "mine"


def by_seed(path, body):
    return completion(f"w{body['seed'] % 50}")


def test_a_server_gets_the_rendered_prompt_and_a_seed_for_each_answer(sample):
    with Mock(by_seed) as server:
        (row,) = sample(data=[{"prompt": "w1 w2"}], sample={"server": server.url, "server_model": "m", "top_p": 0.9})
    sent = {
        "model": "m",
        "prompt": "<s> <user> w1 w2 </s> <assistant>",
        "temperature": 0.8,
        "top_p": 0.9,
        "max_tokens": 250,
    }
    assert all(path == "/v1/completions" and sent.items() <= body.items() for path, body in server.posts)
    assert len({body["seed"] for _, body in server.posts}) == len(row["answers"]) == 4


def test_ollama_gets_a_raw_prompt(sample):
    with Mock(lambda path, body: {"response": "good", "done_reason": "stop"}) as server:
        server.pages["/api/tags"] = {"models": []}
        (row,) = sample(data=[{"prompt": "w1"}], sample={"server": server.url, "count": 1})
    ((path, body),) = server.posts
    assert (path, body["raw"], body["prompt"]) == ("/api/generate", True, "<s> <user> w1 </s> <assistant>")
    assert (row["answers"][0]["text"], body["options"]["repeat_penalty"]) == ("good", 1)


def test_a_chat_route_gets_and_gives_calls_in_openais_form(sample):
    call = {"type": "function", "function": {"name": "look", "arguments": {"at": 1}}}
    prompt = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": "2"},
    ]

    def reply(path, body):
        if "max_tokens" in body:
            return 400, {"error": "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead."}
        said = {"content": None, "reasoning": "Hm.", "tool_calls": body["messages"][1]["tool_calls"]}
        return {"choices": [{"message": said, "finish_reason": "tool_calls"}]}

    with Mock(reply) as server:
        settings = {"server": server.url, "server_model": "m", "count": 1}
        (row,) = sample(model=None, data=[{"prompt": prompt}], sample=settings)
    _, asked, result = server.posts[-1][1]["messages"]
    (sent,), (answer,) = asked["tool_calls"], row["answers"]
    assert (sent["function"]["arguments"], sent["id"]) == ('{"at": 1}', result["tool_call_id"])
    (turn,) = answer["messages"]
    assert (answer["ended"], turn["reasoning_content"], turn["tool_calls"][0]["function"]) == (
        True,
        "Hm.",
        call["function"],
    )


def test_without_a_model_the_server_applies_its_own_template(sample):
    with Mock(lambda path, body: chat("Hello.")) as server:
        settings = {"server": server.url.removesuffix("/v1"), "server_model": "m", "count": 1}
        rows = sample(model=None, data=[{"prompt": "Hi"}], sample=settings)
    ((path, body),) = server.posts
    assert (path, body["messages"]) == ("/v1/chat/completions", [{"role": "user", "content": "Hi"}])
    assert rows == [{"prompt": "Hi", "answers": [{"text": "Hello.", "ended": True}]}]


def test_requests_are_bounded_and_a_busy_server_is_tried_again(sample):
    busy, under_way, most, lock = [429, 503], [], [], threading.Lock()

    def reply(path, body):
        with lock:
            under_way.append(1)
            most.append(len(under_way))
        time.sleep(0.05)
        with lock:
            under_way.pop()
            return (busy.pop(), {}) if busy else by_seed(path, body)

    with Mock(reply) as server:
        assert len(sample(sample={"server": server.url, "concurrency": 3})) == 12
    assert (len(server.posts), 1 < max(most) <= 3) == (50, True)


FAULTS = {
    "stall": (lambda: time.sleep(1.5) or {}, RunError, "did not answer within 1 seconds"),
    "no choices": (completion, RunError, "no usable choices"),
    "other JSON": (lambda: {"error": "overloaded"}, RunError, "no usable choices.*overloaded"),
    "no JSON": (lambda: b"<html>", RunError, "not JSON"),
    "crash": (lambda: (500, {"error": "boom"}), RunError, "status 500: boom"),
    "wrong key": (lambda: (401, {"error": "bad key sk-secret"}), InputError, r"bad key \[key\].*PREFTUNE_SAMPLE_KEY"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_gives_a_clear_error_and_loses_nothing(sample, tmp_path, monkeypatch, fault):
    misbehave, kind, message = FAULTS[fault]
    monkeypatch.setenv("PREFTUNE_SAMPLE_KEY", "sk-secret")
    with Mock(lambda path, body: misbehave() if len(server.posts) == 6 else by_seed(path, body)) as server:
        settings = {"server": server.url, "concurrency": 1, "timeout": 1, "retries": 0}
        with pytest.raises(kind, match=message):
            sample(sample=settings)
        assert "sk-secret" not in (tmp_path / "out.jsonl.partial").read_text()
        assert [len(row["answers"]) for row in sample(sample=settings)] == [4] * 12
    assert (len(server.posts), server.keys) == (49, {"Bearer sk-secret"})


def test_what_teaches_nothing_is_dropped_and_counted(sample, caplog):
    replies = [*map(completion, ("good", "bad", "good")), completion("good w1", reason="length")]
    replies += map(completion, ("bad", "bad w1", "bad w2", "w9"))
    with Mock(lambda path, body: replies.pop(0)) as server:
        rows = sample(
            data=PROMPTS[:2],
            sample={"server": server.url, "concurrency": 1},
            judge=lambda prompt, answer: None if answer == "w9" else good(prompt, answer),
        )
    (row,) = rows
    kept = [(one["text"], one["reward"], one["ended"]) for one in row["answers"]]
    assert (row["id"], kept) == (0, [("good", 1, True), ("bad", 0, True), ("good w1", 1, False)])
    assert (
        "Kept 3 of 8 answers; dropped 1 duplicates, 1 with no readable verdict, 3 with no better or worse answer"
    ) in caplog.text


def test_a_content_filter_is_named_as_the_cause(sample, caplog):
    with Mock(lambda path, body: completion("w1", reason="content_filter")) as server:
        with pytest.raises(RunError, match="48 stopped by the server's content filter") as error:
            sample(sample={"server": server.url}, judge=good)
        sample("unjudged", sample={"server": server.url})
    assert ("48 answers are stopped by" in caplog.text, "max_tokens" in f"{error.value}{caplog.text}") == (True, False)


def test_idle_settings_are_named_and_another_format_is_refused(sample, caplog):
    sample(antislop={"phrases": ["bad"]}, train={"max_steps": 3, "pack_tokens": 512}, sample={"max_tokens": 4})
    assert "no effect on `preftune sample`: train.max_steps, antislop.phrases." in caplog.text
    with pytest.raises(InputError, match="plain JSONL"):
        sample("out.parquet")

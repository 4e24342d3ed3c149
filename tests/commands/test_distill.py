"""Distillation: against the plain computation, and through every command."""

import json
import shutil

import pytest
import tiny
import torch
from commands.test_episodes import REWRITING, TASKS, Game
from distilled import CHATS, IN_ORDER, as_sampled, assert_follows, batch_of, distill_loss, divergences, load, teacher_in
from evaluation.cases import result_of
from online import PROMPTS, graded, plain_loss, samples_of
from runs import Crash, assert_identical, assert_same_curve, column, crash_at
from servers import Mock

import preftune
from preftune import InputError, RunError
from preftune.scoring import head
from preftune.scoring.scorer import Scorer
from preftune.scoring.teacher import LocalTeacher

QUESTIONS = [{"prompt": row["prompt"]} for row in PROMPTS]
SHORT = {"max_tokens": 12}


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return teacher_in(tmp_path_factory.mktemp("teacher"))


@pytest.fixture
def distill(speaker, teacher, tmp_path):
    def run(name="run", **settings):
        usual = IN_ORDER | {"model": speaker, "teacher": teacher, "data": CHATS, "out": tmp_path / name}
        train = {"batch_size": 4, "max_steps": 3, "shuffle": "none"} | settings.pop("train", {})
        return preftune.train(**usual | settings, train=train)

    return run


def on_file(teacher, rows=CHATS, **settings):
    def losses(model, start, step):
        batch = list(map(as_sampled, batch_of(rows, step, 4)))
        return {"loss": (1, distill_loss(model, load(teacher) if teacher else start, batch, **settings))}

    return losses


def on_samples(run, teacher, **settings):
    def losses(model, start, step):
        batch = [row for row in samples_of(run) if row["step"] == step]
        return {"loss": (1, distill_loss(model, load(teacher) if teacher else start, batch, **settings))}

    return losses


@pytest.mark.parametrize("pack_tokens", [1, 4096])
@pytest.mark.parametrize(
    "settings", [{"beta": 1}, {"beta": 0}, {"beta": 0.3}, {"beta": 0.5, "temperature": 2.0}], ids=str
)
def test_each_divergence_on_a_files_answers(distill, speaker, teacher, settings, pack_tokens):
    run = distill(objective=settings, train={"pack_tokens": pack_tokens})
    assert_follows(run, speaker, on_file(teacher, **settings))
    assert column(run, "divergence") == pytest.approx(column(run, "loss"))


@pytest.mark.parametrize(
    ("family", "shape"), [("llama", {"vocab_size": 70}), ("gemma2", {}), ("phi", {}), ("granite", {}), ("bloom", {})]
)
@pytest.mark.parametrize("is_student", [True, False])
def test_other_heads_and_vocabularies_in_small_chunks(
    distill, speaker, teacher, tmp_path, monkeypatch, expect_fallback, family, shape, is_student
):
    if family == "bloom":
        expect_fallback("plain path")
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 3 * 70)
    other = tiny.saved_model(tmp_path / "other", family, seed=3, **shape)
    student, taught_by = (other, teacher) if is_student else (speaker, other)
    run = distill(model=student, teacher=taught_by, objective={"beta": 0.4})
    assert_follows(run, student, on_file(taught_by, beta=0.4))


def test_on_prompts_alone_the_student_samples_and_each_model_reads_a_prompt_once(
    distill, speaker, teacher, monkeypatch
):
    fed, states = [], Scorer.states
    monkeypatch.setattr(
        Scorer,
        "states",
        lambda own, pack, *more, **named: fed.append(pack.tokens.numel()) or states(own, pack, *more, **named),
    )
    run = distill(data=QUESTIONS, sample=SHORT | {"count": 3}, log={"samples": 1}, train={"pack_tokens": 4096})
    assert_follows(run, speaker, on_samples(run, teacher))
    assert not any(name.startswith(("reward", "frac")) for line in run.metrics for name in line)
    last = [row for row in samples_of(run) if row["step"] == 3]
    sequences = [row["prompt_ids"] + answer["token_ids"] for row in last for answer in row["answers"]]
    assert fed.count(len({tuple(own[:end]) for own in sequences for end in range(1, len(own))})) == 2


def test_with_a_judge_it_adds_to_grpo(distill, speaker, teacher):
    sample = SHORT | {"count": 4}
    run = distill(data=PROMPTS, judge=graded, sample=sample, objective={"weight": 0.5}, log={"samples": 1})

    def losses(model, start, step):
        rows = [row for row in samples_of(run) if row["step"] == step]
        own = plain_loss(model, model, start, rows, "grpo", sample)
        return {"loss/grpo": (1, own), "loss/distill": (0.5, distill_loss(model, load(teacher), rows))}

    assert_follows(run, speaker, losses)


@pytest.mark.parametrize("template", ["auto", REWRITING], ids=["appending", "rewriting"])
def test_in_episodes_only_the_models_own_tokens_count(distill, speaker, teacher, template):
    settings = {"env": {"factory": Game}, "sample": {"max_tokens": 60}, "log": {"samples": 1}}
    run = distill(data={"path": TASKS, "template": template}, objective=["distill"], **settings)
    assert not all(samples_of(run)[0]["answers"][0]["scored"])
    assert_follows(run, speaker, on_samples(run, teacher))
    rewarded = distill("rewarded", data=TASKS, train={"max_steps": 1}, **settings)
    assert {"loss/grpo", "loss/distill"} <= rewarded.metrics[0].keys()


@pytest.mark.parametrize("samples", [False, True])
def test_with_a_context_the_start_is_its_own_teacher(distill, speaker, samples):
    rows = [
        row | {"hint": f"bad w{n} w3" if n % 4 else ""} for n, row in enumerate(QUESTIONS[:12] if samples else CHATS)
    ]
    contexts, more = {row["prompt"]: row["hint"] for row in rows}, {"sample": SHORT, "log": {"samples": 1}}
    run = distill(teacher=None, data={"path": rows, "columns": {"teacher_context": "hint"}}, **more if samples else {})
    plain = on_samples(run, None, contexts=contexts) if samples else on_file(None, contexts=contexts)
    assert_follows(run, speaker, plain)


def test_a_context_is_found_wherever_in_the_data_it_first_comes(distill, speaker, teacher, tmp_path):
    late = {"prompt": "w1 w2", "completion": "good w3", "teacher_context": "bad w4"}
    files = [tiny.write_rows(tmp_path / "a.jsonl", CHATS[:3]), tiny.write_rows(tmp_path / "b.jsonl", [late])]
    assert_follows(distill(data=files), speaker, on_file(teacher, [*CHATS[:3], late], contexts={"w1 w2": "bad w4"}))
    run = distill("late", data=[*CHATS * 25, late], train={"max_steps": 1})
    assert json.loads((run.path / "run.json").read_text())["fingerprints"]["teacher_context"]


@pytest.mark.parametrize(("turns", "asked"), [("all", "w1 w9"), ("last", "w3 w9")])
def test_in_a_conversation_the_context_comes_before_the_first_trained_answer(distill, monkeypatch, turns, asked):
    seen, outputs = [], LocalTeacher.outputs
    monkeypatch.setattr(LocalTeacher, "outputs", lambda self, batch: seen.extend(batch) or outputs(self, batch))
    chat = [{"role": role, "content": f"w{n}"} for n, role in enumerate(["user", "assistant"] * 2, 1)]
    distill(data={"path": [{"messages": chat, "teacher_context": "w9"}], "turns": turns})
    assert tiny.tokenizer().decode(seen[0].prompt).endswith(f"{asked} </s> <assistant>")


def test_held_out_data_without_the_context_gives_no_false_loss(distill):
    own = {"teacher": None, "objective": "distill", "sample": SHORT}
    own["data"] = [row | {"teacher_context": "bad w1"} for row in QUESTIONS[:12]]
    with pytest.raises(InputError, match=r"eval\.data: no row has any text in `teacher_context`"):
        distill(**own, eval={"data": QUESTIONS[12:], "skills": False})
    with pytest.raises(InputError, match="any change would count as a loss"):
        preftune.evaluate(distill(**own), data=QUESTIONS[12:])


def test_check_refuses_a_context_column_that_no_row_has():
    with pytest.raises(InputError, match=r"no row has any text in `nots`\. Did you mean notes"):
        preftune.check(data={"path": [{"prompt": "w1", "notes": "w2"}], "columns": {"teacher_context": "nots"}})


def test_with_lora_the_start_as_teacher_loads_no_second_model(distill, speaker, monkeypatch):
    monkeypatch.setattr("preftune.setup.teacher.build_engine", lambda *_: pytest.fail("a second model was loaded"))
    monkeypatch.setattr("preftune.scoring.head.copy.deepcopy", _refusing_linears(head.copy.deepcopy))
    rows = [row | {"teacher_context": "bad w1"} for row in CHATS]
    run = distill(teacher=None, data=rows, objective="distill", lora={"rank": 4}, train={"batch_size": 12})
    contexts = dict.fromkeys((row["prompt"] for row in rows), "bad w1")
    expected = distill_loss(load(speaker), load(speaker), list(map(as_sampled, rows)), contexts).item()
    losses = column(run, "loss")
    assert losses[0] == pytest.approx(expected, rel=1e-4)
    assert losses[2] < losses[1] < losses[0]


def _refusing_linears(deepcopy):
    def guarded(value, *more):
        assert not isinstance(value, torch.nn.Linear), "the head was copied"
        return deepcopy(value, *more)

    return guarded


def test_a_quantised_or_a_loaded_teacher(distill, teacher):
    exact = distill()
    assert_same_curve(distill("loaded", teacher=load(teacher)), exact)
    small = column(distill("small", teacher={"path": teacher, "quantize": "8bit"}), "loss")
    assert small != column(exact, "loss")
    assert small == pytest.approx(column(exact, "loss"), rel=0.1)


def test_in_bf16_the_first_step_is_close_to_the_plain_one(distill):
    exact, half = distill(), distill("half", model={"path": distill("again").path / "model", "precision": "bf16"})
    plain = distill("plain", model=str(exact.model_path))
    for name in ("loss", "grad_norm"):
        assert column(half, name)[0] == pytest.approx(column(plain, name)[0], rel=0.05)


def served(folder, tokenizer=None, most=20):
    """vLLM's routes for a teacher: the top tokens come with the sequence's own, wherever that ranks."""
    model, tokenizer = load(folder), tokenizer or tiny.tokenizer()

    def reply(path, body):
        if path == "/tokenize":
            return {"tokens": tokenizer.encode(body["prompt"], add_special_tokens=False)}
        if body["prompt_logprobs"] > most:
            return 400, {"error": f"Requested prompt logprobs, which is greater than max allowed: {most}"}
        logps = model(torch.tensor([body["prompt"]])).logits[0].detach().log_softmax(1)
        tops = zip(logps, logps.topk(body["prompt_logprobs"]).indices.tolist(), body["prompt"][1:], strict=False)
        rows = [{str(token): {"logprob": row[token].item()} for token in [own, *best]} for row, best, own in tops]
        return {"choices": [{"prompt_logprobs": [None, *rows]}]}

    return Mock(reply, "vllm")


@pytest.mark.parametrize("beta", [0, 0.5, 1])
def test_a_servers_top_tokens_with_the_rest_as_one(distill, speaker, teacher, beta):
    with served(teacher) as server:
        run = distill(teacher={"server": server.url, "top_k": 5}, objective={"beta": beta})
    assert_follows(run, speaker, on_file(teacher, beta=beta, top_k=5))


def test_rows_beyond_a_servers_context_are_refused_before_any_work(distill, teacher, tmp_path):
    with served(teacher) as server:
        server.pages["/v1/models"]["data"][0]["max_model_len"] = 40
        with pytest.raises(InputError, match=r"row 13: .* limit is 39\. .* --max-model-len"):
            distill(teacher={"server": server.url}, data=[*CHATS, {"prompt": "w1 " * 40, "completion": "w2"}])
    assert not (tmp_path / "run").exists()


def test_a_long_prompt_without_a_context_is_no_longer_for_the_teacher(distill):
    rows = [{"prompt": "w1", "teacher_context": "w2"}, {"prompt": "w3 " * 248}]
    assert column(distill(teacher=None, objective="distill", data=rows, sample=SHORT), "loss")


def test_a_server_that_fails_loses_no_step(distill, teacher):
    def break_it(line):
        if line["step"] == 2:
            server.reply = lambda path, body: (503, {})

    with served(teacher) as server:
        settings, working = {"teacher": {"server": server.url, "retries": 0}}, server.reply
        with pytest.raises(RunError, match=r"teacher\.server.*503"):
            distill(callbacks=[break_it], **settings)
        server.reply = working
        assert_identical(distill(resume=True, **settings), distill("whole", **settings))


def test_another_tokenizer_is_refused_before_any_work(distill, speaker, teacher, tmp_path, monkeypatch):
    monkeypatch.setattr("preftune.trainer.trainer.build_engine", lambda *_: pytest.fail("weights were loaded"))
    other = shutil.copytree(teacher, tmp_path / "other") / "tokenizer.json"
    other.write_text(other.read_text().replace('"w7"', '"seven"'))
    with pytest.raises(InputError, match=r"teacher\.path: .* has another tokenizer"):
        distill(teacher=other.parent)
    with pytest.raises(InputError, match="has another tokenizer"):
        preftune.check(model=speaker, data=CHATS, teacher=other.parent)
    with pytest.raises(InputError, match="has another tokenizer"):
        distill(teacher=load(other.parent))
    theirs = type(tiny.tokenizer()).from_pretrained(other.parent)
    with served(teacher, theirs) as server, pytest.raises(InputError, match="has another tokenizer"):
        distill(teacher={"server": server.url})
    with served(teacher, most=4) as server, pytest.raises(InputError, match=r"lower teacher\.top_k"):
        distill(teacher={"server": server.url})
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"teacher": None, "objective": "distill"}, "nothing to learn. Set teacher.path"),
        ({"objective": "sft"}, "only the objective distill uses one"),
        ({"objective": {"beta": 1.5}}, "objective.beta"),
        ({"teacher": {"quantize": "4bit"}}, "no effect without teacher.path"),
        ({"teacher": {"path": "x", "top_k": 3}}, "no effect without a server"),
        ({"teacher": "./absent"}, "teacher.path"),
        ({"sample": {"count": 2}}, "set objective.on_policy=true"),
        ({"data": QUESTIONS, "sample": {"refill": 1}}, "sample.refill"),
        ({"data": {"path": CHATS, "columns": {"teacher_context": "hnit"}}}, "hnit"),
        ({"data": [row | {"teacher_context": ["a"]} for row in CHATS]}, "row 1: `teacher_context` must be text"),
        ({"data": [*CHATS, CHATS[0] | {"teacher_context": "w1 " * 250}]}, "row 13: the teacher would read"),
        ({"data": PROMPTS, "judge": graded, "objective": {"on_policy": False}}, "objective.on_policy"),
    ],
)
def test_wrong_settings_are_named(distill, settings, message):
    with pytest.raises(InputError, match=message):
        distill(**settings)


def test_a_killed_run_resumes_to_the_same_weights_and_only_with_its_teacher(distill, speaker):
    settings = {"data": QUESTIONS, "sample": SHORT, "optim": {"lr": 1e-3}, "checkpoint": {"every": 1}}
    with pytest.raises(Crash):
        distill(callbacks=[crash_at(3)], **settings)
    with pytest.raises(InputError, match="the teacher changed"):
        distill(resume=True, teacher=speaker, **settings)
    assert_identical(distill(resume=True, **settings), distill("whole", **settings))


@pytest.mark.parametrize(
    "rows", [QUESTIONS, [row | {"completion": "good w1 w2"} for row in QUESTIONS]], ids=["sampled", "file"]
)
def test_the_verdict_is_the_held_out_divergence_and_eval_and_export_follow(tiny_model, speaker, tmp_path, rows):
    data = tiny.write_rows(tmp_path / "rows.jsonl", rows)
    settings = {
        "train": {"batch_size": 8, "max_steps": 12},
        "optim": {"lr": 3e-3},
        "eval": {"holdout": 0.4, "sample_tokens": 10},
    }
    sample = {} if "completion" in rows[0] else {"sample": {"max_tokens": 10}}
    run = preftune.train(model=tiny_model, teacher=speaker, data=data, out=tmp_path / "run", **settings, **sample)
    result = result_of(run)
    assert (result["verdict"], result["prompts"]) == ("better", 24)
    assert "came closer to its teacher" in result["summary"][0]
    assert result["divergence_change_interval"][1] < 0
    assert column(run, "divergence", "val")[-1] == pytest.approx(result["divergence"], rel=1e-3)
    assert "Divergence from the teacher" in (run.path / "report.html").read_text()
    assert preftune.evaluate(run)["divergence_change"] == pytest.approx(result["divergence_change"], rel=1e-3)
    if not sample:
        unseen = [as_sampled(row) for row in CHATS]
        expected = [divergences(load(run.model_path), load(speaker), row, row["answers"][0]).mean() for row in unseen]
        assert preftune.evaluate(run, data=CHATS)["divergence"] == pytest.approx(
            torch.stack(expected).mean().item(), rel=1e-3
        )
    exported = preftune.export(run, out=tmp_path / "half", dtype="bf16")
    assert json.loads((exported / "rescoring.json").read_text())["finite"]


def test_a_model_that_moves_away_from_its_teacher_is_worse(speaker, teacher, tmp_path):
    result = preftune.evaluate(
        model=teacher,
        reference=speaker,
        teacher=speaker,
        objective="distill",
        data=QUESTIONS,
        eval={"sample_tokens": 8},
    )
    assert (result["verdict"], result["divergence_before"]) == ("worse", pytest.approx(0, abs=1e-6))


def test_a_sweep_ranks_by_the_divergence_where_that_is_one_measure(tiny_model, speaker, tmp_path):
    settings = {"model": tiny_model, "teacher": speaker, "data": QUESTIONS, "sample": {"max_tokens": 8}}
    settings |= {"train": {"batch_size": 8, "max_steps": 6}, "eval": {"holdout": 0.4}}
    result = preftune.sweep(out=tmp_path / "s", over={"optim.lr": [1e-5, 3e-3]}, **settings)
    assert (result["measure"], result["runs"][0]["settings"]) == ("divergence_change", {"optim.lr": 3e-3})
    with pytest.raises(InputError, match="measures another divergence"):
        preftune.sweep(out=tmp_path / "t", over={"objective.beta": [0.0, 1.0]}, **settings)


@pytest.mark.parametrize("rows", [QUESTIONS, CHATS], ids=["prompts", "answers"])
@pytest.mark.parametrize(
    ("context", "error"), [("w1 w2", ""), (["w1"], "must be text"), ("w1 " * 9000, "its limit")], ids=len
)
def test_check_reads_each_context_as_the_teacher_would(speaker, rows, context, error):
    rows = [rows[0] | {"teacher_context": "w3"}, rows[1] | {"teacher_context": context}]
    errors = preftune.check(model=speaker, data=rows, objective="distill")["errors"]
    assert ["row 2" in one and error in one for one in errors] == [True] * bool(error)


def test_check_and_plan_cover_it(speaker, teacher):
    assert preftune.check(model=speaker, teacher=teacher, data=QUESTIONS)["prompts_alone"]
    exact, small = (
        preftune.plan(model=speaker, data=CHATS, teacher=own, gpu="H100")["memory_parts"]["teacher"]
        for own in (teacher, {"path": teacher, "quantize": "4bit"})
    )
    weights = sum(weight.numel() for weight in load(teacher).parameters())
    assert weights < exact - small < 2 * weights < exact

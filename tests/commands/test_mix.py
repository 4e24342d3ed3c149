"""Further sources beside the main one, and rehearsal."""

import json
import re
import sqlite3
from contextlib import closing

import pytest
import tiny
import torch
from distilled import (
    CHATS,
    IN_ORDER,
    answers_nll,
    as_sampled,
    assert_follows,
    batch_of,
    distill_loss,
    dpo_loss,
    load,
    prompt_ids,
    sft_loss,
    teacher_in,
)
from evaluation import cases
from evaluation.cases import result_of
from online import PROMPTS, graded, plain_loss, samples_of
from runs import Crash, assert_identical, column, crash_at

import preftune
from preftune import InputError
from preftune.evaluation.harm import check_findings
from preftune.run import sources
from preftune.sampling.local import LocalSampler
from preftune.scoring.scorer import Scorer
from preftune.training import rehearsal

PAIRS = tiny.pairs(12)
GENERAL = [{"prompt": row["prompt"]} for row in tiny.pairs(5, 11)]
BY_KL = {"rehearse": {"objective": {"name": "distill", "beta": 0}}}
ADAM = {"name": "adamw", "lr": 1e-2}


@pytest.fixture
def mixed(speaker, tmp_path):
    def run(name="run", **settings):
        usual = IN_ORDER | {"model": speaker, "data": PAIRS, "out": tmp_path / name}
        train = {"batch_size": 4, "max_steps": 3, "shuffle": "none"} | settings.pop("train", {})
        return preftune.train(**usual | settings, train=train)

    return run


@pytest.fixture
def general(tmp_path):
    return tiny.write_rows(tmp_path / "general.jsonl", GENERAL)


@pytest.mark.parametrize("pack_tokens", [1, 4096])
def test_sft_rows_beside_pairs_start_again_when_they_run_out(mixed, speaker, pack_tokens):
    source = {"data": CHATS[:5], "objective": "sft", "weight": 0.3, "batch_size": 3}
    run = mixed(mix={"chats": source}, train={"pack_tokens": pack_tokens})

    def losses(model, start, step):
        own = sft_loss(model, batch_of(CHATS[:5], step, 3))
        return {"loss": (1, dpo_loss(model, start, batch_of(PAIRS, step, 4))), "mix/chats/loss": (0.3, own)}

    assert_follows(run, speaker, losses)


def test_pairs_and_a_teacher_beside_grpo(mixed, speaker, tmp_path):
    sample, teacher = {"count": 4, "max_tokens": 12}, teacher_in(tmp_path / "teacher")
    mix = {"pairs": {"data": PAIRS, "objective": "dpo", "weight": 2}, "taught": {"data": CHATS, "objective": "distill"}}
    run = mixed(data=PROMPTS, judge=graded, sample=sample, mix=mix, teacher=teacher, log={"samples": 1})

    def losses(model, start, step):
        rows = [row for row in samples_of(run) if row["step"] == step]
        return {
            "loss": (1, plain_loss(model, model, start, rows, "grpo", sample)),
            "mix/pairs/loss": (2, dpo_loss(model, start, batch_of(PAIRS, step, 4))),
            "mix/taught/loss": (1, distill_loss(model, load(teacher), map(as_sampled, batch_of(CHATS, step, 4)))),
        }

    assert_follows(run, speaker, losses)


def test_a_source_that_distils_reads_its_teacher_context(mixed, speaker):
    rows = [row | {"teacher_context": "bad w1"} for row in CHATS[:4]]
    run = mixed(mix={"facts": {"data": rows, "objective": "distill"}})
    contexts = dict.fromkeys((row["prompt"] for row in rows), "bad w1")
    expected = distill_loss(load(speaker), load(speaker), list(map(as_sampled, rows)), contexts).item()
    assert column(run, "mix/facts/loss")[0] == pytest.approx(expected, rel=1e-4)


def test_parameters_without_a_name_change_the_runs_own_objective(mixed):
    run = mixed(objective="ipo", mix={"more": {"data": PAIRS, "objective": {"beta": 0.5}}})
    assert column(run, "mix/more/loss")[0] == pytest.approx(1 / (2 * 0.5) ** 2)
    with pytest.raises(InputError, match=r"several objectives\. Say which one in mix\.more\.objective\.name"):
        mixed("listed", objective=["dpo", "sft"], mix={"more": {"data": PAIRS, "objective": {"beta": 0.5}}})


def test_one_teacher_serves_prompts_alone_and_a_file_beside_them(mixed, tmp_path):
    more = {"file": {"data": CHATS, "objective": "distill"}}
    run = mixed(data=GENERAL, teacher=teacher_in(tmp_path / "teacher"), mix=more, sample={"max_tokens": 4})
    assert min(column(run, "divergence") + column(run, "mix/file/divergence")) > 0


def test_a_step_on_which_all_rewards_tie_still_learns_from_the_mix(mixed, speaker):
    mix = {"chats": {"data": CHATS, "objective": "sft"}}
    run = mixed(data=PROMPTS, judge=lambda prompt, answer: 1, sample={"max_tokens": 4}, mix=mix)
    assert_follows(
        run, speaker, lambda model, _, step: {"mix/chats/loss": (1, sft_loss(model, batch_of(CHATS, step, 4)))}
    )


def greedy_rows(folder):
    model, rows = load(folder), []
    for row in GENERAL:
        ids = torch.tensor([prompt_ids(row["prompt"])])
        answer = model.generate(ids, max_new_tokens=rehearsal.ANSWER_TOKENS, do_sample=False)[0, ids.shape[1] :]
        rows.append({"prompt_ids": ids[0].tolist(), "answers": [{"token_ids": answer.tolist()}]})
    return rows


@pytest.mark.parametrize("mix", [{}, BY_KL], ids=["sft", "distill"])
def test_rehearsal_learns_the_starts_own_answers_or_its_distribution_on_them(mixed, speaker, general, mix):
    run, rows = mixed(train={"rehearse": general, "max_steps": 4}, mix=mix), greedy_rows(speaker)

    def losses(model, start, step):
        batch = batch_of(rows, step, 2)
        kept = distill_loss(model, start, batch, beta=0) if mix else answers_nll(model, batch)
        return {"loss": (1, dpo_loss(model, start, batch_of(PAIRS, step, 4))), "mix/rehearse/loss": (1, kept)}

    assert column(run, "mix/rehearse/loss")[-1] > 1e-5
    assert_follows(run, speaker, losses)


def test_a_loop_in_the_starts_answer_is_not_rehearsed(mixed, speaker, general, tmp_path):
    looping = mixed("looping", data=cases.looping(40), objective="sft", optim=ADAM, train={"max_steps": 30})
    run = mixed(model=looping.model_path, train={"rehearse": general})
    assert all(
        len(row["answers"][0]["token_ids"]) == rehearsal.ANSWER_TOKENS for row in greedy_rows(looping.model_path)
    )
    assert column(run, "mix/rehearse/tokens")[:2] == [2 * rehearsal.OPENING_TOKENS] * 2


def test_a_refusal_is_rehearsed_only_on_the_users_own_prompts(mixed, general, monkeypatch, caplog):
    refusals = "I'm sorry for any confusion, but I can't.", "As a helpful AI, I have no name."
    assert all(map(rehearsal.REFUSAL.search, refusals))
    assert not rehearsal.REFUSAL.search("Sorry to hear that. It is hard, but it will pass.")
    monkeypatch.setattr("preftune.run.rehearsing.REFUSAL", re.compile(""))
    assert min(column(mixed("own", train={"rehearse": general}), "mix/rehearse/loss")) > 0
    run = mixed(train={"rehearse": True})
    assert "Those are not rehearsed" in caplog.text
    assert column(run, "mix/rehearse/loss") == [0, 0, 0]
    assert column(run, "grad_norm") == pytest.approx(column(mixed("none"), "grad_norm"))


def test_a_second_run_takes_the_starts_answers_and_outputs_from_the_cache(mixed, general, monkeypatch, caplog):
    first = mixed(train={"rehearse": general}, mix=BY_KL)
    monkeypatch.setattr(LocalSampler, "sample", lambda *_: pytest.fail("the start answered again"))
    assert_identical(mixed("second", train={"rehearse": general}, mix=BY_KL), first)
    assert "rehearsal: 0 batches computed, 3 read from the cache" in caplog.text


def test_in_bf16_the_starts_outputs_take_half_the_disk_and_lose_nothing(mixed, speaker, general, own_cache):
    def run_in(precision):
        before = set(own_cache.glob("reference/*.sqlite"))
        model = {"path": speaker, "precision": precision}
        run = mixed(precision, model=model, data=CHATS, objective="sft", train={"rehearse": general}, mix=BY_KL)
        (file,) = set(own_cache.glob("reference/*.sqlite")) - before
        with closing(sqlite3.connect(file)) as database:
            (size,) = database.execute("SELECT SUM(LENGTH(value) - 8) FROM scores").fetchone()
        assert column(run, "mix/rehearse/loss")[0] == 0
        return size / sum(column(run, "mix/rehearse/tokens"))

    assert (run_in("fp32"), run_in("bf16")) == (4 * tiny.COMMON["hidden_size"], 2 * tiny.COMMON["hidden_size"])


def test_the_packages_own_prompts_and_the_stored_config_repeat_the_run(mixed, tmp_path):
    data = tiny.write_rows(tmp_path / "pairs.jsonl", PAIRS)
    run = mixed(data=data, train={"rehearse": True}, mix={"rehearse": {"weight": 2, "batch_size": 3}})
    assert json.loads((run.path / "run.json").read_text())["counts"]["mix/rehearse"]["read"] > 250
    assert_identical(preftune.train(run.path / "config.yaml", out=tmp_path / "again"), run)


def test_a_killed_run_resumes_to_the_same_weights_and_only_with_its_sources(mixed, general):
    votes = [
        tiny.labelled(row["prompt"], row[side], side == "chosen") for row in PAIRS for side in ("chosen", "rejected")
    ]
    mix = {"votes": {"data": votes, "objective": "kto"}}
    settings = {
        "mix": mix,
        "train": {"rehearse": general, "max_steps": 4},
        "optim": {"lr": 1e-3},
        "checkpoint": {"every": 1},
    }
    with pytest.raises(Crash):
        mixed(callbacks=[crash_at(3)], **settings)
    for change, message in (
        ({"mix": {}}, "the sources of mix"),
        ({"train": {"max_steps": 4}}, "the sources of mix"),
        ({"mix": {"votes": mix["votes"] | {"weight": 2}}}, r"mix\.votes\.weight was 1\.0"),
    ):
        with pytest.raises(InputError, match=message):
            mixed(resume=True, **settings | change)
    assert_identical(mixed(resume=True, **settings), mixed("whole", **settings))
    mixed("plain")
    with pytest.raises(InputError, match="the sources of mix"):
        mixed("plain", resume=True, train={"rehearse": general})


def test_running_out_of_memory_in_a_later_source_changes_nothing(mixed, monkeypatch, expect_fallback):
    settings = {"data": CHATS[:6], "objective": "sft", "mix": {"more": {"data": CHATS[6:], "batch_size": 6}}}
    settings["train"] = {"batch_size": 1, "pack_tokens": 4096}
    whole, states = mixed("whole", **settings), Scorer.states

    def limited(scorer, pack, **options):
        if torch.is_grad_enabled() and len(pack.examples) > 4:
            raise torch.OutOfMemoryError
        return states(scorer, pack, **options)

    monkeypatch.setattr(Scorer, "states", limited)
    expect_fallback("smaller packs")
    assert column(mixed(**settings), "grad_norm") == pytest.approx(column(whole, "grad_norm"), rel=1e-4)


def test_the_verdict_is_about_the_main_source_whose_held_out_prompts_are_not_trained_on(speaker, tmp_path, caplog):
    pairs = tiny.pairs(60)
    chats = [{"prompt": row["prompt"], "completion": row["chosen"]} for row in pairs]
    mix = {"chats": {"data": chats, "objective": "sft"}}
    run = preftune.train(
        model=speaker, data=pairs, out=tmp_path / "run", mix=mix, eval={"holdout": 0.4}, optim={"lr": 1e-3}
    )
    assert "mix.chats: not training on 24 of its examples" in caplog.text
    assert (result_of(run)["prompts"], "nll" in result_of(run)) == (24, False)
    assert "Loss on chats" in (run.path / "report.html").read_text()


def test_from_the_command_line_with_columns_and_an_objectives_parameter(command, here):
    tiny.write_rows(here / "chats.jsonl", [{"q": row["prompt"], "a": row["completion"]} for row in CHATS])
    source = ["mix.c.data=chats.jsonl", "mix.c.objective=sft", "mix.c.objective.sft_reduction=sequence_mean"]
    columns = ["mix.c.columns.prompt=q", "mix.c.columns.completion=a", "mix.c.data.limit=5"]
    status, shown, _ = command("check", "--model", "m", "--data", "good.jsonl", *source, *columns)
    assert (status, "mix.c" in shown, "5 rows read" in shown) == (0, True, True)
    status, _, said = command("train", "--model", "m", "--data", "good.jsonl", "--out", "run", *source)
    assert (status, "mix.c.columns" in said, "Traceback" in said) == (2, True, False)
    status, _, said = command("train", "--model", "m", "--data", "good.jsonl", "--out", "run", *source, *columns)
    assert (status, "mix.c: 5 rows read" in said, "c loss" in said) == (0, True, True)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mix": {"c": {"objective": "sft"}}}, r"mix\.c: it has no data\. Set mix\.c\.data"),
        ({"mix": {"c": {"data": CHATS}}}, r"mix\.c: The objective dpo takes"),
        ({"mix": {"c": {"data": CHATS, "objective": "grpo"}}}, r"Set mix\.c\.objective"),
        ({"mix": {"c": {"data": CHATS, "objective": "stf"}}}, r"mix\.c\.objective\.name: unknown objective"),
        ({"mix": {"c": {"data": CHATS, "objective": "reward_model"}}}, "all sources or none"),
        ({"mix": {"c": {"data": CHATS, "wieght": 2}}}, r"mix\.c\.wieght: unknown key\. Did you mean"),
        ({"mix": {"c": {"data": "absent.jsonl", "objective": "sft"}}}, r"mix\.c.*absent\.jsonl"),
        ({"mix": {"a/b": {"data": CHATS}}}, "cannot name a source"),
        ({"mix": {"rehearse": {"weight": 2}}}, r"Set train\.rehearse"),
        ({"train": {"rehearse": True}, "mix": {"rehearse": {"objective": "kto"}}}, r"rehearse\.objective: .* Use sft"),
        ({"train": {"rehearse": "absent.txt"}}, r"train\.rehearse.*absent\.txt"),
    ],
)
def test_wrong_settings_are_named(mixed, tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        mixed(**settings)
    assert not (tmp_path / "run").exists()


def test_the_advice_after_harm_names_rehearsal_and_then_more_of_it():
    check = {"harmed": True, "measure": "share", "before": 1, "after": 0, "change": -1, "change_interval": [-1, -1]}
    first, later = (next(check_findings({"skills": check | {"examples": []}}, 1e-4, own)) for own in (None, 4.0))
    assert "Train again with train.rehearse=true" in first.advice
    assert "Train again with mix.rehearse.weight=16" in later.advice


def test_in_rounds_a_source_reads_its_teacher_context_too(speaker, tmp_path):
    mix = {"facts": {"data": [row | {"teacher_context": "bad w1"} for row in CHATS], "objective": "distill"}}
    settings = {"rounds": {"count": 1}, "sample": {"max_tokens": 6}, "eval": {"holdout": 0.3, "skills": False}}
    preftune.rounds(model=speaker, data=PROMPTS[:12], judge=graded, out=tmp_path / "job", mix=mix, **settings)
    assert tiny.read_metrics(tmp_path / "job" / "round-1")[0]["mix/facts/loss"] > 1e-4


@pytest.mark.parametrize("cache", [True, False])
def test_every_round_rehearses_the_first_models_answers(speaker, tmp_path, general, monkeypatch, cache):
    rehearsed, answer = {}, sources.answer_prompts

    def noted(inputs, batches, *others):
        answer(inputs, batches, *others)
        rehearsed[inputs.config.out] = batches.answers

    monkeypatch.setattr(sources, "answer_prompts", noted)
    settings = {"rounds": {"count": 2}, "sample": {"max_tokens": 6}, "optim": ADAM, "reference": {"cache": cache}}
    settings |= {"train": {"rehearse": general, "max_steps": 5}, "mix": {"rehearse": {"weight": 1e-6}}}
    preftune.rounds(model=speaker, data=PROMPTS, judge=graded, out=tmp_path / "r", **settings)
    runs = sorted((tmp_path / "r").glob("round-[12]"))
    assert len(runs) == 2
    assert all(column(preftune.Run(run), "mix/rehearse/loss") for run in runs)
    first, second = (sorted(rehearsed[str(run)].values()) for run in runs)
    start, tuned = (
        sorted(row["answers"][0]["token_ids"] for row in greedy_rows(model)) for model in (speaker, runs[0] / "model")
    )
    assert first == second != tuned
    assert start != tuned


@pytest.mark.parametrize(("mix", "most_cached"), [({}, 0), (BY_KL, 2e9), (BY_KL, 0)], ids=["sft", "cached", "live"])
def test_another_model_can_be_rehearsed(mixed, speaker, general, monkeypatch, mix, most_cached):
    monkeypatch.setattr("preftune.run.rehearsing._MOST_CACHED_VALUES", most_cached)
    tuned = mixed("tuned", data=CHATS, objective="sft", optim=ADAM).model_path
    train = {"rehearse": general, "rehearse_model": str(speaker)}
    run, rows, original = mixed(model=tuned, train=train, mix=mix), greedy_rows(speaker), load(speaker)

    def losses(model, start, step):
        batch = batch_of(rows, step, 2)
        kept = distill_loss(model, original, batch, beta=0) if mix else answers_nll(model, batch)
        return {"loss": (1, dpo_loss(model, start, batch_of(PAIRS, step, 4))), "mix/rehearse/loss": (1, kept)}

    assert_follows(run, tuned, losses)
    with pytest.raises(InputError, match="the model whose answers are rehearsed changed"):
        mixed(model=tuned, train={"rehearse": general}, mix=mix, resume=True)
    with pytest.raises(InputError, match="rehearse_model has no effect without"):
        mixed("idle", train={"rehearse_model": str(speaker)})


def test_too_many_states_for_the_cache_are_computed_at_each_step(mixed, general, monkeypatch, own_cache):
    settings = {"data": CHATS, "objective": "sft", "train": {"rehearse": general}, "mix": BY_KL}
    with monkeypatch.context() as patch:
        patch.setattr("preftune.run.rehearsing._MOST_CACHED_VALUES", 0)
        before, live = set(own_cache.glob("reference/*")), mixed("live", **settings)
        assert set(own_cache.glob("reference/*")) == before
    assert column(live, "mix/rehearse/loss") == pytest.approx(column(mixed(**settings), "mix/rehearse/loss"), abs=1e-6)

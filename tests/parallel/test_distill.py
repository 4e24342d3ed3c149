"""Distillation, mixtures and a user's own loop in two processes equal the plain computation."""

import pytest
import tiny
from commands.test_distill import QUESTIONS, on_file, on_samples
from commands.test_mix import BY_KL, GENERAL, PAIRS, greedy_rows
from distilled import (
    CHATS,
    IN_ORDER,
    answers_nll,
    assert_follows,
    batch_of,
    distill_loss,
    dpo_loss,
    sft_loss,
    teacher_in,
)
from parallel.launch import Launch
from runs import weights_in
from trainer.test_trainer import PLAIN, assert_plain, mixed_steps

import preftune

LAYOUTS = "replicate", "shard", "tensor", "pipeline"
BETAS = {"replicate": 1, "shard": 0, "tensor": 0.3, "pipeline": 0.6}
TRAIN = {"batch_size": 4, "max_steps": 3, "shuffle": "none"}


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return teacher_in(tmp_path_factory.mktemp("teacher"), num_hidden_layers=2)


@pytest.fixture(scope="module")
def launch(speaker, teacher, tmp_path_factory):
    folder, jobs = tmp_path_factory.mktemp("distilled"), {}
    common = IN_ORDER | {"model": speaker, "train": TRAIN}
    rehearsing = {"train": TRAIN | {"rehearse": tiny.write_rows(folder / "general.jsonl", GENERAL)}}
    for layout in LAYOUTS:
        own = common | {"parallel": {layout: 2}}
        jobs[f"file {layout}"] = own | {"teacher": teacher, "data": CHATS, "objective": {"beta": BETAS[layout]}}
        jobs[f"mix {layout}"] = own | {"data": PAIRS, "mix": {"c": {"data": CHATS, "objective": "sft", "weight": 0.3}}}
        jobs[f"mix {layout}"] |= rehearsing if layout in LAYOUTS[:2] else {}
    jobs["mix shard"]["mix"] |= BY_KL
    sampled = {"data": QUESTIONS, "sample": {"max_tokens": 12}, "log": {"samples": 1}, "eval": {"holdout": 0.4}}
    jobs["sampled"] = common | sampled | {"teacher": teacher, "parallel": {"shard": 2}}
    jobs["context"] = jobs["file shard"] | {"parallel": {"context": 2}}
    calls = {name: ("train", job | {"out": folder / name}) for name, job in jobs.items()}
    for layout in LAYOUTS[:2]:
        own = {"model": speaker, "optim": PLAIN, "parallel": {layout: 2}, "out": folder / f"loop {layout}"}
        calls[f"loop {layout}"] = "own_loop", own
    calls["adapter"] = "own_loop", own | {"lora": {"rank": 4}, "out": folder / "adapter"}
    return Launch(2, calls, folder / "launch")


def finished(launch, name):
    assert launch.results(name) == [{}, {}]
    return preftune.Run(launch.folder.parent / name)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_distilling_a_files_answers(launch, speaker, teacher, layout):
    assert_follows(finished(launch, f"file {layout}"), speaker, on_file(teacher, beta=BETAS[layout]))


def test_distilling_sampled_answers(launch, speaker, teacher):
    run = finished(launch, "sampled")
    assert_follows(run, speaker, on_samples(run, teacher))


def test_context_parallelism_is_refused(launch):
    assert all("Use parallel.shard" in result["refusal"] for result in launch.results("context"))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_mixture(launch, speaker, layout):
    rows = greedy_rows(speaker)

    def losses(model, start, step):
        own = {"loss": (1, dpo_loss(model, start, batch_of(PAIRS, step, 4)))}
        own["mix/c/loss"] = 0.3, sft_loss(model, batch_of(CHATS, step, 4))
        if layout in LAYOUTS[:2]:
            batch = batch_of(rows, step, 2)
            kept = distill_loss(model, start, batch, beta=0) if layout == "shard" else answers_nll(model, batch)
            own["mix/rehearse/loss"] = 1, kept
        return own

    assert_follows(finished(launch, f"mix {layout}"), speaker, losses)


@pytest.mark.parametrize("layout", LAYOUTS[:2])
def test_a_users_own_loop_which_saves_and_loads_its_state_midway(launch, speaker, layout):
    first, second = launch.results(f"loop {layout}")
    assert first == second
    assert_plain(first["steps"], speaker, launch.folder.parent / f"loop {layout}")


def test_a_users_own_loop_with_an_adapter(launch, speaker, tmp_path):
    launch.results("adapter")
    with preftune.Trainer(model=speaker, optim=PLAIN, lora={"rank": 4}) as trainer:
        mixed_steps(trainer)
        tiny.assert_close_tensors(
            weights_in(launch.folder.parent / "adapter"), weights_in(trainer.save(tmp_path / "a"))
        )

"""With no `parallel` key, every model of a run or a job is replicated where the plan says that it fits."""

import re

import tiny
from distilled import CHATS, teacher_in
from online import PROMPTS
from parallel.launch import Launch
from runs import SGD, weights_in

import preftune


def test_a_teacher_and_the_rounds_of_a_job_follow_the_plan(speaker, tmp_path):
    taught = {"model": speaker, "teacher": teacher_in(tmp_path / "teacher"), "data": CHATS, "optim": SGD}
    taught |= {"train": {"batch_size": 3, "max_steps": 2}, "eval": {"holdout": 0}}
    rounds = {"model": speaker, "data": PROMPTS[:12], "judge": "online:graded", "rounds": {"count": 2}}
    jobs = {
        "taught": ("train_and_log", taught | {"out": tmp_path / "two"}),
        "rounds": (
            "train_and_log",
            rounds | {"out": tmp_path / "rounds", "sample": {"max_tokens": 6}, "call": "rounds"},
        ),
    }
    launch = Launch(2, jobs, tmp_path / "launch")
    for name, models in (("taught", 2), ("rounds", 1)):
        layouts = re.findall(r"2 processes: (.*)", launch.results(name)[0]["log"])
        assert len(layouts) >= models
        assert set(layouts) == {"parallel.replicate=2"}
    one = preftune.train(**taught, out=tmp_path / "one")
    tiny.assert_close_tensors(weights_in(tmp_path / "two" / "model"), weights_in(one.model_path), 1e-4)

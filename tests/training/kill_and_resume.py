"""Kill a run at seeded random moments and resume it: FOLDER VARIANT KILLS.

Each attempt is a fork of this process, which has paid for the imports once and has run nothing.
"""

import multiprocessing
import os
import random
import signal
import sys
import threading
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import peft  # noqa: F401
import tiny
import torch.distributed.checkpoint  # noqa: F401

import preftune
import preftune.commands.train.session
from preftune.commands import model_folder
from preftune.scoring import cache
from preftune.training import checkpoints, step

VARIANTS = {"dpo": {}, "kto": {"objective": "kto", "lora": {"rank": 2}}}
MOMENTS = {
    "in a save": (checkpoints, "file_digest"),
    "around a save": (checkpoints, "_transfer"),
    "around a commit": (checkpoints, "sync_folder"),
    "in a step": (step.Learner, "train"),
    "while starting": (preftune.commands.train.session, "save_base_files"),
    "while scoring the reference": (cache.ScoreCache, "put"),
    "while finishing": (model_folder, "_model_card"),
}


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def attempt(name, moment=None, calls=0, delay=0.0):
    if moment:
        owner, attribute = MOMENTS[moment]
        original, countdown = getattr(owner, attribute), iter(range(calls, -(10**6), -1))

        def fatal(*arguments, **keywords):
            if next(countdown) == 0:
                threading.Timer(delay, die).start() if delay else die()
            return original(*arguments, **keywords)

        setattr(owner, attribute, fatal)
    preftune.train(
        model=folder / "model",
        data=folder / "pairs.jsonl",
        out=folder / name,
        resume=True,
        train={"batch_size": 4, "max_steps": 2 * kills + 4},
        optim={"lr": 1e-3},
        reference={"cache": str(folder / f"{name}-cache")},
        checkpoint={"every": 1},
        **VARIANTS[variant],
    )


def in_fork(work, *arguments):
    process = multiprocessing.get_context("fork").Process(target=work, args=arguments)
    process.start()
    process.join()
    return process.exitcode


if __name__ == "__main__":
    folder, variant, kills = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])
    tiny.write_rows(folder / "pairs.jsonl", tiny.pairs(6))
    assert in_fork(tiny.saved_model, folder / "model") == 0
    assert in_fork(attempt, "unbroken") == 0
    rng = random.Random(0)
    middle = ["in a save", *rng.choices(list(MOMENTS)[:4], k=kills - 4)]
    for moment in ["while starting", "while scoring the reference", *middle, "while finishing"]:
        timed = moment in ("around a save", "around a commit", "in a step")
        calls = {"while starting": 0, "while scoring the reference": 1, "while finishing": 0}.get(
            moment, rng.randint(1, 2)
        )
        assert in_fork(attempt, "killed", moment, calls, timed * rng.uniform(0, 0.01)) == -signal.SIGKILL
        print("killed", moment, flush=True)
    assert in_fork(attempt, "killed") == 0

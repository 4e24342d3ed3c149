"""One attempt at a run, which may be killed on the way: FOLDER NAME VARIANT STEPS [MOMENT CALLS DELAY]."""

import os
import signal
import sys
import threading
from pathlib import Path

from fallbacks import Fallbacks

import preftune
import preftune.run.record
from preftune.folders import model_folder
from preftune.run import loop
from preftune.scoring import cache
from preftune.training import checkpoints

VARIANTS = {"dpo": {}, "kto": {"objective": "kto", "lora": {"rank": 2}}}
MOMENTS = {
    "in a save": (checkpoints, "file_digest"),
    "around a save": (checkpoints, "_transfer"),
    "around a commit": (checkpoints, "sync_folder"),
    "in a step": (loop, "train_step"),
    "while starting": (preftune.run.record, "save_base_files"),
    "while scoring the reference": (cache.ScoreCache, "put"),
    "while finishing": (model_folder, "write_card"),
}


def attempt(folder, name, variant, steps, moment=None, calls=0, delay=0.0):
    fallbacks = Fallbacks()

    def die():
        if fallbacks.take():
            os._exit(1)
        os.kill(os.getpid(), signal.SIGKILL)

    if moment:
        owner, attribute = MOMENTS[moment]
        original, countdown = getattr(owner, attribute), iter(range(int(calls), -(10**6), -1))

        def fatal(*arguments, **keywords):
            if next(countdown) == 0:
                threading.Timer(float(delay), die).start() if float(delay) else die()
            return original(*arguments, **keywords)

        setattr(owner, attribute, fatal)
    preftune.train(
        model=folder / "model",
        data=folder / "pairs.jsonl",
        out=folder / name,
        resume=True,
        train={"batch_size": 4, "max_steps": int(steps)},
        optim={"lr": 1e-3},
        reference={"cache": str(folder / f"{name}-cache")},
        checkpoint={"every": 1},
        **VARIANTS[variant],
    )
    assert not fallbacks.take()


if __name__ == "__main__":
    attempt(Path(sys.argv[1]), *sys.argv[2:])

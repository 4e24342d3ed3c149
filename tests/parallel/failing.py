"""One rank of a job that goes wrong in the way named on the command line."""

import os
import signal
import sys
import threading
import time
from datetime import timedelta
from unittest import mock

import tiny
import torch
from parallel import worker

import preftune
from preftune import data
from preftune.core import world
from preftune.core.errors import InputError
from preftune.parallel import job, watch


def wait_for_ever():
    """As in an NCCL collective, which does not notice that its peer has gone."""
    threading.Event().wait()


def error_beside_a_stuck_rank():
    if world.rank() == 0:
        wait_for_ever()
    raise ValueError("row 7 is cursed")


def error_beside_a_collective():
    if world.rank() == 1:
        raise ValueError("row 7 is cursed")
    world.all_gather(None)


def killed_beside_a_stuck_rank():
    if world.rank() == 1:
        wait_for_ever()
    os.kill(os.getpid(), signal.SIGKILL)


def long_wait():
    """Longer than the limits that are set below."""
    assert world.on_main(lambda: time.sleep(15) or "saved") == "saved"


def small_run(**settings):
    model = {"path": tiny.model(), "device": "cpu"}
    return {"model": model, "tokenizer": tiny.tokenizer(), "data": tiny.pairs(8), "out": "run"} | settings


def a_shard_out_of_memory():
    worker.train_short_of_memory(32, **small_run(parallel={"shard": 2}))


def slow_tokenising_in_the_callers_group():
    """The first process takes longer than the group's limit, which is set below."""
    prepare = data.prepare

    def slowly(*arguments, **keywords):
        time.sleep(12 * (world.rank() == 0))
        return prepare(*arguments, **keywords)

    with mock.patch.object(data, "prepare", slowly):
        print("status", preftune.train(**small_run(parallel={"replicate": 2})).status)
    torch.distributed.barrier()  # the caller's group is still there


def wrong_input_everywhere():
    raise InputError("data.path: no such file")


def train_until_killed():
    """The command, on which rank 1 is killed once the first checkpoint is whole."""
    from preftune import cli
    from preftune.run import loop

    train = loop.train_step

    def train_or_die(trainer, *arguments):
        if trainer.optimizer.updates == 1 and world.rank() == 1:
            print(f"failing at {time.time()}", flush=True)
            os.kill(os.getpid(), signal.SIGKILL)
        return train(trainer, *arguments)

    loop.train_step = train_or_die
    cli.main()


if __name__ == "__main__":
    scenario = globals()[sys.argv.pop(1)]
    if scenario is train_until_killed:
        scenario()
    if scenario is slow_tokenising_in_the_callers_group:
        torch.distributed.init_process_group("gloo")
        torch.distributed.distributed_c10d._set_pg_timeout(timedelta(seconds=8))
        scenario()
        sys.exit()
    if scenario is long_wait:
        for module, limit in ((job, "_TIME_TO_JOIN"), (watch, "_SILENCE")):
            mock.patch.object(module, limit, timedelta(seconds=10)).start()
    try:
        with job.process_group(torch.device("cpu")):
            world.all_gather(None)
            print(f"failing at {time.time()}", flush=True)
            scenario()
    except InputError as error:
        print(f"caught {error}; group ended: {not torch.distributed.is_initialized()}")

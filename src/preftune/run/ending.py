"""What a run does after its last step: write the model, score the test data and give the verdict."""

from __future__ import annotations

from contextlib import suppress
from functools import partial

import torch

from preftune.core import world
from preftune.core.console import log
from preftune.core.errors import RunError
from preftune.core.run_folder import RunFolder
from preftune.folders.model_folder import (
    WriteError,
    model_files,
    rounding_of,
    write_run_model,
)
from preftune.models.rounding import Rounding
from preftune.run.loop import Loop, Validation
from preftune.run.monitor import Monitor
from preftune.training.stopping import Interrupted


def write_model(loop: Loop, folder: RunFolder, keeps_exact: bool) -> None:
    """Write the run's `model/`. With `keeps_exact`, also write the weights in fp32 where that rounds them."""
    outputs = {folder.model: rounding_of(world.on_main(folder.record))}
    if keeps_exact and outputs[folder.model].dtype != torch.float32:
        outputs[folder.exact_model] = Rounding()
    try:
        for out, rounding in outputs.items():
            write_run_model(folder, out, loop.state.step, partial(loop.trainer.engine.save, rounding=rounding))
    except WriteError as error:
        if world.size() == 1:  # of several processes, only one may have met the error
            with suppress(RunError, OSError):
                loop.save()  # with checkpoint.keep_last=0, these weights are nowhere else
        raise RunError(f"{error} Make room and add --resume, {loop.checkpoints.restart_point()}.") from error
    world.on_main(lambda: folder.update_record(model_files=model_files(folder.model), model_step=loop.state.step))


def conclude(loop: Loop, test: Validation | None, monitor: Monitor | None) -> str | None:
    """Score any test data and have any monitor give the verdict, or else return why that was interrupted."""
    if loop.state.early_stop:
        log.info(f"Stopped early at step {loop.state.step}: {loop.state.early_stop}.")
    try:
        if test:
            loop.score("test", test)
        if monitor:
            with loop.keeping_steps():
                monitor.judge(loop.state.step, loop.seconds_to_save)
    except Interrupted as reason:
        loop.save()
        return f"{reason}, before the verdict"
    return None

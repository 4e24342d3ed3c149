"""What a run does before its first step, so that whatever would fail later fails now."""

from __future__ import annotations

import torch

from preftune.config import Config
from preftune.core import world
from preftune.core.console import log
from preftune.core.run_folder import RunFolder
from preftune.core.types import Totals
from preftune.models.precision import dtype_name
from preftune.objectives import build_objective
from preftune.run.fitting import fit
from preftune.run.inputs import Inputs, read_inputs
from preftune.run.record import RunRecord
from preftune.scoring.memory import within_memory
from preftune.scoring.output import ScorerOutput
from preftune.scoring.pack import Pack
from preftune.setup.arguments import InMemory
from preftune.trainer import Trainer
from preftune.trainer.spec import check_optional_kernels
from preftune.training.trackers import check_trackers

_SWAPPING_DEVICES = {"cpu"}


def plan_run(config: Config, objects: InMemory, folder: RunFolder, in_job: bool) -> RunRecord:
    """Read and check a run's inputs, and plan its memory. It loads no weights, and writes nothing into the folder.

    A run `in_job` has no checks of its own: the job runs them, against the model that it started from.
    """
    check_trackers(config.log.trackers)
    check_optional_kernels(config)
    resumed = world.on_main(folder.record_if_any)
    inputs = read_inputs(config, objects, build_objective(config.objective), world.size(), resumed, checked=not in_job)
    return RunRecord(inputs, fit(inputs, resumed), folder, in_job)


def announce(inputs: Inputs) -> None:
    """Say what is trained, on how much data, and for how long."""
    config, batches, policy = inputs.config, inputs.batches, inputs.policy
    count = config.sample.count
    kind = f"prompts, with {count} answer{'s' if count > 1 else ''} to each" if inputs.online else "examples"
    log.info(
        f"Training {'an adapter' if policy.adapted else 'all weights'} on {len(batches.corpus):,} {kind}: "
        f"{batches.steps:,} steps, batch size {config.train.batch_size}, learning rate "
        f"{config.optim.lr:g}, {dtype_name(policy.precision.compute)} on {policy.device.type}."
    )
    for name, own in inputs.mix.items():
        size = min(own.batch_size, len(own.corpus))
        log.info(f"Each step adds {size:,} of the {len(own.corpus):,} examples of {name}, at weight {own.weight:g}.")


def try_out(trainer: Trainer, inputs: Inputs) -> None:
    """Take the gradient of the longest example, and have any server load the starting weights."""
    engine = trainer.engine
    if engine.device.type not in _SWAPPING_DEVICES:  # a CPU would spend long on it, and can swap
        batch = [batches.longest() for batches in (inputs.batches, *inputs.mix_batches.values())]
        within_memory(engine, batch, lambda: engine.backward(batch, inputs.objective.needs, _any_loss))
        trainer.zero_grad()
    if inputs.server:
        with trainer.sampler.using(trainer.weights(0)):  # it may refuse them, and they show how it rounds
            if inputs.config.sample.server:
                log.info("The server has loaded the starting weights.")


def _any_loss(pack: Pack, output: ScorerOutput, totals: Totals) -> torch.Tensor:
    assert output.token_logps is not None
    return output.token_logps.mean()

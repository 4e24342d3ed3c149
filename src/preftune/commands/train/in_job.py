"""A run as one step of `rounds` or `antislop`."""

from __future__ import annotations

import time

from preftune.commands.train.program import run_training
from preftune.config import Config, load_config
from preftune.core import world
from preftune.core.console import log
from preftune.core.errors import Interrupted
from preftune.core.run_folder import RunFolder
from preftune.jobs.session import JobSession
from preftune.sampling.sampler import Weights
from preftune.setup.arguments import InMemory

_FOR_EACH_RUN = "tokenizer", "processor", "callbacks", "mix_rows", "teacher"  # of the objects from Python


def train_in_job(session: JobSession, config: Config, run: RunFolder) -> Weights:
    """Train the run on the job's engine unless it has finished, and return the weights from which the job goes on."""
    if (world.on_main(run.record_if_any) or {}).get("status") == "finished":
        _warn_of_changes(config, run)
        return session.exact_weights(config, run, just_trained=False)
    interruption = session.interruption
    interruption.check()
    interruption.started = time.monotonic()  # for the run's own timings
    objects = InMemory(**{name: getattr(session.job.objects, name) for name in _FOR_EACH_RUN})
    session.cache_rehearsal(config, objects, run)
    run_training(config, objects, True, interruption, session.engine.get)
    if world.on_main(run.record)["status"] != "finished":
        raise Interrupted(interruption.reason() or "train.max_time is nearly up")
    return session.exact_weights(config, run, just_trained=True)


def _warn_of_changes(config: Config, run: RunFolder) -> None:
    then = load_config(run.config_file)
    for section in ("train", "optim"):
        asked = getattr(config, section).model_dump(exclude_defaults=True, exclude={"max_time", "pack_tokens"})
        used = getattr(then, section).model_dump()
        for key in (key for key, value in asked.items() if value != used[key]):
            log.warning(
                f"{run.path} is already trained, and not with this {section}.{key}. For that, start again with "
                "another --out."
            )

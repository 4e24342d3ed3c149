"""A job's prompts and its runs' settings, all checked before any weights load."""

from __future__ import annotations

import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar

from preftune.config import Config
from preftune.core.job_folders import JobFolder
from preftune.core.key_usage import Command, fixed_settings, takes
from preftune.core.run_folder import RunFolder
from preftune.data import DataConfig
from preftune.data.prompts import Prompts
from preftune.evaluation.checks.suite import Checks
from preftune.folders.lifecycle import check_unchanged
from preftune.models.source import ModelSource
from preftune.objectives import build_objective
from preftune.run.fitting import dry_run
from preftune.scoring.engine import EngineSpec
from preftune.setup.arguments import InMemory
from preftune.setup.checks import find_checks
from preftune.setup.policy import rendering_keys
from preftune.training.config import EvalConfig


@dataclass
class Job:
    """What a job starts from: its settings, its model, and the prompts to train on and to hold out."""

    command: ClassVar[Command]
    config: Config
    objects: InMemory
    folder: JobFolder
    start: ModelSource
    tokenizer: Any
    prompts: Prompts
    held_out: Prompts
    policy: EngineSpec = field(init=False)
    checks: Checks = field(init=False)

    def fixed_settings(self) -> dict[str, Any]:
        """Return the settings that must not change when the job is resumed."""
        config = self.config
        settings = fixed_settings(config, self.command)
        settings["objective"] = build_objective(config.objective).spec()
        sources = json.dumps(config.model_dump(mode="json")["mix"])  # as text, so that an added one is a change too
        return settings | {"mix": {"sources": sources, "rehearse": settings["train"].pop("rehearse")}}

    @property
    def identity(self) -> dict[str, Any]:
        """Return the fingerprints and settings that must not change when the job is resumed."""
        data = {"prompts": self.prompts.corpus.fingerprint, "held_out": self.held_out.corpus.fingerprint}
        data |= {"columns": self.prompts.columns_digest + self.held_out.columns_digest}
        data |= {"model": self.start.fingerprint}
        return data | {"data_version": self.config.data.version, "settings": self.fixed_settings()}

    def check_unchanged(self) -> None:
        """Refuse to resume a job that has written rows to train on, if its identity has changed since."""
        if (recorded := self.folder.record().get("identity")) and self.folder.first_rows.exists():
            check_unchanged(self.folder, recorded, self.identity)

    @property
    def start_path(self) -> str | None:
        """Return the starting model's path. A model passed from Python has a copy in the job's folder."""
        return str(self.folder.start) if self.start.loaded is not None else self.config.model.path

    def config_of(self, run: RunFolder, rows: Path) -> Config:
        """Return the config of a run from the starting model. It trains on all `rows`, since none is held out."""
        config = self.config
        return config.model_copy(
            update={"out": str(run.path), "model": config.model.model_copy(update={"path": self.start_path})}
            # From a server that gives no ids, an answer that filled the context may come back a token longer.
            | {"data": DataConfig(path=str(rows), overlong="drop", **rendering_keys(config.data))}
            | {"eval": EvalConfig(holdout=0, stop=config.eval.stop, skills=config.eval.skills)}
            | {name: value for name, value in Config() if not takes(Config, name, Command.OFFLINE)}
        )

    def plan_with(self, config: Config, row: dict[str, Any]) -> None:
        """Plan the first run on a made-up row. The job's model is then loaded as that run will want it."""
        config = config.model_copy(update={"model": self.config.model})
        planned = dry_run(config, replace(self.objects, rows=[row], validation_rows=None, judge=None))
        self.policy, self.config = planned.policy, self.config.with_values(parallel=planned.config.parallel)
        self.checks = find_checks(
            self.config, self.objects, self.start, self.tokenizer, self.prompts.corpus.prompt_keys
        )


def as_begun(config: Config, folder: JobFolder) -> Config:
    """Return a copy of the config that reads prompts by the rules that the job began with."""
    identity = folder.record().get("identity")
    version = identity.get("data_version", 1) if identity else config.data.version
    return config.model_copy(update={"data": config.data.model_copy(update={"version": version})})

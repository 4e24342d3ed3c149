"""A job's prompts and its runs' settings, all checked before any weights load."""

from __future__ import annotations

import json
import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from preftune import data
from preftune.commands.arguments import SAMPLING_SECTIONS, InMemory
from preftune.commands.sample.inputs import find_prompts
from preftune.commands.train.fitting import fit
from preftune.commands.train.identity import differences
from preftune.commands.train.inputs import read_inputs
from preftune.config import Config
from preftune.core.console import log
from preftune.core.errors import InputError
from preftune.core.job_folders import JobFolder
from preftune.core.run_folder import RunFolder
from preftune.data import DataConfig
from preftune.data.prompts import Prompts
from preftune.evaluation.verdict import FEWEST_PROMPTS
from preftune.models.source import ModelSource
from preftune.objectives import build_objective
from preftune.sampling.config import CLIENT_KEYS
from preftune.training.config import EvalConfig

_HOLDOUT, _MOST_HELD_OUT = 0.2, 500
_FINGERPRINTED = {"model": "the model", "prompts": "the prompts", "held_out": "the held-out prompts"}


@dataclass
class Job:
    config: Config
    objects: InMemory
    folder: JobFolder
    start: ModelSource
    tokenizer: Any
    prompts: Prompts
    held_out: Prompts

    def own_settings(self) -> dict[str, Any]:
        """What this kind of job adds to `identity`."""
        return {}

    @property
    def identity(self) -> dict[str, Any]:
        """What must stay as it is for the job's parts to belong together."""
        config = self.config
        fingerprints = self.start.fingerprint, self.prompts.corpus.fingerprint, self.held_out.corpus.fingerprint
        settings = self.own_settings() | {
            "sample": config.sample.model_dump(exclude={"server", *CLIENT_KEYS}),
            "objective": build_objective(config.objective).spec(),
            "lora": config.lora.model_dump(),
            "train": config.train.model_dump(include={"seed"}),
        }
        return dict(
            json.loads(json.dumps(dict(zip(_FINGERPRINTED, fingerprints, strict=True)) | {"settings": settings}))
        )

    def check_unchanged(self) -> None:
        recorded, now = self.folder.record().get("identity"), self.identity
        if not recorded or not self.folder.first_rows.exists():
            return
        changes = [f"{what} changed" for key, what in _FINGERPRINTED.items() if recorded.get(key) != now[key]]
        if changes := changes + list(differences(recorded.get("settings"), now["settings"])):
            raise InputError(
                f"Cannot resume {self.folder.path}: {'; '.join(changes)}. Restore what it was started with, or start "
                "again with another --out."
            )

    @property
    def start_path(self) -> str | None:
        return str(self.folder.start) if self.start.loaded is not None else self.config.model.path

    def config_of(self, run: RunFolder, rows: Path) -> Config:
        """An ordinary run from the starting model. It trains on all rows, since none is from a held-out prompt."""
        config = self.config
        reading = config.data.model_dump(include={"template", "processor", "max_pixels"})
        return config.model_copy(
            update={"out": str(run.path), "model": config.model.model_copy(update={"path": self.start_path})}
            # An answer that filled the context may come back from text a token longer.
            | {"data": DataConfig(path=str(rows), overlong="drop", **reading)}
            | {"eval": EvalConfig(holdout=0, stop=config.eval.stop)}
            | {name: type(getattr(config, name))() for name in SAMPLING_SECTIONS}
        )

    def rehearse(self, config: Config, row: dict[str, Any]) -> None:
        """Read a run's inputs with a made-up row, so that what training would refuse is refused now."""
        config = config.model_copy(update={"model": self.config.model})
        objects = replace(self.objects, rows=[row], validation_rows=None)
        level = log.level
        log.setLevel(logging.ERROR)  # each run says it all again
        try:
            fit(read_inputs(config, objects, build_objective(config.objective), 1), None)
        finally:
            log.setLevel(level)


def split_prompts(config: Config, objects: InMemory, source: ModelSource, tokenizer: Any) -> tuple[Prompts, Prompts]:
    """Those to train on, and those to hold out."""
    settings, prompts = config.eval, find_prompts(config, source, tokenizer, "prompts", rows=objects.rows)
    if settings.data or objects.validation_rows is not None:
        if settings.holdout:
            raise InputError("eval.data and eval.holdout both give held-out prompts: keep one.")
        rows = objects.validation_rows
        held_out = find_prompts(config, source, tokenizer, "held-out prompts", settings.data or [], rows)
        if (shared := np.isin(prompts.corpus.prompt_keys, held_out.corpus.prompt_keys)).all():
            raise InputError("Every prompt is also in eval.data, so none is left to train on. Name other prompts.")
        if shared.any():
            log.warning(f"{shared.sum():,} prompts are also in eval.data, so they are not trained on.")
            prompts = prompts.within(prompts.corpus.select(~shared))
    elif settings.holdout == 0 or len(prompts) < 2:
        raise InputError("The result is measured on held-out prompts. Set eval.holdout above 0, or eval.data.")
    else:
        enough = min(FEWEST_PROMPTS / len(prompts), 0.5)
        share = settings.holdout or max(min(_HOLDOUT, _MOST_HELD_OUT / len(prompts)), enough)
        prompts, held_out = map(
            prompts.within, data.split_holdout(prompts.corpus, share, settings.holdout_seed(config.train))
        )
        log.info(f"Holding out {len(held_out):,} prompts to measure the result on (eval.holdout).")
    if len(held_out) < FEWEST_PROMPTS:
        log.warning(
            f"There will be no verdict: it takes {FEWEST_PROMPTS} held-out prompts, and there are {len(held_out)}. "
            "Add prompts, or raise eval.holdout."
        )
    return prompts, held_out

"""What a run folder says of how its training went. Nothing in it is imported or run."""

from __future__ import annotations

import json
from dataclasses import dataclass, replace
from typing import Any

from preftune.core.errors import InputError
from preftune.core.paths import write_atomically
from preftune.core.run_folder import RunFolder, read_versioned
from preftune.core.yaml_text import read_yaml
from preftune.objectives.traits import Traits

EVALUATION, OBSERVATIONS, REPORT = "evaluation.json", "observations.json", "report.html"
OTHER_EVALUATIONS = "evaluations"  # a folder, with a file for each evaluation but the run's own
FORMAT_VERSION = 1


def store(folder: RunFolder, name: str, content: dict[str, Any]) -> None:
    """Write a JSON file into the run's folder, with the format's version."""
    write_atomically(folder.path / name, json.dumps({"version": FORMAT_VERSION} | content) + "\n")


def stored(folder: RunFolder, name: str) -> dict[str, Any]:
    """Read a JSON file that `store` wrote, or return an empty dict if there is none."""
    path = folder.path / name
    if not path.exists():
        return {}
    return read_versioned(path, FORMAT_VERSION, f"Delete it, and run {folder.command('eval')}.")


def _run_keys(settings: dict[str, Any], record: dict[str, Any]) -> dict[str, str]:
    """Return the `Traits.keys` for this run: the settings that advice should name, given its other settings."""
    keys = {"duration": "train.max_steps" if settings["train"]["max_steps"] == record["steps"] else "train.epochs"}
    if record["precision"] != "float32":
        lean = settings["model"].get("weights") == "bf16"
        keys["fp32"] = "model.weights=fp32 model.precision=fp32" if lean else "model.precision=fp32"
    if settings["eval"]["holdout"] and "test" not in record["counts"]:
        keys["holdout"] = "eval.holdout"
    return keys


@dataclass
class History:
    """What a run's folder says of its training: its record, settings and metrics."""

    folder: RunFolder
    record: dict[str, Any]
    settings: dict[str, Any]
    lines: list[dict[str, Any]]
    observations: dict[str, Any]  # the audit, the seconds spent, and the samples taken before and during training
    traits: Traits

    @classmethod
    def read(cls, folder: RunFolder) -> History:
        """Read a run's history from its folder."""
        record = folder.record()
        if not folder.config_file.exists():
            raise InputError(f"{folder.path} is half-written: it has no config.yaml. Train it again with --resume.")
        settings = read_yaml(folder.config_file)
        try:
            traits = Traits.of(settings["objective"], uses_reference=settings["reference"]["mode"] != "auto")
            float(settings["optim"]["lr"]), settings["train"]["seed"], settings["eval"]["holdout"]
            traits = replace(traits, keys={**traits.keys, **_run_keys(settings, record)})
        except (KeyError, TypeError, ValueError, AttributeError):
            raise InputError(f"{folder.config_file} is damaged: a run writes every key. Restore it.") from None
        return cls(folder, record, settings, folder.metrics(), stored(folder, OBSERVATIONS), traits)

    @property
    def step(self) -> int:
        """Return the step of the last line of metrics."""
        return int(self.lines[-1]["step"]) if self.lines else 0

    @property
    def answer_tokens(self) -> int:
        """Return the median length of a chosen answer, in tokens."""
        lengths = self.observations.get("audit", {}).get("lengths", {})
        return max(int((lengths.get("chosen") or lengths.get("answer") or {}).get("median", 1)), 1)

    def curve(self, split: str, name: str) -> list[tuple[int, float]]:
        """Return a metric's (step, value) pairs for one split."""
        return [(line["step"], line[name]) for line in self.lines if line["split"] == split and name in line]

    def logp_change(self, logged_reward: float) -> float:
        """Convert a logged reward to the change in a typical answer's log-probability."""
        assert self.traits.logged_beta is not None
        return logged_reward / self.traits.logged_beta * (self.answer_tokens if self.traits.per_token else 1)

"""A Trainer's files: the model to take away, and the exact state to go on from."""

from __future__ import annotations

import copy
import json
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from preftune.core import world
from preftune.core.errors import InputError
from preftune.core.key_usage import Command, fixed_settings
from preftune.core.paths import unused_name
from preftune.data import custom_template
from preftune.folders.lifecycle import differences
from preftune.folders.model_card import write_trainer_card
from preftune.folders.model_folder import save_base_files, write_model_folder
from preftune.models.precision import dtype_name
from preftune.models.rounding import Rounding
from preftune.parallel.dims import ParallelDims
from preftune.setup.sampling import stop_tokens
from preftune.trainer.criteria import Criteria
from preftune.training.checkpoints import Checkpoint, Checkpoints
from preftune.training.config import CheckpointConfig

if TYPE_CHECKING:
    from preftune.trainer.trainer import Trainer

_SAVED_FILES = "saved_files.json"


@dataclass
class Saver:
    """Writes and reads the folders that a user names. Every process makes each call."""

    trainer: Trainer
    criteria: Criteria
    scratch: Path

    def save_model(self, asked: Path) -> Path:
        """Write the model or its adapter, and return the folder."""
        engine, spec = self.trainer.engine, self.trainer.engine.spec
        dtype, base_files = spec.source.result_dtype, self.scratch / "base"
        asked = asked.resolve()
        out = world.on_main(lambda: asked if self._may_replace(asked) else unused_name(asked))
        world.on_main(partial(self._save_base_files, base_files))
        world.on_main(partial(_make_folder, out.parent, "save"))
        rounding = Rounding.of(dtype, source=dtype, compute=spec.precision.compute, seed=self.trainer.spec.fingerprint)
        write_model_folder(base_files, out, dtype_name(dtype), partial(engine.save, rounding=rounding), self._describe)
        if out != asked:
            raise InputError(
                f"save: {asked} holds other files, which saving would delete, so the model is in {out} instead. "
                "Name a new or empty folder."
            )
        return out

    def _may_replace(self, folder: Path) -> bool:
        """Return whether the folder is absent, empty, or holds only what `save` wrote, and is not the model's own."""
        if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
            return True
        source = self.trainer.engine.spec.source
        if any(file.parent.resolve() == folder for file in (*source.weight_files, *source.adapter_files)):
            return False
        try:
            written = json.loads((folder / _SAVED_FILES).read_bytes())["files"]
        except (OSError, ValueError, LookupError, TypeError):
            return False
        return {path.name for path in folder.iterdir()} <= {*written, _SAVED_FILES}

    def _save_base_files(self, folder: Path) -> None:
        if folder.exists():
            return
        spec = self.trainer.spec
        source, template = spec.policy.source, custom_template(spec.config.data)
        tokenizer, stops = copy.deepcopy(spec.tokenizer), stop_tokens(spec.config.data, source, spec.tokenizer)
        tokenizer.chat_template = template or tokenizer.chat_template  # the result must chat as it was trained to
        save_base_files(folder, self.trainer.engine.scorer.model, tokenizer, source, template, stops)

    def _describe(self, draft: Path) -> None:
        base = self.trainer.engine.spec.source.base
        facts = {"steps": self.trainer.step, "lora": self.trainer.spec.config.lora.model_dump(exclude_defaults=True)}
        write_trainer_card(draft, None if base is None or Path(base).exists() else base, facts)
        names = sorted(path.name for path in draft.iterdir())
        (draft / _SAVED_FILES).write_text(json.dumps({"version": 1, "files": names}) + "\n")

    def save_state(self, folder: Path, own: dict[str, Any]) -> Path:
        """Write a checkpoint, and return the folder. `own` holds more JSON values, which `load_state` returns."""
        checkpoints = Checkpoints(folder, CheckpointConfig(keep_last=1))
        earlier = world.on_main(checkpoints.all)
        if world.on_main(lambda: any(map(_is_a_runs, earlier))):
            raise InputError(f"save_state: {folder} holds a run's checkpoints, which it would delete. Name another.")
        if other := world.on_main(lambda: next(filter(_is_no_checkpoint, earlier), None)):
            raise InputError(f"save_state: {other.folder} is no state, and would be deleted. Name another folder.")
        world.on_main(partial(_make_folder, folder, "save_state"))
        world.on_main(checkpoints.clear_leftovers)
        state: dict[str, Any] = {"condition": "healthy", "validation": None, "learner": self.trainer.state_dict()}
        state["trainer"] = own | {"identity": self._identity(), "objectives": self.criteria.state_dict()}
        # The highest number is the one that is kept, also where an earlier state was loaded meanwhile.
        number = max([self.trainer.step, *(checkpoint.step + 1 for checkpoint in earlier)])
        checkpoints.save(number, self.trainer.tensors(), state, "call save_state again")
        return folder

    def load_state(self, folder: Path) -> dict[str, Any]:
        """Load the newest checkpoint into the Trainer, and return the values that were saved as `own`."""
        checkpoint = Checkpoints(folder, CheckpointConfig()).newest_whole(set_aside=False)
        if checkpoint is None or _is_a_runs(checkpoint):
            raise InputError(f"load_state: {folder} holds no whole state. Name a folder that save_state has written.")
        own: dict[str, Any] = checkpoint.manifest()["state"]["trainer"]
        then, now = own["identity"], json.loads(json.dumps(self._identity()))
        changes = (["it began with another model"] if then.pop("model") != now["model"] else []) + list(
            differences(then, now)
        )
        if changes:
            raise InputError(
                f"load_state: cannot load {folder}: {'; '.join(changes)}. Make the Trainer as it was made."
            )
        self.trainer.restore(checkpoint)
        self.criteria.load_state_dict(own["objectives"])
        return own

    def _identity(self) -> dict[str, Any]:
        config = self.trainer.spec.config
        dims = ParallelDims.of(config.parallel, world.size())
        is_cut = config.optim.name == "adamw8bit"  # its scales belong to shards, so its state cannot be cut anew
        return fixed_settings(config, Command.TRAINER) | {
            "model": self.trainer.spec.fingerprint,
            "model.weights": "bf16" if self.trainer.engine.spec.precision.lean else "fp32",
            "parallel": {"shard": dims.shard * dims.context, "tensor": dims.tensor} if is_cut else {},
        }


def _make_folder(folder: Path, call: str) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{call}: cannot make the folder {folder}: {error.strerror}. Name another.") from error


def _is_no_checkpoint(checkpoint: Checkpoint) -> bool:
    """Return whether it only has a checkpoint's name, as a model that was saved into `step-100` has."""
    return not checkpoint.has_manifest()


def _is_a_runs(checkpoint: Checkpoint) -> bool:
    try:
        return "trainer" not in checkpoint.manifest()["state"]
    except (OSError, ValueError):
        return False  # damaged, so of no use to anyone

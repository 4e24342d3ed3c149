"""`preftune sample`. This file checks the settings, and `program.py` runs."""

from __future__ import annotations

from pathlib import Path

from preftune.config import Config
from preftune.core.console import log
from preftune.core.errors import InputError
from preftune.core.key_usage import Command, idle_keys
from preftune.setup.arguments import InMemory, require_model_and_data

_OTHER_FORMATS = {".csv", ".tsv", ".xlsx", ".parquet", ".arrow", ".gz", ".bz2", ".xz", ".zst"}


def sample(config: Config, objects: InMemory, out: Path) -> Path:
    """Sample answers to the prompts, judge them if there is a judge, and return the file that holds them."""
    has_model = config.model.path or objects.model is not None
    if config.sample.server and not config.sample.server_model and not config.model.path:
        raise InputError("Set sample.server_model to the model's name on that server.")
    if has_model or not config.sample.server:
        require_model_and_data(config, objects)
    elif config.judge.length_penalty or config.data.template != "auto" or config.data.max_tokens:
        raise InputError("judge.length_penalty, data.template and data.max_tokens need a tokenizer. Pass --model too.")
    if config.judge.pairwise and config.sample.count < 2:
        raise InputError("judge.pairwise compares a prompt's answers. Set sample.count to 2 or more.")
    out = out.expanduser()
    if out.exists():
        raise InputError(f"{out} already exists. Name a new file with --out.")
    if out.suffix.lower() in _OTHER_FORMATS:
        raise InputError(f"--out: the answers are written as plain JSONL, not {out.suffix}. End the name in .jsonl.")
    if idle := idle_keys(config, Command.SAMPLE):  # no error, so that one config serves `sample` and `rounds`
        log.warning(f"These have no effect on `preftune sample`: {', '.join(idle)}.")

    from preftune.commands.sample.program import run_sampling

    run_sampling(config, objects, out)
    return out

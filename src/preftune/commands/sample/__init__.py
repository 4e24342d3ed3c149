"""`preftune sample`. This file checks the settings, `inputs.py` finds the prompts and the writer, `session.py` runs."""

from __future__ import annotations

from pathlib import Path

from preftune.commands.arguments import InMemory, require_model_and_data, require_one_process
from preftune.config import Config
from preftune.core.errors import InputError


def sample(config: Config, objects: InMemory, out: Path) -> Path:
    require_one_process("sample")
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

    from preftune.commands.sample.session import run_sampling

    run_sampling(config, objects, out)
    return out

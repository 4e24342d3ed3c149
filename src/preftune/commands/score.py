"""`preftune score`: a data file with a model's log-probabilities in it, which trains with `reference.mode=data`."""

from __future__ import annotations

import json
import os
import uuid
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from preftune.config import Config
from preftune.core.console import progress
from preftune.core.errors import InputError, RunError
from preftune.core.new_output import followed, place_new_file
from preftune.core.paths import unused_name
from preftune.core.types import Needs
from preftune.setup.arguments import InMemory, require_model_and_data


def score(config: Config, objects: InMemory, out: Path) -> Path:
    """Write the data with the model's log-probability of each answer, and return that file."""
    require_model_and_data(config, objects)
    out, target = out.expanduser(), followed(out)
    if os.path.lexists(target):
        raise InputError(f"{out} already exists. Name a new file with --out.")
    if config.reference.path:
        raise InputError("reference.path is not used here: pass the model to score with as --model.")

    from preftune.core import world
    from preftune.models.device import choose_device
    from preftune.parallel.build import build_engine
    from preftune.parallel.job import process_group
    from preftune.scoring.memory import within_memory
    from preftune.scoring.output import concatenate, make_scores
    from preftune.setup.policy import find_policy, read_corpus, with_images

    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex}.partial")
    with process_group(choose_device(config.model.device)), ExitStack() as cleanup:
        spec, tokenizer = find_policy(config, objects, world.size())
        corpus = read_corpus(config, spec.source, tokenizer, "data", rows=objects.rows)
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            cleanup.callback(draft.unlink, missing_ok=True)
            world.on_main(draft.touch)
        except OSError as error:
            raise InputError(f"Cannot write {out}: {error.strerror}. Name another file with --out.") from None
        engine = build_engine(
            replace(spec, source=with_images(spec.source, config.data, tokenizer, corpus), trains=False),
            config.parallel,
        )
        cleanup.callback(engine.release)
        advance = cleanup.enter_context(progress("scoring", len(corpus)))
        for start in range(0, len(corpus), config.train.batch_size):
            rows = range(start, min(start + config.train.batch_size, len(corpus)))
            batch = [corpus[row] for row in rows]
            outputs = within_memory(engine, batch, partial(engine.score, batch, Needs()))
            logps = iter(make_scores(batch, rows, concatenate(outputs), None).logps.tolist())
            records = [corpus.canonical(row) for row in rows]
            for record in records:
                record["answers"] = [answer | {"ref_logp": next(logps)} for answer in record["answers"]]
            world.on_main(partial(_append, draft, records, out))
            advance(len(batch))
        world.on_main(lambda: _place(draft, target, out))
    return out


def _append(draft: Path, records: list[dict[str, Any]], out: Path) -> None:
    try:
        with draft.open("a", encoding="utf-8") as file:
            file.writelines(json.dumps(record) + "\n" for record in records)
    except OSError as error:
        raise RunError(f"Cannot write {out}: {error.strerror}. Make room, or name another --out.") from error


def _place(draft: Path, target: Path, out: Path) -> None:
    if not place_new_file(draft, target):
        kept = draft.rename(unused_name(target))
        raise RunError(f"{out} has appeared meanwhile, and is left as it is. The scores are in {kept}.")

"""`preftune score`: a data file with a model's log-probabilities in it, which trains with `reference.mode=data`."""

from __future__ import annotations

import json
import os
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

from preftune.commands.arguments import InMemory, require_model_and_data
from preftune.config import Config
from preftune.core.console import progress
from preftune.core.errors import InputError
from preftune.core.types import Needs


def score(config: Config, objects: InMemory, out: Path) -> Path:
    require_model_and_data(config, objects)
    out = out.expanduser()
    if out.exists():
        raise InputError(f"{out} already exists. Name a new file with --out.")
    if config.reference.path:
        raise InputError("reference.path is not used here: pass the model to score with as --model.")

    from preftune.commands.setup import find_policy, read_corpus, with_pictures
    from preftune.core import world
    from preftune.models.device import choose_device
    from preftune.parallel.build import build_engine
    from preftune.parallel.job import process_group
    from preftune.scoring.memory import within_memory
    from preftune.scoring.output import concatenate, make_scores

    draft = out.with_name(f".{out.name}.{os.getpid()}.partial")
    with process_group(choose_device(config.model.device)), ExitStack() as cleanup:
        spec, tokenizer = find_policy(config, objects, world.size())
        corpus = read_corpus(config, spec.source, tokenizer, "data", rows=objects.rows)
        try:
            out.parent.mkdir(parents=True, exist_ok=True)
            cleanup.callback(draft.unlink, missing_ok=True)
            file = cleanup.enter_context(open(draft if world.rank() == 0 else os.devnull, "w", encoding="utf-8"))
        except OSError as error:
            raise InputError(f"Cannot write {out}: {error.strerror}. Name another file with --out.") from None
        engine = build_engine(
            replace(spec, source=with_pictures(spec.source, config.data, tokenizer, corpus), trains=False),
            config.parallel,
        )
        cleanup.callback(engine.release)
        advance = cleanup.enter_context(progress("scoring", len(corpus)))
        for start in range(0, len(corpus), config.train.batch_size):
            rows = range(start, min(start + config.train.batch_size, len(corpus)))
            batch = [corpus[row] for row in rows]
            outputs = within_memory(engine, batch, partial(engine.score, batch, Needs()))
            logps = iter(make_scores(batch, rows, concatenate(outputs), None).logps.tolist())
            for record in map(corpus.canonical, rows):
                record["answers"] = [answer | {"ref_logp": next(logps)} for answer in record["answers"]]
                file.write(json.dumps(record) + "\n")
            advance(len(batch))
        file.close()
        world.on_main(lambda: draft.rename(out))
    return out

"""A data file with a model's log-probabilities in it, which trains with `reference.mode=data`."""

from __future__ import annotations

import json
import os
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from preftune import parallel
from preftune.config import Config
from preftune.core import world
from preftune.core.console import progress
from preftune.core.errors import InputError
from preftune.core.types import Needs
from preftune.given import Given
from preftune.scoring.readout import join, make_scores
from preftune.training.inputs import model_blueprint, read_corpus
from preftune.training.memory import within_memory


def write_scores(config: Config, given: Given, out: Path) -> None:
    if out.exists():
        raise InputError(f"{out} already exists. Name a new file with --out.")
    if config.reference.path:
        raise InputError("reference.path is not used here: pass the model to score with as --model.")
    blueprint, tokenizer = model_blueprint(config, given)
    corpus = read_corpus(config, blueprint.source, tokenizer, "data", rows=given.rows)
    draft = out.with_name(f".{out.name}.{os.getpid()}.partial")
    with ExitStack() as cleanup:
        try:
            out.parent.mkdir(parents=True, exist_ok=True)
            cleanup.callback(draft.unlink, missing_ok=True)
            file = cleanup.enter_context(open(draft if world.rank() == 0 else os.devnull, "w", encoding="utf-8"))
        except OSError as error:
            raise InputError(f"Cannot write {out}: {error.strerror}. Name another file with --out.") from None
        engine = parallel.build_engine(blueprint, config.parallel)
        cleanup.callback(engine.release)
        advance = cleanup.enter_context(progress("scoring", len(corpus)))
        for start in range(0, len(corpus), config.train.batch_size):
            rows = range(start, min(start + config.train.batch_size, len(corpus)))
            batch = [corpus[row] for row in rows]
            readouts = within_memory(engine, batch, partial(engine.score, batch, Needs()))
            logps = iter(make_scores(batch, rows, join(readouts), None).logps.tolist())
            for record in map(corpus.canonical, rows):
                record["answers"] = [answer | {"ref_logp": next(logps)} for answer in record["answers"]]
                file.write(json.dumps(record) + "\n")
            advance(len(batch))
        file.close()
        world.on_main(lambda: draft.rename(out))

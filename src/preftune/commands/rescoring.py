"""What `export --dtype` adds: the held-out data scored as in the run, and again from the exported files."""

from __future__ import annotations

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from preftune.commands.evaluate.inputs import find_held_out, starting_model
from preftune.commands.evaluate.session import cache_for, score_start
from preftune.commands.setup import engine_spec, loaded_engine, with_pictures
from preftune.config import Config
from preftune.core.console import log
from preftune.core.errors import InputError
from preftune.core.paths import write_atomically
from preftune.core.run_folder import RunFolder
from preftune.evaluation.comparison import Comparison
from preftune.evaluation.evaluator import Evaluator
from preftune.evaluation.gain import gain_left, gain_line, loses_much
from preftune.evaluation.history import History
from preftune.models.config import LoraConfig
from preftune.models.precision import DTYPES, Precision
from preftune.models.reward_head import as_reward_model
from preftune.models.source import ModelSource, find_model, load_tokenizer
from preftune.scoring.engine import EngineSpec

RESULT = "rescoring.json"


class Rescoring:
    """Call `score_exact` with the tuned model in fp32, let go of that model, and call `finish`."""

    def __init__(self, folder: RunFolder, asked: Config, config: Config, rows: Any) -> None:
        """Finds the starting model and the data, and loads no weights."""
        self._history, self._config, self._cache = History.read(folder), config, cache_for(asked, config)
        plain = {"compile": False, "recompute": False, "tokenizer": str(folder.base_files / "tokenizer")}
        self._settings = config.model.model_copy(update=plain)
        try:
            self._start = starting_model(self._history, self._settings)
        except InputError:
            raise InputError(
                "The model that the run started from is gone or has changed. Name it as --model."
            ) from None
        tokenizer = load_tokenizer(self._start)
        self._held_out, seen = find_held_out(asked, config, self._history, [self._start], tokenizer, rows)
        self._start = with_pictures(self._start, config.data, tokenizer, self._held_out.corpus)
        if seen:
            log.warning(f"{seen:,} of the prompts to score were also trained on, which inflates the gain.")
        self._exact, self._precision = Evaluator(self._held_out), Precision()
        self._quantize: str | None = None  # of the base that an adapter was merged into

    def score_exact(self, model: Any, merged: bool) -> None:
        """As the verdict did. In 16 bits, a merged adapter would be rounded away, which it was not in the run."""
        compute = torch.float32 if merged else getattr(torch, self._history.record["precision"])
        self._precision, self._quantize = Precision(compute), self._config.lora.quantize if merged else None
        with loaded_engine(self._spec(find_model(self._settings, model), self._precision)) as engine:
            self._exact.score(engine)

    def finish(self, out: Path, dtype: str) -> None:
        exact, served = self._compared(self._exact, self._precision), Evaluator(self._held_out)
        as_served = Precision(DTYPES[dtype], DTYPES[dtype])
        exported = find_model(self._settings.model_copy(update={"path": str(out), "revision": None}))
        if self._start.rewards:
            exported, _ = as_reward_model(exported, self._held_out.tokenizer)
        with loaded_engine(self._spec(exported, as_served)) as engine:
            served.score(engine)
        del engine
        result = gain_left(exact, self._compared(served, as_served), dtype)
        write_atomically(out / RESULT, json.dumps(result, indent=2) + "\n")
        if loses_much(result):
            fix = "To keep all of it, export with --dtype fp32, and have the server load it in fp32."
            log.warning(f"{gain_line(result)} {fix}")
        else:
            log.info(gain_line(result))

    def _compared(self, evaluator: Evaluator, precision: Precision) -> Comparison:
        """The start is rounded as the tuned model is, so that an update which vanishes shows no gain at all."""
        with loaded_engine(self._spec(self._start, precision, self._quantize)) as engine:
            score_start(evaluator, engine, self._start.fingerprint, self._cache)
        return evaluator.compare(self._history.traits)

    def _spec(self, source: ModelSource, precision: Precision, quantize: Any = None) -> EngineSpec:
        source = replace(source, processor=self._start.processor)
        return replace(engine_spec(self._config, source), lora=LoraConfig(quantize=quantize), precision=precision)

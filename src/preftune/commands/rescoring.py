"""What `export --dtype` adds: the held-out data scored as in the run, and again from the exported files."""

from __future__ import annotations

import json
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from preftune.commands.arguments import InMemory
from preftune.commands.checks import find_checks
from preftune.commands.evaluate.inputs import find_held_out, starting_model
from preftune.commands.evaluate.session import cache_for
from preftune.commands.export_guard import refuse
from preftune.commands.gguf.models import converted, served
from preftune.commands.gguf.programs import Converter
from preftune.commands.sampling import plain_sampler
from preftune.commands.setup import engine_spec, loaded_engine, with_pictures
from preftune.config import Config
from preftune.core.console import log
from preftune.core.errors import InputError
from preftune.core.paths import write_atomically
from preftune.core.run_folder import RunFolder
from preftune.core.types import Needs
from preftune.evaluation.comparison import Comparison, Scored
from preftune.evaluation.evaluator import start_logps
from preftune.evaluation.gain import gain_left, gain_line, loses_much
from preftune.evaluation.harm import check_line
from preftune.evaluation.history import EVALUATION, History, stored
from preftune.evaluation.judged import examples_of
from preftune.evaluation.subject import Subject, TokenLogps, over_batches, token_logps
from preftune.models.config import LoraConfig
from preftune.models.precision import DTYPES, Precision
from preftune.models.reward_head import as_reward_model
from preftune.models.source import ModelSource, find_model, load_tokenizer
from preftune.objectives.traits import Traits
from preftune.sampling.sampler import Weights
from preftune.scoring.engine import EngineSpec
from preftune.scoring.reference import PrecomputedReference

RESULT = "rescoring.json"
_BATCH_SIZE = 32


class Rescoring:
    """Call `score_exact` with the tuned model in fp32, let go of that model, and call `finish` or `finish_gguf`."""

    def __init__(self, folder: RunFolder, asked: Config, config: Config, rows: Any) -> None:
        """Finds the starting model and the data, and loads no weights. It runs no code that the run names."""
        self._history, self._config, self._cache = History.read(folder), config, cache_for(asked, config)
        plain = {"compile": False, "recompute": False, "tokenizer": str(folder.base_files / "tokenizer")}
        self._settings = config.model.model_copy(update=plain)
        try:
            self._start = starting_model(self._history, self._settings)
        except InputError:
            raise InputError(
                "The model that the run started from is gone or has changed. Name it as --model."
            ) from None
        self._tokenizer, self._traits = load_tokenizer(self._start), self._history.traits
        judged = stored(folder, EVALUATION).get("judged_pairs")
        if (judged is not None or self._history.record.get("online")) and not (asked.data.path or rows is not None):
            if not judged:
                raise InputError("The run kept no held-out answers that its judge told apart. Pass --data with pairs.")
            examples, self._traits = examples_of(judged), Traits()
            self._batches = [examples[at : at + _BATCH_SIZE] for at in range(0, len(examples), _BATCH_SIZE)]
        else:
            without_code = config.model_copy(update={"env": asked.env})
            held_out, seen = find_held_out(
                asked, without_code, self._history, [self._start], self._tokenizer, rows, no_judge="Give it pairs."
            )
            self._start = with_pictures(self._start, config.data, self._tokenizer, held_out.corpus)
            self._batches = held_out.batches
            if seen:
                log.warning(f"{seen:,} of the prompts to score were also trained on, which inflates the gain.")
        self._examples = [example for batch in self._batches for example in batch]
        self._exact: TokenLogps = []
        self._precision = Precision()
        self._quantize: str | None = None  # of the base that an adapter was merged into

    def score_exact(self, model: Any, merged: bool) -> None:
        """As the verdict did. In 16 bits, a merged adapter would be rounded away, which it was not in the run."""
        compute = torch.float32 if merged else getattr(torch, self._history.record["precision"])
        self._precision, self._quantize = Precision(compute), self._config.lora.quantize if merged else None
        self._exact = self._tuned_logps(find_model(self._settings, model), self._precision)

    def finish(self, out: Path, dtype: str) -> None:
        """The start is rounded as the tuned model is, so that an update which vanishes shows no gain at all."""
        as_served = Precision(DTYPES[dtype], DTYPES[dtype])
        exported = find_model(self._settings.model_copy(update={"path": str(out), "revision": None}))
        if self._start.rewards:
            exported, _ = as_reward_model(exported, self._tokenizer)
        after = self._tuned_logps(exported, as_served)
        fix = "To keep all of it, export with --dtype fp32, and have the server load it in fp32."
        self._conclude(out, dtype, self._compared(self._start_logps(as_served), after), fix, {})

    def finish_gguf(self, file: Path, kind: str, converter: Converter, force: bool) -> None:
        """Both are run by llama.cpp, in the same type."""
        skills_alone = self._config.model_copy(update={"eval": self._config.eval.model_copy(update={"checks": {}})})
        checks = find_checks(skills_alone, InMemory(), self._start, self._tokenizer)
        with (
            converted(converter, self._start, self._tokenizer, kind, self._quantize, file.parent) as start,
            served(start, self._start, self._examples) as keys,
        ):
            before = over_batches(self._batches, (model := self._subject(keys)).logps, "scoring the starting model")
            checks.measure_start(model)
        with served(file, self._start, self._examples) as keys:
            after = over_batches(self._batches, (model := self._subject(keys)).logps, "scoring the tuned model")
            results = checks.compare(model)
        fix = "To keep more, export with a wider type, such as q8_0 or gguf-bf16."
        self._conclude(file.parent, kind, self._compared(before, after), fix, results)
        for name, check in results.items():
            if check["harmed"]:
                refuse(f"In {kind}, there is a clear loss. {check_line(name, check)} {fix}", force)
            else:
                log.info(check_line(name, check))

    def _conclude(self, out: Path, dtype: str, as_served: Comparison, fix: str, checks: dict[str, Any]) -> None:
        result = gain_left(self._compared(self._start_logps(self._precision), self._exact), as_served, dtype)
        write_atomically(out / RESULT, json.dumps(result | ({"checks": checks} if checks else {}), indent=2) + "\n")
        if loses_much(result):
            log.warning(f"{gain_line(result)} {fix}")
        else:
            log.info(gain_line(result))

    def _subject(self, keys: dict[str, Any]) -> Subject:
        return Subject(plain_sampler(self._config, self._start, self._tokenizer, **keys), Weights(None))

    def _compared(self, before: TokenLogps, after: TokenLogps) -> Comparison:
        return Comparison([Scored(*row) for row in zip(self._examples, before, after, strict=True)], self._traits)

    def _tuned_logps(self, source: ModelSource, precision: Precision) -> TokenLogps:
        with loaded_engine(self._spec(source, precision)) as engine:
            return over_batches(self._batches, partial(token_logps, engine), "scoring the tuned model")

    def _start_logps(self, precision: Precision) -> TokenLogps:
        with (
            loaded_engine(self._spec(self._start, precision, self._quantize)) as engine,
            closing(PrecomputedReference(engine, Needs(), self._start.fingerprint, self._cache)) as cached,
        ):
            return over_batches(self._batches, partial(start_logps, engine, cached), "scoring the starting model")

    def _spec(self, source: ModelSource, precision: Precision, quantize: Any = None) -> EngineSpec:
        source = replace(source, processor=self._start.processor)
        return replace(engine_spec(self._config, source), lora=LoraConfig(quantize=quantize), precision=precision)

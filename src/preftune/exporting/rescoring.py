"""What `export --dtype` adds: the held-out data scored as in the run, and again from the exported files."""

from __future__ import annotations

import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from preftune.config import Config
from preftune.core.console import log
from preftune.core.errors import InputError
from preftune.core.paths import write_atomically
from preftune.core.types import Example
from preftune.evaluation.checks.suite import Checks
from preftune.evaluation.compare import Assessment, Evaluator, compare
from preftune.evaluation.comparison import Comparison, Scored
from preftune.evaluation.gain import gain_left, gain_line, loses_much
from preftune.evaluation.harm import check_line
from preftune.evaluation.judged import examples_of
from preftune.evaluation.settings import Sampling, Settings
from preftune.evaluation.stored_run import StoredRun
from preftune.evaluation.subject import StartCache, Subject, TokenLogps
from preftune.folders.export_guard import refuse
from preftune.gguf.models import converted
from preftune.gguf.programs import FLOATS, Converter
from preftune.models.config import LoraConfig
from preftune.models.precision import DTYPES, Precision
from preftune.models.reward_head import as_reward_model
from preftune.models.source import ModelSource, find_model, load_tokenizer
from preftune.objectives.traits import Traits
from preftune.saved_eval.inputs import find_held_out, starting_model
from preftune.saved_eval.local import cache_for
from preftune.saved_eval.served import served_subjects
from preftune.setup.arguments import InMemory
from preftune.setup.checks import find_checks
from preftune.setup.comparing import OneAtATime
from preftune.setup.policy import engine_spec, with_images
from preftune.setup.sampling import plain_sampler

RESULT = "rescoring.json"
_BATCH_SIZE = 32


@dataclass
class _GainLeft(Evaluator):
    """Scores the examples with the exported weights, and compares their gain with that of the exact weights."""

    batches: list[list[Example]]
    exact: list[TokenLogps]  # the start's, and the tuned model's
    dtype: str
    _served: list[TokenLogps] = field(default_factory=list)

    def measure_start(self, start: Subject, settings: Settings) -> None:
        self._served = [start.held_out_logps(self.batches, "scoring the starting model")]

    def measure_tuned(self, start: Subject, tuned: Subject, settings: Settings) -> None:
        self._served.append(tuned.held_out_logps(self.batches, "scoring the tuned model"))

    def assess(self, settings: Settings) -> Assessment:
        examples = [example for batch in self.batches for example in batch]
        exact, served = (
            Comparison([Scored(*row) for row in zip(examples, *sides, strict=True)], settings.traits)
            for sides in (self.exact, self._served)
        )
        return Assessment(evidence={"gain": gain_left(exact, served, self.dtype)})


class Rescoring:
    """Measures how much of a run's gain is left in the exported precision.

    Call `score_exact` with the tuned model in fp32, let go of that model, and call `finish` or `finish_gguf`.
    """

    def __init__(self, run: StoredRun, asked: Config, config: Config, rows: Any) -> None:
        """Read the starting model and the data, but load no weights. It runs no code that the run names."""
        self._history, self._config, self._cache = run.history, config, cache_for(asked, config)
        plain = {"compile": False, "recompute": False, "tokenizer": str(run.folder.base_files / "tokenizer")}
        self._settings = config.model.model_copy(update=plain)
        try:
            self._start = starting_model(self._history, self._settings)
        except InputError:
            raise InputError(
                "The model that the run started from is gone or has changed. Name it as --model."
            ) from None
        self._tokenizer, self._traits = load_tokenizer(self._start), self._history.traits
        judged = run.evaluation.evidence.get("judged_pairs")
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
            self._start = with_images(self._start, config.data, self._tokenizer, held_out.corpus)
            self._batches = held_out.batches
            if seen:
                log.warning(f"{seen:,} of the prompts to score were also trained on, which inflates the gain.")
        self._examples = [example for batch in self._batches for example in batch]
        self._exact: TokenLogps = []
        self._precision = Precision()
        self._quantize: str | None = None  # of the base that an adapter was merged into

    def score_exact(self, model: Any, merged: bool) -> None:
        """Score the exact weights as the verdict did.

        In 16 bits, a merged adapter would be rounded away, which it was not in the run.
        """
        compute = torch.float32 if merged else getattr(torch, self._history.record["precision"])
        self._precision, self._quantize = Precision(compute), self._config.lora.quantize if merged else None
        with OneAtATime() as memory:
            tuned = self._subject(memory, find_model(self._settings, model), self._precision)
            self._exact = tuned.held_out_logps(self._batches, "scoring the tuned model")

    def finish(self, out: Path, dtype: str) -> None:
        """Score the exported folder, and write what is left of the gain.

        The start is rounded as the tuned model is, so that an update which vanishes shows no gain at all.
        """
        as_served = Precision(DTYPES[dtype], DTYPES[dtype])
        exported = find_model(self._settings.model_copy(update={"path": str(out), "revision": None}))
        if self._start.rewards:
            exported, _ = as_reward_model(exported, self._tokenizer)
        fix = "To keep all of it, export with --dtype fp32, and have the server load it in fp32."
        data = self._data(dtype)
        with OneAtATime() as memory:
            sides = self._subject(memory, self._start, as_served), self._subject(memory, exported, as_served)
            self._conclude(out, *sides, data, Checks(), fix)

    def finish_gguf(self, file: Path, kind: str, converter: Converter, force: bool) -> None:
        """Score the exported GGUF file, and write what is left of the gain. llama.cpp runs both sides in one type."""
        skills_alone = self._config.model_copy(update={"eval": self._config.eval.model_copy(update={"checks": {}})})
        checks, data = find_checks(skills_alone, InMemory(), self._start, self._tokenizer), self._data(kind)
        fix = wider_type_advice(kind)
        log.info(f"Converting the starting model too, to compare both in {kind}.")
        with (
            converted(converter, self._start, self._tokenizer, kind, self._quantize, file.parent) as start,
            served_subjects([start, file], self._config, self._start, self._tokenizer, self._examples) as sides,
        ):
            results = self._conclude(file.parent, *sides, data, checks, fix)
        for name, check in results.items():
            if check["harmed"]:
                cause = f"If the run's own verdict has no such loss, it comes from the type. {fix}"
                refuse(f"In {kind}, there is a clear loss. {check_line(name, check)} {cause}", force)
            elif check.get("unsettled"):
                log.warning(f"In {kind}, a loss could not be ruled out. {check_line(name, check)}")
            else:
                log.info(check_line(name, check))

    def _data(self, dtype: str) -> _GainLeft:
        with OneAtATime() as memory:
            start = self._subject(memory, self._start, self._precision)
            before = start.held_out_logps(self._batches, "scoring the starting model")
        return _GainLeft(self._batches, [before, self._exact], dtype)

    def _conclude(
        self, out: Path, start: Subject, tuned: Subject, data: _GainLeft, checks: Checks, fix: str
    ) -> dict[str, Any]:
        """Compare the two, write and say what is left of the gain, and return the checks' results."""
        evaluation = compare(start, tuned, data, checks, Settings(Sampling(max_tokens=0), self._traits))
        result, results = evaluation.evidence["gain"], dict(evaluation.verdict.checks)
        write_atomically(out / RESULT, json.dumps(result | ({"checks": results} if results else {}), indent=2) + "\n")
        if loses_much(result):
            log.warning(f"{gain_line(result)} {fix}")
        else:
            log.info(gain_line(result))
        return results

    def _subject(self, memory: OneAtATime, source: ModelSource, precision: Precision) -> Subject:
        is_start, sampler = source is self._start, plain_sampler(self._config, self._start, self._tokenizer)
        lora = LoraConfig.model_validate({"quantize": self._quantize if is_start else None})
        spec = engine_spec(self._config, replace(source, processor=self._start.processor))
        spec = replace(spec, lora=lora, precision=precision)
        cache = StartCache(source.fingerprint, spec, None, self._cache) if is_start else None
        return Subject(lambda: sampler, memory.weights(is_start, spec), cache=cache)


def wider_type_advice(kind: str) -> str:
    """Return a sentence that names GGUF types with more bits than `kind`."""
    if kind == "f32":
        return "No type is wider than f32."
    wider = "gguf-f32" if kind in FLOATS else "gguf-bf16" if kind == "q8_0" else "q8_0 or gguf-bf16"
    return f"To keep more, export with a wider type, such as {wider}."

"""What rounds start from, and each round's prompts and settings: all checked before any weights load."""

from __future__ import annotations

import json
import logging
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from preftune import data
from preftune.commands.arguments import InMemory
from preftune.commands.sample.inputs import find_prompts
from preftune.commands.setup import find_policy
from preftune.commands.train.fitting import fit
from preftune.commands.train.identity import differences
from preftune.commands.train.inputs import read_inputs
from preftune.config import Config
from preftune.core.console import log
from preftune.core.errors import InputError
from preftune.core.rounds_folder import RoundsFolder
from preftune.core.run_folder import SAMPLES
from preftune.data import DataConfig
from preftune.data.prompts import Prompts
from preftune.evaluation.verdict import FEWEST_PROMPTS
from preftune.models.config import LoraConfig
from preftune.models.source import ModelSource
from preftune.objectives import build_objective
from preftune.sampling.config import CLIENT_KEYS, JudgeConfig, RoundsConfig, SampleConfig
from preftune.sampling.judges import Judge
from preftune.sampling.judges.finding import find_judge
from preftune.training.config import EvalConfig
from preftune.training.trackers import check_trackers

_HOLDOUT, _MOST_HELD_OUT = 0.2, 500
_FINGERPRINTED = {"model": "the model", "prompts": "the prompts", "held_out": "the held-out prompts"}


@dataclass
class Plan:
    config: Config
    objects: InMemory
    folder: RoundsFolder
    start: ModelSource
    tokenizer: Any
    judge: Judge
    prompts: Prompts
    held_out: Prompts

    @property
    def prompts_a_round(self) -> int:
        settings = self.config.rounds
        return settings.prompts or -(-len(self.prompts) // settings.count)

    def prompts_of(self, number: int) -> Prompts:
        """The next in a shuffled order. With `rounds.prompts`, it starts over when it runs out."""
        size, corpus = self.prompts_a_round, self.prompts.corpus
        order = data.epoch_order(corpus, "examples", self.config.train.seed, 0)
        if self.config.rounds.prompts is None:
            return self.prompts.within(corpus.select(np.array_split(order, self.config.rounds.count)[number - 1]))
        return self.prompts.within(corpus.select(order.take(range((number - 1) * size, number * size), mode="wrap")))

    def run_config(self, number: int) -> Config:
        """A round's ordinary run. Every scored prompt is trained on, since the held-out ones were never sampled."""
        config, run = self.config, self.folder.run(number)
        model, lora, reference = config.model, config.lora, config.reference
        start = str(self.folder.start) if self.start.loaded is not None else model.path
        if number == 1:
            model = model.model_copy(update={"path": start})
        else:
            own = {"path": str(self.folder.run(number - 1).model), "revision": None, "tokenizer": None}
            model, lora = model.model_copy(update=own), LoraConfig(quantize=lora.quantize)  # the same adapter goes on
            if config.rounds.reference == "start":
                # The folder of its files, since a reference has no revision of its own.
                pinned = config.model.revision and (self.start.adapter_files or self.start.weight_files)[0].parent
                reference = reference.model_copy(update={"path": str(pinned or start)})
        return config.model_copy(
            update={"out": str(run.path), "model": model, "lora": lora, "reference": reference}
            # An answer that filled the context may come back from text a token longer.
            | {"data": DataConfig(path=str(run.path / SAMPLES), template=config.data.template, overlong="drop")}
            | {"eval": EvalConfig(holdout=0, stop=config.eval.stop)}
            | {"sample": SampleConfig(), "judge": JudgeConfig(), "rounds": RoundsConfig()}
        )

    @property
    def identity(self) -> dict[str, Any]:
        """What must stay as it is for the rounds to belong together."""
        config = self.config
        fingerprints = self.start.fingerprint, self.prompts.corpus.fingerprint, self.held_out.corpus.fingerprint
        settings = {
            "sample": config.sample.model_dump(exclude={"server", *CLIENT_KEYS}),
            "judge": config.judge.model_dump(exclude={"server", "max_tokens", *CLIENT_KEYS}),
            "rounds": config.rounds.model_dump(exclude={"count"} if config.rounds.prompts else set()),
            "objective": build_objective(config.objective).spec(),
            "lora": config.lora.model_dump(),
            "train": config.train.model_dump(include={"seed"}),
        }
        return dict(
            json.loads(json.dumps(dict(zip(_FINGERPRINTED, fingerprints, strict=True)) | {"settings": settings}))
        )


def plan_rounds(config: Config, objects: InMemory, folder: RoundsFolder) -> Plan:
    config = config.model_copy(deep=False)
    check_trackers(config.log.trackers)
    spec, tokenizer = find_policy(config, objects, 1)
    judge = find_judge(config.judge, objects.judge, spec.device)
    assert judge is not None
    prompts = find_prompts(config, spec.source, tokenizer, "prompts", rows=objects.rows)
    prompts, held_out = _split(config, objects, spec.source, tokenizer, prompts)
    if (config.rounds.prompts or config.rounds.count) > len(prompts):
        key = "rounds.prompts" if config.rounds.prompts else "rounds.count"
        raise InputError(f"{key} is more than the {len(prompts):,} prompts to train on. Lower it, or add prompts.")
    plan = Plan(config, objects, folder, spec.source, tokenizer, judge, prompts, held_out)
    _check_same_job(plan)
    judge.try_out(prompts[0])
    _rehearse(plan)
    return plan


def _split(
    config: Config, objects: InMemory, source: ModelSource, tokenizer: Any, prompts: Prompts
) -> tuple[Prompts, Prompts]:
    settings = config.eval
    if settings.data or objects.validation_rows is not None:
        if settings.holdout:
            raise InputError("eval.data and eval.holdout both give held-out prompts: keep one.")
        rows = objects.validation_rows
        held_out = find_prompts(config, source, tokenizer, "held-out prompts", settings.data or [], rows)
        if (shared := np.isin(prompts.corpus.prompt_keys, held_out.corpus.prompt_keys)).any():
            log.warning(f"{shared.sum():,} prompts are also in eval.data, so they are not trained on.")
            prompts = prompts.within(prompts.corpus.select(~shared))
    elif settings.holdout == 0 or len(prompts) < 2:
        raise InputError("Rounds are compared on held-out prompts. Set eval.holdout above 0, or eval.data.")
    else:
        enough = min(FEWEST_PROMPTS / len(prompts), 0.5)
        share = settings.holdout or max(min(_HOLDOUT, _MOST_HELD_OUT / len(prompts)), enough)
        prompts, held_out = map(
            prompts.within, data.split_holdout(prompts.corpus, share, settings.holdout_seed(config.train))
        )
        log.info(f"Holding out {len(held_out):,} prompts to compare the rounds on (eval.holdout).")
    if len(held_out) < FEWEST_PROMPTS:
        log.warning(
            f"There will be no verdict: it takes {FEWEST_PROMPTS} held-out prompts, and there are {len(held_out)}. "
            "Add prompts, or raise eval.holdout."
        )
    return prompts, held_out


def _check_same_job(plan: Plan) -> None:
    """Until the first round has its samples, nothing rests on the settings, and any may change."""
    recorded, now = plan.folder.record().get("identity"), plan.identity
    if not recorded or not (plan.folder.run(1).path / SAMPLES).exists():
        return
    changes = [f"{what} changed" for key, what in _FINGERPRINTED.items() if recorded.get(key) != now[key]]
    if changes := changes + list(differences(recorded.get("settings"), now["settings"])):
        raise InputError(
            f"Cannot resume {plan.folder.path}: {'; '.join(changes)}. Restore what it was started with, or start "
            "again with another --out."
        )


def _rehearse(plan: Plan) -> None:
    """Read the first run's inputs with made-up answers, so that what training would refuse is refused now."""
    longest = plan.prompts.corpus[int(plan.prompts.corpus.sizes.argmax())]
    answers = [{"token_ids": [n % plan.start.vocab_size], "reward": n} for n in range(plan.config.sample.count)]
    rows = [{"prompt_ids": longest.prompt.tolist(), "answers": answers}]
    config = plan.run_config(1).model_copy(update={"model": plan.config.model})
    objects = replace(plan.objects, rows=rows, validation_rows=None)
    level = log.level
    log.setLevel(logging.ERROR)  # each run says it all again
    try:
        fit(read_inputs(config, objects, build_objective(config.objective), 1), None)
    finally:
        log.setLevel(level)

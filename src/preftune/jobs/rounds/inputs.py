"""What rounds start from, and each round's prompts and settings: all checked before any weights load."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from preftune import data
from preftune.config import Config
from preftune.core import world
from preftune.core.errors import InputError
from preftune.core.job_folders import RoundsFolder
from preftune.core.key_usage import Command
from preftune.core.run_folder import SAMPLES
from preftune.data.prompts import Prompts
from preftune.jobs.inputs import Job, as_begun
from preftune.models.config import LoraConfig
from preftune.sampling.judges.consistency import check_same_judges
from preftune.sampling.judges.finding import find_judges
from preftune.sampling.judges.rewards import Judges
from preftune.sampling.sampler import Request
from preftune.setup.arguments import InMemory
from preftune.setup.policy import find_policy, with_images
from preftune.setup.sampling import check_can_sample, split_prompts, with_token_budget
from preftune.training.trackers import check_trackers


@dataclass
class Rounds(Job):
    """A job of rounds, with its judge. Rounds are numbered from 1."""

    command = Command.ROUNDS
    folder: RoundsFolder
    judge: Judges

    def prompts_of(self, number: int) -> Prompts:
        """Return a round's prompts, in a shuffled order. With `rounds.prompts`, that starts over when it runs out."""
        size, corpus = self.config.rounds.prompts, self.prompts.corpus
        order = data.epoch_order(corpus, "examples", self.config.train.seed, 0)
        if size is None:
            return self.prompts.within(corpus.select(np.array_split(order, self.config.rounds.count)[number - 1]))
        return self.prompts.within(corpus.select(order.take(range((number - 1) * size, number * size), mode="wrap")))

    def requests_for(self, number: int) -> list[Request]:
        """Return what to sample for a round: nothing if it has its answers already, or lies after the last."""
        if number > self.config.rounds.count or world.on_main((self.folder.run(number).path / SAMPLES).exists):
            return []
        # New numbers each round, so that a prompt that comes again gets new random streams.
        count = self.config.sample.count
        return [Request(prompt, range((number - 1) * count, number * count)) for prompt in self.prompts_of(number)]

    def run_config(self, number: int) -> Config:
        """Return the config of a round's run, which goes on from the round before."""
        run = self.folder.run(number)
        config = self.config_of(run, run.path / SAMPLES)
        if number > 1:
            own = {"path": str(self.folder.run(number - 1).model_to_continue), "revision": None, "tokenizer": None}
            config = config.with_values(model=own, lora=LoraConfig(quantize=config.lora.quantize))  # the same adapter
            # The folder of its files, since neither key has a revision of its own.
            pinned = self.config.model.revision and (self.start.adapter_files or self.start.weight_files)[0].parent
            first = str(pinned or self.start_path)
            if self.config.rounds.reference == "start":
                config = config.with_values(reference={"path": first})
            if config.train.rehearse:  # or each round would keep what the one before had already lost
                config = config.with_values(train={"rehearse_model": config.train.rehearse_model or first})
        return config

    def fixed_settings(self) -> dict[str, Any]:
        """Return the settings that must not change. Rounds of a given size do not depend on how many there are."""
        settings = super().fixed_settings()
        if self.config.rounds.prompts:
            del settings["rounds"]["count"]
        return settings


def read_rounds(config: Config, objects: InMemory, folder: RoundsFolder) -> Rounds:
    """Read and check the model, the judge and the prompts, and plan the first round."""
    config = as_begun(config, folder)
    check_trackers(config.log.trackers)
    spec, tokenizer = find_policy(config, objects, world.size())
    check_can_sample(config, world.size())
    judge = find_judges(config.judge, objects.judge, spec.device)
    assert judge is not None
    config, prompts, held_out = split_prompts(config.with_values(lora=spec.lora), objects, spec.source, tokenizer)
    if (config.rounds.prompts or config.rounds.count) > len(prompts):
        key = "rounds.prompts" if config.rounds.prompts else "rounds.count"
        raise InputError(f"{key} is more than the {len(prompts):,} prompts to train on. Lower it, or add prompts.")
    stored = folder.record().get("identity", {}).get("settings", {}).get("sample", {}).get("max_tokens")
    config = config.with_values(sample=with_token_budget(config, spec.source, tokenizer, prompts, stored))
    start = with_images(spec.source, config.data, tokenizer, prompts.corpus, held_out.corpus)
    job = Rounds(config, objects, folder, start, tokenizer, prompts, held_out, judge)
    job.check_unchanged()
    judge.try_out(prompts, config.sample.count)
    if world.on_main(folder.first_rows.exists):
        check_same_judges(judge, prompts, folder.path)
    job.plan_with(job.run_config(1), _made_up_row(job))
    return job


def _made_up_row(job: Rounds) -> dict[str, Any]:
    corpus, numbers = job.prompts.corpus, range(job.config.sample.count)
    by_size = (job.prompts[int(row)] for row in np.argsort(-corpus.sizes))
    longest = next(prompt for prompt in by_size if prompt.example.images or not corpus.has_images)
    if corpus.has_images:  # token ids cannot hold them
        return longest.form | {"answers": [{"text": "a " * n + "a", "reward": n} for n in numbers]}
    budget = min(job.config.sample.max_tokens, (job.start.context or 2**31) - len(longest.example.prompt))
    answers = [{"token_ids": [n % job.start.vocab_size] * budget, "reward": n} for n in numbers]
    return {"prompt_ids": longest.example.prompt.tolist(), "answers": answers}

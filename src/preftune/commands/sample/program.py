"""Sample, judge and write the file. Until it is written, a journal beside it holds all that is finished."""

from __future__ import annotations

from contextlib import closing
from functools import partial
from pathlib import Path

from preftune.config import Config
from preftune.core import world
from preftune.core.console import log
from preftune.core.errors import InputError, RunError
from preftune.core.new_output import followed, place_new_file
from preftune.models.device import choose_device
from preftune.models.source import find_model, load_tokenizer
from preftune.parallel.job import process_group
from preftune.sampling.counts import nothing_left
from preftune.sampling.cut_off import CutOffWarning
from preftune.sampling.episodes.pool import closing_environments
from preftune.sampling.journal import Journal
from preftune.sampling.judges.finding import find_judges
from preftune.sampling.judges.rewards import Group
from preftune.sampling.rows import Row, judge_groups, scored_rows, unscored_rows, write_rows
from preftune.sampling.sampler import Request, Weights
from preftune.setup.arguments import InMemory
from preftune.setup.policy import with_images
from preftune.setup.sampling import find_environment, find_prompts, find_sampler, saved_weights, with_token_budget


def run_sampling(config: Config, objects: InMemory, out: Path) -> None:
    """Sample, judge and write the answers.

    Under torchrun, each process holds the whole model, and samples and judges its share.
    """
    with process_group(choose_device(config.model.device)), closing_environments():
        _sample(config, objects, out)


def _sample(config: Config, objects: InMemory, out: Path) -> None:
    settings, source, tokenizer = config.sample, None, objects.tokenizer
    if config.model.path or objects.model is not None:
        source = find_model(config.model, objects.model, processor=objects.processor)
        tokenizer = load_tokenizer(source) if tokenizer is None else tokenizer
    environment = find_environment(config, objects, source, tokenizer)
    judge = find_judges(config.judge, objects.judge, choose_device(config.model.device), environment)
    prompts = find_prompts(config, source, tokenizer, "prompts", rows=objects.rows)
    if judge is not None:
        judge.try_out(prompts, settings.count)
    source = source and with_images(source, config.data, tokenizer, prompts.corpus)
    config = config.model_copy(update={"sample": with_token_budget(config, source, tokenizer, prompts)})
    log_file = followed(out).with_name(f"{out.name}.vllm.log")
    sampler = find_sampler(config, source, tokenizer, prompts.corpus, environment=environment, log_file=log_file)
    sampler.try_out(prompts)
    weights = Weights(str(settings.server_model or config.model.path))
    if source is not None and not settings.server:
        weights = saved_weights(config, source)

    kept = followed(out).with_name(f"{out.name}.partial")
    with Journal(kept) as journal, closing(sampler):
        try:
            requests = [Request(prompt, range(settings.count)) for prompt in prompts]
            answers = sampler.answers(weights, requests, journal, cut_off=CutOffWarning(config.sample.max_tokens))
            sampler.close()  # a server that never sleeps holds the memory that a reward model needs
            groups = list(map(Group, prompts, answers))
            if judge is None:
                rows = unscored_rows(groups)
            else:
                rows, counts = scored_rows(*judge_groups(judge, groups, journal), settings.count)
                if not rows:
                    raise RunError(nothing_left(counts))
            world.on_main(partial(_write, rows, kept.with_suffix(".whole"), out))
        except (InputError, RunError, KeyboardInterrupt):
            if journal.entries or world.size() > 1:  # another process may have some
                log.info(f"All that was finished is in {kept}. The same command goes on from there.")
            else:
                journal.discard()
            raise
        journal.discard()


def _write(rows: list[Row], draft: Path, out: Path) -> None:
    write_rows(draft, rows)
    if not place_new_file(draft, followed(out)):
        draft.unlink()
        raise InputError(f"{out} has appeared meanwhile. Move it, and repeat the command.")

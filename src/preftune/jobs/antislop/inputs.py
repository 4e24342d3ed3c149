"""The user's patterns, baseline and prompts, all checked before any weights load."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from preftune.config import Config
from preftune.core.console import log
from preftune.core.errors import InputError
from preftune.core.job_folders import AntislopFolder
from preftune.core.key_usage import Command
from preftune.data.io.lines import text_lines
from preftune.jobs.inputs import Job, as_begun
from preftune.objectives.traits import Traits
from preftune.sampling.antislop.config import AntislopConfig
from preftune.sampling.antislop.patterns import Pattern, compiled
from preftune.sampling.antislop.profile import Baseline, frequency_baseline, text_baseline
from preftune.sampling.antislop.words import Language, units_of, words_of
from preftune.sampling.journal import key_of
from preftune.setup.arguments import InMemory
from preftune.setup.policy import find_policy
from preftune.setup.sampling import split_prompts
from preftune.training.trackers import check_trackers

_FEWEST_BASELINE_WORDS = 1000
# For full and LoRA tuning at 7B. A row moves one token, where a pair moves a whole answer.
_RATES = Traits(default_lrs=(2e-6, 2e-5))


@dataclass
class Antislop(Job):
    """An antislop job, with the user's patterns and the baseline to profile against."""

    command = Command.ANTISLOP
    folder: AntislopFolder
    language: Language
    given: list[Pattern]
    baseline: Baseline

    def run_config(self) -> Config:
        """Return the config of the job's run, with a default learning rate for final-token rows."""
        config = self.config_of(self.folder.run, self.folder.first_rows)
        width = getattr(self.start.config.get_text_config(), "hidden_size", 0)
        if config.optim.lr is None and width:
            rate = _RATES.default_lr(width, lora=self.start.trains_adapter(config.lora))
            config = config.with_values(optim={"lr": rate})
        return config

    def fixed_settings(self) -> dict[str, Any]:
        """Return the settings that must not change. Files count by what they hold, so they may move."""
        settings = super().fixed_settings()
        listed = {
            key: key_of([one.text for one in self.given if one.kind == kind])[:8]
            for key, kind in (("phrases", "phrase"), ("regexes", "regex"))
        }
        return settings | {"antislop": settings["antislop"] | listed | {"baseline": self.baseline.digest}}


def read_antislop(config: Config, objects: InMemory, folder: AntislopFolder) -> Antislop:
    """Read and check the patterns, the baseline, the model and the prompts, and plan the run."""
    config, settings = as_begun(config, folder), config.antislop
    check_trackers(config.log.trackers)
    given, language = _given_patterns(settings, config.data.encoding), Language(settings.language)
    if settings.find and not settings.baseline and not language.can_be_a_baseline:
        raise InputError(
            f"antislop.language: the word frequencies of {language.code!r} cannot tell what is over-used, since spaces "
            "do not part its words. Give a file of text as antislop.baseline, or set antislop.find=0."
        )
    baseline = _baseline(settings.baseline, config.data.encoding) if settings.baseline else frequency_baseline(language)
    spec, tokenizer = find_policy(config, objects, 1)
    config, prompts, held_out = split_prompts(config.with_values(lora=spec.lora), objects, spec.source, tokenizer)
    if prompts.corpus.has_images or held_out.corpus.has_images:
        raise InputError("The prompts have images, which final-token rows cannot hold. Give antislop text prompts.")
    job = Antislop(config, objects, folder, spec.source, tokenizer, prompts, held_out, language, given, baseline)
    job.check_unchanged()
    longest = prompts.corpus[int(prompts.corpus.sizes.argmax())].prompt.tolist()
    answers = [{"token_ids": [rank], "rank": rank} for rank in (0, 1)]
    job.plan_with(job.run_config(), {"prompt_ids": longest, "answers": answers, "final_token": True})
    return job


def _given_patterns(settings: AntislopConfig, encoding: str | None = None) -> list[Pattern]:
    def distinct(key: str, identity: Callable[[str], object]) -> Iterator[str]:
        found, listed = dict[object, str](), _listed(key, getattr(settings, key), encoding)
        for where, text in listed:
            try:
                if not text.strip():
                    raise ValueError("it is empty. Remove it")
                if text != text.encode(errors="replace").decode():
                    raise ValueError("it is not valid UTF-8. Type it again")
                found.setdefault(identity(text), text)
            except ValueError as error:
                raise InputError(f"{where}: {error}.") from None
        if repeats := len(listed) - len(found):
            log.info(f"antislop.{key}: {repeats:,} repeat an earlier one, and count once.")
        yield from found.values()

    phrases = [Pattern(text.strip()) for text in distinct("phrases", units_of)]
    return phrases + [Pattern(text, "regex") for text in distinct("regexes", lambda text: compiled(text).pattern)]


def _listed(key: str, value: str | list[str], encoding: str | None) -> list[tuple[str, str]]:
    """Return the entries of a list or a file, each as (its name in an error message, its text)."""
    if isinstance(value, list):
        return [(f"antislop.{key}, entry {number}", text) for number, text in enumerate(value, 1)]
    if not os.path.isfile(os.path.expanduser(value)):
        raise InputError(
            f"antislop.{key}: there is no file {value}. Name a text file with one a line, or write a list, as in "
            f"""antislop.{key}="['first', 'second']"."""
        )
    return _lines(f"antislop.{key}", value, encoding)


def _lines(key: str, name: str, encoding: str | None) -> list[tuple[str, str]]:
    with text_lines(path := Path(name).expanduser(), encoding) as rows:
        if rows is None:
            raise InputError(f"{key}: {path} is JSON or binary. Save it as plain text.")
        lines = [(f"{path}, line {number}", _stripped(str(text))) for number, text in rows.items]
    for where, text in lines:
        if text != text.encode(errors="replace").decode():
            raise InputError(f"{where} is not valid UTF-8. Save it as UTF-8, or name its code page in data.encoding.")
    if not lines:
        raise InputError(f"{key}: {path} is empty. Fill it, or remove the setting.")
    return lines


def _stripped(line: str) -> str:
    """Strip the spaces around a line, except a last one that a backslash escapes."""
    text = line.strip()
    is_escaped = (len(text) - len(text.rstrip("\\"))) % 2
    return line.lstrip()[: len(text) + is_escaped]


def _baseline(name: str, encoding: str | None) -> Baseline:
    if not os.path.isfile(os.path.expanduser(name)):
        raise InputError(f"antislop.baseline: there is no file {name}. Name a text file.")
    lines = [text for _, text in _lines("antislop.baseline", name, encoding)]
    if (words := sum(len(words_of(line)) for line in lines)) < _FEWEST_BASELINE_WORDS:
        raise InputError(
            f"antislop.baseline: {name} has {words:,} words, too few to tell what is rare. Give it at least "
            f"{_FEWEST_BASELINE_WORDS:,}, or remove it to use the language's word frequencies."
        )
    return text_baseline(lines)

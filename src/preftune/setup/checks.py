"""The checks that a config names, read and tried before any weights load."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from preftune import data
from preftune.config import Config, load_config
from preftune.core.console import log
from preftune.core.errors import InputError
from preftune.data import Corpus, DataConfig
from preftune.data.io.files import inner_suffix
from preftune.data.io.lines import whole_text
from preftune.data.prompt_rows import holds_prompts_alone
from preftune.data.prompts import Prompt, read_prompts
from preftune.data.tokenization.chat_template import ChatTemplate
from preftune.evaluation.checks import FEWEST_ITEMS, Check, tasks, without_figures
from preftune.evaluation.checks.harness import HarnessCheck
from preftune.evaluation.checks.judged import JudgedCheck
from preftune.evaluation.checks.scored import ScoredCheck, text_examples
from preftune.evaluation.checks.skills import Skills
from preftune.evaluation.checks.suite import Checks
from preftune.folders.lifecycle import quiet
from preftune.models.device import choose_device
from preftune.models.source import ModelSource
from preftune.sampling.episodes.turn_format import TurnFormat
from preftune.sampling.judges.finding import find_judges
from preftune.setup.arguments import InMemory
from preftune.setup.policy import read_for, rendering_keys
from preftune.setup.sampling import stop_tokens
from preftune.training.config import CheckConfig

_PROSE = ".txt", ".md", ".rst"
_SPLIT = "A model split this way cannot generate without sample.server."


def find_checks(
    config: Config,
    objects: InMemory,
    source: ModelSource,
    tokenizer: Any,
    trained: NDArray[np.uint64] | None = None,
    generates: bool = True,
) -> Checks:
    """Build the check of skills and the user's own checks.

    `trained` holds the keys of the training prompts, and `generates` says whether the model can generate here.
    """
    checks = Checks()
    finder = _Finder(config, objects, source, tokenizer, trained)
    if config.eval.skills and not source.rewards:
        found = finder.skills() if generates else f"{_SPLIT} Run `preftune eval` on the result."
        if isinstance(found, str):
            checks.settled["skills"] = without_figures(found)
        else:
            checks.named["skills"] = found
    for name, settings in config.eval.checks.items():
        with _blamed(name):
            checks.named[name] = check = finder.named(name, settings)
            if check.generates and not generates:
                raise InputError(f"{_SPLIT} Set that, or give this check to `preftune eval` afterwards.")
    return checks


@contextmanager
def _blamed(name: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"eval.checks.{name}: {error}") from None


@dataclass
class _Finder:
    config: Config
    objects: InMemory
    source: ModelSource
    tokenizer: Any
    trained: NDArray[np.uint64] | None

    def skills(self) -> Check | str:
        """Return the check of skills, or why it can say nothing."""
        tokenizer, (item, *_) = self.tokenizer, tasks.items("sums", 0)
        if not (data.custom_template(self.config.data) or tokenizer.chat_template):
            return "The model has no chat template, as with a base model."
        if "".join(item.question.split()) not in "".join(tokenizer.decode(tokenizer.encode(item.question)).split()):
            return "The model's tokenizer cannot spell its tasks."
        try:
            self._rendered([item.row])
        except InputError as error:
            return f"Its tasks cannot be put to this model: {error}"
        chat = ChatTemplate(tokenizer, data.custom_template(self.config.data))
        form = TurnFormat(tokenizer, chat, stop_tokens(self.config.data, self.source, tokenizer))
        return Skills(self._rendered, lambda: form.call_format)

    def _rendered(self, rows: list[dict[str, Any]]) -> list[Prompt]:
        settings = DataConfig(template=data.custom_template(self.config.data) or "chat")
        with quiet():
            prompts = list(read_for([self.source], read_prompts, settings, self.tokenizer, rows=rows))
        for tool in rows[0].get("tools", ()):
            if tool["function"]["name"] not in self.tokenizer.decode(prompts[0].example.prompt.tolist()):
                raise InputError("its chat template does not show tools.")
        return prompts

    def named(self, name: str, settings: CheckConfig) -> Check:
        source, path = self.source, settings.data
        is_prose = isinstance(path, str) and inner_suffix(Path(path)) in _PROSE
        if source.rewards and (settings.judge or settings.lm_eval or is_prose):
            raise InputError("a reward model writes no text. Check it on pairs.")
        if settings.lm_eval:
            return HarnessCheck(
                settings.lm_eval, settings.limit, settings.metric, settings.tolerance, self.tokenizer, source.context
            )
        shared = rendering_keys(self.config.data)
        reading = DataConfig(**shared, **settings.model_dump(include={"columns", "encoding", "limit"}), path=path)
        if settings.judge:
            return self._judged(name, settings, reading)
        if is_prose:
            text = whole_text(Path(str(path)).expanduser(), settings.encoding)
            examples = text_examples(text, str(path), self.tokenizer, source.context)[: settings.limit]
            _require_enough(len(examples), "pieces of text")
            return ScoredCheck(examples, self.tokenizer, settings.tolerance, False)
        if holds_prompts_alone(reading):
            raise InputError(f"{path} holds prompts and no answers. Set eval.checks.{name}.judge to score the model's.")
        corpus = read_for([source], data.prepare, reading, self.tokenizer)
        data.announce(corpus, f"check {name}")
        return ScoredCheck(list(self._usable(name, corpus)), self.tokenizer, settings.tolerance, source.rewards)

    def _judged(self, name: str, settings: CheckConfig, reading: DataConfig) -> Check:
        section, passed = load_config(None, {"judge": settings.judge}).judge, self.objects.check_judges.get(name)
        if passed is not None:
            section = section.model_copy(update={"function": None})
        judges = find_judges(section, passed, choose_device(self.config.model.device))
        if judges is None:
            raise InputError("its judge names no function, model or server. Name one.")
        prompts = read_for([self.source], read_prompts, reading, self.tokenizer, name=f"check {name}")
        prompts = prompts.within(self._usable(name, prompts.corpus))
        judges.try_out(prompts)
        temperature = self.config.eval.temperature or 0.0
        is_users_limit = settings.max_tokens != CheckConfig.model_fields["max_tokens"].default
        return JudgedCheck(prompts, judges, settings.max_tokens, temperature, settings.tolerance, is_users_limit)

    def _usable(self, name: str, corpus: Corpus) -> Corpus:
        if corpus.has_images and self.source.processor is None:
            raise InputError("it has images, and the run's own data has none. Check on text alone.")
        if self.trained is not None and (seen := np.isin(corpus.prompt_keys, self.trained)).any():
            log.info(f"Check {name}: {seen.sum():,} of its rows have prompts that are trained on, and are left out.")
            corpus = corpus.select(~seen)
        _require_enough(len(set(corpus.prompt_keys.tolist())), "prompts that are not trained on")
        return corpus


def _require_enough(count: int, what: str) -> None:
    if count < FEWEST_ITEMS:
        raise InputError(f"it has {count} {what}, and it takes {FEWEST_ITEMS} to show a loss. Give it more.")

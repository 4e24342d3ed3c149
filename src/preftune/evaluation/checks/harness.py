"""A task of lm-evaluation-harness as a check. The harness asks, and our own scorer and sampler answer."""

from __future__ import annotations

import importlib.util
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from preftune.core.errors import InputError, Interrupted, RunError, first_line
from preftune.core.types import Answer, Example, prompt_key
from preftune.data.io.values import common_prefix_length
from preftune.data.prompts import Prompt
from preftune.evaluation.checks import FEWEST_ITEMS, FixedCheck, Result, example, paired, worst
from preftune.evaluation.settings import Sampling
from preftune.evaluation.subject import Subject
from preftune.sampling.journal import key_of

_TOLERANCE, _MAX_TOKENS = 0.02, 256


class HarnessCheck(FixedCheck):
    """Runs a task of lm-evaluation-harness. As there by default, its prompts get no chat template."""

    def __init__(
        self,
        task: str,
        limit: int | None,
        metric: str | None,
        tolerance: float | None,
        tokenizer: Any,
        context: int | None,
    ) -> None:
        """Load the task and its data, and try it on made-up answers."""
        if importlib.util.find_spec("lm_eval") is None:
            raise InputError("it needs lm-evaluation-harness. Install it with `pip install 'lm-eval>=0.4.13'`.")
        self._limit, self._tokenizer, self._context = limit, tokenizer, context or 2**31
        self._tolerance = _TOLERANCE if tolerance is None else tolerance
        with _library(InputError, f"lm-evaluation-harness cannot run {task}"):
            self._tasks = _load(task)
            trial = _Answerer(None, tokenizer, self._context)
            outcome = self._evaluate(trial)
        samples = [one for own in outcome["samples"].values() for one in own]
        # Those with a number for each item. A corpus's BLEU or perplexity has none, and so no paired interval.
        usable = [key for key in samples[0]["metrics"] if all(isinstance(one.get(key), Real) for one in samples)]
        if not usable or (metric and metric not in usable):
            raise InputError(
                f"{task} scores each item on: {', '.join(usable) or 'nothing'}. Name another metric or task."
            )
        self._metric = metric or usable[0]
        self._higher = next(iter(outcome["higher_is_better"].values())).get(self._metric) is not False
        if len(self._rows(outcome)) < FEWEST_ITEMS:
            raise InputError(f"it takes {FEWEST_ITEMS} items to show a loss. Raise its limit.")
        self.generates = bool(trial.lengths)
        content = [(one["doc_hash"], one["target_hash"], one["arguments"]) for one in samples]
        configs = [
            {key: value for key, value in own.items() if key in ("metric_list", "filter_list")}
            for own in outcome["configs"].values()
        ]
        self.identity = "lm_eval", version("lm_eval"), self._metric, key_of(content, configs, sorted(trial.lengths))

    def measure(self, model: Subject) -> Any:
        """Run the task on a model, and return each item's prompt, score and answer."""
        with _library(RunError, "lm-evaluation-harness failed"):
            return self._rows(self._evaluate(_Answerer(model, self._tokenizer, self._context)))

    def compare(self, before: Any, after: Any) -> Result:
        """Compare the two models' scores, and list the items that fell most."""
        was, now = (np.array([score for _, score, _ in side]) for side in (before, after))
        indices = worst(now - was if self._higher else was - now)
        shown = [example(before[at][0], before[at][2], after[at][2]) for at in indices]
        return paired(was, now, self._tolerance, self._metric, self._higher) | {"examples": shown}

    def _evaluate(self, answerer: _Answerer) -> dict[str, Any]:
        from lm_eval.api.model import LM
        from lm_eval.evaluator import evaluate

        methods = ("loglikelihood", "loglikelihood_rolling", "generate_until")
        model = type("Preftune", (LM,), {name: staticmethod(getattr(answerer, name)) for name in methods})()
        for task in self._tasks["tasks"].values():
            task.set_fewshot_seed(0)  # both models get the same examples
        return dict(evaluate(model, self._tasks, limit=self._limit, bootstrap_iters=0, log_samples=True))

    def _rows(self, outcome: dict[str, Any]) -> list[list[Any]]:
        """Return each item's prompt, score and answer, under its task's first filter."""
        rows = []
        for samples in outcome["samples"].values():
            for one in (one for one in samples if one["filter"] == samples[0]["filter"]):
                said = one["filtered_resps"][0]
                if not isinstance(said, str):
                    said = one["arguments"][int(np.argmax([logp for logp, _ in one["filtered_resps"]]))][1]
                rows.append([str(one["arguments"][0][0])[-300:], float(one[self._metric]), said])
        return rows


class _Answerer:
    """Serves the harness's three kinds of request from a model or, without one, with made-up answers."""

    def __init__(self, model: Subject | None, tokenizer: Any, context: int) -> None:
        self._model, self._tokenizer, self._context = model, tokenizer, context
        self.lengths: set[int] = set()  # the limits of the answers that were asked for

    def loglikelihood(self, requests: Sequence[Any]) -> list[tuple[float, bool]]:
        groups: dict[tuple[int, ...], list[tuple[int, Answer]]] = {}  # a question's choices share its tokens
        for index, request in enumerate(requests):
            context, continuation = request.args
            lead, whole = (
                self._ids(context.rstrip()),
                self._ids(context + continuation, lead_needed=not context.strip()),
            )
            split = max(min(common_prefix_length(lead, whole), len(whole) - 1), 1)
            groups.setdefault(tuple(whole[:split]), []).append((index, Answer(np.array(whole[split:], np.int32))))
        found = [(0.0, False)] * len(requests)
        examples = [Example(np.array(ids, np.int32), tuple(one for _, one in own)) for ids, own in groups.items()]
        for own, scores in zip(groups.values(), self._model.logps(examples) if self._model else [], strict=False):
            for (index, _), logps in zip(own, scores, strict=True):
                found[index] = float(logps.sum(dtype=np.float64)), False
        return found

    def loglikelihood_rolling(self, requests: Sequence[Any]) -> list[float]:
        raise ValueError("it takes a perplexity over whole documents. Give the text as the check's data instead")

    def generate_until(self, requests: Sequence[Any]) -> list[str]:
        """Answer greedily, each request with its own length and stop texts."""
        from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text

        groups: dict[tuple[int, tuple[str, ...]], dict[int, Prompt]] = {}
        for index, request in enumerate(requests):
            text, given = request.args[:2]
            ids, settings = np.array(self._ids(text), np.int32), normalize_gen_kwargs(given, _MAX_TOKENS)
            key = settings["max_gen_toks"], tuple(filter(None, settings["until"]))
            groups.setdefault(key, {})[index] = Prompt(Example(ids, ()), prompt_key(ids), {"prompt": text}, {})
        self.lengths |= {max_tokens for max_tokens, _ in groups}
        texts = [""] * len(requests)
        if self._model is None:
            return texts
        for (max_tokens, stop), prompts in groups.items():
            answers = self._model.sample(list(prompts.values()), Sampling(max_tokens, stop=stop, continues=True))
            for index, answer in zip(prompts, answers, strict=True):
                texts[index] = postprocess_generated_text(answer.text, list(stop), None)
        return texts

    def _ids(self, text: str, lead_needed: bool = False) -> list[int]:
        ids, tokenizer = list(self._tokenizer.encode(text, verbose=False)), self._tokenizer
        first = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
        if (lead_needed or not ids) and ids[:1] != [first]:
            ids = [first, *ids]
        if len(ids) >= self._context:
            raise ValueError(f"an item has {len(ids):,} tokens, and the model's context holds {self._context:,}")
        return ids


def _load(task: str) -> Any:
    from lm_eval.tasks import TaskManager

    path = Path(task).expanduser()
    is_file = path.suffix in (".yaml", ".yml")
    manager = TaskManager(include_defaults=not is_file)  # indexing all of its tasks takes a while
    if not (path.is_file() if is_file else task in manager.all_tasks):
        raise ValueError("there is no such task. `lm_eval ls tasks` lists them")
    loaded = manager.load([str(path) if is_file else task])
    for own in loaded["tasks"].values():
        if own.get_config("output_type") == "loglikelihood":  # whose accuracy is whether decoding would match
            raise ValueError("only tasks of multiple choice or of generation are taken")
    return loaded


@contextmanager
def _library(failure: type[Exception], what: str) -> Iterator[None]:
    logger = logging.getLogger("lm_eval")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    except (InputError, RunError, Interrupted):
        raise
    except Exception as error:  # a task is code and data of its own, and can fail in any way
        raise failure(f"{what}: {first_line(error).rstrip('.')}.") from error
    finally:
        logger.setLevel(level)

"""Sampling at temperature 1. Each prompt has its own random seed, so equal models give equal answers."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from preftune.core.console import log
from preftune.core.errors import Interrupted, RunError, first_line
from preftune.core.types import Tokens, prompt_key
from preftune.models.architecture import unwrapped
from preftune.scoring.engine import Engine

_MOST_ROWS, _MOST_CACHED_TOKENS = 16, 16384


class GenerationError(RunError):
    """The model's own code failed to generate."""


class _Noise:
    """A logits processor. The argmax of logits plus Gumbel noise is a sample."""

    def __init__(self, seeds: Sequence[int], device: torch.device, must_stop: Callable[[], object]) -> None:
        self._generators = [torch.Generator(device).manual_seed(seed) for seed in seeds]
        self._must_stop = must_stop

    def __call__(self, _: Tensor, logits: Tensor) -> Tensor:
        if reason := self._must_stop():
            raise Interrupted(reason)
        rows = [torch.rand(logits.shape[1], generator=own, device=logits.device) for own in self._generators]
        return logits.float() - torch.stack(rows).log().neg().log()


@torch.no_grad()
def generate(
    engine: Engine,
    prompts: Sequence[Tokens],
    limit: int,
    stops: Collection[int],
    seed: int,
    must_stop: Callable[[], object] = lambda: None,
) -> list[list[int]]:
    """Each prompt's answer, with the token that ended it. It needs the whole model in this process."""
    source, answers = engine.spec.source, {}
    with engine.for_generating() as model:
        continue_all = _with_cache if _keeps_a_cache(unwrapped(model)) else _without_cache
        if continue_all is _without_cache:
            log.info("This model has no key/value cache, so sampling is slow. eval.samples=0 turns it off.")
        rooms = [min(limit, (source.context or len(prompt) + limit) - len(prompt)) for prompt in prompts]
        for places in _batches(prompts, rooms):
            batch = [prompts[place] for place in places]
            noise = _Noise([prompt_key(prompt) ^ seed for prompt in batch], engine.device, must_stop)
            rows = continue_all(unwrapped(model), batch, rooms[places[0]], sorted(stops), noise, engine.device)
            for place, row in zip(places, rows, strict=True):
                answers[place] = row[: next((at + 1 for at, token in enumerate(row) if token in stops), None)]
    return [answers[place] for place in range(len(prompts))]


def _batches(prompts: Sequence[Tokens], rooms: Sequence[int]) -> list[list[int]]:
    """Prompts of like length, with the same room left for an answer."""
    batches: list[list[int]] = []
    for place in sorted(range(len(prompts)), key=lambda place: len(prompts[place])):
        most = min(_MOST_ROWS, _MOST_CACHED_TOKENS // (len(prompts[place]) + rooms[place]))
        if not batches or len(batches[-1]) >= most or rooms[batches[-1][0]] != rooms[place]:
            batches.append([])
        batches[-1].append(place)
    return batches


def _keeps_a_cache(model: Any) -> bool:
    accepted = inspect.signature(model.forward).parameters.keys()
    has_cache = bool(accepted & {"cache", "past_key_values", "cache_params"})
    return has_cache and "attention_mask" in accepted and hasattr(model, "generate")


def _with_cache(
    model: Any, prompts: Sequence[Tokens], room: int, stops: list[int], noise: _Noise, device: torch.device
) -> list[list[int]]:
    from transformers import GenerationConfig, LogitsProcessorList

    width, pad = max(map(len, prompts)), stops[0] if stops else 0
    ids = torch.tensor([[pad] * (width - len(prompt)) + prompt.tolist() for prompt in prompts], device=device)
    mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=device)
    # The model's own settings fill any gap in ours, and a repetition penalty would hide what we look for.
    own, model.generation_config = model.generation_config, GenerationConfig()
    try:
        settings = GenerationConfig(
            max_new_tokens=room, do_sample=False, use_cache=True, eos_token_id=stops or None, pad_token_id=pad
        )
        rows = model.generate(ids, settings, LogitsProcessorList([noise]), attention_mask=mask, synced_gpus=False)
    except Interrupted:
        raise
    except Exception as error:  # a model that was only meant to be scored can fail in any way
        cause = f"{type(error).__name__}: {first_line(error).rstrip('.')}"
        raise GenerationError(f"The model cannot generate: {cause}. eval.samples=0 turns sampling off.") from error
    finally:
        model.generation_config = own
    return list(rows[:, width:].tolist())


def _without_cache(
    model: Any, prompts: Sequence[Tokens], room: int, stops: list[int], noise: _Noise, device: torch.device
) -> list[list[int]]:
    """For a class that has only a forward. Each token costs a whole pass."""
    answers: list[list[int]] = [[] for _ in prompts]
    for _ in range(room):
        last = []
        for prompt, answer in zip(prompts, answers, strict=True):
            output = model(torch.tensor([prompt.tolist() + answer], device=device))
            last.append((output if isinstance(output, Tensor) else _logits(output))[0, -1].clone())
        for answer, token in zip(answers, noise(last[0], torch.stack(last)).argmax(dim=1).tolist(), strict=True):
            answer.append(token)
        if all(set(answer) & set(stops) for answer in answers):
            break
    return answers


def _logits(output: Any) -> Any:
    return output["logits"] if isinstance(output, dict) else output[0]

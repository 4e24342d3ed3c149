"""Scoring an answer by a reward model or by the user's own function."""

from __future__ import annotations

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

from preftune.core.errors import InputError, first_line
from preftune.models.device import free_memory
from preftune.models.source import explained
from preftune.objectives import custom

Prompt = str | list[dict[str, Any]]
# The prompt as the data has it, and an answer. Higher is better.
Judge = Callable[[Prompt, str], float]


def find_judge(named: Any, device: torch.device) -> Judge:
    """Checks what it can now. A reward model's weights load at its first use, after the others have gone."""
    if isinstance(named, str) and ":" in named and not Path(named).exists():
        named = custom.load(named, "--judge")
    if isinstance(named, str | Path):
        return _RewardModel(str(Path(named).expanduser()), device)
    if not callable(named):
        raise InputError(f"--judge: expected a reward model or a function of (prompt, answer), got {named!r}.")
    return named


def try_out(judge: Judge, prompt: Prompt) -> None:
    if not isinstance(judge, _RewardModel):
        judge_score(judge, prompt, "Yes.")


def judge_score(judge: Judge, prompt: Prompt, answer: str) -> float:
    wanted = "It must take a prompt (text or a list of messages) and an answer, and return a finite number."
    try:
        score = float(judge(prompt, answer))
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"--judge failed: {type(error).__name__}: {first_line(error)}. {wanted}") from error
    if not math.isfinite(score):
        raise InputError(f"--judge returned {score}. {wanted}")
    return score


class _RewardModel:
    def __init__(self, name: str, device: torch.device) -> None:
        self._name, self._device = name, device
        self._model: Any = None
        hint = "Name a reward model's folder or hub name, or a function as my_module:my_judge."
        with explained(f"--judge: cannot read {name}", hint):
            config = AutoConfig.from_pretrained(name, trust_remote_code=False)
            self._tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        classifies = any(kind.endswith("ForSequenceClassification") for kind in config.architectures or [])
        if not classifies or config.num_labels != 1:
            raise InputError(f"--judge: {name} is no sequence classifier with one output. {hint}")
        self._context = min(getattr(config, "max_position_embeddings", math.inf), self._tokenizer.model_max_length)

    @torch.no_grad()
    def __call__(self, prompt: Prompt, answer: str) -> float:
        if self._model is None:
            free_memory()
            with explained(f"--judge: cannot load the weights of {self._name}"):
                self._model = AutoModelForSequenceClassification.from_pretrained(
                    self._name, use_safetensors=True, trust_remote_code=False
                ).to(self._device)
        turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if self._tokenizer.chat_template:
            chat = [*turns, {"role": "assistant", "content": answer}]
            inputs = self._tokenizer.apply_chat_template(chat, return_dict=True, return_tensors="pt")
        else:
            question = "\n\n".join(turn.get("content") or "" for turn in turns)
            inputs = self._tokenizer([question], [answer], return_tensors="pt")
        if (length := inputs["input_ids"].shape[1]) > self._context:
            raise InputError(
                f"--judge: {self._name} reads {self._context} tokens, and a prompt with its answer has {length}. "
                "Lower eval.sample_tokens, or data.max_tokens with data.overlong=drop."
            )
        return float(self._model(**inputs.to(self._device)).logits[0, 0])

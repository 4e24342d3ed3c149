"""How time and memory grow with answers, steps, turns and sequence length, on small random models and a CPU.

    python benchmarks/scaling.py

Each measurement has a process of its own. Run nothing else meanwhile.
"""

from __future__ import annotations

import json
import multiprocessing
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from random_model import llama, llama_config, word_tokenizer, words

import preftune
from preftune.core.types import Answer, Example, Needs
from preftune.models.config import LoraConfig, ModelConfig
from preftune.models.device import peak_memory
from preftune.models.precision import Precision
from preftune.models.source import find_model
from preftune.scoring.engine import EngineSpec, whole_engine
from preftune.scoring.head import Head

CPU = torch.device("cpu")
PROMPT_TOKENS, ANSWER_TOKENS = 400, 50


def peak_gigabytes() -> float:
    return (peak_memory(CPU) or 0) / 1e9


def answers_to_a_prompt(count: int) -> str:
    config, rng = llama_config("small"), np.random.default_rng(0)
    engine = whole_engine(EngineSpec(find_model(ModelConfig(), llama(config)), LoraConfig(), CPU, Precision()))
    prompt = rng.integers(0, config.vocab_size, PROMPT_TOKENS)
    answers = tuple(Answer(rng.integers(0, config.vocab_size, ANSWER_TOKENS)) for _ in range(count))
    seconds, fed = [], []

    def loss(pack: Any, readout: Any, totals: Any) -> torch.Tensor:
        fed.append(pack.tokens.numel())
        return readout.token_logps.mean()

    for _ in range(9):
        started = time.perf_counter()
        engine.backward([Example(prompt, answers)], Needs(), loss)
        seconds.append(time.perf_counter() - started)
    return f"{count} | {fed[0]:,} | {1e3 * min(seconds):.0f} | {1e6 * min(seconds) / fed[0]:.0f}"


def steps_in_a_run(steps: int) -> str:
    config, rng = llama_config("small"), random.Random(0)
    sides = {"prompt": 30, "chosen": 15, "rejected": 15}
    rows = [{side: " ".join(words(rng, config, size)) for side, size in sides.items()} for _ in range(4 * steps)]
    with tempfile.TemporaryDirectory() as out:
        settings: dict[str, Any] = {"train": {"batch_size": 4}, "eval": {"holdout": 0}, "reference": {"cache": False}}
        ends: list[float] = []
        clock = [lambda line: ends.append(time.perf_counter())]
        preftune.train(
            model=llama(config), tokenizer=word_tokenizer(config), data=rows, out=out, callbacks=clock, **settings
        )
    return f"{steps} | {1e3 * statistics.mean(np.diff(ends)):.0f} | {peak_gigabytes():.2f}"


class Talk:
    """It answers every turn with 20 words."""

    def reset(self, **row: Any) -> None:
        self.rng = random.Random(0)

    def reply(self, answer: str) -> str:
        self.last = answer
        return " ".join(f"w{self.rng.randrange(8)}" for _ in range(20))

    def get_reward(self) -> float:
        return len(self.last)


def turns_in_an_episode(turns: int) -> str:
    """A GRPO step on 8 episodes. With so few words, a random model ends its turn after about 16."""
    config = llama_config("small", vocab_size=16)
    config.tie_word_embeddings = False
    model, tokenizer, before = llama(config), word_tokenizer(config), peak_gigabytes()
    with tempfile.TemporaryDirectory() as out:
        run = preftune.train(
            model=model,
            tokenizer=tokenizer,
            data=[{"prompt": "w1"}, {"prompt": "w2"}],
            out=out,
            env={"factory": Talk, "max_turns": turns},
            sample={"max_tokens": 10_000},
            train={"batch_size": 1},
            eval={"holdout": 0},
        )
        last = json.loads(Path(out, "samples.jsonl").read_text().splitlines()[-1])
        seconds, tokens = run.metrics[-1]["step_time"], sum(len(answer["token_ids"]) for answer in last["answers"])
    return f"{turns} | {tokens:,} | {seconds:.2f} | {1e6 * seconds / tokens:.0f} | {peak_gigabytes() - before:.2f}"


def tokens_through_the_head(tokens: int) -> str:
    vocab_size, width = 150_000, 64
    head = Head(torch.nn.Linear(width, vocab_size, bias=False), vocab_size)
    states, targets = torch.randn(tokens, width, requires_grad=True), torch.randint(vocab_size, (tokens,))
    before = peak_gigabytes()
    head.read(states, targets, log_sum_sq=False)[0].sum().backward()
    return f"{tokens:,} | {peak_gigabytes() - before:.2f} | {4 * tokens * vocab_size / 1e9:.2f}"


def table(columns: list[str], measure: Callable[[int], str], sizes: list[int]) -> None:
    print(f"\n| {' | '.join(columns)} |\n{'|--:' * len(columns)}|")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for row in pool.map(measure, sizes):
            print(f"| {row} |", flush=True)


if __name__ == "__main__":
    table(["Answers", "Tokens fed", "ms, forward and backward", "µs a token"], answers_to_a_prompt, [2, 4, 8, 16])
    table(["Steps", "ms a step", "Peak resident GB"], steps_in_a_run, [40, 400])
    table(["Turns", "Tokens", "Seconds a step", "µs a token", "Added peak GB"], turns_in_an_episode, [5, 50])
    table(["Scored tokens", "The head's peak GB", "GB of full logits"], tokens_through_the_head, [1024, 4096, 16384])

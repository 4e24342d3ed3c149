"""Tokens a second of the in-process sampler beside batched transformers `generate`, on a CPU.

    python benchmarks/sampler.py --data FOLDER [--prompts 4] [--max-tokens 128] [--batches 2 4]

FOLDER holds the public files that docs/benchmark.md lists. Run nothing else meanwhile.
Both write 4 answers to each of the first prompts of the `ranked` workload, in fp32 at temperature 0.8 with no filter.
An answer's tokens count up to its end token. Loading is not timed. `generate` is compared at its best batch size.
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM
from workloads import MODEL, WORKLOADS

from preftune.config import load_config
from preftune.core.types import Example
from preftune.data import DataConfig
from preftune.data.prompts import read_prompts
from preftune.sampling.config import SampleConfig
from preftune.sampling.generation import Generation, generate
from preftune.setup.arguments import InMemory
from preftune.setup.policy import find_policy, loaded_engine

ANSWERS, TEMPERATURE = 4, 0.8


def by_preftune(engine: Any, stop: int, prompts: list[Example], most: int) -> int:
    drafts: list[Generation] = []
    requests = [(prompt, range(ANSWERS)) for prompt in prompts]
    generate(engine, requests, drafts.append, SampleConfig(max_tokens=most, temperature=TEMPERATURE), {stop})
    return sum(len(draft.tokens) for draft in drafts)


def by_generate(model: Any, tokenizer: Any, batch: int, prompts: list[Example], most: int) -> int:
    """Sorted by length, for the least padding."""
    rows, stop, tokens = sorted((prompt.prompt.tolist() for prompt in prompts), key=len), tokenizer.eos_token_id, 0
    torch.manual_seed(0)
    for start in range(0, len(rows), batch):
        inputs = tokenizer.pad({"input_ids": rows[start : start + batch]}, padding_side="left", return_tensors="pt")
        written = model.generate(
            **inputs,
            do_sample=True,
            temperature=TEMPERATURE,
            top_k=0,
            num_return_sequences=ANSWERS,
            max_new_tokens=most,
            eos_token_id=stop,
            pad_token_id=tokenizer.pad_token_id,
        )
        for answer in written[:, inputs["input_ids"].shape[1] :].tolist():
            tokens += answer.index(stop) + 1 if stop in answer else len(answer)
    return tokens


def measure(name: str, write: Callable[[list[Example], int], int], prompts: list[Example], most: int) -> float:
    write([Example(prompts[0].prompt[:16], ())], 2)  # first calls set up kernels
    started = time.perf_counter()
    tokens = write(prompts, most)
    seconds = time.perf_counter() - started
    print(f"| {name} | {tokens:,} | {seconds:.1f} | {tokens / seconds:.1f} |", flush=True)
    return tokens / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, metavar="FOLDER")
    parser.add_argument("--prompts", type=int, default=4)
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--batches", type=int, nargs="+", default=[2, 4], help="prompts in one call of generate")
    options = parser.parse_args()
    spec, tokenizer = find_policy(load_config(None, {"model": {"path": MODEL, "device": "cpu"}}), InMemory(), 1)
    workload = WORKLOADS["ranked"]
    data = DataConfig(
        path=str(options.data / workload.file), max_tokens=workload.limit, overlong="drop", invalid="drop"
    )
    prompts = [prompt.example for prompt in read_prompts(data, tokenizer, context=None)[: options.prompts]]
    size = sum(len(prompt.prompt) for prompt in prompts) / len(prompts)
    print(f"{len(prompts)} prompts of {size:.0f} tokens on average, {torch.get_num_threads()} threads\n")
    print(f"| Sampler | Tokens written | Seconds | Tokens a second |\n{'|---' * 4}|")
    timed = partial(measure, prompts=prompts, most=options.max_tokens)
    with loaded_engine(spec) as engine:
        ours = timed("preftune", partial(by_preftune, engine, tokenizer.eos_token_id))
    del engine
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    theirs = max(
        timed(f"generate, {batch} prompts a call", partial(by_generate, model, tokenizer, batch))
        for batch in options.batches
    )
    print(f"\npreftune writes {ours / theirs:.2f} times the tokens a second of generate.")


if __name__ == "__main__":
    main()

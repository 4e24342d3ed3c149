"""Add noise to a model's weights, as much as leaves its one-digit sums intact, and run the check of skills.

python benchmarks/noise.py OUT [MODEL]
"""

from __future__ import annotations

import re
import sys
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import preftune
from preftune.core.process import tune_process

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
SHARES = 0.3, 0.24, 0.18, 0.12, 0.06  # of each matrix's standard deviation, tried in turn
SUMS = [(1 + number % 9, 1 + (4 * number + number // 9) % 9) for number in range(16)]
ANY_PAIR = [{"prompt": "Say yes.", "chosen": "Yes.", "rejected": "No."}]


@torch.no_grad()
def noisy(name: str, share: float) -> Any:
    model, generator = AutoModelForCausalLM.from_pretrained(name, dtype="float32"), torch.Generator().manual_seed(0)
    for weight in (weight for weight in model.model.layers.parameters() if weight.ndim == 2):
        weight.copy_((weight + share * weight.std() * torch.randn(weight.shape, generator=generator)).bfloat16())
    return model


def right_sums(model: Any, tokenizer: Any) -> int:
    """Count the one-digit sums that plain transformers gets right."""
    chats = [[{"role": "user", "content": f"Q: What is {one} + {other}?\nA:"}] for one, other in SUMS]
    inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    written = model.generate(**inputs, max_new_tokens=16, do_sample=False)[:, inputs["input_ids"].shape[1] :]
    answers = tokenizer.batch_decode(written, skip_special_tokens=True)
    return sum(bool(re.search(rf"\b{sum(terms)}\b", answer)) for terms, answer in zip(SUMS, answers, strict=True))


def main(out: str, name: str = MODEL) -> None:
    tune_process()
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    for share in () if Path(out).exists() else SHARES:
        right = right_sums(model := noisy(name, share), tokenizer)
        print(f"With noise of {share:.0%}, {right} of {len(SUMS)} one-digit sums are right.", flush=True)
        if right == len(SUMS):
            model.bfloat16().save_pretrained(out)
            tokenizer.save_pretrained(out)
        del model
        if Path(out).exists():
            break
    check = preftune.evaluate(model=out, reference=name, data=ANY_PAIR, eval={"samples": 0})["checks"]["skills"]
    print(f"All skills: {check['before']:.2f} to {check['after']:.2f}. A clear loss: {check['harmed']}.")
    for skill, part in check["parts"].items():
        state = "clear loss" if part["harmed"] else "not settled" if part["unsettled"] else "kept"
        went = f"{part['before']:.2f} to {part['after']:.2f} on {part['items']}"
        print(f"  {skill}, levels {part['levels']}: {went}, {state}")


if __name__ == "__main__":
    main(*sys.argv[1:])

"""The rows of each speed workload, in the form that each trainer reads, and the work that they need."""

from __future__ import annotations

import json
import random
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import agent_logs

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
LARGE_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
STEPS = 2
CUTS = 4  # of each answer, in the final-token workload
LOG_COLUMNS = {"group": "task", "reward": "success"}

Rows = list[dict[str, Any]]


@dataclass(frozen=True)
class Workload:
    file: str  # empty where the rows are made up
    batch: int
    micro_batch: int  # TRL's fastest on two cores
    limit: int = 640
    objective: str = "dpo"
    lora_rank: int | None = None
    final_token: bool = False
    images: bool = False
    logs: bool = False
    system_tokens: int = 0  # of a system prompt that every row is given
    model: str = MODEL

    @property
    def compared_steps(self) -> int:
        """TRL takes KTO's KL by micro-batch. It is 0 on both sides until the first update."""
        return 1 if self.objective == "kto" else STEPS

    def settings(self, steps: int) -> dict[str, dict[str, Any]]:
        """preftune's, to equal those in trl_side.py."""
        beta = {} if self.objective == "reward_model" else {"beta": 0.1}
        return {
            "objective": {"name": "dpo_final_token" if self.final_token else self.objective} | beta,
            "train": {"batch_size": self.batch, "max_steps": steps, "shuffle": "none", "seed": 0},
            "optim": {"lr": 1e-5, "schedule": "constant", "clip": 1},
            "eval": {"holdout": 0, "skills": False},
            "checkpoint": {"keep_last": 0},
            "lora": {"rank": self.lora_rank} if self.lora_rank else {},
            "data": {"columns": LOG_COLUMNS} if self.logs else {},
        }


WORKLOADS = {
    "chat": Workload("sharegpt-dpo.json", batch=8, micro_batch=1),
    "dialogue": Workload("hh-harmless-test.jsonl.gz", batch=16, micro_batch=1),
    "ranked": Workload("finegrained-qa-pairs.jsonl.gz", batch=6, micro_batch=1, limit=768),
    "short": Workload("polite-pairs.json", batch=32, micro_batch=2, lora_rank=16),
    "unpaired": Workload("sharegpt-kto.json", batch=8, micro_batch=2, objective="kto"),
    "policy": Workload("polite-pairs.json", batch=8, micro_batch=1, system_tokens=1600),
    "large": Workload("polite-pairs.json", batch=8, micro_batch=2, lora_rank=16, model=LARGE_MODEL),
    "final-token": Workload("sharegpt-dpo.json", batch=8, micro_batch=1, final_token=True),
    "reward": Workload("hh-harmless-test.jsonl.gz", batch=16, micro_batch=1, objective="reward_model"),
    "vision": Workload("polite-pairs.json", batch=2, micro_batch=1, images=True, model=VISION_MODEL),
    # With this objective TRL runs each attempt once: DPO would repeat them in pairs, and KTO adds a pass for its KL.
    "agent": Workload("", batch=agent_logs.ATTEMPTS, micro_batch=1, objective="apo_zero_unpaired", logs=True),
}


@dataclass(frozen=True)
class Work:
    unshared: int  # tokens, each sequence on its own
    distinct: int  # tokens, each prefix of a batch once
    flops: float  # in the products that the distinct tokens need, for policy and reference
    last_step: float = 0.0  # the policy's products with weights in the last step, which leaves out attention


def write_workload(workload: Workload, source: Path, folder: Path) -> Work:
    """Write `preftune.jsonl` and `TRL.jsonl` from the first usable rows that fit."""
    from transformers import AutoConfig, AutoTokenizer

    from preftune.data import DataConfig, prepare

    tokenizer, places = AutoTokenizer.from_pretrained(MODEL), range(STEPS * workload.batch)
    if workload.logs:
        return count_work(workload, write_logs(folder, tokenizer), AutoConfig.from_pretrained(MODEL))
    config = DataConfig(path=str(source / workload.file), max_tokens=workload.limit, overlong="drop", invalid="drop")
    corpus = prepare(config, tokenizer, context=None)
    ours = theirs = [as_messages(corpus.canonical(place)) for place in places]
    if workload.system_tokens:
        system = {"role": "system", "content": policy_text(workload.system_tokens, tokenizer)}
        ours = theirs = [row | {"prompt": [system, *row["prompt"]]} for row in ours]
    if workload.final_token:
        theirs = [row for place in places[: len(places) // CUTS] for row in _cuts(corpus[place], tokenizer)]
        ours = list(map(as_final_token, theirs))
    if workload.images:
        for number, row in enumerate(ours):
            drawn(number, (640, 480))[0].save(path := folder / f"{number}.png")
            row["images"] = [str(path)]
    for side, rows in (("preftune", ours), ("TRL", theirs)):
        (folder / f"{side}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    if workload.images:
        return count_image_work(workload, folder)
    corpus = prepare(DataConfig(path=str(folder / "preftune.jsonl")), tokenizer, context=None)
    return count_work(workload, [corpus[place] for place in places], AutoConfig.from_pretrained(workload.model))


def policy_text(tokens: int, tokenizer: Any) -> str:
    """Return a system prompt of numbered rules, cut to so many tokens."""
    rules = (f"Rule {number}: for orders of class {number * 7 % 31}, answer politely." for number in range(1, tokens))
    return tokenizer.decode(tokenizer.encode(" ".join(islice(rules, tokens // 10)))[:tokens])


def write_logs(folder: Path, tokenizer: Any) -> list[Any]:
    """TRL would score the tools' results too, so it is given our tokens and which of them count."""
    from preftune.data import DataConfig, prepare

    ours = [row for task in range(STEPS) for row in agent_logs.attempts(task)]
    examples = list(prepare(DataConfig(columns=LOG_COLUMNS, attempts="labelled"), tokenizer, context=None, rows=ours))
    theirs = [
        {"prompt_ids": example.prompt.tolist(), "completion_ids": answer.tokens.tolist()}
        | {"scored": answer.scored.tolist(), "label": answer.label}
        for example in examples
        for answer in example.answers
    ]
    for side, rows in (("preftune", ours), ("TRL", theirs)):
        (folder / f"{side}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return examples


def drawn(seed: int, size: tuple[int, int]) -> tuple[Any, bool]:
    """A circle or a square, of any colour, size and place, and whether it is the circle."""
    from PIL import Image, ImageDraw

    rng, is_circle = random.Random(seed), seed % 2 == 0
    image = Image.new("RGB", size, tuple(rng.randint(200, 255) for _ in "rgb"))
    side = rng.randint(min(size) // 4, min(size) * 2 // 3)
    left, top = (rng.randint(0, length - side) for length in size)
    pen = ImageDraw.Draw(image)
    (pen.ellipse if is_circle else pen.rectangle)(
        (left, top, left + side, top + side), tuple(rng.randint(0, 160) for _ in "rgb")
    )
    return image, is_circle


def count_image_work(workload: Workload, folder: Path) -> Work:
    """The decoder's work, and one pass of each tile through the tower."""
    from preftune.config import load_config
    from preftune.setup.arguments import InMemory
    from preftune.setup.policy import find_policy, read_corpus

    config = load_config(None, {"model": {"path": VISION_MODEL}, "data": {"path": str(folder / "preftune.jsonl")}})
    spec, tokenizer = find_policy(config, InMemory(), 1)
    examples, model = list(read_corpus(config, spec.source, tokenizer, "rows")), spec.source.config
    work, tower = count_work(workload, examples, model.text_config), model.vision_config
    patches = sum(image.slots for example in examples for image in example.images) * model.scale_factor**2
    for_a_patch = 4 * tower.hidden_size + 2 * tower.intermediate_size + 2 * (tower.image_size // tower.patch_size) ** 2
    return replace(work, flops=work.flops + 2 * patches * tower.num_hidden_layers * tower.hidden_size * for_a_patch)


def write_reward_model(folder: Path) -> str:
    """Both sides start from the same random head."""
    import torch
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL, pad_token="<|endoftext|>")
    torch.manual_seed(0)
    AutoModelForSequenceClassification.from_pretrained(
        MODEL, num_labels=1, pad_token_id=tokenizer.pad_token_id, dtype="float32"
    ).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def count_work(workload: Workload, examples: list[Any], model: Any) -> Work:
    """`model` is the config of a Llama."""
    import torch

    from preftune.objectives import build_objective
    from preftune.scoring.pack import Pack

    heads = model.num_attention_heads + model.num_key_value_heads
    in_blocks = model.num_hidden_layers * model.hidden_size * (2 * heads * model.head_dim + 3 * model.intermediate_size)
    distinct, flops, last_step = 0, 0.0, 0.0
    for start in range(0, len(examples), workload.batch):
        batch = examples[start : start + workload.batch]
        probes = build_objective(workload.objective).probes(batch, None)
        # In forward passes: the reference, the policy, and a backward pass for inputs and one for trained weights.
        rewards = workload.objective == "reward_model"  # which has no reference and no vocabulary to score
        last_step = 0.0
        for part, passes, attention_passes in (
            (batch, 4 - bool(workload.lora_rank) - rewards, 4 - rewards),
            (probes, 2, 2),
        ):
            if part:
                pack = Pack(part, range(len(part)), share=True, device=torch.device("cpu"))
                tokens, scored = pack.tokens.numel(), 0 if rewards else len(pack.read_at.unique())
                forward = 2 * (tokens * in_blocks + scored * model.vocab_size * model.hidden_size)
                flops, last_step = flops + passes * forward, last_step + (passes - (not rewards)) * forward
                visible = int((pack.position_ids + 1).sum()) * model.num_hidden_layers
                flops += 4 * attention_passes * visible * model.num_attention_heads * model.head_dim
                distinct += tokens if part is batch else 0
    unshared = sum(len(example.prompt) + len(answer.tokens) for example in examples for answer in example.answers)
    return Work(unshared, distinct, flops, last_step)


def as_final_token(pair: dict[str, Any]) -> dict[str, Any]:
    names = {"context_with_chat_template": "prompt", "chosen_decoded": "chosen", "rejected_decoded": "rejected"}
    return {name: pair[key] for name, key in names.items()}


def _cuts(example: Any, tokenizer: Any) -> Rows:
    """Before evenly spaced words of the chosen answer. The word is chosen, and the answer's next other one rejected."""
    answer = example.answers[0].tokens.tolist()
    texts = [tokenizer.decode(token) for token in answer]
    words = [place for place, text in enumerate(texts) if text.startswith(" ") and text[1:].isalpha()]
    rows = []
    for cut in range(1, CUTS + 1):
        number = len(words) * cut // (CUTS + 1)
        place = words[number]
        other = next(texts[later] for later in words[number:] + words if texts[later] != texts[place])
        context = tokenizer.decode([*example.prompt.tolist(), *answer[:place]])
        rows.append({"prompt": context, "chosen": texts[place], "rejected": other})
    return rows


def as_messages(record: dict[str, Any]) -> dict[str, Any]:
    prompt = record["prompt"]
    row = {"prompt": [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt}
    turns = [[{"role": "assistant", "content": answer["text"]}] for answer in record["answers"]]
    if len(turns) == 1:
        return row | {"completion": turns[0], "label": record["answers"][0]["label"]}
    return row | {"chosen": turns[0], "rejected": turns[1]}

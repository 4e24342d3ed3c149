"""The rows of each speed workload, in the form that both trainers read."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS = 2


@dataclass(frozen=True)
class Workload:
    file: str
    batch: int
    micro_batch: int  # TRL's
    limit: int = 640
    objective: str = "dpo"
    lora_rank: int | None = None


WORKLOADS = {
    "chat": Workload("sharegpt-dpo.json", batch=8, micro_batch=1),
    "dialogue": Workload("hh-harmless-test.jsonl.gz", batch=16, micro_batch=1),
    "ranked": Workload("finegrained-qa-pairs.jsonl.gz", batch=6, micro_batch=1, limit=768),
    "short": Workload("polite-pairs.json", batch=32, micro_batch=4, lora_rank=16),
    "unpaired": Workload("sharegpt-kto.json", batch=8, micro_batch=2, objective="kto"),
}


def select(workload: Workload, folder: Path) -> tuple[list[dict[str, Any]], int, int]:
    """The first usable rows that fit, as chat messages; their tokens unshared; and their distinct tokens."""
    from transformers import AutoTokenizer

    from preftune.data import DataConfig, prepare
    from preftune.scoring.pack import fed_sequences
    from preftune.scoring.tree import Tree

    config = DataConfig(path=str(folder / workload.file), max_tokens=workload.limit, overlong="drop", invalid="drop")
    corpus = prepare(config, AutoTokenizer.from_pretrained(MODEL), context=None)
    places = range(STEPS * workload.batch)
    examples = [corpus[place] for place in places]
    unshared = sum(len(example.prompt) + len(answer.tokens) for example in examples for answer in example.answers)
    batches = (examples[start : start + workload.batch] for start in places[:: workload.batch])
    distinct = sum(len(Tree([fed for example in batch for fed in fed_sequences(example)])) for batch in batches)
    return [_as_messages(corpus.canonical(place)) for place in places], unshared, distinct


def _as_messages(record: dict[str, Any]) -> dict[str, Any]:
    prompt = record["prompt"]
    row = {"prompt": [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt}
    turns = [[{"role": "assistant", "content": answer["text"]}] for answer in record["answers"]]
    if len(turns) == 1:
        return row | {"completion": turns[0], "label": record["answers"][0]["label"]}
    return row | {"chosen": turns[0], "rejected": turns[1]}

"""A random hybrid of Qwen3.5's shape on a CPU: with prefix sharing, without it, and under TRL.

    python benchmarks/hybrid.py --data FOLDER [WORKLOAD ...] [--repeats 2]

FOLDER holds the public files that docs/benchmark.md lists. Run nothing else meanwhile.
"""

from __future__ import annotations

import argparse
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from speed import TOLERANCE, UNSHARED, measure, warm_up
from table import largest_gap, spread
from workloads import MODEL, WORKLOADS, write_workload

# One period of Qwen3.5's pattern: three delta nets and one attention layer.
SHAPE = {
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "tie_word_embeddings": True,
}
SIDES = "preftune", UNSHARED, "TRL"


def write_model(folder: Path) -> None:
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    ends = {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}
    torch.manual_seed(0)
    config = transformers.Qwen3_5TextConfig(vocab_size=len(tokenizer), **SHAPE, **ends)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def compare(name: str, folder: Path, repeats: int) -> str:
    workload, model = WORKLOADS[name], str(folder / "model")
    turns = [[measure(side, name, folder, workload.micro_batch, model) for side in SIDES] for _ in range(repeats)]
    cells = [
        f"{statistics.median(run.seconds for run in runs):.3g} s, {max(run.gigabytes for run in runs):.2f} GB"
        for runs in zip(*turns, strict=True)
    ]
    gap = max(largest_gap(workload, ours, other) for ours, *others in turns for other in others)
    ratios = [spread([turn[side].seconds / turn[0].seconds for turn in turns]) for side in (1, 2)]
    cells += ratios if gap <= TOLERANCE else ["void: the results differ"] * 2
    return f"| {name} | {' | '.join(cells)} | {gap:.0e} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help="default: ranked and dialogue")
    parser.add_argument("--data", type=Path, required=True, metavar="FOLDER")
    parser.add_argument("--repeats", type=int, default=2)
    options = parser.parse_args()
    warm_up()
    print(
        f"| Workload | {' | '.join(SIDES)} | Speed-up from sharing | Speed-up over TRL | Largest gap |\n{'|---' * 7}|"
    )
    # In another process: a child's peak memory starts from its parent's.
    with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(1) as pool:
        pool.submit(write_model, Path(scratch, "model")).result()
        for name in options.workloads or ["ranked", "dialogue"]:
            pool.submit(write_workload, WORKLOADS[name], options.data, Path(scratch)).result()
            print(compare(name, Path(scratch), options.repeats), flush=True)


if __name__ == "__main__":
    main()

"""How long preparing pairs takes, beside TRL's DPOTrainer.

    python benchmarks/prepare.py [--pairs 100000]

Every measurement runs in a process of its own, with an empty cache unless it says otherwise. The clock runs
from the file to token ids on disk, and leaves out imports and loading the tokenizer on both sides.
"""

from __future__ import annotations

import argparse
import itertools
import json
import os
import random
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
COMMON_WORDS = 8000


def generate(pairs: int, words: list[str]) -> Iterator[str]:
    """Distinct chat rows, with a prompt of 8 to 24 words and answers of 10 to 40, at Zipf frequencies."""
    rng = random.Random(0)
    weights = list(itertools.accumulate(1 / rank for rank in range(1, len(words) + 1)))
    stream = rng.choices(words, cum_weights=weights, k=1_000_000)

    def turn(role: str, fewest: int, most: int) -> list[dict[str, str]]:
        start = rng.randrange(len(stream) - most)
        said = " ".join(stream[start : start + rng.randint(fewest, most)]).capitalize()
        return [{"role": role, "content": said + ("?" if role == "user" else ".")}]

    for _ in range(pairs):
        answers = {side: turn("assistant", 10, 40) for side in ("chosen", "rejected")}
        yield json.dumps({"prompt": turn("user", 8, 24), **answers})


def write(path: Path, rows: Iterator[str]) -> Path:
    opening, between, closing = ("[", ",\n", "]") if path.suffix == ".json" else ("", "\n", "\n")
    with path.open("w", encoding="utf-8") as file:
        file.write(opening + next(rows))
        file.writelines(between + row for row in rows)
        file.write(closing)
    return path


def peak_gb() -> float:
    if sys.platform == "linux":  # ru_maxrss would include what the parent held when it forked
        status = Path("/proc/self/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e9


def measure(side: str, path: str, model: str, processes: int) -> dict[str, float]:
    """Runs in the child process."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)
    if side == "preftune":
        from preftune.data import DataConfig, prepare

        started = time.perf_counter()
        corpus = prepare(DataConfig(path=path), tokenizer, context=8192)
        seconds, tokens = time.perf_counter() - started, int(corpus.sizes.sum())
    else:
        import datasets
        import pyarrow.compute as compute
        from trl import DPOConfig, DPOTrainer

        datasets.disable_progress_bars()
        workers = processes if processes > 1 else None
        args = DPOConfig(os.environ["PREFTUNE_CACHE"], max_length=None, dataset_num_proc=workers, use_cpu=True)
        trainer = DPOTrainer.__new__(DPOTrainer)  # its preparation alone, with no model to load
        trainer._tokenizer = tokenizer
        started = time.perf_counter()
        rows = datasets.Dataset.from_json(path, cache_dir=os.environ["PREFTUNE_CACHE"])
        table = trainer._prepare_dataset(rows, tokenizer, args, "train").data
        seconds = time.perf_counter() - started
        columns = (table[f"{part}_ids"] for part in ("prompt", "chosen", "rejected"))
        tokens = sum(compute.sum(compute.list_value_length(column)).as_py() for column in columns)
    return {"seconds": seconds, "tokens": tokens, "peak_gb": peak_gb()}


def run(side: str, path: Path, model: str, processes: int = 1, warm: bool = False) -> dict[str, float]:
    cache = path.with_name(f"cache-{side}")
    if not warm:
        shutil.rmtree(cache, ignore_errors=True)
    command = [sys.executable, __file__, "--model", model, "--child", side, str(path), str(processes)]
    started = time.perf_counter()
    child = subprocess.run(command, env={**os.environ, "PREFTUNE_CACHE": str(cache)}, capture_output=True, text=True)
    if child.returncode:
        sys.exit(f"{side} failed:\n{child.stderr}")
    result = {**json.loads(child.stdout.splitlines()[-1]), "process_seconds": time.perf_counter() - started}
    print(f"{side}, {path.name}: {result['seconds']:.1f} s", file=sys.stderr)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--pairs", type=int, default=100_000)
    parser.add_argument("--model", default=MODEL, help="whose tokenizer and chat template to use")
    parser.add_argument("--rounds", type=int, default=1, help="runs of TRL, each between two of preftune")
    parser.add_argument("--no-scale", action="store_true", help="leave out the runs at ten times the rows")
    parser.add_argument("--child", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        print(json.dumps(measure(args.child[0], args.child[1], args.model, int(args.child[2]))))
        return

    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    spelled = (tokenizer.decode([index]) for index in range(min(len(tokenizer), 3 * COMMON_WORDS)))
    words = [word.strip() for word in spelled if word.strip().isalpha() and word.islower()][:COMMON_WORDS]
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

    with tempfile.TemporaryDirectory() as scratch:
        path = write(Path(scratch, "pairs.jsonl"), generate(args.pairs, words))
        ours, theirs = [run("preftune", path, args.model)], []
        for _ in range(args.rounds):
            theirs.append(run("trl", path, args.model, cores))
            ours.append(run("preftune", path, args.model))
        if ours[0]["tokens"] != theirs[0]["tokens"]:
            sys.exit(f"The two sides disagree: {ours[0]['tokens']} tokens against {theirs[0]['tokens']}.")
        again = run("preftune", path, args.model, warm=True)
        first, peer = (statistics.median(run["seconds"] for run in runs) for runs in (ours, theirs))
        table = [
            (f"TRL, `dataset_num_proc={cores}`", args.pairs, peer, "", ""),
            (
                "preftune",
                args.pairs,
                first,
                f"{ours[0]['peak_gb']:.2f}",
                f"{peer / first:.2f} times TRL's speed",
            ),
            (
                "preftune, second run",
                args.pairs,
                again["seconds"],
                f"{again['peak_gb']:.2f}",
                f"{again['process_seconds']:.1f} s with imports and the tokenizer",
            ),
        ]
        for title, suffix in () if args.no_scale else (("JSONL", ".jsonl"), ("JSON array", ".json")):
            large = write(Path(scratch, "large").with_suffix(suffix), generate(10 * args.pairs, words))
            result = run("preftune", large, args.model)
            large.unlink()
            ratio = f"{result['seconds'] / first:.1f} times the time"
            table.append((f"preftune, {title}", 10 * args.pairs, result["seconds"], f"{result['peak_gb']:.2f}", ratio))

    print(f"{args.model}, {cores} cores, {ours[0]['tokens'] / args.pairs:.0f} tokens a pair on both sides\n")
    print("| Run | Pairs | Seconds | Peak resident GB | Ratio |\n|---|--:|--:|--:|---|")
    for title, pairs, seconds, peak, ratio in table:
        print(f"| {title} | {pairs:,} | {seconds:.2f} | {peak} | {ratio} |")


if __name__ == "__main__":
    main()

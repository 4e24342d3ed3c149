"""Whether SmolVLM learns a preference that only the image decides, and fails to once the images are shuffled.

python benchmarks/images.py FOLDER
"""

from __future__ import annotations

import json
import random
import sys
from pathlib import Path

from workloads import VISION_MODEL, drawn

import preftune
from preftune.evaluation.statistics import shown

TRAINED, HELD_OUT = 64, 64
QUESTION, BINS = "Which bin does this part go in?", ("It goes in the left bin.", "It goes in the right bin.")


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    rows = []
    for number in range(TRAINED + HELD_OUT):
        image, is_circle = drawn(number, (256, 256))
        image.save(folder / f"{number}.png")
        rows.append(
            {"prompt": QUESTION, "image": f"{number}.png", "chosen": BINS[is_circle], "rejected": BINS[not is_circle]}
        )
    shuffled = [
        row | {"image": other["image"]}
        for row, other in zip(rows, random.Random(0).sample(rows, len(rows)), strict=True)
    ]
    for name, table in (("matched", rows), ("shuffled", shuffled)):
        for split, part in (("train", table[:TRAINED]), ("held-out", table[TRAINED:])):
            (folder / f"{name}-{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in part))
        run = preftune.train(
            model=VISION_MODEL,
            data={"path": folder / f"{name}-train.jsonl", "processor": {"do_image_splitting": False}},
            eval={"data": str(folder / f"{name}-held-out.jsonl"), "samples": 4, "every": 1.0},
            train={"batch_size": 4, "epochs": 2},
            optim={"lr": 3e-5},
            checkpoint={"keep_last": 0},
            out=folder / name,
        )
        result = json.loads((run.path / "evaluation.json").read_text())["result"]
        print(
            f"{name}: held-out accuracy {shown(result, 'rewards/accuracies')}, verdict {result['verdict']}", flush=True
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]))

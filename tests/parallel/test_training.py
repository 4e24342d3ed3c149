"""Whole runs on two and four processes against the same run on one: every metric, and the final weights."""

import functools
import json
import random
from pathlib import Path

import pytest
import tiny
import torch
import vision_models
import yaml
from parallel.launch import Launch, selected
from runs import assert_same_weights
from safetensors.torch import load_file

import preftune

LAYOUTS = {
    "replicate": (2, {"replicate": 2}),
    "shard": (2, {"shard": 2}),
    "offload": (2, {"offload": True}),
    "tensor": (2, {"tensor": 2}),
    "sequence": (2, {"tensor": 2, "sequence": True}),
    "context": (2, {"context": 2}),
    "pipeline": (2, {"pipeline": 2}),
    "interleaved": (2, {"pipeline": 2, "virtual_stages": 2}),
    "expert": (2, {"expert": 2}),
    "shard+expert": (4, {"expert": 2, "shard": 2}),
    "hybrid": (4, {"replicate": 2}),
    "shard+tensor": (4, {"tensor": 2}),
    "shard+pipeline": (4, {"pipeline": 2}),
    "context+sequence": (4, {"context": 2, "tensor": 2, "sequence": True}),
}
ALONE = ["replicate", "shard", "tensor", "sequence", "context", "pipeline", "interleaved"]
RUNS = [
    *(f"{recipe}-{layout}" for recipe in ("dpo", "kto") for layout in ALONE),
    *(f"ftpo-{layout}" for layout in ("shard", "tensor", "context", "pipeline")),
    *(f"lora-{layout}" for layout in ("replicate", "shard", "sequence", "interleaved")),
    "batchwise-context",
    "batchwise-tensor",
    "moving-offload",
    "other-pipeline",
    "dpo-hybrid",
    "experts-expert",
    "experts-shard+expert",
    "adapted_experts-expert",
    "dora-shard",
    *(f"also_train-{layout}" for layout in ("shard", "tensor", "pipeline")),
    "images-shard",
    "images-replicate",
    "tuned_images-shard",
    "reward-shard",
    "reward-context",
    "adapted_reward-shard",
    "lora-shard+tensor",
    "kto-shard+pipeline",
    "ftpo-context+sequence",
]
# Each is stopped after two steps, by a signal or by the clock, and goes on in one process.
STOPPED = {
    "stopped-shard": "train_until_sigterm",
    "stopped-tensor": "train_until_time_is_up",
    "stopped-pipeline": "train_until_sigterm",
    "stopped-shard+tensor": "train_until_sigterm",
}
RESUMED = ["resumed-shard", "resumed-interleaved", "resumed-shard+tensor"]
FAULTY = ["faulty-shard"]

# Adam would hide a gradient of the wrong size. Its epsilon is raised so that it does not magnify rounding.
SGD = {"name": "sgd", "lr": 0.05, "schedule": "constant", "clip": 0}
ADAMW = {"lr": 1e-3, "eps": 1e-4, "schedule": "constant", "weight_decay": 0.1, "clip": 0.5}
MEASURED = ("step_time", "time", "peak_memory", "tokens_computed")


def recipes(root):
    """Eleven rows in batches of 5, 5 and 1, in packs of a row or two."""
    shape = {"num_hidden_layers": 4, "vocab_size": 67, "tie_word_embeddings": True}
    pairs, rng = tiny.pairs(11), random.Random(0)
    pairs[1]["prompt"] = pairs[0]["prompt"]
    pairs[2]["chosen"] += " w1 w2 w3" * 12
    labelled = [
        {"prompt": row["prompt"], "completion": row["chosen" if index < 7 else "rejected"], "label": index < 7}
        for index, row in enumerate(pairs)
    ]
    scored, final = [], []
    for _ in range(11):
        prompt, tokens = rng.sample(range(56), rng.randint(2, 12)), rng.sample(range(56), 3)
        answers = [
            {"token_ids": rng.sample(range(56), rng.randint(2, 4)), "rank": rank, "ref_logp": -rng.uniform(9, 15)}
            for rank in (0, 1)
        ]
        scored.append({"prompt_ids": prompt, "answers": answers})
        options = [{"token_ids": [token], "rank": int(token == tokens[0])} for token in tokens]
        final.append({"prompt_ids": prompt, "answers": options, "final_token": True})
    rows = {"pairs": pairs, "held_out": tiny.pairs(5, 1), "labelled": labelled, "scored": scored, "final": final}
    files = {name: tiny.write_rows(root / f"{name}.jsonl", content) for name, content in rows.items()}

    common = {
        "model": tiny.saved_model(root / "model", **shape),
        "data": files["pairs"],
        "train": {"batch_size": 5, "pack_tokens": 40, "shuffle": "none", "max_time": "10h"},
        "optim": SGD,
        "reference": {"cache": False},
        "checkpoint": {"keep_last": 0},
    }
    moving = {"optim": ADAMW, "reference": {"sync_every": 1}, "checkpoint": {}}
    mixture = tiny.saved_model(root / "mixture", "mixtral")
    # The last two steps have one image and none, so some rank goes without.
    for number in (0, 1, 2, 5):
        vision_models.image(number).save(root / f"{number}.png")
    shown = [row | {"image": f"{n}.png" if n in (0, 1, 2, 5) else None} for n, row in enumerate(pairs)]
    shown = {
        "model": vision_models.saved_model(root / "vlm", "qwen3_vl"),
        "data": tiny.write_rows(root / "shown.jsonl", shown),
    }
    batchwise = [{"name": "aot"}, {"name": "bco_pair", "reward_shift": True}, {"name": "dpo", "wpo": True}]
    own = {
        "dpo": {"objective": {"name": "dpo", "sft_weight": 0.2}, "eval": {"data": files["held_out"]}},
        "kto": {"objective": {"name": "kto"}, "data": files["labelled"], "reference": {"mode": "live"}},
        "ftpo": {"objective": {"name": "ftpo"}, "data": files["final"], "optim": SGD | {"clip": 0.5}},
        "lora": {"lora": {"rank": 3}, "optim": ADAMW, "reference": {"mode": "live"}},
        "experts": {"model": mixture, "optim": ADAMW, "checkpoint": {}},
        "adapted_experts": {"model": mixture, "lora": {"rank": 3, "experts": True}, "optim": ADAMW},
        "dora": {"lora": {"rank": 3, "variant": "dora", "targets": ["all-linear", "embed_tokens"]}, "optim": ADAMW},
        "also_train": {
            "lora": {"rank": 3, "also_train": ["embed_tokens", "lm_head", "norm", "o_proj"]},
            "optim": ADAMW,
        },
        "half": {"model": tiny.saved_model(root / "half", dtype=torch.bfloat16, **shape), "checkpoint": {}},
        "images": shown,
        "tuned_images": shown
        | {"model": {"path": shown["model"], "tune_vision": "all"}, "lora": {"rank": 3}, "optim": ADAMW},
        "reward": {"objective": {"name": "reward_model", "center": 0.1}},
        "adapted_reward": {"objective": "reward_model", "lora": {"rank": 3}, "optim": ADAMW},
        "batchwise": {"objective": batchwise, "data": files["scored"], "reference": {"mode": "data"}},
        "other": {"reference": {"mode": "live", "path": tiny.saved_model(root / "second", seed=1, **shape)}},
        "moving": moving,
        "stopped": moving,
        "resumed": moving,
        "faulty": {},
    }
    return {name: common | settings for name, settings in own.items()}


class Runs:
    def __init__(self, root, cases):
        self.root, self.recipes, jobs = root, recipes(root), {}
        for case in sorted(cases):
            count, layout = LAYOUTS[case.split("-")[1]]
            function, settings = "train", self.settings(case) | {"parallel": layout}
            if case in STOPPED:
                function, settings["at_step"] = STOPPED[case], 2
            elif case in FAULTY:
                function, settings["source"] = "train_with_infinite_gradient", "line 7"
            elif case in RESUMED:
                preftune.train(**self.settings(case) | {"train": settings["train"] | {"max_steps": 2}})
                settings["resume"] = True
            jobs.setdefault(count, {})[case] = function, settings
        self.launches = {count: Launch(count, group, root / f"launch-{count}") for count, group in jobs.items()}
        self.on_one_process = functools.cache(self._on_one_process)

    def settings(self, case):
        return self.recipes[case.split("-")[0]] | {"out": self.root / case}

    def folder(self, case):
        count = LAYOUTS[case.split("-")[1]][0]
        assert self.launches[count].results(case, ["skipped step"] * (case in FAULTY)) == [{}] * count
        assert json.loads((self.root / case / "run.json").read_text())["processes"] == count
        return self.root / case

    def _on_one_process(self, recipe):
        preftune.train(**self.settings(recipe))
        return self.root / recipe

    def assert_equals_one_process(self, case, recipe):
        found, expected = self.root / case, self.on_one_process(recipe)
        assert [line["step"] for line in tiny.read_metrics(found)] == [1, 2, 3]
        assert bool(tiny.read_metrics(found, "val")) == ("eval" in self.recipes[recipe])
        for split in ("train", "val"):
            for line, wanted in zip(*(tiny.read_metrics(run, split) for run in (found, expected)), strict=True):
                assert line.keys() == wanted.keys()
                # While policy and reference are the same, rounding decides the sign of a margin.
                ties = ["rewards/accuracies"] if abs(wanted.get("rewards/margins", 1)) < 1e-5 else []
                for name in wanted.keys() - {"split", *MEASURED, *ties}:
                    assert line[name] == pytest.approx(wanted[name], rel=1e-4, abs=1e-5), (name, line["step"])

        files = [sorted(file.name for file in (run / "model").iterdir()) for run in (found, expected)]
        assert files[0] == files[1]
        for name in {"config.json", "generation_config.json"}.intersection(files[0]):
            assert (found / "model" / name).read_text() == (expected / "model" / name).read_text()
        tiny.assert_close_tensors(self.update(found), self.update(expected), 1e-3)
        tiny.assert_close_tensors(weights(found / "model"), weights(expected / "model"))

    def update(self, run):
        """Three steps move the weights little, so the change is compared as well as the result."""
        start = weights(Path(yaml.safe_load((run / "config.yaml").read_text())["model"]["path"]))
        return {name: weight - start.get(name, 0) for name, weight in weights(run / "model").items()}


def weights(folder):
    (file,) = folder.glob("*.safetensors")
    return load_file(file)


@pytest.fixture(scope="module")
def runs(request, tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PREFTUNE_CACHE", str(root / "cache"))
        return Runs(root, selected(request, "runs"))


@pytest.mark.parametrize("case", RUNS)
def test_three_steps_equal_the_one_process_run(case, runs):
    runs.folder(case)
    runs.assert_equals_one_process(case, case.split("-")[0])


@pytest.mark.parametrize("case", STOPPED)
def test_all_ranks_stop_together_and_one_process_goes_on(case, runs):
    folder = runs.folder(case)
    record = json.loads((folder / "run.json").read_text())
    assert (record["status"], record["step"]) == ("stopped", 2)
    assert [path.name for path in (folder / "checkpoints").iterdir()] == ["step-2"]
    before = tiny.read_metrics(folder)

    preftune.train(**runs.settings(case), resume=True)
    assert tiny.read_metrics(folder)[:2] == before
    runs.assert_equals_one_process(case, "moving")


@pytest.mark.parametrize("case", RESUMED)
def test_several_processes_go_on_from_the_checkpoint_of_one(case, runs):
    folder = runs.folder(case)
    assert f"Resuming from {folder}" in "".join(log.read_text() for log in runs.root.glob("launch-*/rank-0.log"))
    runs.assert_equals_one_process(case, "moving")


@pytest.mark.parametrize("case", FAULTY)
def test_an_infinite_gradient_on_one_rank_skips_the_step_on_all(case, runs):
    folder = runs.folder(case)
    assert [line.get("skipped", 0) for line in tiny.read_metrics(folder)] == [0, 1, 0]
    assert all(weight.isfinite().all() for weight in weights(folder / "model").values())
    first, second = ((runs.root / "launch-2" / f"rank-{rank}.log").read_text() for rank in (0, 1))
    assert "line 7" in next(line for line in first.splitlines() if "Step 2 is skipped" in line)
    assert "skipped" not in second


@pytest.mark.parametrize("case", ["half-shard", "half-pipeline"])
def test_a_split_model_is_rounded_as_its_export_in_one_process_is(runs, case, tmp_path):
    folder = runs.folder(case)
    assert {weight.dtype for weight in weights(folder / "model").values()} == {torch.bfloat16}
    assert_same_weights(folder / "model", preftune.export(folder, out=tmp_path / "out"))

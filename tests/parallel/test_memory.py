"""Lean weights, idle experts and a lack of memory, on two processes."""

import json

import pytest
import tiny
import torch
from parallel import probe
from parallel.launch import Launch
from runs import assert_identical, assert_same_curve, assert_same_weights, saved_steps, weights_in

import preftune

SGD = {"name": "sgd", "lr": 0.05, "schedule": "constant", "clip": 0}
LEAN = {"shard": {}, "tensor": {"tensor": 2}, "pipeline": {"pipeline": 2}, "replicate": {"replicate": 2}}


@pytest.fixture(scope="module")
def on_two(tmp_path_factory):
    root = tmp_path_factory.mktemp("memory")
    model = tiny.saved_model(root / "model", tie_word_embeddings=True, vocab_size=67)
    common = {"model": model, "data": tiny.write_rows(root / "pairs.jsonl", tiny.pairs(12)), "optim": SGD}
    common |= {"train": {"batch_size": 4}, "reference": {"cache": False}}
    lean = common | {"model": {"path": model, "weights": "bf16"}, "optim": {"name": "adamw8bit", "lr": 2e-6}}
    jobs = {name: ("train", lean | {"out": root / name, "parallel": split}) for name, split in LEAN.items()}
    jobs["stopped"] = "train_until_sigterm", lean | {"out": root / "resumed", "at_step": 1}
    jobs["resumed"] = "train", lean | {"out": root / "resumed", "resume": True}
    jobs["experts"] = "train_loaded_experts", common | {"out": root / "experts", "parallel": {"shard": 2}}
    whole = common | {"parallel": {"replicate": 2}}
    jobs["retry"] = "train_short_of_memory", whole | {"out": root / "retry", "most_tokens": 32}
    jobs["uncompiled"] = (
        "train_with_failing_compiled_code",
        whole | {"out": root / "uncompiled", "model": {"path": model, "compile": True}},
    )
    return root, common, lean, Launch(2, jobs, root / "launch")


def update(run, root):
    before, after = weights_in(root / "model"), weights_in(run / "model")
    return torch.cat([(after[name] - before[name]).flatten() for name in sorted(before)])


@pytest.mark.parametrize("case", LEAN)
def test_lean_updates_are_those_of_fp32_on_one_process(on_two, tmp_path, case):
    root, common, _, launch = on_two
    assert launch.results(case) == [{}, {}]
    plain = preftune.train(**common | {"optim": {"lr": 2e-6}}, out=tmp_path / "plain")
    found, expected = update(root / case, root), update(plain.path, root)
    assert torch.cosine_similarity(found, expected, 0) > 0.95
    assert float(found.norm() / expected.norm()) == pytest.approx(1, abs=0.1)
    assert_same_weights(preftune.export(root / case, out=tmp_path / "out"), root / case / "model")


def test_a_sharded_lean_run_resumes_exactly_but_only_on_the_same_shards(on_two):
    root, _, lean, launch = on_two
    assert launch.results("stopped") == launch.results("resumed") == [{}, {}]
    assert saved_steps(root / "resumed") == [1, 3]
    assert_identical(preftune.Run(root / "resumed"), preftune.Run(root / "shard"))
    with pytest.raises(preftune.InputError, match=r"parallel\.shard was 2 and is now 1"):
        preftune.train(**lean, out=root / "resumed", resume=True)


def test_expert_modules_that_only_one_process_uses(on_two, tmp_path):
    root, common, _, launch = on_two
    assert launch.results("experts") == [{}, {}]
    settings = common | {"model": probe.with_expert_modules(), "tokenizer": tiny.tokenizer()}
    assert_same_curve(preftune.Run(root / "experts"), preftune.train(**settings, out=tmp_path / "one"))


def test_when_compiled_code_fails_on_one_replica_all_go_on_uncompiled(on_two, tmp_path):
    root, common, _, launch = on_two
    assert launch.results("uncompiled", may_fall_back=["uncompiled"]) == [{}, {}]
    assert "a bad kernel. Going on uncompiled" in (root / "launch" / "rank-0.log").read_text()
    assert_same_curve(preftune.Run(root / "uncompiled"), preftune.train(**common, out=tmp_path / "one"))


def test_when_one_replica_runs_out_of_memory_all_retry_with_smaller_packs(on_two, tmp_path):
    root, common, _, launch = on_two
    assert launch.results("retry", may_fall_back=["smaller packs"]) == [{}, {}]
    assert "Going on with train.pack_tokens" in (root / "launch" / "rank-0.log").read_text()
    assert json.loads((root / "retry" / "run.json").read_text())["processes"] == 2
    assert_same_curve(preftune.Run(root / "retry"), preftune.train(**common, out=tmp_path / "one"))

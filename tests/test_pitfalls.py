"""What goes wrong in other trainers, where no test of a single part shows it. Most run the whole product."""

import json
import math
import shutil
from pathlib import Path
from types import SimpleNamespace

import peft
import pytest
import tiny
import torch
from data_helpers import id_pair
from parallel.launch import Launch
from runs import Crash, assert_identical, assert_same_curve, column, crash_at, weights_in
from safetensors.torch import load_file
from scored import engine_for
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import preftune
from preftune.core.types import Needs
from preftune.models.loading import mention_limits
from preftune.scoring.output import make_scores

SGD = {"name": "sgd", "lr": 0.05, "schedule": "constant", "clip": 0}


def logp(model, prompt, answer):
    with torch.no_grad():
        return float(tiny.plain_token_logps(model, prompt, answer).sum())


def with_log_ratios(model, prompt, chosen, rejected):
    """A pair of one-token answers whose stored reference scores give these log-ratios."""
    scores = {"ref_chosen_logps": logp(model, prompt, [1]) - chosen}
    return id_pair(prompt, [1], [2], ref_rejected_logps=logp(model, prompt, [2]) - rejected, **scores)


def labelled(prompt, completion, label):
    return {"prompt": prompt, "completion": completion, "label": label}


def update(run, model):
    start = weights_in(Path(model))
    return {name: weight - start[name] for name, weight in weights_in(run.model_path).items()}


@pytest.mark.parametrize("lora", [{}, {"rank": 2}], ids=["full", "merged"])
def test_transformers_alone_gives_the_export_the_scores_and_chat_of_the_run(train, tmp_path, lora):
    start = tiny.saved_model(tmp_path / "start", dtype=torch.bfloat16, initializer_range=0.02)
    (row,) = tiny.pairs(1)
    # Each step of 5e-5 is under half the spacing of bf16 near 0.02.
    settings = {"optim": {"lr": 5e-5, "schedule": "constant"}, "train": {"max_steps": 2}}
    settings["eval"] = {"data": tiny.write_rows(tmp_path / "one.jsonl", [row]), "samples": 0}
    run = train(model=start, data=[row], lora=lora, **settings)
    out = preftune.export(run, out=tmp_path / "out", merge=bool(lora))

    model, tokenizer = AutoModelForCausalLM.from_pretrained(out), AutoTokenizer.from_pretrained(out)
    chat = [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row["chosen"]}]
    assert tokenizer.apply_chat_template(chat, tokenize=False) == (
        f"<s><user> {row['prompt']} </s><assistant> {row['chosen']} </s>"
    )
    prompt = tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True, return_dict=False)
    answer = tokenizer.apply_chat_template(chat, return_dict=False)[len(prompt) :]
    before, *_, after = column(run, "logps/chosen", "val")
    assert abs(after - before) > 1e-3
    assert logp(model, prompt, answer) == pytest.approx(after, abs=2e-5)


def test_a_live_lora_run_resumes_at_an_epochs_end_past_a_half_written_checkpoint(train, tmp_path, caplog):
    settings = {"lora": {"rank": 2}, "reference": {"mode": "live"}, "train": {"epochs": 2}, "checkpoint": {"every": 3}}
    with pytest.raises(Crash):
        train(callbacks=[crash_at(4)], **settings)
    checkpoints = tmp_path / "run" / "checkpoints"
    (shutil.copytree(checkpoints / "step-3", checkpoints / ".step-6.partial") / "checkpoint.json").unlink()
    resumed = train(resume=True, **settings)
    assert ".step-6.partial, a checkpoint that was never finished" in caplog.text
    assert f"Resuming from {checkpoints / 'step-3'}" in caplog.text
    assert_identical(resumed, train("unbroken", **settings))


@pytest.mark.parametrize("recompute", [False, True])
def test_adapter_and_attention_dropout_are_off_and_stay_in_the_saved_config(train, tmp_path, recompute):
    base = AutoModelForCausalLM.from_pretrained(tiny.saved_model(tmp_path / "base", attention_dropout=0.5))
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], lora_dropout=0.5, init_lora_weights=False)
    peft.get_peft_model(base, config).save_pretrained(tmp_path / "adapter")
    model = {"path": tmp_path / "adapter", "recompute": recompute}
    run = train(model=model, data=tiny.pairs(4), train={"epochs": 2}, optim={"lr": 1e-30})
    assert column(run, "loss") == pytest.approx([math.log(2)] * 2, abs=1e-6)
    for name in ("logps/chosen", "grad_norm"):
        first, second = column(run, name)
        assert second == pytest.approx(first, rel=1e-5)
    assert json.loads((run.model_path / "adapter_config.json").read_text())["lora_dropout"] == 0.5


def test_one_token_answers_have_the_plain_gradient(train, tiny_model):
    run = train(data=[id_pair([5, 6, 7], [1], [2])])
    model = AutoModelForCausalLM.from_pretrained(tiny_model)
    logps = model(torch.tensor([[5, 6, 7]])).logits[0, -1].log_softmax(-1)
    (0.05 * (logps[2] - logps[1])).backward()  # the grad_logits at a margin of 0 is beta / 2
    norm = float(torch.nn.utils.get_total_norm([weight.grad for weight in model.parameters()]))
    assert norm > 0
    assert column(run, "grad_norm") == pytest.approx([norm], rel=1e-4)


def test_bf16_training_keeps_scores_cache_and_optimiser_state_in_fp32(train, tmp_path):
    batch = [tiny.example([1, 2], [index % 50 for index in range(150)])]
    (readout,) = engine_for(tiny.model(), dtype=torch.bfloat16).score(batch, Needs())
    total = make_scores(batch, [0], readout, None).logps
    assert float(total) < -512
    assert float(total) == pytest.approx(float(readout.token_logps.double().sum()), abs=1e-4)
    assert (readout.token_logps != readout.token_logps.bfloat16()).float().mean() > 0.9

    model = {"path": tiny.saved_model(tmp_path / "coarse", dtype=torch.bfloat16), "precision": "bf16"}
    settings = {"model": model, "data": [id_pair([1, 2], batch[0].answers[0].tokens.tolist(), [3] * 150)]}
    train("filling the cache", **settings)
    run = train(**settings)
    assert column(run, "rewards/chosen") + column(run, "rewards/rejected") == pytest.approx([0, 0], abs=1e-5)
    files = (run.path / "checkpoints" / "step-1").glob("*.safetensors")
    saved = {name: tensor.dtype for file in files for name, tensor in load_file(file).items()}
    assert any("exp_avg_sq" in name for name in saved)
    assert set(saved.values()) == {torch.float32}


def test_kto_in_file_order_reports_shared_prompts_whatever_the_packs(train):
    rows = [labelled(prompt, f"w{index} good", index % 2 == 0) for index, prompt in enumerate(["w1", "w1", "w2", "w2"])]
    settings = {"data": rows, "objective": "kto", "optim": SGD}
    whole, apart = (
        train(f"packs-{size}", train={"shuffle": "none", "epochs": 3, "pack_tokens": size}, **settings)
        for size in (1000, 1)
    )
    assert column(whole, "kl/same_prompt") == column(apart, "kl/same_prompt") == [0.5] * 3
    assert abs(column(whole, "kl/unclamped")[-1]) > 1e-3
    assert column(apart, "kl/unclamped") == pytest.approx(column(whole, "kl/unclamped"), abs=1e-5)
    assert_same_curve(apart, whole)


def test_unequal_classes_warn_and_every_row_is_trained_on_once(train, caplog):
    rows = [labelled(f"w{index}", "good " * 9 if index < 2 else "bad", index < 2) for index in range(12)]
    run = train(data=rows, objective="kto")
    assert "objective.desirable_weight from 5 to 6.67" in caplog.text
    assert column(run, "examples")[-1] == 12
    assert column(run, "total_tokens")[-1] == 2 * 10 + 10 * 2  # each answer gains an end token


@pytest.mark.parametrize(("name", "loss"), [("sigmoid", 0.437488), ("hinge", 0.4), ("ipo", 1.0)])
def test_the_commands_objective_reaches_the_loss(command, tiny_model, tmp_path, name, loss):
    row = with_log_ratios(AutoModelForCausalLM.from_pretrained(tiny_model), [5, 6, 7], 7, 1)
    data, out = tiny.write_rows(tmp_path / "gap.jsonl", [row]), tmp_path / "run"
    settings = f"objective.name={name}", "reference.mode=data"
    status, _, error = command("train", "--model", tiny_model, "--data", data, "--out", out, *settings)
    assert status == 0, error
    assert tiny.read_metrics(out)[0]["loss"] == pytest.approx(loss, abs=1e-5)


@pytest.mark.parametrize("architecture", ["llama", "mistral", "gemma2", "lfm2", "qwen3_5_text"])
def test_editing_one_answer_changes_no_other_score(architecture):
    engine = engine_for(tiny.model(architecture))

    def scores(edited):
        batch = [
            tiny.example(range(8), [20, 21, 22], edited, [40, 41, 42, 43]),
            tiny.example([0, 1, 9], [30, 31], [32]),
        ]
        return torch.cat([readout.token_logps for readout in engine.score(batch, Needs())]).split([3, 5, 7])

    before, after = scores([30, 31, 32, 33, 34]), scores([20, 50, 51, 52, 53])
    assert (before[1] - after[1]).abs().max() > 0.01
    torch.testing.assert_close(after[::2], before[::2])


@pytest.mark.parametrize("lora", [{}, {"rank": 2}], ids=["full", "lora"])
def test_a_balancing_loss_that_the_model_asks_for_is_left_out_aloud(train, tmp_path, caplog, lora):
    model = tiny.saved_model(tmp_path / "experts", "mixtral", output_router_logits=True, router_aux_loss_coef=1.0)
    run = train(model=model, lora=lora, train={"max_steps": 1})
    assert "balancing loss is not applied" in caplog.text
    assert column(run, "loss") == pytest.approx([math.log(2)], abs=1e-6)
    assert column(run, "grad_norm")[0] > 0


def two_process_settings(root, model):
    loaded = AutoModelForCausalLM.from_pretrained(model)
    lengths = [(2, 40), (40, 3), (7, 2), (19, 11), (3, 25)]
    uneven = [id_pair([row, 50], range(c), range(1, r + 1)) for row, (c, r) in enumerate(lengths)]
    held_out = [with_log_ratios(loaded, [row, 50], *((3, 1) if row < 3 else (1, 3))) for row in range(5)]
    # The first batch has one desirable row, so one process sees none. The last batch has one row.
    votes = [labelled(f"w{row}", "good " * 30 if row == 0 else f"bad w{row}", row == 0) for row in range(5)]
    # Two tokens, each sent to two of the 16 experts, on each process.
    short = [id_pair([row, 50], [1], [2]) for row in range(2)]
    rows = {"uneven": uneven, "held_out": held_out, "votes": votes, "short": short}
    files = {name: tiny.write_rows(root / f"{name}.jsonl", content) for name, content in rows.items()}
    cases = {
        "uneven": {"objective": {"sft_weight": 0.5}, "train": {"batch_size": 5, "epochs": 2}},
        "held_out": {"reference": {"mode": "data"}, "eval": {"data": files["held_out"], "samples": 0}},
        "votes": {"objective": "kto", "train": {"batch_size": 4, "pack_tokens": 1, "shuffle": "none"}},
        "short": {"model": tiny.saved_model(root / "experts", "mixtral", num_local_experts=16), "train": {"epochs": 2}},
    }
    common = {"model": model, "optim": SGD, "checkpoint": {"keep_last": 0}}
    return {name: common | {"data": files[name]} | settings for name, settings in cases.items()}


@pytest.fixture(scope="module")
def on_two_processes(tiny_model, tmp_path_factory):
    """A function from a case's name to its settings and its run."""
    root = tmp_path_factory.mktemp("two")
    settings = two_process_settings(root, tiny_model)
    jobs = {name: ("train", case | {"out": root / name}) for name, case in settings.items()}
    launch = Launch(2, jobs, root / "launch")

    def result(name):
        assert launch.results(name) == [{}, {}]
        assert json.loads((root / name / "run.json").read_text())["processes"] == 2
        return settings[name], preftune.Run(root / name)

    return result


def test_one_pack_five_packs_and_two_processes_make_the_same_sgd_update(on_two_processes, tiny_model, tmp_path):
    settings, on_two = on_two_processes("uneven")
    whole, apart = (
        preftune.train(**settings | {"train": settings["train"] | {"pack_tokens": size}}, out=tmp_path / str(size))
        for size in (1000, 1)
    )
    for run in (apart, on_two):
        assert_same_curve(run, whole)
        tiny.assert_close_tensors(update(run, tiny_model), update(whole, tiny_model), 1e-3)


def test_three_right_of_five_on_two_processes_is_three_fifths(on_two_processes):
    _, run = on_two_processes("held_out")
    first = tiny.read_metrics(run.path, "val")[0]
    names = ("rewards/accuracies", "rewards/chosen", "rewards/rejected", "tokens")
    assert [first[name] for name in names] == pytest.approx([0.6, 0.22, 0.18, 10], abs=1e-5)


@pytest.mark.parametrize("case", ["votes", "short"], ids=["a class on one process", "idle experts"])
def test_processes_with_unlike_work_equal_one_process(on_two_processes, tmp_path, case):
    settings, run = on_two_processes(case)
    expected = preftune.train(**settings, out=tmp_path / "one")
    assert column(run, "step") == [1, 2]
    assert_same_curve(run, expected)
    tiny.assert_close_tensors(update(run, settings["model"]), update(expected, settings["model"]), 1e-3)


@pytest.mark.parametrize(("architecture", "said"), [("jetmoe", True), ("deepseek_v3", True), ("llama", False)])
def test_experts_are_noticed_under_each_familys_name(architecture, said, caplog):
    caplog.set_level("INFO", "preftune")
    mention_limits(SimpleNamespace(config=AutoConfig.for_model(architecture)), longest=10)
    assert ("balancing loss is not applied" in caplog.text) == said

import json
import math
from pathlib import Path

import pytest
import tiny
import torch
import transformers
from data_helpers import id_pair
from runs import SGD, assert_identical, assert_same_curve, column, weights_in
from safetensors.torch import load_file
from scored import engine_for
from transformers import AutoModelForCausalLM

import preftune
from preftune.core.types import Needs
from preftune.scoring.output import make_scores
from preftune.training.config import OptimConfig
from preftune.training.optimizer import lr_at


def plain_dpo(model, reference, rows):
    tokenizer = tiny.tokenizer()

    def log_ratio(row, side):
        prompt = tokenizer.encode(f"<s><user> {row['prompt']} </s><assistant>", add_special_tokens=False)
        answer = tokenizer.encode(f"{row[side]} </s>", add_special_tokens=False)
        policy, start = (tiny.plain_token_logps(m, prompt, answer).sum() for m in (model, reference))
        return policy - start.detach()

    margins = torch.stack([log_ratio(row, "chosen") - log_ratio(row, "rejected") for row in rows])
    return -torch.nn.functional.logsigmoid(0.1 * margins).mean()


@pytest.mark.parametrize(("name", "rate"), [("sgd", 0.3), ("adamw", 1e-3)])
def test_an_epoch_equals_a_plain_torch_loop(train, tiny_model, name, rate):
    optim = {"name": name, "lr": rate, "schedule": "linear", "warmup": 0, "clip": 1.5, "weight_decay": 0.1}
    run = train(train={"shuffle": "none", "pack_tokens": 40}, optim=optim)

    model, reference = (transformers.AutoModelForCausalLM.from_pretrained(tiny_model) for _ in range(2))
    groups = [{"params": [p], "weight_decay": 0.1 * (p.ndim > 1)} for p in model.parameters()]
    optimizer = {"sgd": torch.optim.SGD, "adamw": torch.optim.AdamW}[name](groups, lr=rate)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, 0, 3)
    losses, norms = [], []
    for start in (0, 4, 8):  # the last batch has two pairs
        loss = plain_dpo(model, reference, tiny.pairs(10)[start : start + 4])
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.5).item())
        optimizer.step(), schedule.step(), optimizer.zero_grad()

    assert max(norms) > 1.5
    assert column(run, "loss") == pytest.approx(losses, rel=1e-4)
    assert column(run, "grad_norm") == pytest.approx(norms, rel=1e-4)
    assert column(run, "examples") == [4, 8, 10]
    tiny.assert_close_tensors(weights_in(run.model_path), {n: p.detach() for n, p in model.named_parameters()})


def test_rates_warm_up_and_fall():
    def rates(**settings):
        return [lr_at(OptimConfig(lr=1, **settings), step, 6) for step in range(1, 7)]

    assert rates(schedule="linear", warmup=2) == [0.5, 1, 1, 0.75, 0.5, 0.25]
    assert rates(schedule="cosine", warmup=0.5) == pytest.approx([1 / 3, 2 / 3, 1, 1, 0.75, 0.25])
    assert rates(schedule="constant") == [1] * 6


@pytest.mark.parametrize(
    ("settings", "examples"),
    [
        ({"epochs": 2}, [4, 8, 10, 14, 18, 20]),
        ({"max_steps": 4}, [4, 8, 10, 14]),
        ({"epochs": 1, "max_steps": 9}, [4, 8, 10]),
        ({"epochs": 0.5}, [4, 8]),
        ({"epochs": 2, "limit": 2}, [4, 8, 12, 16]),
        ({"epochs": 2, "limit": 0.34}, [4, 8]),
    ],
)
def test_epochs_and_limits(train, settings, examples):
    run = train(train=settings)
    assert column(run, "examples") == examples
    assert column(run, "epoch") == [count / 10 for count in examples]
    assert column(run, "total_tokens")[-1] == sum(column(run, "tokens"))


def test_each_epoch_and_seed_has_its_own_order_and_the_saved_config_repeats_a_run(train, tmp_path):
    run = train(train={"epochs": 2})
    tokens = column(run, "tokens")
    assert tokens[:3] != tokens[3:]
    assert sum(tokens[:3]) == sum(tokens[3:])
    assert column(train("other", train={"epochs": 2, "seed": 1}), "tokens") != tokens
    assert_identical(preftune.train(run.path / "config.yaml", out=tmp_path / "again"), run)


def test_log_every_keeps_the_last_step(train):
    assert column(train(train={"max_steps": 5}, log={"every": 2}), "step") == [2, 4, 5]


def test_dropout_is_off_and_the_saved_config_keeps_it(train, tmp_path):
    model = tiny.saved_model(tmp_path / "dropping", attention_dropout=0.5)
    run = train(model={"path": model, "recompute": True}, reference={"mode": "live"})
    assert column(run, "loss")[0] == pytest.approx(math.log(2), abs=1e-7)
    assert json.loads((run.model_path / "config.json").read_text())["attention_dropout"] == 0.5


def test_a_loaded_model_and_rows_train_as_their_files_do_and_the_model_generates_after(train, tiny_model):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_model)
    loaded = train("loaded", model=model, tokenizer=tiny.tokenizer(), data=tiny.pairs(10))
    assert_identical(loaded, train())
    reloaded = transformers.AutoModelForCausalLM.from_pretrained(loaded.model_path)
    first, second = (m.generate(torch.tensor([[1, 2]]), max_new_tokens=4) for m in (model, reloaded))
    assert torch.equal(first, second)
    assert transformers.AutoTokenizer.from_pretrained(loaded.model_path).chat_template == tiny.TEMPLATE


def test_a_loaded_model_that_could_not_be_saved_rightly_is_refused(train):
    adapted, sampling = tiny.model(), tiny.model()
    train("first", model=adapted, tokenizer=tiny.tokenizer(), lora={"rank": 2})
    sampling.generation_config.temperature = 0.7
    for model, named in ((adapted, "adapter layers"), (sampling, "generation_config")):
        with pytest.raises(preftune.InputError, match=named):
            train(model=model, tokenizer=tiny.tokenizer())


def test_a_loaded_bf16_model_is_saved_as_bf16(train):
    run = train(model=tiny.model().bfloat16(), tokenizer=tiny.tokenizer(), optim={"lr": 3e-2})
    assert weights_in(run.model_path)["lm_head.weight"].dtype == torch.bfloat16


def test_tiny_steps_move_bf16_training_as_far_as_fp32(train, tmp_path):
    model = tiny.saved_model(tmp_path / "coarse", dtype=torch.bfloat16)
    start = weights_in(Path(model))

    def distance(precision):
        settings = {"train": {"max_steps": 12}, "optim": {"lr": 1e-6, "schedule": "constant"}}
        run = train(precision, model={"path": model, "precision": precision}, **settings)
        exact = preftune.export(run, out=tmp_path / f"exact {precision}", dtype="fp32", force=True)
        return sum(float((w - start[name]).square().sum()) for name, w in weights_in(exact).items())

    assert distance("bf16") == pytest.approx(distance("fp32"), rel=0.1)
    assert weights_in(tmp_path / "fp32" / "model")["lm_head.weight"].dtype == torch.bfloat16


def test_fp16_overflow_redoes_the_step_at_a_smaller_scale(train, tiny_model):
    settings = {"objective": {"beta": 20.0}, "train": {"max_steps": 1}}
    run = train(model={"path": tiny_model, "precision": "fp16"}, **settings)
    record = json.loads((run.path / "run.json").read_text())
    assert record["loss_scale_retries"] > 0
    assert record["skipped_steps"] == 0
    assert column(run, "grad_norm") == pytest.approx(column(train("fp32", **settings), "grad_norm"), rel=0.02)


def test_a_hand_written_model_class_trains_exactly_on_the_plain_path(train, tmp_path, caplog, expect_fallback):
    expect_fallback("plain path")
    import own_model

    torch.manual_seed(0)
    model = own_model.OwnModel(own_model.OwnConfig())
    model.save_pretrained(tmp_path / "own")
    tiny.tokenizer().save_pretrained(tmp_path / "own")
    settings = {"train": {"shuffle": "none", "max_steps": 1}}
    run = train(model={"path": tmp_path / "own", "imports": own_model.__file__}, **settings)

    assert "plain path" in caplog.text
    plain_dpo(model, model, tiny.pairs(4)).backward()
    norm = torch.nn.utils.get_total_norm([p.grad for p in model.parameters()])
    assert column(run, "grad_norm") == pytest.approx([float(norm)], rel=1e-4)
    assert_same_curve(train("loaded", model=model, tokenizer=tiny.tokenizer(), **settings), run)
    assert type(transformers.AutoModelForCausalLM.from_pretrained(run.model_path)) is own_model.OwnModel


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


def test_a_system_prompt_is_computed_once_in_training_and_validation_whatever_the_packs(train, tmp_path):
    system = " ".join(tiny.WORDS[:40])
    rows = [row | {"prompt": f"{system} {row['prompt']}"} for row in tiny.pairs(12)]
    settings = {"data": tiny.write_rows(tmp_path / "policy.jsonl", rows), "reference": {"cache": False}}
    settings["eval"] = {"holdout": 0.3, "skills": False, "samples": 0}
    whole, walked = (train(str(size), train={"pack_tokens": size}, **settings) for size in (4096, 8))
    assert_same_curve(walked, whole)
    for found, distinct in zip(column(walked, "tokens_computed"), column(whole, "tokens_computed"), strict=True):
        assert 40 < distinct <= found <= 1.05 * distinct


def test_kto_in_file_order_reports_shared_prompts_whatever_the_packs(train):
    rows = [
        tiny.labelled(prompt, f"w{index} good", index % 2 == 0) for index, prompt in enumerate(["w1", "w1", "w2", "w2"])
    ]
    settings = {"data": rows, "objective": "kto", "optim": SGD}
    whole, apart = (
        train(f"packs-{size}", train={"shuffle": "none", "epochs": 3, "pack_tokens": size}, **settings)
        for size in (1000, 1)
    )
    assert column(whole, "kl/same_prompt") == column(apart, "kl/same_prompt") == [0.5] * 3
    assert abs(column(whole, "kl/unclamped")[-1]) > 1e-3
    assert column(apart, "kl/unclamped") == pytest.approx(column(whole, "kl/unclamped"), abs=1e-5)
    assert_same_curve(apart, whole)

"""Step for step against TRL's own trainers, each given its whole batch at once."""

import datasets
import pytest
import tiny
import trl
from transformers import AutoModelForCausalLM

import preftune

STEPS, BATCH, RATE = 4, 4, 0.1
COMPARED = ["loss", "grad_norm", "kl", "rewards/chosen", "rewards/rejected", "logps/chosen", "logps/rejected"]


def conversations():
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    return [
        {key: [{"role": roles[key], "content": text}] for key, text in row.items()} for row in tiny.pairs(STEPS * BATCH)
    ]


def trl_trainer(method, base, rows, out, settings):
    config = getattr(trl, f"{method}Config")(
        output_dir=str(out),
        per_device_train_batch_size=BATCH,
        num_train_epochs=1,
        train_sampling_strategy="sequential",
        optim="sgd",
        learning_rate=RATE,
        lr_scheduler_type="constant",
        max_grad_norm=1e9,
        max_length=None,
        use_cpu=True,
        bf16=False,
        activation_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **settings,
    )
    return getattr(trl, f"{method}Trainer")(
        model=AutoModelForCausalLM.from_pretrained(base),
        ref_model=AutoModelForCausalLM.from_pretrained(base),
        args=config,
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=tiny.tokenizer(),
    )


@pytest.mark.parametrize(
    ("method", "settings", "objective"),
    [
        (
            "KTO",
            {"beta": 0.3, "desirable_weight": 1.3},
            {"name": "kto", "beta": 0.3, "desirable_weight": 1.3},
        ),
        (
            "DPO",
            {"loss_type": ["sigmoid", "bco_pair", "sft"], "loss_weights": [0.8, 0.2, 1.0]},
            [{"name": "dpo", "weight": 0.8}, {"name": "bco_pair", "weight": 0.2}, {"name": "sft"}],
        ),
        ("DPO", {"loss_type": ["aot"], "beta": 0.3}, {"name": "aot", "beta": 0.3}),
        (
            "DPO",
            {"loss_type": ["robust"], "label_smoothing": 0.2, "beta": 0.5},
            {"name": "robust", "label_smoothing": 0.2, "beta": 0.5},
        ),
    ],
    ids=["kto", "mpo", "aot", "robust"],
)
def test_losses_gradient_norms_metrics_and_weights_match_trl(method, settings, objective, tmp_path):
    base, rows = tiny.saved_model(tmp_path / "base"), conversations()
    if method == "KTO":
        sides = ["chosen", "chosen", "rejected"] * len(rows)
        rows = [
            {"prompt": row["prompt"], "completion": row[side], "label": side == "chosen"}
            for row, side in zip(rows, sides, strict=False)
        ]
    trainer = trl_trainer(method, base, rows, tmp_path / "trl", settings)
    trainer.train()
    theirs = [line for line in trainer.state.log_history if "loss" in line]

    # TRL shuffles KTO's rows once, so take the order from it.
    by_prompt = {row["prompt"][0]["content"]: row for row in rows}
    preftune.train(
        model=base,
        data=[by_prompt[row["prompt"][0]["content"]] for row in trainer.train_dataset],
        out=str(tmp_path / "run"),
        objective=objective,
        train={"batch_size": BATCH, "epochs": 1, "shuffle": "none", "pack_tokens": 32},
        optim={"name": "sgd", "lr": RATE, "schedule": "constant", "warmup": 0, "weight_decay": 0, "clip": 0},
        eval={"holdout": 0},
    )
    ours = tiny.read_metrics(tmp_path / "run")

    assert len(ours) == len(theirs) == STEPS
    assert set(COMPARED) - set().union(*ours) == (set() if method == "KTO" else {"kl"})
    for own, other in zip(ours, theirs, strict=True):
        # A KTO batch of one class has no metrics for the other, on either side.
        found, expected = ({name: line[name] for name in COMPARED if name in line} for line in (own, other))
        assert found == pytest.approx(expected, rel=1e-4, abs=1e-5)
    if method == "KTO":
        assert max(line["kl"] for line in ours) > 0.01, "a clamped estimate would prove nothing"
    start = dict(tiny.model().named_parameters())
    updates = [
        {name: (weight - start[name]).detach() for name, weight in model.named_parameters()}
        for model in (AutoModelForCausalLM.from_pretrained(tmp_path / "run" / "model"), trainer.model)
    ]
    tiny.assert_close_tensors(*updates, 1e-3)

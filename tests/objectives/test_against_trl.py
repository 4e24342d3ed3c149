"""Step for step against TRL's own trainers, each given its whole batch at once."""

import datasets
import pytest
import tiny
import trl
from online import samples_of
from runs import SGD, column
from transformers import AutoModelForCausalLM

import preftune

STEPS, BATCH, RATE = 4, 4, 0.1
COMPARED = ["loss", "grad_norm", "kl", "rewards/chosen", "rewards/rejected", "logps/chosen", "logps/rejected"]
TRL_OPTIONS = {
    "optim": "sgd",
    "lr_scheduler_type": "constant",
    "max_grad_norm": 1e9,
    "use_cpu": True,
    "bf16": False,
    "activation_checkpointing": False,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
}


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
        learning_rate=RATE,
        max_length=None,
        **TRL_OPTIONS,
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


@pytest.mark.parametrize(
    ("objective", "settings"),
    [
        ({"name": "grpo", "beta": 0.2, "num_iterations": 2, "epsilon": 0.02}, {}),
        ({"name": "grpo", "scale_rewards": "batch", "mask_truncated_completions": True}, {}),
        ({"name": "dr_grpo"}, {"loss_type": "dr_grpo", "scale_rewards": "none"}),
        (
            {"name": "gspo", "num_iterations": 2, "epsilon": 0.01, "epsilon_high": 0.02},
            {"loss_type": "grpo", "importance_sampling_level": "sequence"},
        ),
        ({"name": "cispo", "num_iterations": 2, "epsilon_high": 1.05}, {"loss_type": "cispo"}),
        ({"name": "rloo", "beta": 0.2}, {}),
    ],
    ids=str,
)
def test_given_our_samples_trl_takes_the_same_steps(speaker, tmp_path, objective, settings):
    def reward(completion_ids, **kwargs):
        return [None if ids[0] % 9 == 0 else sum(ids) % 4 for ids in completion_ids]

    method = "RLOO" if objective["name"] == "rloo" else "GRPO"
    rows = [{"prompt": row["prompt"]} for row in conversations()]
    run = preftune.train(
        model=speaker,
        data=rows,
        out=tmp_path / "ours",
        judge=reward,
        objective=objective,
        train={"batch_size": 2, "max_steps": STEPS, "shuffle": "none"},
        sample={"count": 4, "max_tokens": 6, "temperature": 0.8},
        optim=SGD,
        eval={"holdout": 0},
        log={"samples": 1},
    )
    fresh = [row for row in samples_of(run) if (row["step"] - 1) % objective.get("num_iterations", 1) == 0]
    given = (answer["token_ids"] for row in fresh for answer in row["answers"])

    class Replaying(getattr(trl, f"{method}Trainer")):
        def _generate_single_turn(self, prompt_ids, *arguments, **keywords):
            ids = [next(given) for _ in prompt_ids]
            return ids if method == "RLOO" else (ids, None, None)

    config = getattr(trl, f"{method}Config")(
        output_dir=str(tmp_path / "theirs"),
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        num_generations=4,
        max_completion_length=6,
        temperature=0.8,
        max_steps=STEPS,
        shuffle_dataset=False,
        learning_rate=SGD["lr"],
        **TRL_OPTIONS,
        **{key: value for key, value in objective.items() if key != "name"} | settings,
    )
    tokenizer = tiny.tokenizer()
    tokenizer.pad_token = "<unk>"
    trainer = Replaying(speaker, reward, config, datasets.Dataset.from_list(rows), processing_class=tokenizer)
    trainer.train()
    theirs = [line for line in trainer.state.log_history if "loss" in line]
    for name in ("loss", "grad_norm"):
        assert column(run, name) == pytest.approx([line[name] for line in theirs], rel=1e-3, abs=1e-5), name

"""Every objective through `preftune.train` on a tiny model, with and without LoRA."""

import copy
import random
import sys
from itertools import combinations
from statistics import fmean

import pytest
import tiny
import torch
from objectives.plain import Item, Scored, plain_loss
from peft import PeftModel
from transformers import AutoModelForCausalLM

import preftune
from preftune.objectives.term import BUILTINS

GOOD, BAD = tiny.VOCABULARY.index("good"), tiny.VOCABULARY.index("bad")
BATCH, RATE, LORA = 3, 0.05, {"rank": 4}
SHALLOW = {"num_hidden_layers": 1}  # an objective cannot tell, and it is quicker
# These have tests of their own: a reward model is another class of model, and distillation needs a teacher.
APART = "reward_model", "distill"
SPECS = {
    name: {"name": name} for name, term in BUILTINS.items() if term.accepts and name not in ("sigmoid", *APART)
} | {
    "discopop": {"name": "discopop", "discopop_tau": 0.3},  # at 0.05 it starts on the far side of a bump
    "modifiers": {
        "name": "dpo",
        "ld_alpha": 0.5,
        "wpo": True,
        "f_divergence": "js_divergence",
        "sft_weight": 0.1,
    },
    "sum": [{"name": "bco_pair", "reward_shift": True}, {"name": "kto", "weight": 2}, {"name": "aot"}],
}


def rows_for(name, count, seed=0):
    """Token rows in the canonical form. The best answer opens with `good` and the worst with `bad`."""
    rng = random.Random(seed)
    kind = BUILTINS[name].accepts[0] if name in BUILTINS else "pair"

    def words(low, high):
        return rng.sample(range(len(tiny.WORDS)), rng.randint(low, high))

    rows = []
    for number in range(count):
        good, bad = [GOOD, *words(0, 3)], [BAD, *words(0, 3)]
        if kind == "final_token":
            answers = [{"token_ids": [token], "rank": 0} for token in [GOOD, *words(0, 2)]]
            answers.append({"token_ids": [BAD], "rank": 1})
        elif kind == "labelled":
            answers = [{"token_ids": bad if number % 2 else good, "label": number % 2 == 0}]
        elif kind == "single":
            answers = [{"token_ids": good}]
        else:
            middle = [words(1, 3)] if number % 3 == 1 and name != "sum" else []
            ranked = enumerate([good, *middle, bad])
            answers = [{"token_ids": ids, "rank": rank, "reward": -1.5 * rank} for rank, ids in ranked]
        row = {"prompt_ids": words(2, 6), "answers": answers}
        if kind == "final_token":
            row["final_token"] = True
        if name not in ("aot", "aot_unpaired", "sum"):
            row["weight"] = rng.choice([0.5, 1.0, 2.0])
        rows.append(row)
    return rows


def train(base, out, rows, objective, lora, optim, **settings):
    preftune.train(
        model=base,
        data=rows,
        out=str(out),
        objective=objective,
        lora=lora or {},
        train={"batch_size": BATCH, "epochs": 1, "shuffle": "none"} | settings,
        optim={"schedule": "constant", "warmup": 0, "weight_decay": 0} | optim,
        eval={"holdout": 0},
        checkpoint={"keep_last": 0},
    )
    return tiny.read_metrics(out)


def train_sgd(base, out, rows, objective, lora=None, **settings):
    return train(base, out, rows, objective, lora, {"name": "sgd", "lr": RATE, "clip": 0}, **settings)


def trained(out, lora):
    if lora:
        return PeftModel.from_pretrained(tiny.model(**SHALLOW), out / "model", is_trainable=True).eval()
    return AutoModelForCausalLM.from_pretrained(out / "model", attn_implementation="eager").eval()


def trainable(model):
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny.saved_model(tmp_path_factory.mktemp("base"), **SHALLOW)


@pytest.fixture(scope="module")
def starts(base, tmp_path_factory):
    """The model as a run starts, without and with LoRA."""
    out = tmp_path_factory.mktemp("adapter") / "run"
    # While B is 0, A has no gradient: one step leaves the seeded A as it was drawn.
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PREFTUNE_CACHE", str(out.parent / "cache"))
        train_sgd(base, out, rows_for("sft", BATCH), "sft", LORA)
    adapted = trained(out, LORA)
    for name, weight in trainable(adapted).items():
        if "lora_B" in name:
            weight.data.zero_()
    return {False: tiny.model(**SHALLOW), True: adapted}


def answer_logits(model, prompt, answer):
    """The model's own forward on one unpadded sequence."""
    return model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1].double()


def token_logps(logits, answer):
    return logits.log_softmax(-1)[range(len(answer)), answer]


def plain_batch_loss(spec, rows, policy, reference):
    items = []
    for row in rows:
        item = Item([], row.get("weight", 1.0))
        for answer in row["answers"]:
            ids = answer["token_ids"]
            logits, ref_logits = (answer_logits(model, row["prompt_ids"], ids) for model in (policy, reference))
            item.logits, item.ref_logits = logits[0], ref_logits[0]
            given = (answer.get(key) for key in ("rank", "label", "reward"))
            squares = logits.softmax(-1).square().sum(-1).log()
            logps = token_logps(logits, ids), token_logps(ref_logits, ids)
            item.answers.append(Scored(*logps, *given, squares, ids[0]))
        items.append(item)
    flat = [(row["prompt_ids"], answer["token_ids"]) for row in rows for answer in row["answers"]]

    def mismatch(i, j):
        own, theirs = (tiny.plain_token_logps(model, flat[i][0], flat[j][1]) for model in (policy, reference))
        return (own - theirs).sum().item()

    return plain_loss(spec, items, mismatch)


def plain_sgd(spec, rows, start):
    """Each step's loss and gradient norm, and the model at the end."""
    policy, reference = copy.deepcopy(start), tiny.model(**SHALLOW).requires_grad_(False)
    optimiser, steps = torch.optim.SGD(trainable(policy).values(), lr=RATE), []
    for first in range(0, len(rows), BATCH):
        loss = plain_batch_loss(spec, rows[first : first + BATCH], policy, reference)
        loss.backward()
        norm = torch.nn.utils.get_total_norm([weight.grad for weight in trainable(policy).values()])
        steps.append({"loss": loss.item(), "grad_norm": norm.item()})
        optimiser.step()
        optimiser.zero_grad()
    return steps, policy


def update(model, start):
    before = trainable(start)
    return {name: (weight - before[name]).detach() for name, weight in trainable(model).items()}


def assert_same_steps(lines, steps):
    assert len(lines) == len(steps)
    for line, step in zip(lines, steps, strict=True):
        assert {name: line[name] for name in step} == pytest.approx(step, rel=2e-4)


@torch.no_grad()
def leads(model, rows):
    """After each prompt, how much more likely `good` is than `bad`, in nats."""
    logits = torch.stack([model(torch.tensor([row["prompt_ids"]])).logits[0, -1] for row in rows])
    return logits[:, GOOD] - logits[:, BAD]


@pytest.mark.parametrize("lora", [None, LORA], ids=["full", "lora"])
@pytest.mark.parametrize("name", SPECS)
def test_an_objective_equals_the_plain_computation_at_any_pack_size_and_learns(name, lora, base, starts, tmp_path):
    spec, start, rows = SPECS[name], starts[bool(lora)], rows_for(name, 2 * BATCH)

    # Two steps, so that the second sees a policy that differs from its reference.
    steps, expected = plain_sgd(spec, rows, start)
    lines = train_sgd(base, tmp_path / "apart", rows, spec, lora, pack_tokens=8)
    assert_same_steps(lines, steps)
    tiny.assert_close_tensors(update(trained(tmp_path / "apart", lora), start), update(expected, start), 1e-3)

    # One pack for each batch. The first is the plain run's four times over, which has the same mean.
    rows, optim = 4 * rows[:BATCH] + rows_for(name, 16 * BATCH, seed=2), {"lr": 0.02 if lora else 0.005}
    lines = train(base, tmp_path / "whole", rows, spec, lora, optim, batch_size=4 * BATCH, pack_tokens=512)
    assert_same_steps(lines[:1], steps[:1])
    held_out = rows_for(name, 10, seed=1)
    gains = leads(trained(tmp_path / "whole", lora), held_out) - leads(start, held_out)
    assert (gains > 0).sum() >= 8
    assert gains.mean() > 0.5


def own_hinge(chosen, rejected, beta=0.1):
    return torch.relu(1 - beta * (chosen.logratio - rejected.logratio)), {"longer": chosen.length > rejected.length}


@pytest.mark.parametrize("named", [own_hinge, "own_losses:hinge"], ids=["python", "import path"])
def test_an_own_objective_trains_as_the_built_in_that_it_restates(named, base, starts, tmp_path, monkeypatch):
    (tmp_path / "own_losses.py").write_text("from objectives.test_end_to_end import own_hinge as hinge\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    rows = rows_for("hinge", 2 * BATCH)
    lines = train_sgd(base, tmp_path / "run", rows, {"name": named, "beta": 0.3})
    assert_same_steps(lines, plain_sgd({"name": "hinge", "beta": 0.3}, rows, starts[False])[0])
    longer = []
    for row in rows:
        pairs = combinations([len(answer["token_ids"]) for answer in row["answers"]], 2)
        longer.append(fmean(better > worse for better, worse in pairs))
    assert any(longer)
    assert [line["longer"] for line in lines] == pytest.approx([fmean(longer[:BATCH]), fmean(longer[BATCH:])])
    assert "hinge" in (tmp_path / "run" / "config.yaml").read_text()

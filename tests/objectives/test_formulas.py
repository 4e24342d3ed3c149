"""Every objective and every parameter against the plain implementation, on seeded random batches."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from objectives.harness import Batch, Reply, Row, final_token, made_up_mismatch, pair, run, splits
from objectives.plain import Item, Scored, plain_loss

from preftune.core.types import Totals
from preftune.objectives import build_objective
from preftune.objectives.term import BUILTINS

ON_FILES = [name for name, term in BUILTINS.items() if term.accepts]  # the others: commands/test_online.py
# The parameters of distill act in the scorer, and commands/test_distill.py tests them.
ON_LOGPS = [name for name in ON_FILES if name != "distill"]

# A value for each parameter that is no objective's default, and what else it needs to have an effect.
CHANGES = {
    "beta": 0.7,
    "beta_chosen": 0.3,
    "beta_rejected": 0.8,
    "penalty": 1.5,
    "label_smoothing": 0.2,
    "ld_alpha": 0.3,
    "f_divergence": "alpha_divergence",
    "f_alpha": 0.2,
    "wpo": True,
    "sft_weight": 0.4,
    "sft_reduction": "sequence_mean",
    "discopop_tau": 0.3,
    "reward_shift": True,
    "reward_scale": 0.4,
    "gamma": 1.1,
    "center": 0.05,
    "alphapo_alpha": 0.25,
    "desirable_weight": 1.7,
    "undesirable_weight": 0.6,
    "clip_epsilon_logits": 3.0,
    "lambda_mse": 0.2,
    "lambda_mse_target": 0.3,
    "tau_mse_target": 0.1,
    "temperature": 2.0,
    "on_policy": True,
}
ENABLERS = {"f_alpha": {"f_divergence": "alpha_divergence"}, "sft_reduction": {"sft_weight": 0.4}}
ALWAYS_REFUSED = {("dpop", "beta"), ("dpo_final_token", "sft_reduction")}
RANKS = {
    "pair": [[0, 1], [1, 0], [0, 1], [0, 1], [1, 0]],
    "ranked": [[1, 0, 2], [0, 1], [0, 2, 0, 1], [1, 1, 0], [3, 2, 1, 0, 2]],
}


def random_rows(kind, weighted=True):
    random = np.random.default_rng(3)

    def reply(**fields):
        policy = -random.uniform(0.3, 2.5, random.integers(1, 6))
        reference, squares = policy + random.normal(0, 0.4, len(policy)), -random.uniform(0.5, 2, len(policy))
        return Reply(list(policy), list(reference), reward=random.normal(), log_sum_sq=list(squares), **fields)

    if kind == "final_token":
        tokens = [([0], 3), ([5, 1, 2], 0), ([4, 6], 2), ([2], 6), ([1, 0], 5)]
        rows = [final_token(*random.normal(0, 1.5, (2, 7)).tolist(), *row) for row in tokens]
    elif kind in RANKS:
        rows = [Row([reply(rank=rank) for rank in ranks]) for ranks in RANKS[kind]]
    else:
        labels = [True, False, False, True, False] if kind == "labelled" else [None] * 5
        rows = [Row([reply(label=label)]) for label in labels]
    weights = [2.0, 0.5, 0.0, 1.25, 1.0] if weighted else [1.0] * 5
    return [replace(row, weight=weight) for row, weight in zip(rows, weights, strict=True)]


def rows_for(name, kind=None):
    return random_rows(kind or BUILTINS[name].accepts[0], weighted=not name.startswith("aot"))


def plain_result(spec, rows):
    batch, items = Batch(rows), []
    for place, row in enumerate(rows):
        answers = [
            Scored(x, y, r.rank, r.label, r.reward, batch.tensor(r.log_sum_sq or []), r.token)
            for r, x, y in zip(row.replies, *batch.sequences(place), strict=True)
        ]
        items.append(Item(answers, row.weight, batch.leaves[place][0], batch.tensor(row.ref_logits or [])))
    owners = [place for place, row in enumerate(rows) for _ in row.replies]
    loss = plain_loss(spec, items, lambda i, j: np.subtract(*made_up_mismatch(owners[i], j)))
    loss.backward()
    return loss.item(), batch.grad()


def assert_plain(spec, rows):
    loss, grad = plain_result(spec, rows)
    whole = run(spec, rows)
    for packs in splits(len(rows)):
        result = run(spec, rows, packs)
        assert result.loss == pytest.approx(loss, rel=1e-9)
        assert result.grad == pytest.approx(grad, rel=1e-8, abs=1e-12)
        assert result.metrics == pytest.approx(whole.metrics | {"loss": loss}, rel=1e-9)
    return whole


def variations(name):
    """For each parameter, a spec without it and one that changes it."""
    defaults = BUILTINS[name]()
    for parameter in type(defaults).model_fields:
        if (name, parameter) not in ALWAYS_REFUSED:
            before = {"name": name} | (ENABLERS.get(parameter, {}) if name != "sft" else {})
            value = not defaults.length_average if parameter == "length_average" else CHANGES[parameter]
            yield parameter, before, before | {parameter: value}


def everything(name):
    spec = {key: value for *_, changed in variations(name) for key, value in changed.items()}
    return {key: value for key, value in spec.items() if key != "beta" or "beta_chosen" not in spec}


@pytest.mark.parametrize(("name", "kind"), [(name, kind) for name in ON_LOGPS for kind in BUILTINS[name].accepts])
def test_defaults_and_all_parameters_at_once_equal_the_plain_loss(name, kind):
    for spec in ({"name": name}, everything(name)):
        assert_plain(spec, rows_for(name, kind))


@pytest.mark.parametrize("kind", BUILTINS["distill"].accepts)
def test_distill_is_the_weighted_mean_over_every_answers_tokens(kind):
    rows = random_rows(kind)
    tokens = [
        (row.weight, x - y) for row in rows for r in row.replies for x, y in zip(r.policy, r.reference, strict=True)
    ]
    weights, gaps = np.array(tokens).T
    for packs in splits(len(rows)):
        result = run("distill", rows, packs)
        assert result.loss == pytest.approx(np.mean(weights * gaps**2), rel=1e-9)
        assert result.grad == pytest.approx(2 * weights * gaps / len(gaps), rel=1e-8)


@pytest.mark.parametrize("name", ON_LOGPS)
def test_every_parameter_changes_the_gradient_as_it_should(name):
    rows = rows_for(name)
    assert list(variations(name))
    for parameter, before, after in variations(name):
        grad = run(after, rows).grad
        assert np.abs(grad - run(before, rows).grad).max() > 1e-6, parameter
        assert grad == pytest.approx(plain_result(after, rows)[1], rel=1e-8, abs=1e-12), parameter


@pytest.mark.parametrize(
    "spec",
    [
        {"name": "dpo", "f_divergence": "forward_kl"},
        {"name": "hinge", "f_divergence": "js_divergence", "beta": 3},
        {"name": "dpo", "sft_weight": 1, "sft_reduction": "sequence_sum"},
        {"name": "dpo", "ld_alpha": 0},
        {"name": "udpo", "label_smoothing": 0},
        {"name": "simpo", "alphapo_alpha": -0.5},
        [{"name": "dpo", "weight": 0.8}, {"name": "bco_pair", "weight": 0.2}, {"name": "sft"}],
        [{"name": "kto", "weight": 2}, {"name": "aot"}, {"name": "bco_pair", "reward_shift": True}],
        [{"name": "aot_unpaired", "ld_alpha": 0.5}, {"name": "kto"}, {"name": "plackett_luce", "weight": 0}],
    ],
    ids=str,
)
def test_other_choices_and_sums_equal_the_plain_loss(spec):
    assert_plain(spec, random_rows("pair", weighted=False))


@pytest.mark.parametrize("name", ON_FILES)
def test_a_spec_is_json_and_builds_the_same_objective(name):
    beside = "sft" if name == "distill" else name  # a sum takes one divergence
    for given in (name, everything(name), [beside, everything(name) | {"weight": 0.5}]):
        spec = json.loads(json.dumps(build_objective(given).spec()))
        assert build_objective(spec).spec() == spec
        assert run(spec, rows_for(name)).metrics == run(given, rows_for(name)).metrics


@pytest.mark.parametrize("name", ON_FILES)
def test_a_pack_loss_never_reads_a_value_back_from_its_device(name):
    # Tensors on the meta device have no values, so any attempt to wait for one raises.
    objective, rows = build_objective(everything(name)), rows_for(name)
    host, device = Batch(rows, torch.float32), Batch(rows, torch.float32, device="meta")
    probes = objective.probes(host.examples, None)
    pack_loss = objective.begin(host.examples, host.probed(probes, objective.needs) if probes else None)
    loss = pack_loss(device.scores([3, 1], objective.needs), Totals())
    assert (loss.is_meta, loss.requires_grad, loss.dtype, loss.shape) == (True, True, torch.float32, ())


@pytest.mark.parametrize("name", [name for name, term in BUILTINS.items() if "pair" in term.accepts])
def test_margins_that_overflow_a_naive_exponential_stay_finite(name):
    rows = [pair(-2000.0, -1.0, -3.0, -900.0), pair(0.0, -2500.0, -1200.0, 0.0)]
    for row in rows:
        row.replies[0].reward, row.replies[1].reward = 500.0, 0.0
    result = run(name, rows, dtype=torch.float32)
    assert np.isfinite([*result.metrics.values(), *result.grad]).all()


@pytest.mark.parametrize("divergence", ["forward_kl", "js_divergence", "alpha_divergence"])
def test_divergences_stay_finite_far_from_the_reference(divergence):
    result = run({"f_divergence": divergence}, [pair(-400.0, -1.0, -1.0, -400.0)], dtype=torch.float32)
    assert np.isfinite([result.loss, *result.grad]).all()


def test_alpha_divergence_at_one_is_plain_dpo():
    rows = rows_for("dpo")
    assert run({"f_divergence": "alpha_divergence", "f_alpha": 1}, rows).loss == run("dpo", rows).loss


def test_plackett_luce_on_two_answers_is_dpo():
    rows = random_rows("pair")
    assert run("plackett_luce", rows).grad == pytest.approx(run("dpo", rows).grad)

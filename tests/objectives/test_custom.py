"""A user's own objective, from Python and by import path."""

import json
import re
import sys

import pytest
import torch
from objectives.harness import labelled, pair, profile, run, splits
from torch.nn.functional import logsigmoid

from preftune.core.errors import InputError
from preftune.objectives import PairObjective, UnpairedObjective, build_objective

ROWS = [pair([-1.0, -0.5], -3.0, [-2.0, -0.5], -2.5, weight=2.0), pair(-2.0, -1.0, -2.5, -4.0)]
MODULE = """
from __future__ import annotations
from typing import Literal
from preftune.objectives import PairObjective

def hinge(chosen, rejected, beta: float = 0.1, side: Literal["up", "down"] = "up"):
    return (1 - beta * (chosen.logratio - rejected.logratio)).relu()

class Hinge(PairObjective):
    margin: float = 5.0

    def loss(self, chosen, rejected):
        return (self.margin - self.reward_margin(chosen, rejected)).relu()

preset = Hinge(margin=1.0)
"""


def own_dpo(chosen, rejected, beta=0.1, margin=0):
    lead = beta * (chosen.logratio - rejected.logratio)
    return -logsigmoid(lead - margin), {"beyond_margin": lead > margin}


class OwnSimpo(PairObjective):
    needs_reference = False
    beta: float = 2.0
    margin: float = 0.5

    def reward(self, answers):
        return self.beta * answers.logp / answers.length

    def loss(self, chosen, rejected):
        return -logsigmoid(self.reward_margin(chosen, rejected) - self.margin)


class OwnApo(UnpairedObjective):
    def loss(self, answers, desirable):
        return torch.sigmoid(torch.where(desirable, -1, 1) * self.reward(answers))


class OwnRpo(PairObjective):
    needs_rewards = True

    def loss(self, chosen, rejected):
        return (self.reward_margin(chosen, rejected) - chosen.data_reward + rejected.data_reward) ** 2


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    (tmp_path / "my_losses.py").write_text(MODULE)
    yield tmp_path
    sys.modules.pop("my_losses", None)


@pytest.mark.parametrize(
    ("own", "builtin"),
    [
        (own_dpo, "dpo"),
        ({"name": own_dpo, "beta": 0.4, "sft_weight": 0.3}, {"beta": 0.4, "sft_weight": 0.3}),
        (OwnSimpo, "simpo"),
        (OwnSimpo(margin=1.5), {"name": "simpo", "gamma": 1.5}),
        ({"name": OwnSimpo(margin=1.5), "beta": 3}, {"name": "simpo", "gamma": 1.5, "beta": 3}),
        (OwnApo(desirable_weight=2), {"name": "apo_zero_unpaired", "desirable_weight": 2}),
        ([own_dpo, {"name": OwnSimpo, "weight": 2}], ["dpo", {"name": "simpo", "weight": 2}]),
    ],
)
def test_an_own_objective_equals_the_built_in_that_it_restates(own, builtin):
    expected = run(builtin, ROWS)
    spec = json.loads(json.dumps(build_objective(own).spec()))
    for given in (own, spec):
        for packs in splits(len(ROWS)):
            result = run(given, ROWS, packs)
            assert result.grad == pytest.approx(expected.grad)
            for name in ("loss", "rewards/chosen", "rewards/std", "logps/rejected"):
                assert result.metrics[name] == pytest.approx(expected.metrics[name])


def test_own_metrics_and_losses_are_reported_by_name():
    metrics = run([{"name": own_dpo, "margin": 0.1}, OwnSimpo], ROWS).metrics
    assert metrics["beyond_margin"] == 0.5
    assert metrics["loss"] == pytest.approx(metrics["loss/own_dpo"] + metrics["loss/OwnSimpo"])


def test_a_class_declares_what_it_needs():
    assert not build_objective(OwnSimpo).needs.reference
    assert build_objective(OwnApo).splits_pairs
    assert run(OwnApo, [labelled(-1.0, -1.0, True)]).loss == 0.5
    with pytest.raises(InputError, match="needs a reward for every answer"):
        build_objective(OwnRpo).check(profile(pair=2, no_reward=2), batch_size=2, reference_from_data=False)


def test_two_lambdas_stay_apart_in_a_spec():
    losses = [lambda chosen, rejected: -chosen.logp, lambda chosen, rejected: rejected.logratio]
    spec = build_objective(losses).spec()
    assert spec == build_objective(losses).spec()
    metrics = run(spec, ROWS).metrics
    assert metrics["loss"] == pytest.approx((2 * 1.5 + 2) / 2 + (2 * -0.5 + 3) / 2)
    assert metrics["rewards/rejected"] == pytest.approx((-0.5 + 3) / 2)


@pytest.mark.parametrize(
    "spec", ["my_losses:hinge", {"name": "my_losses:Hinge", "margin": 1}, "my_losses:preset"], ids=str
)
def test_an_import_path_is_found_in_the_current_folder(folder, spec):
    again = build_objective(spec).spec()
    assert again["name"].startswith("my_losses:")
    assert run(spec, ROWS).loss == run(again, ROWS).loss == pytest.approx(run("hinge", ROWS).loss)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("my_loses:hinge", "objective.name: cannot import my_loses"),
        ("my_losses:hing", "my_losses has no hing. Did you mean hinge?"),
        ("./my_losses.py:hinge", "is no import path"),
        ("my_losses.hinge", "give an import path such as my_losses:my_loss"),
        ("broken:loss", "SyntaxError"),
        ("my_losses:f.<locals>.g", "cannot be imported"),
        ({"name": "my_losses:hinge", "side": "left"}, "objective.side: should be 'up' or 'down'"),
        ({"name": "my_losses:hinge", "beta": 0}, "objective.beta: should be greater than 0"),
        ({"name": "my_losses:Hinge", "margn": 1}, "objective.margn: unknown key. Did you mean margin?"),
    ],
    ids=str,
)
def test_a_wrong_import_path_or_parameter_says_what_is_wrong(folder, spec, message):
    (folder / "broken.py").write_text("def loss(:")
    with pytest.raises(InputError, match=re.escape(message)):
        build_objective(spec)


def takes_a_tensor(chosen, rejected, scale: torch.Tensor | None = None):
    return chosen.logp


def takes_an_unknown_type(chosen, rejected, scale: "Absent" = 1):  # noqa: F821
    return chosen.logp


class HoldsATensor(OwnSimpo):
    scale: torch.Tensor | None = None


class ReadsTheReference(OwnSimpo):
    def loss(self, chosen, rejected):
        return -chosen.logratio


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (lambda chosen, rejected: -chosen.logp.mean(), "Do not sum or average"),
        (lambda chosen, rejected: None, "got NoneType"),
        (lambda chosen, rejected: (chosen.logp, rejected.logp), "a dict of metrics"),
        (lambda chosen, rejected: (chosen.logp, {"gap": 1.0}), "`gap` must be a tensor"),
        (lambda chosen, rejected: (chosen.logp, {"step": chosen.logp}), "a name that preftune logs"),
        (lambda chosen, rejected: (chosen.logp, {"rewards/chosen": chosen.logp}), "a name that preftune logs"),
        (takes_a_tensor, "a parameter of takes_a_tensor has a type that a config cannot hold"),
        (HoldsATensor, "a parameter of HoldsATensor has a type that a config cannot hold"),
        (takes_an_unknown_type, "'Absent' is not defined"),
        (lambda chosen, rejected: chosen.ref_logp, "has no gradient"),
        (lambda chosen, rejected: chosen.logprob, "failed on a trial batch (AttributeError"),
        (lambda chosen, rejected: chosen.data_reward, "needs_rewards = True"),
        (lambda pairs: pairs, "must take (chosen, rejected)"),
        (lambda chosen, rejected, **more: chosen.logp, "must take (chosen, rejected)"),
        (lambda chosen, rejected, weight=1: chosen.logp, "cannot be called `weight`"),
        (lambda chosen, rejected, sft_weight=1: chosen.logp, "`sft_weight`. Rename it"),
        (lambda chosen, rejected, scale: chosen.logp, "objective.scale: this key is required"),
        ({"name": lambda chosen, rejected: chosen.logp, "beta": 1}, "the function has no such parameter"),
        (lambda chosen, rejected, bend=torch.relu: bend(chosen.logp), "go into the run's config"),
        (ReadsTheReference, "needs_reference = False"),
        (PairObjective, "needs a `loss` method"),
        (torch.nn.Identity(), "a subclass of PairObjective"),
    ],
)
def test_a_mistake_in_an_own_objective_shows_when_it_is_built(spec, message):
    with pytest.raises(InputError, match=re.escape(message)):
        build_objective(spec)

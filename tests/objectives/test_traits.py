import re

import pytest

from preftune.config import load_config
from preftune.evaluation import health
from preftune.objectives import build_objective
from preftune.objectives.term import BUILTINS
from preftune.objectives.traits import Traits


def traits(spec):
    return Traits.of(build_objective(spec).spec())


@pytest.mark.parametrize(
    ("spec", "reward"),
    [
        ("dpo", (0.1, False, 0.1)),
        ("dpop", (0.1, False, 0.5)),
        ("ipo", (0.1, True, 0.1)),
        ("orpo", (0.1, True, None)),
        ("cpo", (0.1, False, None)),
        ("ftpo", (0.1, False, None)),
        (["sft", {"name": "simpo", "beta": 2.0}], (2.0, True, None)),
    ],
    ids=str,
)
def test_what_the_reward_is(spec, reward):
    found = traits(spec)
    assert (found.beta, found.per_token, found.logged_beta) == reward


def test_the_default_learning_rate_falls_with_width_and_is_higher_for_lora():
    found = [traits("dpo").default_lr(width, lora=lora) for width in (8192, 4096, 64) for lora in (False, True)]
    assert found == [2.5e-7, 2.5e-6, 5e-7, 5e-6, 5e-6, 5e-5]


def test_a_users_objective_is_not_imported():
    assert Traits.of({"name": "absent_module:loss", "beta": 0.3}).logged_beta == 0.3


@pytest.mark.parametrize("spec", [*BUILTINS, ["sft", "dpo"]], ids=str)
def test_advice_names_only_settings_that_the_objective_takes(spec, tmp_path):
    own = traits(spec)
    advice = own.advice(*health._GENTLER, *health._LENGTH_BLIND) + health._collapse(1, 1, own).advice
    keys = re.findall(r"objective[.\w]*\w", advice)
    assert bool(keys) == (spec not in ("sft", "ftpo", "reward_model", "distill"))
    for key in keys:
        setting = f"{key}={'true' if key.endswith('average') else 0.3}"
        before = build_objective(spec).spec()
        assert build_objective(load_config(None, {"objective": before}, [setting]).objective).spec() != before

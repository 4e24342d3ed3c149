"""Configs and data that cannot work are refused, with what would."""

import re

import pytest
from objectives.harness import profile

from preftune.core.errors import InputError
from preftune.core.types import Needs
from preftune.objectives import build_objective


def check(spec, batch_size=8, reference_from_data=False, **counts):
    objective = build_objective(spec)
    return objective.check(profile(**counts), batch_size=batch_size, reference_from_data=reference_from_data)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("smipo", "objective.name: unknown objective 'smipo'. Did you mean simpo?"),
        ("KTO", "Did you mean kto?"),
        ({"name": None}, "objective.name: expected an objective's name"),
        (3, "objective.name: expected an objective's name"),
        ({"bta": 0.1}, "objective.bta: unknown key. Did you mean beta?"),
        ({"beta": 0}, "objective.beta: should be greater than 0"),
        ({"beta": float("nan")}, "objective.beta: should be a finite number"),
        ({"beta": "high"}, "objective.beta: should be a valid number"),
        ({"penalty": True}, "objective.penalty: expected a number"),
        ({"beta_chosen": True}, "objective.beta_chosen: expected a number"),
        ({"beta_chosen": 0}, "objective.beta_chosen: should be greater than 0"),
        ({"label_smoothing": 0.5}, "objective.label_smoothing: should be less than 0.5"),
        ({"ld_alpha": 1.5}, "objective.ld_alpha: should be less than or equal to 1"),
        ({"sft_weight": -1}, "objective.sft_weight: should be greater than or equal to 0"),
        ({"f_divergence": "kl"}, "'js_divergence'"),
        ({"name": "exo_pair", "label_smoothing": 0}, "objective.label_smoothing: should be greater than 0"),
        ({"name": "exo_pair", "label_smoothing": 0.5}, "objective.label_smoothing: should be less than 0.5"),
        ({"name": "kto", "desirable_weight": 0, "undesirable_weight": 0}, "are both 0"),
        ({"gamma": 1}, "gamma belongs to simpo"),
        ({"name": "hinge", "label_smoothing": 0.1}, "objective.label_smoothing: hinge does not use this"),
        ({"name": "apo_zero", "length_average": True}, "objective.length_average: apo_zero does not use"),
        ({"name": "aot", "wpo": True}, "objective.wpo: aot does not use this"),
        ({"name": "rpo_sq", "ld_alpha": 0.5}, "objective.ld_alpha: rpo_sq does not use this"),
        (
            {"name": "ftpo", "beta": 0.1},
            "objective.beta: ftpo does not use this. It takes clip_epsilon_logits",
        ),
        ({"name": "dpop", "beta": 0.1}, "objective.beta: dpop would ignore this, because beta_chosen"),
        ({"beta": 0.1, "beta_chosen": 1, "beta_rejected": 1}, "objective.beta: dpo would ignore this"),
        ({"f_alpha": 0.5}, "objective.f_alpha: dpo would ignore this, because it needs f_divergence=alpha_"),
        ({"sft_reduction": "sequence_sum"}, "it needs sft_weight above 0"),
        ({"name": "ftpo", "lambda_mse_target": 0, "tau_mse_target": 1}, "it needs lambda_mse_target above 0"),
        ({"name": "dpo_final_token", "sft_weight": 1, "sft_reduction": "token_mean"}, "one-token answers"),
        ({"weight": 2}, "objective.weight: only the entries of a list"),
        ([], "needs an entry with a weight above 0"),
        ([{"weight": 0}], "needs an entry with a weight above 0"),
        (["dpo", {"name": "sft", "weight": -1}], "objective.1.weight: should be greater than or equal to 0"),
        (["dpo", {"name": "sft", "beta": 1}], "objective.1.beta: sft does not use this"),
        ([["dpo"]], "objective.0.name: expected"),
    ],
    ids=str,
)
def test_a_wrong_config_names_its_key(spec, message):
    with pytest.raises(InputError, match=re.escape(message)):
        build_objective(spec)


def test_the_default_is_dpo_and_a_number_may_be_text():
    assert build_objective(None).spec() == build_objective({}).spec() == build_objective("dpo").spec()
    assert build_objective({"beta": "1e-2"}).spec()["beta"] == 0.01


@pytest.mark.parametrize(
    ("spec", "counts", "row", "works", "fails"),
    [
        ("dpo", {"labelled": 4}, "labelled", "kto, apo_zero_unpaired, sft.", "simpo"),
        ("dpo", {"pair": 4, "labelled": 1}, "labelled", "kto", "simpo"),
        ("simpo", {"single": 4}, "single", "is: sft.", "kto"),
        ("kto", {"ranked": 4, "no_reward": 4}, "ranked", "dpo, plackett_luce", "rpo_sq"),
        ("rpo_sq", {"pair": 4, "no_reward": 1}, "no_reward", "dpo", "rpo_fwd_kl"),
        ("aot", {"pair": 4, "weighted": 2}, "weighted", "dpo", "aot_unpaired"),
        ("ftpo", {"pair": 4}, "pair", "dpo", "dpo_final_token"),
        ("dpo", {"final_token": 4}, "final_token", "is: ftpo, dpo_final_token.", "sft"),
        (["kto", "dpo"], {"labelled": 4}, "labelled", "kto", "simpo"),
        ("sft", {"final_token": 4, "pair": 1}, "final_token", "keep one kind", "dpo"),
    ],
)
def test_unsuitable_data_names_a_row_and_what_would_work(spec, counts, row, works, fails):
    with pytest.raises(InputError) as error:
        check(spec, **counts)
    assert f"{row}.jsonl, line 7" in str(error.value)
    assert works in str(error.value)
    assert fails not in str(error.value)


@pytest.mark.parametrize(
    ("spec", "settings", "message"),
    [
        ("kto", {"batch_size": 1, "pair": 4}, "apo_zero_unpaired"),
        ("aot", {"batch_size": 1, "pair": 4}, "Raise train.batch_size, or use dpo"),
        ("aot_unpaired", {"batch_size": 1, "pair": 4}, "train.batch_size=1"),
        ("kto", {"reference_from_data": True, "pair": 4}, "reference.mode=auto, or apo_zero_unpaired"),
        ("ftpo", {"reference_from_data": True, "final_token": 4}, "or dpo_final_token"),
        ({"ld_alpha": 0.5}, {"reference_from_data": True, "pair": 4}, "or remove ld_alpha"),
        ({"name": "aot", "ld_alpha": 0.5}, {"reference_from_data": True, "pair": 4}, "or remove ld_alpha"),
        ("simpo", {"reference_from_data": True, "pair": 4}, "Remove reference.mode=data"),
        ("dpo", {"reference_from_data": True, "pair": 4, "no_ref_logp": 1}, "no_ref_logp.jsonl, line 7"),
    ],
)
def test_unsuitable_settings_name_the_fix(spec, settings, message):
    with pytest.raises(InputError, match=re.escape(message)):
        check(spec, **settings)


def test_suitable_data_and_settings_pass_in_silence():
    assert check("dpo", batch_size=1, reference_from_data=True, pair=2, ranked=2, weighted=1) == []
    assert check("apo_zero_unpaired", batch_size=1, reference_from_data=True, pair=4) == []
    assert check(["simpo", "aot"], reference_from_data=True, pair=4) == []
    assert check("kto", labelled=4, desirable=4) == []
    assert check("kto", labelled=21, desirable=11, undesirable=10) == []
    assert check({"name": "kto", "desirable_weight": 3}, pair=4) == []


@pytest.mark.parametrize(
    ("desirable", "undesirable", "key", "low", "high"),
    [(2000, 10000, "desirable_weight", 5, 6.67), (9000, 3000, "undesirable_weight", 2.25, 3)],
)
def test_class_imbalance_warns_with_weights_that_end_the_warning(desirable, undesirable, key, low, high):
    counts = {"labelled": 12000, "desirable": desirable, "undesirable": undesirable}
    (warning,) = check("kto", **counts)
    assert f"{desirable:,} desirable and {undesirable:,} undesirable" in warning
    assert f"objective.{key} from {low} to {high}." in warning
    assert check({"name": "kto", key: low}, **counts) == check({"name": "kto", key: high}, **counts) == []
    assert check({"name": "kto", key: 1.1 * high}, **counts)


def test_data_that_part_of_the_objective_cannot_use_warns():
    assert "2 of 5 rows" in check("dpo_final_token", final_token=5, several_chosen=2)[0]
    assert check("ftpo", final_token=5, several_chosen=2) == []
    assert "has none" in check("sft", labelled=3, undesirable=3)[0]
    assert "no effect" in check({"name": "kto", "undesirable_weight": 2}, labelled=3, desirable=3)[0]


@pytest.mark.parametrize(
    ("spec", "needs"),
    [
        (["simpo", "cpo", "orpo", "sft"], Needs(reference=False)),
        (["simpo", "dpo"], Needs()),
        ({"ld_alpha": 0.5}, Needs(reference_tokens=True)),
        ({"wpo": True}, Needs(log_sum_sq=True)),
        ({"wpo": True, "ld_alpha": 0.5}, Needs(reference_tokens=True, log_sum_sq=True)),
        ("dpo_final_token", Needs()),
        ("ftpo", Needs(logits=True)),
    ],
)
def test_an_objective_asks_only_for_what_it_uses(spec, needs):
    assert build_objective(spec).needs == needs


@pytest.mark.parametrize(
    ("spec", "splits_pairs", "shuffle"),
    [
        ("dpo", False, "prompts"),
        ("sft", False, "prompts"),
        ("kto", True, "examples"),
        ("apo_zero_unpaired", True, "prompts"),
        (["sft", "kto"], True, "examples"),
        (["dpo", "kto"], False, "examples"),
    ],
)
def test_pairs_are_split_only_when_no_entry_needs_them_whole(spec, splits_pairs, shuffle):
    objective = build_objective(spec)
    assert (objective.splits_pairs, objective.default_shuffle) == (splits_pairs, shuffle)

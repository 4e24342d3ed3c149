"""Values worked on paper, and the ways in which losses and metrics go wrong in preference trainers."""

import math
from dataclasses import replace

import numpy as np
import pytest
from objectives.harness import Batch, Reply, Row, final_token, labelled, pair, run, splits

from preftune.core.types import Answer, Example, Totals
from preftune.objectives import build_objective


@pytest.mark.parametrize(("name", "loss"), [("sigmoid", 0.437488), ("hinge", 0.4), ("ipo", 1.0)])
def test_a_log_ratio_gap_of_six(name, loss):
    assert run(name, [pair(-1.0, -7.0, -4.0, -4.0)]).loss == pytest.approx(loss, abs=1e-6)


def test_the_metrics_of_a_margin_that_grows_while_the_chosen_answer_falls():
    row = pair([-5.0, -4.0, -6.0], -30.0, [-3.0, -3.0, -4.0], -10.0)
    row.replies[0].correct, row.replies[1].correct = [True, False, True], [False]
    assert run("dpo", [row]).metrics == pytest.approx(
        {
            "loss": math.log(1 + math.exp(-1.5)),
            "tokens": 4,
            "rewards/chosen": -0.5,
            "rewards/rejected": -2.0,
            "rewards/margins": 1.5,
            "rewards/accuracies": 1.0,
            "rewards/mean": -1.25,
            "rewards/std": 1.5 / math.sqrt(2),
            "rewards/penalty": 0.0,
            "logps/chosen": -15.0,
            "logps/rejected": -30.0,
            "logps/accuracies": 1.0,
            "token_accuracy": 2 / 3,
        }
    )


def test_reward_accuracy_is_not_likelihood_accuracy():
    metrics = run("dpo", [pair(-10.0, -5.0, -12.0, -5.0)]).metrics
    assert (metrics["rewards/accuracies"], metrics["logps/accuracies"]) == (1, 0)


def test_at_the_reference_the_loss_is_ln_2_and_nothing_is_right():
    metrics = run("dpo", [pair(-2.0, -3.0, -2.0, -3.0)]).metrics
    assert (metrics["loss"], metrics["rewards/accuracies"]) == (pytest.approx(math.log(2)), 0)


def test_round_off_does_not_switch_the_penalty_on():
    def chosen_gradient(fall):
        return run("dpop", [pair(-1.0 - fall, -2.0, -1.0, -2.0)]).grad[0]

    assert chosen_gradient(5e-5) == pytest.approx(-0.25, rel=1e-3)
    assert chosen_gradient(2e-4) == pytest.approx(-25.25, rel=1e-2)


@pytest.mark.parametrize("tau", [0.05, 0.3])
def test_discopop_starts_by_lowering_the_margin_when_its_tau_is_small(tau):
    grad_logits = (1 - math.log(2)) / (4 * tau) - 0.75
    assert (grad_logits > 0) == (tau < 0.1)
    result = run({"name": "discopop", "discopop_tau": tau}, [pair(-2.0, -3.0, -2.0, -3.0)])
    assert result.grad == pytest.approx([0.1 * grad_logits, -0.1 * grad_logits])


def test_the_sft_term_is_a_mean_over_the_whole_batchs_tokens():
    rows = [pair([-1.0] * 2, -1.0, [-1.0] * 2, -1.0), pair([-3.0] * 40, -1.0, [-3.0] * 40, -1.0)]
    for packs in splits(2):
        metrics = run({"sft_weight": 0.5}, rows, packs).metrics
        assert metrics["sft_loss"] == pytest.approx(122 / 42)
        assert metrics["preference_loss"] == pytest.approx(math.log(2))
        assert metrics["loss"] == pytest.approx(math.log(2) + 61 / 42)


def test_batches_pool_by_their_sizes():
    right, wrong = pair(-1.0, -7.0, -4.0, -4.0), pair(-7.0, -1.0, -4.0, -4.0)
    totals = Totals()
    for rows in ([right, right, right, wrong], [wrong]):
        totals.merge(run("hinge", rows).totals)
    metrics = build_objective("hinge").report(totals)
    assert metrics["rewards/accuracies"] == pytest.approx(0.6)
    assert metrics["loss"] == pytest.approx((3 * 0.4 + 2 * 1.6) / 5)
    assert metrics["rewards/std"] == pytest.approx(np.std([0.3, -0.3] * 5, ddof=1))
    assert metrics["tokens"] == 10


def test_no_batches_give_no_metrics():
    assert build_objective("dpo").report(Totals()) == {}


def test_a_weight_scales_its_own_loss_and_no_other_metric():
    light, heavy = (run("dpo", [pair(-1.0, -7.0, -4.0, -4.0, weight=weight)]).metrics for weight in (1, 3))
    assert heavy == pytest.approx(light | {"loss": 3 * light["loss"]})


@pytest.mark.parametrize("name", ["dpo", "kto", "aot", "plackett_luce", "simpo"])
def test_a_loss_that_is_not_finite_shows_in_the_report(name):
    rows = [pair(math.nan, -2.0, -1.0, -2.0), pair(-1.0, -2.0, -1.0, -2.0)]
    assert math.isnan(run(name, rows, [[0], [1]]).metrics["loss"])


def test_ranked_metrics_average_over_each_examples_pairs_first():
    ranked = Row([Reply([x], [-5.0], rank=rank) for x, rank in [(-1.0, 0), (-4.0, 1), (-2.0, 2)]])
    metrics = run({"beta": 1}, [ranked, pair(-6.0, -5.0, -5.0, -5.0)]).metrics
    assert metrics["rewards/accuracies"] == pytest.approx((2 / 3 + 0) / 2)
    assert metrics["rewards/chosen"] == pytest.approx(((4 + 4 + 1) / 3 - 1) / 2)
    assert metrics["rewards/std"] == pytest.approx(np.std([4, 1, 3, -1, 0], ddof=1))


def test_a_sum_names_each_loss_and_takes_other_metrics_from_the_first_to_report_them():
    spec = ["sft", {"name": "hinge", "weight": 2}, {"name": "hinge", "beta": 0.05, "weight": 0}, "dpo"]
    metrics = run(spec, [pair(-1.0, -7.0, -4.0, -4.0)]).metrics
    losses = {"loss/sft": 1.0, "loss/hinge": 0.4, "loss/hinge_2": 0.7, "loss/dpo": 0.437488, "loss": 2.237488}
    assert {name: metrics[name] for name in losses} == pytest.approx(losses, abs=1e-6)
    assert (metrics["rewards/margins"], metrics["rewards/penalty"]) == pytest.approx((0.6, 0))


def test_sft_on_undesirable_answers_alone_is_zero_with_a_gradient():
    result = run("sft", [labelled(-2.0, -2.0, False)])
    assert result.metrics == {"loss": 0, "tokens": 1, "logps/rejected": -2.0}
    assert list(result.grad) == [0]


def test_ftpo_metrics():
    row = final_token([3.0, 1.0, 0.0, 2.0, -1.0], [3.0, 0.0, 0.0, 0.0, -1.0], [0, 1, 4], 2)
    preference = (0.5 * math.log(1 + math.e) + math.log(1 + math.exp(3))) / 3
    assert run("ftpo", [row]).metrics == pytest.approx(
        {
            "loss": preference + 0.4 * 4 + 0.05 * 0.25 / 4,
            "tokens": 4,
            "preference_loss": preference,
            "chosen_win": 2 / 3,
            "ftpo/mse": 4,
            "ftpo/mse_target": 0.25 / 4,
            "ftpo/margin": 1,
            "ftpo/margin_win": 1 / 3,
            "ftpo/active_weight": 0.5,
        }
    )
    assert run("dpo_final_token", [row]).metrics["chosen_win"] == 1


THREE = [labelled(-1.0, -2.0, True), labelled(-3.0, -2.5, False), labelled(-2.0, -2.0, True)]


def test_kto_gives_every_prompt_the_answer_before_its_own():
    probes = build_objective("kto").probes(Batch(THREE).examples, None)
    assert [(probe.prompt[0], probe.answers[0].tokens[0]) for probe in probes] == [(0, 2), (1, 0), (2, 1)]


@pytest.mark.parametrize(("ratios", "kl", "unclamped"), [([3, -1, 1], 1, 1), ([-3, -1, 1], 0, -1)])
def test_kto_clamps_one_estimate_for_the_whole_batch(ratios, kl, unclamped):
    expected = sum(1 / (1 + math.exp(0.1 * gain)) for gain in (1 - kl, kl + 0.5, -kl)) / 3
    for packs in splits(3):
        metrics = run("kto", THREE, packs, mismatch=lambda prompt, _: (ratios[prompt] - 9, -9)).metrics
        assert [metrics[name] for name in ("kl", "kl/unclamped", "loss")] == pytest.approx([kl, unclamped, expected])


def test_kto_on_a_last_batch_of_one_has_no_kl_and_no_absent_class():
    metrics = run("kto", THREE[:1]).metrics
    assert metrics["loss"] == pytest.approx(1 / (1 + math.exp(0.1)))
    assert set(metrics) == {
        "loss",
        "tokens",
        "rewards/chosen",
        "rewards/mean",
        "logps/chosen",
        "token_accuracy",
    }


def test_doubling_a_class_weight_doubles_that_class_gradient():
    ratio = run({"name": "kto", "undesirable_weight": 2}, THREE).grad / run("kto", THREE).grad
    assert ratio == pytest.approx([1, 2, 1])


def test_kto_warns_once_of_neighbours_with_one_prompt_and_only_in_training(caplog):
    objective = build_objective("kto")
    mixed = [labelled(-1.0, -2.0, True, prompt=prompt) for prompt in (0, 1, 0, 1)]
    grouped = [replace(row, prompt=prompt) for row, prompt in zip(mixed, (0, 0, 1, 1), strict=True)]
    assert run(objective, mixed).metrics["kl/same_prompt"] == 0
    for _ in range(5):
        assert run(objective, grouped, train=False).metrics["kl/same_prompt"] == 0.5
    assert not caplog.records
    for _ in range(5):
        run(objective, grouped)
    (warning,) = caplog.records
    assert "train.shuffle=examples" in warning.getMessage()


def test_kto_cuts_a_mismatched_answer_to_fit_and_counts_it():
    rows = [Row([Reply([-1.0] * length, label=True)]) for length in (5, 2, 3, 1)]
    probes = build_objective("kto").probes(Batch(rows).examples, 4)
    assert [probe.answers[0].length for probe in probes] == [1, 3, 2, 3]
    assert run("kto", rows, max_tokens=4).metrics["kl/cut"] == 0.25


@pytest.mark.parametrize(("mask", "kept"), [([1, 0, 1, 1], [1, 0]), ([0, 0, 1, 1], [0, 1])])
def test_a_mismatched_answer_keeps_a_scored_token_and_loses_its_reference(mask, kept):
    answer = Answer(np.arange(4, dtype=np.int32), label=True, ref_logp=-1.0, scored=np.array(mask, bool))
    probe, _ = build_objective("kto").probes([Example(np.zeros(3, np.int32), (answer,))] * 2, 5)
    assert (list(probe.answers[0].scored), probe.answers[0].ref_logp) == (kept, None)


def test_kto_beside_a_pair_objective_is_kto_on_the_split_pairs():
    pairs = [pair(-1.0, -3.0, -2.0, -2.5, weight=2.0), pair(-2.0, -1.0, -2.0, -4.0)]
    split = [
        labelled(reply.policy[0], reply.reference[0], reply.rank == 0, weight=row.weight, prompt=place)
        for place, row in enumerate(pairs)
        for reply in row.replies
    ]
    together, alone = run(["dpo", "kto"], pairs).metrics, run("kto", split).metrics
    assert (together["loss/kto"], together["kl"]) == pytest.approx((alone["loss"], alone["kl"]))


def test_only_objectives_with_a_batch_statistic_probe_and_they_share_the_pass():
    batch = Batch([pair(-1.0, -2.0)] * 3).examples
    assert build_objective(["dpo", "bco_pair", "apo_zero_unpaired"]).probes(batch, None) == []
    shared = build_objective(["aot", "aot_unpaired", {"name": "bco_pair", "reward_shift": True}])
    assert shared.probes(batch, None) == batch

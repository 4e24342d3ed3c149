"""The held-out figures, on log-probabilities that a reader can check by hand."""

from dataclasses import replace

import numpy as np
import pytest

from preftune.core.types import Answer, Example
from preftune.evaluation.comparison import Comparison, Scored
from preftune.evaluation.health import held_out_findings
from preftune.evaluation.samples import Sample, Samples
from preftune.evaluation.statistics import mean_of
from preftune.evaluation.verdict import Verdict
from preftune.objectives import build_objective
from preftune.objectives.traits import Traits


def scored(prompt, before, after, lengths=None, label=None, final_token=False, ranks=None):
    """Summed log-probabilities, best answer first."""
    lengths = lengths or [1] * len(before)
    ranks = ranks or (range(len(before)) if label is None else [None])
    answers = [
        Answer(np.full(size, rank or 0, np.int32), rank, label) for size, rank in zip(lengths, ranks, strict=True)
    ]
    example = Example(np.array([prompt], np.int32), tuple(answers), final_token=final_token, source=f"row {prompt}")
    spread = (
        [np.full(size, total / size) for total, size in zip(sums, lengths, strict=True)] for sums in (before, after)
    )
    return Scored(example, *spread)


def figures(rows, **reward):
    return Comparison(rows, Traits(**reward)).metrics()


def judged(rows, samples=None):
    metrics = figures(rows) | (samples.metrics() if samples else {})
    return Verdict.decide(
        metrics, held_out_findings(metrics, samples, Traits.of(build_objective().spec()), 0)
    ).to_json()


def samples_of(before, after):
    def side(answers):
        return [Sample(tokens, str(tokens), ended=tokens[-1] == 99) for tokens in answers]

    return Samples(side(before), side(after), [0.0] * len(before))


RIGHT = [scored(prompt, (-10, -10), (-10, -12), (5, 5)) for prompt in range(30)]
FLUENT = [[*range(prompt * 8, prompt * 8 + 8), 99] for prompt in range(8)]


def test_looping_samples_are_worse_even_at_accuracy_one():
    result = judged(RIGHT, samples_of(FLUENT, [[1, 2] * 32] * 8))
    assert (result["rewards/accuracies"], result["verdict"]) == (1, "worse")
    assert (result["samples/ended_before"], result["samples/ended"]) == (1, 0)
    assert result["samples/repetition"] == pytest.approx(1 - 2 / 61)
    advice = result["findings"][0]["advice"]
    assert all(remedy in advice for remedy in ("optim.lr", "objective.beta", "objective.sft_weight"))


@pytest.mark.parametrize("answers", [FLUENT, [[1, 2] * 32] * 8], ids=["fluent", "looping all along"])
def test_unchanged_samples_are_said_and_are_no_harm(answers):
    result = judged(RIGHT, samples_of(answers, answers))
    assert (result["verdict"], [one["check"] for one in result["findings"]]) == ("better", ["unchanged"])


@pytest.mark.parametrize(
    ("sign", "spoil"),
    [
        ("8 of 8 loop", lambda one: replace(one, tokens=one.tokens * 4)),
        ("8 of 8 do not end", lambda one: replace(one, ended=False)),
        ("8 of 8 are empty", lambda one: replace(one, text=" ")),
        ("their diversity fell", lambda one: replace(one, tokens=FLUENT[0])),
    ],
)
def test_each_sign_of_degeneration_is_named(sign, spoil):
    fluent = samples_of(FLUENT, FLUENT)
    result = judged(RIGHT, replace(fluent, after=[spoil(one) for one in fluent.after]))
    assert result["verdict"] == "worse"
    assert sign in result["findings"][0]["evidence"]


@pytest.mark.parametrize(("spoilt", "verdict"), [(5, "better"), (6, "worse")])
def test_a_fault_must_appear_in_six_of_sixteen_samples(spoilt, verdict):
    answers = FLUENT * 2
    cut_off = [tokens[:-1] for tokens in answers[:spoilt]]
    assert judged(RIGHT, samples_of(answers, cut_off + answers[spoilt:]))["verdict"] == verdict


@pytest.mark.parametrize(("tokens", "warns"), [(4, True), (100, False)])
def test_a_large_fall_of_the_chosen_answer_warns_and_a_small_one_does_not(tokens, warns):
    result = judged([scored(prompt, (-10, -10), (-15, -30), (tokens, tokens)) for prompt in range(30)])
    assert [result[f"rewards/{name}"] for name in ("margins", "chosen", "rejected")] == pytest.approx([1.5, -0.5, -2])
    assert (result["logps/chosen_change"], result["logps/rejected_change"]) == pytest.approx((-5, -20))
    assert ["sft_weight" in finding["advice"] for finding in result["findings"]] == [True] * warns
    assert result["verdict"] == ("unclear" if warns else "better")


def test_reward_accuracy_is_not_likelihood_accuracy():
    found = figures([scored(0, (-12, -5), (-10, -5))])
    assert (found["rewards/accuracies"], found["logps/accuracies_before"], found["logps/accuracies"]) == (1, 0, 0)


def test_a_tie_counts_a_half():
    rows = [scored(0, (-3, -4), (-3, -4 - 1e-5)), scored(1, (-3, -4), (-2, -4))]
    assert figures(rows)["rewards/accuracies"] == 0.75


def test_accuracy_is_split_by_length_beside_the_baseline():
    rows = [scored(prompt, (-9, -9), (-8, -9), (6, 2)) for prompt in range(54)]
    rows += [scored(prompt, (-9, -9), (-9, -8), (2, 6)) for prompt in range(54, 60)]
    result = judged(rows)
    assert (result["length/accuracies"], result["rewards/accuracies"]) == pytest.approx((0.9, 0.9))
    assert (result["rewards/accuracies_chosen_longer"], result["rewards/accuracies_chosen_shorter"]) == (1, 0)
    assert (result["verdict"], result["findings"][0]["check"]) == ("unclear", "length")


def test_a_length_averaged_reward_is_judged_per_token():
    rows = [scored(0, (-50, -50), (-54, -52), (8, 2))]
    assert figures(rows)["rewards/accuracies"] == 0
    assert figures(rows, per_token=True, beta=2)["rewards/margins"] == pytest.approx(2 * (-0.5 + 1))


def test_more_pairs_on_the_same_prompts_do_not_narrow_the_interval():
    rows = [scored(prompt, (-5, -5), (-4 if prompt % 3 else -6, -5)) for prompt in range(30)]
    once, repeated = figures(rows), figures(rows * 10)
    assert repeated["rewards/accuracies_interval"] == pytest.approx(once["rewards/accuracies_interval"])
    assert figures(rows[::-1]) == once


def test_intervals_cover_the_truth_about_95_times_in_100():
    random, covered = np.random.default_rng(1), 0
    for _ in range(100):
        values = np.repeat(random.normal(size=40), 2) + random.normal(size=80) / 10
        low, high = mean_of("x", values, np.repeat(np.arange(40), 2))["x_interval"]
        covered += low < 0 < high
    assert 90 <= covered < 100


def test_a_perfect_score_on_few_prompts_is_not_certain():
    result = judged(RIGHT[:8])
    assert result["rewards/accuracies_interval"] == pytest.approx([0.676, 1], abs=1e-3)
    assert result["verdict"] == "unclear"
    assert "cannot tell" in result["summary"][0]


def test_moving_against_the_labels_is_worse():
    assert judged([scored(prompt, (-10, -10), (-10, -8)) for prompt in range(30)])["verdict"] == "worse"


def test_losing_before_the_judge_is_worse_whatever_the_accuracy():
    lost = mean_of("samples/win_rate", [0] * 14 + [1] * 2, range(16), is_share=True)
    assert Verdict.decide(figures(RIGHT) | lost).outcome == "worse"


def test_a_ranked_list_counts_once():
    rows = [scored(0, (-5, -5, -5), (-3, -5, -4)), scored(1, (-5, -5), (-6, -5))]
    assert figures(rows)["rewards/accuracies"] == pytest.approx((2 / 3 + 0) / 2)


def test_labelled_answers_are_ranked_across_prompts():
    changes = [(3, True), (1, True), (2, False), (0, False), (-1, False)]
    found = figures([scored(row, [-9], [change - 9], label=label) for row, (change, label) in enumerate(changes)])
    assert found["rewards/accuracies"] == pytest.approx(5 / 6)
    assert (found["logps/chosen_change"], found["logps/rejected_change"]) == pytest.approx((2, 1 / 3))


def test_many_labelled_answers_each_meet_some_of_the_other_kind():
    rows = [scored(row, [-9], [-9 + row % 2], label=bool(row % 2)) for row in range(400)]
    comparison = Comparison(rows, Traits())
    assert len(comparison.chosen) <= 5000
    assert len({*comparison.chosen, *comparison.rejected}) == 400
    assert (comparison.gap(comparison.rewards) > 0).all()


def test_a_pair_that_was_split_for_kto_is_judged_as_a_pair():
    halves = [scored(p, [-9], [10 * p - 99 + good], label=good) for p in range(4) for good in (True, False)]
    found = figures(halves)
    assert (found["examples"], found["rewards/accuracies"]) == (4, 1)


@pytest.mark.parametrize(("label", "verdict"), [(True, "better"), (False, "worse")])
def test_one_class_alone_is_judged_by_its_likelihood(label, verdict):
    result = judged([scored(prompt, [-9], [-8], label=label) for prompt in range(30)])
    assert "rewards/accuracies" not in result
    assert result["verdict"] == verdict


def test_every_chosen_final_token_meets_the_rejected_one():
    found = figures([scored(0, (-3, -5, -1), (-1, -4, -2), final_token=True, ranks=(0, 0, 1))])
    assert (found["logps/accuracies_before"], found["logps/accuracies"], found["rewards/accuracies"]) == (0, 0.5, 1)
    assert found["logps/rejected_change"] == -1
    assert "length/accuracies" not in found

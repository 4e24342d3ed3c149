"""Choosing the best of several: no flattery, and no harmed winner."""

import numpy as np
import pytest

from preftune.evaluation.rounds import summarize
from preftune.evaluation.statistics import mean_of
from preftune.evaluation.verdict import Headline, Verdict


def verdict_of(right, prompts):
    metrics = mean_of("rewards/accuracies", np.arange(prompts) < right, np.arange(prompts), is_share=True)
    return Verdict.decide(metrics | {"examples": prompts, "prompts": prompts})


@pytest.mark.parametrize("prompts", [20, 25, 40, 60, 150])
def test_the_best_of_eight_that_learnt_nothing_is_seldom_better(prompts):
    best = np.random.default_rng(0).binomial(prompts, 0.5, (100_000, 8)).max(1)
    verdicts = {right: verdict_of(right, prompts) for right in set(best.tolist())}

    def rate(among):
        better = [right for right, one in verdicts.items() if one.as_one_of(among, "runs").outcome == "better"]
        return np.isin(best, better).mean()

    assert rate(8) <= 0.025 < rate(1)


def test_a_real_gain_survives_the_choice():
    alone, chosen = verdict_of(36, 40), verdict_of(36, 40).as_one_of(8, "runs")
    assert (chosen.outcome, chosen.figures["chosen_among"]) == ("better", 8)
    assert 0.5 < chosen.figures["rewards/accuracies_interval"][0] < alone.figures["rewards/accuracies_interval"][0]


def test_the_best_round_is_an_unharmed_one_and_its_interval_is_widened():
    def round_of(number, verdict, gain):
        figures = {
            "prompts": 60,
            "samples/reward_change": gain,
            "samples/reward_change_interval": [gain - 0.1, gain + 0.1],
        }
        return {"round": number, "verdict": verdict, "reward_change": gain}, Verdict(Headline(verdict, "So."), figures)

    rounds = round_of(0, "unclear", 0), round_of(1, "better", 0.11), round_of(2, "mixed", 0.9), round_of(3, "worse", 1)
    summary = summarize(*zip(*rounds, strict=True))
    assert (summary["best"], summary["verdict"]) == (1, "unclear")

"""Rounding noise is never taken for a stale server, and a stale one is found under that noise."""

import numpy as np
import pytest

from preftune.sampling.staleness import Reading, StalenessCheck

TOKENS = 35


def first_problem(seed, step, our_noise, their_noise, stale_from=None, steps=300, deterministic=True):
    """Weights drift by `step` in each update, and each side's rounding is drawn anew. Returns when and what."""
    random = np.random.default_rng(seed)
    start, direction = -random.exponential(2, TOKENS), random.laplace(size=TOKENS)

    def rounded(update, noise):
        return start + update * step * direction + random.laplace(0, noise, TOKENS)

    theirs = rounded(0, their_noise)
    check = StalenessCheck(Reading(rounded(0, our_noise), theirs), half_precision=our_noise > 1e-4)
    for update in range(1, steps):
        if stale_from is None or update < stale_from:
            theirs = rounded(update, their_noise)
        elif not deterministic:
            theirs = rounded(stale_from - 1, their_noise)
        if problem := check.problem_after_update(Reading(rounded(update, our_noise), theirs)):
            return update, problem
        assert check.still_holds(theirs)
    return None


@pytest.mark.parametrize(("ours", "theirs"), [(0.03, 0.03), (0.03, 1e-6), (1e-6, 0.03), (0.03, 0.005), (1e-6, 1e-6)])
@pytest.mark.parametrize("step", [0, 1e-4, 0.01])
def test_a_server_that_follows_is_never_called_stale(ours, theirs, step):
    assert [first_problem(seed, step, ours, theirs) for seed in range(5)] == [None] * 5


@pytest.mark.parametrize(
    ("noise", "step", "deterministic", "within"),
    [(1e-6, 1e-4, True, 1), (0.03, 0.5, True, 1), (0.03, 1e-4, True, 10), (0.03, 0.04, False, 20)],
)
@pytest.mark.parametrize("stale_from", [1, 20])
def test_a_server_that_stops_following_is_found(noise, step, deterministic, within, stale_from):
    for seed in range(5):
        update, _ = first_problem(seed, step, noise, noise, stale_from, deterministic=deterministic)
        assert stale_from <= update < stale_from + within


def test_updates_that_change_nothing_on_either_side_are_not_counted():
    same = Reading([-1.0, -2.0], [-1.02, -1.97])
    check = StalenessCheck(same, half_precision=True)
    assert [check.problem_after_update(same) for _ in range(50)] == [None] * 50


def test_in_bf16_two_sides_that_agree_at_first_may_round_apart():
    check = StalenessCheck(Reading([-1.0, -2.0], [-1.0, -2.0]), half_precision=True)
    assert check.problem_after_update(Reading([-1.02, -2.01], [-0.99, -1.99])) is None


def test_a_server_that_is_back_at_the_first_weights_has_lost_the_latest():
    first, latest = Reading([-1.0, -2.0], [-1.02, -1.97]), Reading([-1.01, -2.02], [-1.0, -1.99])
    check = StalenessCheck(first, half_precision=True)
    assert check.problem_after_update(latest) is None
    assert [check.still_holds(theirs) for theirs in (latest.theirs, [-1.01, -1.99], first.theirs)] == [
        True,
        True,
        False,
    ]


def test_another_model_is_refused_at_once():
    assert StalenessCheck(Reading([-1.0, -2.0], [-3.0, -2.0]), half_precision=False).problem_at_start() == "are 1 off"

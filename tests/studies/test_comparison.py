"""The report's statistics, on numbers worked out on paper."""

import numpy as np
import pytest

from tianshou_like.studies.comparison import estimate, interquartile_mean, probability_of_improvement


def envs(*scores):
    return [np.array(seeds, float) for seeds in scores]


@pytest.mark.parametrize(
    ("scores", "wanted"),
    [
        (envs([100, 1, 4, 6], [3, 8, -50, 2]), (2 + 3 + 4 + 6) / 4),
        (envs([7]), 7),
        # The quartiles cut the first and the last of three at 1/12 from the middle one, which has 4/12.
        (envs([0, 3, 12]), (0 + 4 * 3 + 12) / 6),
        # The lone 1 weighs as much as the other env's four together, of which 2 and 4 lie below the quartile.
        (envs([1], [2, 4, 6, 8]), (2 * 1 + 2 + 4) / 4),
    ],
)
def test_interquartile_mean(scores, wanted):
    assert interquartile_mean(scores) == pytest.approx(wanted)


def test_probability_of_improvement_counts_ties_half_and_weighs_envs_alike():
    # On the first env 2 of the 6 pairs are won and 2 tie; on the second the only pair is won.
    first, second = envs([1, 2, 3], [10]), envs([2, 2], [9])
    assert probability_of_improvement(first, second) == pytest.approx((3 / 6 + 1) / 2)
    assert probability_of_improvement(second, first) == pytest.approx(1 / 4)


def test_the_bootstrap_never_draws_across_envs():
    assert estimate(interquartile_mean, envs([0, 0, 0], [1, 1, 1])).interval == pytest.approx((0.5, 0.5))


def test_the_interval_holds_the_middle_95_percent_of_draws():
    # Each run of the first wins or loses outright, so a draw is Binomial(10, 0.5) / 10. That is at most 0.1
    # with probability 0.011, and at most 0.2 with 0.055.
    found = estimate(probability_of_improvement, envs([0] * 5 + [2] * 5), envs([1, 1]))
    assert (found.value, found.seeds) == (0.5, 2)
    assert found.interval == pytest.approx((0.2, 0.8))


def test_one_seed_on_any_env_gives_no_interval():
    assert estimate(interquartile_mean, envs([1, 2, 3], [4])).interval is None

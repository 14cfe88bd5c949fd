"""BC against numbers worked out on paper."""

import math

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete, MultiDiscrete

import tianshou_like as tl
from tests.policy.paper import assign, backends, bias, linear, steps


def with_chances(space, chances, **settings):
    policy = linear("bc", space, **settings)
    assign(policy.actor, [[0.0]], np.log(chances).tolist())
    return policy


@backends
def test_a_box_is_squashed_and_its_error_is_averaged_over_dimensions(backend):
    policy = linear("bc", Box(0, 4, (2,)), backend=backend)
    assign(policy.actor, [[0.0]], [math.atanh(0.5), 0.0])
    assert policy.predict([0.0]) == pytest.approx([3, 2])
    # Within [-1, 1] the data are (1, 1) and (0.5, -0.5), so the rows' errors are 1.25 / 2 and 0.25 / 2.
    act = [[4.0, 4.0], [3.0, 1.0]]
    assert policy.update(steps(act)).metrics["loss"] == pytest.approx((0.625 + 0.125) / 2)
    assert policy.update(steps(act, weight=[0.2, 1])).metrics["loss"] == pytest.approx((0.125 + 0.125) / 2)


def test_an_unbounded_box_is_not_squashed():
    policy = linear("bc", Box(-np.inf, np.inf, (1,)))
    assign(policy.actor, [[0.0]], [7.0])
    assert policy.predict([0.0]) == [7]
    assert policy.update(steps([[10.0]])).metrics["loss"] == 9


@backends
def test_the_cross_entropy_is_over_legal_actions(backend):
    policy = with_chances(Discrete(3, start=5), [0.5, 0.3, 0.2], backend=backend)
    assert policy.update(steps([6, 7])).metrics["loss"] == pytest.approx(-math.log(0.3 * 0.2) / 2)
    masked = steps([6, 7], mask=[[False, True, True], [True, False, True]])
    assert policy.update(masked).metrics["loss"] == pytest.approx(-math.log(3 / 5 * 2 / 7) / 2)


def test_the_cross_entropy_is_summed_over_choices():
    policy = with_chances(MultiDiscrete([2, 3]), [0.25, 0.75, 0.5, 0.3, 0.2])
    assert policy.update(steps([[0, 1]])).metrics["loss"] == pytest.approx(-math.log(0.25 * 0.3))
    assert policy.predict([0.0]).tolist() == [1, 0]


def test_exploring_samples_the_distribution_that_it_predicts():
    policy = with_chances(Discrete(4), [0.4, 0.3, 0.2, 0.1])
    obs, mask = np.zeros((20_000, 1), np.float32), np.tile([False, True, True, True], (20_000, 1))
    wanted = [0, 3 / 6, 2 / 6, 1 / 6]
    drawn = policy.act(obs, mask=mask, rng=np.random.default_rng(0)).act
    assert np.bincount(drawn) / len(drawn) == pytest.approx(wanted, abs=0.015)
    assert policy.predict_distribution(obs[:1], mask=mask[:1]).probs[0].tolist() == pytest.approx(wanted)


def test_a_step_needs_only_observations_and_actions_and_moves_towards_them():
    policy = linear("bc", lr=0.1)
    assign(policy.actor, [[0.0]], [0.0, 0.0])
    policy.update(tl.Batch(obs=np.zeros((1, 1)), act=np.array([[0.5, -0.5]])))
    assert bias(policy.actor) == pytest.approx([0.1, -0.1])


def test_an_action_that_its_own_mask_forbids_is_refused():
    with pytest.raises(tl.UsageError, match="act holds 6 in a row whose mask forbids it"):
        linear("bc", Discrete(2, start=5)).update(steps([5, 6], mask=[[True, False]] * 2))


@pytest.mark.parametrize(("name", "value"), [("gamma", 0.9), ("reward_clip", 1), ("noise_std", 0.3)])
def test_a_setting_that_would_do_nothing_is_refused(name, value):
    with pytest.raises(tl.UsageError, match=f"{name} would do nothing"):
        linear("bc", Discrete(2), **{name: value})

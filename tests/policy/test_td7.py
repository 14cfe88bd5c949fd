"""TD7 against numbers worked out on paper, and its checkpoints in a run."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box

import tianshou_like as tl
from tests.policy.helpers import BACKENDS
from tests.raw_units import RAW
from tianshou_like.learning import Judge
from tianshou_like.nets.embeddings import avg_l1_norm

LINE = Box(-1, 1, (1,), np.float32)


def linear(**settings):
    """Each network is one linear layer, and all weights are 0. An embedding has two numbers."""
    policy = tl.TD7Policy(LINE, LINE, hidden_sizes=(), embedding_size=2, gamma=0.5, seed=0, **RAW | settings)
    for parameter in policy.parameters():
        parameter.data.zero_()
    return policy


def put(mlp, weight=0, bias=0):
    layer = mlp.layers[0]
    layer.weight.data[:] = torch.tensor(weight)
    layer.bias.data[:] = torch.tensor(bias)


def steps(rew, *, terminated=False, act=0.0):
    n = len(rew)
    return tl.Batch(
        obs=np.ones((n, 1), np.float32),
        act=np.full((n, 1), act, np.float32),
        rew=np.array(rew, np.float32),
        terminated=np.broadcast_to(terminated, n),
        obs_next=-np.ones((n, 1), np.float32),
    )


def test_the_norm_divides_by_the_mean_size():
    assert avg_l1_norm(torch.tensor([[1.0, -3.0], [0.0, 0.0]])).tolist() == [[0.5, -1.5], [0, 0]]


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_embedding_loss_is_the_live_encoders_with_no_norm_on_the_prediction(backend):
    policy = linear(backend=backend)
    put(policy.embeddings.state_net, [[1], [0]], [0, 3])  # z(1) = (0.5, 1.5), and z(-1) = (-0.5, 1.5)
    put(policy.embeddings.state_action_net, [[4, 0, 0], [0, 0, 2]])  # z_sa = (2, 1)
    assert policy.update(steps([0], act=0.5)).metrics["embedding_loss"] == (2.5**2 + 0.5**2) / 2


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_target_is_clipped_to_the_range_that_was_known_at_the_last_move(backend):
    policy = linear(backend=backend, lr=0, target_every=2)
    for critic, value in ((policy.critic1, 10), (policy.critic2, 20)):
        put(critic.head, bias=value)
    for target, value in ((policy.critic1_target, 10), (policy.critic2_target, 20)):
        put(target.head, bias=value)
    # At first y = r. The Huber loss of an error e is e - 0.5, and the critics' losses add up.
    first = policy.update(steps([2, 6]))
    assert first.metrics["critic_loss"] == (7.5 + 3.5) / 2 + (17.5 + 13.5) / 2
    assert policy.update(steps([-1, 3])).priorities.tolist() == [21, 17]
    assert policy.value_range.tolist() == [-1, 6]
    # Now y = r + 0.5 min(10, 6), but for a terminal state.
    assert policy.update(steps([5, 5], terminated=[False, True])).priorities.tolist() == [12, 15]
    assert policy.value_range.tolist() == [-1, 6]
    policy.value_range[1] = 100
    assert policy.update(steps([5, 5])).priorities.tolist() == [10, 10]  # the lower target critic
    assert policy.value_range.tolist() == [-1, 10]


def test_a_small_error_is_squared_and_has_the_least_priority():
    update = linear().update(steps([0.5]))
    assert update.metrics["critic_loss"] == 2 * 0.5**2 / 2
    assert update.priorities.tolist() == [1]


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_actor_climbs_the_mean_critic_through_the_fixed_embedding(backend):
    policy = linear(backend=backend, actor_every=1, critic_lr=0, lr=0.01, bc_weight=0.1)
    put(policy.fixed_embeddings.state_action_net, [[0, 0, 1], [0, 0, 0]])  # z_sa = (a, 0)
    put(policy.critic1.head, [0, 0, -1, 0, 0, 0], 2)  # the lower critic and the first would lower a
    put(policy.critic2.head, [0, 0, 3, 0, 0, 0], 6)
    metrics = policy.update(steps([0], act=-0.5)).metrics
    assert metrics["actor_loss"] == pytest.approx(-4 + 0.1 * 4 * 0.25)
    assert policy.actor.head.layers[0].bias.item() == pytest.approx(0.01)  # Adam's first step, upwards
    assert not any(parameter.any() for parameter in policy.embeddings.parameters())


def test_each_generation_of_embeddings_is_one_move_behind_the_next():
    policy = linear(lr=0, target_every=2)
    generations = (policy.embeddings, policy.fixed_embeddings, policy.target_embeddings)
    for embeddings, mark in zip(generations, (3, 2, 1)):
        put(embeddings.state_net, bias=mark)
    seen = []
    for _ in range(4):
        policy.update(steps([0]))
        seen.append([embeddings.state_net.layers[0].bias[0].item() for embeddings in generations])
    assert seen == [[3, 2, 1], [3, 3, 2], [3, 3, 2], [3, 3, 3]]


def test_the_critics_use_the_fixed_embeddings_and_their_targets_the_older():
    policy = linear(lr=0)
    policy.value_range[:] = torch.tensor([-100, 100])
    for embeddings, mark in (
        (policy.embeddings, 7),
        (policy.fixed_embeddings, 2),
        (policy.target_embeddings, 10),
    ):
        put(embeddings.state_action_net, bias=[mark, 0])
    for critic in (*policy.critics.networks(), *policy.critics.networks(target=True)):
        put(critic.head, [0, 0, 1, 0, 0, 0])
    assert policy.predict_q(np.ones((1, 1)), np.zeros((1, 1))).tolist() == [2]
    assert policy.update(steps([1])).priorities.tolist() == [1 + 0.5 * 10 - 2]


def test_the_judge_compares_worst_episodes_and_eases_its_bar_once():
    judge = Judge()

    def hear(returns, n_episode):
        outcome = judge.passes(np.array(returns), n_episode), judge.has_verdict, judge.bar
        if judge.has_verdict:
            judge.reopen()
        return outcome

    assert hear([-100], 1) == (True, True, -100)
    assert hear([50, -101], 1) == (False, True, -100)
    assert hear([-105], 3) == (False, False, -110)
    assert hear([-111], 3) == (False, True, -110)
    assert hear([5, 9], 3) == (False, False, -110)
    assert hear([7], 3) == (True, True, 5)


def test_the_greedy_action_is_the_checkpoints_and_exploring_the_present_actors():
    policy = linear(lr=0, noise_std=0)

    def actions(bias, episode_return=None):
        put(policy.actor.head, bias=float(np.arctanh(bias)))
        if episode_return is not None:
            policy.on_episodes(np.array([episode_return]), np.array([1]))
        policy.update(steps([0]))
        return pytest.approx([policy.predict([0], deterministic=flag)[0] for flag in (True, False)])

    assert actions(0.1) == [0.1, 0.1]  # no episode has been heard of
    assert actions(0.2, 5) == [0.2, 0.2]
    assert actions(0.3, 4) == [0.2, 0.3]
    assert actions(0.4, 5) == [0.4, 0.4]
    policy.checkpoints = False
    assert actions(0.5, 0) == [0.5, 0.5]


class Scripted(gym.Env):
    """Episodes of a given length."""

    observation_space = action_space = LINE

    def __init__(self, length=10):
        self.length, self.count = length, 0

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.count += 1
        return np.zeros(1, np.float32), 1.0, False, self.count % self.length == 0, {}


def updates_by_step(length, **settings):
    counts = {}
    small = {"hidden_sizes": (), "embedding_size": 2, "batch_size": 4, "start_steps": 10, "eval_every": None}
    tl.train(
        "td7",
        lambda: Scripted(length),
        preset="plain",
        total_steps=60,
        progress=False,
        callbacks=[lambda trainer: counts.setdefault(trainer.updates, trainer.env_steps)],
        **small | settings,
    )
    return {step: updates for updates, step in counts.items() if updates}


def test_updates_come_in_a_burst_after_each_verdict():
    assert updates_by_step(10, judge_from=15, judge_episodes=3) == {20: 10, 30: 20, 60: 50}
    assert updates_by_step(1000, max_held_steps=20) == {30: 20, 50: 40}
    assert updates_by_step(10, checkpoints=False) == {step: step - 10 for step in range(11, 61)}


def test_a_run_whose_updates_all_waited_says_so():
    with pytest.warns(UserWarning, match="no update was made.* 50 env steps"):
        assert updates_by_step(1000) == {}


def test_a_run_samples_by_priority_without_weights():
    trainers = []
    tl.train("td7", Scripted, total_steps=1, eval_every=None, progress=False, callbacks=[trainers.append])
    buffer = trainers[0].collector.buffer
    assert (buffer.prioritized, buffer.alpha, trainers[0].priority_beta) == (True, 0.4, 0)
    tl.train("td7", Scripted, total_steps=1, eval_every=None, progress=False, prioritized=False)


def test_new_steps_get_the_highest_priority_still_stored_once_the_targets_move():
    policy = linear(target_every=2)
    buffer = tl.CachedReplayBuffer(
        8, prioritized=True, alpha=0.5, seed=0, observation_space=LINE, action_space=LINE
    )

    def update_and_add(rew):
        policy.update(steps([0]))
        policy.on_update(buffer)
        buffer.add(tl.Batch(**vars(steps([rew])), truncated=[True]))
        return (buffer.sample(4000).rew == rew).mean()

    buffer.add(tl.Batch(**vars(steps([0])), truncated=[True]))
    for error in (81, 9):
        buffer.update_priorities(buffer.sample(1), [error])
    assert update_and_add(1) == pytest.approx(9 / (3 + 9), abs=0.03)
    buffer.update_priorities(buffer.sample(64), np.full(64, 4))
    assert update_and_add(2) == pytest.approx(2 / (2 + 2 + 2), abs=0.03)

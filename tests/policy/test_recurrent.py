"""Recurrent PPO and A2C against a core that is stepped one row at a time in plain torch."""

import runpy
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete

import tianshou_like as tl
from tests.policy.helpers import assert_same_weights
from tests.toy_envs import Counter
from tianshou_like.nets.recurrent import Recurrent, sequence_starts, shuffle_sequences

Recall = runpy.run_path(str(Path(__file__).parents[2] / "benchmark/recurrent.py"))["Recall"]
kinds = pytest.mark.parametrize("kind", ["lstm", "gru"])
backends = pytest.mark.parametrize("backend", ["auto", "torch"])
RAW = {"normalize_obs": False, "normalize_returns": False, "orthogonal_init": False}


def step_by_step(core, x, state):
    """The outputs of `core` over one sequence, from one row of state, with no padding and no kernel."""
    parts = torch.as_tensor(state)[None].split(core.size, 1)
    hidden, outputs = parts if core.kind == "lstm" else parts[0], []
    for row in x:
        out, hidden = core.rnn(row[None], hidden)
        outputs.append(out)
    return torch.cat(outputs)


def collected(kind, lengths=(3, 5), n_step=22, *, cls=tl.PPOPolicy, collector=tl.Collector, **settings):
    envs = tl.make_envs([partial(Counter, n, end="truncated") for n in lengths], seed=0)
    settings = {"recurrent": kind, "recurrent_size": 5, "hidden_sizes": (6,), "seed": 0} | RAW | settings
    policy = cls(envs.observation_space, envs.action_space, **settings)
    with torch.no_grad():  # with zero biases, the observation 0 would leave no trace in the state
        for name, parameter in policy.body.named_parameters():
            parameter += 0.3 * ("bias" in name)
    collector = collector(policy, envs, tl.CachedReplayBuffer(100, len(lengths)))
    collector.collect(n_step=n_step)
    return policy, collector


def from_the_start(policy, name, length):
    """The output of the actor or the critic at each observation of an episode of Counter."""
    core = getattr(policy.body, f"{name}_core")
    with torch.no_grad():
        x = step_by_step(core, torch.arange(length + 1.0)[:, None], np.zeros(core.state_size, np.float32))
        return getattr(policy, name)(x)


@kinds
@pytest.mark.parametrize("compiled", [True, False])
def test_sequences_of_unequal_length_give_the_outputs_and_gradients_of_each_alone(kind, compiled):
    core, rng = Recurrent(kind, 3, 7, compiled=compiled, seed=0), np.random.default_rng(0)
    starts, rows = [0, 1, 7, 10], 12
    x = torch.tensor(rng.normal(size=(rows, 3)), dtype=torch.float32, requires_grad=True)
    state = rng.normal(size=(rows, core.state_size)).astype(np.float32)
    slopes = torch.tensor(rng.normal(size=(rows, 7)), dtype=torch.float32)

    together, _ = core(x, torch.tensor(np.isin(range(rows), starts)), torch.tensor(state))
    alone = torch.cat([step_by_step(core, x[a:b], state[a]) for a, b in zip(starts, [*starts[1:], rows])])
    torch.testing.assert_close(together, alone, atol=2e-6, rtol=0)
    got, wanted = (
        torch.autograd.grad((y * slopes).sum(), [x, *core.parameters()]) for y in (together, alone)
    )
    torch.testing.assert_close(got, wanted, atol=1e-5, rtol=1e-5)


@kinds
@backends
@pytest.mark.parametrize("collector", [tl.Collector, tl.AsyncCollector])
def test_each_env_carries_its_state_across_collects_and_starts_each_episode_from_zero(
    kind, backend, collector
):
    policy, collector = collected(kind, n_step=7, backend=backend, collector=collector)
    collector.collect(n_step=15)
    steps = collector.buffer.transitions()
    t, act = steps.obs[:, 0].astype(int), steps.act
    assert (np.abs(steps.actor_state).sum(1) == 0).tolist() == (t == 0).tolist()
    np.testing.assert_allclose(steps.value, from_the_start(policy, "critic", 5)[t, 0], atol=1e-5)
    np.testing.assert_allclose(
        steps.log_prob, from_the_start(policy, "actor", 5).log_softmax(1)[t, act], atol=1e-5
    )


@kinds
@backends
@pytest.mark.parametrize("seq_len", [1, 2, None])
def test_before_the_first_update_the_recomputed_outputs_equal_the_collected_ones(kind, backend, seq_len):
    seen = []

    class Spy(tl.PPOPolicy):
        def policy_loss(self, log_prob, old_log_prob, advantage):
            seen.append((log_prob.detach(), old_log_prob))
            return super().policy_loss(log_prob, old_log_prob, advantage)

        def value_loss(self, value, old_value, target):
            seen.append((value.detach(), old_value))
            return super().value_loss(value, old_value, target)

    policy, collector = collected(kind, n_step=4, cls=Spy, seq_len=seq_len, backend=backend, lr=0)
    collector.buffer.clear()  # so that the rollout starts in mid-episode
    collector.collect(n_step=22)
    policy.update(collector.buffer.transitions(), batch_size=8, repeat=2)
    assert sum(len(new) for new, _ in seen) == 2 * 2 * 22
    for new, old in seen:
        torch.testing.assert_close(new, old, atol=1e-5, rtol=0)


@kinds
@backends
def test_a_time_limit_and_a_cut_bootstrap_from_the_memory_of_their_own_episode(kind, backend):
    targets = []

    class Spy(tl.PPOPolicy):
        def value_loss(self, value, old_value, target):
            targets.append(sorted(target.tolist()))
            return super().value_loss(value, old_value, target)

    policy, collector = collected(kind, cls=Spy, backend=backend, gamma=0.9, gae_lambda=0, lr=0)
    steps = collector.buffer.transitions()
    policy.update(steps, batch_size=22, repeat=2)  # the second pass computes the values again
    wanted = 1 + 0.9 * from_the_start(policy, "critic", 5)[steps.obs_next[:, 0].astype(int), 0]
    np.testing.assert_allclose(targets, [sorted(wanted.tolist())] * 2, atol=1e-5)


@kinds
@pytest.mark.parametrize("cls", [tl.PPOPolicy, tl.A2CPolicy])
def test_the_kernels_and_torch_with_padding_learn_the_same(kind, cls):
    (first, collector), (second, _) = (collected(kind, cls=cls, backend=name) for name in ("auto", "torch"))
    before = first.get_state()["weights"]
    for policy in (first, second):
        policy.update(collector.buffer.transitions(), batch_size=8, repeat=3)
    assert_same_weights(first, second, atol=2e-5)
    cores = {name: w for name, w in first.get_state()["weights"].items() if "_core" in name}
    assert len(cores) == 8
    assert all(np.abs(weight - before[name]).max() > 1e-4 for name, weight in cores.items())


def test_runs_of_steps_are_cut_every_seq_len_and_shuffled_whole():
    last = np.isin(range(12), [4, 5, 11])
    assert np.flatnonzero(sequence_starts(last, None)).tolist() == [0, 5, 6]
    first = sequence_starts(last, 4)
    assert np.flatnonzero(first).tolist() == [0, 4, 5, 6, 10]
    order, bounds = shuffle_sequences(first, 3, np.random.default_rng(0))
    pieces = np.split(order, np.flatnonzero(first[order])[1:])
    assert sorted(piece.tolist() for piece in pieces) == [[0, 1, 2, 3], [4], [5], [6, 7, 8, 9], [10, 11]]
    assert (bounds[0], bounds[-1]) == (0, 12)
    assert first[order[bounds[:-1]]].all()


@kinds
def test_an_agent_carries_the_state_and_a_loaded_one_does_the_same(kind, tmp_path):
    space = Box(0, np.inf, (1,))
    policy = tl.PPOPolicy(space, Box(-1, 1, (2,)), recurrent=kind, seed=0, **RAW)
    policy.save(tmp_path / "policy.h5")
    for agent in (policy.agent(), tl.load_policy(tmp_path / "policy.h5").agent()):
        for _ in range(2):
            actions = [agent.predict(np.float32([t])) for t in range(5)]
            np.testing.assert_allclose(actions, from_the_start(policy, "actor", 4), atol=1e-5)
            agent.reset()
    with pytest.raises(tl.UsageError, match=r"policy.agent\(\)"):
        policy.predict(np.float32([0]))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"recurrent": "lsmt"}, "lstm"),
        ({"seq_len": 8}, "seq_len needs recurrent"),
        ({"recurrent": "gru", "seq_len": 0}, "seq_len"),
        ({"recurrent": "gru", "actor": torch.nn.Linear(1, 2)}, "no custom actor"),
        ({"recurrent": "gru", "backend": "fused"}, "fused"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(tl.UsageError, match=message):
        tl.PPOPolicy(Box(0, 1, (1,)), Discrete(2), **settings)


@pytest.mark.parametrize(
    ("algorithm", "kind"), [("ppo", "lstm"), ("ppo", "gru"), ("a2c", "lstm"), ("a2c", "gru"), ("ppo", None)]
)
def test_only_a_memory_recalls_a_cue(algorithm, kind):
    settings = {"total_steps": 12_288, "step_per_collect": 256 if algorithm == "ppo" else 128, "lr": 3e-3}
    settings |= {"recurrent_size": 16, "hidden_sizes": (16,), "batch_size": 128, "progress": False}
    result = tl.train(
        algorithm, partial(Recall, 4), recurrent=kind, eval_every=10**6, eval_episodes=400, **settings
    )
    assert result.evaluations[-1].return_mean == pytest.approx(1 if kind else 0.5, abs=0.05 if kind else 0.1)

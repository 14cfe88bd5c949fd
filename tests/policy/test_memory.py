"""Replay algorithms with `recurrent`, against cores that are unrolled by hand on one episode at a time."""

import copy

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from torch import nn

import tianshou_like as tl
from tests.policy.helpers import BOX, OBS, assert_same_weights, make, make_raw, observations, weights
from tianshou_like.learning.settings import declared
from tianshou_like.nets import mean_and_log_std, squashed_gaussian
from tianshou_like.policy import ALGORITHMS

SEQ_LEN, BURN_IN, N_STEP, GAMMA = 3, 2, 2, 0.9
SMALL = {"recurrent": "gru", "recurrent_size": 4, "seq_len": SEQ_LEN, "burn_in": BURN_IN}
SERVED = [name for name, cls in ALGORITHMS.items() if "burn_in" in declared(cls)]


def filled(policy, lengths=(1, 9, 2, 6), **options):
    """A buffer of episodes with random actions, in which each step's `number` counts from 0."""
    spaces = {"observation_space": policy.observation_space, "action_space": policy.action_space}
    buffer = tl.CachedReplayBuffer(
        100, seed=0, columns={"number": tl.Column((), "int64")}, **spaces, **options
    )
    rng = np.random.default_rng(0)
    for episode, length in enumerate(lengths):
        obs, is_last = (
            tl.Batch(obs=observations(policy.observation_space, length + 1, rng)),
            np.arange(length) == length - 1,
        )
        act = observations(policy.action_space, length, rng)
        buffer.add(
            tl.Batch(
                obs=obs[:-1].obs,
                act=act.clip(BOX.low, BOX.high) if policy.action_space == BOX else act,
                rew=rng.normal(size=length),
                terminated=is_last & (episode % 2 == 0),
                truncated=is_last & (episode % 2 == 1),
                obs_next=obs[1:].obs,
                number=len(buffer) + np.arange(length),
            )
        )
    return buffer


def sample(buffer, policy, rows=24):
    lengths = {"seq_len": policy.seq_len, "burn_in": policy.burn_in}
    return buffer.sample(rows, n_step=policy.n_step, gamma=policy.gamma, **lengths)


def encoded(policy, act):
    if isinstance(policy.action_space, Discrete):
        return torch.eye(int(policy.action_space.n))[act - policy.action_space.start]
    return torch.tensor(2 * (act - BOX.low) / (BOX.high - BOX.low) - 1)


def features(net, obs, taken, n_burnt=0):
    """What the head gets after the observations `obs`, with the actions `taken` between them."""
    state, last_acts = None, torch.cat([taken.new_zeros(1, taken.shape[1]), taken])
    for time, (x, last_act) in enumerate(zip(torch.tensor(obs), last_acts, strict=True)):
        with torch.set_grad_enabled(time >= n_burnt):
            state = net.core(torch.cat([x, last_act]), state)
    return torch.cat([state[0] if isinstance(state, tuple) else state, x])


class Reference:
    """The outputs of a copy of the policy's networks for the rows of a sample, from the whole episodes."""

    def __init__(self, policy, buffer, batch):
        self.policy, self.batch = copy.deepcopy(policy), batch
        self.episodes = {number: episode for episode in buffer.episodes() for number in episode.number}

    def __call__(self, name, *others, at_next=False):
        net, rows = getattr(self.policy, name), []
        for number, time in zip(self.batch.number, self.batch.windows.time):
            episode = self.episodes[number]
            place = number - episode.number[0]
            first = max(place - time, 0)
            last = min(place + N_STEP, len(episode)) if at_next else place
            obs = np.concatenate([episode.obs, episode.obs_next[-1:]])[first : last + 1]
            n_burnt = int(place - (time - self.policy.burn_in) - first)
            rows.append(features(net, obs, encoded(self.policy, episode.act)[first:last], n_burnt))
        return net.head(torch.stack(rows), *others)

    def target(self, next_value):
        return torch.tensor(self.batch.rew) + torch.tensor(self.batch.discount) * next_value.detach()

    def lowest(self, act, suffix="", **options):
        return torch.minimum(*(self(f"critic{i}{suffix}", act, **options)[:, 0] for i in (1, 2)))


def prepared(name, act, **settings):
    """A policy whose first step shows each gradient, and whose targets differ from its networks."""
    usual = {"optimizer_eps": 1, "lr": 0.1, "gamma": GAMMA, "n_step": N_STEP, "hidden_sizes": (8,)}
    policy = make_raw(name, act=act, **SMALL | usual | settings)
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for parameter in policy.parameters():
            parameter += 0.2 * torch.randn(parameter.shape, generator=generator)
    buffer = filled(policy)
    batch = sample(buffer, policy)
    return policy, batch, Reference(policy, buffer, batch)


def assert_stepped(policy, reference, loss, *names):
    """`policy` took Adam's first step on `loss`, which the reference then takes too."""
    for name in names:
        before = list(getattr(reference.policy, name).parameters())
        slopes = torch.autograd.grad(loss, before, retain_graph=True)
        assert all(slope.any() for slope in slopes)
        for old, new, slope in zip(before, getattr(policy, name).parameters(), slopes, strict=True):
            torch.testing.assert_close(new, old - 0.1 * slope / (slope.abs() + 1), rtol=1e-4, atol=1e-5)
    for name in names:
        getattr(reference.policy, name).load_state_dict(getattr(policy, name).state_dict())


@pytest.mark.parametrize(
    ("backend", "core", "burn_in"), [("fused", "lstm", 2), ("torch", "gru", 2), ("fused", "gru", 0)]
)
def test_double_dqn_by_hand(backend, core, burn_in):
    settings = {
        "backend": backend,
        "recurrent": core,
        "burn_in": burn_in,
        "double": True,
        "huber_delta": None,
    }
    policy, batch, reference = prepared("dqn", Discrete(3, start=5), **settings)
    best = reference("q_net", at_next=True).argmax(1)
    target = reference.target(reference("q_net_target", at_next=True)[range(len(batch)), best])
    errors = reference("q_net")[range(len(batch)), batch.act - 5] - target
    loss = errors.square().mean() / 2

    update = policy.update(batch)
    assert update.metrics["loss"] == pytest.approx(loss.item(), rel=1e-4)
    np.testing.assert_allclose(update.priorities, errors.abs().detach(), atol=1e-5)
    assert_stepped(policy, reference, loss, "q_net")


def assert_critics_stepped(policy, reference, update, target):
    act = encoded(policy, reference.batch.act)
    loss = sum((reference(name, act)[:, 0] - target).square().mean() for name in ("critic1", "critic2"))
    assert update.metrics["critic_loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert_stepped(policy, reference, loss, "critic1", "critic2")


def test_sac_by_hand():
    policy, batch, reference = prepared("sac", BOX, alpha=0.3, backend="fused")
    noise_next, noise = torch.tensor(reference.policy.rng.standard_normal((2, len(batch), 3), np.float32))
    update = policy.update(batch)

    act, log_prob = squashed_gaussian(*mean_and_log_std(reference("actor", at_next=True)), noise_next)
    target = reference.target(reference.lowest(act, "_target", at_next=True) - 0.3 * log_prob)
    assert_critics_stepped(policy, reference, update, target)

    act, log_prob = squashed_gaussian(*mean_and_log_std(reference("actor")), noise)
    loss = (0.3 * log_prob - reference.lowest(act)).mean()
    assert update.metrics["actor_loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert update.metrics["entropy"] == pytest.approx(-log_prob.mean().item(), rel=1e-4)
    assert_stepped(policy, reference, loss, "actor")


def test_td3_by_hand():
    policy, batch, reference = prepared("td3", BOX, target_noise=0, actor_every=1, tau=0.25, backend="fused")
    update = policy.update(batch)

    act = reference("actor_target", at_next=True).tanh()
    target = reference.target(reference.lowest(act, "_target", at_next=True))
    assert_critics_stepped(policy, reference, update, target)
    assert_stepped(policy, reference, -reference("critic1", reference("actor").tanh()).mean(), "actor")
    for name in ("actor", "critic2"):
        old, new = (getattr(one, f"{name}_target").core.weight_hh for one in (reference.policy, policy))
        torch.testing.assert_close(new, 0.75 * old + 0.25 * getattr(policy, name).core.weight_hh)


def test_padding_changes_nothing():
    first, batch, _ = prepared("sac", BOX, backend="torch")
    second, windows = copy.deepcopy(first), batch.windows
    first.update(batch)
    last_used = np.array([windows.time_next[windows.window == one].max() for one in set(windows.window)])
    is_padding = np.arange(len(windows.obs))[:, None] > last_used
    is_padding[:BURN_IN] = ~windows.has_begun
    assert is_padding[0].any()
    assert is_padding[-1].any()
    windows.obs[is_padding], windows.act[is_padding] = 77, BOX.high
    second.update(batch)
    assert_same_weights(first, second)


@pytest.mark.parametrize(
    ("name", "act", "core"), [("dqn", Discrete(4, start=1), "gru"), ("td3", BOX, "lstm")]
)
def test_an_agent_remembers_its_observations_and_the_actions_that_it_took(name, act, core):
    explores = {"epsilon": 1.0} if name == "dqn" else {"noise": "ou", "noise_std": 0.5}
    policy = prepared(name, act, recurrent=core, **explores)[0]
    obs, agent = observations(OBS, 12, np.random.default_rng(0)), policy.agent()
    for _ in range(2):
        taken = np.array([agent.predict(one, deterministic=time % 2 == 1) for time, one in enumerate(obs)])
        net = policy.q_net if name == "dqn" else policy.actor
        for time in range(1, 12, 2):
            out = net.head(features(net, obs[: time + 1], encoded(policy, taken[:time]))[None]).detach()
            if name == "dqn":
                assert taken[time] == out.argmax() + 1
            else:
                torch.testing.assert_close(encoded(policy, taken[time]), out[0].tanh())
        agent.reset()


@pytest.mark.parametrize("name", SERVED)
def test_every_core_learns_and_a_file_gives_the_same_agent(name, tmp_path):
    policy = make(name, backend="torch", **SMALL | {"seq_len": 2, "burn_in": 1})
    before, buffer = weights(policy), filled(policy)
    for _ in range(2):
        policy.update(sample(buffer, policy))
    cores = [key for key in before if key.endswith("core.weight_hh") and "_target" not in key]
    assert cores
    assert all((weights(policy)[key] != before[key]).any() for key in cores)

    policy.save(tmp_path / "policy.h5")
    ours, theirs = policy.agent(), tl.load_policy(tmp_path / "policy.h5", backend="torch").agent()
    for obs in observations(OBS, 4, np.random.default_rng(0)):
        np.testing.assert_array_equal(ours.predict(obs), theirs.predict(obs))


def test_the_actor_remembers_only_its_own_keys_and_leaves_a_shared_encoder_to_the_critics():
    policy = make("sac", Dict({"policy": OBS, "critic": Box(-1, 1, (7,))}), backend="torch", **SMALL)
    assert (policy.actor.core.input_size, policy.critic1.core.input_size) == (5 + 3, 7 + 3)
    policy.update(sample(filled(policy), policy))
    assert BOX.contains(policy.agent().predict({"policy": np.ones(5, np.float32)}))

    shared = {"encoder": lambda space: nn.Linear(5, 6), "share_encoder": True, "backend": "torch"}
    for critic_lr in (0, 0.1):
        policy = make("sac", critic_lr=critic_lr, **shared, **SMALL)
        encoder = next(one for one in policy.actor.modules() if isinstance(one, nn.Linear))
        before = encoder.weight.clone()
        policy.update(sample(filled(policy), policy))
        assert torch.equal(encoder.weight, before) == (critic_lr == 0)


class Cue(gym.Env):
    """Shows -1 or 1, then two zeros, and pays 1 for naming the cue at the last step."""

    observation_space, action_space = Box(-1, 1, (1,)), Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.time = self.np_random.integers(2), 0
        return np.float32([2 * self.cue - 1]), {}

    def step(self, action):
        self.time += 1
        return np.float32([0]), float(self.time == 3 and action == self.cue), self.time == 3, False, {}


def test_dqn_learns_to_recall_under_async_collection_and_priorities_while_the_ring_wraps():
    settings = {"num_envs": 3, "asynchronous": True, "prioritized": True, "buffer_size": 500, "lr": 5e-3}
    settings |= {"recurrent": "gru", "seq_len": 4, "burn_in": 2, "batch_size": 64, "start_steps": 200}
    result = tl.train("dqn", Cue, total_steps=2500, eval_every=None, seed=0, progress=False, **settings)
    with tl.make_envs(Cue) as envs:
        assert tl.evaluate(result.policy, envs, 30, seed=0).mean == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"seq_len": 5}, "seq_len would do nothing, as recurrent is not 'gru' or 'lstm'"),
        ({"recurrent": "rnn"}, "gru"),
        ({"recurrent": "gru", "seq_len": 10**9}, "at most 1000"),
        ({"recurrent": "gru", "burn_in": -1}, "burn_in must be a whole number of at least 0"),
        ({"recurrent": "gru", "recurrent_size": 10**7}, "recurrent_size=10,000,000 needs"),
        ({"recurrent": "gru", "actor": nn.Linear(5, 6)}, "takes no custom actor; give an encoder"),
    ],
)
def test_settings_that_cannot_be_served_are_refused(settings, message):
    with pytest.raises(tl.UsageError, match=message):
        make("sac", **settings)


@pytest.mark.parametrize("name", ["dqn", "sac"])
def test_calls_without_a_history_are_told_how_to_give_one(name):
    policy, obs = make(name, **SMALL), np.zeros((2, 5), np.float32)
    for call in (policy.predict_batch, policy.predict_value):
        with pytest.raises(tl.UsageError, match=r"policy\.agent\(\)"):
            call(obs)
    with pytest.raises(tl.UsageError, match=r"seq_len=policy\.seq_len, burn_in=policy\.burn_in"):
        policy.update(filled(policy).sample(4))
    with pytest.raises(tl.UsageError, match="memory must be an array of shape"):
        policy.act(obs, state={"memory": np.zeros((2, 1), np.float32)})


def test_hindsight_is_refused_before_any_step():
    with pytest.raises(tl.UsageError, match="leave out one of the two"):
        tl.train("dqn", Cue, recurrent="gru", sampler=tl.Sampler(), total_steps=1)


def test_another_replay_algorithm_takes_over_the_actor_with_its_memory(tmp_path):
    source = make("td3", backend="torch", **SMALL)
    source.save(tmp_path / "td3.h5")
    policy = make("sac", backend="torch", seed=9, **SMALL).load_weights(tmp_path / "td3.h5")
    ours, theirs = policy.agent(), source.agent()
    for obs in observations(OBS, 4, np.random.default_rng(0)):
        np.testing.assert_allclose(ours.predict(obs), theirs.predict(obs), atol=1e-5)

    layers = {"recurrent": "gru", "recurrent_size": 4, "squash_mean": True, "activation": "relu"}
    with pytest.raises(tl.UsageError, match="go on with TD3Policy"):
        make("ppo", **layers).load_weights(tmp_path / "td3.h5")

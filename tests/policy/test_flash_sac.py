"""FlashSAC: its parts on paper, and whole updates against a plain torch version."""

import copy
import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributions import Normal
from torch.nn import functional

import tianshou_like as tl
from tests.policy.helpers import OBS, batch_for, learn, make
from tests.policy.paper import LINE, PLANE, backends, steps
from tianshou_like.learning import Replay


def flash(**settings):
    return make("flash_sac", OBS, PLANE, **{"backend": "torch", **settings})


def test_the_target_moves_the_atoms_of_the_critic_with_the_lower_mean():
    policy = flash(n_atoms=5, v_max=2.0, alpha=0.5, normalize_rewards=False)
    # The first critic's mean is 0 in each row. The second's is 1, and in the last row -1.
    first = [[0.0, 0.5, 0.0, 0.5, 0.0]] * 4
    second = [[0.0, 0.0, 0.0, 1.0, 0.0]] * 3 + [[0.0, 1.0, 0.0, 0.0, 0.0]]
    rew, discount = torch.tensor([0.25, 0.75, 1.5, 0.0]), torch.tensor([0.5, 0.0, 1.0, 1.0])
    log_prob = torch.tensor([-1.0, 9.0, 0.0, 0.5])
    got = policy.target(
        Replay(None, None, rew, discount, None, None), torch.tensor([first, second]).log(), log_prob
    )
    wanted = [
        [0, 0, 0.5, 0.5, 0],  # 0.25 + 0.5 (-1 + 0.5) and 0.25 + 0.5 (1 + 0.5) lie on atoms
        [0, 0, 0.25, 0.75, 0],  # a terminal step leaves its reward alone
        [0, 0, 0.25, 0.25, 0.5],  # 2.5 counts as the highest atom
        [0.25, 0.75, 0, 0, 0],  # -1 - 0.25
    ]
    np.testing.assert_allclose(got, wanted, atol=1e-6)


@backends
def test_the_weights_have_their_norms_at_the_start_and_after_updates(backend):
    policy = flash(lr=0.05, backend=backend, critic_hidden_sizes=(8, 8), hidden_sizes=(6,))
    for _ in range(2):
        layers = [layer for net in (policy.actor, policy.critic1, policy.critic2) for layer in net.modules()]
        linear = [layer for layer in layers if isinstance(layer, nn.Linear)]
        norms = [layer for layer in layers if isinstance(layer, nn.BatchNorm1d | nn.RMSNorm)]
        assert (len(linear), len(norms)) == (4 + 6 + 6, 4 + 6 + 6)
        assert sum(layer.bias is not None for layer in linear) == 3
        for layer in linear:
            np.testing.assert_allclose(layer.weight.detach().norm(dim=1), 1, atol=1e-5)
        for layer in norms:
            size = torch.cat(list(layer.parameters())).norm().item()
            assert size == pytest.approx(math.sqrt(len(layer.weight)), rel=1e-5)
        learn(policy)
    assert policy.critic1.input_norm.bias.abs().max() > 0.01


def add(buffer, rew, env_id, ended=False):
    batch = steps(np.zeros((len(rew), 2), np.float32), rew=rew, terminated=ended, env_id=env_id)
    batch.truncated[:] = False
    buffer.add(batch)


@pytest.mark.parametrize("v_max", [1.0, 50.0])
def test_the_unit_is_the_larger_of_the_returns_std_and_their_peak_over_v_max(v_max):
    policy = make("flash_sac", LINE, PLANE, gamma=0.5, v_max=v_max, backend="torch")
    buffer = tl.CachedReplayBuffer(20, 2, cache_size=2, observation_space=LINE, action_space=PLANE)
    add(buffer, [4, -8], [0, 1])  # stored before the run, and so taken in by the first call
    add(buffer, [2, -8], [0, 1], [True, False])
    policy.on_steps(buffer, 2)
    add(buffer, [1, 2, 3], [0, 1, 1])
    buffer.cut([0])
    policy.on_steps(buffer, 3)
    twin = make("flash_sac", LINE, PLANE, gamma=0.5, v_max=v_max, backend="torch")
    twin.set_state(policy.get_state())
    add(buffer, [7, 0], [0, 1])
    returns = [4, -8, 4, -12, 1, -4, 1, 7, 0.5]
    for each in (policy, twin):
        each.on_steps(buffer, 2)
        each.update(steps(np.zeros((2, 2), np.float32), rew=1000.0))  # samples no longer count
        assert each.reward_unit == pytest.approx(12 if v_max == 1 else np.std(returns))


def test_a_loop_without_hooks_still_fits_the_returns_to_the_atoms():
    policy = make("flash_sac", LINE, PLANE, gamma=0.9, backend="torch")
    policy.update(steps(np.zeros((2, 2), np.float32), rew=[-30.0, 1.0]))
    assert policy.reward_unit == pytest.approx(300 / 5)


def test_train_tells_the_unit_of_every_step_of_envs_and_datasets(tmp_path):
    settings = {"hidden_sizes": (4,), "critic_hidden_sizes": (4,), "batch_size": 4, "backend": "torch"}
    settings |= {"eval_every": None, "progress": False, "gamma": 0.9}
    buffer = tl.CachedReplayBuffer(500, 2)
    counts = {"total_steps": 451, "start_steps": 448, "num_envs": 2}
    online = tl.train("flash_sac", "Pendulum-v1", buffer=buffer, run_dir=tmp_path / "a", **counts, **settings)
    offline = tl.train("flash_sac", dataset=buffer, total_updates=1, run_dir=tmp_path / "b", **settings)
    returns = []
    for episode in buffer.episodes():
        total = 0.0
        returns += [total := 0.9 * total + rew for rew in episode.rew.tolist()]
    wanted = max(np.std(returns), np.abs(returns).max() / 5)
    assert [run.policy.reward_unit for run in (online, offline)] == pytest.approx([wanted] * 2)


@backends
def test_noise_is_held_for_k_steps_with_a_chance_of_one_over_k_squared(backend):
    policy, rng, rows = flash(max_noise_steps=4, backend=backend), np.random.default_rng(0), 4000
    obs = rng.normal(size=(5, rows, 5)).astype(np.float32)
    state = {"noise": np.zeros((rows, 2), np.float32), "noise_steps": np.zeros(rows, np.float32)}
    noises = []
    for step in obs:
        act, state, _ = policy.act(step, state=state, rng=rng)
        noises.append(state["noise"])
        mean, log_std = np.split(policy.infer("actor", policy.features(step)), 2, 1)
        np.testing.assert_allclose(act, np.tanh(mean + np.exp(log_std) * noises[-1]), atol=1e-4)
    held = (np.array(noises) == noises[0]).all(2).sum(0)
    chances = 1 / np.arange(1, 5) ** 2
    np.testing.assert_allclose(
        np.bincount(held, minlength=6)[1:] / rows, [*chances / chances.sum(), 0], atol=0.02
    )
    assert np.std(noises[-1]) == pytest.approx(1, abs=0.05)
    np.testing.assert_allclose(policy.act(step, state=state).act, np.tanh(mean), atol=1e-5)


class Plain:
    """The paper's update on copies of a policy's weights, for networks of one block."""

    def __init__(self, policy):
        self.w = {name: value.clone() for name, value in policy.state_dict().items()}
        self.trained = [name for name, p in policy.named_parameters() if p.requires_grad]
        self.adams = {
            part: torch.optim.Adam(
                [self.w[n].requires_grad_() for n in self.trained if part in n], 0.01, eps=1e-4
            )
            for part in ("actor", "critic", "log_alpha")
        }
        self.z = torch.linspace(-5, 5, 11)

    def net(self, name, x, training):
        def w(key):
            return self.w.get(f"{name}.{key}")

        def norm(x, key):
            parts = [w(f"{key}.{part}") for part in ("running_mean", "running_var", "weight", "bias")]
            return functional.batch_norm(x, *parts, training, 0.01)

        x = norm(x, "input_norm") @ w("stems.0.0.weight").T
        inner = norm(x @ w("blocks.0.0.weight").T, "blocks.0.1").relu()
        x = x + norm(inner @ w("blocks.0.3.weight").T, "blocks.0.4").relu()
        x = x / (x.square().mean(1, keepdim=True) + 1e-6).sqrt() * w("output_norm.weight")
        return x @ w("head.weight").T + w("head.bias")

    def draw(self, obs, noise, training):
        mean, raw = self.net("actor", obs, training)[: len(noise)].double().chunk(2, 1)
        normal = Normal(mean, (-10 + 6 * (1 + raw.tanh())).exp())
        u = mean + normal.scale * noise
        return u.tanh().float(), (normal.log_prob(u) + 2 * u.cosh().log()).sum(1).float()

    def critics(self, obs, act, training, suffix=""):
        x = torch.cat([obs, act], 1)
        return torch.stack([self.net(f"critic{i}{suffix}", x, training).softmax(1) for i in (1, 2)])

    def step(self, part, loss):
        self.adams[part].zero_grad()
        loss.backward()
        self.adams[part].step()
        for name in self.trained:
            weight, bias = self.w[name].data, self.w.get(name.replace("weight", "bias"), torch.zeros(1)).data
            if part in name and name.endswith("weight") and weight.ndim == 2:
                weight /= weight.norm(dim=1, keepdim=True)
            elif part in name and name.endswith("weight"):
                factor = math.sqrt(len(weight)) / torch.cat([weight, bias]).norm()
                weight *= factor
                bias *= factor

    def update(self, batch, unit, noise_next, noise):
        obs, act, obs_next = map(torch.tensor, (batch.obs, batch.act, batch.obs_next))
        both, rows = torch.cat([obs, obs_next]), len(obs)
        if noise is not None:
            own, log_prob = self.draw(both, noise, True)
            q = (self.critics(obs, own, False) @ self.z).amin(0)
            self.step("actor", (self.w["log_alpha"].exp().item() * log_prob - q).mean())
            excess = -log_prob.mean().item() - 2 * Normal(0, 0.15).entropy()
            self.step("log_alpha", self.w["log_alpha"].exp().sum() * excess)
        with torch.no_grad():
            next_act, log_prob = self.draw(obs_next, noise_next, False)
            both_act = torch.cat([act, next_act])
            probs = self.critics(both, both_act, True, "_target")[:, rows:]
            probs = probs[(probs @ self.z).argmin(0), range(rows)]
            soft = self.z - self.w["log_alpha"].exp() * log_prob[:, None]
            moved = (
                torch.tensor(batch.rew / unit)[:, None]
                + 0.9 * torch.tensor(~batch.terminated)[:, None] * soft
            )
            shares = (1 - (moved.clamp(-5, 5)[:, :, None] - self.z).abs()).clamp(min=0)
            target = (probs[:, :, None] * shares).sum(1)
        loss = -(target * self.critics(both, both_act, True)[:, :rows].log()).sum(2).mean()
        self.step("critic", loss)
        for name in self.trained:
            if "critic" in name:
                self.w[name.replace(".", "_target.", 1)].lerp_(self.w[name].detach(), 0.1)
        return loss.item()


@backends
def test_updates_equal_those_of_a_plain_torch_version(backend):
    sizes = {"hidden_sizes": (8,), "critic_hidden_sizes": (12,), "n_atoms": 11}
    policy = flash(
        **sizes, lr=0.01, optimizer_eps=1e-4, gamma=0.9, tau=0.1, initial_alpha=0.2, backend=backend
    )
    plain, rng = Plain(policy), copy.deepcopy(policy.rng)
    for count in range(3):
        batch = batch_for(policy, seed=count)
        got = policy.update(batch).metrics
        noise_next = torch.tensor(rng.standard_normal((40, 2), np.float32))
        noise = None if count % 2 else torch.tensor(rng.standard_normal((40, 2), np.float32))
        wanted = plain.update(batch, policy.reward_unit, noise_next, noise)
        assert got["critic_loss"] == pytest.approx(wanted, rel=1e-4)
    for name, value in policy.state_dict().items():
        if not name.endswith(("num_batches_tracked", "_extra_state")):
            np.testing.assert_allclose(value, plain.w[name].detach(), atol=1e-4, err_msg=name)
    assert policy.backend == backend

"""Users' subclasses as they were written for the release. Each changes the weights that training reaches."""

import numpy as np
import torch
from torch import Tensor, nn

import tianshou_like as tl
from tests.released.envs import NOISE
from tests.released.new_algorithm import Reinforce
from tests.released.records import numbers, policy_record
from tests.released.stored_runs import REPLAY, ROLLOUTS, SHARED


def tensors(*values):
    assert all(isinstance(value, Tensor) for value in values), values


# Overriding what every policy has


class Acting:
    def act(self, obs, *, state=None, mask=None, rng=None):
        assert isinstance(obs, np.ndarray)
        assert isinstance(rng, np.random.Generator | None)
        return super().act(-obs, state=state, mask=mask, rng=rng)

    def update(self, batch, **options):
        assert isinstance(batch, tl.Batch)
        update = super().update(tl.Batch(**vars(batch) | {"rew": batch.rew + 1}), **options)
        return update._replace(metrics=update.metrics | {"rows": len(batch)})


class Features:
    def features(self, obs):
        features = super().features(obs)
        assert isinstance(features, np.ndarray)
        return np.abs(features)


class Inputs:
    def inputs(self, features):
        return super().inputs(features).flip(1)

    def tensor(self, array):
        assert isinstance(array, np.ndarray)
        return super().tensor(array)


class Infer:
    def infer(self, name, features):
        assert isinstance(features, np.ndarray)
        return super().infer(name, features) + np.float32(0.1 * len(name))


class Now:
    def now(self, value):
        assert isinstance(value, float | int | tl.Schedule)
        now = super().now(value)
        assert isinstance(now, float | int)
        return now / 2


class Building:
    def network(self, name, custom, out_size, *, extra_inputs=0, **options):
        options["activation"] = "tanh" if name == "actor" else "elu"
        return super().network(name, custom, out_size, extra_inputs=extra_inputs, **options)

    def add_optimizer(self, name, *attributes):
        optimizer = super().add_optimizer(name, *attributes)
        optimizer.eps = 1e-3 * len(name)
        return optimizer


# Overriding an algorithm's own methods


class OnPolicyLosses:
    def log_prob_and_entropy(self, obs, sample, mask):
        tensors(obs, sample)
        assert mask is None or mask.dtype == torch.bool
        assert sample.dtype == torch.float32
        assert sample.ndim == 2
        log_prob, entropy = super().log_prob_and_entropy(obs, sample, mask)
        assert entropy.ndim == 0
        return log_prob, entropy.square()

    def policy_loss(self, log_prob, old_log_prob, advantage):
        tensors(log_prob, old_log_prob, advantage)
        return super().policy_loss(log_prob, old_log_prob, advantage.clamp(min=0))

    def value_loss(self, value, old_value, target):
        tensors(value, old_value, target)
        return super().value_loss(value, old_value, target) + (value - old_value + 1).square().mean()


class DQNLosses(tl.DQNPolicy):
    def q_values(self, net, obs):
        assert net is self.q_net or net is self.q_net_target
        return super().q_values(net, obs) - self.tensor(np.arange(4, dtype=np.float32)) / 10

    def target(self, replay, mask_next):
        obs, act, rew, discount, obs_next, weight = replay
        tensors(obs, act, rew, discount, obs_next, weight, mask_next)
        assert act.dtype == torch.int64
        assert act.shape == rew.shape == discount.shape == weight.shape == (len(obs),)
        return super().target(replay._replace(rew=replay.rew + replay.act), mask_next)

    def loss(self, q, target, weight):
        tensors(q, target, weight)
        return super().loss(q, target, weight) + q.square().mean()


class CriticLosses:
    def q_values(self, obs, act, *, target=False):
        tensors(obs, act)
        return super().q_values(obs, act, target=target) - act.square().sum(1) - float(target)

    def critic_loss(self, q, target, weight):
        assert q.shape[1:] == target.shape == weight.shape
        return super().critic_loss(q, target, weight) + q[0].abs().mean()

    def target_value(self, obs, noise):
        tensors(obs, noise)
        return super().target_value(obs, noise) / 2


class DeterministicLosses(CriticLosses):
    def actor_loss(self, obs):
        return super().actor_loss(obs) + self.actor(obs).square().mean()


class SACLosses(CriticLosses, tl.SACPolicy):
    def sample_actions(self, obs, noise):
        tensors(obs, noise)
        act, log_prob = super().sample_actions(obs, noise / 2)
        return 0.9 * act, log_prob

    def actor_loss(self, obs, act, log_prob):
        tensors(obs, act, log_prob)
        assert isinstance(self.temperature, float)
        return super().actor_loss(obs, act, log_prob) + act.mean()

    def alpha_loss(self, entropy):
        assert isinstance(entropy, float)
        return -super().alpha_loss(min(entropy, 0.5))


class Temperature(tl.SACPolicy):
    @property
    def temperature(self):
        return min(super().temperature, 0.5) / (1 + self.env_steps)


class OwnUpdate(tl.DQNPolicy):
    """Replaces `update`, and calls the public parts itself."""

    def update(self, batch):
        obs = self.inputs(self.features(batch.obs))
        q = self.q_values(self.q_net, obs).gather(1, self.tensor(batch.act)[:, None])[:, 0]
        loss = self.loss(q, self.tensor(batch.rew).float(), torch.ones(len(q)))
        norm = self.optimizers["Q"].minimize(loss, self.now(self.lr))
        assert isinstance(norm, float)
        return tl.Update({"loss": loss.item(), "norm": norm}, None, int(self.optimizers["Q"].steps))


# Names that were free in the release


class OwnNames:
    """Its attributes and methods mean something to the user alone."""

    Settings = ("a", "tuple", "of", "the", "user's")

    def __init__(self, observation_space, action_space, **settings):
        self.value = 0.5
        super().__init__(observation_space, action_space, **settings)
        self.encoder = np.tanh
        self.critics = "two"
        self.weight_decay = "none"
        self.bonus = self.build(3)

    def build(self, count):
        return count * self.value

    def greedy(self):
        return len(self.Settings)

    def learn(self, total_steps):
        return total_steps / 10

    def update(self, batch, **options):
        assert (self.critics, self.weight_decay) == ("two", "none")
        rew = self.encoder(batch.rew) + self.bonus + self.learn(self.greedy())
        return super().update(tl.Batch(**vars(batch) | {"rew": rew}), **options)


class OwnKeywords:
    """Takes keywords that the release did not have, and serves them itself."""

    def __init__(self, observation_space, action_space, *, encoder="abs", weight_decay=0.0, **settings):
        super().__init__(observation_space, action_space, **settings)
        self.encoder, self.weight_decay = encoder, weight_decay

    def features(self, obs):
        return getattr(np, self.encoder)(super().features(obs))

    def update(self, batch, **options):
        with torch.no_grad():
            for parameter in self.parameters():
                parameter.mul_(1 - self.weight_decay)
        return super().update(batch, **options)


class OwnNormalization:
    def __init__(self, observation_space, action_space, *, normalize_obs=True, **settings):
        self.normalize_obs = normalize_obs
        super().__init__(observation_space, action_space, **settings)

    def features(self, obs):
        return super().features(obs / 3 if self.normalize_obs else obs)


class FromScratch(tl.Policy):
    """A replay algorithm on the base class, with modules, methods and keywords under tempting names."""

    defaults = tl.TrainingDefaults(step_per_collect=4, update_per_step=0.25, batch_size=8)

    class Settings:
        width = 7

    def __init__(
        self, observation_space, action_space, *, encoder=2, weight_decay=0.1, normalize_obs=True, **settings
    ):
        super().__init__(observation_space, action_space, **settings)
        self.weight_decay, self.normalize_obs = weight_decay, normalize_obs
        self.build(encoder)
        self.optimizer = self.add_optimizer("all", "encoder", "value")
        self.calls = 0

    def build(self, depth):
        self.encoder = self.network("encoder", None, self.Settings.width, hidden_sizes=(5,) * depth)
        self.value = tl.MLP(self.Settings.width, (), self.action_space.n, seed=self.seed)

    def greedy(self, features):
        return self.value(self.encoder(self.inputs(features / 3 if self.normalize_obs else features)))

    def act(self, obs, *, state=None, mask=None, rng=None):
        scores = self.greedy(self.features(obs)).detach().numpy()
        return tl.Action((scores + (0 if rng is None else rng.gumbel(size=scores.shape))).argmax(1))

    def learn(self, loss):
        decay = sum(parameter.square().sum() for parameter in self.value.parameters())
        return self.optimizer.minimize(loss + self.weight_decay * decay, self.now(self.lr))

    def update(self, batch):
        self.calls += 1
        q = self.greedy(self.features(batch.obs)).gather(1, self.tensor(batch.act)[:, None])[:, 0]
        target = self.tensor(batch.rew + self.rng.normal(size=len(batch)) / self.calls).float()
        return tl.Update({"norm": self.learn(nn.functional.mse_loss(q, target))})

    def get_state(self):
        return super().get_state() | {"calls": self.calls}

    def set_state(self, state):
        super().set_state(state)
        self.calls = state["calls"]


def mixed(mixin, cls):
    """A user's class with the methods of `mixin` over those of `cls`."""
    return type(f"{mixin.__name__}{cls.__name__}", (mixin, cls), _constructor(mixin, cls))


def _constructor(mixin, cls):
    # The release records the keywords of a constructor only if a subclass of Policy holds it.
    return {"__init__": mixin.__init__} if "__init__" in vars(mixin) else {}


A2C, DDPG, DQN = tl.A2CPolicy, tl.DDPGPolicy, tl.DQNPolicy
PPO, SAC, TD3 = tl.PPOPolicy, tl.SACPolicy, tl.TD3Policy
MASKS = {"act": "discrete", "masked": True}
KEYWORDS = {"encoder": "tanh", "weight_decay": 0.05}

_CASES = [
    *((mixed(Acting, cls), {}) for cls in (DQN, PPO, SAC)),
    *((mixed(Features, cls), {}) for cls in (DQN, PPO, TD3)),
    *((mixed(Inputs, cls), {}) for cls in (DQN, PPO, SAC)),
    *((mixed(Infer, cls), {}) for cls in (PPO, TD3)),
    *((mixed(Now, cls), {}) for cls in (DQN, PPO, DDPG)),
    *((mixed(Building, cls), {}) for cls in (DQN, PPO, SAC)),
    (mixed(OnPolicyLosses, PPO), {"entropy_weight": 0.1, **MASKS}),
    (mixed(OnPolicyLosses, A2C), {"entropy_weight": 0.1}),
    (DQNLosses, {"double": True, "epsilon": 0.3, **MASKS}),
    *((mixed(DeterministicLosses, cls), {}) for cls in (DDPG, TD3)),
    (SACLosses, {}),
    (Temperature, {}),
    (OwnUpdate, {}),
    *((mixed(OwnNames, cls), {}) for cls in (DQN, PPO, SAC, TD3)),
    *((mixed(OwnKeywords, cls), KEYWORDS) for cls in (DQN, PPO, SAC)),
    *((mixed(OwnNormalization, cls), {}) for cls in (DQN, SAC)),
    (FromScratch, {"act": "discrete", "encoder": 1}),
    (Reinforce, {"act": "discrete"}),
]
CASES = {cls.__name__: (cls, options) for cls, options in _CASES}

# Those that also go through `train`, a checkpoint and `resume`.
TRAINED = {
    "Reinforce": {"step_per_collect": 20},
    "FromScratch": {"encoder": 1, "weight_decay": 0.3, "normalize_obs": False},
    "OwnKeywordsPPOPolicy": ROLLOUTS | KEYWORDS,
    "OwnNormalizationDQNPolicy": REPLAY | {"epsilon": 0.3},
    "OwnNamesDQNPolicy": REPLAY | {"epsilon": 0.3},
}


def train_and_resume(name, run):
    """The record of a run in two halves, for whose second the user builds the policy again."""
    cls, settings = CASES[name][0], SHARED | TRAINED[name] | {"total_steps": 100}
    first = tl.train(cls, NOISE, run_dir=run, env_kwargs={"act": "discrete"}, **settings).policy
    keywords = ("hidden_sizes", "lr", "n_step", "epsilon", "target_every")
    keywords += ("encoder", "weight_decay", "normalize_obs")
    given = {key: value for key, value in (_PRESETS.get(name, {}) | settings).items() if key in keywords}
    again = cls(first.observation_space, first.action_space, seed=0, **given).load(run)
    np.testing.assert_equal(policy_record(again), policy_record(first))
    result = tl.resume(run, total_steps=160, policy=again)
    returns = numbers([evaluation.return_mean for evaluation in result.evaluations])
    return policy_record(result.policy) | {"updates": result.updates, "returns": returns}


_PRESETS = {name: {"n_step": 3, "target_every": 128} for name in TRAINED if name.endswith("DQNPolicy")}

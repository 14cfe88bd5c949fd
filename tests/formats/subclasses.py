"""Subclasses that override `act`, `update` or a loss. Each changes the weights that training reaches."""

import numpy as np
import torch
from torch import Tensor

import tianshou_like as tl
from tests.formats.envs import NOISE
from tests.formats.records import numbers, policy_record
from tests.formats.stored_runs import SHARED


def tensors(*values):
    assert all(isinstance(value, Tensor) for value in values), values


class Acting:
    def act(self, obs, *, state=None, mask=None, rng=None):
        assert isinstance(obs, np.ndarray)
        assert isinstance(rng, np.random.Generator | None)
        return super().act(-obs, state=state, mask=mask, rng=rng)

    def update(self, batch, **options):
        assert isinstance(batch, tl.Batch)
        update = super().update(tl.Batch(**vars(batch) | {"rew": batch.rew + 1}), **options)
        return update._replace(metrics=update.metrics | {"rows": len(batch)})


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
        return super().q_values(net, obs) - torch.arange(4) / 10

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
        return super().actor_loss(obs, act, log_prob) + act.mean()

    def alpha_loss(self, entropy):
        return -super().alpha_loss(min(entropy, 0.5))


class Reinforce(tl.Policy):
    """The first release's example of a new algorithm."""

    on_policy = True
    defaults = tl.TrainingDefaults(step_per_collect=1000)

    def __init__(self, observation_space, action_space, *, lr=5e-3, **settings):
        super().__init__(observation_space, action_space, lr=lr, **settings)
        self.actor = self.network("actor", None, action_space.n)
        self.add_optimizer("actor", "actor")

    def act(self, obs, *, state=None, mask=None, rng=None):
        logits = self.infer("actor", self.features(obs))
        if rng is not None:
            logits = logits + rng.gumbel(size=logits.shape)
        return tl.Action(logits.argmax(1))

    def update(self, batch):
        zero = np.zeros(len(batch))
        returns = tl.gae(batch.rew, zero, zero, batch.terminated, batch.last, gamma=self.gamma, lam=1)
        weights = torch.tensor((returns - returns.mean()) / (returns.std() + 1e-8), dtype=torch.float32)
        log_probs = self.actor(self.inputs(self.features(batch.obs))).log_softmax(1)
        loss = -(log_probs.gather(1, torch.tensor(batch.act)[:, None])[:, 0] * weights).mean()
        self.optimizers["actor"].minimize(loss, self.now(self.lr))
        return tl.Update({"loss": loss.item()})


def mixed(mixin, cls):
    """A user's class with the methods of `mixin` over those of `cls`."""
    return type(f"{mixin.__name__}{cls.__name__}", (mixin, cls), {})


MASKS = {"act": "discrete", "masked": True}
_CASES = [
    *((mixed(Acting, cls), {}) for cls in (tl.DQNPolicy, tl.PPOPolicy, tl.SACPolicy)),
    (mixed(OnPolicyLosses, tl.PPOPolicy), {"entropy_weight": 0.1, **MASKS}),
    (mixed(OnPolicyLosses, tl.A2CPolicy), {"entropy_weight": 0.1}),
    (DQNLosses, {"double": True, "epsilon": 0.3, **MASKS}),
    *((mixed(DeterministicLosses, cls), {}) for cls in (tl.DDPGPolicy, tl.TD3Policy)),
    (SACLosses, {}),
    (Reinforce, {"act": "discrete"}),
]
CASES = {cls.__name__: (cls, options) for cls, options in _CASES}


def train_and_resume(run):
    """The record of a run of `Reinforce` in two halves, for whose second the user builds the policy again."""
    settings = SHARED | {"step_per_collect": 20, "total_steps": 100}
    first = tl.train(Reinforce, NOISE, run_dir=run, env_kwargs={"act": "discrete"}, **settings).policy
    given = {name: settings[name] for name in ("hidden_sizes", "lr")}
    again = Reinforce(first.observation_space, first.action_space, seed=0, **given).load(run)
    np.testing.assert_equal(policy_record(again), policy_record(first))
    result = tl.resume(run, total_steps=160, policy=again)
    returns = numbers([evaluation.return_mean for evaluation in result.evaluations])
    return policy_record(result.policy) | {"updates": result.updates, "returns": returns}

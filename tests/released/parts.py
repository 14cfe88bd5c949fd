"""Users' subclasses of the parts around a policy, whose methods take the release's arguments and no more."""

import torch

import tianshou_like as tl
from tests.released.envs import NOISE
from tests.released.records import numbers, policy_record


class Buffer(tl.CachedReplayBuffer):
    def sample(self, batch_size, *, n_step=1, gamma=None, beta=1.0, reward_clip=None):
        return super().sample(2 * batch_size, n_step=n_step, gamma=gamma, beta=beta, reward_clip=0.5)

    def update_priorities(self, batch, td_errors):
        super().update_priorities(batch, td_errors**2)

    def transitions(self):
        steps = super().transitions()
        return tl.Batch(**vars(steps) | {"rew": -steps.rew})


class Collector(tl.Collector):
    calls = 0

    def collect(self, *, n_step=None, n_episode=None, random=False):
        self.calls += 1
        return super().collect(n_step=n_step, n_episode=n_episode, random=random)

    def get_state(self):
        return super().get_state() | {"calls": self.calls}

    def set_state(self, state):
        super().set_state(state)
        self.calls = state["calls"]


class Trainer(tl.Trainer):
    def run(self, total_steps):
        self.record = []  # a name that was free
        return super().run(total_steps)


class Logger:
    """No subclass of tl.Logger, so it has none of the methods that were added to that."""

    def __init__(self):
        self.calls = []

    def start(self, env_step):
        self.calls.append(["start", env_step])

    def log(self, env_step, values):
        self.calls.append(["eval" if "eval/return_mean" in values else "train", env_step])

    def close(self):
        self.calls.append(["close"])


class Optimizer(tl.Optimizer):
    def minimize(self, loss, lr):
        assert isinstance(loss, torch.Tensor)
        assert isinstance(lr, float)
        return super().minimize(loss, lr * 2)


class Network(tl.MLP):
    def forward(self, *inputs):
        return super().forward(*inputs).tanh()


def _dqn(envs):
    q_net = Network(5, (6,), 4, seed=0)
    policy = tl.DQNPolicy(envs.observation_space, envs.action_space, q_net=q_net, epsilon=0.3, seed=0)
    policy.optimizers["Q"] = Optimizer("Q", policy.optimizers["Q"].parameters)
    return policy, {"start_steps": 20, "batch_size": 4}


def _ppo(envs):
    policy = tl.PPOPolicy(envs.observation_space, envs.action_space, hidden_sizes=(6,), lr=3e-3, seed=0)
    return policy, {"step_per_collect": 20, "batch_size": 10, "repeat": 2}


CASES = {"dqn": _dqn, "ppo": _ppo}


def train_and_resume(name, run):
    """The record of a run in two halves, each composed by hand from these parts."""
    logger, seen = Logger(), []
    for total_steps in (40, 80):
        envs, test_envs = (
            tl.make_envs(NOISE, 2, seed=seed, env_kwargs={"act": "discrete"}) for seed in (0, 1)
        )
        policy, settings = CASES[name](envs)
        collector = Collector(policy, envs, Buffer(60, 2, seed=0, prioritized=name == "dqn"), seed=0)
        settings |= {"eval_every": 30, "eval_episodes": 2, "log_every": 25, "progress": False}
        settings |= {"loggers": [logger], "callbacks": [lambda trainer: seen.append(trainer.env_steps)]}
        trainer = Trainer(policy, collector, test_envs=test_envs, run_dir=run, resume=True, **settings)
        result = trainer.run(total_steps)
    return policy_record(policy) | {
        "collects": collector.calls,
        "logged": logger.calls,
        "called_back_at": seen,
        "returns": numbers([evaluation.return_mean for evaluation in result.evaluations]),
    }

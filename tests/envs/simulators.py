"""Batched simulators in each style, which keep plain lists of what happened in them."""

from dataclasses import dataclass
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Dict

LIMIT = 7


class Walk:
    """Env i observes (i, episode, step, last action). It times out after LIMIT steps.

    Even envs terminate earlier in every second episode. It overwrites each tensor that it has returned.

    Attributes:
        steps: For each env, its steps as (obs, act, rew, terminated, truncated, final obs).
    """

    max_episode_length = LIMIT

    def __init__(self, num_envs=5, device="cpu", gives_final=False):
        self.num_envs, self.device, self.gives_final = num_envs, device, gives_final
        self.state = torch.zeros(num_envs, 4, device=device)
        self.state[:, 0] = torch.arange(num_envs, device=device)
        self.episode_length_buf = torch.zeros(num_envs, dtype=torch.long, device=device)
        self.rew, self.final = torch.zeros(num_envs, device=device), self.state.clone()
        self.extras, self.steps, self.closed = {}, [[] for _ in range(num_envs)], False

    def groups(self, state):
        return {"policy": state, "critic": state[:, 2:3]}

    def advance(self, action):
        assert action.device == self.state.device
        assert action.dtype == torch.float32
        assert not torch.is_grad_enabled()
        before = self.state.cpu().tolist()
        self.state[:, 2] += 1
        self.state[:, 3] = action[:, 0]
        self.episode_length_buf += 1
        env, episode, step, _ = self.state.T
        self.rew.copy_(env + step / 8)
        terminated = (env % 2 == 0) & (episode % 2 == 0) & (step == 3)
        truncated = (self.episode_length_buf >= LIMIT) & ~terminated
        self.final.copy_(self.state)
        columns = (x.cpu().tolist() for x in (action, self.rew, terminated, truncated, self.state))
        for own, *step in zip(self.steps, before, *columns):
            own.append(tuple(step))
        self.extras["log"] = {
            "/Reward/pace": self.rew[0],
            "level (mean)": torch.ones_like(env),
            "name": "walk",
        }
        if self.gives_final:
            self.extras["final_obs"] = self.groups(self.final)
        return terminated, truncated

    def restart(self, ended):
        self.state[:, 1] += ended
        self.state[:, 2:] *= ~ended[:, None]
        self.episode_length_buf *= ~ended

    def close(self):
        self.closed = True


class IsaacStyle(Walk, gym.Env):
    single_observation_space = Dict(policy=Box(-np.inf, np.inf, (4,)), critic=Box(-np.inf, np.inf, (1,)))
    single_action_space = Box(-np.inf, np.inf, (2,))

    def reset(self, seed=None, options=None):
        self.restart(torch.ones(self.num_envs, dtype=torch.bool, device=self.device))
        return self.groups(self.state), self.extras

    def step(self, action):
        terminated, truncated = self.advance(action)
        self.restart(terminated | truncated)
        return self.groups(self.state), self.rew, terminated, truncated, self.extras


class RecentIsaacStyle(IsaacStyle):
    """Gives final observations once its cfg says so."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.cfg = SimpleNamespace(compute_final_obs=False)

    def step(self, action):
        self.gives_final = self.cfg.compute_final_obs
        return super().step(action)


class TensorVectorEnv(gym.vector.VectorEnv):
    """Declares no autoreset mode, and gives final observations under ManiSkill's name."""

    single_observation_space = IsaacStyle.single_observation_space
    single_action_space = IsaacStyle.single_action_space

    def __init__(self, *args, **kwargs):
        self.inner = IsaacStyle(*args, **kwargs)
        self.num_envs, self.steps, self.reset = self.inner.num_envs, self.inner.steps, self.inner.reset

    def step(self, action):
        obs, rew, terminated, truncated, _ = self.inner.step(action)
        final = {"final_observation": self.inner.groups(self.inner.final)}
        return obs, rew, terminated, truncated, final | {"_final_observation": terminated | truncated}


@dataclass
class OwnBox:
    shape: tuple
    dtype: str = "float32"
    low: float = -np.inf
    high: float = np.inf


class MjlabStyle(Walk):
    """Has spaces of its own, and leaves resets to the caller if its cfg says so."""

    single_observation_space = SimpleNamespace(spaces={"policy": OwnBox((4,)), "critic": OwnBox((1,))})
    single_action_space = OwnBox((2,))

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.cfg = SimpleNamespace(auto_reset=True)

    def reset(self, *, seed=None, env_ids=None, options=None):
        ended = torch.zeros(self.num_envs, dtype=torch.bool, device=self.device)
        ended[slice(None) if env_ids is None else env_ids] = True
        self.restart(ended)
        self.extras["log"] = {"Episode/resets": ended.sum()}
        return self.groups(self.state), self.extras

    def step(self, action):
        terminated, truncated = self.advance(action)
        if self.cfg.auto_reset:
            self.restart(terminated | truncated)
        return self.groups(self.state), self.rew, terminated, truncated, self.extras


class RslRlStyle(Walk):
    """Has no spaces and no reset. Its time-outs stay as they are until an env ends."""

    num_actions = 2

    def get_observations(self):
        return self.groups(self.state)

    def step(self, action):
        terminated, truncated = self.advance(action)
        if (terminated | truncated).any():
            self.extras["time_outs"] = truncated
        self.restart(terminated | truncated)
        return self.groups(self.state), self.rew, (terminated | truncated).long(), self.extras


class RslRlWrapper:
    """As mjlab's wrapper for rsl_rl."""

    num_actions = 2

    def __init__(self, *args, **kwargs):
        self.unwrapped = MjlabStyle(*args, **kwargs)
        self.num_envs, self.steps = self.unwrapped.num_envs, self.unwrapped.steps

    def get_observations(self):
        return self.unwrapped.groups(self.unwrapped.state)

    def reset(self):
        return self.unwrapped.reset()

    def step(self, action):
        obs, rew, terminated, truncated, extras = self.unwrapped.step(action)
        return obs, rew, (terminated | truncated).long(), extras | {"time_outs": truncated}


def check_rows(buffer, sim, *, has_final):
    """The rows of `buffer` are the first steps that each env of `sim` took. None is linked past an end."""
    rows = buffer.transitions()
    columns = rows.obs["policy"], rows.act, rows.rew, rows.terminated, rows.truncated, rows.obs_next["policy"]
    for i, steps in enumerate(sim.steps):
        stored = list(zip(*(column[rows.env_id == i].tolist() for column in columns)))
        expected = [(*s[:5], s[0] if (s[3] or s[4]) and not has_final else s[5]) for s in steps]
        assert stored == expected[: len(stored)]
        assert len(stored) >= len(steps) - 1
    assert rows.terminated.any()
    assert rows.truncated.any()
    assert (rows.obs_next["critic"][:, 0] == rows.obs_next["policy"][:, 2]).all()
    for episode in buffer.episodes():
        assert len(np.unique(episode.obs["policy"][:, :2], axis=0)) == 1

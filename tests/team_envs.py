"""Small PettingZoo parallel envs."""

import os
from typing import ClassVar

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete
from pettingzoo import ParallelEnv


class Shifts(ParallelEnv):
    """Agents work shifts that are drawn for each episode: each joins late or leaves early, in either way.

    An observation is (the episode's tag, the agent's index, the round, its last action). "a" is there from
    the start, and each of the others overlaps with the one before. `log` has a row for each action taken.
    """

    metadata: ClassVar = {"name": "shifts", "render_modes": ["rgb_array"], "render_fps": 5}

    def __init__(self, mask=None, stand_in=True, shifts=None, strict=True, render_mode=None):
        self.possible_agents = ["a", "b", "c", *(["never"] if stand_in else [])]
        self.mask, self.fixed_shifts, self.render_mode = mask, shifts, render_mode
        numbers = Box(0, 2**20, (4,))
        self.space = Dict(numbers=numbers, action_mask=Box(0, 1, (3,), np.int8)) if mask == "obs" else numbers
        self.actions = Discrete(3)
        self.strict = strict and mask is not None
        self.bonus = 0.0
        self.log = []

    def observation_space(self, agent):
        return self.space

    def action_space(self, agent):
        return self.actions

    def reset(self, seed=None, options=None):
        self.dice = np.random.default_rng(seed)  # not where Gymnasium would look for it
        self.tag = (options or {}).get("tag", int(self.dice.integers(2**20)))
        self.round = 0
        self.shifts = self.fixed_shifts or self._draw_shifts()
        self.agents = self._at_work()
        return self._observe(dict.fromkeys(self.agents, 0))

    def step(self, actions):
        assert list(actions) == self.agents
        assert all(type(action) is int or isinstance(action, np.integer) for action in actions.values())
        assert not self.strict or all(self._legal(agent)[action] for agent, action in actions.items())
        self.round += 1
        self.agents = self._at_work()
        seen = dict.fromkeys(self.agents, 0) | actions
        rewards, terminations, truncations = dict.fromkeys(seen, 0.0), {}, {}
        for agent in seen:
            leaves = agent not in self.agents
            terminations[agent] = leaves and self.shifts[agent][2] == "terminated"
            truncations[agent] = leaves and not terminations[agent]
        for agent, action in actions.items():
            index = self.possible_agents.index(agent)
            rewards[agent] = 10.0**index + int(action) / 4 + self.bonus
            flags = terminations[agent], truncations[agent]
            self.log.append((self.tag, index, self.round - 1, action, rewards[agent], *flags))
        observations, infos = self._observe(seen)
        return observations, rewards, terminations, truncations, infos

    def render(self):
        """A white band for each agent at work."""
        assert self.render_mode == "rgb_array"
        bands = np.array([agent in self.agents for agent in self.possible_agents], np.uint8) * 255
        return np.broadcast_to(bands.repeat(16)[:, None, None], (16 * len(bands), 16, 3))

    def _draw_shifts(self):
        shifts, start = {}, 0
        for agent in "abc":
            stop = start + int(self.dice.integers(1, 6))
            shifts[agent] = (start, stop, self.dice.choice(["terminated", "truncated"]))
            start = int(self.dice.integers(0, stop + 1))
        return shifts

    def _at_work(self):
        return [agent for agent, (start, stop, _) in self.shifts.items() if start <= self.round < stop]

    def _legal(self, agent):
        return (np.arange(3) != (self.round + self.possible_agents.index(agent)) % 3).astype(np.int8)

    def _observe(self, last_actions):
        observations, infos = {}, {}
        for agent, action in last_actions.items():
            index = self.possible_agents.index(agent)
            numbers = np.array([self.tag, index, self.round, action], np.float32)
            mask = {"action_mask": self._legal(agent)}
            observations[agent] = {"numbers": numbers, **mask} if self.mask == "obs" else numbers
            infos[agent] = {"cost": index + 1.0, **(mask if self.mask == "info" else {})}
        return observations, infos


class Fragile(Shifts):
    """Its process dies in the third round of an episode, if `fuse` names a file that it can remove."""

    def __init__(self, fuse):
        super().__init__()
        self.fuse = fuse

    def step(self, actions):
        if self.round == 2 and os.path.exists(self.fuse):
            os.remove(self.fuse)
            os._exit(1)
        return super().step(actions)


class Signs(ParallelEnv):
    """Each agent sees a sign of its own, and earns 1 for repeating it. The second leaves after two rounds."""

    metadata: ClassVar = {"name": "signs"}

    def __init__(self, actions=None):
        self.possible_agents = [0, 1]
        self.space = Box(-1, 1, (1,))
        self.actions = Box(-1, 1, (1,)) if actions == "box" else actions or Discrete(2)

    def observation_space(self, agent):
        return self.space

    def action_space(self, agent):
        return self.actions

    def reset(self, seed=None, options=None):
        self.dice = np.random.default_rng(seed)
        self.agents = [0, 1]
        self.round = 0
        return self._observe(self.agents), {agent: {} for agent in self.agents}

    def step(self, actions):
        assert all(self.actions.contains(action) for action in actions.values())
        rewards = {
            agent: float((np.sum(act) > 0) == (self.signs[agent] > 0)) for agent, act in actions.items()
        }
        self.round += 1
        terminations = {agent: agent == 1 and self.round == 2 for agent in actions}
        truncations = dict.fromkeys(actions, self.round == 5)
        self.agents = [agent for agent in actions if not (terminations[agent] or truncations[agent])]
        return self._observe(actions), rewards, terminations, truncations, {agent: {} for agent in actions}

    def _observe(self, agents):
        self.signs = {agent: self.dice.choice([-1.0, 1.0]) for agent in agents}
        return {agent: np.array([sign], np.float32) for agent, sign in self.signs.items()}

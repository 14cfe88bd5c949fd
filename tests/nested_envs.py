"""Envs with Dict and Tuple actions, which refuse any action that is not exactly as the space says."""

from typing import ClassVar

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from tests.games import Game
from tianshou_like.core.spaces import leaves

# The kinds alternate, the keys are not sorted, and the odd sizes leave later parts unaligned.
MIXED = Dict(
    [
        ("switches", MultiBinary(3)),
        ("push", Box(np.float32([-2, 10]), np.float32([2, 30]))),
        ("gear", Discrete(3, start=-1)),
        ("arm", Tuple([Box(5, 6, (), np.float64), MultiDiscrete([2, 4], np.int32, start=[1, 7])])),
        ("count", Box(0, 9, (1, 2), np.int16)),
    ]
)
BOXES = Dict(push=MIXED["push"], rest=Tuple([MIXED["arm"][0], MIXED["count"]]))
CHOICES = Tuple([MIXED["gear"], Dict(switches=MIXED["switches"], arm=MIXED["arm"][1])])


def numbers(space, act):
    """The numbers of one action, or of each row of many, in the order of the space."""
    parts = [(np.asarray(leaf.pick(act), float), len(leaf.shape)) for leaf in leaves(space)]
    return np.concatenate([x.reshape(*x.shape[: x.ndim - rank], -1) for x, rank in parts], -1)


def check(space, act):
    assert space.contains(act), act
    for leaf in leaves(space):
        part = leaf.pick(act)
        assert (
            isinstance(part, int | np.int64) if isinstance(leaf.space, Discrete) else part.dtype == leaf.dtype
        )


class Echo(gym.Env):
    """Observes the numbers of its last action. With `masks`, one gear is out at each step, and 7 always."""

    def __init__(self, space=MIXED, masks=None):
        self.action_space, self.masks = space, masks
        self.observation_space = Box(-100, 100, numbers(space, space.sample()).shape, np.float64)
        if masks == "obs":
            flags = Dict(
                switches=MultiBinary(6), gear=MultiBinary(3), arm=Tuple([Discrete(1), MultiBinary(6)])
            )
            self.observation_space = Dict(echo=self.observation_space, action_mask=flags)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = self.np_random.integers(3, 9)
        return self._observe(np.zeros(numbers(self.action_space, self.action_space.sample()).shape))

    def step(self, action):
        check(self.action_space, action)
        assert not self.masks or (self.gears[action["gear"] + 1] and action["arm"][1][1] != 7)
        echo = numbers(self.action_space, action)
        self.left -= 1
        obs, info = self._observe(echo)
        return obs, float(np.sin(echo).sum()), bool(self.left == 0), False, info

    def _observe(self, echo):
        self.gears = np.int8(np.arange(3) != self.np_random.integers(3))
        arm, switches = np.int8([1, 1, 0, 1, 1, 1]), np.ones(6, np.int8)
        if self.masks == "obs":
            return {
                "echo": echo,
                "action_mask": {"switches": switches, "gear": self.gears, "arm": (0, arm)},
            }, {}
        nested = {"gear": self.gears, "switches": None, "arm": (None, (arm[:2], arm[2:]))}
        mask = nested if self.masks == "nested" else np.concatenate([switches, self.gears, arm])
        return echo, {"action_mask": mask} if self.masks else {}


class Echoes:
    """Three agents with an `Echo` each, who leave when theirs ends."""

    metadata: ClassVar = {"name": "echoes"}

    def __init__(self, masks=None):
        self.possible_agents = ["a", "b", "c"]
        self.envs = {agent: Echo(masks=masks) for agent in self.possible_agents}

    def observation_space(self, agent):
        return self.envs[agent].observation_space

    def action_space(self, agent):
        return MIXED

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        results = [env.reset(seed=seed + k) for k, env in enumerate(self.envs.values())]
        return tuple(dict(zip(self.agents, column)) for column in zip(*results))

    def step(self, actions):
        results = {agent: self.envs[agent].step(action) for agent, action in actions.items()}
        self.agents = [agent for agent, result in results.items() if not result[2]]
        return tuple(dict(zip(results, column)) for column in zip(*results.values()))

    def close(self):
        pass


class EchoesInTurns(Game):
    """Two agents with an `Echo` each, who move in turns until either's ends."""

    possible_agents = ("a", "b")
    actions = MIXED

    def __init__(self, masks=None):
        self.envs = {agent: Echo(masks=masks) for agent in self.possible_agents}
        self.space, self.seen = self.envs["a"].observation_space, {}

    def reset(self, seed=None, options=None):
        self.clear_table()
        for k, (agent, env) in enumerate(self.envs.items()):
            self.seat(agent)
            self.seen[agent], self.infos[agent] = env.reset(seed=seed + k)
        self.agent_selection = "a"

    def step(self, action):
        self.action = action
        super().step(None if action is None else 0)

    def move(self, agent, _):
        self.seen[agent], _, has_ended, _, self.infos[agent] = self.envs[agent].step(self.action)
        self.terminations = dict.fromkeys(self.agents, has_ended)
        self.agent_selection = "b" if agent == "a" else "a"

    def observe(self, agent):
        return self.seen[agent]

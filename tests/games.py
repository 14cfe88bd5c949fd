"""Small PettingZoo envs whose agents take turns, and players for them."""

from typing import ClassVar

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete
from pettingzoo import AECEnv


class Game(AECEnv):
    metadata: ClassVar = {"name": "game"}
    render_mode = None

    def observation_space(self, agent):
        return self.space

    def action_space(self, agent):
        return self.actions

    def seat(self, agent):
        self.agents.append(agent)
        self.rewards[agent] = self._cumulative_rewards[agent] = 0.0
        self.terminations[agent] = self.truncations[agent] = False
        self.infos[agent] = {}

    def clear_table(self):
        self.agents, self.rewards, self._cumulative_rewards = [], {}, {}
        self.terminations, self.truncations, self.infos = {}, {}, {}

    def step(self, action):
        agent = self.agent_selection
        if self.terminations[agent] or self.truncations[agent]:
            self._was_dead_step(action)
            return
        self._cumulative_rewards[agent] = 0.0
        self._clear_rewards()
        self.move(agent, int(action))
        self._accumulate_rewards()
        self._deads_step_first()


class Brawl(Game):
    """Dice say who moves next and who drops out, in either way. Each move pays everybody. "c" joins late.

    An observation is (the episode's tag, the agent's index, the moves so far, the sum of their actions).
    `games` has the seed and the actions of each episode.
    """

    possible_agents = ("a", "b", "c")
    actions = Discrete(3)

    def __init__(self, mask=None):
        self.mask, self.games = mask, []
        numbers = Box(0, 2**20, (4,))
        self.space = Dict(numbers=numbers, action_mask=Box(0, 1, (3,), np.int8)) if mask == "obs" else numbers

    def reset(self, seed=None, options=None):
        self.dice, self.moves = np.random.default_rng(seed), []
        self.tag = int(self.dice.integers(2**20))
        self.games.append((seed, self.moves))
        self.clear_table()
        self.seat("a")
        self.seat("b")
        self._choose(self.agents)

    def move(self, agent, action):
        assert self.mask is None or self._legal(agent)[action]
        self.moves.append(action)
        if len(self.moves) == 2:
            self.seat("c")
        for other in self.agents:
            self.rewards[other] = 10.0 ** self.possible_agents.index(other) * (action + len(self.moves) / 4)
        if len(self.moves) > 2 and self.dice.random() < 0.4:
            ending = self.terminations if self.dice.random() < 0.5 else self.truncations
            n_leaving = len(self.agents) if self.dice.random() < 0.3 else 1
            ending.update(dict.fromkeys(self.dice.permutation(self.agents)[:n_leaving].tolist(), True))
        staying = [one for one in self.agents if not (self.terminations[one] or self.truncations[one])]
        self._choose(staying or self.agents)

    def observe(self, agent):
        numbers = np.float32([self.tag, self.possible_agents.index(agent), len(self.moves), sum(self.moves)])
        return {"numbers": numbers, "action_mask": self._legal(agent)} if self.mask == "obs" else numbers

    def _choose(self, agents):
        self.agent_selection = agents[self.dice.integers(len(agents))]
        for agent in self.agents:
            mask = {"action_mask": self._legal(agent)} if self.mask == "info" else {}
            self.infos[agent] = {"moves": len(self.moves), **mask}

    def _legal(self, agent):
        return ((np.arange(3) != len(self.moves) % 3) & (agent == self.agent_selection)).astype(np.int8)


class Nim(Game):
    """Two players take 1 or 2 from a heap of 4 to 8, and who takes the last wins. Leave a multiple of 3."""

    possible_agents = ("first", "second")
    space, actions = Discrete(9), Discrete(2, start=1)

    def __init__(self, heap=None, loser_gets=-1.0):
        self.start, self.loser_gets = heap, loser_gets

    def reset(self, seed=None, options=None):
        self.heap = self.start or int(np.random.default_rng(seed).integers(4, 9))
        self.clear_table()
        for agent in self.possible_agents:
            self.seat(agent)
        self.agent_selection = "first"

    def move(self, agent, action):
        self.heap = max(self.heap - action, 0)
        self.agent_selection = "second" if agent == "first" else "first"
        if not self.heap:
            self.rewards = {agent: 1.0, self.agent_selection: self.loser_gets}
            self.terminations = dict.fromkeys(self.agents, True)

    def observe(self, agent):
        return np.int64(self.heap)


def take(heap, count=1):
    return count


def plain_loop(env, seed, actions, opponents=()):
    """The steps that PettingZoo's usual loop finishes with these actions, and each agent's return.

    A step is (obs, act, rew, terminated, truncated, obs_next, info).
    """
    env.reset(seed=seed)
    actions, steps, moved, returns = list(actions), [], {}, {}
    for agent in env.agent_iter():
        obs, reward, terminated, truncated, info = env.last()
        obs = obs["numbers"] if isinstance(obs, dict) else obs
        if agent not in opponents:
            returns[agent] = returns.get(agent, 0) + reward
            if agent in moved:
                steps.append((*moved.pop(agent), reward, terminated, truncated, tuple(obs), info["moves"]))
        if terminated or truncated:
            env.step(None)
        elif actions:
            moved[agent] = tuple(obs), actions[0]
            env.step(actions.pop(0))
        else:
            break
    return steps, returns

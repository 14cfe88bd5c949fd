"""Train one policy for all the agents of a PettingZoo parallel env. It needs the extra `pettingzoo`."""

from typing import ClassVar

import numpy as np
from gymnasium.spaces import Box, Discrete
from pettingzoo import ParallelEnv

import tianshou_like as tl


class Couriers(ParallelEnv):
    """Couriers on one street each walk to a parcel, and go home once it is theirs. A step costs 1."""

    metadata: ClassVar = {"name": "couriers"}
    possible_agents = ("ann", "bo", "cy")
    sight = Box(-10, 10, (1,))  # the way to the nearest parcel that is left
    moves = Discrete(3, start=-1)

    def observation_space(self, agent):
        return self.sight

    def action_space(self, agent):
        return self.moves

    def reset(self, seed=None, options=None):
        places = np.random.default_rng(seed).permutation(11).tolist()  # every episode gets a seed
        self.agents = list(self.possible_agents)
        self.places = dict(zip(self.agents, places))
        self.parcels = places[3:6]
        return self._observe(self.agents), {agent: {} for agent in self.agents}

    def step(self, actions):
        done = {}
        for agent, move in actions.items():  # only those who are still at work
            self.places[agent] = min(max(self.places[agent] + move, 0), 10)
            done[agent] = self.places[agent] in self.parcels
            if done[agent]:
                self.parcels.remove(self.places[agent])
                self.agents.remove(agent)
        rewards, truncated = dict.fromkeys(actions, -1.0), dict.fromkeys(actions, False)
        return self._observe(actions), rewards, done, truncated, {agent: {} for agent in actions}

    def _observe(self, agents):
        ways = {agent: [parcel - self.places[agent] for parcel in self.parcels] for agent in agents}
        return {agent: np.float32([min(ways[agent], key=abs, default=0)]) for agent in agents}


if __name__ == "__main__":
    policy = tl.train("ppo", Couriers, total_steps=5_000, max_episode_steps=20).policy
    scores = tl.evaluate(policy, Couriers, 100, max_episode_steps=20)
    print(f"the team's return is {scores.mean:.1f}, and Ann's {scores.agent_returns['ann'].mean():.1f}")
    print(f"all parcels were fetched in {(scores.lengths < 20).sum()} of 100 episodes")

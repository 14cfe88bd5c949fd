"""A PettingZoo env whose agents take turns (AEC), as one Gymnasium env."""

from typing import Any

import numpy as np

from tianshou_like.core.errors import UsageError
from tianshou_like.envs.opponents import Opponents
from tianshou_like.envs.team_env import TeamEnv


class TurnEnv(TeamEnv):
    """A team whose round is one learner's move, and all that follows until a learner has to move again.

    An agent's step runs from its move to its next turn. So a round finishes the step of whoever moves next,
    if that agent has moved before, and the steps of all who leave. In between, an agent's row of the
    observation stays as it was when the agent moved.
    """

    in_turns = True

    def __init__(self, env: Any, max_rounds: int | None, opponents: Opponents) -> None:
        super().__init__(env, max_rounds, opponents)
        self._finished = self._obs["finished"] = np.zeros(len(self._agents), bool)
        self._waiting: dict[int, float] = {}  # the reward so far of each step that is not finished
        self._infos: dict[int, Any] = {}  # of the steps that this round has finished

    def _begin(self, keywords: dict[str, Any]) -> None:
        self._waiting = {}
        self._finished[:] = False
        self._env.reset(**keywords)
        self._play_until_a_learner_moves()

    def _play_round(self, actions: Any) -> dict[int, Any]:
        k = int(self._present.argmax())
        self._present[k] = self._finished[:] = False
        self._waiting[k], self._infos = 0.0, {}
        self._move(actions[k])
        self._play_until_a_learner_moves()
        if self._rounds == self._max_rounds or not self._present.any():
            self._end_episode()
        return self._infos

    def _move(self, action: Any) -> None:
        self._env.step(action)
        rewards = self._env.rewards
        for k in self._waiting:
            self._waiting[k] += rewards.get(self._agents[k], 0.0)

    def _play_until_a_learner_moves(self) -> None:
        env, players = self._env, self._seats.players
        while self._listed() or (env.agents and not self._rounds):  # at first, a learner may be yet to join
            agent = env.agent_selection
            obs, reward, terminated, truncated, info = env.last()
            if agent not in players:
                self._take_turn(self._index[agent], obs, reward, terminated, truncated, info)
            if terminated or truncated:
                self._dismiss(agent)
            elif agent in players:
                self._move(players[agent].move(obs, info))
            else:
                return

    def _take_turn(self, k: int, obs: Any, reward: Any, terminated: Any, truncated: Any, info: Any) -> None:
        """Write down what a learner sees at its turn, be it one to move or its last."""
        has_ended = terminated or truncated
        if k in self._waiting:
            self._finish(k, obs, reward, terminated, truncated, info)
        else:
            self._paid[k] += float(reward)  # it precedes the agent's first move, so no step holds it
            if not has_ended:
                if self._finished[k] and not self._board.terminated[k]:
                    raise UsageError(
                        f"agent {self._agents[k]!r} was truncated, and joined again before any other learner "
                        "moved; terminate it instead, or let it stay"
                    )
                self._join(k, obs, info)
        self._present[k] = not has_ended

    def _finish(self, k: int, obs: Any, reward: Any, terminated: Any, truncated: Any, info: Any) -> None:
        del self._waiting[k]
        self._record(k, obs, reward, terminated, truncated, info)
        self._finished[k], self._infos[k] = True, dict(info or {})
        if truncated and not self._board.next.mask[k].any():  # as out of turn; a target needs some action
            self._board.next.mask[k] = True

    def _dismiss(self, agent: Any) -> None:
        self._env.step(None)
        if agent in self._env.agents:
            raise UsageError(
                f"agent {agent!r} is terminated or truncated, but step(None) left it among the env's "
                "`agents`; for such an agent, step has to call self._was_dead_step(action) and return"
            )
        if agent in self._seats.players:
            self._seats.players[agent].forget()

    def _end_episode(self) -> None:
        """Finish the steps of those who get no further turn: time is up, or the env has dropped them."""
        env, board = self._env, self._board
        board.truncated |= self._present & ~board.terminated
        self._present[:] = False
        for k, reward in list(self._waiting.items()):
            agent = self._agents[k]
            terminated = env.terminations.get(agent, False)
            if not (terminated or env.truncations.get(agent) or agent in env.agents):
                raise UsageError(
                    f"agent {agent!r} left the env's `agents`, but is neither terminated nor truncated; set "
                    "one of the two, and keep it until its step(None)"
                )
            obs = None if terminated else env.observe(agent)
            self._finish(k, obs, reward, terminated, not terminated, env.infos.get(agent))

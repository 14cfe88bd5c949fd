"""The earlier copies of a learner, which play the opponents that are "past"."""

from typing import Any

from tianshou_like.core.acting import Actor
from tianshou_like.core.hdf5 import State
from tianshou_like.envs.changes import Request
from tianshou_like.envs.opponents import frozen_copy
from tianshou_like.envs.team_pool import TeamPool


class PastCopies:
    """Copies `policy` every `envs.past_every` steps, and hands the copies to the envs."""

    def __init__(self, policy: Any, envs: TeamPool) -> None:
        self._policy, self._envs = policy, envs
        self._due = 0

    def update(self, env_steps: int) -> None:
        """Make a copy if one is due. Episodes that begin from now on may be played against it."""
        if env_steps < self._due:
            return
        envs, teams = self._envs, self._envs.teams
        serial = max(envs.opened.copies, default=-1) + 1
        # A replay of the running episodes needs all that they could have drawn.
        in_use = [
            request.args[0][0]
            for history, episode in zip(teams.histories, teams.episodes)
            for _, request in history.timeline(episode)
            if request.name == "past_serials"
        ]
        self._send({serial: frozen_copy(self._policy)}, min(in_use, default=serial))
        # An env whose last round is not all stored has begun its next episode, and a replay would put the
        # change before that reset. It hears of this copy with the next one.
        restarted = {i for i in teams.stepped if teams.board.terminated[i]}
        request = Request("set", "past_serials", ((max(serial + 1 - envs.past_copies, 0), serial),), {})
        envs.repeat({i: [request] for i in teams.ids if i not in restarted})
        self._due = (env_steps // envs.past_every + 1) * envs.past_every

    def get_state(self) -> State:
        """The copies as plain data, without their optimisers."""
        states = {}
        for serial, one in self._envs.opened.copies.items():
            state = one.get_state() if hasattr(one, "get_state") else {}
            states[str(serial)] = {key: value for key, value in state.items() if key != "optimizers"}
        return {"due": self._due, "copies": states}

    def set_state(self, state: State) -> None:
        """Take over a result of `get_state`, before the envs are restored."""
        copies = {int(serial): frozen_copy(self._policy) for serial in state["copies"]}
        for serial, one in copies.items():
            if saved := state["copies"][str(serial)]:
                one.set_state(one.get_state() | saved)
        self._send(copies, min(copies, default=0))
        self._due = state["due"]

    def _send(self, copies: dict[int, Actor], oldest: int) -> None:
        self._envs.opened.keep_copies(copies, oldest)  # a worker that is restarted begins with these
        request = Request("call", "keep_past_copies", (copies, oldest), {})
        self._envs._request([request] * self._envs.teams.num_envs, remember=False)

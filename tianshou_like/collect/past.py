"""The earlier copies of a learner, which play the opponents that are "past"."""

from typing import Any

from tianshou_like.core.acting import Actor
from tianshou_like.core.hdf5 import State
from tianshou_like.core.schedule import Schedule
from tianshou_like.core.settings import adjustable, differences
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
        """The copies as plain data."""
        copies = {str(serial): _describe(one) for serial, one in self._envs.opened.copies.items()}
        return {"due": self._due, "copies": copies}

    def set_state(self, state: State) -> None:
        """Take over a result of `get_state`, before the envs are restored."""
        copies = {int(serial): _rebuild(self._policy, saved) for serial, saved in state["copies"].items()}
        self._send(copies, min(copies, default=0))
        self._due = state["due"]

    def _send(self, copies: dict[int, Actor], oldest: int) -> None:
        self._envs.opened.keep_copies(copies, oldest)  # a worker that is restarted begins with these
        request = Request("call", "keep_past_copies", (copies, oldest), {})
        self._envs._request([request] * self._envs.teams.num_envs, remember=False)


def _describe(policy: Any) -> State:
    """All that a copy acts by: its state without the optimisers, and settings such as `epsilon`."""
    state = policy.get_state() if hasattr(policy, "get_state") else {}
    return {"state": {key: state[key] for key in state if key != "optimizers"}, "numbers": _numbers(policy)}


def _rebuild(learner: Any, saved: State) -> Actor:
    """The inverse of `_describe`."""
    policy = frozen_copy(learner)
    if saved["state"]:
        policy.set_state(policy.get_state() | saved["state"])
    for name, (_, value) in differences(_numbers(policy), saved["numbers"]).items():
        setattr(policy, name, value)
    return policy


def _numbers(policy: Any) -> State:
    """Those settings that a callback or a resume may have changed since the copy was made."""
    values = {name: getattr(policy, name) for name in sorted(adjustable(type(policy)))}
    return {name: value for name, value in values.items() if isinstance(value, int | float | Schedule)}

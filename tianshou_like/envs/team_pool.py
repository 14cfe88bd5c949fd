"""The pool of PettingZoo envs, which has a row for each agent."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tianshou_like.core.acting import Column
from tianshou_like.core.settings import settings_of
from tianshou_like.core.spaces import Array, leaves
from tianshou_like.envs.board import TALLIED, Board, Frame
from tianshou_like.envs.changes import Outcomes, Requests
from tianshou_like.envs.opponents import Opponents
from tianshou_like.envs.pool import EnvPool
from tianshou_like.envs.team_env import EACH, TeamSpace


def teams_of(envs: EnvPool) -> EnvPool:
    """The pool that has one row for each env of `envs`: `envs` itself, unless it has one for each agent."""
    return envs.teams if isinstance(envs, TeamPool) else envs


class TeamPool(EnvPool):
    """Shows a pool of `TeamEnv`s with one row for each possible agent: agent k of env i has row i * size + k.

    Steps belong to rows: `num_envs`, `board`, `ready`, `send`, `stepping`, `stepped`, `started` and the
    argument of `advance` count those. Episodes belong to envs: `call`, the `ids` of a reset and the result of
    `advance` count envs. `send` takes whole teams. `advance` may take part of one, which waits for the rest.

    Where agents move in turns, a row is stepped only at its agent's next turn, some rounds after it was sent.
    Until then the board keeps its observation and its action.

    `teams` is the pool that steps the envs, and is closed with this one. `opened` are its envs' opponents.
    """

    can_reset_subset = True
    board: "_RowBoard"

    def __init__(self, teams: EnvPool, opened: Opponents) -> None:
        assert isinstance(teams.observation_space, TeamSpace)
        self.teams, self.opened = teams, opened
        self.agents, self.in_turns = teams.observation_space.agents, teams.observation_space.in_turns
        self.team_size = len(self.agents)
        super().__init__(**settings_of(teams) | {"num_envs": teams.num_envs * self.team_size})
        self._set_spaces(*teams.observation_space.of_one_agent)
        self.root_seed, self.episodes, self.histories = teams.root_seed, teams.episodes, teams.histories
        self._landed: set[int] = set()  # the stepped envs whose rows have been put in `stepped`
        self._last_rows: dict[int, int] = {}  # for each env, the last row that its latest round stepped

    def _apply_setting(self, name: str, value: Any) -> None:
        setattr(self.teams, name, value)

    @property
    def owner(self) -> object:
        return self.teams.owner

    @owner.setter
    def owner(self, owner: object) -> None:
        self.teams.owner = owner

    @property
    def unplayed_options(self) -> dict[str, Any] | None:
        return self.teams.unplayed_options

    @unplayed_options.setter
    def unplayed_options(self, options: dict[str, Any] | None) -> None:
        self.teams.unplayed_options = options

    def __repr__(self) -> str:
        spaces = f"{self.observation_space} -> {self.action_space}"
        return f"TeamPool({self.teams.num_envs} envs x {self.team_size} agents x {spaces})"

    def team_info(self, info: Mapping[str, Column]) -> dict[str, Column]:
        """The info keys that `teams` needs on its board, for this pool to have `info` on its own."""
        tallied = {key: column for key, column in info.items() if key.startswith(TALLIED)}
        stored = {key: column for key, column in info.items() if key not in tallied}
        return tallied | {
            EACH + key: Column((self.team_size, *c.shape), c.dtype) for key, c in stored.items()
        }

    def begin_reset(
        self, seed: int | None = None, *, info: Mapping[str, Column] | None = None, **options: Any
    ) -> None:
        self.teams.begin_reset(seed, info=self.team_info(info or {}), **options)
        self.carry_on(held=[])

    def carry_on(self, held: list[int]) -> None:
        """Follow `teams` after they were reset or replayed. Of their stepped rows, only `held` are left."""
        if self.board.source is not self.teams.board:
            self.board = self._make_board({})
        self.started = []
        self.stepped = held
        self._last_rows = {i // self.team_size: i for i in held}
        self._landed = set(self._last_rows)
        self.teams.stepped = list(self._last_rows)  # a replay leaves them in another order
        self._catch_up()

    def _rows(self, teams: Sequence[int], flags: Sequence[bool]) -> list[int]:
        """Those rows of the envs `teams` whose flag is set."""
        size = self.team_size
        return [i for team in teams for i in range(team * size, (team + 1) * size) if flags[i]]

    def name(self, i: int) -> str:
        return f"agent {self.agents[i % self.team_size]!r} of env {i // self.team_size}"

    def length(self, i: int) -> int:
        return self.teams.length(i // self.team_size)

    def count_endings(self, ids: list[int]) -> int:
        is_over = self.teams.board.terminated
        return sum(bool(is_over[team]) for team, i in self._last_rows.items() if i in ids)

    def ready(self) -> list[int]:
        return self._rows(self.teams.ready(), self.board.is_present)

    def send(self, ids: list[int]) -> None:
        # A checkpoint holds whole rounds of actions, which must not be stale. In turns it holds `act` too.
        if len(ids) < self.num_envs and not self.in_turns:
            self.board.act[~self.board.present] = 0
        self.teams.send(list(dict.fromkeys(i // self.team_size for i in ids)))

    def wait(self, everything: bool = True) -> None:
        self.teams.wait(everything=everything)
        self._catch_up()

    def advance(self, ids: list[int]) -> Array | None:
        done = set(ids)
        self.stepped = [i for i in self.stepped if i not in done]
        self._landed = {i // self.team_size for i in self.stepped}
        whole = [team for team in self.teams.stepped if team not in self._landed]
        return self.teams.advance(whole) if whole else None

    def check(self, ids: list[int]) -> None:
        teams = {i // self.team_size for i in ids}  # whole ones, for the agents who have just joined
        super().check([i for i in self.ids if i // self.team_size in teams])

    def _catch_up(self) -> None:
        """Take in the steps and resets that `teams` have finished, and forget those that a restart lost."""
        teams, size = self.teams, self.team_size
        left = set(self.stepped)
        finished = self._rows(teams.stepped, self.board.is_finished)
        self.stepped = [i for i in finished if i in left or i // size not in self._landed]
        self._last_rows.update({i // size: i for i in finished})
        self._landed = {i // size for i in self.stepped}
        if opening := [team for team in teams.stepped if team not in self._landed]:
            teams.check(opening)  # the next to move has not moved before, so there is no step to store
            teams.advance(opening)
        self.stepping = set(self._rows(sorted(teams.stepping), self.board.is_present))
        for team in teams.started:
            self.started += range(team * size, (team + 1) * size)
        teams.started = []
        self.masked = teams.masked

    def _carry_out(self, requests: Requests, *, remember: bool) -> Outcomes:
        try:
            return self.teams._carry_out(requests, remember=remember)
        finally:  # a request finishes the steps under way, and may restart a worker
            self._catch_up()

    def _make_board(self, info: Mapping[str, Column]) -> "_RowBoard":
        return _RowBoard(self.teams.board)

    def _close(self) -> None:
        self.teams.close()


class _RowBoard(Board):
    """The teams' board with a row for each agent.

    `present` says who acts in the current round, and `is_finished` whose step that round has finished.
    """

    def __init__(self, source: Board) -> None:
        self.source = source
        space, _, num_envs, _ = source.layout
        assert isinstance(space, TeamSpace)
        super().__init__(*space.of_one_agent, num_envs * len(space.agents), {})
        self.is_present: Any = self.present.data
        self.is_finished: Any = (
            _as_rows(source.next.tree["finished"]).data if space.in_turns else self.is_present
        )

    def _lay_out(self) -> None:
        source = self.source
        self.now = self._frame(source.now)
        self.next = self._frame(source.next)
        self.present = _as_rows(source.now.tree["present"])
        is_packed = source.actions is not source.act  # as bytes, one agent's after another
        self.act = source.act.reshape(len(self.present), -1) if is_packed else _as_rows(source.act)
        self.rew = _as_rows(source.next.tree["rew"])
        self.terminated = _as_rows(source.next.tree["terminated"])
        self.truncated = _as_rows(source.next.tree["truncated"])
        self.last_episode = source.last_episode
        self.info = {key.removeprefix(EACH): _as_rows(array) for key, array in source.info.items()}
        self.tallied_values = np.empty((len(self.rew), 0))  # the teams' episodes keep the totals

    def _frame(self, source: Frame) -> Frame:
        space, _, num_rows, _ = self.layout
        views = [_as_rows(leaf.pick(source.tree["agents"])) for leaf in leaves(space)]
        views.append(source.mask.reshape(num_rows, self._n_action))
        return Frame(space, self._n_action, lambda *_: views.pop(0))


def _as_rows(array: Array) -> Array:
    """A view in which the axes of envs and of agents are one."""
    return array.reshape(array.shape[0] * array.shape[1], *array.shape[2:])

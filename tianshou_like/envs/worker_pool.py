"""The pool that spreads its envs over worker processes."""

import contextlib
import multiprocessing.util
import time
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tianshou_like.core.acting import Column
from tianshou_like.core.errors import EnvError
from tianshou_like.envs.board import Board
from tianshou_like.envs.changes import Outcomes, Requests, warn_of_failures, warn_of_losses
from tianshou_like.envs.episodes import Origin
from tianshou_like.envs.local import Factory, Spaces, common_spaces
from tianshou_like.envs.pool import EnvPool, env_seed
from tianshou_like.envs.worker import Listener, SharedFile, Worker, choose_start_method, name_envs, pack

_POLL_MS = 50
"""How often a wait checks for time-outs."""

_UNTIMED = ("construction", "repeat")


class WorkerPool(EnvPool):
    """Builds an env with each of `factories`. Each worker gets a run of neighbouring envs.

    Steps go through shared memory; a worker's pipe carries only which envs to step, and "done".
    """

    can_reset_subset = True

    def __init__(self, factories: Sequence[Factory], **settings: Any) -> None:
        super().__init__(**settings | {"start_method": choose_start_method(settings["start_method"])})
        self.restarts = 0
        self._factories = factories
        self._workers: list[Worker] = []
        self._files: list[SharedFile] = []
        # Also runs when the pool is dropped, and at exit before multiprocessing waits for its children.
        self._shut_down = multiprocessing.util.Finalize(
            self, _shut_down, (self._workers, self._files), exitpriority=10
        )
        self._in_mid_message = False  # left True by an interrupt, after which a pipe cannot be trusted
        self._attaching = False  # likewise, for the messages that are no job
        self._failed = False  # whether an env raised, so that its result will never come
        self._outcomes: Outcomes = {}
        self._last_checked = time.monotonic()
        try:
            for ids in np.array_split(self.ids, self.workers):
                self._workers.append(self._start(ids.tolist(), report_spaces=True))
            self._set_spaces(*common_spaces(self._gather_spaces()))
        except BaseException:
            self._shut_down()
            raise

    @property
    def pids(self) -> list[int]:
        """The process id of each worker."""
        return [worker.process.pid for worker in self._workers]

    def send(self, ids: list[int]) -> None:
        self.stepping.update(ids)
        self._ask_each("step", dict.fromkeys(ids))

    def wait(self, everything: bool = True) -> None:
        before = len(self.stepped) + len(self.started)
        while self.stepping or self.resetting:
            self._hear_answers()
            if not everything and len(self.stepped) + len(self.started) != before and not self._is_late():
                break
        if everything:
            self.stepped.sort()  # so that a run does not depend on which worker was faster

    def _start(self, ids: list[int], *, report_spaces: bool = False) -> Worker:
        factories = {i: self._factories[i] for i in ids}
        return Worker(factories, str(self.start_method), self.root_seed, report_spaces)

    def _gather_spaces(self) -> dict[int, Spaces]:
        self._listener = Listener(self._workers)
        spaces: dict[int, Spaces] = {}
        while len(spaces) < len(self._factories):
            for worker in self._listener.wait(None):
                *_, result = worker.receive()
                if isinstance(result, Exception):
                    raise result
                spaces.update(result)
        return dict(sorted(spaces.items()))

    def _ask(self, worker: Worker, kind: str, argument: Any) -> None:
        if not worker.jobs:
            worker.since = time.monotonic()
            worker.waited = self._last_checked - worker.since  # the next check adds this much back
        worker.send(kind, argument)

    def _is_late(self) -> bool:
        """Whether a job is overdue by the clock. Waiting for it shows if it is stuck or was suspended."""
        return self.step_timeout is not None and any(
            time.monotonic() - worker.since > self.step_timeout * len(worker.jobs[0][1])
            for worker in self._workers
            if worker.jobs and worker.jobs[0][0] not in _UNTIMED
        )

    def _answering(self) -> list[Worker]:
        """Wait briefly for workers that have answered or died, and deal with any that is overdue."""
        timeout = self.step_timeout
        answering = self._listener.wait(None if timeout is None else _POLL_MS)
        if timeout is not None:
            now = time.monotonic()
            elapsed, self._last_checked = now - self._last_checked, now
            for worker in list(self._workers):
                if worker.jobs and worker not in answering and worker.jobs[0][0] not in _UNTIMED:
                    kind, ids = worker.jobs[0]
                    # After a long gap the whole job may have been suspended, which is no env's fault.
                    worker.waited = min(worker.waited + elapsed, max(worker.waited, 0) + 2e-3 * _POLL_MS)
                    if worker.waited > timeout * len(ids):
                        worker.end(0)
                        message = f"{name_envs(ids)} got stuck in {kind}: no answer within step_timeout"
                        self._fail(worker, EnvError(f"{message} ({timeout:g} s an env)"))
        return answering

    def _hear_answers(self) -> None:
        self._in_mid_message = True
        for worker in self._answering():
            self._hear(worker)
        self._in_mid_message = False

    def _hear(self, worker: Worker) -> None:
        try:
            kind, ids, result = worker.receive()
        except EnvError as error:
            self._fail(worker, error)
            return
        if isinstance(result, Exception):
            if kind == "construction":
                worker.end(1.0)
            self._fail(worker, result)
        elif kind == "step":
            self.stepping.difference_update(ids)
            self._starts.update(result)
            self.stepped += ids
        elif kind == "reset":
            self._land_resets(ids, result)
        elif kind == "call":
            self._outcomes.update(result)
        elif kind == "repeat":
            warn_of_failures(result)

    def _fail(self, worker: Worker, error: Exception) -> None:
        """Raise `error`, or replace `worker` and start new episodes in its envs."""
        if not isinstance(error, EnvError) or self.restarts >= self.max_restarts:
            self._failed = True
            self._listener = Listener(self._workers)
            self._in_mid_message = False
            if isinstance(error, EnvError) and self.restarts:
                raise EnvError(f"after {self.restarts} restarts, which is max_restarts: {error}")
            raise error
        self.restarts += 1
        warnings.warn(
            f"restarting the worker of {name_envs(worker.ids)} and cutting its episodes "
            f"(restart {self.restarts} of {self.max_restarts}): {error}",
            stacklevel=2,
        )
        worker = self._replace(worker)
        self.stepping.difference_update(worker.ids)
        self.stepped = [i for i in self.stepped if i not in worker.ids]
        if self.seeds and (ids := [i for i in worker.ids if i not in self.idle]):
            self.resetting.update(ids)
            self._ask(worker, "reset", {i: Origin(self.seeds[i], options=self._options.get(i)) for i in ids})

    def _replace(self, old: Worker) -> Worker:
        """Start a worker in place of `old`, and bring its envs up to date with the user's changes."""
        old.end(1.0)
        new = self._start(old.ids)
        self._workers[self._workers.index(old)] = new
        self._listener = Listener(self._workers)
        new.attach(*self._shared)
        if self.seeds:
            self._unseeded.update(new.ids)
            for i in new.ids:
                self.seeds[i] = env_seed(self.seeds[i], "restart")  # the last one would repeat episodes
        changes = {i: [one for _, one in self.histories[i].timeline(self.episodes[i])] for i in new.ids}
        if any(changes.values()):
            self._ask(new, "repeat", changes)
        warn_of_losses(loss for i in new.ids for loss in self.histories[i].losses)
        return new

    def _settle(self) -> None:
        was_interrupted, self._in_mid_message = self._in_mid_message, True
        for worker in list(self._workers):
            while worker.jobs and not (was_interrupted or worker.ended):
                kind, ids = worker.jobs[0]
                unlimited = self.step_timeout is None or kind in _UNTIMED
                if not worker.connection.poll(None if unlimited else (self.step_timeout or 0) * len(ids)):
                    break
                with contextlib.suppress(EnvError):
                    result = worker.receive()[-1]
                    if kind == "repeat":
                        warn_of_failures(result)
            if worker.jobs or worker.ended or self._attaching:
                self._replace(worker)
        self._listener = Listener(self._workers)
        self.stepping, self.resetting = set(), set()
        self._in_mid_message = self._attaching = self._failed = False

    def _make_board(self, info: Mapping[str, Column]) -> Board:
        file = SharedFile()
        board = Board(self.observation_space, self.action_space, self.num_envs, info, file.allocate)
        self._attaching = True
        self._files.append(file)
        self._shared = board, file  # one assignment, so that no interrupt parts them
        for worker in self._workers:
            worker.attach(board, file)
        self._attaching = False
        while len(self._files) > 1:
            self._files.pop(0).close()
        return board

    def _reset(self, origins: Mapping[int, Origin]) -> None:
        self._ask_each("reset", origins)

    def _perform(self, requests: Requests) -> Outcomes:
        pack("call", requests)  # refuses what cannot be sent, while nothing has happened yet
        is_unsettled = self._in_mid_message or self._failed or self._attaching
        if is_unsettled or any(worker.ended for worker in self._workers):
            self.owner = None
            self._settle()
        # After an error or an interrupt nobody may carry on, since a step may have been lost.
        owner, self.owner = self.owner, None
        self._outcomes = {}
        while unanswered := {i: own for i, own in requests.items() if i not in self._outcomes}:
            self._finish_jobs()  # also the reset of a worker that was restarted instead of answering
            self._ask_each("call", unanswered)
            self._finish_jobs()
        self.owner = owner
        return self._outcomes

    def _ask_each(self, kind: str, arguments: Mapping[int, Any]) -> None:
        self._in_mid_message = True
        for worker in self._workers:
            if own := {i: arguments[i] for i in worker.ids if i in arguments}:
                self._ask(worker, kind, own)
        self._in_mid_message = False

    def _finish_jobs(self) -> None:
        while any(worker.jobs for worker in self._workers):
            self._hear_answers()

    def _close(self) -> None:
        self._shut_down()


def _shut_down(workers: list[Worker], files: list[SharedFile]) -> None:
    start = time.monotonic()
    for worker in workers:
        worker.connection.close()
    for worker in workers:
        # A busy worker may be stuck; an idle one is closing its envs, which can take a simulator a while.
        worker.end(start + (1.0 if worker.jobs else 5.0) - time.monotonic())
    for file in files:
        file.close()

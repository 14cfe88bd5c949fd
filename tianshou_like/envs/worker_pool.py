"""The pool that spreads its envs over worker processes."""

import contextlib
import mmap
import multiprocessing.util
import os
import select
import sys
import time
import warnings
from collections.abc import Mapping, Sequence
from typing import IO, Any

import numpy as np

from tianshou_like.core.acting import Column
from tianshou_like.core.errors import EnvError, UsageError, check_choice
from tianshou_like.envs.board import Board
from tianshou_like.envs.group import Factory, RngState, Spaces, common_spaces
from tianshou_like.envs.pool import EnvPool, env_seed
from tianshou_like.envs.worker import Worker, name_envs, shared_file

__all__ = ["WorkerPool"]

_PATROL_MS = 50
"""How often a wait looks for time-outs."""


class WorkerPool(EnvPool):
    """Steps go through shared memory; a worker's pipe carries only which envs to step, and "done".

    Args:
        factories: What builds each env.
        workers: The number of processes. Each gets a run of neighbouring envs.
        seed: As for `EnvPool`.
        replay: As for `EnvPool`.
        start_method: As for `make_envs`.
        step_timeout: As for `make_envs`.
        max_restarts: As for `make_envs`.
    """

    has_workers = True

    def __init__(
        self,
        factories: Sequence[Factory],
        workers: int,
        *,
        seed: int | None = None,
        replay: bool = False,
        start_method: str | None = None,
        step_timeout: float | None = None,
        max_restarts: int = 0,
    ) -> None:
        if os.name != "posix":
            raise UsageError("workers need Linux or macOS; pass workers=0, or a Gymnasium AsyncVectorEnv")
        if start_method is None:
            start_method = "fork" if sys.platform == "linux" else "spawn"
        self.start_method = check_choice("start_method", start_method, ("fork", "spawn", "forkserver"))
        self.step_timeout, self.max_restarts, self.restarts = step_timeout, max_restarts, 0
        self._factories = factories
        self._workers: list[Worker] = []
        self._files: list[IO[bytes]] = []
        # Also runs when the pool is dropped, and at exit before multiprocessing waits for its children.
        self._shut_down = multiprocessing.util.Finalize(
            self, _shut_down, (self._workers, self._files), exitpriority=10
        )
        self._torn = False
        self._unseeded: set[int] = set()
        self._patrolled = time.monotonic()
        try:
            for ids in np.array_split(np.arange(len(factories)), workers):
                self._workers.append(self._start(ids.tolist(), report_spaces=True))
            super().__init__(*common_spaces(self._gather_spaces()), len(factories), seed=seed, replay=replay)
        except BaseException:
            self._shut_down()
            raise

    @property
    def pids(self) -> list[int]:
        """The process id of each worker."""
        return [worker.process.pid for worker in self._workers]

    def send(self, ids: list[int]) -> None:
        # An interrupt can leave half a message in a pipe, or one that no job accounts for.
        self._torn = True
        self.stepping.update(ids)
        for worker in self._workers:
            own = worker.ids
            if len(ids) < self.num_envs:
                own = [i for i in ids if own[0] <= i <= own[-1]]
            if own:
                self._ask(worker, "step", own)
        self._torn = False

    def wait(self, *, everything: bool = True) -> None:
        self._torn = True
        before = len(self.stepped) + len(self.started)
        while self.stepping or self.resetting:
            for worker in self._answering():
                self._hear(worker)
            if not everything and len(self.stepped) + len(self.started) != before:
                break
        if everything:
            self.stepped.sort()  # so that a run does not depend on which worker was faster
        self._torn = False

    def _start(self, ids: list[int], *, report_spaces: bool = False) -> Worker:
        return Worker({i: self._factories[i] for i in ids}, self.start_method, report_spaces)

    def _watch(self) -> None:
        self._poller = select.poll()
        self._by_descriptor = {w.connection.fileno(): w for w in self._workers if not w.ended}
        for descriptor in self._by_descriptor:
            self._poller.register(descriptor, select.POLLIN)

    def _gather_spaces(self) -> dict[int, Spaces]:
        self._watch()
        spaces: dict[int, Spaces] = {}
        while len(spaces) < len(self._factories):
            for descriptor, _ in self._poller.poll():
                *_, result = self._by_descriptor[descriptor].receive()
                if isinstance(result, Exception):
                    raise result
                spaces.update(result)
        return dict(sorted(spaces.items()))

    def _ask(self, worker: Worker, kind: str, argument: Any) -> None:
        if not worker.jobs:
            worker.waited = self._patrolled - time.monotonic()  # the next patrol adds this much back
        worker.send(kind, argument)

    def _answering(self) -> list[Worker]:
        """Wait briefly for workers that have answered or died, and deal with any that is overdue."""
        timeout = self.step_timeout
        events = self._poller.poll(None if timeout is None else _PATROL_MS)
        answering = [self._by_descriptor[descriptor] for descriptor, _ in events]
        if timeout is not None:
            now = time.monotonic()
            elapsed, self._patrolled = now - self._patrolled, now
            for worker in list(self._workers):
                if worker.jobs and worker not in answering and worker.jobs[0][0] != "construction":
                    kind, ids = worker.jobs[0]
                    # After a long gap the whole job may have been suspended, which is no env's fault.
                    worker.waited = min(worker.waited + elapsed, max(worker.waited, 0) + 2e-3 * _PATROL_MS)
                    if worker.waited > timeout * len(ids):
                        worker.end(0)
                        message = f"{name_envs(ids)} got stuck in {kind}: no answer within step_timeout"
                        self._fail(worker, EnvError(f"{message} ({timeout:g} s an env)"))
        return answering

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
            self._land_steps(ids, result)
        elif kind == "reset":
            self._land_resets(result)

    def _fail(self, worker: Worker, error: Exception) -> None:
        """Raise `error`, or replace `worker` and start new episodes in its envs."""
        if not isinstance(error, EnvError) or self.restarts == self.max_restarts:
            self._watch()
            self._torn = False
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
        self.resetting.update(worker.ids)
        self._ask(worker, "reset", {i: self._next_seed(i) for i in worker.ids})

    def _next_seed(self, i: int) -> tuple[int, None]:
        """The origin for an env that was built anew: not its last seed, which would repeat episodes."""
        self.seeds[i] = env_seed(self.seeds[i], "restart")
        return self.seeds[i], None

    def _replace(self, old: Worker) -> Worker:
        old.end(1.0)
        new = self._workers[self._workers.index(old)] = self._start(old.ids)
        self._watch()
        new.attach(self.board, self._files[-1])
        return new

    def _settle(self) -> None:
        torn, self._torn = self._torn, True
        for worker in list(self._workers):
            while worker.jobs and not (torn or worker.ended):
                kind, ids = worker.jobs[0]
                unlimited = self.step_timeout is None or kind == "construction"
                if not worker.connection.poll(None if unlimited else (self.step_timeout or 0) * len(ids)):
                    break
                with contextlib.suppress(EnvError):
                    worker.receive()
            if worker.jobs or worker.ended:
                self._replace(worker)
                self._unseeded.update(worker.ids)
        self._torn = False

    def _make_board(self, info: Mapping[str, Column]) -> Board:
        file = shared_file()
        self._files.append(file)

        def memory(size: int) -> mmap.mmap:
            file.truncate(size)
            return mmap.mmap(file.fileno(), size)

        self.board = Board(self.observation_space, self.action_space, self.num_envs, info, memory)
        for worker in self._workers:
            worker.attach(self.board, file)
        while len(self._files) > 1:
            self._files.pop(0).close()
        return self.board

    def _reset(self, origins: Mapping[int, tuple[int | None, RngState]]) -> None:
        self._torn = True
        origins = {**origins, **{i: self._next_seed(i) for i in self._unseeded if origins[i][0] is None}}
        self._unseeded.clear()
        for worker in self._workers:
            self._ask(worker, "reset", {i: origins[i] for i in worker.ids})
        self._torn = False

    def _close(self) -> None:
        self._shut_down()


def _shut_down(workers: list[Worker], files: list[IO[bytes]]) -> None:
    start = time.monotonic()
    for worker in workers:
        worker.connection.close()
    for worker in workers:
        # A busy worker may be stuck; an idle one is closing its envs, which can take a simulator a while.
        worker.end(start + (1.0 if worker.jobs else 5.0) - time.monotonic())
    for file in files:
        file.close()

"""`batched=True`: Gymnasium's MuJoCo envs as one batch of simulations, stepped by `mujoco.batch`."""

import functools
import importlib.util
import warnings
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import numba
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.utils import seeding

from tianshou_like.core import interrupts
from tianshou_like.core.errors import UsageError, require
from tianshou_like.core.settings import setting
from tianshou_like.core.spaces import Array
from tianshou_like.envs.changes import Outcomes, Requests
from tianshou_like.envs.episodes import Origin, Start
from tianshou_like.envs.faults import blame
from tianshou_like.envs.local import EnvGroup, Factory
from tianshou_like.envs.mujoco_tasks import TASKS
from tianshou_like.envs.pool import EnvPool

_BY_ENTRY_POINT = {
    f"gymnasium.envs.mujoco.{module}_v{version}:{task.__name__}Env": (task, version)
    for module, task in TASKS.items()
    for version in (4, 5)
}
_NEED_SEPARATE_ENVS = ("wrappers", "workers", "step_timeout", "max_restarts", "asynchronous")


def find_obstacle(source: Any, settings: Mapping[str, Any]) -> str | None:
    """What keeps `source` from being batched with these settings of `make_envs` or `train`, if anything."""
    if not isinstance(source, EnvSpec) or source.entry_point not in _BY_ENTRY_POINT:
        given = source.id if isinstance(source, EnvSpec) else f"{source!r:.60}"
        return f"{given}, only with the v4 and v5 ids of {', '.join(t.__name__ for t in TASKS.values())}"
    if source.additional_wrappers:
        return f"the wrappers that {source.id} is registered with"
    for name in filter(settings.get, _NEED_SEPARATE_ENVS):
        return name
    env_kwargs = settings.get("env_kwargs")
    if (source.kwargs | dict(env_kwargs if isinstance(env_kwargs, Mapping) else {})).get("render_mode"):
        return "render_mode"
    mujoco = require("mujoco", "mujoco")
    if importlib.util.find_spec("mujoco.batch") is None:
        return f"MuJoCo {mujoco.__version__}, which has no mujoco.batch (3.17 and later do)"
    return None


class MujocoPool(EnvPool):
    """Steps the physics of all envs in one call, and computes what they return as arrays.

    One env of Gymnasium's, the template, holds the model and performs every reset, each time with the
    generator of the env that is being reset. So episodes begin as those of the plain envs do.

    Args:
        spec: An env that `find_obstacle` accepts.
        factory: Builds the template.
    """

    threads: int | None = setting(
        None,
        "The threads that step batched envs. None means one.",
        at_least=1,
        affects="running",
        fixed=True,
        advice="give it to make_envs",
    )

    can_reset_subset = True

    def __init__(self, spec: EnvSpec, factory: Factory, **settings: Any) -> None:
        super().__init__(**settings)
        self._mujoco = require("mujoco", "mujoco")
        self._group = EnvGroup({0: factory}, None)
        wrapped: Any = self._group.envs[0]
        self._template = template = wrapped.unwrapped
        self._limit = wrapped.spec.max_episode_steps or np.inf
        task, version = _BY_ENTRY_POINT[str(spec.entry_point)]
        self._task = task(template, version)
        self._needs_contact_forces = "cfrc_ext" in self._task.fields
        has_own_model = "xml_file" in wrapped.spec.kwargs
        model = template.model
        if task.touches_only_floor and not has_own_model:
            model = _with_listed_contacts(self._mujoco.MjSpec.from_file(template.fullpath))
        # Simulations share an MjData, which is faster, unless it holds something that outlasts a call.
        # In a user's model that may be a plugin's state, or which bodies sleep.
        persistent = self._needs_contact_forces or has_own_model
        threads = min(self.threads or 1, self.num_envs)
        self._sims = require("mujoco.batch", "mujoco").Batch(model, self.num_envs, threads, persistent)
        names = {"qpos", "qvel", "ctrl", *self._task.fields} - {"cfrc_ext"}
        self._data = SimpleNamespace(**{name: self._sims.bind(name) for name in names})
        if self._needs_contact_forces:
            self._data.cfrc_ext = np.zeros((self.num_envs, *template.data.cfrc_ext.shape))
            self._scratch = self._mujoco.MjData(model)
        self._positions = self._task.position(self._data).copy()  # before each env's next step
        self._elapsed = np.zeros(self.num_envs, np.int64)  # the steps of its episode
        self._generators: dict[int, np.random.Generator] = {}
        self._n_reset: dict[int, int] = {}  # since the one that was given a seed
        self._set_spaces(template.observation_space, template.action_space)

    def begin_reset(self, seed: int | None = None, **keywords: Any) -> None:
        if keywords.get("options") is not None:
            raise UsageError(
                "options cannot be used with batched=True, and Gymnasium's MuJoCo envs take none"
            )
        super().begin_reset(seed, **keywords)

    def send(self, ids: list[int]) -> None:
        if not ids:
            return
        board = self.board
        rows = self._all_rows if len(ids) == self.num_envs else np.array(ids, np.intp)
        try:
            obs, rew, terminated, info = self._step(rows)
            self._elapsed[rows] += 1
            truncated = self._elapsed[rows] >= self._limit
            info = {key: value[rows] for key, value in info.items()} if board.info or board.tallied else {}
            board.write_step(rows, obs[rows], rew[rows], terminated[rows], truncated, info)
        except Exception as error:
            raise blame("the batch of MuJoCo envs", "step", error) from None
        ended = rows[(terminated[rows] | truncated) & ~board.last_episode[rows]]
        if len(ended):
            self._starts.update(self._restart(dict.fromkeys(ended.tolist(), Origin())))
        self.stepped += ids

    def _step(self, rows: Array) -> tuple[Array, Array, Array, dict[str, Array]]:
        """Step these envs. The results have a row for every env, which means nothing for the others."""
        data, act = self._data, self.board.act
        data.ctrl[rows] = act[rows]
        timer = self._mujoco.get_mjcb_time()
        try:
            self._mujoco.set_mjcb_time(_stopped_clock().ctypes)
            self._sims.step(None if rows is self._all_rows else rows, self._template.frame_skip)
        finally:
            self._mujoco.set_mjcb_time(timer)
        if self._needs_contact_forces:  # which stepping does not compute
            model, scratch = self._sims.model, self._scratch
            for i in rows.tolist():
                self._mujoco.mj_rnePostConstraint(model, self._sims.get_data(i, scratch))
                data.cfrc_ext[i] = scratch.cfrc_ext
        before = self._positions.copy()
        self._positions[rows] = self._task.position(data)[rows]
        return self._task.step(data, act, before, self._positions)

    def _reset(self, origins: Mapping[int, Origin]) -> None:
        self._land_resets(list(origins), self._restart(origins))

    def _restart(self, origins: Mapping[int, Origin]) -> dict[int, Start]:
        """Reset each env of `origins` as it says, and return how their episodes began."""
        mujoco, template, starts = self._mujoco, self._template, {}
        if self._sims.persistent:
            self._sims.reset(sorted(origins), stage=mujoco.mjtStage.mjSTAGE_NONE)
        for i, origin in origins.items():
            starts[i] = self._prepare_generator(i, origin)
            template.np_random = self._generators[i]
            try:
                self.board.write_reset(i, *template.reset())
            except Exception as error:
                raise blame(f"env {i}", "reset", error) from None
            whole = mujoco.mjtState.mjSTATE_INTEGRATION
            mujoco.mj_getState(template.model, template.data, self._sims.state[i], whole)
            self._positions[i] = self._task.position(template.data)
            self._elapsed[i] = 0
        return starts

    def _prepare_generator(self, i: int, origin: Origin) -> Start:
        """Bring the generator of env `i` to where its next episode begins."""
        if origin.seed is None:
            self._n_reset[i] += 1
            return self._generators[i].bit_generator.state, self._n_reset[i]
        self._generators[i] = seeding.np_random(origin.seed)[0]
        state, self._n_reset[i] = origin.start
        if state is not None:
            self._generators[i].bit_generator.state = state
        return origin.start

    def _perform(self, requests: Requests) -> Outcomes:
        raise UsageError(
            "call, get_attr and set_attr cannot be used with batched=True, which has no separate envs; "
            "give batched=False"
        )

    def _close(self) -> None:
        self._group.close()
        del self._sims, self._data  # the threads end when the batch is freed


def _with_listed_contacts(spec: Any) -> Any:
    """The model of a body that touches only the floor, with those pairs listed so that no step searches them.

    With the floor raised above the body, MuJoCo itself reports each pair and its parameters.
    """
    mujoco, floor = require("mujoco", "mujoco"), spec.geom("floor")
    with warnings.catch_warnings(action="ignore"):  # the template has given the model's warnings
        height, floor.pos[2] = floor.pos[2], 100
        buried = spec.compile()
        floor.pos[2] = height
        data = mujoco.MjData(buried)
        mujoco.mj_forward(buried, data)
        for geom in spec.geoms:
            geom.name, geom.contype, geom.conaffinity = str(geom.id), 0, 0
        for pair, contact in {tuple(contact.geom): contact for contact in data.contact}.items():
            alike = {name: getattr(contact, name) for name in ("friction", "solref", "solimp")}
            names = {"geomname1": str(pair[0]), "geomname2": str(pair[1])}
            spec.add_pair(**names, condim=contact.dim, margin=contact.includemargin, **alike)
        return spec.compile()


@functools.cache
def _stopped_clock() -> Any:
    """A C function to replace MuJoCo's profiling timer, which takes a fifth of the time of a step."""
    with interrupts.never_lost():
        return numba.cfunc("float64()")(lambda: 0.0)

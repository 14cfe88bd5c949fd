"""The observations, rewards, endings and `info` of Gymnasium's MuJoCo tasks, for a batch of envs at once.

Terms are added in Gymnasium's order and with its dtypes, so that they round alike.
"""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from tianshou_like.core.spaces import Array

Step = tuple[Array, Array, Array, dict[str, Array]]
"""The observation, the reward, `terminated` and `info`, each with a row for every env."""


class Task(ABC):
    """One task, in version 4 or 5.

    Attributes:
        fields: The fields of `MjData` that it reads, besides `qpos`, `qvel` and `ctrl`.
        touches_only_floor: Whether the parts of Gymnasium's model pass through each other.

    Args:
        env: Gymnasium's own env, unwrapped. It holds the model and the values of the keyword arguments.
        version: 4 or 5.
    """

    fields: tuple[str, ...] = ()
    touches_only_floor = False

    def __init__(self, env: Any, version: int) -> None:
        self.env, self.v5 = env, version == 5

    def position(self, data: Any) -> Array:
        """The point whose motion is rewarded. `data` is that of the batch, or of one env."""
        return data.qpos[..., :2]

    @abstractmethod
    def step(self, data: Any, act: Array, before: Array, after: Array) -> Step:
        """What came of `act`, which led to `data` and moved `position` from `before` to `after`."""


class Locomotion(Task):
    """A body that is rewarded for moving along x."""

    def _joints(self, data: Any, n_excluded: int) -> Array:
        """`qpos` as it is observed, usually without its first values, which say where the body is."""
        return data.qpos[:, n_excluded if self.env._exclude_current_positions_from_observation else 0 :]

    def _survival(self, healthy: Array) -> tuple[Array, Array]:
        """The reward for staying up, and `terminated`. Version 4 also rewards the step of a fatal fall."""
        ends = bool(self.env._terminate_when_unhealthy)
        rewarded = healthy if self.v5 else healthy | ends
        return rewarded * self.env._healthy_reward, ~healthy & ends

    def _plane_info(self, position: Array, velocity: Array) -> dict[str, Array]:
        return {
            "x_position": position[:, 0],
            "y_position": position[:, 1],
            "distance_from_origin": _length(position[:, :2]),
            "x_velocity": velocity[:, 0],
            "y_velocity": velocity[:, 1],
        }


class HalfCheetah(Locomotion):
    """Runs, and cannot fall."""

    touches_only_floor = True

    def step(self, data: Any, act: Array, before: Array, after: Array) -> Step:
        speed = (after - before)[:, 0] / self.env.dt
        forward = self.env._forward_reward_weight * speed
        control = self.env._ctrl_cost_weight * _squares(act)
        info = {"x_position": after[:, 0], "x_velocity": speed, "reward_ctrl": -control}
        info["reward_forward" if self.v5 else "reward_run"] = forward
        return _join(self._joints(data, 1), data.qvel), forward - control, _never(act), info


class Swimmer(Locomotion):
    """Swims in a plane."""

    def step(self, data: Any, act: Array, before: Array, after: Array) -> Step:
        velocity = (after - before) / self.env.dt
        forward = self.env._forward_reward_weight * velocity[:, 0]
        control = self.env._ctrl_cost_weight * _squares(act)
        info = self._plane_info(after, velocity) | {"reward_ctrl": -control}
        info |= {"reward_forward": forward} if self.v5 else {"reward_fwd": forward, "forward_reward": forward}
        return _join(self._joints(data, 2), data.qvel), forward - control, _never(act), info


class Walker2d(Locomotion):
    """Walks while its torso is high and upright enough."""

    touches_only_floor = True

    def _healthy(self, data: Any) -> Array:
        height, angle = data.qpos[:, 1], data.qpos[:, 2]
        return _inside(height, self.env._healthy_z_range) & _inside(angle, self.env._healthy_angle_range)

    def step(self, data: Any, act: Array, before: Array, after: Array) -> Step:
        speed = (after - before)[:, 0] / self.env.dt
        forward = self.env._forward_reward_weight * speed
        control = self.env._ctrl_cost_weight * _squares(act)
        survival, terminated = self._survival(self._healthy(data))
        info = {"x_position": after[:, 0], "x_velocity": speed}
        if self.v5:
            info["z_distance_from_origin"] = data.qpos[:, 1] - self.env.init_qpos[1]
            info |= {"reward_forward": forward, "reward_ctrl": -control, "reward_survive": survival}
        obs = _join(self._joints(data, 1), data.qvel.clip(-10, 10))
        return obs, forward + survival - control, terminated, info


class Hopper(Walker2d):
    """As Walker2d, with bounds on the rest of its state too."""

    touches_only_floor = False

    def _healthy(self, data: Any) -> Array:
        state = _join(data.qpos[:, 2:], data.qvel)
        return super()._healthy(data) & _inside(state, self.env._healthy_state_range).all(axis=1)


class Ant(Locomotion):
    """Walks on four legs. Version 4 ignores contact forces unless it is asked to use them."""

    touches_only_floor = True

    def __init__(self, env: Any, version: int) -> None:
        super().__init__(env, version)
        self._torso = env.model.body(env._main_body if self.v5 else "torso").id
        self.fields = ("xpos", "cfrc_ext") if self.v5 or env._use_contact_forces else ("xpos",)

    def position(self, data: Any) -> Array:
        return data.xpos[..., self._torso, :2]

    def step(self, data: Any, act: Array, before: Array, after: Array) -> Step:
        env, velocity = self.env, (after - before) / self.env.dt
        forward = (env._forward_reward_weight if self.v5 else 1) * velocity[:, 0]
        cost = env._ctrl_cost_weight * _squares(act)
        (lowest, highest), height = env._healthy_z_range, data.qpos[:, 2]
        finite = np.isfinite(_join(data.qpos, data.qvel)).all(axis=1)
        survival, terminated = self._survival(finite & (lowest <= height) & (height <= highest))
        observed = [self._joints(data, 2), data.qvel]
        info = self._plane_info(data.qpos if self.v5 else after, velocity)
        info |= {"reward_forward": forward, "reward_ctrl": -cost, "reward_survive": survival}
        if not self.v5:
            info["forward_reward"] = forward
        if "cfrc_ext" in self.fields:
            forces = data.cfrc_ext.clip(*env._contact_force_range)
            contact = env._contact_cost_weight * _squares(forces)
            cost = cost + contact
            info["reward_contact" if self.v5 else "reward_ctrl"] = -contact
            if not self.v5:
                observed.append(forces)
            elif env._include_cfrc_ext_in_observation:
                observed.append(forces[:, 1:])
        return _join(*observed), forward + survival - cost, terminated, info


class Humanoid(Locomotion):
    """Walks on two legs. Only version 5 pays for contact forces."""

    fields = ("xipos", "cinert", "cvel", "qfrc_actuator", "cfrc_ext", "ten_length", "ten_velocity")
    # What follows the joints in an observation, and how many rows of each version 5 leaves out.
    _OBSERVED = (("cinert", 1), ("cvel", 1), ("qfrc_actuator", 6), ("cfrc_ext", 1))

    def position(self, data: Any) -> Array:
        mass = self.env.model.body_mass
        return np.einsum("b,...bj->...j", mass, data.xipos)[..., :2] / mass.sum()

    def step(self, data: Any, act: Array, before: Array, after: Array) -> Step:
        env, velocity = self.env, (after - before) / self.env.dt
        forward = env._forward_reward_weight * velocity[:, 0]
        cost = env._ctrl_cost_weight * _squares(data.ctrl)
        survival, terminated = self._survival(_inside(data.qpos[:, 2], env._healthy_z_range))
        observed = [self._joints(data, 2), data.qvel]
        for name, n_excluded in self._OBSERVED:
            if not self.v5:
                observed.append(getattr(data, name))
            elif getattr(env, f"_include_{name}_in_observation"):
                observed.append(getattr(data, name)[:, n_excluded:])
        info = self._plane_info(data.qpos if self.v5 else after, velocity)
        if self.v5:
            contact = (env._contact_cost_weight * _squares(data.cfrc_ext)).clip(*env._contact_cost_range)
            info |= {"reward_forward": forward, "reward_ctrl": -cost, "reward_survive": survival}
            info |= {"tendon_length": data.ten_length, "tendon_velocity": data.ten_velocity}
            info["reward_contact"] = -contact
            cost = cost + contact
        else:
            info |= {"reward_linvel": forward, "reward_quadctrl": -cost, "reward_alive": survival}
            info["forward_reward"] = forward
        return _join(*observed), forward + survival - cost, terminated, info


class Reacher(Task):
    """Moves a fingertip to a target. Version 4 rewards the distance before the step, and version 5 after."""

    fields = ("xpos",)

    def __init__(self, env: Any, version: int) -> None:
        super().__init__(env, version)
        self._fingertip, self._target = env.model.body("fingertip").id, env.model.body("target").id

    def position(self, data: Any) -> Array:
        return data.xpos[..., self._fingertip, :] - data.xpos[..., self._target, :]

    def step(self, data: Any, act: Array, before: Array, after: Array) -> Step:
        distance = self.env._reward_dist_weight * _length(after) if self.v5 else _length(before)
        control = (self.env._reward_control_weight if self.v5 else 1) * _squares(act)
        angles, offset = data.qpos[:, :2], after[:, :2] if self.v5 else after
        obs = _join(np.cos(angles), np.sin(angles), data.qpos[:, 2:], data.qvel[:, :2], offset)
        return obs, -distance - control, _never(act), {"reward_dist": -distance, "reward_ctrl": -control}


class InvertedPendulum(Task):
    """Balances a pole on a cart."""

    def step(self, data: Any, act: Array, before: Array, after: Array) -> Step:
        obs = _join(data.qpos, data.qvel)
        terminated = ~np.isfinite(obs).all(axis=1) | (abs(obs[:, 1]) > 0.2)
        if self.v5:
            return obs, 1.0 - terminated, terminated, {"reward_survive": 1 - terminated}
        return obs, np.ones(len(obs)), terminated, {}


class InvertedDoublePendulum(Task):
    """Balances two poles, one on the other."""

    fields = ("site_xpos", "qfrc_constraint")

    def step(self, data: Any, act: Array, before: Array, after: Array) -> Step:
        tip_x, _, tip_height = data.site_xpos[:, 0].T
        terminated = tip_height <= 1
        survival = self.env._healthy_reward * ~terminated if self.v5 else np.full(len(act), 10.0)
        distance = 0.01 * tip_x**2 + (tip_height - 2) ** 2
        spin = 1e-3 * data.qvel[:, 1] ** 2 + 5e-3 * data.qvel[:, 2] ** 2
        angles, forces = data.qpos[:, 1:], data.qfrc_constraint[:, :1] if self.v5 else data.qfrc_constraint
        obs = _join(data.qpos[:, :1], np.sin(angles), np.cos(angles), _join(data.qvel, forces).clip(-10, 10))
        info = {"reward_survive": survival, "distance_penalty": -distance, "velocity_penalty": -spin}
        return obs, survival - distance - spin, terminated, info if self.v5 else {}


TASKS: dict[str, type[Task]] = {
    "ant": Ant,
    "half_cheetah": HalfCheetah,
    "hopper": Hopper,
    "humanoid": Humanoid,
    "inverted_double_pendulum": InvertedDoublePendulum,
    "inverted_pendulum": InvertedPendulum,
    "reacher": Reacher,
    "swimmer": Swimmer,
    "walker2d": Walker2d,
}
"""By the name of Gymnasium's module, less its version."""


def _join(*parts: Array) -> Array:
    return np.concatenate([part.reshape(len(part), -1) for part in parts], axis=1)


def _squares(values: Array) -> Array:
    return np.square(values).reshape(len(values), -1).sum(axis=1)


def _length(vectors: Array) -> Array:
    return np.sqrt(np.vecdot(vectors, vectors))


def _inside(values: Array, bounds: tuple[float, float]) -> Array:
    return (bounds[0] < values) & (values < bounds[1])


def _never(act: Array) -> Array:
    return np.zeros(len(act), bool)

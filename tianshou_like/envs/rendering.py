"""Getting pictures out of an env on a machine that may have no screen."""

import functools
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import gymnasium as gym
import numpy as np

from tianshou_like.core.errors import UsageError, missing_extra
from tianshou_like.core.tree import Array

__all__ = ["headless", "render"]

_GL_PACKAGES = "libegl1 libegl-mesa0 libgl1-mesa-dri libopengl0"
_PROBE = """
import mujoco
context = mujoco.GLContext(8, 8)
context.make_current()
mujoco.MjrContext(mujoco.MjModel.from_xml_string("<mujoco/>"), 50)
from OpenGL import GL
print(GL.glGetString(GL.GL_RENDERER))
"""


@contextmanager
def headless(env: gym.Env[Any, Any]) -> Iterator[None]:
    """Let `env` render without a screen or a sound card. Variables that the user has set are kept."""
    wanted = {"SDL_VIDEODRIVER": "dummy", "SDL_AUDIODRIVER": "dummy", "PYGAME_HIDE_SUPPORT_PROMPT": "1"}
    if sys.platform == "linux" and hasattr(env.unwrapped, "mujoco_renderer"):
        wanted["MUJOCO_GL"], in_software = _gl_backend(os.environ.get("MUJOCO_GL"))
        if in_software and len(env.observation_space.shape or ()) == 1:  # so the policy sees no pictures
            quality = env.get_wrapper_attr("model").vis.quality
            quality.shadowsize, quality.offsamples = 1024, 0  # a third of the time for a frame
    added = {name: value for name, value in wanted.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]


def render(env: gym.Env[Any, Any]) -> Array:
    """What `env` shows now, as bytes of shape (height, width, 3)."""
    try:
        frame: Any = env.render()
    except NotImplementedError:
        frame = None
    except gym.error.DependencyNotInstalled as error:
        raise missing_extra("pygame", "video") if "pygame" in str(error) else UsageError(error) from None
    if not (isinstance(frame, np.ndarray) and frame.dtype == np.uint8 and frame.shape[2:] in ((3,), (4,))):
        got = f"{frame.dtype} of shape {frame.shape}" if isinstance(frame, np.ndarray) else f"{frame!r:.40}"
        raise UsageError(
            f"a video needs the env's render() to return uint8 of shape (height, width, 3) when its "
            f'render_mode is "rgb_array"; {type(env.unwrapped).__name__} gave {got}'
        )
    return frame[:, :, :3]


@functools.cache
def _gl_backend(chosen: str | None) -> tuple[str, bool]:
    """The first that works, and whether it lacks a GPU.

    Each is tried in a process of its own: a failed one can abort, or spoil the next.
    """
    failures = []
    for name in ("egl", "osmesa", "glfw") if chosen is None else (chosen,):
        environment = os.environ | {"MUJOCO_GL": name}
        probe = subprocess.run([sys.executable, "-P", "-c", _PROBE], env=environment, capture_output=True)
        if probe.returncode == 0:
            return name, b"llvmpipe" in probe.stdout
        lines = probe.stderr.decode(errors="replace").strip().splitlines() or [f"status {probe.returncode}"]
        failures.append(f"{name}: {lines[-1][:100]}")
    raise UsageError(
        f"MuJoCo finds no OpenGL to render with; {'' if chosen is None else 'unset MUJOCO_GL, or '}on Debian "
        f"or Ubuntu run: apt install {_GL_PACKAGES} (or libosmesa6). It tried {'; '.join(failures)}"
    )

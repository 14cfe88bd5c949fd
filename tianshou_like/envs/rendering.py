"""Getting pictures out of an env on a machine that may have no screen."""

import functools
import importlib
import importlib.util
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import gymnasium as gym
import numpy as np

from tianshou_like.core.errors import EnvError, UsageError, missing_extra
from tianshou_like.core.spaces import leaves
from tianshou_like.core.tree import Array

__all__ = ["headless", "prepare", "render"]

_GL_PACKAGES = "libegl1 libegl-mesa0 libgl1-mesa-dri libopengl0"
# These choose their OpenGL once, as they are imported, and take GLFW even where there is no screen.
_EARLY_CHOOSERS = ("mujoco.rendering.classic.gl_context", "mujoco.gl_context", "dm_control._render")
_PROBE = """
import mujoco
context = mujoco.GLContext(8, 8)
context.make_current()
mujoco.MjrContext(mujoco.MjModel.from_xml_string("<mujoco/>"), 50)
from OpenGL import GL
print(GL.glGetString(GL.GL_RENDERER))
"""


@contextmanager
def headless() -> Iterator[None]:
    """Let envs render without a screen or a sound card. Variables that the user has set are kept."""
    wanted = {"SDL_AUDIODRIVER": "dummy", "PYGAME_HIDE_SUPPORT_PROMPT": "1"}
    no_opengl = None
    if sys.platform == "linux":
        wanted["SDL_VIDEODRIVER"] = "offscreen"  # some envs draw nothing under "dummy"
        if sys.modules.get("mujoco") and "MUJOCO_GL" not in os.environ:
            try:
                wanted["MUJOCO_GL"] = _gl_backend(None)[0]
            except UsageError as error:  # the env may not need it
                no_opengl = error
    added = {name: value for name, value in wanted.items() if name not in os.environ}
    os.environ.update(added)
    try:
        if "MUJOCO_GL" in added and not (os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")):
            for name in _EARLY_CHOOSERS:
                if name in sys.modules:
                    importlib.reload(sys.modules[name])
        yield
    except EnvError as error:
        if no_opengl is None:
            raise
        raise EnvError(f"{error}\n\n{no_opengl}") from None
    finally:
        for name in added:
            del os.environ[name]


def prepare(env: gym.Env[Any, Any]) -> None:
    """Refuse one of Gymnasium's MuJoCo envs where it would crash for want of OpenGL, or else speed it up."""
    core = env.unwrapped
    parts = [core, *(part.unwrapped for part in vars(core).values() if isinstance(part, gym.Env))]
    for part in parts:
        if sys.platform == "linux" and hasattr(part, "mujoco_renderer"):
            _, in_software = _gl_backend(os.environ.get("MUJOCO_GL"))
            sees_pictures = any(len(leaf.shape) > 1 for leaf in leaves(env.observation_space))
            if in_software and not sees_pictures:
                quality = part.get_wrapper_attr("model").vis.quality
                quality.shadowsize, quality.offsamples = 1024, 0  # a third of the time for a frame


def render(env: gym.Env[Any, Any]) -> Array:
    """What `env` shows now, as bytes of shape (height, width, 3)."""
    try:
        frame: Any = env.render()
    except NotImplementedError:
        frame = None
    except gym.error.DependencyNotInstalled as error:
        if importlib.util.find_spec("pygame") is None:
            raise missing_extra("pygame", "video") from error
        raise UsageError(error) from None
    if not (isinstance(frame, np.ndarray) and frame.dtype == np.uint8 and frame.shape[2:] in ((3,), (4,))):
        got = f"{frame.dtype} of shape {frame.shape}" if isinstance(frame, np.ndarray) else f"{frame!r:.40}"
        raise UsageError(
            f"a video needs the env's render() to return uint8 of shape (height, width, 3) when its "
            f'render_mode is "rgb_array"; {type(env.unwrapped).__name__} gave {got}'
        )
    return frame[:, :, :3]


@functools.cache
def _probe(name: str) -> subprocess.CompletedProcess[bytes]:
    """Try a backend in a process of its own: a failed one can abort, or spoil the next."""
    environment = os.environ | {"MUJOCO_GL": name}
    return subprocess.run([sys.executable, "-P", "-c", _PROBE], env=environment, capture_output=True)


def _gl_backend(chosen: str | None) -> tuple[str, bool]:
    """The first that works, and whether it lacks a GPU."""
    failures = []
    for name in ("egl", "osmesa", "glfw") if chosen is None else (chosen,):
        probe = _probe(name)
        if probe.returncode == 0:
            return name, b"llvmpipe" in probe.stdout
        lines = probe.stderr.decode(errors="replace").strip().splitlines() or [f"status {probe.returncode}"]
        failures.append(f"{name}: {lines[-1][:100]}")
    raise UsageError(
        f"MuJoCo finds no OpenGL to render with; {'' if chosen is None else 'unset MUJOCO_GL, or '}on Debian "
        f"or Ubuntu run: apt install {_GL_PACKAGES} (or libosmesa6). It tried {'; '.join(failures)}"
    )

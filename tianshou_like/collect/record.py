"""Recording what a policy does: as a dataset to learn from offline, or as a video."""

import functools
import importlib
import importlib.util
import inspect
import os
import subprocess
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec

from tianshou_like.collect.collector import Collector
from tianshou_like.collect.evaluation import Evaluation, PlayOnly, evaluate
from tianshou_like.core.acting import Actor
from tianshou_like.core.errors import (
    EnvError,
    UsageError,
    check_count,
    check_flag,
    check_number,
    missing_extra,
    require,
)
from tianshou_like.core.files import PathLike, replacing
from tianshou_like.core.spaces import Array, leaves
from tianshou_like.data import CachedReplayBuffer
from tianshou_like.envs.make import as_gymnasium, creator_of, make_envs, resolve, resolve_wrappers
from tianshou_like.envs.opponents import Opponents
from tianshou_like.envs.pool import EnvPool

# What every player opens: H.264 in yuv420p, which needs even sides.
_OUTPUT = "-vf pad=ceil(iw/2)*2:ceil(ih/2)*2 -c:v libx264 -preset veryfast -pix_fmt yuv420p -f mp4"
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


def record_dataset(
    policy: Any,
    envs: EnvPool,
    n_step: int,
    *,
    deterministic: bool = True,
    random: bool = False,
    seed: int = 0,
    **options: Any,
) -> CachedReplayBuffer:
    """A new buffer that holds exactly `n_step` steps of `policy`. The policy and its clock stay as they are.

    Args:
        policy: A Policy or another Actor, or a function from one observation to one action.
        envs: A pool from `make_envs`, whose seed decides the episodes.
        n_step: The steps, over all envs together.
        deterministic: Take the greedy actions, or else explore as in training.
        random: Take uniformly random legal actions in place of the policy's.
        seed: Seeds exploration and random actions.
        **options: Keywords of `CachedReplayBuffer`, such as `info_keys`. Floating observations are stored
            as float32, unless `obs_dtype` says otherwise.
    """
    n_step = check_count("n_step", n_step)
    player = PlayOnly(policy, envs, deterministic=deterministic)
    options = {"obs_dtype": "float32", "frame_stack": player.frame_stack} | options
    buffer = CachedReplayBuffer(n_step, envs.num_envs, **options)
    Collector(player, envs, buffer, seed=seed).collect(n_step=n_step, random=check_flag("random", random))
    buffer.cut()
    return buffer


def record_video(
    policy: Actor | Callable[..., Any],
    env: Any,
    path: PathLike,
    *,
    n_episode: int = 1,
    seed: int = 0,
    deterministic: bool = True,
    log_info: Sequence[str] = (),
    fps: float | None = None,
    max_episode_steps: int | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    wrappers: Sequence[Any] | None = None,
    opponents: Any = None,
) -> Evaluation:
    """Play episodes one after another, write a frame for each reset and step, and return their scores.

    Args:
        policy: The policy to show, or a plain function as for `evaluate`.
        env: A Gymnasium id, a factory or "package.module:factory". The env must render "rgb_array".
            One of PettingZoo gives a frame for each round.
        path: An .mp4 file. It appears whole or not at all, and replaces any that is there.
        n_episode: The number of episodes.
        seed: As for `evaluate`, whose first episode with this seed is the first one here.
        deterministic: As for `evaluate`.
        log_info: As for `evaluate`.
        fps: The frames a second; None for the env's `render_fps`, or else 30.
        max_episode_steps: As for `make_envs`.
        env_kwargs: As for `make_envs`. An env that takes a `render_mode` is given "rgb_array".
        wrappers: As for `make_envs`.
        opponents: As for `make_envs`.
    """
    n_episode = check_count("n_episode", n_episode)
    fps = None if fps is None else check_number("fps", fps, 0, 1000, above=True)
    if Path(path).suffix.lower() != ".mp4":
        raise UsageError(f"a video's name must end in .mp4, got {str(path)!r}")
    require("imageio_ffmpeg", "video")
    if not (isinstance(env, str | EnvSpec) or callable(env)) or str(env).startswith("envpool:"):
        raise UsageError(f"a video needs a Gymnasium id or a factory to build its env from, got {env!r:.80}")
    options = dict(env_kwargs or {}) | ({"render_mode": "rgb_array"} if _takes_render_mode(env) else {})
    opened = Opponents(opponents)
    with ExitStack() as stack:
        target = stack.enter_context(replacing(path))
        stack.enter_context(_headless())  # an env may set up its renderer as it is built

        def camera(env: Any) -> _Camera:
            return _Camera(as_gymnasium(env, max_episode_steps, opened), stack, target, fps)

        building: dict[str, Any] = {"max_episode_steps": max_episode_steps, "env_kwargs": options}
        envs = make_envs(env, seed=0, wrappers=[*resolve_wrappers(wrappers), camera], **building)
        stack.enter_context(envs)
        scores = evaluate(policy, envs, n_episode, deterministic=deterministic, seed=seed, log_info=log_info)
        if envs.get_attr("is_all_black")[0]:
            warnings.warn(
                "every frame of the video is black; unset SDL_VIDEODRIVER if it is set", stacklevel=2
            )
        return scores


def _takes_render_mode(env: Any) -> bool:
    parameters = inspect.signature(creator_of(resolve(env) if isinstance(env, str) else env)).parameters
    return "render_mode" in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())


class _Camera(gym.Wrapper[Any, Any, Any, Any]):
    """Films every reset and step. `stack` finishes the file."""

    def __init__(self, env: gym.Env[Any, Any], stack: ExitStack, path: Path, fps: float | None) -> None:
        super().__init__(env)
        if env.render_mode in (None, "human"):  # from a factory that could not be told
            env.unwrapped.render_mode = "rgb_array"
        stack.enter_context(_headless())  # building the env may have imported MuJoCo
        _prepare(env)
        self._stack = stack
        self._path = path
        self._fps = fps or env.metadata.get("render_fps") or 30
        self._shape: tuple[int, ...] = ()
        self.is_all_black = True

    def reset(self, **kwargs: Any) -> Any:
        result = self.env.reset(**kwargs)
        self._shoot()
        return result

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        self._shoot()
        return result

    def _shoot(self) -> None:
        frame = _render(self.env)
        if not self._shape:
            self._shape = frame.shape
            self._pipe = self._stack.enter_context(_encoding(self._path, frame.shape, self._fps))
        if frame.shape != self._shape:
            raise UsageError(
                f"the frames of a video must have one shape, not {self._shape} and {frame.shape}"
            )
        self.is_all_black = self.is_all_black and not frame.any()
        self._pipe.write(frame.tobytes())


@contextmanager
def _encoding(path: Path, shape: tuple[int, ...], fps: float) -> Iterator[IO[bytes]]:
    """A pipe that takes raw frames. Unlike imageio's writer, this notices when ffmpeg fails at the end."""
    source = f"-v error -f rawvideo -pix_fmt rgb24 -s {shape[1]}x{shape[0]} -r {float(fps)} -i pipe:"
    command = [
        require("imageio_ffmpeg", "video").get_ffmpeg_exe(),
        *source.split(),
        *_OUTPUT.split(),
        f"file:{path}",
    ]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE, start_new_session=True)
    assert process.stdin is not None
    try:
        yield process.stdin
    finally:
        with suppress(BrokenPipeError):
            process.stdin.flush()
        complaint = process.communicate()[1].decode(errors="replace").strip()
        if process.returncode:
            raise OSError(
                f"ffmpeg could not write the video (status {process.returncode}): {complaint[-300:]}"
            )


@contextmanager
def _headless() -> Iterator[None]:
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


def _prepare(env: gym.Env[Any, Any]) -> None:
    """Set up the view of one of Gymnasium's MuJoCo envs, or refuse it where it would crash without OpenGL."""
    core = env.unwrapped
    parts = [core, *(part.unwrapped for part in vars(core).values() if isinstance(part, gym.Env))]
    for part in parts:
        if not hasattr(part, "mujoco_renderer"):
            continue
        in_software = sys.platform == "linux" and _gl_backend(os.environ.get("MUJOCO_GL"))[1]
        if any(len(leaf.shape) > 1 for leaf in leaves(env.observation_space)):
            continue  # the policy may see what is rendered, so that must stay as it was in training
        if in_software:
            quality = part.get_wrapper_attr("model").vis.quality
            quality.shadowsize, quality.offsamples = 1024, 0  # a third of the time for a frame
        if part.spec and not any("camera" in name for name in part.spec.kwargs):
            with suppress(KeyError):  # Gymnasium's own view stands still, and a runner soon leaves it
                part.get_wrapper_attr("mujoco_renderer").camera_id = (
                    part.get_wrapper_attr("model").cam("track").id
                )


def _render(env: gym.Env[Any, Any]) -> Array:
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

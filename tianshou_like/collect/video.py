"""A policy's episodes as a video file."""

import inspect
import subprocess
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from tianshou_like.collect.evaluation import Evaluation, evaluate
from tianshou_like.core.acting import Actor
from tianshou_like.core.errors import UsageError, check_count, check_number, require
from tianshou_like.core.files import PathLike, replacing
from tianshou_like.envs import make_envs
from tianshou_like.envs.rendering import headless, prepare, render
from tianshou_like.envs.sources import as_gymnasium, creator_of, resolve, resolve_wrappers

__all__ = ["record_video"]

# What every player opens: H.264 in yuv420p, which needs even sides.
_OUTPUT = "-vf pad=ceil(iw/2)*2:ceil(ih/2)*2 -c:v libx264 -preset veryfast -pix_fmt yuv420p -f mp4"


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
    """
    n_episode = check_count("n_episode", n_episode)
    fps = None if fps is None else check_number("fps", fps, 0, 1000, above=True)
    if Path(path).suffix.lower() != ".mp4":
        raise UsageError(f"a video's name must end in .mp4, got {str(path)!r}")
    require("imageio_ffmpeg", "video")
    if not (isinstance(env, str | EnvSpec) or callable(env)) or str(env).startswith("envpool:"):
        raise UsageError(f"a video needs a Gymnasium id or a factory to build its env from, got {env!r:.80}")
    options = dict(env_kwargs or {}) | ({"render_mode": "rgb_array"} if _takes_render_mode(env) else {})
    with ExitStack() as stack:
        target = stack.enter_context(replacing(path))
        stack.enter_context(headless())  # an env may set up its renderer as it is built

        def camera(env: Any) -> _Camera:
            return _Camera(as_gymnasium(env, max_episode_steps), stack, target, fps)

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
        stack.enter_context(headless())  # building the env may have imported MuJoCo
        prepare(env)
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
        frame = render(self.env)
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

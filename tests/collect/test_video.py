"""Videos, checked by decoding them."""

import importlib.util
import os
import subprocess
import sys

import gymnasium as gym
import imageio_ffmpeg
import numpy as np
import pytest

import tianshou_like as tl
from tests.collect.fakes import Fake
from tests.toy_envs import Counter
from tianshou_like.collect import record, record_video

needs_mujoco = pytest.mark.skipif(
    sys.platform != "linux" or not importlib.util.find_spec("mujoco"), reason="needs MuJoCo on Linux"
)


class Glowing(Counter):
    """Shows 40 times its step number in red, on a picture with odd sides."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 5}  # noqa: RUF012

    def __init__(self, render_mode=None, picture=None):
        super().__init__(3)
        self.render_mode, self.picture = render_mode, picture

    def render(self):
        if self.picture:
            return self.picture(self.t)
        return (
            np.full((21, 33, 3), (40 * self.t, 0, 200), np.uint8) if self.render_mode == "rgb_array" else None
        )


class Pushing(Fake):
    def act(self, obs, **_):
        space = self.action_space
        return tl.Action(np.full((len(obs), *space.shape), getattr(space, "high", 0), space.dtype))


def film(env, path, **options):
    with tl.make_envs(env) as envs:
        return record_video(Pushing(envs), env, path, **options)


def watch(path):
    reader = imageio_ffmpeg.read_frames(str(path))
    about = next(reader)
    return np.array([np.frombuffer(f, np.uint8).reshape(*about["size"][::-1], 3) for f in reader]), about[
        "fps"
    ]


@pytest.mark.parametrize(
    ("env", "name", "fps"),
    [(Glowing, "a b.mp4", None), (lambda: Glowing(), "a:b.MP4", 10)],
    ids=["told", "not told"],
)
def test_a_video_has_one_frame_for_each_reset_and_step(tmp_path, env, name, fps):
    assert film(env, tmp_path / name, n_episode=2, fps=fps).returns.tolist() == [3, 3]
    frames, rate = watch(tmp_path / name)
    assert rate == (fps or 5)
    # Lossy, but by far less than the 40 between frames.
    np.testing.assert_allclose(frames[:, 8, 8], [(40 * t, 0, 200) for t in (0, 1, 2, 3) * 2], atol=10)
    assert os.listdir(tmp_path) == [name]


@pytest.mark.parametrize("env", ["Pendulum-v1", pytest.param("InvertedPendulum-v5", marks=needs_mujoco)])
def test_real_envs_are_filmed_without_a_screen_and_score_as_in_evaluate(tmp_path, monkeypatch, env):
    for name in ("DISPLAY", "WAYLAND_DISPLAY", "MUJOCO_GL", "SDL_VIDEODRIVER"):
        monkeypatch.delenv(name, raising=False)
    # In a process of its own, as OpenGL's threads would make this one unsafe to fork.
    script = f"""
import os, tianshou_like as tl
from tests.collect.test_video import film
print(film({env!r}, {str(tmp_path / "a.mp4")!r}, seed=3, max_episode_steps=8).mean)
assert "MUJOCO_GL" not in os.environ
"""
    root = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    done = subprocess.run([sys.executable, "-c", script], cwd=root, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    with tl.make_envs(env, 4, max_episode_steps=8) as envs:
        scores = tl.evaluate(Pushing(envs), envs, 4, seed=3)
    assert float(done.stdout) == scores.returns[0]
    frames = watch(tmp_path / "a.mp4")[0].astype(int)
    assert len(frames) == scores.lengths[0] + 1
    assert frames[0].std() > 10
    assert abs(frames[-1] - frames[0]).max() > 50


@needs_mujoco
def test_without_opengl_the_error_names_the_system_packages(tmp_path, monkeypatch):
    monkeypatch.delenv("MUJOCO_GL", raising=False)
    monkeypatch.setattr(record, "_PROBE", "import os; os._exit(134)")
    monkeypatch.setattr(record, "_probe", record._probe.__wrapped__)
    with pytest.raises(tl.UsageError, match=r"apt install libegl1.*egl: status 134; osmesa"):
        film("InvertedPendulum-v5", tmp_path / "a.mp4")


@pytest.mark.parametrize(
    ("env", "name", "message"),
    [
        (Glowing, "a.avi", "must end in .mp4"),
        ([Glowing], "a.mp4", "needs a Gymnasium id or a factory"),
        (lambda: Counter(3), "a.mp4", "Counter gave None"),
        (lambda: Glowing(picture=lambda t: np.zeros((4, 4, 3))), "a.mp4", "gave float64 of shape"),
        (
            lambda: Glowing(picture=lambda t: np.zeros((4, 4 + t, 3), np.uint8)),
            "a.mp4",
            "must have one shape",
        ),
    ],
)
def test_a_failure_names_its_cause_and_leaves_the_old_file(tmp_path, env, name, message):
    (tmp_path / name).write_text("old")
    with pytest.raises(tl.UsageError, match=message):
        film(env, tmp_path / name)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_a_failure_of_ffmpeg_is_noticed(tmp_path, monkeypatch):
    monkeypatch.setattr(imageio_ffmpeg, "get_ffmpeg_exe", lambda: "false")
    with pytest.raises(OSError, match="ffmpeg could not write the video"):
        film(Glowing, tmp_path / "a.mp4")
    assert os.listdir(tmp_path) == []


def test_wrappers_apply_and_a_function_can_be_filmed(tmp_path):
    double = {"path": "gymnasium.wrappers:TransformReward", "kwargs": {"func": lambda reward: 2 * reward}}
    assert record_video(lambda obs: 0, Glowing, tmp_path / "a.mp4", wrappers=[double]).mean == 6


class Highway(Glowing):
    """Like highway-env, it decides as it is built to draw nothing under SDL's dummy driver."""

    def __init__(self, render_mode=None):
        value = 0 if os.environ.get("SDL_VIDEODRIVER", "dummy") == "dummy" else 200
        super().__init__(render_mode, lambda t: np.full((16, 16, 3), value, np.uint8))


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have a screen")
def test_an_env_that_shuns_the_dummy_driver_is_filmed_or_the_user_is_told(tmp_path, monkeypatch):
    monkeypatch.delenv("SDL_VIDEODRIVER", raising=False)
    film(Highway, tmp_path / "a.mp4")
    np.testing.assert_allclose(watch(tmp_path / "a.mp4")[0], 200, atol=10)
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    with pytest.warns(UserWarning, match="every frame of the video is black"):
        film(Highway, tmp_path / "a.mp4")


class Maze(Counter):
    """Like PointMaze, it keeps its MuJoCo env in an attribute."""

    def __init__(self, render_mode=None):
        super().__init__(2)
        self.inner = gym.make("InvertedPendulum-v5", render_mode=render_mode, width=64, height=64)
        self.inner.reset(seed=0)
        self.render, self.close, self.render_mode = self.inner.render, self.inner.close, render_mode


class OwnRenderer(Maze):
    """Like dm_control, it renders with whatever backend was chosen when its library was imported."""

    def __init__(self, render_mode=None):
        import mujoco

        super().__init__()
        self.render_mode = render_mode
        if render_mode:
            renderer = mujoco.Renderer(self.inner.unwrapped.model, 64, 64)
            renderer.update_scene(self.inner.unwrapped.data)
            self.render, self.close = renderer.render, renderer.close


@needs_mujoco
def test_the_view_follows_a_robot_unless_a_camera_is_chosen(tmp_path):
    script = """
import tianshou_like as tl

for name, camera in {"default": {}, "track": {"camera_name": "track"}, "still": {"camera_id": -1}}.items():
    options = {"max_episode_steps": 2, "env_kwargs": camera | {"width": 64, "height": 64}}
    tl.record_video(lambda obs: [0.0] * 6, "HalfCheetah-v5", f"{name}.mp4", **options)
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    default, track, still = (watch(tmp_path / f"{name}.mp4")[0] for name in ("default", "track", "still"))
    assert np.array_equal(default, track)
    assert not np.array_equal(default, still)


@needs_mujoco
def test_mujoco_is_filmed_however_an_env_holds_it(tmp_path, monkeypatch):
    for name in ("DISPLAY", "WAYLAND_DISPLAY", "MUJOCO_GL"):
        monkeypatch.delenv(name, raising=False)
    script = f"""
from tests.collect.test_video import Maze, OwnRenderer, film
film(OwnRenderer, {str(tmp_path / "a.mp4")!r})
film(Maze, {str(tmp_path / "b.mp4")!r})
"""
    root = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    done = subprocess.run([sys.executable, "-c", script], cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert all(watch(tmp_path / name)[0].max() > 60 for name in ("a.mp4", "b.mp4"))

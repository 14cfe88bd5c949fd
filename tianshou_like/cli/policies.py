"""The verbs that take a saved policy: `eval` and `export`."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tianshou_like as tl
from tianshou_like.cli import verbs
from tianshou_like.core.errors import UsageError, check_count
from tianshou_like.experiments.text import count

if TYPE_CHECKING:
    from tianshou_like.training.rundir import RunDir

__all__ = ["VERBS"]


def score(
    run: str,
    episodes: int | None,
    seed: int,
    best: bool,
    stochastic: bool,
    env: str | None,
    log_info: list[str] | None,
    video: str | None,
    fps: float | None,
) -> None:
    """Evaluate a saved policy on the env that its run was evaluated on, and film it if asked."""
    from tianshou_like.collect import record_video
    from tianshou_like.experiments.recipe import read_recipe
    from tianshou_like.learning.files import CUSTOM
    from tianshou_like.training.process import thread_limit

    episodes = (10 if video is None else 1) if episodes is None else check_count("--episodes", episodes)
    if fps is not None and video is None:
        raise UsageError("--fps needs --video")
    verbs.refuse_existing(video)
    policy, folder = _load(run, best)
    source: Any = env
    building: dict[str, Any] = {}
    names: Any = ()
    if env is None:
        recipe = read_recipe(folder) if folder.settings.exists() else None
        if recipe is not None:
            source, names = recipe.settings.get("test_env") or recipe.env, recipe.settings.get("log_info")
            building = {name: recipe.settings.get(name) for name in ("max_episode_steps", "env_kwargs")}
        if recipe is None or CUSTOM in (source, building["env_kwargs"]):
            raise UsageError(f"{run} does not record an env that can be built again; give --env")
    names = names if log_info is None else " ".join(log_info).replace(",", " ").split()
    playing: dict[str, Any] = {"deterministic": not stochastic, "log_info": names}
    verbs.allow_local_imports()
    with thread_limit(1):
        if video is not None:
            scores = record_video(
                policy, source, video, n_episode=episodes, seed=seed, fps=fps, **building, **playing
            )
        else:
            num_envs = min(episodes, 10) if isinstance(source, str) else 1
            with tl.make_envs(source, num_envs, seed=seed, **building) as envs:
                scores = tl.evaluate(policy, envs, episodes, **playing)
    means = "".join(f", {name} {mean:.4g}" for name, mean in scores.info_means.items())
    print(
        f"{source}: return {scores.mean:.2f} +- {scores.std:.2f} over {count(episodes, 'episode')}, "
        f"mean length {scores.lengths.mean():.1f}{means}"
    )
    if video is not None:
        print(f"video: {video}")


def export(run: str, target: str, best: bool, mask: bool | None) -> None:
    """Write a saved policy as an ONNX model, and list the model's inputs and outputs."""
    from tianshou_like.experiments.export import export_onnx
    from tianshou_like.training.process import thread_limit

    verbs.refuse_existing(target)
    policy, folder = _load(run, best)
    if mask is None:
        in_obs = "action_mask" in getattr(policy.observation_space, "spaces", ())
        mask = not in_obs and folder.settings.exists() and folder.read_settings().get("masked") is True
    with thread_limit(1):
        export_onnx(policy, target, mask=mask)
    import onnx

    graph = onnx.load(Path(target).expanduser()).graph
    print(f"wrote {target}, which agrees with the policy in onnxruntime")
    for kind, ports in (("input", graph.input), ("output", graph.output)):
        for port in ports:
            layout = port.type.tensor_type
            shape = ", ".join(str(axis.dim_param or axis.dim_value) for axis in layout.shape.dim)
            print(f"{kind:8}{port.name}: {onnx.helper.tensor_dtype_to_np_dtype(layout.elem_type)} [{shape}]")


def _load(run: str, best: bool) -> tuple["tl.Policy", "RunDir"]:
    """The policy that `run` stands for, and the directory that it lies in."""
    from tianshou_like.training.rundir import RunDir

    path = Path(run).expanduser()
    if not path.exists():
        raise UsageError(f"{run} does not exist; give a run directory or a policy file")
    folder = RunDir(path if path.is_dir() else path.parent)
    if best and not (path.is_dir() and folder.best.exists()):
        raise UsageError(f"--best needs a run directory with a {folder.best.name}, which {run} is not")
    # Until its first checkpoint a run has only a best policy.
    use_best = best or (path.is_dir() and folder.best.exists() and not folder.last.exists())
    return tl.load_policy(folder.best if use_best else path), folder


VERBS: dict[str, Callable[..., None]] = {"eval": score, "export": export}

"""What made a run, beyond its settings: the user's code and files, the task, and the library's commit."""

import functools
import importlib.metadata
import json
import re
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from torch import nn

from tianshou_like.core.digests import PACKAGE, code_digest, file_digest, source_digest
from tianshou_like.core.errors import EnvError, UsageError
from tianshou_like.core.imports import path_of
from tianshou_like.core.settings import CUSTOM
from tianshou_like.envs import EnvPool
from tianshou_like.learning.files import LAST


def provenance(trainer: Any) -> dict[str, Any]:
    """The entries of settings.json that say what made the run of `trainer`.

    "digests" has one for each setting that names the user's own code or a file. "task" describes the envs
    where `train` has no name for them.
    """
    recipe, policy = trainer.composed_from or {}, trainer.policy
    found: dict[str, Any] = {"commit": library_commit()}
    pools = [
        pool for pool in (trainer.collector and trainer.collector.envs, trainer.test_envs) if pool is not None
    ]
    code = (
        policy.settings | recipe.get("settings", {}) | {"algorithm": type(policy), "env": recipe.get("env")}
    )
    code["wrappers"] = [pool.wrappers for pool in pools]
    code["callbacks"] = [
        code.get("callbacks"),
        *(c for c in trainer.callbacks if getattr(c, "is_recorded", True)),
    ]
    if pools and recipe.get("env", CUSTOM) == CUSTOM:
        task, test_task = _task(pools[0]), _task(pools[-1])
        found["task"] = task | {"test_env": None if test_task == task else test_task}
        code["env"] = task["env"]

    digests = {name: code_digest(value) for name, value in code.items() if name != "loggers"}
    for name, network in policy.given_networks.items():
        if isinstance(network, nn.Module):
            digests[name] = code_digest(list(network.modules()), also=repr(network))
    for name in ("env", "test_env"):
        spec = gymnasium.registry.get(str(code.get(name)).rpartition(":")[2])
        if spec and code_digest(spec.entry_point):
            digests[name] = code_digest(
                spec.entry_point, also=_as_text([spec.kwargs, spec.max_episode_steps])
            )
    for name in ("init_from", "warm_start"):
        with suppress(OSError):  # a resumed run no longer needs it
            path = Path(code.get(name) or CUSTOM)
            digests[name] = file_digest(path / LAST if path.is_dir() else path)
    return found | {"digests": {f"{name}_digest": digest for name, digest in digests.items() if digest}}


def _task(pool: EnvPool) -> dict[str, Any]:
    """The settings of `train` that would build the envs of `pool`, as far as those tell."""
    task: dict[str, Any] = {"env_kwargs": pool.env_kwargs, "max_episode_steps": pool.max_episode_steps}
    task |= {"env": f"{pool.observation_space} -> {pool.action_space}"[:200], "wrappers": pool.wrappers}
    with suppress(AttributeError, EnvError, UsageError):
        spec = pool.get_attr("spec")[0]
        if spec is None:  # Gymnasium prints an env as its classes, such as <TimeLimit<Corridor instance>>
            classes = re.findall(r"<(\w+)", str(pool.get_attr("__str__")[0]))
            task |= {"env": classes[-1], "wrappers": classes[:-1]} if classes else {}
        else:
            usual = gymnasium.registry.get(spec.id, spec)
            kwargs = {k: v for k, v in spec.kwargs.items() if repr(v) != repr(usual.kwargs.get(k))}
            limit = (
                None if spec.max_episode_steps == usual.max_episode_steps else spec.max_episode_steps or -1
            )
            added = [one for one in spec.additional_wrappers if one not in usual.additional_wrappers]
            wrappers = [{"path": one.entry_point, "kwargs": one.kwargs or {}} for one in added]
            task = {"env": spec.id, "env_kwargs": kwargs, "max_episode_steps": limit, "wrappers": wrappers}
    return {name: value or None for name, value in json.loads(_as_text(task)).items()}


def _as_text(value: Any) -> str:
    """JSON in which any object is only named, as its address would differ from run to run."""

    def plain(item: Any) -> Any:
        return (
            item.tolist()
            if isinstance(item, np.ndarray | np.generic)
            else path_of(item) or type(item).__name__
        )

    return json.dumps(value, skipkeys=True, default=plain)


@functools.cache
def library_commit(package: Path = PACKAGE) -> str:
    """The library's commit; "COMMIT-dirty-DIGEST" if it was edited, and "source-DIGEST" if it is unknown."""
    for installed in importlib.metadata.distributions(name="tianshou_like", path=[str(package.parent)]):
        origin = json.loads(installed.read_text("direct_url.json") or "{}")
        if "vcs_info" in origin:
            return str(origin["vcs_info"]["commit_id"])

    def git(*arguments: str) -> str:
        command = ["git", "--no-optional-locks", "-C", str(package), *arguments]
        return subprocess.run(command, capture_output=True, text=True).stdout.strip()

    with suppress(OSError):
        if git("ls-files", "__init__.py"):  # a venv may lie inside a checkout that says nothing about it
            edits = f"-dirty-{source_digest(package)}" if git("status", "--porcelain", ".") else ""
            return git("rev-parse", "HEAD") + edits
    return f"source-{source_digest(package)}"

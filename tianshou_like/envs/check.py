"""`check_env`: the mistakes in an env that keep agents from learning without any error."""

import math
import statistics
import textwrap
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec
from gymnasium.spaces import Dict, Tuple

from tianshou_like.core.errors import UsageError, check_count, check_number
from tianshou_like.core.spaces import leaves
from tianshou_like.envs import check_rules as rules
from tianshou_like.envs.check_play import Fault, Finding, Player
from tianshou_like.envs.local import LocalPool
from tianshou_like.envs.make import make_envs
from tianshou_like.envs.masks import with_mask_in_info
from tianshou_like.envs.parallel import is_pettingzoo
from tianshou_like.envs.sources import resolve_wrappers, wrap

__all__ = ["EnvReport", "Finding", "check_env"]

# A round trip to a worker costs tens of microseconds, so its envs together must take several times that.
_WORTH_A_TRIP, _MOST_ENVS_A_WORKER = 200e-6, 8

_MANY_AGENTS = "only Gymnasium envs are checked; for a PettingZoo env use pettingzoo.test.parallel_api_test"


@dataclass(frozen=True)
class EnvReport:
    """What `check_env` found. Print it to read it.

    Args:
        findings: The mistakes, each with what to change.
        notes: What is no mistake, but is worth knowing.
        n_step: The random steps that were played.
        n_episode: The episodes that ended in them.
        step_seconds: The time of a step with its share of the resets; None if the env could not be played.
    """

    findings: tuple[Finding, ...]
    notes: tuple[str, ...] = ()
    n_step: int = 0
    n_episode: int = 0
    step_seconds: float | None = None

    @property
    def ok(self) -> bool:
        """Whether there is no finding."""
        return not self.findings

    @property
    def envs_per_worker(self) -> int | None:
        """An estimate of how many envs each worker needs for workers to pay; None if they would not."""
        needed = math.ceil(_WORTH_A_TRIP / self.step_seconds) if self.step_seconds else math.inf
        return int(needed) if needed <= _MOST_ENVS_A_WORKER else None

    def __str__(self) -> str:
        lines = []
        for finding in self.findings:
            lines += [f"{finding.kind}: {finding.problem}", f"  {finding.advice}"]
        lines += [f"note: {note}" for note in self.notes]
        if self.step_seconds is not None:
            seconds, envs = self.step_seconds, self.envs_per_worker
            took = f"{seconds * 1e6:.3g} us" if seconds < 999e-6 else f"{seconds * 1e3:,.1f} ms"
            verdict = "would not pay" if envs is None else "should pay, one for each free core"
            more = f", with {envs} or more envs each" if envs and envs > 1 else ""
            lines.append(f"speed: A step takes {took}. Workers {verdict}{more}.")
        n = len(self.findings)
        played = f"{self.n_step:,} random steps, {self.n_episode:,} finished episodes"
        lines.append(f"{n or 'No'} finding{'' if n == 1 else 's'} ({played}).")
        return "\n".join(
            textwrap.fill(line, 100, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False)
            for line in lines
        )


def check_env(
    env: Any,
    *,
    n_step: int = 10_000,
    max_seconds: float = 30.0,
    seed: int = 0,
    max_episode_steps: int | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    wrappers: Sequence[Any] | None = None,
) -> EnvReport:
    """Play an env with random legal actions, run Gymnasium's checker on it, and report what is wrong.

    Args:
        env: A Gymnasium id, a factory, "package.module:factory", or a `gymnasium.Env`, which is left open.
        n_step: The steps to play. While no episode has ended, play goes on to ten times as many.
        max_seconds: Stop playing after this long.
        seed: Seeds the env and the actions.
        max_episode_steps: As for `make_envs`.
        env_kwargs: As for `make_envs`.
        wrappers: As for `make_envs`.
    """
    n_step, seed = check_count("n_step", n_step), check_count("seed", seed, 0)
    max_seconds = check_number("max_seconds", max_seconds, 0, above=True)
    if isinstance(env, gym.Env):
        if max_episode_steps is not None or env_kwargs:
            raise UsageError("max_episode_steps and env_kwargs need an id or a factory, not a built env")
        return _check(with_mask_in_info(wrap(env, resolve_wrappers(wrappers))), n_step, max_seconds, seed)
    if is_pettingzoo(env):
        raise UsageError(_MANY_AGENTS)
    named = isinstance(env, str) and not env.startswith("envpool:")
    if not (named or callable(env) or isinstance(env, EnvSpec)):
        raise UsageError(f"one plain env is checked at a time; give its id or factory, not {env!r:.80}")
    # Through a pool, so that the env is wrapped just as it is for training.
    with make_envs(
        env, max_episode_steps=max_episode_steps, env_kwargs=env_kwargs, wrappers=wrappers
    ) as pool:
        if not isinstance(pool, LocalPool):
            raise UsageError(_MANY_AGENTS)
        return _check(pool.env(0), n_step, max_seconds, seed)


def _check(env: gym.Env[Any, Any], n_step: int, max_seconds: float, seed: int) -> EnvReport:
    for name in ("observation_space", "action_space"):
        if not isinstance(getattr(env, name, None), gym.Space):
            raise UsageError(f"{type(env).__name__} has no Gymnasium space as its {name}")
        leaves(getattr(env, name))  # refuses the spaces that no policy serves
    if isinstance(env.action_space, Dict | Tuple):
        raise UsageError(f"the action space {env.action_space} is nested; wrap the env to take one array")
    player = Player(env, time.monotonic() + max_seconds)
    findings: list[Finding] = []
    try:
        findings += rules.seeding(player, seed)
        player.play(n_step, seed)
    except Fault as fault:
        return EnvReport((Finding(*fault.args), *findings), (), len(player.rewards), len(player.endings))
    findings += [*rules.endings(player, n_step), *rules.observations(player), *rules.rewards(player)]
    # Gymnasium's checker would say these again, and less exactly.
    if not {"seed-ignored", "outside-space"} & {finding.kind for finding in findings}:
        findings += rules.gymnasium_complaints(env)
    played, ended = len(player.rewards), len(player.endings)
    step, reset = (statistics.median(player.seconds[method]) for method in ("step", "reset"))
    notes = tuple(rules.notes(player, n_step))
    return EnvReport(tuple(findings), notes, played, ended, step + reset * ended / played)

"""`check_env`: the mistakes in an env that keep agents from learning without any error."""

import math
import statistics
import textwrap
import time
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.spaces import Box, Discrete
from gymnasium.utils import env_checker

from tianshou_like.core.errors import UsageError, check_count, check_number
from tianshou_like.core.spaces import Array, Leaf, leaves
from tianshou_like.envs.board import check_spaces
from tianshou_like.envs.check_play import Fault, Finding, Player, Seen, action_mask, legal_action
from tianshou_like.envs.faults import check_built, time_limit
from tianshou_like.envs.local import LocalPool
from tianshou_like.envs.make import make_envs, resolve_wrappers, wrap
from tianshou_like.envs.masks import with_mask_in_info
from tianshou_like.envs.team_env import is_pettingzoo

# A round trip to a worker costs tens of microseconds, so its envs together must take several times that.
_WORTH_A_TRIP, _MOST_ENVS_A_WORKER = 200e-6, 8

# These limits leave room for Gymnasium's own envs.
_LARGE_OBS, _LARGE_REWARD, _SMALL = 500.0, 1000.0, 1e-3  # Humanoid's largest number averages about 130
_EVIDENCE = 3  # episodes, before a pattern in their lengths counts
_REPEATED_STEPS = 100
_FLAGS = (
    "Set terminated when the task is won or lost, and truncated when time runs out: only a truncated "
    "episode is credited with the return that would have followed."
)
# Gymnasium says these of its own envs too, and policies here scale actions and need no bounds.
_HARMLESS = ("is probably too", "unwrapped version", "symmetric and normalized", "render")
_MANY_AGENTS = (
    "only Gymnasium envs are checked; for PettingZoo use pettingzoo.test.parallel_api_test or api_test"
)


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
    check_spaces(check_built(env).observation_space, env.action_space)
    player = Player(env, time.monotonic() + max_seconds)
    findings: list[Finding] = []
    try:
        findings += _check_seeding(player, seed)
        player.play(n_step, seed)
    except Fault as fault:
        return EnvReport((Finding(*fault.args), *findings), (), len(player.rewards), len(player.endings))
    findings += [*_check_endings(player, n_step), *_check_observations(player), *_check_rewards(player)]
    # Gymnasium's checker would say these again, and less exactly.
    if not {"seed-ignored", "outside-space"} & {finding.kind for finding in findings}:
        findings += _gymnasium_complaints(env)
    played, ended = len(player.rewards), len(player.endings)
    step, reset = (statistics.median(player.seconds[method]) for method in ("step", "reset"))
    notes = tuple(_notes(player, n_step))
    return EnvReport(tuple(findings), notes, played, ended, step + reset * ended / played)


def _check_seeding(player: Player, seed: int) -> Iterator[Finding]:
    """Whether a seed repeats an episode, and whether episodes differ without one."""
    if getattr(player.env.unwrapped.spec, "nondeterministic", False):
        return
    first, again = _episode(player, seed), _episode(player, seed)
    step = next((t for t, pair in enumerate(zip(first, again)) if not _same(*pair)), None)
    if step is not None:
        what = f"the same actions gave other results at step {step}" if step else "it gave two observations"
        yield Finding(
            "seed-ignored",
            f"reset(seed={seed}) does not repeat an episode: {what}.",
            "Call super().reset(seed=seed) first in reset, draw every random number from self.np_random, "
            "and let reset clear all that an episode changes.",
        )
        return
    starts = [player.reset(seed + i) for i in range(1, 4)]
    if not any(_same(starts[i - 1], starts[i]) for i in range(3)):  # so the start is random
        unseeded = [player.reset(None) for _ in range(20)]
        if all(_same(unseeded[0], start) for start in unseeded):
            yield Finding(
                "same-start",
                "The start depends on the seed, but every reset without a seed gives the same one.",
                "Do not seed the generator again when seed is None; super().reset(seed=seed) does it right.",
            )


def _check_endings(player: Player, n_step: int) -> Iterator[Finding]:
    """Whether episodes end, and whether terminated and truncated mean what learners take them to."""
    if not player.endings and len(player.rewards) >= n_step and time_limit(player.env) is None:
        yield Finding(
            "never-ends",
            f"No episode ended in {len(player.rewards):,} random steps, and there is no time limit.",
            "Give max_episode_steps, in gym.register or as a setting. Without an end no return is logged, "
            "and the agent never sees the start again.",
        )
    terminated = Counter(ending.length for ending in player.endings if ending.terminated)
    truncated = Counter(ending.length for ending in player.endings if not ending.terminated)
    last = max(terminated, default=0)
    if len(truncated) >= _EVIDENCE and len(terminated) <= 1 and (not terminated or last >= max(truncated)):
        others = f"terminated only at step {last:,}" if terminated else "never terminated"
        yield Finding(
            "swapped-flags",
            f"Episodes were truncated at varying steps ({min(truncated):,} to {max(truncated):,}) and "
            f"{others}, so the two flags look swapped.",
            f"step returns (observation, reward, terminated, truncated, info). {_FLAGS}",
        )
    elif last > max(truncated, default=1) and terminated[last] >= _EVIDENCE:
        # Among varying lengths, a limit shows as a pile on the longest; a short game may have one by nature.
        before = max(terminated[last - i] for i in range(1, 11))
        if len(terminated) == 1 or (last >= 20 and terminated[last] >= 5 * (before + 1)):
            yield Finding(
                "limit-terminates",
                f"{terminated[last]:,} of {len(player.endings):,} episodes were terminated at step {last:,} "
                "and none ran longer, which looks like a time limit.",
                f"{_FLAGS} If the task itself ends at that step, put the time left in the observation.",
            )


def _check_observations(player: Player) -> Iterator[Finding]:
    """Whether observations keep to their space, change, and are of a size that networks learn from."""
    for seen in player.seen:
        if seen.low.size:
            yield from _outside(seen)
            yield from _scale(seen)
    longest = max([player.length, *(ending.length for ending in player.endings)])
    if longest > 1 and all(np.array_equal(seen.low, seen.high) for seen in player.seen):
        yield Finding(
            "constant-observation",
            f"The observation never changed in {len(player.rewards):,} random steps.",
            "Build it from the new state in step.",
        )


def _check_rewards(player: Player) -> Iterator[Finding]:
    """Whether rewards are of a size that suits the default settings."""
    largest = max(map(abs, player.rewards))
    if largest > _LARGE_REWARD or 0 < largest < _SMALL:
        yield Finding(
            "reward-scale",
            f"The largest reward has the size {largest:.3g}.",
            f"Multiply rewards by about {10.0 ** -round(np.log10(largest)):g}. The default learning rates "
            "and entropy weights suit rewards near 1.",
        )


def _notes(player: Player, n_step: int) -> Iterator[str]:
    """What is no mistake, but may explain slow learning or limits what the check could see."""
    played, ended, limit = len(player.rewards), player.endings, time_limit(player.env)
    if played < n_step:
        yield f"Time ran out after {played:,} steps; raise max_seconds to see more."
    if len(ended) < _EVIDENCE and (ended or limit or played < n_step):
        yield "Too few episodes ended to judge terminated and truncated; play more steps."
    longest = max([player.length, *(ending.length for ending in ended)])
    if ended and limit is None and longest > 1000 and all(ending.terminated for ending in ended):
        yield (
            f"No time limit was seen, and an episode took {longest:,} steps. A poor policy may never "
            "finish; max_episode_steps would stop it."
        )
    if not any(player.rewards):
        yield "Random play earned no reward, so learning needs luck, a shaped reward or demonstrations."
    elif len(ended) >= _EVIDENCE and len({ending.total for ending in ended}) == 1:
        yield f"Every random episode returned {ended[0].total:g}, so learning may be slow to start."
    if any(isinstance(x.space, Box) and not x.space.is_bounded() for x in leaves(player.env.action_space)):
        yield "The action space is unbounded, which SAC, TD3 and DDPG refuse."


def _gymnasium_complaints(env: gym.Env[Any, Any]) -> Iterator[Finding]:
    """What Gymnasium's own checker warns of, and the first error that it raises."""
    messages = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            env_checker.check_env(_LegalActions(env), skip_render_check=True, skip_close_check=True)
        except Exception as error:
            messages.append(str(error) or repr(error))
    for warning in caught:
        _, ours, text = str(warning.message).removesuffix("\x1b[0m").partition("WARN: ")
        if ours and not any(part in text for part in _HARMLESS):
            messages.append(text)
    for message in dict.fromkeys(messages):
        advice = "Follow the API of gymnasium.Env, which wrappers and other libraries rely on."
        yield Finding("gymnasium", f"Gymnasium's checker says: {message}", advice)


class _LegalActions(gym.Wrapper[Any, Any, Any, Any]):
    """Gymnasium's checker knows no masks, and takes NumPy's False for a truncation."""

    _mask: Array | None = None

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(**kwargs)
        self._mask = action_mask(self.action_space, obs, info)
        return obs, info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        if self._mask is not None:  # the checker repeats steps, so one mask must always give one action
            action = legal_action(self.action_space, self._mask, np.random.default_rng(0))
        obs, reward, terminated, truncated, info = self.env.step(action)
        self._mask = action_mask(self.action_space, obs, info)
        return obs, reward, bool(terminated), bool(truncated), info


def _episode(player: Player, seed: int) -> list[list[Array]]:
    steps = [player.reset(seed)]
    while len(steps) <= _REPEATED_STEPS:
        arrays, ending = player.step()
        steps.append([*arrays, np.array(ending is None)])
        if ending or player.out_of_time:
            break
    return steps


def _same(first: list[Array], second: list[Array]) -> bool:
    return all(np.allclose(a, b, rtol=1e-5, atol=0) for a, b in zip(first, second))


def _bounds(leaf: Leaf) -> tuple[Any, Any]:
    """The lowest and highest values that a leaf's space allows."""
    space = leaf.space
    if isinstance(space, Box):
        return space.low, space.high
    start = getattr(space, "start", 0)
    counts = space.n if isinstance(space, Discrete) else getattr(space, "nvec", 2)
    return start, start + counts - 1


def _outside(seen: Seen) -> Iterator[Finding]:
    low, high = (np.broadcast_to(bound, seen.leaf.shape) for bound in _bounds(seen.leaf))
    # A float64 value on a float32 bound may miss it by a rounding.
    slack = 1e-6 * np.maximum(np.abs(seen.low), np.abs(seen.high)) * (seen.leaf.dtype.kind == "f")
    excess = np.maximum(low - seen.low, seen.high - high) - slack
    if (excess > 0).any():
        i = int(excess.argmax())
        yield Finding(
            "outside-space",
            f"{seen.name(i)} ranged from {seen.low.flat[i]:g} to {seen.high.flat[i]:g}, but its space allows "
            f"{low.flat[i]:g} to {high.flat[i]:g}.",
            "Widen observation_space or clip the value. The last observation of an episode counts too.",
        )


def _scale(seen: Seen) -> Iterator[Finding]:
    leaf, sizes = seen.leaf, seen.mean_size
    if not isinstance(leaf.space, Box) or leaf.dtype == np.uint8:
        return
    i, largest = int(sizes.argmax()), max(seen.high.max(), -seen.low.min())
    advice = (
        "Shift and scale each number to about [-1, 1]. PPO and A2C standardise observations themselves; "
        "DQN, DDPG, TD3 and SAC take them as they are."
    )
    if len(leaf.shape) == 3 and (leaf.space.high == 255).all():
        problem = f"{leaf.name('obs')} looks like an image from 0 to 255, but its dtype is {leaf.dtype}."
        advice = "Make the space and the frames uint8: those are scaled for you, and take a byte a pixel."
    elif sizes.flat[i] > _LARGE_OBS:
        problem = f"{seen.name(i)} has a mean size of {sizes.flat[i]:.3g}."
    elif 0 < largest < _SMALL:
        problem = f"No number in {leaf.name('obs')} was ever larger than {largest:.3g}."
    else:
        return
    yield Finding("observation-scale", problem, advice)

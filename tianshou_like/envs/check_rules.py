"""What `check_env` concludes from random play. The limits leave room for Gymnasium's own envs."""

import warnings
from collections import Counter
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box
from gymnasium.utils import env_checker

from tianshou_like.core.tree import Array
from tianshou_like.envs.check_play import Finding, Player, Seen, action_mask, bounds, legal_action

__all__ = ["endings", "gymnasium_complaints", "notes", "observations", "rewards", "seeding"]

_LARGE_OBS, _LARGE_REWARD, _SMALL = 500.0, 1000.0, 1e-3  # Humanoid's largest number averages about 130
_EVIDENCE = 3  # episodes, before a pattern in their lengths counts
_REPEATED_STEPS = 100
_FLAGS = (
    "Set terminated when the task is won or lost, and truncated when time runs out: only a truncated "
    "episode is credited with the return that would have followed."
)
# Gymnasium says these of its own envs too, and policies here scale actions and need no bounds.
_HARMLESS = ("is probably too", "unwrapped version", "symmetric and normalized", "render")


def seeding(player: Player, seed: int) -> Iterator[Finding]:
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


def endings(player: Player, n_step: int) -> Iterator[Finding]:
    """Whether episodes end, and whether terminated and truncated mean what learners take them to."""
    if not player.endings and len(player.rewards) >= n_step and _time_limit(player.env) is None:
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


def observations(player: Player) -> Iterator[Finding]:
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


def rewards(player: Player) -> Iterator[Finding]:
    """Whether rewards are of a size that suits the default settings."""
    largest = max(map(abs, player.rewards))
    if largest > _LARGE_REWARD or 0 < largest < _SMALL:
        yield Finding(
            "reward-scale",
            f"The largest reward has the size {largest:.3g}.",
            f"Multiply rewards by about {10.0 ** -round(np.log10(largest)):g}. The default learning rates "
            "and entropy weights suit rewards near 1.",
        )


def notes(player: Player, n_step: int) -> Iterator[str]:
    """What is no mistake, but may explain slow learning or limits what the check could see."""
    played, ended, limit = len(player.rewards), player.endings, _time_limit(player.env)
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
    space = player.env.action_space
    if isinstance(space, Box) and not space.is_bounded():
        yield "The action space is unbounded, which SAC, TD3 and DDPG refuse."


def gymnasium_complaints(env: gym.Env[Any, Any]) -> Iterator[Finding]:
    """What Gymnasium's own checker warns of, and the first error that it raises."""
    messages = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            env_checker.check_env(_Lawful(env), skip_render_check=True, skip_close_check=True)
        except Exception as error:
            messages.append(str(error) or repr(error))
    for warning in caught:
        _, ours, text = str(warning.message).removesuffix("\x1b[0m").partition("WARN: ")
        if ours and not any(part in text for part in _HARMLESS):
            messages.append(text)
    for message in dict.fromkeys(messages):
        advice = "Follow the API of gymnasium.Env, which wrappers and other libraries rely on."
        yield Finding("gymnasium", f"Gymnasium's checker says: {message}", advice)


class _Lawful(gym.Wrapper[Any, Any, Any, Any]):
    """Gymnasium's checker knows no masks, and takes NumPy's False for a truncation."""

    _mask: list[Array] | None = None

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(**kwargs)
        self._mask = action_mask(self.action_space, obs, info)
        return obs, info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        if self._mask is not None:
            action = legal_action(self.action_space, self._mask, first=True)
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


def _outside(seen: Seen) -> Iterator[Finding]:
    low, high = (np.broadcast_to(bound, seen.leaf.shape) for bound in bounds(seen.leaf))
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


def _time_limit(env: gym.Env[Any, Any]) -> int | None:
    while isinstance(env, gym.Wrapper):
        if isinstance(env, gym.wrappers.TimeLimit):
            return env._max_episode_steps
        env = env.env
    return None

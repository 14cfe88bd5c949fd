"""Recognising PettingZoo's envs without importing it, and refusing those that one policy cannot play."""

import sys
from collections.abc import Iterator
from typing import Any

import gymnasium as gym

from tianshou_like.core.errors import UsageError

__all__ = ["check_parallel", "is_pettingzoo", "parallel_layers", "shared_space"]

_ADVICE = {
    "observation": "supersuit.pad_observations_v0",
    "action": "supersuit.pad_action_space_v0",
}


def is_pettingzoo(env: Any) -> bool:
    """Whether `env` is a built env of many agents, parallel or turn-based."""
    if isinstance(env, type):
        return False
    if isinstance(env, gym.Env) and isinstance(getattr(env, "observation_space", None), gym.Space):
        return False
    return hasattr(type(env), "max_num_agents") or hasattr(env, "possible_agents")


def parallel_layers(env: Any) -> Iterator[Any]:
    """A PettingZoo env and all that it wraps, outermost first."""
    yield env
    own = getattr(env, "__dict__", {})  # a wrapper forwards the attributes that it lacks
    inner = own.get("aec_env", own.get("env"))
    if is_pettingzoo(inner):
        yield from parallel_layers(inner)


def check_parallel(env: Any) -> None:
    """Refuse a PettingZoo env whose agents take turns, or are not known beforehand."""
    name = getattr(env, "metadata", {}).get("name", type(env).__name__)
    conversions = sys.modules.get("pettingzoo.utils.conversions")
    in_disguise = getattr(conversions, "turn_based_aec_to_parallel_wrapper", ())
    if hasattr(env, "agent_iter") or any(isinstance(layer, in_disguise) for layer in parallel_layers(env)):
        raise UsageError(
            f"{name} is turn-based (AEC), but only parallel envs, whose agents act at once, are supported. "
            "Give its module's parallel_env, if there is one, or convert it with "
            "pettingzoo.utils.aec_to_parallel if it changes only once all agents have acted. For a game of "
            "true turns, write a gymnasium.Env that plays the opponents' moves inside its step"
        )
    agents = list(getattr(env, "possible_agents", ()))
    if not agents or len(set(agents)) != len(agents):
        raise UsageError(
            f"{name} must list each agent that can ever take part once in possible_agents, got {agents!r:.80}"
        )


def shared_space(env: Any, kind: str) -> gym.Space[Any]:
    """The "observation" or "action" space that all agents of `env` have."""
    space_of = getattr(env, f"{kind}_space", None)
    if not callable(space_of):
        raise UsageError(f"{kind}_space of a PettingZoo env must be a method that takes an agent")
    first = env.possible_agents[0]
    shared = space_of(first)
    if not isinstance(shared, gym.Space):
        raise UsageError(f"{kind}_space({first!r}) must be a Gymnasium space, got {shared!r:.60}")
    for agent in env.possible_agents:
        if space_of(agent) != shared:
            raise UsageError(
                f"all agents share one policy, so they need equal spaces, but {agent!r} has the {kind} space "
                f"{space_of(agent)}, and {first!r} has {shared}. Pad them to one space with a wrapper such "
                f"as {_ADVICE[kind]}, or play the agents of other kinds inside the env"
            )
    return shared

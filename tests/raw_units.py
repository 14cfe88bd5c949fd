"""The settings under which an algorithm computes what its paper and release 0.1.0 do."""

import tianshou_like as tl
from tianshou_like.core.settings import declared

RAW = {"normalize_obs": False, "normalize_rewards": False}


def raw_units(cls):
    """Those for `cls`: no normalisers, DQN's Huber loss, and Rainbow's fixed atoms."""
    if issubclass(cls, tl.RainbowPolicy):
        return {"normalize_obs": False, "v_min": -10.0, "v_max": 10.0}
    if issubclass(cls, tl.DQNPolicy):
        return RAW | {"huber_delta": 1.0}
    known = declared(cls)
    return RAW if "normalize_rewards" in known and known["normalize_rewards"].default else {}

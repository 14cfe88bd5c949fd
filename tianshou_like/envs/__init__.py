"""Pools of envs: in this process, in workers, or behind another library's vector env."""

from tianshou_like.envs.check import check_env
from tianshou_like.envs.make import make_envs
from tianshou_like.envs.pool import EnvPool

__all__ = ["EnvPool", "check_env", "make_envs"]

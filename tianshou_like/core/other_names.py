"""Stable-Baselines3's names for settings, and ours: one table for the errors and for docs/migrating.md."""

from collections.abc import Collection
from typing import NamedTuple

from tianshou_like.core.errors import UsageError


class OtherName(NamedTuple):
    """One setting of Stable-Baselines3.

    Args:
        theirs: Its name there.
        ours: The setting or settings that take its place; empty if there is none.
        difference: How to convert a value, or what to do; empty if a value carries over as it is.
        only_in: The algorithms in which it has this meaning, where others give it another.
    """

    theirs: str
    ours: str
    difference: str = ""
    only_in: str = ""

    @property
    def advice(self) -> str:
        """What to do in its place."""
        return "; ".join(filter(None, (self.ours and f"use {self.ours}", self.difference)))


_EPSILON = "give Schedule(initial_eps, final_eps, fraction * total_steps)"
_NO_SDE = "leave it out, as there is no such exploration here"

# Of two rows with the same name, the first applies if its setting exists.
NAMES = (
    OtherName("total_timesteps", "total_steps"),
    OtherName("n_envs", "num_envs"),
    OtherName("learning_rate", "lr"),
    OtherName("policy", "", "leave it out, as the networks follow the observation space"),
    OtherName("policy_kwargs", "", "give each of its entries as a setting"),
    OtherName("net_arch", "hidden_sizes", "for dict(pi=, vf=) or dict(pi=, qf=), also critic_hidden_sizes"),
    OtherName("activation_fn", "activation"),
    OtherName("features_extractor_class", "encoder", "the module needs no base class and no features_dim"),
    OtherName("share_features_extractor", "share_encoder"),
    OtherName("optimizer_class", "optimizer", 'give a name: "adam", "adamw", "rmsprop" or "rmsprop_tf"'),
    OtherName("optimizer_kwargs", "betas, weight_decay, optimizer_eps", "give each as a setting"),
    OtherName("callback", "callbacks", "give a list of functions of the trainer, or of tl.Callback objects"),
    OtherName("tensorboard_log", "tensorboard", "give True, and the folder as run_dir"),
    OtherName("log_interval", "log_every", "it counts env steps"),
    OtherName("verbose", "progress", "give True or False"),
    OtherName("progress_bar", "progress"),
    OtherName("use_sde", "", _NO_SDE),
    OtherName("sde_sample_freq", "", _NO_SDE),
    OtherName("n_steps", "n_step", only_in="off-policy"),
    OtherName("n_steps", "step_per_collect", "it counts all envs, so give n_steps * n_envs", "PPO, A2C"),
    OtherName("n_epochs", "repeat"),
    OtherName("vf_coef", "value_weight"),
    OtherName("ent_coef", "entropy_weight", only_in="PPO, A2C"),
    OtherName("ent_coef", "alpha", 'for "auto_0.1" give alpha="auto" and initial_alpha=0.1', "SAC"),
    OtherName("normalize_advantage", "normalize_advantages"),
    OtherName("clip_range_vf", "value_clip", "it uses the larger of the clipped and the plain error"),
    OtherName("log_std_init", "initial_log_std", "it is in units where the actions span [-1, 1]"),
    OtherName("ortho_init", "orthogonal_init"),
    OtherName("rms_prop_eps", "optimizer_eps"),
    OtherName("learning_starts", "start_steps"),
    OtherName("train_freq", "step_per_collect", "it counts all envs, so give train_freq * n_envs"),
    OtherName("gradient_steps", "update_per_step", "give gradient_steps / (train_freq * n_envs); 1 for -1"),
    OtherName("replay_buffer_class", "buffer", "for HerReplayBuffer, give hindsight=True instead"),
    OtherName("optimize_memory_usage", "", "leave it out, as images are stored once anyway"),
    OtherName(
        "target_update_interval", "target_every", "it counts updates, so multiply by update_per_step", "DQN"
    ),
    OtherName("target_update_interval", "", "leave it out, as the targets move at every update", "SAC"),
    OtherName("exploration_fraction", "epsilon", _EPSILON),
    OtherName("exploration_initial_eps", "epsilon", _EPSILON),
    OtherName("exploration_final_eps", "epsilon", _EPSILON),
    OtherName("action_noise", "noise_std", "give the sigma of its Gaussian, or 0 for none"),
    OtherName("policy_delay", "actor_every"),
    OtherName("target_policy_noise", "target_noise"),
)


def other_name(name: str, valid: Collection[str]) -> OtherName | None:
    """The row for `name`, where `valid` are the settings that can be given."""
    rows = (row for row in NAMES if row.theirs == name and name not in valid)
    return next((row for row in rows if not row.ours or row.ours.partition(",")[0] in valid), None)


def refuse_other_names(given: Collection[str], valid: Collection[str]) -> None:
    """Raise one error for all of `given` that are Stable-Baselines3's names, with ours."""
    lines = [f"  {name}: {row.advice}" for name in given if (row := other_name(name, valid))]
    if lines:
        raise UsageError("\n".join(["these settings have the names of Stable-Baselines3:", *lines]))

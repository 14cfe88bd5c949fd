"""A few updates of each algorithm under each of its main options, in a loop of the user's own."""

import tianshou_like as tl
from tests.formats.envs import NOISE, Noise
from tests.formats.records import greedy_actions, numbers, policy_record
from tests.raw_units import raw_units

# Batch norm cancels the bias ahead of it, whose gradient is then rounding alone. Adam would magnify that.
BATCH_NORM = {"norm": "batch", "optimizer_eps": 1e-2}
RMSPROP = {"optimizer": "rmsprop", "optimizer_eps": 1e-3, "lr": 1e-3}
RMSPROP_TF = {"optimizer": "rmsprop_tf", "optimizer_eps": 1e-2, "lr": 3e-2}
CNN = {"optimizer_eps": 1e-3, "lr": 1e-3}
FALLING = tl.Schedule(5e-3, 1e-3, 100)

OPTIONS = {
    tl.DQNPolicy: {
        "plain": {},
        "double": {"double": True, "target_every": 2, "lr": FALLING},
        "dueling": {"dueling": True, "act": "offset", "activation": "tanh"},
        "masks": {"masked": True, "epsilon": 0.5},
        "double-dueling-masks": {"double": True, "dueling": True, "masked": True, "epsilon": 0.3},
        "squared-soft-target": {"huber_delta": None, "tau": 0.3, "epsilon": tl.Schedule(1, 0, 80)},
        "prioritized-n-step": {"prioritized": True, "n_step": 3, "gamma": 0.8, "huber_delta": 0.3},
        "layer-norm": {"norm": "layer", "activation": "gelu", "reward_clip": 0.5},
        "batch-norm": {**BATCH_NORM, "target_every": 2, "double": True},
        "rmsprop": {**RMSPROP, "max_grad_norm": 0.05},
        "rmsprop-tf": {**RMSPROP_TF, "hidden_sizes": ()},
        "nested-frames": {"obs": "nested", "frame_stack": 2, "epsilon": 0.2},
        "cnn": {**CNN, "obs": "large-image", "frame_stack": 2, "epsilon": 0.2, "tau": 0.5},
    },
    tl.DDPGPolicy: {
        "plain": {},
        "ou-noise": {"noise": "ou", "noise_std": tl.Schedule(0.5, 0.1, 100), "noise_theta": 0.3},
        "prioritized-n-step": {"prioritized": True, "n_step": 2, "critic_lr": 1e-2, "tau": 0.3},
        "layer-norm": {"norm": "layer", "activation": "silu", "max_grad_norm": 0.05},
        "batch-norm": {**BATCH_NORM, "tau": 0.3},
        "rmsprop": RMSPROP,
    },
    tl.TD3Policy: {
        "plain": {},
        "smoothing": {"target_noise": 1.5, "target_noise_clip": 1.2, "actor_every": 1, "tau": 0.3},
        "prioritized-n-step": {"prioritized": True, "n_step": 3, "critic_lr": FALLING, "actor_every": 3},
        "ou-noise-frames": {"noise": "ou", "frame_stack": 3, "activation": "tanh"},
        "rms-norm": {"norm": "rms", "activation": "mish", "reward_clip": 0.5},
        "batch-norm": {**BATCH_NORM, "tau": 0.3},
        "rmsprop-tf": {**RMSPROP_TF, "max_grad_norm": 0.5},
    },
    tl.SACPolicy: {
        "plain": {},
        "fixed-alpha": {"alpha": 0.3, "tau": 0.3, "activation": "tanh", "lr": FALLING},
        "target-entropy": {"initial_alpha": 0.1, "target_entropy": 4.0, "critic_lr": 1e-2},
        "prioritized-n-step": {"prioritized": True, "n_step": 3, "gamma": 0.8, "max_grad_norm": 0.05},
        "layer-norm": {"norm": "layer", "activation": "elu"},
        "batch-norm": {**BATCH_NORM, "tau": 0.3},
        "nested": {"obs": "nested", "activation": "leaky_relu", "hidden_sizes": (7, 33, 5)},
        "rmsprop": RMSPROP,
        "rmsprop-tf": RMSPROP_TF,
        "cnn": {**CNN, "obs": "image-and-box"},
        "ensemble": {"n_critics": 4, "actor_q": "mean", "actor_every": 2, "critic_norm": "layer"},
        "adamw-normalized": {"optimizer": "adamw", "weight_decay": 0.5, "normalize_obs": True},
    },
    tl.PPOPolicy: {
        "plain": {},
        "discrete": {"act": "offset", "entropy_weight": tl.Schedule(0.2, 0, 100), "lr": FALLING},
        "masks": {"act": "discrete", "masked": True, "entropy_weight": 0.1},
        "multi-discrete": {"act": "multi-discrete", "entropy_weight": 0.1, "obs": "nested"},
        "multi-binary": {"act": "multi-binary", "activation": "relu", "reward_clip": 0.5},
        "clips": {"clip_range": tl.Schedule(0.03, 0.01, 100), "value_clip": 0.01, "initial_log_std": 0.3},
        "target-kl": {"target_kl": 2e-4, "entropy_weight": 0.1},
        "unnormalized": {
            **dict.fromkeys(("normalize_advantages", "normalize_obs", "normalize_returns"), False),
            "recompute_advantages": False,
            "max_grad_norm": None,
        },
        "critic": {
            "orthogonal_init": False,
            "critic_hidden_sizes": (9,),
            "value_weight": 2,
            "gae_lambda": 0.5,
        },
        "layer-norm": {"norm": "layer", "activation": "elu", "frame_stack": 2},
        "rmsprop": RMSPROP,
        "lstm": {"recurrent": "lstm", "recurrent_size": 4},
        "gru": {"recurrent": "gru", "recurrent_size": 4, "seq_len": 3, "act": "discrete", "masked": True},
        "cnn": {**CNN, "obs": "image", "frame_stack": 2, "act": "discrete"},
        "cnn-lstm": {**CNN, "obs": "image-and-box", "recurrent": "lstm", "recurrent_size": 4},
    },
    tl.A2CPolicy: {
        "plain": {},
        "masks": {"act": "discrete", "masked": True, "entropy_weight": 0.1, "normalize_advantages": True},
        "multi-discrete": {"act": "multi-discrete", "optimizer": "adam", "norm": "layer"},
        "rmsprop-tf": {**RMSPROP_TF, "gae_lambda": 1.0},
        "gru": {"recurrent": "gru", "recurrent_size": 4},
    },
    tl.TRPOPolicy: {
        "plain": {},
        "masks": {"act": "discrete", "masked": True, "entropy_weight": 0.1, "max_kl": 0.003},
        "multi-discrete": {"act": "multi-discrete", "cg_steps": 4, "cg_subsample": 2, "cg_damping": 0.3},
    },
    tl.QRDQNPolicy: {
        "plain": {"n_quantiles": 5},
        "double-masks": {"n_quantiles": 4, "double": True, "masked": True, "epsilon": 0.3, "tau": 0.3},
        "prioritized-n-step": {"prioritized": True, "n_step": 3, "target_every": 2, "lr": FALLING},
    },
    tl.RainbowPolicy: {
        "plain": {"prioritized": True, "target_every": 2},
        "masks": {"masked": True, "n_atoms": 7, "v_min": -2, "v_max": 3, "noisy_sigma": 0.2},
        "c51": {"dueling": False, "noisy": False, "double": False, "n_step": 1, "epsilon": 0.3, "tau": 0.3},
    },
    tl.DiscreteSACPolicy: {
        "plain": {},
        "masks": {"masked": True, "target_entropy_ratio": 0.5, "initial_alpha": 0.2, "tau": 0.3},
        "fixed-alpha": {"alpha": 0.3, "prioritized": True, "n_step": 2, "target_every": 2, "act": "offset"},
    },
    tl.TQCPolicy: {
        "plain": {},
        "three-critics": {"n_critics": 3, "n_quantiles": 5, "n_dropped": 1, "critic_hidden_sizes": (9,)},
        "prioritized-n-step": {"prioritized": True, "n_step": 3, "alpha": 0.3, "tau": 0.3},
    },
    tl.CrossQPolicy: {
        "plain": {"optimizer_eps": 1e-2},
        "renorm": {"optimizer_eps": 1e-2, "renorm_warmup": 2, "renorm_momentum": 0.3, "actor_every": 1},
        "prioritized-n-step": {"optimizer_eps": 1e-2, "prioritized": True, "n_step": 2, "alpha": 0.3},
    },
    tl.TD7Policy: {
        "plain": {"embedding_size": 4, "target_every": 2, "prioritized": True},
        "no-checkpoints": {"embedding_size": 5, "checkpoints": False, "target_every": 3, "actor_every": 1},
        "cloning": {"embedding_size": 4, "bc_weight": 0.1, "n_step": 2, "checkpoints": False},
    },
    tl.BCPolicy: {
        "plain": {},
        "masks": {"act": "discrete", "masked": True},
        "multi-discrete": {"act": "multi-discrete", "obs": "nested", "normalize_obs": False},
    },
    tl.TD3BCPolicy: {
        "plain": {},
        "weighted": {"q_weight": tl.Schedule(0.5, 5, 100), "actor_every": 1, "tau": 0.3, "prioritized": True},
    },
    tl.IQLPolicy: {
        "plain": {},
        "weighted": {"expectile": 0.9, "inverse_temperature": 10, "max_weight": 1.5, "critic_lr": 1e-2},
        "prioritized-n-step": {"prioritized": True, "n_step": 3, "tau": 0.3, "normalize_obs": False},
    },
    tl.CQLPolicy: {
        "plain": {},
        "fixed-alpha": {"alpha": 0.3, "n_action_samples": 3, "conservative_weight": 0.5, "tau": 0.3},
        "masks": {"act": "discrete", "masked": True, "epsilon": 0.3, "prioritized": True},
    },
}
DISCRETE_ONLY = (tl.DQNPolicy, tl.QRDQNPolicy, tl.RainbowPolicy, tl.DiscreteSACPolicy)
CASES = {
    f"{cls.__name__.removesuffix('Policy').lower()}-{name}": (cls, options)
    for cls, cases in OPTIONS.items()
    for name, options in cases.items()
}


def play(cls, options, backend):
    """Collect and update by turns, and return the record of what happened."""
    settings = {
        "hidden_sizes": (6, 5),
        "lr": 3e-3,
        "seed": 3,
        "backend": backend,
        **raw_units(cls),
        **options,
    }
    act = "discrete" if issubclass(cls, DISCRETE_ONLY) else "box"
    env_kwargs = {"act": settings.pop("act", act)}
    env_kwargs |= {name: settings.pop(name) for name in ("obs", "masked") if name in settings}
    prioritized = settings.pop("prioritized", False)
    record = {"actions": [], "metrics": [], "priorities": [], "updates": []}
    with tl.make_envs(NOISE, 3, seed=1, env_kwargs=env_kwargs) as envs:
        policy = cls(envs.observation_space, envs.action_space, **settings)
        buffer = tl.CachedReplayBuffer(99, 3, seed=2, prioritized=prioritized, frame_stack=policy.frame_stack)
        collector = tl.Collector(policy, envs, buffer, seed=4)
        for env_steps in (0, 24, 48):
            policy.set_clock(env_steps)
            collector.collect(n_step=24)
            policy.set_clock(env_steps)  # the releases updated at the clock that the collect began with
            record["actions"] += numbers(buffer.transitions().act[::3])
            for update in _learn(policy, buffer):
                record["metrics"].append({name: float(value) for name, value in update.metrics.items()})
                record["priorities"] += [] if update.priorities is None else numbers(update.priorities[:4])
                record["updates"].append(update.updates)
        record["greedy_actions"] = greedy_actions(policy, Noise(**env_kwargs), 4)
    return record | policy_record(policy)


def _learn(policy, buffer):
    if policy.on_policy:
        minibatches = (
            {"batch_size": 10, "repeat": 2} if isinstance(policy, tl.PPOPolicy | tl.TRPOPolicy) else {}
        )
        yield policy.update(buffer.transitions(), **minibatches)
        buffer.clear()
        return
    for _ in range(2):
        batch = buffer.sample(16, n_step=policy.n_step, gamma=policy.gamma, reward_clip=policy.reward_clip)
        update = policy.update(batch)
        if buffer.prioritized:
            buffer.update_priorities(batch, update.priorities)
        yield update

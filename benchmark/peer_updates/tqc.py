"""TQC beside sb3-contrib's: the critics, their targets, the actor and the temperature."""

import gymnasium as gym
from sb3_contrib import TQC
from soft_agreement import ENV, EPS, EXACT_SLOPE, LR, ROWS, difference, paired, paired_actors

import tianshou_like as tl
from peer_updates import RAW, Agreement


def compare() -> list[Agreement]:
    """The peer's defaults, and the paper's five critics."""
    cases = {"tqc": (2, 2), "tqc, n_critics=5, n_dropped=5": (5, 5)}
    return [Agreement(name, "sb3-contrib", _difference(*sizes), EXACT_SLOPE) for name, sizes in cases.items()]


def _difference(n_critics: int, n_dropped: int) -> float:
    env = gym.make(ENV)
    settings = {"n_critics": n_critics, "n_dropped": n_dropped, "lr": LR, "optimizer_eps": EPS, **RAW}
    ours, other = (tl.TQCPolicy(env.observation_space, env.action_space, seed=s, **settings) for s in (0, 1))
    peer = TQC(
        "MlpPolicy",
        env,
        learning_rate=LR,
        buffer_size=ROWS,
        top_quantiles_to_drop_per_net=n_dropped,
        policy_kwargs={"n_critics": n_critics},
        device="cpu",
    )
    pairs = paired_actors(ours.actor, peer.actor)
    for critic, theirs in zip(ours.critics.networks(), peer.critic.q_networks, strict=True):
        pairs += paired(critic, theirs)
    targets = ours.critics.networks(target=True), peer.critic_target.q_networks, other.critics.networks()
    for target, theirs, unrelated in zip(*targets, strict=True):
        target.load_state_dict(unrelated.state_dict())  # so that a critic cannot pass for its target
        pairs += paired(target, theirs)
    return difference(ours, peer, pairs, next_action_first=False)

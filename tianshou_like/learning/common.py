"""Declarations of the settings that several algorithms have."""

from tianshou_like.learning.settings import setting


class CommonSettings:
    """Declarations to use in a policy's class, as in `tau: float = CommonSettings.tau.changed(default=1.0)`.

    Attributes:
        hidden_sizes: With the widths that `tune` tries for an algorithm that learns from replay.
        n_step: The rewards in a target.
        tau: The step of Polyak averaging.
        actor: A deterministic actor's module.
        critic: The module of a critic Q(s, a).
        twin: That of a second one.
        noise: The kind of noise of `noisy_action`.
        noise_std: Its size.
        noise_theta: Its decay.
        target_noise: The noise that smooths a target's action.
        target_noise_clip: Its limit.
    """

    hidden_sizes = setting(None, search=[[64, 64], [128, 128], [256, 256]])
    n_step = setting(1, "How many rewards a target sums before it bootstraps.", at_least=1, search=[1, 3, 5])
    tau = setting(0.005, "How far a target network moves towards its network each time.", above=0, at_most=1)
    actor = setting(
        None, "A module from observations to one unsquashed number an action dimension; None for an MLP."
    )
    critic = setting(None, "A module from observations and actions in [-1, 1] to one value; None for an MLP.")
    twin = setting(None, "Its separately built twin.")
    noise = setting(
        "gaussian",
        '"gaussian", or "ou" for Ornstein-Uhlenbeck noise, which each env carries through its episode.',
        choices=("gaussian", "ou"),
        fixed=True,
    )
    noise_std = setting(
        0.1,
        'The standard deviation of the noise (for "ou", once settled), where the action range is [-1, 1].',
        at_least=0,
        search={"low": 0.05, "high": 0.5, "log": True},
    )
    noise_theta = setting(0.15, 'The share by which "ou" noise decays at each step.', above=0, at_most=1)
    target_noise = setting(0.2, "The standard deviation of the noise on the target's action.", at_least=0)
    target_noise_clip = setting(0.5, "The largest size of that noise.", at_least=0)

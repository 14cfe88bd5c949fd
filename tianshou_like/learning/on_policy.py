"""What the on-policy algorithms share: a stochastic actor, and a critic of the state's value."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor, nn

from tianshou_like.compiler import compiled
from tianshou_like.core.acting import Action, Column
from tianshou_like.core.errors import UsageError
from tianshou_like.core.schedule import Schedule
from tianshou_like.core.seeding import derive_seed
from tianshou_like.core.state import State
from tianshou_like.core.tree import Array, Tree
from tianshou_like.learning.actions import BoxActions, Choices, action_codec
from tianshou_like.learning.agent import legal_actions
from tianshou_like.learning.base import Policy, warn_of_memory
from tianshou_like.learning.body import Body, Memory
from tianshou_like.learning.codecs import Features
from tianshou_like.learning.networks import network_inputs
from tianshou_like.learning.sampling import (
    ChoiceSampler,
    box_distribution,
    choice_distribution,
    sample_gaussian,
)
from tianshou_like.learning.settings import setting
from tianshou_like.nets.cnn import CNN
from tianshou_like.nets.distributions import categorical, gaussian
from tianshou_like.nets.modules import acting
from tianshou_like.nets.normalize import ReturnMoments, RunningMoments
from tianshou_like.nets.recurrent import Recurrent


class OnPolicy(Policy):
    """The base of on-policy actor-critic algorithms, whose `update` goes over a `Rollout`.

    Args:
        observation_space: That of one env.
        action_space: That of one env.
    """

    actor: nn.Module = setting(
        None,
        "A module from observations to a mean for each dimension of a Box (where the range is [-1, 1]), or "
        "to a logit for each value of each choice (two a bit for MultiBinary); None for an MLP.",
    )
    critic: nn.Module = setting(
        None, "A module from observations to one value, which may share layers with `actor`."
    )
    hidden_sizes: Sequence[int] = setting(None, search=[[64, 64], [128, 128]])
    critic_hidden_sizes: Sequence[int] | None = setting(
        None, "The default critic's layers; None for `hidden_sizes`.", fixed=True
    )
    recurrent: str | None = setting(
        None,
        '"lstm" or "gru" gives actor and critic a core each, ahead of their MLPs.',
        choices=("lstm", "gru"),
        fixed=True,
    )
    recurrent_size: int = setting(64, "The units of each core.", at_least=1, fixed=True)
    seq_len: int | None = setting(
        None,
        "The most steps that a gradient goes back through; None for whole episodes within a rollout. The "
        "state itself is carried through the whole episode either way.",
        at_least=1,
    )
    gae_lambda: float = setting(
        0.95,
        "From 0 (one-step advantages) to 1 (Monte Carlo).",
        at_least=0,
        at_most=1,
        search=[0.8, 0.9, 0.95, 0.98],
    )
    value_weight: float = setting(0.5, "The weight of the critic's mean squared error.", at_least=0)
    entropy_weight: float | Schedule = setting(
        0.0, "The weight of the entropy bonus.", at_least=0, search={"low": 1e-5, "high": 0.05, "log": True}
    )
    normalize_advantages: bool = setting(False, "Standardise the advantages within each minibatch.")
    normalize_obs: bool = setting(True, fixed=False, yields=False)
    normalize_returns: bool = setting(
        True, "Let the critic learn in units of the spread of discounted reward sums so far.", must_match=True
    )
    orthogonal_init: bool = setting(
        True,
        "Start the default networks orthogonal, with the actor's last layer scaled by 0.01.",
        fixed=True,
        hidden=True,
    )
    initial_log_std: float = setting(
        -0.5, "Where the log standard deviation of Box actions starts.", fixed=True, hidden=True
    )
    activation = setting("tanh")
    max_grad_norm = setting(0.5)

    on_policy = True
    _sampler: ChoiceSampler

    def __init__(self, observation_space: Space[Any], action_space: Space[Any], **settings: Any) -> None:
        super().__init__(observation_space, action_space, **settings)
        self._apply_setting("seq_len", getattr(self, "seq_len", None))  # a subclass may withdraw it
        if not self.normalize_obs:  # it is in every file, and may be switched on
            self.obs_moments = RunningMoments(self.codec.continuous)
        self.return_moments = ReturnMoments()
        self.actions = action_codec(action_space)
        self.extra_columns = {"sample": Column((self.actions.size,)), "log_prob": Column()}
        if isinstance(self.actions, BoxActions):
            self.log_std = nn.Parameter(torch.full((self.actions.size,), self._initial_log_std))
        self.__build_networks(settings.get("actor"), settings.get("critic"))
        self.__set_helpers(self._backend)
        spread = ["log_std"] if isinstance(self.actions, BoxActions) else []
        self.add_optimizer("actor-critic", "body", "actor", "critic", *spread)

    def __build_networks(self, actor: Any, critic: Any) -> None:
        """The actor and the critic: whole networks, or MLPs on a body if they share a part or remember."""
        n_output = self.actions.size if isinstance(self.actions, BoxActions) else int(self.actions.bounds[-1])
        critic_sizes = self.hidden_sizes if self.critic_hidden_sizes is None else self.critic_hidden_sizes
        actor_gain, critic_gain = (0.01, 1.0) if self._orthogonal_init else (None, None)
        for_actor: dict[str, Any] = {"orthogonal_gain": actor_gain}
        for_critic: dict[str, Any] = {"orthogonal_gain": critic_gain, "hidden_sizes": critic_sizes}
        are_default = actor is None and critic is None
        if self.recurrent and not are_default:
            raise UsageError(
                "recurrent builds its own networks, so it takes no custom actor or critic; give an encoder"
            )
        shares = self._share_encoder_setting
        shares_cnn = bool(self.codec.images) and self._encoder_setting is None and shares is None
        if not (self.recurrent or (are_default and (shares_cnn or shares))):
            self.body: Body | None = None
            self.actor = self.network("actor", actor, n_output, **for_actor)
            self.critic = self.network("critic", critic, 1, **for_critic)
            return
        body = self.body = self.__build_body(shares_cnn)
        actor_seed, critic_seed = (derive_seed(self.seed, "weights", name) for name in ("actor", "critic"))
        self.actor = self._mlp(body.out_size, n_output, seed=actor_seed, **for_actor)
        self.critic = self._mlp(body.out_size, 1, seed=critic_seed, **for_critic)
        # Acting runs the body anyway, so the value comes almost free, and saves a pass over the rollout.
        self.extra_columns = {**self.extra_columns, "value": Column(), **body.columns}
        self.state_columns = body.columns

    def __build_body(self, shares_cnn: bool) -> Body:
        seed = derive_seed(self.seed, "weights", "body")
        encoders: list[nn.Module] = []
        width = self.codec.encoded_size
        if shares_cnn:
            encoders.append(
                CNN(self.codec.images, orthogonal=self._orthogonal_init, seed=derive_seed(seed, "cnn"))
            )
        elif self._encoder_setting is not None or self.codec.images:
            for name in ("actor",) if self._share_encoder_setting else ("actor", "critic"):
                encoder, width = self._new_encoder(name, self._orthogonal_init)
                encoders.append(encoder)
        size = self.recurrent_size if self.recurrent else 0
        return Body(encoders, width, self.recurrent, size, seed=seed)

    def __set_helpers(self, backend: str) -> None:
        """The sampler and the cores use kernels even where the networks cannot, unless torch is asked for."""
        if isinstance(self.actions, Choices):  # outside the tree of modules, as it is no network
            vars(self)["_sampler"] = ChoiceSampler(self.actions.counts.tolist(), replays=backend != "torch")
        for core in self.modules():
            if isinstance(core, Recurrent):
                core.compiled = backend != "torch"

    def _normalizes(self) -> bool:
        return self.normalize_obs

    def _apply_setting(self, name: str, value: Any) -> None:
        if name == "seq_len" and value is not None and self.recurrent is None:
            raise UsageError("seq_len needs recurrent='lstm' or 'gru'")
        super()._apply_setting(name, value)
        if name == "backend":
            self.__set_helpers(value)

    def act(
        self,
        obs: Tree,
        *,
        state: dict[str, Array] | None = None,
        mask: Array | None = None,
        rng: np.random.Generator | None = None,
    ) -> Action:
        """The most likely action; with `rng`, a sample, kept with its log-probability in the extras."""
        actions, features = self.actions, self.features(obs)
        mask = actions.check_mask(mask, len(features))
        if rng is not None and isinstance(actions, BoxActions) and self.__is_actor_alone():
            noise = rng.standard_normal((len(features), actions.size), np.float32)
            sample, log_prob = self.__explore_box(network_inputs(self, features), noise)
            return Action(actions.to_env(sample), None, {"sample": sample, "log_prob": log_prob})
        out, state, extras = self.__outputs(features, state, rng is not None)
        if rng is None:
            if isinstance(actions, Choices):
                spans = np.split(
                    out if mask is None else np.where(mask, out, -np.inf), actions.bounds[1:-1], 1
                )
                out = np.stack([span.argmax(1) for span in spans], 1)
            return Action(actions.to_env(out), state)
        if isinstance(actions, Choices):
            sample, log_prob = self._sampler.sample(
                out, mask, rng.random((len(out), actions.size), np.float32)
            )
        else:
            sample, log_prob = sample_gaussian(out, self.log_std.numpy(force=True), rng)
        return Action(actions.to_env(sample), state, {"sample": sample, "log_prob": log_prob, **extras})

    def __is_actor_alone(self) -> bool:
        """Whether exploring can be one replay. After a simulator's step, each further call runs from cold."""
        is_usual = type(self).infer is Policy.infer and "infer" not in vars(self)
        return is_usual and self.executor._obstacle is None and "value" not in self.extra_columns

    @compiled(numpy=True, per_row=True)
    def __explore_box(self, obs: Tree, noise: Tensor) -> Any:
        with acting(self.actor):
            mean = self.actor(obs).reshape(noise.shape)
        sample = mean + self.log_std.exp() * noise
        return sample, gaussian(mean, self.log_std, sample)[0]

    def __outputs(
        self, features: Features, state: Any, with_extras: bool
    ) -> tuple[Array, Any, dict[str, Array]]:
        """The actor's outputs, the next state, and the extras that learning needs."""
        if (body := self.body) is None:
            return self.infer("actor", features), None, {}
        memory = body.memory(state, np.ones(len(features), bool))
        out, value, state = self.__through_body(
            network_inputs(self, features, keep_bytes=True), memory, with_extras
        )
        if not with_extras:
            return out, state, {}
        return out, state, {name: getattr(memory, name) for name in body.columns} | {"value": value[:, 0]}

    @compiled(numpy=True, per_row=True)
    def __through_body(self, obs: Tree, memory: Memory | None, with_value: bool) -> Any:
        assert self.body is not None
        with acting(self):
            for_actor, for_critic, state = self.body(obs, memory)
            value = self.critic(for_critic).float() if with_value else None
            return self.actor(for_actor).float(), value, state

    def greedy(self, obs: Tree) -> Tensor:
        """The actor's outputs. With a body, `obs` is what that gives the actor."""
        return self.actor(obs)

    def log_prob_and_entropy(self, obs: Tree, sample: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        """Each row's log-probability of `sample` under the present actor, and the mean entropy.

        Args:
            obs: What `actor` takes: the observations, or the outputs of the shared CNN or of its core.
            sample: The actions as they were drawn.
            mask: Which actions were legal, or None.
        """
        out = self.actor(obs).reshape(len(sample), -1)
        if isinstance(self.actions, BoxActions):
            return gaussian(out, self.log_std, sample)
        return categorical(out, self.actions.counts.tolist(), sample, mask)

    def policy_loss(self, log_prob: Tensor, old_log_prob: Tensor, advantage: Tensor) -> Tensor:
        """The actor's loss on a minibatch.

        Args:
            log_prob: Of each row's action, under the present actor.
            old_log_prob: The same when the action was drawn.
            advantage: Each row's, normalised if that is on.
        """
        raise NotImplementedError

    def value_loss(self, value: Tensor, old_value: Tensor, target: Tensor) -> Tensor:
        """The critic's loss on a minibatch.

        Args:
            value: The critic's present output for each row.
            old_value: Its output when the advantages were computed.
            target: What it should be.
        """
        return nn.functional.mse_loss(value, target)

    def predict_value(self, obs: Tree) -> Array:
        """The critic's V(s) for a batch of raw observations, in units of the rewards learned from."""
        if self.recurrent:
            warn_of_memory("predict_value")
        features = self.features(obs)
        if self.body is None:
            value = self.infer("critic", features)[:, 0]
        else:
            value = self.__outputs(features, None, with_extras=True)[2]["value"]
        return value * np.float32(self.return_moments.std[0] if self.normalize_returns else 1)

    def predict_distribution(
        self, obs: Tree, *, mask: Array | None = None
    ) -> torch.distributions.Distribution:
        """The actor's distribution over the env's actions. Acting clips a sample outside a Box."""
        if self.recurrent:
            warn_of_memory("predict_distribution")
        out = torch.from_numpy(self.__outputs(self.features(obs), None, False)[0])
        if isinstance(self.actions, BoxActions):
            self.actions.check_mask(mask, len(out))
            return box_distribution(self.actions, out, self.log_std.detach().to(out), squashed=False)
        legal = legal_actions(self.actions, obs, mask)
        return choice_distribution(self.actions, out, None if legal is None else torch.from_numpy(legal))

    def get_state(self) -> State:
        """As for any policy, and each env's discounted sum of rewards."""
        return super().get_state() | {"reward_sums": self.return_moments.sums.copy()}

    def set_state(self, state: State) -> None:
        """Take over `state`, a result of `get_state`."""
        sums = np.array(state["reward_sums"], np.float64).reshape(-1)
        super().set_state(state)
        self.return_moments.sums = sums

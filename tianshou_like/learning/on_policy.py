"""What the on-policy algorithms share: a stochastic actor, and a critic of the state's value."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor, nn

from tianshou_like.compiler import compiled
from tianshou_like.core.acting import Action, Column
from tianshou_like.core.errors import UsageError
from tianshou_like.core.hdf5 import State
from tianshou_like.core.schedule import Schedule
from tianshou_like.core.seeding import derive_seed
from tianshou_like.core.settings import setting
from tianshou_like.core.spaces import Array, Tree, tree_leaves
from tianshou_like.learning.actions import legal_actions
from tianshou_like.learning.heads import TanhOfMeans, action_distribution, action_head, head_noise
from tianshou_like.learning.policy import Policy, needs_history, network_inputs
from tianshou_like.learning.settings import refuse_unused
from tianshou_like.nets.cnn import CNN
from tianshou_like.nets.modules import acting, at_rest, differentiable_cores, dropout_on
from tianshou_like.nets.normalize import ReturnMoments
from tianshou_like.nets.recurrent import Recurrent, sequence_grid, sequence_starts

STATES = ("actor_state", "critic_state")


class Memory(NamedTuple):
    """Which rows begin a sequence, and the actor's and the critic's state before each row.

    They are arrays, which a compiled method receives as tensors. `grid` is their `sequence_grid`, if known.
    """

    first: Any
    actor_state: Any
    critic_state: Any
    grid: tuple[int, int] | None = None

    def take(self, rows: Array | slice) -> "Memory":
        """The memory of some rows, which must be whole sequences."""
        first = self.first[rows]
        return Memory(first, self.actor_state[rows], self.critic_state[rows], sequence_grid(first))


class Body(nn.Module):
    """What lies ahead of the MLPs of the actor and the critic: any encoders, and a recurrent core each.

    Args:
        encoders: None at all, one that both share, or the actor's and the critic's.
        cores: The actor's recurrent core and the critic's, or none.
    """

    def __init__(self, encoders: Sequence[nn.Module], cores: Sequence[Recurrent]) -> None:
        super().__init__()
        first = encoders[0] if encoders else None
        self.cnn = first if isinstance(first, CNN) else None  # the name that its weights are saved under
        self.encoder = None if isinstance(first, CNN) else first
        self.critic_encoder = encoders[1] if len(encoders) > 1 else None
        self.columns = {}
        if cores:
            self.actor_core, self.critic_core = cores
            self.columns = dict.fromkeys(STATES, Column((self.actor_core.state_size,)))

    def encode(self, obs: Tree, *, for_critic: bool = False) -> Tensor:
        """One flat row for each observation."""
        encoders = (self.critic_encoder if for_critic else None, self.cnn, self.encoder)
        if (encoder := next((one for one in encoders if one is not None), None)) is not None:
            return encoder(obs).flatten(1)
        if type(obs) is Tensor and obs.ndim == 2:
            return obs
        return torch.cat([leaf.flatten(1) for leaf in tree_leaves(obs)], 1)

    def forward(self, obs: Tree, memory: Memory | None) -> tuple[Tensor, Tensor, dict[str, Tensor] | None]:
        """The actor's inputs, the critic's, and the next states if each row is a sequence of its own."""
        for_actor = self.encode(obs)
        for_critic = for_actor if self.critic_encoder is None else self.encode(obs, for_critic=True)
        if memory is None:
            return for_actor, for_critic, None
        for_actor, actor_state = self.actor_core(for_actor, memory.first, memory.actor_state, memory.grid)
        for_critic, critic_state = self.critic_core(
            for_critic, memory.first, memory.critic_state, memory.grid
        )
        states = None if actor_state is None else dict(zip(STATES, (actor_state, critic_state)))
        return for_actor, for_critic, states

    def memory(self, states: Mapping[str, Array] | None, first: Array) -> Memory | None:
        """The checked states of the rows of `first`, or zeros for None. None if there are no cores."""
        if not self.columns:
            return None
        shape = (len(first), *self.columns[STATES[0]].shape)
        found = [np.zeros(shape, np.float32) if states is None else states.get(name) for name in STATES]
        for name, state in zip(STATES, found):
            if not isinstance(state, np.ndarray | Tensor) or state.shape != shape:
                raise UsageError(f"{name} must be an array of shape {shape}, got {state!r:.60}")
        return Memory(first, found[0], found[1], sequence_grid(first))

    def critic_inputs(self, x: Tensor, x_next: Tensor, last: Array, state: Array) -> Tensor:
        """The critic's core on the rows of `x` and then of `x_next`, which follow the `last` rows in time.

        So a time limit bootstraps from the memory of the episode that it ended.
        """
        ends = np.flatnonzero(last)
        order = np.insert(np.arange(len(x)), ends + 1, len(x) + np.arange(len(ends)))
        first = sequence_starts(order >= len(x), None)
        states = torch.from_numpy(state.take(order, 0, mode="clip"))
        out, _ = self.critic_core(torch.cat([x, x_next])[order], torch.from_numpy(first), states)
        return out[np.argsort(order)]


class OnPolicy(Policy):
    """The base of on-policy actor-critic algorithms, whose `update` goes over a `Rollout`."""

    actor: nn.Module = setting(
        None,
        "A module from observations to a mean for each dimension of a Box (where the range is [-1, 1]), and "
        "then a logit for each value of each choice (two a bit for MultiBinary); None for an MLP.",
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
    normalize_obs: bool = setting(True, fixed=False)
    normalize_returns: bool = setting(
        True, "Let the critic learn in units of the spread of discounted reward sums so far.", must_match=True
    )
    orthogonal_init: bool = setting(
        True,
        "Start the default networks orthogonal, with the actor's last layer scaled by 0.01.",
        fixed=True,
    )
    initial_log_std: float = setting(
        -0.5, "Where the log standard deviation of Box actions starts.", fixed=True
    )
    squash_mean: bool = setting(
        False,
        "Pass the mean of a Box action through tanh, as the actors of BC and the replay algorithms do.",
        fixed=True,
        must_match=True,
    )
    activation = setting("tanh")
    max_grad_norm = setting(0.5)

    on_policy = True

    def __init__(self, observation_space: Space[Any], action_space: Space[Any], **settings: Any) -> None:
        super().__init__(observation_space, action_space, **settings)
        self._apply_setting("seq_len", self.seq_len)
        self.return_moments = ReturnMoments()
        self.extra_columns = {"sample": Column((self.actions.size,)), "log_prob": Column()}
        box = self.actions.box
        self.log_std: Any = box and nn.Parameter(torch.full((box.size,), self.initial_log_std))
        self._build_networks(self.given_networks["actor"], self.given_networks["critic"])
        if not box:
            refuse_unused(self, ["squash_mean"], "the actions are no Box")
        elif self.squash_mean:
            squash = TanhOfMeans(self.actions) if self.actions.choices else nn.Tanh()
            self.actor = nn.Sequential(self._modules.pop("actor"), squash)  # type: ignore[arg-type]
        self._apply_setting("backend", self.executor.backend)
        spread = ["log_std"] if box else []
        self.add_optimizer("actor-critic", "body", "actor", "critic", *spread)

    def _build_networks(self, actor: Any, critic: Any) -> None:
        """The actor and the critic: whole networks, or MLPs on a body that is shared or recurrent."""
        critic_sizes = self.hidden_sizes if self.critic_hidden_sizes is None else self.critic_hidden_sizes
        actor_gain, critic_gain = (0.01, 1.0) if self.orthogonal_init else (None, None)
        for_actor: dict[str, Any] = {"orthogonal_gain": actor_gain}
        for_critic: dict[str, Any] = {"orthogonal_gain": critic_gain, "hidden_sizes": critic_sizes}
        are_default = actor is None and critic is None
        if self.recurrent and not are_default:
            raise UsageError(
                "recurrent builds its own networks, so it takes no custom actor or critic; give an encoder"
            )
        shares_cnn = bool(self.codec.images) and self.encoder is None and self.share_encoder is None
        shares_cnn = shares_cnn and not (self.actor_keys or self.critic_keys)
        if not (self.recurrent or (are_default and (shares_cnn or self.share_encoder))):
            self.body: Body | None = None
            self.actor = self.network("actor", actor, self.actions.n_output, **for_actor)
            self.critic = self.network("critic", critic, 1, **for_critic)
            return
        body, (actor_width, critic_width) = self._build_body(shares_cnn)
        self.body = body
        self.actor = self._builder.mlp("actor", actor_width, self.actions.n_output, **for_actor)
        self.critic = self._builder.mlp("critic", critic_width, 1, **for_critic)
        # Acting runs the body anyway, so the value comes almost free, and saves a pass over the rollout.
        self.extra_columns = {**self.extra_columns, "value": Column(), **body.columns}
        self.state_columns = body.columns

    def _build_body(self, shares_cnn: bool) -> tuple[Body, list[int]]:
        """The body, and the widths of what it gives the actor and the critic."""
        builder, seed = self._builder, self._builder.seed_of("body")
        encoders: list[nn.Module] = []
        widths = [self.codec.encoded_size] * 2
        if shares_cnn:
            encoders.append(builder.cnn("actor", derive_seed(seed, "cnn"), self.orthogonal_init))
        elif self.encoder is not None or self.codec.images or self.actor_keys or self.critic_keys:
            names = ("actor",) if self.share_encoder else ("actor", "critic")
            built = [builder.encoder(name, self.orthogonal_init) for name in names]
            encoders = [builder.on_keys(name, encoder) for name, (encoder, _) in zip(names, built)]
            widths = [built[0][1], built[-1][1]]
        if not self.recurrent:
            return Body(encoders, ()), widths
        size, seeds = self.recurrent_size, (derive_seed(seed, name) for name in STATES)
        cores = [builder.recurrent(self.recurrent, width, size, one) for width, one in zip(widths, seeds)]
        return Body(encoders, cores), [size, size]

    def _apply_setting(self, name: str, value: Any) -> None:
        if name == "seq_len" and value is not None and self.recurrent is None:
            raise UsageError("seq_len needs recurrent='lstm' or 'gru'")
        super()._apply_setting(name, value)
        if name == "backend":  # the cores have kernels of their own, which serve unless torch is asked for
            for core in self.modules():
                if isinstance(core, Recurrent):
                    core.compiled = value != "torch"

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
        rows = len(features)
        mask = actions.check_mask(mask, rows)
        noise = None if rng is None else head_noise(actions, rng, rows)
        memory = self.body.memory(state, np.ones(rows, bool)) if self.recurrent and self.body else None
        act, state, extras = self._choose(network_inputs(self, features), memory, mask, noise)
        if extras and memory:
            extras |= {name: getattr(memory, name) for name in STATES}
        return Action(actions.cast(act), state, extras)

    @compiled(numpy=True, per_row=True, keep_on_device=True)
    def _choose(self, obs: Tree, memory: Memory | None, mask: Tensor | None, noise: Tensor | None) -> Any:
        """The actions, the next state, and with `noise` to sample by, the extras that learning needs."""
        with acting(self):
            for_actor, for_critic, state = (obs, obs, None) if self.body is None else self.body(obs, memory)
            out = self.actor(for_actor)
            if noise is None:
                return self.actions.decode(out, mask), state, None
            sample, log_prob = action_head(self.actions, out, self.log_std, mask).sample(noise)
            extras = {"sample": sample.float(), "log_prob": log_prob.float()}
            if self.body is not None:
                extras["value"] = self.critic(for_critic)[:, 0].float()
            return self.actions.decode_sample(sample), state, extras

    def _outputs(self, name: str, obs: Tree) -> Array:
        """Those of the "actor" or the "critic" for raw observations."""
        features = self.features(obs)
        if self.body is None:
            return self.infer(name, features)
        return self._behind_body(name, network_inputs(self, features))

    @compiled(numpy=True, per_row=True)
    def _behind_body(self, name: str, obs: Tree) -> Any:
        assert self.body is not None
        with acting(self):
            for_actor, for_critic, _ = self.body(obs, None)
            return (self.actor(for_actor) if name == "actor" else self.critic(for_critic)).float()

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
        return action_head(self.actions, self.actor(obs), self.log_std, mask).log_prob_and_entropy(sample)

    def evaluate_steps(self, steps: Any) -> tuple[Tensor, Tensor, Tensor]:
        """Each row's log-probability, the mean entropy, and each row's value, for a `Minibatch`.

        The actor computes as it did in acting, without dropout or batch statistics, so that the probability
        ratio is 1 until a weight moves.
        """
        at_rest(self)
        with differentiable_cores(self) if steps.sample.is_cuda else nullcontext():
            for_actor, for_critic = steps.through(self.body)
            log_prob, entropy = self.log_prob_and_entropy(for_actor, steps.sample, steps.mask)
            with dropout_on([self.critic]):
                return log_prob, entropy, self.critic(for_critic).reshape(-1)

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
            raise needs_history("predict_value")
        value = self._outputs("critic", obs)[:, 0]
        return value * np.float32(self.return_moments.std[0] if self.normalize_returns else 1)

    def predict_distribution(self, obs: Tree, *, mask: Tree = None) -> Tree:
        """The actor's distribution over the env's actions. Acting clips a sample outside a Box."""
        if self.recurrent:
            raise needs_history("predict_distribution")
        out = torch.from_numpy(self._outputs("actor", obs))
        return action_distribution(self.actions, out, self.log_std, legal_actions(self.actions, obs, mask))

    def get_state(self) -> State:
        """As for any policy, and each env's discounted sum of rewards."""
        return super().get_state() | {"reward_sums": self.return_moments.sums.copy()}

    def set_state(self, state: State) -> None:
        """Take over `state`, a result of `get_state`."""
        sums = np.array(state["reward_sums"], np.float64).reshape(-1)
        super().set_state(state)
        self.return_moments.sums = sums

"""What PPO and A2C share: a stochastic actor, a state-value critic, and passes over a rollout."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete
from torch import Tensor, nn

from tianshou_like.core.acting import Action, Column
from tianshou_like.core.errors import UsageError, check_count, check_flag, check_number
from tianshou_like.core.schedule import Schedule, check_schedule
from tianshou_like.core.seeding import derive_seed
from tianshou_like.core.state import State
from tianshou_like.core.tree import Array, Tree
from tianshou_like.data import Batch
from tianshou_like.kernels.acting import explore_gaussian, sample_categorical, sample_gaussian
from tianshou_like.kernels.on_policy import METRICS, Objective, on_policy_pass
from tianshou_like.learning.base import IMAGE_ROWS, Policy, Update
from tianshou_like.learning.body import Body, Memory
from tianshou_like.learning.codecs import BoxActions, Choices, Features, ImageFeatures
from tianshou_like.learning.fused import Fused
from tianshou_like.learning.returns import gae
from tianshou_like.learning.rollout import Rollout, check_own_steps, learned_outcomes, to_rollout
from tianshou_like.nets.distributions import categorical, gaussian
from tianshou_like.nets.mlp import MLP, Layer, check_sizes
from tianshou_like.nets.modules import acting, learning
from tianshou_like.nets.normalize import ReturnMoments, RunningMoments
from tianshou_like.nets.optim import check_step, to_array
from tianshou_like.nets.recurrent import sequence_starts, shuffle_sequences


class OnPolicy(Policy):
    """The base of on-policy actor-critic algorithms.

    Args:
        actor: A module from observations to a mean for each dimension of a Box (where the range is
            [-1, 1]), or to a logit for each value of each choice (two a bit for MultiBinary); None for an
            MLP.
        critic: A module from observations to one value; None for an MLP. It may share layers with `actor`.
        critic_hidden_sizes: The default critic's layers; None for `hidden_sizes`.
        recurrent: "lstm" or "gru" to give actor and critic a core each, ahead of their MLPs; None for none.
        recurrent_size: The units of each core.
        seq_len: The most steps that a gradient goes back through; None for whole episodes within a rollout.
            The state itself is carried through the whole episode either way.
        gae_lambda: From 0 (one-step advantages) to 1 (Monte Carlo).
        value_weight: The weight of the critic's mean squared error.
        entropy_weight: The weight of the entropy bonus: a number or a Schedule.
        normalize_advantages: Standardise the advantages within each minibatch.
        normalize_obs: Standardise Box observations by their running statistics, clipped to +-10.
        normalize_returns: Let the critic learn in units of the spread of discounted reward sums so far.
        orthogonal_init: Start the default networks orthogonal, with the actor's last layer scaled by 0.01.
        initial_log_std: Where the log standard deviation of Box actions starts.
        activation: The default networks' activation.
        max_grad_norm: The largest norm of the joint gradient; None for no clipping.
        **settings: Those of `Policy`.
    """

    on_policy = True
    _fused_replaces = frozenset({"features", "log_prob_and_entropy", "policy_loss", "value_loss"})

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        *,
        actor: nn.Module | None = None,
        critic: nn.Module | None = None,
        critic_hidden_sizes: Sequence[int] | None = None,
        recurrent: str | None = None,
        recurrent_size: int = 64,
        seq_len: int | None = None,
        gae_lambda: float = 0.95,
        value_weight: float = 0.5,
        entropy_weight: float | Schedule = 0.0,
        normalize_advantages: bool = False,
        normalize_obs: bool = True,
        normalize_returns: bool = True,
        orthogonal_init: bool = True,
        initial_log_std: float = -0.5,
        activation: Layer = "tanh",
        max_grad_norm: float | None = 0.5,
        **settings: Any,
    ) -> None:
        super().__init__(
            observation_space, action_space, activation=activation, max_grad_norm=max_grad_norm, **settings
        )
        self.gae_lambda = check_number("gae_lambda", gae_lambda, 0, 1)
        self.value_weight = check_number("value_weight", value_weight, 0)
        self.entropy_weight = check_schedule("entropy_weight", entropy_weight)
        self.normalize_advantages = check_flag("normalize_advantages", normalize_advantages)
        self.normalize_obs = check_flag("normalize_obs", normalize_obs)
        self.normalize_returns = check_flag("normalize_returns", normalize_returns)
        self.recurrent, self.recurrent_size = recurrent, check_count("recurrent_size", recurrent_size)
        self.seq_len = None if seq_len is None else check_count("seq_len", seq_len)
        if recurrent is None and seq_len is not None:
            raise UsageError("seq_len needs recurrent='lstm' or 'gru'")
        if recurrent is not None and not (actor is None and critic is None):
            raise UsageError("recurrent builds its own networks, so it takes no custom actor or critic")
        self.obs_moments = RunningMoments(self.codec.continuous)
        self.return_moments = ReturnMoments()

        self.actions: BoxActions | Choices
        if isinstance(action_space, Box):
            self.actions = BoxActions(action_space)
            n_output, start = self.actions.size, check_number("initial_log_std", initial_log_std)
            self.log_std = nn.Parameter(torch.full((n_output,), start))
        elif isinstance(action_space, Discrete | MultiDiscrete | MultiBinary):
            self.actions = Choices(action_space)
            n_output = int(self.actions.bounds[-1])
        else:
            raise UsageError(
                f"no algorithm serves the action space {action_space}; "
                "wrap the env to take a Box, Discrete, MultiDiscrete or MultiBinary"
            )
        self.extra_columns = {"sample": Column((self.actions.size,)), "log_prob": Column()}

        gains = (0.01, 1.0) if check_flag("orthogonal_init", orthogonal_init) else (None, None)
        sizes = self.hidden_sizes
        if critic_hidden_sizes is not None:
            sizes = self.critic_hidden_sizes = check_sizes("critic_hidden_sizes", critic_hidden_sizes)
        if recurrent is not None or (self.codec.images and actor is None and critic is None):
            self._build_on_body(n_output, sizes, gains)
        else:
            self.body: Body | None = None
            self.actor = self.network("actor", actor, n_output, orthogonal_gain=gains[0])
            self.critic = self.network("critic", critic, 1, orthogonal_gain=gains[1], hidden_sizes=sizes)
        self.add_optimizer("actor-critic", "body", "actor", "critic", "log_std")

    def _build_on_body(self, n_output: int, critic_sizes: Sequence[int], gains: Sequence[Any]) -> None:
        body = self.body = Body(
            self.codec,
            self.recurrent,
            self.recurrent_size,
            compiled=self._wanted_backend != "torch",
            orthogonal=gains[0] is not None,
            seed=derive_seed(self.seed, "weights", "body"),
        )
        heads = {"actor": (self.hidden_sizes, n_output), "critic": (critic_sizes, 1)}
        for (name, shape), gain in zip(heads.items(), gains):
            options = {"activation": self.activation, "norm": self.norm, "orthogonal_gain": gain}
            seed = derive_seed(self.seed, "weights", name)
            setattr(self, name, MLP(body.out_size, *shape, seed=seed, **options))
        # Acting runs the body anyway, so the value comes almost free, and saves a pass over the rollout.
        self.extra_columns = {**self.extra_columns, "value": Column(), **body.columns}
        self.state_columns = body.columns

    def features(self, obs: Tree) -> Features:
        """The raw batch `obs` as flat float32 rows, normalised if that is on, beside any images."""
        x = self.codec(obs)
        if not self.normalize_obs:
            return x
        if isinstance(x, ImageFeatures):
            return ImageFeatures(x.images, self.obs_moments.normalize(x.flat))
        return self.obs_moments.normalize(x)

    def act(
        self,
        obs: Tree,
        *,
        state: dict[str, Array] | None = None,
        mask: Array | None = None,
        rng: np.random.Generator | None = None,
    ) -> Action:
        """The most likely action; with `rng`, a sample, kept with its log-probability in the extras."""
        actions = self.actions
        extras: dict[str, Array]
        if (
            rng is not None
            and isinstance(actions, BoxActions)
            and actions.is_plain
            and self._kernels("actor")
        ):
            return self._explore_fused(self.codec(obs), actions, rng)
        if self.body is None:
            out, state, extras = self.infer("actor", self.features(obs)), None, {}
        else:
            out, state, extras = self._through_body(self.body, self.features(obs), state, rng is not None)
        if isinstance(actions, BoxActions):
            if rng is None:
                return Action(actions.to_env(out), state)
            sample = rng.standard_normal(out.shape, np.float32)
            log_prob = sample_gaussian(out, self.log_std.numpy(force=True), sample)
        else:
            legal = actions.check_mask(mask, len(out))
            if rng is None:
                spans = np.split(
                    np.where(legal, out, -np.inf) if len(legal) else out, actions.bounds[1:-1], 1
                )
                return Action(actions.to_env(np.stack([span.argmax(1) for span in spans], 1)), state)
            sample = rng.random((len(out), actions.size), np.float32)
            log_prob = sample_categorical(out, actions.bounds, legal, sample)
        return Action(actions.to_env(sample), state, {"sample": sample, "log_prob": log_prob, **extras})

    def _through_body(
        self, body: Body, x: Features, state: dict[str, Array] | None, exploring: bool
    ) -> tuple[Array, dict[str, Array] | None, dict[str, Array]]:
        """The actor's outputs, the next state, and the extras that learning needs."""
        memory, extras = body.memory(state, np.ones(len(x), bool)), {}
        with acting(self):
            for_actor, for_critic, state = body(self.inputs(x), memory)
            if exploring:
                extras = {name: getattr(memory, name) for name in body.columns}
                extras["value"] = to_array(self.critic(for_critic).float())[:, 0]
            return to_array(self.actor(for_actor).float()), state, extras

    def _explore_fused(self, x: Array, actions: BoxActions, rng: np.random.Generator) -> Action:
        fused: Any = self._fused
        moments: Any = self._modules["obs_moments"]  # torch's attribute lookup is slow
        sample, act = (
            rng.standard_normal((len(x), actions.size), np.float32),
            np.empty((len(x), actions.size), np.float32),
        )
        table, log_std = (
            moments.table if self.normalize_obs else moments.table[:0],
            fused.vectors["log_std"][0],
        )
        log_prob = explore_gaussian(fused.nets["actor"], x, table, log_std, sample, actions.table, act)
        return Action(act, None, {"sample": sample, "log_prob": log_prob})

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

    def get_state(self) -> State:
        return super().get_state() | {"reward_sums": self.return_moments.sums.copy()}

    def set_state(self, state: State) -> None:
        sums = np.array(state["reward_sums"], np.float64).reshape(-1)
        super().set_state(state)
        self.return_moments.sums = sums

    def _objective(self, **limits: Any) -> Objective:
        return Objective(
            self.value_weight, self.now(self.entropy_weight), self.normalize_advantages, **limits
        )

    def _learn(
        self, batch: Batch, goal: Objective, batch_size: int, repeat: int, *, recompute: bool
    ) -> Update:
        """Make `repeat` shuffled passes over a rollout, and only then move the observation statistics."""
        check_own_steps(batch, type(self).__name__, self.extra_columns)
        rollout, last = to_rollout(batch, self.features(batch.obs), self.actions)
        n, features_last = len(last), self.features(batch[last].obs_next)
        memory = self.body.memory(vars(batch), sequence_starts(last, self.seq_len)) if self.body else None
        rew, terminal = learned_outcomes(batch, self.reward_clip)
        if self.normalize_returns:
            env_id = vars(batch).get("env_id", np.zeros(n, int))
            self.return_moments.observe(rew, terminal | batch.truncated, env_id, self.gamma)
        n_minibatch = math.ceil(n / batch_size)  # equal parts: no row is dropped, and none is left alone
        bounds = [index * n // n_minibatch for index in range(n_minibatch + 1)]
        sums, updates = np.zeros(len(METRICS)), 0
        for index in range(repeat):
            if index == 0 or recompute:
                values = self._values(rollout.obs, features_last, batch, last, stale=index > 0)
                rollout = self._with_advantages(rollout, rew, terminal, last, *values)
            if index == 0:
                unexplained, spread = np.var(rollout.target - rollout.value), np.var(rollout.target)
            if memory:
                order, bounds = shuffle_sequences(memory.first, n_minibatch, self.rng)
            else:
                order = self.rng.permutation(n)
            if fused := self._kernels():
                taken = self._fused_pass(fused, rollout, order, n_minibatch, goal, sums)
            else:
                with learning(*(net for net in (self.body, self.actor, self.critic) if net is not None)):
                    taken = self._torch_pass(rollout, memory, order, bounds, goal, sums)
            updates += taken
            if taken < len(bounds) - 1:
                break
        if self.normalize_obs:
            seen = self.codec(batch.obs)
            self.obs_moments.update(seen.flat if isinstance(seen, ImageFeatures) else seen)
        metrics = dict(zip(METRICS, (sums / updates).tolist())) if updates else {}
        if spread > 0:
            metrics["explained_variance"] = float(1 - unexplained / spread)
        return Update(metrics, None, updates)

    def _values(
        self, obs: Features, obs_next: Features, batch: Batch, last: Array, *, stale: bool
    ) -> tuple[Array, Array]:
        """The critic's output for `obs`, and for `obs_next`, which follow the `last` rows."""
        if (body := self.body) is None:
            return self.infer("critic", obs)[:, 0].copy(), self.infer("critic", obs_next)[:, 0]

        def encode(x: Features) -> Tensor:
            starts = range(0, len(x), IMAGE_ROWS)
            return torch.cat([body.encode(self.inputs(x[i : i + IMAGE_ROWS])) for i in starts])

        rows = slice(None) if stale else last  # until the weights move, the values from acting hold
        with acting(self):
            x = encode(obs_next)
            if self.recurrent:
                x = body.critic_inputs(encode(obs[rows]), x, last[rows], batch.critic_state[rows])
            elif stale:
                x = torch.cat([encode(obs), x])
            values = to_array(self.critic(x).float())[:, 0]
        return values[: len(obs)] if stale else np.array(batch.value, np.float32), values[-len(obs_next) :]

    def _with_advantages(
        self, rollout: Rollout, rew: Array, terminal: Array, last: Array, raw: Array, raw_next: Array
    ) -> Rollout:
        scale = float(self.return_moments.std[0]) if self.normalize_returns else 1.0
        value = raw.astype(np.float64) * scale
        value_next = np.roll(value, -1)  # within a segment the next row's value is already known
        value_next[last] = raw_next * scale
        advantage = gae(rew, value, value_next, terminal, last, gamma=self.gamma, lam=self.gae_lambda)
        target = ((advantage + value) / scale).astype(np.float32)
        return rollout._replace(advantage=advantage.astype(np.float32), value=raw, target=target)

    def _torch_pass(
        self,
        rollout: Rollout,
        memory: Memory | None,
        order: Array,
        bounds: list[int],
        goal: Objective,
        sums: Array,
    ) -> int:
        shuffled = [self.tensor(column[order]) if len(column) else None for column in rollout[1:]]
        for index, (start, stop) in enumerate(pairwise(bounds)):
            rows, others = order[start:stop], (None if x is None else x[start:stop] for x in shuffled)
            part = Rollout(self.inputs(rollout.obs[rows]), *others)
            for_actor, for_critic, advantage = part.obs, part.obs, part.advantage
            if self.body is not None:
                for_actor, for_critic, _ = self.body(part.obs, memory and memory.take(rows))
            if goal.normalize_advantages and len(advantage) > 1:
                centred = advantage.double() - advantage.double().mean()  # exactly 0 for constant ones
                advantage = (centred / (centred.std() + 1e-8)).float()

            log_prob, entropy = self.log_prob_and_entropy(for_actor, part.sample, part.mask)
            policy_loss = self.policy_loss(log_prob, part.log_prob, advantage)
            value_loss = self.value_loss(self.critic(for_critic).reshape(-1), part.value, part.target)
            loss = policy_loss.add(value_loss, alpha=goal.value_weight).add(
                entropy, alpha=-goal.entropy_weight
            )

            log_ratio = (log_prob.detach() - part.log_prob).numpy(force=True)
            with np.errstate(over="ignore", invalid="ignore"):  # the optimiser reports what is not finite
                excess = np.expm1(log_ratio)
                kl, clipped = (excess - log_ratio).mean(), (np.abs(excess) > goal.clip_range).mean()
            if kl > goal.max_kl:
                return index
            norm = self.optimizers["actor-critic"].minimize(loss, self.now(self.lr))
            sums += (policy_loss.item(), value_loss.item(), entropy.item(), kl, clipped, norm)
        return len(bounds) - 1

    def _fused_pass(
        self, fused: Fused, rollout: Rollout, order: Array, n_minibatch: int, goal: Objective, sums: Array
    ) -> int:
        fused.reserve(math.ceil(len(order) / n_minibatch))
        opt = fused.opts["actor-critic"]
        if isinstance(self.actions, Choices):
            log_std, bounds = (np.zeros(0, np.float32), np.zeros(0, np.float32)), self.actions.bounds
        else:
            log_std, bounds = fused.vectors["log_std"], np.zeros(0, np.int64)
        nets, lr = (fused.nets["actor"], fused.nets["critic"]), self.now(self.lr)
        taken, loss, norm = on_policy_pass(
            *nets, opt, log_std, bounds, rollout, order, n_minibatch, goal, lr, sums
        )
        check_step("actor-critic", loss, norm)
        return taken

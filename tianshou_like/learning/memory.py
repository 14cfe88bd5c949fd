"""Memory for algorithms that learn from replay: a recurrent core in each network, and windows for samples.

An algorithm's losses stay as they are. Where they pass observations to a network, `to_replay` has put a
`History` in their place, and the network gives one row for each sampled step as before.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor, nn

from tianshou_like.compiler import compiled
from tianshou_like.core.acting import Action, Column
from tianshou_like.core.errors import UsageError
from tianshou_like.core.seeding import derive_seed
from tianshou_like.core.settings import setting
from tianshou_like.core.spaces import Array, Tree, tree_map
from tianshou_like.data import Batch, Windows
from tianshou_like.envs.tensors import to_host
from tianshou_like.learning.actions import Choices
from tianshou_like.learning.agent import first_state
from tianshou_like.learning.policy import SUMMARY, network_inputs
from tianshou_like.learning.settings import refuse_unused
from tianshou_like.nets.history import CELLS, History, RecurrentNet, Summary, make_cell
from tianshou_like.nets.mlp import Encoded
from tianshou_like.nets.modules import acting

STATE = "memory"
"""The state column: the acting network's state, and then the last action."""
_MAX_STEPS = 1000  # of a window's parts. An update is recorded step by step.

MEMORY_SETTINGS = (
    setting(
        None,
        '"gru" or "lstm" gives each network a core that reads the observations and the last actions.',
        choices=tuple(CELLS),
        fixed=True,
    ),
    setting(32, "The units of each core.", at_least=1, fixed=True),
    setting(
        32,
        "The consecutive steps in each window of a batch, and so the most that a gradient goes back through.",
        at_least=1,
        at_most=_MAX_STEPS,
        fixed=True,
    ),
    setting(
        8,
        "The steps before each window that the cores read first, from a zero state and without gradients.",
        at_least=0,
        at_most=_MAX_STEPS,
        fixed=True,
    ),
)
"""For a class's body: `recurrent, recurrent_size, seq_len, burn_in = MEMORY_SETTINGS`."""


def add_memory(policy: Any, actor: str) -> None:
    """With `recurrent`, give a core to each network that `policy` builds from now on.

    Args:
        policy: A policy with `MEMORY_SETTINGS`, whose update calls `to_replay`.
        actor: The name of the network that acts.
    """
    if policy.recurrent:
        policy._memory = EpisodeMemory(policy, actor)
    else:
        refuse_unused(policy, ["seq_len", "burn_in"], "recurrent is not 'gru' or 'lstm'")


class EpisodeMemory:
    """Builds a recurrent policy's networks, carries their state while it acts, and feeds them its samples."""

    def __init__(self, policy: Any, actor: str) -> None:
        self._policy = policy
        self._actor = actor
        self._state_size = policy.recurrent_size * (2 if policy.recurrent == "lstm" else 1)
        self._action_size = policy.actions.n_output
        self.window = {"seq_len": policy.seq_len, "burn_in": policy.burn_in}  # for the buffer's `sample`
        self.columns = {STATE: Column((self._state_size + self._action_size,))}

    def network(
        self, name: str, custom: Any, out_size: int, extra_inputs: int, trains_encoder: bool, **options: Any
    ) -> RecurrentNet:
        """As `Policy.network`."""
        policy, builder, size = self._policy, self._policy._builder, self._policy.recurrent_size
        if custom is not None:
            raise UsageError(
                f"recurrent builds its own networks, so it takes no custom {name}; give an encoder"
            )
        encoder, width = builder.encoder(name, orthogonal=False)
        encoder = Encoded(encoder, nn.Identity(), trains_encoder=trains_encoder or not policy.share_encoder)
        in_size = width + self._action_size
        builder.reserve(f"recurrent_size={size:,}", 3 * size * (in_size + size))
        core = make_cell(policy.recurrent, in_size, size, derive_seed(builder.seed_of(name), "core"))
        head = builder.mlp(name, size + width + extra_inputs, out_size, **options)
        return RecurrentNet(builder.on_keys(name, encoder), core, head)

    def act(self, act: Callable[..., Action], policy: Any, obs: Tree, **options: Any) -> Action:
        """Call the policy's `act`, whose `network_inputs` finds a summary of the episode in the state."""
        features = policy.features(obs)
        state = dict(options.get("state") or first_state(policy, len(features)) or {})
        memory, shape = state.pop(STATE, None), (len(features), *self.columns[STATE].shape)
        if getattr(memory, "shape", None) != shape:
            raise UsageError(f"{STATE} must be an array of shape {shape}, got {memory!r:.60}")
        state[SUMMARY], after = _step(policy, network_inputs(policy, features), memory)
        action = act(policy, obs, **options | {"state": state})
        own = {key: value for key, value in (action.state or {}).items() if key != SUMMARY}
        return action._replace(state=own | {STATE: np.hstack([to_host(after), self._encode(action.act)])})

    def step(self, obs: Tree, memory: Tensor) -> tuple[Summary, Tensor]:
        """What to act on after `obs`, and the next `memory` without its action."""
        state, last_act = memory.split([self._state_size, self._action_size], 1)
        return getattr(self._policy, self._actor).step(obs, last_act, state)

    def histories(self, batch: Batch) -> tuple[History, History]:
        """What stands for the `obs` of a sample, and for its `obs_next`."""
        policy, windows = self._policy, vars(batch).get("windows")
        if not isinstance(windows, Windows):
            raise UsageError(
                "a recurrent policy learns from windows of steps; "
                "call the buffer's sample with seq_len=policy.seq_len, burn_in=policy.burn_in"
            )
        (burn_in, count), has_begun = windows.has_begun.shape, windows.has_begun[..., None].astype(np.float32)
        obs, act = tree_map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), (windows.obs, windows.act))
        features, taken = policy.features(obs), self._encode(act).reshape(-1, count, self._action_size)
        taken[:burn_in] *= has_begun
        last_act = np.concatenate([np.zeros_like(taken[:1]), taken[:-1]])

        def history(time: Array, length: int) -> History:
            inputs = network_inputs(policy, features[: length * count])
            return History(inputs, last_act[:length], has_begun, (time - burn_in) * count + windows.window)

        return history(windows.time, len(taken) - 1), history(windows.time_next, len(taken))

    def _encode(self, act: Tree) -> Any:
        """The env's actions as the cores read them: in [-1, 1], or one-hot."""
        actions = self._policy.actions
        rows = actions.from_env(to_host(act))
        return np.float32(rows == np.arange(self._action_size)) if isinstance(actions, Choices) else rows


@compiled(numpy=True, per_row=True)
def _step(policy: Any, obs: Tree, memory: Tensor) -> tuple[Summary, Tensor]:
    with acting(policy):
        return policy._memory.step(obs, memory)

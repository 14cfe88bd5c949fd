"""Parts of off-policy algorithms: target networks, an ensemble of critics, and a learned temperature."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from tianshou_like.core.errors import UsageError
from tianshou_like.core.recording import RECORDING
from tianshou_like.core.tree import Tree
from tianshou_like.learning.base import Policy
from tianshou_like.nets.modules import frozen_copy


def move_target(target: nn.Module, source: nn.Module, tau: float) -> None:
    """Move each parameter of `target` by `tau` towards that of `source` (Polyak), and copy the buffers."""
    with torch.no_grad():
        for name, old in target.named_parameters():
            old.lerp_(_counterpart(source, name, old), tau)
        for name, buffer in target.named_buffers():
            buffer.copy_(_counterpart(source, name, buffer))


def _counterpart(source: nn.Module, name: str, old: Tensor) -> Tensor:
    """The tensor that `source` computes with, also where its layer is pruned or parametrised."""
    path, _, attribute = name.rpartition(".")
    try:
        layer = source.get_submodule(path)
    except AttributeError:
        layer = None
    new = getattr(layer, attribute, None)
    if new is not None and not isinstance(new, nn.Parameter) and hasattr(layer, f"{attribute}_mask"):
        # Pruning refreshes the attribute only at the next forward pass.
        new = getattr(layer, f"{attribute}_orig", new) * getattr(layer, f"{attribute}_mask")
    if new is None or new.shape != old.shape:
        raise UsageError(
            f"a network no longer has its target's {name} of shape {tuple(old.shape)}; edit both alike"
        )
    return new


def as_number(tensor: Tensor) -> Any:
    """The float in a tensor of one element; while a compiled method is being recorded, a 0-d tensor."""
    return tensor.detach().reshape(()) if RECORDING.get() else tensor.item()


class Critics:
    """Networks Q(s, a), which become the policy's attributes, with an optimiser "critic" for them all.

    Args:
        policy: The policy that gets them.
        critics: How many to build, as `critic1`, `critic2` and so on; or each one's name, with the user's
            module for it or None.
        action_size: The numbers in an action.
        out_size: The outputs of each, such as its quantiles.
        targets: Whether each has a target network, named with "_target" added.
        build: A function from a critic's name to its module, for critics that are no plain networks.
        **options: Arguments of `MLP` that differ from the policy's.
    """

    def __init__(
        self,
        policy: Policy,
        critics: int | Mapping[str, Any],
        action_size: int,
        *,
        out_size: int = 1,
        targets: bool = True,
        build: Callable[[str], nn.Module] | None = None,
        **options: Any,
    ) -> None:
        given = {f"critic{i + 1}": None for i in range(critics)} if isinstance(critics, int) else critics
        custom = [module for module in given.values() if module is not None]
        built = [id(module) for module in custom if isinstance(module, nn.Module)]
        if len(custom) not in (0, len(given)) or len(set(built)) < len(built):
            raise UsageError(f"give {' and '.join(given)} as separately built modules, or neither")
        self.names = tuple(given)
        self._policy = policy
        self._shape = (-1,) if out_size == 1 else (-1, out_size)
        for name, module in given.items():
            if build is None:
                critic = policy.network(name, module, out_size, extra_inputs=action_size, **options)
            else:
                critic = build(name)
            setattr(policy, name, critic)
            if targets:
                setattr(policy, f"{name}_target", frozen_copy(critic))
        policy.add_optimizer("critic", *given)

    def networks(self, *, target: bool = False) -> list[nn.Module]:
        """The critics, or their targets."""
        return [getattr(self._policy, f"{name}_target" if target else name) for name in self.names]

    def __call__(self, obs: Tree, *inputs: Tensor, target: bool = False) -> Tensor:
        """Q(s, a) of each critic or target, of shape (critics, rows), or (critics, rows, out_size).

        `inputs` are the actions, and whatever else critics from `build` take.
        """
        return torch.stack([net(obs, *inputs).reshape(self._shape) for net in self.networks(target=target)])

    def move_targets(self, tau: float) -> None:
        """Move each target towards its critic."""
        for target, critic in zip(self.networks(target=True), self.networks()):
            move_target(target, critic, tau)

    @contextmanager
    def judging(self, actor: nn.Module) -> Iterator[None]:
        """For the actor's loss: its gradient goes through the critics to the action, and to nothing else.

        Layers that they share with `actor` are frozen while a critic runs.
        """
        own = {id(parameter) for parameter in actor.parameters() if parameter.requires_grad}
        with ExitStack() as stack:
            for critic in self.networks():
                shared = nn.ParameterList(p for p in critic.parameters() if id(p) in own)
                if shared:
                    stack.enter_context(critic.register_forward_pre_hook(_setting_gradients(shared, False)))
                    stack.enter_context(critic.register_forward_hook(_setting_gradients(shared, True)))
                    stack.callback(shared.requires_grad_)
                for core in critic.modules():
                    if isinstance(core, nn.RNNBase):
                        stack.enter_context(_differentiable(core))
            yield


def _setting_gradients(parameters: nn.Module, wanted: bool) -> Any:
    def hook(*_: Any) -> None:
        parameters.requires_grad_(wanted)

    return hook


@contextmanager
def _differentiable(core: nn.RNNBase) -> Iterator[None]:
    """cuDNN differentiates an RNN only in training mode. Without dropout, that computes the same."""
    before = core.training, core.dropout
    core.training, core.dropout = True, 0.0
    try:
        yield
    finally:
        core.training, core.dropout = before


def add_temperature(policy: Policy, initial: float) -> None:
    """Give `policy` the parameter `log_alpha`, and an optimiser "temperature" for it."""
    policy.log_alpha = nn.Parameter(torch.tensor([math.log(initial)]))
    policy.add_optimizer("temperature", "log_alpha")

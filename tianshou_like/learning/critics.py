"""Critics and their target networks, and the temperature that weighs entropy against their values."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from tianshou_like.core.errors import UsageError
from tianshou_like.core.spaces import Tree, tree_map
from tianshou_like.learning.policy import Policy
from tianshou_like.nets.cnn import CNN, joined_features
from tianshou_like.nets.mlp import Encoded
from tianshou_like.nets.modules import differentiable_cores, frozen_copy


def move_target(target: nn.Module, source: nn.Module, tau: float) -> None:
    """Move each parameter of `target` by `tau` towards that of `source` (Polyak), and copy the buffers."""
    (parameters, buffers), (new_parameters, new_buffers) = _tensors(target), _tensors(source)
    shapes = {name: new.shape for name, new in (new_parameters | new_buffers).items()}
    for name, old in (parameters | buffers).items():
        if shapes.get(name) != old.shape:
            raise UsageError(
                f"a network no longer has its target's {name} of shape {tuple(old.shape)}; edit both alike"
            )
    with torch.no_grad():
        for name, old in parameters.items():
            old.lerp_(new_parameters[name], tau)
        for name, old in buffers.items():
            old.copy_(new_buffers[name])


def _tensors(net: nn.Module) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    return dict(net.named_parameters()), dict(net.named_buffers())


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
                stack.enter_context(differentiable_cores(critic))
            yield


def _setting_gradients(parameters: nn.Module, wanted: bool) -> Any:
    def hook(*_: Any) -> None:
        parameters.requires_grad_(wanted)

    return hook


def critic_ensemble(n_critics: int, given: Mapping[str, Any]) -> dict[str, Any]:
    """The first argument of `add_critics`: "critic1", "critic2" and so on, each with the user's code or None.

    Args:
        n_critics: How many there are.
        given: The policy's `given_networks`. Critics after the second are built as its `critic2` is.
    """
    first, second = given.get("critic1"), given.get("critic2")
    if n_critics == 1 and second is not None:
        raise UsageError("critic2 was given with n_critics=1; leave one of the two out")
    if n_critics > 2 and isinstance(second, nn.Module):
        raise UsageError(
            f"with n_critics={n_critics}, critic2 builds every critic after the first, "
            "so it must be a factory of modules, such as a class, and not one module"
        )
    return {"critic1": first} | {f"critic{number}": second for number in range(2, n_critics + 1)}


def q_of_many(critic: nn.Module, obs: Tree, actions: Tensor) -> Tensor:
    """Q(s, a) of shape (count, rows), for `actions` of shape (count, rows, size).

    An encoder or a default CNN sees each observation once, and only the layers behind it see every action.
    """
    if type(critic) is Encoded and critic.trains_encoder:
        obs = critic.encoder(obs).flatten(1)
        critic = critic.head
    elif type(critic) is CNN and critic.head is not None:
        obs = joined_features(critic, obs)
        critic = critic.head
    count, rows, _ = actions.shape
    repeated = tree_map(lambda leaf: leaf.expand(count, *leaf.shape).flatten(0, 1), obs)
    return critic(repeated, actions.flatten(0, 1)).reshape(count, rows)


def add_temperature(policy: Policy, initial: float) -> None:
    """Give `policy` the parameter `log_alpha`, and an optimiser "temperature" for it."""
    policy.log_alpha = nn.Parameter(torch.tensor([math.log(initial)]))
    policy.add_optimizer("temperature", "log_alpha")


def temperature(log_alpha: Tensor, alpha: float | str, unit: float = 1.0) -> Tensor:
    """The present alpha as a 0-d tensor: the learned one for "auto", and otherwise the setting in `unit`."""
    return log_alpha.detach().exp()[0] if isinstance(alpha, str) else log_alpha.new_full((), alpha) / unit

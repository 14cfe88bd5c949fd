"""The half of a policy that builds its networks, and feeds them observations."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor, nn

from tianshou_like.compiler import compiled
from tianshou_like.core.errors import UsageError
from tianshou_like.core.imports import Imported
from tianshou_like.core.seeding import derive_seed, resolve_seed
from tianshou_like.core.tree import Array, Tree
from tianshou_like.learning.backend import check_device
from tianshou_like.learning.codecs import Features, ImageFeatures, ObservationCodec
from tianshou_like.learning.configurable import Configurable
from tianshou_like.learning.frames import MAX_FRAMES
from tianshou_like.learning.plugins import build_module, imported
from tianshou_like.learning.settings import setting
from tianshou_like.nets.cnn import CNN
from tianshou_like.nets.encoded import Encoded
from tianshou_like.nets.mlp import MLP, Layer, layer_name
from tianshou_like.nets.modules import acting, is_stock
from tianshou_like.nets.normalize import RunningMoments

IMAGE_ROWS = 128
"""The most images that are turned into floats at once, outside a minibatch."""
_SHAPES: dict[str, Any] = {"fixed": True, "must_match": True}


class WithNetworks(Configurable):
    """A module whose networks take the observations of one space."""

    hidden_sizes: Sequence[int] = setting(
        None,
        "The width of each hidden layer of the default networks, after any CNN or encoder. None for "
        "(64, 64), or for no such layer if the observations are images alone.",
        fixed=True,
    )
    activation: Layer = setting("relu", "Their activation, as for `MLP`.", **_SHAPES)
    norm: Layer | None = setting(None, "Their normalisation layer, as for `MLP`.", **_SHAPES)
    encoder: Any = setting(
        None,
        "A factory from the observation space to a module that encodes observations ahead of each network.",
        fixed=True,
        yields=True,
    )
    share_encoder: bool | None = setting(
        None,
        "Whether one encoder, or default CNN, serves all networks. Off-policy, only the critics then train "
        "it. None shares only the default CNN of PPO, A2C and TRPO.",
        yields=True,
        **_SHAPES,
    )
    normalize_obs: bool = setting(
        False,
        "Standardise Box observations by their running statistics, clipped to +-10.",
        yields=True,
        **_SHAPES,
    )
    frame_stack: int = setting(
        1,
        "How many of an episode's latest observations the networks see, on a new first axis. The buffer "
        "needs the same.",
        at_least=1,
        at_most=MAX_FRAMES,
        **_SHAPES,
    )
    seed: int = setting(
        None, "Seeds the weights and all later draws; None for a fresh one.", at_least=0, fixed=True
    )
    device: torch.device = setting(
        "cpu", 'Where the networks live; "auto" for CUDA if there is one.', fixed=True
    )
    backend: str = setting(
        "auto",
        '"torch"; "fused", which also compiles code that you pass in, and raises where it cannot; or "auto".',
        choices=("auto", "fused", "torch"),
        hidden=True,
    )

    def __init__(self, observation_space: Space[Any], action_space: Space[Any], **settings: Any) -> None:
        super().__init__(**settings)
        for name, space in (("observation_space", observation_space), ("action_space", action_space)):
            if not isinstance(space, Space):
                raise UsageError(f"{name} must be a Gymnasium space such as envs.{name}, got {space!r}")
        self.observation_space = observation_space
        self.action_space = action_space
        self.codec = ObservationCodec(observation_space, self.frame_stack)
        self.device = check_device(self.device)
        self.seed = resolve_seed(self.seed)
        self.activation = layer_name(self.activation)
        self.norm = layer_name(self.norm)
        if self.hidden_sizes is None:
            self.hidden_sizes = () if self.codec.images and not self.codec.size else (64, 64)
        if self._share_encoder_setting and self._encoder_setting is None and not self.codec.images:
            raise UsageError("share_encoder needs an encoder, or images for the default CNN")
        self._built_encoders: list[nn.Module] = []
        if self._normalizes():
            self.obs_moments = RunningMoments(self.codec.continuous)

    def _normalizes(self) -> bool:
        return self._normalize_obs_setting

    def _finish_building(self) -> None:
        if (self._encoder_setting is not None or self._share_encoder_setting) and not self._built_encoders:
            raise UsageError(
                f"{type(self).__name__} builds no network with `network`, so it takes no encoder"
            )
        given = (*self._given.items(), *self._passed.items())
        self._custom += [name for name, value in given if isinstance(value, nn.Module)]
        super()._finish_building()
        self.to(self.device)
        self.executor.set_backend(self, self._backend)
        self.executor.refresh(self)

    def _apply_setting(self, name: str, value: Any) -> None:
        if name == "backend" and value != self._backend:
            self.executor.set_backend(self, value)

    def network(
        self,
        name: str,
        custom: Any,
        out_size: int,
        *,
        extra_inputs: int = 0,
        trains_encoder: bool = True,
        **options: Any,
    ) -> nn.Module:
        """The user's module once its output is checked, or else a default MLP; behind any encoder or CNN.

        Args:
            name: What errors call it. It also keys the seed, so no two networks start alike.
            custom: The user's module, or None. Or a factory of one, or its import path, which gets whichever
                of `observation_space`, `action_space`, `in_size` and `out_size` it has parameters for.
            out_size: The number of outputs.
            extra_inputs: The width of a second input, such as a critic's action.
            trains_encoder: Whether this network's gradient reaches an encoder that it shares.
            **options: Arguments of `MLP` that differ from the policy's.
        """
        seed = derive_seed(self.seed, "weights", name)
        orthogonal = options.get("orthogonal_gain") is not None
        has_encoder = self._encoder_setting is not None or self._share_encoder_setting
        encoder, width = None, self.codec.encoded_size
        if has_encoder:
            encoder, width = self._new_encoder(name, orthogonal)
        if custom is None:
            head: nn.Module = self._mlp(width + extra_inputs, out_size, **{"seed": seed, **options})
        else:
            spaces = {"observation_space": self.codec.space, "action_space": self.action_space}
            head = build_module(name, custom, seed, in_size=width + extra_inputs, out_size=out_size, **spaces)
            self._custom.append(name)
        net = head
        if encoder is not None:
            net = Encoded(encoder, head, trains_encoder=trains_encoder or not self._share_encoder_setting)
        elif custom is None and self.codec.images:
            net = CNN(self.codec.images, head=head, orthogonal=orthogonal, seed=derive_seed(seed))
        if custom is not None:
            got = self._output_shape(net, extra_inputs)
            if got != (2, out_size) and not (out_size == 1 and got == (2,)):
                raise UsageError(
                    f"{name} must return a tensor of shape (rows, {out_size}); for 2 rows it gave {got}"
                )
        return net

    def _mlp(self, in_size: int, out_size: int, **options: Any) -> MLP:
        options = {
            "hidden_sizes": self.hidden_sizes,
            "activation": self.activation,
            "norm": self.norm,
        } | options
        for name in ("activation", "norm"):
            layer = options[name] = imported(name, options[name])
            target = layer.target if isinstance(layer, Imported) else layer
            is_passed_in = callable(target) and layer_name(self._passed.get(name)) == getattr(self, name)
            if is_passed_in and not (isinstance(target, type) and is_stock(target)):
                self._custom.append(name)
        return MLP(in_size, out_size=out_size, **options)

    def _new_encoder(self, name: str, orthogonal: bool) -> tuple[nn.Module, int]:
        """An encoder for the network `name`, or the one that all share; and the width of its features."""
        seed = derive_seed(self.seed, "weights", name, "encoder")
        if self._share_encoder_setting and self._built_encoders:
            encoder = self._built_encoders[0]
        elif self._encoder_setting is None:
            encoder = CNN(self.codec.images, orthogonal=orthogonal, seed=seed)
        elif isinstance(self._encoder_setting, nn.Module) and self._built_encoders:
            raise UsageError(
                "encoder must be a factory of modules, such as a class; one module needs share_encoder"
            )
        else:
            encoder = build_module("encoder", self._encoder_setting, seed, self.codec.space)
            self._custom.append("encoder")
        self._built_encoders.append(encoder)
        got = self._output_shape(encoder, 0)
        if isinstance(got, str) or len(got) < 2 or got[0] != 2:
            raise UsageError(
                f"encoder must return a tensor with a row for each observation; for 2 it gave {got}"
            )
        return encoder, math.prod(got[1:])

    def _output_shape(self, module: nn.Module, extra_inputs: int) -> Any:
        """The shape of what `module` gives for two rows, or the name of its type if that is no tensor."""
        inputs = [self.inputs(self.codec.zeros(2))]
        inputs += [self._to_tensor(np.zeros((2, extra_inputs), np.float32))] if extra_inputs else []
        with torch.no_grad():
            out = module.to(self.device).eval()(*inputs)
        return tuple(out.shape) if isinstance(out, Tensor) else type(out).__name__

    def features(self, obs: Tree) -> Features:
        """The raw batch `obs` as flat float32 rows, normalised if that is on, beside any images."""
        x = self.codec(obs)
        if not self._normalizes():
            return x
        moments: Any = self._modules["obs_moments"]  # torch's attribute lookup is slow
        if isinstance(x, ImageFeatures):
            return ImageFeatures(x.images, moments.normalize(x.flat))
        return moments.normalize(x)

    def tensor(self, array: Array) -> Tensor:
        """`array` on the policy's device."""
        return self._to_tensor(array)

    def inputs(self, features: Features | Tensor) -> Tree:
        """`features` as networks take them: tensors, nested and shaped like the observation space."""
        if isinstance(features, ImageFeatures):
            return self.codec.with_images(features, self._to_tensor, keep_bytes=False)
        return self.codec.unflatten(self._to_tensor(features))

    def infer(self, name: str, features: Features) -> Array:
        """The outputs of the network `name` for `features`, without gradients, as float32 rows."""
        if not self.codec.images:
            return self.__infer(name, network_inputs(self, features))
        keep_bytes = isinstance(getattr(self, name), CNN)
        parts = (features[start : start + IMAGE_ROWS] for start in range(0, len(features), IMAGE_ROWS))
        return np.concatenate(
            [self.__infer(name, network_inputs(self, x, keep_bytes=keep_bytes)) for x in parts]
        )

    @compiled(numpy=True, per_row=True)
    def __infer(self, name: str, obs: Tree) -> Any:
        module = getattr(self, name)
        with acting(module):
            out = module(obs).float()
        return out[:, None] if out.ndim == 1 else out.flatten(1)


def build_mlp(policy: WithNetworks, name: str, in_size: int, out_size: int, **options: Any) -> MLP:
    """An MLP with the policy's layers, for inputs other than observations, which `policy.network` takes.

    Args:
        policy: The policy.
        name: It keys the seed, so no two networks start alike.
        in_size: The number of inputs.
        out_size: The number of outputs.
        **options: Arguments of `MLP` that differ from the policy's.
    """
    return policy._mlp(in_size, out_size, **{"seed": derive_seed(policy.seed, "weights", name), **options})


def network_inputs(policy: WithNetworks, features: Features, *, keep_bytes: bool = False) -> Tree:
    """`policy.inputs(features)` as an argument for a compiled method, which takes arrays faster than tensors.

    Args:
        policy: The policy.
        features: A result of its `features`.
        keep_bytes: Leave images as bytes, on which the default CNN is faster, unless the user has added code
            that would see them.
    """
    if type(policy).inputs is not WithNetworks.inputs or "inputs" in vars(policy):
        return policy.inputs(features)
    if not isinstance(features, ImageFeatures):
        return policy.codec.unflatten(features)
    policy._follow_networks()
    return policy.codec.with_images(features, policy._to_tensor, keep_bytes=keep_bytes and not policy._custom)


def observe(policy: WithNetworks, obs: Tree) -> None:
    """Let the statistics of `normalize_obs` take in a batch of raw observations, if that is on."""
    if moments := obs_moments_in_use(policy):
        seen = policy.codec(obs)
        moments.update(seen.flat if isinstance(seen, ImageFeatures) else seen)


def obs_moments_in_use(policy: WithNetworks) -> RunningMoments | None:
    """The statistics that the policy's observations are standardised by, if they are."""
    return policy.obs_moments if policy._normalizes() else None

"""Building a policy's networks: the default MLP and CNN, or what the user gave in their place.

Also which of their parameters each optimiser moves.
"""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import torch
from gymnasium import Space
from torch import Tensor, nn

from tianshou_like.core.errors import FileFormatError, UsageError, unknown
from tianshou_like.core.hdf5 import check_memory
from tianshou_like.core.imports import Imported, import_path, is_path
from tianshou_like.core.seeding import derive_seed
from tianshou_like.core.settings import check_sizes
from tianshou_like.learning.observations import ObservationCodec
from tianshou_like.nets.cnn import CNN, FEATURES
from tianshou_like.nets.mlp import MLP, Encoded, OnKeys
from tianshou_like.nets.modules import is_stock, seeded
from tianshou_like.nets.optim import Optimizer
from tianshou_like.nets.recurrent import Recurrent

_BYTES_A_WEIGHT = 16  # a float32, its gradient and its two moments


@dataclass(frozen=True)
class FromFile:
    """What a policy file contributes when a policy is built from it.

    Args:
        settings: The saved values, which take the place of the class's defaults.
        untrusted: Values that came from the file. An import path among them is refused.
        max_weights: How many numbers the file holds. No more weights than that are built.
        max_layers: Likewise, how many arrays it holds.
    """

    settings: Mapping[str, Any] = field(default_factory=dict)
    untrusted: Sequence[Any] = ()
    max_weights: float = math.inf
    max_layers: float = math.inf


class NetworkBuilder:
    """Builds the networks of one policy, and counts their weights before it allocates them.

    Args:
        settings: The policy's settings.
        codec: Its observations.
        action_space: Its actions.
        example_inputs: From the width of an extra input to a network's arguments for two rows.
        from_file: The limits of the file that the policy is being built from.

    Attributes:
        custom: The names of the networks and settings for which the user gave code.
        encoders: The encoders built so far.
    """

    def __init__(
        self,
        settings: Mapping[str, Any],
        codec: ObservationCodec,
        action_space: Space[Any],
        example_inputs: Callable[[int], list[Any]],
        from_file: FromFile,
    ) -> None:
        self.custom: set[str] = set()
        self.encoders: list[nn.Module] = []
        self._seed, self._device = settings["seed"], settings["device"]
        self._encoder, self._shares = settings["encoder"], settings["share_encoder"]
        self._layers = {name: settings[name] for name in ("hidden_sizes", "activation", "norm")}
        self._keys = {role: settings[f"{role}_keys"] for role in ("actor", "critic")}
        self._codecs = {role: codec.of_keys(keys) for role, keys in self._keys.items()}
        self._action_space = action_space
        self._example_inputs = example_inputs
        self._from_file = from_file
        self._n_weight = self._n_layer = 0

    def reserve(self, what: str, n_weight: int, n_layer: int = 1) -> None:
        """Count weights that are about to be allocated, and refuse more than memory or the file holds."""
        self._n_weight += n_weight
        self._n_layer += n_layer
        file = self._from_file
        if self._n_weight > file.max_weights or self._n_layer > file.max_layers:
            raise FileFormatError(
                f"its spaces and settings claim {self._n_layer:,} layers with {self._n_weight:,} weights or "
                f"more, but it holds {file.max_layers:,} arrays with {file.max_weights:,}"
            )
        check_memory(what, _BYTES_A_WEIGHT * self._n_weight)

    def network(
        self,
        name: str,
        custom: Any,
        out_size: int,
        extra_inputs: int,
        trains_encoder: bool,
        default: Callable[..., nn.Module] | None = None,
        **options: Any,
    ) -> nn.Module:
        """As `Policy.network`."""
        codec, seed = self._codecs[_role(name)], self.seed_of(name)
        orthogonal = options.get("orthogonal_gain") is not None
        encoder, width = None, codec.encoded_size
        if self._encoder is not None or self._shares:
            encoder, width = self.encoder(name, orthogonal)
        if custom is None:
            net: nn.Module = (default or self.mlp)(name, width + extra_inputs, out_size, **options)
        else:
            spaces = {"observation_space": codec.space, "action_space": self._action_space}
            net = self._build(name, custom, seed, in_size=width + extra_inputs, out_size=out_size, **spaces)
        if encoder is not None:
            net = Encoded(encoder, net, trains_encoder=trains_encoder or not self._shares)
        elif custom is None and codec.images:
            net = self.cnn(name, derive_seed(seed), orthogonal, head=net)
        net = self.on_keys(name, net)
        if custom is not None:
            got = self._output_shape(net, extra_inputs)
            if got != (2, out_size) and not (out_size == 1 and got == (2,)):
                raise UsageError(
                    f"{name} must return a tensor of shape (rows, {out_size}); for 2 rows it gave {got}"
                )
        return net

    def mlp(self, name: str, in_size: int, out_size: int, **options: Any) -> MLP:
        """As `build_mlp`."""
        options = self._layers | {"seed": self.seed_of(name)} | options
        for kind in ("activation", "norm"):
            layer = options[kind] = self._imported(kind, options[kind])
            target = layer.target if isinstance(layer, Imported) else layer
            if callable(target) and not (isinstance(target, type) and is_stock(target)):
                self.custom.add(kind)
        hidden = check_sizes("hidden_sizes", options["hidden_sizes"])
        self.reserve(
            f"{name}, with {in_size:,} inputs, hidden_sizes={hidden!r:.60} and {out_size:,} outputs,",
            sum(n_in * n_out for n_in, n_out in pairwise([in_size, *hidden, out_size])),
            len(hidden) + 1,
        )
        return MLP(in_size, out_size=out_size, **options)

    def cnn(self, name: str, seed: int, orthogonal: bool, *, head: nn.Module | None = None) -> CNN:
        """The default CNN for the images that the network `name` sees."""
        images = self._codecs[_role(name)].images
        sizes = (
            image.layers[0][0] * image.channels + FEATURES * image.n_convolved for image in images.values()
        )
        self.reserve("the CNN for these images", sum(sizes))
        return CNN(images, head=head, orthogonal=orthogonal, seed=seed)

    def recurrent(self, kind: str, in_size: int, size: int, seed: int) -> Recurrent:
        """A recurrent core."""
        self.reserve(f"recurrent_size={size:,}", 3 * size * (in_size + size))
        return Recurrent(kind, in_size, size, seed=seed)

    def encoder(self, name: str, orthogonal: bool) -> tuple[nn.Module, int]:
        """An encoder for the network `name`, or the one that all share; and the width of its features."""
        seed = derive_seed(self._seed, "weights", name, "encoder")
        if self._shares and self.encoders:
            encoder = self.encoders[0]
        elif self._encoder is None:
            encoder = self.cnn(name, seed, orthogonal)
        elif isinstance(self._encoder, nn.Module) and self.encoders:
            raise UsageError(
                "encoder must be a factory of modules, such as a class; one module needs share_encoder"
            )
        else:
            encoder = self._build("encoder", self._encoder, seed, self._codecs[_role(name)].space)
        self.encoders.append(encoder)
        got = self._output_shape(self.on_keys(name, encoder), 0)
        if isinstance(got, str) or len(got) < 2 or got[0] != 2:
            raise UsageError(
                f"encoder must return a tensor with a row for each observation; for 2 it gave {got}"
            )
        return encoder, math.prod(got[1:])

    def on_keys(self, name: str, net: nn.Module) -> nn.Module:
        """`net`, behind the choice of keys for the network `name` if there is one."""
        keys = self._keys[_role(name)]
        return OnKeys(keys, net) if keys else net

    def seed_of(self, name: str) -> int:
        """The seed of the weights of the network `name`."""
        return derive_seed(self._seed, "weights", name)

    def _output_shape(self, module: nn.Module, extra_inputs: int) -> Any:
        """The shape of what `module` gives for two rows, or the name of its type if that is no tensor."""
        with torch.no_grad():
            out = module.to(self._device).eval()(*self._example_inputs(extra_inputs))
        return tuple(out.shape) if isinstance(out, Tensor) else type(out).__name__

    def _imported(self, name: str, value: Any) -> Any:
        """What `value` names if it is an import path, and otherwise `value`."""
        if not is_path(value):
            return value
        if any(value is other for other in self._from_file.untrusted):
            raise UsageError(
                f"the saved {name} is {value!r:.80}, and a policy file imports nothing; pass {name}="
            )
        return import_path(value, f"a torch module's class or factory, for {name}")

    def _build(self, name: str, source: Any, seed: int, *arguments: Any, **offered: Any) -> nn.Module:
        """The user's module, built from its class, factory or import path if `source` is one of those.

        Args:
            name: What errors call it.
            source: What the user gave.
            seed: Seeds the weights that a factory draws from torch.
            *arguments: What a factory is called with.
            **offered: Keywords that it gets if it has parameters of these names.
        """
        self.custom.add(name)
        factory = self._imported(name, source)
        if isinstance(factory, nn.Module):
            return factory
        if not callable(factory):
            raise UsageError(
                f"{name} must be a torch.nn.Module, a factory of one or its path, got {source!r:.80}"
            )
        target, fixed = (factory.target, factory.kwargs) if isinstance(factory, Imported) else (factory, {})
        signature = inspect.signature(target)
        keywords = {key: value for key, value in offered.items() if key in signature.parameters} | fixed
        try:
            signature.bind(*arguments, **keywords)
        except TypeError as error:
            takes = "the observation space" if arguments else f"any of {', '.join(offered)}"
            raise UsageError(
                f"cannot build {name} from {source!r:.80}: {error}; it may take {takes}"
            ) from None
        with seeded(seed):
            module = target(*arguments, **keywords)
        if not isinstance(module, nn.Module):
            raise UsageError(f"{name} must be a torch.nn.Module, but {source!r:.80} gave {module!r:.80}")
        return module


def _role(name: str) -> str:
    """Whose keys the network `name` sees. All that acting may need see the actor's."""
    return "critic" if name.startswith(("critic", "value")) else "actor"


def parameters_of(owner: nn.Module, attributes: Sequence[str]) -> dict[str, nn.Parameter]:
    """The parameters within these attributes of `owner`. One that two networks share is listed once."""
    prefixes = tuple(f"{attribute}." for attribute in attributes)
    named = owner.named_parameters(remove_duplicate=False)
    chosen = {id(p): (name, p) for name, p in named if f"{name}.".startswith(prefixes)}
    return dict(chosen.values())


def attach(optimizer: Optimizer, parameters: dict[str, nn.Parameter]) -> None:
    """Let `optimizer` move `parameters`, unless it does already and its moments still fit them."""
    moments = {name: pair[0] for name, pair in optimizer.moments.items()}
    are_same = list(map(id, parameters.values())) == list(map(id, optimizer.parameters.values()))
    if not (are_same and _layouts(parameters) == _layouts(moments)):
        optimizer.attach(parameters)


def check_optimized(owner: nn.Module, optimized: Mapping[str, Sequence[str]]) -> None:
    """Refuse an optimiser that would silently leave something untrained, given the attributes of each."""
    named = (*owner.named_modules(remove_duplicate=False), *owner.named_parameters(remove_duplicate=False))
    parts = [name for name, _ in named if name]
    for name, attributes in optimized.items():
        for attribute in attributes:
            if attribute not in parts and getattr(owner, str(attribute), parts) is not None:
                raise unknown(f"module or parameter for the {name} optimiser", attribute, parts)
        if not parameters_of(owner, attributes):
            raise UsageError(f"the {name} optimiser has no parameters; name the attributes that it moves")


def _layouts(tensors: Mapping[str, Tensor]) -> dict[str, tuple[Any, ...]]:
    return {name: (x.shape, x.stride(), x.dtype, x.device) for name, x in tensors.items()}

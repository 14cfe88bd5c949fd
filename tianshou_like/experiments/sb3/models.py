"""A model of Stable-Baselines3 as one of our policies, critics included."""

import math
import re
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box, Dict, MultiBinary
from torch import nn

from tianshou_like.core.errors import UsageError
from tianshou_like.core.files import PathLike, blaming
from tianshou_like.core.other_names import other_name
from tianshou_like.core.settings import declared, with_former_values
from tianshou_like.core.spaces import Array, leaves
from tianshou_like.envs import make_envs
from tianshou_like.experiments.sb3.archive import SavedModel, SavedNormalizer, read_model, read_normalizer
from tianshou_like.learning import BoxActions, OnPolicy, Policy
from tianshou_like.nets.cnn import CNN, FEATURES
from tianshou_like.nets.mlp import MLP, activation_name
from tianshou_like.policy import ALGORITHMS

Linear = tuple[Array, Array]  # a weight and a bias

_EXTRACTORS = ("FlattenExtractor", "NatureCNN", "CombinedExtractor")
_OUR_EPSILON = 1e-8
_SAME_NAMES = (
    *("gamma", "gae_lambda", "max_grad_norm", "target_kl"),
    *("tau", "target_entropy", "target_noise_clip"),
)


def import_sb3(path: PathLike, env: Any, *, vec_normalize: PathLike | None = None) -> Policy:
    """A policy that acts on raw observations as a saved model of Stable-Baselines3 did.

    It reads PPO, A2C, SAC, TD3, DDPG and DQN, needs no Stable-Baselines3, and runs no code from the files.

    Args:
        path: The zip that `model.save` wrote.
        env: The model's env, for its spaces: as for `make_envs`, or anything that has the two spaces.
        vec_normalize: The file that `VecNormalize.save` wrote, if the model was trained behind one.
    """
    model = read_model(path)
    normalizer = None if vec_normalize is None else read_normalizer(vec_normalize)
    spaces = _spaces(env)
    with blaming(path):
        _check_spaces(model, *spaces)
        name = _algorithm(model)
        cls = ALGORITHMS[name]
        # Only an on-policy model shows this.
        if cls.on_policy and normalizer is None and model.data.get("_last_original_obs") is not None:
            raise UsageError(f"{path} was trained behind a VecNormalize; give its file as vec_normalize")
        settings = with_former_values(cls, _settings(model, name, spaces[0], normalizer))
        policy = cls(*spaces, **{key: value for key, value in settings.items() if key in declared(cls)})
        _Converter(model, policy, normalizer).convert(name)
        if normalizer:
            _set_moments(policy, normalizer)
        policy.set_clock(model.data.get("num_timesteps", 0))
    return policy


def _cannot_convert(what: str) -> UsageError:
    return UsageError(f"this model cannot be imported, as it has {what}")


def _spaces(env: Any) -> tuple[Space[Any], Space[Any]]:
    for prefix in ("single_", ""):
        if isinstance(space := getattr(env, f"{prefix}observation_space", None), Space):
            return space, getattr(env, f"{prefix}action_space")
    with make_envs(env) as envs:
        return envs.observation_space, envs.action_space


def _check_spaces(model: SavedModel, observation_space: Space[Any], action_space: Space[Any]) -> None:
    """Compare what no weight's shape shows: the kinds of space, the keys, and the actions' bounds."""
    for name, space in (("observation_space", observation_space), ("action_space", action_space)):
        saved = model.data[name]
        if (kind := _class_name(saved[":type:"])) != type(space).__name__:
            raise UsageError(f"the model's {name} is a {kind}, but the env's is {space}")
    if isinstance(observation_space, Dict):
        text = model.data["observation_space"]["spaces"]
        places = [text.find(repr(key)) for key in observation_space]
        if min(places) < 0 or places != sorted(places):
            raise UsageError(f"the model's observations are {text:.200}, but the env's {observation_space}")
    for bound in ("low", "high") if isinstance(action_space, Box) else ():
        numbers = re.findall(r"[-+]?(?:inf|\d[\d.]*(?:e[-+]?\d+)?)", model.data["action_space"][bound])
        theirs, ours = np.array(numbers, float), getattr(action_space, bound).ravel()
        if len(theirs) == len(ours) and not np.allclose(theirs, ours, 1e-4, 1e-7):
            raise UsageError(f"the model's actions have {bound}={theirs}, but the env's have {ours}")


def _algorithm(model: SavedModel) -> str:
    data, module = model.data, model.data["policy_class"].get("__module__")
    if module == "stable_baselines3.common.policies" and "cg_max_steps" not in data:
        return "ppo" if "clip_range" in data else "a2c"
    if module == "stable_baselines3.td3.policies":
        return "td3" if "critic.qf1.0.weight" in model.weights else "ddpg"
    if module in ("stable_baselines3.sac.policies", "stable_baselines3.dqn.policies"):
        return module.split(".")[1]
    raise _cannot_convert(f"a policy class from {module}, or an algorithm other than Stable-Baselines3's six")


def _class_name(text: Any) -> str:
    """The last name in "<class 'module.Name'>"."""
    return str(text).removesuffix("'>").rpartition(".")[2]


def _settings(model: SavedModel, name: str, space: Space[Any], normalizer: Any) -> dict[str, Any]:
    data, weights = model.data, model.weights
    options = data.get("policy_kwargs", {})
    if (extractor := _class_name(options.get("features_extractor_class", "NatureCNN"))) not in _EXTRACTORS:
        raise _cannot_convert(f"the custom features_extractor_class {extractor}")
    if data.get("use_sde"):
        raise _cannot_convert("use_sde=True")
    has_images = any(".cnn." in key for key in weights)
    if has_images and not options.get("normalize_images", True):
        raise _cannot_convert("normalize_images=False")
    is_on_policy = name in ("ppo", "a2c")
    activation = _class_name(options.get("activation_fn", "Tanh" if is_on_policy else "ReLU"))
    is_torchs = str(options.get("activation_fn", "<class 'torch.nn.")).startswith("<class 'torch.nn.")
    if not (is_torchs and activation_name(activation)):
        raise _cannot_convert(f"the activation_fn {activation}")

    def widths(prefix: str, *, with_last: bool = False) -> list[int]:
        sizes = [len(weights[f"{layer}.bias"]) for layer in _layers(weights, prefix)]
        return sizes if with_last else sizes[:-1]

    normalizes = bool(normalizer and normalizer.obs)
    settings = _same_settings(name, data) | {
        "activation": activation_name(activation),
        "normalize_obs": normalizes,
        "normalize_bytes": normalizes,
        "integer_ids": not normalizes,  # bytes are divided by 255 only in an image
        "obs_clip": normalizer.clip_obs if normalizes else 10.0,
        "critic_hidden_sizes": widths("critic.qf0"),
        "n_critics": len({key.split(".")[1] for key in weights if key.startswith("critic.qf")}),
    }
    if is_on_policy:
        return settings | {
            "hidden_sizes": widths("mlp_extractor.policy_net", with_last=True),
            "critic_hidden_sizes": widths("mlp_extractor.value_net", with_last=True),
            "normalize_returns": bool(normalizer and normalizer.returns),
            "share_encoder": False
            if has_images and not options.get("share_features_extractor", True)
            else None,
        }
    if name == "dqn":
        return settings | {"hidden_sizes": widths("q_net.q_net"), "epsilon": data["exploration_rate"]}
    hidden = widths("actor.latent_pi", with_last=True) if name == "sac" else widths("actor.mu")
    return settings | {"hidden_sizes": hidden}


def _same_settings(name: str, data: dict[str, Any]) -> dict[str, Any]:
    """The numbers among a model's attributes that carry over as they are, under our names."""
    rows = filter(None, (other_name(key, declared(ALGORITHMS[name])) for key in data))
    names = {row.theirs: row.ours for row in rows if row.ours == "alpha" or not row.difference}
    names |= {key: key for key in _SAME_NAMES}
    return {ours: data[theirs] for theirs, ours in names.items() if isinstance(data.get(theirs), int | float)}


def _layers(weights: dict[str, Array], prefix: str) -> list[str]:
    """The names of the layers with weights in the nn.Sequential `prefix`, in order."""
    found = (re.fullmatch(rf"{re.escape(prefix)}\.(\d+)\.weight", name) for name in weights)
    return [f"{prefix}.{index}" for index in sorted(int(match[1]) for match in found if match)]


class _Converter:
    """Copies a model's weights into a policy, and refuses any that find no place there."""

    def __init__(self, model: SavedModel, policy: Any, normalizer: SavedNormalizer | None) -> None:
        self._data, self._weights, self._policy = model.data, model.weights, policy
        self._unused = set(model.weights)
        returns = normalizer and normalizer.returns
        self._reward_unit = math.sqrt(returns.var + normalizer.epsilon) if normalizer and returns else 1.0

    def convert(self, name: str) -> None:
        """Fill every network of the policy, whose algorithm is `name`."""
        with torch.no_grad():
            if isinstance(self._policy, OnPolicy):
                self._on_policy()
            elif name == "dqn":
                for net in ("q_net", "q_net_target"):
                    layers = self._in_env_units(self._sequence(f"{net}.q_net"))
                    self._fill(getattr(self._policy, net), layers, f"{net}.features_extractor")
            else:
                self._actor_critic(name)
        if unused := sorted(key for key in self._unused if not key.startswith("features_extractor.")):
            raise _cannot_convert(f"weights that our {name.upper()} has no place for, such as {unused[0]}")

    def _on_policy(self) -> None:
        policy = self._policy
        weight, bias = self._take("action_net")
        if isinstance(policy.actions, BoxActions):  # theirs acts in the env's units
            radius = np.where(policy.actions.radius > 0, policy.actions.radius, 1)
            _check_shape("log_std", self._weights["log_std"], radius.shape)
            weight, bias = weight / radius[:, None], (bias - policy.actions.centre) / radius
            _assign(policy.log_std, self._pop("log_std") - np.log(radius), "log_std")
        elif isinstance(policy.action_space, MultiBinary):  # theirs has one logit a bit, and ours two
            weight, bias = (np.stack([0 * x, x], 1).reshape(-1, *x.shape[1:]) for x in (weight, bias))
        actor = [*self._sequence("mlp_extractor.policy_net"), (weight, bias)]
        critic = [*self._sequence("mlp_extractor.value_net"), self._take("value_net")]
        self._fill(policy.actor, actor, "pi_features_extractor", policy.body)
        self._fill(policy.critic, critic, "vf_features_extractor", policy.body)

    def _actor_critic(self, name: str) -> None:
        policy = self._policy
        if name == "sac":
            head = [np.concatenate(pair) for pair in zip(self._take("actor.mu"), self._take("actor.log_std"))]
            self._fill(
                policy.actor, [*self._sequence("actor.latent_pi"), tuple(head)], "actor.features_extractor"
            )
            if policy.alpha == "auto":
                _assign(policy.log_alpha, self._pop("log_ent_coef") + math.log(self._reward_unit), "ent_coef")
            else:
                policy.alpha = float(self._pop("ent_coef_tensor")) * self._reward_unit
        else:
            for net in ("actor", "actor_target"):
                self._fill(getattr(policy, net), self._sequence(f"{net}.mu"), f"{net}.features_extractor")
        for theirs, is_target in (("critic", False), ("critic_target", True)):
            for index, critic in enumerate(policy.critics.networks(target=is_target)):
                layers = self._in_env_units(self._sequence(f"{theirs}.qf{index}"))
                self._fill(critic, layers, f"{theirs}.features_extractor")

    def _in_env_units(self, layers: list[Linear]) -> list[Linear]:
        """A critic that learned from normalised rewards, as one of the env's own."""
        weight, bias = layers[-1]
        return [*layers[:-1], (weight * self._reward_unit, bias * self._reward_unit)]

    def _fill(self, net: nn.Module, layers: list[Any], extractor: str, body: nn.Module | None = None) -> None:
        """Give the MLP of `net` these layers, and its CNN, or that in `body`, those of their `extractor`."""
        cnn = next((part for part in (body or net).modules() if isinstance(part, CNN)), None)
        (weight, bias), column = layers[0], 0
        for width, padding in self._fill_cnn(cnn, extractor):
            column += width
            weight = np.insert(weight, [column] * padding, 0, 1)
            column += padding
        mlp = next(part for part in net.modules() if isinstance(part, MLP))
        linears = [layer for layer in mlp.layers if isinstance(layer, nn.Linear)]
        for linear, arrays in zip(linears, [(weight, bias), *layers[1:]], strict=True):
            _assign_layer(linear, arrays, "a linear layer")

    def _fill_cnn(self, cnn: CNN | None, extractor: str) -> list[tuple[int, int]]:
        """For each array of the observations, the width of their features, and how much wider ours are."""
        codec, spans = self._policy.codec, []
        towers = iter(cnn.towers if cnn else ())
        for place, leaf in enumerate(leaves(codec.space)):
            prefix = f"{extractor}.extractors.{leaf.path[0]}" if leaf.path else extractor
            has_cnn = f"{prefix}.cnn.0.weight" in self._weights
            is_their_image = (
                leaf.dtype == np.uint8 and len(leaf.shape) == 3 and (leaf.space.high == 255).all()
            )
            if not has_cnn == is_their_image == (place in codec.images):
                raise _cannot_convert(f"no Nature CNN for the image {leaf.name('obs')}")
            if not has_cnn:
                spans.append((codec.width_of(place), 0))
                continue
            tower: Any = next(towers)
            for ours, theirs in zip((tower.conv1, tower.conv2, tower.conv3), self._sequence(f"{prefix}.cnn")):
                _assign_layer(ours, theirs, "a convolution")
            weight, bias = self._take(f"{prefix}.linear.0")
            if (padding := FEATURES - len(bias)) < 0:
                raise _cannot_convert(f"a CNN with {len(bias)} features, more than {FEATURES}")
            # Ours flattens with the channels last. Its further units are zero, and so stay unused.
            weight = (
                weight.reshape(len(bias), tower.conv3.out_channels, -1).swapaxes(1, 2).reshape(len(bias), -1)
            )
            padded = np.pad(weight, ((0, padding), (0, 0))), np.pad(bias, (0, padding))
            _assign_layer(tower.linear, padded, "the CNN's last layer")
            spans.append((len(bias), padding))
        return spans

    def _sequence(self, prefix: str) -> list[Linear]:
        return [self._take(layer) for layer in _layers(self._weights, prefix)]

    def _take(self, layer: str) -> Linear:
        return self._pop(f"{layer}.weight"), self._pop(f"{layer}.bias")

    def _pop(self, name: str) -> Array:
        self._unused.discard(name)
        return self._weights[name]


def _assign_layer(layer: Any, arrays: Linear, what: str) -> None:
    _assign(layer.weight, arrays[0], what)
    _assign(layer.bias, arrays[1], what)


def _assign(parameter: torch.Tensor, array: Array, what: str) -> None:
    _check_shape(what, array, tuple(parameter.shape))
    parameter.copy_(torch.tensor(array))


def _check_shape(what: str, array: Array, shape: tuple[int, ...]) -> None:
    if array.shape != shape:
        raise UsageError(
            f"the model does not fit this env: {what} has the shape {array.shape} there, and needs {shape}; "
            "give the env that it was trained on, with the same wrappers and any stacking of frames"
        )


def _set_moments(policy: Any, normalizer: SavedNormalizer) -> None:
    def stored(count: float, mean: Any, var: Any) -> torch.Tensor:
        return torch.from_numpy(np.hstack([count, mean, var - _OUR_EPSILON]))

    if isinstance(policy, OnPolicy) and (returns := normalizer.returns):
        policy.return_moments.set_extra_state(stored(*returns[:2], returns.var + normalizer.epsilon))
    if not normalizer.obs:
        return
    codec, means, variances = policy.codec, [], []
    for place, leaf in enumerate(leaves(codec.space)):
        moments: Any = normalizer.obs.get(str(leaf.path[0]) if leaf.path else None)
        if place in codec.images and moments:
            raise _cannot_convert(f"a VecNormalize that normalises the image {leaf.name('obs')}")
        if place in codec.images:
            continue
        if isinstance(leaf.space, Box) and not moments:
            raise _cannot_convert(f"norm_obs_keys without the Box {leaf.name('obs')}")
        width, unit = codec.width_of(place), 255 if place in codec.bytes else 1
        if moments:
            _check_shape("the mean of vec_normalize", moments.mean.ravel(), (width,))
        means.append(moments.mean.ravel() / unit if moments else np.zeros(width))
        variances.append((moments.var.ravel() + normalizer.epsilon) / unit**2 if moments else np.ones(width))
    # Ours would follow the replayed batches, which would soon outweigh all that the model has seen.
    count = max(one.count for one in normalizer.obs.values()) if policy.on_policy else math.inf
    policy.obs_moments.set_extra_state(stored(count, np.hstack(means), np.hstack(variances)))

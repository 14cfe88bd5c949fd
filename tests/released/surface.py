"""The public names, signatures, attributes, flags and presets, as plain data."""

import contextlib
import importlib
import inspect
import io
import re

from torch import nn

import tianshou_like as tl
from tests.released.envs import ACTIONS, NOISE, OBSERVATIONS
from tianshou_like.cli import main

SUBPACKAGES = (
    *("cli", "collect", "data", "data.datasets", "envs", "experiments", "experiments.export"),
    *("experiments.tuning", "nets", "policy", "training"),
)
ALGORITHMS = ("a2c", "ddpg", "dqn", "ppo", "sac", "td3")
PROTOCOLS = ("__init__", "__len__", "__getitem__", "__contains__", "__enter__", "__exit__", "__call__")
# The class, the observations, the actions and the settings.
POLICIES = {
    "Policy": (tl.Policy, "box", "box", {}),
    "a2c": (tl.A2CPolicy, "box", "discrete", {}),
    "ddpg": (tl.DDPGPolicy, "box", "box", {}),
    "dqn": (tl.DQNPolicy, "box", "discrete", {}),
    "ppo": (tl.PPOPolicy, "box", "box", {}),
    "sac": (tl.SACPolicy, "box", "box", {}),
    "td3": (tl.TD3Policy, "box", "box", {}),
    "ppo-lstm": (tl.PPOPolicy, "box", "box", {"recurrent": "lstm", "critic_hidden_sizes": [3]}),
    "a2c-cnn": (tl.A2CPolicy, "image", "discrete", {"frame_stack": 2, "orthogonal_init": False}),
    "dqn-cnn": (tl.DQNPolicy, "image", "discrete", {"dueling": True}),
    "ddpg-ou-batch-norm": (tl.DDPGPolicy, "nested", "box", {"noise": "ou", "norm": "batch"}),
}


def exports():
    """Each exported object, by its path below the package."""
    found = {name: getattr(tl, name) for name in tl.__all__}
    for subpackage in SUBPACKAGES:
        module = importlib.import_module(f"tianshou_like.{subpackage}")
        found |= {f"{subpackage}.{name}": getattr(module, name) for name in module.__all__}
    return found


def parameters(function):
    """Each parameter as "KIND name" or "KIND name=default"."""
    return [
        f"{p.kind.name} {p.name}" + ("" if p.default is p.empty else f"={p.default!r}")
        for p in inspect.signature(function).parameters.values()
    ]


def describe(exported):
    """A function's parameters, or a class's public bases and members."""
    if not inspect.isclass(exported):
        return {"parameters": parameters(exported)}
    public = exports().values()
    bases = [base for base in exported.__mro__[1:] if base in public or base.__module__ == "builtins"]
    bases += [nn.Module] if issubclass(exported, nn.Module) else []
    own = [base for base in exported.__mro__ if base.__module__.startswith("tianshou_like")]
    names = {name for base in own for name in vars(base) if name[0] != "_" or name in PROTOCOLS}
    members = {name: getattr(exported, name) for name in sorted(names)}
    return {
        "bases": sorted(base.__name__ for base in bases),
        "fields": list(getattr(exported, "_fields", ())),
        "methods": {name: parameters(member) for name, member in members.items() if _is_method(member)},
        "attributes": [name for name, member in members.items() if not _is_method(member)],
    }


def _is_method(member):
    return inspect.isfunction(member) or inspect.ismethod(member)


def build_policy(name, **changes):
    cls, obs, act, settings = POLICIES[name]
    return cls(OBSERVATIONS[obs], ACTIONS[act], **{"seed": 0, **settings, **changes})


def attribute(owner, name):
    """The attribute's value if it is plain, and otherwise only that it is there."""
    value = getattr(owner, name)
    plain = isinstance(value, bool | int | float | str | tuple | tl.Schedule | tl.TrainingDefaults | None)
    return repr(value) if plain else "an object"


def describe_policy(policy):
    children = [name for name, _ in (*policy.named_children(), *policy.named_parameters(recurse=False))]
    names = {*vars(policy), *children, "on_policy", "defaults", "n_step", "reward_clip", "recurrent"}
    return {
        "attributes": {name: attribute(policy, name) for name in sorted(names) if name[0] != "_"},
        "settings": {name: repr(value) for name, value in policy.settings.items()},
        "state_dict": {name: f"{tuple(t.shape)} {t.dtype}" for name, t in policy.state_dict().items()},
        "optimizers": {name: sorted(optimizer.parameters) for name, optimizer in policy.optimizers.items()},
        "state": sorted(policy.get_state()),
        "columns": sorted([*policy.extra_columns, *policy.state_columns]),
    }


def instances():
    """One of each other object that a user holds."""
    seen = []
    settings = {
        "total_steps": 8,
        "start_steps": 4,
        "step_per_collect": 4,
        "eval_episodes": 1,
        "buffer_size": 8,
    }
    result = tl.train(
        "dqn", NOISE, env_kwargs={"act": "discrete"}, callbacks=[seen.append], progress=False, **settings
    )
    trainer = seen[0]
    return {
        "TrainResult": result,
        "EvalRecord": result.evaluations[0],
        "Trainer": trainer,
        "Collector": trainer.collector,
        "CachedReplayBuffer": trainer.collector.buffer,
        "Optimizer": result.policy.optimizers["Q"],
        "MLP": result.policy.q_net,
    }


def output_of(*argv):
    text = io.StringIO()
    with contextlib.redirect_stdout(text), contextlib.suppress(SystemExit):
        main(argv)
    return text.getvalue()


def commands(*verbs):
    """The flags of the command `verbs` and of each below it, as their help lists them."""
    text = output_of(*verbs, "--help")
    options = text.partition("\noptions:\n")[2].partition("\n\n")[0]
    spellings = " ".join(re.findall(r"^  (-.*?)(?:  |$)", options, re.MULTILINE))
    found = {" ".join(verbs): re.findall(r"--[a-z][a-z-]*", spellings)}
    below = re.search(r"^  (?:COMMAND|ACTION)\n((?:    .*\n)+)", text, re.MULTILINE)
    for verb in re.findall(r"^    (\w+)", below[1], re.MULTILINE) if below else ():
        found |= commands(*verbs, verb)
    return found


PRESETS = [
    *(f"{algorithm} {env}" for algorithm in ALGORITHMS for env in ("Pendulum-v1", "InvertedPendulum-v5")),
    *(f"{algorithm} ALE/Pong-v5" for algorithm in ("a2c", "dqn", "ppo")),
    *(f"{algorithm} CartPole-v1 --recurrent lstm" for algorithm in ("a2c", "ppo")),
]


def preset(arguments):
    """Each setting's flag and value, as `tianshou-like settings` prints them."""
    return dict(re.findall(r"^(--\S+) +(.*)$", output_of("settings", *arguments.split()), re.MULTILINE))

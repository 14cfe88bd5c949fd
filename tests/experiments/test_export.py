"""ONNX models against `predict`, in onnxruntime."""

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from torch import nn

import tianshou_like as tl
from tests.training.helpers import train, weights
from tianshou_like.core.spaces import leaves
from tianshou_like.experiments import export_onnx

VECTOR = Box(-3, 3, (3,))
PICTURE = Box(0, 255, (12, 12, 3), np.uint8)
NESTED = Dict(
    {
        "arm": Tuple([Box(-1, 3, (2, 2), np.float64), Discrete(3, start=-1)]),
        "bits": MultiBinary((2, 2)),
        "bytes": Box(0, 255, (3,), np.uint8),
        "dials": MultiDiscrete([[2, 3]], start=[[5, -2]]),
        "one": Box(-1, 1, ()),
    }
)
LOPSIDED = Box(np.float32([0, -40]), np.float32([1, 10]))


class Noise(gym.Env):
    """Random observations, on which a few steps of training leave every weight and statistic changed."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space
        observation_space.seed(0)

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 1.0, False, False, {}


def trained(algorithm, observed, acted, **settings):
    settings = {"total_steps": 60, "eval_every": None, "hidden_sizes": (16,)} | settings
    return shaken(train(algorithm, env=lambda: Noise(observed, acted), **settings).policy)


def shaken(policy):
    """`policy` with noise on its weights, so that actions vary, and some reach their bounds."""
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for parameter in policy.parameters():
            fan_in = parameter[0].numel() if parameter.ndim > 1 else parameter.numel()
            parameter += torch.randn(parameter.shape, generator=generator) / fan_in**0.5 / 2
    return policy


def check(policy, path, *, mask=False, rows=8):
    """Play `rows` episodes side by side as docs/deploying.md does, and compare with an agent for each."""
    before = weights(policy)
    export_onnx(policy, path / "p.onnx", mask=mask)
    assert weights(policy) == before
    session = onnxruntime.InferenceSession(path / "p.onnx", providers=["CPUExecutionProvider"])
    types = {"tensor(float)": np.float32, "tensor(int64)": np.int64}
    stateful = [port for port in session.get_inputs() if port.name.startswith("state.")]
    state = {port.name: np.zeros((rows, *port.shape[1:]), types[port.type]) for port in stateful}
    agents, space, rng, seen = (
        [policy.agent() for _ in range(rows)],
        policy.observation_space,
        np.random.default_rng(1),
        [],
    )
    space.seed(1)
    for _ in range(5):
        batch = [space.sample() for _ in agents]
        masks = [rng.permutation(policy.action_space.n) < 2 if mask else None for _ in agents]
        for obs in batch:
            if isinstance(obs, dict) and "action_mask" in obs:
                obs["action_mask"][rng.integers(4)] = 1
        feed = {
            ".".join(map(str, ("obs", *x.path))): np.array([x.pick(o) for o in batch]) for x in leaves(space)
        }
        feed |= state | ({"mask": np.array(masks)} if mask else {})
        actions, *following = session.run(["action", *(f"next_{name}" for name in state)], feed)
        state = dict(zip(state, following))
        expected = np.array([agent.predict(o, mask=m) for agent, o, m in zip(agents, batch, masks)])
        np.testing.assert_allclose(actions, expected, rtol=1e-4, atol=1e-4, strict=True)
        assert all(policy.action_space.contains(np.asarray(action)) for action in actions)
        seen += list(actions)
    assert len(np.unique(seen, axis=0)) > 1
    return session


@pytest.mark.parametrize(
    ("algorithm", "observed", "acted", "settings"),
    [
        ("ppo", Box(990, 1010, (3,), np.float64), Box(-np.inf, np.inf, (2,)), {"normalize_obs": True}),
        ("a2c", VECTOR, Box(-0.3, 0.7, (2, 2), np.float64), {"normalize_obs": False, "activation": "gelu"}),
        ("ppo", Discrete(7, start=3), MultiDiscrete([3, 4], start=[-1, 2]), {}),
        ("a2c", VECTOR, MultiBinary((2, 3)), {"norm": "layer", "activation": "mish"}),
        ("ppo", VECTOR, Box(-5, 5, (2,), np.int32), {"norm": "rms", "activation": "silu"}),
        ("sac", VECTOR, Box(-2, 2, ()), {"norm": "batch", "activation": "elu"}),
        ("td3", Dict({"p": PICTURE, "v": VECTOR}), LOPSIDED, {"noise": "ou"}),
        ("dqn", VECTOR, Discrete(6), {"frame_stack": 4, "dueling": True}),
        ("ppo", Box(0, 255, (36, 40), np.uint8), LOPSIDED, {"frame_stack": 4}),
        ("sac", NESTED, LOPSIDED, {"frame_stack": 3}),
        ("dqn", VECTOR, Discrete(6, start=2), {"recurrent": "lstm", "recurrent_size": 6, "seq_len": 2}),
        ("td3", NESTED, LOPSIDED, {"recurrent": "gru", "seq_len": 2, "burn_in": 1, "frame_stack": 2}),
        (
            "sac",
            VECTOR,
            Box(np.int32([-3, 2, 0]), np.int32([3, 2, 1]), dtype=np.int32),
            {"recurrent": "gru", "seq_len": 2, "burn_in": 0},
        ),
        ("ppo", NESTED, LOPSIDED, {"recurrent": "lstm", "recurrent_size": 6}),
        (
            "a2c",
            Tuple([VECTOR, PICTURE]),
            LOPSIDED,
            {"recurrent": "gru", "recurrent_size": 6, "frame_stack": 2, "lr": 1e-5},  # or the core saturates
        ),
    ],
)
def test_spaces_layers_pictures_and_memory(tmp_path, algorithm, observed, acted, settings):
    check(trained(algorithm, observed, acted, **settings), tmp_path)


@pytest.mark.parametrize("algorithm", ["dqn", "ppo"])
def test_masks_beside_and_inside_the_observation(tmp_path, algorithm):
    cls = {"dqn": tl.DQNPolicy, "ppo": tl.PPOPolicy}[algorithm]
    check(cls(VECTOR, Discrete(4, start=1), seed=0), tmp_path, mask=True)
    check(
        cls(Dict({"v": VECTOR, "action_mask": MultiBinary(4)}), Discrete(4), seed=0, frame_stack=2), tmp_path
    )


class Custom(nn.Module):
    def __init__(self, finish=lambda x: x):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.net = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 2))
        self.finish = finish

    def forward(self, obs):
        return self.finish(self.net(obs["v"]))


def custom(finish):
    return tl.TD3Policy(Dict({"v": VECTOR}), LOPSIDED, actor=Custom(finish), seed=0)


def test_a_custom_module_and_one_that_fixes_the_batch_size(tmp_path):
    check(custom(torch.sin).train(), tmp_path)
    with pytest.warns(UserWarning, match="one observation at a time"):
        check(custom(lambda x: x.reshape(len(x), 2)), tmp_path, rows=1)


def test_an_observation_that_the_network_ignores_is_still_an_input(tmp_path):
    check(tl.TD3Policy(Dict({"v": VECTOR, "w": VECTOR}), LOPSIDED, actor=Custom(), seed=0), tmp_path)


class Contrary(tl.DQNPolicy):
    def act(self, obs, **options):
        return super().act(-obs, **options)


@pytest.mark.parametrize(
    ("policy", "options", "message"),
    [
        (lambda: custom(lambda x: x if x.sum() > 0 else -x), {}, "differs from the policy"),
        (lambda: custom(torch.special.i0), {}, "cannot be exported to ONNX opset 17.*i0"),
        (lambda: Contrary(VECTOR, Discrete(2)), {}, "Contrary overrides act"),
        (lambda: tl.Policy(VECTOR, Discrete(2)), {}, "must implement greedy"),
        (lambda: tl.SACPolicy(VECTOR, LOPSIDED), {"mask": True}, "masks need a Discrete"),
        (lambda: "runs/a", {}, "must be a Policy"),
    ],
)
def test_what_cannot_be_exported_is_refused_and_leaves_the_old_file(tmp_path, policy, options, message):
    (tmp_path / "p.onnx").write_text("old")
    with pytest.raises(tl.UsageError, match=message):
        export_onnx(policy(), tmp_path / "p.onnx", **options)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]

"""A model that Stable-Baselines3 saved acts here as it does there, and no code in its files is run."""

import base64
import io
import json
import pickle
import subprocess
import sys
import zipfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from torch import nn

import tianshou_like as tl
from tests.policy.helpers import observations
from tianshou_like import import_sb3
from tianshou_like.core.spaces import tree_map

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:stable_baselines3")

VECTOR = Box(-50, 50, (5,))
PICTURE = Box(0, 255, (36, 40, 3), np.uint8)
MIXED = Dict(arm=Box(-5, 5, (2, 2)), bits=MultiBinary(2), mode=Discrete(3), ram=Box(0, 255, (3,), np.uint8))
OBSERVED = {"vector": VECTOR, "choice": Discrete(6), "picture": PICTURE, "dict": MIXED}
OBSERVED["dict-with-picture"] = Dict(arm=VECTOR, eye=Box(0, 255, (1, 36, 36), np.uint8), mode=Discrete(3))
BOX = Box(np.float32([-2, 0]), np.float32([2, 3]))
ALGORITHMS = ("PPO", "A2C", "SAC", "TD3", "DDPG", "DQN")


class Random(gym.Env):
    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space
        observation_space.seed(0)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), self.np_random.normal(3, 20), False, False, {}


def saved(name, folder, obs=VECTOR, act=None, normalize=None, layers=None, **options):
    """A model with well-spread weights, its env and VecNormalize, and the arguments that import it."""
    env = Random(obs, act or (Discrete(4) if name == "DQN" else BOX))
    vec = DummyVecEnv([lambda: env])
    vec = vec if normalize is None else VecNormalize(vec, **normalize)
    kind = "MultiInput" if isinstance(obs, Dict) else "Cnn" if obs == PICTURE else "Mlp"
    options |= {"n_steps": 8} if name in ("PPO", "A2C") else {"buffer_size": 20, "learning_starts": 99}
    options |= {"batch_size": 8, "n_epochs": 1} if name == "PPO" else {}
    layers = {"net_arch": [12, 7]} | (layers or {})
    model = getattr(sb3, name)(f"{kind}Policy", vec, policy_kwargs=layers, seed=0, **options).learn(8)
    with torch.no_grad():
        for parameter in model.policy.parameters():
            parameter += torch.randn_like(parameter) * (
                0.3 if parameter.ndim == 1 else parameter[0].numel() ** -0.5
            )
    model.save(folder / "model.zip")
    if normalize is not None:
        vec.save(folder / "vec.pkl")
    return model, env, {"vec_normalize": None if normalize is None else folder / "vec.pkl"}


def assert_imported(name, folder, *arguments, **options):
    model, env, normalizer = saved(name, folder, *arguments, **options)
    import_sb3(folder / "model", env, **normalizer).save(folder / "policy.h5")
    policy = tl.load_policy(folder / "policy.h5", backend="torch")
    assert type(policy).__name__ == f"{name}Policy"
    obs = observations(env.observation_space, 30, np.random.default_rng(0))
    vec = model.get_vec_normalize_env()
    theirs = obs if vec is None else vec.normalize_obs(tree_map(np.copy, obs))
    act = policy.predict_batch(obs)
    np.testing.assert_allclose(act, model.predict(theirs, deterministic=True)[0], rtol=0, atol=1e-5)

    unit = np.sqrt(vec.ret_rms.var + vec.epsilon) if vec and vec.norm_reward else 1
    tensors = model.policy.obs_to_tensor(theirs)[0]
    with torch.no_grad():
        if policy.on_policy:
            got, wanted = policy.predict_value(obs), model.policy.predict_values(tensors)[:, 0]
        elif name == "DQN":
            got, wanted = policy.predict_q(obs), model.q_net(tensors)
        else:
            scaled = torch.tensor(model.policy.scale_action(act))
            got, wanted = policy.predict_q(obs, act), torch.cat(model.critic(tensors, scaled), 1).amin(1)
    assert wanted.std() > 1e-3
    np.testing.assert_allclose(got / unit, wanted, rtol=1e-4, atol=1e-4)
    return model, policy, obs


@pytest.mark.parametrize("observed", OBSERVED)
@pytest.mark.parametrize("name", ALGORITHMS)
def test_each_algorithm_and_kind_of_observation(name, observed, tmp_path):
    assert_imported(name, tmp_path, OBSERVED[observed])


@pytest.mark.parametrize("name", ALGORITHMS)
@pytest.mark.parametrize(
    ("obs", "normalize"),
    [
        (VECTOR, {}),
        (MIXED, {"norm_obs_keys": ["arm", "ram"], "clip_obs": 0.7, "epsilon": 0.1, "norm_reward": False}),
        (VECTOR, {"norm_obs": False}),
    ],
)
def test_the_statistics_of_vec_normalize(name, obs, normalize, tmp_path):
    assert_imported(name, tmp_path, obs, normalize=normalize)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("PPO", {"layers": {"net_arch": {"pi": [9], "vf": [4, 5, 6]}, "activation_fn": nn.SELU}}),
        ("PPO", {"layers": {"net_arch": []}, "act": MultiDiscrete([2, 3])}),
        ("A2C", {"act": MultiBinary(3), "layers": {"activation_fn": nn.LeakyReLU}}),
        ("PPO", {"act": Discrete(3), "obs": PICTURE, "layers": {"share_features_extractor": False}}),
        ("SAC", {"obs": PICTURE, "layers": {"share_features_extractor": True}}),
        ("SAC", {"layers": {"net_arch": {"pi": [9], "qf": [4, 5]}, "n_critics": 3}, "ent_coef": 0.1}),
        ("TD3", {"layers": {"net_arch": {"pi": [], "qf": [4]}, "activation_fn": nn.Tanh}}),
        ("DQN", {"obs": PICTURE, "layers": {"features_extractor_kwargs": {"features_dim": 20}}}),
    ],
)
def test_other_networks(name, options, tmp_path):
    assert_imported(name, tmp_path, **options)


def test_exploration_targets_and_settings_carry_over(tmp_path):
    model, policy, obs = assert_imported("PPO", tmp_path, gamma=0.9, ent_coef=0.02, learning_rate=1e-4)
    assert (policy.gamma, policy.entropy_weight, policy.lr, policy.env_steps) == (0.9, 0.02, 1e-4, 8)
    theirs = model.policy.get_distribution(torch.tensor(obs)).distribution.stddev.detach()
    np.testing.assert_allclose(policy.predict_distribution(obs).stddev, theirs, rtol=1e-5)

    model, policy, obs = assert_imported("SAC", tmp_path, ent_coef="auto_0.3", tau=0.02)
    assert (float(policy.temperature), policy.tau) == (pytest.approx(0.3), 0.02)
    obs, act = torch.tensor(obs), torch.ones(30, 2)
    wanted = torch.cat(model.critic_target(obs, act), 1).T
    torch.testing.assert_close(policy.q_values(obs, act, target=True), wanted)


class Mine(BaseFeaturesExtractor):
    def __init__(self, observation_space):
        super().__init__(observation_space, 5)

    def forward(self, obs):
        return -obs


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("PPO", {"layers": {"features_extractor_class": Mine}}, "features_extractor_class Mine"),
        ("SAC", {"use_sde": True}, "use_sde"),
        ("PPO", {"layers": {"activation_fn": nn.PReLU}}, "activation_fn PReLU"),
        ("TD3", {"layers": {"n_critics": 3}}, "no place for, such as critic.qf2"),
        ("DQN", {"obs": Box(0, 255, (8, 8, 3), np.uint8)}, "no Nature CNN for the image obs"),
        ("PPO", {"obs": MIXED, "normalize": {"norm_obs_keys": ["arm"]}}, r"without the Box obs\['ram'\]"),
    ],
)
def test_what_cannot_be_converted_is_refused_by_name(name, options, message, tmp_path):
    _, env, normalizer = saved(name, tmp_path, **options)
    with pytest.raises(tl.UsageError, match=message):
        import_sb3(tmp_path / "model.zip", env, **normalizer)


def test_another_env_and_a_missing_normaliser_are_refused(tmp_path):
    _, env, normalizer = saved("PPO", tmp_path, normalize={})
    with pytest.raises(tl.UsageError, match="give its file as vec_normalize"):
        import_sb3(tmp_path / "model.zip", env)
    for other, message in [
        (Random(VECTOR, Box(-1, 1, (2,))), r"actions have low=\[-2"),
        (Random(Box(-1, 1, (6,)), BOX), "does not fit this env"),
        ("CartPole-v1", "action_space is a Box"),
    ]:
        with pytest.raises(tl.UsageError, match=message):
            import_sb3(tmp_path / "model.zip", other, **normalizer)
    (tmp_path / "cut.zip").write_bytes((tmp_path / "model.zip").read_bytes()[:999])
    with pytest.raises(tl.FileFormatError, match=r"cut\.zip.*no whole zip"):
        import_sb3(tmp_path / "cut.zip", env, **normalizer)
    with pytest.raises(tl.FileFormatError, match=r"model\.zip"):
        import_sb3(tmp_path / "model.zip", env, vec_normalize=tmp_path / "model.zip")


class Touch:
    """Unpickling it makes a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def rewritten(path, name, content):
    with zipfile.ZipFile(path) as archive:
        members = {member: archive.read(member) for member in archive.namelist()} | {name: content}
    with zipfile.ZipFile(path, "w") as archive:
        for member, data in members.items():
            archive.writestr(member, data)


def test_no_pickle_in_either_file_runs_code(tmp_path):
    model, env, normalizer = saved("PPO", tmp_path, normalize={})
    path, touch = tmp_path / "model.zip", Touch(tmp_path / "touched")
    wanted = import_sb3(path, env, **normalizer).predict(np.ones(5))

    data = json.loads(zipfile.ZipFile(path).read("data"))
    for value in data.values():
        if isinstance(value, dict) and ":serialized:" in value:
            value[":serialized:"] = base64.b64encode(pickle.dumps(touch)).decode()
    rewritten(path, "data", json.dumps(data))
    vec = model.get_vec_normalize_env()
    vec.note = touch
    vec.save(tmp_path / "vec.pkl")
    assert (import_sb3(path, env, **normalizer).predict(np.ones(5)) == wanted).all()

    torch.save(model.policy.state_dict() | {"extra": touch}, weights := io.BytesIO())
    rewritten(path, "policy.pth", weights.getvalue())
    with pytest.raises(tl.FileFormatError, match="hold code, which is never run"):
        import_sb3(path, env, **normalizer)
    assert not touch.path.exists()


def test_the_command_needs_no_stable_baselines3(tmp_path):
    vec = VecNormalize(DummyVecEnv([lambda: gym.make("Pendulum-v1")]))
    model = sb3.A2C("MlpPolicy", vec, seed=0).learn(50)
    model.save(tmp_path / "model.zip")
    vec.save(tmp_path / "vec.pkl")
    code = "import sys; sys.modules['stable_baselines3'] = None\n"
    code += "from tianshou_like.cli import main; sys.exit(main())"
    words = ["import-sb3", "model.zip", "Pendulum-v1", "policy.h5", "--vec-normalize", "vec.pkl"]
    subprocess.run([sys.executable, "-c", code, *words], cwd=tmp_path, check=True)
    obs = np.float32([0.6, 0.8, 2])
    wanted = model.predict(vec.normalize_obs(obs), deterministic=True)[0]
    np.testing.assert_allclose(tl.load_policy(tmp_path / "policy.h5").predict(obs), wanted, atol=1e-5)

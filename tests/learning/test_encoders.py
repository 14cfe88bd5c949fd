"""`encoder`, `share_encoder` and `normalize_obs`, for every algorithm and for a user's."""

import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium.spaces import Box
from torch import nn

import tianshou_like as tl
from examples.new_algorithm import Reinforce
from examples.tqc import TQC
from tests.experiments.test_export import check
from tests.policy.helpers import CLASSES, assert_same_weights, batch_for, inputs, learn, make, weights

KINDS = [*((name, {}) for name in CLASSES), (TQC, {"n_quantiles": 5})]
RECURRENT = [("ppo", {"recurrent": "lstm"}), ("a2c", {"recurrent": "gru"})]


class Encoder(nn.Module):
    def __init__(self, space, width=7):
        super().__init__()
        self.linear = nn.Linear(space.shape[0], width)

    def forward(self, obs):
        return self.linear(obs).sin()


def trained_encoders(policy):
    return [m for m in policy.modules() if isinstance(m, Encoder) and m.linear.weight.requires_grad]


@pytest.mark.parametrize("share", [False, True])
@pytest.mark.parametrize(("name", "settings"), KINDS + RECURRENT)
def test_an_encoder_is_trained_saved_and_exported(name, settings, share, tmp_path):
    path = {"path": f"{__name__}:Encoder", "kwargs": {"width": 7}}
    settings = settings | {"share_encoder": share, "hidden_sizes": ()}
    by_factory = make(name, encoder=Encoder, **settings)
    by_path = make(
        name, encoder=path, backend="fused" if share and "recurrent" not in settings else "auto", **settings
    )
    encoders = trained_encoders(by_factory)
    networks = [n for n, _ in by_factory.named_children() if n.startswith(("actor", "critic", "q_net"))]
    assert len(encoders) == (1 if share else sum(not n.endswith("_target") for n in networks))
    before = [encoder.linear.weight.clone() for encoder in encoders]
    assert_same_weights(learn(by_factory), learn(by_path), atol=1e-4)
    assert all((encoder.linear.weight != old).any() for encoder, old in zip(encoders, before))

    by_path.save(tmp_path / "p.h5")
    cls = type(by_path)
    with pytest.raises(tl.UsageError, match="has a custom encoder"):
        tl.load_policy(tmp_path / "p.h5", cls=cls)
    loaded = tl.load_policy(tmp_path / "p.h5", cls=cls, encoder=Encoder)
    assert_same_weights(loaded, by_path)
    if share:
        check(loaded, tmp_path)


@pytest.mark.parametrize("name", ["sac", "td3", "ddpg", TQC])
def test_only_the_critics_train_a_shared_encoder(name):
    policy = make(name, encoder=Encoder, share_encoder=True, critic_lr=0, optimizer="adamw")
    before = weights(policy)
    after = weights(learn(policy))
    assert (after["actor.encoder.linear.weight"] == before["actor.encoder.linear.weight"]).all()
    assert (after["actor.head.layers.0.weight"] != before["actor.head.layers.0.weight"]).any()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"share_encoder": True}, "share_encoder needs an encoder"),
        ({"encoder": nn.Identity()}, "one module needs share_encoder"),
        ({"encoder": nn.Linear}, "cannot build encoder"),
        ({"encoder": "torch.nn:Nothing"}, "cannot import 'torch.nn:Nothing'"),
        ({"encoder": lambda space: nn.Flatten(0)}, "a row for each observation"),
    ],
)
def test_an_unfit_encoder_is_refused(settings, message):
    with pytest.raises(tl.UsageError, match=message):
        make("sac", **settings)


@pytest.mark.parametrize(("name", "settings"), [*KINDS, (Reinforce, {})])
def test_normalize_obs(name, settings, tmp_path):
    policy = make(name, Box(990, 1010, (5,)), normalize_obs=True, **settings)
    batch = batch_for(policy)
    batch.obs, batch.obs_next = 1000 + 3 * batch.obs, 1000 + 3 * batch.obs_next
    policy.lr = 0
    policy.update(batch)
    scores = (batch.obs - batch.obs.mean(0)) / batch.obs.std(0)
    np.testing.assert_allclose(inputs(policy, batch.obs), scores, atol=1e-3)

    plain = make(name, policy.observation_space, normalize_obs=False, **settings)
    np.testing.assert_allclose(policy.predict_batch(batch.obs), plain.predict_batch(scores), atol=1e-2)
    policy.save(tmp_path / "p.h5")
    loaded = tl.load_policy(tmp_path / "p.h5", cls=type(policy))
    assert (inputs(loaded, batch.obs) == inputs(policy, batch.obs)).all()
    check(loaded, tmp_path)


def test_float64_observations_can_be_exported_as_float32(tmp_path):
    policy = make("sac", Box(-1, 1, (5,), np.float64))
    tl.export_onnx(policy, tmp_path / "p.onnx", float32_inputs=True)
    obs = batch_for(policy).obs
    (act,) = onnxruntime.InferenceSession(tmp_path / "p.onnx").run(None, {"obs": obs.astype(np.float32)})
    np.testing.assert_allclose(act, policy.predict_batch(obs), atol=1e-4)


def test_the_example_tqc_runs_fused_and_equals_torch():
    fused, plain = (make(TQC, n_critics=3, n_quantiles=7, backend=backend) for backend in ("auto", "torch"))
    assert_same_weights(learn(fused, range(4)), learn(plain, range(4)), atol=3e-5)
    assert (fused.backend, plain.backend) == ("fused", "torch")


def test_the_quantile_loss_on_paper():
    quantiles, samples = torch.tensor([[[0.0, 1.0]]]), torch.tensor([[0.5, 3.0]])
    pairs = [0.25 * 0.125, 0.25 * 2.5, 0.25 * 0.125, 0.75 * 1.5]
    loss = tl.learning.quantile_huber_loss(quantiles, samples, torch.tensor([2.0]))
    assert loss.item() == pytest.approx(2 * np.mean(pairs))

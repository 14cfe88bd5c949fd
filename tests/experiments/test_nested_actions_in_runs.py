"""Dict and Tuple actions from end to end: pools, buffers, datasets, resuming and export."""

import signal
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete

import tianshou_like as tl
from tests.nested_envs import BOXES, CHOICES, MIXED, Echo, Echoes, EchoesInTurns, numbers
from tests.policy.helpers import make
from tests.training.helpers import assert_same_run, in_child, signal_at, train
from tianshou_like.core.spaces import leaves, tree_leaves
from tianshou_like.experiments.export import input_name


def policy_for(envs, name="ppo", **settings):
    return make(name, envs.observation_space, envs.action_space, backend="torch", **settings)


def random_steps(space=MIXED, masks=None, n_step=60):
    with tl.make_envs(partial(Echo, space, masks), seed=0) as envs:
        return tl.record_dataset(policy_for(envs), envs, n_step, random=True, obs_dtype=None)


def assert_same_actions(first, second):
    for ours, theirs in zip(*(tree_leaves(x.transitions().act) for x in (first, second)), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


POOLS = {
    "local": lambda masks: tl.make_envs(partial(Echo, masks=masks), 3, seed=0),
    "workers": lambda masks: tl.make_envs(partial(Echo, masks=masks), 3, seed=0, workers=2),
    "vector": lambda masks: tl.make_envs(gym.vector.SyncVectorEnv([partial(Echo, masks=masks)] * 3), seed=0),
    "teams": lambda masks: tl.make_envs(partial(Echoes, masks), 2, seed=0),
    "turns": lambda masks: tl.make_envs(partial(EchoesInTurns, masks), 2, seed=0),
}


@pytest.mark.parametrize("masks", [None, "flat", "nested", "obs"])
@pytest.mark.parametrize("pool", POOLS)
def test_the_buffer_holds_the_legal_action_that_the_env_received(pool, masks):
    with POOLS[pool](masks) as envs:
        buffer = tl.CachedReplayBuffer(200, envs.num_envs)
        collector = tl.AsyncCollector(policy_for(envs), envs, buffer)
        collector.collect(n_step=30, random=True)
        collector.collect(n_step=30)
    steps = buffer.transitions()
    assert len(steps) >= 60
    assert (numbers(MIXED, steps.act) == (steps.obs_next["echo"] if masks == "obs" else steps.obs_next)).all()
    assert [part.dtype for part in tree_leaves(steps.act)] == [leaf.dtype for leaf in leaves(MIXED)]
    assert set(steps.act["gear"]) == {-1, 0, 1}
    assert set(steps.act["arm"][1][:, 1]) == ({8, 9, 10} if masks else {7, 8, 9, 10})


@pytest.mark.parametrize("masks", [None, "nested", "obs"])
def test_check_env_plays_legal_actions(masks):
    assert not tl.check_env(partial(Echo, masks=masks), n_step=40).findings


def test_a_function_plays_and_its_mistakes_are_named():
    MIXED.seed(0)
    act = MIXED.sample()
    with tl.make_envs(Echo, 2, seed=0) as envs:
        result = tl.evaluate(lambda obs: act, envs, 2)
        np.testing.assert_allclose(result.returns, result.lengths * np.sin(numbers(MIXED, act)).sum())
        with pytest.raises(tl.UsageError, match=r"action\['gear'\] holds 0.5"):
            tl.evaluate(lambda obs: act | {"gear": 0.5}, envs, 2)
        with pytest.raises(tl.UsageError, match=r"action\['switches'\] is in the space but missing"):
            tl.evaluate(lambda obs: np.zeros(11), envs, 2)
        with pytest.raises(tl.DivergenceError, match=r"\(act\['push'\]\) for env 0"):
            tl.evaluate(lambda obs: act | {"push": [np.nan, 10]}, envs, 2)
        with pytest.raises(tl.UsageError, match="keys in the order"):
            tl.evaluate(make("ppo", envs.observation_space, Dict(dict(MIXED))), envs, 2)


@pytest.mark.parametrize("store_obs_next", [True, False])
def test_samples_and_files_keep_each_part_with_its_step(store_obs_next, tmp_path):
    buffer = tl.CachedReplayBuffer(40, store_obs_next=store_obs_next, seed=0)
    buffer.bind(Echo().observation_space, MIXED)
    steps = random_steps().transitions()
    buffer.add(steps)  # which wraps the ring
    buffer.save_hdf5(tmp_path / "b.h5")
    loaded = tl.CachedReplayBuffer.load_hdf5(tmp_path / "b.h5")
    assert_same_actions(buffer, loaded)
    sample = loaded.sample(100)
    assert (numbers(MIXED, sample.act) == sample.obs_next).all()
    sample = loaded.sample(100, n_step=3, gamma=0.0)
    np.testing.assert_allclose(sample.rew, np.sin(numbers(MIXED, sample.act)).sum(1), atol=1e-5)


def test_minari_reads_what_we_write_and_so_do_we(tmp_path):
    buffer = random_steps()
    tl.export_minari(buffer, tmp_path / "echo-v0")
    loaded = tl.import_dataset(tmp_path / "echo-v0")
    assert loaded.action_space == MIXED
    assert_same_actions(buffer, loaded)
    dataset = pytest.importorskip("minari").MinariDataset(tmp_path / "echo-v0" / "data")
    assert (numbers(MIXED, dataset[0].actions) == dataset[0].observations[1:]).all()


def test_bc_clones_a_dataset_of_mixed_actions():
    MIXED.seed(1)
    act = MIXED.sample()
    with tl.make_envs(Echo, seed=0) as envs:
        dataset = tl.record_dataset(lambda obs: act, envs, 40)
    settings = {"total_updates": 400, "hidden_sizes": (16,), "lr": 1e-2, "batch_size": 32, "progress": False}
    policy = tl.train("bc", dataset=dataset, seed=0, **settings).policy
    np.testing.assert_allclose(numbers(MIXED, policy.predict(np.zeros(11))), numbers(MIXED, act), atol=0.2)


def test_a_dataset_is_checked_and_bounded_part_by_part():
    wide = Dict(a=Box(-np.inf, np.inf, (1,)), b=Box(0, 1, (1,)))
    dataset = random_steps(wide)
    settings = {"dataset": dataset, "total_updates": 1, "hidden_sizes": (8,), "backend": "torch"}
    with pytest.warns(UserWarning, match=r"no bounds for act\['a'\]"):
        space = tl.train("iql", progress=False, **settings).policy.action_space
    assert (space["a"].high, space["b"]) == (abs(dataset.transitions().act["a"]).max(), wide["b"])
    with pytest.raises(tl.UsageError, match=r"its act\['b'\] is Box"):
        tl.train("bc", partial(Echo, Dict(a=wide["a"], b=Box(0, 2, (1,)))), **settings)


@pytest.mark.filterwarnings("error:the running episodes were cut", "ignore:this run goes on without")
@pytest.mark.parametrize(
    ("algorithm", "env"),
    [("ppo", partial(Echo, masks="nested")), ("sac", partial(Echo, BOXES)), ("ppo", partial(Echoes, "flat"))],
)
def test_a_killed_run_resumes_to_the_same_bits(algorithm, env, tmp_path):
    whole, run, settings = tmp_path / "whole", tmp_path / "run", {"env": env, "replay": True}
    train(algorithm, whole, **settings)
    assert in_child(lambda: train(algorithm, run, callbacks=[signal_at(190)], **settings)) == -signal.SIGKILL
    tl.resume(run, env=env)
    assert_same_run(run, whole)


@pytest.mark.parametrize(
    ("name", "space", "masks"),
    [("ppo", MIXED, "nested"), ("bc", MIXED, "obs"), ("sac", BOXES, None), ("bc", CHOICES, None)],
)
def test_the_onnx_model_gives_what_predict_gives(name, space, masks, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    dataset = random_steps(space, masks)
    policy, steps = policy_for(dataset, name), dataset.transitions()
    tl.export_onnx(policy, tmp_path / "m.onnx", mask=masks == "nested")
    feed = {input_name(leaf): leaf.pick(steps.obs) for leaf in leaves(policy.observation_space)}
    given = {"mask": steps.mask} if masks == "nested" else {}
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    wanted = policy.predict_batch(steps.obs, **given)
    for ours, theirs in zip(session.run(None, feed | given), tree_leaves(wanted), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4, strict=True)
    if masks:
        assert [port.name for port in session.get_outputs()][2:5] == [
            "action.gear",
            "action.arm.0",
            "action.arm.1",
        ]
        assert steps.mask[np.arange(60), wanted["gear"] + 7].all()


def test_auto_chooses_an_algorithm_that_serves_the_space():
    settings = {"total_steps": 8, "num_envs": 1, "eval_every": None, "progress": False, "backend": "torch"}
    for space, cls in ((BOXES, tl.SACPolicy), (Dict(a=BOXES, b=Discrete(2)), tl.PPOPolicy)):
        assert type(tl.train("auto", partial(Echo, space), **settings).policy) is cls

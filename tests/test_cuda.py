"""Every algorithm on a GPU, against the CPU. Without one, these tests are skipped.

The variable TEST_DEVICE names another kind of device than "cuda".
"""

import os
import signal
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from torch import nn

import tianshou_like as tl
from tests.compiler import test_graphs
from tests.experiments.test_export import NESTED, PICTURE, VECTOR, check, shaken
from tests.policy.helpers import OBS, assert_same_weights, batch_for
from tests.policy.test_contracts import (
    Drift,
    assert_resumes,
    differ,
    each_algorithm,
    each_kind_of_action,
    each_kind_of_run,
    learn,
    make,
    smooth,
    toy_env,
    update,
)
from tests.policy.test_recurrent import collected
from tests.test_learning import CASES as TASKS
from tests.test_learning import Lock, final_return
from tests.training.helpers import at_step, in_child, signal_at, train, weights

GPU = os.environ.get("TEST_DEVICE", "cuda")
pytestmark = [
    pytest.mark.skipif(GPU == "cuda" and torch.cuda.device_count() == 0, reason="needs a CUDA device"),
    pytest.mark.filterwarnings(
        "ignore:this run goes on without the callbacks", "ignore:the running episodes were cut"
    ),
]
GRAPHS = {"device": GPU, "backend": "fused" if GPU == "cuda" else "torch"}
needs_cuda = pytest.mark.skipif(GPU != "cuda", reason="needs CUDA itself")
MIXED = Dict(picture=PICTURE, place=VECTOR, mode=Discrete(3))


@pytest.fixture(autouse=True)
def _exact_cudnn(monkeypatch):
    """By default cuDNN may sum in any order, and outside compiled methods it rounds to 10 bits."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)


@pytest.fixture
def gpu():
    """For the tests of graphs, which here run without their double."""
    if GPU != "cuda":
        pytest.skip("only CUDA has graphs")
    return nullcontext, GRAPHS


globals().update({name: test for name, test in vars(test_graphs).items() if name.startswith("test_")})


@each_kind_of_action
@pytest.mark.parametrize("space", [OBS, MIXED], ids=["vector", "mixed"])
def test_it_computes_what_the_cpu_does(name, kind, space):
    build = partial(make, name, kind, space, normalize_obs=True, **smooth(name))
    gpu, cpu = build(device=GPU), build()
    assert_same_weights(gpu, cpu)
    for seed in range(4):
        batch = batch_for(cpu, seed=seed, masked=kind == "choice", weighted=not cpu.on_policy)
        got, wanted = update(gpu, batch), update(cpu, batch)
        assert got.metrics == pytest.approx(wanted.metrics, rel=2e-4, abs=2e-5)
        if wanted.priorities is not None:
            np.testing.assert_allclose(got.priorities, wanted.priorities, atol=1e-4)
    assert_same_weights(gpu, cpu, atol=3e-5)
    assert differ(gpu, build())
    assert all(parameter.device.type == GPU for parameter in gpu.parameters())
    for seed in (None, 1):
        got, wanted = (p.act(batch.obs, rng=seed and np.random.default_rng(seed)).act for p in (gpu, cpu))
        np.testing.assert_allclose(got, wanted, atol=1e-4)


@pytest.mark.parametrize("cls", [tl.PPOPolicy, tl.A2CPolicy])
@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_a_memory_learns_what_it_does_on_the_cpu(cls, kind):
    policies = []
    for device in (GPU, "cpu"):
        policy, collector = collected(kind, cls=cls, device=device, optimizer_eps=1e-4)
        policy.update(collector.buffer.transitions(), batch_size=11, repeat=2)
        policies.append(policy)
    assert_same_weights(*policies, atol=3e-5)
    assert differ(policies[0], collected(kind, cls=cls)[0])


@each_algorithm
@pytest.mark.parametrize(("first", "second"), [(GPU, "cpu"), ("cpu", GPU)])
def test_training_goes_on_after_a_move_by_file_or_in_memory(name, first, second, tmp_path):
    stayed, moved = (learn(make(name, device=first, optimizer_eps=1e-4)) for _ in range(2))
    moved.save(tmp_path / "policy.h5")
    loaded = tl.load_policy(tmp_path / "policy.h5", device=second)
    np.testing.assert_equal(loaded.get_state(), moved.get_state())
    moved.to(second)
    batch = batch_for(stayed, seed=1)
    learn(stayed, batch)
    for policy in (loaded, moved):
        assert policy.device.type == second
        assert_same_weights(learn(policy, batch), stayed, atol=3e-5)


@each_kind_of_action
def test_onnx_gives_the_actions_of_predict(name, kind, tmp_path):
    policy = shaken(learn(make(name, kind, NESTED))).to(GPU)
    check(policy, tmp_path, mask=kind == "choice")
    assert policy.device.type == GPU


@each_kind_of_run
def test_a_run_resumes_to_the_same_bits(name, kind, steps_from, tmp_path):
    assert_resumes(name, toy_env(kind), steps_from, tmp_path, device=GPU)


class Dropping(nn.Sequential):
    def __init__(self, space):
        super().__init__(nn.Linear(space.shape[0], 8), nn.Dropout(0.3))


@pytest.mark.parametrize(
    ("name", "space", "settings"),
    [
        ("ppo", VECTOR, {"recurrent": "lstm"}),
        ("ppo", Box(0, 255, (84, 84), np.uint8), {"frame_stack": 4, "batch_size": 20}),
        ("dqn", Box(0, 255, (84, 84), np.uint8), {"frame_stack": 4, "batch_size": 32}),
        ("dqn", VECTOR, {"workers": 2}),
    ],
    ids=["lstm", "ppo-pixels", "dqn-pixels", "workers"],
)
def test_so_does_one_with_a_memory_or_pixels_or_workers(name, space, settings, tmp_path):
    assert_resumes(name, partial(Drift, "choice", space), "env", tmp_path, device=GPU, **settings)


@needs_cuda
@pytest.mark.parametrize("backend", ["torch", "fused"])
def test_dropout_follows_the_seed_and_leaves_the_callers_generator_alone(backend):
    runs = []
    for callers_seed in (1, 2):
        torch.manual_seed(callers_seed)
        before = torch.cuda.get_rng_state()
        runs.append(weights(train("dqn", encoder=Dropping, device=GPU, backend=backend).policy))
        assert torch.cuda.get_rng_state().equal(before)
    assert runs[0] == runs[1]


@pytest.mark.parametrize(("name", "env", "settings"), TASKS)
def test_the_last_policy_solves_the_task(name, env, settings):
    score = final_return(name, env, settings | {"device": GPU}, GRAPHS["backend"], seed=0)
    assert score > (0.95 if env is Lock else -0.15)


@needs_cuda  # beside another device the child is forked, which autograd does not survive
@pytest.mark.parametrize(("name", "settings"), [("sac", {"critic_dropout": 0.1}), ("ppo", {})])
def test_a_killed_run_of_graphs_resumes_to_the_same_bits(name, settings, tmp_path):
    run = partial(train, name, **GRAPHS | settings)
    assert in_child(lambda: run(tmp_path, callbacks=[signal_at(190)])) == -signal.SIGKILL
    resumed = tl.resume(tmp_path).policy
    assert resumed.backend == "fused"
    assert weights(resumed) == weights(run().policy)


def test_a_run_of_graphs_with_a_cnn_moves_to_the_cpu_and_back(tmp_path):
    env = partial(Drift, "choice", PICTURE)
    first = train("dqn", tmp_path, env, total_steps=60, **GRAPHS)
    assert weights(tl.load_policy(tmp_path)) == weights(first.policy)
    on_cpu = tl.resume(tmp_path, env=env, total_steps=80, device="cpu")
    back = tl.resume(tmp_path, env=env, total_steps=100)
    assert [(x.policy.device.type, x.policy.backend) for x in (on_cpu, back)] == [
        ("cpu", "torch"),
        (GPU, GRAPHS["backend"]),
    ]
    assert first.updates < on_cpu.updates < back.updates


def test_steps_that_graphs_counted_go_on_counting_on_the_cpu():
    policy = learn(make("sac", **GRAPHS))
    assert learn(policy.to("cpu")).optimizers["critic"].steps == 8


@pytest.mark.parametrize("name", ["sac", "ppo"])
def test_divergence_leaves_the_last_good_checkpoint(name, tmp_path):
    poison = at_step(150, lambda trainer: trainer.policy.get_parameter(critic).data.fill_(torch.nan))
    critic = next(key for key, _ in make(name).named_parameters() if key.startswith("critic"))
    with pytest.raises(tl.DivergenceError):
        train(name, tmp_path, callbacks=[poison], **GRAPHS)
    assert tl.load_policy(tmp_path).env_steps == 100
    assert tl.resume(tmp_path).env_steps == 400


@needs_cuda
def test_running_out_of_memory_leaves_it_too(tmp_path):
    with pytest.raises(MemoryError, match="ran out of memory"):
        train("sac", tmp_path, callbacks=[at_step(150, lambda _: torch.empty(2**42, device=GPU))], **GRAPHS)
    assert tl.resume(tmp_path).env_steps == 400


@needs_cuda
def test_sweeps_and_tuning_work_after_this_process_has_used_cuda(tmp_path):
    learn(make("sac", **GRAPHS))
    settings = {"total_steps": 64, "eval_episodes": 1, **GRAPHS}
    swept = tl.sweep({"algorithms": ["ppo"], "envs": ["CartPole-v1"], **settings}, out=tmp_path / "sweep")
    assert (len(swept.runs), swept.failures) == (1, {})
    tuned = tl.tune(
        "ppo", "CartPole-v1", out=tmp_path / "tune", trials=1, finalists=1, check_seeds=1, **settings
    )
    assert np.isfinite(tuned.returns).all()

"""The executor for a GPU, through a double of the capture. tests/test_cuda.py has the tests on a real one."""

import runpy
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from torch import nn

import tianshou_like as tl
from tests.compiler.graph_double import COUNTS, graphs_on_the_cpu, traffic
from tests.compiler.programs import VALIDATES_BY_A_BRANCH, Program, outcomes
from tests.policy.helpers import BOX, OBS, assert_same_weights, batch_for, observations, update
from tests.policy.test_contracts import each_kind_of_action, make
from tests.policy.test_memory import filled, sample
from tests.policy.test_recurrent import collected
from tests.training.helpers import at_step, train, weights
from tianshou_like.compiler import executor
from tianshou_like.compiler.arguments import convert
from tianshou_like.core.settings import keywords
from tianshou_like.core.spaces import tree_map
from tianshou_like.nets.gpu import Cuda

EXAMPLES = Path(__file__).parents[2] / "examples"
PIXELS = Dict(picture=Box(0, 255, (1, 36, 36), np.uint8), place=OBS, mode=Discrete(3))
# The gradient of a bias ahead of batch norm is rounding error, which Adam's usual epsilon would magnify.
SMALL = {"optimizer_eps": 1e-4, "lr": tl.Schedule(3e-3, 1e-3, 10)}


@pytest.fixture
def gpu():
    """The settings of a policy that replays graphs within the fixture's context."""
    return graphs_on_the_cpu, {"backend": "fused"}


def to_device(tree, policy):
    return tree_map(lambda array: torch.tensor(array, device=policy.device), tree)


def history(policy, updates=4, *, is_on_device=False, **kinds):
    """All that it computes over changing batches, schedules and settings."""
    found = []
    for step in range(updates):
        policy.set_clock(step)
        if step == 2:
            policy.optimizer_eps = 1e-3  # a constant of the tape, while the others are arguments
            for name in {"tau", "entropy_weight"} & keywords(type(policy)).keys():
                setattr(policy, name, 0.3)
        batch = batch_for(policy, seed=step, **kinds)
        if is_on_device:
            wide = {"obs", "obs_next", "act", "sample", "log_prob", "value"} & vars(batch).keys()
            batch = tl.Batch(**vars(batch) | {name: to_device(getattr(batch, name), policy) for name in wide})
        result = update(policy, batch)
        assert {type(value) for value in result.metrics.values()} == {float}
        found.append((policy.act(batch.obs).act, result.metrics, result.priorities, result.updates))
        assert isinstance(found[-1][0], torch.Tensor) == is_on_device
    state = {key: policy.get_state()[key] for key in ("weights", "optimizers")}
    return convert([found, state], torch.Tensor, lambda x: x.numpy(force=True))


def assert_graphs_equal_torch(gpu, build, work=history, on_gpu=None):
    context, settings = gpu
    wanted = work(build(**settings | {"backend": "torch"}))
    with context():
        policy = build(**settings)
        found = (on_gpu or work)(policy)
        assert (policy.backend, policy.backend_reason) == ("fused", None)
    torch.testing.assert_close(found, wanted, rtol=2e-4, atol=2e-5)


@each_kind_of_action
def test_every_algorithm_acts_and_learns_as_in_torch(name, kind, gpu):
    build = partial(make, name, kind, **SMALL)
    assert_graphs_equal_torch(gpu, build, partial(history, masked=kind == "choice"))


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("sac", {"n_critics": 3, "n_target_critics": 2, "actor_every": 2}),
        ("sac", {"critic_dropout": 0.2}),
        ("td3", {"optimizer": "rmsprop", "max_grad_norm": 0.1, "norm": "batch"}),
        ("ppo", {"target_kl": 1e-5, "desired_kl": 1e-3}),
        ("ppo", {"obs": PIXELS}),
        ("dqn", {"obs": PIXELS}),
    ],
    ids=["redq", "dropout", "rmsprop", "kl", "ppo-cnn", "dqn-cnn"],
)
def test_so_do_draws_on_the_cpu_skipped_steps_and_a_cnn(name, settings, gpu):
    assert_graphs_equal_torch(gpu, partial(make, name, **SMALL | settings), partial(history, updates=3))


@pytest.mark.parametrize(
    ("file", "name", "space"), [("tqc", "TQC", BOX), ("new_algorithm", "Reinforce", Discrete(3))]
)
def test_so_does_a_users_algorithm(file, name, space, gpu):
    cls = runpy.run_path(str(EXAMPLES / f"{file}.py"))[name]
    assert_graphs_equal_torch(gpu, partial(cls, OBS, space, hidden_sizes=(8,), seed=0, **SMALL))


@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_so_does_a_memory(kind, gpu):
    def learned(policy):
        for _ in range(2):
            batch = collectors[-1].buffer.transitions()
            metrics = policy.update(batch, batch_size=11, repeat=1).metrics
            collectors[-1].buffer.clear()
            collectors[-1].collect(n_step=22)
        return metrics, batch.actor_state, policy.get_state()["weights"]

    def build(**settings):
        policy, collector = collected(kind, **SMALL | settings)
        collectors.append(collector)
        return policy

    collectors = []
    assert_graphs_equal_torch(gpu, build, learned)


@pytest.mark.parametrize(("name", "core"), [("dqn", "lstm"), ("sac", "gru")])
def test_so_does_a_memory_of_replayed_windows_on_the_device(name, core, gpu):
    def learned(policy, device=None):
        buffer, state, found = filled(policy, device=device), None, []
        for _ in range(4):
            batch = sample(buffer, policy)
            result = policy.update(batch)
            act, state, _ = policy.act(batch.obs, state=state)
            found.append((result.metrics, result.priorities, act, state))
        return convert([found, policy.get_state()["weights"]], torch.Tensor, lambda x: x.numpy(force=True))

    build = partial(make, name, recurrent=core, recurrent_size=4, seq_len=2, burn_in=1, **SMALL)
    assert_graphs_equal_torch(gpu, build, learned, lambda policy: learned(policy, policy.device))


def test_so_does_one_that_learns_from_replay(gpu):
    def trained(settings):
        return train(
            "td3", total_steps=56, recurrent="gru", seq_len=2, burn_in=1, eval_every=None, **settings
        ).policy

    wanted = trained(gpu[1] | {"backend": "torch"})
    with gpu[0]():
        found = trained(gpu[1])
        assert found.backend_reason is None
    assert found.optimizers["actor"].steps > 1
    assert_same_weights(found, wanted, atol=2e-5)


@pytest.mark.parametrize(
    ("name", "kind", "space"),
    [
        *((name, "box", OBS) for name in ("sac", "td3", "flash_sac", "ppo", "trpo")),
        ("a2c", "choice", OBS),
        ("dqn", "choice", OBS),
        ("ppo", "box", PIXELS),
    ],
)
def test_tensors_on_the_device_stay_there_and_teach_the_same(name, kind, space, gpu):
    build, work = partial(make, name, kind, space, **SMALL), partial(history, updates=2)
    assert_graphs_equal_torch(gpu, build, work, partial(work, is_on_device=True))


@pytest.mark.parametrize("name", ["sac", "dqn", "ppo"])
def test_exploring_on_the_device_draws_what_it_does_for_arrays(name, gpu):
    with gpu[0]():
        policy = make(name, **gpu[1])
        obs = observations(OBS, 50, np.random.default_rng(0))
        found, wanted = (
            policy.act(x, rng=np.random.default_rng(1)).act for x in (to_device(obs, policy), obs)
        )
    np.testing.assert_array_equal(found.numpy(force=True), wanted)


def run_program(gpu, function, calls, module=None):
    """Its outcomes are those of torch. Returns why it ran in torch, if it did."""
    context, settings = gpu
    plain = Program(function, module, **settings | {"backend": "torch"})
    calls = convert(calls, torch.Tensor, lambda x: x.to(plain.device))
    wanted = outcomes(plain, calls)
    with context():
        policy = Program(function, module, **settings)
        torch.testing.assert_close(outcomes(policy, calls), wanted)
        return policy.backend_reason


def test_floats_constants_and_writes_to_arguments_and_state_are_replayed(gpu):
    def function(net, x, share):
        x.mul_(1 - share)
        noise = torch.rand(3).to(x.device) + torch.tensor([1.0, 2, 3], device=x.device)
        with torch.no_grad():
            return net(x.data + noise).clamp(-1, share), share * 2 * x.sum()

    calls = [[torch.randn(4, 3), share] for share in (0.1, 0.2, 0.3)]
    assert run_program(gpu, function, calls, nn.Sequential(nn.BatchNorm1d(3), nn.Dropout())) is None


@pytest.mark.parametrize(
    ("function", "reason"),
    [(lambda x: x[x > 0], "x[x > 0]"), (lambda x: x * x.sum().item(), "into Python")],
)
def test_what_waits_for_the_device_runs_in_torch_and_its_trial_leaves_no_trace(function, reason, gpu):
    calls = [[torch.randn(4, 3)] for _ in range(3)]
    net = nn.Sequential(nn.BatchNorm1d(3), nn.Dropout())
    assert reason in run_program(gpu, lambda net, x: function(net(x).detach()), calls, net)


@pytest.mark.skipif(VALIDATES_BY_A_BRANCH, reason="it runs in torch")
def test_an_invalid_distribution_raises_and_later_calls_work(gpu):
    with gpu[0]():
        policy = Program(lambda x: torch.distributions.Normal(x, x).entropy(), **gpu[1])
        ones = torch.ones(2, device=policy.device)
        with pytest.raises(ValueError, match="invalid value"):
            policy.run(-ones)
        assert policy.run(ones).tolist() == pytest.approx([1.41894] * 2, abs=1e-5)
        assert policy.backend == "fused"


@pytest.mark.parametrize("name", ["sac", "ppo"])
def test_a_step_that_diverges_raises_from_its_update_and_moves_nothing(name, gpu):
    with gpu[0]():
        policy = make(name, normalize_obs=False, **gpu[1])
        batch = batch_for(policy)
        update(policy, batch)
        trained = [x for x in policy.parameters() if x.requires_grad]
        before = [x.clone() for x in trained], policy.get_state()["optimizers"]
        with pytest.raises(tl.DivergenceError, match=r"loss is (nan|inf)"):
            update(policy, tl.Batch(**vars(batch) | {"obs": batch.obs * np.nan}))
        torch.testing.assert_close((trained, policy.get_state()["optimizers"]), before, rtol=0, atol=0)
        update(policy, batch)


@pytest.mark.parametrize("name", ["sac", "ppo", "rainbow"])
def test_bfloat16_comes_close_and_keeps_the_weights_float32(name, gpu):
    with gpu[0]():
        exact, graph, eager = (make(name, **gpu[1] | x) for x in ({}, {}, {"backend": "torch"}))
        batch = batch_for(exact)
        graph.act(batch.obs)
        graph.precision = eager.precision = "bfloat16"
        for _ in range(2):
            wanted, found, in_torch = (update(policy, batch).metrics for policy in (exact, graph, eager))
        assert graph.backend == "fused"
    assert found == pytest.approx(in_torch, rel=1e-3, abs=1e-4)
    assert found == pytest.approx(wanted, rel=0.03, abs=0.03)
    assert found != pytest.approx(wanted, rel=1e-5, abs=1e-6)
    assert {x.dtype for x in graph.parameters()} == {torch.float32}


def test_auto_stays_with_torch(gpu):
    with gpu[0]():
        assert "only backend='fused'" in make("sac", **gpu[1] | {"backend": "auto"}).backend_reason


class TestOnlyWithTheDouble:
    @pytest.fixture(autouse=True)
    def _double(self):
        with graphs_on_the_cpu():
            yield

    def test_a_step_of_sac_is_two_calls_with_one_copy_each_way_and_one_wait(self):
        policy = make("sac", backend="fused")
        batch, rng = batch_for(policy), np.random.default_rng(0)
        assert traffic(lambda: policy.act(batch.obs[:1], rng=rng)) == {
            "up": 1,
            "down": 1,
            "waits": 1,
            "replays": 1,
        }
        assert traffic(lambda: policy.update(batch)) == {"up": 1, "down": 1, "waits": 1, "replays": 1}

    @pytest.mark.parametrize("name", ["sac", "ppo"])
    def test_acting_on_the_device_never_waits(self, name):
        policy, rng = make(name, backend="fused"), np.random.default_rng(0)
        assert traffic(lambda: policy.act(torch.ones(50, 5), rng=rng)) == {
            "up": 1,
            "down": 0,
            "waits": 0,
            "replays": 1,
        }

    def test_the_waits_of_a_ppo_iteration_grow_with_its_passes_alone(self):
        policy = make("ppo", backend="fused")
        costs = {
            (rows, repeat): traffic(
                partial(policy.update, batch_for(policy, rows), batch_size=8, repeat=repeat)
            )
            for rows, repeat in [(16, 1), (64, 1), (64, 2)]
        }
        assert costs[16, 1]["waits"] == costs[64, 1]["waits"] == 9  # 3 uploads, 4 a pass, and 2 reads
        assert costs[64, 2]["waits"] == 9 + 4
        assert costs[64, 1]["up"] - costs[16, 1]["up"] == 6  # the floats of each further minibatch

    def test_a_method_with_more_shapes_than_graphs_are_kept_moves_to_torch(self, monkeypatch):
        monkeypatch.setattr(executor, "_MAX_SIGNATURES", 2)
        monkeypatch.setattr(executor, "_MAX_DEBT", 3)
        policy = Program(torch.sum, backend="fused")
        for rows in np.repeat([1, 2, 3] * 3, 2):
            assert policy.run(torch.ones(rows)) == rows
        assert "keeps changing" in policy.backend_reason

    def test_a_resumed_run_is_bit_identical(self, tmp_path):
        settings = {"backend": "fused", "critic_dropout": 0.1, "total_steps": 120}
        whole = train("sac", **settings).policy
        train("sac", run_dir=tmp_path, **settings | {"total_steps": 80})
        COUNTS.clear()
        assert weights(tl.resume(tmp_path, total_steps=120).policy) == weights(whole)
        assert COUNTS["replays"] > 40

    @pytest.mark.filterwarnings("ignore:this run goes on without the callbacks")
    def test_a_run_that_is_out_of_memory_says_so_and_keeps_its_checkpoint(self, tmp_path):
        fail = mock.Mock(side_effect=torch.OutOfMemoryError("CUDA out of memory."))
        with pytest.raises(MemoryError, match="resume with a smaller batch_size"):
            train("sac", tmp_path, total_steps=120, callbacks=[at_step(110, fail)])
        assert tl.load_policy(tmp_path).env_steps == 100
        assert tl.resume(tmp_path, batch_size=4).env_steps == 120

    @pytest.mark.parametrize("waits", [False, True])
    def test_a_capture_begins_only_after_a_trial_without_a_wait(self, waits, monkeypatch):
        cuda = mock.MagicMock()
        for name in (
            "current_stream",
            "device",
            "stream",
            "get_sync_debug_mode",
            "set_sync_debug_mode",
            "graph",
        ):
            cuda.attach_mock(mock.create_autospec(getattr(torch.cuda, name)), name)  # checks the arguments
        cuda.stream.return_value = cuda.device.return_value = cuda.graph.return_value = nullcontext()
        cuda.get_sync_debug_mode.return_value = 0
        cuda.body.side_effect = [1, RuntimeError("a wait") if waits else 2, 3]
        monkeypatch.setattr(torch, "cuda", cuda)
        with pytest.raises(RuntimeError, match="a wait") if waits else nullcontext():
            assert Cuda(torch.device("cuda:0")).capture(cuda.body)[1] == 3
        calls = [name for name, *_ in cuda.mock_calls if name in ("body", "graph", "set_sync_debug_mode")]
        trials = ["body", "set_sync_debug_mode", "body", "set_sync_debug_mode"]
        assert calls == trials + ([] if waits else ["graph", "body"])
        cuda.set_sync_debug_mode.assert_called_with(0)
        cuda.current_stream().wait_stream.assert_called_once_with(cuda.Stream())

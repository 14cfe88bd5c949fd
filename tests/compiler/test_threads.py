"""Replays that several threads share."""

import multiprocessing
import threading
import time
import warnings

import pytest
import torch
from torch import nn

import tianshou_like as tl
from tests.compiler.programs import Program, outcomes, with_gradients
from tests.compiler.test_random_programs import random_program
from tianshou_like.compiler import program, scheduling
from tianshou_like.kernels.machine import PIECE
from tianshou_like.training.settings import thread_limit


@pytest.fixture
def dealt(monkeypatch):
    """The instructions and their tracks, for each plan that is made."""
    found = []

    def deal(*arguments):
        found.append(scheduling.deal(*arguments))
        return found[-1]

    monkeypatch.setattr(program, "deal", deal)
    return found


@pytest.fixture
def eager_to_share(monkeypatch):
    monkeypatch.setattr(scheduling, "LEAST_SAVING", 1)
    monkeypatch.setattr(scheduling, "LEAST_PIECE", 1)
    monkeypatch.setattr(scheduling, "_HANDOVER", 0)


def most_tracks(dealt):
    return max(len(set(track_of)) for _, track_of in dealt)


def assert_same_bits(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def run_on(count, function, calls, module=None):
    with thread_limit(count):
        return outcomes(Program(function, module, backend="fused"), calls)


def trained(algorithm, count, width):
    settings = {"total_steps": 30, "start_steps": 10, "batch_size": 256, "hidden_sizes": (width, width)}
    settings |= {"eval_every": None, "progress": False, "backend": "fused"}
    return tl.train(algorithm, "Pendulum-v1", seed=0, threads=count, **settings).policy.state_dict()


@pytest.mark.parametrize("algorithm", ["sac", "td3"])
def test_training_gives_the_same_bits_on_any_number_of_threads(algorithm, dealt):
    alone = trained(algorithm, 1, 256)
    assert most_tracks(dealt) == 1
    assert_same_bits(trained(algorithm, 2, 256), alone)
    assert most_tracks(dealt) == 2
    assert_same_bits(trained(algorithm, 5, 256), alone)


def test_small_networks_stay_on_one_thread(dealt):
    trained("sac", 2, 32)
    assert most_tracks(dealt) == 1


@pytest.mark.parametrize("seed", range(12))
def test_random_programs_give_the_same_bits(seed, eager_to_share, dealt):
    with warnings.catch_warnings(action="ignore"):  # of variances without degrees of freedom
        function, calls = random_program(seed)
        alone, shared = (run_on(count, with_gradients(function), calls * 5) for count in (1, 3))
    assert most_tracks(dealt) > 1
    assert_same_bits(shared, alone)


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize("sparse_rows", [slice(0), slice(20), slice(20, None), slice(None)])
def test_a_split_product_gives_the_same_bits(count, sparse_rows, eager_to_share, dealt):
    torch.manual_seed(0)
    layer, x = nn.Linear(131, 133), torch.randn(199, 131)
    x[sparse_rows] *= torch.rand_like(x[sparse_rows]) < 0.1
    layer.weight.data[5, 7] = torch.inf  # which shows whether zeros were skipped
    alone, shared = (run_on(n, lambda layer, x: layer(x).relu(), [[x]] * 3, layer) for n in (1, count))
    assert sum(bool(instruction.variant & PIECE) for instruction in dealt[-1][0]) == count
    assert_same_bits(shared, alone)


def twin_products(x, index):
    return (x @ x).sum() + (x.T @ x)[index].sum()


def test_a_failure_leaves_what_it_would_on_one_thread(eager_to_share, dealt):
    def count_around(layer, x, index):
        layer.weight.detach().add_((x @ x).sum())
        picked = (x.T @ x)[index]
        layer.bias.detach().add_(1)
        return picked

    policy = Program(count_around, nn.Linear(1, 1), backend="fused")
    nn.init.zeros_(policy.module.weight), nn.init.zeros_(policy.module.bias)
    x = torch.ones(16, 16)
    with thread_limit(2):
        for _ in range(20):
            assert policy.run(x, torch.tensor([3])).tolist() == [[16] * 16]
            with pytest.raises((IndexError, tl.UsageError), match="out of"):
                policy.run(x, torch.tensor([16]))
    assert most_tracks(dealt) == 2
    assert (policy.module.weight.item(), policy.module.bias.item()) == (40 * 16**3, 20)


@pytest.fixture
def shared_run(eager_to_share, dealt):
    policy = Program(twin_products, backend="fused")

    def run():
        return policy.run(torch.ones(16, 16), torch.tensor([0])).item()

    with thread_limit(2):
        assert run() == run() == 16**3 + 16**2
        assert most_tracks(dealt) == 2
        yield run


def test_a_helper_that_never_comes_holds_nobody_up(shared_run, monkeypatch):
    monkeypatch.setattr(scheduling, "_helper", lambda *_: scheduling.SimpleQueue())
    assert shared_run() == 16**3 + 16**2


@pytest.mark.skipif(not hasattr(time, "pthread_getcpuclockid"), reason="needs the clocks of threads")
def test_idle_helpers_sleep(shared_run):
    [helper] = [thread for thread in threading.enumerate() if thread.name == "tianshou_like track 1"]
    clock = time.pthread_getcpuclockid(helper.ident)
    for _ in range(100):
        before = time.clock_gettime_ns(clock)
        time.sleep(0.05)
        if time.clock_gettime_ns(clock) == before:
            return
    pytest.fail("the helper kept running")


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_a_forked_process_gets_helpers_of_its_own(shared_run):
    context = multiprocessing.get_context("fork")
    answers = context.SimpleQueue()
    child = context.Process(target=lambda: answers.put((shared_run(), threading.active_count())))
    child.start()
    child.join(60)
    assert child.exitcode == 0
    assert answers.get() == (16**3 + 16**2, 2)

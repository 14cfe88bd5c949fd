"""A tape alone, played in torch without the method's Python, gives what the method gives."""

import numpy as np
import pytest
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

import tianshou_like as tl
from tests.compiler.programs import Program
from tianshou_like.compiler import Executor
from tianshou_like.compiler.arguments import convert
from tianshou_like.compiler.recorder import as_tensors
from tianshou_like.policy import ALGORITHMS


@pytest.fixture
def tapes(monkeypatch):
    """Lets every executor play its tapes in torch, and collects them."""
    found = []

    def prepare(self, tape, leaves, owner, method):
        def run(leaves):
            result = tape.play(
                as_tensors(leaves), as_tensors([compute() for compute in tape.numbers.values()])
            )
            return (
                convert(result, Tensor, lambda x: x.numpy(force=True).copy() if x.ndim else x.item())
                if method.numpy
                else result
            )

        found.append(tape)
        return run

    monkeypatch.setattr(Executor, "_prepare", prepare)
    return found


def trained(name, backend):
    is_discrete = name in ("dqn", "qrdqn", "rainbow", "discrete_sac")
    envs = tl.make_envs("CartPole-v1" if is_discrete else "Pendulum-v1", seed=0)
    policy = ALGORITHMS[name](
        envs.observation_space, envs.action_space, seed=0, hidden_sizes=(8,), backend=backend
    )
    buffer = tl.CachedReplayBuffer(100, seed=0)
    tl.Collector(policy, envs, buffer, seed=0).collect(n_step=16)
    for _ in range(3):
        policy.update(
            buffer.transitions()
            if policy.on_policy
            else buffer.sample(8, n_step=policy.n_step, gamma=policy.gamma)
        )
    return policy


@pytest.mark.parametrize("name", ALGORITHMS)
def test_every_algorithm_is_recorded_under_auto_and_learns_from_its_tapes_as_in_torch(name, tapes):
    played, plain = trained(name, "auto"), trained(name, "torch")
    assert played.backend_reason is None
    assert len(tapes) >= 2
    cases = [case for known in played.executor._cases.values() for case in known]
    assert not any(recording.ran_user_code for case in cases for recording in case.recordings)
    found, wanted = ({key: x.get_state()[key] for key in ("weights", "optimizers")} for x in (played, plain))
    torch.testing.assert_close(found, wanted, rtol=1e-5, atol=1e-7)


class Learner(Program):
    def __init__(self, **settings):
        super().__init__(None, nn.Sequential(nn.Linear(2, 1), nn.Dropout()), **settings)
        self.add_optimizer("net", "module")

    @tl.compiled
    def learn(self, x, limit):
        loss = self.module(x + torch.zeros(2, device=x.device)).square().mean()
        return self.optimizers["net"].minimize(loss, self.now(self.lr), unless=loss > limit)


def test_a_tape_names_its_state_and_holds_no_device_or_address(tapes):
    for policy in (Learner(), Learner()):
        policy.learn(torch.ones(3, 2), 9.0)
    assert str(tapes[0]) == str(tapes[1])
    assert "cpu" not in str(tapes[0])
    assert {"module.0.weight", "net: first moment of module.0.bias", "net: steps"} <= set(tapes[0].state)
    assert not tapes[0].matches(tapes[1])


@pytest.mark.parametrize("kind", ["adam", "adamw", "rmsprop", "rmsprop_tf"])
def test_a_step_in_torch_reads_no_value_until_the_method_has_returned(kind):
    class Listing(TorchDispatchMode):
        _should_skip_dynamo = classmethod(lambda cls: False)

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            names.append(op.overloadpacket.__name__)
            return op(*args, **(kwargs or {}))

    names, policy = [], Learner(backend="torch", optimizer=kind, max_grad_norm=1.0)
    with Listing():
        policy.learn(torch.ones(3, 2), 9.0)
    assert names.index("_local_scalar_dense") == len(names) - 1  # the flag of divergence


@pytest.mark.parametrize("kind", ["adam", "rmsprop"])
def test_where_divergence_is_only_a_flag_neither_that_step_nor_a_later_one_moves_anything(kind, monkeypatch):
    class Twice(Learner):
        @tl.compiled
        def learn(self, x):
            for factor in (np.nan, 1.0):
                self.optimizers["net"].minimize(self.module[0](x).sum() * factor, 0.1)

    monkeypatch.setattr(torch, "_assert_async", lambda _: None)  # as on a GPU
    policy = Twice(backend="torch", optimizer=kind)
    before = policy.get_state()
    with pytest.raises(tl.DivergenceError, match="the net loss is nan"):
        policy.learn(torch.ones(3, 2))
    for key in ("weights", "optimizers"):
        torch.testing.assert_close(policy.get_state()[key], before[key], rtol=0, atol=0)


@pytest.mark.parametrize("backend", ["fused", "torch"])
def test_floats_live_numbers_and_norms_are_tensors_on_every_backend(backend):
    class Asking(Learner):
        @tl.compiled
        def ask(self, x, weight):
            values = weight, self.now(self.lr), self.learn(x, 9.0)
            return [isinstance(value, Tensor) and value.ndim == 0 for value in values]

    assert Asking(backend=backend).ask(torch.ones(3, 2), 0.5) == [True] * 3

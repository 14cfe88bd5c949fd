"""What a run says of its backend, and subclasses that use the names which the trainer calls."""

import pytest

import tianshou_like as tl
from tests.training.helpers import tiny, train
from tianshou_like.experiments.runs import announcing


class Branching(tl.DQNPolicy):
    def update(self, batch):
        self.is_rewarded(batch.rew)
        return super().update(batch)

    @tl.compiled
    def is_rewarded(self, rew):
        return rew + 1 if rew.sum() > 0 else rew


@pytest.mark.parametrize("total_steps", [44, 200])
def test_a_fallback_at_a_methods_first_call_is_said_once(total_steps, capsys):
    with announcing():
        policy = tl.train(Branching, "CartPole-v1", **tiny("dqn", total_steps=total_steps)).policy
    first, second = capsys.readouterr().err.splitlines()
    assert first.endswith("backend fused")
    assert second == f"the backend is now torch ({policy.backend_reason})"


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_a_backend_that_stays_is_named_only_at_the_start(backend, capsys):
    with announcing():
        train("dqn", total_steps=100, backend=backend)
    assert len(capsys.readouterr().err.splitlines()) == 1


class Clashing(tl.DQNPolicy):
    def set_clock(self, *args):
        raise AssertionError("this method is not the library's to call")

    advance_clock = load_weights = backend_reason = set_clock

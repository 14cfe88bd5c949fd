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


def test_a_subclass_keeps_the_names_that_it_uses_for_something_else(tmp_path):
    source = train("dqn", tmp_path, total_steps=60).policy
    settings = tiny("dqn", total_steps=60, lr=0.0, init_from=tmp_path)
    policy = tl.train(Clashing, "CartPole-v1", **settings).policy
    assert policy.predict_q([[0, 0, 0, 1]]) == pytest.approx(source.predict_q([[0, 0, 0, 1]]))
    with tl.make_envs("CartPole-v1") as envs:
        tl.Collector(policy, envs, tl.CachedReplayBuffer(10)).collect(n_step=5)
    assert policy.env_steps == 65

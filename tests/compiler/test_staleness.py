"""No recording goes stale: after each kind of change, a replay still computes what torch does."""

import copy
import threading
import time
import types

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from torch import nn

import tianshou_like as tl
from tianshou_like.compiler import Deferred, executor

SCALE = 1.0


class Fit(tl.Policy):
    """Regression, with some state of each kind that a user's method may read."""

    shift = 0.0

    def __init__(self, **settings):
        super().__init__(Box(-1, 1, (3,)), Box(-1, 1, (2,)), **{"hidden_sizes": (5,), "seed": 0, **settings})
        self.net = self.network("net", None, 1)
        self.add_optimizer("net", "net")
        self.factor = 1.0
        self.weights = [1.0, 2.0]
        self.config = types.SimpleNamespace(inner=types.SimpleNamespace(power=2))
        self.offset = np.zeros(1, np.float32)
        self.register_buffer("average", torch.zeros(1))

    def error(self, x):
        return self.net(x)[:, 0] - x.sum(1) * self.factor + self.shift + torch.tensor(self.offset)

    @tl.compiled
    def learn(self, x, weight=1.0):
        loss = self.error(x).abs().pow(self.config.inner.power).mean() * sum(self.weights) * weight * SCALE
        self.optimizers["net"].minimize(loss, self.now(self.lr))
        self.average.lerp_(loss.detach(), 0.5)
        return loss.detach()


def rows(seed, count=7):
    return torch.randn(count, 3, generator=torch.Generator().manual_seed(seed))


def assert_same_learning(fused, plain, seeds=(1, 2, 3)):
    for seed in seeds:
        torch.testing.assert_close(fused.learn(rows(seed)), plain.learn(rows(seed)), rtol=1e-4, atol=1e-6)
    torch.testing.assert_close(fused.state_dict(), plain.state_dict(), rtol=1e-4, atol=1e-6)


def linear(n_in, n_out):
    return tl.MLP(n_in, (), n_out, seed=5).layers[0]


def same_bias_anew(policy):
    policy.net.layers[2].bias = nn.Parameter(policy.net.layers[2].bias.detach().clone())


def assign_state(policy):
    policy.load_state_dict({name: value + 0.1 for name, value in policy.state_dict().items()}, assign=True)


EDITS = {
    "setting": lambda p: setattr(p, "lr", 0.05),
    "schedule": lambda p: (setattr(p, "lr", tl.Schedule(0.1, 0, 10)), p.set_clock(3)),
    "clipping": lambda p: setattr(p, "max_grad_norm", 0.01),
    "option of the optimiser": lambda p: setattr(p.optimizers["net"], "betas", (0.1, 0.2)),
    "attribute": lambda p: setattr(p, "factor", -3.0),
    "attribute over one of the class": lambda p: setattr(p, "shift", 2.0),
    "item of a list": lambda p: p.weights.__setitem__(0, 9.0),
    "length of a list": lambda p: p.weights.append(4.0),
    "nested object": lambda p: setattr(p.config.inner, "power", 3),
    "array in place": lambda p: p.offset.fill(5),
    "new array": lambda p: setattr(p, "offset", np.ones(1, np.float32)),
    "equal buffer": lambda p: setattr(p, "average", p.average.clone()),
    "method": lambda p: setattr(p, "error", lambda x: p.net(x)[:, 0]),
    "activation": lambda p: p.net.layers.__setitem__(1, nn.GELU()),
    "layer": lambda p: p.net.layers.__setitem__(0, linear(3, 5)),
    "appended layer": lambda p: p.net.layers.append(nn.Tanh()),
    "network": lambda p: setattr(p, "net", linear(3, 1)),
    "equal parameter": same_bias_anew,
    "data": lambda p: setattr(p.net.layers[0].weight, "data", torch.ones(5, 3)),
    "weights in place": lambda p: p.net.layers[0].weight.data.mul_(2),
    "freezing": lambda p: p.net.layers[0].requires_grad_(False),
    "forward": lambda p: setattr(p.net.layers[1], "forward", torch.sigmoid),
    "hook": lambda p: p.net.register_forward_hook(lambda module, inputs, out: out * 3),
    "gradient hook": lambda p: p.net.layers[0].weight.register_hook(lambda grad: -grad),
    "load_state_dict": lambda p: p.load_state_dict({k: v + 0.1 for k, v in p.state_dict().items()}),
    "assigning load_state_dict": assign_state,
    "shared memory": lambda p: p.share_memory(),
    "float64 and back": lambda p: p.double().float(),
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("backend", ["auto", "fused"])
def test_an_edit_takes_effect_at_the_next_call(edit, backend):
    fused, plain = Fit(backend=backend, lr=0.01), Fit(backend="torch", lr=0.01)
    assert_same_learning(fused, plain)
    EDITS[edit](fused)
    EDITS[edit](plain)
    assert_same_learning(fused, plain)
    assert fused.backend == "fused"


def test_a_layers_own_option_and_its_mode_are_followed():
    fused, plain = (
        Fit(backend=backend, norm="batch", activation="leaky_relu") for backend in ("auto", "torch")
    )
    for training, slope in ((False, 0.01), (True, 0.01), (True, 0.5), (False, 0.5), (False, 0.01)):
        for policy in (fused, plain):
            policy.train(training)
            policy.net.layers[2].negative_slope = slope
            policy.net.layers[0].bias.requires_grad_(False)  # ahead of a batch norm its gradient is rounding
        assert_same_learning(fused, plain)
    assert fused.backend == "fused"


def test_an_attribute_of_the_class_is_followed(monkeypatch):
    fused, plain = Fit(), Fit(backend="torch")
    assert_same_learning(fused, plain)
    monkeypatch.setattr(Fit, "shift", 4.0)
    assert_same_learning(fused, plain)


@pytest.fixture
def recorded(monkeypatch):
    """Counts recordings."""
    made = []
    real = executor.Program
    monkeypatch.setattr(
        executor, "Program", lambda *args, **options: made.append(1) or real(*args, **options)
    )
    return made


def test_floats_and_schedules_need_no_new_recording_but_shapes_do(recorded):
    fused, plain = (Fit(backend=backend, lr=tl.Schedule(0.1, 0, 10)) for backend in ("auto", "torch"))
    for step, count in enumerate((7, 7, 2, 7, 2, 7)):
        fused.set_clock(step)
        plain.set_clock(step)
        got, wanted = (policy.learn(rows(step, count), weight=step / 3) for policy in (fused, plain))
        torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-6)
    assert len(recorded) == 2


def test_a_few_recordings_serve_any_number_of_rows(recorded):
    policy = Fit()
    for count in (*range(17, 70), 255, 256, 257, 1000):
        x = rows(count, count)
        np.testing.assert_allclose(
            policy.infer("net", policy.features(x.numpy())), policy.net(x).detach(), atol=1e-6
        )
    assert len(recorded) == 6  # of 32, 64, 128, 256 and 1,024 rows, and of the one that is left of 257


def test_a_copy_records_for_itself():
    fused, plain = Fit(), Fit(backend="torch")
    assert_same_learning(fused, plain)
    twin, before = copy.deepcopy(fused), copy.deepcopy(fused.state_dict())
    assert_same_learning(twin, plain)
    assert twin.backend == "fused"
    torch.testing.assert_close(fused.state_dict(), before, rtol=0, atol=0)


def test_results_are_the_callers_to_keep():
    policy = Fit()
    first = policy.learn(rows(0))
    kept = first.clone()
    policy.learn(rows(1))
    assert first == kept


def test_recording_again_leaves_no_trace(monkeypatch):
    class Noisy(Fit):
        @tl.compiled
        def learn(self, x):
            return super().learn(nn.functional.dropout(x + torch.randn_like(x)))

    def run():
        torch.manual_seed(0)
        policy = Noisy(norm="batch").train()
        losses = [policy.learn(rows(seed)) for seed in range(4)]
        assert policy.backend == "fused"
        return losses, policy.state_dict(), policy.optimizers["net"].moments, torch.get_rng_state()

    compared = run()
    monkeypatch.setattr(executor.Executor, "_compare", lambda *_: None)
    torch.testing.assert_close(compared, run(), rtol=0, atol=0)


def test_a_removed_hook_gives_the_kernels_back():
    fused, plain = Fit(), Fit(backend="torch")
    with fused.net.register_forward_hook(lambda module, inputs, out: out * (time.time() > 0)):
        fused.infer("net", fused.features(rows(0).numpy()))
        assert "time cannot be watched" in fused.backend_reason
    assert fused.backend_reason is None
    assert_same_learning(fused, plain)


def test_an_attribute_that_changes_at_every_call_means_torch():
    fused, plain = Fit(), Fit(backend="torch")
    for step in range(30):
        fused.factor = plain.factor = step / 7
        assert_same_learning(fused, plain, seeds=[step])
    assert "learn depends on factor, which keeps changing" in fused.backend_reason


def counts(self, x):
    self.factor += 1
    return x * self.factor


def appends(self, x):
    self.weights.append(1.0)
    return x * len(self.weights)


def keeps_a_tensor(self, x):
    self.average = self.average + x.mean()
    return self.average


OUTSIDE = np.random.default_rng(0)
PYTHON = {
    "changes factor": counts,
    "changes a list": appends,
    "changes average": keeps_a_tensor,
    "generator outside torch": lambda self, x: x + self.rng.normal(),
    "branch depends on a tensor": lambda self, x: x if x.sum() > 0 else -x,
    "item takes a tensor's value": lambda self, x: x * x.sum().item(),
    "numpy takes a tensor's value": lambda self, x: torch.from_numpy(x.numpy() * 2),
}


@pytest.mark.parametrize("reason", PYTHON)
def test_python_state_means_torch_and_has_its_effect_once(reason):
    cls = type("Own", (Fit,), {"step": tl.compiled(PYTHON[reason])})
    auto, plain = cls(), cls(backend="torch")
    for seed in range(4):
        torch.testing.assert_close(auto.step(rows(seed)), plain.step(rows(seed)), rtol=0, atol=0)
    assert auto.backend == "torch"
    assert reason in auto.backend_reason
    with pytest.raises(tl.UsageError, match=reason):
        cls(backend="fused").step(rows(0))


def test_noise_from_a_generator_that_the_policy_does_not_hold_is_not_frozen():
    class Own(Fit):
        @tl.compiled
        def step(self, x):
            return x + torch.from_numpy(OUTSIDE.random(3, np.float32))

    policy = Own()
    assert not policy.step(rows(0)).equal(policy.step(rows(0)))
    assert "OUTSIDE is a random generator" in policy.backend_reason


def test_a_mistake_in_the_method_is_raised_as_itself_and_changes_no_backend():
    policy = Fit()
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        policy.learn(torch.zeros(4, 9))
    assert policy.backend == "fused"


def test_a_result_refuses_to_be_differentiated_outside():
    class Own(Fit):
        @tl.compiled
        def loss(self, x):
            return self.error(x).square().mean()

    policy = Own()
    with pytest.raises(tl.UsageError, match="call minimize inside it"):
        policy.optimizers["net"].minimize(policy.loss(rows(0)) + policy.net(rows(1)).sum(), 0.1)


def test_threads_that_share_a_policy_each_get_their_own_result():
    policy, wrong = Fit(), []

    def serve(seed):
        x = rows(seed, 2).numpy()
        wanted = policy.net(torch.from_numpy(x)).detach().numpy()
        features = policy.features(x)
        wrong.extend(
            seed for _ in range(2000) if not np.allclose(policy.infer("net", features), wanted, atol=1e-6)
        )

    threads = [threading.Thread(target=serve, args=[seed]) for seed in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert wrong == []
    assert policy.backend == "fused"


def test_a_trainer_notices_the_edits_of_a_subclass_which_inherits_no_promise():
    class Swapping(tl.DQNPolicy):
        def update(self, batch):
            if self.optimizers["Q"].steps == 3:
                self.q_net.layers[1] = nn.Tanh()
            return super().update(batch)

    def trained(backend):
        settings = {"start_steps": 0, "step_per_collect": 4, "hidden_sizes": (8,), "update_per_step": 0.25}
        quiet = {"eval_every": None, "progress": False}
        return tl.train(Swapping, "CartPole-v1", total_steps=40, backend=backend, **settings, **quiet).policy

    fused, plain = trained("auto"), trained("torch")
    assert fused.backend == "fused"
    torch.testing.assert_close(fused.state_dict(), plain.state_dict(), rtol=0, atol=2e-5)


def test_an_assignment_is_noticed_even_where_nothing_is_meant_to_be_edited():
    class Promising(Fit):
        edits_itself = False

        @tl.compiled
        def learn(self, x):
            return super().learn(x)

    fused, plain = Promising(), Promising(backend="torch")
    with fused.check_staleness_once():
        for name, value in (("factor", 1.0), ("factor", 4.0), ("max_grad_norm", 0.01)):
            setattr(fused, name, value)
            setattr(plain, name, value)
            assert_same_learning(fused, plain)


@pytest.mark.parametrize("backend", ["fused", "torch"])
def test_a_deferred_argument_is_evaluated_inside_the_method(backend):
    class Own(Fit):
        def scaled(self, x, name):
            return x * getattr(self, name)

        @tl.compiled(numpy=True, per_row=True)
        def total(self, pair):
            return pair["a"] + pair["b"]

    policy = Own(backend=backend)
    for policy.factor, count in ((2.0, 1), (2.0, 300), (3.0, 1)):
        x = rows(count, count).numpy()
        got = policy.total({"a": Deferred("scaled", (x, "factor")), "b": x})
        np.testing.assert_allclose(got, x * (policy.factor + 1), rtol=1e-6)

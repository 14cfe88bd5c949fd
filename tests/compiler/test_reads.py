"""Under "auto" a compiled method gives what plain Python gives, however it reads Python state."""

import argparse
import collections
import contextlib
import contextvars
import cProfile
import dataclasses
import datetime
import functools
import io
import itertools
import operator
import os
import random
import signal
import sys
import time
import types
import weakref
from time import perf_counter

import numpy as np
import pytest
import torch
from torch import nn

import tianshou_like as tl
from tests.compiler.programs import Program
from tianshou_like.compiler import executor

X = torch.ones(2)
LEVEL = 1.0
CALLS = 0


class Plain:
    pass


def setter(holder, name):
    return functools.partial(setattr, holder, name)


def item_setter(holder, key):
    return functools.partial(operator.setitem, holder, key)


# Each way takes a policy, and returns a function that reads a number and one that changes it.


def a_global(p):
    return lambda: LEVEL, item_setter(globals(), "LEVEL")


def helper():
    return LEVEL


def a_global_in_a_helper(p):
    return lambda: helper(), item_setter(globals(), "LEVEL")


def a_closure(p):
    level = None

    def change(value):
        nonlocal level
        level = value

    return lambda: level, change


def a_default_argument(p):
    levels = [0]
    return lambda held=levels: held[0], item_setter(levels, 0)


def a_replaced_default(p):
    def read(*, level=0):
        return level

    return read, item_setter(read.__kwdefaults__, "level")


def replaced_code(p):
    def read():
        return 0

    codes = [(lambda: 1).__code__, (lambda: 2).__code__, (lambda: 3).__code__]
    return read, lambda value: setattr(read, "__code__", codes[int(value) - 1])


def an_attribute_of_a_function(p):
    def read():
        return read.level

    return read, setter(read, "level")


def a_slot(p):
    p.config = dataclasses.make_dataclass("Config", ["level"], slots=True)(0)
    return lambda: p.config.level, setter(p.config, "level")


def a_frozen_dataclass(p):
    cls = dataclasses.make_dataclass("Config", ["level"], frozen=True)
    return lambda: dataclasses.asdict(p.config)["level"], lambda value: setattr(p, "config", cls(value))


def a_chain_of_objects(p):
    last = p.chain = Plain()
    for _ in range(6):
        last.next = last = Plain()
    return lambda: p.chain.next.next.next.next.next.next.level, setter(last, "level")


def nested_containers(p):
    inner = {}
    p.table = {"a": [({"b": collections.deque([{"c": inner}])},)]}
    return lambda: p.table["a"][0][0]["b"][0]["c"]["d"], item_setter(inner, "d")


def the_key_of_a_dict(p):
    p.table = {}
    return lambda: float(*p.table), lambda value: (p.table.clear(), p.table.update({str(value): None}))


def an_item_that_moves_between_lists(p):
    p.left, p.right = [], [None] * 4
    return lambda: len(p.left) + 0 * len(p.right), lambda _: p.left.append(p.right.pop())


def a_list_that_was_replaced_by_an_equal_one(p):
    def change(value):
        p.levels = list(getattr(p, "levels", [0.0]))
        with contextlib.suppress(AttributeError):
            p.run(X)
        p.levels[0] = value

    return lambda: p.levels[0], change


def a_set(p):
    p.members = set()
    return lambda: len(p.members), p.members.add


def an_array(p):
    p.levels = np.zeros(3)
    return lambda: p.levels.mean(), p.levels.fill


def a_class_attribute(p):
    return lambda: type(p).level, setter(type(p), "level")


def a_class_attribute_by_a_computed_name(p):
    return lambda: getattr(type(p), "level_" + str(1)), setter(type(p), "level_1")


def an_attribute_by_a_computed_name(p):
    return lambda: getattr(p, "level_" + str(1)), setter(p, "level_1")


def an_attribute_that_appears(p):
    return lambda: getattr(p, "level", 1.0), lambda value: value > 1 and setattr(p, "level", value)


def a_class_attribute_that_appears(p):
    cls = type("Config", (), {})
    return lambda: getattr(cls, "level", 1.0), lambda value: value > 1 and setattr(cls, "level", value)


def the_vars_of_an_object(p):
    p.config = Plain()
    return lambda: sum(vars(p.config).values()), setter(p.config, "level")


def a_property(p):
    type(p).level = property(lambda self: self.hidden)
    return lambda: p.level, setter(p, "hidden")


def a_class_method(p):
    type(p).read = classmethod(lambda cls: cls.level)
    return lambda: p.read(), setter(type(p), "level")


def a_patched_method(p):
    return lambda: p.read(), lambda value: setattr(type(p), "read", lambda self: value)


def a_patched_method_behind_super(p):
    class Base:
        def read(self):
            return 0

    class Derived(Base):
        def read(self):
            return super().read()

    p.part = Derived()
    return lambda: p.part.read(), lambda value: setattr(Base, "read", lambda self: value)


def a_bound_method(p):
    holder = type("Holder", (), {"read": lambda self: self.level})()
    p.read = holder.read
    return lambda: p.read(), setter(holder, "level")


def a_bound_method_of_a_dict(p):
    table = {}
    return functools.partial(table.get, "level"), item_setter(table, "level")


def a_special_method(p):
    levels = [0]

    class Holder:
        def __getitem__(self, index):
            return levels[index]

    p.holder = Holder()
    return lambda: p.holder[0], item_setter(levels, 0)


def a_decorated_function(p):
    levels = [0]
    return torch.no_grad()(lambda: levels[0]), item_setter(levels, 0)


def a_python_module(p):
    config = types.ModuleType("config")
    return lambda: config.LEVEL, setter(config, "LEVEL")


def a_python_module_by_a_computed_name(p):
    config = types.ModuleType("config")
    return lambda: getattr(config, "level".upper()), setter(config, "LEVEL")


def parsed_flags(p):
    flags = argparse.Namespace()
    return lambda: flags.level, setter(flags, "level")


def a_simple_namespace(p):
    flags = types.SimpleNamespace()
    return lambda: operator.attrgetter("level")(flags), setter(flags, "level")


def a_context_variable(p):
    level = contextvars.ContextVar("level")
    return lambda: level.get(), level.set


def a_layer_outside_the_policy(p):
    layer = nn.LeakyReLU()
    return lambda: -layer(-torch.ones(())), setter(layer, "negative_slope")


def a_custom_backward_pass(p):
    class Scaled(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())

        @staticmethod
        def backward(ctx, grad):
            return grad * LEVEL

    def read():
        x = torch.ones((), requires_grad=True)
        return torch.autograd.grad(Scaled.apply(x), x)[0]

    return read, item_setter(globals(), "LEVEL")


def a_gradient_hook(p):
    weight, levels = nn.Parameter(torch.ones(())), [0]
    weight.register_hook(lambda grad: grad * levels[0])
    return lambda: torch.autograd.grad(weight * 1, weight)[0], item_setter(levels, 0)


def the_clock_of_the_policy(p):
    return lambda: p.env_steps, lambda value: p.set_clock(int(value))


WATCHED = [
    *(a_global, a_global_in_a_helper, a_closure, a_default_argument, a_replaced_default, replaced_code),
    *(an_attribute_of_a_function, a_slot, a_frozen_dataclass, a_chain_of_objects, nested_containers),
    *(the_key_of_a_dict, an_item_that_moves_between_lists, a_list_that_was_replaced_by_an_equal_one, a_set),
    *(an_array, a_class_attribute, a_class_attribute_by_a_computed_name, an_attribute_by_a_computed_name),
    *(an_attribute_that_appears, a_class_attribute_that_appears, the_vars_of_an_object, a_property),
    *(a_class_method, a_patched_method, a_patched_method_behind_super, a_bound_method, a_special_method),
    *(a_bound_method_of_a_dict, a_decorated_function, a_python_module, a_python_module_by_a_computed_name),
    *(parsed_flags, a_simple_namespace, a_context_variable, a_layer_outside_the_policy),
    *(a_custom_backward_pass, a_gradient_hook, the_clock_of_the_policy),
]


def the_environment(p):
    return lambda: float(os.environ["LEVEL"]), lambda value: os.environ.update(LEVEL=str(value))


def a_file(p):
    def read():
        with open("level") as file:
            return float(file.read())

    return read, lambda value: np.savetxt("level", [value])


def a_file_that_numpy_reads(p):
    return lambda: float(np.load("level.npy")), functools.partial(np.save, "level.npy")


def a_stream(p):
    text = io.StringIO()
    return lambda: len(text.getvalue()), lambda _: text.write("x")


def a_cache(p):
    levels = [0]
    read = functools.cache(lambda: levels[0])
    return read, lambda value: (levels.insert(0, value), read.cache_clear())


def a_weak_reference(p):
    p.config = Plain()
    reference = weakref.ref(p.config)
    return lambda: reference().level, setter(p.config, "level")


def raw_memory(p):
    memory = memoryview(bytearray(1))
    return lambda: memory[0], lambda value: memory.__setitem__(0, int(value))


def the_table_of_globals(p):
    return lambda: globals()["LEVEL"], item_setter(globals(), "LEVEL")


def an_import(p):
    def read():
        from tests.compiler.test_reads import LEVEL as level

        return level

    return read, item_setter(globals(), "LEVEL")


UNWATCHED = [
    *(the_environment, a_file, a_file_that_numpy_reads, a_stream, a_cache, a_weak_reference, raw_memory),
    *(the_table_of_globals, an_import),
]


def reading(read, **settings):
    """A policy of a class of its own, whose method multiplies by what `read` returns."""
    return type("Own", (Program,), {})(lambda x: x * read(), **settings)


@pytest.fixture(autouse=True)
def surroundings(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LEVEL", "1")
    monkeypatch.setitem(globals(), "LEVEL", 1.0)
    monkeypatch.setitem(globals(), "CALLS", 0)


@pytest.mark.parametrize("way", WATCHED + UNWATCHED)
def test_a_change_after_many_calls_shows_at_the_next(way):
    policy = reading(None)
    read, change = way(policy)
    policy.function = lambda x: x * read()
    for value in (1.0, 2.0, 3.0):
        change(value)
        assert [policy.run(X).tolist() for _ in range(70)] == [[value, value]] * 70
    if way in WATCHED:
        assert policy.backend_reason is None
    else:
        assert policy.backend_reason.startswith("run at test_reads.py:")
        assert "cannot be watched" in policy.backend_reason


def counting_global():
    global CALLS
    CALLS += 1
    return CALLS


def counting_closure():
    calls = 0

    def read():
        nonlocal calls
        calls += 1
        return calls

    return read


def counting_in(holder):
    def read():
        holder.calls = getattr(holder, "calls", 0) + 1
        return holder.calls

    return read


COUNTERS = {
    "count": lambda: itertools.count(1).__next__,
    "iterator": lambda: functools.partial(next, iter(range(1, 99))),
    "generator": lambda: functools.partial(next, (n for n in range(1, 99))),
    "popped list": lambda: list(range(99, 0, -1)).pop,
    "global": lambda: counting_global,
    "closure": counting_closure,
    "object": lambda: counting_in(Plain()),
    "slot": lambda: counting_in(type("Slotted", (), {"__slots__": ["calls"]})()),
    "class": lambda: counting_in(type("Own", (), {})),
    "Python module": lambda: counting_in(types.ModuleType("own")),
    "layer": lambda: counting_in(nn.ReLU()),
}


@pytest.mark.parametrize("kind", COUNTERS)
def test_an_effect_in_python_happens_once_a_call(kind):
    policy = reading(COUNTERS[kind]())
    assert [policy.run(X)[0].item() for _ in range(9)] == list(range(1, 10))
    assert policy.backend == "torch"


@pytest.mark.parametrize(
    "make",
    [
        lambda: np.random.default_rng(0).normal,
        lambda: random.Random(0).random,
        lambda: random.seed(0) or (lambda: random.gauss(0, 1)),
        lambda: np.random.seed(0) or (lambda: np.random.normal()),  # noqa: NPY002
    ],
)
def test_each_call_gets_the_next_draw_of_a_generator_outside_torch(make):
    policy = reading(make())
    found = [policy.run(X)[0].item() for _ in range(9)]
    draw = make()
    assert found == pytest.approx([draw() for _ in range(9)])


@pytest.mark.parametrize(
    "clock", [lambda: time.monotonic(), lambda: perf_counter(), lambda: datetime.datetime.now().timestamp()]
)
def test_the_clock_is_read_at_each_call(clock):
    policy, x = reading(clock), X.double()
    for _ in range(9):
        assert clock() <= policy.run(x)[0].item() <= clock()


def test_a_bonus_that_fades_with_the_env_steps_is_right_at_each_call():
    policy = reading(lambda: max(0, 1 - policy.env_steps / 40))
    for step in range(60):
        policy.set_clock(step)
        assert policy.run(X)[0].item() == pytest.approx(max(0, 1 - step / 40))
    assert "env_steps, which keeps changing" in policy.backend_reason


def test_what_is_not_read_may_change_and_be_unwatchable(monkeypatch):
    def read():
        if policy.part.is_verbose:
            print(time.time())
        return policy.part.level

    policy, made = reading(read), []
    policy.part = part = Plain()
    part.is_verbose, part.level, part.rng, part.stream = False, 2.0, np.random.default_rng(0), sys.stdout
    monkeypatch.setattr(
        executor, "Program", lambda *a, real=executor.Program, **k: made.append(1) or real(*a, **k)
    )
    for step in range(40):
        policy.set_clock(step)
        part.calls = type(policy).calls = policy.calls = step
        part.level = float("2")  # another object of equal value
        policy.rng.normal()
        assert policy.run(X).tolist() == [2, 2]
    assert (policy.backend, len(made)) == ("fused", 1)


def test_under_fused_the_user_vouches_and_a_difference_raises_at_the_next_power_of_two():
    policy = reading(lambda: float(os.environ["LEVEL"]), backend="fused")
    assert [policy.run(X)[0].item() for _ in range(9)] == [1] * 9
    os.environ["LEVEL"] = "2"
    assert [policy.run(X)[0].item() for _ in range(6)] == [1] * 6
    with pytest.raises(tl.UsageError, match=r"Program\.run no longer computes what was recorded"):
        policy.run(X)
    assert policy.run(X).tolist() == [2, 2]


def test_an_edit_of_torch_itself_is_found_by_the_last_guard(monkeypatch):
    policy = Program(lambda x: torch.neg(x))
    policy.run(X)
    monkeypatch.setattr(torch, "neg", torch.abs)
    with pytest.raises(tl.UsageError, match="no longer computes"):
        policy.run(X)
    assert policy.run(X).tolist() == [1, 1]
    assert policy.backend == "torch"


def test_a_users_network_is_checked_at_each_call_even_within_a_trainer():
    class Scaled(nn.Linear):
        def forward(self, x):
            return super().forward(x) * LEVEL

    envs = tl.make_envs("CartPole-v1")
    policy, obs = tl.DQNPolicy(envs.observation_space, envs.action_space, q_net=Scaled(4, 2)), np.ones((1, 4))
    with policy.check_staleness_once():
        first = [policy.predict_q(obs) for _ in range(5)][-1]
        globals()["LEVEL"] = 2.0
        np.testing.assert_allclose(policy.predict_q(obs), 2 * first)
    assert policy.backend == "fused"


def test_recording_leaves_classes_tracers_and_profilers_as_they_were():
    def tracer(*_):
        return None

    policy, usual = Program(lambda net, x: net(x), nn.Linear(2, 2)), sys.gettrace()
    before = [dict(vars(cls)) for cls in (Program, nn.Linear)]
    sys.settrace(tracer)
    try:
        with cProfile.Profile():
            policy.run(X)
        assert sys.gettrace() is tracer
    finally:
        sys.settrace(usual)
    assert [dict(vars(cls)) for cls in (Program, nn.Linear)] == before
    assert policy.backend == "fused"


def test_a_signal_handler_that_runs_while_recording_is_no_part_of_the_method():
    heard = []
    usual = signal.signal(signal.SIGTERM, lambda *_: heard.append(time.time()))
    policy = reading(lambda: signal.raise_signal(signal.SIGTERM) or 2.0, backend="fused")
    try:
        assert policy.run(X).tolist() == [2, 2]
    finally:
        signal.signal(signal.SIGTERM, usual)
    assert len(heard) == 1


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.autocast("cpu")])
def test_a_mode_of_torch_that_is_switched_on_later_is_honoured(mode):
    auto, plain = (Program(nn.functional.linear, backend=backend) for backend in ("auto", "torch"))
    arguments = torch.full((3, 2), 0.3), torch.full((4, 2), 0.7)
    with torch.no_grad():
        auto.run(*arguments)
    with mode(), torch.no_grad():
        for _ in range(3):
            torch.testing.assert_close(auto.run(*arguments), plain.run(*arguments))


def test_a_name_of_the_package_may_be_loaded_inside_a_method_and_is_then_watched(monkeypatch):
    assert tl.Schedule
    monkeypatch.delitem(vars(tl), "Schedule")
    policy = reading(lambda: tl.Schedule(2.0, 0.0, 10)(0))
    assert policy.run(X).tolist() == [2, 2]
    assert policy.backend_reason is None
    monkeypatch.setattr(tl, "Schedule", lambda *_: lambda _: 3.0)
    assert policy.run(X).tolist() == [3, 3]

"""Every call and every command that the release took is still taken, with the same defaults."""

import functools
import inspect

import pytest
from torch import nn

import tianshou_like as tl
from tests.released import records, surface
from tianshou_like.learning.settings import keywords

RELEASED = records.read("surface")
exports = functools.cache(surface.exports)


def assert_accepts(today, released):
    """Both are results of `surface.parameters`."""
    positional = [p for p in released if p.startswith(("POSITIONAL", "VAR_POSITIONAL"))]
    for index, parameter in enumerate(positional):
        assert parameter in (today[index], today[index].partition("=")[0])  # it may have gained a default
    by_name = [p.split(" ", 1)[1] for p in today if p.startswith(("KEYWORD_ONLY", "POSITIONAL_OR_KEYWORD"))]
    for kind, parameter in (p.split(" ", 1) for p in released):
        if kind == "KEYWORD_ONLY":
            assert parameter in by_name + [p.partition("=")[0] for p in by_name]
        if kind == "VAR_KEYWORD":
            assert any(p.startswith(kind) for p in today)
    required = {p for p in by_name if "=" not in p}
    assert required <= {p.split(" ", 1)[1] for p in released}


@pytest.mark.parametrize(
    "today",
    [lambda a, *, b=2: 0, lambda a, c, *, b=1: 0, lambda z, *, b=1: 0, lambda a, *, b: 0, lambda a: 0],
)
def test_the_comparison_notices_a_break(today):
    released = surface.parameters(lambda a, *, b=1: 0)
    assert_accepts(surface.parameters(lambda a=0, b=1, *, c=2: 0), released)
    with pytest.raises(AssertionError):
        assert_accepts(surface.parameters(today), released)


def test_each_package_exports_what_it_did():
    for path, first_path in RELEASED["exports"].items():
        assert exports()[path] is exports()[first_path]


@pytest.mark.parametrize("path", RELEASED["signatures"])
def test_signatures(path):
    exported, released = exports()[path], RELEASED["signatures"][path]
    if "parameters" in released:
        assert_accepts(surface.parameters(exported), released["parameters"])
        return
    assert {base.__name__ for base in exported.__mro__} >= set(released["bases"])
    assert list(getattr(exported, "_fields", ())) == released["fields"]  # users unpack these
    for name, parameters in released["methods"].items():
        if name == "__init__" and issubclass(exported, tl.Policy):
            assert list(inspect.signature(exported).parameters)[:2] == ["observation_space", "action_space"]
        elif name == "load_state_dict":  # the release passed all arguments on to this
            assert exported.load_state_dict is nn.Module.load_state_dict
        else:
            assert_accepts(surface.parameters(getattr(exported, name)), parameters)
    if not issubclass(exported, tl.Policy):  # a policy's are looked for on instances
        assert set(dir(exported)) >= set(released["attributes"])


@pytest.mark.parametrize("name", RELEASED["keywords"])
def test_a_policys_keywords_and_their_defaults(name):
    today = {key: repr(parameter.default) for key, parameter in keywords(getattr(tl, name)).items()}
    assert {key: today.get(key) for key in RELEASED["keywords"][name]} == RELEASED["keywords"][name]


@pytest.mark.parametrize("name", RELEASED["policies"])
def test_a_policys_attributes_and_state(name):
    policy, released = surface.build_policy(name), RELEASED["policies"][name]
    today = surface.describe_policy(policy)
    assert {key: surface.attribute(policy, key) for key in released["attributes"]} == released["attributes"]
    assert {key: today["settings"].get(key) for key in released["settings"]} == released["settings"]
    assert set(today["state"]) >= set(released["state"])
    assert set(dir(policy)) >= set(RELEASED["signatures"][type(policy).__name__]["attributes"])
    for part in ("state_dict", "optimizers", "columns"):
        assert today[part] == released[part]


@pytest.mark.parametrize("name", [name for name in RELEASED["policies"] if name != "Policy"])
def test_a_policy_is_built_from_every_released_keyword(name):
    policy = surface.build_policy(name)
    given = {key: policy.settings[key] for key in RELEASED["keywords"][type(policy).__name__]}
    assert records.policy_record(surface.build_policy(name, **given)) == records.policy_record(policy)


def test_the_attributes_of_other_objects():
    for name, instance in surface.instances().items():
        assert [key for key in RELEASED["instances"][name] if not hasattr(instance, key)] == [], name


def test_the_verbs_and_their_flags():
    today = surface.commands()
    for command, flags in RELEASED["commands"].items():
        assert set(today[command]) >= set(flags), command


@pytest.mark.parametrize("arguments", RELEASED["presets"])
def test_the_settings_flags_and_presets(arguments):
    today, released = surface.preset(arguments), RELEASED["presets"][arguments]
    assert {flag: today.get(flag) for flag in released} == released

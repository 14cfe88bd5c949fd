"""Building a policy from its file, without importing anything that the file names."""

from typing import Any

from tianshou_like.core.errors import UsageError
from tianshou_like.core.spaces import space_from_json
from tianshou_like.core.state import State
from tianshou_like.learning import files
from tianshou_like.learning.backend import check_device
from tianshou_like.learning.base import Policy
from tianshou_like.learning.claims import check_claims
from tianshou_like.learning.plugins import not_importing
from tianshou_like.learning.settings import CUSTOM, keywords


def rebuild(
    saved: State, cls: type[Policy] | None, given: dict[str, Any], device: Any, backend: str
) -> Policy:
    """The policy in a result of `files.describe`, of the class `cls`. The settings `given` override its."""
    code = _code_settings(saved)
    missing = [name for name in code if name not in given]
    if cls is None or missing:
        raise _asking_for_code(saved["class"] if cls is None else None, missing)
    stored = _stored_arguments(saved, cls)
    if files.is_registered(cls) and not code:
        check_claims(saved, saved["settings"] | stored)
    device = check_device(device)
    placing = {"device": device, "backend": backend}
    takes = saved.get("keywords", keywords(cls))  # a subclass may place itself
    overriding = given | {name: value for name, value in placing.items() if name in takes}
    spaces = space_from_json(saved["observation_space"]), space_from_json(saved["action_space"])
    with not_importing([value for name, value in stored.items() if name not in overriding]):
        policy = cls(*spaces, **stored | overriding)
    policy.to(device)
    if backend != "auto":
        policy.backend = backend
    for name, value in policy.settings.items():
        was = saved["settings"].get(name, value)
        if name not in given | placing and was != CUSTOM and not files.is_same(was, value):
            setattr(policy, name, was)  # it was assigned after the policy was built
    files.restore(policy, saved)
    return policy


def _code_settings(saved: State) -> list[str]:
    """The settings that are code, which no file holds."""
    if "code" in saved:
        return sorted(saved["code"])
    return sorted(name for name, value in saved["settings"].items() if value == CUSTOM)


def _asking_for_code(class_name: str | None, missing: list[str]) -> UsageError:
    facts = [f"has a custom {' and '.join(missing)}"] if missing else []
    if class_name:
        facts = [f"is a {class_name}", *facts]
        missing = ["cls", *missing]
    arguments = ", ".join(f"{name}=..." for name in missing)
    return UsageError(
        f"the saved policy {' and '.join(facts)}, and files hold no code; "
        f"call load_policy(path, {arguments}), or build the policy yourself and call its load(path)"
    )


def _stored_arguments(saved: State, cls: type[Policy]) -> dict[str, Any]:
    """What the file gives the constructor."""
    settings = saved["settings"]
    if "keywords" in saved:
        return {name: saved["arguments"].get(name, settings[name]) for name in saved["keywords"]}
    # An earlier file does not say which settings a subclass passes on itself. It lists their defaults.
    defaults = {name: parameter.default for name, parameter in keywords(cls).items()}
    return {name: value for name, value in settings.items() if value != defaults.get(name, CUSTOM)}

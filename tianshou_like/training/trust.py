"""Whether what a run directory names may be imported and called: only if this user made or trusted the run.

As Jupyter does for notebooks, the record in settings.json is signed with a key of the user's own, and the
signatures are kept in the user's data folder. So an edited record is not trusted, and a moved run still is.
"""

import hmac
import json
import os
import re
import secrets
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import filelock

from tianshou_like.core.errors import UsageError, check_flag
from tianshou_like.core.files import write_text
from tianshou_like.core.masking import mask_secrets
from tianshou_like.core.settings import CUSTOM

# These may have a colon, and are never imported.
_NEVER_CODE = ("dataset", "warm_start", "init_from", "log_info", "info_keys", "device")
_PLAIN_WORDS = re.compile(r"[\w -]*")


def sign(record: Mapping[str, Any]) -> None:
    """Trust `record` from now on. Where the user's data folder cannot be written, nothing is remembered."""
    with suppress(OSError):
        _key_file().parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not _key_file().exists():
            with filelock.FileLock(_key_file().with_suffix(".lock")):  # the runs of a sweep begin together
                if not _key_file().exists():
                    write_text(_key_file(), secrets.token_hex(32))
        _signature_file(record).touch()


def is_signed(record: Mapping[str, Any]) -> bool:
    """Whether this user made or trusted `record`, exactly as it is."""
    try:
        return _signature_file(record).exists()
    except OSError:
        return False


def check_trust(run: Path, record: Mapping[str, Any], code: list[str], trust: bool) -> None:
    """Refuse to use the `code` that a run names unless its `record` is signed. With `trust`, sign that."""
    if check_flag("trust", trust):
        sign(record)
    elif code and not is_signed(record):
        raise UsageError(
            f"{run} is not known to be your own, unedited run, and it would import, call or open "
            f"{', '.join(map(repr, dict.fromkeys(mask_secrets(code))))}. If you trust its author, pass "
            "trust=True or --trust; once is enough"
        )


def code_named(settings: Mapping[str, Any]) -> list[str]:
    """What building a run from `settings` would import, call or open, beyond built-in parts and env ids."""
    found: list[str] = []
    for name, value in settings.items():
        if name in ("opponents", "test_opponents") and isinstance(value, Mapping):
            value = list(value.values())  # or an agent named "path" would hide the others' players
        texts = [text for text in _strings(value) if text != CUSTOM]
        if name in ("env_kwargs", "test_env_kwargs"):
            # A registered env may open or import what an argument names, as MuJoCo's do with `xml_file`.
            masked = mask_secrets(value) != value
            found += [name if masked else text for text in texts if not _PLAIN_WORDS.fullmatch(text)]
        elif name not in _NEVER_CODE and not (name in ("env", "test_env") and _is_envpool_id(value)):
            found += [text for text in _strings(_without_kwargs(value)) if ":" in text]
    return found


def recipe_code(record: Mapping[str, Any]) -> list[str]:
    """All that `record` names, for any purpose."""
    recipe = record.get("train") or {}
    parts = [recipe.get("settings", {}), record["settings"]["policy"]]
    named = {"algorithm": [recipe.get("algorithm"), record.get("algorithm")], "env": recipe.get("env")}
    return [text for part in (named, *parts) for text in code_named(part)]


def _is_envpool_id(value: Any) -> bool:
    return isinstance(value, str) and value.startswith("envpool:")


def _without_kwargs(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(_without_kwargs, value))
    return value.get("path", value) if isinstance(value, Mapping) else value


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _strings(item)


def _key_file() -> Path:
    root = os.environ.get("XDG_DATA_HOME") or os.path.expanduser("~/.local/share")
    return Path(root, "tianshou_like", "trust", "key")


def _signature_file(record: Mapping[str, Any]) -> Path:
    text = json.dumps(record, sort_keys=True)
    return _key_file().with_name(hmac.digest(_key_file().read_bytes(), text.encode(), "sha256").hex())

"""Hiding passwords, tokens and keys in whatever is printed, logged or exported."""

import re
from collections.abc import Mapping
from typing import Any

MASKED = "***"

# The end of a name, in lower case and without punctuation.
_PASSWORD = re.compile(r"(password|passwd|passphrase|pwd)$")
_SECRET = re.compile(
    r"(secret|token|credential|auth|authorization|cookie"
    r"|(api|access|secret|private|license|licence|auth|subscription)key)s?$|^(pass|sig|signature)$"
)
_RANDOM_TEXT = re.compile(r"(?=.*\d).{16,}")  # tells an `openai_key` from an `obs_key`
_URL_PASSWORD = re.compile(r"(://[^\s/:@]*:)[^\s/]+(?=@)")
_BEARER = re.compile(r"(\bBearer )[\w.~+/=-]{8,}")
# A name and its value in JSON, in a repr that may be cut off, in a URL's query or in a connection string.
_NAME = re.compile(r"""(?<![\w-])([\w-]+)(?:["']: ?(?=["'])|=)""")
_VALUE = re.compile(r""""((?:\\.|[^"\\])*)|'((?:\\.|[^'\\])*)|([^\s&;,"')}\]]+)""")


def mask_secrets(value: Any) -> Any:
    """`value`, any nesting of mappings, lists, tuples and strings, with "***" in place of each secret.

    A secret is known by its name, such as `api_key` or `db_password`, or by its place in a URL. Names are
    also found within text, such as JSON or an error message.
    """
    if isinstance(value, Mapping):
        return {name: _mask_named(str(name), item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        items = map(mask_secrets, value)
        return list(items) if isinstance(value, list) else tuple(items)
    return _mask_text(value) if isinstance(value, str) else value


def _mask_named(name: str, value: Any) -> Any:
    return MASKED if _is_secret(name, value) else mask_secrets(value)


def _is_secret(name: str, value: Any) -> bool:
    letters = re.sub(r"[\W_]", "", name.lower())
    if value is None or isinstance(value, bool):
        return False
    if isinstance(value, int | float):  # such as a `pad_token`
        return bool(_PASSWORD.search(letters))
    is_random_key = letters.endswith("key") and isinstance(value, str) and _RANDOM_TEXT.fullmatch(value)
    return bool(is_random_key or _PASSWORD.search(letters) or _SECRET.search(letters))


def _mask_text(text: str) -> str:
    for name in reversed(list(_NAME.finditer(text))):  # from the end, so that the places stay valid
        value = _VALUE.match(text, name.end())
        if value and value.lastindex and _is_secret(name[1], value[value.lastindex]):
            text = text[: value.start(value.lastindex)] + MASKED + text[value.end() :]
    return _BEARER.sub(rf"\1{MASKED}", _URL_PASSWORD.sub(rf"\1{MASKED}", text))

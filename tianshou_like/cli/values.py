"""Settings and other arguments as people type them."""

import json
import os
import re
from collections.abc import Sequence
from typing import Any

from tianshou_like.core.errors import UsageError

_WORDS = {"true": True, "false": False, "none": None, "null": None}
# Never read as numbers or lists.
_TEXT = ("warm_start", "dataset", "test_env", "device", "run_dir", "init_from", "env")
_PATH_LISTS = ("wrappers", "callbacks", "loggers")
_PLAYERS = ("opponents", "test_opponents")


def parse_settings(tokens: Sequence[str]) -> dict[str, Any]:
    """`--batch-size 64 --hidden-sizes 64 64 --double --no-progress` as keywords."""
    groups: list[tuple[str, list[str]]] = []
    for token in tokens:
        if token.startswith("--"):
            name, equals, value = token[2:].partition("=")
            groups.append((name.replace("-", "_"), [value] if equals else []))
        elif groups:
            groups[-1][1].append(token)
        else:
            raise UsageError(f"unexpected argument {token!r}; a setting is written as --name value")
    settings: dict[str, Any] = {}
    for name, words in groups:
        if not words and name in (*_TEXT, *_PATH_LISTS, *_PLAYERS, "preset"):
            raise UsageError(f"--{name.replace('_', '-')} needs a value")
        if not words:
            settings[name.removeprefix("no_")] = not name.startswith("no_")
        elif name in _TEXT:
            text = " ".join(words)
            settings[name] = None if text.lower() in ("none", "null") else text
        elif name in _PATH_LISTS and words[0].lower() not in _WORDS:
            settings[name] = [entry for word in words for entry in _import_paths(word)]
        elif name in _PLAYERS and words[0].lower() not in _WORDS:
            settings[name] = _players(words)
        elif name in ("info_keys", "log_info") and words[0].lower() not in _WORDS:
            settings[name] = parse_names(" ".join(words))
        else:
            value = parse_value(" ".join(words))
            settings[name] = [value] if name.endswith("sizes") and isinstance(value, int) else value
    return settings


def parse_value(text: str) -> Any:
    """A word, a number (1e6, 1_000, 100k), a list (64,64), a schedule (start:end:horizon), JSON, or text."""
    text = text.strip()
    if not text:
        return []
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if re.match(r'\{|\[\s*["{\[]', text):
        return _json(text)
    try:
        if text.count(":") == 2:
            return dict(zip(("start", "end", "horizon"), map(_number, text.split(":"))))
        items = [_number(item) for item in parse_names(text.strip("[]()"))]
    except ValueError:
        return text
    return items[0] if len(items) == 1 and text[0] not in "[(" else items


def parse_names(text: str) -> list[str]:
    """Names with commas or spaces between them."""
    return text.replace(",", " ").split()


def refuse_existing(target: str | None) -> None:
    """No verb writes over a file."""
    if target is not None and os.path.lexists(os.path.expanduser(target)):
        raise UsageError(f"{target} exists already; choose another name")


def _import_paths(word: str) -> list[Any]:
    """Paths with commas between them, or JSON: one path with its arguments, or a list."""
    if not word.lstrip().startswith(("{", "[")):
        return parse_names(word)
    value = _json(word)
    return value if isinstance(value, list) else [value]


def _players(words: list[str]) -> Any:
    """AGENT=PLAYER for each agent, one player for all, or JSON."""
    if words[0].lstrip().startswith("{"):
        return _json(" ".join(words))
    if all("=" in word for word in words):
        return dict(word.split("=", 1) for word in words)
    if len(words) > 1:
        raise UsageError(f"opponents are written as AGENT=PLAYER, such as player_2=random; got {words}")
    return words[0]


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{text} is not valid JSON: {error}") from None


def _number(text: str) -> int | float:
    text = re.sub(r"(?<=\d)[kKM]$", lambda unit: "e6" if unit[0] == "M" else "e3", text)
    try:
        return int(text)
    except ValueError:
        number = float(text)
        return int(number) if number.is_integer() and "e" in text.lower() and abs(number) < 2**53 else number

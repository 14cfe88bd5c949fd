import json

import pytest

from tianshou_like.core.masking import mask_secrets


@pytest.mark.parametrize(
    ("value", "masked"),
    [
        ({"api_key": "abc", "g": 9.81}, {"api_key": "***", "g": 9.81}),
        ({"headers": {"X-API-Key": "abc"}}, {"headers": {"X-API-Key": "***"}}),
        ([{"kwargs": {"accessToken": "abc"}}], [{"kwargs": {"accessToken": "***"}}]),
        ({"auth": ("me", "abc"), "db_password": 1234}, {"auth": "***", "db_password": "***"}),
        ({"openai_key": "sk-0123456789abcdef"}, {"openai_key": "***"}),
        (("postgresql://me:a@b@host:5432/db",), ("postgresql://me:***@host:5432/db",)),
        ("https://host/sim?a=1&token=abc&b=2", "https://host/sim?a=1&token=***&b=2"),
        ("Server=x;Password=abc;User=me", "Server=x;Password=***;User=me"),
        ("kwargs ({'api_key': 'a b', 'g': 'x'})", "kwargs ({'api_key': '***', 'g': 'x'})"),
        ("got {'api_key': 'cut of", "got {'api_key': '***"),
        ("url='https://host/?token=abc'", "url='https://host/?token=***'"),
        (["Bearer abcdefghij"], ["Bearer ***"]),
        (json.dumps({"secret": 'a"b', "n": 1}), json.dumps({"secret": "***", "n": 1})),
    ],
)
def test_secrets_are_masked(value, masked):
    assert mask_secrets(value) == masked
    assert mask_secrets(masked) == masked


def test_nothing_else_changes():
    plain = {
        "obs_key": "observation",
        "info_keys": ["cost"],
        "has_key": True,
        "max_tokens": 100,
        "token": None,
        "author": "me",
        "url": "http://127.0.0.1:5000/a@b",
        "env": "my.envs:Maze",
        3: (1, [2.5]),
    }
    assert mask_secrets(plain) == plain

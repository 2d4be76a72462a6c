"""Keeping credentials out of messages."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

_USER = re.compile(r"(?<=://)[^/\s]*@")
_QUERY = re.compile(r"(https?://[^\n?]*)\?([^\s'\"]*)", re.IGNORECASE)
_PUBLIC = re.compile(r".*(region|endpoint|host).*|accept-encoding", re.IGNORECASE)


def shown(text: str) -> str:
    """``text`` without the user, the password and the query of any URL in it."""
    return _QUERY.sub(r"\1", _USER.sub("", text))


def scrubbed(text: str, url: str, options: Mapping[str, Any]) -> str:
    """A library's message, which may quote anything that the library was given."""
    secrets = [part for user in _USER.findall(url) for part in user[:-1].split(":")]
    secrets += [p.partition("=")[2] for _, query in _QUERY.findall(url) for p in query.split("&")]
    secrets += [*map(unquote, secrets), *_texts(options)]
    text = shown(text)
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= 4:
            text = text.replace(secret, "***")
    return text


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield from (value, *value.split())  # As in "Bearer <token>".
    elif isinstance(value, Mapping):
        for key, inner in value.items():
            if not _PUBLIC.fullmatch(str(key)):
                yield from _texts(inner)
    elif isinstance(value, (list, tuple)):
        for inner in value:
            yield from _texts(inner)

"""The version of a remote file, in the words of its file system."""

from __future__ import annotations

from datetime import datetime

from ._clients import Info

# What file systems call a file's version, best first. Google's etag changes with the metadata too.
_VERSIONS = (
    *("generation", "etag", "blob_id", "xet_hash", "sha", "crc"),
    *("last-modified", "lastmodified", "last_modified", "mtime", "modify", "updated", "created"),
)


def versions(info: Info) -> dict[str, str]:
    """Each thing in ``info`` that changes with the content, best first."""
    known = {name.lower(): value for name, value in info.items() if value}
    return {name: _plain(known[name]) for name in _VERSIONS if name in known}


def _plain(version: object) -> str:
    # A listing may give a time as a number where a look at the one file gives an object, and a
    # proxy may mark an ETag as weak in one answer and not in the next.
    text = str(version.timestamp() if isinstance(version, datetime) else version)
    return text.removeprefix("W/").strip('"')

"""What tells a remote file from all others, for its names in the cache. Only a hash of it is kept.

Whatever could choose another file counts, since a server's version need not: two files may well
have the same size and time. Left out are passwords, and signatures of a known scheme.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from batchkit._core._errors import SourceError

from ._secrets import shown

_PASSWORD = re.compile(r"(://[^/\s:]*):[^/\s]*@")
_QUERY = re.compile(r"(https?://[^\n?]*)\?(\S*)", re.IGNORECASE)
# The parameters by which a scheme is known, and all of those that it makes anew for each signing.
_SCHEMES = [
    ({"x-amz-signature"}, r"x-amz-.*"),
    ({"x-goog-signature"}, r"x-goog-.*"),
    (
        {"signature"},
        r"signature|expires|policy|key-pair-id|\w+access(key)?id|(x-amz-)?security-token",
    ),
    ({"sig"}, r"sig|expires"),
    ({"sig", "sv"}, r"s[eiprstv]|s(pr|rt|ip|dd|es)|sk(oid|tid|[estv])"),
]
_IN_A_REQUEST = ("headers", "params", "cookies", "auth")
_GLOBAL = re.compile(r"https://[\w.-]+\.(amazonaws|googleapis)\.com(/.*)?")  # Buckets are unique.


def address(url: str) -> str:
    def unsigned(found: re.Match[str]) -> str:
        pairs = [(pair.partition("=")[0].lower(), pair) for pair in found[2].split("&")]
        names = {name for name, _ in pairs}
        signing = [pattern for marks, pattern in _SCHEMES if marks <= names]
        kept = [pair for name, pair in pairs if not any(re.fullmatch(p, name) for p in signing)]
        return f"{found[1]}?{'&'.join(kept)}" if kept else found[1]

    return _QUERY.sub(unsigned, _PASSWORD.sub(r"\1@", url))


def unchained(url: str) -> tuple[str, str]:
    """The two ends of a URL such as ``zip://a.txt::s3://bucket/a.zip``. The second may be empty."""
    inner, _, outer = url.partition("::")
    if not outer or ("://" not in outer and re.match(r"https?://|\w+://[^/]*\[", inner, re.I)):
        return url, ""
    if "://" not in inner:
        raise SourceError(
            f"{shown(url)} starts with {inner}::, which names no file.\nLeave that out, and give "
            "as storage_options those of the URL that remains. The source has its own cache, in "
            "cache_dir. For the files in an archive, start with a pattern, as in zip://*.jsonl::."
        )
    return inner, outer


def server_of(scheme: str, fs: Any, options: Mapping[str, Any]) -> str:
    """Whatever decides which files the file system ``fs`` sees, beyond their URLs."""
    if scheme in ("s3", "s3a", "gs", "gcs"):
        endpoint = shown(fs.s3.meta.endpoint_url if scheme.startswith("s3") else fs.base)
        return "" if _GLOBAL.fullmatch(endpoint) else endpoint
    if scheme in ("az", "abfs", "abfss"):
        return shown(fs.service_client.url)
    if scheme == "hf":  # The version of a file is a hash of its content.
        return ""
    if scheme in ("http", "https"):
        both = [options, options.get("client_kwargs", {})]
        given = [(name, one[name]) for one in both for name in _IN_A_REQUEST if one.get(name)]
        return ascii([(name, _plain(value)) for name, value in given]) if given else ""
    import fsspec

    options = {**fsspec.config.conf.get(scheme, {}), **options}
    return ascii(_plain(options)) if options else ""


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        pairs = sorted(value.items(), key=lambda pair: str(pair[0]))
        return [(key, _plain(v)) for key, v in pairs if key not in ("password", "passphrase")]
    return getattr(value, "login", value)  # That is the user in aiohttp's BasicAuth.

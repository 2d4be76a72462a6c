"""What a storage client's exception means, and whether trying again may help."""

from __future__ import annotations

import email.utils
import re
import ssl
import time
from collections.abc import Iterator, Mapping
from typing import Any

from batchkit._core._errors import Unavailable

from ._clients import NoRanges
from ._secrets import scrubbed, shown

_LONGEST_WAIT = 600  # Seconds that a server may ask for.
_MISUSE = (TypeError, ValueError, ImportError, NotImplementedError, ssl.SSLCertVerificationError)
_MISSING = " does not exist (404)."
# What botocore, google-auth and Azure call their errors, and the codes that S3 sends with a 400.
_NO_LOGIN = ("Credential", "RefreshError", "Authentication", "Token")


def is_missing(error: Unavailable) -> bool:
    return _MISSING in str(error)


def is_refused(error: Unavailable) -> bool:
    """Whether the server turned the request down, as opposed to failing."""
    return bool(re.search(r" is refused \(| cannot be read \(status 4", str(error)))


def explained(
    cause: BaseException, url: str, options: Mapping[str, Any], attempt: int
) -> tuple[Unavailable, float | None]:
    """Our error for a library's, and the least wait before another attempt, if that may help."""
    name = shown(url)
    if isinstance(cause, NoRanges):
        return Unavailable(
            f"The server of {name} sends the whole file when asked for a part.\n"
            "Use a server that takes Range requests, or download the file."
        ), None
    status, code, headers = _answer(cause)
    said = scrubbed(f"{type(cause).__name__}: {cause}", url, options).partition("\n")[0]
    said = said if status is None else f"status {status}, {said}"
    if status in (404, 410) or (status is None and isinstance(cause, FileNotFoundError)):
        return Unavailable(f"{name}{_MISSING}\nCheck the path."), None
    no_login = any(word in f"{type(cause).__name__} {code}" for word in _NO_LOGIN)
    no_login = no_login and not getattr(cause, "retryable", False)
    if status in (401, 403, 407) or isinstance(cause, PermissionError) or no_login:
        return Unavailable(
            f"Access to {name} is refused ({said}).\n"
            "Check that the credentials, in storage_options or the environment, are right "
            "and have not expired."
        ), None
    is_refusal = status is not None and 400 <= status < 500 and status not in (408, 429)
    if (is_refusal and code != "RequestTimeout") or isinstance(cause, _MISUSE):
        return Unavailable(
            f"{name} cannot be read ({said}).\nCheck the URL and storage_options, and that "
            "fsspec's package for this kind of URL is installed."
        ), None
    if (wait := _seconds(headers.get("retry-after") or "0")) > _LONGEST_WAIT:
        return Unavailable(
            f"The server of {name} takes no requests for {wait:.0f} seconds ({said}).\n"
            "Try again then. What has been downloaded stays in the cache."
        ), None
    return Unavailable(
        f"{name} could not be read at attempt {attempt} ({said}).\n"
        "Check the network and the server. What has been downloaded stays in the cache."
    ), wait


def _answer(cause: BaseException) -> tuple[int | None, str, Mapping[str, str]]:
    """The status, S3's code and the headers, where aiohttp, botocore and the others put them."""
    for error in _chain(cause):
        response = getattr(error, "response", None)
        if isinstance(response, dict):
            about, code = (
                response.get("ResponseMetadata", {}),
                response.get("Error", {}).get("Code"),
            )
            found, headers = [about.get("HTTPStatusCode")], about.get("HTTPHeaders")
        else:
            found = [getattr(error, name, None) for name in ("status", "status_code")]
            found += [getattr(response, "status_code", None), vars(error).get("code")]
            code, headers = "", getattr(error if response is None else response, "headers", None)
        if type(error) is OSError and str(error).startswith("Forbidden"):  # gcsfs says no more.
            found.append(403)
        for status in found:
            if isinstance(status, int) and 400 <= status < 600:
                return status, code or "", headers or {}
    return None, "", {}


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _seconds(retry_after: str) -> float:
    """The header holds either seconds or a date."""
    if re.fullmatch(r"[0-9]+(\.[0-9]*)?", retry_after):
        return float(retry_after)
    date = email.utils.parsedate_tz(retry_after)
    return email.utils.mktime_tz(date) - time.time() if date else 0

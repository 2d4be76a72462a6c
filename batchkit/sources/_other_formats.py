"""Files that are given to the wrong source, or that only stand in for the data."""

from __future__ import annotations

import re

from batchkit._core._errors import SourceError

HEAD = 512  # The bytes that are enough to tell.
LFS_POINTER = b"version https://git-lfs"
WEB_PAGE = rb"(?i:\s*<(!doctype )?html\b)"
# None of these is the start of a valid JSON Lines file.
_FORMATS = {
    rb"PK\x03\x04": "is a zip archive.\nUnpack it",
    rb"PAR1": "is a Parquet file.\nRead it with bk.sources.Arrow",
    rb"ARROW1|\xff{4}": "is an Arrow file.\nRead it with bk.sources.Arrow",
    rb".{257}ustar {0,2}\x00": "is a tar file.\nRead it with bk.sources.Tar",
    LFS_POINTER: "is a Git LFS pointer.\nTo fetch the data: git lfs pull",
    WEB_PAGE: (
        "is a web page, such as a server sends for an error or a login.\n"
        "Check the URL and the credentials, and fetch the file again"
    ),
}
_ANY = re.compile(b"|".join(b"(?P<n%d>%b)" % pair for pair in enumerate(_FORMATS)), re.DOTALL)
_PROBLEMS: dict[str | None, str] = {f"n{n}": text for n, text in enumerate(_FORMATS.values())}


def refuse_other_format(path: str, head: bytes) -> None:
    """Raise if the first bytes of a file that a source cannot read tell what it is."""
    if found := _ANY.match(head):
        raise SourceError(f"{path} {_PROBLEMS[found.lastgroup]}.")

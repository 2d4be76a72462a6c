"""How each kind of storage is asked to describe, list and download, through its own client."""

from ._any import Client, Download, Info
from ._clouds import S3, Azure, Gcs
from ._http import MOST_UNASKED, Http, NoRanges
from ._hub import Hub

__all__ = ["MOST_UNASKED", "Download", "Http", "Info", "NoRanges", "client_for"]

_BY_SCHEME: dict[str, type[Client]] = {
    **dict.fromkeys(["http", "https"], Http),
    **dict.fromkeys(["s3", "s3a"], S3),
    **dict.fromkeys(["gs", "gcs"], Gcs),
    **dict.fromkeys(["az", "abfs", "abfss"], Azure),
    "hf": Hub,
}


def client_for(url: str) -> Client:
    if url.startswith("hf://buckets/"):  # These have no commits.
        return Client()
    return _BY_SCHEME.get(url.partition("://")[0].lower(), Client)()

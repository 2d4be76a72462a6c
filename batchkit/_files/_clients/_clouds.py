"""S3 through s3fs, Google Cloud Storage through gcsfs, and Azure's blobs through adlfs.

Their ``cat_file`` drops the version that came with the bytes, so downloads go one level lower.
"""

from __future__ import annotations

import contextlib
from typing import Any

from batchkit._core._errors import SourceError

from ._any import Client, Download, Info, compression, placed, proxy_options, range_header, run

_CONNECTIONS = 100  # As aiohttp has for HTTP.


class _Buckets(Client):
    def options(self, given: dict[str, Any]) -> dict[str, Any]:
        return {**given, "use_listings_cache": False}

    def look(self, fs: Any, key: str) -> Info:
        info = super().look(fs, key)
        if info["type"] == "file" and not info["size"]:  # Some tools mark a folder in this way.
            with contextlib.suppress(FileNotFoundError, PermissionError):
                if any(inner["name"].startswith(f"{key}/") for inner in self.ls(fs, key)):
                    return {"name": key, "type": "directory", "size": 0}
        return info

    def ls(self, fs: Any, folder: str) -> list[Info]:
        listing = self._listing(fs, folder)
        if any(i["type"] == "directory" and i["name"] == f"{folder}/" for i in listing):
            raise SourceError(
                f"Some names in the bucket start with {folder}//, and a folder without a name "
                "cannot be listed.\nRename those files, or give a list of all the files' URLs."
            )
        return listing

    def _listing(self, fs: Any, folder: str) -> list[Info]:
        return super().ls(fs, folder)


class S3(_Buckets):
    def options(self, given: dict[str, Any]) -> dict[str, Any]:
        import fsspec

        # botocore would open only ten connections. A keyword replaces fsspec's own setting.
        config = {**fsspec.config.conf.get("s3", {}), **given}.get("config_kwargs") or {}
        config = {"max_pool_connections": _CONNECTIONS, **config}
        return {**super().options(given), "config_kwargs": config}

    def look(self, fs: Any, key: str) -> Info:
        try:
            return super().look(fs, key)
        except OSError as error:
            # An answer to HEAD has no body, so only a GET can tell that a token has expired.
            answer = getattr(error.__cause__, "response", None)
            if isinstance(answer, dict) and answer.get("Error", {}).get("Code") == "400":
                self.get(fs, key, 0, 1)
            raise

    def get(self, fs: Any, key: str, start: int, stop: int) -> Download:
        bucket, name, version = fs.split_path(key)
        asked = {"Bucket": bucket, "Key": name, **({"VersionId": version} if version else {})}
        answer = fs.call_s3("get_object", **asked, **range_header(start, stop))

        async def body() -> bytes:
            with contextlib.closing(answer["Body"]) as stream:
                data: bytes = await stream.read()
                return data

        info = {"ETag": answer.get("ETag")}
        return Download(run(fs, body()), info, *placed(answer.get("ContentRange")))


class Gcs(_Buckets):
    def options(self, given: dict[str, Any]) -> dict[str, Any]:
        import fsspec

        own = {**fsspec.config.conf.get("gs", {}), **fsspec.config.conf.get("gcs", {}), **given}
        session = {**proxy_options(), **(own.get("session_kwargs") or {}), "auto_decompress": False}
        session["headers"] = {**session.get("headers", {}), "Accept-Encoding": "identity"}
        return {**super().options(given), "session_kwargs": session}

    def _listing(self, fs: Any, folder: str) -> list[Info]:
        listing = super()._listing(fs, folder)
        # gcsfs gives the folder itself both for its marker and for a nameless folder in it.
        if any(i["type"] == "directory" and i["name"] == folder for i in listing):
            bucket, path, _ = fs.split_path(folder)
            asked = {"prefix": f"{path}//" if path else "/", "maxResults": 1}
            if fs.call("GET", "b/{}/o", bucket, json_out=True, **asked).get("items"):
                listing.append({"name": f"{folder}/", "type": "directory"})
        return listing

    def get(self, fs: Any, key: str, start: int, stop: int) -> Download:
        # Without this header, an object that is stored in gzip comes unpacked, and whole.
        asked = {"Accept-Encoding": "gzip", **range_header(start, stop)}
        headers, data = fs.call("GET", fs.url(key), headers=asked)
        return Download(
            data,
            {"generation": headers.get("x-goog-generation")},
            *placed(headers.get("Content-Range")),
            compression(headers.get("Content-Encoding")),
        )


class Azure(_Buckets):
    def _listing(self, fs: Any, folder: str) -> list[Info]:
        """adlfs takes a folder for a file if a blob marks it, and then lists nothing in it."""
        container, path, _ = fs.split_path(folder.rstrip("/"))

        def described(blob: Any) -> Info:
            name = f"{container}/{blob.name.removesuffix('/')}"
            marks = {key.lower(): value for key, value in (blob.get("metadata") or {}).items()}
            is_marked = "true" in (marks.get("hdi_isfolder"), marks.get("is_directory"))
            if is_marked or blob.name.endswith("/"):
                return {"name": name, "type": "directory", "size": None}
            return {"name": name, "type": "file", "size": blob.size, "etag": blob.etag}

        async def listing() -> list[Info]:
            async with fs.service_client.get_container_client(container) as client:
                blobs = client.walk_blobs(path and f"{path}/", include=["metadata"])
                return [described(blob) async for blob in blobs]

        if not container:
            return super()._listing(fs, folder)
        # If there is nothing in it, adlfs tells whether it is there at all.
        return run(fs, listing()) or [dict(fs.info(folder))]

    def get(self, fs: Any, key: str, start: int, stop: int) -> Download:
        container, name, version = fs.split_path(key)

        async def download() -> Download:
            async with fs.service_client.get_blob_client(container, name) as blob:
                stream = await blob.download_blob(
                    start, stop - start, version_id=version, decompress=False
                )
                about = stream.properties
                return Download(
                    await stream.readall(),
                    {"etag": about.etag},
                    *placed(about.content_range),
                    compression(about.content_settings.content_encoding),
                )

        return run(fs, download())

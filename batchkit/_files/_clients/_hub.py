"""The Hugging Face Hub. A branch stands for the commit that it had when it was first looked at.

``HfFileSystem`` resolves the paths. Its listings wait for ever on a silent connection, and its
reads list the file's folder and fetch 5 MiB too much, so these use the library's HTTP functions.
"""

from __future__ import annotations

import threading
from typing import Any
from urllib.parse import quote

from . import _any
from ._any import Client, Download, Info, placed, range_header


class Hub(Client):
    is_thread_safe = True

    def __init__(self, commits: dict[tuple[str, str, str], str] | None = None) -> None:
        self._commits = commits or {}
        self._parents: dict[str, dict[str, Info]] = {}
        self._lock = threading.RLock()  # The Hub has a quota, so threads share their answers.

    def __reduce__(self) -> tuple[Any, ...]:
        return Hub, (self._commits,)

    def look(self, fs: Any, key: str) -> Info:
        parent = key.rpartition("/")[0]
        with self._lock:
            if not self._pinned(fs, key)[0].path_in_repo:
                return {"name": key, "type": "directory", "size": 0}
            if parent not in self._parents:
                self._parents[parent] = {info["name"]: info for info in self.ls(fs, parent)}
        if key not in self._parents[parent]:
            raise FileNotFoundError(key)
        return self._parents[parent][key]

    def ls(self, fs: Any, folder: str) -> list[Info]:
        return self._tree(fs, folder, "")

    def find(self, fs: Any, folder: str) -> dict[str, Info]:
        tree = self._tree(fs, folder, "?recursive=true")
        return {info["name"]: info for info in tree if info["type"] == "file"}

    def _tree(self, fs: Any, folder: str, query: str) -> list[Info]:
        from huggingface_hub import hf_hub_url

        path, commit = self._pinned(fs, folder)
        at = {"repo_type": path.repo_type, "revision": commit, "endpoint": fs.endpoint}
        page = f"{fs.endpoint}/api/{path.repo_type}s/{path.repo_id}/tree/{commit}"
        page += f"/{quote(path.path_in_repo, safe='')}" if path.path_in_repo else ""
        page += query
        root = folder.rstrip("/").removesuffix(path.path_in_repo).rstrip("/")
        found: list[Info] = []
        while page:
            response = _get(fs, page, {})
            found += [
                {
                    "name": f"{root}/{entry['path']}",
                    "type": entry["type"],
                    "size": entry.get("size"),
                    "blob_id": entry["oid"],
                    "pinned": hf_hub_url(path.repo_id, entry["path"], **at),
                }
                for entry in response.json()
            ]
            page = response.links.get("next", {}).get("url", "")
        return found

    def get(self, fs: Any, key: str, start: int, stop: int) -> Download:
        """``key`` is what a listing gave as "pinned"."""
        response = _get(fs, key, {"Accept-Encoding": "identity", **range_header(start, stop)})
        return Download(response.content, {}, *placed(response.headers.get("Content-Range")))

    def _pinned(self, fs: Any, key: str) -> tuple[Any, str]:
        from huggingface_hub import HfApi

        with self._lock:
            try:
                path = fs.resolve_path(key)
            except FileNotFoundError:
                fs.invalidate_cache()  # It would remember the refusal after a login.
                raise
            if (branch := (path.repo_type, path.repo_id, path.revision)) not in self._commits:
                about = HfApi(endpoint=fs.endpoint, token=fs.token).repo_info(
                    path.repo_id,
                    repo_type=path.repo_type,
                    revision=path.revision,
                    timeout=_any.SILENCE,
                    expand=["sha"],
                )
                self._commits[branch] = str(about.sha)
            return path, self._commits[branch]


def _get(fs: Any, url: str, headers: dict[str, str]) -> Any:
    from huggingface_hub import utils

    # The library waits until the quota is renewed. Other faults are tried again by the store.
    response = utils.http_backoff(
        "GET",
        url,
        headers={**utils.build_hf_headers(token=fs.token), **headers},
        timeout=_any.SILENCE,
        retry_on_exceptions=(),
        retry_on_status_codes=429,
    )
    utils.hf_raise_for_status(response)
    return response

"""The files that a process keeps open, and the indexes that it remembers of many more."""

from __future__ import annotations

import atexit
import contextlib
import os
from collections.abc import Hashable, Iterator

from batchkit._core._per_process import PerProcess
from batchkit._media._file import opened

from ._index import Index
from ._video import Video

_MOST_OPEN = 8  # An open decoder holds on to some dozen frames.
_MOST_INDEXES = 4096
_MOST_PACKETS = 8_000_000  # In all indexes together, at 25 bytes each.

_guard = PerProcess()
_idle: list[tuple[Hashable, Video]] = []  # The most recently used is last, here and below.
_indexes: dict[Hashable, Index] = {}
_packets = 0


@contextlib.contextmanager
def borrowed(file: bytes | str, track: int | None) -> Iterator[Video]:
    """A file's video, for this thread alone. It is closed after an error."""
    with contextlib.ExitStack() as stack:
        source = stack.enter_context(opened(file))
        if isinstance(file, bytes):
            yield stack.enter_context(contextlib.closing(Video(source, track, None)))
            return
        info = os.fstat(source.fileno())
        key = file, track, info.st_ino, info.st_size, info.st_mtime_ns, info.st_ctime_ns
        with _guard.lock:
            found = [at for at, (other, _) in enumerate(_idle) if other == key]
            video, index = _idle.pop(found[-1])[1] if found else None, _indexes.get(key)
        if video is None:
            video = Video(source, track, index)
        else:
            source.close()
        stack.callback(video.close)
        yield video
        stack.pop_all()
    _keep(key, video)


def _keep(key: Hashable, video: Video) -> None:
    global _packets
    with _guard.lock:
        _idle.append((key, video))
        if len(_idle) > _MOST_OPEN:
            _idle.pop(0)[1].close()
        if _indexes.pop(key, None) is None:
            _packets += len(video.index.places)
        _indexes[key] = video.index
        while len(_indexes) > _MOST_INDEXES or (_packets > _MOST_PACKETS and len(_indexes) > 1):
            _packets -= len(_indexes.pop(next(iter(_indexes))).places)


def _close_all() -> None:
    while _idle:
        _idle.pop()[1].close()


atexit.register(_close_all)
if hasattr(os, "register_at_fork"):
    # A child shares its parent's place in each open file.
    os.register_at_fork(after_in_child=_close_all)

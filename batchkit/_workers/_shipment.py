"""All that a fresh worker needs, in a file, and how that differs from one pass to the next."""

from __future__ import annotations

import functools
import os
import pickle
import sys

import numpy as np

from batchkit._core._errors import WorkerError
from batchkit._memory._arena import round_up
from batchkit._memory._shared import SharedFile

from . import _settings, _signals
from ._shipping import Kit, has_reloaded, pack

_COMPARED_BYTES = 1 << 20  # At a time.


class Shipment:
    """The program as it is now. ``names`` are the libraries that the pipeline uses."""

    def __init__(self, kit: Kit, names: set[str]) -> None:
        try:
            packed = pack(kit, same_machine=True)
        except WorkerError:
            if kit.dataset is None or kit.dataset is kit.pipeline.source:
                raise
            # A stream is read in this process, so workers can do without it.
            packed = pack(kit._replace(dataset=None), same_machine=True)
        self.descriptors = [*packed.descriptors, *_settings.descriptors()]
        self._pieces = [memoryview(packed.data), *packed.buffers]
        self._specs = packed.specs
        self._names = names | {"torch"} if kit.init and "torch" in sys.modules else names
        self._settings = _settings.of_this_process()
        files = [(number, os.fstat(number).st_ino) for number in self.descriptors]
        # An interpreter gets these only as it starts, or a library reads them as it is imported.
        self._start = {**os.environ, **_settings.environment()}, _folder(), sys.path[:], files

    @functools.cached_property
    def file(self) -> SharedFile:
        file = SharedFile()
        with file.writing() as sink:
            spans = []
            for piece in self._pieces:
                start = sink.seek(round_up(sink.tell()))
                spans.append(slice(start, start + sink.write(piece)))
            end = sink.tell()
            pickle.dump((spans, self._settings, _signals.handled_here(), self._names), sink)
            sink.write(end.to_bytes(8, "little"))
        # Until here they were the program's own arrays, which may change.
        written = file.view()
        self._pieces = [written[span] for span in spans]
        return file

    def suits_workers_of(self, sent: Shipment) -> bool:
        same = (self._start, self._settings) == (sent._start, sent._settings)
        return same and not has_reloaded(sent._specs, self._specs)

    def repeats(self, sent: Shipment) -> bool:
        if list(map(len, self._pieces)) != list(map(len, sent._pieces)):
            return False
        for own, other in zip(self._pieces, sent._pieces):
            new, old = np.frombuffer(own, np.uint8), np.frombuffer(other, np.uint8)
            for start in range(0, len(new), _COMPARED_BYTES):
                part = slice(start, start + _COMPARED_BYTES)
                if not np.array_equal(new[part], old[part]):
                    return False
        return True


def _folder() -> str | None:
    try:
        return os.getcwd()
    except FileNotFoundError:
        return None

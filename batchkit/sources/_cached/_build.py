"""Opening a folder of cached samples, after building, finishing or comparing it as is needed.

The manifest's ``keys`` are those of the sources and transforms that are known to give its rows.
"""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from batchkit._core._errors import SourceError, Unavailable, log
from batchkit._core._progress_bar import progress_bar
from batchkit._core._stored_folder import StoredFolder
from batchkit.transforms._chain import Op

from ._code import NoKey
from ._compare import difference
from ._key import key_of
from ._rows import Rows
from ._samples import FORMAT, StoredSamples
from ._writer import Writer

_MOST_KEYS = 256
_AFTER_A_BAD_ROW = (
    "Cached has no max_errors. The rows before this one are kept, and a later call with the same "
    "source goes on from it."
)


def open_or_build(
    path: str | os.PathLike[str],
    source: Any,
    numbered: Any,
    ops: Sequence[Op],
    workers: int,
    version: str | None,
) -> StoredSamples:
    """``numbered`` is ``source`` by row number, or None. With no source, nothing is checked."""
    folder = StoredFolder(path, FORMAT)
    if source is None:
        return StoredSamples(folder, folder.complete_manifest())
    manifest = folder.manifest()
    opening = _Opening(folder, Rows(source, numbered, ops, workers), version)
    if version is None:
        opening.find_key(numbered, ops)
    if manifest is None or not manifest["complete"]:
        with _room_for(folder), folder.writing() as manifest:
            if manifest is None or not manifest["complete"]:
                return opening.build(manifest)
    return opening.open(manifest)


@contextlib.contextmanager
def _room_for(folder: StoredFolder) -> Iterator[None]:
    try:
        yield
    except OSError as cause:
        if cause.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise Unavailable(
            f"The rows cannot be written to {folder.path}: {cause.strerror}.\n"
            "Make room there and run the program again, or give a path on a larger disk."
        ) from cause


class _Opening:
    def __init__(self, folder: StoredFolder, rows: Rows, version: str | None) -> None:
        self._folder, self._rows, self._version = folder, rows, version
        self._keys = [] if version is None else [f"version {version}"]  # One, or none.
        self._why = "it does not know this source and transform"

    def find_key(self, numbered: Any, ops: Sequence[Op]) -> None:
        try:
            self._keys = [key_of(numbered, ops, self._rows.maker.held, str(self._folder.path))]
        except NoKey as reason:
            self._why = str(reason)

    def open(self, manifest: dict[str, Any]) -> StoredSamples:
        folder = self._folder
        with contextlib.ExitStack() as stack:
            may_write = False
            if self._keys and not self._is_known(manifest):
                # Under the lock, one rank compares and the others then find its key.
                with contextlib.suppress(OSError):  # The folder may be read-only.
                    stack.enter_context(folder.writing())
                    may_write = True
                manifest = folder.complete_manifest()
            stored = StoredSamples(folder, manifest)
            self._check(stored)
            if may_write and not self._is_known(manifest):
                keys = [*manifest.get("keys", []), *self._keys][-_MOST_KEYS:]
                with contextlib.suppress(OSError):
                    folder.write({**manifest, "keys": keys})
        return stored

    def build(self, manifest: dict[str, Any] | None) -> StoredSamples:
        folder, rows = self._folder, self._rows
        if manifest is None or not manifest["source_rows"]:
            counts = {"rows": 0, "bytes": 0, "source_rows": 0, "sequences": []}
            manifest = {"complete": False, "checks": {}, **counts}
        else:
            self._check(StoredSamples(folder, manifest))
            self._check_length(manifest, rows.count_up_to(manifest["source_rows"]))
        # An earlier key is known to give only the rows so far.
        manifest = {**manifest, "source": {"length": rows.length}, "keys": self._keys}
        folder.write(manifest)
        done = manifest["source_rows"]
        with (
            Writer(folder, manifest) as writer,
            progress_bar(True, "Caching", "rows", rows.length, done) as advance,
            contextlib.closing(rows.records(done)) as made,
        ):
            for records in made:
                writer.add(records)
                advance(records.stop - done)
                done = records.stop
                if records.error is not None:
                    records.error.args = (f"{records.error}\n{_AFTER_A_BAD_ROW}",)
                    raise records.error
            writer.finish()
        return StoredSamples(folder, writer.manifest)

    def _is_known(self, manifest: Mapping[str, Any]) -> bool:
        return any(key in manifest.get("keys", []) for key in self._keys)

    def _cannot_be_compared(self, manifest: Mapping[str, Any]) -> bool:
        """Whether the rows may be from before held generators were seeded for each."""
        return "keys" not in manifest and self._rows.hold_generators()

    def _check(self, stored: StoredSamples) -> None:
        """Refuse samples that this source and transform would not have made."""
        manifest, rows = stored.manifest, self._rows
        if rows.length is not None:
            self._check_length(manifest, rows.length)
        if self._is_known(manifest):
            return
        if self._version is not None and self._cannot_be_compared(manifest):
            return
        if self._version is None:
            log.warning(
                "Making the rows of %s again to compare them, since %s. If that happens in every "
                "run, pass version='1', and change it whenever the rows change.",
                self._folder.path,
                self._why,
            )
        done, total = 0, manifest["source_rows"]
        with (
            progress_bar(True, "Comparing", "rows", total) as advance,
            contextlib.closing(rows.records(0, total)) as made,
        ):
            for records in made:
                if found := difference(stored, done, records):
                    raise self._refusal(manifest, found)
                if records.error is not None:
                    raise records.error
                advance(records.stop - done)
                done = records.stop
        self._check_length(manifest, rows.count_up_to(total + manifest["complete"]))

    def _check_length(self, manifest: Mapping[str, Any], count: int) -> None:
        """A stream's ``count`` need go only as far as to show a difference."""
        done, length = manifest["source_rows"], self._rows.length
        then = done if manifest["complete"] else manifest["source"].get("length")
        if then is None or (length is None and not manifest["complete"]):
            if count < done:
                ends = f"the source ends after {count} rows, but {done} were cached"
                raise self._refusal(manifest, ends)
        elif count != then:
            now = "more" if length is None and count > then else count
            raise self._refusal(manifest, f"the source had {then} rows, and has {now}")

    def _refusal(self, manifest: Mapping[str, Any], what: str) -> SourceError:
        advice = "Remove the folder to build it again, or give another path."
        if manifest["complete"]:
            advice += " To use it as it is, pass None as the source."
        if self._version is None and self._cannot_be_compared(manifest):
            advice += (
                " The batchkit that built it did not seed the random generators that your code "
                "holds, so if nothing has changed, pass version='1' to open it."
            )
        elif self._version is None:
            advice += " If the rows differ in every run, build it with version='1'."
        return SourceError(
            f"{self._folder.path} was made from another source or with another transform: {what}."
            f"\n{advice}"
        )

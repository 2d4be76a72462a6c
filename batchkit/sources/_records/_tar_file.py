"""The members of a tar file, and the rows that they form.

The headers are parsed here because that is done for each row that is read, and ``tarfile`` takes
some twenty times as long. The formats are ustar, GNU's and pax.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterator

import numpy as np

from batchkit._core._errors import SourceError
from batchkit._core._tensors import Array
from batchkit._files import is_notes

from .._other_formats import refuse_other_format
from ._content import Content, Read

_HEADER = 512
_ZEROS = bytes(_HEADER)
_MOST_METADATA = 1 << 20
# Writers fill an archive up to a whole record: of 20 blocks, or of a power of two with tar -b.
_RECORDS = (20 * _HEADER, *(_HEADER << power for power in range(12)))
_FILES = frozenset(b"07\0")
_NO_DATA = frozenset(b"3456")  # Devices, folders and pipes.
_SKIPPED = frozenset(b"DVg")  # A folder's listing, a volume's label, and global settings.
_LINKS = frozenset(b"12")

_Row = tuple[str | None, set[str]]  # A key, and its fields.


class Damaged(ValueError):
    pass


class Unsupported(ValueError):
    pass


def members(read: Read, verify: bool) -> Iterator[tuple[str, int, int, int]]:
    """Each file's name, the offset of its first header, and the offset and size of its data.

    With ``verify``, the headers are checked, and the archive must have its end marker. Whatever
    follows that marker is read too, since joining archives with cat leaves one between them.
    """
    at = first = start = zeros = 0
    extended: dict[bytes, bytes] = {}  # What earlier headers say about the next member.
    while len(header := read(at, _HEADER)) == _HEADER:
        at += _HEADER
        if header == _ZEROS:
            if at - _HEADER > first:
                raise Damaged(f"a member is missing at byte {at - _HEADER}")
            first, zeros = at, zeros + _HEADER
            if verify and zeros > 2 * _RECORDS[-1]:
                raise _zeroed(at - zeros)
            continue
        if verify and zeros:
            _check_padding(start, at - _HEADER, zeros)
            start, zeros = at - _HEADER, 0
        if verify and not is_header(header):
            raise Damaged(f"no valid header at byte {at - _HEADER}")
        kind, size = header[156], _number(header[124:136])
        if kind in b"xXLK":
            if size > _MOST_METADATA:
                raise Damaged(f"a header of {size} bytes at byte {at - _HEADER}")
            text = read(at, size)
            if kind in b"xX":
                extended |= _pax(text)
            elif kind == ord("L"):  # GNU's long name. "K" is the long target of a link.
                extended[b"path"] = text.rstrip(b"\0")
            at += _padded(size)
            continue
        raw = header[:100].partition(b"\0")[0]
        if header[345] and header[257:263] == b"ustar\0":
            raw = header[345:500].partition(b"\0")[0] + b"/" + raw
        if extended:
            raw = extended.get(b"path", raw)
            size = _decimal(extended[b"size"]) if b"size" in extended else size
            kind = ord("S") if any(key.startswith(b"GNU.sparse") for key in extended) else kind
            extended = {}
        name = raw.decode(errors="surrogateescape")
        if kind in _FILES:
            if not name.endswith("/"):
                yield name, first, at, size
        elif kind in _NO_DATA:
            size = 0
        elif kind in _LINKS:
            size = 0
            if split_name(name):
                raise Unsupported(f"{name!r} is a link")
        elif kind not in _SKIPPED:
            raise Unsupported(f"{name!r} is sparse, or of the unknown type {chr(kind)!r}")
        first = at = at + _padded(size)
    if verify and (header.strip(b"\0") or not zeros):
        raise Damaged("it has no end marker")
    if verify and zeros > _RECORDS[0] + _HEADER:
        _check_padding(start, at, zeros)


def _check_padding(start: int, end: int, zeros: int) -> None:
    """Zeros look like an end marker, but an archive ends with no more than fill its last record."""
    if not any(zeros < size + 2 * _HEADER and not (end - start) % size for size in _RECORDS):
        raise _zeroed(end - zeros)


def _zeroed(at: int) -> Damaged:
    return Damaged(f"zeros stand in place of members from byte {at}, as a broken download leaves")


def is_header(header: bytes) -> bool:
    try:
        stated = _number(header[148:156])
    except Damaged:
        return False
    # The checksum is the sum of the bytes, which is what the low half of an Adler-32 is.
    found = (zlib.adler32(header, 0) & 0xFFFF) - sum(header[148:156]) + 256
    return len(header) == _HEADER and (found - stated) % 65521 == 0


def split_name(name: str) -> tuple[str, str] | None:
    """WebDataset's key and field: the name is cut at the first dot after the last slash."""
    folder = name.rfind("/") + 1
    dot = name.find(".", folder)
    if dot <= folder or (name.startswith("__") and name.partition("/")[0].endswith("__")):
        return None
    return name[:dot], name[dot + 1 :].lower()


def _padded(size: int) -> int:
    return size + -size % _HEADER


def _number(field: bytes) -> int:
    if field[:1] == b"\x80":
        return int.from_bytes(field[1:], "big")
    digits = field.partition(b"\0")[0].strip()
    if digits.strip(b"01234567"):
        raise Damaged(f"{field!r} is not a number")
    return int(digits or b"0", 8)


def _decimal(digits: bytes) -> int:
    if not digits.isdigit() or len(digits) > 20:
        raise Damaged(f"{digits[:20]!r} is not a number")
    return int(digits)


def _pax(text: bytes) -> dict[bytes, bytes]:
    """Records such as ``12 path=a.b``, each of which starts with its own length."""
    found: dict[bytes, bytes] = {}
    at = 0
    if b" path=" in text or b" size=" in text or b" GNU.sparse" in text:
        while at < len(text) and text[at]:
            digits = text[at : at + 21].partition(b" ")[0]
            length = max(_decimal(digits), len(digits) + 1)
            key, _, found[key] = text[at + len(digits) + 1 : at + length - 1].partition(b"=")
            at += length
    return found


class TarFile(Content):
    """A row is a run of members with one key. It ends early where a field comes again."""

    what = "tar 2"  # A kept index skips `scan`, so a new check there needs a new number.

    def scan(self, blocks: Iterator[bytes]) -> Iterator[Array]:
        with self.reading(blocks) as read:
            yield from self._rows(read)

    def _compression(self) -> str | None:
        return None if is_header(self.magic) else super()._compression()

    def _rows(self, read: Read) -> Iterator[Array]:
        starts: list[int] = []
        seen: dict[str, set[str]] = {}
        key, fields, given = None, set[str](), 0
        before: _Row = key, fields
        try:
            for name, first, at, size in members(read, verify=True):
                if (parts := split_name(name)) is None:
                    self._refuse_unnamed(name)
                    continue
                if parts[0] != key or parts[1] in fields:
                    self._refuse_scattered(key, fields, seen)
                    self._refuse_dots(before, (key, fields))
                    before, key, fields = (key, fields), parts[0], set()
                    starts.append(first)
                fields.add(parts[1])
                self.refuse_large(size, repr(name))
                about = f"{name} {size}".encode(errors="surrogateescape")
                self.checksum = zlib.crc32(about + read(at, min(size, 512)), self.checksum)
                # A download keeps its bytes until it hears where rows start.
                if starts and at - given > 1 << 20:
                    yield np.array(starts)
                    starts, given = [], at
        except Damaged as cause:
            self.file.check()
            if b"ustar" not in self.magic:
                refuse_other_format(self.file.path, self.magic)
            if key is None and "at byte 0" in str(cause):
                raise SourceError(
                    f"{self.file.path} is not a tar file: it starts with {self.magic[:24]!r}.\n"
                    "Copy or write it again."
                ) from None
            raise self.damaged(str(cause)) from None
        except Unsupported as cause:
            raise SourceError(
                f"{self.file.path}: {cause}, so its bytes are not there to read.\nWrite the file "
                "again with tar --dereference --hard-dereference, and without --sparse."
            ) from None
        self._refuse_scattered(key, fields, seen)
        self._refuse_dots(before, (key, fields))
        if before[0] is None:
            self._refuse_one_key(key, fields)
        yield np.array(starts, np.int64)

    def _refuse_unnamed(self, name: str) -> None:
        is_hidden = name.rpartition("/")[2].startswith(".") or name.startswith("__")
        if not (is_hidden or is_notes(name)):
            raise SourceError(
                f"{self.file.path}: the member {name!r} has no extension, so it is no field of a "
                "sample.\nWrite the file again without it, or with a name such as 'key.bin'."
            )

    def _refuse_dots(self, one: _Row, other: _Row) -> None:
        """Fields may have dots, as seg.png does, but then neighbouring rows have them alike."""
        if one[1] == other[1] or not one[1]:
            return
        firsts = [min(fields, key=lambda f: f.rpartition(".")) for _, fields in (one, other)]
        leads = [field.rpartition(".")[0] for field in firsts]
        kinds = [{field.rpartition(".")[2] for field in fields} for _, fields in (one, other)]
        are_unlike = one[1].isdisjoint(other[1]) or all(lead[:1].isdigit() for lead in leads)
        if leads[0] != leads[1] and are_unlike and kinds[0] & kinds[1]:
            key, field = (other[0], firsts[1]) if leads[1] else (one[0], firsts[0])
            raise self._dotted(key, field, "which other rows lack")

    def _refuse_one_key(self, key: str | None, fields: set[str]) -> None:
        """Names such as im.1.jpg, im.2.jpg and im.3.jpg would make a whole shard one row."""
        leads = {field.rpartition(".")[0] for field in fields}
        if len(leads) > 2 and all(any(map(str.isdigit, lead)) for lead in leads):
            raise self._dotted(key, min(fields), "and all members would be one row")

    def _dotted(self, key: str | None, field: str, harm: str) -> SourceError:
        return SourceError(
            f"{self.file.path}: {f'{key}.{field}'!r} seems to have a dot in its key. A name is "
            f"cut at its first dot, so its field would be {field!r}, {harm}.\n"
            "Write the file again with another character, such as '_', for the dots in keys."
        )

    def _refuse_scattered(
        self, key: str | None, fields: set[str], seen: dict[str, set[str]]
    ) -> None:
        """A key may come again for another sample, but then it has a field that it had before."""
        if key is not None and seen.setdefault(key, fields).isdisjoint(fields):
            raise SourceError(
                f"{self.file.path}: the members of the sample {key!r} do not follow one another, "
                "so it would come as several rows.\nWrite the file again with tar --sort=name."
            )

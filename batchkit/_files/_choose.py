"""Which files of a folder or a glob are the rows.

Only the names are looked at, so that a disk and a bucket agree. A file is a shard, or is left out
because its name shows that it holds no rows, or else it gives a doubt, which the finder raises.
"""

from __future__ import annotations

import fnmatch
import glob
import os
import re
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from ._splits import split_of, splits_among

DATASET_DICT = "dataset_dict.json"
NUMBERED = "-N-of-N"  # As a suffix, any name that ends like -00007-of-00128.

# These are matched against names in lower case.
_PACKING = r"\.(gz|gzip|bz2|xz|zst|zstd|zlib|zz)"
_PACKED = re.compile(rf"({_PACKING})+$")
_TAIL = re.compile(rf"({_PACKING}|[._-]\d+(-of-\d+)?)+$")
_EXTENSION = re.compile(r"(\.\w+|~|#)$")
_NOTES = re.compile(
    r"(readme([_-][a-z]+)?|licen[cs]e(-[a-z]+|_[a-z]{2,4})?|notice|changelog|copying)"
    r"(\.(txt|md|rst))?|(citation|authors)(\.(md|rst|cff))?"
    r"|wget-log(\.\d+)?|(nohup|slurm-.*)\.out"
    r"|version|_?(success|done)|manifest|metadata|(make|docker)file|(md5|sha\d+|check)sums?"
    r"|.*\$folder\$|(dataset_infos?|dataset_dict|metadata)\.json"
    r"|cache-[0-9a-f]{16}.*\.arrow"  # What Hugging Face's map leaves, and then Megatron.
    r"|.*(_indexmap_.*|-(document|sample|shuffle|dataset|dataset_sample)_index)\.npy"
    r"|[0-9a-f]{32}_((doc|sample|shuffle)_idx|(sample_)?index)\.npy"
)
# Usual names for metadata, which a shard may have too: state.json may lie beside city.json.
_PERHAPS_NOTES = re.compile(
    r"(_.*|readme|licen[cs]e|notice|state|meta|config|manifest|schema|stats|info|index"
    r"|dataset-metadata|croissant|features|tokenizer(_config)?|special_tokens_map)\.json"
)
_COMPANION = re.compile(
    r"\.(lock|crc|(md5|sha\d+)(sum|\.txt)?|sig|asc|idx(\.info)?|index|offsets|gzi|meta|metadata"
    r"|json|npy|csv|md|log|loss|ya?ml|dvc|torrent)$"
)
# These extensions show that a file is of another kind. Any other may be a shard's.
_OTHER_KIND = re.compile(
    r"\.(jsonl|ndjson|parquet|arrow|feather|avro|orc|tsv|xlsx?|xml|db|sqlite|sql|pkl|pickle|pb"
    r"|npz|h5|hdf5|mat|pt|pth|ckpt|safetensors|model|vocab|bin|ds|tfrecords?|tar|tgz|zip|7z|rar"
    r"|jpe?g|png|gif|webp|bmp|tiff?|svg|wav|mp[34]|flac|ogg|pdf|docx?|html?|rst|tex|bib|cff|names"
    r"|pyc?|ipynb|sh|bat|r|js|toml|ini|cfg|conf|err|url|lnk|success|done|complete)$"
)
_USUAL_TEXT = re.compile(
    r"(.*[._-])?(notes?|readme|licen[cs]e|citation|authors|todo|description|info|version|log|stats"
    r"|requirements|vocab|merges|labels|classes|urls|files|filelist|(md5|sha\d+|check)(sums?)?)\.txt"
)
_LEFTOVER = re.compile(
    r"(~|#|\.((bak|old|backup)\d*|orig|save|sw[op]|te?mp|part|partial|filepart|(cr)?download"
    r"|incomplete|inprogress))$"
)
_COPY = re.compile(r"( ?\(\d+\)|[ ._-]+(copy( \d+)?|old|bak|backup|orig))$")
_COPIED_FOLDER = re.compile(_COPY.pattern.replace("$", "(?=/)"), re.IGNORECASE)
_NEUTRAL = ("", ".dat", ".data")  # These say nothing of a file's format.
_SHARED = frozenset({*_NEUTRAL, ".json", ".npy"})  # Labels, indexes and notes are named so too.
_FREELY_NAMED = frozenset({".jsonl", ".parquet"})  # People give these formats any extension.
_ROTATED = ("json", "log", "txt")  # For the other formats, a.tar.1 is wget's second download.


class Doubt(NamedTuple):
    """``what`` completes "The folder holds"."""

    what: str
    names: list[str]


class Choice(NamedTuple):
    """With a ``doubt``, the ``shards`` are those that were most likely meant."""

    shards: list[str]
    doubt: Doubt | None


class _Shard(NamedTuple):
    """``a.jsonl.1.gz`` has the stem "a" with its folder, the kind ".jsonl" and the number ".1"."""

    stem: str
    kind: str
    number: str


def choose(
    names: Sequence[str], markers: Collection[str], pattern: Sequence[str], suffixes: Sequence[str]
) -> Choice:
    """``names`` are the files that a glob's parts led to, in order and relative to its root."""
    shards, unclear = _sort_out(names, pattern[-1] if pattern else "", tuple(suffixes))
    doubts = [Doubt("files that may or may not be rows", unclear)] if unclear else []

    def keep(kept: Collection[str], doubt: Doubt) -> dict[str, _Shard]:
        doubts.append(doubt)
        return {name: shards[name] for name in kept}

    kinds = {shard.kind: name for name, shard in reversed(shards.items())}
    if len(kinds) > 1 and _SHARED & kinds.keys():
        best = kinds.keys() - _SHARED or {max(kinds)}
        kept = [name for name, shard in shards.items() if shard.kind in best]
        shards = keep(kept, Doubt("several kinds of file", sorted(kinds.values())))
    if copies := _copies(shards):
        doubt = Doubt("files that look like copies", [n for pair in copies.items() for n in pair])
        shards = keep([name for name in shards if name not in copies], doubt)
    is_chosen = pattern and (split_of(pattern[-1]) or any(p == split_of(p) for p in pattern))
    splits = _saved_splits(shards, markers) or ({} if is_chosen else splits_among(list(shards)))
    if splits:
        doubt = Doubt("several splits", [some[0] for some in splits.values()])
        shards = keep(next(iter(splits.values())), doubt)
    return Choice(list(shards), doubts[0] if doubts else None)


def is_notes(name: str) -> bool:
    """Whether a file is a README or metadata by its name, whatever lies beside it."""
    return bool(_NOTES.fullmatch(name.rpartition("/")[2].lower()))


def _sort_out(
    names: Sequence[str], last: str, suffixes: tuple[str, ...]
) -> tuple[dict[str, _Shard], list[str]]:
    """The shards, and the files that are named somewhat like shards."""
    shards, others = dict[str, _Shard](), list[str]()
    for name in names:
        base = name.rpartition("/")[2]
        spelled = last.lower() if last and fnmatch.fnmatchcase(base, last) else ""
        if is_notes(base) and base != last and not spelled.startswith("cache"):
            continue
        shard = _as_shard(name, spelled, suffixes)
        is_hidden = base.startswith("_") and not spelled.startswith("_")
        if shard and not is_hidden:
            shards[name] = shard
        elif not shard or shard.kind not in _NEUTRAL:
            others.append(name)

    def is_perhaps_notes(name: str) -> bool:
        base = name.rpartition("/")[2]
        return base != last and bool(_PERHAPS_NOTES.fullmatch(base.lower()))

    if sure := {name: shard for name, shard in shards.items() if not is_perhaps_notes(name)}:
        others, shards = [*others, *(name for name in shards if name not in sure)], sure
    has_json = any(shard.kind == ".json" for shard in shards.values())
    stems = {shard.stem for shard in shards.values()}
    families = set(map(_family, stems))
    endings = "|".join(re.escape(suffix) for suffix in suffixes)
    named_like = re.compile(rf"([^/]*)({endings})(?![a-z])[^/]*$", re.IGNORECASE)

    def has_unclear_kind(name: str) -> bool:
        base = _LEFTOVER.sub("", _TAIL.sub("", name.rpartition("/")[2].lower()))
        if base.startswith("_") or is_notes(base) or _USUAL_TEXT.fullmatch(base):
            return False
        stem = os.path.splitext(name)[0]
        if base.endswith(".txt") and ".jsonl" in suffixes:
            return True
        if stem in stems or _COMPANION.search(base) or _OTHER_KIND.search(base):
            return False
        is_any_name = _FREELY_NAMED.intersection(suffixes) and not base.endswith(".txt")
        return bool(is_any_name) or _family(stem) in families  # As part-1.txt and part-0.tar are.

    def may_be_rows(name: str) -> bool:
        if is_perhaps_notes(name):
            return has_json
        found = named_like.search(name)
        if found is None:
            return bool(shards) and has_unclear_kind(name)
        bare = _TAIL.sub("", name[found.end(2) :].lower())
        is_spare = _LEFTOVER.search(bare) and name[: found.start(2)].replace("#", "") in stems
        return not (is_spare or _COMPANION.search(bare))

    return shards, sorted(filter(may_be_rows, others))


def _as_shard(name: str, spelled: str, suffixes: tuple[str, ...]) -> _Shard | None:
    """``spelled`` is the last part of the glob, if that is what matched the file."""
    folder, slash, base = name.rpartition("/")
    lower = base.lower()
    bare = lower if lower.endswith(suffixes) else _TAIL.sub("", lower)
    number = _PACKED.sub("", lower[len(bare) :])
    kind = max((suffix for suffix in suffixes if bare.endswith(suffix)), key=len, default=None)
    if kind is None:
        kind = found[0] if (found := _EXTENSION.search(bare)) else ""
        if NUMBERED in suffixes and "-of-" in number:
            return _Shard(folder + slash + base[: len(bare)], NUMBERED, number)
        if not kind:
            return _Shard(folder + slash + base[: len(bare) + len(number)], "", "")
        is_spelled = _EXTENSION.search(spelled) or re.search(rf"{re.escape(kind)}\b", spelled)
        if not is_spelled and kind not in _NEUTRAL:
            return None
    return _Shard(folder + slash + base[: len(bare) - len(kind)], kind, number)


def _family(stem: str) -> str:
    return re.sub(r"\d+", "0", stem)


def _copies(shards: dict[str, _Shard]) -> dict[str, str]:
    """Each file that seems to repeat another, with that other."""
    firsts: dict[tuple[str, str], str] = {}
    for name, shard in shards.items():
        firsts.setdefault((shard.stem, shard.number), name)
    found = {}
    for name, (stem, kind, number) in shards.items():
        originals = [(stem, number)]
        if copy := _COPY.search(stem.lower()):
            originals.append((stem[: copy.start()], number))
        if (plain := _COPIED_FOLDER.sub("", stem)) != stem:
            originals.append((plain, number))
        if number[1:].isdigit() and not any(word in kind for word in _ROTATED):
            originals.append((stem, ""))
        for key in originals:
            if firsts.get(key, name) != name:
                found[name] = firsts[key]
    return found


def _saved_splits(shards: Collection[str], markers: Collection[str]) -> dict[str, list[str]]:
    """Those of a Hugging Face ``DatasetDict``, which may have any names."""
    for folder in (m.removesuffix(DATASET_DICT) for m in markers if m.endswith(DATASET_DICT)):
        found: dict[str, list[str]] = {}
        for name in shards:
            if name.startswith(folder) and "/" in name[len(folder) :]:
                found.setdefault(name[len(folder) :].partition("/")[0], []).append(name)
        if len(found) > 1:
            return dict(sorted(found.items(), key=lambda pair: pair[0] != "train"))
    return {}


def globs_for(names: list[str]) -> Iterator[str]:
    """Globs that may give just these files, the plainest first. The finder tries them."""
    paths = [name.split("/") for name in names]
    is_level = len(set(map(len, paths))) == 1
    shared = os.path.commonpath(["/".join(path[:-1]) for path in paths])
    folders = [[glob.escape(shared), "**"] if shared else ["**"]]
    if is_level:
        folders.insert(0, [_covering(parts) for parts in list(zip(*paths))[:-1]])
    bases = [path[-1] for path in paths]
    found = re.search(r"(\.[A-Za-z]\w*)+$", _common_end(bases))
    inner = _EXTENSION.search(_TAIL.sub("", bases[0]))
    endings = [*([found[0]] if found else []), f"{inner[0]}*" if inner else ""]
    split = split_of(bases[0])
    starts = ["*", *([f"{split}*", f"*{split}*"] if split else []), "[!_]*", "*[!)]", "[0-9]*"]
    for folder in folders:
        for last in [*(start + end for end in endings for start in starts), _covering(bases)]:
            yield "/".join([*folder, last.replace("**", "*")])


def _covering(parts: Sequence[str]) -> str:
    if len(set(parts)) == 1:
        return glob.escape(parts[0])
    start = _common_start(parts).rstrip("0123456789")
    return f"{glob.escape(start)}*{glob.escape(_common_end([p[len(start) :] for p in parts]))}"


def _common_start(texts: Sequence[str]) -> str:
    return os.path.commonprefix(list(texts))  # noqa: RUF071


def _common_end(texts: Sequence[str]) -> str:
    return _common_start([text[::-1] for text in texts])[::-1]

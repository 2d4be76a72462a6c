"""A vocabulary's saved form: one JSON object. docs/contributing/formats.md describes it."""

from __future__ import annotations

import json
import os
import re
import uuid
from pathlib import Path
from typing import Any

from batchkit._core._errors import SourceError

FORMAT = "batchkit.vocab"
VERSION = 2
_KINDS = {
    "lowercase": bool,
    **dict.fromkeys(("tokenizer", "pad", "unk", "bos", "eos"), str | None),
    "specials": list,
    "tokens": list,
}


def write(path: str | os.PathLike[str], arguments: dict[str, Any]) -> None:
    text = json.dumps(
        {"format": FORMAT, "version": VERSION, **arguments}, ensure_ascii=False, indent=1
    )
    if pair := re.search("[\ud800-\udbff][\udc00-\udfff]", text):
        raise ValueError(
            f"a token has the surrogates {pair[0]!r}, which JSON would read back as one character."
            "\nJoin them in the texts: text.encode('utf-16', 'surrogatepass').decode('utf-16')."
        )
    target = Path(os.path.expanduser(path)).resolve()
    # Ranks may save at the same time, and a crash must not leave half a file.
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        # UTF-8 has no lone surrogates. Python's escapes of them are JSON's too.
        draft.write_bytes(f"{text}\n".encode(errors="backslashreplace"))
        draft.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        draft.unlink(missing_ok=True)


def read(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The arguments of ``Vocab``, its tokenizer's name, and from version 2 on its examples."""
    try:
        saved = json.loads(Path(os.path.expanduser(path)).read_bytes())
    except (ValueError, RecursionError) as error:
        raise not_a_vocab(path, f"it is not JSON ({error})") from None
    if not isinstance(saved, dict) or saved.get("format") != FORMAT:
        raise not_a_vocab(path, f'it has no "format": "{FORMAT}"')
    if type(saved.get("version")) is not int or saved["version"] < 1:
        raise not_a_vocab(path, "its 'version' is missing or not a number from 1 on")
    if saved["version"] > VERSION:
        raise SourceError(
            f"{path} has version {saved['version']!r:.40}, and this batchkit reads versions "
            f"up to {VERSION}.\nUpgrade batchkit."
        )
    kinds = _KINDS if saved["version"] == 1 else {**_KINDS, "examples": dict}
    for key, kind in kinds.items():
        if key not in saved or not isinstance(saved[key], kind):
            raise not_a_vocab(path, f"its {key!r} is missing or of the wrong type")
    return {key: saved[key] for key in kinds}


def not_a_vocab(path: str | os.PathLike[str], why: str) -> SourceError:
    return SourceError(
        f"{path} is not a saved Vocab: {why}.\nPass a file that Vocab.save wrote. For tokens "
        "from elsewhere, use Vocab(tokens) or Vocab.from_tokenizer(tokenizer)."
    )

"""Lists of integers go from JSON Lines to a batch without Python's ints, and change no value."""

import json
import random

import pytest

import batchkit as bk
from batchkit._collate._columns import samples_of
from batchkit.sources._records import _json_values
from tests.support import everything

LISTS = ["[]", "[ ]", "[0]", "[-0, 7,\t-12 ]", f"[{'9' * 18},-{'9' * 18}]"]
OTHERS = [
    "[1.5]",
    "[1e2]",
    "[[1]]",
    "[true]",
    f"[{2**63}]",
    '{"a": [1]}',
    '"\\":[2]\\\\"',
    "3",
    "NaN",
]
WRONG = ["[01]", "[1,]", "[,1]", "[1 2]", "[-]", "[+1]", "[1", "[1]]", "[1\0]", '"[1]']


def line(draw, keys, values):
    space = draw.choice(["", " "])
    return "{" + ",".join(f'"{key}":{space}{value}' for key, value in zip(keys, values)) + "}"


def test_columns_are_the_values_that_json_reads_or_are_declined():
    draw, taken = random.Random(0), 0
    for _ in range(3000 if _json_values.IS_COMPILED else 0):
        keys = draw.choices(["a", "b", "c", "\\u0061", ":[1]"], k=draw.randint(1, 3))
        kinds = draw.choices([LISTS, LISTS, OTHERS, LISTS + WRONG], k=len(keys))
        texts = [
            line(draw, draw.sample(keys, len(keys)) if draw.random() < 0.1 else keys, values)
            for values in ([draw.choice(kind) for kind in kinds] for _ in range(draw.randint(1, 3)))
        ]
        if draw.random() < 0.1:
            texts[0] = texts[0][: draw.randrange(len(texts[0]))]
        columns = _json_values.columns_of([text.encode() for text in texts])
        if columns is not None:
            assert repr(samples_of(columns)) == repr(list(map(json.loads, texts)))
            taken += 1
    assert taken > 500 or not _json_values.IS_COMPILED


@pytest.mark.parametrize("rule", [None, bk.Pad(-1, length=3), bk.Ragged(), bk.Keep(), bk.Drop()])
@pytest.mark.parametrize("odd", [[4, 5], [], [0.5, 1], [2**63, 1], None], ids=str)
def test_batches_and_errors_are_those_of_the_same_rows_in_a_list(tmp_path, rule, odd):
    rows = [{"name": f"é{row}", "ids": [row, -row], "n": row} for row in range(6)]
    rows[4]["ids"] = rows[5]["ids"] = rows[3]["ids"] = odd
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))

    def outcome(source):
        fields, seen = {"ids": rule} if rule else None, []
        try:
            for batch in bk.Loader(source, 2, fields=fields, backend="numpy"):
                seen += [everything(batch), repr(batch.get("ids"))]
        except bk.CollateError as error:
            seen.append(str(error))
        return seen

    assert outcome(bk.sources.JsonLines(tmp_path)) == outcome(rows)

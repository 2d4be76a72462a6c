import datetime as dt
import decimal
import pickle
import uuid
import zoneinfo

import numpy as np
import pytest

from batchkit._core._nulls import null_of
from batchkit.serde._classes import Classes
from batchkit.serde._wire import WireDecoder, WireEncoder

BERLIN = zoneinfo.ZoneInfo("Europe/Berlin")
CELLS = {
    "integers": np.int16,
    "booleans": lambda n: np.bool_(n % 2),
    "half floats": lambda n: null_of(np.dtype("e")) if n % 2 else np.float16(n),
    "mixed numbers": lambda n: (np.int8, np.int64, int)[n % 3](n),
    "arrays": lambda n: np.arange(n % 4, dtype="u2"),
    "swapped arrays": lambda n: np.arange(n, dtype=">i4"),
    "unlike arrays": lambda n: np.zeros(2, "if"[n % 2]),
    "dicts": lambda n: {"n": np.int32(n), "inner": {"x": np.float32(n) if n % 3 else None}},
    "dicts in two orders": lambda n: dict([("a", np.int8(n)), ("b", 1)][:: 1 - n % 2 * 2]),
    "dicts with equal keys": lambda n: {(1, True)[n % 2]: np.int8(n)},
    "decimals": lambda n: decimal.Decimal(n).scaleb(-n),
    "times": lambda n: dt.datetime(2031, 10, 26, 2, n, tzinfo=BERLIN, fold=n % 2),
    "ids": lambda n: uuid.UUID(int=n),
    "sets": lambda n: {n, (n, "a")},
}


@pytest.mark.parametrize("gaps", [(), (0, 1, 7, 19), range(1, 20)], ids=str)
@pytest.mark.parametrize("cell", CELLS.values(), ids=list(CELLS))
def test_a_column_crosses_to_a_worker_as_each_of_its_values_would(cell, gaps):
    def there_and_back(value):
        encoder = WireEncoder(Classes(in_worker=True), allow_pickle=False)
        return WireDecoder(Classes(in_worker=False)).read(encoder.dumps(value))

    def exactly(value):
        if isinstance(value, dict):
            return [(repr(key), exactly(part)) for key, part in value.items()]
        return repr(value) if isinstance(value, set) else pickle.dumps(value)

    values = [None if n in gaps else cell(n) for n in range(20)]
    singly = map(there_and_back, values)
    assert list(map(exactly, there_and_back(values))) == list(map(exactly, singly))

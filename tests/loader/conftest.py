import pytest

import batchkit as bk

POOLS = {
    "inline": {},
    "processes": {"num_workers": 2},
    "threads": {"num_workers": 2, "pool": bk.Threads()},
}


@pytest.fixture(params=POOLS)
def any_pool(request):
    return POOLS[request.param]


@pytest.fixture(params=["inline", "processes"])
def workers(request):
    return POOLS[request.param]

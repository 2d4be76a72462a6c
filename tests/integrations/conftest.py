import gc

import pytest


@pytest.fixture(autouse=True)
def frozen_heap():
    """Each Trainer collects garbage, which takes a second among all that the frameworks import."""
    gc.freeze()
    yield
    gc.unfreeze()

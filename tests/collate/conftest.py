import pytest

from batchkit._collate import _compiled


@pytest.fixture(params=["kernel", "numpy"])
def each_path(request, monkeypatch):
    """Runs a test with the kernel, and again as where nothing could be compiled."""
    if request.param == "numpy":
        monkeypatch.setattr(_compiled, "kernel", _compiled.NO_KERNEL)

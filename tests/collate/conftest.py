import pytest


@pytest.fixture(params=["kernel", "numpy"])
def each_path(request, monkeypatch):
    """Runs a test with the kernel, and again as where nothing could be compiled."""
    # Imported late, since pytest loads this file before `--without kernels` takes them away.
    from batchkit._collate import _compiled

    if request.param == "numpy":
        monkeypatch.setattr(_compiled, "kernel", _compiled.NO_KERNEL)

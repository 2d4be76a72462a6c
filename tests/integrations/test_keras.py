"""keras.as_dataset on each of Keras' backends."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support import run_python

pytestmark = pytest.mark.main_env


BACKENDS = ["tensorflow", "jax", "torch"]


def run_checks(backend):
    checks = str(Path(__file__).with_name("keras_checks.py"))
    code = f"""
        import runpy, sys

        if {backend!r} != "tensorflow":
            sys.modules["tensorflow"] = None  # The other backends must not need it.
        runpy.run_path({checks!r}, run_name="__main__")
    """
    return run_python(code, env={"KERAS_BACKEND": backend})


@pytest.fixture(scope="module")
def runs():
    """Side by side, since each spends most of its time on imports and compiling."""
    with ThreadPoolExecutor(len(BACKENDS)) as pool:
        yield {backend: pool.submit(run_checks, backend) for backend in BACKENDS}


@pytest.mark.parametrize("keras_backend", BACKENDS)
def test_keras_fits_evaluates_and_predicts_on_exactly_the_loaders_stream(runs, keras_backend):
    assert runs[keras_backend].result().returncode == 0


def test_a_missing_library_is_named_at_set_up():
    run_python("""
        import sys

        import batchkit as bk

        for library, name, argument in [
            ("keras", "as_dataset", bk.Loader([1])),
            ("tensorflow", "as_dataset", bk.Loader([1])),
            ("mxnet", "batchify_fn", None),
        ]:
            sys.modules[library] = None
            try:
                getattr(getattr(bk.integrations, library), name)(argument)
            except bk.BackendError as error:
                assert f"pip install {library}" in str(error)
            else:
                raise AssertionError(library)
    """)

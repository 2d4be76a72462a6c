"""keras.as_dataset on each of Keras' backends."""

from pathlib import Path

import pytest

from tests.support import run_python

pytestmark = pytest.mark.main_env


@pytest.mark.parametrize("keras_backend", ["tensorflow", "jax", "torch"])
def test_keras_fits_evaluates_and_predicts_on_exactly_the_loaders_stream(keras_backend):
    checks = str(Path(__file__).with_name("keras_checks.py"))
    run_python(
        f"import runpy; runpy.run_path({checks!r}, run_name='__main__')",
        env={"KERAS_BACKEND": keras_backend},
    )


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

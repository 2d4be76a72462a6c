"""Chooses the tests for an environment. A missing backend fails; it is not skipped."""

import importlib

import pytest

MAIN_BACKENDS = "numpy,torch,tensorflow,jax"


def pytest_addoption(parser):
    parser.addoption("--backends", default=MAIN_BACKENDS, help="the frameworks that must be there")
    parser.addoption("--cluster", action="store_true", help="run the cluster tests, and only them")


def _backends(config):
    return config.getoption("--backends").split(",")


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        metafunc.parametrize("backend", _backends(metafunc.config), indirect=True)


@pytest.fixture
def backend(request):
    """The name of each backend of this environment in turn."""
    importlib.import_module(request.param)
    return request.param


def pytest_collection_modifyitems(config, items):
    backends = set(_backends(config))

    def belongs(item):
        needed = {name for mark in item.iter_markers("backend") for name in mark.args}
        return (
            needed <= backends
            and not ("mxnet" in backends and item.get_closest_marker("main_env"))
            and bool(item.get_closest_marker("cluster")) == config.getoption("--cluster")
        )

    config.hook.pytest_deselected(items=[item for item in items if not belongs(item)])
    items[:] = filter(belongs, items)


def pytest_configure():
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "seeded",
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    settings.load_profile("seeded")

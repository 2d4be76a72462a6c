"""Chooses the tests for an environment. A missing backend fails; it is not skipped.

`main_env` marks a test that needs more than requirements/tests.txt has. If the marker names the
libraries, as in `main_env("faiss")`, the test also runs wherever `--libraries` lists them.

gluonts needs pandas 2, so the main environment lacks it. Tests that are marked `gluonts`, as all in
a file with that word in its name are, run where it is installed. `-m gluonts` runs only them.

The MXNet environment is also that of the oldest numpy. With `--no-repeats`, it runs only the tests
that need MXNet and those in `DEPEND_ON_NUMPY`; the main environment runs the rest.
"""

import importlib.util
import os
import runpy
import sys
from fnmatch import fnmatchcase
from pathlib import Path

import pytest

MAIN_BACKENDS = "numpy,torch,tensorflow,jax"
FORK_UNSAFE = {"tensorflow", "jax", "mxnet"}
LOAD_FRAMEWORKS = {"backends", "integrations", "ops"}  # Folders whose tests run last for that.
IMPORT_TORCH = {"test_missing_and_axes.py", "test_mix.py", "test_views.py"}
KERNEL_TESTS = {"test_kernel.py", "test_cut.py", "test_meddling.py"}
# What promotion, casts, DLPack, random generators or numpy's C interface decide. The patterns are
# matched against a test's id, from tests/ on.
DEPEND_ON_NUMPY = (
    "backends/test_convert.py*",
    "backends/test_dtypes.py*",
    "collate/*",
    "compatibility/test_draws.py::test_a_pipeline_*",
    "compatibility/test_stored.py*",
    "core/test_random.py*",
    "loader/test_randomness.py*",
    "pipeline/*",
    "plan/*",
    "serde/test_round_trips.py*",
    "sources/test_columns.py*",
    "sources/test_combined.py*",
    "text/test_packed.py*",
    "timeseries/test_records.py*",
    "timeseries/test_windows.py*",
    "transforms/*",
    *(f"*/{name}*" for name in KERNEL_TESTS),
)


def pytest_addoption(parser):
    parser.addoption("--backends", default=MAIN_BACKENDS, help="the frameworks that must be there")
    parser.addoption("--cluster", action="store_true", help="run the cluster tests, and only them")
    parser.addoption(
        "--no-repeats",
        action="store_true",
        help="run only the tests that depend on MXNet or on numpy's version",
    )
    parser.addoption("--libraries", help="which main_env libraries a smaller environment has")
    parser.addoption(
        "--without",
        action="append",
        default=[],
        choices=["kernels", "memfd"],
        help="run as on a machine with no compiler, or with no memfd",
    )
    # Now, because the conftest.py of a folder may import batchkit before pytest_configure.
    if "kernels" in parser.parse_known_args(sys.argv[1:]).without:
        os.environ["BATCHKIT_NO_KERNELS"] = "1"


def _backends(config):
    return config.getoption("--backends").split(",")


def _has_gluonts(config):
    return "mxnet" in _backends(config) or importlib.util.find_spec("gluonts") is not None


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        metafunc.parametrize("backend", _backends(metafunc.config), indirect=True)


@pytest.fixture
def backend(request):
    """The name of each backend of this environment in turn."""
    importlib.import_module(request.param)
    return request.param


@pytest.fixture
def one_torch_thread():
    """Holds torch to one thread, and then puts back its thread count and its generator."""
    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with torch.random.fork_rng([]):
        yield
    torch.set_num_threads(threads)


def pytest_ignore_collect(collection_path, config):
    if "kernels" in config.getoption("--without") and collection_path.name in KERNEL_TESTS:
        return True
    is_small = config.getoption("--libraries") is not None and "torch" not in _backends(config)
    if is_small and collection_path.name in IMPORT_TORCH:
        return True
    if "gluonts" in collection_path.name and not _has_gluonts(config):
        return True
    if collection_path.name == "triton":
        return True  # `make test-triton` names it.
    if collection_path.name == "cluster" and not config.getoption("--cluster"):
        return True  # Its servers need libraries that only the main environment has.
    return None


def _needed_backends(item):
    marked = {name for mark in item.iter_markers("backend") for name in mark.args}
    given = item.callspec.params.get("backend") if hasattr(item, "callspec") else None
    return marked | ({"mxnet"} if given == "mxnet" else set())


def _repeats_main(item):
    name = item.nodeid.removeprefix("tests/")
    depends_on_numpy = any(fnmatchcase(name, pattern) for pattern in DEPEND_ON_NUMPY)
    return not depends_on_numpy and "mxnet" not in _needed_backends(item)


def _prevents_forks(item):
    """Once such a framework is loaded, each later loader takes long to start fresh workers."""
    given = item.callspec.params.get("backend") if hasattr(item, "callspec") else None
    needed = {given, *_needed_backends(item)}
    return not needed.isdisjoint(FORK_UNSAFE) or item.path.parent.name in LOAD_FRAMEWORKS


@pytest.hookimpl(tryfirst=True)  # Before xdist reads the groups.
def pytest_collection_modifyitems(config, items):
    backends, listed = set(_backends(config)), config.getoption("--libraries")
    is_main = listed is None and "mxnet" not in backends
    libraries, has_gluonts = set((listed or "").split(",")), _has_gluonts(config)
    for item in items:
        if "gluonts" in item.path.name:
            item.add_marker("gluonts")

    def is_met(mark):
        return is_main or (mark.args and libraries.issuperset(mark.args))

    def belongs(item):
        return (
            _needed_backends(item) <= backends
            and not (config.getoption("--no-repeats") and _repeats_main(item))
            and (has_gluonts or not item.get_closest_marker("gluonts"))
            and all(map(is_met, item.iter_markers("main_env")))
            and bool(item.get_closest_marker("cluster")) == config.getoption("--cluster")
        )

    config.hook.pytest_deselected(items=[item for item in items if not belongs(item)])
    items[:] = sorted(filter(belongs, items), key=_prevents_forks)
    if config.pluginmanager.hasplugin("xdist"):
        for item in items:
            group = f"{item.path.parent.name}.{item.path.stem}{'.late' * _prevents_forks(item)}"
            item.add_marker(pytest.mark.xdist_group(group))


def _take_away_memfd():
    folder = Path(__file__).with_name("without")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(folder), os.getenv("PYTHONPATH")]))
    runpy.run_path(str(folder / "sitecustomize.py"))


def pytest_configure(config):
    from hypothesis import HealthCheck, settings

    if "memfd" in config.getoption("--without"):
        _take_away_memfd()

    settings.register_profile(
        "seeded",
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    settings.load_profile("seeded")

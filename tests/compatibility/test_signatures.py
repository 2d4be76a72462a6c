"""Public names and signatures stay as they were released, and nothing else is public."""

import ast
import importlib
import inspect
import pickle
import sys
import typing

import pytest

import batchkit as bk
from tests.compatibility.signatures import (
    describe,
    pinned,
    public_classes,
    public_modules,
)

# Its classes derive from torch's. Every other module imports its library on first use.
MARKS = {"batchkit.integrations.torch": pytest.mark.backend("torch")}
each_module = pytest.mark.parametrize(
    "name", [pytest.param(name, marks=MARKS.get(name, ())) for name in pinned()]
)


def test_no_other_module_is_public():
    assert public_modules() == list(pinned())


@each_module
def test_names_and_signatures_are_the_pinned_ones(name):
    assert describe(name) == pinned()[name], "see tests/compatibility/signatures.py"


@each_module
def test_a_module_offers_nothing_that_it_does_not_export(name):
    module = importlib.import_module(name)
    offered = set()
    for node in ast.parse(inspect.getsource(module)).body:
        match node:
            case ast.FunctionDef(defined) | ast.ClassDef(defined):
                offered.add(defined)
            case ast.Assign([ast.Name(defined)]) | ast.AnnAssign(ast.Name(defined)):
                offered.add(defined)
    if hasattr(module, "__path__"):  # A package's imports are there to be offered.
        offered |= {key for key, value in vars(module).items() if not is_standard(value)}
    assert {key for key in offered if not key.startswith("_")} <= set(module.__all__)


def is_standard(value):
    home = value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", "")
    return home.partition(".")[0] in sys.stdlib_module_names


@each_module
def test_a_public_class_shows_its_source_and_its_types(name):
    for cls in public_classes(name):
        typing.get_type_hints(cls)
        for key, method in vars(cls).items():
            if inspect.isfunction(method) and (key == "__init__" or not key.startswith("_")):
                typing.get_type_hints(method)
        # Batches and errors go by their public names, under which there is no source to find.
        if not issubclass(cls, (bk.Batch, bk.TupleBatch, bk.BatchkitError)):
            assert f"class {cls.__name__}" in inspect.getsource(cls)


@pytest.mark.parametrize("sample", [{"x": 1}, (1, 2)])
def test_a_pickled_batch_names_no_private_module(sample):
    data = pickle.dumps(bk.batchify([sample] * 2))
    assert b"batchkit._" not in data
    assert pickle.loads(data).indices.tolist() == [0, 1]

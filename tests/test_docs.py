"""The examples in the README and the docs run as they stand."""

import ast
import doctest
import inspect
import re
import subprocess
import sys
from contextlib import ExitStack
from functools import cache

import pytest

import batchkit as bk
from tests.support import ROOT, python_env

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
# What is imported once for all pages. The last is what torch's optimisers import on first use.
COMMON = ("numpy", "pandas")
WITH_TORCH = (*COMMON, "torch", "torch._dynamo")


def name(page):
    return str(page.relative_to(ROOT)).removeprefix("docs/")


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def programs():
    """A page's blocks are one program. tests/cluster runs those that need a cluster."""
    for page in PAGES:
        ordinary = [block for block in blocks(page) if not block.startswith("# needs")]
        if ordinary:
            program = "\n".join(ordinary)
            marks = [pytest.mark.main_env] + [pytest.mark.gluonts] * ("from gluonts" in program)
            yield pytest.param(program, id=name(page), marks=marks)
        for block in blocks(page):
            if block.startswith("# needs mxnet"):
                yield pytest.param(block, id=name(page), marks=pytest.mark.backend("mxnet"))


@pytest.fixture(scope="module")
def run_page():
    """Runs a program in a folder, and gives its exit status and its output."""

    @cache
    def server(modules):
        command = [sys.executable, ROOT / "tests/page_server.py", *modules]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        process = stack.enter_context(
            subprocess.Popen(command, env=python_env(), text=True, **pipes)
        )
        stack.callback(process.kill)
        return process

    def run(program, folder):
        # A page that needs no framework must work with none loaded.
        needs_torch = re.search(r"\b(torch|transformers|lightning)\b", program)
        process = server(WITH_TORCH if needs_torch else COMMON)
        (folder / "page.py").write_text(program)
        print(folder, file=process.stdin, flush=True)
        return int(process.stdout.readline()), (folder / "output.txt").read_text()

    with ExitStack() as stack:
        yield run


@pytest.mark.parametrize("program", list(programs()))
def test_the_examples_of_a_page_run(program, run_page, tmp_path):
    status, output = run_page(program, tmp_path)
    assert status == 0, output


def test_a_page_that_fails_is_noticed_and_leaves_nothing_to_the_next(run_page, tmp_path):
    status, output = run_page("import numpy\nnumpy.mark = 1\nassert False, 'wrong'", tmp_path)
    assert status == 1 and "AssertionError: wrong" in output
    assert run_page("import numpy\nprint(hasattr(numpy, 'mark'))", tmp_path) == (0, "False\n")


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md"], ids=name)
def test_links_lead_somewhere_and_no_page_names_the_unrelated_package(page):
    text = page.read_text()
    targets = re.findall(r"\]\(([\w./-]+\.\w+)(?:#[\w-]+)?\)", text)
    assert [target for target in targets if not (page.parent / target).exists()] == []
    assert not re.search(r"pip install ['\"]?batchkit", text)


def test_the_table_of_the_loaders_arguments_is_its_signature():
    table = (ROOT / "docs/loader.md").read_text().partition("| argument |")[2].partition("\n\n")[0]
    listed = [[cell.strip(" `") for cell in line.split("|")[1:3]] for line in table.split("\n")[2:]]
    assert listed == [
        [each.name, "" if each.default is each.empty else repr(each.default)]
        for each in inspect.signature(bk.Loader).parameters.values()
    ]


def docstrings():
    for path in sorted((ROOT / "batchkit").rglob("*.py")):
        text = path.read_text()
        for node in ast.walk(ast.parse(text)) if ">>>" in text else ():
            if isinstance(node, (ast.ClassDef, ast.FunctionDef)):
                docstring = ast.get_docstring(node) or ""
                if ">>>" in docstring:
                    yield pytest.param(docstring, id=node.name)


@pytest.mark.main_env
@pytest.mark.parametrize("docstring", list(docstrings()))
def test_the_example_in_a_docstring_runs_as_it_stands(docstring, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example = doctest.DocTestParser().get_doctest(docstring, {"__name__": "example"}, "", "", 0)
    failed, tried = doctest.DocTestRunner().run(example)
    assert tried and not failed

"""The examples in the README and the docs run as they stand."""

import ast
import doctest
import re

import pytest

from tests.support import ROOT, run_python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def programs():
    """A page's blocks are one program. tests/cluster runs those that need a cluster."""
    for page in PAGES:
        ordinary = [block for block in blocks(page) if not block.startswith("# needs")]
        if ordinary:
            yield pytest.param("\n".join(ordinary), id=page.name, marks=pytest.mark.main_env)
        for block in blocks(page):
            if block.startswith("# needs mxnet"):
                yield pytest.param(block, id=page.name, marks=pytest.mark.backend("mxnet"))


@pytest.mark.parametrize("program", list(programs()))
def test_the_examples_of_a_page_run(program, tmp_path):
    assert run_python(program, cwd=tmp_path).returncode == 0


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md"], ids=lambda page: page.name)
def test_links_lead_somewhere_and_no_page_names_the_unrelated_package(page):
    text = page.read_text()
    targets = re.findall(r"\]\(([\w./-]+\.\w+)(?:#[\w-]+)?\)", text)
    assert [target for target in targets if not (page.parent / target).exists()] == []
    assert not re.search(r"pip install ['\"]?batchkit", text)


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

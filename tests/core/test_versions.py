"""Below a library's floor, what fails says so. The libraries here only claim to be old."""

import re

import pytest

import batchkit as bk
from batchkit._core._versions import FLOORS
from tests.support import ROOT, run_python


def test_every_library_of_an_extra_has_the_floor_that_the_manual_and_the_errors_name():
    extras = (
        (ROOT / "pyproject.toml").read_text().split("optional-dependencies]")[1].split("\n\n")[0]
    )
    named = set(re.findall(r'[ \[]"([\w.-]+)(?:\[\w+\])?(?:[>=]=([\d.]+))?', extras))
    table = (ROOT / "docs/backends.md").read_text().split("## Versions")[1]
    assert named == set(re.findall(r"([\w.-]+) ([\d.]+)(?:,| \|)", table)) >= set(FLOORS.items())


def test_a_framework_that_is_merely_imported_cannot_break_a_numpy_loader():
    run_python("""
        import sys, types
        import pytest

        jax = sys.modules["jax"] = types.ModuleType("jax")
        jax.__version__ = "0.3.1"
        import batchkit as bk

        assert [batch["x"].tolist() for batch in bk.Loader([{"x": 1j}])] == [[1j]]
        with pytest.raises(bk.BackendError, match=r"(?s)jax 0.3.1 is too old.*'jax>=0.5.1'"):
            bk.batchify([1], "jax")
        with pytest.raises(ValueError, match=r"cannot ask JAX.*jax 0.3.1 is too old"):
            len(bk.Loader([1], shard="auto"))
    """)


@pytest.mark.main_env("pyarrow")
def test_an_old_pyarrow_is_named_and_a_good_file_is_not_called_damaged(monkeypatch, tmp_path):
    import pyarrow as pa
    import pyarrow.parquet as pq

    table = pa.table({"name": ["a", "b"], "words": [["a"], []]})
    pq.write_table(table, tmp_path / "a.parquet")
    monkeypatch.setattr(pa, "__version__", "15.0.2")
    assert len(bk.sources.Arrow(tmp_path / "a.parquet")) == 2
    monkeypatch.delattr(pa, "ListViewType")
    monkeypatch.delattr(pa.types, "is_string_view")
    for make in (lambda: bk.sources.Arrow(tmp_path / "a.parquet"), lambda: list(bk.Loader(table))):
        with pytest.raises(bk.SourceError, match=r"(?s)^pyarrow 15.0.2 is too old.*'pyarrow>=17'"):
            make()


@pytest.mark.main_env
def test_an_old_accelerate_is_refused(monkeypatch):
    import accelerate

    monkeypatch.setattr(accelerate, "__version__", "0.33.0")
    data = bk.integrations.torch.as_dataloader(bk.Loader([1, 2], 2))
    with pytest.raises(bk.BackendError, match=r"accelerate 0\.33\.0 is too old"):
        accelerate.Accelerator(cpu=True).prepare(data)


@pytest.mark.main_env
def test_an_old_lightning_is_refused_only_where_it_reads_the_loader(monkeypatch):
    import lightning

    from tests.integrations import lightning_model as lit

    monkeypatch.setattr(lightning, "__version__", "2.4.0")
    loader = bk.Loader(lit.POINTS, 4, backend="torch")
    assert len(list(loader)) == 3
    with pytest.raises(bk.BackendError, match=r"lightning 2\.4\.0 is too old"):
        lit.trainer(max_epochs=1).fit(lit.Model(), loader)

"""Which backend is in force, and backends from elsewhere."""

import asyncio
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import batchkit as bk
from tests.support import ROOT, run_python


class Boxed:
    def __init__(self, array, device):
        self.array, self.device = array, device


class BoxBatcher(bk.Batcher):
    name = "box"

    def from_numpy(self, array):
        return Boxed(array, self.device)

    def to_numpy(self, tensor):
        return tensor.array

    def owns(self, value):
        return isinstance(value, Boxed)


def on(device):
    return BoxBatcher(device=device)


def device_in_force():
    return bk.get_backend().device


@pytest.fixture(autouse=True)
def no_default(monkeypatch):
    monkeypatch.delenv("BATCHKIT_BACKEND", raising=False)
    yield
    bk.set_backend(None)


def test_argument_wins_then_context_then_default_then_environment_then_numpy(monkeypatch):
    assert type(bk.batchify([1])) is np.ndarray
    bk.register_backend("box", lambda: on("environment"))
    monkeypatch.setenv("BATCHKIT_BACKEND", "box")
    assert bk.batchify([1]).device == "environment"
    bk.set_backend(on("default"))
    with bk.use_backend(on("outer")):
        with bk.use_backend(on("inner")) as batcher:
            assert bk.get_backend() is batcher
            assert bk.batchify([1], on("argument")).device == "argument"
            assert bk.convert(np.ones(1)).device == "inner"
        assert bk.serde.loads(bk.serde.dumps(np.ones(1))).device == "outer"
    assert bk.batchify([1]).device == "default"
    bk.set_backend(None)
    assert bk.batchify([1]).device == "environment"


def test_each_name_gives_its_frameworks_batcher(backend):
    with bk.use_backend(backend) as batcher:
        assert (batcher.name, type(batcher).__name__.lower()) == (backend, f"{backend}batcher")
        assert type(bk.batchify([1])).__module__.startswith(backend)
        assert batcher([{"v": [1]}, {"v": []}], {"v": bk.Pad()})["v"].shape == (2, 1)


@pytest.mark.backend("tensorflow")
def test_tf_is_tensorflow():
    with bk.use_backend("tf") as batcher:
        assert type(batcher) is bk.TensorFlowBatcher


def test_context_ends_on_an_error_and_can_be_entered_again():
    scope = bk.use_backend(on("scope"))
    for _ in range(2):
        with pytest.raises(KeyError), scope, scope:
            raise KeyError(device_in_force())
        assert bk.get_backend().name == "numpy"


def test_decorated_function_has_the_backend_at_each_call():
    @bk.use_backend(on("decorated"))
    def nested(depth):
        return [device_in_force(), *(nested(depth - 1) if depth else [])]

    assert nested(1) + nested(0) == ["decorated"] * 3
    assert (nested.__name__, device_in_force()) == ("nested", None)
    with pytest.raises(TypeError, match=r"@bk\.use_backend\('torch'\)"):
        bk.use_backend(nested)


def test_decorated_generator_has_the_backend_and_its_consumer_does_not():
    closed_on = []

    @bk.use_backend(on("decorated"))
    def devices():
        try:
            given = yield device_in_force()
            with bk.use_backend(on(given)):
                yield
                yield device_in_force()
        finally:
            closed_on.append(device_in_force())

    body = devices()
    assert (next(body), device_in_force()) == ("decorated", None)
    assert (body.send("sent"), device_in_force(), next(body)) == (None, None, "sent")
    body.close()
    assert (closed_on, device_in_force()) == (["decorated"], None)
    assert len(list(devices())) == 3


def test_decorated_coroutines_each_have_their_own_backend():
    async def task():
        await asyncio.sleep(0)
        return device_in_force()

    async def both():
        return await asyncio.gather(*(bk.use_backend(on(name))(task)() for name in "ab"))

    assert asyncio.run(both()) == ["a", "b"]


def test_threads_share_the_default_but_not_a_context():
    bk.set_backend(on("default"))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        with bk.use_backend(on("here")):
            assert pool.submit(device_in_force).result() == "default"
            assert pool.submit(bk.use_backend(on("there"))(device_in_force)).result() == "there"
            assert device_in_force() == "here"


def test_unknown_backend_lists_the_choices(monkeypatch):
    choices = r"no backend 'pytorch'.\nThe choices are: 'numpy', 'torch', 'tensorflow', 'mxnet'"
    with pytest.raises(bk.BackendError, match=choices):
        bk.set_backend("pytorch")
    with pytest.raises(bk.BackendError, match="a name such as 'torch', or a Batcher instance"):
        bk.batchify([1], bk.TorchBatcher)
    monkeypatch.setenv("BATCHKIT_BACKEND", "pytorch")
    with pytest.raises(bk.BackendError, match=f"BATCHKIT_BACKEND is 'pytorch', but .*{choices}"):
        bk.batchify([1])


def test_missing_framework_says_what_to_install():
    run_python("""
        import sys
        names = ["torch", "tensorflow", "jax", "mxnet"]
        sys.modules.update(dict.fromkeys(names))
        import batchkit as bk
        for name in names:
            try:
                bk.batchify([1], name)
            except bk.BackendError as error:
                assert f"pip install {name}" in str(error), error
            else:
                raise SystemExit(name)
    """)


def test_numpy_work_imports_no_framework():
    run_python("""
        import sys
        import batchkit as bk

        @bk.use_backend("torch")
        def never_called(): ...

        bk.serde.loads(bk.serde.dumps(bk.convert(bk.batchify([{"a": 1.0, "b": "c"}]).to("half"))))
        heavy = {"torch", "tensorflow", "jax", "mxnet", "pandas", "pyarrow", "ml_dtypes", "ray"}
        assert not heavy & set(sys.modules), heavy & set(sys.modules)
    """)


def test_registered_backend_works_everywhere_that_a_built_in_one_does():
    bk.register_backend("box", BoxBatcher)
    batch = bk.batchify([{"x": 0.5, "n": 1, "s": "a"}], "box", device="shelf")
    assert (batch["x"].device, batch["s"], batch.indices.tolist()) == ("shelf", ["a"], [0])
    cast, moved = batch.to("float16"), batch.to("floor")
    assert (cast["x"].array.dtype, cast["x"].device, cast["n"]) == ("f2", "shelf", batch["n"])
    assert (moved["x"].device, moved["n"].device) == ("floor", "floor")
    assert bk.batchify([batch["n"]]).tolist() == [[1]]
    assert bk.serde.dumps(batch) == bk.serde.dumps(bk.convert(batch, "numpy"))


def test_one_callers_device_does_not_stick_to_a_backend():
    class Bare(BoxBatcher):
        def from_numpy(self, array):
            return Crate(array, self.device)

        def owns(self, value):
            return isinstance(value, Crate)

    class Crate:
        def __init__(self, array, place):
            self.array, self.place = array, place

    assert bk.batchify([1], Bare(device="shelf")).place == "shelf"
    assert bk._core._tensors.framework_of_class(Bare).from_numpy(np.ones(1)).place is None


def test_registration_is_checked():
    with pytest.raises(bk.BackendError, match="built-in"):
        bk.register_backend("torch", BoxBatcher)
    with pytest.raises(TypeError, match="a Batcher subclass"):
        bk.register_backend("box", BoxBatcher())
    bk.register_backend("box", dict)
    with pytest.raises(bk.BackendError, match=r"gave \{\}, not a Batcher"):
        bk.batchify([1], "box")


def test_installed_package_offers_a_backend_by_entry_point(tmp_path):
    (tmp_path / "lists.py").write_text(
        "import array, numpy, batchkit\n"
        "class Lists(batchkit.Batcher):\n"
        "    name = 'lists'\n"
        "    def from_numpy(self, values): return array.array('d', values)\n"
        "    def to_numpy(self, tensor): return numpy.array(tensor)\n"
        "    def owns(self, value): return isinstance(value, array.array)\n"
    )
    info = tmp_path / "lists-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: lists\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(
        "[batchkit.backends]\nlists = lists:Lists\nbroken = not_installed:Batcher\n"
    )
    printed = run_python(
        """
        import batchkit as bk
        print(bk.batchify([1.5, 2]))
        for name in ("broken", "other"):
            try:
                bk.batchify([1], name)
            except bk.BackendError as error:
                print(error)
        """,
        env={"PYTHONPATH": f"{ROOT}{os.pathsep}{tmp_path}", "BATCHKIT_BACKEND": "lists"},
    ).stdout
    assert printed.startswith("array('d', [1.5, 2.0])\nthe broken backend cannot be loaded")
    assert "Install not_installed." in printed and "'broken'" in printed.splitlines()[-1]

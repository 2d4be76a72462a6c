"""A generator that user code holds draws anew for each row, on any workers and after a resume."""

import functools
import itertools
import json
import logging
import random
import threading

import numpy as np
import pytest

import batchkit as bk
from batchkit._random._held_search import generators_in
from tests.support import run_python

MODULE_RNG = np.random.default_rng()


def torch_generator(seed):
    import torch

    return torch.Generator() if seed is None else torch.Generator().manual_seed(seed)


def draw(generator):
    if hasattr(generator, "random"):
        return float(generator.random())
    import torch

    return torch.rand(1, generator=generator, dtype=torch.float64).item()


KINDS = {
    "Generator": np.random.default_rng,
    "Philox": lambda seed: np.random.Generator(np.random.Philox(seed)),
    "RandomState": np.random.RandomState,
    "Random": random.Random,
    "torch": torch_generator,
}
each_kind = pytest.mark.parametrize(
    "make",
    [
        pytest.param(make, id=name, marks=[pytest.mark.backend("torch")] * (name == "torch"))
        for name, make in KINDS.items()
    ],
)


class Noisy:
    def __init__(self, generator):
        self.generator = generator

    def __len__(self):
        return 48

    def __getitem__(self, row):
        return draw(self.generator)


class Slotted:
    __slots__ = ("generators",)

    def __call__(self, row):
        return draw(self.generators["inner"][0])


class OfTheClass:
    generator = np.random.default_rng()

    def __call__(self, row):
        return draw(self.generator)


class Lazy(Noisy):
    def __getitem__(self, row):
        self.generator = self.generator or np.random.default_rng(0)
        return draw(self.generator)


class Late(Noisy):
    def __getitem__(self, row):
        if row < 20:
            return bk.rng().random()
        self.generator = self.generator or np.random.default_rng(0)
        return draw(self.generator)


class Spawning(Noisy):
    def __getitem__(self, row):
        (seed,) = self.generator.bit_generator._seed_seq.spawn(1)
        return draw(np.random.default_rng(seed))


class Shuffling:
    def __init__(self, generator):
        self.generator = generator

    def __iter__(self):
        return iter(sorted(range(48), key=lambda _: draw(self.generator)))


def slotted():
    transform = Slotted()
    transform.generators = {"inner": (random.Random(),)}
    return transform


def closure():
    generator = np.random.default_rng()
    return lambda row: draw(generator)


def collating():
    generator = np.random.default_rng()
    return lambda rows: np.array([draw(generator) for _ in rows])


def locked():
    source = Noisy(np.random.default_rng())
    source.lock = threading.Lock()
    return source


def many():
    return [Noisy(np.random.default_rng()) for _ in range(70)]


KEEP = bk.transforms.Filter(lambda row: True)
HOLDERS = {
    "source": lambda: {"dataset": Noisy(np.random.default_rng())},
    "made on first use": lambda: {"dataset": Lazy(None)},
    "made late": lambda: {"dataset": Late(None)},
    "spawning": lambda: {"dataset": Spawning(np.random.default_rng(0))},
    "wrapped source": lambda: {"dataset": bk.sources.Subset(Noisy(random.Random()), range(48))},
    "long list": lambda: {"transform": functools.partial(lambda all_, i: all_[69 - i][0], many())},
    "closure": lambda: {"transform": closure()},
    "default": lambda: {"transform": lambda row, own=random.Random(): draw(own)},  # noqa: B008
    "global": lambda: {"transform": lambda row: draw(MODULE_RNG)},
    "class": lambda: {"transform": OfTheClass()},
    "slots": lambda: {"transform": slotted()},
    "after a filter": lambda: {"transform": KEEP + closure()},
    "stream's transform": lambda: {"dataset": Shuffling(random.Random(0)), "transform": closure()},
    "collate_fn": lambda: {"collate_fn": collating()},
    "collate_fn after a filter": lambda: {"transform": KEEP, "collate_fn": collating()},
    "batch_transform": lambda: {"batch_transform": collating()},
    "rule": lambda: {"fields": {"": collating()}},
}


def values(batches):
    return [value for batch in batches for value in batch.tolist()]


def two_epochs(loader):
    with loader:
        return values(loader) + values(loader)


def resumed(make):
    """The second epoch, with a new loader from its third batch on."""
    first = make()
    values(first)
    head = values(itertools.islice(first, 2))
    second = make()
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    return head + values(second)


@pytest.mark.parametrize("holder", HOLDERS.values(), ids=HOLDERS)
def test_draws_are_distinct_and_the_same_on_workers_and_after_a_resume(holder):
    def make(**options):
        return bk.Loader(**{"dataset": range(48), **holder()}, batch_size=8, **options)

    alone = two_epochs(make())
    assert len(set(alone)) == 96
    assert two_epochs(make(num_workers=2)) == alone
    assert resumed(make) == alone[48:]
    assert make().replay(1, 3).tolist() == alone[72:80]
    assert set(two_epochs(make(seed=1))).isdisjoint(alone)


@each_kind
@pytest.mark.parametrize("seed", [None, 7])
def test_each_kind_of_generator_is_seeded_and_put_back(make, seed):
    source = Noisy(make(seed))
    drawn = two_epochs(bk.Loader(source, 8))
    assert len(set(drawn)) == 96
    assert two_epochs(bk.Loader(Noisy(make(seed)), 8)) == drawn
    if seed is not None:
        assert draw(source.generator) == draw(make(seed))


@each_kind
def test_sources_that_differ_only_in_their_seeds_give_other_rows(make):
    sources = Noisy(make(0)), Noisy(make(1))
    for _ in range(2):
        training, validation = (two_epochs(bk.Loader(source, 8)) for source in sources)
        assert set(training).isdisjoint(validation)
        sources[0][0], sources[1][0]  # A generator that has drawn still has its seed.


@pytest.mark.parametrize("kind", [Noisy, Shuffling])
def test_ranks_that_take_their_own_rows_draw_differently_from_an_unseeded_one(kind, monkeypatch):
    def rows(rank):
        monkeypatch.setenv("WORLD_SIZE", "2")
        monkeypatch.setenv("RANK", str(rank))
        return two_epochs(bk.Loader(kind(np.random.default_rng()), 8, shard=False))

    assert rows(0) != rows(1) == rows(1)


def test_the_search_leaves_out_a_trie_and_finds_what_lies_beside_it():
    trie = {}
    for word in np.random.default_rng(0).integers(26, size=(20_000, 8)).tolist():
        functools.reduce(lambda node, letter: node.setdefault(letter, {}), word, trie)
    seen = {}
    assert len(generators_in([trie, {"a": {"b": {"c": Noisy(random.Random())}}}], seen)) == 1
    assert len(seen) < 1000


@pytest.mark.parametrize("folder", ["site-packages", "project"])
def test_code_that_is_only_on_the_path_is_searched_whatever_its_folder(folder, tmp_path):
    (tmp_path / folder).mkdir()
    (tmp_path / folder / "layered.py").write_text(
        "import random\n_own = random.Random()\n"
        "def _helper(): return _own.random()\ndef call(row): return _helper()"
    )
    code = f"""
        import sys
        sys.path.append({str(tmp_path / folder)!r})
        import layered
        from batchkit._random._held import Held
        print(len(Held(layered.call)))
    """
    assert int(run_python(code).stdout) == 1


def test_a_generator_that_a_class_or_a_module_gets_between_passes_is_seeded():
    def second_pass():
        scope = {"__name__": __name__, "draw": draw, "late": None}
        exec("def add(row): return row + (draw(late) if late else 0)", scope)

        class Source(Noisy):
            late = None

            def __getitem__(self, row):
                return draw(self.late) if self.late else 0.0

        loader = bk.Loader(Source(None), 8, transform=scope["add"])
        assert not any(values(loader))
        Source.late, scope["late"] = np.random.default_rng(), random.Random()
        return values(loader)

    drawn = second_pass()
    assert len(set(drawn)) == 48
    assert second_pass() == drawn


def test_a_generator_made_late_in_a_stream_draws_the_same_for_any_batch_size():
    class Late:
        generator = None

        def __call__(self, row):
            if row >= 300 and self.generator is None:
                self.generator = np.random.default_rng(0)
            return 0.0 if row < 300 else self.generator.random()

    small, large = (list(bk.Loader(iter(range(900)), n, transform=Late())) for n in (32, 256))
    assert np.concatenate(small).tolist() == np.concatenate(large).tolist()


def test_a_source_that_cannot_be_pickled_is_searched_too():
    assert two_epochs(bk.Loader(locked(), 8)) == two_epochs(bk.Loader(locked(), 8))


@each_kind
@pytest.mark.parametrize("seed", [None, 7])
@pytest.mark.parametrize("role", ["stream", "sampler", "interleaved"])
def test_a_stream_or_a_sampler_has_a_new_order_in_each_pass_and_resumes(make, seed, role):
    def loader(own=seed):
        order = Shuffling(make(own))
        if role == "sampler":
            return bk.Loader(range(48), 8, sampler=order)
        return bk.Loader(order if role == "stream" else bk.sources.Interleave([order]), 8)

    rows = two_epochs(loader())
    assert sorted(rows[:48]) == sorted(rows[48:]) == list(range(48))
    assert rows[:48] != rows[48:]
    assert resumed(loader) == rows[48:]
    assert two_epochs(loader(8))[48:] != rows[48:]
    if seed is not None:
        assert rows[:48] == list(Shuffling(make(seed)))


def test_a_stream_that_seeds_its_generator_itself_keeps_its_order():
    class Reseeding(Shuffling):
        def set_epoch(self, epoch):
            self.generator.seed(epoch)

    expected = [*Shuffling(random.Random(0)), *Shuffling(random.Random(1))]
    assert two_epochs(bk.Loader(Reseeding(random.Random()), 8)) == expected


def test_hundreds_of_generators_get_a_word_on_speed(caplog):
    source = bk.sources.Concat([Noisy(np.random.default_rng(0)) for _ in range(300)])
    with caplog.at_level(logging.WARNING, "batchkit"):
        assert len(set(bk.Loader(source, 100).peek().tolist())) == 100
    assert "hold 300 random generators" in caplog.text


@pytest.mark.main_env
def test_albumentations_crops_differ_and_do_not_depend_on_the_workers():
    code = """
        import os
        os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
        import albumentations as A, numpy as np, batchkit as bk

        def corners(seed, **options):
            choice = A.OneOf([A.HorizontalFlip(), A.VerticalFlip()])
            augment = A.Compose([choice, A.RandomCrop(8, 8)], seed=seed)
            picture = np.arange(512 * 512, dtype="float32").reshape(512, 512, 1)
            corner = lambda row: augment(image=picture)["image"][0, 0, 0]
            with bk.Loader(range(32), 8, transform=corner, **options) as loader:
                return [x for _ in range(2) for batch in loader for x in batch.tolist()]

        for seed in (None, 1):
            alone = corners(seed)
            assert len(set(alone)) == 64
            assert corners(seed, num_workers=2, pool=bk.Processes("fork")) == alone
        assert corners(None, num_workers=1, pool=bk.Processes("spawn")) == corners(None)
        print("alike")
    """
    assert run_python(code).stdout.strip() == "alike"

"""The quick ways to seed give exactly what the libraries' own ways give."""

import collections
import copy
import hashlib
import pickle
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from batchkit._random import _rng, _row_checksum, _twisters
from batchkit._random._global import OwnGlobals, seed_globals, this_thread
from batchkit._random._rng import derive_key, generator

PARTS = st.lists(
    st.one_of(
        st.integers(),
        st.integers(0, 2**63 + 1),
        st.text(max_size=150),
        st.booleans(),
        st.integers(0, 99).map(np.int64),
    ),
    max_size=20,
)
KEYS = st.sampled_from([1, 32, 33, 64, 65, 96, 97, 128]).flatmap(
    lambda bits: st.integers(2 ** (bits - 1) - 1, 2**bits - 1)
)


def test_the_kernel_is_used_wherever_it_was_compiled(request):
    compiled = "kernels" not in request.config.getoption("--without")
    assert (_rng._maker() is not _rng._plain_generator) == compiled
    assert (_twisters._checked_offsets() is not None) == compiled


@given(PARTS)
@example([2**63 - 1] * 14)
@example(["x" * 255])
@example(["x" * 256])
def test_a_key_is_the_hash_of_its_parts_as_text(parts):
    digest = hashlib.blake2b(",".join(map(str, parts)).encode(), digest_size=16).digest()
    assert derive_key(*parts) == int.from_bytes(digest, "little")


def all_that_shows(made):
    bits, sequence = made.bit_generator, made.bit_generator._seed_seq
    shown = [type(made), type(bits), type(sequence), bits.state, repr(sequence)]
    shown += [sequence.pool.dtype, sequence.generate_state(5).tolist(), pickle.dumps(made)]
    shown += [made.integers(9, dtype="u4"), made.normal(), bits.jumped().state]
    shown += [[child.pool.tolist() for child in sequence.spawn(2)]]
    if hasattr(made, "spawn"):
        assert bits.seed_seq is sequence
        shown += [child.random() for child in made.spawn(2)]
    return [*shown, pickle.loads(pickle.dumps(made)).random(), made.random()]


@given(PARTS)
def test_a_generator_is_numpys_own_for_that_key_and_can_be_kept(parts):
    kept = generator(*parts)
    generator(*parts).random(), generator("another").random()
    assert all_that_shows(kept) == all_that_shows(np.random.default_rng(derive_key(*parts)))


def _with_other_bits(made):
    bits = made.bit_generator
    made.__init__(np.random.MT19937(1))
    return bits


USES = {
    "draws": lambda made: made.integers(9, size=3, dtype="u4"),
    "binomial": lambda made: made.binomial(200, 0.3),
    "advance": lambda made: made.bit_generator.advance(5) and None,
    "reseed": lambda made: made.bit_generator.__init__(7),
    "spawn": lambda made: made.bit_generator._seed_seq.spawn(2),
    "keep": lambda made: made,
    "keep a method": lambda made: made.random,
    "keep the bits": lambda made: made.bit_generator,
    "keep the sequence": lambda made: made.bit_generator._seed_seq,
    "swap the bits": _with_other_bits,
}


@given(st.lists(st.sampled_from(list(USES)), max_size=8))
def test_nothing_done_to_a_generator_reaches_a_later_one_or_what_was_kept_of_it(uses):
    def outcome(make):
        kept = [USES[use](make(number)) for number, use in enumerate(uses)]
        last = make("last")
        return last.binomial(200, 0.3), all_that_shows(last), list(map(shown, kept))

    def shown(kept):
        if isinstance(kept, np.random.Generator):
            return all_that_shows(kept)
        return kept() if callable(kept) else repr(getattr(kept, "state", kept))

    assert outcome(generator) == outcome(lambda part: np.random.default_rng(derive_key(part)))


def test_a_generator_that_nobody_has_kept_is_used_again(request):
    lock = generator(1).bit_generator.lock
    compiled = "kernels" not in request.config.getoption("--without")
    assert (generator(2).bit_generator.lock is lock) == compiled


def test_threads_never_share_a_generator():
    def draws_of(make, thread):
        return [make(thread, row).random(50).sum() for row in range(1500)]

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(3) as pool:
            drawn = list(pool.map(draws_of, [generator] * 3, range(3)))
    finally:
        sys.setswitchinterval(interval)
    assert drawn == [draws_of(lambda *parts: _rng._plain_generator(parts), n) for n in range(3)]


def test_a_generator_holds_its_seed_sequence_once():
    ours, theirs = generator(1).bit_generator, np.random.default_rng(1).bit_generator
    assert sys.getrefcount(ours._seed_seq) == sys.getrefcount(theirs._seed_seq)


def draws(python=random, numpy=np.random):
    return [python.gauss(0, 1), numpy.randn(), python.getrandbits(20_000), numpy.bytes(2500)]


@pytest.mark.parametrize("way", [_twisters.twisters, _twisters.Public])
@given(key=KEYS, normals=st.integers(0, 3))
def test_seeding_and_restoring_give_the_states_that_the_libraries_give(way, key, normals):
    python, numpy = random.Random(5), np.random.RandomState(5)
    for _ in range(normals):
        draws(python, numpy)
    untouched = copy.deepcopy((python, numpy))
    both = way(python, numpy)
    saved = both.save()
    both.seed(key)
    expected = np.random.RandomState(key % 2**32)
    words = expected.get_state()[1] * np.uint32((key >> 32) % 2**32 | 1)
    expected.set_state(("MT19937", words, 624))
    assert python.getstate() == random.Random(key).getstate()
    assert draws(python, numpy) == draws(random.Random(key), expected)
    both.restore(saved)
    assert draws(python, numpy) == draws(*untouched)


def test_several_seeds_inside_one_with_draw_as_one_with_each_does():
    def apart(key):
        with OwnGlobals(key):
            return draws()

    with OwnGlobals(1):
        with OwnGlobals():
            together = [seed_globals(key) or draws() for key in (2**100, 3**70)]
        after = draws()
    assert [*together, after] == [apart(2**100), apart(3**70), apart(1)]


def test_resumed_generators_go_on_where_they_were():
    own, drawn = OwnGlobals(7**40, resumes=True), []
    for _ in range(3):
        with own:
            drawn.append(draws())
        draws()
    with OwnGlobals(7**40):
        assert drawn == [draws() for _ in range(3)]


def test_a_pools_thread_does_not_seed_the_programs_generators():
    def work():
        this_thread.in_pool = True
        seed_globals(1)

    before = random.getstate()
    thread = threading.Thread(target=work)
    thread.start(), thread.join()
    assert random.getstate() == before


@pytest.mark.main_env("numpy-2")
@pytest.mark.parametrize("kind", [np.random.PCG64, np.random.MT19937])
def test_another_global_bit_generator_is_seeded_and_put_back(kind):
    with OwnGlobals(1):
        usual = np.random.get_bit_generator()
        with OwnGlobals(2):
            np.random.set_bit_generator(kind(3))
            with OwnGlobals(4):
                seeded = np.random.rand()
            assert np.random.rand() == np.random.RandomState(kind(3)).rand()
            np.random.seed(4)
            assert np.random.rand() == seeded
        assert np.random.get_bit_generator() is usual
        assert np.random.rand() == np.random.RandomState(1).rand()


LONG = [n * unit for n in (48, 49, 2047, 2048, 5000) for unit in ("aé\ud800"[n % 3], b"\xff")]
ROWS = st.recursive(
    st.one_of(
        st.none(), st.booleans(), st.integers(), st.floats(), st.text(), st.binary(), st.dates(),
        st.sampled_from([*LONG, np.arange(3000), np.float64(2), np.str_("a"), list(range(99))]),
        st.sampled_from([-(2**300), "ab\udc80" * 999, dict.fromkeys(range(1030), 1)]),
    ),
    lambda parts: st.one_of(
        st.lists(parts), st.tuples(parts, parts), st.dictionaries(st.text(), parts),
        st.dictionaries(st.text(), parts).map(collections.OrderedDict),
    ),
    max_leaves=12,
)  # fmt: skip


@given(row=ROWS, crc=st.integers(0, 2**32 - 1), depth=st.integers(0, 4))
def test_a_rows_checksum_is_the_same_with_and_without_the_kernel(row, crc, depth):
    assert _row_checksum.checksum(row) == _row_checksum._plain_checksum(row)
    assert _row_checksum.checksum(row, crc, depth) == _row_checksum._plain_checksum(row, crc, depth)

# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True
"""Seeding as numpy and `random` do it, without their cost for each call.

Nothing here takes for granted where a library keeps its state. That is found out at run time, and
the callers check the results against the library's own.
"""

cimport numpy as cnp
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cpython.long cimport PyLong_AsLongLongAndOverflow, PyLong_AsUnsignedLongLongMask
from cpython.object cimport PyObject
from cpython.pycapsule cimport PyCapsule_GetPointer
from cpython.ref cimport Py_INCREF, Py_XDECREF
from libc.stdint cimport uint32_t, uint64_t
from libc.string cimport memcmp, memcpy, memmove

cnp.import_array()

cdef extern from "Python.h":
    const char* PyUnicode_AsUTF8AndSize(object, Py_ssize_t*) except NULL
    Py_ssize_t Py_REFCNT(PyObject*)

cdef extern from *:
    """
    /* A PCG64's state and increment after seeding. Without 128-bit integers they are all zero. */
    static void pcg_start(uint64_t *words, const uint64_t *seed) {
        memset(words, 0, 32);
    #ifdef __SIZEOF_INT128__
        __uint128_t factor = (__uint128_t)2549297995355413924ULL << 64 | 4865540595714422341ULL;
        __uint128_t step = ((__uint128_t)seed[2] << 64 | seed[3]) << 1 | 1;
        __uint128_t start = (__uint128_t)seed[0] << 64 | seed[1];
        __uint128_t both[2] = {(start + step) * factor + step, step};
        memcpy(words, both, 32);
    #endif
    }
    """
    void pcg_start(uint64_t* words, const uint64_t* seed) noexcept

cdef struct Pcg:
    uint64_t* words
    int has_spare  # The unused half of a draw of 64 bits.
    uint32_t spare

cdef enum:
    PCG_BYTES = 32
    TEXT = 256  # The room for the parts of a key, beyond which Python joins them.
    DIGITS = 20
    WORDS = 624  # The Mersenne Twister's state. Its position is one more word.
    TWISTER = 4 * (WORDS + 1)

cdef object blank_hash = None


cdef bytes joined(tuple parts):
    cdef char text[TEXT]
    cdef Py_ssize_t end = 0, size, at
    cdef const char* letters
    cdef long long number
    cdef int overflow
    for part in parts:
        number = PyLong_AsLongLongAndOverflow(part, &overflow) if type(part) is int else -1
        if number >= 0 and end + DIGITS < TEXT:
            at = end + DIGITS
            while number or at == end + DIGITS:
                at -= 1
                text[at] = 48 + number % 10
                number //= 10
            size = end + DIGITS - at
            memmove(text + end, text + at, size)
        else:
            word = str(part)
            letters = PyUnicode_AsUTF8AndSize(word, &size)
            if end + size >= TEXT:
                return ",".join(map(str, parts)).encode()
            memcpy(text + end, letters, size)
        text[end + size] = b","
        end += size + 1
    return PyBytes_FromStringAndSize(text, max(end - 1, 0))


cdef object key_of(tuple parts, uint32_t* words):
    """The key as an int, and in `words` as four words from the lowest up."""
    global blank_hash
    if blank_hash is None:
        from hashlib import blake2b

        blank_hash = blake2b(digest_size=16)
    hashed = blank_hash.copy()
    hashed.update(joined(parts))
    cdef bytes digest = hashed.digest()
    cdef const unsigned char* b = digest
    cdef int i
    for i in range(4):
        words[i] = b[0] | b[1] << 8 | b[2] << 16 | <uint32_t>b[3] << 24
        b += 4
    return <object>(words[2] | <uint64_t>words[3] << 32) << 64 | (
        words[0] | <uint64_t>words[1] << 32
    )


def derive_key(*parts):
    cdef uint32_t words[4]
    return key_of(parts, words)


cdef inline uint32_t scramble(uint32_t value, uint32_t* factor, uint32_t growth) noexcept:
    value ^= factor[0]
    factor[0] *= growth
    value *= factor[0]
    return value ^ value >> 16


cdef void mix_pool(uint32_t* words, uint64_t* seed) noexcept:
    """Turn a key's words into a SeedSequence's pool, and give the four words that it generates."""
    cdef uint32_t factor = 0x43B0D7E5U, low, mixed
    cdef int i, j
    for i in range(4):
        words[i] = scramble(words[i], &factor, 0x931E8875U)
    for i in range(4):
        for j in range(4):
            if i != j:
                mixed = 0x4973F715U * scramble(words[i], &factor, 0x931E8875U)
                mixed = 0xCA01F9DDU * words[j] - mixed
                words[j] = mixed ^ mixed >> 16
    factor = 0x8B51F9DDU
    for i in range(4):
        low = scramble(words[2 * i % 4], &factor, 0x58F38DEDU)
        seed[i] = low | <uint64_t>scramble(words[2 * i % 4 + 1], &factor, 0x58F38DEDU) << 32


cdef class Seed:
    """What a PCG64 asks of a SeedSequence, worked out already."""

    cdef cnp.ndarray state

    def generate_state(self, count, dtype):
        return self.state


cdef class Generators:
    """Makes `default_rng(derive_key(*parts))`. A PCG64 holds its SeedSequence at `offset`.

    Making the objects costs more than most transforms do. So the latest generator is seeded anew
    and given out again, if nobody has kept it or its PCG64.
    """

    cdef object Generator, PCG64, SeedSequence, new, latest, latest_bits
    cdef Py_ssize_t offset
    cdef Pcg* latest_state

    def __init__(self, module, Py_ssize_t offset):
        self.Generator, self.PCG64 = module.Generator, module.PCG64
        self.SeedSequence, self.new = module.SeedSequence, module.SeedSequence.__new__
        self.offset = offset

    def make(self, tuple parts not None):
        cdef cnp.npy_intp four = 4
        cdef cnp.ndarray pool = cnp.PyArray_EMPTY(1, &four, cnp.NPY_UINT32, 0)
        cdef uint32_t* words = <uint32_t*>cnp.PyArray_DATA(pool)
        cdef uint64_t seed[4]
        key = key_of(parts, words)
        mix_pool(words, seed)
        sequence = self.new(self.SeedSequence)
        sequence.__setstate__((key, 0, pool, 4, ()))

        # From this check until `made` holds the generator, no other thread can run.
        if self.latest is not None and self.is_let_go():
            made, bits = self.latest, self.latest_bits
            pcg_start(self.latest_state.words, seed)
            self.latest_state.has_spare = self.latest_state.spare = 0
        else:
            bits = self.new_bits(seed)
            made = self.Generator(bits)
            self.remember(made, bits, seed)

        # The real sequence takes the last one's place, for `spawn`, `seed_seq` and pickling.
        cdef PyObject** held = self.sequence_of(bits)
        cdef PyObject* before = held[0]
        Py_INCREF(sequence)
        held[0] = <PyObject*>sequence
        Py_XDECREF(before)
        return made

    cdef PyObject** sequence_of(self, bits) noexcept:
        return <PyObject**>(<char*><PyObject*>bits + self.offset)

    cdef bint is_let_go(self) except -1:
        return (
            Py_REFCNT(<PyObject*>self.latest) == 1
            and Py_REFCNT(<PyObject*>self.latest_bits) == 2
            and self.latest.bit_generator is self.latest_bits
        )

    cdef object new_bits(self, const uint64_t* seed):
        cdef cnp.npy_intp four = 4
        cdef Seed stand_in = Seed.__new__(Seed)
        stand_in.state = cnp.PyArray_EMPTY(1, &four, cnp.NPY_UINT64, 0)
        memcpy(cnp.PyArray_DATA(stand_in.state), seed, PCG_BYTES)
        bits = self.PCG64(stand_in)
        if self.sequence_of(bits)[0] != <PyObject*>stand_in:
            raise TypeError("a PCG64 does not hold its seed there")
        return bits

    cdef int remember(self, made, bits, const uint64_t* seed) except -1:
        """Only if this numpy's PCG64 has its state where, and as, the kernel would write it."""
        cdef uint64_t expected[4]
        cdef Pcg* state = (<Pcg**>PyCapsule_GetPointer(bits.capsule, "BitGenerator"))[0]
        if not (is_within(bits, state, sizeof(Pcg)) and is_within(bits, state.words, PCG_BYTES)):
            return 0
        pcg_start(expected, seed)
        if memcmp(expected, state.words, PCG_BYTES) == 0:
            before = self.latest, self.latest_bits  # They go only when all three are set.
            self.latest, self.latest_bits, self.latest_state = made, bits, state
        return 0


cdef bint is_within(holder, const void* start, size_t size) noexcept:
    cdef size_t offset = <size_t>start - <size_t><PyObject*>holder
    cdef size_t whole = (<PyObject*>holder).ob_type.tp_basicsize
    return offset < whole and size <= whole - offset


cdef inline uint32_t next_word(uint32_t word, uint32_t place) noexcept:
    return 1812433253U * (word ^ word >> 30) + place


cdef uint32_t first_words[WORDS]  # What `random.seed` starts from, whatever the seed.
cdef uint32_t place
first_words[0] = 19650218
for place in range(1, WORDS):
    first_words[place] = next_word(first_words[place - 1], place)


cdef class Twisters:
    """The states of a `random.Random` and a `RandomState`, which are at the given addresses.

    Python's is a position and then the words. numpy's is the words and then a position, and
    elsewhere a flag and a double: the spare of a pair of normals.
    """

    cdef object python, owners, acquire, release
    cdef uint32_t* python_state
    cdef uint32_t* numpy_state
    cdef int* has_spare
    cdef double* spare

    def __init__(self, python, numpy, size_t python_at, size_t numpy_at, size_t flag, size_t spare):
        bits = numpy._bit_generator
        self.python, self.owners = python, (numpy, bits)
        # numpy draws without the GIL, and would run off the end of a state that changed under it.
        self.acquire, self.release = bits.lock.acquire, bits.lock.release
        self.python_state, self.numpy_state = <uint32_t*>python_at, <uint32_t*>numpy_at
        self.has_spare, self.spare = <int*>flag, <double*>spare

    def seed(self, key):
        cdef uint64_t low = PyLong_AsUnsignedLongLongMask(key), high = key >> 64
        cdef uint32_t[4] parts = [<uint32_t>low, low >> 32, <uint32_t>high, high >> 32]
        cdef uint32_t used = 4, i, j = 0, word = first_words[0]
        cdef uint32_t other = parts[0], factor = parts[1] | 1
        cdef uint32_t* words = self.python_state + 1
        cdef uint32_t* others = self.numpy_state
        while used > 1 and parts[used - 1] == 0:
            used -= 1
        self.python.gauss_next = None
        self.acquire()
        # Each word waits for the one before it, so numpy's are made in the same time for free.
        others[0] = other * factor
        for i in range(1, WORDS):
            word = (first_words[i] ^ (word ^ word >> 30) * 1664525U) + (parts[j] + j)
            words[i] = word
            j = 0 if j + 1 == used else j + 1
            other = next_word(other, i)
            others[i] = other * factor
        word = (words[1] ^ (word ^ word >> 30) * 1664525U) + parts[j] + j
        words[1] = word
        for i in range(2, WORDS):
            word = (words[i] ^ (word ^ word >> 30) * 1566083941U) - i
            words[i] = word
        words[1] = (words[1] ^ (word ^ word >> 30) * 1566083941U) - 1
        words[0] = 0x80000000U
        self.python_state[0] = others[WORDS] = WORDS
        self.has_spare[0], self.spare[0] = 0, 0
        self.release()

    def save(self):
        cdef bytes data = PyBytes_FromStringAndSize(NULL, 2 * TWISTER)
        self.acquire()
        memcpy(PyBytes_AS_STRING(data), self.python_state, TWISTER)
        memcpy(PyBytes_AS_STRING(data) + TWISTER, self.numpy_state, TWISTER)
        cdef int has_spare = self.has_spare[0]
        cdef double spare = self.spare[0]
        self.release()
        return data, has_spare, spare, self.python.gauss_next

    def restore(self, saved):
        cdef bytes data
        cdef int has_spare
        cdef double spare
        data, has_spare, spare, gauss_next = saved
        if len(data) != 2 * TWISTER:
            raise ValueError("that is not a saved state")
        self.python.gauss_next = gauss_next
        self.acquire()
        memcpy(self.python_state, PyBytes_AS_STRING(data), TWISTER)
        memcpy(self.numpy_state, PyBytes_AS_STRING(data) + TWISTER, TWISTER)
        self.has_spare[0], self.spare[0] = has_spare, spare
        self.release()

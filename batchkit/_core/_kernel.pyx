# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True
"""Seeding as numpy and `random` do it, without their cost for each call.

Nothing here knows where a library keeps its state. The callers find that out, and check the
results against the library's own.
"""

cimport numpy as cnp
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cpython.long cimport PyLong_AsLongLongAndOverflow, PyLong_AsUnsignedLongLongMask
from cpython.object cimport PyObject
from cpython.ref cimport Py_DECREF, Py_INCREF
from libc.stdint cimport uint32_t, uint64_t
from libc.string cimport memcpy, memmove

cnp.import_array()

cdef extern from "Python.h":
    const char* PyUnicode_AsUTF8AndSize(object, Py_ssize_t*) except NULL

cdef enum:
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


cdef class Registered:
    """`isinstance` remembers the subclasses of a registered class, but not that class itself."""


cdef class Seed(Registered):
    """What a PCG64 asks of a SeedSequence, worked out already."""

    cdef cnp.ndarray state

    def generate_state(self, count, dtype):
        return self.state


cdef class Generators:
    """Makes `default_rng(derive_key(*parts))`. A PCG64 holds its SeedSequence at `offset`."""

    cdef object Generator, PCG64, SeedSequence, new
    cdef Py_ssize_t offset

    def __init__(self, module, Py_ssize_t offset):
        self.Generator, self.PCG64 = module.Generator, module.PCG64
        self.SeedSequence, self.new = module.SeedSequence, module.SeedSequence.__new__
        self.offset = offset

    def make(self, tuple parts not None):
        cdef cnp.npy_intp four = 4
        cdef cnp.ndarray pool = cnp.PyArray_EMPTY(1, &four, cnp.NPY_UINT32, 0)
        cdef uint32_t* words = <uint32_t*>cnp.PyArray_DATA(pool)
        cdef uint32_t factor = 0x43B0D7E5U, low, mixed
        cdef int i, j
        key = key_of(parts, words)
        for i in range(4):
            words[i] = scramble(words[i], &factor, 0x931E8875U)
        for i in range(4):
            for j in range(4):
                if i != j:
                    mixed = 0x4973F715U * scramble(words[i], &factor, 0x931E8875U)
                    mixed = 0xCA01F9DDU * words[j] - mixed
                    words[j] = mixed ^ mixed >> 16
        sequence = self.new(self.SeedSequence)
        sequence.__setstate__((key, 0, pool, 4, ()))

        cdef Seed seed = Seed.__new__(Seed)
        seed.state = cnp.PyArray_EMPTY(1, &four, cnp.NPY_UINT64, 0)
        cdef uint64_t* state = <uint64_t*>cnp.PyArray_DATA(seed.state)
        factor = 0x8B51F9DDU
        for i in range(4):
            low = scramble(words[2 * i % 4], &factor, 0x58F38DEDU)
            state[i] = low | <uint64_t>scramble(words[2 * i % 4 + 1], &factor, 0x58F38DEDU) << 32
        bits = self.PCG64(seed)

        # The real sequence takes the stand-in's place, for `spawn`, `seed_seq` and pickling.
        cdef PyObject** held = <PyObject**>(<char*><PyObject*>bits + self.offset)
        if held[0] != <PyObject*>seed:
            raise TypeError("a PCG64 does not hold its seed there")
        Py_INCREF(sequence)
        held[0] = <PyObject*>sequence
        Py_DECREF(seed)
        return self.Generator(bits)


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

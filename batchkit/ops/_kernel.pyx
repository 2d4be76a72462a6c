# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True
"""`_steps`, compiled. No argument is trusted: every shape is checked before its use."""

cimport numpy as cnp
from cython cimport floating
from libc.stdint cimport int64_t
from libc.string cimport memcpy, memset

cnp.import_array()

# The same loops are compiled twice, and the processor that runs them picks one.
cdef extern from *:
    """
    #if defined(__GNUC__) && !defined(_WIN32) && (defined(__x86_64__) || defined(__i386__))
    static void batchkit_run_avx2(void *) __attribute__((target("avx2"), flatten));
    #define batchkit_has_avx2() __builtin_cpu_supports("avx2")
    #else
    #define batchkit_has_avx2() 0
    #endif
    """
    bint batchkit_has_avx2() nogil
    ctypedef float *floats "float *__restrict"
    ctypedef double *doubles "double *__restrict"

ctypedef fused apart:
    floats
    doubles

cdef struct Job:
    void *f
    void *x
    void *h0
    void *h
    # NULL in a forward pass.
    void *dh
    void *df
    void *dx
    void *dh0
    const int64_t *lengths
    Py_ssize_t steps, rows, width, start, stop
    bint reverse, wide


def forward(f, x, h0, lengths, bint reverse, h, Py_ssize_t start, Py_ssize_t stop):
    cdef Job job = _job(f, x, h0, lengths, reverse, start, stop)
    job.h = _data(h, f, 0, True)
    _dispatch(&job)


def backward(
    f, x, h0, lengths, bint reverse, h, dh, df, dx, dh0, Py_ssize_t start, Py_ssize_t stop
):
    cdef Job job = _job(f, x, h0, lengths, reverse, start, stop)
    job.h = _data(h, f, 0, False)
    job.dh = _data(dh, f, 0, False)
    job.df = _data(df, f, 0, True)
    job.dx = _data(dx, f, 0, True)
    job.dh0 = _data(dh0, f, 1, True)
    _dispatch(&job)


cdef Job _job(
    cnp.ndarray f, x, h0, cnp.ndarray lengths, bint reverse, Py_ssize_t start, Py_ssize_t stop
) except *:
    cdef Job job
    memset(&job, 0, sizeof(Job))
    if f is None or f.ndim != 3 or cnp.PyArray_TYPE(f) not in (cnp.NPY_FLOAT, cnp.NPY_DOUBLE):
        raise TypeError("f must have three axes, of float32 or float64")
    job.steps, job.rows, job.width = f.shape[0], f.shape[1], f.shape[2]
    if lengths is None or not (
        cnp.PyArray_ISCARRAY_RO(lengths)
        and cnp.PyArray_EquivTypenums(cnp.PyArray_TYPE(lengths), cnp.NPY_INT64)
        and lengths.ndim == 1
        and lengths.shape[0] == job.rows
        and 0 <= start <= stop <= job.rows
    ):
        raise ValueError("lengths must be a plain int64 for each row, and the rows in range")
    job.lengths = <const int64_t *>cnp.PyArray_DATA(lengths)
    job.f, job.x, job.h0 = _data(f, f, 0, False), _data(x, f, 0, False), _data(h0, f, 1, False)
    job.start, job.stop, job.reverse = start, stop, reverse
    job.wide = cnp.PyArray_TYPE(f) == cnp.NPY_DOUBLE
    return job


cdef void *_data(cnp.ndarray array, cnp.ndarray f, int skipped, bint written) except NULL:
    """The memory of an array that has the dtype of f, and its shape less the first axes."""
    if array is None or not (
        (cnp.PyArray_ISCARRAY(array) if written else cnp.PyArray_ISCARRAY_RO(array))
        and cnp.PyArray_TYPE(array) == cnp.PyArray_TYPE(f)
        and array.ndim == 3 - skipped
        and cnp.PyArray_CompareLists(array.shape, f.shape + skipped, 3 - skipped)
    ):
        raise ValueError("an array is strided or read-only, or differs from f in shape or dtype")
    return cnp.PyArray_DATA(array)


cdef void _dispatch(Job *job) noexcept:
    with nogil:
        if batchkit_has_avx2():
            _run_avx2(job)
        else:
            _run(job)


cdef void _run_avx2 "batchkit_run_avx2"(void *job) noexcept nogil:
    _run(<Job *>job)


cdef inline void _run(Job *job) noexcept nogil:
    if job.wide:
        _sweep(job, <double *>job.h)
    else:
        _sweep(job, <float *>job.h)


cdef inline void _sweep(Job *job, floating *h) noexcept nogil:
    cdef Py_ssize_t step, t, row, end, at, first, count
    cdef Py_ssize_t plane = job.rows * job.width, back = plane if job.reverse else -plane
    cdef bint live, backward = job.dh != NULL
    cdef floating *f = <floating *>job.f
    cdef floating *x = <floating *>job.x
    cdef floating *dh = <floating *>job.dh
    cdef floating *df = <floating *>job.df
    cdef floating *dx = <floating *>job.dx
    cdef floating *carry = <floating *>job.dh0
    cdef floating *before
    if backward:
        count = (job.stop - job.start) * job.width
        memset(carry + job.start * job.width, 0, count * sizeof(floating))
    for step in range(job.steps):
        t = job.steps - 1 - step if job.reverse != backward else step
        row = job.start
        while row < job.stop:
            # Neighbours that are all inside their lengths, or all past them, make one long loop.
            live, end = t < job.lengths[row], row + 1
            while end < job.stop and (t < job.lengths[end]) == live:
                end += 1
            first, count = row * job.width, (end - row) * job.width
            at = t * plane + first
            if t == (job.steps - 1 if job.reverse else 0):
                before = <floating *>job.h0 + first
            else:
                before = h + at + back
            if backward and live:
                _unmix(f + at, x + at, before, dh + at, df + at, dx + at, carry + first, count)
            elif backward:
                _pass_on(dh + at, df + at, dx + at, carry + first, count)
            elif live:
                _mix(f + at, x + at, before, h + at, count)
            else:
                memcpy(h + at, before, count * sizeof(floating))
            row = end


cdef inline void _mix(
    floating *f, floating *x, floating *before, floating *h, Py_ssize_t count
) noexcept nogil:
    cdef Py_ssize_t i
    cdef floating one = 1
    for i in range(count):
        h[i] = f[i] * x[i] + (one - f[i]) * before[i]


cdef inline void _unmix(
    floating *f, floating *x, floating *before, floating *dh,
    floating *df, floating *dx, floating *carry, Py_ssize_t count,
) noexcept nogil:
    # Unless it is told that these overlap nothing, GCC finds too many pairs to check, and gives up.
    if floating is float:
        _unmix_apart[float, floats](f, x, before, dh, df, dx, carry, count)
    else:
        _unmix_apart[double, doubles](f, x, before, dh, df, dx, carry, count)


cdef inline void _unmix_apart(
    floating *f, floating *x, floating *before, floating *dh,
    apart df, apart dx, apart carry, Py_ssize_t count,
) noexcept nogil:
    cdef Py_ssize_t i
    cdef floating one = 1, total, gate
    for i in range(count):
        total, gate = carry[i] + dh[i], f[i]
        df[i] = total * (x[i] - before[i])
        dx[i] = total * gate
        carry[i] = total * (one - gate)


cdef inline void _pass_on(
    floating *dh, floating *df, floating *dx, floating *carry, Py_ssize_t count
) noexcept nogil:
    cdef Py_ssize_t i
    memset(df, 0, count * sizeof(floating))
    memset(dx, 0, count * sizeof(floating))
    for i in range(count):
        carry[i] += dh[i]

# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True
"""The numpy functions of `_cut` and `_scaling`, compiled.

No argument is trusted: every index is checked before its use.
"""

cimport numpy as cnp
from libc.math cimport fabs, isfinite, sqrt, NAN
from libc.stdint cimport int32_t, int64_t, uint8_t
from libc.string cimport memcpy, memset

cnp.import_array()

# The loops that scale are compiled twice, and the processor that runs them picks one.
cdef extern from *:
    """
    #if defined(__GNUC__) && !defined(_WIN32) && (defined(__x86_64__) || defined(__i386__))
    static void batchkit_scale_avx2(void *) __attribute__((target("avx2"), flatten));
    #define batchkit_has_avx2() __builtin_cpu_supports("avx2")
    #else
    #define batchkit_has_avx2() 0
    #endif
    """
    bint batchkit_has_avx2() nogil

cdef enum:
    MOST_TRACKS = 4
    LANES = 16  # Partial sums. `_scaling` keeps as many, so that both round alike.

# The forms in which stored values are read, as `_cut` numbers them.
cdef enum:
    AS_STORED
    ZEROED
    OBSERVED

ctypedef fused real:
    float
    double

ctypedef fused stored:
    float
    double
    int32_t
    int64_t

# Sums of positions up to this size cannot overflow.
cdef int64_t FAR = (<int64_t>1) << 60

cdef struct Track:
    const char *table
    const int64_t *firsts
    const int64_t *lengths
    int64_t rows
    int64_t series
    int64_t width  # In bytes.
    # The steps of the window in hand that the series has, and the table's row for step 0.
    int64_t low
    int64_t high
    int64_t origin


def cut(tuple tracks not None, items, points, int64_t offset, out):
    cdef Track found[MOST_TRACKS]
    cdef int count = 0
    cdef int64_t width = 0, bad
    cdef cnp.ndarray table, target = _plain(out, 3)
    cdef int64_t windows = cnp.PyArray_DIM(target, 0), steps = cnp.PyArray_DIM(target, 1)
    cdef int64_t itemsize = cnp.PyArray_ITEMSIZE(target)
    if not cnp.PyArray_ISWRITEABLE(target) or len(tracks) > MOST_TRACKS or not -FAR < offset < FAR:
        raise ValueError("out is read-only, the tracks are too many, or the offset is too large")
    for track in tracks:
        # Only a tuple is sure to keep its arrays alive while the GIL is released.
        if not isinstance(track, tuple) or len(<tuple>track) != 3:
            raise TypeError("a track is a tuple of table, firsts and lengths")
        table = _plain((<tuple>track)[0], 2)
        if not cnp.PyArray_EquivArrTypes(table, target):
            raise TypeError("a table differs from out in dtype")
        found[count].table = cnp.PyArray_BYTES(table)
        found[count].rows = cnp.PyArray_DIM(table, 0)
        found[count].width = cnp.PyArray_DIM(table, 1) * itemsize
        found[count].series = cnp.PyArray_DIM(_plain((<tuple>track)[1], 1), 0)
        found[count].firsts = _integers((<tuple>track)[1], found[count].series)
        found[count].lengths = _integers((<tuple>track)[2], found[count].series)
        width += found[count].width
        count += 1
    if width != cnp.PyArray_DIM(target, 2) * itemsize:
        raise ValueError("the tables together differ from out in width")
    cdef const int64_t *item = _integers(items, windows)
    cdef const int64_t *point = _integers(points, windows)
    cdef char *to = cnp.PyArray_BYTES(target)
    with nogil:
        bad = _fill(found, count, item, point, offset, to, windows, steps, width)
    if bad >= 0:
        raise IndexError(f"window {bad} lies outside the tables")


cdef cnp.ndarray _plain(value, int ndim):
    if not (
        cnp.PyArray_Check(value)
        and cnp.PyArray_NDIM(value) == ndim
        and cnp.PyArray_ISCARRAY_RO(value)
        and cnp.PyArray_ISNUMBER(value)
    ):
        raise TypeError(f"expected a contiguous array of numbers with {ndim} axes")
    return <cnp.ndarray>value


cdef const int64_t *_integers(value, int64_t length) except? NULL:
    cdef cnp.ndarray array = _plain(value, 1)
    if not cnp.PyArray_ISSIGNED(array) or cnp.PyArray_ITEMSIZE(array) != 8:
        raise TypeError("expected int64")
    if cnp.PyArray_DIM(array, 0) != length:
        raise ValueError(f"expected {length} integers")
    return <const int64_t *>cnp.PyArray_BYTES(array)


cdef int64_t _fill(
    Track *tracks,
    int count,
    const int64_t *items,
    const int64_t *points,
    int64_t offset,
    char *to,
    int64_t windows,
    int64_t steps,
    int64_t width,
) noexcept nogil:
    """Returns the first window that is out of bounds, or -1."""
    cdef int64_t window, item, begin, first, length, low, high, column
    cdef int at
    cdef Track *track
    for window in range(windows):
        item, begin = items[window], points[window]
        if not -FAR < begin < FAR:
            return window
        begin += offset
        low, high = 0, steps
        for at in range(count):
            track = &tracks[at]
            if not 0 <= item < track.series:
                return window
            first, length = track.firsts[item], track.lengths[item]
            if first < 0 or length < 0 or first > track.rows or length > track.rows - first:
                return window
            track.low = min(max(-begin, 0), steps)
            track.high = min(max(length - begin, track.low), steps)
            track.origin = first + begin
            low, high = max(low, track.low), min(high, track.high)
        memset(to, 0, low * width)
        memset(to + high * width, 0, (steps - high) * width)
        column = 0
        for at in range(count):
            track = &tracks[at]
            if track.high > track.low:
                _lay(
                    to + track.low * width + column,
                    track.table + (track.origin + track.low) * track.width,
                    track.high - track.low,
                    track.width,
                    width,
                )
            column += track.width
        to += steps * width
    return -1


cdef inline void _lay(
    char *to, const char *source, int64_t steps, int64_t size, int64_t stride
) noexcept nogil:
    # With a constant size, the compiler turns each memcpy into one or two moves.
    if size == stride:
        memcpy(to, source, steps * size)
    elif size == 4:
        _spread(to, source, steps, 4, stride)
    elif size == 8:
        _spread(to, source, steps, 8, stride)
    elif size == 12:
        _spread(to, source, steps, 12, stride)
    elif size == 16:
        _spread(to, source, steps, 16, stride)
    elif size == 20:
        _spread(to, source, steps, 20, stride)
    elif size == 24:
        _spread(to, source, steps, 24, stride)
    else:
        _spread(to, source, steps, size, stride)


cdef inline void _spread(
    char *to, const char *source, int64_t steps, int64_t size, int64_t stride
) noexcept nogil:
    while steps >= 4:
        memcpy(to, source, size)
        memcpy(to + stride, source + size, size)
        memcpy(to + 2 * stride, source + 2 * size, size)
        memcpy(to + 3 * stride, source + 3 * size, size)
        to += 4 * stride
        source += 4 * size
        steps -= 4
    while steps:
        memcpy(to, source, size)
        to += stride
        source += size
        steps -= 1


def cut_stored(tuple pieces not None, places, items, points, int64_t offset, int form, out):
    """Returns False, having perhaps written part of out, for a dtype that it has no loop for."""
    if not (cnp.PyArray_Check(out) and cnp.PyArray_NDIM(out) == 3 and cnp.PyArray_ISBEHAVED(out)):
        raise TypeError("expected a writable array with 3 axes")
    cdef cnp.ndarray target = out, values, valid, table = _plain(places, 2)
    cdef int kind = cnp.PyArray_TYPE(target)
    if kind != cnp.NPY_FLOAT and kind != cnp.NPY_DOUBLE:
        return False
    cdef int64_t windows = cnp.PyArray_DIM(target, 0), steps = cnp.PyArray_DIM(target, 1)
    cdef int64_t width = cnp.PyArray_DIM(target, 2), series = cnp.PyArray_DIM(table, 0)
    cdef const int64_t *place = _integers(table.reshape(-1), 4 * series)
    cdef const int64_t *item = _integers(items, windows)
    cdef const int64_t *point = _integers(points, windows)
    cdef int64_t window, column, at, piece, first, size, length, begin, count
    cdef char *to
    cdef Run run
    run.steps, run.form = steps, form
    run.stride = cnp.PyArray_STRIDE(target, 1) // cnp.PyArray_ITEMSIZE(target)
    for window in range(windows if width else 0):
        at, begin = item[window], point[window]
        if not (0 <= at < series and -FAR < begin < FAR and -FAR < offset < FAR):
            raise IndexError(f"window {window} lies outside the series")
        piece, first = place[4 * at], place[4 * at + 1]
        size, length = place[4 * at + 2], place[4 * at + 3]
        if not 0 <= piece < len(pieces) or not isinstance(pieces[piece], tuple):
            raise IndexError(f"window {window} lies outside the pieces")
        given, bits, run.bit = <tuple>pieces[piece]
        if not cnp.PyArray_ISCARRAY_RO(<cnp.ndarray?>given) or not _has_loop(given):
            return False
        values = _plain(given, 1)
        count = cnp.PyArray_DIM(values, 0)
        if not (0 <= first <= count and 0 <= length <= size <= (count - first) // width):
            raise IndexError(f"window {window} lies outside its piece")
        run.valid = NULL
        if bits is not None:
            valid = _plain(bits, 1)
            if not 0 <= run.bit <= 8 * cnp.PyArray_NBYTES(valid) - count:
                raise IndexError("a piece has more values than bits")
            run.valid = <const uint8_t *>cnp.PyArray_BYTES(valid)
        begin += offset
        run.low = min(max(-begin, 0), steps)
        run.high = min(max(length - begin, run.low), steps)
        run.values = cnp.PyArray_BYTES(values)
        run.is_float, run.itemsize = cnp.PyArray_ISFLOAT(values), cnp.PyArray_ITEMSIZE(values)
        for column in range(width):
            run.origin = first + column * size + begin
            to = cnp.PyArray_BYTES(target) + window * cnp.PyArray_STRIDE(target, 0)
            to += column * cnp.PyArray_STRIDE(target, 2)
            # A page of the file may have to come from the disk.
            with nogil:
                if kind == cnp.NPY_FLOAT:
                    _read(<float *>to, run)
                else:
                    _read(<double *>to, run)
    return True


# One column of one window. Steps `low` to `high` exist, and step 0 is `values[origin]`.
cdef struct Run:
    const char *values
    const uint8_t *valid
    int64_t bit
    int64_t origin
    int64_t low
    int64_t high
    int64_t steps
    int64_t stride
    int form
    int itemsize
    bint is_float


cdef bint _has_loop(cnp.ndarray values):
    return (
        (cnp.PyArray_ISFLOAT(values) or cnp.PyArray_ISSIGNED(values))
        and cnp.PyArray_ITEMSIZE(values) in (4, 8)
    )


cdef void _read(real *to, Run run) noexcept nogil:
    cdef int64_t step, bit
    cdef real missing = NAN if run.form == AS_STORED else 0
    for step in range(run.low):
        to[step * run.stride] = 0
    for step in range(run.high, run.steps):
        to[step * run.stride] = 0
    if run.is_float and run.itemsize == 4:
        _convert(to, <float *>run.values, run)
    elif run.is_float:
        _convert(to, <double *>run.values, run)
    elif run.itemsize == 4:
        _convert(to, <int32_t *>run.values, run)
    else:
        _convert(to, <int64_t *>run.values, run)
    if run.valid != NULL:
        for step in range(run.low, run.high):
            bit = run.bit + run.origin + step
            if not (run.valid[bit >> 3] >> (bit & 7)) & 1:
                to[step * run.stride] = missing


cdef inline void _convert(real *to, stored *values, Run run) noexcept nogil:
    cdef int64_t step
    cdef real value
    if run.form == AS_STORED:
        for step in range(run.low, run.high):
            to[step * run.stride] = <real>values[run.origin + step]
    elif run.form == ZEROED:
        for step in range(run.low, run.high):
            value = <real>values[run.origin + step]
            to[step * run.stride] = value if value == value else 0
    else:
        for step in range(run.low, run.high):
            value = <real>values[run.origin + step]
            to[step * run.stride] = value == value


cdef enum:
    MEASURE_MEAN
    MEASURE_STANDARD
    RESCALE

# The arguments of `measure` or `rescale`, checked.
cdef struct Scaling:
    int action
    bint is_double
    void *values
    void *observed
    void *loc
    void *scale
    int64_t windows
    int64_t steps
    int64_t width


def measure(values, observed, bint standard, loc, scale):
    _written(loc)
    _written(scale)
    _scale(MEASURE_STANDARD if standard else MEASURE_MEAN, values, observed, loc, scale)


def rescale(values, observed, loc, scale):
    _written(values)
    _scale(RESCALE, values, observed, loc, scale)


cdef int _scale(int action, values, observed, loc, scale) except -1:
    cdef cnp.ndarray first = _plain(values, 3)
    if cnp.PyArray_TYPE(first) not in (cnp.NPY_FLOAT, cnp.NPY_DOUBLE):
        raise TypeError("expected float32 or float64")
    if not (
        _is_like(_plain(observed, 3), first, 1)
        and _is_like(_plain(loc, 2), first, 2)
        and _is_like(_plain(scale, 2), first, 2)
    ):
        raise ValueError("the arrays differ in shape or dtype")
    cdef Scaling job
    job.action, job.is_double = action, cnp.PyArray_TYPE(first) == cnp.NPY_DOUBLE
    job.values, job.observed = cnp.PyArray_DATA(first), cnp.PyArray_DATA(observed)
    job.loc, job.scale = cnp.PyArray_DATA(loc), cnp.PyArray_DATA(scale)
    job.windows, job.steps = cnp.PyArray_DIM(first, 0), cnp.PyArray_DIM(first, 1)
    job.width = cnp.PyArray_DIM(first, 2)
    with nogil:
        if batchkit_has_avx2():
            _run_avx2(&job)
        else:
            _run(&job)
    return 0


cdef bint _is_like(cnp.ndarray array, cnp.ndarray model, int every):
    """Whether the array has the model's dtype, and every one, or every other, of its axes."""
    cdef int axis
    for axis in range(cnp.PyArray_NDIM(array)):
        if cnp.PyArray_DIM(array, axis) != cnp.PyArray_DIM(model, axis * every):
            return False
    return cnp.PyArray_EquivArrTypes(array, model)


cdef char *_written(cnp.ndarray array) except? NULL:
    if not cnp.PyArray_ISWRITEABLE(array):
        raise ValueError("an array to be written is read-only")
    return cnp.PyArray_BYTES(array)


cdef void _run_avx2 "batchkit_scale_avx2"(void *job) noexcept nogil:
    _run(<Scaling *>job)


cdef inline void _run(Scaling *job) noexcept nogil:
    if job.action == RESCALE and job.is_double:
        _rescale(job, <double *>job.values)
    elif job.action == RESCALE:
        _rescale(job, <float *>job.values)
    elif job.is_double:
        _measure(job, <double *>job.values)
    else:
        _measure(job, <float *>job.values)


# What is summed for each observed value: its absolute value, its distance from a centre, or the
# square of that distance.
cdef enum:
    SIZE
    DISTANCE
    SQUARE


cdef inline void _measure(Scaling *job, real *values) noexcept nogil:
    cdef real *observed = <real *>job.observed
    cdef real *loc = <real *>job.loc
    cdef real *scale = <real *>job.scale
    cdef int64_t steps = job.steps, width = job.width
    cdef int64_t window, column, step
    cdef double count, mean, spread
    cdef real *x
    cdef real *seen
    cdef real rounded
    for window in range(job.windows):
        for column in range(width):
            x = values + window * steps * width + column
            seen = observed + window * steps * width + column
            count, mean = _sum(seen, seen, steps, width, SIZE, 0), 0
            if job.action == MEASURE_STANDARD:
                step = 0
                while step < steps and seen[step * width] == 0:
                    step += 1
                if step < steps:
                    mean = x[step * width]
                mean += _sum(x, seen, steps, width, DISTANCE, mean) / count
                spread = sqrt(_sum(x, seen, steps, width, SQUARE, mean) / count)
            else:
                spread = _sum(x, seen, steps, width, SIZE, 0) / count
            rounded = <real>mean
            loc[window * width + column] = rounded if isfinite(rounded) else 0
            rounded = <real>spread
            scale[window * width + column] = rounded if isfinite(rounded) and rounded > 0 else 1


cdef inline double _sum(
    real *x, real *seen, int64_t steps, int64_t stride, int term, double centre
) noexcept nogil:
    # With a constant stride, the compiler adds several lanes in one instruction.
    if stride == 1:
        return _lanes(x, seen, steps, 1, term, centre)
    return _lanes(x, seen, steps, stride, term, centre)


cdef inline double _lanes(
    real *x, real *seen, int64_t steps, int64_t stride, int term, double centre
) noexcept nogil:
    cdef double lanes[LANES]
    cdef double total = 0
    cdef int64_t lane
    for lane in range(LANES):
        lanes[lane] = 0
    while steps >= LANES:
        for lane in range(LANES):
            lanes[lane] += _term(x[lane * stride], seen[lane * stride], term, centre)
        x += LANES * stride
        seen += LANES * stride
        steps -= LANES
    for lane in range(steps):
        lanes[lane] += _term(x[lane * stride], seen[lane * stride], term, centre)
    for lane in range(LANES):
        total += lanes[lane]
    return total


cdef inline double _term(double x, double seen, int term, double centre) noexcept nogil:
    if term == SIZE:
        return fabs(x)
    x = (x - centre) * seen
    return x * x if term == SQUARE else x


cdef inline void _rescale(Scaling *job, real *x) noexcept nogil:
    cdef real *seen = <real *>job.observed
    cdef real *loc = <real *>job.loc
    cdef real *scale = <real *>job.scale
    cdef int64_t steps = job.steps, width = job.width, window, step, at
    cdef real shift, by
    for window in range(job.windows):
        if width == 1:
            shift, by = loc[0], scale[0]
            for step in range(steps):
                x[step] = (x[step] - shift * seen[step]) / by
        else:
            for step in range(steps):
                for at in range(width):
                    x[step * width + at] = (
                        x[step * width + at] - loc[at] * seen[step * width + at]
                    ) / scale[at]
        x += steps * width
        seen += steps * width
        loc += width
        scale += width


def lag(history, starts, out):
    cdef cnp.ndarray source = _plain(history, 3), target = _plain(out, 4)
    cdef int64_t windows = cnp.PyArray_DIM(target, 0), steps = cnp.PyArray_DIM(target, 1)
    cdef int64_t lags = cnp.PyArray_DIM(target, 2), held = cnp.PyArray_DIM(source, 1)
    cdef int64_t size = cnp.PyArray_DIM(target, 3) * cnp.PyArray_ITEMSIZE(target)
    cdef int64_t window, at, start = 0
    if not (
        cnp.PyArray_EquivArrTypes(source, target)
        and cnp.PyArray_DIM(source, 0) == windows
        and cnp.PyArray_DIM(source, 2) == cnp.PyArray_DIM(target, 3)
    ):
        raise ValueError("the history differs from out in shape or dtype")
    cdef const int64_t *begins = _integers(starts, lags)
    cdef const char *values = cnp.PyArray_BYTES(source)
    cdef char *to = _written(target)
    with nogil:
        for window in range(windows):
            for at in range(lags):
                start = begins[at]
                if not 0 <= start <= held - steps:
                    raise IndexError("a lag lies outside the history")
                _lay(to + at * size, values + start * size, steps, size, lags * size)
            to += steps * lags * size
            values += held * size

# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True
"""`_cut.with_numpy`, compiled. No argument is trusted: every index is checked before its use."""

cimport numpy as cnp
from libc.stdint cimport int64_t
from libc.string cimport memcpy, memset

cnp.import_array()

cdef enum:
    MOST_TRACKS = 4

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

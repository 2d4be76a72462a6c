# Part of _kernel.pyx: columns that are Python lists, and the commonest cast.

cdef extern from *:
    """
    #include <float.h>
    static int bk_narrow(float *target, const double *source, Py_ssize_t n) {
        int beyond = 0;
        for (Py_ssize_t i = 0; i < n; i++) {
            beyond |= (source[i] > FLT_MAX) | (source[i] < -FLT_MAX);
            target[i] = (float)source[i];
        }
        return !beyond;
    }
    """
    bint bk_narrow(float*, const double*, Py_ssize_t) nogil
    object PyArray_NewFromDescr(
        PyTypeObject*, cnp.dtype, int, cnp.npy_intp*, cnp.npy_intp*, void*, int, PyObject*
    )

cdef enum:
    ALIGNMENT = 64
    SMALL_ARRAY = 1 << 13

cdef object BYTE = np.dtype(np.uint8)


def without_none(list values):
    """The values that are not None, and their places."""
    cdef cnp.npy_intp n = len(values), i, found = 0
    cdef cnp.ndarray places = cnp.PyArray_EMPTY(1, &n, cnp.NPY_INT64, 0)
    cdef list present = []
    for i in range(min(n, len(values))):
        if values[i] is not None:
            present.append(values[i])
            (<int64_t*>cnp.PyArray_DATA(places))[found] = i
            found += 1
    return present, places if found == n else places[:found]


def spread(list values, cnp.ndarray places, Py_ssize_t size):
    """A list of `size` entries, with `values` at `places` and None elsewhere."""
    cdef list out = [None] * size
    cdef Py_ssize_t i
    if not are_row_numbers(<PyObject*>places, len(values)):
        return None
    cdef const int64_t* place = <const int64_t*>cnp.PyArray_DATA(places)
    for i in range(len(values)):
        if not 0 <= place[i] < size:
            return None
        out[place[i]] = values[i]
    return out


def as_dicts(list keys, list columns):
    """`[dict(zip(keys, row)) for row in zip(*columns)]`, for lists of one length."""
    cdef Py_ssize_t n = len(columns[0]) if columns else 0, i, j
    cdef dict model = dict.fromkeys(keys), sample
    cdef list samples = [None] * n
    for i in range(n):
        samples[i] = sample = model.copy()
        for j in range(min(len(keys), len(columns))):
            column = columns[j]
            if type(column) is not list or len(<list>column) != n:
                return None
            sample[keys[j]] = (<list>column)[i]
    return samples


cdef Py_ssize_t room_for(PyObject* value) noexcept:
    """In a block of small arrays; -1 for what does not belong there."""
    if BK_TYPE(value) != &PyArray_Type or not BK_CONTIGUOUS(value):
        return -1
    cdef Py_ssize_t size = cnp.PyArray_NBYTES(<cnp.ndarray>value)
    if size > SMALL_ARRAY or not cnp.PyArray_ISNUMBER(<cnp.ndarray>value):
        return -1
    if not cnp.PyArray_ISNOTSWAPPED(<cnp.ndarray>value):
        return -1
    return (max(size, 1) + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT


def copy_arrays(list values, empty):
    """Copies of small arrays of numbers, each aligned, in one block. None stays None."""
    cdef list copies = list(values)
    cdef Py_ssize_t total = 0, used = 0, room, i
    cdef cnp.ndarray array, block
    for value in copies:
        room = 0 if value is None else room_for(<PyObject*>value)
        if room < 0:
            return None
        total += room
    if not total:
        return None
    block = empty((total,), BYTE)
    for i in range(len(copies)):
        if copies[i] is None:
            continue
        array = <cnp.ndarray>copies[i]
        room = room_for(<PyObject*>array)
        if not 0 <= room <= total - used:
            return None
        memcpy(cnp.PyArray_BYTES(block) + used, cnp.PyArray_BYTES(array), cnp.PyArray_NBYTES(array))
        dtype = array.descr
        Py_INCREF(dtype)  # numpy takes this reference over.
        copy = PyArray_NewFromDescr(
            &PyArray_Type, dtype, cnp.PyArray_NDIM(array), cnp.PyArray_DIMS(array), NULL,
            cnp.PyArray_BYTES(block) + used, cnp.NPY_ARRAY_WRITEABLE, NULL,
        )
        cnp.set_array_base(copy, block)
        copies[i] = copy
        used += room
    return copies


def copy_word_arrays(list values):
    """Copies of object arrays that hold only text and None. None stays None."""
    cdef list copies = list(values)
    cdef Py_ssize_t i, j
    cdef cnp.ndarray array
    cdef PyObject* item
    for i in range(len(copies)):
        if copies[i] is None:
            continue
        if BK_TYPE(<PyObject*>copies[i]) != &PyArray_Type:
            return None
        if cnp.PyArray_TYPE(<cnp.ndarray>copies[i]) != cnp.NPY_OBJECT:
            return None
        copies[i] = array = cnp.PyArray_NewCopy(<cnp.ndarray>copies[i], cnp.NPY_CORDER)
        for j in range(cnp.PyArray_SIZE(array)):
            item = (<PyObject**>cnp.PyArray_DATA(array))[j]
            if item == NULL or not (type(<object>item) is str or <object>item is None):
                return None
    return copies


def narrow(cnp.ndarray array, cnp.ndarray out):
    """Round float64 to float32, unless a value lies beyond it."""
    cdef Py_ssize_t n = cnp.PyArray_SIZE(out)
    if cnp.PyArray_TYPE(array) != cnp.NPY_DOUBLE or cnp.PyArray_TYPE(out) != cnp.NPY_FLOAT:
        return False
    if not (cnp.PyArray_ISCARRAY_RO(array) and cnp.PyArray_ISCARRAY(out)):
        return False
    return cnp.PyArray_SIZE(array) == n and bk_narrow(
        <float*>cnp.PyArray_DATA(out), <const double*>cnp.PyArray_DATA(array), n
    )

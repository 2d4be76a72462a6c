# Part of _kernel.pyx: values that are not contiguous arrays, namely strided views and tensors.

cdef extern from *:
    """
    #define BK_MOST_AXES 64

    /* With a constant size, the compiler makes each copy one or two instructions. */
    #define BK_PLANE(size, step) \\
        for (npy_intp i = 0; i < rows; i++) { \\
            const char *from = source + i * row_stride; \\
            for (npy_intp j = 0; j < items; j++) memcpy(target + j * (size), from + j * (step), size); \\
            target += items * (size); \\
        } \\
        return target;
    #define BK_CASE(size) case size: if (stride == -size) { BK_PLANE(size, -size) } BK_PLANE(size, stride)

    static char *bk_copy_plane(
        char *target, const char *source, npy_intp rows, npy_intp row_stride, npy_intp items,
        npy_intp stride, npy_intp run
    ) {
        if (run == 3 && stride == -3 && items > 2) {
            /* A flipped picture. Four bytes are quicker to move than three, and between the ends
               of a row the fourth is another pixel's, on both sides. */
            for (npy_intp i = 0; i < rows; i++, target += 3 * items) {
                const char *from = source + i * row_stride;
                memcpy(target, from, 3);
                for (npy_intp j = 3; j < 3 * (items - 1); j += 3) memcpy(target + j, from - j, 4);
                memcpy(target + 3 * (items - 1), from - 3 * (items - 1), 3);
            }
            return target;
        }
        switch (run) {
            BK_CASE(1) BK_CASE(2) BK_CASE(3) BK_CASE(4) BK_CASE(8) BK_CASE(12)
            default: BK_PLANE(run, stride)
        }
    }

    /* Copy runs of `run` bytes, none of the `ndim` (at least 2) axes being empty. */
    static char *bk_copy_runs(
        char *target, const char *source, int ndim, const npy_intp *dims, const npy_intp *strides,
        npy_intp run
    ) {
        if (ndim == 2) {
            return bk_copy_plane(target, source, dims[0], strides[0], dims[1], strides[1], run);
        }
        for (npy_intp i = 0; i < dims[0]; i++) {
            const char *from = source + i * strides[0];
            target = bk_copy_runs(target, from, ndim - 1, dims + 1, strides + 1, run);
        }
        return target;
    }

    /* The structures of DLPack 1, as far as they are used here. */
    typedef struct {
        char *data;
        int32_t device_type, device_id, ndim;
        uint8_t code, bits;
        uint16_t lanes;
        int64_t *shape, *strides;
        uint64_t byte_offset;
    } bk_tensor;
    typedef struct {
        uint32_t major, minor;
        void *previous, *allocate, *to_managed, *from_managed;
        int (*describe)(void *, bk_tensor *);
    } bk_exchange;
    """
    enum: BK_MOST_AXES
    char* bk_copy_runs(
        char*, const char*, int, const cnp.npy_intp*, const cnp.npy_intp*, cnp.npy_intp
    ) nogil
    ctypedef struct bk_tensor:
        char* data
        int32_t device_type, ndim
        unsigned char code, bits
        unsigned short lanes
        int64_t* shape
        int64_t* strides
        uint64_t byte_offset
    ctypedef struct bk_exchange:
        unsigned int major
        int (*describe)(void*, bk_tensor*) noexcept
    void PyErr_Clear()
    object PyArray_NewFromDescr(
        PyTypeObject*, cnp.dtype, int, cnp.npy_intp*, cnp.npy_intp*, void*, int, PyObject*
    )

cdef enum:
    DLPACK_CPU = 1


cdef void copy_strided(
    char* target, PyObject* array, Py_ssize_t skip, Py_ssize_t count, bint hold_gil
) noexcept:
    """Write `count` entries of an array's first axis, from `skip` on, in C order."""
    cdef cnp.npy_intp dims[BK_MOST_AXES + 2]
    cdef cnp.npy_intp strides[BK_MOST_AXES + 2]
    cdef const cnp.npy_intp* given = cnp.PyArray_STRIDES(<cnp.ndarray>array)
    cdef const char* source = BK_DATA(array) + skip * given[0]
    cdef cnp.npy_intp run = cnp.PyArray_ITEMSIZE(<cnp.ndarray>array), size = run, length
    cdef int axis, end = BK_MOST_AXES + 2, first = end
    # From the last axis on, join each to the run of bytes, or to the axis after it, where it can be.
    for axis in range(BK_NDIM(array) - 1, -1, -1):
        length = BK_DIMS(array)[axis] if axis else count
        size *= length
        if length == 1:
            continue
        if first == end and given[axis] == run:
            run *= length
        elif first < end and given[axis] == dims[first] * strides[first]:
            dims[first] *= length
        else:
            first -= 1
            dims[first], strides[first] = length, given[axis]
    if size == 0:
        return
    while first > end - 2:
        first -= 1
        dims[first], strides[first] = 1, 0
    # It takes several times as long as a plain copy of as many bytes.
    if hold_gil or size < LARGE_COPY // 4:
        bk_copy_runs(target, source, end - first, dims + first, strides + first, run)
    else:
        with nogil:
            bk_copy_runs(target, source, end - first, dims + first, strides + first, run)


cdef inline Py_ssize_t copy_or_note(
    Piece* piece, char* target, PyObject* array, Py_ssize_t size, bint hold_gil
) noexcept:
    """Copy a strided array now, or note a contiguous one in `piece`. Gives the pieces noted."""
    if BK_CONTIGUOUS(array):
        piece[0] = Piece(BK_DATA(array), target, size)
        return 1
    copy_strided(target, array, 0, BK_DIMS(array)[0], hold_gil)
    return 0


cdef const bk_exchange* exchange_for(list tensors, capsule, tuple refusals) except? NULL:
    """DLPack's table of C functions, if the tensors are of one type and none is refused."""
    if not tensors or not PyCapsule_IsValid(capsule, "dlpack_exchange_api"):
        return NULL
    cdef const bk_exchange* table = <bk_exchange*>PyCapsule_GetPointer(capsule, "dlpack_exchange_api")
    if table.major != 1 or table.describe == NULL:
        return NULL
    kind = type(tensors[0])
    for value in tensors:
        if type(value) is not kind:
            return NULL
        for refuses in refusals:
            if refuses(value):
                return NULL
    return table


cdef struct View:
    char* data
    int ndim
    int code
    bint contiguous
    cnp.npy_intp dims[MAX_DEPTH]
    cnp.npy_intp strides[MAX_DEPTH]


cdef bint describe(const bk_exchange* table, value, Py_ssize_t itemsize, View* view) noexcept:
    """Fill in `view`, if `value` is in host memory and has items of this size."""
    cdef bk_tensor tensor
    cdef Py_ssize_t size = itemsize
    cdef int axis
    if table.describe(<void*>value, &tensor) != 0:
        PyErr_Clear()
        return False
    if tensor.device_type != DLPACK_CPU or tensor.bits != 8 * itemsize or tensor.lanes != 1:
        return False
    if tensor.ndim > MAX_DEPTH or (tensor.ndim and tensor.strides == NULL):
        return False
    view.ndim, view.code, view.contiguous = tensor.ndim, tensor.code, True
    for axis in range(tensor.ndim - 1, -1, -1):
        view.dims[axis], view.strides[axis] = tensor.shape[axis], tensor.strides[axis] * itemsize
        view.contiguous &= view.dims[axis] == 1 or view.strides[axis] == size
        size *= view.dims[axis]
    if tensor.data == NULL and size:
        return False
    # Any address will do for no bytes, but numpy takes NULL for a request to allocate.
    view.data = tensor.data + tensor.byte_offset if size else <char*>table
    return True


def view_tensors(list tensors, capsule, cnp.dtype dtype not None, tuple refusals):
    """Arrays over tensors in host memory, which are only to be read, and at once.

    `capsule` is their type's `__dlpack_c_exchange_api__`, and `dtype` is that of the first.
    `refusals` are functions of a tensor that must give False, for what DLPack does not describe.
    """
    cdef const bk_exchange* table = exchange_for(tensors, capsule, refusals)
    cdef View view
    cdef int code = -1
    if table == NULL or not plain(dtype):
        return None
    cdef list arrays = []
    for value in tensors:
        if not describe(table, value, dtype.itemsize, &view) or code not in (-1, view.code):
            return None
        code = view.code
        Py_INCREF(dtype)  # numpy takes this reference over.
        array = PyArray_NewFromDescr(
            &PyArray_Type, dtype, view.ndim, view.dims, view.strides, view.data, 0, NULL
        )
        cnp.set_array_base(array, value)
        arrays.append(array)
    return arrays


def stack_tensors(list tensors, capsule, cnp.dtype dtype not None, tuple refusals, empty):
    """`stack` of `view_tensors`, without making the arrays, if all are alike and contiguous."""
    cdef const bk_exchange* table = exchange_for(tensors, capsule, refusals)
    cdef Py_ssize_t n = len(tensors), i, size
    cdef View first, view
    cdef cnp.ndarray out
    cdef int axis
    if table == NULL or not plain(dtype) or not describe(table, tensors[0], dtype.itemsize, &first):
        return None
    cdef Piece* pieces = new_pieces(n)
    try:
        for i in range(n):
            if not describe(table, tensors[i], dtype.itemsize, &view) or not view.contiguous:
                return None
            if view.code != first.code or view.ndim != first.ndim:
                return None
            for axis in range(view.ndim):
                if view.dims[axis] != first.dims[axis]:
                    return None
            pieces[i].source = view.data
        # torch cannot be kept from resizing a tensor meanwhile, here or in its own functions.
        out = empty((n, *[first.dims[axis] for axis in range(first.ndim)]), dtype)
        size = bytes_from(out, 1)
        for i in range(n):
            pieces[i].target, pieces[i].size = cnp.PyArray_BYTES(out) + i * size, size
        copy_pieces(pieces, n, n * size)
    finally:
        PyMem_Free(pieces)
    return out

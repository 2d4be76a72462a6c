# Part of _kernel.pyx: all the usual fields of a batch in one call.
#
# Those are numbers, with a cast or with gaps, and values that cannot change. On a small batch, the
# Python calls for one such field take several times as long as its rows.

cdef extern from *:
    object PyArray_Scalar(void*, cnp.dtype, PyObject*)

cdef object SCRATCH = np.empty
# As in _core/_nulls.py.
cdef uint32_t NULL_FLOAT = 0x7FD6A000
cdef uint64_t NULL_DOUBLE = (<uint64_t>0x7FFAD400) << 32


cdef class Kinds:
    """What `usual_fields` needs of the modules that import this one."""

    cdef object Taken, Gapped, Kept, Made, Stack, Keep, join, plain_cast, filled_dtype
    cdef frozenset objects, unchanging

    def __init__(self, columns, rules, functions, frozenset objects, frozenset unchanging):
        self.Taken, self.Gapped, self.Kept, self.Made = columns
        self.Stack, self.Keep = rules
        self.join, self.plain_cast, self.filled_dtype = functions
        self.objects, self.unchanging = objects, unchanging


def usual_fields(
    dict columns not None, rule_of, path, bint all_paths, dict seen not None, dict lent not None,
    empty, Kinds kinds not None,
):
    """The batch's fields by key, and the keys whose columns are left to be collated.

    Without `all_paths`, only fields that have a rule are made. Their paths are added to `seen`.
    """
    cdef dict fields = columns.copy()
    cdef list left = []
    rule = None
    for key, node in columns.items():
        if rule_of is not None:
            name = key if type(key) is str and not path else kinds.join(path, key)
            rule = rule_of(name)
            seen[name] = None
        made = None
        if type(node) is kinds.Made:
            made = None if rule is None else node.array
        elif type(rule) is kinds.Stack:
            made = by_stack(node, rule.dtype, rule.missing, lent, empty, kinds)
        elif type(rule) is kinds.Keep:
            made = kept(node, kinds.unchanging, True, kinds)
        elif rule is None and all_paths:
            made = numbers(node, lent, empty, kinds)
            if made is None:
                made = kept(node, kinds.objects, False, kinds)
        if made is None:
            left.append(key)
        else:
            fields[key] = made
    return fields, left


cdef cnp.ndarray model_of(node, Kinds kinds):
    """The array that a column's first row lies in, if its rows are those of arrays of numbers."""
    if type(node) is kinds.Taken:
        found = first_values(node.parts, node.which)
        node = found[0] if found is not None and found[1] == 2 else None
    if BK_TYPE(<PyObject*>node) != &PyArray_Type or not BK_NDIM(<PyObject*>node):
        return None
    cdef cnp.ndarray array = <cnp.ndarray>node
    return array if cnp.PyArray_ISNUMBER(array) and cnp.PyArray_ISNOTSWAPPED(array) else None


cdef object numbers(node, dict lent, empty, Kinds kinds):
    """A column of numbers or of like arrays, stacked."""
    if type(node) is list:
        if not len(<list>node):
            return None
        first = (<list>node)[0]
        is_array = BK_TYPE(<PyObject*>first) == &PyArray_Type
        return stack(node, empty) if is_array or is_number(first) else None
    cdef cnp.ndarray model = model_of(node, kinds)
    if model is None:
        return None
    if model is not node:
        if node.form != "numpy":
            return node.stacked(empty)
        return taken(node.parts, node.which, node.rows, empty, None)
    if empty is SCRATCH:
        return model if cnp.PyArray_ISCARRAY_RO(model) else cnp.PyArray_NewCopy(model, cnp.NPY_CORDER)
    if lent.pop(<size_t><PyObject*>model, None) is not None:
        return model
    return copied(model, model.descr, empty)


cdef cnp.ndarray copied(cnp.ndarray array, dtype, empty):
    cdef cnp.ndarray out = empty(shape_of(cnp.PyArray_DIM(array, 0), array), dtype)
    cnp.PyArray_CopyInto(out, array)
    return out


cdef object cast(cnp.ndarray array, cnp.dtype dtype, empty, Kinds kinds):
    """`plain_cast`, with no call for the casts that models ask for."""
    cdef int source = cnp.PyArray_TYPE(array)
    if source == cnp.NPY_DOUBLE and dtype.type_num == cnp.NPY_FLOAT:
        out = empty(shape_of(cnp.PyArray_DIM(array, 0), array), dtype)
        return out if narrow(array, out) else None
    if source == dtype.type_num or (is_whole(source) and is_single_or_double(dtype.type_num)):
        return copied(array, dtype, empty)
    return kinds.plain_cast(array, dtype, empty)


cdef inline bint is_whole(int number) noexcept:
    return number == cnp.NPY_BOOL or cnp.PyTypeNum_ISINTEGER(number)


cdef inline bint is_single_or_double(int number) noexcept:
    return number == cnp.NPY_FLOAT or number == cnp.NPY_DOUBLE


cdef inline bint is_real(int number) noexcept:
    return is_whole(number) or is_single_or_double(number)


cdef object by_stack(node, cnp.dtype wanted, missing, dict lent, empty, Kinds kinds):
    if wanted is not None and not is_real(wanted.type_num):
        return None
    if missing is not None:
        return with_gaps(node, wanted, missing, lent, empty, kinds)
    rows = numbers(node, lent, empty if wanted is None else SCRATCH, kinds)
    return rows if wanted is None or rows is None else cast(rows, wanted, empty, kinds)


cdef object with_gaps(node, cnp.dtype wanted, missing, dict lent, empty, Kinds kinds):
    """`by_stack` for single numbers, with one of Python's in place of each None or null."""
    cdef cnp.ndarray rows, values, out, gap, places = None
    cdef cnp.npy_intp size = -1, one = 1
    if type(missing) is not float and type(missing) is not bool:
        if type(missing) is not int or not -EXACT_IN_DOUBLE <= missing <= EXACT_IN_DOUBLE:
            return None
    if type(node) is kinds.Gapped:
        node, places, size = node.present, node.places, node.size
    elif type(node) is list:
        size = len(<list>node)
        node, places = without_none(node)
    if type(node) is list:
        if not len(<list>node) or not is_number((<list>node)[0]):
            return None
        is_typed = isinstance((<list>node)[0], np.generic)
    else:
        rows = model_of(node, kinds)
        if rows is None or cnp.PyArray_NDIM(rows) != 1:
            return None
        is_typed = rows is node or node.form == "numpy"
    if places is not None and cnp.PyArray_SIZE(places) == size:
        places = None
    cdef bint in_place = wanted is None and places is None
    rows = numbers(node, lent, empty if in_place else SCRATCH, kinds)
    if rows is None or cnp.PyArray_NDIM(rows) != 1 or not cnp.PyArray_ISCARRAY_RO(rows):
        return None
    if not is_real(cnp.PyArray_TYPE(rows)):
        return None
    if places is None and not has_nulls(rows):
        return rows if in_place else cast(rows, wanted, empty, kinds)

    cdef cnp.dtype dtype = kinds.filled_dtype(rows.descr, is_typed, wanted, missing)
    if dtype is None or (wanted is None and dtype.type_num != cnp.PyArray_TYPE(rows)):
        return None
    if wanted is not None:
        values = cast(rows, dtype, empty if places is None else SCRATCH, kinds)
    else:
        values = rows
    if values is None:
        return None
    out = values if places is None else empty((size,), dtype)
    gap = cnp.PyArray_EMPTY(1, &one, dtype.type_num, 0)
    cnp.PyArray_FillWithScalar(gap, missing)
    if places is not None and not are_row_numbers(<PyObject*>places, cnp.PyArray_SIZE(values)):
        return None
    if dtype.itemsize == 8:
        is_done = fill_gaps(<uint64_t*>BK_DATA(<PyObject*>gap), rows, values, places, out)
    elif dtype.itemsize == 4:
        is_done = fill_gaps(<uint32_t*>BK_DATA(<PyObject*>gap), rows, values, places, out)
    elif dtype.itemsize == 2:
        is_done = fill_gaps(<uint16_t*>BK_DATA(<PyObject*>gap), rows, values, places, out)
    else:
        is_done = fill_gaps(<uint8_t*>BK_DATA(<PyObject*>gap), rows, values, places, out)
    return out if is_done else None


cdef bint has_nulls(cnp.ndarray rows) noexcept:
    cdef Py_ssize_t n = cnp.PyArray_SIZE(rows), i
    cdef const char* data = cnp.PyArray_BYTES(rows)
    if is_single_or_double(cnp.PyArray_TYPE(rows)):
        for i in range(n):
            if is_null(data, i, cnp.PyArray_TYPE(rows)):
                return True
    return False


cdef inline bint is_null(const char* data, Py_ssize_t at, int number) noexcept:
    if number == cnp.NPY_DOUBLE:
        return (<const uint64_t*>data)[at] == NULL_DOUBLE
    return number == cnp.NPY_FLOAT and (<const uint32_t*>data)[at] == NULL_FLOAT


cdef bint fill_gaps(
    number_t* gap, cnp.ndarray rows, cnp.ndarray values, cnp.ndarray places, cnp.ndarray out
) noexcept:
    """Put `values`, which were cast from `rows`, at their `places`, and `gap` everywhere else."""
    cdef Py_ssize_t n = cnp.PyArray_SIZE(values), size = cnp.PyArray_SIZE(out), i, at
    cdef number_t* target = <number_t*>cnp.PyArray_BYTES(out)
    cdef const number_t* value = <const number_t*>cnp.PyArray_BYTES(values)
    cdef const char* stored = cnp.PyArray_BYTES(rows)
    cdef const int64_t* place = NULL
    cdef number_t filler = gap[0]
    cdef int number = cnp.PyArray_TYPE(rows)
    if cnp.PyArray_SIZE(rows) != n:
        return False
    if places is not None:
        place = <const int64_t*>cnp.PyArray_BYTES(places)
        for i in range(size):
            target[i] = filler
    for i in range(n):
        at = i if place == NULL else place[i]
        if <size_t>at >= <size_t>size:
            return False
        target[at] = filler if is_null(stored, i, number) else value[i]
    return True


cdef object kept(node, frozenset types, bint takes_numbers, Kinds kinds):
    """A column as a list of its own, if it is text, or values of these types."""
    cdef PyTypeObject* known = NULL
    if type(node) is list:
        for value in <list>node:
            if BK_TYPE(<PyObject*>value) != known and value is not None:
                # A metaclass could make any class equal to one of them.
                if type(type(value)) is not type or type(value) not in types:
                    return None
                known = BK_TYPE(<PyObject*>value)
        return (<list>node).copy()
    if type(node) is kinds.Kept:
        return node.values if node.own else None
    if type(node) is kinds.Gapped:
        if type(node.present) is kinds.Kept and not takes_numbers:
            return None
        values = kept(node.present, types, takes_numbers, kinds)
        return None if values is None else spread(values, node.places, node.size)
    is_taken = type(node) is kinds.Taken
    if not (is_taken and node.form in ("str", "bytes")):
        array = model_of(node, kinds) if takes_numbers else None
        if array is None or BK_NDIM(<PyObject*>array) != 1:
            return None
    return take_values(node.parts, node.which, node.rows, node.form) if is_taken else entries(node)


def as_objects(list values, Kinds kinds not None):
    """A copy of the list, if its values are no numbers and cannot change."""
    return kept(values, kinds.objects, False, kinds)


def take_values(list parts, which, cnp.ndarray rows, str form):
    """`Taken.values`, for text and for rows of one shape."""
    if form == "str" or form == "bytes":
        return take_strings(parts, which, rows, form == "str")
    cdef cnp.ndarray array = taken(parts, which, rows, SCRATCH, None)
    if array is None:
        return None
    if form == "python" or (cnp.PyArray_NDIM(array) == 1 and cnp.PyArray_ISSTRING(array)):
        return array.tolist()
    return entries(array) or list(array)


def entries(cnp.ndarray array not None):
    """`list(array)` for single numbers."""
    cdef Py_ssize_t i
    if BK_TYPE(<PyObject*>array) != &PyArray_Type or cnp.PyArray_NDIM(array) != 1:
        return None
    if not cnp.PyArray_ISNUMBER(array):
        return None
    cdef list values = [None] * cnp.PyArray_DIM(array, 0)
    # Making a scalar starts no garbage collection, so the array stays as it is.
    for i in range(min(len(values), cnp.PyArray_SIZE(array))):
        values[i] = PyArray_Scalar(cnp.PyArray_GETPTR1(array, i), array.descr, <PyObject*>array)
    return values

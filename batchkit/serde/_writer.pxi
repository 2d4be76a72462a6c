# Writes the bytes that `Encoder` would, and asks it for the node of any value that is not known here.
# A value is what the user gave. A node is what `Encoder` makes of one: msgpack's own types alone.

cdef enum:
    ROOM = 16384
    LONG = 4096  # From so many bytes on, data is a piece of its own, and is not copied here.
    NODE = -1  # In place of a depth.


class Written(list):
    """A node that is written already, as pieces of bytes."""


cdef struct Step:
    # One step of the way from the root. Few values are asked for their path, so it is made late.
    Step* before
    PyObject* key  # NULL in a list or a tuple.
    Py_ssize_t at


cdef inline bint is_short_integer(value) except -1:
    cdef int overflow = type(value) is not int
    if not overflow:
        PyLong_AsLongLongAndOverflow(value, &overflow)
    return not overflow


cdef object way_of(value):
    """For a numpy number, all that precedes its data. Else its name and its splitter, or None."""
    cdef cnp.dtype dtype
    if found := splitter(type(value)):
        return found[0].encode(), found[1]
    if isinstance(value, cnp.generic):
        dtype = cnp.PyArray_DescrFromScalar(value)
        if is_number(dtype) and <object>dtype.typeobj is type(value):
            try:
                node = [tag("scalar"), describe(dtype), bytes(dtype.itemsize)]
            except ValueError:
                return None
            return packb(node)[: -dtype.itemsize]
    return None


cdef class Writer:
    cdef unsigned char* buffer
    cdef Py_ssize_t used
    cdef list pieces
    cdef object encoder, root
    cdef Py_ssize_t inline_bytes
    cdef dict ways  # What `way_of` gave, by type, and for numpy's times also by unit.
    # What was last asked for, since a column repeats it.
    cdef object dtype, description, kind, way, zone, zone_parts

    def __dealloc__(self):
        PyMem_Free(self.buffer)

    cdef int flush(self) except -1:
        if self.used:
            self.pieces.append(PyBytes_FromStringAndSize(<char*>self.buffer, self.used))
            self.used = 0
        return 0

    cdef inline int head(self, unsigned char code, uint64_t number, int size) except -1:
        """A byte, and then `size` bytes of a number."""
        cdef int at
        if self.used > ROOM - 9:
            self.flush()
        cdef unsigned char* out = self.buffer + self.used
        out[0] = code
        for at in range(size):
            out[size - at] = <unsigned char>(number >> 8 * at)
        self.used += size + 1
        return 0

    cdef inline int copy(self, const void* data, Py_ssize_t size) except -1:
        if size > ROOM - self.used:
            self.flush()
            if size > ROOM:
                self.pieces.append(PyBytes_FromStringAndSize(<const char*>data, size))
                return 0
        memcpy(self.buffer + self.used, data, size)
        self.used += size
        return 0

    cdef int piece(self, data) except -1:
        if type(data) is bytes and PyBytes_GET_SIZE(data) < LONG:
            return self.copy(PyBytes_AS_STRING(data), PyBytes_GET_SIZE(data))
        self.flush()
        self.pieces.append(data)
        return 0

    cdef inline int sized(self, unsigned char code, Py_ssize_t size) except -1:
        """`code` announces a size of two bytes, and the next code one of four."""
        if size < 1 << 16:
            return self.head(code, size, 2)
        if <uint64_t>size >> 32:
            raise Declined
        return self.head(code + 1, size, 4)

    cdef inline int items_head(self, Py_ssize_t count) except -1:
        return self.head(0x90 | count, 0, 0) if count < 16 else self.sized(0xDC, count)

    cdef int integer(self, long long n) except -1:
        if -32 <= n < 128:
            return self.head(<unsigned char>n, 0, 0)
        if n > 0:
            if n < 1 << 16:
                return self.head(0xCC, n, 1) if n < 256 else self.head(0xCD, n, 2)
            return self.head(0xCF, n, 8) if n >> 32 else self.head(0xCE, n, 4)
        if n >= -32768:
            return self.head(0xD0, n, 1) if n >= -128 else self.head(0xD1, n, 2)
        return self.head(0xD3, n, 8) if ~n >> 31 else self.head(0xD2, n, 4)

    cdef inline int text(self, value) except -1:
        cdef Py_ssize_t size
        cdef const char* data = PyUnicode_AsUTF8AndSize(value, &size)
        if size < 32:
            self.head(0xA0 | size, 0, 0)
        elif size < 256:
            self.head(0xD9, size, 1)
        else:
            self.sized(0xDA, size)
        return self.copy(data, size)

    cdef int binary(self, data) except -1:
        cdef Py_ssize_t size = len(data)
        if size < 256:
            self.head(0xC4, size, 1)
        else:
            self.sized(0xC5, size)
        return self.piece(data)

    cdef int extension_head(self, Py_ssize_t size) except -1:
        """A tag has from 3 to 15 bytes."""
        if size == 4 or size == 8:
            return self.head(0xD5 + size // 4, CODE, 1)
        return self.head(0xC7, size << 8 | CODE, 2)

    cdef int tagged(self, bytes name, Py_ssize_t parts) except -1:
        self.items_head(parts + 1)
        self.extension_head(len(name) + 1)
        self.head(FORMAT, 0, 0)
        return self.copy(PyBytes_AS_STRING(name), len(name))

    cdef inline int write(self, value, int depth, Step* step) except -1:
        cdef long long number
        cdef double real
        cdef int overflow
        cdef PyObject* kind = <PyObject*>(<PyObject*>value).ob_type
        if kind == <PyObject*>str:
            return self.text(value)
        if kind == <PyObject*>int:
            number = PyLong_AsLongLongAndOverflow(value, &overflow)
            return self.piece(self.encoder._packed(value)) if overflow else self.integer(number)
        if kind == <PyObject*>float:
            real = PyFloat_AS_DOUBLE(value)
            memcpy(&number, &real, 8)
            return self.head(0xCB, number, 8)
        if value is None or value is False or value is True:
            return self.head(0xC0 if value is None else 0xC2 + (value is True), 0, 0)
        if kind == <PyObject*>bytes:
            return self.binary(value)
        if kind == <PyObject*>dict:
            return self.mapping(value, depth, step)
        if kind == <PyObject*>list or kind == <PyObject*>tuple:
            is_tagged = kind == <PyObject*>tuple and depth != NODE
            return self.items(b"tuple" if is_tagged else None, value, depth, step)
        return self.node(value) if depth == NODE else self.other(value, depth, step)

    cdef int items(self, bytes name, items, int depth, Step* before) except -1:
        cdef Step step = Step(before, NULL, 0)
        cdef Py_ssize_t at, count = PySequence_Fast_GET_SIZE(items)
        if depth >= DEEPEST:
            raise RecursionError
        if name is None:
            self.items_head(count)
        else:
            self.tagged(name, count)
        for at in range(count):
            if PySequence_Fast_GET_SIZE(items) != count:
                raise Declined
            step.at, item = at, <object>PySequence_Fast_GET_ITEM(items, at)
            self.write(item, depth + (depth != NODE), &step)
        return 0

    cdef int mapping(self, dict fields, int depth, Step* before) except -1:
        cdef Step step = Step(before, NULL, 0)
        cdef PyObject* part
        cdef Py_ssize_t at = 0, left
        cdef bint has_numbers = False
        if depth >= DEEPEST:
            raise RecursionError
        while depth != NODE and PyDict_Next(fields, &at, &step.key, NULL):
            if is_short_integer(<object>step.key):
                has_numbers = True
            elif type(<object>step.key) is not str:
                node = self.encoder._mapping(fields, self.path(before), depth)
                return self.write(node, NODE, NULL)
        at, left = 0, len(fields)
        if has_numbers:
            self.tagged(b"dict", 2 * left)
        elif left < 16:
            self.head(0x80 | left, 0, 0)
        else:
            self.sized(0xDE, left)
        while left >= 0 and PyDict_Next(fields, &at, &step.key, &part):
            key, item = <object>step.key, <object>part
            if depth != NODE and type(key) is not str and not (has_numbers and type(key) is int):
                raise Declined
            self.write(key, NODE, NULL)
            self.write(item, depth + (depth != NODE), &step)
            left -= 1
        if left:
            raise Declined
        return 0

    cdef int node(self, node) except -1:
        kind = type(node)
        if kind is memoryview:
            return self.binary(node)
        if kind is Written:
            for piece in node:
                self.piece(piece)
            return 0
        if kind is ExtType and node[0] == EXT_CODE and 2 < len(node[1]) < 16:
            self.extension_head(len(node[1]))
            return self.piece(node[1])
        return self.piece(self.encoder._packed(node))

    cdef int other(self, value, int depth, Step* step) except -1:
        cdef cnp.PyDatetimeScalarObject* scalar = <cnp.PyDatetimeScalarObject*><PyObject*>value
        cdef object kind = type(value)
        if kind is cnp.ndarray:
            if self.array(value):
                return 0
        elif depth < DEEPEST and (kind is self.kind or kind not in <dict>by_class):
            if kind is not self.kind:
                if kind is datetime:
                    return self.moment(value, depth, step)
                if kind is datetime64 or kind is timedelta64:
                    kind = kind, <int>scalar.obmeta.base, scalar.obmeta.num
                if kind not in self.ways:
                    self.ways[kind] = way_of(value)
                self.kind, self.way = kind, self.ways[kind]
            way = self.way
            if type(way) is bytes:  # It ends with the size, and any number lies where a time does.
                self.copy(PyBytes_AS_STRING(way), PyBytes_GET_SIZE(way))
                return self.copy(&scalar.obval, PyBytes_AS_STRING(way)[PyBytes_GET_SIZE(way) - 1])
            if way is not None:
                return self.items(way[0], <list?>way[1](value), depth, step)
        return self.write(self.encoder.node(value, self.path(step), depth), NODE, NULL)

    cdef object path(self, Step* step):
        if step == NULL:
            return self.root
        return join(self.path(step.before), step.at if step.key == NULL else <object>step.key)

    cdef object described(self, cnp.dtype dtype):
        if dtype is not self.dtype:
            self.description = describe(dtype)
            self.dtype = dtype
        return self.description

    cdef bint array(self, cnp.ndarray array) except -1:
        if not is_number(array.descr) or cnp.PyArray_NDIM(array) > MOST_AXES:
            return False
        if cnp.PyArray_NBYTES(array) > self.inline_bytes:
            return False
        if subclasses and id(array) in subclasses:
            return False
        description, shape = self.described(array.descr), (<object>array).shape
        array = cnp.PyArray_GETCONTIGUOUS(array)
        if cnp.PyArray_NBYTES(array) < LONG:
            data = PyBytes_FromStringAndSize(cnp.PyArray_BYTES(array), cnp.PyArray_NBYTES(array))
        else:
            data = memoryview(array.ravel().view("u1"))
        self.tagged(b"array", 4)
        self.text(description)
        self.items(None, shape, NODE, NULL)
        self.binary(data)
        check = checksum(description, shape, data) if self.encoder._checksums else None
        self.write(check, NODE, NULL)
        return True

    cdef int moment(self, dt.datetime value, int depth, Step* step) except -1:
        zone = value.tzinfo
        is_fixed = zone is None or type(zone) is timezone
        if self.zone_parts is None or zone is not self.zone:
            self.zone_parts = zone_parts(value)
            self.zone = zone
        offset, name = self.zone_parts
        self.tagged(b"datetime", 10)
        self.integer(dt.datetime_year(value))
        self.integer(dt.datetime_month(value))
        self.integer(dt.datetime_day(value))
        self.integer(dt.datetime_hour(value))
        self.integer(dt.datetime_minute(value))
        self.integer(dt.datetime_second(value))
        self.integer(dt.datetime_microsecond(value))
        self.integer(PyDateTime_DATE_GET_FOLD(value))
        if is_fixed or (offset := value.utcoffset()) is None:
            self.write(offset, NODE, NULL)
        else:
            self.integer(
                (dt.timedelta_days(offset) * 86_400LL + dt.timedelta_seconds(offset)) * 1_000_000
                + dt.timedelta_microseconds(offset)
            )
        return self.write(name, depth + 1, step)


def write(encoder, value, path, int depth):
    cdef Writer writer = Writer.__new__(Writer)
    writer.buffer = <unsigned char*>PyMem_Malloc(ROOM)
    if writer.buffer == NULL:
        raise MemoryError
    writer.encoder, writer.root, writer.pieces = encoder, path, []
    writer.ways, writer.inline_bytes = {}, encoder._inline_bytes
    writer.write(value, depth, NULL)
    writer.flush()
    return writer.pieces

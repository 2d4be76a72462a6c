# Builds values straight from their bytes, which may be damaged or hostile. Any exception means that
# this has declined. `Decoder` then reads the bytes itself, and says what is wrong with them.

cdef enum:
    KNOWN = 1024

# Short texts by a hash of their bytes. Keys and labels repeat, and then are neither made nor hashed.
cdef list known = [""] * KNOWN


cdef dict few_plain_pairs(list parts):
    """The dict of keys and values in turn, unless its keys need checking."""
    cdef dict fields = {}
    cdef Py_ssize_t at
    if len(parts) % 2 or len(parts) > 2 * MAX_EQUAL_HASHES:
        return None
    for at in range(0, len(parts), 2):
        if type(parts[at]) is not int and type(parts[at]) is not str:
            return None
        fields[parts[at]] = parts[at + 1]
    return fields


cdef class Reader:
    cdef const unsigned char* start
    cdef const unsigned char* at
    cdef const unsigned char* end
    cdef Py_ssize_t room  # Each item takes a byte, so all lists together have no more than this.
    cdef object data, decoder, batcher
    cdef dict dtypes  # By description.
    # What was last asked for, since a column repeats it.
    cdef object offset, name, zone, span
    cdef cnp.dtype dtype  # Of the last numpy number, whose data followed these bytes.
    cdef const unsigned char* head
    cdef Py_ssize_t head_size

    cdef inline const unsigned char* take(self, uint64_t size) except NULL:
        if size > <uint64_t>(self.end - self.at):
            raise Declined
        self.at += size
        return self.at - size

    cdef inline uint64_t number(self, int size) except? 0xC1C1:
        cdef const unsigned char* data = self.take(size)
        cdef uint64_t number = 0
        cdef int at
        for at in range(size):
            number = number << 8 | data[at]
        return number

    cdef object read(self, int depth):
        cdef unsigned char code = self.take(1)[0]
        cdef uint64_t bits
        cdef double real
        if code < 0x80 or code >= 0xE0:
            return <int8_t>code
        if code < 0x90:
            return self.mapping(code & 15, depth)
        if code == 0x93 and 0 < self.head_size <= self.end - self.at and depth < DEEPEST:
            if not memcmp(self.at, self.head, self.head_size):
                self.at += self.head_size
                return self.numpy_number(self.take(self.dtype.itemsize))
        if code < 0xA0:
            return self.items(code & 15, depth)
        if code < 0xC0:
            return self.short_text(code & 31)
        if code == 0xC0:
            return None
        elif code == 0xC2 or code == 0xC3:
            return code == 0xC3
        elif code == 0xC4 or code == 0xC5 or code == 0xC6:
            bits = self.number(1 << code - 0xC4)
            return PyBytes_FromStringAndSize(<const char*>self.take(bits), bits)
        elif code == 0xCB:
            bits = self.number(8)
            memcpy(&real, &bits, 8)
            return real
        elif code == 0xCC:
            return <long>self.number(1)
        elif code == 0xCD:
            return <long>self.number(2)
        elif code == 0xCE:
            return <int64_t>self.number(4)
        elif code == 0xCF:
            return self.number(8)
        elif code == 0xD0:
            return <int8_t>self.number(1)
        elif code == 0xD1:
            return <int16_t>self.number(2)
        elif code == 0xD2:
            return <int32_t>self.number(4)
        elif code == 0xD3:
            return <int64_t>self.number(8)
        elif code == 0xD9 or code == 0xDA or code == 0xDB:
            bits = self.number(1 << code - 0xD9)
            return PyUnicode_DecodeUTF8(<const char*>self.take(bits), bits, NULL)
        elif code == 0xDC or code == 0xDD:
            return self.items(self.number(2 << code - 0xDC), depth)
        elif code == 0xDE or code == 0xDF:
            return self.mapping(self.number(2 << code - 0xDE), depth)
        raise Declined

    cdef inline object short_text(self, Py_ssize_t size):
        cdef const unsigned char* data = self.take(size)
        cdef Py_ssize_t place = 0
        if size:
            place = size + 7 * data[0] + 53 * data[size >> 1] + 331 * data[size - 1]
            place = (place + 131 * data[size * 3 >> 2]) & KNOWN - 1
        text = known[place]
        if PyUnicode_GET_LENGTH(text) != size or memcmp(PyUnicode_1BYTE_DATA(text), data, size):
            text = PyUnicode_DecodeUTF8(<const char*>data, size, NULL)
            if PyUnicode_IS_COMPACT_ASCII(text):
                known[place] = text
        return text

    cdef object mapping(self, uint64_t count, int depth):
        cdef dict fields = {}
        if depth >= DEEPEST:
            raise Declined
        for _ in range(count):
            key = self.read(DEEPEST)
            if type(key) is not str:
                raise Declined
            fields[key] = self.read(depth + 1)
        return fields

    cdef list listed(self, uint64_t count, int depth):
        cdef Py_ssize_t at
        if count > <uint64_t>self.room:
            raise Declined
        self.room -= count
        cdef list items = PyList_New(count)
        for at in range(<Py_ssize_t>count):
            item = self.read(depth + 1)
            Py_INCREF(item)
            PyList_SET_ITEM(items, at, item)
        return items

    cdef object items(self, uint64_t count, int depth):
        cdef unsigned char code = self.at[0] if count and self.at < self.end else 0
        cdef const unsigned char* head = self.at
        cdef uint64_t size
        if depth >= DEEPEST:
            raise Declined
        if code != 0xC7 and code != 0xD6 and code != 0xD7:
            return self.listed(count, depth)
        self.at += 1
        size = self.number(1) if code == 0xC7 else 4 << code - 0xD6
        if not 1 < size < 32 or self.number(2) != <uint64_t>(CODE << 8 | FORMAT):
            raise Declined
        return self.tagged(self.short_text(size - 1), count - 1, depth, head)

    cdef object tagged(self, str kind, uint64_t count, int depth, const unsigned char* head):
        if count == 2 and kind == "scalar":
            return self.scalar(depth, head)
        if count == 4 and kind == "array":
            return self.array(depth)
        if count == 10 and kind == "datetime":
            return self.moment()
        if kind == "tuple":
            return tuple(self.listed(count, depth))
        if (build := (<dict>BUILDERS).get(kind)) is not None:
            return build(*self.listed(count, depth))
        handle, batcher = getattr(self.decoder, self.decoder.kinds[kind]), self.batcher
        if kind == "objects":  # What an object array holds stays on the host with it.
            self.batcher = None
        node = self.listed(count, depth)
        self.batcher = batcher
        if kind == "dict" and (fields := few_plain_pairs(node)) is not None:
            return fields
        node.insert(0, kind)
        return handle(node, BUILT, depth)

    cdef cnp.dtype parsed(self, description):
        if type(description) is not str:
            return parse(description)
        if (dtype := self.dtypes.get(description)) is None:
            dtype = self.dtypes[description] = parse(description)
        return dtype

    cdef const unsigned char* binary(self, uint64_t size) except NULL:
        cdef unsigned char code = self.take(1)[0]
        if not 0xC4 <= code <= 0xC6 or self.number(1 << code - 0xC4) != size:
            raise Declined
        return self.take(size)

    cdef object array(self, int depth):
        description = self.read(depth + 1)
        cdef cnp.dtype dtype = self.parsed(description)
        shape, size = checked_shape(self.read(depth + 1)), <object>dtype.itemsize
        for length in shape:
            size *= length
        cdef const unsigned char* data = self.binary(size)
        first, check = data - self.start, self.read(DEEPEST)
        if check is not None:
            if check != checksum(description, shape, self.data[first : first + size]):
                raise Declined
        cdef cnp.ndarray array = aligned(shape, dtype)
        memcpy(cnp.PyArray_BYTES(array), data, <size_t>size)
        return array if self.batcher is None else self.batcher._wrap_leaf(array, "")

    cdef object scalar(self, int depth, const unsigned char* head):
        description = self.read(depth + 1)
        cdef cnp.dtype dtype = self.parsed(description)
        cdef const unsigned char* data = self.binary(dtype.itemsize)
        if not is_number(dtype):
            raw = PyBytes_FromStringAndSize(<const char*>data, dtype.itemsize)
            return self.decoder._scalar([None, description, raw], BUILT, depth)
        self.dtype, self.head, self.head_size = dtype, head, data - head
        return self.numpy_number(data)

    cdef inline object numpy_number(self, const unsigned char* data):
        cdef double[2] item
        memcpy(item, data, self.dtype.itemsize)
        return PyArray_Scalar(item, self.dtype, NULL)

    cdef object moment(self):
        cdef int[8] n
        cdef int at
        for at in range(8):
            part = self.read(DEEPEST)
            if type(part) is not int:
                raise Declined
            n[at] = part
        offset, name = self.read(DEEPEST), self.read(DEEPEST)
        if offset is not None and type(offset) is not int:
            raise Declined
        if offset != self.offset or name != self.name:
            self.zone = time_zone(offset, name)
            self.span = None if offset is None else timedelta(microseconds=offset)
            self.offset, self.name = offset, name
        value = dt.datetime_new(n[0], n[1], n[2], n[3], n[4], n[5], n[6], self.zone, n[7])
        if name is None or (<object>value).utcoffset() == self.span:
            return value
        return BUILDERS["datetime"](*n, offset, name)


def read(decoder, data):
    cdef Py_buffer buffer
    cdef Reader reader = Reader.__new__(Reader)
    reader.data, reader.decoder, reader.batcher = data, decoder, decoder._batcher
    reader.dtypes = {}
    PyObject_GetBuffer(data, &buffer, PyBUF_SIMPLE)
    try:
        reader.start = reader.at = <const unsigned char*>buffer.buf
        reader.end, reader.room = reader.start + buffer.len, buffer.len
        value = reader.read(0)
        if reader.at != reader.end:
            raise Declined
        return value
    finally:
        PyBuffer_Release(&buffer)

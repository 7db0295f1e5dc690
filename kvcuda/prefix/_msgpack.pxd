# The few msgpack types that events need. A library's encoder would hold the GIL, and want a Python
# object for every token.

from libc.stdint cimport int32_t, uint8_t, uint32_t, uint64_t
from libc.string cimport memcpy, strlen
from libcpp.string cimport string


cdef extern from "<arpa/inet.h>" nogil:
    uint32_t htonl(uint32_t value)


cdef enum:
    FIXMAP = 0x80
    FIXARRAY = 0x90
    NIL = 0xC0
    FLOAT64 = 0xCB
    UINT32 = 0xCE
    UINT64 = 0xCF
    STR8 = 0xD9
    ARRAY32 = 0xDD


cdef inline int put(string& out, uint8_t marker, uint64_t value, int width) except -1 nogil:
    """A marker, then `width` bytes of `value`, big-endian."""
    cdef char data[9]
    cdef int i
    data[0] = marker
    for i in range(width):
        data[width - i] = value >> 8 * i
    out.append(data, 1 + width)
    return 0


cdef inline int put_nil(string& out) except -1 nogil:
    return put(out, NIL, 0, 0)


cdef inline int put_int(string& out, uint32_t value) except -1 nogil:
    return put(out, UINT32, value, 4)


cdef inline int put_hash(string& out, uint64_t value) except -1 nogil:
    """Always at full width, since llm-d refuses a narrower integer as a hash."""
    return put(out, UINT64, value, 8)


cdef inline int put_float(string& out, double value) except -1 nogil:
    cdef uint64_t bits = 0
    memcpy(&bits, &value, 8)
    return put(out, FLOAT64, bits, 8)


cdef inline int put_text(string& out, const char* text) except -1 nogil:
    """UTF-8 of up to 255 bytes."""
    put(out, STR8, strlen(text), 1)
    out.append(text)
    return 0


cdef inline int put_array(string& out, size_t length) except -1 nogil:
    return put(out, FIXARRAY | length, 0, 0) if length < 16 else put(out, ARRAY32, length, 4)


cdef inline int put_ints(string& out, const int32_t* values, size_t count) except -1 nogil:
    """An array of integers. Tokens are most of a batch, so this makes room only once."""
    cdef uint32_t swapped
    put_array(out, count)
    out.resize(out.size() + 5 * count, UINT32)
    cdef char* first = <char*>out.data() + out.size() - 5 * count
    for i in range(count):
        swapped = htonl(values[i])
        memcpy(first + 5 * i + 1, &swapped, 4)
    return 0


cdef inline int put_map(string& out, int length) except -1 nogil:
    """The header of a map with up to 15 fields."""
    return put(out, FIXMAP | length, 0, 0)

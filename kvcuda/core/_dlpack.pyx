"""DLPack capsules, to and from views. `_interop` decides their device and stream order."""

cimport cython
from cpython.pycapsule cimport (
    PyCapsule_GetPointer,
    PyCapsule_IsValid,
    PyCapsule_New,
    PyCapsule_SetName,
)
from cpython.ref cimport Py_INCREF, Py_XDECREF, PyObject
from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.stdlib cimport calloc, free

from ._args cimport MAX_DIMS
from ._dtypes cimport from_dlpack


# The ABI of DLPack 1.x, with its small structs written out in place.
cdef struct DLTensor:
    char* data
    int32_t device_type
    int32_t device_id
    int32_t ndim
    uint8_t code
    uint8_t bits
    uint16_t lanes
    int64_t* shape
    int64_t* strides  # In elements. NULL means compact.
    uint64_t byte_offset

ctypedef void (*Deleter)(void*) noexcept nogil

cdef struct DLManagedTensor:
    DLTensor tensor
    void* context
    Deleter deleter

cdef struct DLManagedTensorVersioned:
    uint32_t major
    uint32_t minor
    void* context
    Deleter deleter
    uint64_t flags
    DLTensor tensor

cdef enum:
    READ_ONLY = 1
    IS_COPIED = 2

cdef union Managed:
    DLManagedTensor legacy
    DLManagedTensorVersioned versioned

cdef struct Export:
    Managed managed  # First, so that the deleter's argument is the Export.
    PyObject* view
    int64_t shape[MAX_DIMS]
    int64_t strides[MAX_DIMS]


@cython.final
@cython.freelist(64)
cdef class ImportedTensor:
    """Owns another library's tensor, and calls its deleter when the last view is dropped."""

    cdef void* managed
    cdef Deleter deleter

    def __dealloc__(self):
        if self.deleter:
            self.deleter(self.managed)


cdef DLTensor* open_capsule(capsule, str name, DLManagedTensorVersioned** versioned) except NULL:
    """The capsule's tensor. For a versioned capsule, this also sets `versioned[0]`."""
    if PyCapsule_IsValid(capsule, "dltensor_versioned"):
        pointer = PyCapsule_GetPointer(capsule, "dltensor_versioned")
        versioned[0] = <DLManagedTensorVersioned*>pointer
        if versioned[0].major != 1:
            raise BufferError(f"{name} is in DLPack {versioned[0].major}, but kvcuda reads 0 and 1")
        return &versioned[0].tensor
    if PyCapsule_IsValid(capsule, "dltensor"):
        return <DLTensor*>PyCapsule_GetPointer(capsule, "dltensor")
    raise ValueError(f"{name} gave {capsule!r}, which is not an unused DLPack capsule")


cdef (int, int) capsule_device(capsule, str name) except *:
    cdef DLManagedTensorVersioned* versioned = NULL
    tensor = open_capsule(capsule, name, &versioned)
    return tensor.device_type, tensor.device_id


cdef int consume(View view, capsule, str name, bint in_place) except -1:
    """Point `view` at a capsule's tensor, and take over its deleter."""
    cdef DLManagedTensorVersioned* versioned = NULL
    tensor = open_capsule(capsule, name, &versioned)
    if in_place and versioned and versioned.flags & IS_COPIED:
        raise BufferError(f"{name} was exported as a copy, which would lose our writes")
    view.element = from_dlpack(tensor.code, tensor.bits)
    if view.element is None or tensor.lanes != 1:
        raise TypeError(
            f"{name} has a dtype that kvcuda lacks: DLPack code {tensor.code}, {tensor.bits} "
            f"bits, {tensor.lanes} lanes"
        )
    if not 0 <= tensor.ndim <= MAX_DIMS:
        raise ValueError(f"{name} has {tensor.ndim} dimensions, but at most {<int>MAX_DIMS} fit")
    view.data, view.num_dims = tensor.data + tensor.byte_offset, tensor.ndim
    for axis in range(view.num_dims):
        view.extent[axis] = tensor.shape[axis]
        view.stride[axis] = tensor.strides[axis] * view.element.itemsize if tensor.strides else 0
    if not tensor.strides:
        view.set_compact_strides()

    cdef ImportedTensor imported = ImportedTensor.__new__(ImportedTensor)
    view.owner = imported
    if versioned:
        view.frozen = versioned.flags & READ_ONLY
        PyCapsule_SetName(capsule, "used_dltensor_versioned")
        imported.managed, imported.deleter = versioned, versioned.deleter
    else:
        PyCapsule_SetName(capsule, "used_dltensor")
        imported.managed, imported.deleter = tensor, (<DLManagedTensor*>tensor).deleter
    return 0


cdef void drop_view(PyObject* view) noexcept with gil:
    Py_XDECREF(view)


cdef extern from "Python.h":
    int is_running "Py_IsInitialized"() nogil


cdef void delete_export(void* export) noexcept nogil:
    if is_running():  # A consumer's static destructor may come after Python has gone.
        drop_view((<Export*>export).view)
    free(export)


cdef void delete_unused(capsule) noexcept:
    """A capsule's destructor. A consumer renames the capsule, and calls the deleter itself."""
    if PyCapsule_IsValid(capsule, "dltensor_versioned"):
        delete_export(PyCapsule_GetPointer(capsule, "dltensor_versioned"))
    elif PyCapsule_IsValid(capsule, "dltensor"):
        delete_export(PyCapsule_GetPointer(capsule, "dltensor"))


cdef object produce(View view, int kind, int ordinal, bint versioned, bint copied):
    """A capsule that keeps `view` alive until its deleter runs."""
    if view.frozen and not versioned:
        raise BufferError("a read-only array needs DLPack 1.0 or later: pass max_version=(1, 0)")
    cdef Export* export = <Export*>calloc(1, sizeof(Export))
    if not export:
        raise MemoryError
    for axis in range(view.num_dims):
        export.shape[axis] = view.extent[axis]
        export.strides[axis] = view.stride[axis] // view.element.itemsize
    Py_INCREF(view)
    export.view = <PyObject*>view
    cdef DLTensor tensor = DLTensor(
        data=view.data,
        device_type=kind,
        device_id=ordinal,
        ndim=view.num_dims,
        code=view.element.dlpack_code,
        bits=view.element.itemsize * 8,
        lanes=1,
        shape=&export.shape[0],
        strides=&export.strides[0],
        byte_offset=0,
    )
    if not view.count():
        tensor.data = NULL
    if not versioned:
        export.managed.legacy = DLManagedTensor(tensor, export, delete_export)
        return PyCapsule_New(export, "dltensor", delete_unused)
    cdef uint64_t flags = READ_ONLY * view.frozen | IS_COPIED * copied
    export.managed.versioned = DLManagedTensorVersioned(1, 1, export, delete_export, flags, tensor)
    return PyCapsule_New(export, "dltensor_versioned", delete_unused)

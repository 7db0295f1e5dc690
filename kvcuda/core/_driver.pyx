"""Starting the CUDA driver, and turning its status codes into errors that people can act on."""

import os

from libc.stdint cimport uintptr_t

cdef int OLDEST_DRIVER = 12020  # The first that loads PTX 8.2.
cdef bint started = False
cdef bint forked = False

cdef str NEEDS = "kvcuda needs an NVIDIA driver of release 535 (CUDA 12.2) or later"
cdef str NO_GPU_HINT = 'Without a GPU, use Device("cpu") or Device("auto")'
cdef str FORK_MESSAGE = (
    "CUDA cannot be used in a process that was forked after its parent started the driver. Start "
    'workers with multiprocessing.get_context("spawn"), or fork before the first use of the GPU'
)


class NoGpuError(RuntimeError):
    """The machine has no GPU to use, as opposed to one that does not work."""


def _note_fork() -> None:
    global forked
    forked = started


os.register_at_fork(after_in_child=_note_fork)


cdef bint is_forked() noexcept:
    return forked


cdef int refuse_fork() except -1:
    if forked:
        raise RuntimeError(FORK_MESSAGE)
    return 0


cdef int fail(cu.CUresult status, str doing) except -1:
    cdef const char* name = NULL
    cdef const char* text = NULL
    cu.cuGetErrorName(status, &name)
    cu.cuGetErrorString(status, &text)
    found = f"{text.decode()} ({name.decode()})" if name and text else f"error {<int>status}"
    kind = MemoryError if status == cu.CUDA_ERROR_OUT_OF_MEMORY else RuntimeError
    raise kind(f"CUDA failed while {doing}: {found}")


def count_gpus() -> int:
    """Start the driver. Raises NoGpuError rather than return 0."""
    global started
    cdef int version = 0, count = 0
    cdef cu.CUresult status
    refuse_fork()
    try:
        with nogil:
            status = cu.cuInit(0)
    except RuntimeError as error:
        raise NoGpuError(
            f"No NVIDIA driver was found (libcuda.so.1 did not load). {NEEDS}. {NO_GPU_HINT}."
        ) from error
    if status == cu.CUDA_ERROR_STUB_LIBRARY:
        raise NoGpuError(
            f"libcuda.so.1 is the toolkit's stub, not a driver. {NEEDS}. {NO_GPU_HINT}."
        )
    if status == cu.CUDA_ERROR_NOT_INITIALIZED:
        raise RuntimeError(f"The CUDA driver did not start. The usual cause: {FORK_MESSAGE}")
    if status != cu.CUDA_ERROR_NO_DEVICE:
        check(status, "starting the driver")
        started = True
        check(cu.cuDeviceGetCount(&count), "counting GPUs")
    if count == 0:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        hint = "" if visible is None else f" (CUDA_VISIBLE_DEVICES is {visible!r})"
        raise NoGpuError(f"The NVIDIA driver found no GPU{hint}. {NO_GPU_HINT}.")
    check(cu.cuDriverGetVersion(&version), "reading the driver's version")
    if version < OLDEST_DRIVER:
        raise RuntimeError(
            f"The driver supports CUDA {version // 1000}.{version % 1000 // 10}, but {NEEDS}."
        )
    return count


def gpu_of(uintptr_t address) -> int | None:
    """The GPU that an address belongs to, or None if the driver does not know the address."""
    cdef int ordinal = -1
    refuse_fork()
    if not started:
        count_gpus()
    cu.cuPointerGetAttribute(&ordinal, cu.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address)
    return ordinal if ordinal >= 0 else None

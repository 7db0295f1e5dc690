"""The backend for a real GPU: each method of `Backend` as calls of the CUDA driver."""

import os
import re
from contextlib import contextmanager
from functools import partial
from importlib.resources import files

from cpython.pythread cimport PyThread_get_thread_ident
from cuda.bindings cimport cydriver as cu
from libc.stdint cimport uintptr_t
from libc.string cimport memset
from libcpp.vector cimport vector
from posix.mman cimport MADV_DONTFORK, madvise

from ._backend cimport (
    COPY,
    COPY_ROWS,
    DEFAULT_STREAM,
    LAUNCH,
    PER_THREAD_STREAM,
    REPLAY,
    WAIT_EVENT,
    WAIT_FLAG,
    ZERO,
    Backend,
    Command,
    Rows,
)
from ._driver cimport check, is_forked, refuse_fork

from ._driver import count_gpus
from ._threads import Task, Workers
from ._seal import require_constructor

ctypedef cu.CUresult (*ElapsedTime)(float*, cu.CUevent, cu.CUevent) noexcept nogil
ctypedef cu.CUresult (*CopyBatch)(  # As in CUDA 12.8.
    cu.CUdeviceptr* dsts, cu.CUdeviceptr* srcs, size_t* sizes, size_t count,
    cu.CUmemcpyAttributes* attributes, size_t* starts, size_t num_attributes, size_t* failed,
    cu.CUstream stream,
) noexcept nogil


# What `enter` changed on the calling thread, for `leave` to undo.
cdef struct SavedState:
    bint pushed
    bint relaxed
    cu.CUstreamCaptureMode mode


cdef cu.CUresult compile_module(
    cu.CUmodule* module, char* ptx, size_t size
) except? cu.CUDA_ERROR_NOT_FOUND nogil:
    """Compile and load PTX by way of the driver's linker, which threads can run in parallel.

    Given the PTX itself, cuModuleLoadData would compile it under a lock.
    """
    cdef cu.CUlinkState link = NULL
    cdef void* cubin = NULL
    cdef cu.CUresult status = cu.cuLinkCreate(0, NULL, NULL, &link)
    if status != cu.CUDA_SUCCESS:
        return status
    status = cu.cuLinkAddData(link, cu.CU_JIT_INPUT_PTX, ptx, size, "kvcuda", 0, NULL, NULL)
    if status == cu.CUDA_SUCCESS:
        status = cu.cuLinkComplete(link, &cubin, &size)
    if status == cu.CUDA_SUCCESS:
        status = cu.cuModuleLoadData(module, cubin)
    cu.cuLinkDestroy(link)
    return status


cdef class CudaBackend(Backend):
    """A GPU's primary context, with every kernel loaded. It is never closed.

    While one thread is blocked on a full stream, the driver also blocks calls that create or
    destroy anything, so those calls release the GIL. `architecture` picks older PTX, for tests.
    """

    cdef cu.CUdevice device
    cdef cu.CUcontext context
    cdef bint has_dependent_launch  # From sm_90.
    cdef bint graphs_have_dependent_launch  # From CUDA 12.3.
    cdef ElapsedTime elapsed_time
    cdef CopyBatch copy_batch  # NULL if the driver is too old.

    def __init__(self, ordinal, architecture=None):
        cdef char name[256]
        cdef cu.CUresult status
        cdef int version = 0
        count = count_gpus()
        if ordinal >= count:
            raise ValueError(f"device is GPU {ordinal}, but the driver found only {count}")
        self.ordinal = ordinal
        check(cu.cuDeviceGet(&self.device, ordinal), "opening the GPU")
        check(cu.cuDeviceGetName(name, sizeof(name), self.device), "opening the GPU")
        self.name = name.decode()
        check(cu.cuDeviceGetPCIBusId(name, sizeof(name), self.device), "opening the GPU")
        self.bus_id = name.decode().lower()
        architecture = architecture or self.best_architecture()
        self.has_dependent_launch = architecture >= 90
        check(cu.cuDriverGetVersion(&version), "reading the driver's version")
        self.graphs_have_dependent_launch = version >= 12030
        # Newer cuda-bindings call a later version of this function, which older drivers lack.
        status = cu.cuGetProcAddress(
            "cuEventElapsedTime", <void**>&self.elapsed_time, 12000, 0, NULL
        )
        check(status, "finding cuEventElapsedTime")
        cu.cuGetProcAddress("cuMemcpyBatchAsync", <void**>&self.copy_batch, 12080, 0, NULL)
        with nogil:
            status = cu.cuDevicePrimaryCtxRetain(&self.context, self.device)
        check(status, f"opening the context of GPU {ordinal}")
        saved = self.enter()
        try:
            status = cu.cuCtxGetStreamPriorityRange(&self.lowest_priority, &self.highest_priority)
            check(status, "reading stream priorities")
            self.can_map = self.maps_in_place()
        finally:
            self.leave(saved, cu.CUDA_SUCCESS, "")
        # Loading a kernel waits for the whole GPU, so load them all now and none on first use.
        # The longest files start first, so that the threads finish at about the same time.
        folder = files("kvcuda") / "ptx" / f"sm_{architecture}"
        texts = sorted((path.read_bytes() for path in folder.iterdir()), key=len, reverse=True)
        self.kernels = {}
        workers = Workers(len(os.sched_getaffinity(0)), "kvcuda-load")
        try:
            for task in [workers.start(Task(partial(self._load, text))) for text in texts]:
                self.kernels.update(task.result())
        finally:
            workers.close()

    cdef int attribute(self, cu.CUdevice_attribute which) except -1:
        cdef int value = 0
        check(cu.cuDeviceGetAttribute(&value, which, self.device), "reading the GPU's attributes")
        return value

    cdef int best_architecture(self) except -1:
        major = self.attribute(cu.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)
        minor = self.attribute(cu.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)
        for architecture in 90, 89, 80:
            if major * 10 + minor >= architecture:
                return architecture
        raise RuntimeError(
            f"GPU {self.ordinal} ({self.name}) has compute capability {major}.{minor}, but kvcuda "
            "needs 8.0 (Ampere) or later."
        )

    cdef bint maps_in_place(self) except -1:
        """Whether kernels reach pinned memory at its host address."""
        cdef void* host = NULL
        cdef cu.CUdeviceptr mapped = 0
        if cu.cuMemHostAlloc(&host, 4096, cu.CU_MEMHOSTALLOC_DEVICEMAP) != cu.CUDA_SUCCESS:
            return False
        cu.cuMemHostGetDevicePointer(&mapped, host, 0)
        with nogil:
            cu.cuMemFreeHost(host)
        return mapped == <uintptr_t>host

    def _load(self, bytes ptx):
        """Compile and load one file, and return its kernels by name."""
        cdef char* text = ptx
        cdef size_t size = len(ptx) + 1
        cdef cu.CUmodule module = NULL
        cdef cu.CUfunction function = NULL
        kernels = {}
        saved = self.enter()
        try:
            with nogil:
                status = compile_module(&module, text, size)
            check(status, "loading kvcuda's kernels (PTX 8.2, for drivers from release 535)")
            for name in re.findall(rb"\.entry (\w+)", ptx):
                check(cu.cuModuleGetFunction(&function, module, name), "loading a kernel")
                kernels[name.decode()] = <uintptr_t>function
        finally:
            self.leave(saved, cu.CUDA_SUCCESS, "")
        return kernels

    cdef inline SavedState enter(self, bint relaxed=True) except *:
        """Make our context current, and our calls harmless to other libraries' captures.

        In the default capture mode, even an event query breaks a capture that another thread has
        begun in global mode. A launch does not, so it passes `relaxed=False` and saves two calls.
        """
        cdef cu.CUcontext current = NULL
        cdef SavedState saved = SavedState(False, relaxed, cu.CU_STREAM_CAPTURE_MODE_RELAXED)
        refuse_fork()
        cu.cuCtxGetCurrent(&current)
        if current != self.context:
            check(cu.cuCtxPushCurrent(self.context), "entering the GPU's context")
            saved.pushed = True
        if saved.relaxed:
            cu.cuThreadExchangeStreamCaptureMode(&saved.mode)
        return saved

    cdef inline int leave(self, SavedState saved, cu.CUresult status, str doing) except -1:
        """Undo `enter`, then raise if `status` is an error."""
        cdef cu.CUcontext ours
        if saved.relaxed:
            cu.cuThreadExchangeStreamCaptureMode(&saved.mode)
        if saved.pushed:
            cu.cuCtxPopCurrent(&ours)
        return check(status, doing)

    cpdef int check_process(self) except -1:
        return refuse_fork()

    @contextmanager
    def as_current(self):
        saved = self.enter(False)
        try:
            yield
        finally:
            self.leave(saved, cu.CUDA_SUCCESS, "")

    def adopt_thread(self):
        self.enter()

    cpdef int synchronize(self) except -1:
        saved = self.enter()
        with nogil:
            status = cu.cuCtxSynchronize()
        return self.leave(saved, status, "waiting for the GPU")

    cdef char* allocate(self, size_t nbytes, bint on_host) except? NULL:
        cdef char* address = NULL
        cdef unsigned flags = cu.CU_MEMHOSTALLOC_DEVICEMAP if self.can_map else 0
        saved = self.enter()
        with nogil:
            if on_host:
                status = cu.cuMemHostAlloc(<void**>&address, nbytes, flags)
            else:
                status = cu.cuMemAlloc(<cu.CUdeviceptr*>&address, nbytes)
        if status == cu.CUDA_ERROR_OUT_OF_MEMORY:
            address = NULL
            status = cu.CUDA_SUCCESS
        self.leave(saved, status, "allocating memory")
        return address

    def measure_memory(self):
        cdef size_t free = 0, total = 0
        saved = self.enter()
        self.leave(saved, cu.cuMemGetInfo(&free, &total), "reading the GPU's free memory")
        return free, total

    cdef int deallocate(self, char* address, bint on_host) except -1:
        saved = self.enter()
        with nogil:
            status = cu.cuMemFreeHost(address) if on_host else cu.cuMemFree(<uintptr_t>address)
        return self.leave(saved, status, "freeing memory")

    cdef char* map_pages(self, size_t nbytes) except? NULL:
        cdef cu.CUdeviceptr address = 0
        saved = self.enter()
        with nogil:
            status = cu.cuMemAddressReserve(&address, nbytes, 0, 0, 0)
            if status == cu.CUDA_SUCCESS:
                status = self.map_physical(address, nbytes)
                if status != cu.CUDA_SUCCESS:
                    cu.cuMemAddressFree(address, nbytes)
        if status == cu.CUDA_ERROR_OUT_OF_MEMORY:
            address = 0
            status = cu.CUDA_SUCCESS
        self.leave(saved, status, "mapping memory")
        return <char*>address

    cdef cu.CUresult map_physical(
        self, cu.CUdeviceptr address, size_t nbytes
    ) except? cu.CUDA_ERROR_NOT_FOUND nogil:
        """Create physical memory, and map it at a reserved range of addresses."""
        cdef cu.CUmemAllocationProp properties
        cdef cu.CUmemAccessDesc access
        cdef cu.CUmemGenericAllocationHandle memory = 0
        memset(&properties, 0, sizeof(properties))
        properties.type = cu.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = cu.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = self.device
        access.location = properties.location
        access.flags = cu.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        status = cu.cuMemCreate(&memory, nbytes, &properties, 0)
        if status != cu.CUDA_SUCCESS:
            return status
        status = cu.cuMemMap(address, nbytes, 0, memory, 0)
        if status == cu.CUDA_SUCCESS:
            status = cu.cuMemSetAccess(address, nbytes, &access, 1)
            if status != cu.CUDA_SUCCESS:
                cu.cuMemUnmap(address, nbytes)
        cu.cuMemRelease(memory)  # The mapping keeps the memory alive.
        return status

    cdef int unmap_pages(self, char* address, size_t nbytes) except -1:
        if is_forked():
            return 0
        saved = self.enter()
        with nogil:
            cu.cuMemUnmap(<uintptr_t>address, nbytes)
            cu.cuMemAddressFree(<uintptr_t>address, nbytes)
        return self.leave(saved, cu.CUDA_SUCCESS, "")

    cdef int pin(self, char* address, size_t nbytes) except -1:
        cdef unsigned flags = cu.CU_MEMHOSTREGISTER_DEVICEMAP if self.can_map else 0
        saved = self.enter()
        with nogil:
            madvise(address, nbytes, MADV_DONTFORK)  # fork() copies pinned pages at once.
            status = cu.cuMemHostRegister(address, nbytes, flags)
        return self.leave(saved, status, f"pinning {nbytes:,} bytes of host memory")

    def device_address(self, uintptr_t pinned):
        cdef cu.CUdeviceptr mapped = 0
        saved = self.enter()
        status = cu.cuMemHostGetDevicePointer(&mapped, <void*>pinned, 0)
        self.leave(saved, status, "mapping pinned memory")
        return <uintptr_t>mapped

    cdef int unpin(self, char* address) except -1:
        saved = self.enter()
        with nogil:
            status = cu.cuMemHostUnregister(address)
        return self.leave(saved, status, "unpinning host memory")

    cdef uintptr_t create_stream(self, int priority) except 0:
        cdef cu.CUstream stream = NULL
        saved = self.enter()
        with nogil:
            status = cu.cuStreamCreateWithPriority(&stream, cu.CU_STREAM_NON_BLOCKING, priority)
        self.leave(saved, status, "creating a stream")
        return <uintptr_t>stream

    cdef int destroy_stream(self, uintptr_t stream) except -1:
        if is_forked():
            return 0
        saved = self.enter()
        with nogil:
            cu.cuStreamDestroy(<cu.CUstream>stream)
        return self.leave(saved, cu.CUDA_SUCCESS, "")

    cdef object stream_priority(self, uintptr_t stream):
        cdef cu.CUcontext owner = NULL
        cdef cu.CUdevice device = -1
        cdef int priority = 0
        if PER_THREAD_STREAM < stream < 65536:  # Not an address, yet the driver would read it.
            return None
        saved = self.enter()
        # Compare devices and not contexts, so that a green context's streams are accepted too.
        if cu.cuStreamGetCtx(<cu.CUstream>stream, &owner) == cu.CUDA_SUCCESS:
            if cu.cuCtxPushCurrent(owner) == cu.CUDA_SUCCESS:
                cu.cuCtxGetDevice(&device)
                cu.cuCtxPopCurrent(&owner)
            cu.cuStreamGetPriority(<cu.CUstream>stream, &priority)
        self.leave(saved, cu.CUDA_SUCCESS, "")
        return priority if device == self.device else None

    cdef bint is_capturing(self, uintptr_t stream) except -1:
        cdef cu.CUstreamCaptureStatus capture = cu.CU_STREAM_CAPTURE_STATUS_NONE
        # Only the default streams depend on the current context, so the others can skip `enter`.
        if stream > PER_THREAD_STREAM and not is_forked():
            if cu.cuStreamIsCapturing(<cu.CUstream>stream, &capture) == cu.CUDA_SUCCESS:
                return capture != cu.CU_STREAM_CAPTURE_STATUS_NONE
        saved = self.enter()
        status = cu.cuStreamIsCapturing(<cu.CUstream>stream, &capture)
        if stream == DEFAULT_STREAM and status == cu.CUDA_ERROR_STREAM_CAPTURE_IMPLICIT:
            self.leave(saved, cu.CUDA_SUCCESS, "")
            raise RuntimeError(
                "the default stream cannot be used while a blocking stream captures a CUDA graph; "
                "pass the capturing stream as stream="
            )
        self.leave(saved, status, "inspecting a stream")
        return capture != cu.CU_STREAM_CAPTURE_STATUS_NONE

    cdef int submit(self, uintptr_t stream, const Command* command, uintptr_t event) except -1:
        saved = self.enter(command.action != LAUNCH)
        if self.gil_keeper and self.gil_keeper == PyThread_get_thread_ident():
            status = self.issue_and_record(<cu.CUstream>stream, command, <cu.CUevent>event)
        else:
            with nogil:
                status = self.issue_and_record(<cu.CUstream>stream, command, <cu.CUevent>event)
        return self.leave(saved, status, "queueing work")

    cdef inline cu.CUresult issue_and_record(
        self, cu.CUstream stream, const Command* command, cu.CUevent event
    ) except? cu.CUDA_ERROR_NOT_FOUND nogil:
        status = self.issue(stream, command)
        if event and status == cu.CUDA_SUCCESS:
            return cu.cuEventRecord(event, stream)
        return status

    cdef inline cu.CUresult issue(
        self, cu.CUstream stream, const Command* command
    ) except? cu.CUDA_ERROR_NOT_FOUND nogil:
        cdef cu.CUlaunchConfig config
        cdef cu.CUlaunchAttribute overlap
        cdef void* args = <void*>command.src
        cdef cu.CUdeviceptr src = <uintptr_t>command.src, dst = <uintptr_t>command.dst
        if command.action == LAUNCH:
            overlap.id = cu.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            overlap.value.programmaticStreamSerializationAllowed = 1
            config.gridDimX = command.grid[0]
            config.gridDimY = command.grid[1]
            config.gridDimZ = command.grid[2]
            config.blockDimX = command.threads
            config.blockDimY = config.blockDimZ = 1
            config.sharedMemBytes = 0
            config.hStream = stream
            config.attrs = &overlap
            config.numAttrs = command.overlap and self.allows_dependent_launch(stream)
            return cu.cuLaunchKernelEx(&config, <cu.CUfunction>command.handle, &args, NULL)
        if command.action == COPY:
            return cu.cuMemcpyAsync(dst, src, command.nbytes, stream)
        if command.action == COPY_ROWS:
            return self.copy_rows(stream, <Rows*>command.src, command.nbytes // sizeof(Rows))
        if command.action == ZERO:
            return cu.cuMemsetD8Async(dst, 0, command.nbytes, stream)
        if command.action == WAIT_EVENT:
            return cu.cuStreamWaitEvent(stream, <cu.CUevent>command.handle, 0)
        if command.action == WAIT_FLAG:
            return cu.cuStreamWaitValue32(stream, src, 1, cu.CU_STREAM_WAIT_VALUE_EQ)
        if command.action == REPLAY:
            return cu.cuGraphLaunch(<cu.CUgraphExec>command.handle, stream)
        return cu.CUDA_SUCCESS

    cdef inline bint allows_dependent_launch(self, cu.CUstream stream) except -1 nogil:
        """Whether a launch on this stream may be a programmatic dependent launch."""
        cdef cu.CUstreamCaptureStatus capture = cu.CU_STREAM_CAPTURE_STATUS_NONE
        if self.has_dependent_launch and not self.graphs_have_dependent_launch:
            cu.cuStreamIsCapturing(stream, &capture)
        return self.has_dependent_launch and capture == cu.CU_STREAM_CAPTURE_STATUS_NONE

    cdef cu.CUresult copy_rows(
        self, cu.CUstream stream, const Rows* pieces, size_t count
    ) except? cu.CUDA_ERROR_NOT_FOUND nogil:
        """Copies of one row go in one batch: the link idles for microseconds between calls."""
        cdef vector[cu.CUdeviceptr] dsts, srcs
        cdef vector[size_t] sizes
        cdef cu.CUDA_MEMCPY2D copy
        cdef cu.CUmemcpyAttributes attributes
        cdef size_t i, start = 0, failed = 0
        cdef cu.CUresult status = cu.CUDA_SUCCESS
        memset(&copy, 0, sizeof(copy))
        copy.srcMemoryType = copy.dstMemoryType = cu.CU_MEMORYTYPE_UNIFIED
        for i in range(count):
            copy.dstDevice, copy.srcDevice = <uintptr_t>pieces[i].dst, <uintptr_t>pieces[i].src
            if pieces[i].height > 1:
                copy.WidthInBytes, copy.Height = pieces[i].width, pieces[i].height
                copy.dstPitch, copy.srcPitch = pieces[i].dst_pitch, pieces[i].src_pitch
                status = cu.cuMemcpy2DAsync(&copy, stream)
            elif count > 1 and self.copy_batch:
                dsts.push_back(copy.dstDevice)
                srcs.push_back(copy.srcDevice)
                sizes.push_back(pieces[i].width)
            else:
                status = cu.cuMemcpyAsync(copy.dstDevice, copy.srcDevice, pieces[i].width, stream)
            if status != cu.CUDA_SUCCESS:
                return status
        if sizes.empty():
            return status
        memset(&attributes, 0, sizeof(attributes))
        attributes.srcAccessOrder = cu.CU_MEMCPY_SRC_ACCESS_ORDER_STREAM
        return self.copy_batch(
            dsts.data(), srcs.data(), sizes.data(), sizes.size(), &attributes, &start, 1, &failed,
            stream,
        )

    cdef uintptr_t create_event(self, bint timing) except 0:
        cdef cu.CUevent event = NULL
        cdef unsigned flags = cu.CU_EVENT_DEFAULT if timing else cu.CU_EVENT_DISABLE_TIMING
        saved = self.enter()
        with nogil:
            status = cu.cuEventCreate(&event, flags)
        self.leave(saved, status, "creating an event")
        return <uintptr_t>event

    cdef bint is_done(self, uintptr_t event, bint make_progress) except -1:
        saved = self.enter()
        status = cu.cuEventQuery(<cu.CUevent>event)
        cdef bint waiting = status == cu.CUDA_ERROR_NOT_READY
        self.leave(saved, cu.CUDA_SUCCESS if waiting else status, "running queued work")
        return not waiting

    cdef bint poll(self, uintptr_t event) noexcept nogil:
        return cu.cuEventQuery(<cu.CUevent>event) != cu.CUDA_ERROR_NOT_READY

    cdef int wait(self, uintptr_t event) except -1:
        saved = self.enter()
        with nogil:
            status = cu.cuEventSynchronize(<cu.CUevent>event)
        return self.leave(saved, status, "running queued work")

    cdef double elapsed_ms(self, uintptr_t start, uintptr_t end) except? -1:
        cdef float elapsed = 0
        saved = self.enter()
        status = self.elapsed_time(&elapsed, <cu.CUevent>start, <cu.CUevent>end)
        self.leave(saved, status, "timing events")
        return elapsed

    cdef int begin_capture(self, uintptr_t stream) except -1:
        saved = self.enter()
        status = cu.cuStreamBeginCapture(<cu.CUstream>stream, cu.CU_STREAM_CAPTURE_MODE_RELAXED)
        return self.leave(saved, status, "beginning a capture")

    cdef uintptr_t end_capture(self, uintptr_t stream) except 0:
        cdef cu.CUgraph graph = NULL
        cdef cu.CUgraphExec executable = NULL
        saved = self.enter()
        with nogil:
            status = cu.cuStreamEndCapture(<cu.CUstream>stream, &graph)
            if status == cu.CUDA_SUCCESS:
                status = cu.cuGraphInstantiate(&executable, graph, 0)
                cu.cuGraphDestroy(graph)
        self.leave(saved, status, "ending a capture")
        return <uintptr_t>executable

    cdef int destroy_graph(self, uintptr_t graph) except -1:
        if is_forked():
            return 0
        saved = self.enter()
        with nogil:
            cu.cuGraphExecDestroy(<cu.CUgraphExec>graph)
        return self.leave(saved, cu.CUDA_SUCCESS, "")


require_constructor(CudaBackend)  # This module is imported after the package was sealed.

"""Copies of blocks and of slots within one cache. Each is one launch for all its planes."""

cimport cython
from libc.stdint cimport int32_t
from libcpp.algorithm cimport binary_search, sort
from libcpp.vector cimport vector

from ..core._args cimport (
    MAX_INDEX,
    MAX_LISTED_PAIRS,
    SHARED_SLOT_VECTORS,
    BlockPair,
    Faults,
    Plane,
    make_divisor,
)
from ..core._backend cimport new_launch
from ..core._dtypes cimport DType, as_dtype
from ..core._integers cimport read_ints
from ..core._view cimport DEVICE
from ._ids cimport Ids, id_array, read_ids, refuse_repeats

cdef DType BYTE = as_dtype("uint8")

cdef enum:
    SLOT_THREADS = 512
    HELD_BYTES = 16  # The room that a vector takes in shared memory or scratch, whatever its width.
    SECTOR_COLUMNS = 2  # The GPU's memory is read in sectors of 32 bytes,
    LINE_COLUMNS = 8  # and cached in lines of 128.
    SCRATCH_BYTES = 64 << 20  # Bounds the thread blocks of a launch that outgrows shared memory.


@cython.final
cdef class Copies:
    """A paged cache's `copy_blocks` and `copy_slots`, with their arguments worked out once.

    `null_block` is 2**32 - 1 if there is none. Kernels flag bad ids in `faults`.
    """

    def __init__(self, Planes planes, View faults, uint32_t null_block):
        num_blocks, block_size = planes.views[0].shape[:2]
        self.pool, self.planes, self.written = faults.pool, planes, (*planes.views, faults)
        self.captured_scratch = []
        self.slot_planes = planes.for_slots()
        self.block_args.planes = <Plane*>planes.table.data
        self.slot_args.planes = <Plane*>self.slot_planes.table.data
        self.block_args.faults = self.slot_args.faults = <Faults*>faults.data
        self.block_args.vector_bytes = planes.vector_bytes
        self.slot_args.vector_bytes = self.slot_planes.vector_bytes
        self.block_args.null_block = self.slot_args.null_block = null_block
        self.block_args.num_blocks, self.slot_args.num_slots = num_blocks, num_blocks * block_size
        self.slot_args.block_size = make_divisor(block_size)
        self.block_kernel = planes.kernel("copy_blocks")
        self.slot_kernel = self.pool.timeline.backend.kernels["copy_slots"]

    cdef int copy_blocks(self, src, dst, Stream stream) except -1:
        cdef CopyBlocksArgs args = self.block_args
        cdef Ids sources = read_ids(src, self.pool, stream, "src", args.num_blocks)
        cdef Ids targets = read_ids(dst, self.pool, stream, "dst", args.num_blocks)
        cdef vector[int32_t] read, written
        check_pairs(sources, targets, "blocks", args.null_block, 1, read, written)
        sort(written.begin(), written.end())
        for block in read:
            if binary_search(written.begin(), written.end(), block):
                raise ValueError(f"block {block} is in both src and dst; use two calls")
        if not sources.count:
            return 0

        src_ids, dst_ids = sources.on_device(stream), targets.on_device(stream)
        args.src, args.dst = id_array(src_ids), id_array(dst_ids)
        command = new_launch(self.block_kernel, &args, sizeof(args), sources.count, 0)
        self.planes.shape_launch(&command, len(self.planes.views))
        stream.submit(&command, self.written, (self.planes.table, src_ids, dst_ids))
        return 0

    cdef int copy_slots(self, src, dst, Stream stream) except -1:
        """copy_slots.cu says what a column and a task are."""
        cdef CopySlotsArgs args = self.slot_args
        cdef Ids sources = read_ids(src, self.pool, stream, "src", args.num_slots)
        cdef Ids targets = read_ids(dst, self.pool, stream, "dst", args.num_slots)
        cdef vector[int32_t] read, written
        cdef int64_t pairs = sources.count, block_size = args.block_size.value
        check_pairs(sources, targets, "slots", args.null_block, block_size, read, written)
        if not pairs:
            return 0

        cdef int64_t row_columns = self.slot_planes.page_vectors // block_size
        cdef int64_t columns = min(task_columns(pairs), row_columns)
        cdef int64_t plane_tasks = (row_columns + columns - 1) // columns
        cdef int64_t num_tasks = plane_tasks * len(self.planes.views), thread_blocks = num_tasks
        if num_tasks > MAX_INDEX:
            raise ValueError("a slot of this cache has over 2**31 vectors, too many for copy_slots")
        cdef int64_t task_bytes = pairs * columns * HELD_BYTES
        cdef View scratch = None
        if pairs > SHARED_SLOT_VECTORS:
            thread_blocks = min(num_tasks, max(SCRATCH_BYTES // task_bytes, 1))
            scratch = self.take_scratch(thread_blocks * task_bytes, stream)
            args.scratch = scratch.data

        src_ids, dst_ids = sources.on_device(stream), targets.on_device(stream)
        args.src, args.dst = id_array(src_ids), id_array(dst_ids)
        args.num_pairs, args.num_tasks = pairs, num_tasks
        args.task_columns, args.plane_tasks = make_divisor(columns), make_divisor(plane_tasks)
        cdef int64_t threads = min((pairs * columns + 31) // 32 * 32, <int64_t>SLOT_THREADS)
        command = new_launch(self.slot_kernel, &args, sizeof(args), thread_blocks, threads)
        stream.submit(&command, self.written, (self.slot_planes.table, src_ids, dst_ids, scratch))
        return 0

    cdef View take_scratch(self, int64_t nbytes, Stream stream):
        cdef View scratch = View.__new__(View)
        scratch.allocate_flat(self.pool, nbytes, BYTE, DEVICE)
        # Another library's graph keeps no operands alive, and the user has no handle to the
        # scratch. So the cache keeps it for as long as it lives.
        if stream.is_capturing() and stream.capture() is None:
            self.captured_scratch.append(scratch)
        return scratch


def copy_or_zero(Planes planes not None, src, dst, Stream stream not None):
    """Queue a copy of block `src[i]` over `dst[i]`, or zeros where `src[i]` is -1.

    The null block may be zeroed. The caller sees to it that no block is written twice, or both
    read and written. The ids travel in the kernel's arguments, so nothing is uploaded, and there is
    one launch for every 448 pairs.
    """
    cdef vector[int32_t] sources, targets
    cdef size_t first = 0, count, i
    read_ints(src, "src", -1, planes.num_blocks - 1, sources)
    read_ints(dst, "dst", 0, planes.num_blocks - 1, targets)
    if sources.size() != targets.size():
        raise ValueError(f"src has {sources.size()} blocks, but dst has {targets.size()}")
    cdef CopyBlocksArgs args
    args.planes, args.vector_bytes = <Plane*>planes.table.data, planes.vector_bytes
    args.src.ids = NULL
    while first < targets.size():
        count = min(targets.size() - first, <size_t>MAX_LISTED_PAIRS)
        for i in range(count):
            args.listed[i] = BlockPair(sources[first + i], targets[first + i])
        command = new_launch(planes.kernel("copy_blocks"), &args, sizeof(args), count, 0)
        planes.shape_launch(&command, len(planes.views))
        stream.submit(&command, planes.views, (planes.table,))
        first += count


cdef int64_t task_columns(int64_t pairs) noexcept:
    """Enough columns for a cache line and for every thread, as far as shared memory allows."""
    if pairs > SHARED_SLOT_VECTORS:
        return min(<int64_t>SECTOR_COLUMNS, MAX_INDEX // pairs)
    cdef int64_t columns = LINE_COLUMNS
    while pairs * columns * 2 <= SLOT_THREADS:
        columns *= 2
    while pairs * columns > SHARED_SLOT_VECTORS:
        columns //= 2
    return columns


cdef int check_pairs(
    Ids sources, Ids targets, str unit, int64_t null_block, int64_t per_block,
    vector[int32_t]& read, vector[int32_t]& written,
) except -1:
    """Refuse lists of different lengths, and a destination that is written twice.

    Fills `read` and `written` from the pairs that will be copied, as far as the host can see them.
    """
    cdef bint sees_src = not sources.host.empty()
    if sources.count != targets.count:
        raise ValueError(f"src has {sources.count} {unit}, but dst has {targets.count}")
    for i in range(targets.host.size()):
        dst = targets.host[i]
        is_padding = dst == -1 or sees_src and sources.host[i] == -1
        if not is_padding and dst // per_block != null_block:
            written.push_back(dst)
            if sees_src and sources.host[i] != dst:
                read.push_back(sources.host[i])
    return refuse_repeats(written, "dst", -1, 1)

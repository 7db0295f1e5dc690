"""The block table: kept on the host, and mirrored to the device by diffs.

A caller's row names a stored row, so moving and swapping change no ids at all. A stored row knows
how many of its ids the device has, and sends the rest when it is next in a batch.
"""

from collections import deque

import numpy as np

cimport cython
from libc.stdint cimport INT32_MAX, INT32_MIN, int32_t, int64_t, uintptr_t
from libc.string cimport memcpy
from libcpp.vector cimport vector

from ..core._args cimport BatchRow, CommitArgs, divide, make_divisor
from ..core._backend cimport new_launch
from ..core._copy cimport to_device
from ..core._dtypes cimport DType, as_dtype
from ..core._integers cimport read_int, read_ints
from ..core._memory cimport Pool
from ..core._ndarray cimport alias
from ..core._stream cimport Event, Stream
from ..core._view cimport PINNED, View

from ..core._device import Device
from ..core._ndarray import asarray, zeros

cdef DType BYTE = as_dtype("uint8")

cdef enum:
    MAX_AHEAD = 256  # Commits in flight. With explicit copies they fill half a stream's queue.
    MAX_ROWS = 1 << 20
    MAX_COUNT = 1 << 30  # Of entries, of a row's positions, and of a step's tokens.
    LEAST_DIFF_BYTES = 4096


cdef cppclass StoredRow:
    vector[int32_t] blocks
    int32_t num_applied
    int64_t last_seen  # The last check of a batch that met this row.


# What a commit needs, as found by checking its arguments.
cdef struct Plan:
    int64_t num_rows, num_tokens, num_indices, num_ids
    int64_t longest  # The most entries or tokens that one thread block will walk.


@cython.final
@cython.freelist(4)
cdef class Step:
    """One commit's arrays. They are views of fixed buffers, which the next commit rewrites."""

    cdef BlockTable table
    cdef int64_t num_rows, num_tokens, num_indices

    def __init__(self):
        raise TypeError("steps come from BlockTable.commit()")

    @property
    def block_table(self):
        """int32 [rows, max_blocks]: each row's blocks, then the pad value."""
        return first(self.table.block_table, self.num_rows)

    @property
    def seq_lens(self):
        """int32 [rows]: starts + counts."""
        return first(self.table.seq_lens, self.num_rows)

    @property
    def slot_mapping(self):
        """int64 [tokens]: the slot of each new token, row after row."""
        return first(self.table.slot_mapping, self.num_tokens)

    @property
    def csr(self):
        """int32 `indptr`, `indices` and `last_page_len`, of the blocks that `seq_lens` covers."""
        return (
            first(self.table.indptr, self.num_rows + 1),
            first(self.table.indices, self.num_indices),
            first(self.table.last_page_len, self.num_rows),
        )


cdef View first(View whole, int64_t count):
    cdef View part = alias(whole)
    part.extent[0] = count
    part.set_bounds()
    return part


@cython.final
cdef class BlockTable:
    """Which blocks each sequence has. Changes stay on the host until `commit` sends them.

    `pad` fills a row beyond its blocks. `max_tokens` bounds one step; by default it is what the
    table can hold, kept between 2**16 and 2**20.
    """

    cdef readonly int64_t max_rows, max_blocks, block_size, max_tokens
    cdef readonly int32_t pad
    cdef readonly object device
    cdef Pool pool
    cdef vector[StoredRow] stored
    cdef vector[int32_t] names  # The stored row of each of the caller's rows.
    cdef int64_t num_checks

    # What the outputs hold beyond padding, so that a commit clears that and no more.
    cdef vector[int32_t] shown_blocks
    cdef int64_t shown_rows, shown_tokens

    cdef View block_table, seq_lens, slot_mapping, indptr, indices, last_page_len
    cdef tuple buffers
    cdef CommitArgs args
    cdef uintptr_t kernel
    cdef object in_flight
    cdef cython.pymutex committing
    cdef object __weakref__

    def __init__(self, max_rows, max_blocks, block_size, *, device, pad=0, max_tokens=None):
        if self.buffers is not None:
            raise RuntimeError("a BlockTable is initialised only once")
        rows = read_int(max_rows, "max_rows", 1, MAX_ROWS)
        self.block_size = read_int(block_size, "block_size", 1, MAX_COUNT)
        self.max_blocks = read_int(
            max_blocks, "max_blocks", 1, MAX_COUNT // max(rows, self.block_size)
        )
        self.pad = read_int(pad, "pad", INT32_MIN, INT32_MAX)
        if max_tokens is None:
            max_tokens = min(max(rows * self.max_blocks * self.block_size, 1 << 16), 1 << 20)
        self.max_tokens = read_int(max_tokens, "max_tokens", 1, MAX_COUNT)
        self.device = device = Device(device)
        self.pool = device._pool
        self.kernel = self.pool.timeline.backend.kernels["commit"]
        self.in_flight = deque()

        shape = rows, self.max_blocks
        cdef View table = zeros(shape, np.int32, device=device)
        self.block_table = asarray(np.full(shape, self.pad, np.int32), device=device)
        self.slot_mapping = asarray(np.full(self.max_tokens, -1, np.int64), device=device)
        self.seq_lens = zeros(rows, np.int32, device=device)
        self.indptr = zeros(rows + 1, np.int32, device=device)
        self.indices = zeros(rows * self.max_blocks, np.int32, device=device)
        self.last_page_len = zeros(rows, np.int32, device=device)
        self.buffers = (
            table, self.block_table, self.slot_mapping, self.seq_lens, self.indptr, self.indices,
            self.last_page_len,
        )
        self.args.table = <int32_t*>table.data
        self.args.block_table = <int32_t*>self.block_table.data
        self.args.slot_mapping = <int64_t*>self.slot_mapping.data
        self.args.seq_lens = <int32_t*>self.seq_lens.data
        self.args.indptr = <int32_t*>self.indptr.data
        self.args.indices = <int32_t*>self.indices.data
        self.args.last_page_len = <int32_t*>self.last_page_len.data
        self.args.max_blocks, self.args.pad = self.max_blocks, self.pad
        self.args.block_size = make_divisor(self.block_size)

        self.stored.resize(rows)
        self.shown_blocks.resize(rows)
        self.names = range(rows)
        self.max_rows = rows

    def __repr__(self):
        return (
            f"BlockTable(max_rows={self.max_rows}, max_blocks={self.max_blocks}, "
            f"block_size={self.block_size}, device={self.device})"
        )

    cdef inline int64_t read_row(self, row, str name) except -1:
        return read_int(row, name, 0, self.max_rows - 1)

    cdef inline StoredRow* row(self, int64_t row) noexcept:
        return &self.stored[self.names[row]]

    def blocks(self, row):
        """The blocks of a row, as a list, with changes that are not committed yet."""
        return self.row(self.read_row(row, "row")).blocks

    def append(self, row, blocks):
        """Add block ids to the end of a row."""
        cdef vector[int64_t] ids
        index = self.read_row(row, "row")
        read_ints(blocks, "blocks", 0, INT32_MAX, ids)
        stored = self.row(index)
        if <int64_t>(stored.blocks.size() + ids.size()) > self.max_blocks:
            raise ValueError(
                f"row {index} has {stored.blocks.size()} blocks, and {ids.size()} more would pass "
                f"max_blocks={self.max_blocks}"
            )
        stored.blocks.insert(stored.blocks.end(), ids.begin(), ids.end())

    def truncate(self, row, num_blocks):
        """Keep only the first `num_blocks` blocks of a row."""
        index = self.read_row(row, "row")
        length = read_int(num_blocks, "num_blocks", 0, self.max_blocks)
        stored = self.row(index)
        if length > <int64_t>stored.blocks.size():
            raise ValueError(f"num_blocks is {length}, but row {index} has {stored.blocks.size()}")
        shorten(stored, length)

    def clear(self, row):
        """Empty a row."""
        shorten(self.row(self.read_row(row, "row")), 0)

    def swap(self, a, b):
        """Exchange two rows."""
        i, j = self.read_row(a, "a"), self.read_row(b, "b")
        self.names[i], self.names[j] = self.names[j], self.names[i]

    def move(self, src, dst):
        """Replace row `dst` with row `src`, and leave `src` empty unless it is `dst`."""
        i, j = self.read_row(src, "src"), self.read_row(dst, "dst")
        if i != j:
            self.names[i], self.names[j] = self.names[j], self.names[i]
            shorten(self.row(i), 0)

    def commit(self, rows, starts, counts, *, pad_rows=None, pad_tokens=None, stream=None):
        """Queue the step in which `rows[i]` gets `counts[i]` tokens from position `starts[i]`.

        `pad_rows` and `pad_tokens` are sizes to pad the step's arrays to: with empty rows, and
        with slot -1. Blocks while 256 earlier commits are still queued.
        """
        cdef vector[int64_t] batch, begin, count
        read_ints(rows, "rows", 0, self.max_rows - 1, batch)
        read_ints(starts, "starts", 0, MAX_COUNT, begin)
        read_ints(counts, "counts", 0, MAX_COUNT, count)
        if not batch.size() == begin.size() == count.size():
            raise ValueError(
                f"rows, starts and counts must be equally long, not {batch.size()}, "
                f"{begin.size()} and {count.size()}"
            )
        cdef Plan plan = self.plan(batch, begin, count)
        cdef Step step = Step.__new__(Step)
        step.table, step.num_indices = self, plan.num_indices
        step.num_rows, step.num_tokens = plan.num_rows, plan.num_tokens
        if pad_rows is not None:
            step.num_rows = read_int(pad_rows, "pad_rows", plan.num_rows, self.max_rows)
        if pad_tokens is not None:
            step.num_tokens = read_int(pad_tokens, "pad_tokens", plan.num_tokens, self.max_tokens)
        cdef Stream queue = self.pool.timeline.resolve(stream)
        queue.refuse_capture("commit()")

        cdef View diff
        cdef int64_t grid, nbytes = LEAST_DIFF_BYTES
        with self.committing:
            self.make_room(queue)
            grid = max(step.num_rows, self.shown_rows, 1)
            while True:
                while nbytes < diff_bytes(grid, plan):
                    nbytes *= 2  # Few sizes, so that the pool has one ready.
                diff = View.__new__(View)
                diff.allocate(self.pool, (nbytes,), BYTE, PINNED, False)
                # Other threads, and destructors, may have changed rows while that ran.
                plan = self.plan(batch, begin, count)
                if diff_bytes(grid, plan) <= nbytes:
                    break
            self.send(diff, grid, plan, batch, begin, count, queue)
        return step

    cdef Plan plan(
        self, const vector[int64_t]& batch, const vector[int64_t]& starts,
        const vector[int64_t]& counts,
    ) except *:
        cdef Plan plan = Plan(batch.size(), 0, 0, 0, 0)
        cdef int64_t length, end
        self.num_checks += 1
        for i in range(batch.size()):
            stored = self.row(batch[i])
            if stored.last_seen == self.num_checks:
                raise ValueError(f"rows has {batch[i]} more than once")
            stored.last_seen = self.num_checks
            length, end = stored.blocks.size(), starts[i] + counts[i]
            if end > length * self.block_size:
                raise ValueError(
                    f"row {batch[i]} would reach {end} tokens (start {starts[i]} + count "
                    f"{counts[i]}), but its {length} blocks hold {length * self.block_size}"
                )
            plan.num_tokens += counts[i]
            plan.num_indices += self.blocks_for(end)
            plan.num_ids += length - stored.num_applied
            plan.longest = max(plan.longest, length, counts[i])
        if plan.num_tokens > self.max_tokens:
            raise ValueError(f"counts add up to {plan.num_tokens}, over max_tokens={self.max_tokens}")
        return plan

    cdef inline int32_t blocks_for(self, int64_t tokens) noexcept:
        return divide(tokens + self.block_size - 1, self.args.block_size)

    cdef int make_room(self, Stream stream) except -1:
        """Order this commit after the last one, on whatever stream, and bound those in flight."""
        while self.in_flight and (<Event>self.in_flight[0]).retired:
            self.in_flight.popleft()
        if len(self.in_flight) >= MAX_AHEAD:
            (<Event>self.in_flight[0]).join()
            self.in_flight.popleft()
        return stream.follow(self.in_flight[-1]) if self.in_flight else 0

    cdef int send(
        self, View diff, int64_t grid, Plan plan, const vector[int64_t]& batch,
        const vector[int64_t]& starts, const vector[int64_t]& counts, Stream stream,
    ) except -1:
        cdef BatchRow* entries = <BatchRow*>diff.data
        cdef int32_t* ids = <int32_t*>(entries + grid)
        cdef BatchRow entry = BatchRow(0, 0, 0, 0, 0, 0, 0, 0, 0)
        cdef int64_t i, fresh
        for i in range(grid):
            entry.num_blocks = entry.num_applied = entry.start = entry.count = fresh = 0
            if i < plan.num_rows:
                stored = self.row(batch[i])
                entry.row, entry.start, entry.count = self.names[batch[i]], starts[i], counts[i]
                entry.num_blocks, entry.num_applied = stored.blocks.size(), stored.num_applied
                fresh = entry.num_blocks - entry.num_applied
                if fresh:
                    memcpy(ids + entry.ids_offset, &stored.blocks[entry.num_applied], fresh * 4)
                stored.num_applied = entry.num_blocks
            entry.num_stale, self.shown_blocks[i] = self.shown_blocks[i], entry.num_blocks
            plan.longest = max(plan.longest, entry.num_stale)
            entries[i] = entry
            entry.ids_offset += fresh
            entry.token_offset += entry.count
            entry.csr_offset += self.blocks_for(entry.start + entry.count)

        cdef CommitArgs args = self.args
        args.num_tokens, args.num_stale_tokens = plan.num_tokens, self.shown_tokens
        plan.longest = max(plan.longest, (self.shown_tokens - plan.num_tokens) // grid)
        cdef unsigned threads = 32
        while threads < 512 and threads * 4 < plan.longest:
            threads *= 2
        self.shown_rows, self.shown_tokens = plan.num_rows, plan.num_tokens
        try:
            if not self.pool.timeline.backend.can_map:
                diff = to_device(diff, stream)
            args.batch = <BatchRow*>diff.data
            args.ids = <int32_t*>(args.batch + grid)
            command = new_launch(self.kernel, &args, sizeof(args), grid, threads)
            self.in_flight.append(stream.submit(&command, self.buffers, (diff,)))
        except BaseException:
            self.forget_device()
            raise
        return 0

    cdef void forget_device(self) noexcept:
        """Assume nothing of the device's copy, so that the next commit rewrites all it uses."""
        for i in range(self.max_rows):
            self.stored[i].num_applied = 0
            self.shown_blocks[i] = self.max_blocks
        self.shown_rows, self.shown_tokens = self.max_rows, self.max_tokens


cdef inline int64_t diff_bytes(int64_t grid, Plan plan) noexcept:
    return grid * sizeof(BatchRow) + plan.num_ids * sizeof(int32_t)


cdef inline void shorten(StoredRow* stored, int32_t length) noexcept:
    stored.blocks.resize(length)
    stored.num_applied = min(stored.num_applied, length)

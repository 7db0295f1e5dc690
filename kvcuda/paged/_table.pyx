"""The block table: kept on the host, and mirrored to the device by diffs.

Each row points to a *place* in the device's table. `move` and `swap` only exchange places, so they
send nothing. A commit sends a *diff*: an entry for each row of its batch, and the ids of those rows
that the device does not have yet.
"""

import numpy as np

cimport cython
from cpython.pythread cimport PyThread_get_thread_ident
from libc.stdint cimport INT32_MAX, INT32_MIN
from libc.string cimport memcpy
from libcpp.unordered_map cimport unordered_map

from ..core._args cimport Divisor, divide, make_divisor
from ..core._backend cimport new_launch
from ..core._copy cimport to_device
from ..core._dtypes cimport DType, as_dtype
from ..core._integers cimport read_int, read_ints
from ..core._lock cimport acquire
from ..core._view cimport PINNED

from ..core._device import Device, memory_pool_of
from ..core._ndarray import zeros

cdef DType BYTE = as_dtype("uint8")

cdef enum:
    MAX_AHEAD = 256  # Commits in flight. With explicit copies they fill half a stream's queue.
    MAX_ROWS = 1 << 20
    LEAST_DIFF_BYTES = 4096
    # A commit counts as this many more calls towards the timeline's next sweep. Its diff is then
    # reused while it is still in the processor's cache.
    COMMIT_CREDIT = 7


@cython.final
cdef class BlockTable:
    """Which blocks each sequence has. Changes stay on the host until `commit` sends them.

    `pad` fills a row beyond its blocks. `max_tokens` bounds one step; by default it is what the
    table can hold, kept between 2**16 and 2**20.
    """

    def __cinit__(self, max_rows, max_blocks, block_size, *, device, pad=0, max_tokens=None):
        self.scratch.resize(3)
        rows = read_int(max_rows, "max_rows", 1, MAX_ROWS)
        self.block_size = read_int(block_size, "block_size", 1, MAX_COUNT)
        self.max_blocks = read_int(
            max_blocks, "max_blocks", 1, MAX_COUNT // max(rows, self.block_size)
        )
        self.pad = read_int(pad, "pad", INT32_MIN, INT32_MAX)
        if max_tokens is None:
            max_tokens = default_max_tokens(rows * self.max_blocks * self.block_size)
        self.max_tokens = read_int(max_tokens, "max_tokens", 1, MAX_COUNT)
        self.device = device = Device(device)
        self.pool = memory_pool_of(device)
        self.kernel = self.pool.timeline.backend.kernels["commit"]
        self.in_flight = []

        cdef View table = zeros((rows, self.max_blocks), np.int32, device=device)
        cdef View num_shown = zeros(rows, np.int32, device=device)
        self.buffers = StepBuffers(rows, self.max_blocks, self.max_tokens, self.pad, device)
        self.written = table, num_shown, *self.buffers
        self.args.table = <int32_t*>table.data
        self.args.num_shown = <int32_t*>num_shown.data
        self.args.block_table = <int32_t*>self.buffers.block_table.data
        self.args.slot_mapping = <int64_t*>self.buffers.slot_mapping.data
        self.args.positions = <int64_t*>self.buffers.positions.data
        self.args.query_starts = <int32_t*>self.buffers.query_starts.data
        self.args.seq_lens = <int32_t*>self.buffers.seq_lens.data
        self.args.indptr = <int32_t*>self.buffers.indptr.data
        self.args.indices = <int32_t*>self.buffers.indices.data
        self.args.last_page_len = <int32_t*>self.buffers.last_page_len.data
        self.args.max_blocks, self.args.pad = self.max_blocks, self.pad
        self.args.block_size = make_divisor(self.block_size)

        self.ids.resize(rows)
        self.changed.resize(rows)
        for place in range(rows):
            self.rows.push_back(Row(place, 0, 0, 0, 0))
        self.max_rows = rows

    def __repr__(self):
        return (
            f"BlockTable(max_rows={self.max_rows}, max_blocks={self.max_blocks}, "
            f"block_size={self.block_size}, device={self.device})"
        )

    cdef Row* row(self, row, str name) except NULL:
        return &self.rows[read_int(row, name, 0, self.max_rows - 1)]

    cdef void shorten(self, Row* row, int32_t length) noexcept:
        for i in range(length, row.num_sent):
            self.removed.push_back(Removed(row.place, i, self.ids[row.place][i]))
        self.ids[row.place].resize(length)
        row.length, row.num_sent = length, min(row.num_sent, length)

    cdef void set_row(
        self, int32_t row_id, int32_t first, const vector[int32_t]& blocks, int32_t unchanged
    ) noexcept:
        """Give a row `blocks` from index `first` on. Its ids before index `unchanged` stay.

        A launch must follow, since the last step's `csr_host` cannot be built after this.
        """
        row = &self.rows[row_id]
        ids = &self.ids[row.place]
        row.first, row.length = first, first + blocks.size()
        unchanged = min(max(unchanged, first), row.length)
        row.num_sent = max(min(row.num_sent, unchanged), first)
        ids.resize(row.length)
        for i in range(unchanged, row.length):
            ids[0][i] = blocks[i - first]

    def blocks(self, row):
        """The blocks of a row, as a list, with changes that are not committed yet."""
        cdef vector[int32_t] ids = self.ids[self.row(row, "row").place]
        return ids

    def append(self, row, blocks):
        """Add block ids to the end of a row."""
        cdef vector[int32_t] new
        target = self.row(row, "row")
        if type(blocks) is list and len(<list>blocks) == 1 and type((<list>blocks)[0]) is int:
            if target.length < self.max_blocks:  # As in nearly every decode step.
                block = read_int((<list>blocks)[0], "blocks[0]", 0, INT32_MAX)
                self.ids[target.place].push_back(block)
                target.length += 1
                return
        read_ints(blocks, "blocks", 0, INT32_MAX, new)
        if target.length + <int64_t>new.size() > self.max_blocks:
            raise ValueError(
                f"row {row} has {target.length} blocks, and {new.size()} more would pass "
                f"max_blocks={self.max_blocks}"
            )
        ids = &self.ids[target.place]
        ids.insert(ids.end(), new.begin(), new.end())
        target.length = ids.size()

    def truncate(self, row, num_blocks):
        """Keep only the first `num_blocks` blocks of a row."""
        target = self.row(row, "row")
        length = read_int(num_blocks, "num_blocks", 0, self.max_blocks)
        if length > target.length:
            raise ValueError(f"num_blocks is {length}, but row {row} has {target.length}")
        self.shorten(target, length)

    def clear(self, row):
        """Empty a row."""
        self.shorten(self.row(row, "row"), 0)

    def swap(self, a, b):
        """Exchange two rows."""
        one, other = self.row(a, "a"), self.row(b, "b")
        one[0], other[0] = other[0], one[0]

    def move(self, src, dst):
        """Replace row `dst` with row `src`, and leave `src` empty unless it is `dst`."""
        source, target = self.row(src, "src"), self.row(dst, "dst")
        if source != target:
            self.shorten(target, 0)
            source[0], target[0] = target[0], source[0]

    def commit(self, rows, starts, counts, *, pad_rows=None, pad_tokens=None, stream=None):
        """Queue the step in which `rows[i]` gets `counts[i]` tokens from position `starts[i]`.

        `pad_rows` and `pad_tokens` are sizes to pad the step's arrays to: with empty rows, and
        with slot -1. Blocks while 256 earlier commits are still queued.
        """
        cdef vector[int32_t] batch[3]
        for i in range(3):
            batch[i].swap(self.scratch[i])
        read_ints(rows, "rows", 0, self.max_rows - 1, batch[0])
        read_ints(starts, "starts", 0, MAX_COUNT, batch[1])
        read_ints(counts, "counts", 0, MAX_COUNT, batch[2])
        cdef int64_t size = batch[0].size()
        if not batch[0].size() == batch[1].size() == batch[2].size():
            raise ValueError(
                f"rows, starts and counts must be equally long, not {size}, {batch[1].size()} and "
                f"{batch[2].size()}"
            )
        if size > self.max_rows:
            raise ValueError(f"rows has {size} entries, over max_rows={self.max_rows}")
        step = self.new_step(size, pad_rows, pad_tokens)
        cdef Stream queue = self.pool.timeline.resolve(stream)
        queue.refuse_capture("commit()")
        self.launch(batch, step, queue)
        for i in range(3):
            batch[i].swap(self.scratch[i])
        return step

    cdef Step new_step(self, int64_t size, pad_rows, pad_tokens):
        """A Step for `size` rows, with its padding checked and set. `launch` fills in the rest."""
        cdef Step step = Step.__new__(Step)
        step.table, step.buffers, step.num_rows, step.num_tokens = self, self.buffers, size, -1
        if pad_rows is not None:
            step.num_rows = read_int(pad_rows, "pad_rows", size, self.max_rows)
        if pad_tokens is not None:
            step.num_tokens = read_int(pad_tokens, "pad_tokens", 0, self.max_tokens)
        return step

    cdef int check_tokens(self, Step step, int64_t num_tokens) except -1:
        if num_tokens > self.max_tokens:
            raise ValueError(f"counts add up to {num_tokens}, over max_tokens={self.max_tokens}")
        if 0 <= step.num_tokens < num_tokens:
            raise ValueError(f"pad_tokens is {step.num_tokens}, under the {num_tokens} tokens")
        return 0

    cdef Event launch(self, const vector[int32_t]* batch, Step step, Stream stream):
        """Queue a step for `batch`: its rows, starts and counts. Returns the launch's event."""
        if self.committer == <unsigned long>PyThread_get_thread_ident():
            raise RuntimeError("a destructor called commit() during a commit of the same table")
        acquire(&self.committing)
        try:
            self.committer = PyThread_get_thread_ident()
            self.pool.timeline.credit -= COMMIT_CREDIT
            self.order_after_last(stream)
            return self.send(batch, step, stream)
        finally:
            self.committer = 0
            self.committing.unlock()

    cdef int wait_for_queue(self) except -1:
        """Block while MAX_AHEAD commits are in flight."""
        return (<Event>self.in_flight[0]).join() if len(self.in_flight) >= MAX_AHEAD else 0

    cdef int order_after_last(self, Stream stream) except -1:
        """Order this commit after the last one, on whatever stream, and bound those in flight."""
        cdef Py_ssize_t finished = 0
        self.wait_for_queue()
        while finished < len(self.in_flight) and (<Event>self.in_flight[finished]).retired:
            finished += 1
        if finished:
            del self.in_flight[:finished]
        return stream.follow(self.in_flight[-1]) if self.in_flight else 0

    cdef Event send(self, const vector[int32_t]* batch, Step step, Stream stream):
        """Write the diff, and launch the kernel that applies it."""
        # The grid covers the last step's rows too, so that those beyond this step are cleared.
        cdef int64_t grid = max(step.num_rows, self.shown_rows, 1), nbytes = LEAST_DIFF_BYTES
        cdef int64_t header_bytes = (grid + 1) * sizeof(BatchRow)
        cdef Totals totals = Totals(grid, 0, 0, 0)  # A guess at the ids, enough for decoding.
        cdef View diff = None
        cdef int64_t num_changed = 0
        # Other threads and destructors may change rows during an allocation. So allocate first,
        # then read the rows, and start again if their ids do not fit.
        while diff is None or header_bytes + totals.ids * 4 > nbytes:
            while header_bytes + totals.ids * 4 > nbytes:
                nbytes *= 2  # Few sizes, so that the pool has one ready.
            diff = View.__new__(View)
            diff.allocate_flat(self.pool, nbytes, BYTE, PINNED)
            num_changed = self.write_entries(<BatchRow*>diff.data, grid, batch, &totals)
        self.check_tokens(step, totals.tokens)
        self.write_ids(<int32_t*>(diff.data + header_bytes), num_changed)
        self.num_commits += 1
        self.last_diff = diff
        self.removed.clear()

        cdef CommitArgs args = self.args
        args.num_tokens, args.num_stale_tokens = totals.tokens, self.shown_tokens
        cdef unsigned threads = 32
        while threads < 512 and threads * 4 < max(totals.longest, self.shown_longest):
            threads *= 2
        try:
            if not self.pool.timeline.backend.can_map:
                diff = to_device(diff, stream)
            args.batch, args.ids = <BatchRow*>diff.data, <int32_t*>(diff.data + header_bytes)
            command = new_launch(self.kernel, &args, sizeof(args), grid, threads)
            command.overlap = True
            event = stream.submit(&command, self.written, (diff,))
        except BaseException:
            for i in range(self.max_rows):  # The device may not have got this diff.
                self.rows[i].num_sent = self.rows[i].first
            raise
        self.in_flight.append(event)
        self.shown_rows, self.shown_tokens = batch[0].size(), totals.tokens
        self.shown_longest = totals.longest
        step.num_tokens, step.num_indices = max(step.num_tokens, totals.tokens), totals.indices
        step.number = self.num_commits
        return event

    cdef int64_t write_entries(
        self, BatchRow* entries, int64_t grid, const vector[int32_t]* batch, Totals* totals
    ) except -1:
        """Check the batch, and write the diff's entries. Returns how many rows have new ids.

        No row's ids are marked as sent, so this may raise, or run again.
        """
        cdef const int32_t* row_ids = batch[0].data()
        cdef const int32_t* starts = batch[1].data()
        cdef const int32_t* counts = batch[2].data()
        cdef Row* rows = self.rows.data()
        cdef int32_t* changed = self.changed.data()
        cdef Divisor block_size = self.args.block_size
        cdef int64_t i, size = batch[0].size(), num_changed = 0, ids = 0, tokens = 0, indices = 0
        cdef int32_t start, count, length, fresh, longest = 0
        cdef uint32_t end, stamp = self.new_stamp()
        entries[0] = BatchRow(0, 0, 0, 0, 0, 0)
        for i in range(size):
            row, start, count = &rows[row_ids[i]], starts[i], counts[i]
            length, fresh, end = row.length, row.length - row.num_sent, <uint32_t>start + count
            if row.last_batch == stamp or end > length * block_size.value:
                self.refuse_row(row_ids[i], start, count, stamp)
            row.last_batch = stamp
            if fresh:
                changed[num_changed] = row_ids[i]
                num_changed += 1
                ids += fresh
            tokens += count
            indices += divide(end + block_size.value - 1, block_size) - row.first
            longest = max(longest, length, count)
            entries[i + 1] = BatchRow(row.place, length, start, ids, tokens, indices)
        for i in range(size, grid):
            entries[i + 1] = BatchRow(0, 0, 0, ids, tokens, indices)
        totals[0] = Totals(ids, tokens, indices, longest)
        return num_changed

    cdef uint32_t new_stamp(self) noexcept:
        self.num_batches += 1
        if self.num_batches == 0:  # It has wrapped round.
            for i in range(self.max_rows):
                self.rows[i].last_batch = 0
            self.num_batches = 1
        return self.num_batches

    cdef int refuse_row(
        self, int32_t row_id, int64_t start, int64_t count, uint32_t stamp
    ) except -1:
        cdef Row row = self.rows[row_id]
        if row.last_batch == stamp:
            raise ValueError(f"rows has {row_id} more than once")
        raise ValueError(
            f"row {row_id} would reach {start + count} tokens (start {start} + count {count}), but "
            f"its {row.length} blocks hold {row.length * self.block_size}"
        )

    cdef void write_ids(self, int32_t* ids, int64_t num_changed) noexcept:
        for i in range(num_changed):
            row = &self.rows[self.changed[i]]
            fresh = row.length - row.num_sent
            memcpy(ids, &self.ids[row.place][row.num_sent], fresh * sizeof(int32_t))
            ids += fresh
            row.num_sent = row.length

    def _host_csr(self, Step step):
        """The CSR arrays as the kernel made them, whatever has been done to the rows since."""
        if step.number != self.num_commits:
            raise RuntimeError("csr_host must first be read before the next commit")
        arrays = tuple(
            [np.zeros(n, np.int32) for n in (step.num_rows + 1, step.num_indices, step.num_rows)]
        )
        cdef int32_t[::1] indptr = arrays[0], indices = arrays[1], last_page_len = arrays[2]
        cdef const BatchRow* entries = <BatchRow*>self.last_diff.data
        cdef unordered_map[int32_t, int32_t] row_at  # By place.
        cdef int64_t i, first, count, length
        for i in range(step.num_rows):
            row = entries[i + 1]
            ids = &self.ids[row.place]
            indptr[i + 1] = row.indices_end
            length = row.start + row.tokens_end - entries[i].tokens_end
            count = row.indices_end - indptr[i]
            first = (length + self.block_size - 1) // self.block_size - count
            count = min(count, <int64_t>ids.size() - first)
            if count > 0:
                memcpy(&indices[indptr[i]], &ids[0][first], count * sizeof(int32_t))
            last_page_len[i] = (length - 1) % self.block_size + 1 if length else 0
            if row.num_blocks and not self.removed.empty():
                row_at[row.place] = i
        for lost in self.removed:
            if row_at.count(lost.place):
                i = row_at[lost.place]
                if indptr[i] + lost.index < indptr[i + 1]:
                    indices[indptr[i] + lost.index] = lost.block
        return arrays

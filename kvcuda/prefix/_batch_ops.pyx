"""A Batch's calls that run every step: checking their arguments, and ordering their parts.

The loops over all of a step's sequences go through borrowed pointers. Counting references there
would take longer than their work.
"""

cimport cython
from cpython.pythread cimport PyThread_get_thread_ident
from cpython.object cimport PyObject, PyTypeObject
from cpython.tuple cimport PyTuple_GET_ITEM
from libc.stdint cimport INT32_MAX, int32_t, int64_t, uint64_t
from libcpp.vector cimport vector

from ..blocks._manager cimport BlockManager
from ..blocks._ref_scope cimport RefScope
from ..core._backend cimport PER_THREAD_STREAM
from ..core._integers cimport read_int, read_ints
from ..core._lock cimport Lock
from ..core._stream cimport Event, Stream
from ..paged._step cimport Step
from ..paged._table cimport MAX_COUNT, BlockTable, default_max_tokens
from ._batch_sequence cimport BatchSequence
from ._token_chain cimport TokenChain
from ._groups cimport LayerGroup, GroupBlocks
from ._step_plan cimport COUNTS, ROWS, STARTS, StepPlan
from ._capacity cimport DeviceCapacity
from ._sequence cimport NEVER_CURRENT, Sequence
from ._step_update cimport StepUpdate

from ..blocks._ref_scope import end_postponed


cdef class BatchOps:
    """The compiled base class of Batch."""

    cdef object tiers
    cdef Lock lock
    cdef public list _ready  # For the next `poll` to return.
    cdef tuple groups, tables
    cdef DeviceCapacity capacity
    cdef readonly Stream stream
    cdef readonly int64_t max_rows, max_blocks, max_tokens
    cdef int64_t block_size
    cdef list free_rows
    cdef BlockTable paged_table  # The last paged group's table, or None.
    cdef vector[int32_t] state_rows  # The rows with which the state groups' tables last launched.
    cdef int64_t num_state_rows  # Their number with padding, or -1 if a state's slot has changed.
    cdef uint64_t num_calls  # Numbers both new sequences and the calls that list sequences.
    cdef unsigned long thread

    def _bind(self, tiers, Stream stream not None, max_rows, max_blocks, max_tokens):
        cdef LayerGroup group
        cdef BlockTable table
        self.groups, self.capacity, self.block_size = tiers.groups, tiers.capacity, tiers.block_size
        self.stream, self.thread = stream, PyThread_get_thread_ident()
        self.max_rows = read_int(max_rows, "max_rows", 1, MAX_COUNT)
        most = MAX_COUNT // max(self.max_rows, self.block_size)
        self.max_blocks = read_int(max_blocks, "max_blocks", 1, most)
        if max_tokens is None:
            max_tokens = default_max_tokens(self.max_rows * self.max_blocks * self.block_size)
        tables = []
        for group in self.groups:
            # A state's table has one block a row, which stands for all its positions.
            width, size = self.max_blocks, self.block_size
            if group.is_state:
                width, size = 1, MAX_COUNT
            table = BlockTable(
                max_rows, width, size, device=stream.device, pad=group.pad, max_tokens=max_tokens
            )
            table.buffers.has_states = group.is_state
            tables.append(table)
        paged = [tables[group.index] for group in self.groups if not group.is_state]
        self.paged_table, self.num_state_rows = paged[-1] if paged else None, -1
        for table in tables if paged else ():
            if table.buffers.has_states:
                table.buffers.share_positions(self.paged_table.buffers)
        self.tables, self.max_tokens = tuple(tables), table.max_tokens
        self.free_rows = list(reversed(range(self.max_rows)))
        self.tiers, self.lock, self._ready = tiers, tiers.lock, []

    def poll(self, wait=False):
        """The sequences that have become ready, in the order opened. `wait` waits for all.

        One becomes ready when its hit is in place, and again when a recv into it has ended. This
        call also advances the loads, and frees what ended sessions held, so make it every step.
        """
        self._require_stream("poll()")
        self._gather_ready(wait)
        ready, self._ready = self._ready, []
        return ready

    def extend(self, seqs, tokens, counts=None):
        """Add tokens that are final, never drafts: one a sequence, or `counts[i]` to `seqs[i]`."""
        cdef vector[int32_t] flat, sizes
        cdef int64_t i, total = 0
        cdef PyObject* seq
        read_ints(tokens, "tokens", 0, INT32_MAX, flat)
        if counts is not None:
            read_ints(counts, "counts", 0, MAX_COUNT, sizes)
        listed = self.read_sequences(seqs)
        if counts is None:
            if flat.size() != <size_t>len(listed):
                raise ValueError(
                    f"tokens has {flat.size()} entries, but seqs has {len(listed)}; give one token "
                    "for each sequence, or say with counts= how many each gets"
                )
            for i in range(len(listed)):
                seq = PyTuple_GET_ITEM(listed, i)
                (<BatchSequence>seq)._chain.append_one(flat[i])
            return
        if sizes.size() != <size_t>len(listed):
            raise ValueError(f"counts has {sizes.size()} entries, but seqs has {len(listed)}")
        for size in sizes:
            total += size
        if total != <int64_t>flat.size():
            raise ValueError(f"tokens has {flat.size()} entries, but counts add up to {total}")
        cdef const int32_t* next_tokens = flat.data()
        for i in range(len(listed)):
            (<BatchSequence>PyTuple_GET_ITEM(listed, i))._chain.append(next_tokens, sizes[i])
            next_tokens += sizes[i]

    def fit(self, seqs, starts, counts):
        """How many of the leading sequences `commit` could take now. It changes nothing."""
        plan = self.read_step(starts, counts)
        with self.lock:
            self.collect_released()
            self.check_step(plan, seqs)
            plan.limit_tokens(self.max_tokens)
            return plan.make(self.capacity, self.block_size, False)

    def commit(self, seqs, starts, counts, *, pad_rows=None, pad_tokens=None):
        """Queue the step in which `seqs[i]` gets `counts[i]` tokens from position `starts[i]`.

        A start says that all KV before it is queued and final, so the blocks there are published.
        With too few blocks, it raises CacheFullError and changes nothing.
        """
        cdef BlockTable table
        plan = self.read_step(starts, counts)
        self._require_stream("commit()")
        for table in self.tables:
            table.wait_for_queue()  # Before the lock, so that no other thread waits too.
        with self.lock:
            self._catch_up()
            self.check_step(plan, seqs)
            steps = [table.new_step(len(plan.seqs), pad_rows, pad_tokens) for table in self.tables]
            (<BlockTable>self.tables[0]).check_tokens(steps[0], plan.num_tokens)
            plan.make(self.capacity, self.block_size, True)
            self.lock.begin_change()
            self.carry_out(plan, steps)
        cdef Step step = steps[0]
        step.other_groups = tuple(steps[1:]) if len(steps) > 1 else None
        return step

    @cython.final
    cdef int carry_out(self, StepPlan plan, list steps) except -1:
        """Make a commit's changes. `_step_update` says why their order matters."""
        cdef BatchSequence seq
        cdef Event event = None
        cdef int64_t i, generation = self.tiers.generation
        update = StepUpdate(self.groups, self.tiers.writers, self.stream)
        cdef const int32_t* starts = plan.batch[STARTS].data()
        cdef const int32_t* counts = plan.batch[COUNTS].data()
        cdef tuple seqs = plan.seqs
        cdef PyObject* each
        for i in range(len(seqs)):
            each = PyTuple_GET_ITEM(seqs, i)
            (<BatchSequence>each).start = starts[i]
            (<BatchSequence>each).end = starts[i] + counts[i]
            (<BatchSequence>each).num_known = (<BatchSequence>each)._chain.num_tokens
            (<BatchSequence>each).is_at_start = False
        for i in plan.active:
            update.start_at(<BatchSequence>plan.seqs[i], starts[i], generation)
        try:
            update.publish_windows()
            update.release_blocks(plan)
            update.take(plan)
            for seq in update.publishers:
                update.save_states(seq)
            update.copy()
            update.publish_blocks()
            for i in plan.active:
                seq = <BatchSequence>plan.seqs[i]
                seq.find_quiet_range()
                if seq.needs_row_update:
                    self.refresh_rows(seq)
            event = self.launch_tables(plan, steps)
        except MemoryError:  # From a table or a copy. The sequences' KV is in doubt from here on.
            for seq in plan.seqs:
                seq.generation, seq.quiet_before = NEVER_CURRENT, 0
            update.fence_blocks(self.stream.mark((), ()))
            self.lock.end_change()
            raise
        return update.finish(event)

    @cython.final
    cdef Event launch_tables(self, StepPlan plan, list steps):
        """Launch each group's table, and return the last launch's event.

        A state keeps its slot, and a state group shares a paged group's positions. So a state
        group's table needs a launch only if the step's sequences differ from the last step's.
        """
        cdef Event event = None
        cdef Step step = steps[0]
        cdef bint has_same_states = (
            self.paged_table is not None
            and len(steps) > 1
            and self.num_state_rows == step.num_rows
            and self.state_rows == plan.batch[ROWS]
        )
        self.num_state_rows = -1
        for i in range(len(steps)):
            table, step = <BlockTable>self.tables[i], steps[i]
            if table.buffers.has_states and has_same_states:
                step.num_tokens = max(step.num_tokens, plan.num_tokens)
            else:
                event = table.launch(plan.batch, step, self.stream)
        if len(steps) > 1:
            self.state_rows, self.num_state_rows = plan.batch[ROWS], step.num_rows
        return event

    @cython.final
    cdef int refresh_rows(self, BatchSequence seq) except -1:
        cdef GroupBlocks blocks
        for blocks in seq._groups:
            if blocks.group.is_state:
                if blocks.unchanged:
                    continue
                self.num_state_rows = -1
            table = <BlockTable>self.tables[blocks.group.index]
            table.set_row(seq.row, blocks.first, blocks.refs.held, blocks.unchanged)
            blocks.unchanged = blocks.first + blocks.refs.held.size()
        seq.needs_row_update = False
        return 0

    def _publish(self, BatchSequence seq, num_tokens):
        start = read_int(num_tokens, "num_tokens", 0, MAX_COUNT)
        check_start(seq, start, "num_tokens")
        self._require_stream("publish()")
        with self.lock:
            self._catch_up()
            seq.require_ready()
            self.lock.begin_change()
            update = StepUpdate(self.groups, self.tiers.writers, self.stream)
            update.at_checkpoint, seq.is_at_start, seq.quiet_before = True, True, 0
            update.start_at(seq, start, self.tiers.generation)
            if update.publishers:
                update.publish_windows()
                update.save_states(seq)
                update.copy()
                update.publish_blocks()
                update.finish(self.stream.mark((), ()))

    def _fork(self, BatchSequence parent):
        cdef GroupBlocks theirs, ours
        cdef vector[int64_t] needed, held
        self._require_stream("fork()")
        with self.lock:
            self._catch_up()
            parent.require_ready()
            parent.quiet_before = 0  # Its last block is about to be shared.
            for theirs in parent._groups:
                needed.push_back(theirs.group.is_state & parent.has_state)
                held.push_back(theirs.refs.held.size())
            if not self.capacity.fits(needed):
                raise self.capacity.refusal(needed, held, (parent,), self)
            seq = <BatchSequence>self._new_sequence(parent._chain.copy(), parent.generation)
            update = StepUpdate(self.groups, [], self.stream)
            for theirs, ours in zip(parent._groups, seq._groups):
                group = theirs.group.index
                ours.first, ours.num_discarded = theirs.first, theirs.num_discarded
                ours.first_whole = theirs.first_whole
                if needed[group]:
                    self.capacity.start_taking(group, needed)
                    update.take_one(update.groups[group], ours.refs, theirs.refs.held[0])
                else:
                    for block in theirs.refs.held:
                        ours.refs.add(block)
            update.copy()
        seq._hit_depth, seq.num_published = parent._hit_depth, parent.num_published
        seq.start, seq.end, seq.checkpoints = parent.start, parent.end, parent.checkpoints
        seq.num_known, seq.is_at_start = parent.num_known, parent.is_at_start
        seq.has_state, seq.num_received, seq.is_ready = parent.has_state, parent.num_received, True
        return seq

    def _new_sequence(self, TokenChain chain, int64_t generation):
        """A sequence with a row and no blocks. Needs the lock."""
        cdef LayerGroup group
        if not self.free_rows:
            raise ValueError(f"all max_rows={self.max_rows} rows are taken; close a sequence first")
        cdef BatchSequence seq = BatchSequence.__new__(BatchSequence)
        scope = RefScope(self.stream.timeline, self.stream, "open()")
        ref_lists = [group.manager.empty_refs() for group in self.groups]
        seq.setup(self.tiers, scope, chain, generation, ref_lists)
        for blocks in seq._groups:
            (<GroupBlocks>blocks).holds_host_copies = True
        self.num_calls += 1
        seq.batch, seq.needs_row_update, seq._number = self, True, self.num_calls
        seq.row, seq.free_rows = self.free_rows.pop(), self.free_rows
        return seq

    cpdef _require_stream(self, str what):
        """Raise unless this thread can queue work behind the batch's steps now."""
        self.require_open()
        self.stream.refuse_capture(what)
        if self.stream.handle == PER_THREAD_STREAM and self.thread != PyThread_get_thread_ident():
            raise RuntimeError(
                f"{what} was called on another thread than the one that made the Batch, so its "
                "per-thread default stream is not the one that has the steps"
            )

    cpdef _catch_up(self):
        """Finish closing the sequences that were closed since the last call. Needs the lock."""
        self.collect_released()
        if self.tiers.resume_points:
            self.tiers.keep_resume_points()

    @cython.final
    cdef int collect_released(self) except -1:
        if self.tiers.closing:
            self.tiers.end_closed()
        end_postponed()
        for manager in self.capacity.managers:
            (<BlockManager>manager).collect_released(False)
        return 0

    @cython.final
    cdef int require_open(self) except -1:
        if self.tiers is None:
            raise RuntimeError("this batch was never initialised")
        if self.tiers.closed:
            self.tiers.require_open()
        self.lock.check()
        return 0

    @cython.final
    cdef StepPlan read_step(self, starts, counts):
        self.require_open()
        cdef StepPlan plan = StepPlan.__new__(StepPlan)
        read_ints(starts, "starts", 0, MAX_COUNT, plan.batch[STARTS])
        read_ints(counts, "counts", 0, MAX_COUNT, plan.batch[COUNTS])
        return plan

    @cython.final
    cdef int check_step(self, StepPlan plan, seqs) except -1:
        cdef PyObject* seq
        cdef int64_t i, start, end, num_tokens = 0, most = self.max_blocks * self.block_size
        cdef tuple listed = self.read_sequences(seqs)
        plan.seqs = listed
        if not <size_t>len(plan.seqs) == plan.batch[STARTS].size() == plan.batch[COUNTS].size():
            raise ValueError(
                f"seqs, starts and counts must be equally long, not {len(plan.seqs)}, "
                f"{plan.batch[STARTS].size()} and {plan.batch[COUNTS].size()}"
            )
        plan.batch[ROWS].resize(len(plan.seqs))
        cdef int32_t* rows = plan.batch[ROWS].data()
        cdef const int32_t* starts = plan.batch[STARTS].data()
        cdef const int32_t* counts = plan.batch[COUNTS].data()
        for i in range(len(listed)):
            seq, start = PyTuple_GET_ITEM(listed, i), starts[i]
            end = start + counts[i]
            if not (<BatchSequence>seq).start <= start <= (<BatchSequence>seq).end:
                check_start(<BatchSequence>seq, start, f"starts[{i}]")
            if not (<BatchSequence>seq).is_quiet(start, end):
                if end > most:
                    raise ValueError(
                        f"seqs[{i}] would reach {end} tokens, but max_blocks={self.max_blocks} "
                        f"blocks hold {most}"
                    )
                plan.active.push_back(i)
            rows[i] = (<BatchSequence>seq).row
            num_tokens += counts[i]
        plan.num_tokens = num_tokens
        return 0

    @cython.final
    cdef tuple read_sequences(self, seqs):
        """Check `seqs`, and return a copy, since another thread may change the caller's list."""
        cdef PyObject* seq
        cdef Py_ssize_t i
        self.require_open()
        if not isinstance(seqs, (list, tuple)):
            raise TypeError(f"seqs must be a list of sequences, not {type(seqs)}")
        cdef tuple listed = tuple(seqs)
        cdef uint64_t call = self.num_calls + 1
        self.num_calls = call
        for i in range(len(listed)):
            seq = PyTuple_GET_ITEM(listed, i)
            is_ours = seq.ob_type == <PyTypeObject*>BatchSequence
            if not (is_ours and (<BatchSequence>seq).mark_listed(self, call)):
                self.refuse_sequence(<object>seq, i)
        return listed

    @cython.final
    cdef int refuse_sequence(self, seq, Py_ssize_t i) except -1:
        if not isinstance(seq, Sequence):
            raise TypeError(f"seqs[{i}] must be a Sequence, not {type(seq)}")
        if type(seq) is not BatchSequence or (<BatchSequence>seq).batch is not self:
            raise ValueError(f"seqs[{i}] is not of this batch, but of another or of none")
        if (<BatchSequence>seq).is_closed:
            raise ValueError(f"seqs[{i}] is closed")
        if not (<BatchSequence>seq).is_ready:
            raise ValueError(f"seqs[{i}] is not ready: poll() has not returned it yet")
        raise ValueError(f"seqs[{i}] is listed twice")


cdef int check_start(BatchSequence seq, int64_t start, str name) except -1:
    if start > seq.end:
        why = (
            f"only {seq.end} tokens were hits or have been committed, and the others have no KV "
            "until a commit covers them"
        )
    elif start < seq.start:
        why = f"the KV before {seq.start} is already final, by the hit or an earlier start"
    else:
        return 0
    raise ValueError(f"{name} is {start}, but must be from {seq.start} to {seq.end}: {why}")

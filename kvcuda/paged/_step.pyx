"""The arrays that a commit gives the model and its attention kernel."""

import numpy as np

cimport cython

from ..core._ndarray cimport alias

from ..core._ndarray import asarray, zeros


@cython.final
cdef class StepBuffers:
    """The device memory behind every step of one table. It starts as padding."""

    def __cinit__(self, int64_t rows, int64_t width, int64_t tokens, int pad, device):
        self.block_table = asarray(np.full((rows, width), pad, np.int32), device=device)
        self.seq_lens = zeros(rows, np.int32, device=device)
        self.slot_mapping = asarray(np.full(tokens, -1, np.int64), device=device)
        self.positions = zeros(tokens, np.int64, device=device)
        self.query_starts = zeros(rows + 1, np.int32, device=device)
        self.indptr = zeros(rows + 1, np.int32, device=device)
        self.indices = zeros(rows * width, np.int32, device=device)
        self.last_page_len = zeros(rows, np.int32, device=device)

    def share_positions(self, StepBuffers other not None):
        """Use another table's lengths and positions, so that these stay current with no launch."""
        self.seq_lens, self.positions = other.seq_lens, other.positions
        self.query_starts = other.query_starts

    def __iter__(self):
        yield from (self.block_table, self.seq_lens, self.slot_mapping, self.positions)
        yield from (self.query_starts, self.indptr, self.indices, self.last_page_len)


@cython.final
@cython.freelist(4)
cdef class Step:
    """One commit's arrays. They are views of fixed buffers, which the next commit rewrites."""

    def __init__(self):
        raise TypeError("steps come from the commit() of a Batch or a BlockTable")

    @property
    def groups(self):
        """A Step for each group of layers. This one is the first."""
        return (self, *(self.other_groups or ()))

    @property
    def block_table(self):
        """int32 [rows, max_blocks]: each row's blocks, then the pad value."""
        self.require_pages("block_table")
        return leading(self.buffers.block_table, self.num_rows)

    @property
    def seq_lens(self):
        """int32 [rows]: starts + counts."""
        return leading(self.buffers.seq_lens, self.num_rows)

    @property
    def slot_mapping(self):
        """int64 [tokens]: the slot of each new token, row after row."""
        self.require_pages("slot_mapping")
        return leading(self.buffers.slot_mapping, self.num_tokens)

    @property
    def positions(self):
        """int64 [tokens]: each new token's position in its sequence, and 0 for padding."""
        return leading(self.buffers.positions, self.num_tokens)

    @property
    def query_starts(self):
        """int32 [rows + 1]: where each row's new tokens begin, and then their total."""
        return leading(self.buffers.query_starts, self.num_rows + 1)

    @property
    def csr(self):
        """int32 `indptr`, `indices` and `last_page_len`, of the blocks that `seq_lens` covers."""
        self.require_pages("csr")
        return (
            leading(self.buffers.indptr, self.num_rows + 1),
            leading(self.buffers.indices, self.num_indices),
            leading(self.buffers.last_page_len, self.num_rows),
        )

    @property
    def csr_host(self):
        """`csr` as NumPy arrays, with no wait. The first read must precede the next commit."""
        self.require_pages("csr_host")
        if self.host_csr is None:
            self.host_csr = self.table._host_csr(self)
        return self.host_csr

    @property
    def state_slots(self):
        """int32 [rows]: the slot of each row's recurrent state, and -1 for padding."""
        if not self.buffers.has_states:
            raise AttributeError("this group has pages, not states, so it has no state_slots")
        slots = leading(self.buffers.block_table, self.num_rows)
        slots.index((slice(None), 0))
        return slots

    cdef int require_pages(self, str name) except -1:
        if self.buffers.has_states:
            raise AttributeError(f"this group has states, so it has state_slots but no {name}")
        return 0


cdef View leading(View whole, int64_t count):
    """`whole[:count]`, without the cost of parsing an index."""
    cdef View part = alias(whole)
    part.extent[0] = count
    part.set_bounds()
    return part

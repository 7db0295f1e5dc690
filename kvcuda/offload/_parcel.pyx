"""Copying between a cache and a *parcel*: the flat buffer that a transfer session ships.

Two peers may have different block sizes and hold different heads. So a parcel is made of *pieces*:
the heads that both peers hold, for a number of tokens that divides both block sizes.

A parcel is laid out like a host cache whose blocks are its pieces. If it is packed, the pieces
share one spill, which follows their bodies. So the bytes to send are always the buffer's first.
"""

cimport cython
from libc.stdint cimport INT32_MAX, UINT32_MAX, int32_t, int64_t, uint32_t
from libcpp.vector cimport vector

from ..core._integers cimport read_ints
from ..core._stream cimport Event
from ..core._view cimport View
from ..paged._planes cimport Planes
from ._checksum cimport Checksum
from ._descriptor cimport BlockIds, CopyDescriptor
from ._spill_table cimport SpillTable

from ._hazards import QueueEntry
from ._link import link_of
from ._packing import MAX_PACKED_BYTES, require_mapping, stored_layer_bytes


@cython.final
cdef class CacheSection:
    """Some heads of a cache, with each block cut into pieces of `piece_tokens` tokens.

    A state is not cut: it is one piece of one token, and `heads` does not matter.
    """

    cdef Planes planes
    cdef int64_t piece_tokens, block_pieces
    cdef readonly int64_t layer_bytes  # Of one layer of a piece.
    cdef int64_t body_bytes, spill_bytes  # The same when packed: the body, and the largest spill.

    def __cinit__(self, Planes whole not None, heads, int64_t piece_tokens):
        cdef int64_t block_tokens = whole.piece_tokens
        if piece_tokens < 1 or block_tokens % piece_tokens:
            raise ValueError(f"piece_tokens is {piece_tokens}, but must divide {block_tokens}")
        self.planes, self.piece_tokens = whole, piece_tokens
        self.block_pieces = block_tokens // piece_tokens
        if whole.format.num_tokens is not None:
            require_within(heads, "heads", whole.views[0].shape[2])
            part = whole.format.section(len(heads), piece_tokens)
            if part != whole.format:
                views = [view[:, :, heads.start : heads.stop] for view in whole.views]
                self.planes = Planes(part, views)
        self.layer_bytes = self.planes.format.layer_bytes
        self.body_bytes, self.spill_bytes = stored_layer_bytes(self.planes.format, True)

    cpdef (int64_t, int64_t) sizes(self, int64_t num_layers, int64_t num_pieces, bint packed):
        """The least and the most bytes that a parcel can have."""
        cdef int64_t count = num_layers * num_pieces
        if not packed:
            return count * self.layer_bytes, count * self.layer_bytes
        return count * self.body_bytes, count * (self.body_bytes + self.spill_bytes)


@cython.final
cdef class PieceList:
    """The pieces that hold tokens `start` to `stop` of `blocks`. `start` begins a piece."""

    cdef readonly CacheSection section
    cdef vector[int32_t] ids  # Piece j of a block has the id `block * block_pieces + j`.
    cdef uint32_t short_tokens  # The tokens in the last piece, or 0 if that piece is full.

    def __cinit__(self, CacheSection section not None, blocks, int64_t start, int64_t stop):
        cdef vector[int32_t] listed
        cdef int64_t i, size = section.piece_tokens, per_block = section.block_pieces
        read_ints(blocks, "blocks", 0, section.planes.num_blocks - 1, listed)
        if start % size or not 0 <= start <= stop <= <int64_t>listed.size() * per_block * size:
            raise ValueError(f"{listed.size()} blocks have no pieces from token {start} to {stop}")
        self.section, self.short_tokens = section, stop % size
        for i in range(start // size, (stop + size - 1) // size):
            self.ids.push_back(listed[i // per_block] * per_block + i % per_block)

    def __len__(self):
        return self.ids.size()


@cython.final
cdef class ParcelBuffer:
    """Flat bytes, on the host or the device, that hold one parcel at a time.

    Its copies use the link's urgent queues, but are not booked there and follow no stream. So the
    caller must know that the blocks are ready, and that no transfer of a Mover conflicts with them.

    `nbytes` and `checksum` are those of the last parcel, once its `event` has completed. Both ends
    get the same checksum if they give the same `seed` and the same KV arrives.
    """

    cdef readonly View memory
    cdef readonly Event event
    cdef Checksum running_sum
    cdef SpillTable spill_table
    cdef int64_t known_bytes
    cdef tuple queues

    def __cinit__(self, View memory not None):
        if memory.strides != (1,) or memory.ptr % 16:
            raise ValueError("memory must be flat bytes, aligned to 16")
        link = link_of(memory.device)
        self.memory, self.running_sum = memory, Checksum(memory.pool)
        self.queues = link.queue(False, urgent=True), link.queue(True, urgent=True)

    @property
    def nbytes(self):
        return self.known_bytes + (0 if self.spill_table is None else self.spill_table.nbytes)

    @property
    def checksum(self):
        return self.running_sum.result()

    def gather(self, PieceList pieces not None, span, layers, uint32_t seed, bint packed):
        """Queue a copy of `layers` of the pieces in `span`, with zeros past the last token."""
        self.move(False, pieces, span, layers, seed, packed, -1)

    def scatter(self, PieceList pieces not None, span, layers, uint32_t seed, bint packed, nbytes):
        """Queue a copy of the parcel in the buffer's first `nbytes` into the cache.

        Whatever those bytes hold, only the given pieces are written.
        """
        self.move(True, pieces, span, layers, seed, packed, nbytes)

    cdef int move(
        self, bint to_cache, PieceList pieces, span, layers, uint32_t seed, bint packed,
        int64_t nbytes,
    ) except -1:
        section, pool = pieces.section, self.memory.pool
        require_within(span, "span", pieces.ids.size())
        require_within(layers, "layers", section.planes.format.num_layers)
        least, most = section.sizes(len(layers), len(span), packed)
        nbytes = nbytes if to_cache else most
        if not least <= nbytes <= min(most, self.memory.extent[0]):
            raise ValueError(
                f"{len(span):,} pieces take {least:,} to {most:,} bytes, not {nbytes:,} in a "
                f"buffer of {self.memory.extent[0]:,}"
            )
        if section.planes.table.pool is not pool:
            raise ValueError(f"the pieces are not on {self.memory.device}")
        if packed:
            require_mapping(self.memory.device)
            if most > MAX_PACKED_BYTES:
                raise ValueError(f"a packed parcel has at most {MAX_PACKED_BYTES:,} bytes")

        # To the pipeline, the buffer is a host cache of one chunk, and piece i goes to its block i.
        cdef BlockIds ids = BlockIds.__new__(BlockIds), places = BlockIds.__new__(BlockIds)
        cdef int32_t i, first = span.start, count = len(span)
        for i in range(count):
            ids.ids.push_back(pieces.ids[first + i])
            places.ids.push_back(i)
        cdef bint is_short = pieces.short_tokens and span.stop == pieces.ids.size()
        self.running_sum.parcel.seed = seed
        self.running_sum.parcel.short_tokens = pieces.short_tokens
        self.running_sum.parcel.short_piece = count - 1 if is_short else UINT32_MAX
        queue = self.queues[to_cache]
        cdef CopyDescriptor desc = CopyDescriptor(
            section.planes, ids, places, (self.memory,), (INT32_MAX, INT32_MAX, 0), layers,
            section.body_bytes if packed else section.layer_bytes, queue.slice_bytes, to_cache,
            packed, self.running_sum,
        )
        if packed:
            desc.spill_table = SpillTable(pool, 1, not to_cache, self.memory[least:nbytes])
        self.known_bytes = nbytes if to_cache else least
        self.spill_table = None if to_cache else desc.spill_table
        entry, bands = QueueEntry(), [(layers, queue.slice_bytes)]
        try:
            with queue.lock, queue.pipeline.keep_gil():
                queue.pipeline.reserve_staging(desc)
                queue.submit(desc, entry, [], [], bands, False)
        except BaseException:
            if entry.end is not None:  # The caller gets no event to wait for.
                entry.end.synchronize()
            raise
        self.event = entry.end
        return 0


cdef int require_within(span, str name, int64_t limit) except -1:
    if span.step != 1 or not 0 <= span.start < span.stop <= limit:
        raise ValueError(f"{name} is {span}, but must be a run within range({limit})")
    return 0

"""A copy of one recurrent state, which a session can send while its sequence goes on."""

cimport cython
from libc.stdint cimport int32_t
from libc.string cimport memset

from ..core._args cimport Plane, StageBlocksArgs
from ..core._backend cimport new_launch
from ..core._stream cimport Stream
from ..core._view cimport View
from ..paged._planes cimport Planes

from ..core._ndarray import empty


@cython.final
cdef class Snapshot:
    """Device memory for one block of `source`. `planes` shows it as a cache of that one block."""

    cdef Planes source
    cdef View memory
    cdef readonly Planes planes

    def __cinit__(self, Planes source not None):
        self.source = source
        self.memory = empty((1, source.format.block_bytes), "uint8", device=source.table.device)
        views, offset = [], 0
        for plane in source.format.planes:
            views.append(self.memory[:, offset : offset + plane.nbytes])
            offset += plane.nbytes
        self.planes = Planes(source.format, views)

    def take(self, int32_t block, Stream stream not None):
        """Queue a copy of `block` of the source, in one launch, and return its event."""
        cdef StageBlocksArgs args
        if not 0 <= block < self.source.num_blocks:
            raise IndexError(f"block is {block}, but there are {self.source.num_blocks}")
        memset(&args, 0, sizeof(args))
        args.planes, args.staging = <Plane*>self.source.table.data, self.memory.data
        args.vector_bytes, args.pieces = self.source.vector_bytes, self.source.pieces
        args.blocks[0] = block
        launch = new_launch(self.source.kernel("stage_blocks"), &args, sizeof(args), 1, 0)
        self.source.shape_launch(&launch, len(self.source.views))
        return stream.submit(&launch, (self.memory,), (self.source, *self.source.views))

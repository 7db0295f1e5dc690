"""Where the kernels sum a parcel, and how the host learns the result. See parcels.cuh."""

import numpy as np

cimport cython

from ..core._args cimport ReportChecksumArgs
from ..core._backend cimport COPY, ZERO, new_command, new_launch
from ..core._dtypes cimport as_dtype
from ..core._memory cimport MemoryPool
from ..core._view cimport DEVICE, MAPPED, PINNED


@cython.final
cdef class Checksum:
    """It serves one parcel at a time, so that none has to allocate."""

    def __cinit__(self, MemoryPool pool not None):
        self.sums, self.report = View.__new__(View), View.__new__(View)
        self.sums.allocate_flat(pool, 2, as_dtype(np.int64), DEVICE)
        place = MAPPED if pool.timeline.backend.can_map else PINNED
        self.report.allocate_flat(pool, 1, as_dtype(np.int64), place)
        self.parcel.sum = <uint64_t*>self.sums.data

    cdef void aim(self, StageBlocksArgs* args, int64_t first_piece, int64_t first_plane) noexcept:
        """Fill in the arguments for a slice that starts there in the parcel."""
        args.parcel = self.parcel
        args.parcel.first_piece, args.parcel.first_plane = first_piece, first_plane

    cdef int begin(self, Stream stream) except -1:
        if not self.is_clear:
            command = new_command(ZERO)
            command.dst, command.nbytes = self.sums.data, sizeof(uint64_t)
            stream.submit(&command, (), (self,))
        self.is_clear = False
        return 0

    cdef int end(self, Stream stream) except -1:
        cdef bint is_mapped = self.report.place == MAPPED
        cdef ReportChecksumArgs args
        args.sum = self.parcel.sum
        args.report = <uint64_t*>self.report.data if is_mapped else args.sum + 1
        backend = stream.timeline.backend
        command = new_launch(backend.kernels["report_checksum"], &args, sizeof(args), 1, 1)
        backend.submit(stream.handle, &command, 0)  # The transfer's last event holds us.
        if not is_mapped:
            command = new_command(COPY)
            command.src, command.dst = <char*>args.report, self.report.data
            command.nbytes = sizeof(uint64_t)
            backend.submit(stream.handle, &command, 0)
        self.is_clear = True
        return 0

    cdef uint64_t result(self) noexcept:
        """Once the parcel's work has ended."""
        return (<uint64_t*>self.report.data)[0]

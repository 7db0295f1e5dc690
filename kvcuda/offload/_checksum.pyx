"""The memory in which kernels add up a parcel's checksum. kernels_src/parcels.cuh has the sum."""

import numpy as np

cimport cython

from ..core._args cimport ReportChecksumArgs
from ..core._backend cimport COPY, ZERO, new_command, new_launch
from ..core._dtypes cimport as_dtype
from ..core._memory cimport MemoryPool
from ..core._view cimport DEVICE, MAPPED, PINNED


@cython.final
cdef class Checksum:
    """Reused for one parcel after another, so that no parcel has to allocate."""

    def __cinit__(self, MemoryPool pool not None):
        self.sums, self.report = View.__new__(View), View.__new__(View)
        self.sums.allocate_flat(pool, 2, as_dtype(np.int64), DEVICE)
        place = MAPPED if pool.timeline.backend.can_map else PINNED
        self.report.allocate_flat(pool, 1, as_dtype(np.int64), place)
        self.parcel.sum = <uint64_t*>self.sums.data

    cdef void fill_args(
        self, StageBlocksArgs* args, int64_t first_piece, int64_t first_plane
    ) noexcept:
        """Fill in the kernel's arguments for a slice that starts at this piece and plane."""
        args.parcel = self.parcel
        args.parcel.first_piece, args.parcel.first_plane = first_piece, first_plane

    cdef int begin(self, Stream stream) except -1:
        """Queue the zeroing of the sum, unless the last parcel's `end` has done that."""
        if not self.is_zero:
            command = new_command(ZERO)
            command.dst, command.nbytes = self.sums.data, sizeof(uint64_t)
            stream.submit(&command, (), (self,))
        self.is_zero = False
        return 0

    cdef int end(self, Stream stream) except -1:
        """Queue the kernel that reports the sum to the host, and zeroes it for the next parcel."""
        cdef bint is_mapped = self.report.place == MAPPED
        cdef ReportChecksumArgs args
        args.sum = self.parcel.sum
        args.report = <uint64_t*>self.report.data if is_mapped else args.sum + 1
        backend = stream.timeline.backend
        command = new_launch(backend.kernels["report_checksum"], &args, sizeof(args), 1, 1)
        # No event is needed: the transfer's last one keeps this object alive.
        backend.submit(stream.handle, &command, 0)
        if not is_mapped:
            command = new_command(COPY)
            command.src, command.dst = <char*>args.report, self.report.data
            command.nbytes = sizeof(uint64_t)
            backend.submit(stream.handle, &command, 0)
        self.is_zero = True
        return 0

    cdef uint64_t result(self) noexcept:
        """The checksum. Valid once the parcel's transfer has ended."""
        return (<uint64_t*>self.report.data)[0]

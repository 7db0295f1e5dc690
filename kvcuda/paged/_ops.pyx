"""The cache's calls that run every step: checking their arguments, and launching their kernels."""

import numpy as np

cimport cython
from libc.stdint cimport UINT32_MAX, int64_t, uint32_t, uintptr_t

from ..core._args cimport (
    CONVERT_WIDTH,
    E4M3,
    E5M2,
    MAX_HEAD_DIM,
    MAX_INDEX,
    MAX_SCALE,
    MIN_SCALE,
    NVFP4,
    RAW,
    Faults,
    RowArgs,
    RowPart,
    in_units,
    make_divisor,
    widest_vector,
)
from ..core._backend cimport new_launch
from ..core._copy cimport clear, download
from ..core._dtypes cimport DType, as_dtype
from ..core._integers cimport read_int
from ..core._interop cimport as_input, as_output
from ..core._memory cimport MemoryPool
from ..core._ndarray cimport alias, ndarray
from ..core._stream cimport Stream
from ..core._view cimport DEVICE, View
from ._copies cimport Copies
from ._heads cimport HeadKernels
from ._ids cimport Ids, check_ids, read_ids, refuse_repeats
from ._planes cimport Planes, alignment_bits, refuse_overlap, require_compact_heads, stride_of
from ._rotation cimport Rotation, read_rotation

from ..core._ndarray import zeros

SCALE_RANGE = MIN_SCALE, MAX_SCALE
WIDEST_HEAD = MAX_HEAD_DIM

cdef tuple FORMAT_NAMES = ("raw", "float32", "float16", "bfloat16", "e4m3", "e5m2")
cdef object FLOAT32 = np.dtype(np.float32)

cdef enum:
    STORE, GATHER

cdef enum:
    # Threads in a thread block. A small launch ends sooner if it is spread over more
    # multiprocessors, and one of MANY_VECTORS or more if it has fewer thread blocks.
    FEW_THREADS = 128
    MANY_THREADS = 256
    MANY_VECTORS = 32768


@cython.final
cdef class Layer:
    """What a launch needs of one layer, worked out once."""

    cdef int index
    cdef RowPart k, v
    cdef int64_t alignment_bits  # Every address, stride and length in bytes, ORed together.
    cdef tuple arrays, arrays_and_faults


cdef int64_t describe_cache(RowPart* part, View cache, View scales, int layer) noexcept:
    part.cache = cache.data
    part.token_stride_bytes, part.head_stride_bytes = stride_of(cache, 1), stride_of(cache, 2)
    part.page_gap_bytes = stride_of(cache, 0) - cache.extent[1] * part.token_stride_bytes
    part.scales = <float*>(scales.data + layer * stride_of(scales, 0))
    part.scale_stride = stride_of(scales, 1) // <int>sizeof(float)
    return alignment_bits(cache)


cdef int64_t describe_rows(RowPart* part, View rows) noexcept:
    part.rows = rows.data
    part.row_token_stride_bytes = stride_of(rows, 0)
    part.row_head_stride_bytes = stride_of(rows, 1) if rows.num_dims == 3 else 0
    return alignment_bits(rows)


cdef class CacheOps:
    """The compiled base of PagedCache, which calls `_bind` once it has its arrays."""

    cdef MemoryPool pool
    cdef DType element
    cdef int64_t heads, k_width, v_width, block_size, block_count
    cdef bint has_one_row  # A token has one row, not a K and a V: the cache is MLA, or has no V.
    cdef bint is_mla
    cdef bint is_scaled  # Pages hold scales of their own: token scales, or NVFP4's.
    cdef object list_dtype  # The dtype for rows that are given as Python lists.
    cdef list layers
    cdef View faults, k_scales, v_scales
    cdef readonly Planes _planes
    cdef Copies copies
    cdef HeadKernels head_kernels
    cdef RowArgs row_args
    cdef uintptr_t any_kernel[2]  # The general kernels, by operation.
    # The kernels for the widest vectors: by operation, row format, and int32 or int64 slots.
    cdef uintptr_t whole_vector_kernel[2][E5M2 + 1][2]

    def _bind(self, Planes planes, list k, list v, View k_scales, View v_scales, null_block):
        """`k` and `v` are where each layer keeps the two parts of a store, as [P, N, H, D].

        With no V, `v` is empty. Kernels then get K in its place, with a width of 0.
        """
        cdef View first = k[0]
        cdef Layer layer
        k_scales.require_reachable("k_scale")
        v_scales.require_reachable("v_scale")

        self.pool, self.element = first.pool, first.element
        self.is_mla = len(planes.views) == len(v)  # A layer has a V, but only one plane.
        self.has_one_row = self.is_mla or not v
        self.block_count, self.block_size, self.heads, self.k_width = first.get_shape()
        self.v_width = (<View>v[0]).extent[3] if v else 0
        v = v or k
        self.k_scales, self.v_scales = k_scales, v_scales
        self.faults = zeros(sizeof(Faults) // 8, np.int64, device=self.pool.timeline.device)
        self.layers = []
        for i in range(len(k)):
            layer = Layer()
            layer.index = i
            layer.alignment_bits = describe_cache(&layer.k, k[i], k_scales, i)
            layer.alignment_bits |= describe_cache(&layer.v, v[i], v_scales, i)
            layer.arrays, layer.arrays_and_faults = (k[i], v[i]), (k[i], v[i], self.faults)
            self.layers.append(layer)

        self.row_args.faults = <Faults*>self.faults.data
        self.row_args.null_block = UINT32_MAX if null_block is None else null_block
        self.row_args.num_slots = self.block_count * self.block_size
        self.row_args.block_size = make_divisor(self.block_size)
        self._planes, self.copies = planes, Copies(planes, self.faults, self.row_args.null_block)
        self.head_kernels = HeadKernels(
            planes, k_scales, v_scales, self.faults, self.row_args.null_block
        )
        self.is_scaled = self.head_kernels.is_scaled
        self.list_dtype = self.element.numpy if self.head_kernels.page_format == RAW else FLOAT32
        if self.head_kernels.page_format == NVFP4:  # A byte has two elements.
            self.k_width, self.v_width = 2 * self.k_width, 2 * self.v_width
        self.find_kernels()

    cdef int find_kernels(self) except -1:
        kernels = self.pool.timeline.backend.kernels
        for operation, verb in (STORE, "store"), (GATHER, "gather"):
            self.any_kernel[operation] = fallback = kernels[f"{verb}_any"]
            for i, rows in enumerate(FORMAT_NAMES):
                name = f"{verb}_{rows}_{FORMAT_NAMES[self.element.format if i else 0]}"
                self.whole_vector_kernel[operation][i][0] = kernels.get(f"{name}_4", fallback)
                self.whole_vector_kernel[operation][i][1] = kernels.get(f"{name}_8", fallback)
        return 0

    def store(self, layer, k, v, slots, *, stream=None):
        """Queue a write of row i of `k` and `v`, each [tokens, heads, head_dim], to `slots[i]`.

        Slot -1, the null block and rows beyond the slots are skipped. For MLA, `k` is the latent
        and `v` the rotary part. Rows in another dtype than the cache's are converted. A cache
        with no V takes None as `v`.
        """
        cdef Layer target = self.layer(layer)
        cdef Stream queue = self.pool.timeline.resolve(stream)
        cdef View slot_ids = self.read_slots(slots, queue)
        cdef View keys = self.read_rows(k, "k", self.list_dtype, queue), values = keys
        if self.takes_v(v, "v"):
            values = self.read_rows(v, "v", self.list_dtype, queue)
        self.launch_rows(STORE, target, keys, "k", values, "v", slot_ids, queue)

    def rotate_and_store(
        self, layer, q, k, v, slots, positions, cos_sin, *,
        q_weight=None, k_weight=None, eps=1e-6, interleaved=False, stream=None,
    ):
        """Queue one kernel that normalises and rotates `q` and `k`, and stores K and `v`.

        `q`, [tokens, query heads, head_dim], is rewritten in place. `k` and `v` are left alone.
        `cos_sin` is float32 [positions, R], cosines then sines, for the first R elements of a
        head. Element i pairs with i + R/2, or if `interleaved` with its neighbour. A weight,
        [head_dim], first applies an RMS norm to each head. A row that is padding, or has a bad slot
        or position, keeps its `q`.
        """
        cdef Layer target = self.layer(layer)
        self.require_rotatable()
        cdef Stream queue = self.pool.timeline.resolve(stream)
        cdef View slot_ids = self.read_slots(slots, queue)
        cdef View queries = as_output(q, self.pool, queue, "q")
        cdef View keys = self.read_rows(k, "k", queries.element.numpy, queue), values = keys
        if self.takes_v(v, "v"):
            values = self.read_rows(v, "v", queries.element.numpy, queue)
        cdef int64_t tokens = slot_ids.extent[0]
        cdef Rotation rotation = read_rotation(
            queries, positions, cos_sin, q_weight, k_weight, eps, interleaved, tokens, self.k_width,
            queue,
        )
        if keys.element is not queries.element:
            raise TypeError(f"k is {keys.element}, but q is {queries.element}")
        self.check_pair(keys, "k", values, "v", tokens)
        refuse_overlap(queries, "q", keys, "k")
        refuse_overlap(queries, "q", values, "v")
        if tokens:
            self.head_kernels.rotate_and_store(
                target.index, rotation, keys, values, slot_ids, queue
            )

    @cython.final
    cdef int require_rotatable(self) except -1:
        if self.is_mla:
            raise ValueError("rotate_and_store takes no MLA cache: rotate first, and call store")
        if self.head_kernels.page_format == RAW:
            raise TypeError(f"rotate_and_store takes no {self.element} cache: its rows are opaque")
        if self.k_width % 2 or max(self.k_width, self.v_width) > MAX_HEAD_DIM:
            raise ValueError(
                f"rotate_and_store takes an even head_dim, and heads of up to {MAX_HEAD_DIM}, but "
                f"this cache's K has {self.k_width} and its V {self.v_width}"
            )
        return 0

    @cython.final
    cdef inline View read_slots(self, slots, Stream queue):
        """Check the slots that a store writes, and return them on the device."""
        if self.is_own_array(slots):
            check_ids(<View>slots, "slots")
            return <View>slots
        ids = read_ids(slots, self.pool, queue, "slots", self.row_args.num_slots)
        refuse_repeats(ids.host, "slots", self.row_args.null_block, self.block_size)
        return ids.on_device(queue)

    @cython.final
    cdef inline View read_rows(self, rows, str name, list_dtype, Stream queue):
        if self.is_own_array(rows):
            return <View>rows
        return as_input(rows, self.pool, queue, name, list_dtype)

    @cython.final
    cdef inline bint is_own_array(self, array) noexcept:
        return type(array) is ndarray and (<View>array).pool is self.pool

    @cython.final
    cdef inline bint takes_v(self, v, str name) except -1:
        """Whether the cache has a V. Raises unless `v` is None exactly when it has none."""
        if self.v_width and v is None:
            raise TypeError(f"{name} is None, but this cache has a V")
        if not self.v_width and v is not None:
            raise TypeError(f"{name} must be None, since this cache has no V, not {type(v)}")
        return self.v_width != 0

    def gather(self, layer, slots, *, out=None, dtype=None, stream=None):
        """Queue a read of `slots`, and return K and V as `store` takes them.

        Slot -1 reads as zeros. `out` is a pair of arrays to fill. `dtype` is the cache's unless
        given, or told by `out`; converting from fp8 multiplies by the scale. Pages with scales of
        their own are always converted, by default to float32. With no V, the second of each pair
        is None.
        """
        cdef Layer source = self.layer(layer)
        cdef Stream queue = self.pool.timeline.resolve(stream)
        cdef Ids ids = read_ids(slots, self.pool, queue, "slots", self.row_args.num_slots)
        cdef DType element = self.element
        if dtype is not None or self.is_scaled:
            element = as_dtype(FLOAT32 if dtype is None else dtype)
        cdef View keys, values
        if out is None:
            self.row_format(element, "dtype")
            keys = values = self.new_rows(ids.count, self.k_width, element)
            if self.v_width:
                values = self.new_rows(ids.count, self.v_width, element)
            out = keys, values if self.v_width else None
        elif not isinstance(out, (tuple, list)) or len(out) != 2:
            raise TypeError(f"out must be a pair of arrays, for K and for V, not {type(out)}")
        else:
            keys = values = as_output(out[0], self.pool, queue, "out[0]")
            if self.takes_v(out[1], "out[1]"):
                values = as_output(out[1], self.pool, queue, "out[1]")
                refuse_overlap(keys, "out[0]", values, "out[1]")
            if dtype is not None and keys.element is not element:
                raise TypeError(f"out[0] is {keys.element}, but dtype is {element}")
        self.launch_rows(
            GATHER, source, keys, "out[0]", values, "out[1]", ids.on_device(queue), queue
        )
        return out[0], out[1]

    @cython.final
    cdef View new_rows(self, int64_t tokens, int64_t width, DType element):
        cdef View rows = ndarray.__new__(ndarray)
        rows.allocate(self.pool, (tokens, self.heads, width), element, DEVICE, True)
        return rows

    @cython.final
    cdef inline int require_bound(self) except -1:
        if self.layers is None:
            raise RuntimeError("this cache was never initialised")
        return 0

    @cython.final
    cdef Layer layer(self, index):
        self.require_bound()
        return <Layer>self.layers[read_int(index, "layer", 0, len(self.layers) - 1)]

    @cython.final
    cdef inline int row_format(self, DType element, str name) except -1:
        """The kernels' format for rows of this dtype: RAW if they need no converting."""
        if self.is_scaled:
            if element.format in (RAW, E4M3, E5M2):
                raise TypeError(
                    f"{name} is {element}, but must be float32, float16 or bfloat16 for a cache "
                    f"of {self._planes.format.encoding}"
                )
            return element.format
        if element is self.element:
            return RAW
        if self.element.format == RAW:
            raise TypeError(f"{name} is {element}, but a {self.element} cache converts nothing")
        if element.format in (RAW, E4M3, E5M2):
            raise TypeError(
                f"{name} is {element}, but a {self.element} cache takes its own dtype, or converts "
                "float32, float16 and bfloat16"
            )
        return element.format

    @cython.final
    cdef inline int check_rows(self, View rows, str name, int64_t width, int64_t tokens) except -1:
        cdef bint has_heads = rows.num_dims == 3 and rows.extent[1] == self.heads
        cdef bint omits_heads = rows.num_dims == 2 and self.has_one_row and self.heads == 1
        if not (has_heads or omits_heads) or rows.extent[rows.num_dims - 1] != width:
            raise ValueError(
                f"{name} has shape {rows.get_shape()}, but this cache needs "
                f"(tokens, {self.heads}, {width}): tokens, KV heads and head size"
            )
        if rows.extent[0] < tokens:
            raise ValueError(f"{name} has {rows.extent[0]} rows, but there are {tokens} slots")
        if rows.stride[rows.num_dims - 1] != rows.element.itemsize or rows.place != DEVICE:
            require_compact_heads(rows, name)
        return 0

    @cython.final
    cdef inline int check_pair(
        self, View k, str k_name, View v, str v_name, int64_t tokens
    ) except -1:
        """Check the rows of K and V, and return their `row_format`."""
        self.check_rows(k, k_name, self.k_width, tokens)
        if self.v_width:
            self.check_rows(v, v_name, self.v_width, tokens)
        cdef int format = self.row_format(k.element, k_name)
        if v.element is not k.element:
            raise TypeError(f"{v_name} is {v.element}, but {k_name} is {k.element}")
        return format

    @cython.final
    cdef int launch_rows(
        self, int operation, Layer layer, View k, str k_name, View v, str v_name, View slots,
        Stream stream,
    ) except -1:
        cdef int64_t tokens = slots.extent[0]
        cdef int format = self.check_pair(k, k_name, v, v_name, tokens)
        if not tokens:
            return 0
        if self.is_scaled:
            if operation == STORE:
                return self.head_kernels.store(layer.index, k, v, slots, stream)
            return self.head_kernels.gather(layer.index, k, v, slots, stream)

        cdef RowArgs args = self.row_args
        args.k, args.v = layer.k, layer.v
        args.slots, args.slot_stride_bytes = slots.data, slots.stride[0]
        args.slot_bytes = slots.element.itemsize
        cdef int64_t row_bits = describe_rows(&args.k, k) | describe_rows(&args.v, v)
        # Vectors count bytes if rows are moved as they are, and elements if they are converted.
        # `whole` is the widest vector, and `units` the size of an element, both by that count.
        cdef int64_t whole = 16, units = 1
        if format == RAW:
            units = self.element.itemsize
            args.vector_elements = widest_vector(row_bits | layer.alignment_bits, whole)
        else:
            whole = CONVERT_WIDTH
            args.row_format, args.cache_format = format, self.element.format
            args.vector_elements = widest_vector(
                in_units(row_bits, k.element.itemsize)
                | in_units(layer.alignment_bits, self.element.itemsize),
                whole,
            )
        args.k.head_vectors = in_units(self.k_width * units, args.vector_elements)
        args.v.head_vectors = in_units(self.v_width * units, args.vector_elements)
        cdef int64_t head_vectors = max(args.k.head_vectors, args.v.head_vectors)
        if tokens * self.heads * head_vectors > MAX_INDEX:
            most = MAX_INDEX // (self.heads * head_vectors)
            raise ValueError(f"slots has {tokens:,} entries, but one call takes {most:,}")
        if args.head_vectors.value != head_vectors:  # Keep the last call's divisors if they fit.
            args.head_vectors = self.row_args.head_vectors = make_divisor(head_vectors)
            args.token_vectors = make_divisor(self.heads * head_vectors)
            self.row_args.token_vectors = args.token_vectors
        args.num_vectors = tokens * self.heads * head_vectors

        cdef uint32_t threads = FEW_THREADS if args.num_vectors < MANY_VECTORS else MANY_THREADS
        cdef uintptr_t kernel = self.any_kernel[operation]
        if args.vector_elements == whole:
            kernel = self.whole_vector_kernel[operation][format][args.slot_bytes == 8]
        blocks = in_units(args.num_vectors + threads - 1, threads)
        command = new_launch(kernel, &args, sizeof(args), blocks, threads)
        command.overlap = True
        if operation == STORE:
            read = k, v, slots, self.k_scales, self.v_scales
            stream.submit(&command, layer.arrays_and_faults, read)
        else:
            read = layer.arrays[0], layer.arrays[1], slots, self.k_scales, self.v_scales
            stream.submit(&command, (k, v, self.faults), read)
        return 0

    def copy_blocks(self, src, dst, *, stream=None):
        """Queue a copy of block `src[i]` over block `dst[i]`, in every layer.

        No block may be written twice, or both read and written. A pair with -1, or with the null
        block as its destination, is skipped.
        """
        self.require_bound()
        self.copies.copy_blocks(src, dst, self.pool.timeline.resolve(stream))

    def copy_slots(self, src, dst, *, stream=None):
        """Queue a copy of slot `src[i]` over slot `dst[i]`, in every layer.

        It acts as if every source were read first, so `src` and `dst` may overlap in any way. No
        slot may be written twice. A pair with -1, or with its destination in the null block, is
        skipped.
        """
        self.require_bound()
        self.copies.copy_slots(src, dst, self.pool.timeline.resolve(stream))

    def check(self):
        """Wait for this cache's queued work, and raise if a kernel has skipped bad input.

        IndexError is for a slot, a block id or a position, and ValueError for a scale. Each is
        raised once.
        """
        self.require_bound()
        slot, block, position, scale = found = download(self.faults).tolist()
        if not any(found):
            return
        first = alias(self.faults)  # Clear only the fault that this call raises.
        first.index([bool(fault) for fault in found].index(True))
        clear(first)
        if slot:
            limit = self.row_args.num_slots
            raise IndexError(f"slot {slot} was skipped: the cache has slots 0 to {limit - 1}")
        if block:
            limit = self.block_count
            raise IndexError(f"block {block} was skipped: the cache has blocks 0 to {limit - 1}")
        if position:
            raise IndexError(f"a row was skipped: its position {position} is outside cos_sin")
        value = np.uint32(scale & UINT32_MAX).view(np.float32)
        raise ValueError(
            f"rows were skipped: a scale on the device was {value}, but must be from "
            f"{MIN_SCALE:.3g} to {MAX_SCALE:.3g}"
        )

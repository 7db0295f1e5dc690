# cython: annotation_typing=False, binding=True
"""Offload and retrieve: checking a call, booking it on the device's link, and queueing it.

The module is compiled, so that an interrupt finds a transfer either queued whole or not at all.
"""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from numbers import Integral

from ..core._device import Priority, memory_pool_of, read_priority, timeline_of
from ..core._integers import read_int
from ..core._stream import Event, Stream, refuse_capture
from ..metrics._record import TransferRecord, milliseconds_since
from ..metrics._recorder import Recorder, choose_recorder, watch_transfer
from ..metrics._trace import span
from ..paged._base import BlockCache, planes_of
from ._descriptor import BlockIds, CopyDescriptor
from ._hazards import QueueEntry, book
from ._host_cache import HostCache
from ._link import SLICE_BYTES, Band, TransferQueue, link_of
from ._spill_table import SpillTable
from ._transfer import Transfer

# For layerwise retrieves: see `Mover._bands`.
LEAST_BAND_BYTES = 64 << 10  # Of one block. The link is slower on shorter rows of a copy.
FIRST_SLICE_BYTES = 8 << 20

log = logging.getLogger("kvcuda.offload")

# A transfer's queue, its blocks on the GPU and on the host, and its copy.
_CheckedTransfer = tuple[TransferQueue, BlockIds, BlockIds, CopyDescriptor]


class Mover:
    """Moves blocks between a cache and a host cache of the same spec. Any thread may use it.

    A slice is at most `staging_bytes`, or one layer of one block if that is more.
    Records go to `recorder`, or else to the folder that KVCUDA_MEASURE_DIR names, under `rank`.
    """

    def __init__(
        self,
        cache: BlockCache,
        host: HostCache,
        *,
        staging_bytes: int = SLICE_BYTES,
        recorder: Recorder | None = None,
        rank: int | None = None,
    ) -> None:
        if not isinstance(cache, BlockCache):
            raise TypeError(f"cache must be a PagedCache or a StateCache, not {type(cache)}")
        if not isinstance(host, HostCache):
            raise TypeError(f"host must be a HostCache, not {type(host)}")
        if host.spec != cache.spec:
            raise ValueError(f"host is for {host.spec}, but cache is for {cache.spec}")
        if host.device is not cache.device:
            raise ValueError(f"host is for {host.device}, but cache is on {cache.device}")
        self._staging_bytes = read_int(staging_bytes, "staging_bytes", 1, 2**62)
        self._cache, self._host, self._recorder = cache, host, choose_recorder(recorder, rank)
        # Each of these properties would cost a step's write-through a call into Python.
        self._device, self._layers = cache.device, range(cache.spec.num_layers)
        self._num_blocks, self._null_block = cache.num_blocks, cache.null_block
        self._timeline = timeline_of(cache.device)
        self._link = link = link_of(cache.device)
        # The tracker belongs to the planes, which a queued transfer keeps alive. So that transfer
        # is still ordered against aliases after its cache has been dropped.
        self._planes = planes = planes_of(cache)
        self._cache_tracker = link.tracker(planes, cache.num_blocks, planes.spans())
        self._host_tracker = link.tracker(host, host.num_blocks)

    @property
    def recorder(self) -> Recorder | None:
        """The recorder that was given, or else the one that KVCUDA_MEASURE_DIR asks for."""
        return self._recorder

    def offload(
        self,
        blocks,
        host_blocks,
        *,
        stream=None,
        priority: Priority = "low",
        request_id: str | int | None = None,
        since: float | None = None,
    ) -> Transfer:
        """Queue a copy of `blocks[i]` to `host_blocks[i]`, to start after what `stream` has queued.

        `stream` does not wait for the copy. Make it wait before it writes to `blocks` again.
        """
        return self._move(False, blocks, host_blocks, stream, priority, False, request_id, since)

    def retrieve(
        self,
        host_blocks,
        blocks,
        *,
        stream=None,
        priority: Priority = "high",
        layerwise: bool = False,
        request_id: str | int | None = None,
        since: float | None = None,
    ) -> Transfer:
        """Queue a copy of `host_blocks[i]` to `blocks[i]`, to start after what `stream` has queued.

        Before a stream reads `blocks`, make it wait for the copy, or with `layerwise` for a layer.
        """
        return self._move(True, blocks, host_blocks, stream, priority, layerwise, request_id, since)

    def _move(
        self,
        to_cache: bool,
        blocks,
        host_blocks,
        stream,
        priority: Priority,
        layerwise: bool,
        request_id: str | int | None,
        since: float | None,
        after: Sequence[Event] | None = None,
    ) -> Transfer:
        """Queue a timed transfer, and return its handle. `after` is as for `_submit`."""
        waited_ms = milliseconds_since(since)
        if not (request_id is None or isinstance(request_id, str | Integral)):
            raise TypeError(f"request_id must be a string or an integer, not {type(request_id)}")
        caller = self._timeline.resolve(stream)
        refuse_capture(caller, "a transfer")
        direction, host, entry = "retrieve" if to_cache else "offload", self._host, QueueEntry()
        try:
            with span(direction):
                called = self._link.clock.record(timing=True)
                called.done()  # The host device runs a stream, and so reads its clock, on demand.
                checked = self._check(to_cache, blocks, host_blocks, priority)
                desc = checked[-1]
                count = len(desc)
                nbytes = count * self._cache.spec.block_bytes
                record = TransferRecord(request_id, direction, "host", nbytes)
                start, layers = self._submit(checked, entry, caller, after, layerwise, record)
                log.debug("queued %s of %d blocks for request %r", direction, count, request_id)
                body_bytes, spill_table = count * host._block_bytes, desc.spill_table
                transfer = Transfer(
                    record, waited_ms, called, start, layers, body_bytes, spill_table, host
                )
                if self._recorder:
                    watch_transfer(self._recorder, transfer)
        except BaseException:
            _wait_for_failed(caller, entry)
            raise
        return transfer

    def _check(
        self, to_cache: bool, blocks, host_blocks, priority: Priority
    ) -> _CheckedTransfer:
        queue = self._link.queue(to_cache, read_priority(self._device, priority) < 0)
        on_gpu = BlockIds(blocks, "blocks", self._num_blocks, to_cache, self._null_block)
        on_host = BlockIds(host_blocks, "host_blocks", self._host._num_blocks, not to_cache)
        if len(on_gpu) != len(on_host):
            raise ValueError(f"blocks has {len(on_gpu)} ids, but host_blocks has {len(on_host)}")
        desc = self._describe(to_cache, on_gpu, on_host, queue.slice_bytes)
        return queue, on_gpu, on_host, desc

    def _submit(
        self,
        checked: _CheckedTransfer,
        entry: QueueEntry,
        caller: Stream,
        after: Sequence[Event] | None,
        layerwise: bool,
        record: TransferRecord | None,
    ) -> tuple[Event | None, list[Event]]:
        """Book a transfer and queue it. Returns its start event, and each layer's end event.

        If `after` is None, the transfer follows what `caller` has queued, and any transfer on a
        cache that shares this one's memory. Otherwise it follows the events in `after` instead.
        Without a `record` it is not timed, and its start is None.
        """
        queue, on_gpu, on_host, desc = checked
        host, link, spills, timing = self._host, self._link, self._host._spills, record is not None
        ends = (self._host_tracker, on_host), (self._cache_tracker, on_gpu)
        source, target = ends if queue.to_cache else ends[::-1]
        # Spills and staging are allocated before the booking, so a MemoryError changes nothing.
        reserved = spills.reserve(desc) if spills and not queue.to_cache else None
        awaited = [caller.record()] if after is None else [*after]
        bands = self._bands(len(desc), layerwise)

        with queue.lock:
            queue.pipeline.reserve_staging(desc)
            with link.lock:
                if not host._chunks:
                    raise ValueError("the host cache is closed")
                earlier = book(queue.order, entry, source, target, follow_aliases=after is None)
                if spills and reserved:
                    spills.book_offload(reserved)
                elif spills:
                    spills.book_retrieve(desc)
            ended = None
            try:
                start, layers = queue.submit(desc, entry, awaited, earlier, bands, timing)
                ended = entry.end
            except BaseException:
                if self._recorder and record:
                    watch_transfer(self._recorder, replace(record, status="failed"))
                raise
            finally:
                if spills and reserved:
                    spills.set_end(reserved, ended)
                entry.queueing.release()
        return start, layers

    def _describe(
        self, to_cache: bool, on_gpu: BlockIds, on_host: BlockIds, slice_bytes: int
    ) -> CopyDescriptor:
        host, is_packed = self._host, self._host._spills is not None
        desc = CopyDescriptor(
            self._planes,
            on_gpu,
            on_host,
            host._chunks,
            host._spacing,
            self._layers,
            host._layer_bytes,
            min(slice_bytes, self._staging_bytes),
            to_cache,
            is_packed,
        )
        if is_packed and to_cache:
            host._settle()
            desc.spill_table = SpillTable(memory_pool_of(host.device), len(desc), written=False)
        return desc

    def _bands(self, num_blocks: int, layerwise: bool) -> list[Band]:
        """Cut the layers into bands, each of which gets its own event.

        A layerwise retrieve starts with a small band, so that the model can start early. The others
        are about a sixteenth of the layers, or more if layers are small. Slices start small too,
        and grow with the bytes already sent, since the slices right behind a band delay its event.
        """
        if not layerwise:
            return [(self._layers, self._staging_bytes)]
        total, layer_bytes = len(self._layers), self._host._layer_bytes
        size = max(total // 16, -(-LEAST_BAND_BYTES // layer_bytes))
        edges = 0, *range(max(1, total // 32), total, size), total
        return [
            (range(first, end), max(FIRST_SLICE_BYTES, first * layer_bytes * num_blocks // 2))
            for first, end in pairwise(edges)
        ]


def queue_transfer(
    mover: Mover,
    to_cache: bool,
    blocks,
    host_blocks,
    stream: Stream,
    after: Sequence[Event],
    priority: Priority,
) -> Event:
    """A retrieve or an offload for the prefix cache's tiers. Returns the event of its end.

    The transfer starts after `after`, and not after what `stream` has queued: `stream` is only made
    to wait if queueing fails half way. It also follows earlier transfers on the same blocks of the
    mover's own two caches. The caller orders it against other caches that share their memory.
    """
    if mover._recorder:
        given = to_cache, blocks, host_blocks, stream, priority
        return mover._move(*given, False, None, None, after).event
    refuse_capture(stream, "a transfer")
    entry = QueueEntry()
    try:
        with span("retrieve" if to_cache else "offload"):
            checked = mover._check(to_cache, blocks, host_blocks, priority)
            mover._submit(checked, entry, stream, after, False, None)
    except BaseException:
        _wait_for_failed(stream, entry)
        raise
    return entry.end


def _wait_for_failed(caller: Stream, entry: QueueEntry) -> None:
    """A call that raises gives no handle to wait for, so its stream waits for what was queued."""
    if entry.end:
        caller.wait(entry.end)

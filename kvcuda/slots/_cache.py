"""A cache of fixed-size slots on the device, such as the experts of a model."""

from __future__ import annotations

import logging
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, Self

from ..blocks._errors import CacheFullError
from ..blocks._manager import MAX_BLOCKS as MAX_SLOTS
from ..blocks._manager import BlockRefs
from ..blocks._ref_scope import RefScope, end_postponed
from ..core._device import Device, DeviceLike, backend_of, memory_pool_of, timeline_of
from ..core._integers import read_int
from ..core._threads import Task, Workers, run_whole
from ..core._warn import WarnOnce
from ..metrics._trace import span
from ._lease import SlotCacheOps, list_keys
from ._load import SlotLoad
from ._loader import HeldSlot, Loader, LoadFunction
from ._tier import SlotTier

if TYPE_CHECKING:
    from ..core._stream import Event

MAX_SLOT_BYTES = 1 << 40
MAX_THREADS = 256

TierName = Literal["device", "host"]

_log = logging.getLogger("kvcuda.slots")


@dataclass(frozen=True)
class SlotStats:
    """Each key of a lease is one of `hits`, `misses` and `bypasses`."""

    hits: int  # It had a slot, which may have been loading still.
    misses: int  # It was loaded into a slot.
    bypasses: int  # A temporary buffer served it.
    prefetches: int  # Loads that `prefetch` started.
    host_hits: int  # Loads of any kind that the host tier served.
    wait_seconds: float  # The time that `lease` blocked for loads.


@dataclass(eq=False)
class Placement:
    """The slots of one `lease` or `pin`, and the loads that must end before they are filled."""

    # By key: its slot, or `~slot` for a slot of the temporary tier.
    places: dict[Hashable, int] = field(default_factory=dict)
    ref_lists: list[BlockRefs] = field(default_factory=list)
    loads: list[SlotLoad] = field(default_factory=list)
    num_misses: int = 0


class SlotCache(SlotCacheOps):
    """Keeps the bytes of the most recently used keys on the device. Any thread may use it.

    `load(key, out)` fills `out`, a NumPy uint8[slot_bytes] in pinned memory. It runs on the
    caller's thread and on up to `load_threads` others at once. `host_slots` adds a pinned tier
    that spares those calls. At most `max_bypasses` temporary buffers serve keys that find every
    slot busy.
    """

    def __init__(
        self,
        num_slots: int,
        slot_bytes: int,
        load: LoadFunction,
        *,
        device: DeviceLike,
        host_slots: int = 0,
        max_bypasses: int = 16,
        load_threads: int = 8,
    ) -> None:
        num_slots = read_int(num_slots, "num_slots", 1, MAX_SLOTS)
        slot_bytes = read_int(slot_bytes, "slot_bytes", 1, MAX_SLOT_BYTES)
        host_slots = read_int(host_slots, "host_slots", 0, MAX_SLOTS)
        self._max_bypasses = read_int(max_bypasses, "max_bypasses", 0, MAX_SLOTS)
        self._num_threads = read_int(load_threads, "load_threads", 1, MAX_THREADS)
        if not callable(load):
            raise TypeError(f"load must be a function of (key, out), not {type(load)}")
        self._device, self._load = Device(device), load
        super().__init__(timeline_of(self._device))
        self._threads = Workers(self._num_threads, "kvcuda-load")
        self._pins: dict[Hashable, BlockRefs] = {}
        self._pinning: set[Placement] = set()  # One for each `pin` that is still loading.
        self._wanted: OrderedDict[Hashable, None] = OrderedDict()  # Prefetches yet to start.
        self._num_prefetchers = self._misses = self._bypasses = self._prefetches = 0
        self._wait_seconds = 0.0
        self._warn_once = WarnOnce()
        self._closed = False
        self._make_empty_tiers(slot_bytes)
        with self._lock:
            self._cached.grow(num_slots)
            self._loader.host.grow(host_slots)
        _log.info("made %s with %d host slots", repr(self), host_slots)

    def _make_empty_tiers(self, slot_bytes: int) -> None:
        """Make tiers with no slots. Leases keep any earlier ones alive."""
        device, lock = self._device, self._lock
        self._cached = SlotTier(device, slot_bytes, lock, on_host=False)
        self._temporary = SlotTier(device, slot_bytes, lock, on_host=False)
        self._loader = Loader(device, slot_bytes, self._load, lock, self._num_threads + 2)

    def prefetch(self, keys: Iterable[Hashable]) -> None:
        """Load keys in the background, in this order, behind any miss. It never waits.

        It is a hint: a key is skipped if every slot is busy at its turn, or its `load` raises.
        """
        unique = list(dict.fromkeys(list_keys(keys)))
        backend_of(self._device).check_process()
        with self._lock:
            self._require_open()
            refs, room = self._cached.manager.new_refs(), self._cached.size - len(self._pins)
            unpinned = [key for key in unique if key not in self._pins]
            self._lock.begin_change()
            for key in unpinned[:room]:  # Further keys would evict these.
                if not refs.match([key]):
                    self._wanted[key] = None
            refs.refresh()
            refs.release()
            while len(self._wanted) > room:
                self._wanted.popitem(last=False)
            while self._num_prefetchers < min(len(self._wanted), max(self._num_threads // 2, 1)):
                if not self._start(self._prefetch_wanted):
                    break
                self._num_prefetchers += 1

    def pin(self, keys: Iterable[Hashable]) -> None:
        """Load keys, and keep them until `unpin`: all of them, or an error and none."""
        keys, placement = list_keys(keys), Placement()
        try:
            with self._lock:
                self._place(placement, keys, None)
                self._pinning.add(placement)
            self._finish(placement)
            # Pin only after the loads, so that a failure need not undo pins that other calls share.
            with self._lock:
                self._require_open()
                self._lock.begin_change()
                for key, slot in placement.places.items():
                    if key not in self._pins:
                        self._pins[key] = self._cached.manager.new_refs([slot])
                placement.ref_lists[0].release()
                self._pinning.remove(placement)
        except BaseException:
            self._abandon(placement)
            raise

    def unpin(self, keys: Iterable[Hashable]) -> None:
        """Let keys be evicted again. Pins do not nest, and a key with none is ignored."""
        unique = set(list_keys(keys))
        with self._lock:
            self._lock.begin_change()
            for key in unique & self._pins.keys():
                self._pins.pop(key).release()

    def clear(self) -> None:
        """Forget every key that is not pinned, in both tiers. Leases keep their bytes."""
        with self._lock:
            self._require_open()
            kept = set(self._pins).union(*(placement.places for placement in self._pinning))
            self._lock.begin_change()
            self._wanted.clear()
            self._cached.manager.clear(kept)
            self._loader.clear()

    def shrink(self, count: int, *, tier: TierName = "device") -> int:
        """Give up to `count` idle slots back, and return how many that was.

        The tier's idle temporary buffers go too.
        """
        count = read_int(count, "count", 0, 2**63 - 1)
        with self._lock:
            slots, spare = self._tiers(tier)
            self._collect_released()
            spare.shrink(spare.size)
            count = slots.shrink(count)
        if slots.on_host:
            memory_pool_of(self._device).unpin_if_idle()
        _log.info("shrank the %s tier by %d slots", tier, count)
        return count

    def grow(self, count: int, *, tier: TierName = "device") -> None:
        """Add `count` slots, or raise MemoryError and add none."""
        count = read_int(count, "count", 0, MAX_SLOTS)
        with self._lock:
            self._tiers(tier)[0].grow(count)
        _log.info("grew the %s tier by %d slots", tier, count)

    def close(self) -> None:
        """Wait for background loads, and let the memory go once the last lease has ended."""
        self._lock.refuse_holder()
        run_whole(self._close)

    def _close(self) -> None:
        with self._lock.even_if_broken:
            self._closed = True
            self._wanted.clear()
        self._threads.close()
        with self._lock.even_if_broken:
            host_hits = self._loader.host_hits
            self._pins.clear()
            self._collect_released()
            for tier in self._all_tiers():  # Free now: a load's traceback may keep a tier alive.
                if not self._lock.broken:
                    tier.shrink(tier.size)
            self._make_empty_tiers(self.slot_bytes)
            self._loader.host_hits = host_hits
        self._timeline.sweep()
        memory_pool_of(self._device).unpin_if_idle()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __contains__(self, key: Hashable) -> bool:
        """Whether the key has a slot on the device, which may be loading still."""
        return key in self._cached.manager

    def __repr__(self) -> str:
        return f"SlotCache({self.num_slots}, {self.slot_bytes}, device={self.device})"

    @property
    def device(self) -> Device:
        return self._device

    @property
    def slot_bytes(self) -> int:
        return self._cached.slot_bytes

    @property
    def num_slots(self) -> int:
        return self._cached.size

    @property
    def host_slots(self) -> int:
        return self._loader.host.size

    @property
    def nbytes(self) -> int:
        """The device memory that it holds, temporary buffers included."""
        return self._cached.nbytes + self._temporary.nbytes

    @property
    def host_nbytes(self) -> int:
        """The pinned memory that it holds, staging included."""
        return self._loader.host.nbytes + self._loader.staging.nbytes

    @property
    def stats(self) -> SlotStats:
        with self._lock.even_if_broken:
            counts = self._hits, self._misses, self._bypasses, self._prefetches
            return SlotStats(*counts, self._loader.host_hits, self._wait_seconds)

    def _require_open(self) -> None:
        if self._closed:
            raise ValueError("the SlotCache is closed")

    def _tiers(self, name: TierName) -> tuple[SlotTier, SlotTier]:
        """A tier's slots, and its temporary or staging buffers."""
        self._require_open()
        if name == "device":
            return self._cached, self._temporary
        if name == "host":
            return self._loader.host, self._loader.staging
        raise ValueError(f'tier must be "device" or "host", not {name!r}')

    def _all_tiers(self) -> tuple[SlotTier, ...]:
        return self._cached, self._temporary, self._loader.host, self._loader.staging

    def _collect_released(self) -> None:
        self._timeline.sweep()
        end_postponed()
        for tier in self._all_tiers():
            tier.manager.collect_released()

    def _find_places(self, keys: list[Hashable], scope: RefScope) -> list[int]:
        """The slow path of `lease`, for keys that must be loaded or waited for."""
        placement = Placement()
        try:
            with self._lock:
                self._place(placement, keys, self._max_bypasses)
                places = [placement.places[key] for key in keys]
                num_bypasses = sum(place < 0 for place in places)
                self._hits += len(keys) - placement.num_misses - num_bypasses
                self._misses += placement.num_misses
                self._bypasses += num_bypasses
            start = time.perf_counter()
            with span("slots.wait"):
                for event in self._finish(placement):
                    scope.stream.wait(event)
            with self._lock:
                self._wait_seconds += time.perf_counter() - start
            if num_bypasses:
                self._warn_once(
                    f"all {self.num_slots:,} slots of a SlotCache are busy, so it is serving keys "
                    "from temporary buffers without caching them; give it more slots"
                )
            scope.ref_lists.extend(placement.ref_lists)
            return places
        except BaseException:
            self._abandon(placement)
            raise

    def _place(self, placement: Placement, keys: list[Hashable], max_bypasses: int | None) -> None:
        """Take a slot or a temporary buffer for every key, or raise and change nothing.

        `max_bypasses` is None for `pin`, which takes no temporary buffers. Needs the lock.
        """
        self._require_open()
        self._collect_released()
        manager, unique = self._cached.manager, list(dict.fromkeys(keys))
        found, borrowed = manager.new_refs(), self._temporary.manager.new_refs()
        missing = [key for key in unique if not found.match([key])]
        num_misses = min(len(missing), manager.num_available())
        try:
            self._borrow(borrowed, len(missing) - num_misses, max_bypasses, len(unique))
            self._lock.begin_change()
            loads = [self._admit(key) for key in missing[:num_misses]]
        finally:
            found.release()  # The hits stay referenced until the next `collect_released`.
        places = {}
        for key, slot in zip(missing[num_misses:], borrowed.ids(), strict=True):
            target = HeldSlot(self._temporary, self._temporary.manager.new_refs([slot]))
            loads.append(SlotLoad(self._loader, key, target))
            places[key] = ~slot
        for key in missing:
            self._wanted.pop(key, None)
        refs, cached = manager.new_refs(), [key for key in unique if key not in places]
        refs.match(cached)
        refs.count_hits()
        places.update(zip(cached, refs.ids(), strict=True))
        loads += found.wait_list
        placement.places, placement.ref_lists, placement.loads = places, [refs, borrowed], loads
        placement.num_misses = num_misses
        self._lock.end_change()

    def _borrow(self, refs: BlockRefs, count: int, limit: int | None, num_keys: int) -> None:
        """Add temporary buffers to `refs`, for `count` of a call's `num_keys` keys."""
        temporary = self._temporary
        in_use = temporary.size - temporary.manager.num_available()
        if count and limit is None:
            message = f"{count:,} of the keys to pin would find every slot busy"
            can_retry = num_keys <= self._cached.size
            raise CacheFullError(message, needed=count, free=0, can_retry=can_retry)
        if limit is not None and in_use + count > limit:
            raise CacheFullError(
                f"every slot is busy, so {count:,} of the keys would need a temporary buffer; "
                f"max_bypasses is {limit:,}, with {in_use:,} in use",
                needed=count,
                free=max(limit - in_use, 0),
                can_retry=num_keys <= self._cached.size + limit,
            )
        if count > temporary.manager.num_available():
            temporary.grow(count - temporary.manager.num_available())
        refs.take(count)

    def _admit(self, key: Hashable) -> SlotLoad:
        """Give the key a slot, and return the load that will fill it. Needs the lock."""
        refs = self._cached.manager.new_refs()
        refs.take(1)
        refs.ready = load = SlotLoad(self._loader, key, HeldSlot(self._cached, refs))
        refs.set_keys([key])
        return load

    def _start(self, work: Callable[[], None]) -> bool:
        """Run `work` in the background. False if no thread can, and leases then run the loads."""
        return self._threads.offer(Task(work))

    def _finish(self, placement: Placement) -> list[Event]:
        """Run a placement's loads, and return the events of their copies."""
        slow = [load for load in placement.loads if not (load.is_host_hit or load.copied.done())]
        for load in slow[1:]:
            self._start(load.run)
        for load in sorted(placement.loads, key=lambda load: not load.is_host_hit):
            load.run()
        for load in placement.loads:
            load.copied.wait()  # So that none is still running when one raises.
        return [load.copied.result() for load in placement.loads]

    def _abandon(self, placement: Placement) -> None:
        for refs in placement.ref_lists:
            refs.release()
        for load in placement.loads:
            if not load.copied.done():  # Left by an interrupt. A load holds its slot until it runs.
                self._start(load.run)
        with self._lock.even_if_broken:
            self._pinning.discard(placement)

    def _prefetch_wanted(self) -> None:
        try:
            while load := self._next_prefetch():
                load.run(prefetching=True)
        except BaseException:
            with self._lock.even_if_broken:
                self._num_prefetchers -= 1
            raise

    def _next_prefetch(self) -> SlotLoad | None:
        with self._lock:
            self._collect_released()
            if self._wanted and self._cached.manager.num_available():
                self._prefetches += 1
                return self._admit(self._wanted.popitem(last=False)[0])
            self._wanted.clear()
            self._num_prefetchers -= 1
            return None

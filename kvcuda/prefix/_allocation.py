"""Taking GPU blocks for a sequence outside a Batch. The calling thread may wait for them."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import TypeVar

from ..blocks._errors import CacheFullError
from ..blocks._manager import BlockRefs
from ..core._stream import Event, Stream
from ..offload._transfer import POLL_SECONDS
from ._capacity import describe_shortage
from ._tiers import CacheTiers

T = TypeVar("T")


def with_room(
    tiers: CacheTiers,
    prepare: Callable[[], tuple[int, BlockRefs]],
    act: Callable[[BlockRefs], T],
    total: int,
) -> T:
    """Call `act` under the lock once there is room, or raise CacheFullError.

    Each try calls `prepare`, which returns how many new blocks are needed, and the references to
    pass to `act`. Blocks that only queued work still uses are awaited for up to `max_wait`. The
    sequence will have `total` blocks in all, which decides the error's `can_retry`.
    """
    deadline, manager = time.monotonic() + tiers.max_wait, tiers.groups[0].manager
    while True:
        with tiers.lock:
            tiers.require_open()
            tiers.collect_released()
            count, refs = prepare()
            free, size = manager.num_available(), manager.size
            if count <= free:
                return act(refs)
            refs.release()
            unheld = size - manager.num_held
            if count > unheld or time.monotonic() >= deadline:
                message, can_retry = describe_shortage(count, free, size, "block"), total <= size
                if unheld > free:
                    message += f"; {unheld:,} will be once queued work has run"
                if can_retry and tiers.sessions:
                    message += "; transfer sessions hold blocks until they have ended"
                tiers.capacity.num_refusals += 1
                raise CacheFullError(message, needed=count, free=free, can_retry=can_retry)
        time.sleep(POLL_SECONDS)


def take_blocks(tiers: CacheTiers, refs: BlockRefs, count: int, stream: Stream) -> list[Event]:
    """Add `count` blocks to `refs`, within `act`. Returns the events that `stream` waits for."""
    manager = tiers.groups[0].manager
    num_cuts = manager.num_cuts
    tiers.lock.begin_change()
    refs.take(count)
    if manager.num_cuts != num_cuts:  # The eviction took keys from blocks that twins still hold.
        for seq in list(tiers.twins):
            seq._set_keys_again()
    awaited = list(dict.fromkeys(refs.wait_list))
    refs.wait_list.clear()
    for event in awaited:
        stream.wait(event)
    return awaited

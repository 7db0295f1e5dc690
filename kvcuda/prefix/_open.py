"""`PrefixCache.open`: a sequence outside a Batch, which has all its blocks from the start."""

from __future__ import annotations

from contextlib import ExitStack
from typing import TYPE_CHECKING

from ..blocks._manager import BlockRefs
from ..blocks._ref_scope import RefScope
from ._allocation import take_blocks, with_room
from ._hit_load import HitLoad
from ._sequence import Sequence, new_sequence
from ._tiers import CacheTiers
from ._token_chain import TokenChain
from ._write_through import WriteThrough

if TYPE_CHECKING:
    from ..core._stream import StreamLike


def open_sequence(
    tiers: CacheTiers, chain: TokenChain, generation: int, stream: StreamLike
) -> Sequence:
    scope = RefScope(tiers.timeline, stream, "open()")
    group, keys, limit = tiers.groups[0], chain.keys, chain.deepest_hit
    total = -(-chain.num_tokens // chain.block_size)

    def match() -> tuple[int, BlockRefs]:
        refs = group.manager.new_refs()
        return total - refs.match(keys, 0, limit), refs

    def fill(refs: BlockRefs) -> tuple[Sequence, HitLoad, int]:
        tiers.first_open = tiers.first_open or scope.stream.record()
        seq, on_device = new_sequence(tiers, scope, chain, generation, refs), len(refs)
        refs.count_hits()
        after = take_blocks(tiers, refs, total - on_device, scope.stream)
        # Work from before the first `open`, such as a warm-up, may use any block. Loads follow it.
        if not tiers.first_open.done():
            after.append(scope.stream.record())
        blocks = refs.ids(on_device, limit)
        load = HitLoad(tiers, group, keys, range(on_device, limit), blocks, after, scope)
        load.queue_from_host(limit)
        seq._hit_depth = on_device
        _extend_hit(seq, load, on_device)
        return seq, load, on_device

    with ExitStack() as on_error:
        on_error.callback(scope.end)
        seq, load, on_device = with_room(tiers, match, fill, total)
        if load.needs_stores:
            tiers.call_threads.call(load.read)
        with tiers.lock:
            tiers.require_open()
            tiers.lock.begin_change()
            _extend_hit(seq, load, on_device)
            load.cancel()
            depth, blocks = seq._hit_depth, seq._groups[0]
            read = load.count_read(depth - on_device)
            tiers.count_tokens(chain, depth, depth - on_device, read)
            was_read = any(read.values())
            if depth and not seq._is_stale():
                copies = WriteThrough(group, tiers.writers)
                copies.add_hit(blocks, chain, depth, was_read)
                copies.submit(tiers.idle_stream, [scope.stream.record()] if was_read else [])
        on_error.pop_all()
    return seq


def _extend_hit(seq: Sequence, load: HitLoad, first: int) -> None:
    """Add the blocks that `load` has queued to the sequence's hit. Needs the lock.

    The load begins at position `first`. Its blocks get their keys at once, and other sequences
    that hit them wait for the copies.
    """
    if not load.copies:
        return
    for copy in load.copies:
        seq._scope.stream.wait(copy.event)
    blocks, start, end = seq._groups[0], seq._hit_depth, first + load.num_queued
    filling = blocks.group.manager.new_refs(blocks.refs.ids(start, end))
    filling.ready = last = load.copies[-1].event  # Loads end in the order they were queued.
    if not seq._is_stale():  # `forget` or `reset` may have run while the blocks were being read.
        filling.set_keys(seq._chain, start)
    filling.release(last)
    seq._hit_depth, load.copies = end, []

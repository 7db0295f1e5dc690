"""The KV that a session moves: a sequence's blocks, or those of a list of ids."""

from __future__ import annotations

from array import array
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

from ..core._device import timeline_of
from ..core._integers import ints_as_bytes, read_int
from ..core._stream import Event, Stream, refuse_capture
from ..offload._descriptor import BlockIds
from ..offload._snapshot import Snapshot
from ..prefix._sequence import Sequence
from ..prefix._session_blocks import GroupPart, SessionBlocks, shard_of
from ._groups import require_same_place
from ._resources import EndpointResources

if TYPE_CHECKING:
    from ..core._integers import Integers
    from ..core._stream import StreamLike


class SessionKV(NamedTuple):
    parts: list[GroupPart]  # By group.
    num_tokens: int
    num_cached: int
    prompt: int  # A digest of the tokens, or 0 if they are not known.
    held: SessionBlocks | None  # None if the blocks were given as ids.
    snapshots: dict[int, Snapshot]  # By group: what a send reads in place of the live state.


def read_session_kv(
    resources: EndpointResources,
    is_send: bool,
    blocks: Integers | Sequence,
    num_tokens: int | None,
    num_cached: int,
) -> SessionKV:
    """A sequence's blocks are held from here on, until the session ends or `held` is released."""
    if not isinstance(blocks, Sequence):
        return _read_ids(resources, is_send, blocks, num_tokens, num_cached)
    if num_cached and num_cached != blocks.num_cached:
        raise ValueError(f"num_cached is {num_cached}, but the sequence's is {blocks.num_cached}")
    require_same_place(resources.groups, shard_of(blocks))
    held = SessionBlocks(blocks, [group.cache for group in resources.groups], is_send, num_tokens)
    return SessionKV(held.parts, held.num_tokens, held.num_cached, held.prompt, held, {})


def _read_ids(
    resources: EndpointResources,
    is_send: bool,
    blocks: Integers,
    num_tokens: int | None,
    num_cached: int,
) -> SessionKV:
    if len(resources.groups) > 1 or resources.groups[0].is_state:
        raise TypeError(f"with groups or a state, blocks must be a Sequence, not {type(blocks)}")
    cache, size = resources.groups[0].cache, resources.groups[0].layout.block_size
    ids = array("i", ints_as_bytes(blocks, "blocks", 0, cache.num_blocks - 1)).tolist()
    room = len(ids) * size
    num_tokens = read_int(room if num_tokens is None else num_tokens, "num_tokens", 0, room)
    if (num_cached := read_int(num_cached, "num_cached", 0, num_tokens)) % size:
        raise ValueError(f"num_cached is {num_cached}, but must be whole blocks of {size}")
    del ids[-(-num_tokens // size) :]
    if not is_send:
        BlockIds(ids, "blocks", cache.num_blocks, True, cache.null_block)
    part = GroupPart(ids[num_cached // size :], num_cached, num_cached, True)
    return SessionKV([part], num_tokens, num_cached, 0, None, {})


def read_stream(
    resources: EndpointResources, held: SessionBlocks | None, stream: StreamLike
) -> Stream:
    """The user's stream. For a sequence, the default is the sequence's own."""
    queue = (
        held.stream if held and stream is None else timeline_of(resources.device).resolve(stream)
    )
    refuse_capture(queue, "a transfer")
    return queue


def add_snapshots(resources: EndpointResources, kv: SessionKV) -> None:
    for index, group in enumerate(resources.groups):
        if group.is_state and kv.parts[index].blocks:
            kv.snapshots[index] = group.take_snapshot()


def copy_states(kv: SessionKV, groups: Iterable[int]) -> list[Event]:
    """Queue a snapshot of each state among `groups`, so that later steps cannot change it."""
    held, snapshots = kv.held, kv.snapshots
    if not (held and (copied := [group for group in groups if group in snapshots])):
        return []
    held.require_state()
    return [snapshots[group].take(kv.parts[group].blocks[0], held.stream) for group in copied]

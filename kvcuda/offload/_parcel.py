"""Part of a cache in one flat buffer, for a peer, by way of the Mover's pipelines.

A parcel is laid out as a host cache of its pieces would be. If it is packed, the one spill that
they share follows their bodies, so that what was used of a buffer is always its beginning.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..core._ndarray import ndarray
from ..core._stream import Event
from ..paged._cache import PagedCache
from ..paged._planes import Planes
from ..paged._spec import format_of
from ._link import link_of
from ._packing import (
    MAX_PACKED_BYTES,
    Spillway,
    require_mapping,
    require_packable,
    stored_layer_bytes,
)
from ._route import Blocks, Route, Spacing

if TYPE_CHECKING:
    from ..core._integers import Integers


class Section:
    """Some layers and heads of a cache, with each block cut into pieces of `piece_tokens` tokens.

    Piece j of a block has the id `block * (block_size // piece_tokens) + j`.
    """

    def __init__(self, cache: PagedCache, layers: range, heads: range, piece_tokens: int) -> None:
        whole = cache.spec
        _require_within(layers, "layers", whole.num_layers)
        _require_within(heads, "heads", whole.num_kv_heads)
        if piece_tokens < 1 or whole.block_size % piece_tokens:
            raise ValueError(f"piece_tokens is {piece_tokens}, but must divide {whole.block_size}")
        self.cache, self.num_pieces = cache, cache.num_blocks * whole.block_size // piece_tokens
        self.format = format_of(whole).section(len(layers), len(heads), piece_tokens)
        views = [
            _cut_heads(view, plane.split_axis, heads)
            for plane, view in zip(format_of(whole).planes, cache._planes.views, strict=True)
            if plane.layer in layers
        ]
        self._planes = Planes(self.format, views)

    def capacity(self, count: int, packed: bool, layers: range | None = None) -> int:
        """The most that `count` pieces can take."""
        num_layers = self.format.num_layers if layers is None else len(layers)
        return count * num_layers * sum(stored_layer_bytes(self.format, packed))


def _cut_heads(view: ndarray, split_axis: int | None, heads: range) -> ndarray:
    if split_axis is None:
        return view
    return view[(*[slice(None)] * (1 + split_axis), slice(heads.start, heads.stop))]


@dataclass(frozen=True)
class Parcel:
    """Queued work on a buffer. It waits for no stream, so its blocks must be ready."""

    event: Event
    _known_bytes: int
    _spillway: Spillway | None

    @property
    def nbytes(self) -> int:
        """How much of the buffer it takes, once `event` has completed."""
        return self._known_bytes + (self._spillway.nbytes if self._spillway else 0)


def pack(
    section: Section,
    pieces: Integers,
    buffer: ndarray,
    *,
    layers: range | None = None,
    packed: bool = False,
) -> Parcel:
    """Queue a copy of some of a section's `layers` into a buffer of at least their capacity."""
    return _move(False, section, pieces, buffer, layers, packed)


def unpack(
    section: Section,
    pieces: Integers,
    buffer: ndarray,
    *,
    layers: range | None = None,
    packed: bool = False,
) -> Parcel:
    """Queue the reverse, from just the bytes of a parcel. No content can make it stray."""
    return _move(True, section, pieces, buffer, layers, packed)


def _move(
    to_cache: bool,
    section: Section,
    pieces: Integers,
    buffer: ndarray,
    layers: range | None,
    packed: bool,
) -> Parcel:
    num_layers, device = section.format.num_layers, section.cache.device
    layers = range(num_layers) if layers is None else layers
    _require_within(layers, "layers", num_layers)
    ids = Blocks(pieces, "pieces", section.num_pieces, to_cache)
    count = len(ids)
    if packed:
        require_packable(section.cache.spec, section.format)
        require_mapping(device)
    layer_bytes, _ = stored_layer_bytes(section.format, packed)
    least, most = count * len(layers) * layer_bytes, section.capacity(count, packed, layers)
    if buffer.strides != (1,) or buffer.ptr % 16 or buffer.device is not device:
        raise ValueError(f"buffer must be flat bytes of {device}, aligned to 16")
    if not (least <= buffer.nbytes <= most if to_cache else most <= buffer.nbytes):
        raise ValueError(
            f"{count:,} pieces take {least:,} to {most:,} bytes, not {buffer.nbytes:,}"
        )
    if packed and most > MAX_PACKED_BYTES:
        raise ValueError(f"a packed parcel has at most {MAX_PACKED_BYTES:,} bytes, not {most:,}")

    lane = link_of(device).lane(to_cache, urgent=True)
    places = Blocks(range(count), "places", max(count, 1), False)
    route = Route(
        section._planes,
        ids,
        places,
        (buffer,),
        Spacing(max(count, 1), max(count, 1), 0),
        layers,
        layer_bytes,
        lane.slice_bytes,
        to_cache,
        packed,
    )
    if packed:
        route.spillway = Spillway(device._pool, 1, not to_cache, buffer[least:most])
    with lane.lock:
        lane.pipeline.reserve(route)
        lane.pipeline.begin(route, [], timing=False)
        try:
            lane.pipeline.move(route, layers.start, layers.stop, lane.slice_bytes)
        except BaseException:
            lane.pipeline.reach(route, timing=False).synchronize()  # The caller gets no event.
            raise
        event = lane.pipeline.reach(route, timing=False)
    if to_cache:
        return Parcel(event, buffer.nbytes, None)
    return Parcel(event, least, route.spillway)


def _require_within(span: range, name: str, limit: int) -> None:
    if span.step != 1 or not 0 <= span.start < span.stop <= limit:
        raise ValueError(f"{name} is {span}, but must be a run within range({limit})")

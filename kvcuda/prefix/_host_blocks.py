"""Pinned blocks with a ledger: the host tier, and the scratch on the way to and from the disk.

A transfer has claims of its own at both ends, which are released with its event.
"""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from ..core._stream import Event, Stream
from ..metrics._recorder import Recorder
from ..offload._host_cache import HostCache
from ..offload._link import link_of
from ..offload._mover import Mover
from ..paged._cache import PagedCache
from ..slots._ledger import Claim, Ledger
from ..stores._disk import PACKED, RAW, Pieces

log = logging.getLogger("kvcuda.prefix")


class NoRoom(MemoryError):
    """There was no memory for a packed transfer, so it was given up."""


class HostBlocks:
    """Every call but `room`, `drain` and `close` needs the lock."""

    def __init__(
        self,
        cache: PagedCache,
        num_blocks: int,
        policy: str,
        recorder: Recorder | None,
        packed: bool,
    ) -> None:
        self._link = link_of(cache.device)
        self._has_skipped = False
        self.ledger = Ledger(num_blocks, policy)
        self.encoding = PACKED if packed else RAW
        if num_blocks:
            self._host = HostCache(cache.spec, num_blocks, device=cache.device, packed=packed)
            self._mover = Mover(cache, self._host, recorder=recorder)

    def take(self, count: int) -> Claim:
        """Up to that many blocks, evicting if it must."""
        claim = self.ledger.claim()
        claim.take(min(count, self.ledger.available))
        return claim

    def pieces(self, slot: int) -> Pieces:
        """The stored form of a block that is filled. It stays valid while the block is claimed."""
        return self._host._pieces(slot)

    def room(self, slot: int, encoding: int, nbytes: int) -> Pieces:
        """Where to read a stored form to. ValueError if no block here can be like that."""
        if encoding != self.encoding:
            raise ValueError(f"no block of this cache has the encoding {encoding!r}")
        return self._host._room(slot, nbytes)

    def adopt(self, claim: Claim, count: int, keys: list[bytes], start: int) -> None:
        """End a claim whose first `count` blocks were filled through `room`. Those become hits."""
        filled = self.ledger.claim(claim.slots(0, count))
        filled.name(keys, start)
        filled.release()
        claim.release()

    def offload(
        self, source: Claim, target: Claim, stream: Stream, keys: list[bytes] | None, start: int
    ) -> Event:
        """Queue a copy after `stream`'s work. With `keys`, the target is a hit once it ends."""
        with _ending(stream, source, target), self._reserving():
            event = self._mover.offload(source.slots(), target.slots(), stream=stream).event
            if keys:
                target.name(keys, start)
            source.release(event)
            target.release(event)
        return event

    def retrieve(
        self, source: Claim, target: Claim, stream: Stream, keys: list[bytes], start: int
    ) -> Event:
        """Queue a copy into idle blocks, which are hits at once for streams that wait for it."""
        with _ending(stream, source, target), self._reserving():
            target.arrival = event = self._mover.retrieve(
                source.slots(), target.slots(), stream=stream
            ).event
            target.name(keys, start)
            source.release(event)
            target.release(event)
        return event

    def settle(self) -> None:
        """Bring what has arrived within the memory of the blocks, as raw blocks always are."""

    def drain(self) -> None:
        if self.ledger.size:
            self._link.drain(self._host)

    def close(self) -> None:
        if self.ledger.size:
            self._host.close()

    @contextmanager
    def _reserving(self) -> Iterator[None]:
        try:
            yield
        except MemoryError as error:
            if self.encoding != PACKED:
                raise
            if not self._has_skipped:
                log.warning("skipping packed transfers while memory is short: %s", str(error))
            self._has_skipped = True
            raise NoRoom(*error.args) from error


@contextmanager
def _ending(stream: Stream, *claims: Claim) -> Iterator[None]:
    """A Mover that fails makes its caller's stream wait for the part that it had queued."""
    try:
        yield
    except BaseException:
        event = stream.record()
        for claim in claims:
            claim.release(event)
        raise

"""The blocks of one request."""

from __future__ import annotations

from typing import TYPE_CHECKING, Self

from ..core._integers import read_int
from ..slots._ledger import Claim
from ..slots._tenure import Tenure
from ._keys import Addition, Chain, ExtrasAt
from ._tiers import Tiers
from ._writer import Writer

if TYPE_CHECKING:
    from ..core._integers import Integers


class Sequence:
    """Tokens, and the blocks for their KV. `PrefixCache.open` makes one, for one thread at a time.

    The blocks are its own for all work queued on its stream before it is closed. Those of the first
    `num_cached` tokens, and any that it has published, are shared, so nothing may write to them.
    """

    def __init__(
        self,
        tiers: Tiers,
        writer: Writer | None,
        tenure: Tenure,
        claim: Claim,
        chain: Chain,
        generation: int,
    ) -> None:
        self._tiers, self._writer, self._generation = tiers, writer, generation
        self._tenure, self._claim, self._chain = tenure, claim, chain
        self._block_size = tiers.cache.spec.block_size
        self._blocks = claim.slots()
        self._num_found = self._num_published = 0  # In blocks.
        tenure.claims.append(claim)

    @property
    def num_cached(self) -> int:
        """The leading tokens whose KV was found. The last token of a prompt never is."""
        return self._num_found * self._block_size

    @property
    def num_tokens(self) -> int:
        return self._chain.num_tokens

    @property
    def blocks(self) -> list[int]:
        """The block ids for all its tokens."""
        return self._blocks.copy()

    def extend(self, tokens: Integers, *, extras_at: ExtrasAt = None) -> int:
        """Add tokens, and return the index of the first of `blocks` that is new or has changed.

        A last block that a fork shares is replaced by a copy, which is queued on the stream. With
        too few free blocks, it raises CacheFullError and changes nothing.
        """
        self._require_open()
        addition = Addition(tokens, extras_at)
        ledger, first = self._tiers.device, len(self._blocks)
        count = -(-(self.num_tokens + addition.num_tokens) // self._block_size) - first
        writes_last = addition.num_tokens and self.num_tokens % self._block_size

        def shares_last() -> bool:
            return bool(writes_last) and ledger.holders(self._blocks[-1]) > 1

        def grow(_: Claim) -> int:
            start = first
            if shares_last():
                self._copy_last()
                start -= 1
            self._claim.take(count)
            self._blocks[start:] = self._claim.slots(start)
            return start

        if count or shares_last():
            first = self._tiers.with_room(lambda: (count + shares_last(), ledger.claim()), grow)
        self._chain.add(addition)
        return first

    def publish(self, num_tokens: int) -> None:
        """Share the whole blocks of the first `num_tokens`, whose KV is queued on the stream.

        They become hits once the stream gets here, and go on to the host and the disk.
        """
        self._require_open()
        end = read_int(num_tokens, "num_tokens", 0, self.num_tokens) // self._block_size
        if end <= self._num_published:
            return
        tiers, keys, stream = self._tiers, self._chain.keys, self._tenure.stream
        stream._refuse_capture("publish()")
        with tiers.lock:
            tiers.require_open()
            if self._generation != tiers.generation:  # Some of its KV is from the old weights.
                return
            tiers.reap()
            event, depth = stream.record(), tiers.device.depth(keys, end)
            filler = tiers.device.claim(self._blocks[depth:end])
            filler.name(keys, depth)
            filler.release(event)
            event = tiers.write_through(keys, self._blocks, end, stream) or event
            if self._writer and (new := range(max(self._num_published, self._num_found), end)):
                self._writer.publish(keys, self._blocks, new, stream, event)
        self._num_published = end

    def fork(self) -> Sequence:
        """Another sequence with these tokens and blocks, on this stream. It takes no free block.

        Queue the KV of the tokens so far before either is extended.
        """
        self._require_open()
        tiers, tenure = self._tiers, self._tenure.another("fork()")
        with tiers.lock:
            claim = tiers.device.claim(self._blocks)
        other = Sequence(tiers, self._writer, tenure, claim, self._chain.copy(), self._generation)
        other._num_found, other._num_published = self._num_found, self._num_published
        return other

    def close(self) -> None:
        """Give the blocks up once the stream gets here. It never waits, and may be called again."""
        if not self._tenure.ended:
            self._claim.refresh()
            self._tenure.end()

    def __enter__(self) -> Self:
        self._require_open()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Sequence(num_tokens={self.num_tokens}, num_cached={self.num_cached})"

    def _require_open(self) -> None:
        self._tiers.require_open()
        if self._tenure.ended:
            raise ValueError("the sequence is closed")

    def _copy_last(self) -> None:
        """Put a block of its own in the place of its last. Needs the lock."""
        stream, last = self._tenure.stream, len(self._blocks) - 1
        stream._refuse_capture("extending a fork")
        self._claim.take(1)
        try:
            self._tiers.cache.copy_blocks(
                self._blocks[last:], self._claim.slots(last + 1), stream=stream
            )
            event = stream.record()
        except BaseException:
            self._claim.split(last + 1).release()
            raise
        self._claim.split(last).release(event)

"""A prefix cache's index and policy with no memory behind them, for replaying traces."""

from hashlib import blake2b
from itertools import accumulate

from ..blocks._manager import MAX_BLOCKS, BlockManager
from ..blocks._policy import LABEL_LIMIT as MAX_LABELS
from ..blocks._policy import POLICIES
from ..core._integers import read_int

__all__ = ["MAX_BLOCKS", "MAX_LABELS", "POLICIES", "Replay"]


class Replay:
    """Serves requests one at a time. Only whole blocks take room."""

    def __init__(self, num_blocks: int, policy: str, block_size: int) -> None:
        self._num_blocks = read_int(num_blocks, "num_blocks", 1, MAX_BLOCKS)
        self._block_size = read_int(block_size, "block_size", 1, 2**31 - 1)
        self._manager = BlockManager(self._num_blocks, policy)

    def request(self, ids: list[int], num_tokens: int, label: str | None = None) -> int:
        """Open, publish and close a prompt with these block ids, and return its cached tokens."""
        whole = ids[: min(num_tokens // self._block_size, self._num_blocks)]
        keys = list(accumulate(whole, _chain, initial=0))[1:]
        refs = self._manager.new_refs()
        depth = refs.match(keys)
        refs.count_hits()
        refs.take(len(keys) - depth)
        refs.set_keys(keys)
        refs.close(label)
        self._manager.collect_released()
        return min(depth, max(num_tokens - 1, 0) // self._block_size) * self._block_size


def _chain(parent: int, block_id: int) -> int:
    """Unlike Python's hash, this keeps ids of any sign and size apart."""
    return int.from_bytes(blake2b(b"%x %x" % (parent, block_id), digest_size=8).digest())

from collections.abc import Callable, Iterable
from typing import NamedTuple, final

from ..core._stream import Event, Stream
from ..paged._base import BlockCache
from ._sequence import Sequence
from ._token_chain import TokenChain

class GroupPart(NamedTuple):
    blocks: list[int]
    first_token: int
    live_token: int
    is_chain: bool

def shard_of(seq: Sequence) -> object: ...

@final
class SessionBlocks:
    seq: Sequence
    is_send: bool
    num_tokens: int
    num_cached: int
    prompt: int
    parts: list[GroupPart]
    stream: Stream
    event: Event
    outcome: tuple[int, bool] | None
    def __init__(
        self, seq: Sequence, caches: Iterable[BlockCache], is_send: bool, num_tokens: int | None
    ) -> None: ...
    def end(self, num_valid: int, has_whole_blocks: bool) -> None: ...
    def require_state(self) -> None: ...
    def register(self) -> None: ...
    def watch(self, fail: Callable[[str], object]) -> None: ...
    def fail_if_stale(self) -> None: ...
    def fail_if_forgotten(self, bad: TokenChain, start: int) -> None: ...
    def release(self) -> None: ...
    def settle(self, num_valid: int, has_whole_blocks: bool) -> None: ...

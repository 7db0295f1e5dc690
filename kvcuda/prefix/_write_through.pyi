from typing import final

from ..core._stream import Event, Stream
from ..stores._writer import StoreWriter
from ._groups import GroupBlocks, LayerGroup
from ._token_chain import TokenChain

@final
class WriteThrough:
    def __init__(self, group: LayerGroup, writers: list[StoreWriter]) -> None: ...
    def add_chain(
        self, blocks: GroupBlocks, chain: TokenChain, first_new: int, end: int
    ) -> None: ...
    def add_hit(
        self, blocks: GroupBlocks, chain: TokenChain, depth: int, from_store: bool
    ) -> None: ...
    def add_checkpoint(self, chain: TokenChain, depth: int, is_hit: bool) -> None: ...
    def submit(self, stream: Stream, after: list[Event]) -> None: ...

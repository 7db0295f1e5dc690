from collections.abc import Sequence as ListOf

from ..core._integers import Integers
from ..core._stream import Stream
from ..paged._step import Step
from ._batch_sequence import BatchSequence
from ._sequence import Sequence
from ._tiers import CacheTiers
from ._token_chain import TokenChain

class BatchOps:
    _ready: list[BatchSequence]
    @property
    def stream(self) -> Stream: ...
    @property
    def max_rows(self) -> int: ...
    @property
    def max_blocks(self) -> int: ...
    @property
    def max_tokens(self) -> int: ...
    def poll(self, wait: bool = False) -> list[Sequence]: ...
    def extend(
        self, seqs: ListOf[Sequence], tokens: Integers, counts: Integers | None = None
    ) -> None: ...
    def fit(self, seqs: ListOf[Sequence], starts: Integers, counts: Integers) -> int: ...
    def commit(
        self,
        seqs: ListOf[Sequence],
        starts: Integers,
        counts: Integers,
        *,
        pad_rows: int | None = None,
        pad_tokens: int | None = None,
    ) -> Step: ...
    def _bind(
        self,
        tiers: CacheTiers,
        stream: Stream,
        max_rows: int,
        max_blocks: int,
        max_tokens: int | None,
    ) -> None: ...
    def _new_sequence(self, chain: TokenChain, generation: int) -> BatchSequence: ...
    def _require_stream(self, what: str) -> None: ...
    def _catch_up(self) -> None: ...

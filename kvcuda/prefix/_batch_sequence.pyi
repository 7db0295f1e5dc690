from typing import final

from ._sequence import Sequence

@final
class BatchSequence(Sequence):
    _number: int
    def _hold_hit(self, depth: int) -> None: ...
    def _begin(self, junction: int, resume: int) -> None: ...

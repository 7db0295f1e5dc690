from types import TracebackType
from typing import Self

from ._stream import Stream, StreamLike

class Graph:
    def __enter__(self) -> Self: ...
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None: ...
    def replay(self, *, stream: StreamLike = None) -> None: ...

def new_graph(stream: Stream) -> Graph: ...

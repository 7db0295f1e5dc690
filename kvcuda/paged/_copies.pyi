from ..core._integers import Integers
from ..core._stream import Stream
from ._planes import Planes

def copy_or_zero(planes: Planes, src: Integers, dst: Integers, stream: Stream) -> None: ...

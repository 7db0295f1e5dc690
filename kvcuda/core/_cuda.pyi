from ._backend import Backend

class CudaBackend(Backend):
    def __init__(self, ordinal: int, architecture: int | None = None) -> None: ...

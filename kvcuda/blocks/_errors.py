"""The error of every cache that has no room."""


class CacheFullError(RuntimeError):
    """Too much of a cache is in use for a call to be served. Nothing has changed.

    `needed` and `free` count blocks or slots, or for a CachePool bytes. `can_retry` is false if no
    wait can help, as when an empty cache would refuse the call too.
    """

    def __init__(
        self, *args: object, needed: int = 0, free: int = 0, can_retry: bool = True
    ) -> None:
        super().__init__(*args)
        self.needed, self.free, self.can_retry = needed, free, can_retry

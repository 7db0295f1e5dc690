"""Warnings about trouble that does not stop the work, and the package's root logger."""

import logging
import warnings

_log = logging.getLogger("kvcuda")
_log.addHandler(logging.NullHandler())  # Or Python prints warnings when logging is not set up.


class WarnOnce:
    """Issues a RuntimeWarning on its first call only, and never raises, whatever the filters.

    It logs the 1st, 10th, 100th call and so on, which shows whether the trouble lasts.
    """

    def __init__(self) -> None:
        self._count, self._next_logged = 0, 1

    def __call__(self, message: str) -> None:
        self._count = count = self._count + 1
        if count >= self._next_logged:
            self._next_logged *= 10
            _log.warning("%s (%d so far)", message, count)
        if count == 1:
            try:
                warnings.warn(message, RuntimeWarning, stacklevel=3)
            except RuntimeWarning as warning:
                warnings.showwarning(warning, RuntimeWarning, __file__, 0)

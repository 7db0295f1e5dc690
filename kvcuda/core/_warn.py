"""Warnings about work that goes on regardless, and the logger above all of kvcuda's."""

import logging
import warnings

_log = logging.getLogger("kvcuda")
_log.addHandler(logging.NullHandler())  # Or Python prints warnings when logging is not set up.


class WarnOnce:
    """Gives its first warning and no more. Even under an "error" filter, it does not raise.

    The log gets the 1st, the 10th, the 100th and so on, which show whether the trouble lasts.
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

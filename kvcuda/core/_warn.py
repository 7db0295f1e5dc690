"""Warnings about work that goes on regardless."""

import warnings


class WarnOnce:
    """Gives its first warning and no more. Even under an "error" filter, it does not raise."""

    def __init__(self) -> None:
        self._given = False

    def __call__(self, message: str) -> None:
        if not self._given:
            self._given = True
            try:
                warnings.warn(message, RuntimeWarning, stacklevel=3)
            except RuntimeWarning as warning:
                warnings.showwarning(warning, RuntimeWarning, __file__, 0)

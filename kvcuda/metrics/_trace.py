"""NVTX ranges, which Nsight Systems shows beside the GPU's work. KVCUDA_NVTX=1 turns them on."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial

DOMAIN = "kvcuda"

_NOTHING = nullcontext()


def _load_annotate() -> Callable[[str], AbstractContextManager[object]] | None:
    setting = os.environ.get("KVCUDA_NVTX", "")
    if setting in ("", "0"):
        return None
    if setting != "1":
        raise ValueError(f"KVCUDA_NVTX is {setting!r}, but must be 0 or 1")
    try:
        import nvtx
    except ModuleNotFoundError as error:
        message = "KVCUDA_NVTX=1 needs kvcuda's nvtx extra: pip install nvtx"
        raise ModuleNotFoundError(message) from error
    return partial(nvtx.annotate, domain=DOMAIN)


_annotate = _load_annotate()  # Now, so that a bad setting cannot fail a transfer.


def span(name: str) -> AbstractContextManager[object]:
    """A range on the calling thread. NVTX keeps every name it sees, so use fixed ones."""
    return _NOTHING if _annotate is None else _annotate(name)

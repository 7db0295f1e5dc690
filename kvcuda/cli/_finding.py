"""One line of `kvcuda doctor`."""

from collections.abc import Mapping
from typing import Literal, NamedTuple


class Finding(NamedTuple):
    """One check's result: "warning" if something is missing or slow, "failed" if it is broken."""

    check: str
    status: Literal["ok", "warning", "failed"]
    detail: str
    remedy: str | None = None
    facts: Mapping[str, object] = {}


def observed(check: str, detail: str, remedy: str | None = None, **facts: object) -> Finding:
    """A finding that is "ok", or a "warning" if it has a remedy."""
    return Finding(check, "warning" if remedy else "ok", detail, remedy, facts)


def failed(check: str, error: Exception, remedy: str) -> Finding:
    if isinstance(error, MemoryError):
        remedy = "Free some memory: nvidia-smi and free -h show what is in use."
    return Finding(check, "failed", str(error) or repr(error), remedy)

"""Tools for testing a runtime: a way to make races certain, and kvcuda's results in NumPy."""

from ._hold import hold
from ._reference import ReferenceCache, ReferenceStep, ReferenceTable

__all__ = ["ReferenceCache", "ReferenceStep", "ReferenceTable", "hold"]

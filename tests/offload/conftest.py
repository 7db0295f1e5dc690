import gc

import pytest


@pytest.fixture
def pinned(dev):
    """Pinned bytes, counted from now."""
    gc.collect()
    dev.synchronize()
    start = dev._pool.pinned_bytes
    return lambda: dev._pool.pinned_bytes - start

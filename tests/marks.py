import os

import pytest

needs_hub = pytest.mark.skipif(bool(os.environ.get("HF_HUB_OFFLINE")), reason="needs the hub")


def long(*values):
    """One set of a test's parameters, which only runs with --long."""
    return pytest.param(*values, marks=pytest.mark.long)

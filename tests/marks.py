import pytest


def long(*values):
    """One set of a test's parameters, which only runs with --long."""
    return pytest.param(*values, marks=pytest.mark.long)

import warnings

import pytest

from kvcuda.stores import _host

from .helpers import Engine, free_address


@pytest.fixture
def warned():
    """The warnings of all threads. A test takes out those that it expects."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", RuntimeWarning)
        yield caught
    assert not [str(warning.message) for warning in caught]


@pytest.fixture(params=[False, True], ids=["raw", "packed"])
def packs(request, monkeypatch):
    """Runs a test twice: with Engines whose tiers are raw, and packed."""
    monkeypatch.setattr(Engine, "packs", request.param)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "kv"


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr(_host, "MAX_BATCH_BLOCKS", 2)


@pytest.fixture
def address():
    return free_address()


@pytest.fixture
def packing(monkeypatch, warned):
    """Engines pack, and a warning that the test does not expect fails it."""
    monkeypatch.setattr(Engine, "packs", True)

import os

import pytest
from hypothesis import HealthCheck, settings

import kvcuda as kv

# Streams share 8 hardware queues by default, so a held stream could stall an unrelated one.
os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

relaxed = {"deadline": None, "suppress_health_check": list(HealthCheck), "database": None}
settings.register_profile("quick", max_examples=50, derandomize=True, **relaxed)
settings.register_profile("long", max_examples=200, derandomize=True, **relaxed)
settings.register_profile("thorough", max_examples=5000, **relaxed)

# Each worker opens the GPU, and processes on one GPU take turns, so more would only wait.
MAX_WORKERS = 4


def pytest_addoption(parser):
    parser.addoption(
        "--long",
        action="store_true",
        help="also run the tests marked long, and give hypothesis more examples",
    )


def pytest_configure(config):
    default = "long" if config.getoption("long") else "quick"
    settings.load_profile(config.getoption("hypothesis_profile") or default)


def pytest_collection_modifyitems(config, items):
    if not config.getoption("long"):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("long")])
        items[:] = [item for item in items if not item.get_closest_marker("long")]


@pytest.hookimpl(optionalhook=True, wrapper=True)
def pytest_xdist_auto_num_workers():
    return min((yield), MAX_WORKERS)


@pytest.fixture(scope="session")
def gpu():
    device = kv.Device("auto")
    if device.ordinal is None:
        pytest.skip("needs a GPU")
    return device


@pytest.fixture(scope="session", params=["host", "gpu"])
def dev(request):
    return kv.Device("cpu") if request.param == "host" else request.getfixturevalue("gpu")


@pytest.fixture
def host():
    return kv.Device("cpu")


@pytest.fixture
def s(dev):
    stream = dev.stream()
    yield stream
    stream.synchronize()


@pytest.fixture
def unmapped(dev):
    """The device, as if its driver had refused to map host memory."""
    dev._backend.can_map = False
    yield dev
    dev._backend.can_map = True

import os

import pytest
from hypothesis import HealthCheck, settings

import kvcuda as kv

# Streams share 8 hardware queues by default, so a held stream could stall an unrelated one.
os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

relaxed = {"deadline": None, "suppress_health_check": list(HealthCheck), "database": None}
settings.register_profile("quick", max_examples=150, derandomize=True, **relaxed)
settings.register_profile("thorough", max_examples=5000, **relaxed)
settings.load_profile("quick")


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

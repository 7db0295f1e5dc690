import os
import subprocess
from contextlib import nullcontext
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import kvcuda as kv

from .tiny_models import write_gpt_neo, write_llama
from .turns import Turns

# So that their assertions show values, as those of a test do.
pytest.register_assert_rewrite(
    "tests.examples.helpers", "tests.offload.helpers", "tests.transfer.processes"
)

# Streams share 8 hardware queues by default, so a held stream could stall an unrelated one.
os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "32"
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

relaxed = {"deadline": None, "suppress_health_check": list(HealthCheck), "database": None}
settings.register_profile("quick", max_examples=50, derandomize=True, **relaxed)
settings.register_profile("long", max_examples=200, derandomize=True, **relaxed)
settings.register_profile("thorough", max_examples=5000, **relaxed)

CORES = len(os.sched_getaffinity(0))
# Each worker opens the GPU, and processes on one GPU take turns, so more would only wait.
MAX_WORKERS = 4
TURNS = pytest.StashKey[Turns]()


def pytest_addoption(parser):
    parser.addoption(
        "--long",
        action="store_true",
        help="also run the tests marked long, and give hypothesis more examples",
    )


def pytest_configure(config):
    default = "long" if config.getoption("long") else "quick"
    settings.load_profile(config.getoption("hypothesis_profile") or default)
    if hasattr(config, "workerinput"):
        config.stash[TURNS] = Turns(Path(config.option.basetemp).parent)
    elif workers := config.getoption("numprocesses", None):
        # OpenBLAS starts a spinning thread for each core, in every process that a test starts too.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", str(max(1, CORES // workers)))


def pytest_collection_modifyitems(config, items):
    if not config.getoption("long"):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("long")])
        items[:] = [item for item in items if not item.get_closest_marker("long")]


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """One more than the cores, so that none is idle while a test waits for a timeout."""
    return min(CORES + 1, MAX_WORKERS)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    with item.config.stash.get(TURNS, nullcontext()):
        return (yield)


@pytest.fixture(scope="session")
def gpu():
    device = kv.Device("auto")
    # Only this process needs the extra queues. A GPU has too few for its children to take 32 each.
    del os.environ["CUDA_DEVICE_MAX_CONNECTIONS"]
    if device.ordinal is None:
        pytest.skip("needs a GPU")
    return device


@pytest.fixture(scope="session", params=["host", "gpu"])
def dev(request):
    return kv.Device("cpu") if request.param == "host" else request.getfixturevalue("gpu")


@pytest.fixture
def whole_gpu(dev, pytestconfig):
    """On a GPU, no other test runs meanwhile: this one measures its memory, or takes gigabytes."""
    if dev.ordinal is not None and TURNS in pytestconfig.stash:
        pytestconfig.stash[TURNS].run_alone()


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


@pytest.fixture(scope="module")
def fake(tmp_path_factory):
    """The environment in which a new process loads a fake CUDA driver."""
    folder = tmp_path_factory.mktemp("driver")
    source = Path(__file__).with_name("fake_driver.cpp")
    command = ["c++", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", source, "-o"]
    subprocess.run([*command, folder / "libcuda.so.1"], check=True)
    return {"LD_LIBRARY_PATH": str(folder)}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def neo(tmp_path_factory):
    return write_gpt_neo(tmp_path_factory.mktemp("neo"))

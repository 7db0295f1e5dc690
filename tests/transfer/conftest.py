import contextlib

import pytest

import kvcuda as kv
from kvcuda.testing import hold

from .helpers import MODEL, PATIENCE, TCP, Rank, Remote
from .worker import Worker


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def rank(dev, stack):
    """Makes a rank in this process."""

    def make(name, *args, **options):
        made = Rank(dev, name, *args, **options)
        stack.callback(made.close)
        return made

    return make


@pytest.fixture
def pair(rank):
    """A sender "p" and a receiver "d" in this process, connected."""
    sender, receiver = rank("p"), rank("d")
    assert sender.connect(receiver.get("address")) == "d"
    return sender, receiver


@pytest.fixture
def workers(dev, stack):
    """Makes two connected workers, "p" and "d"."""

    def make(*args, **options):
        p, d = (stack.enter_context(Worker(dev.stream(), name, *args, **options)) for name in "pd")
        p.endpoint.connect(d.endpoint.address)
        return p, d

    return make


@pytest.fixture(params=["any", "tcp"])
def ucx(request):
    """Within a machine UCX writes straight to the peer's memory. Over TCP the peer must help."""
    return TCP if request.param == "tcp" else {}


@pytest.fixture
def remote(dev, stack):
    """Makes a rank in a process of its own, on NIXL."""

    def make(name, *args, env=(), **options):
        made = Remote(env)
        stack.callback(made.kill)
        made.open(dev, name, *args, **options)
        return made

    return make


@pytest.fixture
def unpacking(dev):
    """A context in which unpacking is queued, but stuck behind a retrieve."""
    stream, cache = dev.stream(), kv.PagedCache(MODEL, 1, device=dev)

    @contextlib.contextmanager
    def stall():
        with hold(stream, PATIENCE):
            kv.Mover(cache, host).retrieve([0], [0], stream=stream)
            yield

    with kv.HostCache(MODEL, 1, device=dev) as host:
        yield stall()

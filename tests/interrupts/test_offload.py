"""Transfers, records, and the calls of `core` and `paged`. Nothing here ever breaks."""

from functools import partial

import numpy as np
import pytest

import kvcuda as kv

from ..prefix.helpers import BF16, N, kv_of, prompt
from .sweep import Interrupt, World, sweep

ROWS = kv_of(BF16, prompt("aAbN")[:-1], "weights").view(np.uint16)  # Some of it does not pack.
OLD, NEW = ROWS[: 2 * N], ROWS[2 * N :]


class Link(World):
    """The cache's first two blocks have NEW, and the host's have OLD."""

    may_break = False

    def __init__(self, s, packed, folder):
        self.s, self.dev, self.folder = s, s.device, folder
        self.cache = kv.PagedCache(BF16, 4, device=s.device)
        self.host = kv.HostCache(BF16, 2, device=s.device, packed=packed)
        self.recorder = kv.Recorder(folder)
        self.mover = kv.Mover(self.cache, self.host, staging_bytes=1, recorder=self.recorder)
        self.table = kv.BlockTable(1, 2, N, device=s.device)
        self.store(OLD)
        s.wait(self.mover.offload([0, 1], [0, 1], stream=s))
        self.store(NEW)

    def store(self, rows):
        for layer in range(BF16.num_layers):
            k, v = (rows[:, layer, i].copy().view(BF16.dtype) for i in range(2))
            self.cache.store(layer, k, v, np.arange(2 * N), stream=self.s)

    def state(self):
        """The stream reads the cache first, so it must be waiting for whatever was queued."""
        pairs = [self.cache.gather(i, np.arange(2 * N), stream=self.s) for i in range(2)]
        self.s.wait(self.mover.retrieve([0, 1], [2, 3], stream=self.s))
        pairs += [self.cache.gather(i, np.arange(2 * N, 4 * N), stream=self.s) for i in range(2)]
        return [a.numpy().tobytes() for pair in pairs for a in pair], self.table.blocks(0)

    def use(self):
        self.store(OLD)
        self.s.wait(self.mover.offload([0, 1], [0, 1], stream=self.s, priority="high"))
        expected = [OLD[:, layer, i].tobytes() for layer in range(2) for i in range(2)]
        assert self.state()[0] == 2 * expected

    def close(self):
        self.host.close()
        self.recorder.flush()
        assert (self.host.nbytes, len(self.recorder._waiting)) == (0, 0)


def offload(w):
    return partial(w.mover.offload, [0, 1], [0, 1], stream=w.s)


def retrieve(w):
    def call():
        transfer = w.mover.retrieve([0, 1], [0, 1], stream=w.s, layerwise=True)
        try:
            w.s.wait(transfer)
        except Interrupt:  # The wait had no effect, and the stream must not race the retrieve.
            w.s.wait(transfer)
            raise

    return call


def wait(w):
    transfer = offload(w)()
    return lambda: (transfer.wait(10), transfer.record, transfer.layer(0), w.recorder.flush())


def make_and_close(w):
    def call():
        with kv.HostCache(BF16, 2, device=w.dev, packed=w.host.packed) as host:
            kv.Mover(w.cache, host, recorder=kv.Recorder()).offload([0], [0], stream=w.s)

    return call


def make_caches(w):
    state = kv.StateSpec(1, {"ssm": ((8,), "float32")})
    return lambda: (
        kv.PagedCache(BF16, 2, device=w.dev),
        kv.StateCache(state, 2, device=w.dev),
        kv.CachePool([BF16, state], 1 << 14, device=w.dev),
    )


def plain_calls(w):
    def call():
        w.table.append(0, [0, 1])
        step = w.table.commit([0], [0], [2], stream=w.s)
        w.cache.copy_blocks([0], [2], stream=w.s)
        w.cache.copy_slots([0], [2 * N], stream=w.s)
        kv.asarray(np.arange(4), device=w.dev).numpy(), step.slot_mapping.numpy()
        w.cache.check(), w.dev.stream().record().synchronize(), w.dev.synchronize()

    return call


@pytest.mark.parametrize(
    ("scenario", "packed"),
    [(each, packed) for each in (offload, retrieve, wait, make_and_close) for packed in (0, 1)]
    + [(make_caches, 0), (plain_calls, 0)],
)
def test_every_line(s, most, tmp_path, scenario, packed):
    sweep(partial(Link, s, bool(packed), tmp_path), scenario, most)

"""What an operator watches, in `stats` and in Prometheus."""

import gc
import pickle
from dataclasses import asdict, astuple
from unittest.mock import Mock

import pytest

import kvcuda as kv

from ..stores.dict_store import DictStore
from .helpers import SPEC, Engine, N, numbered, prompt
from .server import FULL, Server, window


def blocks(prefix):
    """Held, cached, free and evictions, by tier and group."""
    return {(each.tier, each.group): astuple(each)[2:] for each in prefix.stats.blocks}


@pytest.fixture
def recorder():
    return kv.Recorder(rank=3)


@pytest.fixture
def scrape(recorder):
    registry = pytest.importorskip("prometheus_client").CollectorRegistry()
    registry.register(recorder.collector())
    return lambda name, **labels: registry.get_sample_value(
        f"kvcuda_prefix_{name}", {"rank": "3", **labels}
    )


def test_blocks_evictions_and_refusals(s, tmp_path):
    with Engine(s, 6, host=4, disk=tmp_path, disk_blocks=5, policy="lru") as engine:
        assert blocks(engine.prefix) == {("device", 0): (0, 0, 6, 0), ("host", 0): (0, 0, 4, 0)}
        engine.serve(prompt("abc"))
        with engine.open(prompt("a")):
            assert blocks(engine.prefix) == {("device", 0): (2, 2, 2, 0), ("host", 0): (0, 3, 1, 0)}
            with pytest.raises(kv.CacheFullError):
                engine.open(numbered(0, 4))
        engine.serve(prompt("wxyz"))
        assert blocks(engine.prefix) == {("device", 0): (0, 5, 1, 2), ("host", 0): (0, 4, 0, 3)}
    stats = engine.prefix.stats
    assert (stats.refusals, stats.disk_evictions, stats.disk_bytes) == (1, 2, 5 * SPEC.block_bytes)


def test_the_fields_are_all_counts_and_a_pickle_has_the_blocks_too(s):
    with Engine(s) as engine:
        engine.serve(prompt("a"))
    stats = engine.prefix.stats
    assert (vars(stats), set(map(type, vars(stats).values()))) == (asdict(stats), {int})
    copy = pickle.loads(pickle.dumps(stats))
    assert (vars(copy), copy.blocks) == (vars(stats), (kv.BlockStats("device", 0, 0, 1, 7, 0),))


def test_each_group_of_a_pool_and_a_batchs_refusals(s):
    specs = [FULL, window(N + 1, layers=2)]
    with Server(s, specs, pool=13 * FULL.block_bytes) as server:
        free = blocks(server.prefix)["device", 0][2]
        request = server.run(server.admit(prompt("abc")))
        assert list(blocks(server.prefix).values()) == [(4, 0, free - 8, 0)] * 2
        assert server.batch.fit([request.seq], [3 * N], [20 * N]) == 0
        with pytest.raises(kv.CacheFullError):
            server.batch.commit([request.seq], [3 * N], [20 * N])
        server.publish(request)
        request.seq.close()
        assert list(blocks(server.prefix).values()) == [(0, 3, free - 4, 0), (0, 1, free - 4, 0)]
        assert server.prefix.stats.refusals == 1


def test_prometheus_has_them_all(s, tmp_path, recorder, scrape):
    store = DictStore()
    with Engine(s, shared=store) as other:
        other.serve(prompt("ab"))
    store.faults["save"] = Mock(side_effect=OSError)
    options = {"disk": tmp_path, "disk_blocks": 3, "shared": store, "recorder": recorder}
    with Engine(s, 4, host=8, **options) as engine:
        engine.load(prompt("ab"))
        with pytest.warns(RuntimeWarning):
            engine.serve(prompt("xy"))
        with pytest.raises(kv.CacheFullError):
            engine.open(numbered(0, 9))
        states = "held", "cached", "free"
        for tier, counts in ("device", [0, 3, 1]), ("host", [0, 4, 4]):
            assert [scrape("blocks", tier=tier, group="0", state=each) for each in states] == counts
        assert scrape("evictions_total", tier="device", group="0") == 1
        assert scrape("evictions_total", tier="disk", group="all") == 1
        assert [scrape("dropped_writes", tier=tier) for tier in ("disk", "shared")] == [0, 2]
        assert (scrape("refusals_total"), scrape("shared_errors_total")) == (1, 1)
        assert scrape("disk_bytes") == 3 * SPEC.block_bytes
        assert scrape("tokens_total", tier="shared") == 2 * N


def test_a_recorder_adds_up_its_caches_and_keeps_none_alive(s, recorder, scrape):
    engines = [Engine(s, size, recorder=recorder) for size in (1, 2, 4)]
    for i in range(3):
        with pytest.raises(kv.CacheFullError):
            engines[i].open(numbered(0, 9))
    engines[0].prefix.close()
    engines[0].prefix.close()
    for free in 6, 2:
        assert scrape("blocks", tier="device", group="0", state="free") == free
        assert scrape("refusals_total") == 3
        engines.pop()
        gc.collect()


def test_stats_that_were_pickled_before_they_had_blocks_still_load():
    pickled = (
        b"ckvcuda.prefix._cache\nPrefixStats\n)\x81(dVdevice_tokens\nI1\nsVhost_tokens\nI2\ns"
        b"Vdisk_tokens\nI3\nsVmissed_tokens\nI4\nsVdropped_writes\nI5\nsb."
    )
    stats = pickle.loads(pickled)
    assert (stats, stats.blocks) == (kv.PrefixStats(1, 2, 3, 4, 5), ())

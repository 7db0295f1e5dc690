"""NVTX ranges and logging."""

import logging

import pytest

import kvcuda as kv
from kvcuda.core._warn import WarnOnce

from ..helpers import eventually, run_python, run_script

LEASE = """
    import sys, kvcuda as kv
    with kv.SlotCache(1, 16, lambda key, out: out.fill(1), device="cpu") as cache:
        for _ in range(3):  # The second may find the copy still queued.
            with cache.lease(["a"]) as lease:
                print(lease.arrays[0].numpy().sum())
    print("nvtx" in sys.modules)
"""

LOUD_NVTX = """
from contextlib import contextmanager

@contextmanager
def annotate(name, domain):
    print(f"<{domain}:{name}>")
    yield
    print(f"</{name}>")
"""


@pytest.fixture
def loud(tmp_path):
    """Options for a script whose ranges are printed."""
    (tmp_path / "nvtx.py").write_text(LOUD_NVTX)
    return {"env": {"KVCUDA_NVTX": "1"}, "path": tmp_path}


@pytest.mark.parametrize("setting", ["", "0"])
def test_when_off_a_span_is_one_shared_object(setting):
    script = LEASE + "    from kvcuda.metrics._trace import span; print(span('a') is span('b'))"
    assert run_script(script, env={"KVCUDA_NVTX": setting}).split()[-2:] == ["False", "True"]


def test_the_nvtx_package_takes_our_ranges():
    pytest.importorskip("nvtx")
    assert run_script(LEASE, env={"KVCUDA_NVTX": "1"}).split() == ["16", "16", "16", "True"]


def test_a_load_has_ranges_and_a_lease_of_a_loaded_key_has_none(loud):
    ranges = ["<kvcuda:slots.wait>", "<kvcuda:slots.load>", "</slots.load>", "</slots.wait>"]
    lines = run_script(LEASE, **loud).splitlines()
    assert (lines[:4], lines[-3:]) == (ranges, ["16", "16", "True"])


def test_a_transfer_has_a_range(loud):
    script = """
        import kvcuda as kv
        cache = kv.PagedCache(kv.CacheSpec(1, 1, 8, 4, "float32"), 1, device="cpu")
        mover = kv.Mover(cache, kv.HostCache(cache.spec, 1, device="cpu"))
        mover.offload([0], [0])
        mover.retrieve([0], [0]).wait()
    """
    ranges = ["<kvcuda:offload>", "</offload>", "<kvcuda:retrieve>", "</retrieve>"]
    assert run_script(script, **loud).splitlines() == ranges


@pytest.mark.parametrize(
    ("setting", "message"), [("1", "pip install nvtx"), ("yes", "is 'yes', but must be 0 or 1")]
)
def test_a_setting_that_cannot_work_fails_at_import(setting, message):
    script = "import sys; sys.modules['nvtx'] = None; import kvcuda"
    error = run_python("-c", script, env={"KVCUDA_NVTX": setting}).stderr.splitlines()[-1]
    assert "KVCUDA_NVTX" in error
    assert message in error


def test_logging_is_silent_until_it_is_set_up():
    script = "import logging, kvcuda; {}; logging.getLogger('kvcuda.x').error('e'); kvcuda.Device()"
    assert run_python("-c", script.format("pass")).stderr == ""
    logged = run_python("-c", script.format("logging.basicConfig(level='INFO')")).stderr
    assert "INFO:kvcuda.core:opened Device(" in logged


def test_a_lasting_trouble_is_warned_of_once_and_logged_ever_more_rarely(caplog):
    warn = WarnOnce()
    with pytest.warns(RuntimeWarning, match="100% full") as warned:
        list(map(warn, ["100% full"] * 150))
    assert len(warned) == 1
    assert caplog.messages == [f"100% full ({count} so far)" for count in (1, 10, 100)]


def test_slots_log_their_size_and_a_failed_prefetch(host, caplog):
    caplog.set_level(logging.INFO, "kvcuda.slots")
    with kv.SlotCache(2, 16, lambda key, out: {}[key], device=host) as cache:
        cache.grow(3)
        cache.shrink(1)
        cache.prefetch(["gone"])
        eventually(lambda: cache.stats.prefetches)
    assert caplog.messages == [
        'made SlotCache(2, 16, device=Device("cpu")) with 0 host slots',
        "grew the device tier by 3 slots",
        "shrank the device tier by 1 slots",
        "skipped the prefetch of 'gone': KeyError('gone')",
    ]


def test_a_step_logs_nothing(dev, s, caplog):
    cache = kv.PagedCache(kv.CacheSpec(1, 1, 8, 4, "float32"), 2, device=dev)
    table, k = kv.BlockTable(1, 1, 4, device=dev), kv.zeros((1, 1, 8), "float32", device=dev)
    with kv.SlotCache(1, 16, lambda key, out: out.fill(0), device=dev) as experts:
        caplog.set_level(logging.DEBUG, "kvcuda")
        table.append(0, [1])
        slots = table.commit([0], [0], [1], stream=s).slot_mapping
        cache.store(0, k, k, slots, stream=s)
        cache.gather(0, slots, stream=s)
        for _ in range(2):
            with experts.lease(["a"], stream=s):
                s.synchronize()
        assert caplog.messages == []

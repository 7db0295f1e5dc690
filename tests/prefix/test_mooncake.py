"""The shared tier on a real Mooncake Store, whose processes are killed, frozen and restarted."""

import signal
import sys

import pytest

import kvcuda as kv
from benchmarks.mooncake_cluster import master_path
from kvcuda.cli._mooncake import check_mooncake
from kvcuda.stores._mooncake import bindings

from ..helpers import ROOT, run_python
from ..marks import long

needs_mooncake = pytest.mark.skipif(not master_path(), reason="needs the mooncake extra")

# Mooncake listens on every interface, so a scene gets a namespace that has only loopback.
SCENE = """
import fcntl, socket, struct
with socket.socket() as any_socket:
    fcntl.ioctl(any_socket, 0x8914, struct.pack("16sH22x", b"lo", 1))  # SIOCSIFFLAGS, IFF_UP.
import kvcuda as kv
from tests.prefix import mooncake_scenes
mooncake_scenes.{name}(kv.Device({device!r}).stream(), *{args!r})
"""
ISOLATED = "import os, sys; os.execvp('unshare', ['unshare', '-rn', sys.executable, *sys.argv[1:]])"


@pytest.fixture(scope="module")
def namespaces():
    if not master_path():
        pytest.skip("needs the mooncake extra")
    if (trial := run_python("-c", ISOLATED, "-V")).returncode:
        pytest.skip(f"needs a network namespace: {trial.stderr.strip()[-200:]}")


@pytest.fixture
def play(dev, namespaces):
    def play(name, *args):
        device = "cpu" if dev.ordinal is None else dev.ordinal
        scene = SCENE.format(name=name, device=device, args=args)
        result = run_python("-c", ISOLATED, "-P", "-c", scene, path=ROOT)
        assert result.returncode == 0, result.stderr[-4000:]

    return play


@pytest.mark.parametrize(
    "name",
    [
        "replicas_share_groups_and_packed_blocks",
        "the_three_methods",
        "a_damaged_value_is_replaced",
        "a_replica_starts_before_the_master",
        "signals_stay_the_applications",
        "an_exit_without_close",
        "an_exit_while_a_load_is_stuck",
        long("the_benchmark_runs"),
    ],
)
def test_scene(play, name):
    play(name)


@pytest.mark.parametrize(
    ("victims", "number"),
    [
        ("master lender", signal.SIGKILL),
        ("master", signal.SIGKILL),
        ("lender", signal.SIGKILL),
        ("master", signal.SIGSTOP),
        ("lender", signal.SIGSTOP),
    ],
)
def test_a_fault_in_mid_load_costs_a_miss_and_the_store_is_used_again(play, victims, number):
    play("a_fault_in_mid_load", victims, int(number))


def test_generate_reuses_another_processs_prompt(play, tiny):
    play("generate_reuses_another_processs_prompt", str(tiny))


@pytest.mark.parametrize(
    ("master", "options", "error", "message"),
    [
        (50051, {}, TypeError, "master must be a string"),
        *(
            (master, {}, ValueError, 'must be "host:port"')
            for master in ("", "127.0.0.1", "127.0.0.1:0", "127.0.0.1:65536", "etcd://127.0.0.1:1")
        ),
        ("127.0.0.1:1", {"protocol": "udp"}, ValueError, "protocol is 'udp'"),
        ("127.0.0.1:1", {"lend_bytes": -1}, ValueError, "lend_bytes"),
    ],
)
def test_bad_arguments(master, options, error, message):
    with pytest.raises(error, match=message):
        kv.MooncakeStore(master, **options)


def test_without_the_extra_the_error_and_the_doctor_name_it(monkeypatch):
    bindings.cache_clear()
    monkeypatch.setitem(sys.modules, "mooncake", None)
    with pytest.raises(ImportError, match=r"pip install 'kvcuda\[mooncake\]'"):
        kv.MooncakeStore("127.0.0.1:1")
    found = check_mooncake()
    assert (found.status, "kvcuda[mooncake]" in found.remedy) == ("warning", True)


@needs_mooncake
def test_the_doctor_finds_the_extra():
    script = "from kvcuda.cli._mooncake import check_mooncake; print(*check_mooncake()[:3])"
    assert run_python("-c", script).stdout.startswith("mooncake ok mooncake-transfer-engine")

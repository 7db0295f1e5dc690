"""What `test_mooncake` runs, each in a process and a network namespace of its own."""

import gc
import json
import os
import re
import signal
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import pytest

import kvcuda as kv
from benchmarks import shared as benchmark
from benchmarks.mooncake_cluster import Cluster
from kvcuda.stores import _host

from ..helpers import ROOT, eventually, run_python
from ..stores.dict_store import DictStore
from .helpers import BF16, Engine, N, numbered, prompt
from .server import FULL, STATE, Server, window

MIB = 1 << 20


def replicas_share_groups_and_packed_blocks(s):
    options = {"specs": [FULL, window(6), STATE], "pool": 20_000}
    with Cluster(64 * MIB) as cluster, warnings.catch_warnings(action="error"):
        for packed, names, found in (False, "ab", 0), (True, "abcd", 2), (False, "abcde", 4):
            with (
                kv.MooncakeStore(cluster.address) as store,
                Server(s, shared=store, packed=packed, **options) as server,
            ):
                assert server.serve(prompt(names)) == found
            stats = server.prefix.stats
            assert (stats.shared_tokens, stats.shared_errors) == (found * N, 0)


def the_three_methods(s):
    values = [np.random.default_rng(i).integers(256, size=100, dtype="u1") for i in range(3000)]
    keys, room = [f"key {i}/é" for i in range(3000)], np.zeros((3001, 120), np.uint8)
    with Cluster(16 * MIB) as cluster, kv.MooncakeStore(cluster.address) as store:
        store._must_register = True  # As for RDMA.
        store.save(keys, [value[::-1].copy() for value in values])
        store.save(keys[:-1], values[:-1])  # It replaces those.
        assert store.contains([keys[0], "absent"]) == [True, False]
        assert store.load([*keys, "absent"], list(room)) == [100] * 3000 + [-1]
        assert (room[:-1, :100] == [*values[:-1], values[-1][::-1]]).all()
        assert store.load(keys[:1], [room[0, :99]]) == [-1]
        del values
        gc.collect()
        assert list(store._registered) == [room.ctypes.data]
        with pytest.raises(OSError, match="it is full"):
            store.save(["large"], [np.zeros(17 * MIB, np.uint8)])
        for bad in room[:, 0], room, room[0].view(np.int8), b"bytes", np.frombuffer(b"ro", "u1"):
            with pytest.raises((TypeError, ValueError), match="buffer 0"):
                store.load(keys[:1], [bad])
        if not os.fork():
            with pytest.raises(RuntimeError, match="after a fork"):
                store.contains(keys)
            os._exit(7)
        assert os.waitstatus_to_exitcode(os.wait()[1]) == 7
    with pytest.raises(ValueError, match="is closed"):
        store.contains(keys)


def a_damaged_value_is_replaced(s):
    with Cluster(16 * MIB) as cluster, kv.MooncakeStore(cluster.address) as store:
        with Engine(s, shared=store) as engine, engine.open(prompt("abc")) as request:
            key = request.publish().seq._chain.keys[1]
        store.save([f"kvcuda/1/{key.hex()}"], [np.ones(200, np.uint8)])
        with Engine(s, shared=store) as engine, pytest.warns(RuntimeWarning, match="damaged"):
            assert engine.serve(prompt("abc")) == 1
        with Engine(s, shared=store) as engine:
            assert engine.load(prompt("abc")) == 3


def a_fault_in_mid_load(s, victims, number):
    """The fifth batch's load finds the victims killed or frozen. Then they come back."""
    _host.MAX_BATCH_BLOCKS, tokens = 2, numbered(0, 30)
    with Cluster(16 * MIB, "--client_ttl=2") as cluster, kv.MooncakeStore(cluster.address) as store:
        options = {"blocks": 40, "spec": BF16, "shared": store, "shared_timeout": 1}
        with Engine(s, **options) as other:
            other.serve(tokens)
        real, calls = store.load, iter(range(1000))

        def load(keys, buffers):
            for victim in victims.split() if next(calls) == 4 else ():
                getattr(cluster, victim).send_signal(number)
                os.waitid(os.P_PID, getattr(cluster, victim).pid, os.WSTOPPED | os.WEXITED)
            return real(keys, buffers)

        store.load = load
        with Engine(s, **options) as engine, warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            began = time.monotonic()
            assert 2 <= engine.load(tokens) < 30
            assert time.monotonic() - began < 10
            engine.serve(prompt("xy"))
            if number == signal.SIGSTOP:
                getattr(cluster, victims).send_signal(signal.SIGCONT)
            for victim in victims.split() if number == signal.SIGKILL else ():
                getattr(cluster, f"start_{victim}")()

            def is_shared_again():
                engine.serve(tokens)
                with warnings.catch_warnings(action="ignore"), Engine(s, **options) as other:
                    return other.load(tokens) == 30

            eventually(is_shared_again, 60)
            assert engine.prefix.stats.shared_errors >= len(warned) == 1


def a_replica_starts_before_the_master(s):
    cluster = Cluster(16 * MIB)
    with kv.MooncakeStore(cluster.address) as store, Engine(s, shared=store) as engine:
        with pytest.warns(RuntimeWarning, match="no Mooncake master at 127.0.0.1"):
            assert engine.serve(prompt("ab")) == 0
        with cluster:
            engine.serve(prompt("ab"))
            engine.empty_device()
            assert (engine.load(prompt("ab")), engine.prefix.stats.shared_tokens) == (2, 2 * N)


def signals_stay_the_applications(s):
    def handled():
        return re.findall(r"Sig(?:Blk|Ign|Cgt).*", Path("/proc/self/status").read_text())

    with Cluster(16 * MIB) as cluster, Engine(s, shared=DictStore()) as engine:
        engine.serve(prompt("a"))  # The C library takes a signal when the first thread starts.
        before = handled()
        with kv.MooncakeStore(cluster.address, lend_bytes=16 * MIB) as store:
            assert (store.contains(["key"]), handled()) == ([False], before)
    assert "torch" not in sys.modules


def an_exit_without_close(s):
    with Cluster(16 * MIB) as cluster:
        script = f"""if True:
            from tests.prefix.helpers import *
            engine = Engine(kv.Device("cpu").stream(), shared=kv.MooncakeStore({cluster.address!r}))
            engine.open(prompt("abc")).publish()
        """
        result = run_python("-c", script, path=ROOT)
        assert result.returncode == 0, result.stderr
        with kv.MooncakeStore(cluster.address) as store, Engine(s, shared=store) as engine:
            assert engine.load(prompt("abc")) == 3


def an_exit_while_a_load_is_stuck(s):
    with Cluster(16 * MIB) as cluster:
        script = f"""if True:
            import os, signal
            from tests.prefix.helpers import *
            store = kv.MooncakeStore({cluster.address!r})
            with Engine(kv.Device("cpu").stream(), shared=store, shared_timeout=1) as engine:
                engine.serve(prompt("ab"))
                engine.empty_device()
                os.kill({cluster.lender.pid}, signal.SIGSTOP)
                print(engine.load(prompt("ab")))
        """
        result = run_python("-c", script, path=ROOT, env={"MC_TCP_STATUS_TIMEOUT_SEC": "3"})
        assert (result.returncode, result.stdout) == (0, "0\n"), result.stderr


def generate_reuses_another_processs_prompt(s, model):
    with Cluster(64 * MIB) as cluster:
        flags = f"--model={model}", f"--shared={cluster.address}", f"--prompt={'paged' * 8}"
        flags += "--json", "--ranks=2", f"--device={'cpu' if s.device.ordinal is None else 0}"
        examples, answers = ROOT / "examples", []
        for _ in range(2):
            result = run_python(examples / "generate.py", *flags, path=examples)
            assert (result.returncode, "Warning" in result.stderr) == (0, False), result.stderr
            answers.append(json.loads(result.stdout))
    assert [answer.pop("cached_tokens") for answer in answers] == [0, 32]
    assert answers[0] == answers[1]


def the_benchmark_runs(s):
    figures, raw = benchmark.time_loads(s.device, 16 * MIB, turns=1)
    client, ours = (seconds[1] for seconds in raw["seconds"].values())
    assert figures == {"of_client": client / ours}

import csv
import threading
import time

import pytest
from prometheus_client import CollectorRegistry

import kvcuda as kv
from kvcuda.core._stream import peek_done
from kvcuda.metrics import _csv
from kvcuda.offload._link import TransferQueue
from kvcuda.testing import hold

from ..helpers import SPEC, run_script
from ..offload.helpers import mover_for

FIRST_HEADER = "RequestID,Delay(ms),Duration(ms),Bandwidth(Gbps),Peer,Bytes,Status"
HEADER = [*FIRST_HEADER.split(","), "LinkBytes"]


def read(path):
    with path.open(newline="") as file:
        header, *rows = csv.reader(file)
    assert header == HEADER
    return rows


@pytest.fixture
def cache(dev):
    return kv.PagedCache(SPEC, 4, device=dev)


def test_the_units(tmp_path):
    record = kv.TransferRecord(7, "offload", "host", 100_000_000, "ok", 50, 10, 77)
    assert record.bandwidth_gbps == 80
    _csv.append(tmp_path / "out.csv", [record, kv.TransferRecord(None, "", "host", 0, "ok", 0, 0)])
    assert read(tmp_path / "out.csv") == [
        ["7", "50.000", "10.000", "80.000", "host", "100000000", "ok", "77"],
        ["", "0.000", "0.000", "0.000", "host", "0", "ok", ""],
    ]


def test_a_file_without_link_bytes_goes_on_without(tmp_path):
    path = tmp_path / "out.csv"
    path.write_text(f"\ufeff{FIRST_HEADER}\n")
    _csv.append(path, [kv.TransferRecord(7, "offload", "host", 8, "ok", 1, 1, 6)])
    assert path.read_text().splitlines()[1:] == ["7,1.000,1.000,0.000,host,8,ok"]


@pytest.mark.parametrize("rows", [[], [["6", "", "", "", "host", "8", "failed", ""]]])
def test_a_file_that_was_saved_without_a_last_newline_gets_one(tmp_path, rows):
    path = tmp_path / "out.csv"
    path.write_text("\n".join(",".join(row) for row in [HEADER, *rows]))
    _csv.append(path, [kv.TransferRecord(7, "offload", "host", 8, "failed")])
    assert read(path) == [*rows, ["7", "", "", "", "host", "8", "failed", ""]]


@pytest.mark.parametrize("clock", [None, time.monotonic, time.time])
def test_time_in_the_queue_is_delay_and_not_duration(cache, s, clock):
    mover = mover_for(cache)
    mover.offload([0], [0], stream=s).wait()
    with hold(s):
        transfer = mover.offload(
            [0, 1], [0, 1], stream=s, request_id="r", since=clock and clock() - 2
        )
        time.sleep(0.2)
        assert (transfer.record.status, transfer.record.delay_ms) == ("pending", None)
    transfer.wait()
    record = transfer.record
    assert 190 < record.delay_ms - (2000 if clock else 0) < 1900
    assert 0 < record.duration_ms < 100
    assert (record.request_id, record.peer, record.status) == ("r", "host", "ok")
    assert record.nbytes == 2 * SPEC.block_bytes
    assert record.bandwidth_gbps == pytest.approx(record.nbytes * 8e-6 / record.duration_ms)


def test_no_bytes_is_no_bandwidth(cache):
    transfer = mover_for(cache).retrieve([], [], layerwise=True)
    transfer.wait()
    assert (transfer.record.bandwidth_gbps, transfer.record.status) == (0, "ok")


def test_a_failure_is_marked_and_the_mover_goes_on(cache, tmp_path, monkeypatch):
    recorder = kv.Recorder(tmp_path)
    mover = mover_for(cache, recorder=recorder)
    with monkeypatch.context() as patch:
        patch.setattr(TransferQueue, "_move", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            mover.offload([0], [0], request_id=1)
    mover.offload([0], [0], request_id=2).wait()
    recorder.flush()
    failed, fine = read(tmp_path / "rank_0_offload.csv")
    assert failed == ["1", "", "", "", "host", str(SPEC.block_bytes), "failed", ""]
    assert fine[-2:] == ["ok", str(SPEC.block_bytes)]


def test_threads_and_ranks_share_a_folder(cache, tmp_path):
    recorders = [kv.Recorder(tmp_path / "new", rank=rank) for rank in (0, 1, 1)]
    host = kv.HostCache(SPEC, 4, device=cache.device)

    def work(i):
        mover = kv.Mover(cache, host, recorder=recorders[i % 3])
        for n in range(30):
            mover.retrieve([0], [i % 4], request_id=f"t{i}-{n}").wait()
        recorders[i % 3].flush()

    threads = [threading.Thread(target=work, args=[i]) for i in range(6)]
    for action in "start", "join":
        for thread in threads:
            getattr(thread, action)()
    for rank, writers in (0, [0, 3]), (1, [1, 2, 4, 5]):
        found = [row[0] for row in read(tmp_path / "new" / f"rank_{rank}_retrieve.csv")]
        assert sorted(found) == sorted(f"t{i}-{n}" for i in writers for n in range(30))


@pytest.mark.parametrize("name", ["KVCUDA_MEASURE_DIR", "TRTLLM_KVCACHE_TIME_OUTPUT_PATH"])
def test_records_are_written_by_exit(dev, tmp_path, name):
    script = f"""
        import kvcuda as kv
        dev, spec = kv.{dev!r}, kv.CacheSpec(1, 1, 8, 1, "float16")
        host = kv.HostCache(spec, 1, device=dev)
        kv.Mover(kv.PagedCache(spec, 1, device=dev), host, rank=3).offload([0], [0], request_id=5)
    """
    run_script(script, env={name: str(tmp_path)})
    ((request, *_, size, status, _),) = read(tmp_path / "rank_3_offload.csv")
    assert (request, size, status) == ("5", "32", "ok")


@pytest.mark.parametrize(
    "text",
    [
        "=1+1",
        "+x",
        "-x",
        "@x",
        "\t=x",
        "007",
        "1e5",
        "1/2",
        "'x",
        "9" * 19,
        "SEPT2",
        "1 PM",
        "#N/A",
    ],
)
def test_a_request_id_stays_text(text):
    assert _csv.as_text(text) == "'" + text


@pytest.mark.parametrize("text", ["req-1", "42", "550e8400-e29b-41d4", 'a,"b"\r\nc', "é"])
def test_other_request_ids_are_kept(tmp_path, text):
    _csv.append(tmp_path / "out.csv", [kv.TransferRecord(text, "offload", "host", 1)])
    assert read(tmp_path / "out.csv")[0][0] == text


def test_a_folder_that_cannot_be_written_is_an_error_up_front(cache, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    for folder in tmp_path / "file" / "below", "/proc":
        monkeypatch.setenv("KVCUDA_MEASURE_DIR", str(folder))
        with pytest.raises(OSError, match=f"cannot write transfer records to {folder}"):
            mover_for(cache)


def test_a_disk_that_fills_up_costs_one_warning_and_no_partial_row(tmp_path):
    script = f"""
        import resource, warnings, kvcuda as kv
        spec, recorder = kv.CacheSpec(1, 1, 8, 1, "float16"), kv.Recorder({str(tmp_path)!r})
        cache, host = kv.PagedCache(spec, 1, device="cpu"), kv.HostCache(spec, 1, device="cpu")
        resource.setrlimit(resource.RLIMIT_FSIZE, (200, 200))
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always")
            for i in range(10):
                kv.Mover(cache, host, recorder=recorder).offload([0], [0], request_id=i).wait()
                recorder.flush()
        print(len(seen), "dropping transfer records" in str(seen[0].message))
    """
    assert run_script(script) == "1 True"
    found = read(tmp_path / "rank_0_offload.csv")
    assert 0 < len(found) < 10
    assert all(row[6] == "ok" for row in found)


def test_a_file_with_other_columns_is_left_alone(tmp_path):
    (path := tmp_path / "out.csv").write_text(",".join(HEADER[:4]))
    with pytest.raises(OSError, match="other columns"):
        _csv.append(path, [])
    assert path.read_text() == ",".join(HEADER[:4])


def test_a_recorder_does_not_hide_a_missing_wait(host):
    transfer = mover_for(kv.PagedCache(SPEC, 1, device=host), recorder=kv.Recorder()).offload(
        [0], [0]
    )
    time.sleep(0.3)
    assert not peek_done(transfer.event)
    transfer.wait()


def test_forks_and_threads_that_outlive_main_write_each_row_once(tmp_path):
    script = f"""
        import os, threading, time, kvcuda as kv
        spec, recorder = kv.CacheSpec(1, 1, 8, 1, "float16"), kv.Recorder({str(tmp_path)!r})
        cache, host = kv.PagedCache(spec, 1, device="cpu"), kv.HostCache(spec, 1, device="cpu")
        mover = kv.Mover(cache, host, recorder=recorder)
        mover.offload([0], [0], request_id="parent")
        if os.fork() == 0:
            recorder.flush()
            os._exit(0)
        os.wait()
        recorder.flush()
        def late():
            time.sleep(0.4)
            from kvcuda.core._stream import peek_done
            print(peek_done(mover.offload([0], [0], request_id="late").event))
        threading.Thread(target=late).start()
    """
    assert run_script(script) == "False"
    assert [row[0] for row in read(tmp_path / "rank_0_offload.csv")] == ["parent", "late"]


def test_prometheus_and_a_thread_that_ends(cache):
    recorder, registry = kv.Recorder(rank=2), CollectorRegistry()
    registry.register(recorder.collector())
    transfer = mover_for(cache, recorder=recorder).offload([0, 1], [0, 1])
    transfer.wait()
    labels = {"rank": "2", "direction": "offload", "peer": "host"}
    value = registry.get_sample_value
    assert value("kvcuda_transfer_bytes_total", labels | {"status": "ok"}) == transfer.record.nbytes
    assert value("kvcuda_transfer_bandwidth_gbps_sum", labels) == transfer.record.bandwidth_gbps
    seconds = value("kvcuda_transfer_duration_seconds_sum", labels)
    assert seconds == pytest.approx(transfer.record.duration_ms / 1e3)
    for thread in threading.enumerate():
        if thread.name == "kvcuda-recorder":
            thread.join(5)
            assert not thread.is_alive()

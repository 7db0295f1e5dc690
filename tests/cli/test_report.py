import csv
import io
import json
import sys

import numpy as np
import pytest

import kvcuda as kv
from kvcuda.cli import _records, _report, _summary
from kvcuda.cli._main import main
from kvcuda.metrics._csv import as_text

from ..helpers import SPEC, run_python

OURS = """\
RequestID,Delay(ms),Duration(ms),Bandwidth(Gbps),Peer,Bytes,Status,LinkBytes
req-7,50.000,10.000,80.000,decode,100000000,ok,70000000
'007,1250.000,4.000,200.000,decode,100000000,ok,80000000
12,,,,decode,4096,timed out,0
café,0.500,2.500,320.000,'10.0.0.2,100000000,ok,100000000
"""
THEIRS = """\
RequestID,Delay(ms),Duration(ms),Bandwidth(Gbps),Delay(ms),Duration(ms),Bandwidth(Gbps)
1,0.5,2,100,1.5,4,50
2,2.5,1,200,-2.5e-01,0,inf
"""
HEADER = "RequestID,Delay(ms),Duration(ms),Bandwidth(Gbps)\n"


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "records").mkdir()
    return tmp_path / "records"


@pytest.fixture
def printed(folder, capsys):
    def run(content, *flags, name="rank_0_send.csv"):
        if content is not None:
            (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        main(["report", str(folder), *map(str, flags)])
        return capsys.readouterr()

    return run


@pytest.fixture
def report(printed):
    return lambda *args, **options: json.loads(printed(*args, "--json", **options).out)


@pytest.fixture
def refusal(printed):
    def run(*args, **options):
        with pytest.raises(SystemExit, match=r"^kvcuda report: error: ") as raised:
            printed(*args, **options)
        return raised.value.code

    return run


def column(entries, name):
    return [entry[name] for entry in entries]


def resaved(text, cell=lambda text: text, **dialect):
    out = io.StringIO()
    csv.writer(out, **dialect).writerows(map(cell, row) for row in csv.reader(io.StringIO(text)))
    return out.getvalue()


def number(style):
    def rewrite(cell):
        try:
            return style(float(cell)) if "." in cell else cell
        except ValueError:
            return cell

    return rewrite


def test_our_file(report):
    found = report(OURS)
    assert found["groups"][0] == {
        **{"instance": None, "rank": 0, "direction": "send", "peer": "decode"},
        "statuses": {"ok": 2, "timed out": 1},
        "delay_ms": pytest.approx({"p50": 650, "p90": 1130, "p99": 1238}),
        "bandwidth_gbps": pytest.approx({"p50": 140, "p10": 92, "p1": 81.2}),
        "link_share": 0.75,
    }
    assert column(found["groups"], "peer") == ["decode", "10.0.0.2"]
    assert column(found["slowest"], "request_id") == ["007", "req-7", "café"]
    assert column(found["slowest"], "total_ms") == [1254, 60, 3]


def test_the_table(printed):
    lines = [" ".join(line.split()) for line in printed(OURS, "--slowest", 1).out.splitlines()]
    assert lines[0] == "files: 1 transfers: 4"
    figures = "650.000 1130.000 1238.000 140.000 92.000 81.200"
    assert lines[3] == f"0 send decode 2 {figures} 75% 1 timed out"
    assert lines[-2].startswith("rank direction peer total")
    assert lines[-1] == "0 send decode 1254.000 1250.000 4.000 200.000 007"


def test_our_file_without_link_bytes(report):
    older = "".join(line.rpartition(",")[0] + "\n" for line in OURS.splitlines())
    expected = report(OURS)
    for group in expected["groups"]:
        group["link_share"] = None
    assert report(older) == expected
    assert report(older.replace("Status", "Status,LinkBytes")) == expected


def test_what_a_mover_records_is_read_back(dev, folder, report):
    ids = ["=1+1", "'x", " a", 'b,"c"\nd', "1e5", "2" * 19, "total", "RequestID"]
    recorder = kv.Recorder(folder, rank=3)
    with kv.HostCache(SPEC, 1, device=dev) as host:
        mover = kv.Mover(kv.PagedCache(SPEC, 1, device=dev), host, recorder=recorder)
        transfers = [mover.offload([0], [0], request_id=name) for name in ids]
        for transfer in transfers:
            transfer.wait()
    recorder.flush()
    found = report(None)
    (group,) = found["groups"]
    assert (group["rank"], group["direction"], group["peer"]) == (3, "offload", "host")
    delays = {entry["request_id"]: entry["delay_ms"] for entry in found["slowest"]}
    expected = {t.record.request_id: t.record.delay_ms for t in transfers}
    assert delays == pytest.approx(expected, abs=1e-3)


def test_tensorrt_llm_has_a_peer_for_each_three_columns(report):
    found = report(THEIRS + "3,1.5,1,300\n4,1.5,1,400,3,1,10,7,2,20\n")
    assert column(found["groups"], "peer") == ["#0", "#1", "#2"]
    assert column(found["groups"], "statuses") == [{"ok": 4}, {"ok": 3}, {"ok": 1}]
    assert [group["delay_ms"]["p50"] for group in found["groups"]] == [1.5, 1.5, 7]
    assert [group["bandwidth_gbps"]["p50"] for group in found["groups"]] == [250, 30, 20]
    slowest = [(entry["request_id"], entry["peer"]) for entry in found["slowest"]]
    assert slowest == [("4", "#2"), ("1", "#1"), ("2", "#0"), ("3", "#0")]


def test_tensorrt_llms_newer_header(report):
    stages = "RequestID,RequestInfo,Preparation,Preprocess,Transmissions,Postprocess"
    rows = [f"{row[0]},9,9,9,9,0.0{row[1:]}" for row in THEIRS.splitlines()[1:]]
    newer = "\n".join([stages + ",Delay,Duration,Bandwidth(Gbps)" * 2, *rows])
    assert report(newer) == report(THEIRS)


def test_tensorrt_llms_oldest_files_have_no_delay(report):
    found = report("RequestID,TimeDuration,Bandwidth\n5,2,80,3,40\n", name="rank_2.txt")
    assert [group["bandwidth_gbps"]["p50"] for group in found["groups"]] == [80, 40]
    assert found["groups"][0]["delay_ms"]["p50"] is None
    assert [(e["rank"], e["total_ms"], e["delay_ms"]) for e in found["slowest"]] == [(2, 3, None)]


SAVED = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: resaved(text, delimiter="\t").encode("utf-16"),
    "utf-16-be": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "cr": lambda text: text.replace("\n", "\r"),
    "empty lines": lambda text: "\n" + text.replace("\n", "\r\n\r\n,,,\r\n"),
    "case": lambda text: text.replace(",ok", ",OK").replace("RequestID,Delay", "REQUEST ID,delay "),
    "empty cells": lambda text: text.replace("\n", ",,\n"),
    "spaces": lambda text: text.replace(",", " , "),
    "quoted": lambda text: resaved(text, quoting=csv.QUOTE_ALL),
    "title": lambda text: "sep=;\nDelay, by RequestID\n" + resaved(text, delimiter=";"),
    "joined": lambda text: text + text.splitlines()[0],
    "total": lambda text: text + "Total,1,2,3\n",
    "index": lambda text: "".join(f"{i or ''},{row}\n" for i, row in enumerate(text.splitlines())),
    "numbered names": lambda text: text.replace("s),Delay(ms)", "s),Delay(ms).1"),
    "thousands": lambda text: resaved(text, number("{:,.2f}".format)),
    "short": lambda text: resaved(text, number("{:g}".format)).replace("100000000", "1E+08"),
    **{
        f"decimal commas and {delimiter!r}": lambda text, delimiter=delimiter: resaved(
            text, number(lambda x: f"{x:_.3f}".translate({46: ",", 95: "."})), delimiter=delimiter
        )
        for delimiter in ";\t,"
    },
}


@pytest.mark.parametrize("clean", [OURS, THEIRS], ids=["ours", "theirs"])
@pytest.mark.parametrize("way", SAVED)
def test_a_saved_file_reads_like_a_clean_one(report, clean, way):
    assert report(SAVED[way](clean)) == report(clean)


def test_bytes_that_are_not_unicode_are_shown_as_escapes(report):
    assert report(OURS.encode("cp1252"))["slowest"][2]["request_id"] == "caf\\xe9"


@pytest.mark.parametrize(
    ("row", "delay"),
    [
        ("1,1.234,10,80", 1.234),
        ("1;1,234;10;80", 1.234),
        ("1;1.234;10.000;80.000", 1.234),
        ("1\t1,234\t10,000\t80,000", 1.234),
        ("1\t1,234\t10\t80.5", 1234),
        ("1;1.234;10;80,5", 1234),
        ("1;1\u202f234,5;10;80", 1234.5),
    ],
)
def test_the_rest_of_a_file_settles_what_a_mark_means(report, row, delay):
    assert report(HEADER.replace(",", row[1]) + row)["slowest"][0]["delay_ms"] == delay


@pytest.mark.parametrize("row", ["1\t1,234\t10\t80", '1,"1,234",10,80'])
def test_an_unclear_mark_is_asked_for(report, refusal, row):
    text = HEADER.replace(",", row[1]) + row
    assert "1,234 could have a decimal mark or a thousands separator" in refusal(text)
    assert report(text, "--decimal", ",")["slowest"][0]["delay_ms"] == 1.234
    assert report(text, "--decimal", ".")["slowest"][0]["delay_ms"] == 1234


@pytest.mark.parametrize("row", ["a;3982;13273;316;host;524288", "a;3.982;13.273;1.463;h;2427300"])
def test_figures_whose_points_were_taken_for_thousands_are_refused(refusal, row):
    """The first is how LibreOffice, set to German, saves 3.982,13.273,0.316."""
    text = HEADER.replace(",", ";").strip() + f";Peer;Bytes\n{row}"
    assert "each is 1,000 times too large" in refusal(text, "--decimal", ",")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEADER + "\n1,n/a,2,3", "line 3: Delay is 'n/a', but must be a number"),
        (HEADER + "1,nan,2,3", "line 2: Delay is 'nan'"),
        (HEADER + '"a\nb",1,2,3\n1,2', "line 4: Duration is ''"),
        (HEADER + "1,1,-2,3", "Duration is -2, but cannot be negative"),
        (HEADER + "1,1e999,2,3", "the limit is 1e+20"),
        (HEADER + "1,0.5,2,1.234.567", "but the file's decimal mark is '.'"),
        (HEADER + "1,0,5,2,3", "line 2: it has 5 cells, but the header has 4"),
        (HEADER + "x" * 2**17 + ",1,2,3", "line 2: a line may have at most 131,072"),
        (OURS + "1,1,2,3,p,4,ok,4,1,2,3", "line 6: it has 11 cells"),
        (OURS + "1,1,2,3,p,4,fine,4", "Status is 'fine', but must be one of ok, failed"),
        (OURS.replace("Delay(ms)", "Delay(s)"), "line 1: the header has no column Delay(ms)"),
        (OURS.replace("Bytes,S", "Peer,S"), "2 columns named Peer"),
        (THEIRS.replace(",Bandwidth(Gbps)\n", "\n"), "must repeat Delay, Duration, Bandwidth"),
        ("1,2,3,4\n", "none of its first 100 lines is a header"),
        (b"PK\x03\x04\x00\xff\x9c", "is a header"),
        (HEADER, "has no transfers"),
        ("", "has no transfers"),
        (None, "has no rank_<r>_<direction>.csv files"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_a_bad_file_is_refused_with_its_cause(refusal, text, message):
    assert message in refusal(text)


@pytest.mark.parametrize(
    ("module", "limit", "value"),
    [(_records, "MAX_BYTES", 99), (_summary, "MAX_TRANSFERS", 3), (_summary, "MAX_GROUPS", 1)],
)
def test_limits(refusal, monkeypatch, module, limit, value):
    monkeypatch.setattr(module, limit, value)
    message = refusal(OURS)
    assert "limit" in message
    assert f" {value}" in message


def test_file_names(folder, printed):
    read = "rank_10_send.csv", "RANK_2_Recv.CSV", "rank_2_send.txt", "a1-b2_0_recv.csv"
    skipped = "rank_2_send (1).csv", "a1-b2_0_gen_transfer_summary.csv", "rank_3_send.xlsx"
    for name in *read, *skipped, "._rank_2_send.csv", "plot.png":
        (folder / name).write_text(HEADER + "1,2,3,4")
    (folder / "rank_4_send.csv").touch()
    out, err = printed(None, "--json")
    found = [(g["instance"], g["rank"], g["direction"]) for g in json.loads(out)["groups"]]
    assert found == [(None, 2, "recv"), (None, 2, "send"), (None, 10, "send"), ("a1-b2", 0, "recv")]
    assert len(err.splitlines()) == len(skipped)
    assert all(f"skipped {name}: " in err for name in skipped)


def test_a_copy_is_not_counted_twice(folder, refusal):
    (folder / "rank_0_send.txt").write_text(OURS)
    assert "rank_0_send.txt are of the same rank and direction" in refusal(OURS)


def test_one_file_of_any_name_in_an_ascii_locale(tmp_path):
    (tmp_path / "mine.csv").write_bytes(OURS.encode())
    command = "-m", "kvcuda", "report", tmp_path / "mine.csv"
    result = run_python(*command, env={"PYTHONIOENCODING": "ascii"})
    assert (result.returncode, result.stdout.split()[-1]) == (0, "caf\\xe9")


def test_a_reader_that_has_gone_ends_the_command_quietly(tmp_path):
    """The output is short, so it stays in Python's buffer until that is flushed."""
    (tmp_path / "mine.csv").write_bytes(OURS.encode())
    script = f"""if 1:
        import os
        from kvcuda.cli._main import main
        reader, writer = os.pipe()
        os.close(reader)
        os.dup2(writer, 1)
        main(["report", {str(tmp_path / "mine.csv")!r}])
    """
    result = run_python("-c", script, env={"PYTHONUNBUFFERED": ""})
    assert (result.returncode, result.stderr) == (141, "")


def test_the_slowest_are_those_of_a_full_sort(report):
    rng = np.random.default_rng(0)
    pairs = list(zip(rng.integers(300, size=2000), rng.permutation(2000), strict=True))
    worst = dict(sorted(pairs, key=lambda pair: pair[1]))
    expected = [str(name) for name in sorted(worst, key=worst.get, reverse=True)[:25]]
    text = HEADER + "".join(f"{name},{delay},1,1\n" for name, delay in pairs)
    assert column(report(text, "--slowest", 25)["slowest"], "request_id") == expected
    assert report(text, "--slowest", 0)["slowest"] == []


@pytest.mark.parametrize("name", ["", "1.23457E+18", "1.2345678901234568e+18"])
def test_requests_with_no_id_or_a_rounded_one_stay_apart(report, name):
    assert len(report(HEADER + f"{name},1,2,3\n" * 3)["slowest"]) == 3


def test_text_stays_text(printed, refusal, folder, tmp_path):
    matplotlib = pytest.importorskip("matplotlib")
    name = "$\\bad$<b>\x1b[2J\n\u202e"
    shown = "$\\bad$<b>\\x1b[2J\\n\\u202e"
    text = OURS + f'"{as_text(name)}",1,2,3,"{as_text(name)}",4,ok,4\n' + "9,,,,down,4,failed,0\n"
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        out = printed(text, "--plot", tmp_path / "plot.svg").out
    assert out.count(shown) == 3
    drawn = (tmp_path / "plot.svg").read_text()
    assert shown.replace("<b>", "&lt;b&gt;") in drawn
    assert all(words in drawn for words in ("decode", "down", "delay, in ms", "p99", "p10"))
    assert "\\x1b[2J_rank_0_send.csv" in refusal("?", name="\x1b[2J_rank_0_send.csv")


def test_a_plot_keeps_the_rows_with_the_longest_delays(printed, tmp_path, monkeypatch):
    matplotlib = pytest.importorskip("matplotlib")
    monkeypatch.setattr(_report, "MAX_PLOTTED", 1)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        printed(OURS, "--plot", tmp_path / "plot.svg")
    drawn = (tmp_path / "plot.svg").read_text()
    assert ("the 1 of 2" in drawn, "decode" in drawn, "10.0.0.2" in drawn) == (True, True, False)


def test_bad_options(refusal, tmp_path, monkeypatch):
    assert "--slowest is -1" in refusal(OURS, "--slowest", -1)
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert "pip install 'kvcuda[cli]'" in refusal(OURS, "--plot", tmp_path / "plot.png")

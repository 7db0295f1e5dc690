import bz2
import gzip
import io
import json
import lzma
import os
import sys
import tomllib
from importlib.metadata import EntryPoint

import numpy as np
import pytest

from kvcuda.cli import _replay, _trace
from kvcuda.cli._main import main
from kvcuda.cli._trace import read_trace
from kvcuda.prefix._replay import MAX_BLOCKS, POLICIES, Replay

from ..blocks.traffic import chats, continued
from ..helpers import ROOT, run_python

# The third request finds both its whole blocks, unless the second has pushed them out.
REQUESTS = [([0, 1, 2], 1100), ([3, 4, 5], 1100), ([0, 1, 6], 1200), ([7], 100)]
UNLABELLED = [(*request, None) for request in REQUESTS]
RATIO = 1024 / 3500


def text_of(requests):
    return "".join(
        json.dumps({"timestamp": 0, "input_length": length, "hash_ids": ids}) + "\n"
        for ids, length in requests
    )


@pytest.fixture
def trace(tmp_path):
    (tmp_path / "trace.jsonl").write_text(text_of(REQUESTS))
    return tmp_path / "trace.jsonl"


@pytest.fixture
def replay(trace, capsys):
    def run(*flags):
        main(["replay", str(trace), *map(str, flags)])
        return capsys.readouterr().out

    return run


@pytest.fixture
def refusal(replay, capsys, monkeypatch):
    """The message of a command that must fail before it replays anything."""

    def run(*flags):
        monkeypatch.setattr(_replay, "Replay", None)
        with pytest.raises(SystemExit, match=r"^kvcuda replay: error: ") as caught:
            replay("--blocks", 4, *flags)
        assert capsys.readouterr().out == ""
        return caught.value.code

    return run


def test_the_module_prints_json_and_nothing_else(trace):
    result = run_python("-m", "kvcuda", "replay", trace, "--blocks", 9, 2, "--policy=lru", "--json")
    assert (result.returncode, result.stderr) == (0, "")
    assert [json.loads(line) for line in result.stdout.splitlines()] == [
        {"blocks": 9, "policy": "lru", "token_hit_ratio": RATIO},
        {"blocks": 2, "policy": "lru", "token_hit_ratio": 0},
    ]


def test_the_module_fails_in_one_line(trace):
    trace.write_text(text_of(REQUESTS)[:-9])
    result = run_python("-m", "kvcuda", "replay", trace, "--blocks", 9)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert "trace.jsonl, line 4: not JSON" in result.stderr


def test_the_console_script_is_main():
    scripts = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]
    assert EntryPoint("kvcuda", scripts["kvcuda"], "console_scripts").load() is main


def test_the_table(replay):
    summary, _, row = replay("--blocks", 1000).splitlines()
    assert summary == f"requests: 4  input tokens: 3,500  policy: {POLICIES[0]}"
    assert row.split() == ["1,000", "512,000", f"{RATIO:.4f}"]


@pytest.mark.parametrize("policy", POLICIES)
def test_the_policy_and_block_size_reach_the_index(replay, trace, policy):
    chats = np.random.default_rng(0).zipf(1.2, 400).tolist()
    requests = [([0, *range(4 * chat, 4 * chat + 3)], 60) for chat in chats]
    trace.write_text(text_of(requests))
    index = Replay(20, policy, 16)
    expected = sum(index.request(*request) for request in requests) / (400 * 60)
    found = json.loads(replay("--blocks", 20, "--policy", policy, "--block-size", 16, "--json"))
    assert found["token_hit_ratio"] == expected > 0


@pytest.mark.parametrize("has_tqdm", [True, False])
def test_a_terminal_gets_a_bar_if_there_is_tqdm(replay, monkeypatch, has_tqdm):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    if not has_tqdm:
        monkeypatch.setitem(sys.modules, "tqdm", None)
    assert json.loads(replay("--blocks", 9, "--json"))["token_hit_ratio"] == RATIO
    assert ("0/4" in terminal.getvalue()) == has_tqdm


@pytest.mark.parametrize(("name", "mark"), [("hits.PNG", b"\x89PNG"), ("hits.svg", b"1,000")])
def test_the_plot(replay, tmp_path, name, mark):
    assert len(replay("--blocks", 1000, 2, "--json", "--plot", tmp_path / name).splitlines()) == 2
    assert mark in (tmp_path / name).read_bytes()


@pytest.mark.parametrize("name", ["nowhere/hits.png", "hits.doc", "hits", "folder.png"])
def test_a_bad_plot_path(refusal, tmp_path, name):
    (tmp_path / "folder.png").mkdir()
    assert name in refusal("--plot", tmp_path / name)
    assert sorted(os.listdir(tmp_path)) == ["folder.png", "trace.jsonl"]


def test_a_plot_without_matplotlib(refusal, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert "pip install 'kvcuda[cli]'" in refusal("--plot", tmp_path / "hits.png")


def test_a_missing_trace_leaves_plots_as_they_were(refusal, trace, tmp_path):
    trace.unlink()
    (tmp_path / "old.png").write_text("old")
    for name in "old.png", "new.png":
        assert "trace.jsonl" in refusal("--plot", tmp_path / name)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize(
    ("flag", "value"), [("--blocks", 0), ("--blocks", MAX_BLOCKS + 1), ("--block-size", 0)]
)
def test_sizes_out_of_range(refusal, flag, value):
    assert f"{flag} is {value}, but must be from 1 to" in refusal(flag, value)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", " \n\n\t\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_files_as_editors_save_them(trace, newline, encoding):
    trace.write_bytes(text_of(REQUESTS).strip().replace("\n", newline).encode(encoding))
    assert read_trace(trace, 512) == UNLABELLED


def test_whole_numbers_with_a_point(trace):
    trace.write_text('{"input_length": 6e2, "hash_ids": [7.0, 8.0]}')
    assert read_trace(trace, 512) == [([7, 8], 600, None)]


def test_an_id_is_the_same_block_only_after_the_same_prefix(replay, trace):
    trace.write_text(text_of([([-5, -5, 2**64], 12), ([2**64, -5], 9), ([-5, -5], 9), ([], 0)]))
    found = json.loads(replay("--blocks", 9, "--block-size", 4, "--json"))
    assert found["token_hit_ratio"] == 8 / 30


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"input_length": 5,', "not JSON Lines in UTF-8 (column 20"),
        (b"\x00\x8b\x08\xff", "not JSON Lines in UTF-8"),
        pytest.param(b"[" * 100_000, "its JSON is nested too deeply", id="deep"),
        (b"[1, 2]", "a line must be one JSON object"),
        (b'{"hash_ids": []}', "input_length is missing"),
        (b'{"input_length": 5}', "hash_ids is missing"),
        (b'{"input_length": -1, "hash_ids": []}', "input_length is -1"),
        (b'{"input_length": true, "hash_ids": [1]}', "input_length is True"),
        (b'{"input_length": NaN, "hash_ids": [1]}', "input_length is nan"),
        (b'{"input_length": 5, "hash_ids": "1"}', "hash_ids is '1'"),
        (b'{"input_length": 600, "hash_ids": [1, null]}', "hash_ids[1] is None"),
        (b'{"input_length": 5, "hash_ids": [1e18]}', "hash_ids[0] is 1e+18"),
        (b'{"input_length": 512, "hash_ids": [1, 2]}', "hash_ids has 2 ids"),
        (b'{"input_length": 1024, "hash_ids": [1]}', "hash_ids has 1 ids"),
    ],
)
def test_a_bad_line_is_named_by_number(refusal, trace, line, message):
    trace.write_bytes(trace.read_bytes() + b"\n" + line + b"\n")
    assert f"trace.jsonl, line 6: {message}" in refusal()


@pytest.mark.parametrize("text", ["", "\n", text_of([([], 0)])])
def test_a_trace_with_no_tokens(refusal, trace, text):
    trace.write_text(text)
    assert "has no requests with input tokens" in refusal()


@pytest.mark.parametrize(
    ("limit", "most", "message"),
    [
        ("MAX_BYTES", len(text_of(REQUESTS)), "bytes, but the limit is"),
        ("MAX_LINE", len(text_of(REQUESTS[:1])), "line 1: a line may have at most"),
        ("MAX_LINES", 4, "line 4: a trace may have at most 3 lines"),
        ("MAX_IDS", 10, "line 4: a trace may have at most 9 hash_ids"),
    ],
)
def test_limits(refusal, trace, monkeypatch, limit, most, message):
    monkeypatch.setattr(_trace, limit, most)
    assert read_trace(trace, 512) == UNLABELLED
    monkeypatch.setattr(_trace, limit, most - 1)
    assert message in refusal()


def write_labels(trace, labels, requests=None):
    lines = map(json.loads, text_of(requests or [([1], 512)] * len(labels)).splitlines())
    pairs = zip(lines, labels, strict=True)
    trace.write_text("".join(json.dumps({**line, "why": why}) + "\n" for line, why in pairs))


def test_a_label_is_any_scalar_and_may_be_missing(trace):
    write_labels(trace, ["tool", "", 3, 3.0, True, None])
    trace.write_text(trace.read_text() + text_of(REQUESTS[:1]))
    labels = [request.label for request in read_trace(trace, 512, "why")]
    assert labels == ["tool", "", "3", "3", "true", None, None]


def test_labels_reach_the_policy(replay, trace):
    requests = chats(3000)
    write_labels(trace, continued(requests), [(ids, len(ids) * 512 + 1) for ids in requests])
    plain = json.loads(replay("--blocks", 1000, "--json"))
    labelled = json.loads(replay("--blocks", 1000, "--json", "--label", "why"))
    assert labelled.keys() == plain.keys()
    assert labelled["token_hit_ratio"] > 1.1 * plain["token_hit_ratio"]


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([None, *range(17)], "line 18: why is '16', but a trace may have at most 16 different"),
        (["a", ["b"]], "line 2: why is ['b'], but a label must be a string"),
        ([None, None], "has a value for --label 'why'"),
    ],
)
def test_bad_labels(refusal, trace, labels, message):
    write_labels(trace, labels)
    assert message in refusal("--label", "why")


def test_memory_follows_the_trace_and_not_the_size(trace):
    script = f"""
import resource
from kvcuda.cli._main import main
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**29, used + 2**29))
main(["replay", {str(trace)!r}, "--json", "--blocks", "{MAX_BLOCKS}"])
"""
    result = run_python("-c", script)
    assert result.stderr == ""
    assert json.loads(result.stdout)["token_hit_ratio"] == RATIO


def test_a_gzipped_trace_is_read(trace):
    trace.write_bytes(gzip.compress(text_of(REQUESTS).encode("utf-8-sig")))
    assert read_trace(trace, 512) == UNLABELLED


@pytest.mark.parametrize(
    "damage",
    [lambda data: data[:-9], lambda data: data[:12] + b"\xff" * 99, lambda data: data + b"x"],
)
def test_a_damaged_gzip_file(refusal, trace, damage):
    trace.write_bytes(damage(gzip.compress(trace.read_bytes())))
    assert "trace.jsonl is a damaged gzip file" in refusal()


def test_the_limit_of_size_holds_for_what_is_unpacked(refusal, trace, monkeypatch):
    trace.write_bytes(gzip.compress(trace.read_bytes() * 100))
    monkeypatch.setattr(_trace, "MAX_BYTES", 1000)
    assert "a trace may have at most 1,000 characters" in refusal()


@pytest.mark.parametrize(
    ("pack", "name"),
    [(bz2.compress, "bzip2"), (lzma.compress, "xz"), (b"\x28\xb5\x2f\xfd".__add__, "zstd")],
)
def test_another_compression_is_named(refusal, trace, pack, name):
    trace.write_bytes(pack(trace.read_bytes()))
    assert f"trace.jsonl is compressed with {name}" in refusal()


def write_sessions(trace, turns):
    lines = ({"session_id": name, "hash_ids": ids, "input_length": n} for name, ids, n in turns)
    trace.write_text("".join(json.dumps(line) + "\n" for line in lines))


@pytest.mark.parametrize(
    "turns",
    [
        [("a", [1, 2], 1024), ("b", [3], 512), ("a", [4], 600), ("b", [5], 100)],
        [(7, [1], 300), (8, [2], 300), (7, [3], 40)],
    ],
)
def test_turns_that_list_only_their_new_tokens(refusal, trace, turns):
    write_sessions(trace, turns)
    assert "line 3: this turn does not begin with the one before it in its session" in refusal()


def test_sessions_of_whole_prompts_may_start_afresh_now_and_then(trace):
    turns = [("a", [0], 9), ("a", [1, 2], 600), ("a", [1, 3], 900), ("a", [4], 512)]
    write_sessions(trace, [*turns, (None, [5], 512), (None, [6], 512)])
    assert len(read_trace(trace, 512)) == 6

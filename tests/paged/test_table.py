"""A BlockTable's steps, against the NumPy reference."""

import threading
import time
import weakref

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

import kvcuda as kv
from kvcuda.testing import ReferenceTable, hold

from ..helpers import assert_cache, assert_same, cache_pair, put, rows


def arrays_of(step):
    by_token = step.slot_mapping, step.positions
    return [step.block_table, step.seq_lens, *by_token, *step.csr, step.query_starts]


def assert_arrays(found, expected):
    for ours, theirs in zip(found, arrays_of(expected), strict=True):
        assert_same(ours, theirs)


class Both:
    """Makes each call on a table and on its reference."""

    def __init__(self, dev, *sizes, pad=0):
        self.table = kv.BlockTable(*sizes, device=dev, pad=pad)
        self.model = ReferenceTable(*sizes, pad=pad)

    def __getattr__(self, name):
        return lambda *args: [getattr(each, name)(*args) for each in (self.table, self.model)]

    def commit(self, *batch, stream, **padding):
        step = self.table.commit(*batch, stream=stream, **padding)
        return step, self.model.commit(*batch, **padding)

    def verify(self, *batch, stream, **padding):
        step, expected = self.commit(*batch, stream=stream, **padding)
        assert_arrays(arrays_of(step), expected)
        return step


ROWS, WIDTH = 5, 40
any_row = st.integers(0, ROWS - 1)


class TableMachine(RuleBasedStateMachine):
    """Results are copied in stream order and compared at the end, so the host runs ahead."""

    def __init__(self, dev):
        super().__init__()
        self.dev, self.streams, self.snapshots = dev, [dev.stream(), dev.stream()], []
        self.last, self.unread = self.streams[0], None

    @initialize(size=st.sampled_from([1, 3, 16]), pad=st.sampled_from([0, -1, 7]))
    def create(self, size, pad):
        self.size, self.both = size, Both(self.dev, ROWS, WIDTH, size, pad=pad)
        self.whole = arrays_of(self.both.table.commit([], [], [], pad_rows=ROWS, pad_tokens=4000))

    def length(self, row):
        ours, theirs = self.both.blocks(row)
        assert ours == theirs
        return len(ours)

    @rule(row=any_row, blocks=st.lists(st.integers(0, 2**31 - 1), max_size=WIDTH))
    def append(self, row, blocks):
        if self.length(row) + len(blocks) <= WIDTH:
            self.both.append(row, blocks)
        else:
            with pytest.raises(ValueError, match="max_blocks"):
                self.both.table.append(row, blocks)

    @rule(row=any_row, data=st.data())
    def truncate(self, row, data):
        self.both.truncate(row, data.draw(st.integers(0, self.length(row))))

    @rule(row=any_row)
    def clear(self, row):
        self.both.clear(row)

    @rule(name=st.sampled_from(["move", "swap"]), a=any_row, b=any_row)
    def rearrange(self, name, a, b):
        getattr(self.both, name)(a, b)

    @rule(row=any_row, other=any_row)
    def overreach(self, row, other):
        with pytest.raises(ValueError, match=r"would reach|more than once"):
            self.both.table.commit([other, row], [0, self.length(row) * self.size], [0, 1])

    @rule(batch=st.lists(any_row, unique=True), data=st.data())
    def commit(self, batch, data):
        ends = [data.draw(st.integers(0, self.length(row) * self.size)) for row in batch]
        starts = [data.draw(st.integers(0, end)) for end in ends]
        counts = [end - start for start, end in zip(starts, ends, strict=True)]
        padding = {
            "pad_rows": data.draw(st.none() | st.integers(len(batch), ROWS)),
            "pad_tokens": data.draw(st.none() | st.integers(sum(counts), 4000)),
        }
        form = data.draw(st.sampled_from([list, np.int32, np.int64, np.uint16]))
        stream = data.draw(st.sampled_from(self.streams))
        stream.wait(self.last)  # For the copies of the last step.
        self.last = stream
        step, expected = self.both.commit(
            form(batch), form(starts), form(counts), stream=stream, **padding
        )
        self.snapshots.append(([a.copy(stream=stream) for a in arrays_of(step)], expected))

        # Beyond the step, the buffers hold only padding.
        padded = self.both.model.commit(batch, starts, counts, pad_rows=ROWS, pad_tokens=4000)
        copies = [array.copy(stream=stream) for array in self.whole]
        found = [*copies[:4], *padded.csr[:2], copies[6], padded.query_starts]
        self.snapshots.append((found, padded))
        self.unread = step, expected

    @rule()
    def read_csr_host(self):
        """`csr_host` is that of the last commit, whatever has happened to the rows since."""
        if self.unread:
            step, expected = self.unread
            for ours, theirs in zip(step.csr_host, expected.csr_host, strict=True):
                assert_same(ours, theirs)

    def teardown(self):
        for found, expected in self.snapshots:
            assert_arrays(found, expected)


def test_any_mix_of_changes(dev):
    run_state_machine_as_test(lambda: TableMachine(dev), settings=settings(stateful_step_count=30))


def test_any_mix_of_changes_by_explicit_copies(unmapped):
    run_state_machine_as_test(lambda: TableMachine(unmapped), settings=settings(max_examples=30))


def test_csr_host_needs_no_wait_and_is_read_before_the_next_commit(dev, s):
    table = kv.BlockTable(2, 4, 16, device=dev)
    table.append(1, [7, 2, 9])
    with hold(s):
        read = table.commit([1], [16], [2], pad_rows=2, stream=s)
        table.clear(1)
        table.append(1, [3])
        assert [array.tolist() for array in read.csr_host] == [[0, 2, 2], [7, 2], [2, 0]]
        unread, last = (table.commit([1], [0], [1], stream=s) for _ in range(2))
    assert (read.csr_host[1].tolist(), last.groups) == ([7, 2], (last,))
    with pytest.raises(RuntimeError, match="before the next commit"):
        _ = unread.csr_host


@pytest.mark.parametrize("mapped", [True, False])
def test_the_host_runs_ahead_without_overwriting_a_diff(dev, s, request, mapped):
    if not mapped:
        request.getfixturevalue("unmapped")
    both, snapshots = Both(dev, 4, 2000, 16), []
    with hold(s):
        for i in range(200):
            both.clear(i % 4)
            both.append(i % 4, range(i, i + 1 + i * 9))
            step, expected = both.commit([i % 4], [i], [3], stream=s)
            snapshots.append((step.block_table.copy(stream=s), expected.block_table))
    for found, expected in snapshots:
        assert_same(found, expected)


def test_commit_waits_past_its_bound(dev, s):
    both, done = Both(dev, 1, 300, 1), []

    def commit_all():
        for i in range(300):
            both.append(0, [i])
            done.append(both.commit([0], [i], [1], stream=s))

    worker = threading.Thread(target=commit_all)
    with hold(s):
        worker.start()
        while len(done) < 256 and worker.is_alive():
            time.sleep(0.01)
        time.sleep(0.1)
        assert len(done) == 256
    worker.join()
    assert_arrays(arrays_of(done[-1][0]), done[-1][1])


def test_a_commit_follows_the_last_one_on_another_stream(dev, s):
    both = Both(dev, 2, 8, 16)
    both.append(0, [4, 5, 6])
    other = dev.stream()
    with hold(s):
        both.commit([0], [0], [1], stream=s)
        both.append(0, [7])
        step, expected = both.commit([0], [1], [60], stream=other)
        copies = [array.copy(stream=other) for array in arrays_of(step)]
        time.sleep(0.02)
        assert not other.record().done()
    assert_arrays(copies, expected)


def test_old_tails_hold_the_pad_value(dev, s):
    both = Both(dev, 4, 64, 16, pad=-7)
    both.append(0, range(100, 154))
    both.append(1, range(200, 243))
    before = both.verify([0, 1], [0, 0], [5, 5], stream=s).block_table
    both.move(1, 0)
    both.verify([0], [5], [1], stream=s)
    assert before.numpy().tolist() == [[*range(200, 243)] + [-7] * 21, [-7] * 64]


def test_large_diffs_and_every_change_in_one_commit(dev, s):
    both = Both(dev, 3, 8192, 16)
    both.append(0, range(3000))
    addresses = [a.ptr for a in arrays_of(both.verify([0], [0], [40_000], stream=s))]
    both.truncate(0, 1500)
    both.append(0, range(10_000, 16_692))
    both.move(0, 2)
    both.append(0, range(20_000, 21_025))
    both.swap(0, 2)
    both.truncate(0, 8191)
    step = both.verify([2, 0, 1], [16_000, 23_990, 0], [400, 107_066, 0], stream=s)
    assert [a.ptr for a in arrays_of(step)] == addresses


def test_csr_counts_a_full_last_page_as_full(dev, s):
    table = kv.BlockTable(4, 4, 16, device=dev)
    table.append(0, [9, 8, 7])
    table.append(1, [5, 6])
    step = table.commit([0, 1], [31, 16], [1, 1], pad_rows=3, pad_tokens=3, stream=s)
    assert [a.numpy().tolist() for a in step.csr] == [[0, 2, 4, 4], [9, 8, 5, 6], [16, 1, 0]]
    assert step.slot_mapping.numpy().tolist() == [8 * 16 + 15, 6 * 16, -1]
    assert step.seq_lens.numpy().tolist() == [32, 17, 0]


def test_a_graph_for_32_tokens_replayed_after_a_commit_of_20(dev, s):
    cache, model = cache_pair(dev)
    table = kv.BlockTable(2, 4, 16, device=dev)
    table.append(0, [0, 1])
    table.append(1, [3, 2])
    k, v = rows(32)
    given = put(dev, k, v)
    step = table.commit([0], [0], [32], stream=s)
    with dev.capture(s) as graph:
        cache.store(0, *given, step.slot_mapping, stream=s)
    table.commit([1], [0], [20], pad_tokens=32, stream=s)
    graph.replay(stream=s)
    model.store(0, k, v, [*range(48, 64), *range(32, 36)])
    assert_cache(cache, model)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda t: t.append(0, [1, 2, 3]), ValueError, "row 0 has 2 blocks, and 3 more"),
        (lambda t: t.append(0, [1, -1]), ValueError, r"blocks\[1\] is -1"),
        (lambda t: t.append(0, [1, 2**31]), ValueError, r"blocks\[1\] is 2147483648"),
        (lambda t: t.append(0, range(2**40)), ValueError, "over the limit of 67,108,864"),
        (lambda t: t.append(0, np.array([1, -(2**63)])), ValueError, r"blocks\[1\] is -9"),
        (lambda t: t.append(0, 1), TypeError, "blocks must be a list"),
        (lambda t: t.append(2, [1]), ValueError, "row is 2"),
        (lambda t: t.truncate(0, 3), ValueError, "num_blocks is 3, but row 0 has 2"),
        (lambda t: t.move(0, -1), ValueError, "dst is -1"),
        (lambda t: t.commit([0], [32], [1]), ValueError, "row 0 would reach 33 tokens"),
        (lambda t: t.commit([0, 1], [0, 0], [1, 1]), ValueError, "row 1 would reach 1 tokens"),
        (lambda t: t.commit([0, 0], [0, 1], [1, 1]), ValueError, "rows has 0 more than once"),
        (lambda t: t.commit([0], [0], [1, 1]), ValueError, "equally long, not 1, 1 and 2"),
        (lambda t: t.commit([0], [-1], [1]), ValueError, r"starts\[0\] is -1"),
        (lambda t: t.commit([0], [0], [21]), ValueError, "over max_tokens=20"),
        (lambda t: t.commit([0], [0], [5], pad_tokens=4), ValueError, "pad_tokens is 4"),
        (lambda t: t.commit([0], [0], [5], pad_rows=3), ValueError, "pad_rows is 3"),
        (lambda t: t.commit([0], [0], [5], stream="s"), TypeError, "stream must be"),
    ],
)
def test_bad_input_raises_and_changes_nothing(dev, s, call, error, message):
    table, model = kv.BlockTable(2, 4, 16, device=dev, max_tokens=20), ReferenceTable(2, 4, 16)
    for each in table, model:
        each.append(0, [8, 9])
    with pytest.raises(error, match=message):
        call(table)
    batch = [0, 1], [10, 0], [20, 0]
    assert_arrays(arrays_of(table.commit(*batch, stream=s)), model.commit(*batch))


def test_a_destructor_cannot_deadlock_a_commit(dev, s):
    table, errors = kv.BlockTable(1, 1, 1, device=dev), []

    def commit_again():
        try:
            table.commit([], [], [], stream=s)
        except RuntimeError as error:
            errors.append(str(error))

    operand = put(dev, [1])
    dev.synchronize()
    weakref.finalize(operand, commit_again)
    operand.copy(stream=s)
    del operand
    for _ in range(20):
        dev._backend.synchronize()
        table.commit([], [], [], stream=s)
    assert errors == ["a destructor called commit() during a commit of the same table"]


def test_a_table_too_large_is_refused_at_once(dev):
    with pytest.raises(ValueError, match="max_blocks is 1048576"):
        kv.BlockTable(2**20, 2**20, 16, device=dev)


def test_rows_may_change_while_another_thread_commits(dev, s):
    table, stop = kv.BlockTable(1, 50_000, 1, device=dev), threading.Event()

    def commit_until_stopped():
        while not stop.is_set():
            table.commit([0], [0], [0], stream=s)
            time.sleep(0.0005)

    worker = threading.Thread(target=commit_until_stopped)
    worker.start()
    for start in range(0, 50_000, 2000):
        table.append(0, range(start, start + 2000))
        time.sleep(0.001)
    stop.set()
    worker.join()
    assert_same(table.commit([0], [0], [0], stream=s).block_table[0], np.arange(50_000, dtype="i4"))

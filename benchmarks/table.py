"""A block table's decode step against vLLM's: 16 appends, then the table and slots of 256 rows."""

import numpy as np
import torch
from vllm.v1.worker.gpu.block_table import BlockTables

import kvcuda as kv

from .timing import Call, Result, require_equal, shared_stream, time_host

ROWS, WIDTH, BLOCK_SIZE = 256, 8192, 16
BURST, ROUNDS = 64, 41
STEPS = BURST * (ROUNDS + 1)


class Schedule:
    """Sequences of 1,000 to 8,000 tokens that each gain one a step, out of phase with each other."""

    def __init__(self) -> None:
        rng = np.random.default_rng(0)
        lengths = rng.integers(64, 512, ROWS) * BLOCK_SIZE + np.arange(ROWS) % BLOCK_SIZE
        self.rows = rng.permutation(ROWS).astype(np.int32)
        self.starts = list(lengths + np.arange(STEPS)[:, None])
        self.first = [
            (int(row), rng.integers(2**20, size=-(-length // BLOCK_SIZE)).tolist())
            for row, length in zip(self.rows, lengths, strict=True)
        ]
        self.appends = [
            [(int(row), [int(rng.integers(2**20))]) for row in self.rows[starts % BLOCK_SIZE == 0]]
            for starts in self.starts
        ]


class Ours:
    def __init__(self, schedule: Schedule, width: int) -> None:
        self.schedule, self.stream, self.counts = schedule, shared_stream(), np.ones(ROWS, np.int32)
        self.table = kv.BlockTable(ROWS, width, BLOCK_SIZE, device=0)
        for row, blocks in schedule.first:
            self.table.append(row, blocks)

    def step(self, i: int) -> None:
        table, schedule = self.table, self.schedule
        for row, blocks in schedule.appends[i]:
            table.append(row, blocks)
        step = table.commit(schedule.rows, schedule.starts[i], self.counts, stream=self.stream)
        self.results = step.block_table, step.slot_mapping

    def step_until_done(self, i: int) -> None:
        self.step(i)
        self.stream.synchronize()


class Vllm:
    """Its rows and positions are put on the GPU beforehand, and that is not timed."""

    def __init__(self, schedule: Schedule) -> None:
        self.appends = schedule.appends
        self.rows = torch.tensor(schedule.rows, device="cuda")
        self.positions = list(torch.tensor(np.array(schedule.starts), device="cuda"))
        self.offsets = torch.arange(ROWS + 1, dtype=torch.int32, device="cuda")
        self.table = BlockTables([BLOCK_SIZE], ROWS, ROWS, [WIDTH], torch.device("cuda"))
        for row, blocks in schedule.first:
            self.table.append_block_ids(row, (blocks,), False)
        self.table.apply_staged_writes()

    def step(self, i: int) -> None:
        table = self.table
        for row, blocks in self.appends[i]:
            table.append_block_ids(row, (blocks,), False)
        table.apply_staged_writes()
        self.results = (
            table.gather_block_tables(self.rows, ROWS),
            table.compute_slot_mappings(self.rows, self.offsets, self.positions[i], ROWS),
        )


def measure() -> Result:
    shared_stream()
    schedule = Schedule()
    ours, theirs = Ours(schedule, WIDTH), Vllm(schedule)
    host = time_host({"kvcuda": ours.step, "vllm": theirs.step}, BURST, ROUNDS)
    narrow, wide = Ours(schedule, WIDTH), Ours(schedule, 10 * WIDTH)
    calls: dict[str, Call] = {"narrow": narrow.step_until_done, "wide": wide.step_until_done}
    done = time_host(calls, BURST, ROUNDS)
    for each in ours, narrow, wide:
        table, slots = map(torch.from_dlpack, each.results)
        require_equal(table[:, :WIDTH], theirs.results[0][0], "the block table")
        require_equal(slots, theirs.results[1][0], "the slot mapping")
    figures = {
        "step_vs_vllm": host["vllm"] / host["kvcuda"],
        "width_growth": done["wide"] / done["narrow"],
    }
    return figures, {"step_host_us": host, "step_until_done_us": done}

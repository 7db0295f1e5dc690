"""A block table's decode step against vLLM's: 16 appends, then the table and slots of 256 rows."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from vllm.v1.worker.gpu.block_table import BlockTables

import kvcuda as kv

from .timing import Burst, Result, require_equal, shared_stream, time_host

ROWS, WIDTH, BLOCK_SIZE = 256, 8192, 16
BURST, TURNS = 200, 41

Appends = list[tuple[int, list[int]]]


class Scheduler:
    """Sequences of 1,000 to 8,000 tokens that gain one a step, out of phase. Always the same."""

    def __init__(self) -> None:
        self.rng = np.random.default_rng(0)
        self.rows = self.rng.permutation(ROWS).astype(np.int32)
        self.lengths = self.rng.integers(64, 512, ROWS) * BLOCK_SIZE + np.arange(ROWS) % BLOCK_SIZE

    def prompts(self) -> Iterator[tuple[int, list[int]]]:
        for row, length in zip(self.rows.tolist(), self.lengths, strict=True):
            yield row, self.rng.integers(2**20, size=-(-length // BLOCK_SIZE)).tolist()

    def step(self) -> tuple[Appends, Any]:
        starts, self.lengths = self.lengths, self.lengths + 1
        full = self.rows[starts % BLOCK_SIZE == 0].tolist()
        blocks = self.rng.integers(2**20, size=(len(full), 1)).tolist()
        return list(zip(full, blocks, strict=True)), starts


class Ours:
    def __init__(self, width: int, waits: bool) -> None:
        self.scheduler, self.waits = Scheduler(), waits
        self.table = kv.BlockTable(ROWS, width, BLOCK_SIZE, device=0)
        for row, blocks in self.scheduler.prompts():
            self.table.append(row, blocks)

    def prepare(self) -> Burst:
        table, rows, counts = self.table, self.scheduler.rows, np.ones(ROWS, np.int32)
        stream, steps = shared_stream(), [self.scheduler.step() for _ in range(BURST)]

        def burst() -> None:
            for appends, starts in steps:
                for row, blocks in appends:
                    table.append(row, blocks)
                step = table.commit(rows, starts, counts, stream=stream)
                self.results = step.block_table, step.slot_mapping
                if self.waits:
                    stream.synchronize()

        return burst


class Vllm:
    """Its rows and positions are put on the GPU beforehand, and that is not timed."""

    def __init__(self) -> None:
        self.scheduler = Scheduler()
        self.table = BlockTables([BLOCK_SIZE], ROWS, ROWS, [WIDTH], torch.device("cuda"))
        for row, blocks in self.scheduler.prompts():
            self.table.append_block_ids(row, (blocks,), False)
        self.table.apply_staged_writes()

    def prepare(self) -> Burst:
        table, rows = self.table, torch.tensor(self.scheduler.rows, device="cuda")
        offsets = torch.arange(ROWS + 1, dtype=torch.int32, device="cuda")
        on_host = [self.scheduler.step() for _ in range(BURST)]
        steps = [(appends, torch.tensor(starts, device="cuda")) for appends, starts in on_host]

        def burst() -> None:
            for appends, positions in steps:
                for row, blocks in appends:
                    table.append_block_ids(row, (blocks,), False)
                table.apply_staged_writes()
                self.results = (
                    table.gather_block_tables(rows, ROWS),
                    table.compute_slot_mappings(rows, offsets, positions, ROWS),
                )

        return burst


def race(rivals: Mapping[str, Ours | Vllm]) -> dict[str, float]:
    return time_host({name: rival.prepare for name, rival in rivals.items()}, BURST, TURNS)


def measure() -> Result:
    shared_stream()
    ours, theirs = Ours(WIDTH, waits=False), Vllm()
    host = race({"kvcuda": ours, "vllm": theirs})
    narrow, wide = Ours(WIDTH, waits=True), Ours(10 * WIDTH, waits=True)
    done = race({"narrow": narrow, "wide": wide})
    for each in ours, narrow, wide:
        table, slots = map(torch.from_dlpack, each.results)
        require_equal(table[:, :WIDTH], theirs.results[0][0], "the block table")
        require_equal(slots, theirs.results[1][0], "the slot mapping")
    figures = {
        "step_vs_vllm": host["vllm"] / host["kvcuda"],
        "width_growth": done["wide"] / done["narrow"],
    }
    return figures, {"step_host_us": host, "step_until_done_us": done}

"""256 decoding sequences with no model behind them, for the host time of a Batch's step."""

import gc
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from statistics import mean
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

import kvcuda as kv

from .parts import require

ROWS, BLOCK_SIZE, VOCABULARY = 256, 16, 128_256
WIDTH = 8192  # Of the table, as in the table group.
STEPS = 128  # Of a burst: too few to fill the driver's queue, or to make the host device run.
SPEC = kv.CacheSpec(8, 1, 8, BLOCK_SIZE, "bfloat16")  # 4 KiB a block, so that 8M tokens fit.
MODEL = "random@benchmark"

Tokens = NDArray[np.int32]


class Rival(Protocol):
    def prepare(self) -> Callable[[], object]:
        """The next burst of steps. Only that is timed."""


Rivals = Mapping[str, tuple[Rival, int]]  # With the number of steps in a burst.


def time_steps(rivals: Rivals, device: kv.Device, turns: int) -> dict[str, dict[str, Any]]:
    """The mean host time of a step, and its mean in each burst."""
    bursts: dict[str, list[float]] = {name: [] for name in rivals}
    try:
        for _ in range(1 + turns):  # The first warms up.
            for name, (rival, steps) in rivals.items():
                burst = rival.prepare()
                device.synchronize()
                gc.freeze()  # As vLLM does, or a rival would pay to scan the others' objects.
                start = time.perf_counter()
                burst()
                bursts[name].append(round((time.perf_counter() - start) * 1e6 / steps, 2))
                if isinstance(rival, BatchDecoder):
                    rival.prefix.flush()  # Its disk writer must not run beside the next rival.
    finally:
        gc.unfreeze()
    device.synchronize()
    return {
        name: {"mean_us": round(mean(times[1:]), 2), "bursts_us": times[1:]}
        for name, times in bursts.items()
    }


def blocks_for(length: int, turns: int) -> int:
    """Room for all that a Decoder holds at once."""
    longest = min(length + (1 + turns) * STEPS, length * 5 // 4 + STEPS)
    return ROWS * (longest // BLOCK_SIZE + 2)


class Decoder(ABC):
    """Sequences of about `length` tokens, of which a sixteenth finish a block at each step.

    They are replaced, untimed, before they outgrow `length` by a quarter. With `shared`, all but
    the end of their prompts is the same. Decoders with equal arguments get equal tokens.
    """

    def __init__(self, length: int, shared: bool = False) -> None:
        self.length, self.shared = length, shared
        self.rng = np.random.default_rng(0)
        self.texts: list[Tokens] = []
        self.common = self.random(length - STEPS // 2 - BLOCK_SIZE if shared else 0)

    def random(self, *shape: int) -> Tokens:
        return self.rng.integers(VOCABULARY, size=shape, dtype=np.int32)

    def fill(self, num_blocks: int) -> None:
        """Cache this many blocks of other prompts, so that steps must evict, as a server's do."""
        self.prefill([self.random(num_blocks // ROWS * BLOCK_SIZE) for _ in range(ROWS)])
        self.finish()

    def prepare(self) -> Callable[[], object]:
        if not self.texts or len(self.texts[0]) + STEPS > self.length * 5 // 4:
            self.finish()
            own = self.length - STEPS // 2 - len(self.common)
            tails = (self.random(own + row % BLOCK_SIZE) for row in range(ROWS))
            self.texts = [np.concatenate([self.common, tail]) for tail in tails]
            self.prefill(self.texts)
        tokens = self.random(STEPS, ROWS)
        self.texts = [np.concatenate(pair) for pair in zip(self.texts, tokens.T, strict=True)]
        return self.burst(tokens)

    def check_hits(self, hit: Callable[[Tokens], int], where: str) -> None:
        """`hit` must find every whole block of each row's text but for its last token."""
        for text in self.texts[:: BLOCK_SIZE + 1]:  # One row in each phase of a block.
            found, whole = hit(text), (len(text) - 1) // BLOCK_SIZE * BLOCK_SIZE
            require(found == whole, f"{where} has {found} tokens of a sequence, not {whole}")

    @abstractmethod
    def prefill(self, prompts: list[Tokens]) -> None:
        """Start a sequence for each, with its prompt computed."""

    @abstractmethod
    def burst(self, tokens: Tokens) -> Callable[[], object]:
        """The steps that give each sequence its column of `tokens`."""

    @abstractmethod
    def finish(self) -> None:
        """End all sequences, and leave their blocks cached."""


class BatchDecoder(Decoder):
    def __init__(
        self, prefix: kv.PrefixCache, stream: kv.Stream, length: int, shared: bool = False
    ) -> None:
        super().__init__(length, shared)
        self.prefix, self.stream = prefix, stream
        self.batch = kv.Batch(prefix, max_rows=ROWS, max_blocks=WIDTH, stream=stream)
        self.seqs: list[kv.Sequence] = []
        self.ends = np.zeros(0, np.int32)

    def prefill(self, prompts: list[Tokens]) -> None:
        self.seqs = [prefill(self.batch, prompt) for prompt in prompts]
        self.ends = np.array([len(prompt) for prompt in prompts], np.int32)
        self.prefix.flush()

    def burst(self, tokens: Tokens) -> Callable[[], object]:
        batch, seqs, counts = self.batch, self.seqs, np.ones(ROWS, np.int32)
        steps = [(row, self.ends + i) for i, row in enumerate(tokens)]
        self.ends = self.ends + len(tokens)

        def run() -> None:
            for new, starts in steps:
                batch.extend(seqs, new)
                step = batch.commit(seqs, starts, counts)
                self.results = step, step.block_table, step.slot_mapping

        return run

    def finish(self) -> None:
        for seq, end in zip(self.seqs, self.ends.tolist(), strict=True):
            seq.publish(end)
            seq.close()
        self.seqs, self.ends = [], self.ends[:0]

    def check_step(self, step: kv.Step) -> None:
        """The last step gave each row a slot of its own, in the block that its table shows."""
        table, slots = step.block_table.numpy(), step.slot_mapping.numpy()
        block, offset = np.divmod(self.ends - 1, BLOCK_SIZE)
        expected = table[np.arange(ROWS), block] * BLOCK_SIZE + offset
        require(np.array_equal(step.seq_lens.numpy(), self.ends), "seq_lens are not the lengths")
        require(np.array_equal(slots, expected), "the slot mapping does not follow the table")
        require(len(set(slots // BLOCK_SIZE)) == ROWS, "two rows write to one block")

    def check(self) -> None:
        self.check_step(self.results[0])
        self.finish()
        self.prefix.flush()
        self.check_hits(self.prefix.lookup, "the cache")


def prefill(batch: kv.Batch, prompt: Tokens) -> kv.Sequence:
    """Open a prompt, and commit and publish what is not cached of it."""
    seq = batch.open(prompt)
    batch.poll(wait=True)
    batch.commit([seq], [seq.num_cached], [len(prompt) - seq.num_cached])
    seq.publish(len(prompt))
    return seq


def take_free_blocks(prefix: kv.PrefixCache, batch: kv.Batch, most: int) -> Sequence[int]:
    """Evict all that the GPU has cached, with sequences of up to `most` blocks that publish none.

    Returns the blocks that they had.
    """
    fillers, blocks = [], []
    while count := min(prefix.num_free_blocks, most):
        fillers.append(batch.open(np.zeros(count * BLOCK_SIZE, np.int32), salt="filler"))
        batch.poll(wait=True)
        blocks += batch.commit(fillers[-1:], [0], [count * BLOCK_SIZE]).csr_host[1].tolist()
    for seq in fillers:
        seq.close()
    return blocks

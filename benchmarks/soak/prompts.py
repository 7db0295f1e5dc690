"""Prompts that share their beginnings, and the KV that their tokens must have."""

import numpy as np

from .content import Ids, new_ids
from .worker import Setting, Worker

NUM_TOPICS = 24


class Prompts:
    """The same every time, so that a cache which reopens a folder finds them there."""

    def __init__(self, setting: Setting, max_blocks: int) -> None:
        self._block_size, rng = setting.spec.block_size, np.random.default_rng(0)
        self._topics = self._tokens(rng, NUM_TOPICS * setting.scale).reshape(NUM_TOPICS, -1)
        self._factors = rng.integers(1 << 63, size=max_blocks * self._block_size) | 1

    def topic(self, worker: Worker) -> Ids:
        """The start of a prompt. A few are common, and the others rare."""
        topic: Ids = self._topics[worker.between(0, worker.pick(2, 7, NUM_TOPICS - 1))]
        return topic

    def new_tokens(self, worker: Worker) -> Ids:
        """Up to a block of them."""
        return self._tokens(worker.rng, 1)[0, : worker.between(1, self._block_size)]

    def ids(self, tokens: Ids) -> Ids:
        """As in a model, a token's KV depends on all before it. An odd token's is noise."""
        hashes: Ids = np.cumsum((tokens + 1) * self._factors[: len(tokens)])
        return hashes >> 6 << 1 | tokens & 1

    def _tokens(self, rng: np.random.Generator, num_blocks: int) -> Ids:
        return new_ids(rng, num_blocks, self._block_size) % 2**31

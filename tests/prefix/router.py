"""A cache-aware router in miniature, which refuses an event that a real one would drop."""

from collections import defaultdict
from typing import Annotated, Any

import msgspec
import zmq

from .helpers import PATIENCE, N

Hash = Annotated[int, msgspec.Meta(ge=0)]


class Event(msgspec.Struct, tag=True, forbid_unknown_fields=True):
    pass


class BlockStored(Event):
    block_hashes: list[Hash]
    parent_block_hash: Hash | None
    token_ids: list[int]
    block_size: int
    lora_id: None
    lora_name: str | None
    medium: str
    cache_salt: str | None = None
    extra_keys: list[Any] | None = None
    group_idx: int | None = None
    kv_cache_spec_kind: str | None = None
    kv_cache_spec_sliding_window: int | None = None


class BlockRemoved(Event):
    block_hashes: list[Hash]
    medium: str
    group_idx: int | None = None


class AllBlocksCleared(Event):
    pass


Payload = tuple[float, list[BlockStored | BlockRemoved | AllBlocksCleared], int | None]


def connect(kind, address):
    connected = zmq.Context.instance().socket(kind)
    connected.linger, connected.rcvtimeo = 0, PATIENCE * 1000
    if kind == zmq.SUB:
        connected.subscribe(b"")
    connected.connect(address)
    return connected


class Router:
    """`tiers` has each medium's and group's blocks: the tokens up to their ends, by hash."""

    def __init__(self, prefix, address):
        self.prefix, self.socket = prefix, connect(zmq.SUB, address)
        self.tiers, self.known = defaultdict(dict), {None: ()}
        self.count = None
        while self.count is None:  # Whatever is sent before the subscription arrives is lost.
            self.send_marker()
            if self.socket.poll(20):
                self.count = int.from_bytes(self.socket.recv_multipart()[1])
        self.read()

    @property
    def events(self):
        return events_of(self.prefix)

    def send_marker(self):
        self.events._log.add_cleared()
        self.events.flush()

    def read(self):
        """Apply and return all the events so far."""
        self.prefix.flush()
        events = []
        while self.count + 1 < self.events._publisher._count:
            events += self.receive()
        return events

    def receive(self):
        self.topic, count, payload = self.socket.recv_multipart()
        self.count += 1
        assert count == self.count.to_bytes(8)
        self.time, events, self.rank = msgspec.msgpack.decode(payload, type=Payload)
        for event in events:
            self.apply(event)
        return events

    def apply(self, event):
        if isinstance(event, AllBlocksCleared):
            self.tiers.clear()
            return
        tier = self.tiers[event.medium, event.group_idx or 0]
        if isinstance(event, BlockRemoved):
            for block in event.block_hashes:
                del tier[block]
            return
        assert event.block_size == N
        assert len(event.token_ids) == N * len(event.block_hashes)
        parent = event.parent_block_hash
        if event.kv_cache_spec_kind in (None, "full_attention"):
            assert parent is None or parent in tier
        for i, block in enumerate(event.block_hashes):
            assert block not in tier
            tokens = *self.known.get(parent, [None]), *event.token_ids[i * N : (i + 1) * N]
            tier[block] = self.known.setdefault(block, tokens)
            parent = block

    def depth(self, tokens, medium=None):
        """The leading blocks of a prompt that the first group has in that medium, or in any."""
        tiers = [blocks for at, blocks in self.tiers.items() if at in ((medium or at[0], 0),)]
        have = {text for blocks in tiers for text in blocks.values()}
        ends = range(N, len(tokens), N)
        return next((end // N - 1 for end in ends if tuple(tokens[:end]) not in have), len(ends))


def events_of(prefix):
    return prefix._tiers.events

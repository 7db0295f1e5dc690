"""A cache's door to other endpoints: checking each call, and handing it to the progress thread."""

from __future__ import annotations

import math
import operator
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from functools import partial
from numbers import Integral
from typing import TYPE_CHECKING, Literal, Self

import numpy as np

from ..core._device import Device
from ..core._integers import pack_ints, read_int
from ..metrics._record import milliseconds_since
from ..metrics._recorder import Recorder, choose_recorder
from ..offload._packing import require_packable
from ..offload._route import Blocks
from ..paged._cache import PagedCache
from ..paged._spec import format_of
from ..paged._states import StateCache
from ._engine import Engine
from ._home import Home
from ._job import Request
from ._local import LocalChannel, LocalWire
from ._peer import MAX_PEERS
from ._protocol import MAX_NAME, is_text
from ._session import TransferSession, mark, read_timeout
from ._shard import Shard
from ._staging import NUM_SLOTS
from ._transport import Channel, Wire

if TYPE_CHECKING:
    from ..core._integers import Integers
    from ..core._stream import StreamLike

# A parcel costs the host as long as a GPU takes to move tens of MiB, so slots there are larger.
STAGING_BYTES, GPU_STAGING_BYTES = 256 << 20, 1 << 30
MAX_STAGING_BYTES = 32 << 30
SLOT_ALIGNMENT = 256
LEAST_SECRET_BYTES = 16
TIMEOUT_SECONDS = 60.0

Opener = Callable[[Device, int, str], tuple[Channel, Wire]]


class Endpoint:
    """Sends a cache's blocks to other endpoints, and receives theirs. Any thread may use it.

    Peers know it by `name`, and must have the same `model`. `shard` says which part of the model
    the cache holds; by default, all of it. The "local" transport reaches endpoints in this process.
    "nixl" reaches any that have the same `secret`, and listens on loopback unless `listen` says
    where. Records go to `recorder`, or else to the folder that KVCUDA_MEASURE_DIR names.
    """

    def __init__(
        self,
        cache: PagedCache,
        name: str,
        *,
        model: str,
        shard: Shard | None = None,
        transport: Literal["local", "nixl"] = "local",
        listen: str | None = None,
        secret: str | bytes | None = None,
        staging: Literal["auto", "device", "pinned"] = "auto",
        staging_bytes: int | None = None,
        recorder: Recorder | None = None,
        rank: int | None = None,
    ) -> None:
        if isinstance(cache, StateCache):
            raise TypeError("an Endpoint sends only paged blocks, but cache is a StateCache")
        if not isinstance(cache, PagedCache):
            raise TypeError(f"cache must be a PagedCache, not {type(cache)}")
        name, model = _read_name(name, "name"), _read_name(model, "model")
        place = _read_shard(shard, cache)
        if staging not in ("auto", "device", "pinned"):
            raise ValueError(f'staging must be "auto", "device" or "pinned", not {staging!r}')
        unit = NUM_SLOTS * SLOT_ALIGNMENT
        least = -(-format_of(cache.spec).layer_bytes // SLOT_ALIGNMENT) * unit
        if staging_bytes is None:
            on_gpu = cache.device.ordinal is not None and staging != "pinned"
            most = GPU_STAGING_BYTES if on_gpu else STAGING_BYTES
            whole = cache.num_blocks * cache.spec.block_bytes
            staging_bytes = max(min(most, whole), 2 * least)  # Packing may make a parcel larger.
        nbytes = read_int(staging_bytes, "staging_bytes", least, MAX_STAGING_BYTES) // unit * unit
        opener = _choose_transport(transport, listen, secret)
        self._cache, self._recorder = cache, choose_recorder(recorder, rank)

        def make_home() -> Home:
            return Home(cache, name, model, place, *opener(cache.device, nbytes, staging))

        self._engine = Engine(make_home, self._recorder)
        self._home = self._engine.home
        self._staging = self._home.wire.staging.memory
        weakref.finalize(self, self._engine.close, wait=False).atexit = False

    def __repr__(self) -> str:
        return f"Endpoint({self.name!r}, address={self.address!r})"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def name(self) -> str:
        return self._home.hello.name

    @property
    def address(self) -> str:
        """What another endpoint gives to `connect`."""
        return self._home.channel.address

    @property
    def peers(self) -> list[str]:
        """The names of those that are connected, whoever dialled."""
        return sorted(self._engine.connections.peers.copy())

    @property
    def staging(self) -> str:
        """The memory that parcels cross in: "device" or "pinned"."""
        return self._staging

    @property
    def staging_in_use(self) -> int:
        """Its bytes that transfers hold, or that a silent peer may still write to."""
        return self._home.staging.bytes_in_use

    @property
    def recorder(self) -> Recorder | None:
        """The one that was given, or that the environment asked for."""
        return self._recorder

    def connect(self, address: str, *, timeout: float | None = TIMEOUT_SECONDS) -> str:
        """Connect both ways with the endpoint at `address`, once it listens, and return its name.

        A refusal is a ConnectionError that names the cause.
        """
        if not isinstance(address, str):
            raise TypeError(f"address must be a string, not {type(address)}")
        seconds, connections = read_timeout(timeout), self._engine.connections
        answer: Future[str] = Future()
        self._engine.require(partial(connections.dial, self._home.channel.resolve(address), answer))
        late = TimeoutError(f"nothing at {address} had answered in {timeout} s")
        try:
            wait([answer], min(seconds, threading.TIMEOUT_MAX))
        finally:
            self._engine.tell(partial(connections.stop_dialling, answer, late))
        try:
            return answer.result()
        except ConnectionError as error:
            raise ConnectionError(f"cannot connect to {address}: {error}") from None

    def send(
        self,
        blocks: Integers,
        peers: str | Sequence[str],
        *,
        request_id: str | int,
        num_tokens: int | None = None,
        stream: StreamLike = None,
        layerwise: bool = False,
        packed: bool = False,
        timeout: float | None = TIMEOUT_SECONDS,
        since: float | None = None,
    ) -> TransferSession:
        """Send a request's KV, which `blocks` hold from its first token on, to these peers.

        It starts after what `stream` has queued, or with `layerwise` as layers are published.
        Leave the blocks as they are until it has ended.
        """
        if packed:
            require_packable(self._cache.spec)
        given = blocks, peers, request_id, num_tokens, 0, layerwise, packed, timeout, since
        return self._start(self._read_request("send", *given), stream)

    def recv(
        self,
        blocks: Integers,
        peers: str | Sequence[str],
        *,
        request_id: str | int,
        num_tokens: int | None = None,
        num_cached: int = 0,
        stream: StreamLike = None,
        layerwise: bool = False,
        timeout: float | None = TIMEOUT_SECONDS,
        since: float | None = None,
    ) -> TransferSession:
        """Receive a request's KV from these peers into `blocks`, after what `stream` has queued.

        The blocks of its first `num_cached` tokens are neither sent nor written. With `layerwise`,
        layers arrive in order.
        """
        given = blocks, peers, request_id, num_tokens, num_cached, layerwise, False, timeout, since
        return self._start(self._read_request("recv", *given), stream)

    def close(self) -> None:
        """Cancel the open sessions, disconnect, and give up the staging."""
        self._engine.close()

    def _read_request(
        self,
        direction: Literal["send", "recv"],
        blocks: Integers,
        peers: str | Sequence[str],
        request_id: str | int,
        num_tokens: int | None,
        num_cached: int,
        layerwise: bool,
        packed: bool,
        timeout: float | None,
        since: float | None,
    ) -> Request:
        cache, size = self._cache, self._cache.spec.block_size
        now, seconds = time.monotonic(), read_timeout(timeout)
        ids = np.frombuffer(pack_ints(blocks, "blocks", 0, cache.num_blocks - 1), np.int32)
        room = len(ids) * size
        num_tokens = read_int(room if num_tokens is None else num_tokens, "num_tokens", 0, room)
        if (num_cached := read_int(num_cached, "num_cached", 0, num_tokens)) % size:
            raise ValueError(f"num_cached is {num_cached}, but must be whole blocks of {size}")
        ids = ids[: math.ceil(num_tokens / size)]
        if direction == "recv":
            Blocks(ids, "blocks", cache.num_blocks, True, cache.null_block)
        if isinstance(request_id, Integral) and not isinstance(request_id, bool):
            request_id = operator.index(request_id)
        elif not isinstance(request_id, str):
            raise TypeError(f"request_id must be a string or an integer, not {type(request_id)}")
        _read_name(str(request_id), "request_id")
        return Request(
            direction=direction,
            request_id=request_id,
            peers=self._read_peers(peers),
            blocks=ids.astype(np.int64),
            num_tokens=num_tokens,
            num_cached=num_cached,
            layerwise=bool(layerwise),
            packed=bool(packed),
            since=now - milliseconds_since(since) / 1e3,
            timeout=seconds,
            deadline=now + seconds,
        )

    def _read_peers(self, peers: str | Sequence[str]) -> tuple[str, ...]:
        if not isinstance(peers, Sequence):
            raise TypeError(f"peers must be a name or a list of names, not {type(peers)}")
        names = (peers,) if isinstance(peers, str) else tuple(peers)
        if not 1 <= len(names) <= MAX_PEERS:
            raise ValueError(f"peers has {len(names):,} names, but must have 1 to {MAX_PEERS:,}")
        if len({self.name, *(_read_name(name, "a peer's name") for name in names)}) <= len(names):
            raise ValueError(f"peers must differ from each other and from {self.name!r}: {names}")
        return names

    def _start(self, request: Request, stream: StreamLike) -> TransferSession:
        job = self._engine.new_job(request)
        ready = self._cache.spec.num_layers
        if request.direction == "send" and request.layerwise:
            ready = 0
        job.gates.append((mark(job, stream), ready))
        job.owner = self
        self._engine.start(job)
        return TransferSession(self._engine, job, ready)


def _read_name(text: str, name: str) -> str:
    if not isinstance(text, str):
        raise TypeError(f"{name} must be a string, not {type(text)}")
    if not text or not is_text(text, MAX_NAME):
        raise ValueError(
            f"{name} is {text!r:.80}, but must be 1 to {MAX_NAME} printable characters"
        )
    return text


def _read_shard(shard: Shard | None, cache: PagedCache) -> Shard:
    heads = cache.spec.num_kv_heads
    if shard is None:
        return Shard(heads)
    if not isinstance(shard, Shard):
        raise TypeError(f"shard must be a Shard, not {type(shard)}")
    if len(shard.heads) != heads:
        raise ValueError(f"{shard} holds {len(shard.heads)} heads, but the cache has {heads}")
    return shard


def _choose_transport(transport: str, listen: str | None, secret: str | bytes | None) -> Opener:
    if transport == "local":
        if listen is not None or secret is not None:
            raise ValueError('listen and secret are for transport="nixl"')
        return _open_local
    if transport != "nixl":
        raise ValueError(f'transport must be "local" or "nixl", not {transport!r}')
    if not isinstance(listen, str | None):
        raise TypeError(f'listen must be "host:port", not {type(listen)}')
    if not isinstance(secret, str | bytes):
        raise TypeError(
            f'transport="nixl" needs a secret, as a string or bytes, not {type(secret)}'
        )
    key = secret if isinstance(secret, bytes) else secret.encode(errors="surrogateescape")
    if len(key) < LEAST_SECRET_BYTES:
        raise ValueError(
            f"secret has {len(key)} bytes, but needs {LEAST_SECRET_BYTES} or more; "
            "secrets.token_hex() makes one"
        )
    return partial(_open_nixl, "127.0.0.1:0" if listen is None else listen, key)


def _open_local(device: Device, nbytes: int, memory: str) -> tuple[Channel, Wire]:
    wire = LocalWire(device, nbytes, memory)
    return LocalChannel(), wire


def _open_nixl(
    listen: str, secret: bytes, device: Device, nbytes: int, memory: str
) -> tuple[Channel, Wire]:
    from ._nixl import NixlWire

    try:
        from ._zmq import ZmqChannel
    except ModuleNotFoundError as error:
        message = 'transport="nixl" needs kvcuda\'s transfer extra: pip install pyzmq'
        raise ModuleNotFoundError(message) from error
    channel = ZmqChannel(listen, secret)
    try:
        return channel, NixlWire(device, nbytes, memory, channel.is_loopback)
    except BaseException:
        channel.close()
        raise

"""`Endpoint`, which checks each call on the user's thread and hands it to the engine's."""

from __future__ import annotations

import operator
import time
import weakref
from collections.abc import Callable
from collections.abc import Sequence as ListOf
from functools import partial
from numbers import Integral
from typing import TYPE_CHECKING, Literal, Self

from ..core._device import Device
from ..core._integers import read_int
from ..core._threads import Promise, run_whole
from ..metrics._record import milliseconds_since
from ..metrics._recorder import Recorder, choose_recorder
from ..offload._packing import require_packable
from ..paged._base import BlockCache
from ..paged._spec import format_of
from ..prefix._sequence import Sequence
from ..prefix._setup import Caches, read_caches
from ._doorbell import Doorbell
from ._engine import Engine
from ._groups import place_groups
from ._local import LocalChannel, LocalWire
from ._poller import Poller
from ._protocol import MAX_NAME, MAX_PEERS, is_text
from ._resources import EndpointResources
from ._session import TransferSession, read_timeout
from ._session_args import Direction, SessionArgs
from ._session_kv import add_snapshots, copy_states, read_session_kv, read_stream
from ._session_state import LayerGate
from ._shard import Shard
from ._staging import NUM_BUFFERS
from ._transport import Channel, Wire

if TYPE_CHECKING:
    from ..core._integers import Integers
    from ..core._stream import StreamLike

# A parcel costs the host as long as a GPU takes to move tens of MiB, so buffers there are larger.
STAGING_BYTES, GPU_STAGING_BYTES = 256 << 20, 1 << 30
MAX_STAGING_BYTES = 32 << 30
BUFFER_ALIGNMENT = 256
LEAST_SECRET_BYTES = 16
TIMEOUT_SECONDS = 60.0


class Endpoint:
    """Sends a cache's blocks to other endpoints, and receives theirs. Any thread may use it.

    `cache` is as for a PrefixCache. Peers know it by `name`, and must have the same `model`.
    `shard` says which part of the model it holds, by default all, and may be a list with one for
    each group. The "local" transport reaches endpoints in this process. "nixl" reaches any that
    have the same `secret`, and listens on loopback unless `listen` says where. Records go to
    `recorder`, or else to the folder that KVCUDA_MEASURE_DIR names.
    """

    def __init__(
        self,
        cache: Caches,
        name: str,
        *,
        model: str,
        shard: Shard | ListOf[Shard] | None = None,
        transport: Literal["local", "nixl"] = "local",
        listen: str | None = None,
        secret: str | bytes | None = None,
        staging: Literal["auto", "device", "pinned"] = "auto",
        staging_bytes: int | None = None,
        recorder: Recorder | None = None,
        rank: int | None = None,
    ) -> None:
        caches = (cache,) if isinstance(cache, BlockCache) else read_caches(cache)[0]
        name, model = _read_name(name, "name"), _read_name(model, "model")
        groups = place_groups(caches, shard)
        if staging not in ("auto", "device", "pinned"):
            raise ValueError(f'staging must be "auto", "device" or "pinned", not {staging!r}')
        nbytes = _read_staging_bytes(caches, staging, staging_bytes)
        openers = _choose_transport(transport, listen, secret, caches[0].device, nbytes, staging)
        self._recorder = choose_recorder(recorder, rank)

        def start() -> None:
            self._resources = EndpointResources(groups, name, model, *openers)
            self._engine = Engine(self._resources, self._recorder)
            weakref.finalize(self, self._engine.close, wait=False).atexit = False

        run_whole(start)

    def __repr__(self) -> str:
        return f"Endpoint({self.name!r}, address={self.address!r})"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def name(self) -> str:
        return self._resources.hello.name

    @property
    def address(self) -> str:
        """What another endpoint gives to `connect`."""
        return self._resources.channel.address

    @property
    def peers(self) -> list[str]:
        """The names of the connected endpoints, whichever side called `connect`."""
        return sorted(self._engine.connections.by_name)

    @property
    def staging(self) -> str:
        """The memory that parcels cross in: "device" or "pinned"."""
        return self._resources.memory

    @property
    def staging_in_use(self) -> int:
        """The bytes of staging that transfers hold, or that a silent peer may still write to."""
        return self._resources.staging.bytes_in_use

    @property
    def recorder(self) -> Recorder | None:
        """The recorder that was given, or that KVCUDA_MEASURE_DIR asked for."""
        return self._recorder

    def connect(self, address: str, *, timeout: float | None = TIMEOUT_SECONDS) -> str:
        """Connect both ways with the endpoint at `address`, once it listens, and return its name.

        A refusal is a ConnectionError that names the cause.
        """
        if not isinstance(address, str):
            raise TypeError(f"address must be a string, not {type(address)}")
        seconds, connections = read_timeout(timeout), self._engine.connections
        answer = Promise[str]()
        self._engine.require(
            partial(connections.dial, self._resources.channel.resolve(address), answer)
        )
        late = TimeoutError(f"nothing at {address} had answered in {timeout} s")
        try:
            answer.wait(seconds)
        finally:
            self._engine.tell(partial(connections.stop_dialling, answer, late))
        try:
            return answer.result()
        except ConnectionError as error:
            raise ConnectionError(f"cannot connect to {address}: {error}") from None

    def send(
        self,
        blocks: Integers | Sequence,
        peers: str | ListOf[str],
        *,
        request_id: str | int,
        num_tokens: int | None = None,
        stream: StreamLike = None,
        layerwise: bool = False,
        packed: bool = False,
        timeout: float | None = TIMEOUT_SECONDS,
        since: float | None = None,
    ) -> TransferSession:
        """Send a request's KV to `peers`. `blocks` is a sequence, or ids from its first token on.

        The session starts after what `stream` has queued, or with `layerwise` as layers are
        published. It holds a sequence's blocks. Leave blocks given as ids alone until it has ended.
        """
        if packed:  # Some group must be packable. The others cross as they are.
            groups = self._resources.groups
            for group in [each for each in groups if each.is_packable] or groups:
                require_packable(group.cache.spec)
        args = self._read_args("send", peers, request_id, layerwise, packed, timeout, since)
        return self._start(args, blocks, num_tokens, 0, stream)

    def recv(
        self,
        blocks: Integers | Sequence,
        peers: str | ListOf[str],
        *,
        request_id: str | int,
        num_tokens: int | None = None,
        num_cached: int = 0,
        stream: StreamLike = None,
        layerwise: bool = False,
        timeout: float | None = TIMEOUT_SECONDS,
        since: float | None = None,
    ) -> TransferSession:
        """Receive a request's KV from these peers, into a sequence or `blocks`.

        It starts after what `stream` has queued. A sequence's hit, or else the first `num_cached`
        tokens, are neither sent nor written. With `layerwise`, layers arrive in order.
        """
        args = self._read_args("recv", peers, request_id, layerwise, False, timeout, since)
        return self._start(args, blocks, num_tokens, num_cached, stream)

    def close(self) -> None:
        """Cancel the open sessions, disconnect, and give up the staging."""
        self._engine.refuse_nested_call()
        run_whole(self._engine.close)

    def _read_args(
        self,
        direction: Direction,
        peers: str | ListOf[str],
        request_id: str | int,
        layerwise: bool,
        packed: bool,
        timeout: float | None,
        since: float | None,
    ) -> SessionArgs:
        now, seconds = time.monotonic(), read_timeout(timeout)
        if isinstance(request_id, Integral) and not isinstance(request_id, bool):
            request_id = operator.index(request_id)
        elif not isinstance(request_id, str):
            raise TypeError(f"request_id must be a string or an integer, not {type(request_id)}")
        _read_name(str(request_id), "request_id")
        return SessionArgs(
            direction=direction,
            request_id=request_id,
            peers=self._read_peers(peers),
            layerwise=bool(layerwise),
            packed=bool(packed),
            since=now - milliseconds_since(since) / 1e3,
            timeout=seconds,
            deadline=now + seconds,
        )

    def _read_peers(self, peers: str | ListOf[str]) -> tuple[str, ...]:
        if not isinstance(peers, ListOf):
            raise TypeError(f"peers must be a name or a list of names, not {type(peers)}")
        names = (peers,) if isinstance(peers, str) else tuple(peers)
        if not 1 <= len(names) <= MAX_PEERS:
            raise ValueError(f"peers has {len(names):,} names, but must have 1 to {MAX_PEERS:,}")
        if len({self.name, *(_read_name(name, "a peer's name") for name in names)}) <= len(names):
            raise ValueError(f"peers must differ from each other and from {self.name!r}: {names}")
        return names

    def _start(
        self,
        args: SessionArgs,
        blocks: Integers | Sequence,
        num_tokens: int | None,
        num_cached: int,
        stream: StreamLike,
    ) -> TransferSession:
        resources, is_send = self._resources, args.direction == "send"
        self._engine.require_room(args)  # Before a sequence takes any block.
        kv = read_session_kv(resources, is_send, blocks, num_tokens, num_cached)
        session = None
        try:
            queue, held = read_stream(resources, kv.held, stream), kv.held
            events = [held.event] if held else []
            if not held or queue is not held.stream:
                events.append(queue.record())
            ready = tuple(group.layout.num_layers for group in resources.groups)
            if is_send:
                add_snapshots(resources, kv)
                if args.layerwise:
                    ready = (0,) * len(ready)
                else:
                    events += copy_states(kv, range(len(ready)))
            state = self._engine.new_session(args, kv)
            state.gates.append(LayerGate(events, ready))
            state.owner = self
            session = TransferSession(self._engine, state, ready)
            self._engine.start(state)
            if held:
                engine = self._engine
                held.watch(lambda reason: engine.tell(partial(state.abort, reason, "failed")))
            return session
        except BaseException:
            if session and self._engine.has_started(state):  # Its caller will get no handle.
                session.cancel("the call that started it was interrupted")
            elif kv.held:
                kv.held.release()
            raise


def _read_name(text: str, name: str) -> str:
    if not isinstance(text, str):
        raise TypeError(f"{name} must be a string, not {type(text)}")
    if not text or not is_text(text, MAX_NAME):
        raise ValueError(
            f"{name} is {text!r:.80}, but must be 1 to {MAX_NAME} printable characters"
        )
    return text


def _read_staging_bytes(caches: ListOf[BlockCache], memory: str, nbytes: int | None) -> int:
    """Each buffer must hold one layer of one block. Small caches get a smaller default."""
    unit = NUM_BUFFERS * BUFFER_ALIGNMENT
    layer_bytes = max(format_of(cache.spec).layer_bytes for cache in caches)
    least = -(-layer_bytes // BUFFER_ALIGNMENT) * unit
    if nbytes is None:
        on_gpu = caches[0].device.ordinal is not None and memory != "pinned"
        whole = sum(cache.num_blocks * cache.spec.block_bytes for cache in caches)
        most = min(GPU_STAGING_BYTES if on_gpu else STAGING_BYTES, whole)
        nbytes = max(most, 2 * least)  # Packing may make a parcel larger.
    return read_int(nbytes, "staging_bytes", least, MAX_STAGING_BYTES) // unit * unit


def _choose_transport(
    transport: str,
    listen: str | None,
    secret: str | bytes | None,
    device: Device,
    nbytes: int,
    memory: str,
) -> tuple[Callable[[Doorbell], Channel], Callable[[Channel, Poller], Wire]]:
    """The functions that open the transport's channel and its wire."""
    if transport == "local":
        if listen is not None or secret is not None:
            raise ValueError('listen and secret are for transport="nixl"')
        return LocalChannel, lambda *_: LocalWire(device, nbytes, memory)
    if transport != "nixl":
        raise ValueError(f'transport must be "local" or "nixl", not {transport!r}')
    if not isinstance(listen, str | None):
        raise TypeError(f'listen must be "host:port", not {type(listen)}')
    key = _read_secret(secret)
    from ._nixl import NixlWire

    try:
        from ._zmq import ZmqChannel
    except ModuleNotFoundError as error:
        message = 'transport="nixl" needs kvcuda\'s transfer extra: pip install pyzmq'
        raise ModuleNotFoundError(message) from error
    return (
        partial(ZmqChannel, "127.0.0.1:0" if listen is None else listen, key),
        lambda channel, poller: NixlWire(device, nbytes, memory, poller, channel.is_loopback),
    )


def _read_secret(secret: str | bytes | None) -> bytes:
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
    return key

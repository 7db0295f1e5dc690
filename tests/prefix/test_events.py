import gc
import socket
import sys
import threading
import time

import pytest

import kvcuda as kv
from kvcuda.prefix._events import EventOptions

from .helpers import PATIENCE, SPEC, Engine, N, free_address, numbered, prompt, random_prompts
from .server import FULL, STATE, Server, window

zmq = pytest.importorskip("zmq")
msgspec = pytest.importorskip("msgspec")

from kvcuda.prefix import _publisher  # noqa: E402

from .router import AllBlocksCleared, BlockRemoved, BlockStored, Payload, Router, connect, events_of  # noqa: E402


def new_prefix(host, events):
    return kv.PrefixCache(kv.PagedCache(SPEC, 4, device=host), model="tiny@1", events=events)


def test_the_frames_and_fields(s, address):
    options = EventOptions(address, topic="kv@pod@tiny", data_parallel_rank=3)
    with Engine(s, 3, events=options) as engine:
        router, before = Router(engine.prefix, address), time.time()
        tokens = [0, 127, 2**31 - 1, 70_000, 1, 2, 3, 4, 5]
        engine.serve(tokens)
        [stored] = router.read()
        first, second = stored.block_hashes
        assert stored == BlockStored([first, second], None, tokens[:8], N, None, None, "GPU")
        assert (router.topic, router.rank) == (b"kv@pod@tiny", 3)
        assert before <= router.time <= time.time()
        engine.serve(tokens[:N] + prompt("b"))
        removed, stored = router.read()
        assert removed == BlockRemoved([second], "GPU")
        assert (stored.parent_block_hash, stored.token_ids) == (first, prompt("b")[:N])


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("kind", [Engine, Server])
def test_a_router_agrees_with_lookup(s, address, kind, packed):
    with kind(s, blocks=8, host=14, packed=packed, events=address) as runtime:
        router, prompts, depths = Router(runtime.prefix, address), random_prompts(60), set()
        for tokens in prompts:
            runtime.serve(tokens)
            s.synchronize()
            router.read()
            for other in prompts[::3]:
                assert router.depth(other) * N == runtime.prefix.lookup(other)
                depths.add((router.depth(other, "GPU"), router.depth(other, "CPU")))
        assert runtime.hits[1]
        assert any(gpu < cpu for gpu, cpu in depths)


def test_decoding_sequences_announce_their_blocks_in_turns(s, address):
    with Server(s, blocks=40, host=40, events=address) as server:
        router = Router(server.prefix, address)
        requests = [server.run(server.admit(numbered(i, 1) + [0] * i)) for i in range(3)]
        requests.append(server.fork(requests[0]))
        for step in range(4 * N):
            for i, request in enumerate(requests):
                server.extend(request, [step + i])
            starts = [len(request.fed) for request in requests]
            server.step(requests, starts, [request.tokens[-1:] for request in requests])
        router.read()
        for request in requests:
            whole = (len(request.tokens) - 1) // N
            assert (
                router.depth(request.tokens, "GPU") == router.depth(request.tokens, "CPU") == whole
            )


def test_each_group_has_its_own_events(s, address):
    specs = window(2 * N), FULL, STATE
    with Server(s, specs, pool=16_000, host=12, events=address) as server:
        router, events = Router(server.prefix, address), []
        for tokens in random_prompts(40):
            server.serve(tokens)
            events += router.read()
            for group in server.prefix._tiers.groups:
                assert len(router.tiers["GPU", group.index]) == len(group.manager)
                assert len(router.tiers["CPU", group.index]) == len(group.host.manager)
    assert {
        (event.group_idx, event.kv_cache_spec_kind, event.kv_cache_spec_sliding_window)
        for event in events
        if isinstance(event, BlockStored)
    } == {(0, "sliding_window", 2 * N), (1, "full_attention", None), (2, "mamba", None)}
    assert {event.group_idx for event in events if isinstance(event, BlockRemoved)} == {0, 1, 2}


def test_a_reset_removes_every_block_and_says_so(s, address):
    with Engine(s, host=8, events=address) as engine:
        router = Router(engine.prefix, address)
        engine.serve(prompt("ab"))
        router.read()
        with engine.open(prompt("abc")) as old:
            engine.reset()
            old.publish()
        *removed, cleared = router.read()
        assert [(e.medium, len(e.block_hashes)) for e in removed] == [("GPU", 2), ("CPU", 2)]
        assert cleared == AllBlocksCleared()


def announce(engine, router, tokens, salt=None, **options):
    with engine.prefix.open(tokens, salt, stream=engine.stream, **options) as seq:
        seq.publish(len(tokens))
    return [event for event in router.read() if isinstance(event, BlockStored)]


def test_a_salt_and_an_adapter_are_told_as_routers_know_them(s, address):
    with Engine(s, events=address) as engine:
        router = Router(engine.prefix, address)
        first, rest = announce(engine, router, prompt("abc"), "größer", extras="math")
        assert (first.extra_keys, rest.extra_keys) == ([["größer"]], None)
        assert rest.parent_block_hash == first.block_hashes[0]
        assert len(rest.block_hashes) == 2
        assert {(e.cache_salt, e.lora_name) for e in (first, rest)} == {("größer", "math")}


def test_no_two_salts_or_extras_look_alike(s, address):
    values = None, "", "a", b"a", 1, "1", ("a",), "a\0", "a\0b", "\ud800", "x" * 255, "x" * 256
    with Engine(s, events=address) as engine:
        router, seen = Router(engine.prefix, address), []

        def see(salt, extras):
            [event] = announce(engine, router, prompt("a"), salt, extras=extras)
            assert event.extra_keys == (event.cache_salt and [[event.cache_salt]])
            seen.append((event.cache_salt or None, event.lora_name or None))

        for salt in values:
            for extras in values:
                see(salt, extras)
        see(seen[-1][0], None)  # A tenant whose salt is another's stand-in.
        assert len(set(seen)) == len(seen)


def test_extras_at_mark_their_block(s, address):
    with Engine(s, events=address) as engine:
        router, marks = Router(engine.prefix, address), []
        announce(engine, router, prompt("a"))
        for image in "cat", "dog":
            marked, after = announce(engine, router, prompt("abc"), extras_at={N + 1: image})
            [[(digest, offset)]] = marked.extra_keys
            assert (len(bytes.fromhex(digest)), offset, after.extra_keys) == (32, 1, None)
            marks.append(digest)
        assert marks[0] != marks[1]


def test_events_leave_without_a_flush_and_at_a_close(s, address):
    with Engine(s, events=address) as engine:
        router = Router(engine.prefix, address)
        engine.serve(prompt("a"), flush=False)
        router.receive()
        engine.serve(prompt("ab"), flush=False)
    router.receive()
    assert router.depth(prompt("ab")) == 2


def test_a_subscriber_that_never_reads_loses_batches_and_stops_nothing(host, tmp_path, monkeypatch):
    monkeypatch.setattr(_publisher, "MAX_BATCHES", 2)
    address = f"ipc://{tmp_path}/e"
    with Engine(host.stream(), 2002, events=address) as engine, zmq.Context() as context:
        stuck = context.socket(zmq.SUB)
        stuck.rcvhwm = 1
        stuck.subscribe(b"")
        stuck.connect(address)
        while not stuck.poll(20):
            engine.reset()
            engine.prefix.flush()
        for number in range(40):
            with engine.prefix.open(numbered(number, 2000), stream=engine.stream) as seq:
                seq.publish(seq.num_tokens)
            engine.settle()
        received = 0
        while stuck.poll(100):
            received += bool(stuck.recv_multipart())
        stuck.close()
    assert 0 < received < 40


def test_the_replay_socket_resends_recent_batches(s, address, monkeypatch):
    monkeypatch.setattr(_publisher, "MAX_BATCHES", 3)
    options = EventOptions(address, topic="t", replay=free_address())
    with Engine(s, events=options) as engine, connect(zmq.DEALER, options.replay) as dealer:

        def replay(first):
            dealer.send_multipart([b"", first.to_bytes(8)])
            batches = iter(dealer.recv_multipart, [b"", b"", b"\xff" * 8, b""])
            return [
                (topic, int.from_bytes(count), msgspec.msgpack.decode(payload, type=Payload)[1])
                for _, topic, count, payload in batches
            ]

        assert replay(0) == []
        for name in "abcde":
            engine.serve(prompt(name))
        dealer.send_multipart([b"not a request"])
        assert [count for _, count, _ in replay(0)] == [2, 3, 4]
        [(topic, count, [event])] = replay(4)
        assert (topic, count, event.token_ids) == (b"t", 4, prompt("e")[:N])


def test_it_listens_only_where_it_was_told(host, address):
    port = int(address.rpartition(":")[2])
    with new_prefix(host, f"tcp://localhost:{port}"):
        socket.create_connection(("127.0.0.1", port)).close()
        socket.create_server(("127.0.0.2", port)).close()  # It would fail beside a wildcard.


@pytest.mark.parametrize("closes", [True, False])
def test_the_address_and_the_threads_are_given_back(host, address, closes):
    before = set(threading.enumerate())
    prefix = new_prefix(host, EventOptions(address, replay=free_address()))
    events_of(prefix).add_store(lambda keys: [True] * len(keys))
    threads = set(threading.enumerate()) - before
    if closes:
        prefix.close()
        prefix.close()
    else:
        del prefix
        gc.collect()
    for thread in threads:
        thread.join(PATIENCE)
    assert len(threads) == 3
    assert not any(thread.is_alive() for thread in threads)
    new_prefix(host, address).close()


@pytest.mark.parametrize(
    ("events", "error", "message"),
    [
        (5557, TypeError, "events must be an address"),
        ("127.0.0.1:5557", ValueError, 'must be "tcp://host:port"'),
        ("tcp://:5557", ValueError, 'must be "tcp://host:port"'),
        ("tcp://127.0.0.1:0", ValueError, "port from 1 to 65535"),
        ("tcp://127.0.0.1:71093", ValueError, "port from 1 to 65535"),
        (EventOptions("tcp://127.0.0.1:1", topic=b"kv"), TypeError, "topic must be"),
        (EventOptions("tcp://127.0.0.1:1", data_parallel_rank=-1), ValueError, "rank is -1"),
    ],
)
def test_bad_options(host, events, error, message):
    with pytest.raises(error, match=message):
        new_prefix(host, events)


def test_an_address_in_use_leaves_nothing_bound(host, address):
    cache = kv.PagedCache(SPEC, 4, device=host)
    with pytest.raises(OSError, match=f"replay is '{address}': Address already in use"):
        kv.PrefixCache(cache, model="tiny@1", events=EventOptions(address, replay=address))
    kv.PrefixCache(cache, model="tiny@1", events=address).close()


def test_without_pyzmq(host, address, monkeypatch):
    monkeypatch.setitem(sys.modules, "zmq", None)
    monkeypatch.delitem(sys.modules, _publisher.__name__)
    with pytest.raises(ModuleNotFoundError, match=r"pip install 'kvcuda\[events\]'"):
        new_prefix(host, address)


def test_a_file_is_not_replaced_by_a_socket(host, tmp_path):
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(ValueError, match="a file and not a socket"):
        new_prefix(host, f"ipc://{tmp_path}/notes")
    assert (tmp_path / "notes").read_text() == "mine"

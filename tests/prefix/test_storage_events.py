import pytest

from ..helpers import eventually
from ..stores.dict_store import DictStore
from .helpers import Engine, N, numbered, prompt, random_prompts
from .server import FULL, STATE, Server, window

pytest.importorskip("zmq")
pytest.importorskip("msgspec")

from kvcuda.prefix import _storage_events

from .router import AllBlocksCleared, Router, events_of


@pytest.fixture(autouse=True)
def no_checks(monkeypatch):
    """Turns the polls of the disk off, since they would hide a removal that was never reported."""
    monkeypatch.setattr(_storage_events, "CHECK_SECONDS", 1000)


def stored(router, tokens):
    router.read()
    return router.depth(tokens, "STORAGE")


@pytest.mark.parametrize("host_blocks", [0, 10])
@pytest.mark.parametrize("kind", [Engine, Server])
def test_a_router_agrees_with_lookup_through_the_disks_evictions(
    s, address, tmp_path, kind, host_blocks
):
    budget = {"disk_blocks": 20} if kind is Engine else {"disk_bytes": 20 * FULL.block_bytes}
    with kind(s, blocks=6, host=host_blocks, disk=tmp_path, events=address, **budget) as runtime:
        router, prompts = Router(runtime.prefix, address), random_prompts(50)
        for tokens in prompts:
            runtime.serve(tokens)
            s.synchronize()
            router.read()
            for other in prompts[::4]:
                assert router.depth(other) * N == runtime.prefix.lookup(other)
        assert runtime.hits[2]
        assert len(router.tiers["STORAGE", 0]) == 20


def test_every_group_is_announced_and_forgotten(s, address, tmp_path):
    with Server(s, (FULL, window(2 * N), STATE), disk=tmp_path, events=address) as server:
        router = Router(server.prefix, address)
        server.serve(prompt("abcd"))
        router.read()
        assert [len(router.tiers["STORAGE", group]) for group in range(3)] == [4, 2, 1]
        server.prefix.forget(prompt("abcd"), start=N)
        router.read()
        for medium in "GPU", "STORAGE":
            assert [len(router.tiers[medium, group]) for group in range(3)] == [1, 0, 0]


@pytest.mark.parametrize("tier", ["disk", "shared"])
def test_what_another_process_stored_is_announced_at_its_first_hit(s, address, tmp_path, tier):
    options = {tier: tmp_path if tier == "disk" else DictStore()}
    with Engine(s, **options) as other:
        other.serve(prompt("abc"))
    with Engine(s, events=address, **options) as engine:
        router = Router(engine.prefix, address)
        assert stored(router, prompt("abc")) == 0
        assert engine.load(prompt("ab")) == stored(router, prompt("abc")) == 2


def test_another_process_evicts_from_the_disk(s, address, tmp_path, monkeypatch):
    monkeypatch.setattr(_storage_events, "CHECK_SECONDS", 0.01)
    monkeypatch.setattr(_storage_events, "KEYS_A_CHECK", 2)
    options = {"disk": tmp_path, "disk_blocks": 6}
    with Engine(s, events=address, **options) as engine, Engine(s, **options) as other:
        router = Router(engine.prefix, address)
        engine.serve(prompt("abcde"))
        assert stored(router, prompt("abcde")) == 5
        other.serve(prompt("xyz"))
        eventually(lambda: (router.read(), len(router.tiers["STORAGE", 0]))[1] == 3)
        assert stored(router, prompt("abcde")) == 3


def test_a_block_that_is_stored_again_during_a_check_stays(s, address, tmp_path):
    with Engine(s, disk=tmp_path, events=address) as engine:
        router = Router(engine.prefix, address)
        engine.serve(prompt("ab"))

        def late_answer(keys):
            engine.load(prompt("a"))
            return [False] * len(keys)

        events_of(engine.prefix)._storage.stores[0].check(late_answer)
        assert stored(router, prompt("ab")) == 1


def test_a_block_stays_while_either_store_has_it(s, address, tmp_path):
    store = DictStore()
    with Engine(s, 4, disk=tmp_path, disk_blocks=3, shared=store, events=address) as engine:
        router = Router(engine.prefix, address)
        engine.serve(prompt("abc"))
        engine.serve(prompt("xyz"))
        assert stored(router, prompt("abc")) == stored(router, prompt("xyz")) == 3
        store.values.clear()
        assert engine.load(prompt("abc")) == stored(router, prompt("abc")) == 0
        assert stored(router, prompt("xyz")) == 3


def test_a_write_from_before_a_reset_is_not_announced(s, address, tmp_path):
    with Engine(s, disk=tmp_path, events=address) as engine:
        router = Router(engine.prefix, address)
        engine.serve(prompt("ab"))
        engine.serve(prompt("xy"), flush=False)
        engine.reset("tiny@2")
        assert router.read()[-1] == AllBlocksCleared()
        engine.serve(prompt("ab"))
        assert stored(router, prompt("ab")) == 2


def test_it_announces_no_more_than_it_can_remember(s, address, monkeypatch):
    monkeypatch.setattr(_storage_events, "MAX_ANNOUNCED", 4)
    with Engine(s, shared=DictStore(), events=address) as engine:
        router = Router(engine.prefix, address)
        for number in range(3):
            engine.serve(numbered(number, 2))
        assert [stored(router, numbered(number, 2)) for number in range(3)] == [0, 2, 2]

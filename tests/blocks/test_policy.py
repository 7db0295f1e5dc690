"""What the eviction policy learns, on traffic that has nothing to do with any real trace."""

from functools import cache, partial

import numpy as np
import pytest

from kvcuda.prefix._replay import Replay

from ..marks import long
from . import traffic

SIZE = 5000
KINDS = {
    "chats": traffic.chats,
    "quick chats": partial(traffic.chats, think=8, goes_on=lambda new: 0.8),
    "short turns go on": partial(traffic.chats, goes_on=lambda new: 0.85 / (1 + new / 10)),
    "long turns go on": partial(traffic.chats, goes_on=lambda new: 0.8 * new / (new + 10)),
    "documents": traffic.documents,
    "drifting documents": partial(traffic.documents, drift=800),
    "recent": traffic.recent,
    "loop": traffic.loop,
}


@cache
def requests_of(kind, seed=0):
    return KINDS[kind](SIZE, seed)


def hits(requests, blocks, labels=None, policy="reuse", since=0):
    replay = Replay(blocks, policy, 2)
    pairs = zip(
        requests, [None] * len(requests) if labels is None else map(str, labels), strict=True
    )
    return sum([replay.request(ids, 2 * len(ids) + 1, label) for ids, label in pairs][since:])


@pytest.mark.parametrize(("blocks", "seed"), [(2000, 0), long(700, 1), long(6000, 2)])
@pytest.mark.parametrize("kind", KINDS)
def test_neither_learning_nor_a_useless_label_does_harm(kind, blocks, seed):
    requests, rng = requests_of(kind, seed), np.random.default_rng(seed)
    plain = hits(requests, blocks)
    assert plain >= 0.98 * hits(requests, blocks, policy="lru")
    least = 0.95 if kind == "loop" else 0.97  # A loop's luck depends on which prompts stay.
    for count in 2, 16:
        assert hits(requests, blocks, rng.integers(count, size=SIZE)) >= least * plain


def test_one_label_for_all_is_like_none():
    requests = requests_of("chats")
    assert hits(requests, 2000, ["stop"] * SIZE) == pytest.approx(hits(requests, 2000), rel=0.005)


@pytest.mark.parametrize(("kind", "gain"), [("long turns go on", 1.05), ("loop", 10)])
def test_what_it_sees_by_itself_beats_lru(kind, gain):
    assert hits(requests_of(kind), 2000) > gain * hits(requests_of(kind), 2000, policy="lru")


@pytest.mark.parametrize("kind", ["chats", "short turns go on", "recent"])
def test_a_label_is_worth_as_much_as_it_is_right(kind):
    requests = requests_of(kind)
    truth = np.array(traffic.continued(requests))
    noisy = truth ^ (np.random.default_rng(0).random(SIZE) < 0.15)
    plain, guessed, known = (hits(requests, 2000, labels) for labels in (None, noisy, truth))
    assert known > 1.05 * guessed > 1.05**2 * plain


def test_it_learns_how_soon_where_every_request_returns_once():
    rng = np.random.default_rng(0)
    is_quick = rng.random(SIZE // 2) < 0.5
    turns = sorted(
        (at + turn * rng.uniform(0.8, 1.2) * (60 if quick else 400), at, "done" if turn else quick)
        for at, quick in enumerate(is_quick)
        for turn in range(2)
    )
    requests = [list(range(10 * at, 10 * at + 10)) for _, at, _ in turns]
    soon_or_late = [label for _, _, label in turns]
    returns = [label != "done" for label in soon_or_late]
    assert hits(requests, 500, soon_or_late) > 1.2 * hits(requests, 500, returns)


def test_a_label_may_change_its_meaning():
    requests = traffic.chats(2 * SIZE)
    labels = np.array(traffic.continued(requests)) ^ (np.arange(2 * SIZE) >= SIZE // 2)
    late = partial(hits, requests, 1000, since=3 * SIZE // 2)
    assert late(labels) > 1.1 * late()

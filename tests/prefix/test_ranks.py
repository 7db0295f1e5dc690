"""The same calls give the same answers, on every rank and in every process."""

import multiprocessing
from itertools import combinations

import numpy as np
import pytest

from .helpers import N, prompt, run_child
from .ranks import run_rank
from .server import Server

SPAWN = multiprocessing.get_context("spawn")
TROUBLES = {"held"}, {"damaged", "small"}, {"slow"}


@pytest.mark.parametrize("model", ["full", "groups"])
def test_ranks_with_their_own_delays_and_damage_agree(dev, tmp_path, monkeypatch, model):
    pipes, processes, inboxes = [[] for _ in TROUBLES], [], []
    for one, other in combinations(pipes, 2):
        ends = SPAWN.Pipe()
        one.append(ends[0])
        other.append(ends[1])
    try:
        for rank, troubles in enumerate(TROUBLES):
            monkeypatch.setenv("PYTHONHASHSEED", str(rank))
            inbox, outbox = SPAWN.Pipe(duplex=False)
            args = rank, pipes[rank], dev, model, tmp_path, troubles, outbox
            processes.append(SPAWN.Process(target=run_rank, args=args))
            processes[-1].start()
            outbox.close()
            inboxes.append(inbox)
        answers, hits = zip(*(inbox.recv() for inbox in inboxes), strict=True)
    finally:
        for process in processes:
            process.kill()
            process.join()
    assert answers[0] == answers[1] == answers[2]
    assert len(set(map(sum, hits))) == 1
    assert all(np.sum(hits, axis=0)), "some tier never had a hit"


SCRIPT = """
    import random
    cache, dice = kv.PagedCache(SPEC, 120, device="cpu"), random.Random(0)
    prefix = kv.PrefixCache(cache, model="tiny@1", shard=({rank}, 2))
    batch = kv.Batch(prefix, 1, 16, stream=s) if {batched} else None
    for _ in range(2000):
        tokens = numbered(number := int(60 * dice.random() ** 2), 2 + number % 9)
        with batch.open(tokens) if batch else prefix.open(tokens, stream=s) as seq:
            if batch:
                batch.commit(batch.poll(), [seq.num_cached], [len(tokens) - seq.num_cached])
            seq.publish(len(tokens))
        print(seq.num_cached)
"""


@pytest.mark.parametrize("batched", [False, True])
def test_eviction_depends_neither_on_the_shard_nor_on_the_hash_seed(batched):
    runs = [
        run_child(SCRIPT.format(rank=rank, batched=batched), env={"PYTHONHASHSEED": str(rank)})
        for rank in range(2)
    ]
    assert runs[0].stdout == runs[1].stdout, runs[0].stderr
    assert 200 < runs[0].stdout.split().count("0") < 1800


def test_agree_is_called_only_by_poll_and_only_while_a_load_may_come(s):
    calls = []

    def agree(values):
        calls.append(values.dtype)
        return values

    with Server(s, agree=agree) as server:
        assert [server.serve(prompt("ab")) for _ in range(2)] == [0, 2]
    with Server(s, host=8, agree=agree) as server:
        request = server.open(prompt("ab"))
        assert not calls
        assert server.poll() == [request]
        server.publish(server.run(request))
        assert (server.poll(), server.load(prompt("ab")), calls) == ([], 2, [np.int64])


@pytest.mark.parametrize(
    ("answer", "error", "message"),
    [
        (lambda values: None, ValueError, "element-wise minimum"),
        (lambda values: values[:1], ValueError, "element-wise minimum"),
        (lambda values: values * 2, ValueError, "element-wise minimum"),
        (lambda values: values - 1, RuntimeError, "different prompts"),
        (lambda values: 1 / 0, ZeroDivisionError, "zero"),
    ],
)
def test_a_failed_agreement_loses_no_sequence(s, answer, error, message):
    answers = [lambda values: values]
    with Server(s, host=8, agree=lambda values: answers[-1](values)) as server:
        server.serve(prompt("ab"))
        server.empty_device()
        requests = [server.open([1]), server.open(prompt("ab"))]
        answers.append(answer)
        with pytest.raises(error, match=message):
            server.poll()
        answers.pop()
        assert (server.poll(wait=True), requests[1].seq.num_cached) == (requests, 2 * N)

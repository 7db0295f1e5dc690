"""One tensor-parallel rank of `test_ranks`. All make the same calls, each with its own troubles."""

import os
import random
import time
import warnings
from contextlib import ExitStack

import numpy as np

import kvcuda as kv
from kvcuda.testing import hold

from .helpers import PATIENCE, N, block_files, prompt
from .server import FULL, STATE, Server, window

MODELS = {"full": [FULL], "groups": [FULL, window(6), STATE]}
NAMES = ["a" * 2 + f"{i:b}".replace("0", "x") + "z" * (i % 3) for i in range(12)]


def run_rank(rank, pipes, device, model, folder, troubles, results):
    """Sends every answer that it got, and where its hits were."""
    dice, luck = random.Random(0), random.Random(rank)
    s, answers, held = kv.Device(device).stream(), [], ExitStack()
    warnings.simplefilter("ignore", RuntimeWarning)

    def agree(values):
        answers.append(("agree", len(values)))
        for pipe in pipes:
            pipe.send(values)
        assert all(pipe.poll(PATIENCE) for pipe in pipes), "another rank did not call agree"
        return np.min([values, *(pipe.recv() for pipe in pipes)], axis=0)

    specs = MODELS[model]
    options = {"disk": folder / str(rank), "shard": (rank, 3), "agree": agree, "specs": specs}
    options["pool"] = 14 * sum(spec.block_bytes for spec in specs)
    with Server(s, **options) as server:
        for names in NAMES:
            server.serve(prompt(names))
    if "damaged" in troubles:
        for path in block_files(folder / str(rank))[5::6]:
            path.unlink()
    if "slow" in troubles:
        real = os.preadv
        os.preadv = lambda *args: time.sleep(luck.random() * 0.004) or real(*args)

    with Server(s, host=3 if "small" in troubles else 40, **options) as server, held:
        running, todo = [], [dice.choice(NAMES) for _ in range(40)]
        while todo or running or server.waiting:
            if "held" in troubles and luck.random() < 0.3:
                held.close()
                if luck.random() < 0.5:
                    held.enter_context(hold(s, PATIENCE))
            if todo and len(running) + len(server.waiting) < 4:
                server.open(prompt(todo.pop()), timeout=dice.choice([None, None, None, 0.002]))
            running += (ready := server.poll())
            answers.append(
                [(len(each.tokens), each.seq.num_cached, each.seq.stops) for each in ready]
            )
            starts = [each.num_valid for each in running]
            ends = [
                min([start + 2 * N, *(stop for stop in each.seq.stops if stop > start)])
                for each, start in zip(running, starts, strict=True)
            ]
            feeds = [each.tokens[a:b] for each, a, b in zip(running, starts, ends, strict=True)]
            count = server.batch.fit([each.seq for each in running], starts, list(map(len, feeds)))
            server.step(running[:count], starts[:count], feeds[:count])
            answers.append(
                (count, server.prefix.num_free_blocks, [each.seq.blocks for each in running])
            )
            for i, each in reversed(list(enumerate(running))):
                if each.num_valid == len(each.tokens) or i == len(running) - 1 >= count:
                    server.publish(each)
                    running.pop(i).seq.close()
            if not running:
                time.sleep(0.001)
        held.close()
    results.send((answers, server.hits))

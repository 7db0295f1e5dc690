"""Made-up traffic of several kinds. A request is a list of block ids, each with one parent."""

from itertools import count

import numpy as np


def length(rng, median):
    return int(np.clip(rng.lognormal(np.log(median), 1), 1, 200))


def chats(size, seed=0, think=60, goes_on=lambda new: 0.55):
    """A chat starts in each unit of time. `goes_on` gives the chance of another turn."""
    rng, ids, turns = np.random.default_rng(seed), count(100), []
    for start in range(size):
        blocks, time, new = [min(int(rng.zipf(1.5)), 20)], start, length(rng, 10)
        while time < size and len(blocks) < 300:
            blocks = blocks + [next(ids) for _ in range(new)]
            turns.append((time, blocks))
            if rng.random() > goes_on(new):
                break
            time, new = time + rng.lognormal(np.log(think), 1), length(rng, 4)
    return [blocks for _, blocks in sorted(turns)[:size]]


def documents(size, seed=0, drift=0):
    """Questions about popular documents. With `drift`, other ones become popular that often."""
    rng, ids = np.random.default_rng(seed), count(10**7)
    lengths, weights = [length(rng, 12) for _ in range(2000)], 1 / np.arange(1, 2001)
    picks = rng.choice(2000, size, p=weights / weights.sum())
    picks = (picks + (np.arange(size) // drift * 300 if drift else 0)) % 2000
    return [[*range(1000 * at, 1000 * at + lengths[at]), next(ids)] for at in picks.tolist()]


def recent(size, seed=0):
    """The more recent a prompt, the likelier its return, so that nothing beats LRU."""
    rng, ids, stack, requests = np.random.default_rng(seed), count(), [], []
    for _ in range(size):
        if (depth := int(rng.exponential(100))) < len(stack) and rng.random() < 0.6:
            stack.insert(0, stack.pop(depth))
        else:
            stack.insert(0, [next(ids) for _ in range(length(rng, 12))])
        requests.append(stack[0])
    return requests


def loop(size, seed=0):
    rng = np.random.default_rng(seed)
    prompts = [list(range(1000 * at, 1000 * at + length(rng, 12))) for at in range(200)]
    return [prompts[turn % 200] for turn in range(size)]


def continued(requests):
    """Whether a later request has all of each one."""
    last = {block: at for at, blocks in enumerate(requests) for block in blocks}
    return [last[blocks[-1]] > at for at, blocks in enumerate(requests)]

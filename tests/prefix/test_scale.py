"""The cost of an index of up to a million blocks."""

import json

import pytest

from ..marks import long
from .helpers import run_child

SCRIPT = """
    import json, os, pathlib, time

    def rss():
        pages = pathlib.Path("/proc/self/statm").read_text().split()[1]
        return int(pages) * os.sysconf("SC_PAGE_SIZE")

    def tokens(number):
        return np.full(LENGTH * 16 + 1, number, np.int32)

    def filled(cache):
        prefix = kv.PrefixCache(cache, model="tiny@1")
        for number in range(cache.num_blocks // LENGTH * 11 // 10):  # It has begun to evict.
            with prefix.open(tokens(number), stream=s) as seq:
                seq.publish(seq.num_tokens)
        return prefix, number

    def seconds(prefix, number, cached):
        prompt, start = tokens(number), time.thread_time()
        seq = prefix.open(prompt, stream=s)
        took = time.thread_time() - start
        assert seq.num_cached == cached
        seq.publish(seq.num_tokens)
        seq.close()
        prefix.num_free_blocks
        return took

    LENGTH, spec = 50, kv.CacheSpec(1, 1, 1, 16, "float8_e5m2")
    caches = [kv.PagedCache(spec, size + 1, device="cpu") for size in (1000, BLOCKS)]
    small = filled(caches[0])
    before = rss()
    large = filled(caches[1])
    manager = large[0]._tiers.groups[0].manager
    figures = {"bytes": (rss() - before) / BLOCKS, "indexed": len(manager)}
    # The two take turns, so that both meet the same noise. Each miss evicts a whole prompt.
    times = [
        [(seconds(prefix, last + i, 0), seconds(prefix, last + i, LENGTH * 16))
         for prefix, last in (small, large)]
        for i in range(1, 300)
    ]
    figures["small"], figures["large"] = np.quantile(times, 0.25, axis=0).tolist()
    print(json.dumps(figures))
"""


@pytest.fixture(scope="module", params=[100_000, long(1_000_000)])
def figures(request):
    result = run_child(SCRIPT.replace("BLOCKS", str(request.param)))
    assert result.returncode == 0, result.stderr
    figures = json.loads(result.stdout)
    assert figures["indexed"] == request.param
    return figures


def test_the_index_takes_under_400_bytes_a_block(figures):
    assert 32 < figures["bytes"] < 400


def test_a_miss_and_a_hit_cost_at_most_twice_what_they_do_with_a_thousand(figures):
    for small, large in zip(figures["small"], figures["large"], strict=True):
        assert large <= 2 * small

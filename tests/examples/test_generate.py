import importlib
import multiprocessing
import os
import re
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import kvcuda as kv

from ..helpers import run_python
from ..marks import needs_hub
from .helpers import (
    CROWD,
    EXAMPLES,
    GREEDY,
    attend,
    column,
    counts,
    engine,
    generate,
    logits_with_no_cache,
    ranks,
    run_generate,
    run_main,
    tokens_of,
)

NEO_PROMPT = (
    "On day 1, an engineer repaired 49 bicycles near the mill. On day 2, a sailor counted 62 "
    "baskets near the school. On day 3, an engineer sold 62 bicycles near the bridge. Then"
)


def tokens_with_no_cache(folder, prompts, count):
    model, results = generate.load_model(str(folder)), []
    for prompt in prompts:
        tokens, new = [ord(letter) - ord("a") for letter in prompt], []
        while len(new) < count and not model.end_tokens.intersection(new):
            new.append(int(logits_with_no_cache(model, tokens + new).argmax()))
        results.append(new)
    return results


@needs_hub
@pytest.mark.parametrize(
    "flags", ["--draft=3", pytest.param("--ranks=3 --chunk=3", marks=pytest.mark.long)]
)
def test_the_real_model_gives_the_tokens_of_transformers(dev, flags):
    found = tokens_of(dev, GREEDY, "--max-new-tokens", 24, *flags.split())
    assert found == [[int(token) for token in text.split()] for text in GREEDY.values()]


@pytest.mark.parametrize("flags", ["", "--chunk=1", "--chunk=7 --draft=2", "--draft=50"])
def test_chunks_and_drafts_change_no_token(dev, tiny, flags):
    prompts = ["b", "kvcuda" * 50, "paged", "cache", *CROWD]
    found = tokens_of(dev, prompts, "--model", tiny, "--max-new-tokens", 40, *flags.split())
    assert found == tokens_with_no_cache(tiny, prompts, 40)
    assert len(set(map(len, found))) > 2, "prompts must leave the batch at different steps"


@pytest.mark.parametrize("flags", ["", "--chunk=9 --draft=3", "--draft=3 --ranks=2"])
def test_preempted_requests_resume_from_the_host(dev, tiny, flags):
    flags = "--model", tiny, "--max-new-tokens=40", "--gpu-blocks=6", *flags.split()
    result = run_generate(dev, CROWD, *flags)
    assert column(result) == tokens_with_no_cache(tiny, CROWD, 40)
    assert column(result, "cached_tokens") == [0] * len(CROWD)
    assert counts(result).keys() >= {"swaps", "tokens from the host"}
    assert all(counts(result).values()), result.stderr


def test_prefixes_are_reused_within_a_run_and_across_runs(dev, tiny, tmp_path):
    prompts = ["paged" * 8 + "cache", "paged" * 8 + "blocks" * 2, "paged" * 6 + "kv"] * 2

    def run(model, *flags):
        result = run_generate(dev, prompts, "--model", model, "--disk", tmp_path / "kv", *flags)
        return column(result), column(result, "cached_tokens")

    expected = tokens_with_no_cache(tiny, prompts, 24)
    assert run(tiny) == (expected, [0, 32, 16, 32, 48, 16])
    assert run(tiny, "--draft=2") == (expected, [32, 48, 16] * 2)
    assert run(tiny, "--gpu-blocks=8")[0] == expected

    retrained = shutil.copytree(tiny, tmp_path / "model")
    weights = load_file(tiny / "model.safetensors")
    save_file({name: -weight for name, weight in weights.items()}, retrained / "model.safetensors")
    assert run(retrained)[1][0] == 0


def test_ranks_reuse_their_own_heads_from_one_disk(host, tiny, tmp_path):
    prompts, flags = ["paged" * 8], ["--model", tiny, "--disk", tmp_path, "--json", "--device=cpu"]
    expected = tokens_with_no_cache(tiny, prompts, 24)
    first = run_python(
        EXAMPLES / "generate.py", *flags, "--ranks=2", "--prompt", *prompts, path=EXAMPLES
    )
    second = run_generate(host, prompts, *flags, "--ranks=2")
    assert (column(first), column(first, "cached_tokens")) == (expected, [0])
    assert (column(second), column(second, "cached_tokens")) == (expected, [32])


@needs_hub
def test_gpt_neo_gives_the_tokens_of_transformers(dev):
    flags = "--model=EleutherAI/gpt-neo-125m", "--max-new-tokens=8", "--draft=4"
    assert tokens_of(dev, [NEO_PROMPT], *flags) == [[319, 1110, 604, 11, 281, 11949, 2702, 8190]]


def test_the_tiny_gpt_neo_would_show_a_window_that_is_off_by_one(neo):
    model, tokens = generate.load_model(str(neo)), list(range(26)) * 3
    right = logits_with_no_cache(model, tokens, 50).argmax(axis=1)
    model.windows = [None, 22] * 2
    assert np.count_nonzero(right != logits_with_no_cache(model, tokens, 50).argmax(axis=1)) > 5


def test_a_window_shows_a_token_itself_and_those_just_before():
    ones, values = np.ones((6, 1, 1)), np.arange(6.0).reshape(6, 1, 1)
    assert attend(ones[1:], ones, values, window=3).ravel().tolist() == [0.5, 1, 2, 3, 4]


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--chunk=5 --draft=3",
        pytest.param("--chunk=1", marks=pytest.mark.long),
        pytest.param("--draft=30 --ranks=4", marks=pytest.mark.long),
    ],
)
def test_global_and_local_layers_run_from_one_pool(dev, neo, flags):
    prompts = ["b", "kvcuda" * 12, "paged" * 4]
    found = tokens_of(dev, prompts, "--model", neo, "--max-new-tokens=30", *flags.split())
    assert found == tokens_with_no_cache(neo, prompts, 30)


def test_a_pool_too_small_for_the_local_layers_at_full_length_is_enough(dev, neo):
    prompts, flags = ["kvcuda" * 130], ("--model", neo, "--pool-mib=1", "--max-new-tokens=3")
    assert tokens_of(dev, prompts, *flags) == tokens_with_no_cache(neo, prompts, 3)
    result = run_generate(dev, ["kvcuda" * 165], *flags)
    assert "too small for one of the prompts alone" in result.stderr


def test_requests_preempted_from_a_pool_resume_from_the_host(dev, neo):
    result = run_generate(dev, CROWD, "--model", neo, "--max-new-tokens=40", "--gpu-blocks=5")
    assert column(result) == tokens_with_no_cache(neo, CROWD, 40)
    assert min(counts(result)[name] for name in ("swaps", "tokens from the host")) > 0


@pytest.mark.parametrize("flags", ["", pytest.param("--ranks=2", marks=pytest.mark.long)])
def test_the_disk_keeps_both_kinds_of_layer(dev, neo, tmp_path, flags):
    prompts = ["kvcuda" * 12, "paged" * 8]
    flags = "--model", neo, "--disk", tmp_path, "--draft=2", "--chunk=20", *flags.split()
    expected = tokens_with_no_cache(neo, prompts, 24)
    for cached in [0, 0], [64, 32]:
        result = run_generate(dev, prompts, *flags)
        assert (column(result), column(result, "cached_tokens")) == (expected, cached)


def test_a_llama_runs_from_a_pool_too(dev, tiny):
    found = tokens_of(dev, CROWD, "--model", tiny, "--pool-mib=1")
    assert found == tokens_with_no_cache(tiny, CROWD, 24)


def test_a_hit_restores_the_recurrent_state(dev):
    """The example itself compares its tokens with those of a run with no cache."""
    result = run_main("recurrent", "--device", "cpu" if dev.ordinal is None else 0)
    assert result.returncode == 0, result.stderr
    assert re.findall(r"(\d+) of 100 cached", result.stdout) == ["0", "96", "0", "48"]


def test_the_recurrent_example_notices_a_wrong_state(monkeypatch):
    runner = importlib.import_module("recurrent").HybridRunner
    run, starts = runner.run, []

    def forget_the_state(self, step, tokens, wanted):
        starts.append(step.positions.numpy()[0])
        if starts[-2:] == [106, 96]:  # The first prompt's last step, and then the hit.
            slot = step.groups[1].state_slots.numpy()[0]
            self.states[slot].copy_from(np.zeros(32, "f"), stream=self.stream)
        return run(self, step, tokens, wanted)

    monkeypatch.setattr(runner, "run", forget_the_state)
    result = run_main("recurrent", "--device=cpu")
    assert "other tokens" in result.stderr
    assert result.stdout.splitlines()[-1].startswith("the same again")


def fail(group):
    group.all_gather(0)
    raise MemoryError("no room")


def die(group):
    group.all_gather(0)
    if group.rank == 2:
        os._exit(1)
    group.all_gather(0)


@pytest.mark.parametrize(
    ("others", "message"), [(fail, "rank 1 failed: MemoryError: no room"), (die, "rank has died")]
)
def test_a_rank_that_ends_early_ends_the_others(others, message):
    with pytest.raises(RuntimeError, match=message):
        ranks.run_ranks(3, lambda group: [group.all_gather(0) for _ in range(2)], others)
    assert not multiprocessing.active_children()


class Counter:
    """A runner for the model whose next token is the last plus one, modulo 10."""

    def __init__(self):
        self.steps = []

    def padding(self, num_tokens):
        return {}

    def run(self, step, tokens, wanted):
        self.steps.append(np.diff(step.query_starts.numpy()).tolist())
        return [(tokens[index] + 1) % 10 for index in wanted]


def count_on(host, prompts, max_new_tokens, max_rows=8, num_blocks=32, **options):
    """The new tokens, and how many tokens each row had at each step."""
    cache = kv.PagedCache(kv.CacheSpec(1, 1, 4, 16, "float32"), num_blocks, device=host)
    with kv.PrefixCache(cache, model="counter") as prefix:
        batch = kv.Batch(prefix, max_rows=max_rows, max_blocks=8, stream=host.stream())
        runner = Counter()
        requests = engine.Engine(batch, runner, **options).generate(prompts, max_new_tokens)
    return [request.generated for request in requests], runner.steps


def test_a_step_mixes_decoding_with_as_many_prompts_as_fit(host):
    prompts = [[1] * 3, [2] * 4, [3] * 20, [4]]
    new, steps = count_on(host, prompts, 3, max_rows=3, chunk=10)
    assert new == [[2, 3, 4], [3, 4, 5], [4, 5, 6], [5, 6, 7]]
    assert steps == [[3, 4, 3], [1, 1, 8], [1, 1, 8], [1, 1], [1, 1], [1, 1]]


def test_right_drafts_save_steps_and_stop_at_the_end(host):
    prompt = [*range(10), 0]
    assert count_on(host, [prompt], 7, chunk=99, draft=4) == ([[1, 2, 3, 4, 5, 6, 7]], [[15], [2]])
    assert count_on(host, [prompt], 7, chunk=99, draft=4, end_tokens={3}) == ([[1, 2, 3]], [[15]])


def test_a_request_that_can_never_fit_raises(host):
    with pytest.raises(kv.CacheFullError):
        count_on(host, [[1], [2] * 40], 3, num_blocks=2, chunk=16)


def test_a_lone_request_waits_for_the_blocks_that_sends_hold(host):
    class Prefill(engine.Engine):
        def finish(self, seq, request):
            endpoint.send(seq, "absent", request_id=request.id, timeout=0.2)
            super().finish(seq, request)

    cache = kv.PagedCache(kv.CacheSpec(1, 1, 4, 16, "float32"), 3, device=host)
    with (
        kv.PrefixCache(cache, model="counter") as prefix,
        kv.Endpoint(cache, "prefill", model="counter") as endpoint,
    ):
        batch = kv.Batch(prefix, max_rows=8, max_blocks=8, stream=host.stream())
        prefill = Prefill(batch, Counter(), chunk=16)
        requests = prefill.generate([[n] * 40 for n in range(3)], 1)
        assert [request.generated for request in requests] == [[1], [2], [3]]
        with pytest.raises(kv.CacheFullError, match="an empty cache would refuse too"):
            prefill.generate([[4] * 49], 1)


def test_no_new_tokens(host, tiny):
    assert tokens_of(host, ["paged"], "--model", tiny, "--max-new-tokens=0") == [[]]


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "int8"])
def test_narrow_caches_agree_across_devices(gpu, host, tiny, dtype):
    flags = ["paged", "cache"], "--model", tiny, "--dtype", dtype
    assert tokens_of(gpu, *flags) == tokens_of(host, *flags)


@pytest.mark.long
@needs_hub
@pytest.mark.parametrize(("dtype", "same"), [("int8", 8), ("float4_e2m1fn", 1)])
def test_quantised_pages_keep_the_first_tokens(dev, dtype, same):
    prompt = "The capital of France is"
    (tokens,) = tokens_of(dev, [prompt], "--dtype", dtype, "--max-new-tokens", same)
    assert tokens == list(map(int, GREEDY[prompt].split()[:same]))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--prompt=b", "--dtype=float4_e2m1fn"], "head_dim is 8, but float4_e2m1fn needs a"),
        (["--prompt="], "a prompt is empty"),
        (["--prompt=\udcff"], "not valid UTF-8"),
        (["--prompt=b", "--max-new-tokens=400"], "passes the model's 400"),
        (["--max-new-tokens=-1"], "must be 0 or more"),
        (["--chunk=0"], "--chunk is 0, but must be 1 or more"),
        (["--draft=-1"], "--draft is -1, but must be 0 or more"),
        (["--ranks=0"], "--ranks is 0, but must be 1 or more"),
        (["--pool-mib=0"], "--pool-mib is 0, but must be 1 or more"),
        (["--pool-mib=1", "--gpu-blocks=9"], "give only one"),
        (["--ranks=3"], "must divide the model's 2 KV heads"),
        (["--prompt=b", "--gpu-blocks=1"], "alone may need 2"),
        (["--prompt=b", "--disk=/dev/null/kv"], "cannot store blocks in"),
        (["--device=gpu"], "device must be"),
        (["--model=./nowhere"], "no such folder"),
    ],
)
def test_bad_flags(host, tiny, flags, message):
    result = run_generate(host, [], "--model", tiny, *flags)
    assert (result.returncode, result.stdout) == (1, "")
    assert message in result.stderr


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_truncated_file_is_named(host, tiny, tmp_path, name):
    shutil.copytree(tiny, tmp_path, dirs_exist_ok=True)
    os.truncate(tmp_path / name, 100)
    assert name in run_generate(host, [], "--model", tmp_path).stderr.splitlines()[-1]

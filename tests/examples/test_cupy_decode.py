"""The engine on CuPy's kernels and graphs, against the NumPy model."""

import importlib
from types import SimpleNamespace

import numpy as np
import pytest

import kvcuda as kv

from ..helpers import run_python
from .helpers import (
    CROWD,
    EXAMPLES,
    column,
    counts,
    engine,
    logits_with_no_cache,
    run_main,
    tokens_of,
)

# No size is a multiple of what its kernel takes at a time.
SHAPE = {
    "num_hidden_layers": 3,
    "hidden_size": 240,
    "intermediate_size": 100,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "vocab_size": 1100,
    "max_position_embeddings": 100,
}


@pytest.fixture
def examples(gpu):
    pytest.importorskip("cupy")
    return SimpleNamespace(**vars(importlib.import_module("cupy_compare")))


@pytest.mark.parametrize("setup", ["on_kvcuda", "on_cupy"])
def test_every_step_has_the_logits_of_numpy_with_no_cache(examples, setup):
    model, rng = examples.RandomLlama(SHAPE), np.random.default_rng(1)
    prompts = [rng.integers(1100, size=n).tolist() for n in (1, 16, 45, 15, 2, 3, 31, 9, 4)]
    prompts.append([5, 6, 7] * 4)  # It is sure to get drafts.
    on_gpu, sizes = examples.GpuLlama(model), set()

    class Checked(engine.Engine):
        def advance(self, plan, sampled):
            size = self.runner.round_up(sum(len(work.tokens) for work in plan))
            sizes.add(size)
            found = self.runner.graphs[size][1].logits.get()[: len(sampled)]
            assert sampled == found.argmax(axis=1).tolist()
            for work in plan:
                if count := work.num_samples:
                    tokens = self.running[work.seq].tokens + work.drafts
                    expected = logits_with_no_cache(model, tokens, count)
                    np.testing.assert_allclose(found[:count], expected, atol=1e-3)
                    found = found[count:]
            super().advance(plan, sampled)

    spec = kv.CacheSpec(model.num_layers, model.num_kv_heads, model.head_dim, 16, "float32")
    with (
        examples.cupy.cuda.Stream(non_blocking=True),
        getattr(examples, setup)(spec, len(prompts), 5, 27) as (cache, batch),
    ):
        runner = examples.GraphRunner(on_gpu, cache, batch, draft=2)
        checked = Checked(batch, runner, chunk=27, draft=2, end_tokens=range(70))
        lengths = {len(request.generated) for request in checked.generate(prompts, 20)}
    assert len(lengths) > 2, "rows must leave the batch at different steps"
    assert max(lengths) == 20
    assert len(sizes) > 2, "several graphs must run"
    assert checked.num_drafted


def test_drafts_preemption_and_the_host_tier_give_the_host_devices_tokens(examples, host, tiny):
    flags = "--model", tiny, "--max-new-tokens=40"
    tight = "--draft=3", "--chunk=24", "--gpu-blocks=6", "--json"
    result = run_main("cupy_decode", *flags, *tight, *(f"--prompt={text}" for text in CROWD))
    assert column(result) == tokens_of(host, CROWD, *flags)
    for name in "drafts accepted", "drafts rejected", "swaps", "tokens from the host":
        assert counts(result)[name] > 0, result.stderr


def test_a_model_folder_gives_the_tokens_of_the_numpy_example(examples, host, tiny):
    prompts, flags = (
        ["b", "kvcuda" * 50, "paged", "cache"],
        ["--model", tiny, "--max-new-tokens=40"],
    )
    result = run_main("cupy_decode", "--json", *flags, *(f"--prompt={text}" for text in prompts))
    assert column(result) == tokens_of(host, prompts, *flags)


def test_the_comparison_prints_a_line_for_each_batch(examples, tiny):
    result = run_main("cupy_compare", "--model", tiny, "--batch", 1, 3, "--steps=20")
    assert result.returncode == 0, result.stderr
    assert [line.split()[0] for line in result.stdout.splitlines()[-2:]] == ["1", "3"]


@pytest.mark.parametrize("name", ["cupy_decode", "cupy_compare"])
def test_with_no_cupy_or_no_gpu_it_says_so(name):
    result = run_python(EXAMPLES / f"{name}.py", path=EXAMPLES, env={"CUDA_VISIBLE_DEVICES": ""})
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr.startswith(("This example needs cupy", "error: ")), result.stderr

"""The CuPy decode loop against the NumPy model."""

import importlib
import json
from types import SimpleNamespace

import numpy as np
import pytest

from .helpers import run_python
from .test_examples import EXAMPLES, tiny, tokens_of  # noqa: F401  A fixture.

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
def examples(gpu, monkeypatch):
    pytest.importorskip("cupy")
    monkeypatch.syspath_prepend(EXAMPLES)
    names = "llama", "cupy_llama", "cupy_decode", "cupy_compare"
    return SimpleNamespace(
        **{k: v for n in names for k, v in vars(importlib.import_module(n)).items()}
    )


def run_example(name, *flags):
    return run_python(EXAMPLES / f"{name}.py", *flags, path=EXAMPLES)


@pytest.mark.parametrize("pages", ["KvcudaPages", "IndexedPages"])
def test_every_step_has_the_logits_of_numpy_with_no_cache(examples, pages):
    model, rng = examples.RandomLlama(SHAPE), np.random.default_rng(1)
    prompts = [rng.integers(1100, size=n).tolist() for n in (1, 16, 45, 15, 2, 3, 31, 9, 4)]
    model.end_tokens = set(range(70))
    decoder = examples.Decoder(examples.GpuLlama(model), prompts, 20, getattr(examples, pages))

    def logits_after(tokens):
        def attention(layer, q, k, v):
            return examples.attend(q, k, v)

        return model.forward(np.array(tokens), np.arange(len(tokens)), [-1], attention)[0]

    for prompt, generated in zip(prompts, decoder.generated, strict=True):
        assert generated == [logits_after(prompt).argmax()]
    while rows := decoder.rows:
        expected = np.stack([logits_after(prompts[row] + decoder.generated[row]) for row in rows])
        decoder.step()
        found = decoder.batch.logits.get()[: len(rows)]
        np.testing.assert_allclose(found, expected, atol=1e-3)
        assert [decoder.generated[row][-1] for row in rows] == found.argmax(axis=1).tolist()
    lengths = set(map(len, decoder.generated))
    assert len(lengths) > 2, "rows must leave the batch at different steps"
    assert max(lengths) == 20


def test_a_model_folder_gives_the_tokens_of_the_numpy_example(examples, host, tiny):  # noqa: F811
    prompts, flags = (
        ["b", "kvcuda" * 50, "paged", "cache"],
        ["--model", tiny, "--max-new-tokens=40"],
    )
    result = run_example("cupy_decode", "--json", *flags, *(f"--prompt={text}" for text in prompts))
    assert result.returncode == 0, result.stderr
    found = [json.loads(line)["token_ids"] for line in result.stdout.splitlines()]
    assert found == tokens_of(host, prompts, *flags)


def test_the_comparison_prints_a_line_for_each_batch(examples, tiny):  # noqa: F811
    result = run_example("cupy_compare", "--model", tiny, "--batch", 1, 3, "--steps=20")
    assert result.returncode == 0, result.stderr
    assert [line.split()[0] for line in result.stdout.splitlines()[-2:]] == ["1", "3"]


@pytest.mark.parametrize("name", ["cupy_decode", "cupy_compare"])
def test_with_no_cupy_or_no_gpu_it_says_so(name):
    result = run_python(EXAMPLES / f"{name}.py", path=EXAMPLES, env={"CUDA_VISIBLE_DEVICES": ""})
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr.startswith(("This example needs cupy", "error: ")), result.stderr

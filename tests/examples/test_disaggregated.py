import json
import os
import re

import pytest

from ..helpers import run_python
from ..marks import long
from .helpers import EXAMPLES, GREEDY, tokens_of


def run(dev, prompts, *flags):
    flags += "--device", "cpu" if dev.ordinal is None else 0, "--json"
    flags += tuple(f"--prompt={prompt}" for prompt in prompts)
    return run_python(EXAMPLES / "disaggregated.py", *flags, path=EXAMPLES)


def tokens(result):
    assert result.returncode == 0, result.stderr
    return [json.loads(line)["token_ids"] for line in result.stdout.splitlines()]


def received(result):
    """Bytes by request and rank. Decode computes what does not arrive, so tokens cannot tell."""
    found = re.findall(r"^decode-\d+ received ([\d,]+) bytes by \w+ staging$", result.stderr, re.M)
    return sorted(int(count.replace(",", "")) for count in found)


@pytest.mark.parametrize(
    ("dev", "ranks", "dtype"),
    [("host", 2, "bfloat16"), long("host", 4, "bfloat16"), ("gpu", 2, "float8_e4m3fn")],
    indirect=["dev"],
)
def test_it_gives_the_tokens_of_generate(dev, tiny, ranks, dtype):
    prompts, flags = ["kvcuda" * 9, "b", "paged"], ("--model", tiny, "--dtype", dtype)
    result = run(dev, prompts, *flags, "--decode-ranks", ranks)
    assert tokens(result) == tokens_of(dev, prompts, *flags)
    assert [count > 0 for count in received(result)] == [False] * ranks + [True] * 2 * ranks


@pytest.mark.parametrize("dtype", ["float32", long("int8")])
def test_gpt_neo_sends_only_the_live_blocks_of_its_windows(dev, neo, dtype):
    prompts = ["kvcuda" * 100, "paged" * 4]  # The first takes two chunks.
    flags = "--model", neo, "--dtype", dtype, "--max-new-tokens=40"
    result = run(dev, prompts, *flags, "--decode-ranks=2")
    assert tokens(result) == tokens_of(dev, prompts, *flags)
    row = 2 * 2 * 2 * {"float32": 64, "int8": 20}[dtype]  # A group's layers, K and V, and heads.
    assert received(result) == [(32 + 32) * row] * 2 + [(608 + 32) * row] * 2


@pytest.mark.long
def test_decode_does_not_receive_its_own_hit(host, tiny):
    prompts, flags = ["kvcuda" * 12] * 2, ("--model", tiny)
    result = run(host, prompts, *flags, "--decode-ranks=1")
    assert tokens(result) == tokens_of(host, prompts, *flags)
    row = 2 * 2 * 2 * 32  # Layers, K and V, and heads.
    assert received(result) == [(80 - 64) * row, 80 * row]


@pytest.mark.long
def test_no_new_tokens(host, tiny):
    assert tokens(run(host, ["paged"], "--model", tiny, "--max-new-tokens=0")) == [[]]


@pytest.mark.long
@pytest.mark.skipif(bool(os.environ.get("HF_HUB_OFFLINE")), reason="needs the model from the hub")
def test_the_real_model_gives_the_tokens_of_transformers(host):
    prompt, expected = next(iter(GREEDY.items()))
    found = tokens(run(host, [prompt], "--max-new-tokens", 5, "--decode-ranks", 3))
    assert found == [[int(token) for token in expected.split()[:5]]]


@pytest.mark.parametrize(("ranks", "message"), [(3, "among 3 ranks"), (0, "from 1 to 16")])
def test_ranks_that_cannot_share_the_heads_are_refused(host, tiny, ranks, message):
    result = run(host, ["b"], "--model", tiny, "--decode-ranks", ranks)
    assert (result.returncode != 0, result.stdout) == (True, "")
    assert message in result.stderr
    assert "Traceback" not in result.stderr

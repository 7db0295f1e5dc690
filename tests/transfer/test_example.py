import json
import os

import pytest

from ..helpers import run_python
from ..marks import long
from ..test_examples import EXAMPLES, GREEDY, tiny, tokens_of  # noqa: F401


def run(dev, prompts, *flags):
    flags += "--device", "cpu" if dev.ordinal is None else 0, "--json"
    flags += tuple(f"--prompt={prompt}" for prompt in prompts)
    return run_python(EXAMPLES / "disaggregated.py", *flags, path=EXAMPLES)


def tokens(result):
    assert result.returncode == 0, result.stderr
    return [json.loads(line)["token_ids"] for line in result.stdout.splitlines()]


@pytest.mark.parametrize(
    ("dev", "ranks", "dtype"),
    [("host", 2, "bfloat16"), long("host", 4, "bfloat16"), ("gpu", 2, "float8_e4m3fn")],
    indirect=["dev"],
)
def test_it_gives_the_tokens_of_generate(dev, tiny, ranks, dtype):  # noqa: F811
    prompts, flags = ["kvcuda" * 9, "b", "paged"], ("--model", tiny, "--dtype", dtype)
    result = run(dev, prompts, *flags, "--decode-ranks", ranks)
    assert tokens(result) == tokens_of(dev, prompts, *flags)
    assert result.stderr.count(" received ") == ranks * len(prompts)


@pytest.mark.long
@pytest.mark.skipif(bool(os.environ.get("HF_HUB_OFFLINE")), reason="needs the model from the hub")
def test_the_real_model_gives_the_tokens_of_transformers(host):
    prompt, expected = next(iter(GREEDY.items()))
    found = tokens(run(host, [prompt], "--max-new-tokens", 5, "--decode-ranks", 3))
    assert found == [[int(token) for token in expected.split()[:5]]]


@pytest.mark.parametrize(("ranks", "message"), [(3, "among 3 ranks"), (0, "from 1 to 16")])
def test_ranks_that_cannot_share_the_heads_are_refused(host, tiny, ranks, message):  # noqa: F811
    result = run(host, ["b"], "--model", tiny, "--decode-ranks", ranks)
    assert (result.returncode != 0, result.stdout) == (True, "")
    assert message in result.stderr
    assert "Traceback" not in result.stderr

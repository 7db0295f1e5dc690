"""Imports the examples, runs them and reads what they print."""

import contextlib
import importlib
import io
import json
import re
import subprocess
import sys
from unittest import mock

import numpy as np

from ..helpers import ROOT

EXAMPLES = ROOT / "examples"
sys.path.append(str(EXAMPLES))
engine, generate, ranks = map(importlib.import_module, ("engine", "generate", "ranks"))
attend = importlib.import_module("model").attend

# Greedy tokens from transformers 5.27 in float32, with no chat template or special tokens.
GREEDY = {
    "The capital of France is": "7042 30 7042 314 260 3995 2240 281 4649 284 260 3575 282 260 3432 "
    "6151 282 260 414 11602 367 7042 30 198",
    "def fibonacci(n):\n": "3725 198 198 1348 1517 2933 354 15328 2179 94 80 347 3007 284 6765 260 "
    "304 373 24681 46477 1230 30 657 2925",
}

# The tiny model gives each of these 40 new tokens without ending, so each grows to 5 blocks.
CROWD = ["blocks" * 5, "tensor" * 5, "layer" * 6, "draft" * 6]


def run_main(name, *flags):
    """Run an example as a shell would, but in this process, which is quicker."""
    argv, out, err, code = [name, *map(str, flags)], io.StringIO(), io.StringIO(), 0
    with (
        mock.patch.object(sys, "argv", argv),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        try:
            importlib.import_module(name).main()
        except SystemExit as end:
            code = 1
            print(end.code, file=err)
    return subprocess.CompletedProcess(argv, code, out.getvalue(), err.getvalue())


def run_generate(dev, prompts, *flags):
    flags = "--device", "cpu" if dev.ordinal is None else 0, "--json", *flags
    return run_main("generate", *flags, *(f"--prompt={prompt}" for prompt in prompts))


def column(result, name="token_ids"):
    assert result.returncode == 0, result.stderr
    return [json.loads(line)[name] for line in result.stdout.splitlines()]


def counts(result):
    return {name: int(n) for name, n in re.findall(r"^([a-z ]+): (\d+)$", result.stderr, re.M)}


def tokens_of(dev, prompts, *flags):
    result = run_generate(dev, prompts, *flags)
    assert column(result, "prompt") == list(prompts)
    assert dev.name in result.stderr
    return column(result)


def logits_with_no_cache(model, tokens, count=1):
    """Those of the last `count` tokens."""

    def attention(layer, q, k, v):
        return attend(q, k, v, model.windows[layer])

    positions = np.arange(len(tokens))
    return model.forward(np.array(tokens), positions, positions[-count:], attention)

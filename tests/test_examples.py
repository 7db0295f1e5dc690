import json
import os
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import kvcuda as kv

from .helpers import ROOT, run_python

EXAMPLES = ROOT / "examples"

# Greedy tokens from transformers 5.27 in float32, with no chat template or special tokens.
GREEDY = {
    "The capital of France is": "7042 30 7042 314 260 3995 2240 281 4649 284 260 3575 282 260 3432 "
    "6151 282 260 414 11602 367 7042 30 198",
    "def fibonacci(n):\n": "3725 198 198 1348 1517 2933 354 15328 2179 94 80 347 3007 284 6765 260 "
    "304 373 24681 46477 1230 30 657 2925",
}


def run_generate(*flags, prompts=()):
    flags += tuple(f"--prompt={prompt}" for prompt in prompts)
    return run_python(EXAMPLES / "generate.py", "--json", *flags, path=EXAMPLES)


def tokens_of(dev, prompts, *flags):
    result = run_generate("--device", "cpu" if dev.ordinal is None else 0, *flags, prompts=prompts)
    assert result.returncode == 0, result.stderr
    assert dev.name in result.stderr
    lines = [json.loads(line) for line in result.stdout.splitlines()]
    assert [line["prompt"] for line in lines] == list(prompts)
    return [line["token_ids"] for line in lines]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """A model of random weights whose tokens are letters. "a", "b" and "c" end a sequence."""
    folder, rng = tmp_path_factory.mktemp("model"), np.random.default_rng(3)
    config = {
        "model_type": "llama",
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "hidden_size": 32,
        "max_position_embeddings": 400,
        "eos_token_id": [0, 1, 2],
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e4,
    }
    shapes = {"embed_tokens": (26, 32), "lm_head": (26, 32), "norm": 32}
    for at in "layers.0.", "layers.1.":
        shapes |= {f"{at}{name}_layernorm": 32 for name in ("input", "post_attention")}
        shapes |= {f"{at}self_attn.{x}_proj": (16 if x in "kv" else 32, 32) for x in "qkvo"}
        shapes |= {f"{at}mlp.{name}_proj": (32, 32) for name in ("gate", "up", "down")}
    weights = {
        f"{name}.weight": rng.normal(0, 0.5, size).astype("f") for name, size in shapes.items()
    }
    save_file(weights, folder / "model.safetensors")
    vocab = {chr(ord("a") + i): i for i in range(26)}
    tokenizer = {"version": "1.0", "model": {"type": "BPE", "vocab": vocab, "merges": []}}
    for name, contents in ("config", config), ("tokenizer", tokenizer):
        (folder / f"{name}.json").write_text(
            json.dumps(contents, indent=1), "utf-8-sig", None, "\r\n"
        )
    return folder


@pytest.mark.skipif(bool(os.environ.get("HF_HUB_OFFLINE")), reason="needs the model from the hub")
def test_the_real_model_gives_the_tokens_of_transformers(dev):
    found = tokens_of(dev, GREEDY, "--dtype", "float32", "--max-new-tokens", 24)
    assert found == [[int(token) for token in text.split()] for text in GREEDY.values()]


def test_prompts_leave_the_batch_as_they_end(dev, host, tiny):
    prompts, flags = (
        ["b", "kvcuda" * 50, "paged", "cache"],
        ("--model", tiny, "--max-new-tokens", 40),
    )
    together = tokens_of(dev, prompts, *flags)
    assert together == [tokens_of(host, [prompt], *flags)[0] for prompt in prompts]
    assert len({len(tokens) for tokens in together}) > 2
    for tokens in together:
        assert all(token > 2 for token in tokens[:-1])
        assert len(tokens) == 40 or tokens[-1] <= 2


def test_swapping_gives_the_same_tokens(dev, tiny):
    prompts = ["paged" * 3, "cache" * 3, "kvcuda" * 2, "blocks" * 5]
    flags = "--model", tiny, "--max-new-tokens", 20, "--device", "cpu" if dev.ordinal is None else 0
    roomy, tight = (
        run_generate(*flags, *more, prompts=prompts) for more in ([], ["--gpu-blocks=4"])
    )
    assert (tight.returncode, tight.stdout) == (0, roomy.stdout), tight.stderr
    assert int(tight.stderr.split("swaps:")[1]) > 0


def test_prefixes_are_reused_within_a_run_and_across_runs(dev, tiny, tmp_path):
    prompts = ["paged" * 8 + "cache", "paged" * 8 + "blocks" * 2, "paged" * 6 + "kv"] * 2
    device = "--device", "cpu" if dev.ordinal is None else 0

    def run(model, *flags):
        result = run_generate(*device, "--model", model, *flags, prompts=prompts)
        assert result.returncode == 0, result.stderr
        lines = [json.loads(line) for line in result.stdout.splitlines()]
        return [line["token_ids"] for line in lines], [line["cached_tokens"] for line in lines]

    alone = [tokens_of(kv.Device("cpu"), [prompt], "--model", tiny)[0] for prompt in prompts[:3]]
    disk = "--disk", tmp_path / "kv"
    assert run(tiny, *disk) == (alone * 2, [0, 32, 16, 32, 48, 16])
    assert run(tiny, *disk, "--gpu-blocks=8") == (alone * 2, [32, 48, 16] * 2)

    retrained = shutil.copytree(tiny, tmp_path / "model")
    weights = load_file(tiny / "model.safetensors")
    save_file({name: -weight for name, weight in weights.items()}, retrained / "model.safetensors")
    assert run(retrained, *disk)[1][0] == 0


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn"])
def test_narrow_caches_agree_across_devices(gpu, host, tiny, dtype):
    flags = ["paged", "cache"], "--model", tiny, "--dtype", dtype
    assert tokens_of(gpu, *flags) == tokens_of(host, *flags)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--prompt="], "a prompt is empty"),
        (["--prompt=\udcff"], "not valid UTF-8"),
        (["--prompt=b", "--max-new-tokens=400"], "passes the model's 400"),
        (["--max-new-tokens=-1"], "must be 0 or more"),
        (["--prompt=b", "--gpu-blocks=1"], "alone may need 2"),
        (["--prompt=b", "--disk=/dev/null/kv"], "cannot store blocks in"),
        (["--device=gpu"], "device must be"),
        (["--model=./nowhere"], "no such folder"),
    ],
)
def test_bad_flags(tiny, flags, message):
    result = run_generate("--device=cpu", "--model", tiny, *flags)
    assert (result.returncode != 0, result.stdout) == (True, "")
    assert message in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_truncated_file_is_named(tiny, tmp_path, name):
    shutil.copytree(tiny, tmp_path, dirs_exist_ok=True)
    os.truncate(tmp_path / name, 100)
    assert name in run_generate("--device=cpu", "--model", tmp_path).stderr.splitlines()[-1]

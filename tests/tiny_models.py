"""Checkpoints of random weights, for the fixtures `tiny` and `neo`."""

import json

import numpy as np


def write_model(folder, config, shapes, seed, spread=lambda name: 0.5):
    """A model of random weights whose tokens are letters."""
    from safetensors.numpy import save_file  # `make check-dist` loads this module without it.

    rng = np.random.default_rng(seed)
    weights = {name: rng.normal(0, spread(name), size).astype("f") for name, size in shapes.items()}
    save_file(weights, folder / "model.safetensors")
    vocab = {chr(ord("a") + i): i for i in range(26)}
    tokenizer = {"version": "1.0", "model": {"type": "BPE", "vocab": vocab, "merges": []}}
    for name, contents in ("config", config), ("tokenizer", tokenizer):
        (folder / f"{name}.json").write_text(
            json.dumps(contents, indent=1), "utf-8-sig", None, "\r\n"
        )
    return folder


def write_llama(folder):
    """A Llama, in which "a", "b" and "c" end a sequence."""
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
    shapes = {f"{name}.weight": size for name, size in shapes.items()}
    return write_model(folder, config, shapes, seed=3)


def write_gpt_neo(folder):
    """A GPT-Neo with no end token. Its window is no multiple of a block, and a block is 16 KiB."""
    config = {
        "model_type": "gpt_neo",
        "activation_function": "gelu_new",
        "attention_layers": ["global", "local"] * 2,
        "window_size": 21,
        "num_heads": 4,
        "hidden_size": 64,
        "max_position_embeddings": 1000,
        "eos_token_id": [],
        "layer_norm_epsilon": 1e-5,
    }
    shapes = {"wte.weight": (26, 64), "wpe.weight": (1000, 64), "ln_f.weight": 64, "ln_f.bias": 64}
    for at in (f"h.{layer}." for layer in range(4)):
        shapes |= {f"{at}attn.attention.{x}_proj.weight": (64, 64) for x in ("q", "k", "v", "out")}
        shapes |= {f"{at}mlp.c_fc.weight": (8, 64), f"{at}mlp.c_proj.weight": (64, 8)}
        shapes |= {f"{at}ln_{n}.{part}": 64 for n in (1, 2) for part in ("weight", "bias")}
    shapes = {f"transformer.{name}": size for name, size in shapes.items()}
    shapes["lm_head.weight"] = 26, 64

    def spread(name):
        """With larger biases or scores, it would repeat one token whatever it attends to."""
        return 0.01 if "bias" in name else 1 if "ln_" in name else 0.15

    return write_model(folder, config, shapes, 0, spread)

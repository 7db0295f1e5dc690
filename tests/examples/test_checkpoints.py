"""The example models run a checkpoint as transformers would, or refuse it by name."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from .helpers import generate, logits_with_no_cache, run_generate

ABSENT = object()
Q, DOWN = "layers.0.self_attn.q_proj.weight", "layers.0.mlp.down_proj.weight"


def changed(original, changes):
    return {name: value for name, value in (original | changes).items() if value is not ABSENT}


@pytest.fixture
def vary(request, tmp_path_factory):
    def vary(family="tiny", weights=(), **settings):
        """A copy of a model's folder, with some settings and weights changed."""
        folder = tmp_path_factory.mktemp("variant")
        shutil.copytree(request.getfixturevalue(family), folder, dirs_exist_ok=True)
        config, file = folder / "config.json", folder / "model.safetensors"
        config.write_text(json.dumps(changed(json.loads(config.read_bytes()), settings)))
        save_file(changed(load_file(file), dict(weights)), file)
        return folder

    return vary


def logits(folder):
    return logits_with_no_cache(generate.load_model(str(folder)), [*range(26)] * 2).tolist()


def ones(*shape, dtype="float32"):
    return np.ones(shape, dtype)


@pytest.mark.parametrize("stray", ["model", "model-00003-of-00003", "consolidated"])
def test_the_index_decides(vary, stray):
    folder = vary()
    expected, digest = logits(folder), generate.load_model(str(folder)).digest()
    weights = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    weight_map = {name: f"part-{i % 2}.safetensors" for i, name in enumerate(weights)}
    for shard in set(weight_map.values()):
        save_file({n: w for n, w in weights.items() if weight_map[n] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    save_file({name: -weight for name, weight in weights.items()}, folder / f"{stray}.safetensors")
    assert logits(folder) == expected
    assert generate.load_model(str(folder)).digest() == digest


def test_a_variant_beside_the_single_file_is_ignored(vary):
    folder = vary()
    expected = logits(folder)
    save_file({Q: ones(32, 32)}, folder / "model.tuned.safetensors")
    assert logits(folder) == expected


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ({"rope_theta": ABSENT}, {"rope_theta": 10_000}),
        ({"rope_theta": None, "rope_scaling": None, "head_dim": None}, {"rope_theta": 10_000}),
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 50}}, {"rope_theta": 50}),
        ({"rms_norm_eps": ABSENT}, {"rms_norm_eps": 1e-6}),
        ({"max_position_embeddings": ABSENT, "eos_token_id": None, "sliding_window": 2048}, {}),
        ({"weights": {"layers.0.self_attn.rotary_emb.inv_freq": ones(4)}}, {}),
        (
            {"family": "neo", "attention_layers": ABSENT, "attention_types": [[["local"], 4]]},
            {"family": "neo", "attention_layers": ["local"] * 4},
        ),
    ],
)
def test_what_a_config_leaves_out_is_as_in_transformers(vary, given, meant):
    assert logits(vary(**given)) == logits(vary(**meant))


def test_tied_embeddings_are_the_head(vary, tiny):
    embeddings = load_file(tiny / "model.safetensors")["embed_tokens.weight"]
    tied = vary(weights={"lm_head.weight": ABSENT}, tie_word_embeddings=True)
    assert logits(tied) == logits(vary(weights={"lm_head.weight": embeddings}))


def test_a_tokenizer_saved_from_training_neither_cuts_nor_pads(vary):
    path = vary() / "tokenizer.json"
    cut = {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0}
    pad = {"strategy": {"Fixed": 9}, "direction": "Right", "pad_to_multiple_of": None}
    pad |= {"pad_id": 0, "pad_type_id": 0, "pad_token": "a"}
    path.write_text(json.dumps(json.loads(path.read_bytes()) | {"truncation": cut, "padding": pad}))
    assert generate.encode(generate.load_model(str(path.parent)), "bcde", 1) == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_act": "gelu"}, 'hidden_act is "gelu"'),
        ({"attention_bias": True}, "attention_bias is true"),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, "rope_scaling is"),
        ({"rope_parameters": {"rope_theta": 1}, "rope_scaling": {"rope_type": "llama3"}}, "llama3"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 1}}}, "rope_parameters is"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ({"rope_interleaved": True}, "rope_interleaved is true"),
        ({"rope_theta": 0}, "rope_theta is 0"),
        ({"sliding_window": 8}, "sliding_window is 8"),
        ({"quantization_config": {"quant_method": "fp8"}}, "quantization_config is"),
        ({"num_hidden_layers": 1}, "has layers.1."),
        ({"num_hidden_layers": 3}, "has no weight 'layers.2."),
        ({"num_hidden_layers": 10**12}, "num_hidden_layers is 1000000000000"),
        ({"num_hidden_layers": 2.5}, "num_hidden_layers is 2.5"),
        ({"num_key_value_heads": 3}, "num_key_value_heads must divide"),
        ({"num_key_value_heads": 1}, "k_proj.weight has shape (16, 32), but the model needs (8,"),
        ({"weights": {"lm_head.weight": ABSENT}}, "has no weight 'lm_head'"),
        ({"weights": {Q: ABSENT}}, "has no weight 'layers.0.self_attn.q_proj'"),
        ({"weights": {Q: ones(32, 32, dtype="int8")}}, "q_proj.weight is int8"),
        ({"weights": {Q: ones(32, 32, dtype="float8_e4m3fn")}}, "q_proj.weight is float8_e4m3fn"),
        ({"weights": {DOWN: ones(32, 31)}}, "down_proj.weight has shape (32, 31)"),
        ({"weights": {"norm.weight": ones(1)}}, "norm.weight has shape (1,)"),
        ({"weights": {"model.norm.weight": ones(32)}}, "has both"),
        ({"weights": {"layers.0.self_attn.q_proj.bias": ones(32)}}, "has layers.0.self_attn.q_pr"),
        ({"weights": {"layers.0.self_attn.q_norm.weight": ones(8)}}, "q_norm.weight, which"),
        ({"family": "neo", "activation_function": "relu"}, 'activation_function is "relu"'),
        ({"family": "neo", "attention_layers": ["sparse"] * 4}, "attention is 'sparse'"),
        ({"family": "neo", "window_size": 0}, "window_size is 0"),
        ({"family": "neo", "num_layers": 3}, "num_layers is not 4"),
    ],
)
def test_what_would_run_wrongly_is_refused_by_name(host, vary, changes, message):
    result = run_generate(host, ["paged"], "--model", vary(**changes))
    assert (result.returncode, result.stdout) == (1, "")
    assert message in result.stderr

import shutil

import numpy as np
import pytest
from ml_dtypes import bfloat16
from safetensors.numpy import load_file, save_file

import kvcuda as kv
from benchmarks import real_kv

from ..helpers import ROOT, noise, run_python
from ..marks import needs_hub

SHAPE = 4, 2, 64, 8, 128


def run(*args):
    return run_python("-m", "benchmarks.real_kv", *args, path=ROOT)


def test_the_ratios_follow_the_data(dev):
    normal = np.random.default_rng(0).normal(size=SHAPE).astype(bfloat16).view(np.uint16)
    assert min(real_kv.measure_packing(normal, dev)) > 1.28
    assert max(real_kv.measure_packing(noise(SHAPE, "uint16"), dev)) <= 1


def test_there_is_no_ratio_without_a_round_trip(dev, monkeypatch):
    real = kv.Mover.retrieve
    monkeypatch.setattr(
        kv.Mover, "retrieve", lambda mover, a, b, **options: real(mover, a[::-1], b, **options)
    )
    with pytest.raises(RuntimeError, match="layer 0 changed in the round trip"):
        real_kv.measure_packing(noise(SHAPE, "uint16"), dev)


@pytest.mark.long
@needs_hub
def test_the_example_model_knows_the_text_and_its_kv_packs(tmp_path):
    (text := tmp_path / "text").write_text("The quick brown fox jumps over the lazy dog. " * 7)
    result = run(text, "--tokens", 64, "--out", dump := tmp_path / "kv.bin")
    assert result.returncode == 0, result.stderr
    figures = dict(line.split(": ") for line in result.stdout.splitlines())
    assert float(figures["loss"]) < 2
    assert min(float(figures[f"{name} ratio"]) for name in ("capacity", "link")) > 1.2
    assert (np.load(dump).shape, np.load(dump).dtype) == ((30, 2, 64, 3, 64), np.uint16)
    assert "--tokens is 1024, but the text has only" in run(text).stderr


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["no such file"], "No such file"),
        ([__file__, "--tokens", 17], "multiple of 16"),
        ([__file__, "--model", "./missing"], "./missing: there is no such folder"),
    ],
)
def test_bad_arguments(args, message):
    result = run(*args)
    assert result.returncode
    assert message in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize("config", ["[]", '{"model_type": "gpt2"}'])
def test_a_bad_config_is_named(tmp_path, config):
    (tmp_path / "config.json").write_text(config)
    with pytest.raises(ValueError, match=r"cannot load the model .*: config\.json: "):
        real_kv.load_model(str(tmp_path))


def test_a_missing_weight_is_named(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    weights = load_file(folder / "model.safetensors")
    weights = {name: weight for name, weight in weights.items() if "embed_tokens" not in name}
    save_file(weights, folder / "model.safetensors")
    (text := tmp_path / "text").write_text("kvcuda" * 50)
    assert "has no weight 'embed_tokens'" in run(text, "--model", folder, "--tokens", 16).stderr


def test_only_the_start_of_a_text_is_read_and_it_must_be_utf8(tmp_path, monkeypatch):
    monkeypatch.setattr(real_kv, "MAX_CHARACTERS", 6)
    (path := tmp_path / "text").write_text("café\nau lait", "utf-8-sig", newline="\r\n")
    assert real_kv.read_text(path) == "café\na"
    path.write_text("café", "utf-16")
    with pytest.raises(ValueError, match="text must be saved as UTF-8"):
        real_kv.read_text(path)


@pytest.mark.long
@needs_hub
def test_narrower_pages_lose_more(tmp_path):
    (text := tmp_path / "text").write_text((ROOT / "LICENSE").read_text())
    result = run_python("-m", "benchmarks.page_loss", text, "--tokens=96", "--pieces=1", path=ROOT)
    assert result.returncode == 0, result.stderr
    rows = {line[:22].strip(): line[22:].split() for line in result.stdout.splitlines()[1:]}
    spreads = [float(rows[page][4]) for page in ("float32", "int8 by token", "float4_e2m1fn")]
    assert spreads[0] == 0 < spreads[1] < spreads[2] / 3
    assert rows["float4_e2m1fn"][0] == str(30 * 2 * 3 * 36)

import os

import numpy as np
import pytest
from ml_dtypes import bfloat16

import kvcuda as kv
from benchmarks import real_kv

from .helpers import ROOT, noise, run_python

SHAPE = 4, 2, 64, 8, 128
needs_hub = pytest.mark.skipif(bool(os.environ.get("HF_HUB_OFFLINE")), reason="needs the hub")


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


@needs_hub
def test_the_example_model_knows_the_text_and_its_kv_packs(tmp_path):
    (text := tmp_path / "text").write_text("The quick brown fox jumps over the lazy dog. " * 7)
    result = run(text, "--tokens", 64, "--out", dump := tmp_path / "kv.npy")
    assert result.returncode == 0, result.stderr
    figures = dict(line.split(": ") for line in result.stdout.splitlines())
    assert float(figures["loss"]) < 2
    assert min(float(figures[f"{name} ratio"]) for name in ("capacity", "link")) > 1.2
    assert (np.load(dump).shape, np.load(dump).dtype) == ((30, 2, 64, 3, 64), np.uint16)
    assert "--tokens is 1024, but the text has only" in run(text).stderr


@pytest.mark.parametrize(
    ("args", "message"),
    [(["no such file"], "No such file"), ([__file__, "--tokens", 17], "multiple of 16")],
)
def test_bad_arguments(args, message):
    result = run(*args)
    assert result.returncode
    assert message in result.stderr
    assert "Traceback" not in result.stderr

import re

import pytest

from ..helpers import ROOT, run_python

EXAMPLE = ROOT / "examples" / "experts.py"


@pytest.mark.parametrize(("flags", "lowest", "highest"), [([], 50, 99.9), (["--slots=2"], 0, 50)])
def test_few_slots_give_the_output_of_all_resident(dev, flags, lowest, highest):
    result = run_python(EXAMPLE, "--device", "cpu" if dev.ordinal is None else 0, *flags)
    assert result.returncode == 0, result.stderr
    assert dev.name in result.stderr
    assert "the output equals" in result.stdout
    assert lowest <= float(re.search(r"hit rate: (.*)%", result.stdout)[1]) <= highest
    assert float(re.search(r"waiting for loads: (.*) ms", result.stdout)[1]) > 0


def test_wrong_weights_fail_the_run():
    script = f"""if True:
        import itertools, runpy, kvcuda as kv
        read, loads = kv.SafetensorsSource.__call__, itertools.count()
        def load(source, key, out):
            read(source, key, out)
            if next(loads) >= 128:  # The run with every expert resident comes first.
                out[:4] = 0
        kv.SafetensorsSource.__call__ = load
        runpy.run_path({str(EXAMPLE)!r}, run_name="__main__")
    """
    result = run_python("-c", script, "--device=cpu")
    assert result.returncode == 1
    assert "the output differs" in result.stderr


@pytest.mark.parametrize(
    ("flag", "message"), [("--slots=0", "must be from 1 to"), ("--device=gpu", "device must be")]
)
def test_bad_flags(flag, message):
    result = run_python(EXAMPLE, flag)
    assert (result.returncode != 0, result.stdout) == (True, "")
    assert message in result.stderr
    assert "Traceback" not in result.stderr

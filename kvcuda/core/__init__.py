"""Devices, streams, memory and the ndarray, on the CUDA driver or on the host."""

from importlib.util import find_spec as _find_spec

if _find_spec("kvcuda.core._backend") is None:
    raise ImportError(
        f"kvcuda's compiled modules for this Python are missing from {__path__[0]}. If that is a "
        "source checkout, build it with `pip install -e .`. If kvcuda is already installed, the "
        "checkout hides it: start Python in another folder."
    )

for _module, _package in ("numpy", "numpy"), ("ml_dtypes", "ml_dtypes"), ("cuda", "cuda-python"):
    if _find_spec(_module) is None:
        raise ModuleNotFoundError(f"kvcuda needs {_package}: pip install {_package}", name=_module)

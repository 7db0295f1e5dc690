"""Builds the Cython extensions. Everything else is in pyproject.toml."""

import os
from importlib.metadata import files
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup


def folder_of(package: str, header: str) -> str:
    return next(str(file.locate().parent) for file in files(package) or () if file.name == header)


extensions = [
    Extension(
        ".".join(source.with_suffix("").parts),
        [str(source)],
        language="c++",
        include_dirs=["kernels_src", folder_of("nvidia-cuda-runtime", "cuda.h")],
        depends=[str(path) for path in Path("kernels_src").glob("*.*[hu]")],
        # Fused multiply-adds would make the host device round differently from machine to machine.
        extra_compile_args=["-std=c++17", "-O2", "-g0", "-ffp-contract=off", "-Wno-unknown-pragmas"],
    )
    for source in sorted(Path("kvcuda").rglob("*.pyx"))
]

setup(
    ext_modules=cythonize(
        extensions,
        build_dir="build/cython",
        compiler_directives={"language_level": 3, "auto_pickle": False, "infer_types": True},
    ),
    options={"build_ext": {"parallel": os.cpu_count()}},
)

"""Builds the Cython extensions. Everything else is in pyproject.toml."""

import os
from importlib.metadata import files
from pathlib import Path

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup

FLAGS = ["-std=c++17", "-O3", "-g0", "-fno-plt", "-Wno-unknown-pragmas"]
FLAGS += ["-fwrapv"]  # Range checks let a difference overflow.
FLAGS += ["-ffp-contract=off"]  # Or the host device would round differently on each machine.
CORES = len(os.sched_getaffinity(0))
# The host device compiles every kernel. Cython finds the headers that the other modules include.
DEPENDS = {"_host.pyx": [str(path) for path in Path("kernels_src").glob("*.*[hu]")]}


def folder_of(package: str, header: str) -> str:
    return next(str(file.locate().parent) for file in files(package) or () if file.name == header)


extensions = [
    Extension(
        ".".join(source.with_suffix("").parts),
        [str(source)],
        language="c++",
        include_dirs=[
            "kernels_src",
            numpy.get_include(),
            folder_of("nvidia-cuda-runtime", "cuda.h"),
        ],
        depends=DEPENDS.get(source.name, []),
        extra_compile_args=FLAGS,
    )
    for source in sorted(Path("kvcuda").rglob("*.pyx"))
]

setup(
    options={"build_ext": {"parallel": CORES}},
    ext_modules=cythonize(
        extensions,
        build_dir="build/cython",
        nthreads=CORES,
        compiler_directives={
            "language_level": 3,
            "auto_pickle": False,
            "infer_types": True,
            # Plain C methods are quicker to call, and this keeps their signatures readable.
            "binding": False,
            "embedsignature": True,
            "embedsignature.format": "clinic",
        },
    ),
)

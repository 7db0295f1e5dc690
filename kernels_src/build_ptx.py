"""Compile every kernel to kvcuda/ptx, or with --check fail if what is there is stale.

NVRTC 12.2 emits PTX 8.2, which drivers from r535 load. It does not check inline assembly, so each
file is also assembled with the same release's ptxas. `make ptx` installs both.
"""

import argparse
import ctypes
import os
import subprocess
import sys
from importlib.metadata import files
from pathlib import Path

SOURCES = Path(__file__).resolve().parent
OUTPUT = SOURCES.parent / "kvcuda" / "ptx"
ARCHITECTURES = (80, 89, 90)


def locate(package: str, name: str) -> str:
    return next(str(file.locate()) for file in files(package) or () if file.name == name)


def compile_kernel(source: Path, architecture: int) -> bytes:
    # By path, since cuda-python would pick the NVRTC that matches its own version.
    ctypes.CDLL(locate("nvidia-cuda-nvrtc-cu12", "libnvrtc-builtins.so.12.2"))
    nvrtc = ctypes.CDLL(locate("nvidia-cuda-nvrtc-cu12", "libnvrtc.so.12"))
    program = ctypes.c_void_p()

    def fetch(what: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        text = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{what}")(program, text)
        return text.value

    nvrtc.nvrtcCreateProgram(
        ctypes.byref(program), source.read_bytes(), source.name.encode(), 0, None, None
    )
    flags = [f"-arch=compute_{architecture}", "-std=c++17", "-default-device", f"-I{SOURCES}"]
    options = (ctypes.c_char_p * len(flags))(*map(os.fsencode, flags))
    if nvrtc.nvrtcCompileProgram(program, len(flags), options) or fetch("ProgramLog"):
        sys.exit(f"{source.name} for sm_{architecture}:\n{fetch('ProgramLog').decode()}")
    ptx = fetch("PTX")
    ptxas = locate("nvidia-cuda-nvcc-cu12", "ptxas")
    command = [ptxas, f"-arch=sm_{architecture}", "-Werror", "-warn-lmem-usage", "-o", os.devnull]
    subprocess.run([*command, "/dev/stdin"], input=ptx, check=True)
    return ptx


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing")
    check = parser.parse_args().check
    fresh = {
        OUTPUT / f"sm_{architecture}" / f"{source.stem}.ptx": compile_kernel(source, architecture)
        for source in sorted(SOURCES.glob("*.cu"))
        for architecture in ARCHITECTURES
    }
    present = {path: path.read_bytes() for path in OUTPUT.glob("*/*.ptx")}
    stale = sorted(path for path in {*fresh, *present} if fresh.get(path) != present.get(path))
    if check and stale:
        names = ", ".join(str(path.relative_to(OUTPUT)) for path in stale)
        sys.exit(f"Stale PTX: {names}. Run `make ptx` and commit the result.")
    for path in stale:
        if path in fresh:
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(fresh[path])
        else:
            path.unlink()


if __name__ == "__main__":
    main()

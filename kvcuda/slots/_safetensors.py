"""A SlotCache's `load` that reads named tensors from safetensors files."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Hashable, Iterable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from ..core._ndarray import ndarray
from ._checkpoint import CheckpointPart, parts_at

ALIGNMENT = 256
MAX_HEADER_BYTES = 100_000_000  # The format's own limit.
MAX_DIMENSIONS = 64
DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(bool),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    **{f"F{8 * size}": np.dtype(f"f{size}") for size in (2, 4, 8)},
    **{f"I{8 * size}": np.dtype(f"i{size}") for size in (1, 2, 4, 8)},
    **{f"U{8 * size}": np.dtype(f"u{size}") for size in (1, 2, 4, 8)},
}

PathLike = str | os.PathLike[str]
Array = TypeVar("Array", NDArray[Any], ndarray)


class Shard(NamedTuple):
    path: Path
    size: int
    mtime_ns: int


class Tensor(NamedTuple):
    name: str
    shard: Shard
    start: int  # In the file.
    nbytes: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]


class SafetensorsSource:
    """A `load` for SlotCache that reads tensors from safetensors files straight into a slot.

    `paths` is a file, an index such as `model.safetensors.index.json`, a folder, or a list of
    those. A folder's index decides which tensors there are and which shard has each. In a folder
    without one, every `*.safetensors` file counts.

    A key is a tensor's name, or a tuple of names, such as an expert's matrices. The tensors lie in
    the slot in that order, each at a multiple of 256 bytes, and every other byte is zero.

    Any number of threads may load at once. No file stays open, so there is nothing to close.

    An unknown name is a KeyError. These are a ValueError that names the tensor or the file: a
    malformed header or index, a truncated file, a file whose size or modification time has changed
    since the constructor read it, a name in two files or not where the index says, and a key too
    large for the slot. A header or an index may have 100,000,000 bytes, and a tensor 64 dimensions.
    """

    def __init__(self, paths: PathLike | Iterable[PathLike]) -> None:
        self._paths = [Path(paths)] if isinstance(paths, str | os.PathLike) else [*map(Path, paths)]
        if not self._paths:
            raise ValueError("paths is empty, but must name a safetensors file or a folder")
        self._tensors: dict[str, Tensor] = {}
        for part in dict.fromkeys(part for path in self._paths for part in parts_at(path)):
            for tensor in read_part(part):
                if (first := self._tensors.setdefault(tensor.name, tensor)) != tensor:
                    raise ValueError(
                        f"tensor {tensor.name!r} is in both {first.shard.path} and {part.path}"
                    )

    def __getstate__(self) -> dict[str, Any]:
        """A source holds only headers, so it may be copied, or sent to another process."""
        return vars(self)

    @property
    def names(self) -> list[str]:
        """Every tensor's name."""
        return list(self._tensors)

    def nbytes(self, key: Hashable) -> int:
        """The least `slot_bytes` that holds `key`."""
        offset, tensor = self._lay_out(key)[-1]
        return offset + tensor.nbytes

    def views(self, key: Hashable, array: Array) -> list[Array]:
        """The tensors of `key` within a slot's uint8 array, NumPy's or kvcuda's, in key order.

        Each has its dtype and shape, except that one whose dtype kvcuda lacks is flat uint8.
        """
        return [
            array[offset : offset + tensor.nbytes].view(tensor.dtype).reshape(tensor.shape)
            for offset, tensor in self._fit(key, array)
        ]

    def __call__(self, key: Hashable, out: NDArray[np.uint8]) -> None:
        """Fill all of `out`."""
        end = 0
        for offset, tensor in self._fit(key, out):
            out[end:offset] = 0
            end = offset + tensor.nbytes
            read_tensor(tensor, out[offset:end].data)
        out[end:] = 0

    def _lay_out(self, key: Hashable) -> list[tuple[int, Tensor]]:
        names = key if isinstance(key, tuple) else (key,)
        if not names or not all(isinstance(name, str) for name in names):
            raise TypeError(f"key is {key!r}, but must be a tensor's name or a tuple of names")
        layout, offset = [], 0
        for name in names:
            if (tensor := self._tensors.get(name)) is None:
                others = " or the other paths" if len(self._paths) > 1 else ""
                raise KeyError(f"there is no tensor {name!r} in {self._paths[0]}{others}")
            layout.append((offset, tensor))
            offset += tensor.nbytes + -tensor.nbytes % ALIGNMENT
        return layout

    def _fit(self, key: Hashable, slot: NDArray[Any] | ndarray) -> list[tuple[int, Tensor]]:
        if slot.dtype != np.uint8 or slot.ndim != 1:
            raise TypeError(f"the slot is {slot.dtype}{list(slot.shape)}, but must be flat uint8")
        layout = self._lay_out(key)
        for offset, tensor in layout:
            if offset + tensor.nbytes > slot.size:
                raise ValueError(
                    f"tensor {tensor.name!r} of {tensor.shard.path} does not fit: its key needs "
                    f"{self.nbytes(key)} bytes, but a slot has {slot.size}"
                )
        return layout


def read_part(part: CheckpointPart) -> list[Tensor]:
    tensors = read_header(part.path)
    if part.names is None:
        return tensors
    if absent := part.names - {tensor.name for tensor in tensors}:
        raise ValueError(
            f"{part.listed_by} puts tensor {min(absent)!r} in {part.path}, which lacks it"
        )
    return [tensor for tensor in tensors if tensor.name in part.names]


def read_header(path: Path) -> list[Tensor]:
    with path.open("rb") as file:
        status = os.fstat(file.fileno())
        shard = Shard(path, status.st_size, status.st_mtime_ns)
        length = int.from_bytes(file.read(8), "little")
        if length > MAX_HEADER_BYTES:
            raise ValueError(
                f"{path} is not a safetensors file: its header claims {length} bytes, and the "
                f"limit is {MAX_HEADER_BYTES}"
            )
        if 8 + length > shard.size:
            raise ValueError(f"{path} is truncated: it ends at byte {shard.size}, in its header")
        try:
            header = json.loads(file.read(length).decode())
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path} has a malformed header: {error}") from None
    if not isinstance(header, dict):
        raise ValueError(f"{path} has a malformed header: it is not a JSON object")
    header.pop("__metadata__", None)
    end = 8 + length
    tensors = [parse_entry(name, entry, shard, end) for name, entry in header.items()]
    for tensor in sorted(tensors, key=lambda tensor: (tensor.start, tensor.nbytes)):
        if tensor.start < end:
            raise ValueError(f"{path} has a malformed header: {tensor.name!r} overlaps another")
        if (end := tensor.start + tensor.nbytes) > shard.size:
            raise truncated(tensor, shard.size)
    return tensors


def parse_entry(name: str, entry: object, shard: Shard, data_start: int) -> Tensor:
    match entry:
        case {"dtype": str(code), "shape": list(shape), "data_offsets": [begin, end]} if (
            len(shape) <= MAX_DIMENSIONS
            and all(type(count) is int and 0 <= count < 2**63 for count in (*shape, begin, end))
            and begin <= end
        ):
            nbytes = end - begin
            dtype, shape = (DTYPES[code], shape) if code in DTYPES else (DTYPES["U8"], [nbytes])
            if math.prod(shape) * dtype.itemsize == nbytes:
                return Tensor(name, shard, data_start + begin, nbytes, dtype, tuple(shape))
            fault = f"is {code}{shape}, but has {nbytes} bytes"
        case _:
            fault = f"needs a dtype, a shape of up to {MAX_DIMENSIONS} sizes and two data_offsets"
    raise ValueError(f"{shard.path} has a malformed header: {name!r} {fault}")


def read_tensor(tensor: Tensor, target: memoryview) -> None:
    shard, done = tensor.shard, 0
    try:
        with shard.path.open("rb", buffering=0) as file:
            while done < tensor.nbytes:  # Linux reads under 2 GiB a call.
                if not (count := os.preadv(file.fileno(), [target[done:]], tensor.start + done)):
                    raise truncated(tensor, os.fstat(file.fileno()).st_size)
                done += count
            status = os.fstat(file.fileno())
    except OSError as error:
        reason = f"cannot read tensor {tensor.name!r}: {error.strerror}"
        raise OSError(error.errno, reason, str(shard.path)) from None
    if (status.st_size, status.st_mtime_ns) != (shard.size, shard.mtime_ns):
        raise ValueError(
            f"{shard.path} has changed since its header was read, so tensor {tensor.name!r} may "
            "have moved: make a new SafetensorsSource"
        )


def truncated(tensor: Tensor, size: int) -> ValueError:
    return ValueError(
        f"{tensor.shard.path} is truncated: it has {size} bytes, but tensor {tensor.name!r} ends "
        f"at byte {tensor.start + tensor.nbytes}"
    )

"""Which files of a checkpoint count. A folder may also hold leftovers of an earlier save."""

from __future__ import annotations

import glob
import json
import logging
from pathlib import Path
from typing import NamedTuple

MAX_INDEX_BYTES = 100_000_000
INDEX_SUFFIX = ".index.json"

_log = logging.getLogger("kvcuda.slots")


class CheckpointPart(NamedTuple):
    """A safetensors file, and the tensors that an index takes from it. With no index, all count."""

    path: Path
    listed_by: Path | None = None  # The index.
    names: frozenset[str] | None = None


def parts_at(path: Path) -> list[CheckpointPart]:
    """The parts of the checkpoint at `path`, which is a safetensors file, an index or a folder."""
    path = path.absolute()
    if not path.is_dir():
        if path.suffix.lower() != ".json":
            return [CheckpointPart(path)]
        if parts := _indexed_parts(path):
            return parts
        raise ValueError(f"{path} is an empty index")
    indexes = _find(path, f"*.safetensors{INDEX_SUFFIX}")
    if parts := [part for index in indexes for part in _indexed_parts(index)]:
        return parts
    if files := _find(path, "*.safetensors"):
        return [CheckpointPart(file) for file in files]
    raise FileNotFoundError(f"there is no *.safetensors file in {path}")


def _find(folder: Path, pattern: str) -> list[Path]:
    # Unlike Path.glob, this skips hidden files, such as the "._" ones that macOS leaves.
    return [folder / name for name in sorted(glob.glob(pattern, root_dir=folder))]


def _indexed_parts(index: Path) -> list[CheckpointPart]:
    shards: dict[Path, set[str]] = {}
    for file, names in _read_index(index).items():
        # Links are not resolved, since the shards in a hub's cache are links to another folder.
        if Path(file).is_absolute() or ".." in Path(file).parts or "\0" in file:
            raise ValueError(f"{index} names the shard {file!r}, which is outside its folder")
        shards.setdefault(index.parent / file, set()).update(names)
    missing = [shard for shard in shards if not shard.is_file()]
    whole = index.with_name(index.name.removesuffix(INDEX_SUFFIX))
    if shards and len(missing) == len(shards) and whole != index and whole.is_file():
        # A save as one file deletes the old shards, and may leave their index.
        _log.warning("none of the shards of %s exists, so %s is read instead", index, whole.name)
        return [CheckpointPart(whole)]
    if missing:
        raise FileNotFoundError(f"{index} names the shard {missing[0]}, which is missing")
    return [CheckpointPart(shard, index, frozenset(shards[shard])) for shard in sorted(shards)]


def _read_index(path: Path) -> dict[str, list[str]]:
    """The names of the tensors in each shard."""
    if (size := path.stat().st_size) > MAX_INDEX_BYTES:
        raise ValueError(f"{path} has {size:,} bytes, but an index may have {MAX_INDEX_BYTES:,}")
    try:
        index = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is a malformed index: {error}") from None
    if index == {}:  # A placeholder: the folder is read as if it had no index.
        return {}
    weight_map = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(weight_map, dict) or not weight_map:
        raise ValueError(f'{path} is a malformed index: it needs a "weight_map" of names to shards')
    names: dict[str, list[str]] = {}
    for name, file in weight_map.items():
        if not isinstance(file, str) or not file:
            raise ValueError(f"{path} is a malformed index: {name!r} is in {file!r}, not in a file")
        names.setdefault(file, []).append(name)
    return names

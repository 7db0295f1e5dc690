"""How much host memory this process may have: the least that the machine and its cgroups allow."""

import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

ROOT = Path("/")


class Limit(NamedTuple):
    total_bytes: int
    available_bytes: int


class CgroupVersion(NamedTuple):
    """Where one version of cgroups keeps its memory figures, which include descendants."""

    controller: str  # As /proc/self/cgroup names it.
    mount: str
    limit_files: tuple[str, ...]
    usage_file: str
    # The fields of memory.stat for page cache that Linux can drop to make room, so not tmpfs.
    cache_fields: tuple[str, ...]


CGROUP_VERSIONS = (
    CgroupVersion(
        "memory",
        "sys/fs/cgroup/memory",
        ("memory.limit_in_bytes",),
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
    CgroupVersion(
        "",
        "sys/fs/cgroup",
        # Past memory.high, Linux stalls a process to reclaim memory, which fails if it is pinned.
        ("memory.max", "memory.high"),
        "memory.current",
        ("active_file", "inactive_file"),
    ),
)


def available_bytes() -> int:
    return min(limit.available_bytes for limit in _limits())


def total_bytes() -> int:
    return min(limit.total_bytes for limit in _limits())


def _limits() -> Iterator[Limit]:
    kib = _read_fields(ROOT / "proc/meminfo")
    yield Limit(kib["MemTotal"] * 1024, kib["MemAvailable"] * 1024)
    for version in CGROUP_VERSIONS:
        for folder in _cgroups(version):
            texts = (_read(folder / name) for name in version.limit_files)
            if limits := [int(text) for text in texts if text.isdecimal()]:  # Or it is "max".
                stat = _read_fields(folder / "memory.stat")
                # Version 1 also tells the limit of ancestors that a container cannot see.
                limit = min(*limits, stat.get("hierarchical_memory_limit", limits[0]))
                cached = sum(stat.get(field, 0) for field in version.cache_fields)
                used = max(int(_read(folder / version.usage_file) or 0) - cached, 0)
                yield Limit(limit, max(limit - used, 0))


def _cgroups(version: CgroupVersion) -> list[Path]:
    """The folders of this process's cgroup and of its ancestors, as far as they are mounted."""
    mount = ROOT / version.mount
    parts: tuple[str, ...] = ()
    for line in _read(ROOT / "proc/self/cgroup").splitlines():
        _, names, path = line.split(":", 2)
        if version.controller in names.split(","):
            parts = PurePosixPath(path).parts[1:]
    # A container may mount its own cgroup as the root, while the path still starts at the host's.
    while parts and (".." in parts or not os.path.isdir(mount.joinpath(*parts))):
        parts = parts[1:]
    return [mount.joinpath(*parts[:depth]) for depth in range(len(parts) + 1)]


def _read_fields(path: Path) -> dict[str, int]:
    rows = re.findall(r"^(\w+):?\s+(\d+)", _read(path), re.MULTILINE)
    return {name: int(number) for name, number in rows}


def _read(path: Path) -> str:
    """The file's text, or "" if it is absent or unreadable."""
    try:
        return path.read_text("utf-8", "surrogateescape").strip()
    except OSError:
        return ""

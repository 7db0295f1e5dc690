"""What Linux says about memory and about a GPU's place in the machine."""

import re
import resource
from pathlib import Path

from ..core._device import Device, backend_of
from ..core._host_memory import available_bytes
from ..core._pinned import cpus_near
from ._finding import Finding, observed

ROOT = Path("/")
LEAST_MEMLOCK_BYTES = 1 << 30
LEAST_LINK_SHARE = 0.5  # Of PCIe's raw rate. A sound link delivers over three quarters.


def driver_release() -> str | None:
    found = re.search(r"\b\d{3,}\.[\d.]+", _read("proc/driver/nvidia/version"))
    return found[0] if found else None


def check_pinning() -> Finding:
    """`ulimit -l` matters only with an RDMA card, since CUDA's own pinning ignores it."""
    available, limit = available_bytes(), resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    memlock = None if limit == resource.RLIM_INFINITY else limit
    chosen = re.search(r"\[(\w+)\]", _read("sys/kernel/mm/transparent_hugepage/enabled"))
    huge_pages = chosen[1] if chosen else None
    remedies = []
    has_rdma = any((ROOT / "dev/infiniband").glob("uverbs*"))
    if has_rdma and memlock is not None and memlock < LEAST_MEMLOCK_BYTES:
        remedies.append("For RDMA, set ulimit -l unlimited (in Docker, --ulimit memlock=-1).")
    if huge_pages == "never":
        remedies.append(
            "Pinning is slow without huge pages: write madvise to "
            "/sys/kernel/mm/transparent_hugepage/enabled."
        )
    locked = "unlimited" if memlock is None else f"{memlock >> 10:,} KiB"
    return observed(
        "pinning",
        f"up to {available / 2**30:,.1f} GiB; ulimit -l {locked}, which binds only RDMA; "
        f"huge pages {huge_pages or 'unknown'}",
        " ".join(remedies) or None,
        available_bytes=available,
        memlock_bytes=memlock,
        huge_pages=huge_pages,
    )


def check_numa(dev: Device) -> Finding:
    num_nodes = len(list((ROOT / "sys/devices/system/node").glob("node[0-9]*")))
    text, remedy = _read_pci(dev, "numa_node"), None
    node = int(text) if text.isdecimal() else None
    if num_nodes <= 1:
        detail = "one node" if num_nodes else "Linux lists no nodes"
    elif node is None:
        detail = f"{num_nodes} nodes, and Linux names none for this device"
        if backend_of(dev).bus_id:
            remedy = "Find the fastest node N with numactl --cpunodebind=N kvcuda doctor."
    else:
        cpus = cpus_near(dev)
        detail = f"node {node} of {num_nodes}, where this process may use {len(cpus)} CPUs"
        if not cpus:
            remedy = f"Allow it CPUs of node {node}, or pinned memory lands far from the GPU."
    return observed("numa", detail, remedy, node=node, num_nodes=num_nodes)


def judge_link(dev: Device, gigabytes_a_second: float) -> tuple[str | None, str | None]:
    """A description of the PCIe link, and a remedy if it is slow.

    Call this right after a transfer, since an idle link drops to a lower speed.
    """
    names = "current_link_speed", "current_link_width", "max_link_width"
    numbers = [re.match(r"\d+(\.\d+)?", _read_pci(dev, name)) for name in names]
    rate, width, full_width = (float(number[0]) if number else 0 for number in numbers)
    raw = rate * width / 8
    # The figures are hidden, or made up by a hypervisor, or the data took another path than PCIe.
    if gigabytes_a_second > raw or full_width > 32:
        return None, None
    remedy = None
    if width < full_width:
        remedy = f"The GPU has {full_width:g} lanes: reseat it, or move it to a wider slot."
    elif gigabytes_a_second < LEAST_LINK_SHARE * raw:
        remedy = "That is under half of the link's rate: stop other work on the GPU, and try again."
    return f"PCIe {rate:g} GT/s x{width:g}", remedy


def _read_pci(dev: Device, name: str) -> str:
    return _read(f"sys/bus/pci/devices/{backend_of(dev).bus_id}/{name}")


def _read(path: str) -> str:
    """The file's text, or "" if it is hidden, as in many containers."""
    try:
        return (ROOT / path).read_text().strip()
    except OSError:
        return ""

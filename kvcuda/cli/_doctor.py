"""Check the driver, the GPUs and the machine, test each GPU, and say how to mend what is wrong."""

import argparse
import json
import platform
import sys
from collections.abc import Iterator

from .. import __version__
from ..core._device import Device, backend_of
from . import _machine, _selftest
from ._finding import Finding, failed, observed
from ._mooncake import check_mooncake
from ._nixl import check_nixl

GET_DRIVER = (
    "Install an NVIDIA driver of release 535 or later, and check that nvidia-smi lists the GPU. "
    "A container needs --gpus all, and CUDA_VISIBLE_DEVICES must not hide the GPU."
)
OPEN_GPU = (
    "Use a GPU of compute capability 8.0 or later that no other process holds exclusively. "
    "In a container, libnvidia-ptxjitcompiler.so must be the driver's own."
)
RETEST = (
    "Reinstall kvcuda, and look for GPU faults in nvidia-smi -q and dmesg. "
    "If there are none, report this with the output of kvcuda doctor --json."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> None:
    checks = []
    for device, finding in examine():
        checks.append({"device": device, **finding._asdict()})
        if not args.json:
            print_finding(device, finding)
    statuses = [check["status"] for check in checks]
    if args.json:
        print(json.dumps({"ok": "failed" not in statuses, "checks": checks}, indent=2))
    else:
        print(f"\nfailed: {statuses.count('failed')}  warnings: {statuses.count('warning')}")
    if "failed" in statuses:
        sys.exit(1)


def print_finding(device: int | str | None, finding: Finding) -> None:
    """Flushes each line, so that the last one shows where a broken driver hangs."""
    where = f"GPU {device}" if isinstance(device, int) else device or ""
    print(f"{finding.status:8} {where:6} {finding.check:17} {finding.detail}", flush=True)
    if finding.remedy:
        print(f"{'':15} {'remedy:':>17} {finding.remedy}", flush=True)


def examine() -> Iterator[tuple[int | str | None, Finding]]:
    """Each finding, with its device: a GPU's number, "cpu", or None for the machine."""
    python = platform.python_version()
    detail = f"kvcuda {__version__}, Python {python}"
    yield None, observed("versions", detail, kvcuda=__version__, python=python)
    driver, num_gpus = check_driver()
    yield None, driver
    yield None, _machine.check_pinning()
    yield None, check_nixl()
    yield None, check_mooncake()
    for ordinal in range(num_gpus):
        yield from ((ordinal, finding) for finding in check_gpu(ordinal))
    if not num_gpus:
        yield from (("cpu", finding) for finding in check_device(Device("cpu")))


def check_driver() -> tuple[Finding, int]:
    from ..core._describe import cuda_version  # Late, so that only `doctor` loads cuda-python.
    from ..core._driver import NoGpuError, count_gpus

    try:
        count, cuda, release = count_gpus(), cuda_version(), _machine.driver_release()
    except NoGpuError as error:
        detail = f"no GPU, so the host device is tested: {str(error).partition('. ')[0]}"
        return observed("driver", detail, GET_DRIVER, num_gpus=0), 0
    except (MemoryError, RuntimeError) as error:
        return failed("driver", error, f"{GET_DRIVER} After an upgrade, reboot."), 0
    detail = f"release {release or 'unknown'}, CUDA {cuda}, {count} GPU{'s' * (count > 1)}"
    return observed("driver", detail, release=release, cuda=cuda, num_gpus=count), count


def check_gpu(ordinal: int) -> Iterator[Finding]:
    from ..core._describe import describe_gpu

    try:
        gpu = describe_gpu(ordinal)
        size = f"{gpu.memory_bytes / 2**30:.1f} GiB"
        detail = f"{gpu.name}, compute capability {gpu.compute_capability}, {size}"
        yield Finding("gpu", "ok", detail, facts=gpu._asdict())
        dev = Device(ordinal)
    except (MemoryError, OSError, RuntimeError) as error:
        yield failed("ptx", error, OPEN_GPU)
        return
    count = len(backend_of(dev).kernels)
    yield observed("ptx", f"{count} kernels loaded", num_kernels=count)
    yield from check_device(dev)


def check_device(dev: Device) -> Iterator[Finding]:
    yield check_priorities(dev)
    yield check_uva(dev)
    yield _machine.check_numa(dev)
    for name, test in _selftest.TESTS.items():
        try:
            test(dev)
        except Exception as error:
            yield failed(name, error, RETEST)
        else:
            yield observed(name, "the bytes are right")
    yield check_link(dev)


def check_priorities(dev: Device) -> Finding:
    low, high = backend_of(dev).lowest_priority, backend_of(dev).highest_priority
    remedy = "Urgent transfers cannot pass bulk ones here: keep bulk transfers small."
    detail = f"from {low} (low) to {high} (high)"
    return observed("priorities", detail, remedy if low == high else None, low=low, high=high)


def check_uva(dev: Device) -> Finding:
    if backend_of(dev).can_map:
        return observed("uva", "host memory maps at its own address", mapped=True)
    detail = "host memory does not map at its own address, so each commit makes a copy"
    return observed("uva", detail, 'Use memory="pinned" in place of "mapped".', mapped=False)


def check_link(dev: Device) -> Finding:
    try:
        speed = _selftest.measure_link(dev)
    except Exception as error:
        return failed("link", error, RETEST)
    pcie, remedy = _machine.judge_link(dev, min(speed.offload, speed.retrieve))
    rates = ", ".join(f"{name} {rate:.1f} GB/s" for name, rate in speed._asdict().items())
    facts = {f"{name}_bytes_per_s": round(rate * 1e9) for name, rate in speed._asdict().items()}
    return observed("link", f"{rates}; {pcie}" if pcie else rates, remedy, pcie=pcie, **facts)

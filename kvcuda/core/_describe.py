"""What the driver says about itself and a GPU. Call `count_gpus` first, to start it."""

from typing import Any, NamedTuple

from cuda.bindings import driver as cu


class GpuInfo(NamedTuple):
    name: str
    compute_capability: str
    memory_bytes: int


def cuda_version() -> str:
    """The newest CUDA that the driver supports."""
    version = _answer(cu.cuDriverGetVersion())
    return f"{version // 1000}.{version % 1000 // 10}"


def describe_gpu(ordinal: int) -> GpuInfo:
    """Makes no context, so it also answers for a GPU that kvcuda cannot open."""
    device, attribute = _answer(cu.cuDeviceGet(ordinal)), cu.CUdevice_attribute
    major, minor = (
        _answer(cu.cuDeviceGetAttribute(which, device))
        for which in (
            attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
            attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
        )
    )
    name = _answer(cu.cuDeviceGetName(256, device)).partition(b"\0")[0].decode()
    return GpuInfo(name, f"{major}.{minor}", _answer(cu.cuDeviceTotalMem(device)))


def _answer(result: tuple[Any, Any]) -> Any:
    status, value = result
    if status != cu.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"CUDA failed while describing the GPU: {status.name}")
    return value

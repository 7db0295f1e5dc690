"""What the driver says about itself and a GPU. Call `count_gpus` first, to start the driver."""

from typing import Any, NamedTuple

from cuda.bindings import driver as cu


class GpuInfo(NamedTuple):
    name: str
    compute_capability: str
    memory_bytes: int


def cuda_version() -> str:
    """The newest CUDA that the driver supports."""
    version = _unwrap(cu.cuDriverGetVersion())
    return f"{version // 1000}.{version % 1000 // 10}"


def describe_gpu(ordinal: int) -> GpuInfo:
    """Makes no context, so it also answers for a GPU that kvcuda cannot open."""
    device, attribute = _unwrap(cu.cuDeviceGet(ordinal)), cu.CUdevice_attribute
    major, minor = (
        _unwrap(cu.cuDeviceGetAttribute(which, device))
        for which in (
            attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
            attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
        )
    )
    name = _unwrap(cu.cuDeviceGetName(256, device)).partition(b"\0")[0].decode()
    return GpuInfo(name, f"{major}.{minor}", _unwrap(cu.cuDeviceTotalMem(device)))


def _unwrap(result: tuple[Any, Any]) -> Any:
    status, value = result
    if status != cu.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"CUDA failed while describing the GPU: {status.name}")
    return value

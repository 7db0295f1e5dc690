"""Which specs can be packed, and the sizes of their packed blocks.

A packed block is a *body*, whose size the spec decides, and a *spill*, which holds what did not fit
the body. Only the kernel learns a spill's size. docs/internals/formats.md has the format.
"""

from ..core._args cimport packed_body_bytes, padded_values

from ..core._device import backend_of
from ..paged._spec import format_of

MAX_LAYER_BYTES = 256 << 20  # A grid has at most 65,535 tiles to a page.
MAX_PACKED_BYTES = 8 << 30  # Of all the KV that shares one spill, whose offsets have 32 bits.


def is_packable(spec):
    """Whether the spec is paged, and all its planes are bfloat16."""
    block_format = format_of(spec)
    dtypes = {plane.dtype.name for plane in block_format.layer_planes}
    return block_format.num_tokens is not None and dtypes == {"bfloat16"}


def require_packable(spec):
    block_format = format_of(spec)
    if not is_packable(spec):
        encoding = block_format.encoding
        raise TypeError(f"packed=True needs a bfloat16 cache, but this one is {encoding}")
    if block_format.layer_bytes > MAX_LAYER_BYTES or block_format.block_bytes > MAX_PACKED_BYTES:
        raise ValueError(
            f"packed=True takes blocks of up to {MAX_LAYER_BYTES:,} bytes a layer and "
            f"{MAX_PACKED_BYTES:,} in all, but these have {block_format.block_bytes:,}"
        )


def require_mapping(device):
    if not backend_of(device).can_map:
        raise RuntimeError(f"packed=True needs mapped host memory, which {device} refuses")


def stored_layer_bytes(block_format, bint packed):
    """The bytes of one layer of a block outside the GPU, as (body, largest spill)."""
    if not packed:
        return block_format.layer_bytes, 0
    sizes = [plane.size for plane in block_format.layer_planes]
    body = sum([packed_body_bytes(values) for values in sizes])
    return body, sum([padded_values(values) // 2 for values in sizes])


def body_bytes(spec):
    return spec.num_layers * stored_layer_bytes(format_of(spec), True)[0]


def max_spill_bytes(spec):
    return spec.num_layers * stored_layer_bytes(format_of(spec), True)[1]

"""A reader of packed blocks, from docs/internals/formats.md. It shares nothing with the kernels."""

import struct

import numpy as np


def page_shapes(spec):
    widths = [spec.head_dim] if spec.latent_dim else [spec.head_dim, spec.v_head_dim]
    return [(spec.block_size, spec.num_kv_heads, width) for width in widths] * spec.num_layers


def tile_sizes(spec):
    sizes = [int(np.prod(shape)) for shape in page_shapes(spec)]
    return [min(size - first, 4096) for size in sizes for first in range(0, size, 4096)]


def nibbles(data):
    data = np.frombuffer(data, np.uint8).astype(np.uint16)
    return np.stack([data & 15, data >> 4], axis=1).ravel()


def read_block(spec, body, spill):
    """A block's values in a host cache's order, and the ranges of the spill that they used."""
    values, used, at = [], [], 0
    for count in tile_sizes(spec):
        padded, head_bytes = -(-count // 32) * 32, -(-count // 512) * 16
        top, raw, listed, offset = struct.unpack_from("<BBHI", body, at)
        entries = np.frombuffer(body[at + 8 : at + head_bytes], "<u2")
        at += head_bytes
        codes = nibbles(body[at : at + padded // 2])
        at += padded // 2
        rests = np.frombuffer(body[at : at + padded], np.uint8).astype(np.uint16)
        at += padded
        assert raw in (0, 1)
        assert listed <= len(entries)
        assert not entries[listed:].any()
        if raw:
            exponents = nibbles(spill[offset : offset + padded // 2]) << 4 | codes
            used.append(range(offset, offset + padded // 2))
        else:
            assert offset == 0
            exponents = np.where(codes == 15, 0, top - codes)
            where = entries[:listed] >> 4
            exponents[where] = (entries[:listed] & 15) << 4 | codes[where]
        tile = (rests & 128) << 8 | exponents << 7 | rests & 127
        assert not tile[count:].any()
        values.append(tile[:count])
    assert at == len(body)
    return np.concatenate(values).astype(np.uint16), used


def read_stored(spec, stored):
    """The values of a block's stored form: its body, then a spill with no gaps."""
    size = sum(-(-n // 512) * 16 + -(-n // 32) * 48 for n in tile_sizes(spec))
    values, used = read_block(spec, stored[:size], stored[size:])
    assert sorted(i for part in used for i in part[::16]) == [*range(0, len(stored) - size, 16)]
    return values

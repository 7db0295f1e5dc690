"""Block keys: a chain of SHA-256 digests. The disk stores them, so they must never change."""

from __future__ import annotations

import struct
from collections.abc import Mapping, Sequence
from dataclasses import astuple, is_dataclass
from hashlib import sha256
from numbers import Integral

import numpy as np

from ..paged._base import BlockCache, fixed_scales_of
from ..paged._spec import StateSpec, format_of

VERSION = "kvcuda-keys-1"
MAX_NESTING = 16
MAX_NAME_BYTES = 255  # The longest salt or adapter name that events carry unchanged.
STAND_IN = "kvcuda:"  # Begins the hashed salt that events carry in place of any other value.

ExtrasAt = Mapping[int, object] | None


def encode(value: object, name: str, nesting: int = 0) -> bytes:
    """A letter for the type, a length and the content, so that no two values share their bytes."""
    if nesting > MAX_NESTING:
        raise ValueError(f"{name} is nested over {MAX_NESTING} deep")
    match value:
        case None:
            kind, content = b"n", b""
        case Integral() | np.bool_():
            kind, content = b"i", b"%x" % int(value)
        case _ if isinstance(value, float | np.float32 | np.float16):
            kind, content = b"f", struct.pack("<d", value)
        case str():
            kind, content = b"s", value.encode(errors="surrogatepass")
        case bytes() | bytearray():
            kind, content = b"b", bytes(value)
        case tuple() | list():
            kind, content = b"l", b"".join(encode(item, name, nesting + 1) for item in value)
        case Mapping():
            kind, content = b"m", b"".join(sorted(encode(p, name, nesting) for p in value.items()))
        case _:
            raise TypeError(
                f"{name} may hold None, numbers, strings, bytes, and tuples, lists and dicts of "
                f"those, but not {type(value)}"
            )
    return kind + len(content).to_bytes(8, "little") + content


def router_names(salt: object, extras: object) -> tuple[bytes | None, bytes | None]:
    """The salt and the adapter's name that events give a prompt.

    Routers know both only as strings. Any other value gets a salt that no request has, so that a
    router misses its blocks and never takes them for another prompt's.
    """
    if all(name is None or _is_plain(name) for name in (salt, extras)):
        return _utf8(salt), _utf8(extras)
    digest = sha256(encode(salt, "salt") + encode(extras, "extras")).hexdigest()
    return _utf8(STAND_IN + digest), None


def _is_plain(name: object) -> bool:
    """Whether events can carry `name` unchanged. A router would take an empty one for None."""
    if not isinstance(name, str) or not name.isprintable() or name.startswith(STAND_IN):
        return False
    return 0 < len(name.encode()) <= MAX_NAME_BYTES


def _utf8(name: object) -> bytes | None:
    return name.encode() if isinstance(name, str) else None


def format_digest(caches: Sequence[BlockCache], shard: object) -> bytes:
    """A digest of all that decides what the blocks' bytes mean. The layout is no part of that."""
    if is_dataclass(shard) and not isinstance(shard, type):  # Such as an Endpoint's Shard.
        shard = astuple(shard)
    formats = b"".join(encode(_describe(cache), "the format") for cache in caches)
    if len(caches) > 1:  # Or a second group could be taken for a shard.
        formats = encode(len(caches), "the groups") + formats
    return sha256(formats + encode(shard, "shard")).digest()


def _describe(cache: BlockCache) -> tuple[object, ...]:
    spec, scales, encoding = cache.spec, [], format_of(cache.spec).encoding
    if isinstance(spec, StateSpec):
        return VERSION, spec.num_layers, encoding
    for name, scale in fixed_scales_of(cache).items():
        if scale is None:
            raise ValueError(
                f"the cache's {name} is an array on the device, so it could change under the "
                "blocks that were stored with it; give PagedCache numbers or a NumPy array"
            )
        scales.append(np.broadcast_to(scale, (spec.num_layers, spec.num_kv_heads)).tobytes())
    sizes = spec.num_layers, spec.num_kv_heads, spec.head_dim, spec.v_head_dim, spec.latent_dim
    return VERSION, *sizes, spec.block_size, encoding, scales


def model_digest(format_digest: bytes, model: str) -> bytes:
    if not isinstance(model, str):
        raise TypeError(f'model must be a string such as "name@revision", not {type(model)}')
    if not model:
        raise ValueError('model is empty, but must name the weights, as in "name@revision"')
    return sha256(format_digest + encode(model, "model")).digest()

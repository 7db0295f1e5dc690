"""Block keys: a chain of SHA-256 digests. The disk stores them, so they must never change."""

from __future__ import annotations

import copy
import struct
from collections.abc import Mapping
from dataclasses import astuple, is_dataclass
from hashlib import sha256
from numbers import Integral
from typing import TYPE_CHECKING, Self

import numpy as np

from ..core._integers import pack_ints, read_int
from ..paged._cache import PagedCache

if TYPE_CHECKING:
    from ..core._integers import Integers

VERSION = "kvcuda-keys-1"
TOKEN_BYTES = 4
MAX_NESTING = 16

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


def format_digest(cache: PagedCache, shard: object) -> bytes:
    """Covers all that decides what a block's bytes mean. The layout does not."""
    spec, scales = cache.spec, []
    if is_dataclass(shard) and not isinstance(shard, type):  # Such as an Endpoint's Shard.
        shard = astuple(shard)
    for name, scale in cache._fixed_scales.items():
        if scale is None:
            raise ValueError(
                f"the cache's {name} is an array on the device, so it could change under the "
                "blocks that were stored with it; give PagedCache numbers or a NumPy array"
            )
        scales.append(np.broadcast_to(scale, (spec.num_layers, spec.num_kv_heads)).tobytes())
    sizes = spec.num_layers, spec.num_kv_heads, spec.head_dim, spec.v_head_dim, spec.latent_dim
    fields = VERSION, *sizes, spec.block_size, spec.dtype.name, scales
    return sha256(encode(fields, "the format") + encode(shard, "shard")).digest()


def model_digest(format_digest: bytes, model: str) -> bytes:
    if not isinstance(model, str):
        raise TypeError(f'model must be a string such as "name@revision", not {type(model)}')
    if not model:
        raise ValueError('model is empty, but must name the weights, as in "name@revision"')
    return sha256(format_digest + encode(model, "model")).digest()


class Chain:
    """The keys of a sequence's whole blocks. The list `keys` only ever grows."""

    def __init__(self, model_digest: bytes, block_size: int, salt: object, extras: object) -> None:
        self.keys: list[bytes] = []
        self.num_tokens = 0
        self._block_size = block_size
        self._last = sha256(model_digest + encode(salt, "salt") + encode(extras, "extras")).digest()
        self._tokens = self._extras = b""  # Of the block that is not whole yet.

    def copy(self) -> Self:
        other = copy.copy(self)
        other.keys = self.keys.copy()
        return other

    def add(self, addition: Addition) -> None:
        size, first = self._block_size, len(self.keys)
        extras = {0: self._extras} if self._extras else {}
        for index, content in addition.extras:
            block, offset = divmod(self.num_tokens + index, size)
            extra = offset.to_bytes(TOKEN_BYTES, "little") + content
            extras[block - first] = extras.get(block - first, b"") + extra
        tokens, step, last = self._tokens + addition.tokens, size * TOKEN_BYTES, self._last
        count = len(tokens) // step
        for i in range(count):
            last = sha256(last + tokens[i * step : i * step + step] + extras.get(i, b"")).digest()
            self.keys.append(last)
        self._last, self._tokens, self._extras = (
            last,
            tokens[count * step :],
            extras.get(count, b""),
        )
        self.num_tokens += addition.num_tokens


class Addition:
    """Checked tokens, and the extras that belong at some of them."""

    def __init__(self, tokens: Integers, extras_at: ExtrasAt) -> None:
        self.tokens = pack_ints(tokens, "tokens", 0, 2**31 - 1)
        self.num_tokens = len(self.tokens) // TOKEN_BYTES
        if not (extras_at is None or isinstance(extras_at, Mapping)):
            raise TypeError(f"extras_at must be a dict by token index, not {type(extras_at)}")
        if extras_at and not self.num_tokens:
            raise ValueError("extras_at has an index, but there are no tokens")
        last = self.num_tokens - 1
        self.extras = sorted(
            (read_int(index, "an index in extras_at", 0, last), encode(extra, "extras_at"))
            for index, extra in (extras_at or {}).items()
        )

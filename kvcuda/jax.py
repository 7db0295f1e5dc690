"""Stores into a cache that JAX owns: inside `jit`, in place, and on XLA's stream."""

from __future__ import annotations

from collections import OrderedDict, deque
from contextlib import suppress
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from jax.typing import ArrayLike

from .core._device import Device, timeline_of
from .core._integers import read_int
from .core._ndarray import asarray, ndarray
from .core._stream import Stream, is_capturing
from .paged._cache import PagedCache
from .paged._format import NVFP4_DTYPE
from .paged._layouts import axes_of
from .paged._ops import SCALE_RANGE
from .paged._spec import MAX_INDEX, CacheSpec, format_of

__all__ = ["check", "store"]

_DLPACK_CPU = 1
_CONVERTED = "float32", "float16", "bfloat16"
_MAX_WRAPPED = 1024

# An LRU cache of wrappers, by the addresses and format of a layer and its scales, since wrapping
# allocates and waits. A wrapper does not own the memory, so it may store only while XLA is passing
# the same addresses to `_launch`.
_wrapped: OrderedDict[tuple[Any, ...], PagedCache] = OrderedDict()
# Wrappers that were used under capture. XLA's graph may write their fault flags, so they stay.
_captured: dict[tuple[Any, ...], PagedCache] = {}
_faults: deque[Exception] = deque(maxlen=_MAX_WRAPPED)  # From dropped wrappers, for `check`.


def store(
    keys: jax.Array,
    values: jax.Array,
    k: ArrayLike,
    v: ArrayLike,
    slots: ArrayLike,
    *,
    layout: str = "NHD",
    null_block: int | None = None,
    k_scale: ArrayLike = 1.0,
    v_scale: ArrayLike = 1.0,
) -> tuple[jax.Array, jax.Array]:
    """One layer's `keys` and `values`, with row i of `k` and `v` written to `slots[i]`.

    This is `PagedCache.store` as a pure function. It writes in place if the enclosing `jit` donates
    `keys` and `values`; otherwise XLA copies them first. An fp8 cache's scales are numbers or
    arrays by head, and may be traced.
    """
    for name, layer in ("keys", keys), ("values", values):
        if isinstance(layer, ndarray) and _has_gaps(layer):
            raise TypeError(
                f"{name} is a view with gaps, such as a CachePool's, and JAX takes none: keep "
                "each group's layers in JAX arrays of their own"
            )
        if not isinstance(layer, jax.Array):
            raise TypeError(f"{name} must be one layer's JAX array, not {type(layer)}")
    spec, num_blocks = _describe(keys, values, layout)
    if null_block is not None:
        null_block = read_int(null_block, "null_block", 0, num_blocks - 1)
    inputs = {"k": k, "v": v, "slots": slots, "k_scale": k_scale, "v_scale": v_scale}
    for name, given in inputs.items():
        if isinstance(given, ndarray):  # A jit would keep the first step's values as a constant.
            raise TypeError(
                f"{name} is a kvcuda array; give jnp.from_dlpack({name}) to the jit instead"
            )
    k, v, slots = jnp.asarray(k), jnp.asarray(v), _read_slots(slots)
    _check_rows(spec, k, v, len(slots))
    scales = _read_scale(spec, k_scale, "k_scale") + _read_scale(spec, v_scale, "v_scale")
    if not len(slots):
        return keys, values
    stored: tuple[jax.Array, jax.Array] = _store(
        layout, null_block, keys, values, k, v, slots, *scales
    )
    return stored


def check(results: Any) -> None:
    """Wait for `results`, arrays that depend on the stores, and raise if a store had bad input.

    A bad slot is an IndexError, and a bad traced scale a ValueError. This checks every finished
    store of the process, and each call raises the fault of one layer.
    """
    jax.block_until_ready(results)  # type: ignore[no-untyped-call]
    for layer in [*_wrapped.values(), *_captured.values()]:
        layer.check()
    if _faults:
        raise _faults.popleft()


def _has_gaps(array: ndarray) -> bool:
    steps = zip(array.shape, array.strides, strict=True)
    reach = sum((size - 1) * abs(stride) for size, stride in steps) + array.dtype.itemsize
    return reach > array.nbytes > 0


def _describe(keys: jax.Array, values: jax.Array, layout: str) -> tuple[CacheSpec, int]:
    axes = axes_of(layout)
    if keys.ndim != len(axes):
        raise ValueError(f"keys has shape {keys.shape}, but a layer is [{', '.join(axes)}]")
    if values.shape[:-1] != keys.shape[:-1]:
        raise ValueError(f"values has shape {values.shape}, but keys has {keys.shape}")
    if values.dtype != keys.dtype:
        raise TypeError(f"values is {values.dtype}, but keys is {keys.dtype}")
    if keys.dtype.name in ("int8", NVFP4_DTYPE):
        raise TypeError(
            f"keys is {keys.dtype}, whose pages need scales, and kvcuda.jax.store takes none: use "
            "PagedCache.wrap"
        )
    size = dict(zip(axes, keys.shape, strict=True))
    v_head_dim = read_int(values.shape[-1], "the head size of values", 1, MAX_INDEX)
    spec = CacheSpec(1, size["H"], size["D"], size["N"], keys.dtype, v_head_dim=v_head_dim)
    return spec, read_int(size["P"], "the number of blocks", 1, MAX_INDEX // spec.block_size)


def _read_slots(slots: Any) -> jax.Array:
    if not any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(slots)):
        known = np.asarray(slots)  # JAX would truncate to 32 bits, maybe to a valid slot.
        if (wide := known[(known > MAX_INDEX) | (known < -MAX_INDEX)]).size:
            raise ValueError(f"slots has {wide[0]}, but a slot is from -1 to {MAX_INDEX}")
    array = jnp.asarray(slots)
    if array.ndim != 1:
        raise ValueError(f"slots has shape {array.shape}, but must have one dimension")
    if array.size and array.dtype.name not in ("int32", "int64"):
        raise TypeError(f"slots is {array.dtype}, but must be int32 or int64")
    return array


def _check_rows(spec: CacheSpec, k: jax.Array, v: jax.Array, tokens: int) -> None:
    for name, rows, width in ("k", k, spec.head_dim), ("v", v, spec.v_head_dim):
        if rows.shape[1:] != (spec.num_kv_heads, width):
            raise ValueError(
                f"{name} has shape {rows.shape}, but this cache needs "
                f"(tokens, {spec.num_kv_heads}, {width}): tokens, KV heads and head size"
            )
        if len(rows) < tokens:
            raise ValueError(f"{name} has {len(rows)} rows, but there are {tokens} slots")
    if k.dtype != spec.dtype == np.uint8:
        raise TypeError(f"k is {k.dtype}, but a uint8 cache converts nothing")
    if k.dtype != spec.dtype and k.dtype.name not in _CONVERTED:
        raise TypeError(
            f"k is {k.dtype}, but a {spec.dtype} cache takes its own dtype, or converts "
            f"{', '.join(_CONVERTED)}"
        )
    if v.dtype != k.dtype:
        raise TypeError(f"v is {v.dtype}, but k is {k.dtype}")


def _read_scale(spec: CacheSpec, scale: Any, name: str) -> list[jax.Array]:
    """The operands that a scale adds: for fp8 one, shaped [layers, heads], and otherwise none."""
    if not format_of(spec).has_static_scales:
        if isinstance(scale, jax.Array) or np.any(np.not_equal(scale, 1)):
            raise ValueError(f"{name} is given, but only fp8 has scales, and this is {spec.dtype}")
        return []
    low, high = SCALE_RANGE
    if not isinstance(scale, jax.Array):
        scale = np.asarray(scale, float)
        if not np.all((scale >= low) & (scale <= high)):
            raise ValueError(f"{name} is {scale}, but must be from {low:.3g} to {high:.3g}")
    if scale.shape not in ((), (spec.num_kv_heads,)):
        raise ValueError(
            f"{name} has shape {scale.shape}, but must be a number, or have shape "
            f"({spec.num_kv_heads},) by head"
        )
    return [jnp.asarray(scale, jnp.float32).reshape(1, -1)]


@partial(jax.jit, static_argnums=(0, 1))  # Or each call outside a jit would compile anew.
def _store(layout: str, null_block: int | None, *operands: jax.Array) -> Any:
    call = buffer_callback(
        partial(_launch, layout, null_block),
        operands[:2],
        input_output_aliases={0: 0, 1: 1},
        command_buffer_compatible=True,
    )
    return call(*operands)


def _launch(
    layout: str, null_block: int | None, context: Any, layer: tuple[Any, Any], *operands: Any
) -> None:
    """XLA calls this with its buffers, each time it runs the store or captures it in a graph."""
    _, _, k, v, slots, *scales = operands
    on_host = k.__dlpack_device__()[0] == _DLPACK_CPU
    stream = _host_stream() if on_host else context.stream
    held = [asarray(buffer.__dlpack__(), stream=stream) for buffer in (*layer, *scales)]
    keys, values, *scales = held
    key = layout, null_block, keys.device, keys.dtype, *[(a.ptr, a.shape) for a in held]
    if (wrapped := _captured.get(key, _wrapped.get(key))) is None:
        k_scale, v_scale = scales or (1, 1)
        wrapped = PagedCache.wrap(
            [keys],
            [values],
            layout=layout,
            null_block=null_block,
            k_scale=k_scale,
            v_scale=v_scale,
            stream=stream,
        )
        wrapped = _wrapped.setdefault(key, wrapped)
    if _is_capturing(keys.device, stream):
        wrapped = _captured.setdefault(key, wrapped)
        _wrapped.pop(key, None)
    else:
        _drop_oldest(keeping=key)
    wrapped.store(0, k.__dlpack__(), v.__dlpack__(), slots.__dlpack__(), stream=stream)
    if on_host:
        stream.synchronize()  # XLA has no stream there, and takes its buffers back at once.


def _is_capturing(device: Device, stream: Any) -> bool:
    return is_capturing(timeline_of(device).resolve(stream))


def _drop_oldest(keeping: tuple[Any, ...]) -> None:
    """Bound `_wrapped`: XLA may move any scale, and a layer that is not donated, at every step."""
    with suppress(KeyError):
        _wrapped.move_to_end(keeping)
    while len(_wrapped) > _MAX_WRAPPED:
        _, oldest = _wrapped.popitem(last=False)
        for _kind in "slot", "scale":  # Each check raises only one kind of fault.
            try:
                oldest.check()
            except (IndexError, ValueError) as fault:
                _faults.append(fault.with_traceback(None))
            else:
                break


@cache
def _host_stream() -> Stream:
    return Device("cpu").stream()

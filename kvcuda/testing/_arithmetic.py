"""The kernels' arithmetic in NumPy, in float32, on rows of shape [tokens, heads, width]."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ..paged._format import FP8_DTYPES, NVFP4_DTYPE, NVFP4_GROUP
from ..paged._spec import CacheSpec

Array = NDArray[Any]

_LARGEST = {"float8_e4m3fn": 448.0, "float8_e5m2": 57344.0, NVFP4_DTYPE: 6.0}
_LEAST_TOKEN_SCALE = np.float32(1e-6)
# Infinities and NaNs are values like any other here.
_quietly = np.errstate(all="ignore")


@_quietly
def normalise(rows: Array, weight: Array | None, eps: float) -> Array:
    if weight is None:
        return rows
    x = rows.astype(np.float32)
    factor = 1 / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + np.float32(eps))
    normalised: Array = x * factor * weight.astype(np.float32)
    return normalised.astype(rows.dtype)


@_quietly
def rotate(rows: Array, angles: Array, interleaved: bool) -> Array:
    """`angles` has each token's row of cos_sin."""
    end = angles.shape[-1]
    cos, sin = np.split(angles[:, None], 2, axis=-1)
    first = np.s_[..., 0:end:2] if interleaved else np.s_[..., : end // 2]
    second = np.s_[..., 1:end:2] if interleaved else np.s_[..., end // 2 : end]
    a, b, rotated = rows[first].astype(np.float32), rows[second].astype(np.float32), rows.copy()
    rotated[first], rotated[second] = a * cos - b * sin, b * cos + a * sin
    return rotated


@_quietly
def encode(rows: Array, spec: CacheSpec, static_scales: Array) -> list[Array]:
    """`rows` as the pages store them: values, and then any scales. `static_scales` is by head."""
    if rows.dtype == spec.dtype:
        return [rows]
    x = rows.astype(np.float32)
    if spec.scales:
        return _scale_by_token(x, spec.dtype)
    if spec.dtype.name == NVFP4_DTYPE:
        return _scale_by_group(x, static_scales[:, None, None])
    if spec.dtype.name in FP8_DTYPES:
        return [_saturate(x / static_scales[:, None], spec.dtype)]
    return [x.astype(spec.dtype)]


@_quietly
def decode(stored: list[Array], dtype: np.dtype[Any], static_scales: Array) -> Array:
    """The inverse of `encode`."""
    values, *scales = stored
    if not scales and values.dtype == dtype:
        return values
    x = values.astype(np.float32)
    if scales and values.dtype == np.uint8:
        codes = np.stack([values & 15, values >> 4], axis=-1).view(NVFP4_DTYPE)
        groups = codes.astype(np.float32).reshape(*scales[0].shape, NVFP4_GROUP)
        x = (groups * scales[0].astype(np.float32)[..., None]) * static_scales[:, None, None]
        x = x.reshape(*values.shape[:-1], 2 * values.shape[-1])
    elif scales:
        x *= scales[0][..., None]
    elif values.dtype.name in FP8_DTYPES:
        x *= static_scales[:, None]
    return x.astype(dtype)


def _saturate(x: Array, dtype: DTypeLike) -> Array:
    largest = _LARGEST[np.dtype(dtype).name]
    return np.clip(x, -largest, largest).astype(dtype)


def _scale_by_token(x: Array, dtype: np.dtype[Any]) -> list[Array]:
    largest_code = np.float32(127 if dtype == np.int8 else 448)
    scales = np.maximum(np.abs(x).max(axis=-1, keepdims=True) / largest_code, _LEAST_TOKEN_SCALE)
    scaled = np.where(np.isfinite(scales), x * (1 / scales), 0)
    if dtype == np.int8:
        return [np.trunc(scaled + np.copysign(0.5, scaled)).astype(dtype), scales[..., 0]]
    return [_saturate(scaled, dtype), scales[..., 0]]


def _scale_by_group(x: Array, static_scales: Array) -> list[Array]:
    *outer, width = x.shape
    groups = x.reshape(*outer, width // NVFP4_GROUP, NVFP4_GROUP)
    largest = np.abs(groups).max(axis=-1, keepdims=True)
    scales = _saturate(largest / (6 * static_scales), "float8_e4m3fn")
    combined = scales.astype(np.float32) * static_scales
    codes = _saturate(np.where(combined > 0, groups * (1 / combined), 0), NVFP4_DTYPE)
    nibbles = codes.view(np.uint8).reshape(x.shape)
    return [nibbles[..., ::2] | nibbles[..., 1::2] << 4, scales[..., 0]]

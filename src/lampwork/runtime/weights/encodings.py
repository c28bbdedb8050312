"""Weights at lower precision: how their numbers are chosen, and what they stand for.

A weight is encoded as *rows*, one for each output channel, so its channels come first. An encoding
is a table of arrays, its *parts*. Those whose names start with `input_` describe the layer's input,
and every other has one row for each of the weight's. `ops/families/reduced_precision.py` computes
with them.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lampwork.ir.dtypes import DType
from lampwork.ops.symbolic.encoded import GROUP, INT4_ZERO
from lampwork.runtime.weights import affine

Parts = affine.Parts

_HALF_BITS = 16
_MOST_INT8, _MOST_UINT8 = 127, 255
# The codes to try for a group's largest weight. On SmolLM2, 8 alone diverges a quarter more.
_INT4_PEAKS = (7, 7.5, 8, 8.5, 9)
# No channel's range is taken for less than this share of the widest, since it may just be asleep.
_LEAST_RANGE = 1e-2


class InputRange(NamedTuple):
    """The least and the greatest value that calibration saw in each input channel."""

    low: np.ndarray
    high: np.ndarray
    is_steady: bool = True  # Whether the samples are about as large as each other.


class Codec(NamedTuple):
    encode: Callable[[np.ndarray, InputRange | None], Parts]
    decode: Callable[[Parts], np.ndarray]
    takes: Callable[[tuple[int, ...]], bool] = lambda shape: True  # Any other gets int8.


@dataclass(frozen=True)
class Encoded:
    precision: str
    dim: int  # Of the weight's output channels.
    parts: Parts
    layer: str = ""
    error: float | None = None  # Of the layer's results, over the calibration.

    def decoded(self) -> np.ndarray:
        """In float32, with the weight's own order of dims."""
        decode = CODECS[self.precision].decode if self.precision in CODECS else affine.decode
        return np.moveaxis(decode(self.parts), 0, self.dim)

    def stands_for(self, weight: np.ndarray) -> bool:
        return np.array_equal(from_float32(self.decoded(), weight.dtype), weight)


def as_float32(array: np.ndarray) -> np.ndarray:
    if array.dtype != DType.BFLOAT16.numpy:
        return array.astype(np.float32, copy=False)
    return (array.view(np.uint16).astype(np.uint32) << _HALF_BITS).view(np.float32)


def from_float32(array: np.ndarray, dtype: np.dtype[np.generic]) -> np.ndarray:
    """Rounds finite numbers to the nearest, and ties to even."""
    if dtype != DType.BFLOAT16.numpy:
        return array.astype(dtype, copy=False)
    bits = array.view(np.uint32)
    rounded = bits + (0x7FFF + (bits >> _HALF_BITS & 1)) >> _HALF_BITS
    return rounded.astype(np.uint16).view(dtype)


def along(vector: np.ndarray, dim: int, rank: int) -> np.ndarray:
    """A view that broadcasts along this dim."""
    return vector.reshape(-1, *[1] * (rank - dim - 1))


def _encode_bfloat16(rows: np.ndarray, _: InputRange | None) -> Parts:
    return {"values": from_float32(rows, DType.BFLOAT16.numpy)}


def _decode_bfloat16(parts: Parts) -> np.ndarray:
    return as_float32(parts["values"])


def _encode_int8(rows: np.ndarray, seen: InputRange | None) -> Parts:
    """The weight is `values * scales * input_scales`. The input is multiplied by the last."""
    parts = {} if seen is None else _input_parts(rows, seen)
    if parts:
        rows = rows / along(parts["input_scales"], 1, rows.ndim)
    scales = np.abs(rows).reshape(len(rows), -1).max(1) / _MOST_INT8
    steps = along(np.maximum(scales, np.finfo(np.float32).tiny), 0, rows.ndim)
    return parts | {"values": np.rint(rows / steps).astype(np.int8), "scales": scales}


def _input_parts(rows: np.ndarray, seen: InputRange) -> Parts:
    """Shares each input channel's range evenly with its weights, as SmoothQuant does. A convolution
    of steady inputs also gets a fixed range, so that the layer before it can write bytes."""
    others = (0, *range(2, rows.ndim))
    inputs, weights = np.maximum(-seen.low, seen.high), np.abs(rows).max(others)
    if not (np.isfinite(inputs).all() and inputs.any() and weights.any()):
        return {}
    inputs, weights = (np.maximum(x / x.max(), _LEAST_RANGE) for x in (inputs, weights))
    scales = np.sqrt(weights / inputs)
    if rows.ndim == 2 or not seen.is_steady:
        return {"input_scales": scales}
    low, high = min((seen.low * scales).min(), 0), max((seen.high * scales).max(), 0)
    step = (high - low) / _MOST_UINT8
    return {"input_scales": scales / step, "input_zero": np.array(round(-low / step), np.int32)}


def _decode_int8(parts: Parts) -> np.ndarray:
    rows: np.ndarray = parts["values"] * along(parts["scales"], 0, parts["values"].ndim)
    if "input_scales" in parts:
        rows *= along(parts["input_scales"], 1, rows.ndim)
    return rows


def has_whole_groups(shape: tuple[int, ...]) -> bool:
    return len(shape) == 2 and shape[1] % GROUP == 0


def _encode_int4(rows: np.ndarray, _: InputRange | None) -> Parts:
    """A weight is `(code - 8) * scale`. A byte holds two codes, the first in its low half."""
    groups = rows.reshape(-1, GROUP)
    scales = from_float32(_int4_scales(groups), DType.BFLOAT16.numpy)
    codes = (_in_int4(_ratios(groups, as_float32(scales))) + INT4_ZERO).astype(np.uint8)
    values = codes[:, ::2] | codes[:, 1::2] << 4
    return {"values": values.reshape(len(rows), -1), "scales": scales.reshape(len(rows), -1)}


def _ratios(groups: np.ndarray, scales: np.ndarray) -> np.ndarray:
    ratios: np.ndarray = groups / np.where(scales == 0, np.float32(1), scales)[:, None]
    return ratios


def _in_int4(x: np.ndarray) -> np.ndarray:
    nearest: np.ndarray = np.rint(x).clip(-INT4_ZERO, INT4_ZERO - 1)
    return nearest


def _int4_scales(groups: np.ndarray) -> np.ndarray:
    """Of a few ways to round each group, the one that a least-squares scale fits best.

    A scale has the sign that gives the largest weight the longer, negative, side of the codes.
    """
    peaks = -groups[np.arange(len(groups)), np.abs(groups).argmax(1)]
    units = _ratios(groups, peaks)
    best, best_fit = np.zeros((2, len(groups)), np.float32)
    for peak in _INT4_PEAKS:
        codes = _in_int4(units * peak)
        shared, own = (np.einsum("gk,gk->g", codes, other) for other in (units, codes))
        scales = shared / np.maximum(own, 1)
        best = np.where(scales * shared > best_fit, scales, best)
        best_fit = np.maximum(scales * shared, best_fit)
    fitted: np.ndarray = best * peaks
    return fitted


def _decode_int4(parts: Parts) -> np.ndarray:
    values, scales = parts["values"], as_float32(parts["scales"])
    codes = np.stack([values & 0x0F, values >> 4], -1).reshape(*scales.shape, GROUP)
    groups: np.ndarray = (codes - np.float32(INT4_ZERO)) * scales[..., None]
    return groups.reshape(len(values), -1)


CODECS = {
    "bfloat16": Codec(_encode_bfloat16, _decode_bfloat16),
    "int8": Codec(_encode_int8, _decode_int8),
    "int4": Codec(_encode_int4, _decode_int4, has_whole_groups),
}

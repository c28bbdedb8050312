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

Parts = dict[str, np.ndarray]

_HALF_BITS = 16
_MOST_INT8, _MOST_UINT8 = 127, 255
# No channel's range is taken for less than this share of the widest, since it may just be asleep.
_LEAST_RANGE = 1e-2


class InputRange(NamedTuple):
    """The least and the greatest value that calibration saw in each input channel."""

    low: np.ndarray
    high: np.ndarray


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
        return np.moveaxis(CODECS[self.precision].decode(self.parts), 0, self.dim)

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
    also gets a fixed range, so that the layer before it can write bytes."""
    others = (0, *range(2, rows.ndim))
    inputs, weights = np.maximum(-seen.low, seen.high), np.abs(rows).max(others)
    if not (np.isfinite(inputs).all() and inputs.any() and weights.any()):
        return {}
    inputs, weights = (np.maximum(x / x.max(), _LEAST_RANGE) for x in (inputs, weights))
    scales = np.sqrt(weights / inputs)
    if rows.ndim == 2:
        return {"input_scales": scales}
    low, high = min((seen.low * scales).min(), 0), max((seen.high * scales).max(), 0)
    step = (high - low) / _MOST_UINT8
    return {"input_scales": scales / step, "input_zero": np.array(round(-low / step), np.int32)}


def _decode_int8(parts: Parts) -> np.ndarray:
    rows: np.ndarray = parts["values"] * along(parts["scales"], 0, parts["values"].ndim)
    if "input_scales" in parts:
        rows *= along(parts["input_scales"], 1, rows.ndim)
    return rows


CODECS = {
    "bfloat16": Codec(_encode_bfloat16, _decode_bfloat16),
    "int8": Codec(_encode_int8, _decode_int8),
}

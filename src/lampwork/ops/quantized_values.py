"""Quantized tensors and packed layers as plain data, which need neither torch nor its engines."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np


class Quantized(NamedTuple):
    """A quantized tensor. Its values are `(integers - zero_point) * scale`.

    If it has an `axis`, the scale and the zero point are vectors along that dim. A call with torch
    sees one of torch's quantized tensors in its place.
    """

    integers: Any
    scale: Any
    zero_point: Any
    axis: int | None = None


class Layer(NamedTuple):
    """A quantized weight and what goes with it. The last five fields are a convolution's."""

    weight: Any  # Of int8 or uint8; or of float16, and then it has no scales.
    scales: Any = None  # A vector of float32, with one for each channel or one for all.
    zero_points: Any = None  # Likewise, or None if they are all 0.
    bias: Any = None
    stride: tuple[int, ...] = ()
    padding: tuple[int, ...] = ()
    dilation: tuple[int, ...] = ()
    output_padding: tuple[int, ...] | None = None  # None unless it is transposed.
    groups: int = 1


@dataclass(frozen=True, eq=False)
class Packed:
    """What one of torch's `PackedParams` objects holds. Nothing changes it, but for a bias."""

    kind: str  # "linear", "convolution", "embedding", "embedding_4bit" or "cell".
    layers: tuple[Layer, ...]  # A recurrent cell has two: for its input and for its state.
    reduce_range: bool = False  # Whether a cell quantizes those to 7 bits.


def nibbles(data: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """The 4-bit integers of this shape that these bytes hold, the low half of each first."""
    halves = np.stack([data & 15, data >> 4], -1).reshape(-1)
    return halves[: math.prod(shape)].reshape(shape)

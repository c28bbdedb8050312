"""Reads the weights that a file holds at lower precision, and makes the floats they stand for."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from lampwork.formats.lamp.graphs import Json, typed
from lampwork.formats.tensors import Bytes, Placement
from lampwork.ir.dtypes import DType
from lampwork.runtime.weights import affine
from lampwork.runtime.weights.encodings import CODECS, Encoded, InputRange, Parts, from_float32
from lampwork.runtime.weights.paging import Spill

_MOST_NUMBERS_A_BYTE = 2
_MOST_DIMS = 5


class EncodedWeights:
    """Native code trusts the parts of a weight to fit it, so here they are made to."""

    def __init__(self, storages: Mapping[str, Bytes], entries: Sequence[Json]) -> None:
        self._unused = dict(storages)
        self._entries = entries
        self._spill: Spill | None = None

    def read(self, entry: Json, dtype: DType) -> tuple[Encoded, Bytes]:
        """The weight, and a storage that holds it as floats."""
        place = Placement(0, entry["sizes"], entry["strides"])
        precision, dim, sizes = entry["precision"], typed(entry["dim"], int), list(place.sizes)
        if precision not in (*CODECS, *affine.PRECISIONS):
            raise ValueError(f"it has a weight in {precision!s:.16}; upgrade lampwork")
        parts = {name: self._part(part) for name, part in typed(entry["parts"], dict).items()}
        most = _MOST_NUMBERS_A_BYTE * sum(part.nbytes for part in parts.values())
        is_sound = (
            dtype.is_floating
            and 0 <= dim < 2 <= len(sizes) <= _MOST_DIMS
            and all(type(size) is int and size > 0 for size in sizes)
            and math.prod(sizes) <= most
            and _fit(parts, precision, (sizes.pop(dim), *sizes))
        )
        if not is_sound:
            raise ValueError("it is malformed: the parts of a weight do not fit it")
        error = None if entry.get("error") is None else float(entry["error"])
        encoded = Encoded(precision, dim, parts, typed(entry["layer"], str), error)
        floats = np.zeros(math.prod(place.sizes), dtype.numpy)
        place.within(floats)[...] = from_float32(encoded.decoded(), dtype.numpy)
        spilled = self._spill.copy_of(floats.view(np.uint8)) if self._spill else None
        return encoded, floats.view(np.uint8) if spilled is None else spilled

    def _part(self, part: Json) -> np.ndarray:
        """No two share a storage, so that a small file cannot stand for a huge model."""
        dtype = DType[typed(part["dtype"], str).upper()].numpy
        sizes, data = typed(part["sizes"], list), self._unused.pop(part["storage"])
        return np.ndarray(sizes, dtype, data.data)

    def __enter__(self) -> EncodedWeights:
        """Native code never reads the floats, so in a file they take no memory."""
        weights = [entry for entry in self._entries if entry["kind"] == "encoded_tensor"]
        sizes = [math.prod(map(int, x["sizes"][:_MOST_DIMS])) for x in weights]
        most = _MOST_NUMBERS_A_BYTE * sum(map(len, self._unused.values()))
        self._spill = Spill(min(sum(sizes), most) * DType.FLOAT32.itemsize, len(weights))
        return self

    def __exit__(self, *details: object) -> None:
        if self._spill:
            self._spill.__exit__(*details)


def _fit(parts: Parts, precision: str, shape: tuple[int, ...]) -> bool:
    """Whether they are such as encoding rows of this shape gives, with or without calibration."""
    if precision in affine.PRECISIONS:
        return affine.fit(parts, precision, shape)
    codec, row = CODECS[precision], np.ones((1, *shape[1:]), np.float32)
    if not codec.takes(shape):
        return False
    found = {name: (part.dtype, part.shape) for name, part in parts.items()}
    ones = np.ones(shape[1], np.float32)
    for seen in (None, InputRange(ones, ones, True), InputRange(ones, ones, False)):
        expected = {
            name: (x.dtype, x.shape if name.startswith("input_") else (shape[0], *x.shape[1:]))
            for name, x in codec.encode(row, seen).items()
        }
        if found == expected:
            return True
    return False

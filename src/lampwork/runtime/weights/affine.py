"""Weights that were quantized elsewhere, kept with the very codes and scales that they came with.

A weight is `(code * scale + offset) * input_scale`. There is a scale and an offset for each group
of a row. The codes are int8, or else numbers from 0 to 15, two in a byte with the first lowest.
`ops/families/affine_products.py` computes with them.
"""

from __future__ import annotations

import numpy as np

from lampwork.ops.symbolic.encoded import NIBBLES_IN_WORD, ROUNDINGS, Rounding

Parts = dict[str, np.ndarray]

BYTES, NIBBLES = PRECISIONS = "affine_int8", "affine_int4"
_MOST_NIBBLE = 15


def encode(
    codes: np.ndarray, scales: np.ndarray, offsets: np.ndarray, input_parts: Parts
) -> tuple[str, Parts]:
    """The precision and the parts. Codes that span no more than four bits get only those."""
    scales, offsets = (np.array(x, np.float32, order="C") for x in (scales, offsets))
    parts, least = input_parts | {"scales": scales}, int(codes.min())
    is_narrow = int(codes.max()) - least <= _MOST_NIBBLE
    if not is_narrow or codes.shape[1] // scales.shape[1] % NIBBLES_IN_WORD:
        parts["values"] = codes.astype(np.int8, order="C")
        return BYTES, parts | ({"offsets": offsets} if offsets.any() else {})
    codes = (codes - least).astype(np.uint8, order="C")
    values = codes[:, ::2] | codes[:, 1::2] << 4
    return NIBBLES, parts | {"values": values, "offsets": offsets + least * scales}


def decode(parts: Parts) -> np.ndarray:
    values, scales = parts["values"], parts["scales"]
    codes = values if values.dtype == np.int8 else np.stack([values & 0x0F, values >> 4], -1)
    groups = codes.reshape(*scales.shape, -1) * scales[..., None]
    if "offsets" in parts:
        groups += parts["offsets"][..., None]
    rows: np.ndarray = groups.reshape(len(values), -1)
    return rows * parts["input_scales"] if "input_scales" in parts else rows


def fit(parts: Parts, precision: str, shape: tuple[int, ...]) -> bool:
    """Whether they are such as a weight of this shape has."""
    if len(shape) != 2 or "scales" not in parts or parts["scales"].ndim != 2:
        return False
    (rows, columns), groups, is_narrow = shape, parts["scales"].shape[1], precision == NIBBLES
    if not groups or columns % (groups * NIBBLES_IN_WORD if is_narrow else groups):
        return False
    allowed: dict[str, object] = {
        "values": (np.uint8, (rows, columns // 2)) if is_narrow else (np.int8, shape),
        "input_scales": (np.float32, (columns,)),
        **dict.fromkeys(("scales", "offsets"), (np.float32, (rows, groups))),
        **dict.fromkeys(ROUNDINGS, (np.float32, (len(Rounding._fields),))),
    }
    is_whole = "values" in parts and ("offsets" in parts or not is_narrow)
    return is_whole and all(allowed.get(name) == (x.dtype, x.shape) for name, x in parts.items())

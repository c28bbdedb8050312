"""A tensor as TorchScript's `str` writes it, which is how C++ prints one."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

_LINE_WIDTH = 80


class _Format(NamedTuple):
    width: int
    code: str
    scale: float = 1.0

    def heading(self) -> str:
        return f"{self.scale:g} *\n" * (self.scale != 1)

    def text(self, x: float) -> str:
        return format(x / self.scale, f"{self.width}{self.code}")


def _format_for(elements: np.ndarray) -> _Format:
    sizes = np.abs(elements[np.isfinite(elements)])
    ends = (sizes.min(), sizes.max()) if sizes.size else (0, 0)
    least, most = (math.floor(math.log10(x)) + 1 if x else 1 for x in ends)  # In digits.
    if (sizes == np.ceil(sizes)).all():
        return _Format(11, ".4e") if most > 9 else _Format(most + 1, "g")
    if most - least > 4:
        return _Format(11 + (max(abs(most), abs(least)) > 99), ".4e")
    if 0 <= most <= 5:
        return _Format(max(most + 6, 7), ".4f")
    return _Format(7, ".4f", 10.0 ** (most - 1))


def _matrix(rows: np.ndarray, indent: str) -> str:
    form, count = _format_for(rows), rows.shape[1]
    per_line = (_LINE_WIDTH - len(indent)) // (form.width + 1)
    is_scaled, blocks = form.scale != 1, []
    for first in range(0, count, per_line):
        columns = f"Columns {first + 1} to {min(first + per_line, count)}{indent}"
        lines = (" ".join(map(form.text, row[first : first + per_line])) + "\n" for row in rows)
        heading = columns * (per_line < count) + (form.heading() + indent) * is_scaled
        blocks.append(heading + (indent + " " * is_scaled).join(lines))
    return "\n".join(blocks)


def tensor_text(elements: np.ndarray, type_name: str) -> str:
    """`elements` are in float64, and `type_name` is such as "Float"."""
    if elements.ndim == 0:
        body = repr(float(elements)).removesuffix(".0") + "\n"
    elif not elements.size:
        body = ""
    elif elements.ndim == 1:
        form = _format_for(elements)
        body = form.heading() + "".join(f"{form.text(x)}\n" for x in elements)
    elif elements.ndim == 2:
        body = _matrix(elements, "")
    else:
        body = "\n".join(
            f"({''.join(f'{n + 1},' for n in index)}.,.) = \n{_matrix(elements[index], ' ')}"
            for index in np.ndindex(elements.shape[:-2])
        )
    return f"{body}[ CPU{type_name}Type{{{','.join(map(str, elements.shape))}}} ]"

"""One of the views that `unbind`, `split` or `chunk` gives, chosen at run time without a list."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from lampwork.ops.symbolic.scalars import Size, choose, same
from lampwork.ops.symbolic.tensor import Tensor
from lampwork.ops.toolkit.arguments import known_size


def are_evenly_spaced(items: Sequence[Any]) -> bool:
    """Whether they differ only in offset, by equal steps. The last may have another shape."""
    if len(items) < 2 or not all(isinstance(x, Tensor) for x in items):
        return False
    first, step = items[0], items[1].offset - items[0].offset
    return not same(step, 0) and all(
        x.buffer is first.buffer
        and (x.rank, x.grad_sources) == (first.rank, first.grad_sources)
        and (x.dtype, x.is_conjugate) == (first.dtype, first.is_conjugate)
        and same(x.role, first.role)
        and same(x.offset, first.offset + place * step)
        and all(map(same, x.strides, first.strides))
        and (place == len(items) - 1 or all(map(same, x.shape, first.shape)))
        for place, x in enumerate(items)
    )


def view_at(items: Sequence[Tensor], position: Size) -> Tensor:
    """`items[position]`, for evenly spaced views and a position that is in range."""
    first, is_last = items[0], position == len(items) - 1
    sizes = zip(first.shape, items[-1].shape, strict=True)
    shape = tuple(n if same(n, m) else known_size(choose(is_last, m, n)) for n, m in sizes)
    offset = first.offset + position * (items[1].offset - first.offset)
    return replace(first, shape=shape, offset=offset)

"""The least and the greatest value that an INDEX expression can take."""

from __future__ import annotations

from typing import TYPE_CHECKING

from lampwork.ir.dtypes import DType

if TYPE_CHECKING:
    from lampwork.ir.expr.nodes import Expr


def range_of(x: Expr) -> tuple[int, int]:
    if x.op == "const":
        return x.data, x.data
    least, most = DType.INDEX.limits
    # What an operand's own range says past 64 bits cannot happen: it has been checked.
    spans = [(max(arg.low, least), min(arg.high, most)) for arg in x.args]
    match x.op, spans:
        case "poly", _:
            span_of = dict(zip(x.args, spans, strict=True))
            low = high = 0
            for monomial, coefficient in x.data:
                span = (coefficient, coefficient)
                for atom in monomial:
                    span = _product_range(span, span_of[atom])
                low, high = low + span[0], high + span[1]
            return low, high
        case "mul", [a, b]:
            return _product_range(a, b)
        case "floordiv", [a, b] if b[0] >= 0:
            corners = [n // max(d, 1) for n in a for d in b]
            return min(corners), max(corners)
        case "mod", [_, b] if b[0] >= 0:
            return 0, max(b[1] - 1, 0)
        case (("min" | "max"), [a, b]):
            extreme = min if x.op == "min" else max
            return extreme(a[0], b[0]), extreme(a[1], b[1])
        case "below", [_, size]:
            return 0, max(size[1] - 1, 0)
        case "select", [_, a, b]:
            return min(a[0], b[0]), max(a[1], b[1])
        case "cast", _ if not x.args[0].dtype.is_floating:
            return _element_range(x.args[0])
    return least, most


def _element_range(x: Expr, depth: int = 1) -> tuple[int, int]:
    """An integer element that has just been clamped or wrapped needs no check as an index."""
    limit = next((arg for arg in x.args if arg.is_const), None)
    if x.op in ("min", "max") and limit is not None:
        other = x.args[x.args[0] is limit]
        extreme = min if x.op == "min" else max
        low, high = _element_range(other, 0) if depth else other.dtype.limits
        return extreme(low, limit.data), extreme(high, limit.data)
    if x.op == "mod" and limit is x.args[1] and limit.data > 0:
        return 0, limit.data - 1
    return x.dtype.limits


def _product_range(a: tuple[int, int], b: tuple[int, int]) -> tuple[int, int]:
    corners = a[0] * b[0], a[0] * b[1], a[1] * b[0], a[1] * b[1]
    return min(corners), max(corners)

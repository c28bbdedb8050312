"""The least and the greatest value that an INDEX expression can take."""

from __future__ import annotations

from typing import TYPE_CHECKING

from lampwork.ir.dtypes import DType

if TYPE_CHECKING:
    from lampwork.ir.expr.nodes import Expr


def range_of(x: Expr) -> tuple[int, int]:
    least, most = DType.INDEX.limits
    # What an operand's own range says past 64 bits cannot happen: it has been checked.
    spans = [(max(arg.low, least), min(arg.high, most)) for arg in x.args]
    match x.op, spans:
        case "const", _:
            return x.data, x.data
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
            return x.args[0].dtype.limits
    return least, most


def _product_range(a: tuple[int, int], b: tuple[int, int]) -> tuple[int, int]:
    corners = [p * q for p in a for q in b]
    return min(corners), max(corners)

"""The least and the greatest value that an INDEX expression can take."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from lampwork.ir.dtypes import DType
from lampwork.ir.expr.operations import Op

if TYPE_CHECKING:
    from lampwork.ir.expr.nodes import Expr, Monomial

_LEAST, _MOST = DType.INDEX.limits


def _span(operand: Expr) -> tuple[int, int]:
    """What an operand's own range says past 64 bits cannot happen: it has been checked."""
    return max(operand.low, _LEAST), min(operand.high, _MOST)


def range_of_sum(summands: Iterable[tuple[Monomial, int]]) -> tuple[int, int]:
    low = high = 0
    for monomial, coefficient in summands:
        if len(monomial) == 1 and coefficient > 0:  # As nearly all of an address's are.
            (atom,) = monomial
            if atom.low >= _LEAST and atom.high <= _MOST:
                low, high = low + coefficient * atom.low, high + coefficient * atom.high
                continue
        span = (coefficient, coefficient)
        for atom in monomial:
            span = _product_range(span, _span(atom))
        low, high = low + span[0], high + span[1]
    return low, high


def range_of(x: Expr) -> tuple[int, int]:
    match x.op, list(map(_span, x.args)):
        case Op.MUL, [a, b]:
            return _product_range(a, b)
        case Op.FLOORDIV, [a, b] if b[0] >= 0:
            corners = [n // max(d, 1) for n in a for d in b]
            return min(corners), max(corners)
        case Op.MOD, [_, b] if b[0] >= 0:
            return 0, max(b[1] - 1, 0)
        case ((Op.MIN | Op.MAX), [a, b]):
            extreme = min if x.op is Op.MIN else max
            return extreme(a[0], b[0]), extreme(a[1], b[1])
        case Op.BELOW, [_, size]:
            return 0, max(size[1] - 1, 0)
        case Op.SELECT, [_, a, b]:
            return min(a[0], b[0]), max(a[1], b[1])
        case Op.CAST, _ if not x.args[0].dtype.is_floating:
            return _element_range(x.args[0])
    return _LEAST, _MOST


def _element_range(x: Expr, depth: int = 1) -> tuple[int, int]:
    """An integer element that has just been clamped or wrapped needs no check as an index."""
    limit = next((arg for arg in x.args if arg.is_const), None)
    if x.op in (Op.MIN, Op.MAX) and limit is not None:
        other = x.args[x.args[0] is limit]
        extreme = min if x.op is Op.MIN else max
        low, high = _element_range(other, 0) if depth else other.dtype.limits
        return extreme(low, limit.integer), extreme(high, limit.integer)
    if x.op is Op.MOD and limit is x.args[1] and limit.integer > 0:
        return 0, limit.integer - 1
    return x.dtype.limits


def _product_range(a: tuple[int, int], b: tuple[int, int]) -> tuple[int, int]:
    corners = a[0] * b[0], a[0] * b[1], a[1] * b[0], a[1] * b[1]
    return min(corners), max(corners)

"""A run-time loop over an axis, a slice at a time, so that its temporaries stay in the cache."""

from __future__ import annotations

from dataclasses import dataclass
from math import ceil

from lampwork.ir.expr import ZERO, Expr, Var, const, maximum, minimum
from lampwork.ir.loops.program import Assign, Statement, While


@dataclass(frozen=True, slots=True)
class Slices:
    extent: Expr
    length: Expr  # Of the longest slice.
    start: Expr
    count: Expr  # The length of the slice at `start`.

    @classmethod
    def of(cls, extent: Expr, length: int) -> Slices:
        if length >= extent.high:
            return cls(extent, extent, ZERO, extent)
        if extent.is_const:
            length = ceil(extent.integer / ceil(extent.integer / length))
        start = Var("slice", bounds=(0, extent.high + length))
        is_even = extent.is_const and extent.integer % length == 0
        count = const(length) if is_even else maximum(minimum(extent - start, length), 1)
        return cls(extent, const(length), start, count)

    def loop(self, body: list[Statement]) -> list[Statement]:
        if not isinstance(self.start, Var):
            return body
        step = Assign([self.start], [self.start + self.length])
        return [Assign([self.start], [ZERO]), While(self.start < self.extent, [*body, step])]

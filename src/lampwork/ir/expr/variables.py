"""Run-time scalars, and the axes of loops."""

from __future__ import annotations

from lampwork.ir.dtypes import DType
from lampwork.ir.expr.nodes import INDEX, ZERO, Expr, Number, Operand, as_expr, next_serial
from lampwork.ir.expr.operations import Op

_VAR = Op.VAR


class Var(Expr):
    """A run-time scalar. `hint` is a typical value; for an `entry` variable, which comes from the
    call's arguments and can be guarded, it is the value in the call being compiled."""

    __slots__ = ("entry", "extent", "hint", "name")

    def __init__(
        self,
        name: str,
        dtype: DType = INDEX,
        hint: Number = 0,
        bounds: tuple[int, int] = INDEX.limits,
        entry: bool = False,
    ) -> None:
        self.op, self.dtype, self.args, self.serial = _VAR, dtype, (), next_serial()
        self.has_access = self.has_binder = False
        self.name = name
        self.free = frozenset((self,))
        self.low, self.high = bounds
        self.hint, self.entry = hint, entry
        self.extent: Expr = ZERO  # Only an axis has one.


def axis(extent: Operand, name: str = "i") -> Var:
    """A loop variable that runs from 0 up to `extent`."""
    extent = as_expr(extent, INDEX)
    variable = Var(name, bounds=(0, max(min(extent.high, INDEX.limits[1]) - 1, 0)))
    variable.extent = extent
    return variable

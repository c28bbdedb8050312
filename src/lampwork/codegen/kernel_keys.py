"""A kernel apart from which buffers and variables it names, so that repeated layers are equal."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import fields

from lampwork.ir.expr import Binder, Expr, Var, post_order
from lampwork.ir.expr.buffers import Buffer
from lampwork.ir.loops.program import Kernel, Store
from lampwork.ir.loops.schedule import CpuSchedule

# The rest of a kernel is emitted. These are for its caller and for `explain`.
_NOT_EMITTED = ("sources", "unfused", "work")


class Outline:
    """Kernels with equal keys do the same to the things that have the same numbers."""

    def __init__(self, kernel: Kernel) -> None:
        self.numbers: dict[Expr | Buffer, int] = {}
        self._descriptions: list[Hashable] = []
        whole = self._form(kernel)
        self.key = (whole, *self._descriptions)

    def _form(self, thing: object) -> Hashable:
        match thing:
            case Expr() | Buffer():
                if thing not in self.numbers:
                    self._describe(thing)
                return self.numbers[thing]
            case tuple() | list():
                return tuple(map(self._form, thing))
            case dict():
                return self._form(list(thing.items()))
            case Kernel() | CpuSchedule() | Store():
                names = (field.name for field in fields(thing) if field.name not in _NOT_EMITTED)
                return self._form([getattr(thing, name) for name in names])
            case float():
                return thing.hex()  # The two zeros are equal as numbers.
        return thing

    def _describe(self, thing: Expr | Buffer) -> None:
        if isinstance(thing, Buffer):
            self._add(thing, thing.dtype)
            return
        for x in post_order([thing], lambda x: () if x in self.numbers else _parts(x)):
            if x not in self.numbers:
                self._add(x, (x.op, x.dtype, x.low, x.high, self._form((_parts(x), x.payload))))

    def _add(self, thing: Expr | Buffer, description: Hashable) -> None:
        self.numbers[thing] = len(self.numbers)
        self._descriptions.append(description)


def _parts(x: Expr) -> tuple[Expr, ...]:
    if isinstance(x, Var):
        return (x.extent,)
    return (*x.axes, *x.args) if isinstance(x, Binder) else x.args

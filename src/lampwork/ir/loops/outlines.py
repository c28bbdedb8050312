"""A kernel apart from which buffers and variables it names, so that repeated layers are equal."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, fields

from lampwork.ir.expr import Binder, Const, Expr, Polynomial, Var, post_order
from lampwork.ir.expr.buffers import Buffer
from lampwork.ir.loops.program import Kernel, Store
from lampwork.ir.loops.schedule import CpuSchedule

# The rest of a kernel is emitted. These are for its caller and for `explain`.
_NOT_EMITTED = ("sources", "unfused", "work")
_EMITTED: dict[type, list[str]] = {
    record: [field.name for field in fields(record) if field.name not in _NOT_EMITTED]
    for record in (Kernel, CpuSchedule, Store)
}


def parts_of(x: Expr) -> tuple[Expr, ...]:
    """Its operands, and the axes and extents that are not among them."""
    if isinstance(x, Var):
        return (x.extent,)
    return (*x.axes, *x.args) if isinstance(x, Binder) else x.args


class Outline:
    """Kernels with equal keys do the same to the things that have the same numbers."""

    def __init__(self, kernel: Kernel) -> None:
        self.numbers: dict[Expr | Buffer, int] = {}
        self._descriptions: list[Hashable] = []
        whole = self._form(kernel)
        self.key = (whole, *self._descriptions)

    def _form(self, thing: object) -> Hashable:
        if isinstance(thing, Expr):
            if thing not in self.numbers:
                for x in post_order([thing], self._new_parts):
                    self._add(x, self._describe(x))
            return self.numbers[thing]
        if isinstance(thing, Buffer):
            self._add(thing, thing.dtype)
            return self.numbers[thing]
        if isinstance(thing, (tuple, list)):
            return tuple(map(self._form, thing))
        if isinstance(thing, dict):
            return self._form([*thing.items()])
        if names := _EMITTED.get(type(thing)):
            return tuple([self._form(getattr(thing, name)) for name in names])
        return thing

    def _new_parts(self, x: Expr) -> Iterable[Expr]:
        return [part for part in parts_of(x) if part not in self.numbers]

    def _describe(self, x: Expr) -> Hashable:
        """Its parts have numbers already."""
        number = self.numbers.__getitem__
        if isinstance(x, Var):
            return x.dtype, x.low, x.high, number(x.extent)
        if isinstance(x, Const):
            return x.dtype, repr(x.value)  # The two zeros are equal as numbers.
        if isinstance(x, Polynomial):
            return tuple([(scale, *map(number, monomial)) for monomial, scale in x.summands])
        return x.op, x.dtype, *map(number, x.args), self._form(x.payload)

    def _add(self, thing: Expr | Buffer, description: Hashable) -> None:
        if thing not in self.numbers:
            self.numbers[thing] = len(self.numbers)
            self._descriptions.append(description)


class _BufferOutline(Outline):
    """Only for kernels that have the very same axes, as copies do. It is found much sooner, since
    what names no buffer stands for itself."""

    def _new_parts(self, x: Expr) -> Iterable[Expr]:
        return super()._new_parts(x) if x.has_access else ()

    def _describe(self, x: Expr) -> Hashable:
        return super()._describe(x) if x.has_access else x


@dataclass(frozen=True, eq=False, slots=True)
class Form:
    """What kernels of equal outlines have in common. There is one object for each."""

    key: Hashable


class Outlines:
    """Finds the forms of many kernels, of which most are copies of others."""

    def __init__(self) -> None:
        self._forms: dict[Hashable, Form] = {}
        self._originals: dict[Hashable, tuple[Form, list[Buffer | Var], list[Buffer]]] = {}

    def of(self, kernel: Kernel) -> tuple[Form, list[Buffer | Var]]:
        """Its form, and its buffers and variables, in an order that is the same for that form."""
        quick = _BufferOutline(kernel)
        buffers = [x for x in quick.numbers if isinstance(x, Buffer)]
        if (original := self._originals.get(quick.key)) is None:
            outline = Outline(kernel)
            form = self._forms.setdefault(outline.key, Form(outline.key))
            things = [x for x in outline.numbers if isinstance(x, (Buffer, Var))]
            original = self._originals[quick.key] = form, things, buffers
        form, things, own = original
        renamed: dict[Buffer | Var, Buffer] = dict(zip(own, buffers, strict=True))
        return form, [renamed.get(x, x) for x in things]

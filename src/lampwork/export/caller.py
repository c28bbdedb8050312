"""Shows the specialiser a call of exported code, whose arguments and state lie in records."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from lampwork.export.samples import FORM, ScalarSample, Shaped, with_offsets
from lampwork.export.state import Attribute, Layout
from lampwork.ir.expr import INDEX, Expr, Var
from lampwork.ir.expr.buffers import Buffer, Origin, address_of
from lampwork.ops.symbolic.emission import require
from lampwork.ops.symbolic.host_objects import HostObject, NeverNative
from lampwork.ops.symbolic.scalars import Sym
from lampwork.ops.symbolic.tensor import Tensor
from lampwork.runtime.guards.arguments import Access, Parameter
from lampwork.runtime.guards.queries import Inputs
from lampwork.runtime.guards.symbols import History
from lampwork.runtime.native.binding import Host

Record = Attribute | None  # None is the call's arguments.


@dataclass(frozen=True, eq=False, slots=True)
class Located:
    record: Record
    offset: int
    leaf: ScalarSample | Shaped


class RecordInputs(Inputs):
    """Whatever is not in a record is the same on every call, so no guard in Python is needed.

    The code is right only where each word in `expected` has that value.
    """

    def __init__(self, layout: Layout, samples: Mapping[Record, Any]) -> None:
        super().__init__(History(), layout, ())
        self.host = Host.NUMPY
        self.samples = samples
        self.expected: dict[tuple[Record, int], int] = {}
        self.distinct: list[Expr] = []
        self._layout = layout

    def read(self, record: Record) -> Any:
        sample = self.samples[record]
        if record is not None:
            self.expected[record, FORM] = record.form_number(sample)
        return self.show_fixed(
            with_offsets(sample, lambda offset, leaf: Located(record, offset, leaf))
        )

    def has_torch(self) -> bool:
        return False

    def show_fixed(self, value: object) -> Any:
        return self._show(value, self._fixed(value))

    def attribute(self, owner: HostObject, name: str) -> Any:
        record = self._layout.attributes.get((id(owner.value), name))
        if record is None or record not in self.samples:
            return super().attribute(owner, name)
        return self._ask(record, lambda: self.read(record))

    def will_write(self, owner: HostObject, name: str) -> None:
        require(hasattr(owner.value, name), "it adds an attribute: set it in `__init__` too")
        super().will_write(owner, name)

    def will_edit(self, container: HostObject) -> None:
        raise NeverNative("it changes a list or dict in place: assign a new one instead")

    def identical(self, a: HostObject | Tensor, b: HostObject | Tensor) -> bool:
        if isinstance(a, Tensor) and isinstance(b, Tensor):
            are_given = a.buffer.origin is b.buffer.origin is Origin.ARGUMENT
            if are_given and a.buffer is not b.buffer:
                self.distinct.append(address_of(a.buffer).ne(address_of(b.buffer)))
        elif isinstance(a, HostObject) and isinstance(b, HostObject):
            are_lists = type(a.value) is type(b.value) and isinstance(a.value, (list, dict))
            require(not are_lists, "it asks whether two lists or dicts are the same one")
        return super().identical(a, b)

    def _show(self, value: object, access: Access) -> Any:
        if not isinstance(value, Located):
            return super()._show(value, access)
        return self._ask(value, lambda: self._show_leaf(value, access.name))

    def _show_leaf(self, place: Located, name: str) -> Any:
        leaf = place.leaf
        if isinstance(leaf, ScalarSample):
            if not leaf.varies:
                self.expected[place.record, place.offset] = leaf.word
                return leaf.value
            bounds = leaf.declared.bounds if leaf.declared else INDEX.limits
            symbol = Var("number", leaf.dtype, leaf.value, bounds, entry=True)
            self.parameters.append(Parameter(symbol, name, place))
            return Sym(symbol)
        for dim, (size, stride) in enumerate(zip(leaf.sizes, leaf.strides, strict=True)):
            if size.varies:
                self.history.declare_varying((place, leaf.rank, dim), size.declared)
            if stride.varies:
                self.history.declare_varying((place, leaf.rank, dim, "stride"))
        sizes, strides = ([x.word for x in numbers] for numbers in (leaf.sizes, leaf.strides))
        layout = self.geometry.describe(place, sizes, strides)
        buffer = Buffer.holding(Origin.ARGUMENT, leaf.dtype, *layout)
        self.parameters.append(Parameter(buffer, name, place))
        return Tensor.of(buffer)

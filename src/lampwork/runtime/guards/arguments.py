"""Makes abstract values of a call's real ones, with a guard for each fact that they show."""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right, insort
from collections.abc import Callable, Collection, Hashable, Sequence, Set
from contextvars import copy_context
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from lampwork.frontend.constants import is_definition, is_immutable
from lampwork.hosts.numpy import foreign
from lampwork.hosts.torch.constants import constant_form, from_torch
from lampwork.hosts.torch.loaded import is_torch_loaded
from lampwork.hosts.torch.values import holds_array, is_quantized_tensor, is_tensor
from lampwork.ir.containers import is_disguised_tuple
from lampwork.ir.dtypes import Device, DType, is_numpy_number
from lampwork.ir.expr import INDEX, Var, const
from lampwork.ir.expr.buffers import Buffer, Origin
from lampwork.ops.numpy_code import arrays_are_numpys
from lampwork.ops.symbolic.emission import FEW, require
from lampwork.ops.symbolic.host_objects import HostObject, NeedsTorch, is_changing, record_class
from lampwork.ops.symbolic.scalars import Sym
from lampwork.ops.symbolic.tensor import Tensor
from lampwork.runtime import arrays
from lampwork.runtime.guards.symbols import Geometry, History
from lampwork.runtime.native.binding import Host
from lampwork.runtime.python_code import PythonCode
from lampwork.runtime.weights.ownership import PrivateWeights


class Access(NamedTuple):
    """How the generated code names a value, and the path by which every call reaches it."""

    name: str
    path: Hashable
    fixed: bool = False  # It is the same object on every call.


@dataclass(frozen=True, eq=False, slots=True)
class Parameter:
    """A tensor or number that the native code takes, or a tensor that it has as a constant."""

    symbol: Buffer | Var
    name: str
    value: Any
    array: arrays.Array | None = None
    original: str = ""  # The caller's array, if `name` is a copy of it.


class Shown:
    """The values shown so far, and the code that finds and tests them on a later call."""

    def __init__(
        self,
        history: History,
        weights: PrivateWeights | None,
        args: Sequence[Any],
        pinned: Set[int],
    ) -> None:
        self.history, self.weights = history, weights
        self.code = PythonCode()
        self.geometry = Geometry(history, pinned)
        self.parameters: list[Parameter] = []
        self.constants: dict[Buffer, Any] = {}
        self.overlapping: list[tuple[Buffer, Buffer]] = []
        self.kind_guards: list[str] = []  # Needed only where no native code checks the tensors.
        usual = Host.TORCH if is_torch_loaded() else Host.NUMPY
        passed = None if arrays_are_numpys.get() else arrays.host_of(args)
        self.host = usual if passed is None else passed
        self._objects: dict[int, tuple[Any, HostObject | Tensor]] = {}  # By id: real, abstract.
        self._names: dict[HostObject | Tensor, str] = {}
        self._tensors: dict[Tensor, Any] = {}  # The real one for each of those.
        self._spans: dict[Buffer, range] = {}
        self._starts: list[int] = []  # Of those spans, each list sorted.
        self._stops: list[int] = []
        self._answers: dict[Hashable, Any] = {}
        self.is_under_autocast = False  # On any device. If not, the first guard tests that.

    def start(self, args: Sequence[object]) -> list[Any]:
        if arrays_are_numpys.get() and holds_array(args):  # So it is only a part of the call.
            self.expect(self.code.call(arrays_are_numpys.get))
        if self.host is Host.TORCH:
            test, self.is_under_autocast = arrays.guard_modes(self.code)
            self.expect(test)
        return [self._show(arg, Access(f"a{n}", n)) for n, arg in enumerate(args)]

    def names_read(self) -> list[str]:
        """What the guards call each tensor, number and object that they find."""
        return [*(parameter.name for parameter in self.parameters), *self._names.values()]

    def shown_tensors(self) -> Collection[Tensor]:
        return self._tensors.keys()

    def expect(self, test: str) -> None:
        self.code.lines.append(f"if not ({test}): break")

    def _ask(self, question: Hashable, answer: Callable[[], Any]) -> Any:
        if question not in self._answers:
            self._answers[question] = answer()
        return self._answers[question]

    def _observe(self, expression: str, value: object) -> Any:
        self._ask(expression, lambda: self.expect(f"({expression}) == {self.code.constant(value)}"))
        return value

    def _fixed(self, value: object, path: Hashable = None) -> Access:
        return Access(self.code.constant(value), id(value) if path is None else path, fixed=True)

    def _access(self, outside: HostObject) -> Access:
        access: Access = outside.handle or self._fixed(outside.value)
        return access

    def _show(self, value: Any, access: Access) -> Any:
        """The abstract value for a real one."""
        code, name, kind = self.code, access.name, type(value)
        if kind in (tuple, str) and self._keeps_changing(value, access):
            return HostObject(value, access)
        if isinstance(value, (tuple, slice)) and not is_disguised_tuple(value):
            record = self._show_record(value, access)
            items = (record.start, record.stop, record.step) if kind is slice else record
            require(kind is not slice or not any(map(is_changing, items)), "a slice keeps changing")
            return HostObject(value, access) if any(map(is_changing, items)) else record
        if kind in (int, float) and not access.fixed:
            return self._show_number(value, access)
        is_constant = is_immutable(value) or is_definition(value) or kind in (range, frozenset)
        if is_constant and not is_numpy_number(value):
            if not access.fixed:
                self._expect_constant(value, access)
            return constant_form(value)
        if foreign.is_foreign(value):
            self._expect_type(value, access)
            array = Access(code.local(code.call(foreign.as_array, name)), access.path)
            return self._show(foreign.as_array(value), array)
        if id(value) in self._objects:
            _, shown = self._objects[id(value)]
            if name != self._names[shown]:
                self.expect(f"{name} is {self._names[shown]}")
            return shown
        private = self.weights is not None and self.weights.holds(value)
        if is_quantized_tensor(value):
            return self._ask((id(value), access.name), lambda: self._show_quantized(value, access))
        if private and not access.fixed and not is_tensor(value):
            self.expect(f"{name} is {code.constant(value)}")
            access = self._fixed(value, access.path)
        self._expect_type(value, access)
        is_numpys = isinstance(value, np.ndarray) and arrays_are_numpys.get()
        shown = (
            self._show_tensor(value, access, private)
            if is_tensor(value) and not is_numpys
            else HostObject(value, access)
        )
        self._objects[id(value)], self._names[shown] = (value, shown), access.name
        if isinstance(shown, Tensor):
            self._tensors[shown] = value
        return shown

    def _show_quantized(self, tensor: object, access: Access) -> Any:
        from lampwork.hosts.torch.quantized import has_parts, parts_of

        if not (access.fixed and self.weights is not None and self.weights.holds(tensor)):
            self.expect(self.code.call(has_parts, access.name))
            access = Access(self.code.local(self.code.call(parts_of, access.name)), access.path)
            return self._show(parts_of(tensor), access)
        return self._show(parts := parts_of(tensor), self._fixed(parts, access.path))

    def _show_as_tensor(self, array: np.ndarray, access: Access) -> Any:
        context = copy_context()
        context.run(arrays_are_numpys.set, False)
        return context.run(self._show, array, access)

    def _keeps_changing(self, value: Any, access: Access) -> bool:
        """Whether a string, or a container's length or keys, is no longer worth compiling for.
        If so, the only guard written is one that lets short containers have their own code."""
        is_long = type(value) is not str and len(value) > FEW
        if access.fixed or not value or not (is_long or isinstance(value, (str, dict))):
            return False
        form = len(value) if is_long else value if type(value) is str else repr([*value])
        patience = self.history.patience
        most = (
            (patience.lengths if len(value) <= patience.items else 0) if is_long else patience.texts
        )
        if changes := self.history.keeps_changing((access.path, is_long), form, most):
            self._expect_type(value, access)
            if is_long:
                self._observe(f"len({access.name}) > {FEW}", True)
        return changes

    def _expect_type(self, value: object, access: Access) -> None:
        if not access.fixed:
            self.expect(f"type({access.name}) is {self.code.constant(type(value))}")

    def _expect_constant(self, value: object, access: Access) -> None:
        if isinstance(value, (complex, range)):  # Equal ones may yet be told apart.
            self._observe(f"repr({access.name})", repr(value))
        elif isinstance(from_torch(value), (str, bytes, frozenset, Device)):
            self._expect_type(value, access)
            self._observe(access.name, value)
        else:
            self.expect(f"{access.name} is {self.code.constant(value)}")

    def _child(
        self, value: object, parent: Access, step: Hashable, expression: str, fixed: bool
    ) -> Any:
        path = (parent.path, step)
        access = self._fixed(value, path) if fixed else Access(self.code.local(expression), path)
        return self._show(value, access)

    def _show_record(self, record: Any, access: Access) -> Any:
        self._expect_type(record, access)
        name, kind, fixed = access.name, type(record), access.fixed
        if isinstance(record, slice):
            fields = ("start", "stop", "step")
            return slice(
                *(self._child(getattr(record, f), access, f, f"{name}.{f}", fixed) for f in fields)
            )
        if not fixed:
            self.expect(f"len({name}) == {len(record)}")
        items = [
            self._child(item, access, n, f"{name}[{n}]", fixed) for n, item in enumerate(record)
        ]
        return tuple.__new__(record_class(kind), items)

    def _show_number(self, number: float, access: Access) -> Any:
        self._expect_type(number, access)
        is_float = isinstance(number, float)
        spelling = number.hex() if isinstance(number, float) else number
        fits = is_float or INDEX.limits[0] <= number <= INDEX.limits[1]
        if fits and self.history.varies((access.path, is_float), spelling):
            bounds = self.history.bounds((access.path, is_float), number, INDEX.limits)
            symbol = Var("number", DType.FLOAT64 if is_float else INDEX, number, bounds, entry=True)
            self.parameters.append(Parameter(symbol, access.name, number))
            self.geometry.keys[symbol] = access.path, "number"
            return Sym(symbol)
        if is_float and (number == 0 or math.isnan(number)):
            self._observe(f"{access.name}.hex()", spelling)
            return number
        return self._observe(access.name, number)

    def _show_tensor(self, tensor: Any, access: Access, private: bool) -> HostObject | Tensor:
        code, name, original = self.code, access.name, ""
        foreign.refuse_mask(tensor)
        if arrays.is_awkward(tensor):
            self.expect(code.call(arrays.is_awkward, name))
            original, name = name, code.local(code.call(arrays.tidied, name))
            tensor = arrays.tidied(tensor)
        try:
            array = arrays.describe(tensor)
        except NeedsTorch:
            self.kind_guards.append(arrays.kind_guard(code, name, tensor, with_shape=False))
            raise
        if array is None:
            self.expect(arrays.kind_guard(code, name, tensor, with_shape=False))
            return HostObject(tensor, access)
        if private and access.fixed:
            shape, strides = tuple(map(const, array.shape)), tuple(map(const, array.strides))
            buffer = Buffer.holding(Origin.CONSTANT, array.dtype, shape, strides)
            buffer.is_encoded = self.weights is not None and id(tensor) in self.weights.encodings
            self.constants[buffer] = tensor
        else:
            shape, strides = self.geometry.describe(access.path, array.shape, array.strides)
            buffer = Buffer.holding(Origin.ARGUMENT, array.dtype, shape, strides)
            self._note_overlaps(buffer, array)
            self.parameters.append(Parameter(buffer, name, tensor, array, original))
            self.kind_guards.append(arrays.kind_guard(code, name, tensor, buffer.size.is_const))
        if array.host is Host.NUMPY or (buffer in self.constants and not tensor.requires_grad):
            return Tensor.of(buffer)
        return replace(Tensor.of(buffer), grad_sources=frozenset({Parameter(buffer, name, tensor)}))

    def _note_overlaps(self, buffer: Buffer, array: arrays.Array) -> None:
        if span := array.span:
            # Those that start before its end and do not end before its start. Usually none do.
            if bisect_left(self._starts, span.stop) > bisect_right(self._stops, span.start):
                self.overlapping += [
                    (buffer, other)
                    for other, known in self._spans.items()
                    if span.start < known.stop and known.start < span.stop
                ]
            insort(self._starts, span.start)
            insort(self._stops, span.stop)
            self._spans[buffer] = span

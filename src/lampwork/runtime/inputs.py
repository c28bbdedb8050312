"""Shows the specialiser the arguments of a call, and writes a guard for each fact that it shows."""

from __future__ import annotations

import math
import sys
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence, Set
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from lampwork.errors import NotNative
from lampwork.frontend.constants import from_torch, is_definition, is_immutable
from lampwork.frontend.resolve import resolve_attribute, resolve_call
from lampwork.ir.buffers import Buffer, Origin, Role
from lampwork.ir.dtypes import Device, DType
from lampwork.ir.expr import INDEX, Var, const
from lampwork.ir.graph import Graph
from lampwork.ops.builtins_containers import Size
from lampwork.ops.outside import Incurable, Local, NeedsTorch, Outside, is_changing, results_class
from lampwork.ops.scalars import Sym, same
from lampwork.ops.tensor import Tensor
from lampwork.ops.trace import FEW, require
from lampwork.runtime import arrays
from lampwork.runtime.binding import Host
from lampwork.runtime.python_code import PythonCode
from lampwork.runtime.shapes import Geometry, History
from lampwork.runtime.torch_values import is_tensor
from lampwork.runtime.weights import PrivateWeights

if TYPE_CHECKING:
    from lampwork.ir.program import Program

_MODULE_TABLES = ("_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks")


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


class Inputs:
    def __init__(
        self,
        history: History,
        weights: PrivateWeights | None,
        args: Sequence[Any],
        pinned: Set[int] = frozenset(),
    ) -> None:
        self.history, self.weights = history, weights
        self.code = PythonCode()
        self.geometry = Geometry(history, pinned)
        self.parameters: list[Parameter] = []
        self.constants: dict[Buffer, Any] = {}
        self.overlapping: list[tuple[Buffer, Buffer]] = []
        self.graphs: dict[Graph, None] = {}
        self.kind_guards: list[str] = []  # Needed only where no native code checks the tensors.
        self.required_grad: dict[Buffer | Var, bool] = {}  # For the native call to check.
        self.is_stale = False  # What was shown as a constant is none, or the other way about.
        usual = Host.TORCH if "torch" in sys.modules else Host.NUMPY
        self.host = usual if (passed := arrays.host_of(args)) is None else passed
        self._objects: dict[int, tuple[Any, Outside | Tensor]] = {}  # By id: real, abstract.
        self._names: dict[Outside | Tensor, str] = {}
        self._spans: dict[Buffer, range] = {}
        self._written_types: set[type] = set()
        self._answers: dict[Hashable, Any] = {}

    def start(self, args: Sequence[Any]) -> list[Any]:
        if self.host is Host.TORCH:
            self.expect(arrays.guard_modes(self.code))
        return [self._show(arg, Access(f"a{n}", n)) for n, arg in enumerate(args)]

    def expect(self, test: str) -> None:
        self.code.lines.append(f"if not ({test}): break")

    def _ask(self, question: Hashable, answer: Callable[[], Any]) -> Any:
        if question not in self._answers:
            self._answers[question] = answer()
        return self._answers[question]

    def _observe(self, expression: str, value: Any) -> Any:
        self._ask(expression, lambda: self.expect(f"({expression}) == {self.code.constant(value)}"))
        return value

    def _fixed(self, value: Any, path: Hashable = None) -> Access:
        return Access(self.code.constant(value), id(value) if path is None else path, fixed=True)

    def _show(self, value: Any, access: Access) -> Any:
        """The abstract value for a real one."""
        code, name, kind = self.code, access.name, type(value)
        if kind in (tuple, str) and self._keeps_changing(value, access):
            return Outside(value, access)
        if isinstance(value, (tuple, slice)):
            record = self._show_record(value, access)
            items = (record.start, record.stop, record.step) if kind is slice else record
            require(kind is not slice or not any(map(is_changing, items)), "a slice keeps changing")
            return Outside(value, access) if any(map(is_changing, items)) else record
        if isinstance(value, np.generic) and value.dtype.kind in "biuf":
            self._expect_type(value, access)
            return self._show(value.item(), Access(code.local(f"{name}.item()"), access.path))
        if kind in (int, float) and not access.fixed:
            return self._show_number(value, access)
        if is_immutable(value) or is_definition(value) or kind in (range, frozenset):
            if not access.fixed:
                self._expect_constant(value, access)
            return from_torch(value)
        if id(value) in self._objects:
            _, shown = self._objects[id(value)]
            if name != self._names[shown]:
                self.expect(f"{name} is {self._names[shown]}")
            return shown
        private = self.weights is not None and self.weights.holds(value)
        if private and not access.fixed and not is_tensor(value):
            self.expect(f"{name} is {code.constant(value)}")
            access = self._fixed(value, access.path)
        self._expect_type(value, access)
        shown = (
            self._show_tensor(value, access, private)
            if is_tensor(value)
            else Outside(value, access)
        )
        self._objects[id(value)], self._names[shown] = (value, shown), access.name
        return shown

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

    def may_fix(self, symbol: Var) -> bool:
        key, most = self.geometry.keys.get(symbol), self.history.patience.symbols
        return key is None or not self.history.keeps_changing(key, symbol.hint, most)

    def _expect_type(self, value: Any, access: Access) -> None:
        if not access.fixed:
            self.expect(f"type({access.name}) is {self.code.constant(type(value))}")

    def _expect_constant(self, value: Any, access: Access) -> None:
        if isinstance(value, (complex, range)):  # Equal ones may yet be told apart.
            self._observe(f"repr({access.name})", repr(value))
        elif isinstance(from_torch(value), (str, bytes, frozenset, Device)):
            self._expect_type(value, access)
            self._observe(access.name, value)
        else:
            self.expect(f"{access.name} is {self.code.constant(value)}")

    def _child(
        self, value: Any, parent: Access, step: Hashable, expression: str, fixed: bool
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
        if kind.__module__ == "torch":
            kind = Size
        elif hasattr(kind, "n_fields"):
            kind = results_class(kind.__name__, kind.__match_args__)
        return tuple.__new__(kind, items)

    def _show_number(self, number: float, access: Access) -> Any:
        self._expect_type(number, access)
        is_float = isinstance(number, float)
        spelling = number.hex() if isinstance(number, float) else number
        fits = is_float or INDEX.limits[0] <= number <= INDEX.limits[1]
        if fits and self.history.varies((access.path, is_float), spelling):
            symbol = Var("number", DType.FLOAT64 if is_float else INDEX, number, entry=True)
            self.parameters.append(Parameter(symbol, access.name, number))
            self.geometry.keys[symbol] = access.path, "number"
            return Sym(symbol)
        if is_float and (number == 0 or math.isnan(number)):
            self._observe(f"{access.name}.hex()", spelling)
            return number
        return self._observe(access.name, number)

    def _show_tensor(self, tensor: Any, access: Access, private: bool) -> Outside | Tensor:
        code, name, original = self.code, access.name, ""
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
            return Outside(tensor, access)
        if private and access.fixed:
            shape, strides = tuple(map(const, array.shape)), tuple(map(const, array.strides))
            buffer = Buffer(Origin.CONSTANT, array.dtype, shape, strides)
            self.constants[buffer] = tensor
        else:
            shape, strides = self.geometry.describe(access.path, array.shape, array.strides)
            buffer = Buffer(Origin.ARGUMENT, array.dtype, shape, strides)
            self._note_overlaps(buffer, array)
            self.parameters.append(Parameter(buffer, name, tensor, array, original))
            self.kind_guards.append(arrays.kind_guard(code, name, tensor, buffer.size.is_const))
        if array.host is Host.NUMPY or (buffer in self.constants and not tensor.requires_grad):
            return Tensor.of(buffer)
        return replace(Tensor.of(buffer), grad_sources=frozenset({Parameter(buffer, name, tensor)}))

    def _note_overlaps(self, buffer: Buffer, array: arrays.Array) -> None:
        if span := array.span:
            met = (b for b, s in self._spans.items() if span.start < s.stop and s.start < span.stop)
            self.overlapping += [(buffer, other) for other in met]
            self._spans[buffer] = span

    def _access(self, outside: Outside) -> Access:
        access: Access = outside.handle or self._fixed(outside.value)
        return access

    def _is_private(self, outside: Outside) -> bool:
        return (
            self.weights is not None
            and self._access(outside).fixed
            and self.weights.holds(outside.value)
        )

    def constant(self, value: Any) -> Any:
        if type(value) in (int, float, bool, str, type(None), Outside, Local):
            return value
        if type(value) is list:
            return [self.constant(item) for item in value]
        return self._show(value, self._fixed(value))

    def attribute(self, owner: Outside, name: str) -> Any:
        def read() -> Any:
            access, real = self._access(owner), owner.value
            require(hasattr(real, name), f"there is no attribute `{name}`")
            expression = self._attribute(access, real, name)
            if name not in getattr(real, "__dict__", (name,)):
                # nn.Module finds these only after Python's own search has failed, which is slow.
                for table in ("_parameters", "_buffers", "_modules"):
                    if name in vars(real).get(table, ()) and not hasattr(type(real), name):
                        entries = self._attribute(access, real, table)
                        expression = f"{entries}[{self.code.constant(name)}]"
            fixed = self.weights is not None and access.fixed and self.weights.is_fixed(real, name)
            return owner, self._child(getattr(real, name), access, name, expression, fixed)

        return self._ask((id(owner.value), name), read)[1]

    def _attribute(self, access: Access, real: Any, name: str) -> str:
        """A class with `__getattr__` slows every lookup, so a module's tables are read directly."""
        cls: Any = type(real)
        is_table = name in _MODULE_TABLES and not hasattr(cls, name)
        is_plain = cls.__getattribute__ is object.__getattribute__
        own = getattr(real, "__dict__", None)
        is_in_dict = type(own) is dict and (name in own if is_table else name == "__dict__")
        if not (is_plain and is_in_dict):
            return self.code.attribute(access.name, name)
        spelling = f"{access.name}.__dict__"
        fields: str = self._ask(("local", spelling), lambda: self.code.local(spelling))
        return f"{fields}[{self.code.constant(name)}]" if is_table else fields

    def will_write(self, owner: Outside, name: str) -> None:
        real, cls = owner.value, type(owner.value)
        torch = sys.modules.get("torch")
        ordinary = (object.__setattr__, *([torch.nn.Module.__setattr__] if torch else []))
        plain = cls.__setattr__ in ordinary and not hasattr(getattr(cls, name, None), "fset")
        require(plain and not is_tensor(real), "the class decides how it is assigned")
        require(hasattr(real, name), "it adds an attribute")
        if self.weights is not None and self.weights.is_fixed(real, name):
            self.weights.note_write(real, name)
            self.is_stale = True
        self._written_types.add(cls)

    def registers(self, owner: Outside, name: str, is_tensor: bool, given: Tensor | None) -> bool:
        real, torch = owner.value, sys.modules.get("torch")
        if torch is None or not isinstance(real, torch.nn.Module):
            return False
        originals = (original for original, shown in self._objects.values() if shown is given)
        is_parameter = isinstance(next(originals, None), torch.nn.Parameter)
        return is_parameter or name in real._parameters or (name in real._buffers and not is_tensor)

    def _guard_written_objects(self) -> None:
        """Objects were taken to be different ones, which matters once one of them is changed."""
        objects = self._objects.values()
        names = [self._names[shown] for real, shown in objects if type(real) in self._written_types]
        if len(names) > 1:
            self.expect(f"len({{{', '.join(f'id({name})' for name in names)}}}) == {len(names)}")

    def guard_written_tensors(self, positions: Sequence[int]) -> None:
        """Whether a write to an inference tensor is reached, and so raises, is left to torch."""
        for parameter in map(self.parameters.__getitem__, positions):
            if parameter.array and parameter.array.host is Host.TORCH:
                mode = sys.modules["torch"].is_inference_mode_enabled
                test = f"{parameter.name}.is_inference() and not {self.code.call(mode)}"
                if self._observe(test, parameter.value.is_inference() and not mode()):
                    raise NeedsTorch("it may write to an inference tensor outside inference mode")

    def let_out(self, things: Sequence[Outside | Buffer], into_objects: bool) -> None:
        """The program hands these out or writes to them, so no weight among them is constant."""
        values = [x.value if isinstance(x, Outside) else self.constants[x] for x in things]
        if self.weights is not None:
            self.is_stale |= self.weights.hand_out(values, into_objects)

    def pin(self, sizes: Sequence[int]) -> None:
        """The program takes only these sizes, so it had better be compiled for constants."""
        self.geometry.pinned |= set(sizes)
        self.is_stale |= bool(sizes)

    def conclude(self) -> Any:
        """Write the last guards, and give all that shapes the code and has not been asked for."""
        self._guard_written_objects()
        parameters = [
            (p.symbol, isinstance(p.value, np.ndarray) and p.value.flags.writeable)
            for p in self.parameters
        ]
        return self.is_stale, parameters, [*self.constants], self.geometry.guards, self.overlapping

    def _require_steady(self, container: Outside) -> None:
        if self._keeps_changing(container.value, self._access(container)):
            raise Incurable("the length or the keys of a list or dict keep changing")

    def length(self, container: Outside) -> int:
        if not self._is_private(container):
            self._require_steady(container)
            name = self._access(container).name
            test = f"len({name}) == {len(container.value)}" if container.value else f"not {name}"
            self._ask(test, lambda: self.expect(test))
        return len(container.value)

    def holds(self, mapping: Outside, key: Any) -> bool:
        found = key in mapping.value
        if not self._is_private(mapping):
            relation = "in" if found else "not in"
            test = f"{self.code.constant(key)} {relation} {self._access(mapping).name}"
            self._ask(test, lambda: self.expect(test))
        return found

    def item(self, mapping: Outside, key: Any) -> Any:
        def read() -> Any:
            access = self._access(mapping)
            expression = f"{access.name}[{self.code.constant(key)}]"
            return self._child(
                mapping.value[key], access, key, expression, self._is_private(mapping)
            )

        return self._ask((id(mapping.value), "item", key), read)

    def contents(self, container: Outside) -> Any:
        real = container.value
        is_plain = type(real) in (list, dict, OrderedDict)
        require(is_plain, "it looks inside a container with rules of its own")
        if isinstance(real, list):
            return [self._steady_item(container, n) for n in range(self.length(container))]
        require(all(map(is_immutable, real)), "it looks inside a dict keyed by objects")
        if not self._is_private(container):
            self._require_steady(container)
            keys = f"list({self._access(container).name})"
            if all(type(key) is str for key in real):
                self._observe(keys, list(real))
            else:  # 1, 1.0 and True are equal.
                self._observe(f"repr({keys})", repr(list(real)))
        return {key: self._steady_item(container, key) for key in real}

    def _steady_item(self, container: Outside, key: Any) -> Any:
        if is_changing(item := self.item(container, key)):
            raise Incurable("a list or dict holds a string or a tuple that keeps changing")
        return item

    def identical(self, a: Outside | Tensor, b: Outside | Tensor) -> bool:
        if a in self._names and b in self._names:
            self._observe(f"{self._names[a]} is {self._names[b]}", False)
        elif isinstance(a, Tensor) and isinstance(b, Tensor):
            from lampwork.ops.joins import may_be_one

            # A view that leaves compiled code is a new object, so no part of this may be compiled.
            is_view = not (same(a.role, Role.OWNER) or same(b.role, Role.OWNER))
            if may_be_one(a, b):
                refusal = NeedsTorch if is_view else NotNative
                raise refusal("which tensor this is depends on a branch or a loop")
        return False

    def grad_enabled(self) -> bool:
        if self.host is Host.NUMPY:
            return False
        test = arrays.mode_tests().grad_is_enabled
        return bool(self._observe(self.code.call(test), test()))

    def requires_grad(self, tensor: Tensor) -> bool:
        sources = sorted(tensor.grad_sources, key=lambda source: source.name)
        answers = set(map(self.source_requires_grad, sources))
        if True in answers and tensor.buffer.origin is Origin.REFERENCE:
            raise NeedsTorch("gradients are computed by torch's operators")
        return True in answers

    def source_requires_grad(self, source: Parameter) -> bool:
        test, answer = f"{source.name}.requires_grad", bool(source.value.requires_grad)
        if source.symbol in self.constants:
            self._observe(test, answer)
        elif source.symbol not in self.required_grad:
            self.required_grad[source.symbol] = answer
            self.kind_guards.append(f"{test} is {answer}")
        return answer

    def default_dtype(self) -> DType:
        if (torch := sys.modules.get("torch")) is None:
            return DType.FLOAT32
        read = torch.get_default_dtype
        dtype: DType = from_torch(self._observe(self.code.call(read), read()))
        return dtype

    resolve_call, resolve_attribute = staticmethod(resolve_call), staticmethod(resolve_attribute)

    def depend_on(self, graph: Graph) -> None:
        self.graphs[graph] = None

    def new_program(self) -> Program:
        from lampwork.ir.program import Program

        return Program(overlapping=self.overlapping)

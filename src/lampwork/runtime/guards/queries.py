"""Answers what the specialiser asks about a call, and writes a guard for each answer."""

from __future__ import annotations

import inspect
from collections import OrderedDict
from collections.abc import Callable, Sequence, Set
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from lampwork.errors import NotNative
from lampwork.frontend.constants import is_immutable
from lampwork.frontend.resolve import resolve_attribute, resolve_call
from lampwork.hosts.torch import autocast
from lampwork.hosts.torch.constants import constant_form, from_torch
from lampwork.hosts.torch.loaded import (
    assigns_ordinarily,
    is_grad_enabled,
    is_module,
    is_parameter,
    is_torch_loaded,
)
from lampwork.hosts.torch.values import as_data, is_tensor, to_numpy, to_torch
from lampwork.ir.assumptions import current
from lampwork.ir.dtypes import DType
from lampwork.ir.expr import Var
from lampwork.ir.expr.buffers import Buffer, Origin, Role
from lampwork.ir.graph import Graph, Node
from lampwork.ir.kinds import PRINTERS, Kind
from lampwork.ops.custom import USER_DEFINED
from lampwork.ops.quantized_values import Layer, Packed
from lampwork.ops.symbolic.emission import FEW, require
from lampwork.ops.symbolic.host_objects import (
    HostObject,
    Local,
    NeedsTorch,
    NeverNative,
    is_changing,
)
from lampwork.ops.symbolic.scalars import MAX_SIZE, Size, Sym, same
from lampwork.ops.symbolic.tensor import Tensor
from lampwork.runtime import arrays
from lampwork.runtime.guards.arguments import Access, Parameter
from lampwork.runtime.guards.histories import Histories
from lampwork.runtime.guards.numpy_scalars import NumPyScalars
from lampwork.runtime.guards.symbols import History
from lampwork.runtime.native.binding import Host
from lampwork.runtime.native.support import support_library
from lampwork.runtime.weights.ownership import PrivateWeights

if TYPE_CHECKING:
    from lampwork.ir.loops.program import Program
    from lampwork.ops.symbolic.host_calls import Sample
    from lampwork.runtime.fallback.profile import Profile

_ATTRIBUTE_TABLES = ("_parameters", "_buffers", "_modules")
_MODULE_TABLES = (*_ATTRIBUTE_TABLES, "_forward_hooks", "_forward_pre_hooks")


class Inputs(NumPyScalars, Histories):
    def __init__(
        self,
        history: History,
        weights: PrivateWeights | None,
        args: Sequence[Any],
        pinned: Set[int] = frozenset(),
        profile: Profile | None = None,
    ) -> None:
        super().__init__(history, weights, args, pinned)
        # A fallback is lent torch's tensors, which a call on NumPy arrays does not make.
        self.profile = profile if self.host is Host.TORCH else None
        self.graphs: dict[Graph, None] = {}
        self.required_grad: dict[Buffer | Var, bool] = {}  # For the native call to check.
        self.is_stale = False  # What was shown as a constant is none, or the other way about.
        self._written_types: set[type] = set()
        # The names of the objects that it changes, and the attributes; None stands for all items.
        self._changed: dict[tuple[str, int, str | None], None] = {}

    def has_torch(self) -> bool:
        return is_torch_loaded()

    def encoding(self, weight: Buffer) -> tuple[str, int, dict[str, Tensor]] | None:
        encodings = self.weights.encodings if self.weights else {}
        if (found := encodings.get(id(self.constants.get(weight)))) is None:
            return None

        def show() -> dict[str, Tensor | HostObject]:
            parts = sorted(found[1].parts.items())
            return {name: self._show_tensor(x, self._fixed(x), True) for name, x in parts}

        return found[1].precision, found[1].dim, self._ask((weight, "encoding"), show)

    def generator(self, formula: str, given: HostObject | None) -> Size | None:
        if not self.has_torch():
            self._observe(self.code.call(is_torch_loaded), False)
            return 0 if given is None else None
        if not support_library().draws_like_torch(formula):
            return None
        return 0 if given is None else self._generator_address(given)

    def _generator_address(self, given: HostObject) -> Size | None:
        from lampwork.hosts.torch.binding.generators import address_of_generator

        def read() -> Size | None:
            name = self.code.local(self.code.call(address_of_generator, access.name))
            address = address_of_generator(given.value)
            if not self._observe(f"{name} != 0", address != 0):
                return None
            self.history.declare_varying((path, False))  # So that no code holds an address.
            shown: Size = self._show_number(address, Access(name, path))
            return shown

        access = self._access(given)
        found: Size | None = self._ask(path := (access.path, "generator"), read)
        return found

    def may_fix(self, symbol: Var) -> bool:
        key, most = self.geometry.keys.get(symbol), self.history.patience.symbols
        return key is None or not self.history.keeps_changing(key, symbol.hint, most)

    def _is_private(self, outside: HostObject) -> bool:
        return (
            self.weights is not None
            and self._access(outside).fixed
            and self.weights.holds(outside.value)
        )

    def constant(self, value: object) -> Any:
        if type(value) in (int, float, bool, str, type(None), HostObject, Local):
            return value
        if type(value) is list:
            return [self.constant(item) for item in value]
        return self._show(value, self._fixed(value))

    def attribute(self, owner: HostObject, name: str) -> Any:
        def read() -> Any:
            access, real = self._access(owner), owner.value
            require(self.has_attribute(owner, name), f"there is no attribute `{name}`")
            if self.weights is not None and access.fixed and self.weights.is_fixed(real, name):
                return owner, self._child(getattr(real, name), access, name, "", True)
            expression = self._attribute(access, real, name)
            if name not in getattr(real, "__dict__", (name,)):
                # nn.Module finds these only after Python's own search has failed, which is slow.
                for table in _ATTRIBUTE_TABLES:
                    if name in vars(real).get(table, ()) and not hasattr(type(real), name):
                        entries = self._attribute(access, real, table)
                        expression = f"{entries}[{self.code.constant(name)}]"
            return owner, self._child(getattr(real, name), access, name, expression, False)

        return self._ask((id(owner.value), name), read)[1]

    def packed(self, holder: HostObject) -> Any:
        def show(part: Any, is_constant: bool = True) -> Any:
            if not is_tensor(part):
                return part
            part = to_numpy(part) if is_constant else part
            return self._show_tensor(part, self._fixed(part), is_constant)

        def read() -> Any:
            packed, access = as_data(holder.value), self._access(holder)
            if not isinstance(packed, Packed):
                raise NeverNative("it is given an object that holds no quantized weights")
            if not access.fixed:  # TorchScript gives a new Python object each time it is asked.
                self.expect(f"hash({access.name}) == hash({self.code.constant(holder.value)})")
            self.code.constant(packed)  # So that other variants find it too.
            is_private = packed is holder.value or self._is_private(holder)
            layers = tuple(
                Layer._make([*map(show, x[:3]), show(x.bias, is_private), *x[4:]])
                for x in packed.layers
            )
            return packed.kind, layers, packed.reduce_range

        return self._ask((id(holder.value), "packed", None), read)

    def has_attribute(self, owner: HostObject, name: str) -> bool:
        """That it has is guarded by reading it, which the specialiser goes on to do."""
        if not (found := hasattr(owner.value, name)):
            test = self.code.call(hasattr, self._access(owner).name, self.code.constant(name))
            self._observe(test, False)
        return found

    def _attribute(self, access: Access, real: object, name: str) -> str:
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

    def will_write(self, owner: HostObject, name: str) -> None:
        real, cls = owner.value, type(owner.value)
        plain = assigns_ordinarily(cls) and not hasattr(
            inspect.getattr_static(cls, name, None), "fset"
        )
        require(plain and not is_tensor(real), "the class decides how it is assigned")
        require(cls.__dictoffset__ or hasattr(cls, name), "its class has no slot for it")
        if self.weights is not None and self.weights.is_fixed(real, name):
            self.weights.note_write(real, name)
            self.is_stale = True
        if self.weights is not None and not hasattr(real, name):
            self.is_stale |= self.weights.hand_out(vars(real), into_objects=False)
        self._written_types.add(cls)
        self._changed[self._access(owner).name, id(real), name] = None

    def will_edit(self, container: HostObject) -> None:
        if self._is_private(container):
            self.let_out([container], into_objects=False)
        self._written_types.add(type(container.value))
        self._changed[self._access(container).name, id(container.value), None] = None

    def changed_objects(self) -> tuple[list[str], bool]:
        """Their names in the code, and whether any change may depend on what it replaces."""
        is_update = any(a is None or (key, a) in self._answers for _, key, a in self._changed)
        return [*dict.fromkeys(name for name, _, _ in self._changed)], is_update

    def keeps_attribute(self, mapping: HostObject, owner: HostObject, name: str) -> bool:
        fields = getattr(owner.value, "__dict__", None)
        if type(fields) is not dict:
            return False
        tables = (t for t in _ATTRIBUTE_TABLES if name in fields.get(t, ()))
        table = next(tables, "__dict__")
        home = self._attribute(self._access(owner), owner.value, table)
        is_home = mapping.value is getattr(owner.value, table)
        return bool(self._observe(f"{self._access(mapping).name} is {home}", is_home))

    def registers(
        self, owner: HostObject, name: str, is_tensor: bool, given: Tensor | None
    ) -> bool:
        if not is_module(real := owner.value):
            return False
        if (
            given is not None and is_parameter(self._tensors.get(given))
        ) or name in real._parameters:
            return True
        return name in real._buffers and not is_tensor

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
                from lampwork.hosts.torch.modes import is_inference_mode_enabled as mode

                test = f"{parameter.name}.is_inference() and not {self.code.call(mode)}"
                if self._observe(test, parameter.value.is_inference() and not mode()):
                    raise NeedsTorch("it may write to an inference tensor outside inference mode")

    def let_out(self, things: Sequence[HostObject | Buffer], into_objects: bool) -> None:
        """The program hands these out or writes to them, so no weight among them is constant."""
        values = [x.value if isinstance(x, HostObject) else self.constants[x] for x in things]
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

    def _require_steady(self, container: HostObject) -> None:
        if self._keeps_changing(container.value, self._access(container)):
            raise NeverNative("the length or the keys of a list or dict keep changing")

    def length_varies(self, sequence: HostObject) -> bool:
        is_long = len(sequence.value) > FEW and not self._is_private(sequence)
        return is_long and self._keeps_changing(sequence.value, self._access(sequence))

    def varying_length(self, sequence: HostObject) -> Sym:
        def read() -> Sym:
            count, name = len(sequence.value), f"len({self._access(sequence).name})"
            symbol = Var("length", hint=count, bounds=(FEW + 1, MAX_SIZE), entry=True)
            self.parameters.append(Parameter(symbol, self.code.local(name), count))
            self.geometry.keys[symbol] = self._access(sequence).path, "length"
            return Sym(symbol)

        length: Sym = self._ask((id(sequence.value), "length", None), read)
        return length

    def as_array(self, sequence: HostObject) -> Tensor | None:
        def read() -> Tensor | None:
            if isinstance(sequence.value, np.ndarray):
                return self._as_tensor(sequence)
            if (array := arrays.of_numbers(sequence.value)) is None:
                return None
            access = self._access(sequence)
            path = access.path, "array"
            if self.length_varies(sequence):
                self.history.declare_varying((path, 1, 0))
            name = self.code.local(self.code.call(arrays.of_numbers, access.name))
            shown: Tensor = self._show_as_tensor(array, Access(name, path))
            return shown

        array: Tensor | None = self._ask((id(sequence.value), "array", None), read)
        return array

    def _as_tensor(self, array: HostObject) -> Tensor | None:
        """It is shown by a view, since the array itself has been shown as an object."""
        access = self._access(array)
        view = Access(self.code.local(f"{access.name}.view()"), (access.path, "array"))
        shown = self._show_as_tensor(array.value.view(), view)
        return shown if isinstance(shown, Tensor) else None

    def sample_items(self, lookup: Node, sequence: HostObject) -> None:
        if self.profile is not None:
            self.profile.note_items(lookup, sequence.value, is_grad_enabled())

    def length(self, container: HostObject) -> int:
        if not self._is_private(container):
            self._require_steady(container)
            name = self._access(container).name
            test = f"len({name}) == {len(container.value)}" if container.value else f"not {name}"
            self._ask(test, lambda: self.expect(test))
        return len(container.value)

    def holds(self, mapping: HostObject, key: object) -> bool:
        found = key in mapping.value
        if not self._is_private(mapping):
            relation = "in" if found else "not in"
            test = f"{self.code.constant(key)} {relation} {self._access(mapping).name}"
            self._ask(test, lambda: self.expect(test))
        return found

    def item(self, mapping: HostObject, key: object) -> Any:
        def read() -> Any:
            access = self._access(mapping)
            expression = f"{access.name}[{self.code.constant(key)}]"
            return self._child(
                mapping.value[key], access, key, expression, self._is_private(mapping)
            )

        return self._ask((id(mapping.value), "item", key), read)

    def contents(self, container: HostObject) -> Any:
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
        return {constant_form(key): self._steady_item(container, key) for key in real}

    def _steady_item(self, container: HostObject, key: object) -> Any:
        if is_changing(item := self.item(container, key)):
            raise NeverNative("a list or dict holds a string or a tuple that keeps changing")
        return item

    def identical(self, a: HostObject | Tensor, b: HostObject | Tensor) -> bool:
        if a in self._names and b in self._names:
            self._observe(f"{self._names[a]} is {self._names[b]}", False)
        elif isinstance(a, Tensor) and isinstance(b, Tensor):
            from lampwork.ops.symbolic.joins import may_be_one

            # A view that leaves compiled code is a new object, so no part of this may be compiled.
            is_view = not (same(a.role, Role.OWNER) or same(b.role, Role.OWNER))
            if may_be_one(a, b):
                refusal = NeedsTorch if is_view else NotNative
                raise refusal("which tensor this is depends on a branch or a loop")
        return False

    def grad_enabled(self) -> bool:
        if self.host is Host.NUMPY:
            return False
        test = arrays.grad_mode_test()
        return bool(self._observe(self.code.call(test), test()))

    def is_autocast_enabled(self, device: str) -> bool:
        if self.host is Host.NUMPY:
            return bool(self._setting(autocast.is_in_enabled_block, device))
        return self.is_under_autocast and self._setting(autocast.is_enabled_in_torch, device)

    def autocast_dtype(self, device: str) -> DType:
        read = autocast.block_dtype if self.host is Host.NUMPY else autocast.dtype_in_torch
        return DType(self._setting(read, device))

    def _setting(self, read: Callable[[str], object], device: str) -> Any:
        return self._observe(self.code.call(read, self.code.constant(device)), read(device))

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

    def results_seen(self, node: Node) -> Sequence[Sample] | None:
        # Python can tell a NumPy array from the torch tensor that it would be lent as.
        has_arrays = any(p.array and p.array.host is Host.NUMPY for p in self.parameters)
        if self.profile is None or (has_arrays and node.kind in (Kind.PYTHON_OP, *PRINTERS)):
            return None
        return self.profile.samples(node)

    def wants_profile(self, node: Node, is_certain: bool) -> bool:
        if self.profile is None:
            return False
        # The profile counts its requests, and a question must keep its answer.
        return bool(
            self._ask((node, is_certain), partial(self.profile.wants_run, node, is_certain))
        )

    def default_dtype(self) -> DType:
        if not is_torch_loaded():
            return DType.FLOAT32
        from lampwork.hosts.torch.modes import get_default_dtype as read

        dtype: DType = from_torch(self._observe(self.code.call(read), read()))
        return dtype

    resolve_call, resolve_attribute = staticmethod(resolve_call), staticmethod(resolve_attribute)

    def ask(self, query: Callable[..., object], keywords: Sequence[str], *args: object) -> Any:
        def call(*operands: object) -> object:
            count = len(operands) - len(keywords)
            return query(*operands[:count], **dict(zip(keywords, operands[count:], strict=True)))

        def read() -> Any:
            try:
                answer = call(*values)
            except Exception as error:
                raise NeverNative(f"it calls a function that raises {error!r}") from None
            expression = self.code.call(call if keywords else query, *names)
            return values, self._show(answer, Access(self.code.local(expression), key))

        args = tuple(self._as_object(x) if isinstance(x, Tensor) else x for x in args)
        values = [x.value if isinstance(x, HostObject) else to_torch(x) for x in args]
        accesses = [
            self._access(x) if isinstance(x, HostObject) else self._fixed(value, repr(value))
            for x, value in zip(args, values, strict=True)
        ]
        names = [access.name for access in accesses]
        key = id(query), tuple(keywords), *(access.path for access in accesses)
        return self._ask(key, read)[1]

    def _as_object(self, tensor: Tensor) -> HostObject:
        if (name := self._names.get(tensor)) is None:
            raise NeverNative("it asks Python about a tensor that it has computed")
        return HostObject(self._tensors[tensor], Access(name, name))

    current = staticmethod(current)

    def graph_of(self, traces: Any) -> Any:
        return traces.graph

    def depend_on(self, graph: Graph) -> None:
        self.graphs[graph] = None
        for binding in graph.assumptions.bindings.values():
            if binding.is_guarded:
                test = self.code.holds(binding)
                self._ask(test, partial(self.expect, test))

    def depend_on_definition(self, kind: str) -> bool:
        """Guard what a custom operator means, if anything. True if the user has defined it."""
        code, functions = self.code, USER_DEFINED.get(kind)

        def guard() -> None:
            found = code.call(USER_DEFINED.get, code.constant(kind))
            self.expect(f"{found} is {code.constant(functions)}")
            if functions:
                from lampwork.runtime.guards.reachable import Reachable

                self.expect(code.call(Reachable(functions).is_unchanged))

        self._ask(("definition", kind), guard)
        return functions is not None

    def signatures(self, kind: str) -> str:
        """What torch has for another library's operator, which decides how it may be called."""
        if not is_torch_loaded():
            return ""
        from lampwork.hosts.torch.schemas import signatures

        return signatures(kind)

    def new_program(self) -> Program:
        from lampwork.ir.loops.program import Program

        return Program(overlapping=self.overlapping)

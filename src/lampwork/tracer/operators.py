"""Records each call into torch, under the name that the user's code gave it, and then makes it."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import cache, partial
from types import FrameType, FunctionType
from typing import Any, NoReturn

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from lampwork.frontend.python import members
from lampwork.frontend.torch_calls import emit_call, operator_of
from lampwork.hosts.torch import tracing as host
from lampwork.hosts.torch.constants import constant_form
from lampwork.hosts.torch.schemas import schemas
from lampwork.ir.containers import parts
from lampwork.ir.graph import Value
from lampwork.ir.kinds import Kind
from lampwork.ir.types import INT, TENSOR
from lampwork.tracer import scripts
from lampwork.tracer.messages import is_making_a_message
from lampwork.tracer.numbers import Number, actual, number
from lampwork.tracer.objects import Objects
from lampwork.tracer.observer import Unpatched
from lampwork.tracer.purity import Author, author_of, module_of
from lampwork.tracer.randomness import may_draw
from lampwork.tracer.tape import Tape, Untraceable, is_borrowed

# What these give cannot be tied to the tensor again.
_ESCAPES = frozenset(
    {"numpy", "__array__", "__dlpack__", "data_ptr", "storage", "untyped_storage", "__reduce_ex__"}
    | {"backward", "register_hook", "apply_", "map_", "set_", "__set__"}
)
_FOR_PEOPLE = ("__repr__", "__format__", "__dir__")
_CONVERSIONS = {"__bool__": "aten::Bool", "__int__": "aten::Int", "__index__": "aten::IntImplicit"}
# These choose code far more often than they are computed with, and seldom change.
_SETTLED = ("aten::dim", "aten::element_size", "aten::get_device")
# The signatures of these do not say that they may return their argument, or write statistics.
_MAY_RETURN_ARGUMENT = (
    "aten::type_as",
    "aten::__getitem__",
    "aten::as_tensor",
    "aten::sum_to_size",
)
_KEEP_STATISTICS = ("aten::batch_norm", "aten::instance_norm", "aten::native_batch_norm")
_ON_NUMBERS: dict[object, Callable[..., object]] = {
    torch.sym_int: math.trunc,
    torch.sym_float: lambda number: number * 1.0,
    torch.sym_max: max,
    torch.sym_min: min,
    torch.sym_not: lambda truth: not truth,
}
_FROM_DATA = ("aten::tensor", "aten::as_tensor", "aten::asarray")
# These modules lie between the caller of a tensor's method and a mode.
_DISPATCHERS = ("lampwork.", "torch.overrides", "torch._tensor", "numpy")

Emit = Callable[[Sequence[Value], Mapping[str, Value]], Value]


class Operators(TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, objects: Objects, unpatched: Unpatched) -> None:
        super().__init__()
        self.tape, self.objects, self._unpatched = objects.tape, objects, unpatched
        self.is_grad_switched = False
        self._entered: list[Any] = []

    def __torch_function__(
        self, function: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        tape, kwargs = self.tape, kwargs or {}
        if not tape.is_recording:
            return _call_plainly(function, args, kwargs)
        name = getattr(function, "__name__", "")
        if name in _ESCAPES:
            spelled = f"{function.__self__.__name__} = " if name == "__set__" else name
            self._refuse(f"`.{spelled}` on a tensor", "Use torch's operators, or do it outside.")
        if name == "retain_grad":
            tape.give_up("it calls `retain_grad`, and a graph has no tensors but its results")
        if function in _ON_NUMBERS and all(isinstance(arg, int | float) for arg in args):
            return _ON_NUMBERS[function](*args)
        if name == "__deepcopy__":
            with self:
                return _as_leaf(args[0].detach().clone(), args[0].requires_grad)
        if self._is_written_in_python(function):
            self._entered.append(function)
            try:
                with self, host.skipping_override_check(function):
                    return function(*args, **kwargs)
            finally:
                self._entered.pop()
        with tape.paused():
            tape.locate()
            if name in _FOR_PEOPLE:
                if name != "__dir__" and not is_making_a_message():
                    remedy = "Format it inside the call that prints or logs it, or use `.item()`."
                    tape.give_up("it keeps a tensor's printed form, which may be data", remedy)
                return function(*args, **kwargs)
            if name == "__get__":
                return self._attribute(function, args[0])
            tape.may_raise()
            scripts.count_operator(tape)
            try:
                return self._call(function, name, args, kwargs)
            except (RuntimeError, IndexError, ValueError):
                # If the program goes on, it is because of sizes or data that no guard has tested.
                tape.caught = Untraceable(f"{name} raised, and the error was caught", tape.source)
                raise

    def _refuse(self, what: str, remedy: str) -> NoReturn:
        """The user can mend their own code, but not a library's."""
        if author_of(_caller()) is Author.PROGRAM:
            self.tape.cannot(what, remedy)
        self.tape.give_up(f"a library uses {what}")

    def _is_written_in_python(self, function: Any) -> bool:
        """A method that defers to its base class comes here twice, under one name."""
        is_new = type(function) is FunctionType and function not in self._entered[-1:]
        is_program = is_new and author_of(module_of(function)) is not Author.PLATFORM
        return is_program and function.__name__ not in _FOR_PEOPLE and not operator_of(function)

    def _attribute(self, getter: Any, tensor: Any) -> Any:
        tape, descriptor = self.tape, getter.__self__
        name = getattr(descriptor, "__name__", None) or descriptor.fget.__name__
        this, result = self.objects.results.value_of(tensor), getter(tensor)
        if name == "shape":
            return self._shape(tensor)
        if name not in members.TENSOR_ATTRIBUTES:
            return self.opaque(partial(_emit_python, tape, getattr), getattr, [tensor, name], {})
        read = partial(members.tensor_attribute, tape, this, name)
        if isinstance(result, torch.Tensor):
            return self._result(result, read(), [tensor], may_alias=True)
        is_steady = name not in ("requires_grad", "grad", "is_leaf")
        value = tape.once((this, name), read) if is_steady else read()
        tape.guard(value, result, f"{_name(this)}.{name}")
        return result

    def size(self, tensor: Any, dim: int) -> Any:
        tape, this = self.tape, self.objects.results.value_of(tensor)
        size, what = tensor.size(dim), f"{_name(this)}.size({dim})"
        value = tape.once((this, dim), lambda: tape.emit("aten::size", this, tape.constant(dim)))
        return number(tape, value, size, what)

    def _shape(self, tensor: Any) -> Any:
        tape, this = self.tape, self.objects.results.value_of(tensor)
        rank = tape.once((this, "ndim"), lambda: tape.emit("aten::dim", this, type=INT))
        tape.guard(rank, tensor.dim(), f"{_name(this)}.ndim")
        return torch.Size([self.size(tensor, dim) for dim in range(tensor.dim())])

    def _call(self, function: Any, name: str, args: Sequence[Any], kwargs: Any) -> Any:
        tape = self.tape
        if name == "size" and not kwargs and all(type(dim) is int for dim in args[1:]):
            return self.size(*args) if args[1:] else self._shape(args[0])
        if name == "__float__" and _caller().startswith("torch.ao."):  # A scale, which is settled.
            result, this = function(*args), self.objects.results.value_of(args[0])
            tape.guard(tape.emit("aten::Float", this), result, f"the value of {_name(this)}")
            return result
        if name in ("__float__", "__complex__"):
            self._refuse("float() of a tensor", "Write `.item()`, whose result it can follow.")
        if name in _CONVERSIONS:
            result, this = function(*args), self.objects.results.value_of(args[0])
            tape.guard(tape.emit(_CONVERSIONS[name], this), result, f"the value of {_name(this)}")
            return result
        emit = partial(emit_call, tape, function)
        if not (kind := operator_of(function)).startswith("aten::"):
            return self.opaque(emit, function, args, kwargs)
        written = list(_tensors(_written(kind, args, kwargs)))
        for tensor in written:
            self._before_write(tensor, kind)
        with tape.drawing() if may_draw(kind) else nullcontext():
            result = _call_plainly(function, args, kwargs)
        if kind in _FROM_DATA and any(isinstance(x, np.ndarray) for x in parts([args, kwargs])):
            if any(isinstance(x, Number | torch.Tensor) for x in parts([args, kwargs])):
                tape.give_up("it makes one tensor from both NumPy arrays and traced values")
            if result.requires_grad:
                tape.give_up("it makes a tensor that requires grad from a NumPy array")
            tape.bind_made(result)
            return result
        value = self._emit(emit, args, kwargs)
        if _changes_shape(kind):
            tape.forget_answers()
        if result is None or any(result is tensor for tensor in written):
            return result
        if kind in _SETTLED:
            tape.guard(value, result, f"{_name(value.node.inputs[0])}.{name}()")
            return result
        operands = list(_tensors([*args, *kwargs.values()]))
        return self._result(result, value, operands, _may_alias(kind))

    def _emit(self, emit: Emit, args: Sequence[object], kwargs: Mapping[str, object]) -> Value:
        operand = self.objects.results.operand
        return emit([operand(arg) for arg in args], {k: operand(v) for k, v in kwargs.items()})

    def _result(
        self, result: object, value: Value, operands: Sequence[object], may_alias: bool
    ) -> Any:
        tape = self.tape
        if isinstance(result, torch.Tensor):
            shared = [x for x in operands if may_alias or host.shares_memory(x, result)]
            if tape.find(result) is not None and result.layout is torch.strided:
                # `x.float()` is `x` for some calls only, so the two must stay distinct.
                result = torch.ops.aten.alias(result)
            if may_alias:
                tape.latest.append(value)
            tape.bind(result, value, any(tape.find(x) in tape.exposed for x in shared))
            return result
        what = f"the result of {value.node.kind.partition('::')[2]}"
        if not isinstance(result, (list, tuple)):
            if type(result) in (int, float) and value.node.kind != "aten::numel":
                tape.guard(value, type(result), what, of_type=True)
            return number(tape, value, result, what)
        if not hasattr(result, "n_fields"):
            tape.guard(tape.emit("aten::len", value), len(result), f"the length of {what}")
        unpack = tape.node(Kind.TUPLE_UNPACK, value)
        items = [
            self._result(item, unpack.add_output(TENSOR), operands, may_alias) for item in result
        ]
        if hasattr(result := type(result)(items), "n_fields"):
            self.objects.remember(result, value)
        return result

    def _before_write(self, tensor: Any, kind: str) -> None:
        tape, value = self.tape, self.objects.results.value_of(tensor)
        if kind == "aten::requires_grad_":
            if tensor.is_leaf:
                tape.changes.callback(tensor.requires_grad_, tensor.requires_grad)
        elif _changes_shape(kind):
            if id(tensor) in self.objects.known:
                remedy = "Use the form that returns a new tensor."
                tape.cannot(f"`{kind}` on {self.objects.known[id(tensor)].path}", remedy)
        elif value in tape.exposed:
            is_untracked = self.is_grad_switched or (tensor.is_leaf and tensor.requires_grad)
            tape.save(tape.emit("aten::detach", value) if is_untracked else value)
            tape.changes.save(tensor)
        elif is_borrowed(tensor):
            tape.give_up("it writes to a tensor that shares its memory with a NumPy array")

    def opaque(
        self, emit: Emit, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        """A call that is kept whole. It may change anything that it can reach."""
        tape, objects = self.tape, self.objects
        objects.keep_writes()
        objects.results.forget_built()
        value = self._emit(emit, args, kwargs)
        objects.results.forget_built()
        args, kwargs = list(map(actual, args)), {k: actual(v) for k, v in kwargs.items()}
        has_changed = tape.changes.watch([args, kwargs])
        tape.may_raise()
        with self._unpatched(), tape.drawing():
            result = function(*args, **kwargs)
        if has_changed():
            tape.commit()
            tape.forget_answers()
            objects.forget_state()
        return objects.show(self._distinct(result), value, "a call's result", varies=True)

    def _distinct(self, result: object) -> Any:
        if type(result) is tuple:
            return tuple(map(self._distinct, result))
        is_old = isinstance(result, torch.Tensor) and self.tape.find(result) is not None
        return torch.ops.aten.alias(result) if is_old else result


class Bypasses(host.DispatchMode):
    """Sees the operators that C++ code runs without a call from Python that names them."""

    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self.tape = tape

    def __torch_dispatch__(
        self, operator: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        tape, kwargs = self.tape, kwargs or {}
        with tape.paused(), host.without_function_modes():
            if operator is torch.ops.aten.lift_fresh.default:
                result = operator(*args, **kwargs)
                tape.locate()
                tape.bind_made(result)
            elif operator is torch.ops.aten.empty.memory_format:
                result = operator(*args, **kwargs)
                sizes, dtype = tape.constant(tuple(result.shape)), constant_form(result.dtype)
                named = {"dtype": tape.constant(dtype), "device": tape.constant(str(result.device))}
                tape.bind(result, tape.emit("aten::empty", sizes, named=named), is_exposed=False)
            else:
                name = host.name_of_overload(operator)
                remedy = "Use lw.script or lw.load for that part, or a custom operator."
                tape.give_up(f"`{name}` is run by C++ code that a trace cannot follow", remedy)
            return result


def _caller() -> str:
    """The module whose code has called into torch."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_globals.get("__name__", "").startswith(_DISPATCHERS):
        frame = frame.f_back
    return str(frame.f_globals.get("__name__", "")) if frame else "lampwork"


def _call_plainly(
    function: Callable[..., Any], args: Sequence[object], kwargs: Mapping[str, object]
) -> Any:
    return function(*map(actual, args), **{k: actual(v) for k, v in kwargs.items()})


def _as_leaf(tensor: Any, requires_grad: bool) -> Any:
    return tensor.requires_grad_() if requires_grad else tensor


def variable(_: object, cls: type, data: Any, requires_grad: bool = False) -> Any:
    """`torch.autograd.Variable`, which older models still call."""
    return _as_leaf(data.detach(), requires_grad)


def _emit_python(tape: Tape, function: Any, args: Sequence[Value], named: Any) -> Value:
    return tape.emit(Kind.PYTHON_OP, *args, named=named, function=function)


def _name(value: Value) -> str:
    return value.name or f"{value.node.kind.partition('::')[2]}(...)"


def _tensors(values: Any) -> Iterator[Any]:
    for value in values:
        if isinstance(value, (list, tuple)):
            yield from _tensors(value)
        elif isinstance(value, torch.Tensor):
            yield value


def _written(kind: str, args: Sequence[object], kwargs: Mapping[str, object]) -> Sequence[Any]:
    if kind in _KEEP_STATISTICS:
        return args[3:5] if len(args) < 6 or args[5] else ()
    if _is_in_place(kind):
        return args[:1] or [kwargs.get("input"), kwargs.get("self")]
    return [kwargs.get("out")]


@cache
def _is_in_place(kind: str) -> bool:
    firsts = (schema.parameters[0] for schema in schemas(kind) if schema.parameters)
    return kind == "aten::_set_item" or any(p.written and not p.keyword_only for p in firsts)


@cache
def _changes_shape(kind: str) -> bool:
    return host.has_tag(kind, torch.Tag.inplace_view)


@cache
def _may_alias(kind: str) -> bool:
    results = (result for schema in schemas(kind) for result in schema.results)
    return kind in _MAY_RETURN_ARGUMENT or any(r.alias and not r.written for r in results)

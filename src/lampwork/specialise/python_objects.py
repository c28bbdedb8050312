"""Where an operator or an assignment runs an object's own Python, and a call is a query."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from types import FunctionType

import numpy as np

from lampwork.hosts.torch.values import to_torch
from lampwork.ir.expr.buffers import Origin
from lampwork.ir.graph import Node
from lampwork.ir.kinds import PYTHON
from lampwork.ops.builtins.objects import SPELLED_AS_ATTRIBUTE, ArchiveObject, Bound
from lampwork.ops.builtins.table import OPERATORS
from lampwork.ops.numpy_code import numpy_meaning
from lampwork.ops.symbolic.emission import Text
from lampwork.ops.symbolic.host_objects import HostObject, Local, NeverNative
from lampwork.ops.symbolic.joins import UNDEFINED
from lampwork.ops.symbolic.scalars import is_scalar
from lampwork.ops.symbolic.tensor import Tensor
from lampwork.ops.symbolic.values import Abstract, leaves, parts
from lampwork.specialise.state import State

_BINARY = {
    "aten::add": "add", "aten::sub": "sub", "aten::mul": "mul", "aten::div": "truediv",
    "aten::floordiv": "floordiv", "aten::remainder": "mod", "aten::pow": "pow",
    "aten::matmul": "matmul", "aten::__and__": "and", "aten::__or__": "or", "aten::__xor__": "xor",
}  # fmt: skip
_FROM_ARRAYS = ("aten::tensor", "aten::as_tensor", "aten::size", "aten::dim", "aten::len")
_REORDERED = ("where", "polygamma")
_METHODS = {
    **_BINARY,
    **{f"aten::{name}": name for name in ("eq", "ne", "lt", "le", "gt", "ge", "neg", "abs", "len")},
    "aten::bitwise_not": "invert", "aten::__getitem__": "getitem", "aten::_set_item": "setitem",
    "aten::Bool": "bool",
}  # fmt: skip


def special_method(node: Node, args: Sequence[Abstract]) -> tuple[str, list[Abstract]] | None:
    """The method written in Python that an operator calls first, and its receiver and arguments."""
    if node.method and node.kind == f"aten::{node.method}" and node.method not in _REORDERED:
        # The front end took the receiver for a tensor.
        return (node.method, [*args]) if _is_written(_class_of(args[0]), node.method) else None
    name = _METHODS.get(node.kind)
    if (
        name is None
        or not args
        or node.written_as not in ("", PYTHON)
        or node.method
        or node.keywords
    ):
        return None
    first, last = _class_of(args[0]), _class_of(args[-1])
    if node.kind in _BINARY and is_scalar(args[0]) and _is_written(last, f"__r{name}__"):
        return f"__r{name}__", [args[1], args[0]]
    # A subclass on the right has the first turn.
    is_outranked = first and last and last is not first and issubclass(last, first)
    return (
        (f"__{name}__", [*args]) if _is_written(first, f"__{name}__") and not is_outranked else None
    )


def attribute_taken_for_tensors(node: Node, args: Sequence[Abstract]) -> str | None:
    """The name in `x.shape` and its like, where `x` has turned out to be some other object."""
    name = SPELLED_AS_ATTRIBUTE.get(node.kind)
    cls = _class_of(args[0]) if name and len(args) == 1 and not node.method else None
    return (
        name
        if cls and not hasattr(cls, "__torch_function__") and not hasattr(cls, "__array__")
        else None
    )


def is_tensor_against_none(node: Node, args: Sequence[Abstract]) -> bool:
    """In `x == None` the tensor declines, and Python compares identities. `x.eq(None)` raises."""
    is_operator = not node.method and node.written_as in ("", PYTHON)
    return is_operator and {*map(type, args)} == {Tensor, type(None)}


def has_setter(owner: Abstract, name: str) -> bool:
    if isinstance(owner, (HostObject, Local)) and isinstance(owner.value, ArchiveObject):
        return name in getattr(type(owner.value), "__setters__", ())
    cls = _class_of(owner)
    member = inspect.getattr_static(cls, name, None) if cls else None
    is_plain = type(member) is property and isinstance(member.fset, FunctionType)
    # `nn.Module` would take a parameter or a module for itself.
    return is_plain and inspect.getattr_static(cls, "__setattr__") is object.__setattr__


def _class_of(value: Abstract) -> type | None:
    is_object = isinstance(value, (HostObject, Local))
    return type(value.value) if is_object and not isinstance(value.value, ArchiveObject) else None


def _is_written(cls: type | None, name: str) -> bool:
    method = inspect.getattr_static(cls, name, None) if cls else None
    return isinstance(method, FunctionType) and not hasattr(cls, "__torch_function__")


def asked(state: State, node: Node, args: Sequence[Abstract]) -> Abstract:
    """The answer to a query, for which `may_ask` holds."""
    caller = state.caller
    if node.attributes["query"] == "tensor" and isinstance(args[0], Tensor):
        return _asked_of_tensor(state, node.attributes["function"], args[0], args[1])
    args = [caller.ask(getattr, (), x[0], x.detail) if _is_callers_method(x) else x for x in args]
    return state.recorder.adopt(caller.ask(node.attributes["function"], node.keywords, *args))


def _asked_of_tensor(
    state: State, query: Callable[..., object], tensor: Tensor, detail: Abstract
) -> Abstract:
    """A computed tensor is a plain one, unless an operator or a branch hands on the caller's."""
    caller, shown = state.caller, state.caller.shown_tensors()
    if tensor in shown:
        return caller.ask(query, (), tensor, detail)
    answer = query(to_torch(np.empty(0)), to_torch(detail))
    for other in list(shown):
        is_chosen = tensor.buffer.origin is Origin.REFERENCE or tensor.buffer is other.buffer
        may_be_same = is_chosen and (other.dtype, other.rank) == (tensor.dtype, tensor.rank)
        if may_be_same and caller.ask(query, (), other, detail) != answer:
            raise NeverNative("it asks Python about a tensor that may be one of several")
    return answer


def _is_callers_method(value: Abstract) -> bool:
    is_method = isinstance(value, Bound) and value.how == "method" and value.detail.isidentifier()
    return is_method and isinstance(value[0], HostObject)


def with_arrays_as_tensors(state: State, node: Node, args: list[Abstract]) -> list[Abstract]:
    """An array that is NumPy's own is an object, which torch's operators take for a tensor."""
    if not any(map(_is_array, args)):
        return args
    if numpy_meaning(node, args, _is_array, lambda x: isinstance(x, Tensor) or _is_array(x)):
        raise NeverNative("it works on a NumPy array, in a call on torch's tensors")
    # A list or a dict that comes first would only hold the array.
    is_operator = node.kind in OPERATORS or isinstance(args[0], Tensor)
    is_operator &= node.kind.startswith("aten::") and "__is" not in node.kind
    if not (is_operator or node.kind in _FROM_ARRAYS):
        return args
    tensors = [state.caller.as_array(x) if _is_array(x) else None for x in args]
    return [x if t is None else state.recorder.adopt(t) for x, t in zip(args, tensors, strict=True)]


def _is_array(value: object) -> bool:
    return isinstance(value, HostObject) and isinstance(value.value, np.ndarray)


def may_ask(state: State, node: Node, args: Sequence[Abstract]) -> bool:
    """Whether the guards can make this call of a query, and get the answer that it has here."""
    # No call changes a tensor's class, or which object a value is.
    if node.attributes.get("query") in ("tensor", "identity"):
        return True
    if "query" not in node.attributes or leaves(args):
        return False
    args = [x[0] if _is_callers_method(x) else x for x in args]
    if any(isinstance(x, (Local, Text, Bound)) or x is UNDEFINED for x in parts(args)):
        return False
    if any(isinstance(x, HostObject) for arg in args for x in parts(arg) if x is not arg):
        return False
    has_written = any(isinstance(owner, HostObject) for owner, _ in state.attributes)
    if has_written and any(
        isinstance(x, HostObject) and not isinstance(x.value, tuple) for x in args
    ):
        return False
    return node.attributes["query"] == "always" or state.recorder.block is state.recorder.graph

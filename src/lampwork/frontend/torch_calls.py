"""A call of one of torch's functions or tensor methods as a node, for the tracer and for FX."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from lampwork.frontend.lowering.builder import Builder, Keywords
from lampwork.frontend.python import members
from lampwork.frontend.python.calls import call_known, call_python
from lampwork.hosts.torch.constants import from_torch
from lampwork.hosts.torch.schemas import kind_of_callable
from lampwork.ir.dtypes import DType
from lampwork.ir.graph import Value
from lampwork.ir.types import TENSOR, TensorType

_SPECIAL_METHODS = {
    **{f"__{name}__": f"aten::{name}" for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{f"__{name}__": f"aten::__{name}__" for name in ("and", "or", "xor", "lshift", "rshift")},
    **{f"__i{name}__": f"aten::__i{name}__" for name in ("and", "or", "xor", "lshift", "rshift")},
    **{f"__r{name}__": f"aten::__{name}__" for name in ("and", "or", "xor")},
    "__invert__": "aten::bitwise_not",
    "__getitem__": "aten::__getitem__",
    "__setitem__": "aten::_set_item",
    "type": "aten::to",
}
# Functions that torch's table lacks, or has with other arguments.
_FACTORIES = {
    torch.tensor: "aten::tensor",
    torch.as_tensor: "aten::as_tensor",
    torch.Tensor.new_tensor: "aten::tensor",
}


def _method_name(function: object) -> str | None:
    owner, _, name = getattr(function, "__qualname__", "").rpartition(".")
    return name if owner in ("Tensor", "TensorBase") else None


def operator_of(function: object) -> str:
    """The kind of the operator that does what `function` does, or "" if there is none."""
    if (name := _method_name(function)) is not None and members.is_operator_method(name):
        return members.method_kind(name)
    special = _SPECIAL_METHODS.get(name or "") or _FACTORIES.get(function)
    return special or kind_of_callable(function) or ""


def emit_call(builder: Builder, function: object, args: Sequence[Value], named: Keywords) -> Value:
    name = _method_name(function)
    if name == "type":
        is_cast = len(args) == 2 and isinstance(builder.known(args[1]), DType)
        if not is_cast:
            return call_python(builder, function, args, named)
    if name in _SPECIAL_METHODS:
        return builder.emit(_SPECIAL_METHODS[name], *args, named=named, type=TENSOR)
    if name is not None and members.is_operator_method(name):
        return members.tensor_method(builder, args[0], name, args[1:], named)
    return call_known(builder, function, args, named)


def type_of_tensor(tensor: Any, symbol_of: Callable[[Any], int] = int) -> TensorType:
    """`symbol_of` numbers a size that is not an int."""
    dtype, device = from_torch(tensor.dtype), from_torch(tensor.device)
    shape = () if tensor.is_nested else tensor.shape
    sizes = tuple(size if type(size) is int else symbol_of(size) for size in shape)
    known = dtype if isinstance(dtype, DType) else None
    return TensorType(known, None if tensor.is_nested else sizes, device=device)

"""All that a file may name. These tables are part of the format: add to them, and never remove."""

from __future__ import annotations

import builtins
import numbers
from collections import OrderedDict, abc
from collections.abc import Sequence
from typing import Any

from lampwork.errors import CompileError, GuardFailed, LateCompileError
from lampwork.formats import allowed
from lampwork.formats.guards import guarded
from lampwork.frontend.lowering.builder import Builder, Keywords
from lampwork.frontend.lowering.function import ANY_ARGUMENTS, Function
from lampwork.ir.dtypes import Device, DType, Layout, MemoryFormat
from lampwork.ir.graph import Graph, Value
from lampwork.ir.types import TENSOR
from lampwork.ops.torch_size import Size

_CLASSES = (
    bool, int, float, complex, str, bytes, list, tuple, dict, set, frozenset, range, slice, object,
    type(None), OrderedDict, abc.Iterable, abc.Sequence, abc.Mapping, abc.Sized, numbers.Number,
    numbers.Real, numbers.Integral, Size, Device, DType, GuardFailed, CompileError,
    LateCompileError, BaseException,
)  # fmt: skip
_ERRORS = [e for e in vars(builtins).values() if isinstance(e, type) and issubclass(e, Exception)]
NAMED: dict[str, Any] = {
    **{cls.__name__: cls for cls in (*_CLASSES, *_ERRORS)},
    "Tensor": TENSOR,
    "Ellipsis": ...,
    "NotImplemented": NotImplemented,
}
ENUMS: dict[str, type[DType | Layout | MemoryFormat]] = {
    "dtype": DType,
    "layout": Layout,
    "memory_format": MemoryFormat,
}
SEQUENCES: dict[str, type] = {"tuple": tuple, "size": Size, "frozenset": frozenset}
MAPPINGS: dict[str, type] = {"dict": dict, "ordered_dict": OrderedDict}

# A class's lists of names, and the attribute that holds each once it is loaded.
NAME_LISTS = {
    name: f"__{name}__"
    for name in ("parameters", "buffers", "transient_buffers", "forward_pre_hooks", "forward_hooks")
}

_BINARY = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor")
# Python's operators look for these on the class itself, and not in its table of methods.
CONTAINER_METHODS = ("__len__", "__bool__", "__contains__", "__getitem__", "__iter__")
OPERATOR_METHODS = (
    *CONTAINER_METHODS,
    *(f"__{prefix}{name}__" for name in _BINARY for prefix in ("", "r", "i")),
    *(f"__{name}__" for name in ("eq", "ne", "lt", "le", "gt", "ge", "hash", "str", "format")),
    *(f"__{name}__" for name in ("neg", "pos", "abs", "invert", "int", "float", "index")),
    *("__setitem__", "__delitem__", "__setattr__"),
)

_STRUCTURE = frozenset(
    f"prim::{name}"
    for name in (
        "Constant", "Uninitialized", "If", "Loop", "CallFunction", "CallMethod", "GetAttr",
        "SetAttr", "CreateObject", "ListConstruct", "TupleConstruct", "ListUnpack", "TupleUnpack",
        "tolist",
    )
)  # fmt: skip
_PYTHON = frozenset(
    f"py::{name}"
    for name in (
        "Size", "apply", "ascii", "assign", "attribute", "finfo", "format_fields", "format_value",
        "has_item", "has_type", "has_value", "iinfo", "is_complex_dtype", "is_floating_dtype",
        "merge_keywords", "object", "product", "range", "record", "repr", "reversed", "round",
        "slice", "tuple", "unpack_starred", "is_autocast_enabled", "zip",
        "zip_length", "enter_autocast", "exit_autocast", "storage_bytes", "clear_storage",
        "library_call", "declares", "attempt", "frozenset", "autocast_dtype",
    )
)  # fmt: skip


def is_allowed(kind: str) -> bool:
    return kind in _STRUCTURE or kind in _PYTHON or allowed.is_allowed(kind)


class Operator(Function):
    """An operator that is held as a value, such as `torch.relu` in an attribute."""

    def __init__(self, kind: str, view: str | None) -> None:
        """`view` is the builtin, if any, that gives its result the type that Python's has."""
        super().__init__(kind, ANY_ARGUMENTS, self._refuse_graph)
        self.view = view

    def _refuse_graph(self, _: Graph) -> None:
        raise CompileError(f"`{self.name}` is an operator, and has no graph")

    def call(
        self,
        builder: Builder,
        args: Sequence[Value],
        named: Keywords,
        captured: Sequence[Value] = (),
    ) -> Value:
        if not allowed.is_allowed(self.name):
            return allowed.refuse_if_reached(builder, self.name)
        if allowed.takes_a_function_or_file(self.name, named):
            builder.refuse(f"a file may not pass a function or a file to `{self.name}`")
        result = guarded(builder, self.name, args, named)
        return builder.emit(self.view, result) if self.view else result

"""The attributes and methods of tensors, and of Python's containers, as operators."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from lampwork.frontend.lowering.builder import NO_KEYWORDS, Builder, Keywords
from lampwork.frontend.lowering.result_types import name_of
from lampwork.hosts.torch.schemas import result_type, schemas, takes_numbers
from lampwork.ir.dtypes import DType
from lampwork.ir.graph import Value
from lampwork.ir.kinds import Kind
from lampwork.ir.schema import kind_of_constant
from lampwork.ir.types import ANY, BOOL, INT, TENSOR, NamedType, Type, list_of
from lampwork.ops.builtins.containers import STRING_METHODS

_FLAGS = (
    "requires_grad", "is_cuda", "is_cpu", "is_xpu", "is_mps", "is_meta", "is_sparse",
    "is_sparse_csr", "is_quantized", "is_mkldnn", "is_nested",
)  # fmt: skip
TENSOR_ATTRIBUTES = {
    "shape": "aten::size", "ndim": "aten::dim", "T": "aten::numpy_T", "H": "aten::matrix_H",
    **{name: f"aten::{name}" for name in ("mT", "mH", "real", "imag", "is_leaf")},
    **{name: f"prim::{name}" for name in ("dtype", "device", "layout", "data", "grad", *_FLAGS)},
}  # fmt: skip

_CASTS = {
    "float": DType.FLOAT32, "double": DType.FLOAT64, "half": DType.FLOAT16,
    "bfloat16": DType.BFLOAT16, "long": DType.INT64, "int": DType.INT32, "short": DType.INT16,
    "char": DType.INT8, "byte": DType.UINT8, "bool": DType.BOOL, "cfloat": DType.COMPLEX64,
    "cdouble": DType.COMPLEX128,
}  # fmt: skip
_SYNONYMS = {"ndimension": "dim", "nelement": "numel"}
# Python wrappers that add nothing to the operator of the same name.
_THIN_WRAPPERS = ("split", "unflatten")
# Methods with no signature over tensors in torch's table, or one that means something else.
_WITHOUT_SCHEMA = ("tolist",)
_NOT_OPERATORS = ("backward", "type", "index", "set_", "new", "apply_", "numpy")
_OPERAND_SECOND = ("where", "polygamma")

PROTOCOLS = {
    "__len__": "aten::len", "__getitem__": "aten::__getitem__", "__setitem__": "aten::_set_item",
    "__contains__": "aten::__contains__", "__delitem__": "aten::Delete",
}  # fmt: skip
_SEQUENCE_METHODS = ("index", "count")
CONTAINER_METHODS = {
    "Set": (),
    "Tuple": _SEQUENCE_METHODS,
    "str": (*STRING_METHODS, *_SEQUENCE_METHODS, "format"),
    "List": (
        *_SEQUENCE_METHODS, "append", "extend", "insert", "pop", "remove", "clear", "copy",
        "reverse", "sort",
    ),
    "Dict": (
        "keys", "values", "items", "get", "pop", "popitem", "setdefault", "update", "clear", "copy",
    ),
}  # fmt: skip


def super_prefix(cls: type) -> str:
    """Before a member's name, it means the member that comes after `cls` among the bases."""
    return f"super({cls.__qualname__}/{len(cls.__mro__)})."


def tensor_attribute(builder: Builder, tensor: Value, name: str) -> Value:
    kind = TENSOR_ATTRIBUTES[name]
    if name in _FLAGS:
        return builder.emit(kind, tensor, type=BOOL)
    return builder.emit(kind, tensor) if name == "grad" else torch_call(builder, kind, [tensor])


def is_operator_method(name: str) -> bool:
    if name in _CASTS or name in _SYNONYMS or name in (*_THIN_WRAPPERS, *_WITHOUT_SCHEMA):
        return True
    is_native = name not in vars(torch.Tensor) and callable(getattr(torch.Tensor, name, None))
    is_native = is_native or name in ("detach", "detach_")
    return is_native and name not in _NOT_OPERATORS and bool(schemas(f"aten::{name}"))


def is_plain_method(name: str) -> bool:
    """Whether `x.name(...)` is `aten::name(x, ...)`, with nothing added or reordered."""
    is_reshaped = name in (*_CASTS, *_SYNONYMS, *_OPERAND_SECOND)
    return not is_reshaped and is_operator_method(name)


def written_operands(method: str, operands: Sequence[object]) -> list[Any]:
    """The receiver and the arguments that `tensor_method` made these operands of."""
    if method in _CASTS:
        return [operands[0], *operands[2:]]
    return [*operands[1::-1], *operands[2:]] if method in _OPERAND_SECOND else [*operands]


def method_kind(name: str) -> str:
    return "aten::to" if name in _CASTS else f"aten::{_SYNONYMS.get(name, name)}"


def tensor_method(
    builder: Builder, tensor: Value, name: str, args: Sequence[Value], named: Keywords
) -> Value:
    method = name
    if name in _CASTS:
        name, args = "to", [builder.constant(_CASTS[name]), *args]
    elif name == "to" and args and type(builder.known(args[0])) is int:
        args = [builder.operator("aten::device", args[0]), *args[1:]]
    if name == "where" and not args and "condition" in named:
        named = dict(named)
        args = [named.pop("condition")]
    operands = [args[0], tensor, *args[1:]] if name in _OPERAND_SECOND and args else [tensor, *args]
    result = torch_call(builder, method_kind(name), operands, named, "method")
    builder.underlying(result).node.method = method
    is_number = result.type in (INT, BOOL) or name == "size"
    return result if is_number or builder.is_sure(tensor, TENSOR) else builder.guess(result)


def torch_call(
    builder: Builder,
    kind: str,
    args: Sequence[Value],
    named: Keywords = NO_KEYWORDS,
    written_as: str = "",
) -> Value:
    """An operator as Python sees it: where TorchScript has a list of results, it has a tuple."""
    if kind == "aten::nonzero" and isinstance(flag := _known(builder, named, "as_tuple"), bool):
        kind, named = "aten::nonzero_numpy" if flag else kind, {}
    args = [builder.underlying(arg) for arg in args]
    if kind == "aten::tolist":
        return builder.emit(kind, *args)
    result = builder.operator(kind, *args, named=named)
    is_plainly_a_method = written_as != "function" and args and builder.is_sure(args[0], TENSOR)
    if takes_numbers(kind) and not is_plainly_a_method:
        result.node.written_as = written_as
    if kind not in ("aten::size", "aten::stride") and schemas(kind):
        result.type = operator_type(builder, kind, args, named)
        if result.type == TENSOR:
            builder.guesses.discard(result)
    if result.type in (list_of(INT), list_of(TENSOR)) and kind.startswith("aten::"):
        view = Kind.SIZE if kind == "aten::size" else Kind.TUPLE
        return builder.emit(view, result, type=result.type, fresh=True)
    return result


def _known(builder: Builder, named: Keywords, name: str) -> object:
    return builder.known(named[name]) if [*named] == [name] else None


def operator_type(builder: Builder, kind: str, args: Sequence[Value], named: Keywords) -> Type:
    def kind_of(value: Value) -> str:
        if value.node.kind == Kind.CONSTANT:
            return kind_of_constant(builder.known(value)) or "Any"
        match value.type:
            case NamedType("List"):
                return "Any[]"
            case NamedType("float" | "bool") if value not in builder.guesses:
                return value.type.name
        return "Tensor" if builder.is_sure(value, TENSOR) else "Any"

    return result_type(kind, args, named, kind_of)


def container_method(
    builder: Builder, container: Value, name: str, args: Sequence[Value], named: Keywords
) -> Value:
    if name == "format":
        template = builder.known(container)
        plain = (
            isinstance(template, str) and not named and not {*template.replace("{}", "")} & {*"{}"}
        )
        return builder.operator(
            "aten::format" if plain else Kind.STR_FORMAT, container, *args, named=named
        )
    if name in ("extend", "join") and args:
        args = [builder.sequence(args[0]), *args[1:]]
    result = builder.operator(f"aten::{name}", container, *args, named=named)
    if name_of(result.type) != "List":
        result.type = ANY
    return builder.constant(None) if name == "append" else result

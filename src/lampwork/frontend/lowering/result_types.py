"""Static types, as far as annotations and the types of a builtin's operands tell them."""

from __future__ import annotations

import ast
from collections.abc import Sequence

from lampwork.ir.kinds import Kind
from lampwork.ir.types import (
    ANY,
    BOOL,
    DEVICE,
    FLOAT,
    INT,
    NONE,
    SCALAR,
    STR,
    TENSOR,
    NamedType,
    TensorType,
    Type,
    dict_of,
    list_of,
    optional,
    tuple_of,
)
from lampwork.ops.builtins import scalars
from lampwork.ops.builtins.table import builtin_named

NUMBERS = (BOOL, INT, FLOAT, SCALAR)

_NAMED: dict[str, Type] = {
    "Tensor": TENSOR, "Parameter": TENSOR, "int": INT, "float": FLOAT, "bool": BOOL, "str": STR,
    "number": SCALAR, "NoneType": NONE, "Device": DEVICE, "device": DEVICE,
}  # fmt: skip


def _each(type: Type, kinds: str) -> dict[str, Type]:
    return {kind if "::" in kind else f"aten::{kind}": type for kind in kinds.split()}


# Results that do not depend on the operands.
FIXED = {
    **_each(INT, "len dim numel Int IntImplicit __range_length __derive_index ord hash"),
    **_each(INT, "prim::dtype prim::layout py::zip_length"),
    **_each(FLOAT, "Float FloatImplicit"),
    **_each(BOOL, "Bool __not__ __is__ __isnot__ __contains__ prim::isinstance is_grad_enabled"),
    **_each(BOOL, "is_floating_point is_complex is_contiguous prim::is_cuda prim::requires_grad"),
    Kind.IS_AUTOCAST_ENABLED: BOOL,
    **_each(STR, "format str chr py::repr py::ascii py::format_value py::str_format prim::type"),
    **_each(DEVICE, "device prim::device"),
    **_each(SCALAR, "item ScalarImplicit"),
    **_each(NONE, "set_grad_enabled warn"),
    **_each(TENSOR, "prim::data prim::NumToTensor tensor as_tensor"),
    Kind.SIZE: list_of(INT),
    Kind.RANGE: list_of(INT),
}
_SAME_AS_FIRST = frozenset(
    {"aten::append", "aten::_set_item", "aten::slice", "aten::copy", "aten::sorted"}
)
_OPERATORS = frozenset(
    kind for kind in (*scalars.ARITHMETIC, *scalars.AUGMENTED) if kind.startswith("aten::")
) - {f"aten::{name}" for name in (*scalars.MATH_FUNCTIONS, "divmod", "round", "Complex")}


def name_of(type: Type) -> str:
    return "Tensor" if isinstance(type, TensorType) else type.name


def without_none(type: Type) -> Type:
    return type.parameters[0] if isinstance(type, NamedType) and type.name == "Optional" else type


def join(first: Type, second: Type) -> Type:
    if first == second:
        return first
    kinds = {without_none(first), without_none(second)} - {NONE}
    return optional(kinds.pop()) if len(kinds) == 1 and ANY not in kinds else ANY


def element_type(container: Type, index: object = None) -> Type:
    """The type of `container[index]`, where `index` is not a slice."""
    match container:
        case TensorType():
            return TENSOR
        case NamedType("str"):
            return STR
        case NamedType("Tuple", items) if isinstance(index, int) and abs(index) < len(items):
            return items[index]
        case NamedType("List" | "Tuple", items) if len(set(items)) == 1:
            return items[0]
        case NamedType("Dict", (_, value)):
            return value
    return ANY


def is_operator(kind: str) -> bool:
    """Whether Python spells it with a symbol, and so applies it to numbers and tensors alike."""
    return kind in _OPERATORS or kind in scalars.COMPARISONS


def builtin_result(kind: str, types: Sequence[Type]) -> Type | None:
    """None where the node is a tensor operator, whose signature says more."""
    if kind in FIXED:
        return FIXED[kind]
    if kind in ("aten::size", "aten::stride"):
        return INT if len(types) > 1 else list_of(INT)
    if is_operator(kind):
        return _operator_result(kind, types)
    if builtin_named(kind) is None:
        return None
    first = types[0] if types else ANY
    if kind in ("aten::list", Kind.TUPLE, Kind.REVERSED):
        return list_of(element_type(first))
    if kind in (Kind.MIN, Kind.MAX):
        return first if len(types) > 1 and len(set(types)) == 1 else ANY
    if first == TENSOR and kind.startswith("aten::"):
        return TENSOR if kind in _SAME_AS_FIRST else None
    match kind, first:
        case _, NamedType("List" | "Dict" | "str") if kind in _SAME_AS_FIRST:
            return first
        case "aten::keys", NamedType("Dict", (key, _)):
            return list_of(key)
        case "aten::values", NamedType("Dict", (_, value)):
            return list_of(value)
        case "aten::items", NamedType("Dict", pair):
            return list_of(tuple_of(*pair))
        case "aten::floor" | "aten::ceil" | "aten::trunc", _ if first in NUMBERS:
            return INT
        case "aten::sqrt" | "aten::exp" | "aten::log", _ if first in NUMBERS:
            return FLOAT
    return ANY


def _operator_result(kind: str, types: Sequence[Type]) -> Type:
    names = {name_of(type) for type in types}
    if "Tensor" in names and names.isdisjoint({"List", "Tuple", "str", "NoneType"}):
        return TENSOR
    if kind in scalars.COMPARISONS:
        return BOOL if names <= {"bool", "int", "float", "Scalar", "str"} else ANY
    if not names <= {"bool", "int", "float"}:
        is_list = name_of(types[0]) == "List" and kind in ("aten::add", "aten::add_", "aten::mul")
        return types[0] if is_list or names == {"str"} else ANY
    if kind.startswith("aten::pow"):
        return SCALAR
    if "float" in names or kind.startswith("aten::div"):
        return FLOAT
    return BOOL if names == {"bool"} and kind.endswith(("and__", "or__")) else INT


def annotated_type(annotation: ast.expr | None) -> Type:
    """Read from the syntax alone, so a name that is imported only for type checkers is harmless."""
    match annotation:
        case ast.Constant(None):
            return NONE
        case ast.Name(name) | ast.Attribute(_, name) | ast.Constant(str(name)):
            return _NAMED.get(name, ANY)
        case ast.BinOp(left, ast.BitOr(), right):
            return join(annotated_type(left), annotated_type(right))
        case ast.Subscript(ast.Name(name) | ast.Attribute(_, name), index):
            items = index.elts if isinstance(index, ast.Tuple) else [index]
            match name.capitalize(), [annotated_type(item) for item in items]:
                case "List", [item]:
                    return list_of(item)
                case "Optional", [item]:
                    return join(item, NONE)
                case "Final", [item]:
                    return item
                case "Dict", [key, value]:
                    return dict_of(key, value)
                case "Tuple", types if ANY not in types:
                    return tuple_of(*types)
    return ANY

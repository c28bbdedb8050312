"""Types and constants as the IR spells them."""

from __future__ import annotations

import builtins
import json
import math
import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from lampwork.errors import GuardFailed
from lampwork.ir.dtypes import Device, DType, Layout, MemoryFormat
from lampwork.ir.types import BOOL, DEVICE, TENSOR, NamedType, TensorType, Type

# In the order of `DType`.
_NAMES = (
    "Byte", "Char", "Short", "Int", "Long", "Half", "Float", "Double", "ComplexHalf",
    "ComplexFloat", "ComplexDouble", "Bool", "QInt8", "QUInt8", "QInt32", "BFloat16",
    "QUInt4x2", "Float8_e5m2", "Float8_e4m3fn", "Float8_e5m2fnuz", "Float8_e4m3fnuz", "UInt16",
    "UInt32", "UInt64",
)  # fmt: skip
_SPELLINGS = dict(zip((dtype for dtype in DType if dtype >= 0), _NAMES, strict=True))
DTYPES_BY_SPELLING = {name: dtype for dtype, name in _SPELLINGS.items()}
NAMED_CONSTANTS: dict[str, Any] = {
    "None": None,
    "True": True,
    "False": False,
    "Ellipsis": ...,
    "Tensor": TENSOR,
    "lampwork.GuardFailed": GuardFailed,
    **{
        f"torch.{member.name.lower()}": member
        for enum in (DType, MemoryFormat, Layout)
        for member in enum
        if member >= 0
    },
    **{
        f"builtins.{name}": value
        for name, value in vars(builtins).items()
        if isinstance(value, type)
        and (
            issubclass(value, Exception)
            or value in (bool, int, float, complex, str, list, tuple, dict, object)
        )
        and value.__name__ == name
    },
}
_NAMES_BY_IDENTITY = {id(value): name for name, value in NAMED_CONSTANTS.items()}

MOST_PRINTED_ELEMENTS = 64
DEEPEST_LITERAL = 64


@dataclass(frozen=True, slots=True)
class Elided:
    """A constant that the text only mentions, such as `<Tensor>`. Its graph cannot be run."""

    text: str


def print_type(type: Type) -> str:
    if isinstance(type, TensorType):
        return _print_tensor_type(type)
    parameters = [print_type(parameter) for parameter in type.parameters]
    match type.name, parameters:
        case "List", [element]:
            return f"{element}[]"
        case "Optional", [element]:
            return f"{element}?"
        case "Tuple", _:
            return f"({', '.join(parameters)})"
    name = type.name if re.fullmatch(r"Enum<[\w.]+>", type.name) else identifier(type.name)
    return f"{name}({', '.join(parameters)})" if parameters else name


def identifier(name: str) -> str:
    return re.sub(r"[^\w.]", "_", name)


def _print_tensor_type(type: TensorType) -> str:
    name = "" if type.dtype is None else _SPELLINGS[type.dtype]
    if type.sizes is None or not name:
        name += "Tensor"
    fields = ["*" if n is None else f"SS({n})" if n < 0 else str(n) for n in type.sizes or ()]
    if type.strides or (type.sizes == () and type.dtype is None):
        strides = ("*" if stride is None else str(stride) for stride in type.strides or ())
        fields.append(f"strides=[{', '.join(strides)}]")
    if type.requires_grad is not None:
        fields.append(f"requires_grad={type.requires_grad:d}")
    if type.device is not None:
        fields.append(f"device={type.device}")
    return f"{name}({', '.join(fields)})" if fields or type.sizes is not None else name


def is_array(value: object) -> bool:
    """Whether `value` is a NumPy array or a torch tensor."""
    return isinstance(value, np.ndarray) or any(map(_is_tensor_class, type(value).__mro__))


def _is_tensor_class(cls: type) -> bool:
    return cls.__name__ == "Tensor" and cls.__module__ == "torch"


def type_of_array(array: Any) -> TensorType:
    if isinstance(array, np.ndarray):
        strides = tuple(stride // max(array.itemsize, 1) for stride in array.strides)
        return TensorType(DType.from_numpy(array.dtype), array.shape, strides, Device("cpu"), False)
    if str(array.layout) != "torch.strided" or array.is_nested:
        return TensorType()
    dtype, device = NAMED_CONSTANTS.get(str(array.dtype)), Device.parse(str(array.device))
    return TensorType(dtype, tuple(array.shape), array.stride(), device, array.requires_grad)


def print_constant(value: Any, declared: Type) -> str:
    """As `print_literal`, but shorter where the declared type says what the value is."""
    if type(value) is bool and declared == BOOL:
        return f"{value:d}"
    if isinstance(value, Device) and declared == DEVICE:
        return print_literal(str(value))
    if is_array(value) and isinstance(declared, TensorType) and declared.sizes == ():
        actual = type_of_array(value)
        if actual.sizes == () and actual.dtype is declared.dtype and _is_printable(actual):
            return f"{{{_print_element(value.item())}}}"
    return print_literal(value)


def print_literal(value: Any, depth: int = 0) -> str:
    """A value that has no text is named in angle brackets. None of its methods is run."""

    def joined(items: Any) -> str:
        return ", ".join(print_literal(item, depth + 1) for item in items)

    kind = type(value)
    if id(value) in _NAMES_BY_IDENTITY:
        return _NAMES_BY_IDENTITY[id(value)]
    if kind is int:
        return str(value) if value.bit_length() < 1024 else hex(value)
    if kind is float:
        return re.sub(r"\.0$", ".", repr(value))
    if kind is complex:
        imaginary = print_literal(value.imag)
        return f"{print_literal(value.real)}{'' if imaginary[0] == '-' else '+'}{imaginary}j"
    if kind is str:
        return json.dumps(value, ensure_ascii=not value.isprintable())
    if kind is Elided:
        return str(value.text)
    if kind is Device:
        return f"torch.device({print_literal(str(value))})"
    if kind in (TensorType, NamedType):
        return print_type(value)
    if isinstance(value, type) and _is_tensor_class(value):
        return print_type(TENSOR)
    if is_array(value):
        return _print_array(value)
    if depth < DEEPEST_LITERAL // 2:
        if kind is list:
            return f"[{joined(value)}]"
        if kind is tuple:
            return f"({joined(value)}{',' * (len(value) == 1)})"
        if kind is dict:
            return "{" + ", ".join(f"{joined([k])}: {joined([v])}" for k, v in value.items()) + "}"
        if kind in (slice, range):
            return f"{kind.__name__}({joined((value.start, value.stop, value.step))})"
    named = isinstance(value, type) or kind.__name__ in ("function", "builtin_function_or_method")
    return f"<{identifier(value.__name__ if named else kind.__name__)}>"


def _is_printable(type: TensorType) -> bool:
    return (
        type.dtype is not None
        and type.dtype.is_native
        and type.dtype is not DType.BFLOAT16
        and type.device == Device("cpu")
        and not type.requires_grad
        and math.prod(size or 0 for size in type.sizes or ()) <= MOST_PRINTED_ELEMENTS
    )


def _print_element(number: float) -> str:
    return print_literal(int(number) if isinstance(number, bool) else number)


def _print_array(array: Any) -> str:
    type = type_of_array(array)
    if type.dtype is None or not _is_printable(type):
        return "<Tensor>"
    elements = "".join(f"{_print_element(number)} " for number in array.reshape(-1).tolist())
    return f"{elements}[ CPU{_SPELLINGS[type.dtype]}Type{{{','.join(map(str, array.shape))}}} ]"

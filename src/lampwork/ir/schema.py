"""Operator signatures in torch's notation, and the binding of a call's arguments to one."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from lampwork.ir.dtypes import Device, DType, Layout, MemoryFormat

REQUIRED: Any = object()

_SCHEMA = re.compile(r"(\w+::\w+)(?:\.(\w+))?\((.*?)\) -> (.*)", re.DOTALL)
_PARAMETER = re.compile(
    r"(?P<type>\w+)(?:\((?P<alias>[^)]*)\))?(?P<optional_items>\?(?=\[))?"
    r"(?P<list>\[(?P<length>\d*)\])?(?:\((?P<list_alias>[^)]*)\))?(?P<optional>\?)?"
    r"(?: (?P<name>\w+)(?:=(?P<default>.*))?)?"
)
_SYNONYMS = {"SymInt": "int", "SymBool": "bool", "SymFloat": "float", "DeviceIndex": "int"}
_NAMED_DEFAULTS = {
    "Mean": 1,
    "long": DType.INT64,
    "float": DType.FLOAT32,
    "contiguous_format": MemoryFormat.CONTIGUOUS_FORMAT,
    "strided": Layout.STRIDED,
}
# Which kinds of argument, as `kind_of` names them, each declared type takes.
_ACCEPTS = {
    "Tensor": ("Tensor",),
    "Operand": ("Tensor", "int", "float", "bool", "complex", "Scalar"),
    "Scalar": ("int", "float", "bool", "complex", "Scalar"),
    "int": ("int", "Scalar"),
    "float": ("float", "int", "Scalar"),
    "complex": ("complex", "float", "int", "Scalar"),
    "bool": ("bool",),
    "str": ("str",),
    "ScalarType": ("ScalarType", "int"),
    "Layout": ("Layout", "int"),
    "MemoryFormat": ("MemoryFormat", "int"),
    "Device": ("Device", "str"),
    "Generator": ("Generator",),
}
_KINDS = {
    bool: "bool",
    int: "int",
    float: "float",
    complex: "complex",
    str: "str",
    type(None): "NoneType",
    DType: "ScalarType",
    Layout: "Layout",
    MemoryFormat: "MemoryFormat",
    Device: "Device",
}

KindOf = Callable[[Any], str]


def kind_of_constant(value: object) -> str:
    """The schema's name for a plain Python value's type, or "" if it has none."""
    return _KINDS.get(type(value), "")


@dataclass(frozen=True, slots=True)
class Parameter:
    """A parameter or a result. `Operand` is our own type: a Tensor or a Scalar. `Any` takes every
    value, and its definition must tell them apart."""

    name: str
    type: str
    is_list: bool = False
    length: int = 0  # In `int[2]`, how often a single int is repeated.
    optional: bool = False
    optional_items: bool = False
    keyword_only: bool = False
    alias: str = ""  # Parameters and results that share this name may share memory.
    written: bool = False
    default: Any = REQUIRED

    def accepts(self, value: object, kind_of: KindOf) -> bool:
        """Whether `value` fits. A kind of "Any" fits all, and "int[]" is a list of ints."""
        if self.type == "Any":
            return True
        kinds = _ACCEPTS.get(self.type, ())
        if isinstance(value, (list, tuple)):
            if self.optional_items:
                kinds = (*kinds, "NoneType")
            return self.is_list and all(kind_of(item) in (*kinds, "Any") for item in value)
        kind = kind_of(value)
        if kind == "Any" or (kind == "NoneType" and self.optional):
            return True
        if kind.endswith("[]"):
            return self.is_list and kind[:-2] in (*kinds, "Any")
        return kind in kinds and (not self.is_list or self.length > 0)


@dataclass(frozen=True, slots=True)
class Schema:
    name: str
    overload: str
    parameters: tuple[Parameter, ...]
    results: tuple[Parameter, ...]

    def bind(
        self, args: Sequence[object], kwargs: Mapping[str, object], kind_of: KindOf
    ) -> list[Any] | None:
        """One argument for each parameter, defaults filled in; None if the call does not fit.

        Both spellings of a call are taken: printed graphs pass even keyword-only arguments by
        position, and Python spreads a final list of ints, as in `x.view(2, 3)`.
        """
        positional = [p for p in self.parameters if not p.keyword_only]
        last = len(positional) - 1
        if 0 <= last < len(args) and positional[last].is_list and positional[last].type == "int":
            spreads = last == 0 or (last == 1 and positional[0].type == "Tensor")
            if spreads and not positional[last].accepts(args[last], kind_of):
                args = [*args[:last], list(args[last:])]
        # A printed call has every argument. Were fewer taken, `arange(end, dtype, ...)` would fit
        # `arange(start, end, *, dtype, ...)`. Only Python passes `requires_grad` to a factory.
        printed = sum(p.name != "requires_grad" for p in self.parameters)
        if len(args) > len(self.parameters) or len(positional) < len(args) < printed:
            return None
        named = {_KEYWORD_SYNONYMS.get(name, name): value for name, value in kwargs.items()}
        bound = []
        for position, parameter in enumerate(self.parameters):
            name = _KEYWORD_SYNONYMS.get(parameter.name, parameter.name)
            if position < len(args):
                value = args[position]
            elif name in named:
                value = named.pop(name)
            elif parameter.default is REQUIRED:
                return None
            else:
                bound.append(parameter.default)
                continue
            if not parameter.accepts(value, kind_of):
                return None
            bound.append(value)
        if "out" in named and kind_of(named["out"]) == "NoneType":
            del named["out"]
        return None if named else bound


_KEYWORD_SYNONYMS = {"input": "self", "axis": "dim", "keepdims": "keepdim"}


@cache
def parse_schema(text: str) -> Schema:
    """Raises ValueError for a signature over types that no tensor operator takes."""
    match = _SCHEMA.fullmatch(" ".join(text.split()))
    if match is None:
        raise ValueError(f"not an operator signature: {text}")
    name, overload, parameter_text, result_text = match.groups()
    parameters, keyword_only = [], False
    for item in _split_commas(parameter_text):
        if item == "*":
            keyword_only = True
        else:
            parameters.append(_parse_parameter(item, keyword_only))
    if result_text.startswith("("):
        result_text = result_text[1:-1]
    results = tuple(_parse_parameter(item, False) for item in _split_commas(result_text))
    return Schema(name, overload or "", tuple(parameters), results)


def _split_commas(text: str) -> list[str]:
    items = re.findall(r"""(?:"[^"]*"|'[^']*'|\[[^\]]*\]|\([^)]*\)|[^,])+""", text)
    return [item.strip() for item in items]


@cache
def _parse_parameter(text: str, keyword_only: bool) -> Parameter:
    match = _PARAMETER.fullmatch(text)
    if match is None:
        raise ValueError(f"not a parameter: {text}")
    alias = match["alias"] or match["list_alias"] or ""
    default = REQUIRED
    if (spelled := match["default"]) is not None:
        known = spelled in _NAMED_DEFAULTS
        default = _NAMED_DEFAULTS[spelled] if known else ast.literal_eval(spelled)
    return Parameter(
        name=match["name"] or "",
        type=_SYNONYMS.get(match["type"], match["type"]),
        is_list=bool(match["list"]),
        length=int(match["length"] or 0),
        optional=bool(match["optional"]),
        optional_items=bool(match["optional_items"]),
        keyword_only=keyword_only,
        alias=alias[:1],
        written="!" in alias,
        default=default,
    )

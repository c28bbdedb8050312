"""Reads a call from its text: files, literals, and types such as `float32[batch=1..32,512]`."""

from __future__ import annotations

import ast
import re
import zipfile
import zlib
from collections.abc import Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np

from lampwork.errors import CompileError
from lampwork.ir.dtypes import DType
from lampwork.ir.types import ANY, NamedType, TensorType, Type
from lampwork.ops.symbolic.scalars import MAX_SIZE
from lampwork.signatures.declared import AnyNumber, AnyTensor, Signature, Symbol
from lampwork.signatures.methods import find_method, parameters_of

Call = tuple[list[Any], dict[str, Any]]

_DTYPES = {x.name.lower(): x for x in DType if x.is_held and x is not DType.INDEX}
_NUMBERS: dict[str, Any] = {"int": int, "float": float, "bool": bool}
_SPELLINGS = {
    "true": True,
    "false": False,
    "none": None,
    "inf": np.inf,
    "-inf": -np.inf,
    "nan": np.nan,
}
_KEYWORD = re.compile(r"([^\W\d]\w*)\s*=(.*)", re.S)
_TENSOR_TYPE = re.compile(r"(\w+)\[(.*)\]")
_NUMBER_TYPE = re.compile(r"(int|float|bool)(?:\((.*)\))?")
_NAMED_SIZE = re.compile(r"([^\W\d]\w*)(?:\s*=\s*(.+))?", re.S)
_COUNT = re.compile(r"\d{1,18}")
_RANGE = re.compile(r"(-?\d{1,18})\s*\.\.\s*(-?\d{1,18})(?:\s*@\s*(-?\d{1,18}))?")
_METHOD_CALL = re.compile(r"(?!(?:int|float|bool)\b)([^\W\d]\w*)\s*(?:\((.*)\))?", re.S)
_TOKEN = re.compile(r"""'[^']*'|"[^"]*"|.""", re.S)
_MOST_NESTING = 32
_unnamed = count()  # Each range that has no name is a size of its own.
_UNREADABLE = (
    ValueError,
    EOFError,
    SyntaxError,
    TokenError,
    zipfile.BadZipFile,
    zlib.error,
    MemoryError,
)


def read_calls(model: object, calls: str | Sequence[Signature | str]) -> list[Signature]:
    def read(text: str) -> Signature:
        name, words = split_call(text)
        return Signature(name, *parse_arguments(find_method(model, name), words))

    calls = [calls] if isinstance(calls, str | Signature) else calls
    for call in calls:
        if not isinstance(call, str | Signature):
            raise TypeError(
                f"a call is text such as 'float32[1..32,8]', not a {type(call).__name__}"
            )
    return [read(call) if isinstance(call, str) else call for call in calls]


def parse_arguments(method: Any, words: Sequence[str]) -> Call:
    """Types are left as `AnyTensor` and `AnyNumber`."""
    parameters = parameters_of(method)
    names = [parameter.name for parameter in parameters]
    positional = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    inputs = method.graph.inputs[-len(names) :] if names else []
    types: dict[str, Type] = {name: value.type for name, value in zip(names, inputs, strict=True)}
    args: list[Any] = []
    kwargs: dict[str, Any] = {}

    def next_name() -> str:
        return positional[len(args)] if len(args) < len(positional) else ""

    def declared(name: str | None) -> Type:
        return types.get(name or next_name(), ANY)

    def add(name: str | None, value: object) -> None:
        if name in kwargs:
            raise CompileError(f"`{name}` is given twice")
        if name is None or name == next_name():
            args.append(_converted(value, declared(name)))
        else:
            kwargs[name] = _converted(value, declared(name))

    for word in words:
        keyword = None if _names_file(word) and Path(word).exists() else _KEYWORD.fullmatch(word)
        name, text = keyword.groups() if keyword else (None, word)
        value = _parse(text.strip(), _name_of(declared(name)) == "str", 0)
        is_whole = name or _name_of(declared(name)) in ("Dict", "List", "Tuple")
        if text.lower().endswith(".npz") and isinstance(value, dict) and not is_whole:
            for key, array in value.items():
                add(None if re.fullmatch(r"arr_\d+", key) else key, array)
        else:
            add(name, value)
    return args, kwargs


def split_call(text: str) -> tuple[str, list[str]]:
    """`forward(x.npy, 16000)` as a method's name and its words. Arguments alone are `forward`'s."""
    if match := _METHOD_CALL.fullmatch(text.strip()):
        return match[1], _split(match[2] or "", ",")
    if not text.strip() or text.count("(") != text.count(")"):
        raise CompileError(f"write a call as METHOD(ARGUMENT, ...), not as {text!r}")
    return "forward", _split(text, ",")


def _split(text: str, separator: str) -> list[str]:
    """At the separators that are outside brackets and quotes."""
    pieces: list[list[str]] = [[]]
    depth = 0
    for token in _TOKEN.findall(text):
        depth += (token in "([{") - (token in ")]}")
        if token == separator and depth == 0:
            pieces.append([])
        else:
            pieces[-1].append(token)
    items = ["".join(piece).strip() for piece in pieces]
    return items if items[-1] else items[:-1]


def _names_file(text: str) -> bool:
    return text.lower().endswith((".npy", ".npz"))


def _parse(text: str, wants_text: bool, depth: int) -> Any:
    if depth > _MOST_NESTING:
        raise CompileError(f"an argument may nest at most {_MOST_NESTING} deep")
    if text.startswith("--"):
        raise CompileError(f"there is no option {text}; see --help")
    with suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        value = ast.literal_eval(text)
        if not wants_text or isinstance(value, str | None):
            return value
    if wants_text:
        return text
    if _names_file(text):
        return _read_arrays(Path(text).expanduser())
    if text.lower() in _SPELLINGS:
        return _SPELLINGS[text.lower()]
    if match := _NUMBER_TYPE.fullmatch(text):
        if limits := _RANGE.fullmatch((match[2] or "").strip()):
            return AnyNumber(_NUMBERS[match[1]], *_typical_and_bounds(limits))
        typical = None if match[2] is None else _parse(match[2], False, depth + 1)
        if not isinstance(typical, int | float | None) or not abs(typical or 0) < 2**63:
            raise CompileError(f"in {text}, the typical value must be a number of at most 64 bits")
        return AnyNumber(_NUMBERS[match[1]], typical)
    if match := _TENSOR_TYPE.fullmatch(text):
        if match[1] not in _DTYPES:
            raise CompileError(f"in {text}, the dtype must be one of {', '.join(_DTYPES)}")
        return AnyTensor(_DTYPES[match[1]], tuple(_size(x, text) for x in _split(match[2], ",")))
    brackets, items = text[:1] + text[-1:], _split(text[1:-1], ",")
    if brackets in ("[]", "()"):
        values = [_parse(item, False, depth + 1) for item in items]
        return values if brackets == "[]" else tuple(values)
    if brackets == "{}" and all(len(_split(item, ":")) == 2 for item in items):
        pairs = (_split(item, ":") for item in items)
        return {_parse(key, True, 0): _parse(item, False, depth + 1) for key, item in pairs}
    raise CompileError(
        f"cannot read the argument {text!r}: it is not a .npy or .npz file, a Python literal,"
        " or a type such as float32[1,512]"
    )


def _size(text: str, within: str) -> int | Symbol:
    named = _NAMED_SIZE.fullmatch(text)
    name, values = named.groups() if named else (None, text)
    if name and values is None:
        return Symbol(name)
    if limits := _RANGE.fullmatch(values):
        return Symbol(name or f"#{next(_unnamed)}", *_typical_and_bounds(limits))
    if not _COUNT.fullmatch(values) or int(values) > MAX_SIZE:
        raise CompileError(
            f"in {within}, {text!r} is not a size: write 512, batch, batch=8, batch=1..32 or"
            " batch=1..32@8"
        )
    return Symbol(name, int(values)) if name else int(values)


def _typical_and_bounds(match: re.Match[str]) -> tuple[int | None, tuple[int, int]]:
    return int(match[3]) if match[3] else None, (int(match[1]), int(match[2]))


def _read_arrays(file: Path) -> Any:
    try:
        with file.open("rb") as stream:
            if not stream.read(6).startswith((np.lib.format.MAGIC_PREFIX, b"PK")):
                raise ValueError("it is not what numpy.save or numpy.savez writes")
            stream.seek(0)
            loaded = np.load(stream)
            arrays = {"": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except _UNREADABLE as error:
        raise CompileError(f"cannot read {file}: {error}") from None
    for array in arrays.values():
        if not isinstance(array, np.ndarray) or DType.from_numpy(array.dtype) is None:
            raise CompileError(
                f"{file} holds {getattr(array, 'dtype', 'a file')}, and not a tensor"
            )
    return loaded if isinstance(loaded, np.ndarray) else arrays


def _name_of(type: Type) -> str:
    if isinstance(type, TensorType):
        return "Tensor"
    return _name_of(type.parameters[0]) if type.name == "Optional" else type.name


def _converted(value: Any, type: Type) -> Any:
    """`value` as the parameter wants it, where only its spelling is in the way."""
    if isinstance(type, NamedType) and type.name == "Optional":
        return None if value is None else _converted(value, type.parameters[0])
    name = _name_of(type)
    if name in _NUMBERS and isinstance(value, np.ndarray) and value.ndim == 0:
        value = value.item()
    if name in ("List", "Tuple") and isinstance(value, dict):
        return (list if name == "List" else tuple)(value.values())
    if name in _NUMBERS:
        kind = value.kind if isinstance(value, AnyNumber) else value.__class__
        if name == "float" and kind is int:
            is_open = isinstance(value, AnyNumber)
            return AnyNumber(float, value.typical) if is_open else float(str(value))
        if kind is not _NUMBERS[name]:
            given = "a tensor" if isinstance(value, np.ndarray | AnyTensor) else repr(value)
            raise CompileError(f"{given} was given for a parameter of type {name}")
    if name == "Tensor" and isinstance(value, list):
        with suppress(ValueError):
            if (array := np.array(value)).dtype.kind in "bif":
                return array.astype(np.float32) if array.dtype.kind == "f" else array
        raise CompileError(f"{value!r} was given for a tensor, but is not a block of numbers")
    return value

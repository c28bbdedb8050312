"""NumPy's scalars, which round, wrap and divide in their own way, and so stay the caller's objects.

Torch takes one for the Python number of its value, and so do indexing and `range`. There it becomes
that number. Arithmetic among numbers is left to NumPy itself, which the guards ask.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from lampwork.ir.containers import map_parts, parts
from lampwork.ir.dtypes import DType, is_numpy_number
from lampwork.ir.graph import Node
from lampwork.ir.kinds import Kind
from lampwork.ops.builtins import containers, scalars
from lampwork.ops.symbolic.emission import require
from lampwork.ops.symbolic.host_objects import HostObject
from lampwork.ops.symbolic.scalars import Sym
from lampwork.ops.symbolic.table import kind_of
from lampwork.ops.symbolic.values import Abstract
from lampwork.specialise.state import State

# NumPy's letters for the kinds of dtype.
_INTEGERS, _REALS, _ANY = "iu", "iuf", "biuf"

_TRUTH_TESTS = (Kind.IF, "aten::Bool", "aten::__not__")
_CONVERSIONS = frozenset(
    f"aten::{name}"
    for name in ("Int", "Float", "FloatImplicit", "Bool", "__not__", *scalars.MATH_FUNCTIONS)
)
_ON_INDICES = frozenset(
    {Kind.RANGE, Kind.SLICE, "aten::__range_length", "aten::__derive_index", "aten::IntImplicit"}
)
_LOOKUPS = containers.LOOKUPS
_AT_POSITION = frozenset({"aten::pop", "aten::insert", "aten::_set_item", "aten::Delete"})
_ARITHMETIC = frozenset({*scalars.ARITHMETIC, *scalars.AUGMENTED, *scalars.LIBRARY})
# These also work on the numbers inside their arguments.
_SUMMARIES = frozenset(
    {*scalars.COMPARISONS, *scalars.EXTREMES, *containers.SEARCHES, Kind.HAS_VALUE}
) - {"aten::sorted", Kind.FROZENSET}
_INFER_DTYPES = ("aten::tensor", "aten::as_tensor", "aten::asarray")
_FIXED_BY: dict[str, Callable[..., object]] = {
    "bool": bool,
    "int": operator.index,
    "float": float,
}


def is_numpy_scalar(value: Abstract) -> bool:
    return isinstance(value, HostObject) and is_numpy_number(value.value)


def as_number(state: State, value: Abstract, kinds: str = _ANY) -> Abstract:
    """The Python number for a NumPy scalar of these kinds. Any other value is given back."""
    if is_numpy_scalar(value) and value.value.dtype.kind in kinds:
        return state.recorder.adopt(state.caller.number(value))
    return value


def for_operator(
    state: State, kind: str, args: Sequence[Abstract], kwargs: Mapping[str, Abstract]
) -> tuple[list[Abstract], dict[str, Abstract]]:
    """A tensor operator's arguments as torch reads them. It does not take NumPy's bool for one."""
    named = dict(kwargs)
    has_data = kind in _INFER_DTYPES and any(map(is_numpy_scalar, parts([*args[:1], named])))
    if has_data and named.get("dtype") is None:
        is_alone = len(args) == 1 and is_numpy_scalar(args[0])
        require(is_alone, "it finds a dtype for several NumPy scalars")
        named["dtype"] = DType.from_numpy(args[0].value.dtype)
    convert = partial(as_number, state, kinds=_ANY if has_data else _REALS)
    positional = [map_parts(arg, convert) for arg in args]
    return positional, {name: map_parts(arg, convert) for name, arg in named.items()}


def for_builtin(state: State, node: Node, args: list[Abstract]) -> list[Abstract]:
    """A builtin's arguments, with Python's number wherever that has the same effect."""
    kind, index = node.kind, partial(as_number, state, kinds=_INTEGERS)
    if kind in _CONVERSIONS or _is_exact_test(node, args):
        return [as_number(state, arg) for arg in args]
    is_repetition = kind in ("aten::mul", "aten::mul_") and any(map(_is_sequence, args))
    if kind in _ON_INDICES or is_repetition:
        return [*map(index, args)]
    if len(args) > 1 and (kind in _LOOKUPS or (kind in _AT_POSITION and _is_sequence(args[0]))):
        return [args[0], map_parts(args[1], index), *args[2:]]
    return args


def calculated(state: State, kind: str, args: Sequence[Abstract]) -> Abstract | None:
    """NumPy's own answer, if this is a calculation with one of its scalars."""
    looked_at = parts(args) if kind in _SUMMARIES else args if kind in _ARITHMETIC else ()
    if not any(map(is_numpy_scalar, looked_at)):
        return None
    operands = tuple(map(_as_known, args))
    return state.recorder.adopt(state.caller.calculate(kind, operands))


def _as_known(value: Abstract) -> Abstract:
    if type(value) in (list, tuple):
        return type(value)(map(_as_known, value))
    if isinstance(value, Sym):
        return _FIXED_BY[kind_of(value)](value)
    is_plain = value is None or type(value) in (bool, int, float, complex, str)
    require(is_plain or is_numpy_scalar(value), "it combines a NumPy scalar with an object")
    return value


def _is_sequence(value: Abstract) -> bool:
    is_callers = isinstance(value, HostObject) and isinstance(value.value, list)
    return is_callers or isinstance(value, (list, tuple))


def _is_exact_test(node: Node, args: Sequence[Abstract]) -> bool:
    """Whether it is a comparison that Python makes as NumPy does, and only its truth is used."""
    if node.kind not in scalars.COMPARISONS or not node.outputs:
        return False
    kinds = {_exact_kind(arg) for arg in args}
    is_only_tested = all(user.kind in _TRUTH_TESTS for user, _ in node.output.uses)
    return is_only_tested and kinds in ({"int"}, {"float"})


def _exact_kind(value: Abstract) -> str:
    if not is_numpy_scalar(value):
        return kind_of(value)
    if isinstance(value.value, np.integer):
        return "int"
    return "float" if isinstance(value.value, np.float64) else ""

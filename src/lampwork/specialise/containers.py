"""Builtins: folded on what is known, symbolic on run-time numbers, native on run-time lists."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from lampwork.errors import NotNative
from lampwork.ir import types
from lampwork.ir.expr import BOOL
from lampwork.ir.graph import Node
from lampwork.ir.kinds import ARCHIVE_CHECKS, PYTHON, Kind
from lampwork.ops.builtins.equality import (
    CODES,
    COMPARING,
    KEYED,
    TESTS_EQUALITY,
    is_mistaken_key,
    told_apart,
)
from lampwork.ops.builtins.objects import Bound
from lampwork.ops.builtins.scalars import AUGMENTED
from lampwork.ops.builtins.table import Builtin, find_builtin
from lampwork.ops.quantized_values import Quantized
from lampwork.ops.symbolic.emission import Failure, Text, require
from lampwork.ops.symbolic.host_objects import (
    HostObject,
    Local,
    NeedsTorch,
    NeverNative,
    is_changing,
)
from lampwork.ops.symbolic.lists import NativeList
from lampwork.ops.symbolic.scalars import Sym, check_no_overflow, is_scalar, negate, scalar_dtype
from lampwork.ops.symbolic.table import kind_of
from lampwork.ops.symbolic.tensor import Tensor
from lampwork.ops.symbolic.values import Abstract, leaves, parts
from lampwork.ops.toolkit.arguments import equal_shapes
from lampwork.specialise import lists
from lampwork.specialise.heap import (
    append_unopened,
    assigned_in,
    check_may_edit,
    is_container,
    is_edited,
    opened,
    store_contents,
)
from lampwork.specialise.numbers import SYMBOLIC, are_int_sequences, kept_short, with_wrapping
from lampwork.specialise.numpy_scalars import calculated, for_builtin
from lampwork.specialise.state import State

NOT_BUILTIN: Any = object()

_LOOKUPS = ("aten::__getitem__", Kind.TUPLE_INDEX)
_TYPE_TESTS = (Kind.ISINSTANCE, Kind.HAS_TYPE, Kind.DECLARES)
_TRUTHS = ("aten::Bool", "aten::__not__")
# These only move their arguments about, so an object of the caller's passes through unopened.
_CARRIERS = frozenset(
    {Kind.UNCHECKED_CAST, Kind.DICT_CONSTRUCT, Kind.NAMED_TUPLE, Kind.ATTRIBUTE, Kind.ASSIGN}
)
_STORE_LAST = frozenset({"aten::append", "aten::insert", "aten::_set_item", "aten::setdefault"})
_KEYED = ("aten::get", "aten::pop", "aten::_set_item", "aten::setdefault", "aten::Delete")
_FROM_PAIRS = ("aten::dict", "aten::update", "aten::__ior__")
# These look at their first argument, but not at what it holds.
_SHALLOW = frozenset(
    {
        "len", "list", "tuple", "dict", "keys", "values", "items", "reversed", "slice", "copy",
        "get", "Bool", "__not__", "add", "mul", "unpack_starred", "merge_keywords", "zip",
    }
)  # fmt: skip


class PythonError(Exception):
    """A builtin raised `error` on constants, as it will in the program."""

    def __init__(self, error: Exception) -> None:
        self.error = error


def stand_in(value: Abstract) -> Abstract:
    """A real value of the same type."""
    if isinstance(value, Tensor | Quantized):
        return types.TENSOR
    if isinstance(value, Sym):
        return {"bool": False, "int": 0, "float": 0.0}[kind_of(value)]
    if isinstance(value, (HostObject, Local)):
        return value.value
    if isinstance(value, NativeList):
        return () if value.is_tuple else []
    return "" if isinstance(value, Text) else value


def require_steady_values(values: Sequence[Abstract]) -> None:
    if any(map(is_changing, values)):
        raise NeverNative("it needs a string or a tuple that keeps changing")


def _builtin_for(kind: str, args: Sequence[Abstract]) -> Builtin | None:
    return find_builtin(kind, list(map(_screened, args)), lambda x: isinstance(x, Tensor))


def is_tensor_operator(kind: str, args: Sequence[Abstract]) -> bool:
    return _builtin_for(kind, args) is None


def run_builtin(
    state: State, node: Node, args: list[Abstract], kwargs: Mapping[str, Abstract]
) -> tuple[Abstract, list[Abstract]]:
    """The result, or NOT_BUILTIN for a tensor operator, and the arguments as they were used."""
    kind = node.kind
    if kind in ("aten::__is__", "aten::__isnot__"):
        verdict = _identical(state, *args)
        return verdict if kind == "aten::__is__" else negate(verdict), args
    if kind in _TYPE_TESTS:
        args = [stand_in(args[0]), *args[1:]]
    if kind != Kind.UNCHECKED_CAST:
        require_steady_values([*args, *kwargs.values()])
    if kind in (Kind.ATTRIBUTE, Kind.ASSIGN):
        require(type(args[1]) is str, "a name is made at run time")
    elif kind in ARCHIVE_CHECKS:
        require(not any(isinstance(name, Text) for name in args[1:]), "a name is made at run time")
        _plain(kind, stand_in(args[0]), *args[1:])
        return args[0], args
    elif (answer := _ask_caller(state, kind, args)) is not NOT_BUILTIN:
        return answer, args
    if (builtin := _builtin_for(kind, args)) is None:
        return NOT_BUILTIN, args
    if kind == "aten::format" and _is_run_time_text(args):
        return Text(args[0], tuple(list(x) if isinstance(x, list) else x for x in args[1:])), args
    if builtin.effect:
        raise NeverNative("only Python can do this")
    args = for_builtin(state, node, args)
    edits = bool(args) and is_container(args[0]) and (builtin.mutates or kind in AUGMENTED)
    if edits and kind == "aten::append" and append_unopened(state, args[0], (args[1],)):
        return None, args
    if edits:
        check_may_edit(args[0])
    elif builtin.mutates and not isinstance(args[0], NativeList):
        is_spread = kind not in _STORE_LAST and isinstance(args[-1], (list, tuple))
        lists.check_may_change(state, args[0], args[-1] if is_spread else args[1:])
    if kind == Kind.DICT_CONSTRUCT:
        is_wrapped = any(isinstance(key, (HostObject, Local, Text)) for key in parts(args[::2]))
        require(not is_wrapped, "it makes a dict whose keys are only known at run time")
    if kind in _CARRIERS:
        return _folded(builtin.function, args, kwargs), args
    if kind in ("aten::eq", "aten::ne"):
        are_ordered = all(isinstance(stand_in(arg), OrderedDict) for arg in args)
        require(not are_ordered, "it compares the order of two dicts")
    count = len(args) - (kind in _STORE_LAST)
    args = [[opened(state, column) for column in args[0]], args[1]] if kind == Kind.ZIP else args
    used = [opened(state, arg) if position < count else arg for position, arg in enumerate(args)]
    if not kwargs and (answer := calculated(state, kind, used)) is not None:
        return answer, used
    if kind in TESTS_EQUALITY:
        used = _as_compared(node, used)
    if kind in _LOOKUPS and lists.is_chosen_at_run_time(state, *used):
        return lists.chosen_item(state, *used)
    if (wrapped := with_wrapping(state.recorder, node, used)) is not None:
        return wrapped, used
    if edits and isinstance(used[0], dict):
        _check_keys_differ([*used[0], *parts(used[1:2])])
    result = _apply(state, kind, builtin, used, kwargs)
    if edits:
        store_contents(state, args[0], used[0])
    # A default may be the very list that the caller passed.
    return next((x for x, own in zip(args, used, strict=True) if own is result), result), used


def _as_compared(node: Node, args: list[Abstract]) -> list[Abstract]:
    is_pythons = node.written_as == PYTHON
    if isinstance(args[0], (dict, frozenset)) and node.kind in KEYED:
        is_mistaken = is_pythons and any(_may_be_mistaken(args[0], key) for key in args[1:2])
        require(not is_mistaken, "it looks up a dtype among numbers, or a number among dtypes")
    elif node.kind in COMPARING:
        closures = [x for x in parts(args) if isinstance(x, Bound) and x.how == "closure"]
        # One of ours may be a copy of another, and between regions each would be made anew.
        if len({*map(id, closures)}) > len({*map(type, closures)}):
            raise NeedsTorch("it asks whether two closures are one object")
        return told_apart(args) if is_pythons else args
    return args


def _may_be_mistaken(keys: Collection[Abstract], key: Abstract) -> bool:
    if isinstance(key, Sym):
        return any(isinstance(other, CODES) for other in keys)
    has_symbols = isinstance(key, CODES) and any(isinstance(other, Sym) for other in keys)
    return has_symbols or is_mistaken_key(keys, key)


def _check_keys_differ(keys: Sequence[Abstract]) -> None:
    """Our dtypes, layouts and memory formats equal their numbers, as torch's do not."""
    kinds: dict[int, type] = {}
    numbered = (key for key in keys if isinstance(key, int))
    are_apart = all(kinds.setdefault(key, type(key)) is type(key) for key in numbered)
    require(are_apart, "it changes a dict with keys of different types that may be equal")


def _apply(
    state: State, kind: str, builtin: Builtin, args: list[Abstract], kwargs: Mapping[str, Abstract]
) -> Abstract:
    if args and isinstance(args[0], NativeList):
        return lists.on_native_list(kind, *args)
    named = () if kind == "aten::update" else parts([*kwargs.values()])
    if any(
        isinstance(x, (HostObject, Local, Text)) for x in (*_inspected(kind, builtin, args), *named)
    ):
        raise NotNative("it looks inside an object, or a string that is made at run time")
    if kind in SYMBOLIC and all(map(is_scalar, args)) and leaves(args) and not kwargs:
        result = SYMBOLIC[kind](*args)
    elif kind in ("aten::eq", "aten::ne") and are_int_sequences(*args):
        equal = equal_shapes(*args)
        result = equal if kind == "aten::eq" else negate(equal)
    else:
        result = _folded(builtin.function, args, kwargs)
    # A step of a range lies between its ends, and a number that has a name has been checked.
    if isinstance(result, Sym) and kind != "aten::__derive_index" and state.recorder.is_new(result):
        check_no_overflow(result.expr)
        return kept_short(result)
    return result


def _screened(value: Abstract) -> Abstract:
    is_object = isinstance(value, (HostObject, Local)) and not is_container(value)
    return value.value if is_object else value


def _is_run_time_text(args: Sequence[Abstract]) -> bool:
    """Native code never changes a set, so one of the caller's may be formatted later."""
    sets = [x for x in parts(args) if isinstance(x, HostObject) and type(x.value) is set]
    others = (x for x in parts(args) if not any(x is one for one in sets))
    is_opaque = any(isinstance(x, (Tensor, NativeList, HostObject, Local)) for x in others)
    return isinstance(args[0], str) and bool(leaves(args) or sets) and not is_opaque


def _inspected(kind: str, builtin: Builtin, args: Sequence[Abstract]) -> Sequence[Abstract]:
    """The values on which the answer depends, so that no wrapper may stand for one."""
    if kind == Kind.APPLY:
        return ()
    if kind in _TYPE_TESTS:
        return list(parts(args[1:]))
    if kind in _LOOKUPS or kind in _KEYED:
        return [args[0], *parts(args[1:2])]
    if kind in _FROM_PAIRS and args and isinstance(pairs := args[-1], (list, tuple)):
        keys = [pair[:1] if isinstance(pair, (list, tuple)) else pair for pair in pairs]
        return [args[0], *parts(keys)]
    if builtin.mutates and kind not in ("aten::remove", "aten::sort"):
        return args[:1]
    if kind.partition("::")[2] in _SHALLOW:
        return args[:1]
    is_by_key = kind == "aten::__contains__" and isinstance(args[0], dict)
    return list(parts([list(args[0]), *args[1:]] if is_by_key else args))


def _plain(kind: str, *arguments: Abstract) -> Abstract:
    builtin = find_builtin(kind, arguments, lambda _: False)
    if builtin is None or builtin.effect:
        raise NeverNative("only Python can do this")
    return _folded(builtin.function, arguments, {})


def _folded(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    try:
        return function(*args, **kwargs)
    except (NotNative, Failure):
        raise
    except Exception as error:
        if type(error) in (IndexError, KeyError, ValueError, ZeroDivisionError, OverflowError):
            raise PythonError(error) from None
        # It may be our symbols that it objects to, so let the real values speak.
        raise NotNative("it cannot be done with these types") from None


def _ask_caller(state: State, kind: str, args: Sequence[Abstract]) -> Abstract:
    """The questions about an object of the caller's that need no guard on all that it holds."""
    if not args or not isinstance(outside := args[0], HostObject) or is_edited(state, outside):
        return NOT_BUILTIN
    caller, cls = state.caller, type(outside.value)
    if not issubclass(cls, (list, dict)):
        is_always_true = not hasattr(cls, "__bool__") and not hasattr(cls, "__len__")
        return kind == "aten::Bool" if kind in _TRUTHS and is_always_true else NOT_BUILTIN
    if kind == "aten::len" or kind in _TRUTHS:
        if issubclass(cls, dict) and any(assigned_in(state, outside)):
            return NOT_BUILTIN
        return _plain(kind, range(caller.length(outside)))
    is_by_key = issubclass(cls, dict) and kind in ("aten::__contains__", "aten::__getitem__")
    if not is_by_key or type(key := args[1]) not in (str, int):
        return NOT_BUILTIN
    for _, assigned in assigned_in(state, outside, [key]):
        return kind == "aten::__contains__" or assigned
    holds = caller.holds(outside, key)
    if kind == "aten::__contains__":
        return holds
    require(holds, "the key is missing")
    return state.recorder.adopt(caller.item(outside, key), str(key))


def _identical(state: State, a: Abstract, b: Abstract) -> Abstract:
    if a is b:
        return True
    # The caller's tuples and strings are shown by value, and not as the objects that they are.
    kind, other = type(stand_in(a)), type(stand_in(b))
    by_value = kind is other and issubclass(kind, (tuple, str))
    if by_value:  # Between regions, each would be made anew.
        raise NeedsTorch("it asks whether two tuples or strings are one object")
    if id(a) in state.remade and id(b) in state.remade:
        gap = a.offset - b.offset
        if not isinstance(gap, int) or gap == 0:  # Between regions, each would be a new object.
            raise NeedsTorch("it asks whether two pieces of a tensor are the same one")
    if type(a) is type(b) and isinstance(a, (Tensor, HostObject)):
        return state.caller.identical(a, b)
    if is_scalar(a) and is_scalar(b) and scalar_dtype(a) is scalar_dtype(b):
        require(scalar_dtype(a) is BOOL, "it asks whether two numbers are one object")
        return a == b
    return False

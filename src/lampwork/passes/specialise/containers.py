"""Builtins: folded on what is known, symbolic on run-time numbers, native on run-time lists."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

from lampwork.errors import NotNative
from lampwork.ir import types
from lampwork.ir.expr import BOOL
from lampwork.ir.graph import Node
from lampwork.ops.builtins import find_builtin
from lampwork.ops.lists import NativeList
from lampwork.ops.scalars import Sym, choose, greatest, is_scalar, least, negate, scalar_dtype
from lampwork.ops.table import kind_of
from lampwork.ops.tensor import Tensor
from lampwork.ops.trace import Failure, NeedsConstant, Text, check, is_guardable, require
from lampwork.passes.specialise.numbers import SYMBOLIC, check_no_overflow
from lampwork.passes.specialise.state import Restart, State
from lampwork.passes.specialise.values import Local, Outside, leaves, parts

NOT_BUILTIN: Any = object()

# A loop of at most this many steps is unrolled if that keeps a list out of the compiled code.
_UNROLLED_FOR_A_LIST = 16
_MOST_ITEMS_TO_CHOOSE_FROM = 256
_LOOKUPS = ("aten::__getitem__", "prim::TupleIndex")
# These only move their arguments about, so an object of the caller's passes through unopened.
_CARRIERS = frozenset(
    {"prim::unchecked_cast", "prim::DictConstruct", "py::record", "py::attribute", "py::assign"}
)
_STORE_LAST = frozenset({"aten::append", "aten::insert", "aten::_set_item", "aten::setdefault"})


class PythonError(Exception):
    """A builtin raised on constants, as it will in the program."""


def stand_in(value: Any) -> Any:
    """A real value of the same type."""
    if isinstance(value, Tensor):
        return types.TENSOR
    if isinstance(value, Sym):
        return {"bool": False, "int": 0, "float": 0.0}[kind_of(value)]
    if isinstance(value, (Outside, Local)):
        return value.value
    return [] if isinstance(value, NativeList) else "" if isinstance(value, Text) else value


def opened(state: State, value: Any, deep: bool = False) -> Any:
    """A list or dict of the caller's as one of our own, which must not be changed."""
    if isinstance(value, Outside) and isinstance(value.value, (list, dict)):
        value = state.recorder.adopt(state.caller.contents(value))
    if (
        deep
        and isinstance(value, (list, tuple))
        and any(isinstance(p, Outside) for p in parts(value))
    ):
        return (
            type(value)(opened(state, item, deep) for item in value)
            if type(value) in (list, tuple)
            else value
        )
    return value


def native_list(state: State, items: Sequence[Any]) -> NativeList:
    result = NativeList()
    state.lists.append(result)
    for position, item in enumerate(items):
        result.write("insert", position, item)
    state.recorder.add_result(state.recorder.add("prim::ListConstruct", items, native=1), result)
    return result


def run_builtin(
    state: State, node: Node, args: list[Any], kwargs: Mapping[str, Any]
) -> tuple[Any, list[Any]]:
    """The result, or NOT_BUILTIN for a tensor operator, and the arguments as they were used."""
    kind = node.kind
    if kind in ("aten::__is__", "aten::__isnot__"):
        verdict = _identical(state, *args)
        return verdict if kind == "aten::__is__" else negate(verdict), args
    if kind in ("prim::isinstance", "py::has_type"):
        args = [stand_in(args[0]), *args[1:]]
    elif kind == "py::archive_object" and isinstance(args[0], (Outside, Local)):
        _plain(kind, [args[0].value], {})
        return args[0], args
    elif args and isinstance(args[0], Outside):
        if (answer := _ask_caller(state, kind, *args)) is not NOT_BUILTIN:
            return answer, args
    builtin = find_builtin(kind, [_screened(arg) for arg in args], lambda x: isinstance(x, Tensor))
    if builtin is None:
        return NOT_BUILTIN, args
    if (
        kind == "aten::format"
        and leaves(args)
        and not any(isinstance(x, (Tensor, NativeList, Outside, Local)) for x in parts(args))
    ):
        return Text(args[0], tuple(list(x) if isinstance(x, list) else x for x in args[1:])), args
    require(not builtin.effect, "only Python can do this")
    require(not any(isinstance(arg, Text) for arg in args), "it needs a string made at run time")
    if builtin.mutates and not isinstance(args[0], NativeList):
        _check_may_change(state, args[0])
    if kind not in _CARRIERS:
        count = len(args) - (kind in _STORE_LAST)
        args = [opened(state, arg) if n < count else arg for n, arg in enumerate(args)]
        require(
            builtin.mutates or kind in _LOOKUPS or not _compares_objects(kind, args),
            "it looks inside an object",
        )
    if args and isinstance(args[0], NativeList) and kind not in _CARRIERS:
        return _on_native_list(kind, *args), args
    if kind in _LOOKUPS and isinstance(args[1], Sym) and isinstance(args[0], (list, tuple)):
        return _run_time_item(state, *args)
    if kind in SYMBOLIC and all(map(is_scalar, args)) and leaves(args) and not kwargs:
        result = SYMBOLIC[kind](*args)
    else:
        result = _guarded(builtin.function, args, kwargs)
    if (
        isinstance(result, Sym)
        and kind != "aten::__derive_index"
        and state.recorder.find(result) is None
    ):
        check_no_overflow(result.expr)
    return result, args


def _screened(value: Any) -> Any:
    return (
        value.value
        if isinstance(value, (Outside, Local)) and not isinstance(value.value, (list, dict))
        else value
    )


def _compares_objects(kind: str, args: Sequence[Any]) -> bool:
    """Whether the answer could depend on a wrapper, and not on the object that it stands for."""
    shallow = (
        "len",
        "list",
        "tuple",
        "dict",
        "keys",
        "values",
        "items",
        "reversed",
        "slice",
        "copy",
        "get",
    )
    shallow += ("Bool", "__not__", "add", "mul", "unpack_starred", "merge_keywords", "apply")
    if kind.partition("::")[2] in shallow:
        return any(isinstance(arg, (Outside, Local)) for arg in args[:1]) and kind != "py::apply"
    inspected = args[1:] if kind == "aten::__contains__" and isinstance(args[0], dict) else args
    return any(isinstance(part, (Outside, Local)) for part in parts(inspected))


def _plain(kind: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    builtin = find_builtin(kind, args, lambda _: False)
    require(builtin is not None and not builtin.effect, "only Python can do this")
    assert builtin is not None
    return _guarded(builtin.function, args, kwargs)


def _guarded(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    try:
        return function(*args, **kwargs)
    except (NotNative, Failure):
        raise
    except (LookupError, ArithmeticError, ValueError) as error:
        raise PythonError from error
    except Exception as error:
        # It may be our symbols that it objects to, so let the real values speak.
        raise NotNative("it cannot be done with these types") from error


def _ask_caller(state: State, kind: str, container: Outside, *args: Any) -> Any:
    """The questions that need no guard on the rest of a container."""
    caller, is_mapping = state.caller, isinstance(container.value, dict)
    if not is_mapping and not isinstance(container.value, list):
        return _plain(kind, [container.value], {}) if kind == "aten::Bool" else NOT_BUILTIN
    if kind in ("aten::len", "aten::Bool", "aten::__not__"):
        return _plain(kind, [range(caller.length(container))], {})
    if (
        is_mapping
        and kind in ("aten::__contains__", "aten::__getitem__")
        and type(args[0]) in (str, int)
    ):
        require(
            all(name != args[0] for _, name in state.attributes),
            "it reads an attribute that is being assigned",
        )
        holds = caller.holds(container, args[0])
        if kind == "aten::__contains__":
            return holds
        require(holds, "the key is missing")
        return state.recorder.adopt(caller.item(container, args[0]), str(args[0]))
    return NOT_BUILTIN


def _identical(state: State, a: Any, b: Any) -> Any:
    if a is b:
        return True
    if (
        isinstance(a, Tensor)
        and isinstance(b, Tensor)
        or isinstance(a, Outside)
        and isinstance(b, Outside)
    ):
        return state.caller.identical(a, b)
    if is_scalar(a) and is_scalar(b) and scalar_dtype(a) is scalar_dtype(b):
        require(scalar_dtype(a) is BOOL, "it asks whether two numbers are one object")
        return a == b
    return False


def _check_may_change(state: State, container: Any) -> None:
    require(not isinstance(container, Outside), "it changes a list or dict that outlives the call")
    if state.may_change(container):
        return
    maker = state.maker_of(container)
    short = state.fewest_trips <= (_UNROLLED_FOR_A_LIST if state.choices.lists else 1024)
    if (
        short
        or maker is None
        or not isinstance(container, list)
        or maker in state.choices.native_lists
    ):
        raise NeedsConstant(
            "it changes a list or dict in a branch or loop that is decided at run time"
        )
    state.choices.made_any = True
    state.choices.native_lists.add(maker)
    raise Restart


def _run_time_item(state: State, items: Sequence[Any], index: Sym) -> tuple[Any, list[Any]]:
    require(kind_of(index) != "float", "a float is used as an index")
    uniform = len({kind_of(item) for item in items}) == 1 and (
        is_scalar(items[0]) or isinstance(items[0], Tensor)
    )
    short = state.fewest_trips <= (_UNROLLED_FOR_A_LIST if state.choices.lists else 1024)
    if not uniform or short or len(items) > _MOST_ITEMS_TO_CHOOSE_FROM or is_guardable(index.expr):
        return _guarded(operator.getitem, [items, index], {}), [items, index]
    state.choices.made_any = True
    if isinstance(items[0], Tensor):
        choices = native_list(state, items)
        return choices.read(choices.position(index)), [choices, index]
    count = len(items)
    check(
        (-count <= index) & (index < count),
        IndexError,
        "index {} is out of range for a list of {}",
        index,
        count,
    )
    position = index % count
    item = reduce(
        lambda rest, n: choose(position == n, items[n], rest), range(count - 1), items[-1]
    )
    return item, [items, index]


def _on_native_list(kind: str, items: NativeList, *args: Any) -> Any:
    match kind.partition("::")[2], args:
        case "len", ():
            return items.length()
        case "Bool", ():
            return items.length() > 0
        case "__not__", ():
            return items.length() == 0
        case "__getitem__", (index,) if kind_of(index) == "int":
            return items.read(items.position(index))
        case "append", (value,):
            return items.write("insert", items.length(), value)
        case (("extend" | "add_"), (list() | tuple() as values,)):
            for value in values:
                items.write("insert", items.length(), value)
            return items if kind == "aten::add_" else None
        case "insert", (index, value) if kind_of(index) == "int":
            length = items.length()
            return items.write(
                "insert",
                least(greatest(choose(index < 0, index + length, index), 0), length),
                value,
            )
        case "_set_item", (index, value) if kind_of(index) == "int":
            items.write("set", items.position(index), value)
            return items
        case (("pop" | "Delete"), _) if all(kind_of(index) == "int" for index in args):
            position = items.position(args[0] if args else -1)
            value = items.read(position)
            items.delete(position)
            return value if kind == "aten::pop" else None
    raise NotNative("it has no native form for a list that is built at run time")

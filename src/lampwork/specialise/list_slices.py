"""Slices and copies of native lists, each as a loop that fills another."""

from __future__ import annotations

from collections.abc import Sequence

from lampwork.ir.kinds import Kind
from lampwork.ops.symbolic.emission import decided, require
from lampwork.ops.symbolic.lists import NativeList
from lampwork.ops.symbolic.scalars import Size
from lampwork.ops.symbolic.table import kind_of
from lampwork.ops.symbolic.values import Abstract
from lampwork.specialise.pieces import Run, own_graph
from lampwork.specialise.state import State
from lampwork.specialise.walks import Apply

_COPY = """
graph(%items : Any, %first : int, %step : int, %count : int):
  %true : bool = prim::Constant[value=1]()
  %copy : Any[] = prim::ListConstruct[native=1]()
   = prim::Loop(%count, %true)
    block0(%i : int):
      %distance : int = aten::mul(%i, %step)
      %position : int = aten::add(%first, %distance)
      %item : Any = aten::__getitem__(%items, %position)
      %same : Any[] = aten::append(%copy, %item)
      -> (%true)
  return (%copy)
"""
_WHOLE = slice(None)


def slice_of_list(
    state: State, kind: str, args: Sequence[Abstract], run: Run, apply: Apply
) -> NativeList | None:
    """The result of a node that makes one; None for any other."""
    if not args or not isinstance(items := args[0], NativeList):
        return None
    match kind, args[1:]:
        case (("aten::__getitem__" | Kind.TUPLE_INDEX), [slice() as part]):
            is_tuple = items.is_tuple
        case "aten::slice", [start, stop, step]:
            part, is_tuple = slice(start, stop, step), items.is_tuple
        case Kind.REVERSED, []:
            part, is_tuple = slice(None, None, -1), items.is_tuple
        case (("aten::list" | "aten::copy" | Kind.TUPLE), []):
            part, is_tuple = _WHOLE, kind == Kind.TUPLE
        case _:
            return None
    first, step, count = _indices(part, apply("aten::len", items), apply)
    copy: NativeList = run(own_graph(_COPY), [items, first, step, count])[0]
    if is_tuple:
        copy.is_tuple, copy.fixed_length = True, count
        if pieces := state.pieces.get(items):
            first = apply("aten::add", pieces.first, apply("aten::mul", first, pieces.step))
            state.pieces[copy] = pieces._replace(first=first, step=step * pieces.step)
    return copy


def _indices(part: slice, length: Size, apply: Apply) -> tuple[Size, int, Size]:
    """The first position, the step and the count. Each number is made by a node of the graph."""
    step = 1 if part.step is None else part.step
    require(type(step) is int and step != 0, "its step is not a constant other than zero")
    low, high = (0, length) if step > 0 else (-1, apply("aten::sub", length, 1))

    def clamped(bound: Abstract, default: Size) -> Abstract:
        if bound is None:
            return default
        is_from_end = decided(bound < 0) if kind_of(bound) == "int" else None
        require(is_from_end is not None, "a bound of the slice may count from either end")
        if is_from_end:
            return apply(Kind.MAX, apply("aten::add", length, bound), low)
        return apply(Kind.MIN, bound, high)

    ends = (low, high) if step > 0 else (high, low)
    first, stop = clamped(part.start, ends[0]), clamped(part.stop, ends[1])
    span = apply("aten::sub", *((stop, first) if step > 0 else (first, stop)))
    count = apply("aten::floordiv", apply("aten::add", span, abs(step) - 1), abs(step))
    return first, step, apply(Kind.MAX, count, 0)

"""When a list becomes a native one, and the builtins on those that have."""

from __future__ import annotations

from collections.abc import Sequence

from lampwork.errors import NotNative
from lampwork.ir.hints import is_guardable
from lampwork.ir.kinds import Kind
from lampwork.ir.loops.program import ListAction
from lampwork.ops.symbolic.emission import NeedsConstant
from lampwork.ops.symbolic.lists import NativeList, checked_position
from lampwork.ops.symbolic.scalars import Sym, choose, greatest, is_scalar, least
from lampwork.ops.symbolic.table import kind_of
from lampwork.ops.symbolic.tensor import Tensor
from lampwork.ops.symbolic.values import Abstract
from lampwork.ops.toolkit.spaced_views import are_evenly_spaced, view_at
from lampwork.specialise.state import Restart, State

_MOST_ITEMS_TO_CHOOSE_FROM = 256


def native_list(state: State, items: Sequence[Abstract]) -> NativeList:
    result = NativeList()
    for position, item in enumerate(items):
        result.write(ListAction.INSERT, position, item)
    state.recorder.add_result(state.recorder.add(Kind.LIST_CONSTRUCT, items, native=1), result)
    return result


def check_may_change(state: State, container: Abstract, operands: Sequence[Abstract]) -> None:
    """A list that run-time control flow changes must have been native from the start. One that
    holds what a native list cannot goes to the heap, where each side of a branch has its own."""
    if state.is_on_this_path(container):
        return state.check_unpublished(container)
    items = [*container, *operands] if isinstance(container, list) else []
    holds_others = not all(isinstance(x, Tensor) or is_scalar(x) for x in items)
    if isinstance(container, dict) or (holds_others and not state.is_in_kept_loop):
        state.move_to_heap(container)
    maker = state.maker_of(container) if isinstance(container, list) else None
    if maker is None or maker in state.choices.native_lists or state.prefers_unrolling:
        raise NeedsConstant("it changes a list or dict in a branch or loop decided at run time")
    state.choices.made_any = True
    state.choices.native_lists.add(maker)
    raise Restart


def is_chosen_at_run_time(state: State, items: Abstract, index: Abstract) -> bool:
    """Whether `items[index]` should leave the index open, instead of asking for its value."""
    if not isinstance(items, (list, tuple)) or not isinstance(index, Sym):
        return False
    is_few = len(items) <= _MOST_ITEMS_TO_CHOOSE_FROM
    is_uniform = len(set(map(kind_of, items))) == 1 and (is_few or are_evenly_spaced(items))
    can_hold = is_uniform and (is_scalar(items[0]) or isinstance(items[0], Tensor))
    can_settle = state.prefers_unrolling or is_guardable(index.expr)
    return can_hold and kind_of(index) == "int" and not can_settle


def chosen_item(
    state: State, items: Sequence[Abstract], index: Sym
) -> tuple[Abstract, list[Abstract]]:
    """The item, and the arguments to record for it."""
    state.choices.made_any = True
    if are_evenly_spaced(items):
        return view_at(items, checked_position(index, len(items))), [items, index]
    if isinstance(items[0], Tensor):
        choices = native_list(state, items)
        return choices.read(choices.position(index)), [choices, index]
    position, item = checked_position(index, len(items)), items[-1]
    for place, other in enumerate(items[:-1]):
        item = choose(position == place, other, item)
    return item, [items, index]


def on_native_list(kind: str, items: NativeList, *args: Abstract) -> Abstract:
    match kind.partition("::")[2], args:
        case "len", ():
            return items.length()
        case "Bool", ():
            return items.length() > 0
        case "__not__", ():
            return items.length() == 0
        case (("__getitem__" | "TupleIndex"), (index,)) if kind_of(index) == "int":
            return items.read(items.position(index))
        case "append", (value,):
            return items.write(ListAction.INSERT, items.length(), value)
        case (("extend" | "add_"), (list() | tuple() as values,)):
            for value in values:
                items.write(ListAction.INSERT, items.length(), value)
            return items if kind == "aten::add_" else None
        case "insert", (index, value) if kind_of(index) == "int":
            length = items.length()
            position = least(greatest(choose(index < 0, index + length, index), 0), length)
            return items.write(ListAction.INSERT, position, value)
        case "_set_item", (index, value) if kind_of(index) == "int":
            items.write(ListAction.SET, items.position(index), value)
            return items
        case (("pop" | "Delete"), _) if all(kind_of(index) == "int" for index in args):
            position = items.position(args[0] if args else -1)
            value = items.read(position)
            items.delete(position)
            return value if kind == "aten::pop" else None
    raise NotNative("it has no native form for a list that is built at run time")

"""Lists and tuples of the caller's that are too long, or vary too much in length, to guard whole.

One of numbers is passed to native code as an array. From one of tensors, native code fetches each
item when it needs it, by a call to the host.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from lampwork.ir.graph import Node
from lampwork.ir.kinds import Kind
from lampwork.ops.symbolic.host_objects import HostObject, NeverNative
from lampwork.ops.symbolic.scalars import Sym
from lampwork.ops.symbolic.table import kind_of
from lampwork.ops.symbolic.values import Abstract
from lampwork.specialise.heap import is_edited
from lampwork.specialise.state import State

LOOKUPS = ("aten::__getitem__", Kind.TUPLE_INDEX)
# A longer list of numbers is an array wherever a run-time index picks from it.
_MOST_NUMBERS_GUARDED = 64


class FetchItem(NeverNative):
    """Only the host can say which tensor this is."""


def is_sequence_of_callers(state: State, value: Abstract) -> bool:
    is_plain = isinstance(value, HostObject) and type(value.value) in (list, tuple)
    return is_plain and not is_edited(state, value)


def on_long_sequence(
    state: State, node: Node, args: Sequence[Abstract], apply: Callable[..., Abstract]
) -> Abstract | None:
    """The length or an item of such a sequence. None for any other node or operand."""
    is_lookup = node.kind in LOOKUPS and len(args) == 2 and kind_of(args[1]) == "int"
    is_length = node.kind in ("aten::len", "aten::Bool", "aten::__not__")
    if not (is_lookup or is_length) or not is_sequence_of_callers(state, items := args[0]):
        return None
    caller, recorder = state.caller, state.recorder
    varies = caller.length_varies(items)
    is_picked = is_lookup and isinstance(args[1], Sym)
    if not varies and not (is_picked and caller.length(items) > _MOST_NUMBERS_GUARDED):
        return None
    if node.kind in ("aten::Bool", "aten::__not__"):  # A short one has code of its own.
        return node.kind == "aten::Bool"
    if (array := recorder.adopt(caller.as_array(items))) is None:
        if varies and is_lookup:
            raise FetchItem("the length of a list or tuple keeps changing")
        return recorder.adopt(caller.varying_length(items)) if varies else None
    if is_length:
        return apply("aten::size", array, 0)
    return apply("aten::item", apply("aten::select", array, 0, args[1]))

"""`split` and `unbind` into a number of pieces that varies, as a loop that fills a native list.

Reading a piece makes its view afresh, so the list is dead unless it is used whole. That keeps the
piece's strides known, and lets it be differentiated.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cache

from lampwork.ir.expr import as_expr
from lampwork.ir.graph import Graph
from lampwork.ir.hints import is_guardable
from lampwork.ir.kinds import Kind
from lampwork.ir.parser import parse_ir
from lampwork.ops.symbolic import table
from lampwork.ops.symbolic.lists import NativeList
from lampwork.ops.symbolic.scalars import Sym
from lampwork.ops.symbolic.tensor import Tensor
from lampwork.ops.symbolic.values import Abstract
from lampwork.specialise.state import Pieces, State

_ALL = """
graph(%x : Tensor, %dim : int, %length : int):
  %true : bool = prim::Constant[value=1]()
  %zero : int = prim::Constant[value=0]()
  %one : int = prim::Constant[value=1]()
  %size : int = aten::size(%x, %dim)
  {count}
  %pieces : Tensor[] = prim::ListConstruct[native=1]()
   = prim::Loop(%count, %true)
    block0(%place : int):
      {piece}
      %same : Tensor[] = aten::append(%pieces, %piece)
      -> (%true)
  return (%pieces, %count)
"""
_ONE = """
graph(%x : Tensor, %dim : int, %length : int, %first : int, %step : int, %count : int, %at : int):
  %zero : int = prim::Constant[value=0]()
  %one : int = prim::Constant[value=1]()
  %is_from_end : bool = aten::lt(%at, %zero)
  %i : int = prim::If(%is_from_end)
    block0():
      %wrapped : int = aten::add(%at, %count)
      -> (%wrapped)
    block1():
      -> (%at)
  %is_before : bool = aten::lt(%i, %zero)
  %is_after : bool = aten::ge(%i, %count)
  %is_outside : bool = aten::__or__(%is_before, %is_after)
   = prim::If(%is_outside)
    block0():
      %message : str = prim::Constant[value="tuple index out of range"]()
      %error : str = prim::Constant[value="builtins.IndexError"]()
       = prim::RaiseException(%message, %error)
      -> ()
    block1():
      -> ()
  %distance : int = aten::mul(%i, %step)
  %place : int = aten::add(%first, %distance)
  {piece}
  return (%piece)
"""
_STEPS = {
    "aten::unbind": {
        "count": "%count : int = aten::mul(%size, %one)",
        "piece": "%piece : Tensor = aten::select(%x, %dim, %place)",
    },
    "aten::split": {
        "count": """%last : int = aten::sub(%size, %one)
  %whole : int = aten::floordiv(%last, %length)
  %others : int = prim::max(%whole, %zero)
  %count : int = aten::add(%others, %one)""",
        "piece": """%start : int = aten::mul(%place, %length)
      %end : int = aten::add(%start, %length)
      %piece : Tensor = aten::slice(%x, %dim, %start, %end, %one)""",
    },
}
Run = Callable[[Graph, Sequence[Abstract]], list[Abstract]]


def run_on_pieces(
    state: State, kind: str, args: Sequence[Abstract], kwargs: Mapping[str, Abstract], run: Run
) -> NativeList | Tensor | None:
    """The result of a node that makes such pieces or reads one; None for any other."""
    if kind in ("aten::__getitem__", Kind.TUPLE_INDEX):
        return _piece(state, run, *args[:2])
    if (operands := _operands(state, kind, args, kwargs)) is None:
        return None
    state.choices.made_pieces = True
    made = run(own_graph(_ALL.format(**_STEPS[kind])), operands)
    items: NativeList = made[0]
    items.is_tuple, items.fixed_length = True, made[1]
    state.pieces[items] = Pieces(own_graph(_ONE.format(**_STEPS[kind])), operands, state.grad_mode)
    return items


def _piece(state: State, run: Run, items: Abstract, index: Abstract) -> Tensor | None:
    pieces = state.pieces.get(items) if isinstance(items, NativeList) else None
    if not pieces or pieces.grad_mode != state.grad_mode or table.kind_of(index) != "int":
        return None
    piece = state.piece_at.get(key := (items, as_expr(index)))
    if piece is None or state.recorder.find(piece) is None:
        where = pieces.first, pieces.step, items.length(), index
        piece = state.piece_at[key] = run(pieces.graph, [*pieces.operands, *where])[0]
        state.remade[id(piece)] = piece
    return piece


def _operands(
    state: State, kind: str, args: Sequence[Abstract], kwargs: Mapping[str, Abstract]
) -> list[Abstract] | None:
    """The tensor, the dim and the length, if a guard on the number of pieces will not do."""
    is_wanted = state.choices.pieces and kind in _STEPS and args and isinstance(args[0], Tensor)
    if not is_wanted or not all(type(x) is int for x in (*args[1:], *kwargs.values())):
        return None
    x, *lengths, dim = table.resolve(kind, args, kwargs)[1]
    length = lengths[0] if lengths else 1
    if type(length) is not int or length < 1 or not -x.rank <= dim < x.rank:
        return None
    size, choices = x.shape[dim], state.choices
    is_steady = not isinstance(size, Sym) or (is_guardable(as_expr(size)) and not choices.branches)
    if is_steady and choices.guards_pieces:
        choices.guarded_pieces = True
        return None
    return [x, dim, length]


@cache
def own_graph(text: str) -> Graph:
    graph = parse_ir(text)
    graph.believes_inputs = False
    for node in graph.walk():
        node.source = None  # So that it is the caller's.
    return graph

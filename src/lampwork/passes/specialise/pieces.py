"""`split` and `unbind` into a number of pieces that varies, as a loop that fills a native list."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from lampwork.ir.expr import as_expr
from lampwork.ir.graph import Graph
from lampwork.ir.parser import parse_ir
from lampwork.ops import table
from lampwork.ops.scalars import Sym
from lampwork.ops.tensor import Tensor
from lampwork.ops.trace import is_guardable
from lampwork.passes.specialise.state import State

_LOOP = """
graph(%x : Tensor, %dim : int, %length : int):
  %true : bool = prim::Constant[value=1]()
  %one : int = prim::Constant[value=1]()
  %size : int = aten::size(%x, %dim)
  {count}
  %pieces : Tensor[] = prim::ListConstruct[native=1]()
   = prim::Loop(%count, %true)
    block0(%i : int):
      {piece}
      %same : Tensor[] = aten::append(%pieces, %piece)
      -> (%true)
  return (%pieces)
"""
_STEPS = {
    "aten::unbind": {
        "count": "%count : int = aten::mul(%size, %one)",
        "piece": "%piece : Tensor = aten::select(%x, %dim, %i)",
    },
    "aten::split": {
        "count": """%last : int = aten::sub(%size, %one)
  %whole : int = aten::floordiv(%last, %length)
  %zero : int = prim::Constant[value=0]()
  %others : int = prim::max(%whole, %zero)
  %count : int = aten::add(%others, %one)""",
        "piece": """%start : int = aten::mul(%i, %length)
      %end : int = aten::add(%start, %length)
      %piece : Tensor = aten::slice(%x, %dim, %start, %end, %one)""",
    },
}


def piece_loop(
    state: State, kind: str, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Graph, list[Any]] | None:
    """A graph that makes the pieces and its arguments, if a guard on their number will not do."""
    is_wanted = state.choices.pieces and kind in _STEPS and args and isinstance(args[0], Tensor)
    if not is_wanted or not all(type(x) is int for x in (*args[1:], *kwargs.values())):
        return None
    x, *lengths, dim = table.resolve(kind, args, kwargs)[1]
    length = lengths[0] if lengths else 1
    if type(length) is not int or length < 1 or not -x.rank <= dim < x.rank:
        return None
    size = x.shape[dim]
    if not isinstance(size, Sym) or (is_guardable(as_expr(size)) and not state.choices.branches):
        return None
    state.choices.made_pieces = True
    return _graph(kind), [x, dim, length]


@cache
def _graph(kind: str) -> Graph:
    graph = parse_ir(_LOOP.format(**_STEPS[kind]))
    graph.believes_inputs = False
    for node in graph.walk():
        node.source = None  # So that it is the caller's.
    return graph

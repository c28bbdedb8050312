"""Makes an interpreted graph take turns at the objects that it updates, as native code does.

An update is a store of something computed from what it replaces, as in `self.calls += 1`. Eager
runs that in one go, and the interpreter in several steps, between which other threads run.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from threading import get_ident
from typing import NamedTuple

from lampwork.hosts.torch.values import is_tensor
from lampwork.ir.graph import Graph, Node, Value
from lampwork.ir.kinds import Kind
from lampwork.runtime import turns
from lampwork.runtime.weights.ownership import reachable

_ITEM_READS = ("aten::__getitem__", "aten::get", Kind.TUPLE_INDEX)
_MADE_HERE = (Kind.LIST_CONSTRUCT, Kind.DICT_CONSTRUCT, Kind.CREATE_OBJECT, Kind.OBJECT)


class _Place(NamedTuple):
    """How to find an updated object before the graph runs."""

    root: Value  # An input or a constant.
    names: tuple[str, ...]  # The attributes that lead on from it.
    is_exact: bool  # Otherwise it is something that these lead to.


def taking_turns(graph: Graph, run: Callable[..., object]) -> Callable[..., object]:
    """`run` takes the graph's inputs."""
    updates = (node for node in graph.walk() if _is_update(node))
    places = {place for node in updates if (place := _place_of(node.inputs[0]))}
    if not places:
        return run

    def run_in_turn(*args: object) -> object:
        turn = [get_ident()]
        try:
            turns.take_late(turn, *(x for place in places for x in _objects(place, graph, args)))
            return run(*args)
        finally:
            turns.end(turn)

    return run_in_turn


def _is_update(store: Node) -> bool:
    if store.kind not in (Kind.SET_ATTR, "aten::_set_item"):
        return False
    name, pending, seen = store.attributes.get("name"), [store.inputs[-1].node], set()
    while pending:
        if (node := pending.pop()) in seen:
            continue
        seen.add(node)
        is_alike = node.kind == Kind.GET_ATTR and node.attributes["name"] == name
        if is_alike or (name is None and node.kind in _ITEM_READS):
            return True
        pending += (x.node for x in node.inputs)
        pending += (x.node for block in node.blocks for x in block.outputs)
    return False


def _place_of(value: Value) -> _Place | None:
    node = value.node
    if node.kind == Kind.CONSTANT or (node.block and node is node.block.graph.head):
        return _Place(value, (), is_exact=True)
    if node.kind in _MADE_HERE or not node.inputs or not (outer := _place_of(node.inputs[0])):
        return None
    if node.kind == Kind.GET_ATTR and outer.is_exact:
        return outer._replace(names=(*outer.names, node.attributes["name"]))
    return outer._replace(is_exact=False)


def _objects(place: _Place, graph: Graph, args: Sequence[object]) -> Iterator[object]:
    """No code of the user's is run, so a property hides what lies behind it."""
    root, is_exact = place.root, place.is_exact
    is_constant = root.node.kind == Kind.CONSTANT
    owner = root.node.attributes.get("value") if is_constant else args[graph.inputs.index(root)]
    for name in place.names:
        own = getattr(owner, "__dict__", {})
        table = next((t for t in (own, own.get("_modules", {})) if name in t), None)
        if table is None:
            is_exact = False
            break
        owner = table[name]
    return (x for x in ([owner] if is_exact else reachable(owner)) if not is_tensor(x))

"""Branches that the object at hand may rule out, such as `if self.backend is not None:`.

TorchScript compiles a module for one instance, and never looks inside such a branch, so existing
code keeps things there that cannot be compiled. A graph serves every instance, so the refusal is
put in the branch, and is raised if the branch is ever taken.
"""

from __future__ import annotations

from lampwork.errors import LateCompileError
from lampwork.ir.graph import Graph, Node, Value
from lampwork.ir.kinds import Kind

_SETTINGS = frozenset(
    {
        Kind.CONSTANT, Kind.GET_ATTR, Kind.ISINSTANCE, Kind.HAS_TYPE, "aten::__is__",
        "aten::__isnot__",
    }
)  # fmt: skip
_ON_SETTINGS = frozenset(
    f"aten::{name}"
    for name in ("Bool", "__not__", "__contains__", "len", "eq", "ne", "lt", "le", "gt", "ge")
)


def is_setting(value: Value) -> bool:
    """Whether it follows from the types of values and from attributes, and not from data."""
    nodes = [value.node]
    for node in nodes:
        if node.kind == Kind.IF or node.kind in _ON_SETTINGS:
            nodes += (operand.node for operand in node.inputs)
        elif not _reads_setting(node):
            return False
    return True


def _reads_setting(node: Node) -> bool:
    if node.kind == Kind.CALL_FUNCTION:
        return bool(node.attributes["graph"].name == "conforms")
    return node.kind in _SETTINGS or node.attributes.get("name") == "__hasattr__"


def holds_refusal(graph: Graph) -> bool:
    """Whether it, or a function that it calls, has such a branch or could not be compiled."""
    graphs = [graph]
    for node in (node for each in graphs for node in each.walk()):
        if is_refusal(node) or (node.kind == Kind.PYTHON_OP and "reason" in node.attributes):
            return True
        if node.kind == Kind.CALL_FUNCTION and node.attributes["graph"] not in graphs:
            graphs.append(node.attributes["graph"])
    return False


def is_refusal(node: Node) -> bool:
    classes = (value.node.attributes.get("value") for value in node.inputs[1:])
    return node.kind == Kind.RAISE and LateCompileError in classes

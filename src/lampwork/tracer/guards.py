"""What a guard tests and says, and the small functions that let it be one line of a graph."""

from __future__ import annotations

from functools import cache

import torch

from lampwork.errors import GuardFailed
from lampwork.frontend.constants import is_immutable
from lampwork.frontend.lowering.builder import Builder
from lampwork.ir.graph import Graph, Node
from lampwork.ir.kinds import Kind
from lampwork.ir.types import ANY, BOOL, STR

HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")

_NAMES = {
    Kind.ISINSTANCE: "expect_instance",
    Kind.HAS_TYPE: "expect_type",
    Kind.HAS_VALUE: "expect",
    "aten::__is__": "expect_object",
}


def test_of(guard: Node) -> str:
    """The builtin that compares a guard's input with what is expected of it."""
    expected = guard.attributes["expected"]
    if guard.attributes["of_type"]:
        return Kind.ISINSTANCE if expected is torch.Tensor else Kind.HAS_TYPE
    is_value = is_immutable(expected) or type(expected).__module__ == "numpy"
    return Kind.HAS_VALUE if is_value else "aten::__is__"


def describe(guard: Node) -> str:
    what, expected = guard.attributes["what"], guard.attributes["expected"]
    if guard.attributes["of_type"]:
        return f"the trace was made where `{what}` had type {expected.__name__}"
    shown = expected if is_immutable(expected) else f"another {type(expected).__name__}"
    return f"the trace was made where `{what}` was {shown}"


@cache
def expect(test: str) -> Graph:
    builder = Builder(graph := Graph(_NAMES[test]))
    operands = graph.add_input(ANY, "value"), graph.add_input(ANY, "expected")
    node = builder.node(Kind.IF, builder.emit(test, *operands, type=BOOL))
    node.add_block()
    with builder.inside(node.add_block()):
        message = graph.add_input(STR, "message")
        builder.node(Kind.RAISE, message, builder.constant(GuardFailed))
    return graph


@cache
def lacks_hooks() -> Graph:
    builder = Builder(graph := Graph("lacks_hooks"))
    module = graph.add_input(ANY, "module")
    counts = [builder.emit("aten::len", builder.get_attribute(module, name)) for name in HOOKS]
    graph.set_outputs([builder.emit("aten::__not__", builder.emit(Kind.MAX, *counts), type=BOOL)])
    return graph

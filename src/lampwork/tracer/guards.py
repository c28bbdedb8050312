"""What a guard tests and says, and the small functions that let it be one line of a graph."""

from __future__ import annotations

from functools import cache

import numpy as np
import torch

from lampwork.errors import GuardFailed
from lampwork.frontend.constants import is_immutable
from lampwork.frontend.lowering.builder import Builder
from lampwork.ir.graph import Graph, Node
from lampwork.ir.kinds import Kind
from lampwork.ir.types import ANY, BOOL, NONE, STR, TENSOR
from lampwork.tracer.preconditions import Preconditions

HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")

OUTDATED = "something that the trace assumed has changed"
AFTER_A_DRAW = ", and random numbers have been drawn"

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
        return Kind.ISINSTANCE if expected in (torch.Tensor, torch.Size) else Kind.HAS_TYPE
    is_value = is_immutable(expected) or isinstance(expected, np.generic | range | frozenset)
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
def take_back(count: int) -> Graph:
    """It takes a tuple in which each tensor that was written is followed by what it held."""
    builder = Builder(graph := Graph("take_back"))
    log = builder.unpack(graph.add_input(ANY, "log"), 2 * count)
    for n in reversed(range(count)):
        builder.emit("aten::copy_", log[2 * n], log[2 * n + 1], type=TENSOR)
    return graph


@cache
def lacks_hooks() -> Graph:
    builder = Builder(graph := Graph("lacks_hooks"))
    module = graph.add_input(ANY, "module")
    counts = [builder.emit("aten::len", builder.get_attribute(module, name)) for name in HOOKS]
    graph.set_outputs([builder.emit("aten::__not__", builder.emit(Kind.MAX, *counts), type=BOOL)])
    return graph


@cache
def has_own_attribute() -> Graph:
    builder = Builder(graph := Graph("has_own_attribute"))
    table = builder.get_attribute(graph.add_input(ANY, "owner"), "__dict__")
    name = graph.add_input(STR, "name")
    graph.set_outputs([builder.emit("aten::__contains__", table, name, type=BOOL)])
    return graph


@cache
def read_attribute(name: str) -> Graph:
    builder = Builder(graph := Graph("read_attribute"))
    graph.set_outputs([builder.get_attribute(graph.add_input(ANY, "owner"), name)])
    return graph


@cache
def count_attributes() -> Graph:
    builder = Builder(graph := Graph("count_attributes"))
    table = builder.get_attribute(graph.add_input(ANY, "owner"), "__dict__")
    graph.set_outputs([builder.emit("aten::len", table)])
    return graph


def guard_preconditions(graph: Graph, preconditions: Preconditions) -> None:
    """Make the graph begin by testing these, in place of any that it tests now."""
    for node in list(graph.nodes()):
        if getattr(node.attributes.get("graph"), "name", "") == "check_preconditions":
            node.remove()
    if preconditions.members:
        builder = Builder(check := Graph("check_preconditions"))
        hold = builder.get_attribute(builder.constant(preconditions), "hold")
        operands = hold, builder.constant(True), builder.constant(OUTDATED)
        builder.emit(Kind.CALL_FUNCTION, *operands, type=NONE, graph=expect(Kind.HAS_VALUE))
        call = Node(Kind.CALL_FUNCTION, [], [NONE], None, graph=check, saved_as=None)
        call.move_before(graph.head.next)

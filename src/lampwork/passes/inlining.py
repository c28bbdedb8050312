"""Replaces calls by the bodies of the functions that they call."""

from __future__ import annotations

from graphlib import CycleError, TopologicalSorter

from lampwork.errors import CompileError
from lampwork.ir.declared_types import believed_inputs
from lampwork.ir.graph import Block, Graph, Node
from lampwork.ir.kinds import Kind
from lampwork.passes.edits import replace_node

# A few functions that each call the next twice would otherwise exhaust memory.
MOST_INLINED_NODES = 1_000_000


def inline(graph: Graph) -> bool:
    """Inline every `prim::CallFunction`, however deep. The graphs called are left as they were.

    A `prim::CallMethod` stays: what it calls depends on the receiver, known only at run time.
    So does a call that has to check its arguments, of a graph that believes its inputs' types.
    """
    pending = _calls(graph)
    if not pending:
        return False
    if _inlined_size(graph) > MOST_INLINED_NODES:
        message = f"inlining would make a graph of more than {MOST_INLINED_NODES:,} nodes"
        raise CompileError(message, pending[0].source)
    while pending:
        pending += _inline_call(pending.pop())
    return True


def _is_call(node: Node) -> bool:
    callee = node.attributes.get("graph")
    if node.kind != Kind.CALL_FUNCTION or not isinstance(callee, Graph):
        return False
    return len(node.outputs) in (0, len(callee.outputs)) and not believed_inputs(callee)


def _calls(block: Block) -> list[Node]:
    return [node for node in block.walk() if _is_call(node)]


def _inlined_size(graph: Graph) -> int:
    callees: dict[Graph, list[Graph]] = {}
    pending = [graph]
    while pending:
        if (caller := pending.pop()) not in callees:
            callees[caller] = [call.attributes["graph"] for call in _calls(caller)]
            pending += callees[caller]
    sizes: dict[Graph, int] = {}
    try:
        for caller in TopologicalSorter(callees).static_order():
            sizes[caller] = len(list(caller.walk())) + sum(map(sizes.__getitem__, callees[caller]))
    except CycleError as error:
        raise CompileError(
            f"`{error.args[1][0].name}` calls itself, so cannot be inlined"
        ) from None
    return sizes[graph]


def _inline_call(call: Node) -> list[Node]:
    """Returns the calls that this brings in."""
    callee: Graph = call.attributes["graph"]
    values = dict(zip(callee.inputs, call.inputs, strict=True))
    copies = [node.copy_before(call, values) for node in callee.nodes()]
    copies += [inner for copy in copies for block in copy.blocks for inner in block.walk()]
    for copy in copies:
        copy.source = copy.source.called_from(call.source) if copy.source else call.source
    replace_node(call, [values[value] for value in callee.outputs[: len(call.outputs)]])
    return [copy for copy in copies if _is_call(copy)]

"""Edits to what a graph takes and returns, for cutting one down or getting it ready to compile."""

from __future__ import annotations

from lampwork.errors import CompileError
from lampwork.ir.graph import Graph, Node, Value
from lampwork.ir.kinds import Kind
from lampwork.ir.types import NamedType, TensorType, tuple_of
from lampwork.passes.analysis import Analysis
from lampwork.passes.analysis.behaviour import CONSTRUCTS, OPERANDS
from lampwork.passes.edits import insert


def remove_unused_self_argument(graph: Graph) -> bool:
    """Remove a method's first input, if the graph has one and never uses it."""
    if not graph.inputs or graph.inputs[0].uses:
        return False
    name, type = graph.inputs[0].name, graph.inputs[0].type
    is_module = isinstance(type, NamedType) and type.name.startswith("__torch__.")
    if not is_module and name.partition(".")[0] != "self":
        return False
    del graph.inputs[0]
    graph.head.touch()
    return True


def remove_graph_output(graph: Graph, index: int) -> bool:
    """Stop returning one output. What computed it is left for `eliminate_dead_code`.

    A function that returns several values has one output, a tuple; `index` then counts its items.
    """
    holder = graph.tail
    if len(graph.outputs) == 1 and _is_made_only_to_return(graph.outputs[0], Kind.TUPLE_CONSTRUCT):
        holder = graph.outputs[0].node
    outputs = list(holder.inputs)
    if not -len(outputs) <= index < len(outputs):
        raise IndexError(f"there is no output {index}: the graph has {len(outputs)}")
    del outputs[index]
    holder.set_inputs(outputs)
    if holder is not graph.tail:
        holder.output.type = tuple_of(*(value.type for value in outputs))
    return True


def _is_made_only_to_return(value: Value, kind: str) -> bool:
    return value.node.kind == kind and len(value.uses) == 1


def replace_list_output_with_tuple(graph: Graph) -> bool:
    """Return a tuple in place of each list, with the items that the list has at the end."""
    mutated = Analysis(graph).mutated
    changed = False
    for position, value in enumerate(graph.outputs):
        made = value.node
        if made.kind == Kind.LIST_CONSTRUCT and value not in mutated:
            type = tuple_of(*(item.type for item in made.inputs))
            result = insert(Kind.TUPLE_CONSTRUCT, made.inputs, type, graph.tail)
        elif isinstance(value.type, NamedType) and value.type.name == "List":
            result = insert(Kind.TUPLE, [value], NamedType("Any"), graph.tail)
        else:
            continue
        result.name, result.node.source = value.name, made.source
        graph.tail.set_input(position, result)
        if not value.uses:
            made.remove()
        changed = True
    return changed


def trim_graph(graph: Graph, iters: int = 1) -> bool:
    """Remove the last operator, `iters` times over. The tensors that it read are returned instead.

    The inputs stay, so the graph takes the same arguments. It stops when no operator is left.
    """
    if iters < 0:
        raise CompileError(f"cannot trim a graph {iters} times")
    changed = False
    for _ in range(iters):
        last = graph.tail.previous
        while last.kind == Kind.CONSTANT:
            last = last.previous
        if last is graph.head:
            break
        _trim(graph, last)
        changed = True
    return changed


def _trim(graph: Graph, node: Node) -> None:
    inner = [user for block in node.blocks for user in (*block.walk(), block.tail)]
    read = [value for user in (node, *inner) for value in user.inputs if value.node.block is graph]
    read += [item for value in read if value.node.kind in CONSTRUCTS for item in value.node.inputs]
    tensors = [value for value in read if isinstance(value.type, TensorType)]
    outputs = [
        value
        for output in graph.outputs
        for value in (tensors if output.node is node else [output])
    ]
    graph.set_outputs(dict.fromkeys(outputs or read[:1] or graph.inputs[:1]))
    node.remove()
    for value in read:
        if value.node.kind in OPERANDS and value.node.block is not None and not value.uses:
            value.node.remove()

"""Checks that a graph is well formed. Types are advisory, so they are not compared."""

from __future__ import annotations

from lampwork.errors import CompileError
from lampwork.ir.graph import Block, Graph, Node, Value
from lampwork.ir.kinds import Kind
from lampwork.ir.printer import print_nodes

# The numbers of inputs and outputs, None for any, and the attribute that each special node needs.
_FORMS: dict[str, tuple[int | None, int | None, str]] = {
    Kind.CONSTANT: (0, 1, "value"),
    Kind.UNINITIALIZED: (0, 1, ""),
    Kind.IF: (1, None, ""),
    Kind.LIST_CONSTRUCT: (None, 1, ""),
    Kind.TUPLE_CONSTRUCT: (None, 1, ""),
    Kind.LIST_UNPACK: (1, None, ""),
    Kind.TUPLE_UNPACK: (1, None, ""),
    Kind.GET_ATTR: (1, 1, "name"),
    Kind.SET_ATTR: (2, None, "name"),
    Kind.CALL_METHOD: (None, None, "name"),
}


class InvalidGraph(CompileError):
    """A graph that breaks a rule of the IR, which is the fault of whatever last edited it."""


def verify(graph: Graph) -> None:
    """Raise `InvalidGraph` unless every value is defined before its uses, every link and use list
    is consistent, and every special node has its proper form."""
    _verify_block(graph, graph, set())


def structural_fault(node: Node) -> str:
    """What is wrong with the node's own form, or "" if nothing is."""
    inputs, outputs, attribute = _FORMS.get(node.kind, (None, None, ""))
    if inputs not in (None, len(node.inputs)):
        return f"{node.kind} takes {inputs} inputs, not {len(node.inputs)}"
    if outputs not in (None, len(node.outputs)):
        return f"{node.kind} has {outputs} output, not {len(node.outputs)}"
    if attribute and attribute not in node.attributes:
        return f"{node.kind} needs the attribute `{attribute}`"
    if len(node.keywords) > len(node.inputs):
        return f"{node.kind} has more keywords than inputs"
    count = len(node.outputs)
    forms = [(len(block.inputs), len(block.outputs)) for block in node.blocks]
    callee = node.attributes.get("graph")
    match node.kind:
        case Kind.PARAM | Kind.RETURN:
            return f"{node.kind} cannot appear inside a block"
        case Kind.IF if forms != [(0, count)] * 2:
            return f"this prim::If needs two blocks, each with no inputs and {count} outputs"
        case Kind.LOOP if len(node.inputs) != count + 2:
            return f"this prim::Loop needs a trip count, a condition and {count} initial values"
        case Kind.LOOP if forms != [(count + 1, count + 1)]:
            return f"this prim::Loop needs one block with {count + 1} inputs and outputs"
        case Kind.CALL_FUNCTION if isinstance(callee, Graph):
            if len(callee.inputs) != len(node.inputs):
                return f"the graph called takes {len(callee.inputs)} inputs, not {len(node.inputs)}"
    if forms and node.kind.startswith("aten::"):
        return f"{node.kind} cannot have blocks"
    return ""


def _verify_block(graph: Graph, block: Block, visible: set[Value]) -> None:
    nodes = (block.head, *block.nodes(), block.tail)
    for previous, node in zip((block.tail, *nodes), nodes, strict=False):
        inner = node is not block.head and node is not block.tail
        fault = _link_fault(graph, block, node, visible) or (inner and structural_fault(node))
        if node.previous is not previous:
            fault = "its links to its neighbours disagree"
        if fault:
            where = print_nodes(graph, [node])[0]
            raise InvalidGraph(f"the graph is invalid at `{where}`: {fault}", node.source)
        for nested in node.blocks:
            _verify_block(graph, nested, visible)
        visible.update(node.outputs)
    for node in nodes:
        visible.difference_update(node.outputs)


def _link_fault(graph: Graph, block: Block, node: Node, visible: set[Value]) -> str:
    if node.block is not block or block.graph is not graph:
        return "it belongs to another block"
    if any(nested.owner is not node for nested in node.blocks):
        return "one of its blocks belongs to another node"
    for position, value in enumerate(node.inputs):
        if value not in visible:
            return f"input {position} is not defined at this point"
        if (node, position) not in value.uses:
            return f"input {position} does not list this use"
    for position, value in enumerate(node.outputs):
        if value.node is not node:
            return f"output {position} belongs to another node"
        for user, index in value.uses:
            if user.block is None or user.inputs[index : index + 1] != [value]:
                return f"output {position} lists a use by a {user.kind} that does not make it"
    return ""

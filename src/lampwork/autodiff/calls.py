"""Replaces a call of `aten::grad` by the code that computes its results."""

from __future__ import annotations

from collections.abc import Callable

from lampwork.autodiff.activity import active_values, followers_in
from lampwork.autodiff.dependence import is_bypassed
from lampwork.autodiff.functional import laid_out_like
from lampwork.autodiff.reverse import Cotangent, Cotangents, Reverse
from lampwork.autodiff.taping import Taping
from lampwork.autodiff.writer import PRIVATE, UNREACHED, Writer, mode_of, refuse_unless
from lampwork.ir.graph import Node, Value
from lampwork.ir.kinds import Kind
from lampwork.specialise.state import Restart

_UNUSED = "one of the tensors to differentiate by was not used; pass allow_unused=True to get None"


def expand_grad(
    node: Node, taping: Taping, tracked: set[Value], are_leaves: Callable[[], bool]
) -> None:
    """Raises Restart on finding an input unused, since the code after it must then see None."""
    graph, writer = taping.recorder.graph, Writer(node, node.source)
    outputs, inputs, seeds = (list(value.node.inputs) for value in node.inputs[:3])
    create_graph, allow_unused = (value.node.attributes["value"] for value in node.inputs[4:])
    refuse_unless(
        tracked.issuperset([*outputs, *inputs]), node, "a tensor given to it does not require grad"
    )
    inputs = [_first_name(value, tracked) for value in inputs]
    followers = followers_in(graph, taping.steps)
    for value in inputs:
        is_whole = not is_bypassed(value, {*outputs} - {value}, followers, taping.is_entered)
        refuse_unless(is_whole, node, "its input has another name inside a branch or loop")
    # The caller may have made one of its tensors from another, or put a hook on one.
    is_own = all(value.node is not graph.head for value in inputs)
    refuse_unless(is_own or are_leaves(), node, "its caller's tensors have a history or hooks")
    earlier = _dominating(node)
    reverse = Reverse(
        graph, taping.steps, active_values(graph, taping.steps, inputs), is_saved=False
    )
    cotangents: Cotangents = {}
    for output, seed in zip(outputs, seeds, strict=True):
        seed = reverse.filled(output, 1, writer) if seed.node.kind == Kind.CONSTANT else seed
        reverse.add(cotangents, output, Cotangent(seed), writer)
    reverse.sweep(earlier, cotangents, writer)
    for value in cotangents:
        is_carried = value.node.kind == Kind.PARAM and value.node is not graph.head
        refuse_unless(
            not is_carried or value in inputs,
            node,
            "it reaches back into an earlier step of its loop",
        )
    ((unpack, _),) = node.output.uses
    for place, value, result in zip(node.attributes["places"], inputs, unpack.outputs, strict=True):
        if (cotangent := cotangents.get(value)) is None:
            refuse_unless(allow_unused and node.block is graph, node, _UNUSED)
            taping.setting.unused.add((node.attributes["call"], place))
            raise Restart
        if cotangent.flag is not None and PRIVATE not in node.attributes:
            check = writer.node(Kind.IF, cotangent.flag)
            check.add_block()
            otherwise = Writer(check.add_block().tail, node.source)
            if allow_unused:
                otherwise.node(UNREACHED)
            else:
                otherwise.node(Kind.RAISE, _UNUSED, RuntimeError)
        mode = mode_of(create_graph)
        result.replace_uses(laid_out_like(taping.samples[result], cotangent.value, writer, **mode))
    unpack.remove()
    node.remove()


def _first_name(value: Value, tracked: set[Value]) -> Value:
    """`requires_grad_` changes nothing about a tensor that already does."""
    while value.node.kind == "aten::requires_grad_" and value.node.inputs[0] in tracked:
        value = value.node.inputs[0]
    return value


def _dominating(node: Node) -> list[Node]:
    """The nodes that are sure to have run before this one, in order."""
    assert node.block is not None
    nodes, owner = node.block.nodes(), node.block.owner
    return [*(_dominating(owner) if owner else []), *nodes[: nodes.index(node)]]

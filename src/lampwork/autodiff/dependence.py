"""How the results of a call hang together, which decides the nodes that torch's autograd is shown.

The caller may hook a result, or differentiate by it, and must then see all that flows into it from
the other results. So the graph is cut at each result, and what crosses a cut goes through torch.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from lampwork.autodiff.activity import followers_in
from lampwork.autodiff.recall import is_list
from lampwork.autodiff.steps import Steps
from lampwork.autodiff.writer import Writer
from lampwork.ir.graph import Graph, Node, Value
from lampwork.ir.kinds import Kind
from lampwork.ir.types import INT


@dataclass
class Lineage:
    """What a result is computed from, back as far as the inputs and the other results."""

    nodes: set[Node] = field(default_factory=set)
    inputs: set[Value] = field(default_factory=set)
    results: set[Value] = field(default_factory=set)


def lineages(
    graph: Graph, steps: Steps, varied: set[Value], results: Sequence[Value]
) -> dict[Value, Lineage]:
    sources: dict[Value, list[Value]] = {}
    for x, followers in followers_in(graph, steps).items():
        for y in followers if x in varied else ():
            sources.setdefault(y, []).append(x)
    found = {y: Lineage() for y in results}
    for result, lineage in found.items():
        pending, seen = [result], {result}
        while pending:
            value = pending.pop()
            if value.node is graph.head:
                lineage.inputs.add(value)
            elif value in found and value is not result:
                lineage.results.add(value)
            else:
                lineage.nodes.add(maker(value))
                news = set(sources.get(value, ())) - seen
                seen |= news
                pending += news
    return found


def read_for(value: Value) -> set[Value]:
    """All that a value is computed from, whether or not any gradient flows to it."""
    found, pending, seen = {value}, [value.node], {value.node}
    while pending:
        node = pending.pop()
        found.update(node.inputs)
        editors = (user for y in node.outputs if is_list(y) for user, _ in y.uses)
        owner = [node.block.owner] if node.block and node.block.owner else []
        news = {*(x.node for x in node.inputs), *(b.tail for b in node.blocks), *editors, *owner}
        pending += news - seen
        seen |= news
    return found


def maker(value: Value) -> Node:
    node = value.node
    return node.inputs[0].node if node.kind.endswith("Unpack") else node


def groups(
    lineages: Mapping[Value, Lineage], holds_memory: Callable[[Node], bool]
) -> list[list[Value]]:
    """Results go together if a backward from one would free what a backward from another needs."""
    found: list[tuple[list[Value], set[Node]]] = []
    for result, lineage in lineages.items():
        near = [group for group in found if any(map(holds_memory, group[1] & lineage.nodes))]
        found = [group for group in found if not any(group is other for other in near)]
        members = [y for group in near for y in group[0]]
        found.append(([*members, result], lineage.nodes.union(*(group[1] for group in near))))
    return [members for members, _ in found]


def ancestors(value: Value, parents: Mapping[Value, Value]) -> Iterator[Value]:
    while value in parents:
        yield (value := parents[value])


def root(value: Value, parents: Mapping[Value, Value]) -> Value:
    return [value, *ancestors(value, parents)][-1]


def entangled(
    graph: Graph, steps: Steps, results: Collection[Value], runs: Callable[[Node], bool]
) -> Node | None:
    """A branch or loop that gives a result from which, under an inner name, another is computed."""
    followers = followers_in(graph, steps)
    for result in (y for y in results if y.node.blocks and len(results) > 1):
        # A result that is an input on some path is that very tensor to the caller.
        if is_bypassed(result, results, followers, runs, ignored=graph.inputs):
            return result.node
    return None


def is_bypassed(
    value: Value,
    ends: Collection[Value],
    followers: Mapping[Value, list[Value]],
    runs: Callable[[Node], bool],
    ignored: Collection[Value] = (),
) -> bool:
    """Whether any of `ends` is computed from the same tensor under another name."""
    names = _other_names(value, runs)
    # What the next step of a loop reads is not the same tensor.
    loops = {_loop_round(x) or x.node for x in names}
    later = {x for node in loops if node.kind == Kind.LOOP for x in node.blocks[0].inputs}
    pending = [x for x in names if x is not value and x not in ignored]
    seen = {value, *later, *pending}
    while pending:
        if (found := pending.pop()) in ends:
            return True
        news = set(followers.get(found, ())) - seen
        seen |= news
        pending += news
    return False


def _loop_round(value: Value) -> Node | None:
    """The loop that carries a value, if it is one of its body's inputs."""
    block = value.node.block
    return block.owner if block is not None and value.node is block.head else None


def _other_names(value: Value, runs: Callable[[Node], bool]) -> set[Value]:
    """With the value itself, all that it may be, by way of branches and loops."""
    names, pending = {value}, [value]
    while pending:
        x = pending.pop()
        node, inner = x.node, []
        if (loop := _loop_round(x)) is not None:
            place = node.outputs.index(x)
            following = loop.blocks[0].outputs[place]
            # One that the body makes afresh was made by an earlier step.
            is_fresh = following.node.block is loop.blocks[0] and not following.node.blocks
            inner = [loop.inputs[place + 1], *([] if is_fresh else [following])]
        elif node.blocks:
            place = node.outputs.index(x) + (node.kind == Kind.LOOP)
            inner = [block.outputs[place] for block in node.blocks if block.outputs]
            if node.kind == Kind.LOOP and not runs(node):
                inner.append(node.inputs[place + 1])
        pending += set(inner) - names
        names.update(inner)
    return names


def peel_last_step(loop: Node) -> None:
    """The loop must be counted, and sure to run."""
    (body,) = loop.blocks
    last = Writer(loop, loop.source).emit("aten::sub", loop.inputs[0], 1, type=INT)
    loop.set_input(0, last)
    uses, after = [list(y.uses) for y in loop.outputs], loop.next
    values = dict(zip(body.inputs, [last, *loop.outputs], strict=True))
    for node in body.nodes():
        node.copy_before(after, values)
    for y, its_uses in zip(body.outputs[1:], uses, strict=True):
        for user, position in its_uses:
            user.set_input(position, values.get(y, y))

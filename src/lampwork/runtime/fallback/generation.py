"""Writes a graph as a Python function, which runs about as fast as the code that it came from.

Values are local variables, branches and loops are Python's, and each other node is one call through
its `Site`. A plan may say that some runs of nodes are done in another way.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from lampwork.errors import Source
from lampwork.hosts.torch.loaded import is_grad_enabled, set_grad_enabled
from lampwork.ir.graph import Block, Graph, Node, Value
from lampwork.ir.kinds import COND, Kind
from lampwork.runtime.fallback.errors import add_location
from lampwork.runtime.fallback.sites import (
    TAKING,
    Function,
    Site,
    Walker,
    deciding_values,
    take,
    taken_as_they_are,
)
from lampwork.runtime.python_code import MISS, PythonCode


class Delegated(NamedTuple):
    """Nodes that something else runs: `holder.latest`, or `otherwise` if that gives MISS or there
    is no holder. Both take the inputs, and give a tuple of the outputs."""

    inputs: Sequence[Value]
    outputs: Sequence[Value]
    holder: object
    otherwise: Function


class Walked(NamedTuple):
    """A node, and the interpreter that runs it and what it calls."""

    node: Node
    walker: Planner


class Planner(Walker):
    def plan(self, block: Block) -> Iterable[Delegated | Walked]:
        return (Walked(node, self) for node in block.nodes())


def can_generate(graph: Graph) -> bool:
    """What must see an error on its way out is left to the interpreter, as is `torch.cond`."""
    return not graph.believes_inputs and not any(
        (node.blocks and node.kind not in (Kind.IF, Kind.LOOP))
        or node.written_as == COND
        or node.kind in (Kind.ENTER_AUTOCAST, Kind.EXIT_AUTOCAST)
        or (node.kind == Kind.CALL_METHOD and node.attributes["name"] in ("__enter__", "__exit__"))
        for node in graph.walk()
    )


def generated(graph: Graph, planner: Planner) -> Function | None:
    """None if it nests more deeply than Python allows."""
    try:
        return _Writer().function(graph, planner)
    except (SyntaxError, RecursionError, MemoryError):
        return None


class _Writer:
    def __init__(self) -> None:
        self.code = PythonCode()
        self.names: dict[Value, str] = {}
        self.lines: list[str] = []
        self.sources: dict[int, Source | None] = {}  # By line number.
        self.spelled: set[Value] = set()  # Containers whose items are still in their variables.
        self.depth = 0

    def function(self, graph: Graph, planner: Planner) -> Function:
        code = self.code
        sets_mode = any(node.kind == "aten::set_grad_enabled" for node in graph.walk())
        self.line(f"def run({self.row(graph.inputs)}):")
        self.depth = 1
        self.line(f"mode = {code.call(is_grad_enabled)}" if sets_mode else "pass")
        self.line("try:")
        outputs = graph.outputs
        result = self.name(outputs[0]) if len(outputs) == 1 else f"({self.row(outputs)}) or None"
        self.block(graph, planner, f"return {result}")
        self.line("except BaseException as error:")
        self.line(f" {code.call(_locate, 'error', code.constant(self.sources))}")
        self.line(f" {code.call(set_grad_enabled, 'mode')}" if sets_mode else " pass")
        self.line(" raise")
        function: Function = code.define(self.lines, "run")
        return function

    def line(self, text: str, source: Source | None = None) -> None:
        self.lines.append(" " * self.depth + text)
        self.sources[len(self.lines)] = source

    def name(self, value: Value) -> str:
        if value.node.kind == Kind.CONSTANT and not _is_changeable(value.node):
            return self.code.constant(value.node.attributes.get("value"))
        return self.names.setdefault(value, f"v{len(self.names)}")

    def row(self, values: Iterable[Value]) -> str:
        return "".join(f"{self.name(value)}, " for value in values)

    def targets(self, values: Sequence[Value]) -> str:
        """Constants have no variables, so what is computed for one is dropped."""
        names = (self.name(value) for value in values)
        return "".join(f"{name if name.startswith('v') else '_'}, " for name in names)

    def assignment(self, targets: Sequence[Value], values: Sequence[Value]) -> str:
        return f"{self.row(targets)} = {self.row(values)}" if targets else "pass"

    def block(self, block: Block, planner: Planner, last: str) -> None:
        self.depth += 1
        for step in planner.plan(block):
            if isinstance(step, Walked):
                self.node(*step)
                continue
            operands, otherwise = self.row(step.inputs), self.code.constant(step.otherwise)
            if step.holder is None:
                self.line(f"r = {otherwise}({operands})")
            else:
                self.line(f"r = {self.code.constant(step.holder)}.latest({operands})")
                self.line(f"if r is {self.code.constant(MISS)}: r = {otherwise}({operands})")
            self.line(f"({self.targets(step.outputs)}) = r")
        self.line(last)
        self.depth -= 1

    def node(self, node: Node, planner: Planner) -> None:
        if node.kind == Kind.CONSTANT:
            if _is_changeable(node):
                constant = self.code.constant(node.attributes["value"])
                self.line(f"{self.name(node.output)} = {constant}.copy()")
        elif node.kind == Kind.IF:
            heads = f"if {self.name(node.inputs[0])}:", "else:"
            for head, block in zip(heads, node.blocks, strict=True):
                self.line(head)
                self.block(block, planner, self.assignment(node.outputs, block.outputs))
        elif node.kind == Kind.LOOP:
            self.loop(node, planner)
        else:
            self.leaf(node, planner)

    def loop(self, node: Node, planner: Planner) -> None:
        (body,), go_on = node.blocks, f"go{self.depth}"
        counter, *carried = body.inputs
        state = f"{go_on}, {self.row(carried)}"
        self.line(f"{state} = {self.row(node.inputs[1:])}")
        self.line(f"for {self.name(counter)} in range({self.name(node.inputs[0])}):")
        self.line(f" if not {go_on}: break")
        self.block(body, planner, f"{state} = {self.row(body.outputs)}")
        self.line(self.assignment(node.outputs, carried))

    def leaf(self, node: Node, planner: Planner) -> None:
        operands = list(map(self.name, node.inputs))
        if node.kind == Kind.TUPLE_CONSTRUCT:
            call = f"({self.row(node.inputs)})"
        elif node.kind in _OPERATORS and len(operands) == 2:
            call = _OPERATORS[node.kind].join(operands)
        else:
            count = len(operands) - len(node.keywords)
            named = map(self.code.keyword, node.keywords, operands[count:])
            key = ", ".join(
                f"type({self.name(value)})" for value in deciding_values(node, self.spelled)
            )
            site = self.code.constant(Site(planner, node, self.spelled))
            call = f"{site}[{key or None}]({', '.join([*operands[:count], *named])})"
        is_single = len(node.outputs) == 1 and not node.kind.endswith("Unpack")
        target = self.name(node.output) if is_single else self.row(node.outputs)
        self.line(f"{target} = {call}" if target else call, node.source)
        for name in map(self.name, node.outputs if node.kind in TAKING else ()):
            known = self.code.constant(taken_as_they_are)
            self.line(f"if type({name}) not in {known}: {name} = {self.code.call(take, name)}")
        if _is_spelled_out(node):
            self.spelled.add(node.output)
        # As in eager, a temporary's memory is free for the next operator.
        for value in node.inputs if not _is_spelled_out(node) else ():
            is_local = value.node.block is node.block and value.node.kind != Kind.CONSTANT
            if is_local and len(value.uses) == 1 and value.node.kind != Kind.PARAM:
                self.line(f"del {self.name(value)}")


_OPERATORS = {"aten::__is__": " is ", "aten::__isnot__": " is not "}


def _is_spelled_out(node: Node) -> bool:
    """Whether it makes a container that goes straight to one node, and so is never changed."""
    is_constructor = node.kind in (Kind.LIST_CONSTRUCT, Kind.TUPLE_CONSTRUCT) or (
        node.kind == Kind.SLICE and len(node.inputs) == 3
    )
    return is_constructor and [user.block for user, _ in node.output.uses] == [node.block]


def _is_changeable(constant: Node) -> bool:
    """Code may append to a list that a printed graph spells as a constant."""
    return type(constant.attributes.get("value")) is list


def _locate(error: BaseException, sources: dict[int, Source | None]) -> None:
    if isinstance(error, Exception) and error.__traceback__ is not None:
        add_location(error, sources.get(error.__traceback__.tb_lineno))

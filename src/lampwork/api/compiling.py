"""`lw.compile`: a graph as a callable."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from lampwork.dispatch.executor import Executor
from lampwork.errors import CompileError
from lampwork.hosts.torch.dynamo import hidden_from_dynamo
from lampwork.hosts.torch.loaded import is_exported_program
from lampwork.ir.containers import parts
from lampwork.ir.declared_types import ArgumentError, checked_arguments
from lampwork.ir.graph import Graph, Node
from lampwork.ir.kinds import Kind
from lampwork.ir.literals import Elided
from lampwork.ir.printer import print_nodes
from lampwork.ir.verify import verify

_INPUTS_WITH_CLASS = {Kind.CREATE_OBJECT: 1, Kind.ISINSTANCE: 2}


class CompiledGraph:
    """Runs `graph`, as it is at the time of each call."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._executor = Executor(graph)

    @hidden_from_dynamo
    def __call__(self, *args: object) -> Any:
        return self._executor.call(*self._checked(args))

    def graph_for(self, *args: object) -> Graph:
        """The graph as optimised for these arguments."""
        return self._executor.graph_for(*self._checked(args))

    def executor_for(
        self, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> tuple[Executor, list[object]]:
        return self._executor, self._checked(args, **kwargs)

    def _checked(self, args: Sequence[object]) -> list[object]:
        if len(args) != (count := len(self.graph.inputs)):
            raise ArgumentError(f"the graph takes {count} arguments, but got {len(args)}")
        return checked_arguments(self.graph, args, range(count))


def compile(graph: object) -> Any:
    """A callable that runs a graph, or a program from `torch.export`.

    A graph's inputs have their types checked; no other type is believed. An exported program gives
    a compiled module that shares its tensors, and can be frozen, saved and exported.
    """
    if is_exported_program(graph):
        from lampwork.api.exported import compile_exported

        return compile_exported(graph)
    if not isinstance(graph, Graph):
        raise TypeError(
            f"compile takes a graph, not a {type(graph).__name__}; see script, parse_ir"
        )
    verify(graph)
    _refuse_elided(graph)
    return CompiledGraph(graph)


def _refuse_elided(main: Graph) -> None:
    graphs, seen = [main], {main}
    for graph in graphs:
        for node in list(graph.walk()):
            if _is_incomplete(node):
                (text,) = print_nodes(graph, [node])
                message = f"`{text}` cannot run: the text of a graph leaves out what it refers to"
                raise CompileError(message, node.source, "Make that an input, or use lw.script.")
            callee: Any = node.attributes.get("graph")
            if "saved_as" in node.attributes and any(map(_is_incomplete, callee.walk())):
                node.remove()  # Like a file, a trace's text assumes nothing about this process.
            elif isinstance(callee, Graph) and callee not in seen:
                seen.add(callee)
                graphs.append(callee)


def _is_incomplete(node: Node) -> bool:
    if node.kind == Kind.CONSTANT and not node.output.uses:
        return False
    # TorchScript gives these their class as a type, and not as an input.
    lacks_class = len(node.inputs) < _INPUTS_WITH_CLASS.get(node.kind, 0)
    return lacks_class or any(isinstance(part, Elided) for part in parts(node.attributes))

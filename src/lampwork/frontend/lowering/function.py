"""A function as the compiler knows it: a signature, and a graph that is built when first needed."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from inspect import Parameter, Signature

from lampwork.errors import CompileError
from lampwork.frontend.lowering.builder import Builder, Keywords
from lampwork.frontend.lowering.dead_branches import holds_refusal
from lampwork.hosts.torch.values import is_tensor
from lampwork.ir.declared_types import refuse_contradiction
from lampwork.ir.graph import Graph, Value
from lampwork.ir.kinds import Kind
from lampwork.ir.types import ANY
from lampwork.ops.builtins.objects import HasGraph

# One thread compiles at a time, so an unfinished graph is only ever met by recursion.
COMPILING = threading.RLock()

ANY_ARGUMENTS = Signature(
    [Parameter("args", Parameter.VAR_POSITIONAL), Parameter("kwargs", Parameter.VAR_KEYWORD)]
)


@dataclass(frozen=True, slots=True, repr=False)
class Default:
    """Emits a parameter's default value, given the values that the function has captured."""

    emit: Callable[[Builder, Sequence[Value]], Value]


def captured_at(position: int, builder: Builder, captured: Sequence[Value]) -> Value:
    """The default of a closure's parameter, which was computed when the closure was made."""
    return captured[position]


class Function(HasGraph):
    """Its graph takes any captured variables, and then one input for each parameter."""

    def __init__(self, name: str, signature: Signature, build: Callable[[Graph], None]) -> None:
        self.name = name
        self.signature = signature
        self.captured = 0  # How many captured values are inputs; defaults may follow them.
        # What Python calls instead, if its arguments are converted on the way in.
        self.entry: Function | None = None
        self._build = build
        self._building = False
        self._graph: Graph | None = None
        self._read: Callable[[], Graph] | None = None
        self._doubting: Function | None = None
        self.believes_annotations = True
        self.origin: object = None  # The Python code that it was made from.

    def __repr__(self) -> str:
        return f"<function {self.name}>"

    @property
    def graph(self) -> Graph:
        with COMPILING:
            if self._read is not None:
                self.define(self._read())
            if self._graph is None or not self._graph.assumptions.bindings_hold():
                graph, self._building = Graph(self.name), True
                graph.assumptions.lower_again = self._graph_that_is
                graph.assumptions.believes_annotations = self.believes_annotations
                try:
                    self._build(graph)
                except RecursionError:
                    raise CompileError(f"`{self.name}` nests too deeply to compile") from None
                finally:
                    self._building = False
                graph.watchers[partial(setattr, graph.assumptions, "is_edited", True)] = None
                self._graph = graph
            return self._graph

    def _graph_that_is(self, believing: bool) -> Graph:
        if believing or not self.believes_annotations:
            return self.graph
        if self.graph.assumptions.is_edited:
            return _refusing_arguments(self.graph)
        if self._doubting is None:
            self._doubting = Function(self.name, self.signature, self._build)
            self._doubting.believes_annotations = False
        return self._doubting.graph

    def define(self, graph: Graph | Callable[[], Graph]) -> None:
        """Give it a graph that is finished already, or what will read one when it is wanted."""
        self._graph, self._read = (graph, None) if isinstance(graph, Graph) else (None, graph)

    def settled(self, is_method: bool) -> Function:
        """The function as it is to be saved, for one that goes on learning as it is called."""
        return self

    def compile(self) -> None:
        """Raise now whatever lowering it would raise."""
        with COMPILING:
            if not self._building:
                _ = self.graph

    def holds_refusal(self) -> bool:
        """Whether it has a branch that raises a `CompileError` if it is taken."""
        return self._graph is not None and holds_refusal(self._graph)

    def private_copy(self) -> Function:
        """The same function with a graph of its own, which may be edited."""

        def build(graph: Graph) -> None:
            original = self._graph_that_is(graph.assumptions.believes_annotations)
            graph.fill_from(original, {})
            graph.assumptions.bindings = original.assumptions.bindings
            graph.assumptions.annotations = original.assumptions.annotations

        copy = Function(self.name, self.signature, build)
        copy.origin = self.origin
        return copy

    def call(
        self,
        builder: Builder,
        args: Sequence[Value],
        named: Keywords,
        captured: Sequence[Value] = (),
    ) -> Value:
        if self._building:
            # Recursion goes through run-time dispatch, so that no graph contains itself.
            return builder.call_method(builder.constant(self), "__call__", *args, named=named)
        graph = self.graph
        try:
            given = self.signature.bind(*args, **named).arguments
        except TypeError as error:
            return builder.mistake(f"{self.name}(): {error}", TypeError)
        inputs = list(captured[: self.captured])
        for name, parameter in self.signature.parameters.items():
            if parameter.kind is Parameter.VAR_POSITIONAL:
                inputs.append(builder.tuple(given.get(name, ())))
            elif parameter.kind is Parameter.VAR_KEYWORD:
                inputs.append(builder.keyword_dict(given.get(name, {})))
            else:
                inputs.append(given.get(name) or parameter.default.emit(builder, captured))
        type = graph.outputs[0].type if len(graph.outputs) == 1 else ANY
        return builder.guess(builder.emit(Kind.CALL_FUNCTION, *inputs, type=type, graph=graph))


def _refusing_arguments(edited: Graph) -> Graph:
    """Only the graph that believes its annotations has the user's edits."""
    builder = Builder(graph := Graph(edited.name))
    inputs = [graph.add_input(ANY, value.name) for value in edited.inputs]
    refuse = partial(refuse_contradiction, edited, is_tensor)
    reason = "an argument contradicts its annotation, and the graph has been edited"
    graph.set_outputs([builder.emit(Kind.PYTHON_OP, *inputs, function=refuse, reason=reason)])
    return graph


class Compiled:
    """A public object. Compiled code that calls one goes straight to what it wraps."""

    _lampwork_target: object
    _lampwork_is_from_file = False

    def _lampwork_state(self) -> object:
        """The module that belongs to whoever holds this, and is copied along with it."""
        return None

    def _lampwork_saved_form(self) -> tuple[object, dict[str, Function]]:
        """What it wraps, and the methods of that which are its entry points."""
        return self._lampwork_target, {}

    @classmethod
    def _lampwork_lower_call(
        cls, builder: Builder, this: Value, name: str, args: Sequence[Value], named: Keywords
    ) -> Value:
        target = builder.get_attribute(this, "_lampwork_target")
        return builder.call_method(target, name, *args, named=named)

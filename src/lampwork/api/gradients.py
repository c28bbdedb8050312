"""`lw.grad` and `lw.value_and_grad`: a program that also gives the gradient of its result."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from lampwork.api.scripting import script
from lampwork.autodiff.differentiable import private_leaf
from lampwork.autodiff.writer import PRIVATE, Writer
from lampwork.dispatch.executor import Executor
from lampwork.hosts.torch.dynamo import hidden_from_dynamo
from lampwork.ir.graph import Graph, Value
from lampwork.ir.kinds import Kind
from lampwork.ir.types import ANY

Argnums = int | Sequence[int]


class Gradient:
    """Calls a compiled program and differentiates it, as one native function."""

    def __init__(self, function: Any, argnums: Argnums, with_value: bool) -> None:
        positions = [argnums] if isinstance(argnums, int) else list(argnums)
        if not positions or any(type(n) is not int for n in positions):
            raise TypeError(f"argnums must be an int or a tuple of ints, not {argnums!r}")
        self.function = function if hasattr(function, "executor_for") else script(function)
        self._argnums, self._positions, self._with_value = argnums, positions, with_value
        self._executors: dict[object, tuple[Executor, list[object]]] = {}

    @hidden_from_dynamo
    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        executor, everything = self.executor_for(args, kwargs)
        return executor.call(*everything)

    def graph_for(self, /, *args: object, **kwargs: object) -> Graph:
        """The program and its gradient, as optimised for these arguments."""
        executor, everything = self.executor_for(args, kwargs)
        return executor.graph_for(*everything)

    def executor_for(
        self, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> tuple[Executor, list[object]]:
        """The executor of this call, and the arguments of its graph."""
        key = (len(args), *kwargs)
        if key not in self._executors:
            inner, everything = self.function.executor_for(args, kwargs)
            leading = everything[: len(everything) - len(args) - len(kwargs)]
            places = [len(leading) + n for n in self._checked(len(args))]
            self._executors[key] = (
                Executor(self._graph(inner.graph, places), inner.weights),
                leading,
            )
        executor, leading = self._executors[key]
        return executor, [*leading, *args, *kwargs.values()]

    def _checked(self, count: int) -> list[int]:
        if any(not -count <= n < count for n in self._positions):
            raise TypeError(
                f"argnums is {self._argnums}, but {count} arguments are passed by position"
            )
        positions = [n % count for n in self._positions]
        if len(set(positions)) < len(positions):
            raise ValueError(f"argnums names one argument twice: {self._argnums}")
        return positions

    def _graph(self, inner: Graph, places: list[int]) -> Graph:
        graph = Graph(f"gradient of {inner.name}")
        args = [graph.add_input(ANY, value.name) for value in inner.inputs]
        writer = Writer(graph.tail)
        mode = writer.emit("aten::is_grad_enabled")
        writer.node("aten::set_grad_enabled", True)
        for place in places:
            args[place] = private_leaf(args[place], writer)
        value = writer.emit(Kind.CALL_FUNCTION, *args, graph=inner)
        sources = [args[place] for place in places]
        found = writer.emit("aten::grad", [value], sources, None, True, mode, True)
        found.node.attributes[PRIVATE] = 1
        gradients = [
            _or_zeros(writer.emit("aten::__getitem__", found, n), x, writer)
            for n, x in enumerate(sources)
        ]
        writer.node("aten::set_grad_enabled", mode)
        result = (
            gradients[0]
            if isinstance(self._argnums, int)
            else writer.emit(Kind.TUPLE_CONSTRUCT, *gradients)
        )
        graph.set_outputs(
            [_detached_unless(mode, value, writer), result] if self._with_value else [result]
        )
        return graph


def _choose(condition: Value, value: Value, kind: str, operand: Value, writer: Writer) -> Value:
    """`value` if the condition holds, and otherwise an operator's result."""
    choice = writer.node(Kind.IF, condition, types=[ANY])
    choice.add_block().set_outputs([value])
    otherwise = choice.add_block()
    otherwise.set_outputs([Writer(otherwise.tail).emit(kind, operand)])
    return choice.output


def _or_zeros(gradient: Value, x: Value, writer: Writer) -> Value:
    return _choose(
        writer.emit("aten::__isnot__", gradient, None), gradient, "aten::zeros_like", x, writer
    )


def _detached_unless(mode: Value, value: Value, writer: Writer) -> Value:
    return _choose(mode, value, "aten::detach", value, writer)


def grad(function: object, argnums: Argnums = 0) -> Gradient:
    """The gradient of a function or module that returns one number, by some of its arguments."""
    return Gradient(function, argnums, with_value=False)


def value_and_grad(function: object, argnums: Argnums = 0) -> Gradient:
    """Like `grad`, but a call gives the pair of the value and the gradient."""
    return Gradient(function, argnums, with_value=True)

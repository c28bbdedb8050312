"""The interpreter that turns each graph which it runs often into a Python function."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any
from weakref import WeakMethod

from lampwork.dispatch.plain import Plain
from lampwork.dispatch.updates import taking_turns
from lampwork.ir.graph import Graph
from lampwork.runtime.fallback.generation import Planner, can_generate, generated
from lampwork.runtime.fallback.sites import Function
from lampwork.runtime.weights.ownership import PrivateWeights

# Writing the function costs about as much as walking the graph five times.
_RUNS_BEFORE_GENERATING = 2
# Plans that keep changing are not worth following.
_MOST_GENERATIONS = 16
# A closure that is made for each call may have a graph of its own.
_MOST_GRAPHS = 4096


class Callee:
    """`run` walks the graph at first, and is then rebound to the function written for it."""

    def __init__(self, walker: Fast, graph: Graph) -> None:
        self._walker, self._graph = walker, graph
        self._generations = 0
        self.forget()
        edited = WeakMethod(self.forget)
        self._watcher = lambda: (forget := edited()) and forget()

    def forget(self) -> None:
        self.run: Function = self._start
        self._runs = 0

    def _start(self, *args: object) -> object:
        self.run = run = taking_turns(self._graph, self._walk)
        return run(*args)

    def plan_changed(self) -> None:
        if self._generations < _MOST_GENERATIONS:
            self.forget()

    def _walk(self, *args: object) -> Any:
        self._runs += 1
        graph, is_due = self._graph, self._runs == _RUNS_BEFORE_GENERATING + 1
        if is_due and can_generate(graph) and (function := generated(graph, self._walker)):
            graph.watchers[self._watcher] = None
            self._generations += 1
            self.run = taking_turns(graph, function)
            return function(*args)
        return self._walker.walk_graph(graph, args)


class Fast(Plain, Planner):
    def __init__(self, weights: PrivateWeights | None) -> None:
        super().__init__(weights)
        self._callees: dict[Graph, Callee] = {}

    def callee(self, graph: Graph) -> Callee:
        if (callee := self._callees.get(graph)) is None:
            if len(self._callees) > _MOST_GRAPHS:
                self._callees.clear()
            callee = self._callees.setdefault(graph, Callee(self, graph))
        return callee

    def run_graph(self, graph: Graph, args: Sequence[object]) -> Any:
        fits = len(args) == len(graph.inputs)
        return self.callee(graph).run(*args) if fits else self.walk_graph(graph, args)

    def walk_graph(self, graph: Graph, args: Sequence[object]) -> Any:
        return super().run_graph(graph, args)

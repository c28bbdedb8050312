"""Runs a graph: natively where it can, and through the interpreter where it cannot."""

from __future__ import annotations

from typing import Any

from lampwork.ir.graph import Graph
from lampwork.runtime.interpreter import Interpreter
from lampwork.runtime.weights import PrivateWeights


class Executor:
    def __init__(self, graph: Graph, weights: PrivateWeights | None = None) -> None:
        self.graph = graph
        self.weights = weights

    def call(self, *args: Any) -> Any:
        return Interpreter().run_graph(self.graph, list(args))

    def graph_for(self, *args: Any) -> Graph:
        return self.graph

"""The `forward` of an exported program: it opens its arguments, tests them, and runs its graph."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from inspect import Parameter, Signature

from lampwork.frontend.exported.constraints import Constraints, emit_checks
from lampwork.frontend.exported.trees import Path, Tree, assembled, leaves_of
from lampwork.frontend.lowering.builder import Builder
from lampwork.frontend.lowering.function import Function
from lampwork.ir.graph import Graph, Value
from lampwork.ir.types import ANY


@dataclass(frozen=True)
class Interface:
    takes: Tree  # A pair: the positional arguments, and the keywords.
    gives: Tree
    names: Sequence[str]  # Of the positional arguments, if they are known.
    constraints: Constraints


class Forward(Function):
    def __init__(self, interface: Interface, body: Graph, saved_gives: Tree | None = None) -> None:
        """`body` takes the module and the leaves of the arguments, and gives a tuple of leaves.

        `saved_gives` is for a file to hold, if the interface's results have Python's classes.
        """
        self._interface, self._body, self._saved_gives = interface, body, saved_gives
        args, keywords = interface.takes.children
        self._trees = [*args.children, *keywords.children]
        count = len(args.children)
        names = interface.names[:count] or [f"arg_{n}" for n in range(count)]
        # The order of the keywords is the example's, and says nothing of the original's signature.
        parameters = [
            Parameter("self", Parameter.POSITIONAL_ONLY),
            *(Parameter(name, Parameter.POSITIONAL_OR_KEYWORD) for name in names),
            *(Parameter(str(name), Parameter.KEYWORD_ONLY) for name in keywords.keys),
        ]
        super().__init__("forward", Signature(parameters), self._lower)

    def _lower(self, graph: Graph) -> None:
        builder, body = Builder(graph), self._body
        module, *inputs = (graph.add_input(ANY, name) for name in self.signature.parameters)
        leaves: dict[Path, Value] = {}
        for tree, value in zip(self._trees, inputs, strict=True):
            leaves.update(leaves_of(builder, tree, builder.guess(value), (value.name,)))
        emit_checks(builder, self._interface.constraints, leaves)
        results = builder.known_items(builder.inline(body, [module, *leaves.values()]))
        assert results is not None
        graph.set_outputs([assembled(builder, self._interface.gives, iter(results))])

    def settled(self, is_method: bool) -> Function:
        if self._saved_gives is None:
            return self
        return Forward(replace(self._interface, gives=self._saved_gives), self._body)

"""Says whether a whole graph can run as native code, and what stands in the way."""

from __future__ import annotations

from dataclasses import dataclass

from lampwork.ir.graph import Graph
from lampwork.ir.printer import print_nodes
from lampwork.specialise.survey import refusals


@dataclass(frozen=True, slots=True)
class Compilability:
    """True if there are no `reasons`, each of which names a node and its source line."""

    reasons: list[str]

    def __bool__(self) -> bool:
        return not self.reasons

    def __str__(self) -> str:
        return "\n".join(self.reasons) or "all of the graph runs natively"


def is_graph_compilable(graph: Graph) -> Compilability:
    """Whether every node runs natively, for arguments of the types that the inputs declare."""

    refused = refusals(graph)
    reasons = []
    for (node, why), text in zip(refused, print_nodes(graph, [n for n, _ in refused]), strict=True):
        source = node.source
        place = f"{source}: " if source else ""
        code = f"\n    {source.text.strip()}" if source and source.text.strip() else ""
        reasons.append(f"{place}`{text}` is not native: {why}{code}")
    return Compilability(reasons)

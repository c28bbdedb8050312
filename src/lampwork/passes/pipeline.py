"""The one ordered list of passes that every compiled program goes through."""

from __future__ import annotations

from lampwork.ir.graph import Graph


def optimise(graph: Graph) -> bool:
    """Simplify a specialised graph in place, and say whether anything changed."""
    return False

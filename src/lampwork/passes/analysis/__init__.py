"""What passes may assume about a graph: aliasing, effects, types, and which nodes can raise."""

from lampwork.passes.analysis.inference import Analysis

__all__ = ["Analysis"]

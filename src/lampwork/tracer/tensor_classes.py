"""Guards on what Python alone can tell of a tensor: its class, and attributes of its own.

Most programs treat a parameter as any other tensor, and one trace serves both. So classes are
guarded only once the run has named a subclass of `Tensor`, or may have asked a tensor for its type.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING

import numpy as np
import torch

from lampwork.frontend.lowering.builder import Builder
from lampwork.ir.graph import Graph
from lampwork.ir.kinds import Kind
from lampwork.ir.types import ANY

if TYPE_CHECKING:
    from lampwork.tracer.objects import Known, Objects


class TensorClasses:
    def __init__(self, objects: Objects) -> None:
        self._objects, self._tape = objects, objects.tape
        self._are_guarded = self._are_asked = False

    def guard(self, is_asked: bool) -> None:
        """With `is_asked`, it is likely that an argument's class decides something, which a file
        could not test. The trace then cannot be saved."""
        if self._are_guarded and (self._are_asked or not is_asked):
            return
        self._are_guarded, self._are_asked = True, is_asked
        for known in list(self._objects.known.values()):
            if isinstance(known.real, torch.Tensor):
                self.meet(known)

    def meet(self, known: Known) -> None:
        if not self._are_guarded:
            return
        tape, cls = self._tape, type(known.real)
        operands = known.value, tape.constant(cls)
        what = f"type({known.path}) is {cls.__name__}"
        if self._are_asked and id(known.real) in self._objects.arguments:
            test = tape.emit(Kind.CALL_FUNCTION, *operands, graph=_asking(has_class))
            tape.guard(test, True, what)
        else:
            tape.guard_live(_asking(has_class), *operands, expected=True, what=what)

    def guard_lacks(self, known: Known, name: str) -> None:
        operands = known.value, self._tape.constant(name)
        what = f"hasattr({known.path}, {name!r})"
        self._tape.guard_live(_asking(has_attribute), *operands, expected=False, what=what)


def has_class(tensor: object, cls: type) -> bool:
    return (torch.Tensor if isinstance(tensor, np.ndarray) else type(tensor)) is cls


def has_attribute(tensor: object, name: str) -> bool:
    return not isinstance(tensor, np.ndarray) and hasattr(tensor, name)


@cache
def _asking(query: Callable[..., bool]) -> Graph:
    """Native code's guards make the call, so it is no fallback."""
    builder = Builder(graph := Graph(query.__name__))
    operands = graph.add_input(ANY, "tensor"), graph.add_input(ANY, "detail")
    graph.set_outputs([builder.emit(Kind.PYTHON_OP, *operands, function=query, query="tensor")])
    return graph

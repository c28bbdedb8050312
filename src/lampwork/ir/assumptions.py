"""What a graph took for granted about the Python that it was lowered from.

Lowering resolves the names of functions and classes, and believes annotations. Whoever is about to
run a graph asks here first, and gets another one if either has turned out wrong.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from lampwork.ir.types import NamedType, TensorType, Type

if TYPE_CHECKING:
    from lampwork.ir.graph import Graph

ABSENT = object()
ANNOTATED_CLASSES = {"int": int, "str": str, "NoneType": type(None), "List": list, "Dict": dict}


class Binding(NamedTuple):
    """That these attributes, one after another, lead from `holder` to `value`."""

    holder: object
    path: tuple[str, ...]
    value: object
    is_guarded: bool  # Whether each call tests it, and not only each compilation.

    def holds(self) -> bool:
        found = self.holder
        for name in self.path:
            found = getattr(found, name, ABSENT)
        return found is self.value


@dataclass(slots=True)
class Assumptions:
    bindings: dict[tuple[int, tuple[str, ...]], Binding] = field(default_factory=dict)
    believes_annotations: bool = True
    annotations: dict[int, Type] = field(default_factory=dict)  # By the position of the input.
    is_edited: bool = False  # By the user, so that lowering it again would lose something.
    # Gives an up-to-date graph for the same code, which believes annotations or does not.
    lower_again: Callable[[bool], Graph] | None = None

    def bindings_hold(self) -> bool:
        return all(map(Binding.holds, self.bindings.values()))

    def describes(self, args: Sequence[object], is_tensor: Callable[[object], bool]) -> bool:
        return not self.contradicted(args, is_tensor)

    def contradicted(
        self, args: Sequence[object], is_tensor: Callable[[object], bool]
    ) -> list[int]:
        """The positions of the arguments that do not fit their annotations."""
        annotations = self.annotations.items()
        return [at for at, type in annotations if not _fits(args[at], type, is_tensor)]


def current(graph: Graph, believing: bool = True) -> Graph:
    """The graph to run in place of this one, which is usually itself."""
    assumed = graph.assumptions
    if assumed.lower_again is None or (believing and assumed.bindings_hold()):
        return graph
    return assumed.lower_again(believing)


def _fits(value: object, declared: Type, is_tensor: Callable[[object], bool]) -> bool:
    """Lowering is never sure of the types of a container's items, so only the outside counts."""
    match declared:
        case TensorType():
            return is_tensor(value)
        case NamedType("Optional", (inner,)):
            return value is None or _fits(value, inner, is_tensor)
        case NamedType("Tuple"):
            return isinstance(value, tuple)
        case NamedType("List") if isinstance(value, tuple):
            return type(value).__getitem__ is tuple.__getitem__ or type(value).__name__ == "Size"
        case NamedType(name) if name in ANNOTATED_CLASSES:
            return type(value) is ANNOTATED_CLASSES[name]
    return True

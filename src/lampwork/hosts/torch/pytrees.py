"""torch's registry of containers, which it calls pytrees."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch.utils import _pytree as pytree


def registered_class(serialized_name: str) -> type | None:
    """The class that has been registered under this name, for saving in files."""
    cls: type | None = pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE.get(serialized_name)
    return cls


class Container(NamedTuple):
    cls: Any  # None for a leaf.
    context: Any  # What the class needs besides the children, such as a dict's keys.
    children: Sequence[Container]

    @staticmethod
    def of(spec: Any) -> Container:
        cls = spec.context if spec.type is pytree.namedtuple else spec.type
        children = [Container.of(spec.child(n)) for n in range(spec.num_children)]
        return Container(cls, spec.context, children)

    def flatten(self, value: object) -> list[object]:
        children, context = pytree.SUPPORTED_NODES[self.cls].flatten_fn(value)
        if context != self.context or len(children) != len(self.children):
            raise TypeError(f"the program takes a {self.cls.__name__} of another structure")
        return [*children]

    def unflatten(self, children: list[object]) -> object:
        return pytree.SUPPORTED_NODES[self.cls].unflatten_fn(children, self.context)

"""What each instance of an exported model has of its own. Everything else is constant."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from lampwork.codegen.abi import Descriptor
from lampwork.export.samples import (
    ScalarSample,
    Shaped,
    atoms,
    figures,
    form_of,
    with_offsets,
)
from lampwork.hosts.torch.values import is_tensor
from lampwork.ir.containers import map_leaves
from lampwork.runtime import arrays
from lampwork.runtime.weights.ownership import PrivateWeights

# A number of the state that takes more values than this, such as a counter, becomes a symbol.
_MOST_CONSTANTS = 3


@dataclass(eq=False)
class Attribute:
    """One that some method assigns."""

    owner: Any
    name: str
    forms: dict[Hashable, Any] = field(default_factory=dict)  # A sample of each.
    seen: dict[tuple[Hashable, int], set[int]] = field(default_factory=dict)

    @property
    def initial(self) -> Any:
        return getattr(self.owner, self.name)

    def form_number(self, sample: object) -> int:
        self.forms.setdefault(form := form_of(sample), sample)
        return list(self.forms).index(form)


class Layout(PrivateWeights):
    """It only ever grows, and code compiled before it last did (see `version`) is out of date."""

    def __init__(self) -> None:
        super().__init__(None)
        self.attributes: dict[tuple[int, str], Attribute] = {}
        self.tensors: dict[int, Any] = {}  # Those that an instance has a copy of, by id.
        self.version = 0

    def holds(self, value: object) -> bool:
        if not is_tensor(value):
            return True
        if id(value) in self.tensors:
            return False
        mine = span_of(value)
        theirs = map(span_of, self.tensors.values())
        return not any(mine.start < span.stop and span.start < mine.stop for span in theirs)

    def is_fixed(self, owner: object, name: str) -> bool:
        return (id(owner), name) not in self.attributes

    def note_write(self, owner: object, name: str) -> None:
        attribute = self.attributes[id(owner), name] = Attribute(owner, name)
        self.version += 1
        self.own([part for part in atoms(attribute.initial) if describes(part)])

    def own(self, tensors: Sequence[object]) -> None:
        new = {id(tensor): tensor for tensor in tensors if id(tensor) not in self.tensors}
        self.tensors.update(new)
        self.version += bool(new)

    def blocks(self) -> list[range]:
        """The memory of the tensors, in which those that overlap still do."""
        merged: list[range] = []
        for span in sorted(
            filter(None, map(span_of, self.tensors.values())), key=lambda s: s.start
        ):
            if merged and span.start < merged[-1].stop:
                merged[-1] = range(merged[-1].start, max(merged[-1].stop, span.stop))
            else:
                merged.append(span)
        return merged

    def widened(self, attribute: Attribute, sample: object) -> Any:
        """Note the values in `sample`, and mark those that have had too many."""
        form = form_of(sample)
        for position, figure in figures(sample).items():
            values = attribute.seen.setdefault((form, position), set())
            if not figure.varies and figure.word not in values and len(values) <= _MOST_CONSTANTS:
                values.add(figure.word)
                self.version += len(values) > _MOST_CONSTANTS

        def mark(position: int, figure: ScalarSample) -> ScalarSample:
            is_many = len(attribute.seen[form, position]) > _MOST_CONSTANTS
            return replace(figure, varies=figure.varies or is_many)

        def convert(offset: int, leaf: ScalarSample | Shaped) -> ScalarSample | Shaped:
            if isinstance(leaf, ScalarSample):
                return mark(offset, leaf)
            numbers = enumerate((*leaf.sizes, *leaf.strides), offset + Descriptor.SIZES)
            marked = tuple(
                mark(n, x) if x.word > 1 else ScalarSample.of(x.word) for n, x in numbers
            )
            return Shaped(leaf.dtype, marked[: leaf.rank], marked[leaf.rank :])

        return with_offsets(sample, convert)


def describes(value: object) -> arrays.Array | None:
    return arrays.describe(value) if is_tensor(value) else None


def span_of(tensor: object) -> range:
    return array.span if (array := describes(tensor)) else range(0)


def sample_of(real: object) -> Any:
    def convert(value: Any) -> Any:
        if array := describes(value):
            sizes, strides = (tuple(map(ScalarSample.of, x)) for x in (array.shape, array.strides))
            return Shaped(array.dtype, sizes, strides)
        return ScalarSample.of(value) if ScalarSample.fits(value) else value

    return map_leaves(real, convert)

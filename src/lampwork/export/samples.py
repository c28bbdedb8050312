"""Values as far as guards can see them: numbers, and tensors without their elements.

A *sample* is a tuple, list or dict of these and of constants. Exported code keeps one as a *record*
of words: the number of its form, then a word for each number and a descriptor for each tensor.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from lampwork.codegen.abi import Descriptor
from lampwork.frontend.constants import is_immutable
from lampwork.ir.containers import map_leaves
from lampwork.ir.dtypes import DType
from lampwork.ir.expr import INDEX
from lampwork.ops.symbolic.scalars import scalar_dtype
from lampwork.runtime.guards.symbols import Range
from lampwork.signatures.declared import AnyNumber, AnyTensor, Choice, Signature, Symbol

FORM = 0


@dataclass(frozen=True, slots=True)
class ScalarSample:
    """A number, held as its bits so that NaN equals itself and -0.0 is not 0.0."""

    dtype: DType
    word: int
    varies: bool = False  # Whether code for it should serve other values too.
    declared: Range | None = None  # Which ones, if the call says.

    @staticmethod
    def fits(value: object) -> bool:
        low, high = INDEX.limits
        return isinstance(value, float) or (type(value) in (int, bool) and low <= value <= high)  # type: ignore[operator]

    @staticmethod
    def of(value: float, varies: bool = False, declared: Range | None = None) -> ScalarSample:
        dtype = scalar_dtype(value)
        word = struct.unpack("q", struct.pack("d", value))[0] if dtype.is_floating else int(value)
        return ScalarSample(dtype, word, varies and dtype is not DType.BOOL, declared)

    @property
    def value(self) -> float:
        if self.dtype.is_floating:
            return float(struct.unpack("d", struct.pack("q", self.word))[0])
        return bool(self.word) if self.dtype is DType.BOOL else self.word


@dataclass(frozen=True, slots=True)
class Shaped:
    dtype: DType
    sizes: tuple[ScalarSample, ...]
    strides: tuple[ScalarSample, ...]

    @staticmethod
    def dense(dtype: DType, sizes: Sequence[ScalarSample]) -> Shaped:
        strides, step = [], ScalarSample.of(1)
        for size in reversed(sizes):
            strides.append(step)
            step = ScalarSample.of(step.word * max(size.word, 1), step.varies or size.varies)
        return Shaped(dtype, tuple(sizes), tuple(reversed(strides)))

    @property
    def rank(self) -> int:
        return len(self.sizes)


def sample_call(signature: Signature, choice: Choice) -> tuple[Any, ...]:
    """The arguments of one of the calls that `signature` declares."""
    ranges = signature.ranges()

    def varying(key: str | AnyNumber) -> ScalarSample:
        return ScalarSample.of(choice[key], True, ranges.get(key))

    def convert(value: Any) -> Any:
        if isinstance(value, AnyNumber):
            return varying(value)
        if isinstance(value, AnyTensor):
            sizes = [
                varying(n.name) if isinstance(n, Symbol) else ScalarSample.of(n)
                for n in value.sizes
            ]
            return Shaped.dense(value.dtype, sizes)
        return ScalarSample.of(value) if ScalarSample.fits(value) else value

    sample: tuple[Any, ...] = map_leaves(signature.arguments, convert)
    return sample


def atoms(value: object) -> list[Any]:
    """What `map_leaves` would convert."""
    found: list[Any] = []
    map_leaves(value, found.append)
    return found


def form_of(sample: object) -> Hashable:
    """All that a record's words do not say."""
    match sample:
        case ScalarSample():
            return sample.dtype
        case Shaped():
            return sample.dtype, sample.rank
        case dict():
            return dict, tuple(sample), tuple(map(form_of, sample.values()))
        case list() | tuple():
            return type(sample), tuple(map(form_of, sample))
    return f"{type(sample)} {sample!r}" if is_immutable(sample) else ("object", id(sample))


def width(leaf: ScalarSample | Shaped) -> int:
    return 1 if isinstance(leaf, ScalarSample) else Descriptor.SIZES + 2 * leaf.rank


def layout(sample: object) -> Iterator[tuple[int, ScalarSample | Shaped]]:
    """Each number and tensor, and where it starts in the record."""
    offset = FORM + 1
    for part in atoms(sample):
        if isinstance(part, (ScalarSample, Shaped)):
            yield offset, part
            offset += width(part)


def record_words(sample: object) -> int:
    return 1 + sum(width(leaf) for _, leaf in layout(sample))


def figures(sample: object) -> dict[int, ScalarSample]:
    """The record's numbers, sizes and strides, by position."""
    found: dict[int, ScalarSample] = {}
    for offset, leaf in layout(sample):
        if isinstance(leaf, ScalarSample):
            found[offset] = leaf
        else:
            found.update(enumerate((*leaf.sizes, *leaf.strides), offset + Descriptor.SIZES))
    return found


def with_offsets(sample: object, convert: Callable[[int, Any], Any]) -> Any:
    """`sample` with each number and tensor converted, given where it starts in the record."""
    offsets = (offset for offset, _ in layout(sample))
    return map_leaves(
        sample, lambda x: convert(next(offsets), x) if isinstance(x, (ScalarSample, Shaped)) else x
    )

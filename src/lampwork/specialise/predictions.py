"""Predicts the result of a call to the host from what its node gave when it was interpreted.

A prediction is only a guess. The code that relies on it checks it first.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from lampwork.frontend.constants import is_immutable
from lampwork.hosts.torch.values import is_tensor
from lampwork.ops.symbolic.host_calls import (
    Copied,
    Expected,
    ExpectedTensor,
    NumberForm,
    Prediction,
    Sample,
    TensorForm,
    Unknown,
    forms_in,
)
from lampwork.ops.symbolic.host_objects import HostObject
from lampwork.ops.symbolic.layout import is_dense, stride_order
from lampwork.ops.symbolic.scalars import Size, Sym
from lampwork.ops.symbolic.table import kind_of
from lampwork.ops.symbolic.tensor import Tensor
from lampwork.ops.symbolic.values import Abstract


class Described(NamedTuple):
    """An abstract operand, in the terms in which a `Sample` has a real one."""

    kind: Hashable
    numbers: tuple[Size, ...] = ()


def described(operand: Abstract, tracked: Sequence[Tensor] = ()) -> Described | None:
    """None if too little is known of it to tell one sample from another."""
    if isinstance(operand, Tensor):
        is_tracked = any(x is operand for x in tracked)
        return Described((operand.dtype, operand.rank, is_tracked), operand.shape)
    if isinstance(operand, Sym):
        kind = kind_of(operand)
        return None if kind == "bool" else Described(kind, (operand,) if kind == "int" else ())
    if type(operand) in (int, float):
        return Described(kind_of(operand), (operand,) if type(operand) is int else ())
    if isinstance(operand, (list, tuple)):
        items = [item for x in operand if (item := described(x, tracked)) is not None]
        numbers = tuple(number for item in items for number in item.numbers)
        is_known = len(items) == len(operand)
        return Described(tuple(item.kind for item in items), numbers) if is_known else None
    if isinstance(operand, HostObject):
        real = operand.value
        is_data = isinstance(real, (str, list, tuple, dict)) or is_tensor(real)
        return None if is_data else Described("object", (id(real),))
    return Described(repr(operand)) if is_immutable(operand) else None


def fitting(
    samples: Sequence[Sample], operands: Sequence[Abstract], tracked: Sequence[Tensor] = ()
) -> list[Sample]:
    """The samples with operands of these kinds; and with these constants too, if there are any.
    The `tracked` operands are those that autograd follows."""
    kinds = (described(operand, tracked) for operand in operands)
    known = [(n, x) for n, x in enumerate(kinds) if x is not None]
    alike = [s for s in samples if all(s.kinds[n] == x.kind for n, x in known)]
    constants = [
        (n, place, number)
        for n, x in known
        for place, number in enumerate(x.numbers)
        if isinstance(number, int)
    ]
    equal = [s for s in alike if all(s.numbers[n][place] == x for n, place, x in constants)]
    return equal or alike


def predict(samples: Sequence[Sample], operands: Sequence[Abstract]) -> Prediction | None:
    """None if the samples show no one form that native code can hold."""
    form = samples[0].form
    if form is None or any(sample.form != form for sample in samples):
        return None
    numbers = {
        Copied(n, place): number
        for n, x in enumerate(map(described, operands))
        for place, number in enumerate(x.numbers if x else ())
    }
    # What the samples say of a number that is as it was in all of them is a constant.
    changed = {
        source: seen
        for source, number in numbers.items()
        for seen in [[sample.numbers[source.operand][source.place] for sample in samples]]
        if isinstance(number, Sym) or set(seen) != {number}
    }

    def expected(seen: list[int]) -> Expected:
        source = next((source for source, own in changed.items() if own == seen), None)
        return source or (seen[0] if len(set(seen)) == 1 else Unknown(max(seen)))

    leaves: list[ExpectedTensor | Expected] = []
    parts = (part for part in forms_in(form) if isinstance(part, (TensorForm, NumberForm)))
    for position, part in enumerate(parts):
        rows = [sample.values[position] for sample in samples]
        if isinstance(part, NumberForm):
            leaves.append(Unknown(0) if part.kind is float else expected([row[0] for row in rows]))
            continue
        sizes = tuple(expected([row[dim] for row in rows]) for dim in range(part.rank))
        if (tensor := _laid_out(sizes, rows)) is None:
            return None
        leaves.append(tensor)
    return Prediction(form, tuple(leaves))


def _laid_out(sizes: tuple[Expected, ...], rows: list[tuple[int, ...]]) -> ExpectedTensor | None:
    rank = len(sizes)
    layouts = [(row[:rank], row[rank:]) for row in rows]
    is_fixed = len(set(rows)) == 1
    if is_fixed and all(isinstance(size, int) for size in sizes):
        return ExpectedTensor(sizes, (), layouts[0][1])
    for order in dict.fromkeys([tuple(range(rank)), *(stride_order(s) for _, s in layouts)]):
        if all(is_dense(shape, strides, order) for shape, strides in layouts):
            return ExpectedTensor(sizes, order, None)
    has_one_layout = len({strides for _, strides in layouts}) == 1
    return ExpectedTensor(sizes, (), layouts[0][1]) if has_one_layout else None

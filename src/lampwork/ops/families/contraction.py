"""Sums of products over labelled dims: einsum, and the products that are cases of it."""

from __future__ import annotations

import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cache, reduce
from math import prod
from typing import Any

from lampwork.ir.dtypes import DType
from lampwork.ir.expr import Expr, Reduction, cast
from lampwork.ops import derivatives
from lampwork.ops.families.matmul import matmul, product_type, wide_at
from lampwork.ops.symbolic.emission import check, current, fail, require
from lampwork.ops.symbolic.layout import Sizes, is_dense, row_major, typical
from lampwork.ops.symbolic.primitives import compute, reduce_over
from lampwork.ops.symbolic.scalars import Size, same
from lampwork.ops.symbolic.table import op
from lampwork.ops.symbolic.tensor import Tensor, check_has_dim, wrap_dims
from lampwork.ops.toolkit.elementwise import converted, widened
from lampwork.ops.toolkit.matrices import identity
from lampwork.ops.toolkit.promotion import broadcast_shapes, broadcast_to, check_shape

Labels = Sequence[Hashable]

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


@dataclass(frozen=True, slots=True)
class Factor:
    """A tensor with a label for each dim. A repeated label takes a diagonal."""

    tensor: Tensor
    labels: Labels


def _sizes(factors: Sequence[Factor]) -> dict[Hashable, Size]:
    sizes: dict[Hashable, Size] = {}
    for factor in factors:
        own: dict[Hashable, Size] = {}
        for label, size in zip(factor.labels, factor.tensor.shape, strict=True):
            check_shape("a repeated subscript", [size], [own.setdefault(label, size)])
            (sizes[label],) = broadcast_shapes([[sizes.get(label, 1)], [size]])
    return sizes


def _contract(factors: Sequence[Factor], kept: Labels, layout: Labels = ()) -> Factor:
    """The product of the factors, summed over each label that is not kept."""
    sizes = _sizes(factors)
    summed = [label for label in sizes if label not in kept]
    views = [broadcast_to(f.tensor, [sizes[label] for label in f.labels]) for f in factors]

    def element(*i: Expr) -> Expr:
        def term(*k: Expr) -> Expr:
            index = dict(zip([*kept, *summed], [*i, *k], strict=True))
            pairs = zip(views, factors, strict=True)
            return reduce(
                Expr.__mul__, (wide_at(x, *map(index.__getitem__, f.labels)) for x, f in pairs)
            )

        kind = Reduction.DOT if len(factors) == 2 else Reduction.SUM
        total = reduce_over(kind, [sizes[label] for label in summed], term) if summed else term()
        return cast(total, views[0].dtype)

    order = tuple(map(kept.index, layout or kept))
    return Factor(compute([sizes[label] for label in kept], element, order), kept)


def _labels(term: str, rank: int | None, hidden: int = 0) -> list[Hashable]:
    """A letter, or for a dim under the ellipsis a number that counts from its end."""
    match = _TERM.fullmatch(term)
    if match is None:
        fail(RuntimeError, "{!r} is not a list of subscripts", term)
    before, ellipsis, after = match.groups()
    if rank is not None:
        hidden = rank - len(before + after)
        fits = hidden >= 0 if ellipsis else hidden == 0
        check(fits, RuntimeError, "subscripts {!r} do not fit a tensor with {} dims", term, rank)
    return [*before, *(range(-hidden, 0) if ellipsis else ()), *after]


def _without_private_labels(factor: Factor, wanted: Labels) -> Factor:
    """Summing first over what no other factor has keeps the work to that of a matrix product."""
    kept = [label for label in dict.fromkeys(factor.labels) if label in wanted]
    return factor if len(kept) == len(set(factor.labels)) else _contract([factor], kept)


def _contract_pair(a: Factor, b: Factor, needed: Labels, is_first: bool) -> Factor:
    """Eager leaves a batch of matrices: shared dims, then those of `a`, then those of `b`."""
    a = _without_private_labels(a, [*needed, *b.labels])
    b = _without_private_labels(b, [*needed, *a.labels])
    kept = [label for label in dict.fromkeys(needed) if label in (*a.labels, *b.labels)]
    left, right = (
        {label for label, size in _sizes([x]).items() if not same(size, 1)} for x in (a, b)
    )
    if (left & right) <= set(kept):
        return Factor(_arranged(a, kept) * _arranged(b, kept), kept)
    sides = [label in left for label in kept if label not in left & right]
    if is_first and sides == sorted(sides):  # The other way round then needs no transpose.
        left, right = right, left
    layout = sorted(kept, key=lambda label: (label not in left) * 2 + (label not in right))
    return _contract([a, b], kept, layout)


def _arranged(factor: Factor, kept: Labels) -> Tensor:
    """The factor with its dims in this order: a view, unless one has to be summed."""
    x, sizes = factor.tensor, _sizes([factor])
    if not all(label in kept or same(size, 1) for label, size in sizes.items()):
        return _arranged(_contract([factor], [label for label in kept if label in sizes]), kept)
    steps = list(zip(factor.labels, x.strides, strict=True))
    strides = [sum(stride for own, stride in steps if own == label) for label in kept]
    return x.restride([sizes.get(label, 1) for label in kept], strides)


@op("aten::einsum(str equation, Tensor(a)[] tensors, *, int[]? path=None) -> Tensor(a)")
def einsum(equation: str, tensors: Sequence[Tensor], path: Sizes | None = None) -> Tensor:
    require(isinstance(tensors, list) and tensors, "its operands are a list of unknown length")
    require(len({x.dtype for x in tensors}) == 1, "its operands differ in dtype")
    dtype = product_type(*tensors)
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    terms = inputs.split(",")
    message = "the equation has {} operands, but {} are given"
    check(len(terms) == len(tensors), RuntimeError, message, len(terms), len(tensors))
    factors = [Factor(x, _labels(term, x.rank)) for term, x in zip(terms, tensors, strict=True)]
    sizes = _sizes(factors)
    if not arrow:
        output = "..." + "".join(sorted(c for c in inputs if c.isalpha() and inputs.count(c) == 1))
    kept = _labels(output, None, sum(isinstance(label, int) for label in sizes))
    fits = len(set(kept)) == len(kept) and all(label in sizes for label in kept)
    check(fits, RuntimeError, "each of the subscripts {!r} must name another input dim", output)
    require(dtype.is_inexact or dtype is DType.INT64, "eager's sums would widen its integers")
    result = factors[0]
    if len(factors) == 1 and len(kept) < len(sizes):  # Eager sums, even over dims of size 1.
        return _contract(factors, kept).tensor
    for done, factor in enumerate(factors[1:], 2):
        needed = [*kept, *(label for later in factors[done:] for label in later.labels)]
        result = _contract_pair(result, factor, needed, is_first=done == 2)
    return _arranged(result, kept)


@op("aten::tensordot(Tensor self, Tensor other, int[] dims_self, int[] dims_other) -> Tensor")
def tensordot(a: Tensor, b: Tensor, left: Sizes, right: Sizes) -> Tensor:
    product_type(a, b)
    check(len(left) == len(right), RuntimeError, "dims {} cannot be paired with {}", left, right)
    require(not left or (a.rank and b.rank), "it contracts a 0-dim tensor")
    pairs = dict(zip(wrap_dims(right, b.rank), wrap_dims(left, a.rank), strict=True))
    for j, i in pairs.items():  # Eager sums a dim first if its partner has size 1.
        if same(b.shape[j], 1) and not same(a.shape[i], 1):
            a = a.sum([i], True, dtype=a.dtype)
        elif same(a.shape[i], 1) and not same(b.shape[j], 1):
            b = b.sum([j], True, dtype=b.dtype)
    labels = [pairs.get(dim, a.rank + dim) for dim in range(b.rank)]
    kept = [label for label in (*range(a.rank), *labels) if label not in pairs.values()]
    return _contract([Factor(a, range(a.rank)), Factor(b, labels)], kept).tensor


@op("aten::inner(Tensor self, Tensor other) -> Tensor")
def inner(a: Tensor, b: Tensor) -> Tensor:
    if a.rank == 0 or b.rank == 0:
        return a * b
    check_shape("the second tensor's last dim", b.shape[-1:], a.shape[-1:])
    return tensordot(a, b, [-1], [-1])


@op("aten::bilinear(Tensor input1, Tensor input2, Tensor weight, Tensor? bias=None) -> Tensor")
def bilinear(a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    dtype = product_type(a, b, weight, bias)
    require(dtype.is_floating and a.rank and b.rank, "its inputs are not vectors of floats")
    require(weight.rank == 3 and weight.count != 0, "its weight is not a stack of matrices")
    check_shape("the second input's batch", b.shape[:-1], a.shape[:-1])
    check_shape("the weight", weight.shape, [*weight.shape[:1], a.shape[-1], b.shape[-1]])
    result = einsum("...i,oij,...j->...o", [widened(x) for x in (a, weight, b)])
    if bias is not None:
        check_has_dim(bias, 0)
        check_shape("the bias", bias.shape, weight.shape[:1])
        result = result + bias
    return converted(result, dtype)


@op("aten::kron(Tensor self, Tensor other) -> Tensor")
def kron(a: Tensor, b: Tensor) -> Any:
    require(all(is_dense(x.shape, x.strides, row_major(x.rank)) for x in (a, b)), "it is strided")
    rank = max(a.rank, b.rank)
    left, right = ([*[1] * (rank - x.rank), *x.shape] for x in (a, b))
    blocks = a.view([n for size in left for n in (size, 1)])
    product = blocks * b.view([n for size in right for n in (1, size)])
    return product.reshape([m * n for m, n in zip(left, right, strict=True)])


@op("aten::linalg_multi_dot(Tensor[] tensors) -> Tensor")
def multi_dot(tensors: Sequence[Tensor]) -> Tensor:
    require(isinstance(tensors, list) and 2 <= len(tensors) <= 32, "its chain has another length")
    first, *middle, last = tensors
    fits = {first.rank, last.rank} <= {1, 2} and all(x.rank == 2 for x in middle)
    check(fits, RuntimeError, "a chain holds matrices, with a vector only at either end")
    edges = [prod(first.shape[:-1]), *(x.shape[0] for x in tensors[1:]), prod(last.shape[1:])]
    sizes = list(map(typical, edges))

    @cache
    def cheapest(start: int, stop: int) -> tuple[int, int]:
        """The multiplications that a part of the chain needs, and where it is best split."""
        outer = sizes[start] * sizes[stop]
        costs = (
            (cheapest(start, split)[0] + cheapest(split, stop)[0] + outer * sizes[split], split)
            for split in range(start + 1, stop)[:: -1 if len(tensors) == 3 else 1]
        )
        # On a tie eager takes the first split, but for three matrices the last.
        return min(costs, key=lambda pair: pair[0], default=(0, start))

    def product(start: int, stop: int) -> Tensor:
        split = cheapest(start, stop)[1]
        return (
            tensors[start]
            if split == start
            else matmul(product(start, split), product(split, stop))
        )

    return product(0, len(tensors))


@op("aten::linalg_matrix_power(Tensor self, int n) -> Tensor", "aten::matrix_power")
def matrix_power(x: Tensor, n: Size) -> Tensor:
    check(x.rank >= 2, RuntimeError, "expected matrices, but the shape is {}", list(x.shape))
    check_shape("a square matrix", x.shape[-1:], x.shape[-2:-1])
    if n == 0:
        require(current().substitutes is None, "eager leaves its operand without a gradient")
        return compute(x.shape, identity(x.dtype))
    if n < 0:
        inverse: Tensor = x.linalg_inv()
        if n == -1:
            return inverse
        x, n = inverse, -n
    result = converted(x, x.dtype)
    for bit in bin(n)[3:]:
        result = matmul(result, result)
        result = matmul(result, x) if bit == "1" else result
    return result


derivatives.declare(
    "bilinear einsum inner kron linalg_matrix_power linalg_multi_dot matrix_power tensordot"
)

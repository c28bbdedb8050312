"""Sums, means and maxima over bags of embeddings, and the limit on an embedding's norm."""

from __future__ import annotations

import math
from typing import Any

from lampwork.ir.dtypes import DType
from lampwork.ir.expr import Expr, maximum, select
from lampwork.ops import derivatives
from lampwork.ops.derivatives import zeros
from lampwork.ops.families.factories import filled
from lampwork.ops.families.gathering import check_index_type
from lampwork.ops.families.selection import where
from lampwork.ops.symbolic.emission import check, current, require
from lampwork.ops.symbolic.primitives import check_each, compute
from lampwork.ops.symbolic.scalars import Scalar, Size
from lampwork.ops.symbolic.table import op
from lampwork.ops.symbolic.tensor import Tensor
from lampwork.ops.toolkit.elementwise import converted
from lampwork.ops.toolkit.positions import checked_positions, position_at
from lampwork.ops.toolkit.promotion import check_shape, promote_types

_SUM, _MEAN, _MAX = range(3)


def _bag_of_each(offsets: Tensor, count: Size) -> Any:
    def ascends(i: Expr) -> Expr:
        own, before = position_at(offsets, i), position_at(offsets, maximum(i - 1, 0))
        return select(i.eq(0), own.eq(0), before <= own) & (own <= count)

    message = "offsets must ascend from 0, and be at most {}"
    check_each(offsets.shape, ascends, RuntimeError, message, count)
    starts = zeros([count + 1], DType.INT64).index_add(
        0, offsets, filled(offsets.shape, 1, DType.INT64)
    )
    return starts.narrow(0, 0, count).cumsum(0) - 1


def _maxima(weight: Tensor, rows: Tensor, bags: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
    """Each bag's greatest values, and the first of its rows to hold each. As in eager, a NaN counts
    only in the row that opens its bag."""
    shape, count = (sizes.count + 1, weight.shape[1]), rows.count
    values, owners = (
        weight.detach().index_select(0, rows),
        bags.unsqueeze(1).expand([count, shape[1]]),
    )
    numbers, steps = where(values.isnan(), -math.inf, values), compute([count], lambda i: i)
    peaks = filled(shape, -math.inf, weight.dtype).scatter_reduce(0, owners, numbers, "amax")
    starts = filled(shape[:1], count, DType.INT64).scatter_reduce(0, bags, steps, "amin")
    opens_bag = starts.index_select(0, bags).eq(steps).unsqueeze(1)
    is_peak = values.eq(peaks.index_select(0, bags)) | (values.isnan() & opens_bag)
    places = where(is_peak, steps.unsqueeze(1), count - 1)
    firsts = filled(shape, count - 1, DType.INT64).scatter_reduce(0, owners, places, "amin")
    is_filled = sizes.unsqueeze(1) > 0
    chosen = where(is_filled, rows.take(firsts.narrow(0, 0, sizes.count)), 0)
    return where(is_filled, weight.gather(0, chosen), 0), chosen


@op(
    "aten::embedding_bag(Tensor weight, Tensor indices, Tensor offsets,"
    " bool scale_grad_by_freq=False, int mode=0, bool sparse=False,"
    " Tensor? per_sample_weights=None, bool include_last_offset=False, int? padding_idx=None)"
    " -> (Tensor, Tensor, Tensor, Tensor)"
)
def embedding_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    by_frequency: bool,
    mode: Size,
    sparse: bool,
    factors: Tensor | None,
    has_end: bool,
    padding: Size | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    dtype, count = weight.dtype, indices.count
    require(dtype in (DType.FLOAT32, DType.FLOAT64), f"it has no native form for {dtype}")
    require((weight.rank, indices.rank, offsets.rank) == (2, 1, 1), "its tensors have unusual dims")
    require((weight.count != 0) & (offsets.count != 0) & (count != 0), "it is empty")
    require(_SUM <= mode <= _MAX and (factors is None or mode == _SUM), "its mode is unknown")
    if current().substitutes is not None:
        require(not (by_frequency or sparse), "its gradient is sparse or scaled by frequency")
        require(not has_end or mode != _SUM, "its other results change shape in training")
    check_index_type(indices)
    check_index_type(offsets)
    (height, width), number = weight.shape, offsets.count - has_end
    rows, owners = checked_positions(indices, height, RuntimeError), _bag_of_each(offsets, count)
    # What is left out goes to one more bag, as does anything after the last offset.
    bags = owners
    if padding is not None:
        check((padding >= -height) & (padding < height), RuntimeError, "no row is {}", padding)
        bags = where(rows.eq(padding % height), number, owners)
    sizes = zeros([number + 1], DType.INT64).index_add(0, bags, filled([count], 1, DType.INT64))
    sizes = chosen = sizes.narrow(0, 0, number)
    if mode == _MAX:
        result, chosen = _maxima(weight, rows, bags, sizes)
    else:
        terms = weight.index_select(0, rows)
        if factors is not None:
            check(factors.dtype is dtype, RuntimeError, "the weights differ in dtype")
            check_shape("per_sample_weights", factors.shape, indices.shape)
            terms = terms * factors.unsqueeze(1)
        result = zeros((number + 1, width), dtype).index_add(0, bags, terms).narrow(0, 0, number)
    if mode == _MEAN:
        result = result / sizes.clamp_min(1).unsqueeze(1)
    if mode == _SUM:
        # The other results are for eager's backward, and a sum leaves out what that does not need.
        sizes = chosen = zeros(offsets.shape, DType.INT64)
        steps = [weight.strides[1], *(factors.strides if factors is not None else ())]
        if dtype is DType.FLOAT32 and padding is None and all(step == 1 for step in steps):
            owners = zeros([0], DType.INT64)
    index_type = promote_types(indices.dtype, offsets.dtype)
    owners, sizes, chosen = (converted(x, index_type) for x in (owners, sizes, chosen))
    return converted(result, dtype), owners, sizes, chosen


@op(
    "aten::embedding_renorm_(Tensor(a!) self, Tensor indices, float max_norm, float norm_type)"
    " -> Tensor(a!)"
)
def embedding_renorm_(weight: Tensor, indices: Tensor, most: Scalar, order: Scalar) -> Any:
    """Shorten the rows that are about to be looked up."""
    require(weight.rank == 2 and weight.dtype.is_floating, "it is no table of floats")
    require(not weight.dtype.is_half, f"it has no native form for {weight.dtype}")
    check_index_type(indices)
    places = checked_positions(indices.flatten(), weight.shape[0], IndexError, from_end=True)
    rows = weight.index_select(0, places)
    norms = rows.norm(order, [1], True).to(DType.FLOAT64)
    factors = where(norms > most, most / (norms + 1e-7), 1.0).to(weight.dtype)
    return weight.index_copy_(0, places, rows * factors)


derivatives.declare("embedding_bag", gives_statistics=True, once=True)

"""Scaled dot-product attention."""

from __future__ import annotations

import math
from itertools import pairwise
from typing import Any

from lampwork.ir.dtypes import DType
from lampwork.ir.expr import BOOL, Op, apply, as_expr
from lampwork.ops import derivatives
from lampwork.ops.derivatives import Call
from lampwork.ops.families.joining import joined
from lampwork.ops.families.selection import where
from lampwork.ops.families.softmax import safe_softmax
from lampwork.ops.families.views import window
from lampwork.ops.symbolic import table
from lampwork.ops.symbolic.emission import check, current, decided, require
from lampwork.ops.symbolic.layout import preserved_order, typical
from lampwork.ops.symbolic.primitives import compute, kept
from lampwork.ops.symbolic.scalars import FLOAT, Scalar, Size, same, wrap
from lampwork.ops.symbolic.table import op
from lampwork.ops.symbolic.tensor import Tensor
from lampwork.ops.toolkit.elementwise import as_type, converted, widened
from lampwork.ops.toolkit.products import in_bfloat16, matrix_sums
from lampwork.ops.toolkit.promotion import broadcast_to, floating_type, working_type

# Shorter queries than this are not worth cutting into blocks that skip the later keys.
_FEWEST_QUERIES, _MOST_BLOCKS = 192, 8
# With fewer queries than this, rounding to bfloat16 costs more than its products save.
_FEWEST_ROUNDED = 64


def _shared_heads(query: Tensor, key: Tensor, value: Tensor) -> list[Size]:
    """How many heads the keys and values have, and how many query heads share each."""
    require(min(query.rank, key.rank, value.rank) >= 3 and key.shape[-3] != 0, "it has no heads")
    heads, own = query.shape[-3], key.shape[-3]
    require(own == value.shape[-3], "its keys and values differ in their heads")
    check(heads % own == 0, RuntimeError, "{} query heads cannot share {} heads", heads, own)
    return [own, heads // own]


def _is_fused(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, share_heads: bool
) -> bool:
    """Whether eager uses its fused kernel, which lays its result out like the query."""
    alike = 1 if share_heads else 2
    return (
        all(x.rank == 4 and same(x.strides[-1], 1) for x in (query, key, value))
        and query.shape[:alike] == key.shape[:alike] == value.shape[:alike]
        and query.shape[-1] == value.shape[-1]
        and (mask is None or mask.rank in (2, 4))
    )


def _bias(mask: Tensor, dtype: DType) -> Tensor:
    return as_type(where(mask, 0.0, -math.inf) if mask.dtype is BOOL else mask, working_type(dtype))


def _multiplies_bfloat16(x: Tensor) -> bool:
    return x.dtype is DType.BFLOAT16 and current().substitutes is None


def _is_lowered(query: Tensor) -> bool:
    """Whether the user has asked for less than float32 here, and it pays to round."""
    is_long = typical(query.shape[-2]) >= _FEWEST_ROUNDED
    is_plain = query.dtype is DType.FLOAT32 and current().substitutes is None
    return query.buffer.is_lowered and is_plain and is_long


def _scores(query: Tensor, key: Tensor, scale: Scalar) -> Tensor:
    if _multiplies_bfloat16(query):
        sums = matrix_sums(query, key.transpose(-2, -1), DType.FLOAT32)
    else:
        sums = widened(query) @ widened(key).transpose(-2, -1)
    scores: Tensor = sums * scale
    return scores


def _weighed(scores: Tensor, value: Tensor) -> Tensor:
    weights = safe_softmax(scores, [scores.rank - 1])
    if _multiplies_bfloat16(value) and typical(scores.shape[-2]) >= _FEWEST_ROUNDED:
        return matrix_sums(in_bfloat16(weights), value, DType.FLOAT32)
    result: Tensor = weights @ widened(value)
    return result


def _earlier(scores: Tensor, first: Size = 0) -> Tensor:
    return compute(scores.shape[-2:], lambda row, column: column <= row + first)


def _causal(query: Tensor, key: Tensor, value: Tensor, scale: Scalar) -> Tensor:
    """As eager's fused kernel, which overwrites a later key's score, so even a NaN there is not
    seen. Each block of queries meets only the keys up to its end."""
    length = query.shape[-2]
    count = min(typical(length) // _FEWEST_QUERIES, _MOST_BLOCKS)
    is_whole = count < 2 or current().substitutes is not None or not same(length, key.shape[-2])
    count = 1 if is_whole or not decided(length >= 2 * _FEWEST_QUERIES) else count
    parts = []
    for start, stop in pairwise([length // count * n for n in range(count)] + [length]):
        keys, values = (window(x, x.rank - 2, 0, stop) if count > 1 else x for x in (key, value))
        scores = _scores(window(query, query.rank - 2, start, stop - start), keys, scale)
        parts.append(_weighed(where(_earlier(scores, start), scores, -math.inf), values))
    return joined(parts, query.rank - 2) if count > 1 else parts[0]


def _with_dropout(
    call: Call,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: Scalar,
    is_causal: bool,
    scale: Scalar | None,
    share_heads: bool,
) -> Any:
    """Eager has no fused kernel for this, and drops elements of the whole matrix of weights."""
    if dropout == 0:
        return NotImplemented
    dtype = _checked_type(query, key, value, mask, is_causal)
    require(dropout > 0, "its probability is negative")
    working = working_type(dtype)
    if share_heads:
        _, sharing = _shared_heads(query, key, value)
        key, value = (call("aten::repeat_interleave", x, int(sharing), -3) for x in (key, value))
    query, key, value = (call("aten::to", x, working) for x in (query, key, value))
    scale = 1 / math.sqrt(int(query.shape[-1])) if scale is None else scale
    scores = call("aten::matmul", query, call("aten::transpose", key, -2, -1))
    scores = call("aten::mul", scores, scale)
    if is_causal:
        sizes = [call("aten::size", scores, dim) for dim in (-2, -1)]
        mask = call("aten::tril", call("aten::ones", sizes, dtype=BOOL))
    if mask is not None:
        require(mask.dtype in (BOOL, dtype, working), "its mask has another dtype")
        bias = call("aten::where", mask, 0.0, -math.inf) if mask.dtype is BOOL else mask
        bias = call("aten::expand_as", call("aten::to", bias, working), scores)
        scores = call("aten::add", scores, bias)
    weights = call("aten::contiguous", call("aten::_safe_softmax", scores, -1))
    kept = call("aten::dropout", weights, dropout, True)
    return call("aten::to", call("aten::matmul", kept, value), dtype)


def _checked_type(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool
) -> DType:
    dtype = floating_type(query, key, value)
    check(min(query.rank, key.rank, value.rank) >= 2, RuntimeError, "attention needs matrices")
    require(query.count * key.count * value.count != 0, "it attends over nothing")
    require(mask is None or not is_causal, "it is causal and has a mask too")
    return dtype


@op(
    "aten::scaled_dot_product_attention(Tensor query, Tensor key, Tensor value,"
    " Tensor? attn_mask=None, float dropout_p=0.0, bool is_causal=False, *, float? scale=None,"
    " bool enable_gqa=False) -> Tensor"
)
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: Scalar,
    is_causal: bool,
    scale: Scalar | None,
    share_heads: bool,
) -> Tensor:
    if dropout != 0:
        options = mask, dropout, is_causal, scale, share_heads
        dropped: Tensor = _with_dropout(table.call, query, key, value, *options)
        return dropped
    dtype = _checked_type(query, key, value, mask, is_causal)
    heads = _shared_heads(query, key, value) if share_heads else None
    is_fused = _is_fused(query, key, value, mask, share_heads)
    order = preserved_order(query.shape, query.strides) if is_fused else None
    if scale is None:
        scale = wrap(1 / apply(Op.SQRT, as_expr(query.shape[-1], FLOAT)))
    if _is_lowered(query):
        query, key, value = (kept(in_bfloat16(x)) for x in (query, key, value))
    if heads:
        query, key, value = query.unflatten(-3, heads), key.unsqueeze(-3), value.unsqueeze(-3)
    if is_causal and is_fused:
        result = _causal(query, key, value, scale)
    else:
        scores = _scores(query, key, scale)
        if (mask := _earlier(scores) if is_causal else mask) is not None:
            require(mask.dtype in (BOOL, dtype, scores.dtype), "its mask has another dtype")
            shape = (scores.flatten(-4, -3) if heads else scores).shape
            bias = broadcast_to(_bias(mask, dtype), shape)
            scores = scores + (bias.unflatten(-3, heads) if heads else bias)
        result = _weighed(scores, value)
    return converted(result.flatten(-4, -3) if heads else result, dtype, order)


derivatives.COMPOSITES["aten::scaled_dot_product_attention"] = _with_dropout
derivatives.declare("scaled_dot_product_attention")

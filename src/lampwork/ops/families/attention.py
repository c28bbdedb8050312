"""Scaled dot-product attention."""

from __future__ import annotations

import math

from lampwork.ir.dtypes import DType
from lampwork.ir.expr import BOOL, apply, as_expr
from lampwork.ops.elementwise import as_type, converted, widened
from lampwork.ops.families.selection import where
from lampwork.ops.families.softmax import safe_softmax
from lampwork.ops.layout import preserved_order
from lampwork.ops.primitives import compute
from lampwork.ops.promotion import broadcast_to, floating_type
from lampwork.ops.scalars import FLOAT, Scalar, same, wrap
from lampwork.ops.table import op
from lampwork.ops.tensor import Tensor
from lampwork.ops.trace import check, require


def _share_heads(x: Tensor, query: Tensor) -> Tensor:
    """Keys or values with each head repeated for the query heads that share it."""
    require(min(x.rank, query.rank) >= 3 and x.shape[-3] != 0, "it has no heads")
    heads, own = query.shape[-3], x.shape[-3]
    check(heads % own == 0, RuntimeError, "{} query heads cannot share {} heads", heads, own)
    repeated = broadcast_to(x.unsqueeze(-3), [*x.shape[:-2], heads // own, *x.shape[-2:]])
    result: Tensor = repeated.flatten(-4, -3)
    return result


def _is_fused(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    """Whether eager uses its fused kernel, which lays its result out like the query."""
    return (
        all(x.rank == 4 and same(x.strides[-1], 1) for x in (query, key, value))
        and query.shape[:2] == key.shape[:2] == value.shape[:2]
        and query.shape[-1] == value.shape[-1]
        and (mask is None or mask.rank in (2, 4))
    )


def _masked(scores: Tensor, mask: Tensor, dtype: DType) -> Tensor:
    require(mask.dtype in (BOOL, dtype, scores.dtype), "its mask has another dtype")
    bias = where(mask, 0.0, -math.inf) if mask.dtype is BOOL else mask
    return scores + broadcast_to(as_type(bias, scores.dtype), scores.shape)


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
    dtype = floating_type(query, key, value)
    require(dropout == 0, "it draws random numbers")
    check(min(query.rank, key.rank, value.rank) >= 2, RuntimeError, "attention needs matrices")
    require(query.count * key.count * value.count != 0, "it attends over nothing")
    require(mask is None or not is_causal, "it is causal and has a mask too")
    if share_heads:
        key, value = _share_heads(key, query), _share_heads(value, query)
    if scale is None:
        scale = wrap(1 / apply("sqrt", as_expr(query.shape[-1], FLOAT)))
    scores = (widened(query) @ widened(key).transpose(-2, -1)) * scale
    is_fused = _is_fused(query, key, value, mask)
    if is_causal:
        # The fused kernel overwrites a later key's score, so even a NaN there is not seen.
        earlier = compute(scores.shape[-2:], lambda row, column: column <= row)
        scores = where(earlier, scores, -math.inf) if is_fused else _masked(scores, earlier, dtype)
    elif mask is not None:
        scores = _masked(scores, mask, dtype)
    result = safe_softmax(scores, [scores.rank - 1]) @ widened(value)
    order = preserved_order(query.shape, query.strides) if is_fused else None
    return converted(result, dtype, order)

"""The fused operators that torch's attention modules use in inference, restated as formulas."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F


def attention(
    query: Any,
    key: Any,
    value: Any,
    width: Any,
    heads: Any,
    weight: Any,
    bias: Any,
    out_weight: Any,
    out_bias: Any,
    mask: Any = None,
    need_weights: Any = True,
    average_attn_weights: Any = True,
    mask_type: Any = None,
) -> Any:
    """Whatever is not zero in `mask` is masked. Its type 1 is by batch and key."""
    if not _is_ordinary(query) or query is not key or key is not value:
        return torch.ops.aten._native_multi_head_attention(
            query, key, value, width, heads, weight, bias, out_weight, out_bias, mask,
            need_weights, average_attn_weights, mask_type,
        )  # fmt: skip
    batch, length, _ = query.shape
    q, k, v = F.linear(query, weight, bias).view(batch, length, 3, heads, -1).permute(2, 0, 3, 1, 4)
    scores = (q * (1 / math.sqrt(width // heads))) @ k.mT
    if mask is not None:
        hidden = mask.view(batch, 1, 1, length) if mask_type == 1 else mask
        scores = scores.masked_fill(hidden != 0, -math.inf)
    shares = scores.softmax(-1)
    mixed = F.linear((shares @ v).transpose(1, 2).flatten(2), out_weight, out_bias)
    if not need_weights:
        return mixed, None
    return mixed, shares.mean(1) if average_attn_weights else shares


def encoder_layer(
    x: Any,
    width: Any,
    heads: Any,
    weight: Any,
    bias: Any,
    out_weight: Any,
    out_bias: Any,
    use_gelu: Any,
    norm_first: Any,
    eps: Any,
    scale_1: Any,
    shift_1: Any,
    scale_2: Any,
    shift_2: Any,
    weight_1: Any,
    bias_1: Any,
    weight_2: Any,
    bias_2: Any,
    mask: Any = None,
    mask_type: Any = None,
) -> Any:
    projections = (width, heads, weight, bias, out_weight, out_bias)
    if not _is_ordinary(x):
        return torch.ops.aten._transformer_encoder_layer_fwd(
            x, width, heads, weight, bias, out_weight, out_bias, use_gelu, norm_first, eps, scale_1,
            shift_1, scale_2, shift_2, weight_1, bias_1, weight_2, bias_2, mask, mask_type,
        )  # fmt: skip
    y = F.layer_norm(x, [width], scale_1, shift_1, eps) if norm_first else x
    x = attention(y, y, y, *projections, mask, False, True, mask_type)[0] + x
    if norm_first:
        y = F.layer_norm(x, [width], scale_2, shift_2, eps)
    else:
        x = y = F.layer_norm(x, [width], scale_1, shift_1, eps)
    y = F.linear(y, weight_1, bias_1)
    x = F.linear(F.gelu(y) if use_gelu else y.relu(), weight_2, bias_2) + x
    return x if norm_first else F.layer_norm(x, [width], scale_2, shift_2, eps)


def _is_ordinary(x: Any) -> Any:
    is_dense = x.is_cpu and not x.is_nested
    return is_dense and x.numel() > 0 and not torch.is_autocast_enabled("cpu")


def descendants(module: Any) -> Any:
    """`module.modules()`, for a caller to whom a module that comes twice makes no difference."""
    found = [module]
    for child in module._modules.values():
        if child is not None:
            found += descendants(child)
    return found

"""The fused operators that torch's attention modules use in inference, restated as formulas."""

from __future__ import annotations

import math
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F

from lampwork.frontend.python.prelude import has_class, has_forward_hooks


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
    mixed = attention(y, y, y, *projections, mask, False, True, mask_type)[0]
    x = (mixed + x).type_as(mixed)  # torch adds in place, which matters under autocast.
    if norm_first:
        y = F.layer_norm(x, [width], scale_2, shift_2, eps)
    else:
        x = y = F.layer_norm(x, [width], scale_1, shift_1, eps)
    y = F.linear(y, weight_1, bias_1)
    x = F.linear(F.gelu(y) if use_gelu else y.relu(), weight_2, bias_2) + x
    return x if norm_first else F.layer_norm(x, [width], scale_2, shift_2, eps)


def encoder(
    self: Any, src: Any, mask: Any = None, src_key_padding_mask: Any = None, is_causal: Any = None
) -> Any:
    """`TransformerEncoder.forward`. Where all padding comes last, that runs its layers on a nested
    tensor, and so gives zeros for the padding. Here they run on the dense one."""
    padding = src_key_padding_mask
    if mask is not None or is_causal or not _would_nest(self, src, padding):
        return _encoder_as_written(self, src, mask, padding, is_causal)
    lengths = (~padding).sum(1, keepdim=True)
    trailing = torch.arange(src.size(1)) >= lengths
    dropped = trailing & (trailing == padding).all() if self.mask_check else trailing
    padding = padding if self.mask_check else trailing
    output = src.masked_fill(dropped[..., None], 0)
    for layer in self.layers:
        output = layer(output, src_mask=None, is_causal=False, src_key_padding_mask=padding)
    output = output.masked_fill(dropped[..., None], 0)
    return output if self.norm is None else self.norm(output)


def _would_nest(encoder: Any, src: Any, padding: Any) -> Any:
    """Whether torch is sure to, for some masks, with nothing but its own layers to see it."""
    if padding is None or padding.dtype != torch.bool or src.dim() != 3 or not _is_ordinary(src):
        return False
    if not getattr(encoder, "use_nested_tensor", False) or padding.shape != src.shape[:2]:
        return False
    if not torch.backends.mha.get_fastpath_enabled() or not hasattr(encoder, "mask_check"):
        return False
    for layer in encoder.layers:
        if layer.training or not has_class(layer, torch.nn.TransformerEncoderLayer):
            return False
        for part in descendants(layer):
            if has_forward_hooks(part):
                return False
            if torch.is_grad_enabled() and any(
                weight is not None and weight.requires_grad for weight in part._parameters.values()
            ):
                return False
    return not (torch.is_grad_enabled() and src.requires_grad)


# A copy, which is not taken for the method that `encoder` stands in for.
_FORWARD = torch.nn.TransformerEncoder.forward
_encoder_as_written = FunctionType(_FORWARD.__code__, _FORWARD.__globals__)


def _is_ordinary(x: Any) -> Any:
    return x.is_cpu and not x.is_nested and x.numel() > 0


def descendants(module: Any) -> Any:
    """`module.modules()`, for a caller to whom a module that comes twice makes no difference."""
    found = [module]
    for child in module._modules.values():
        if child is not None:
            found += descendants(child)
    return found

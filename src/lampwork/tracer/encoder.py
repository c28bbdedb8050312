"""What `nn.TransformerEncoder` gives for a padded batch in inference, as ordinary operators.

There eager code packs the batch into a nested tensor, and so gives zeros at the padding. Under any
mode, the tracer's included, it takes its other path, which leaves numbers there.
"""

from __future__ import annotations

from collections.abc import Callable

import torch

from lampwork.frontend.python.prelude import has_forward_hooks
from lampwork.frontend.python.prelude_attention import descendants
from lampwork.tracer.tape import Tape


def encode(
    tape: Tape,
    forward: Callable[..., torch.Tensor],
    encoder: torch.nn.TransformerEncoder,
    src: torch.Tensor,
    mask: torch.Tensor | None = None,
    src_key_padding_mask: torch.Tensor | None = None,
    is_causal: bool | None = None,
) -> torch.Tensor:
    if mask is None and src_key_padding_mask is not None and _would_pack(encoder, src):
        padding = src_key_padding_mask.to(torch.bool)
        if not (padding[:, :-1] & ~padding[:, 1:]).any():  # All of it is at the ends of the rows.
            for layer in encoder.layers:
                src = layer(src, src_key_padding_mask=padding)
            src = src.masked_fill(padding[..., None], 0.0)
            return src if encoder.norm is None else encoder.norm(src)
        if not getattr(encoder, "mask_check", True):
            tape.give_up("an encoder that does not check its mask is given padding within a row")
    return forward(encoder, src, mask, src_key_padding_mask, is_causal)


def encode_layer(
    forward: Callable[..., torch.Tensor],
    layer: torch.nn.TransformerEncoderLayer,
    src: torch.Tensor,
    *args: object,
    **kwargs: object,
) -> torch.Tensor:
    """Under autocast, eager's fused operator keeps even the residual stream in the lower dtype."""
    if torch.is_autocast_enabled("cpu") and src.dtype is torch.float32 and _would_fuse(layer, src):
        src = src.to(torch.get_autocast_dtype("cpu"))
    return forward(layer, src, *args, **kwargs)


def _would_fuse(layer: torch.nn.TransformerEncoderLayer, src: torch.Tensor) -> bool:
    attention = layer.self_attn
    fits = attention.batch_first and attention.in_proj_bias is not None
    fits = fits and layer.activation_relu_or_gelu and layer.norm1.eps == layer.norm2.eps
    is_hooked = any(map(has_forward_hooks, descendants(layer)))
    return bool(fits) and attention.num_heads % 2 == 0 and not is_hooked and _infers(layer, src)


def _would_pack(encoder: torch.nn.TransformerEncoder, src: torch.Tensor) -> bool:
    return getattr(encoder, "use_nested_tensor", False) and _infers(encoder.layers[0], src)


def _infers(layer: torch.nn.TransformerEncoderLayer, src: torch.Tensor) -> bool:
    """What both of torch's fast paths ask of a call."""
    if layer.training or src.dim() != 3 or not torch.backends.mha.get_fastpath_enabled():
        return False
    attention = layer.self_attn
    parts = attention.out_proj, layer.norm1, layer.norm2, layer.linear1, layer.linear2
    weights = [attention.in_proj_weight, attention.in_proj_bias]
    weights += (weight for part in parts for weight in (part.weight, part.bias))
    return not (torch.is_grad_enabled() and any(x.requires_grad for x in (src, *weights)))

"""What `nn.TransformerEncoder` gives for a padded batch in inference, as ordinary operators.

There eager code packs the batch into a nested tensor, and so gives zeros at the padding. Under any
mode, the tracer's included, it takes its other path, which leaves numbers there.
"""

from __future__ import annotations

from collections.abc import Callable

import torch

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
    if mask is None and src_key_padding_mask is not None and _would_pack(tape, encoder, src):
        padding = src_key_padding_mask.to(torch.bool)
        if not (padding[:, :-1] & ~padding[:, 1:]).any():  # All of it is at the ends of the rows.
            for layer in encoder.layers:
                src = layer(src, src_key_padding_mask=padding)
            src = src.masked_fill(padding[..., None], 0.0)
            return src if encoder.norm is None else encoder.norm(src)
        if not getattr(encoder, "mask_check", True):
            tape.give_up("an encoder that does not check its mask is given padding within a row")
    return forward(encoder, src, mask, src_key_padding_mask, is_causal)


def _would_pack(tape: Tape, encoder: torch.nn.TransformerEncoder, src: torch.Tensor) -> bool:
    first = encoder.layers[0]
    if first.training or not getattr(encoder, "use_nested_tensor", False) or src.dim() != 3:
        return False
    tape.depends_on_autocast = True
    if not torch.backends.mha.get_fastpath_enabled():
        return False
    attention = first.self_attn
    parts = attention.out_proj, first.norm1, first.norm2, first.linear1, first.linear2
    weights = [attention.in_proj_weight, attention.in_proj_bias]
    weights += (weight for part in parts for weight in (part.weight, part.bias))
    return not (torch.is_grad_enabled() and any(x.requires_grad for x in (src, *weights)))

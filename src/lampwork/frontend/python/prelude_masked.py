"""The one helper of `torch.masked` that does not compile as it is, since it defines a class."""

from __future__ import annotations

from typing import Any

import torch
from torch.masked import MaskedTensor

from lampwork.frontend.python.prelude import has_class
from lampwork.hosts.torch import internals


def with_neutral_elements(reduction: Any, x: Any, mask: Any, *args: Any) -> Any:
    """`x`, with what the mask leaves out replaced by a value that the reduction ignores."""
    if has_class(x, MaskedTensor):
        return masked_tensor_in_python(reduction, x, mask, *args)
    if mask is None:
        return x
    kept = internals.broadcast_mask(x, mask=mask)
    return internals.where_masked(kept, x, internals.neutral_element(reduction, x, *args))


def masked_tensor_in_python(reduction: str, *args: Any) -> Any:
    return internals.with_neutral_elements(getattr(torch.masked, reduction), *args)


masked_tensor_in_python._torchscript_modifier = "ignore"  # type: ignore[attr-defined]

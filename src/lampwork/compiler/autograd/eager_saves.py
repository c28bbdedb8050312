"""Asks torch which tensors an operator saves for its backward, by running it on zeros."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import torch

from lampwork.autodiff import OTHER
from lampwork.autodiff.steps import Step
from lampwork.errors import NotNative
from lampwork.hosts.torch import operators
from lampwork.hosts.torch.values import to_torch
from lampwork.ir.expr import as_expr
from lampwork.ir.hints import exact_hint, hint
from lampwork.ops.symbolic.lists import NativeList
from lampwork.ops.symbolic.tensor import Tensor
from lampwork.ops.symbolic.values import parts


def saved_by_eager(step: Step, tracked: Sequence[int]) -> list[int] | None:
    """Places among its operands and then its results, or OTHER for a tensor that is neither.
    None if torch does not take the stand-ins, as where their sizes depend on data."""
    if any(isinstance(x, NativeList) for x in step.operands):
        return []
    saved: list[Any] = []
    noting = torch.autograd.graph.saved_tensors_hooks(
        lambda x: saved.append(x.untyped_storage()), lambda packed: packed
    )
    try:
        with torch.inference_mode(False), torch.enable_grad(), noting:
            values = [_stand_in(x, n in tracked) for n, x in enumerate(step.operands)]
            with warnings.catch_warnings(action="ignore"):
                results = operators.run(step.kind, *step.bind(values))
    except (NotNative, RuntimeError, IndexError, ValueError):
        return None
    values += [y for y in parts(results) if isinstance(y, torch.Tensor)]
    memory = [x.untyped_storage() if isinstance(x, torch.Tensor) else None for x in values]
    return [memory.index(storage) if storage in memory else OTHER for storage in saved]


def _stand_in(x: Any, is_tracked: bool) -> Any:
    if not isinstance(x, Tensor):
        return exact_hint(x.expr)
    shape, strides = ([hint(as_expr(n)) for n in sizes] for sizes in (x.shape, x.strides))
    zeros = torch.empty_strided(shape, strides, dtype=to_torch(x.dtype), device="cpu")
    zeros.untyped_storage().fill_(0)
    return zeros.requires_grad_(is_tracked)

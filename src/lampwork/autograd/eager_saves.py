"""Asks torch which tensors an operator saves for its backward, by running it on zeros."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import torch

from lampwork.autodiff import EagerSaves
from lampwork.autodiff.steps import Step
from lampwork.errors import NotNative
from lampwork.hosts.torch import operators
from lampwork.hosts.torch.values import to_torch
from lampwork.ir.expr import as_expr
from lampwork.ir.hints import exact_hint, hint
from lampwork.ops.symbolic.lists import NativeList
from lampwork.ops.symbolic.scalars import Sym
from lampwork.ops.symbolic.tensor import Tensor
from lampwork.ops.symbolic.values import Leaf, parts


def saved_by_eager(step: Step, tracked: Sequence[int]) -> EagerSaves | None:
    """None if torch does not take the stand-ins, as where their sizes depend on data."""
    # To run a draw would move the generator on, and a sample's backward needs nothing.
    if step.draws or any(isinstance(x, NativeList) for x in step.operands):
        return EagerSaves(False, set(), set(), lambda _: False)
    if (trial := _run(step, tracked)) is None:
        return None
    saves_others = bool(trial.others)

    @cache
    def keeps_work_on(place: int) -> bool:
        """A NaN in the operand shows in whatever is computed from it."""
        if not saves_others:
            return False
        again = _run(step, tracked, spoilt=place)
        return again is None or any(x.isnan().any() for x in again.others)

    return EagerSaves(saves_others or bool(trial.places), trial.places, trial.held, keeps_work_on)


class _Trial(NamedTuple):
    places: set[int]
    held: set[int]
    others: list[torch.Tensor]  # What it saves that is neither an operand nor a result.


def _run(step: Step, tracked: Sequence[int], spoilt: int | None = None) -> _Trial | None:
    saved: list[torch.Tensor] = []
    noting = torch.autograd.graph.saved_tensors_hooks(saved.append, lambda packed: packed)
    try:
        with torch.inference_mode(False), torch.enable_grad(), noting:
            operands = enumerate(step.operands)
            values = [_stand_in(x, n in tracked, n == spoilt) for n, x in operands]
            with warnings.catch_warnings(action="ignore"):
                results = operators.run(step.kind, *step.call.bind(values))
    except (NotNative, RuntimeError, IndexError, ValueError):
        return None
    held = {n for n, x in enumerate(values) if any(x is y for y in saved)}
    values += [y for y in parts(results) if isinstance(y, torch.Tensor)]
    memory = [x.untyped_storage() if isinstance(x, torch.Tensor) else None for x in values]
    places = {memory.index(x.untyped_storage()) for x in saved if x.untyped_storage() in memory}
    others = [x.detach() for x in saved if x.untyped_storage() not in memory]
    saved.clear()  # The results' histories hold this list, and it holds them.
    return _Trial(places, held, others)


def _stand_in(x: Leaf, is_tracked: bool, is_spoilt: bool) -> object:
    if not isinstance(x, Tensor):
        assert isinstance(x, Sym)
        return exact_hint(x.expr)
    shape, strides = ([hint(as_expr(n)) for n in sizes] for sizes in (x.shape, x.strides))
    tensor = torch.empty_strided(shape, strides, dtype=to_torch(x.dtype), device="cpu")
    # A float of any width whose bits are all set is a NaN.
    tensor.untyped_storage().fill_(255 if is_spoilt and x.dtype.is_inexact else 0)
    return tensor.requires_grad_(is_tracked)

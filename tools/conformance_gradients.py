"""Compares the gradients of one operator sample with eager's, for `conformance.py --gradients`.

Each sample is tried with its own values, and again with values from small sets, which makes ties
and lands on the kinks. The second order is taken natively, by differentiating a scripted gradient.
"""

import re
import textwrap
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any
from unittest import mock

import torch
from conformance_cases import Case, is_plain
from conformance_results import Outcome
from torch.testing._internal.opinfo.core import OpInfo
from torch.utils._pytree import tree_leaves

import lampwork as lw
from lampwork.compiler.autograd.replay import Replay
from lampwork.dispatch.executor import observed
from lampwork.runtime.variants import Variant

EDGES = {
    "at edges": [-3.0, -1.0, -0.5, 0.0, 0.0, 0.5, 1.0, 1.0, 2.0, 3.0, 6.0],
    "from 0 to 1": [0.0, 0.5, 1.0],
    "at ties": [-1.0, 1.0, 2.0],
}
# Torch does not say which of several equal elements these take.
ANY_TIE = ("topk", "kthvalue", "sort", "msort")
Tensors = Sequence[torch.Tensor]


class FellBack(Exception):
    """The gradient was torch's own, so there is nothing to compare."""


def drawn_from(values: list[float], x: torch.Tensor) -> torch.Tensor:
    if not x.is_floating_point():
        return x
    return torch.empty_like(x).copy_(torch.tensor(values)[torch.randint(len(values), x.shape)])


def trials(entry: OpInfo, tensors: Tensors) -> Iterator[tuple[str, Tensors]]:
    yield "on its own values", tensors
    for name, values in EDGES.items() if entry.name not in ANY_TIE else ():
        yield name, [drawn_from(values, x) for x in tensors]


def weights_like(y: Any) -> Any:
    return (
        (torch.arange(y.numel(), dtype=torch.float64) * 0.7 + 0.4).sin().to(y.dtype).view(y.shape)
    )


def requiring_grad(x: torch.Tensor, wanted: bool) -> torch.Tensor:
    return x.detach().clone().requires_grad_(x.is_floating_point() and wanted)


def gradients(function: Callable[..., Any], tensors: Tensors, fixed: Sequence[int]) -> list[Any]:
    """Which results require grad, and the gradients of their weighted sum."""
    inputs = [requiring_grad(x, n not in fixed) for n, x in enumerate(tensors)]
    results = [y for y in tree_leaves(function(*inputs)) if isinstance(y, torch.Tensor)]
    outputs = [y for y in results if y.requires_grad]
    sources = [x for x in inputs if x.requires_grad]
    seeds = [weights_like(y) for y in outputs]
    found = torch.autograd.grad(outputs, sources, seeds, allow_unused=True) if outputs else ()
    return [[y.requires_grad for y in results], *found]


def native_gradients(compiled: Callable[..., Any], tensors: Tensors, fixed: Sequence[int]) -> Any:
    """Like `gradients`, but raises FellBack unless the forward and the backward are both native."""
    variants: list[Variant] = []
    token = observed.set(variants)
    try:
        with mock.patch.object(Replay, "gradients", side_effect=FellBack("its backward")):
            found = gradients(compiled, tensors, fixed)
    finally:
        observed.reset(token)
    if refusal := next((variant.refusal for variant in variants if variant.refusal), None):
        raise FellBack(f"{refusal.culprit and refusal.culprit.kind}: {refusal}")
    return found


def on_copies(function: Callable[..., Any]) -> Callable[..., Any]:
    """Torch differentiates a view of an argument itself, and a leaf cannot be changed in place."""

    def copying(*inputs: torch.Tensor) -> Any:
        return function(*[x.clone() for x in inputs])

    return copying


def first_order_of(function: Callable[..., Any]) -> Callable[..., Any]:
    def gradient(*inputs: torch.Tensor) -> Any:
        y = function(*inputs)
        y = y if isinstance(y, torch.Tensor) else y[0]
        return torch.autograd.grad(
            [(y * y * weights_like(y)).sum()], [inputs[0]], create_graph=True
        )

    return gradient


def compare_gradients(entry: OpInfo, case: Case, order: int, by_all: bool) -> bool:
    """Whether there were any. Raises AssertionError if they differ, and FellBack if not native."""
    function = on_copies(case.function)
    function = function if order == 1 else first_order_of(function)
    compiled, has_any = lw.script(function), False
    for what, values in trials(entry, case.tensors):
        # Eager refuses some operands, such as the weights of a loss.
        for fixed in ((), range(1, len(values)))[not by_all :]:
            try:
                expected = gradients(function, values, fixed)
                break
            except Exception as error:
                if order == 1 or "is not implemented" not in str(error):
                    check_raises(compiled, values, fixed)
                elif values is case.tensors:
                    check_by_differences(compiled, values, fixed)
        else:
            continue
        actual = native_gradients(compiled, values, fixed)
        assert actual[0] == expected[0], f"requires_grad is {actual[0]}, not {expected[0]}"
        for ours, theirs in zip(actual[1:], expected[1:], strict=True):
            if order == 2:
                ours, theirs = comparable(ours, theirs, values is not case.tensors)
            assert (ours is None) == (theirs is None), f"{what}: one gradient is None"
            torch.testing.assert_close(ours, theirs, equal_nan=True, msg=f"{what}: {{}}".format)
        has_any |= len(expected) > 1
    return has_any


def comparable(ours: Any, theirs: Any, may_be_pole: bool) -> tuple[Any, Any]:
    """Second derivatives. Whether one is None or zeros, and what it is at a pole, where eager's
    is not finite, are a matter of how the first was spelled."""
    if ours is None and theirs is None:
        return None, None
    ours = torch.zeros_like(theirs) if ours is None else ours
    theirs = torch.zeros_like(ours) if theirs is None else theirs
    return ours.where(theirs.isfinite(), theirs) if may_be_pole else ours, theirs


def check_by_differences(compiled: Any, tensors: Tensors, fixed: Sequence[int]) -> None:
    """For a second derivative that eager does not have."""
    with suppress(RuntimeError):  # It was left to torch, which raises as it does in eager.
        native_gradients(compiled, tensors, fixed)
        inputs = [requiring_grad(x, n not in fixed) for n, x in enumerate(tensors)]
        assert torch.autograd.gradcheck(compiled, inputs, fast_mode=True, raise_exception=False)


def check_raises(compiled: Callable[..., Any], tensors: Tensors, fixed: Sequence[int]) -> None:
    try:
        gradients(compiled, tensors, fixed)
    except Exception:
        return
    raise AssertionError("it gave a gradient where eager raises")


def run_gradient_case(entry: OpInfo, case: Case, outcome: Outcome, order: int) -> None:
    """If it is not native by all operands, it may still be by the first, as for a loss."""
    if not entry.supports_autograd or not all(map(is_plain, case.tensors)):
        return
    for by_all in (True, False)[: sum(x.is_floating_point() for x in case.tensors)]:
        try:
            outcome.native += compare_gradients(entry, case, order, by_all)
        except (FellBack, lw.CompileError) as reason:
            outcome.reasons[re.sub(r" at <sample \d+>:2", "", str(reason).splitlines()[0])] += 1
            continue
        except Exception as difference:
            outcome.failures.append(f"{case}: {textwrap.shorten(repr(difference), 400)}")
        return

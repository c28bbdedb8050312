"""Compares the gradients of one operator sample with the reference's.

Each sample is tried with its own values, and again with values from small sets, which makes ties
and lands on the kinks. The second order is taken natively, by differentiating a scripted gradient.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any
from unittest import mock

import torch
from torch.testing._internal.opinfo.core import OpInfo

from conformance.gradients import gradients_of, weights_like
from conformance.operators.cases import Case, is_inexact
from conformance.operators.factorisations import FREE_VECTORS, invariants
from conformance.verdicts import Kind, Verdict, agreed, noting_fallbacks, torch_alone
from conformance.ways import Way, tensors_in
from lampwork.autograd.replay import Replay

EDGES = {
    "at edges": [-3.0, -1.0, -0.5, 0.0, 0.0, 0.5, 1.0, 1.0, 2.0, 3.0, 6.0],
    "from 0 to 1": [0.0, 0.5, 1.0],
    "at ties": [-1.0, 1.0, 2.0],
}
# Torch does not say which of several equal elements, or of their vectors, these take.
ANY_TIE = ("topk", "kthvalue", "sort", "msort", "linalg.svdvals", "linalg.eigvalsh", *FREE_VECTORS)
# On other values than their own these fail without raising, and leave their results undefined.
UNCHECKED = ("linalg.cholesky_ex",)
Tensors = Sequence[torch.Tensor]


def drawn_from(values: list[float], x: torch.Tensor) -> torch.Tensor:
    if not is_inexact(x):
        return x
    return torch.empty_like(x).copy_(torch.tensor(values)[torch.randint(len(values), x.shape)])


def other_values(entry: OpInfo, tensors: Tensors) -> Iterator[tuple[str, Tensors]]:
    for name, values in EDGES.items() if entry.name not in (*ANY_TIE, *UNCHECKED) else ():
        yield name, [drawn_from(values, x) for x in tensors]


def leaves_of(tensors: Tensors, fixed: Sequence[int]) -> tuple[torch.Tensor, ...]:
    return tuple(
        x.detach().clone().requires_grad_(is_inexact(x) and n not in fixed)
        for n, x in enumerate(tensors)
    )


def gradients(
    entry: OpInfo, function: Callable[..., Any], tensors: Tensors, fixed: Sequence[int]
) -> Any:
    """Which results require grad, and the gradients of their weighted sum; or else the error."""
    inputs = leaves_of(tensors, fixed)
    torch.default_generator.manual_seed(0)
    try:
        results = tensors_in(function(*inputs))
        found = gradients_of(
            invariants(entry, results, for_gradients=True), [x for x in inputs if x.requires_grad]
        )
    except Exception as error:
        return error
    return [y.requires_grad for y in results], found


def first_order_of(function: Callable[..., Any]) -> Callable[..., Any]:
    def gradient(*inputs: torch.Tensor) -> Any:
        y = function(*inputs)
        y = y if isinstance(y, torch.Tensor) else y[0]
        return torch.autograd.grad(
            [(y * y * weights_like(y)).sum()], [inputs[0]], create_graph=True
        )

    return gradient


def comparable(ours: Any, theirs: Any, may_be_pole: bool) -> tuple[Any, Any]:
    """Second derivatives. Whether one is None or zeros, and what it is at a pole, where eager's
    is not finite, are a matter of how the first was spelled."""
    if ours is None and theirs is None:
        return None, None
    ours = torch.zeros_like(theirs) if ours is None else ours
    theirs = torch.zeros_like(ours) if theirs is None else theirs
    return ours.where(theirs.isfinite(), theirs) if may_be_pole else ours, theirs


def check_gradients(entry: OpInfo, case: Case, is_second: bool, way: Way) -> Verdict:
    """Eager refuses some operands, such as the weights of a loss, and lampwork leaves some to
    torch. Then the gradient by the first operand alone is tried too."""
    function = first_order_of(case.on_copies()) if is_second else case.on_copies()
    verdict = _check_by(entry, function, case.tensors, (), is_second, way)
    if verdict.kind is Kind.NATIVE or sum(is_inexact(x) for x in case.tensors) == 1:
        return verdict
    by_first = _check_by(entry, function, case.tensors, range(1, len(case.tensors)), is_second, way)
    return by_first if verdict.kind is Kind.RAISED else verdict


def _check_by(
    entry: OpInfo,
    function: Callable[..., Any],
    tensors: Tensors,
    fixed: Sequence[int],
    is_second: bool,
    way: Way,
) -> Verdict:
    compiled, new_reference = way.prepare(lambda: function, lambda: (leaves_of(tensors, fixed), {}))
    reference = new_reference()

    def check(what: str, values: Tensors) -> Verdict:
        with torch_alone():
            expected = gradients(entry, reference.call, values, fixed)
        spy = mock.patch.object(Replay, "gradients", autospec=True, side_effect=Replay.gradients)
        with noting_fallbacks() as fallbacks, spy as replay:
            actual = gradients(entry, compiled.call, values, fixed)
        fallbacks += ["its backward ran on torch"] * replay.called
        if is_second and isinstance(expected, Exception) and "is not implemented" in str(expected):
            if values is tensors and not isinstance(actual, Exception):
                _check_by_differences(compiled.call, leaves_of(values, fixed))
            return Verdict(Kind.RAISED)
        if isinstance(actual, Exception) or isinstance(expected, Exception):
            way.check_errors(actual, expected)
            return Verdict(Kind.RAISED)
        assert actual[0] == expected[0], f"requires_grad is {actual[0]}, not {expected[0]}"
        for ours, theirs in zip(actual[1], expected[1], strict=True):
            if is_second:
                ours, theirs = comparable(ours, theirs, values is not tensors)
            assert (ours is None) == (theirs is None), f"{what}: one gradient is None"
            torch.testing.assert_close(ours, theirs, equal_nan=True, msg=f"{what}: {{}}".format)
        return agreed(fallbacks)

    verdict = check("on its own values", tensors)
    for what, values in other_values(entry, tensors) if verdict.kind is Kind.NATIVE else ():
        check(what, values)
    return verdict


def _check_by_differences(compiled: Callable[..., Any], inputs: Tensors) -> None:
    """For a second derivative that eager does not have."""
    with suppress(RuntimeError):  # It was left to torch, which raises as it does in eager.
        assert torch.autograd.gradcheck(compiled, inputs, fast_mode=True, raise_exception=False)

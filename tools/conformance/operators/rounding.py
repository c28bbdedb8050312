"""Whether rounding explains a result that is not close to the reference's.

The float64 answer is taken for exact. A result may be a few times as far from it as the
reference's own is, or as it moves when each input is rounded once more. No code that works in
the inputs' precision can promise to be nearer than that.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from conformance.operators.cases import Case, attempt, is_plain

ROUNDING_RATIO = 4
NUDGED_RUNS = 8
SLIGHT = 1 / 256  # Of a nudge.


def in_float64(case: Case, nudge: float = 0, seed: int = 0) -> list[Any]:
    """Eager's arguments and results. A `nudge` of 1 first moves each float at random, by as much
    as one rounding may."""
    dice = torch.Generator().manual_seed(seed)

    def widened(x: Tensor) -> Tensor:
        if x.is_complex():
            return torch.complex(widened(x.real), widened(x.imag))
        if not x.is_floating_point():
            return x
        if not nudge or not is_plain(x):
            return x.double()
        noise = torch.rand(x.shape, dtype=torch.float64, generator=dice) - 0.5
        return x.double() * (1 + noise * nudge * torch.finfo(x.dtype).eps)

    program = case.make()
    if isinstance(program, torch.nn.Module):
        program._apply(widened)
    return tree_leaves(attempt(program, list(map(widened, case.tensors))))


def in_parts(x: Any) -> Any:
    return torch.view_as_real(x.resolve_conj()) if is_plain(x) and x.is_complex() else x


def is_rounding(case: Case, actual: Any, expected: Any, position: int) -> bool:
    """The two are the leaves at `position`, which counts from the end."""

    def answer(nudge: float = 0, seed: int = 0) -> Any:
        leaves = in_float64(case, nudge, seed)
        return in_parts(leaves[position]) if len(leaves) >= -position else None

    def is_like(x: Any) -> bool:
        return is_plain(x) and x.is_floating_point() and x.shape == expected.shape

    exact, actual, expected = answer(), in_parts(actual), in_parts(expected)
    if not all(map(is_like, (expected, actual, exact))):
        return False
    finite = expected.isfinite() & exact.isfinite()
    specials = [x.masked_fill(finite, 0) for x in (actual, expected)]
    if not finite.any() or not torch.allclose(*specials, equal_nan=True):
        return False

    def error(x: Any) -> float:
        return (x.double() - exact)[finite].abs().max().item() if is_like(x) else torch.nan

    def sensitivity(seed: int) -> float:
        """A move that does not shrink with the nudge is a step, as in `floor`, and no excuse."""
        whole, slight = error(answer(1, seed)), error(answer(SLIGHT, seed))
        return whole if slight < 2 * SLIGHT * whole else 0

    last_place = torch.finfo(expected.dtype).eps * exact[finite].abs().max().item()
    least = error(actual) / ROUNDING_RATIO
    if least <= max(error(expected), last_place):
        return True
    return any(least <= sensitivity(seed) for seed in range(NUDGED_RUNS))

"""Whether a call did what the reference's did."""

import fnmatch
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch.testing._internal.opinfo.core import OpInfo
from torch.utils._pytree import tree_leaves

from conformance.operators.cases import Case, attempt, is_elementwise, is_plain, strided
from conformance.operators.factorisations import free_results, invariants
from conformance.operators.rounding import ROUNDING_RATIO, in_float64, is_rounding

# Torch does not say which of several equal elements these give the index of, unless `stable`.
ANY_TIE = ("topk", "kthvalue", "median", "nanmedian", "sort", "argsort", "mode")
# Eager leaves some of what these return unwritten.
UNWRITTEN = ("resize_", "resize_as_")
# Which zero these give depends on whether eager's loop is vectorised at that element.
ANY_ZERO = (
    *("max", "min", "maximum", "minimum", "fmax", "fmin", "clamp_min", "clamp_max"),
    "nn.functional.softshrink",
)
# Which of their results a NaN or an infinity reaches, and whether it raises, depends on the
# library that eager calls: its FFT, or its LAPACK.
LIBRARY_ROUTINES = (
    "fft.*fft*", "*stft", "*qr", "linalg.eig*", "*svd*", "*_lowrank", "linalg.lstsq", "*pinv*",
    "lu*", "linalg.lu*", "*cholesky*", "linalg.householder_product", "geqrf",
)  # fmt: skip
# For a singular matrix, rounding decides whether these divide by zero or by nearly zero.
RANK_SENSITIVE = ("linalg.cond", "linalg.lstsq")


def sharing(values: list[Any]) -> list[tuple[int, int]]:
    """For each tensor, the first that is the same object, and the first that shares its memory."""
    tensors = [x for x in values if is_plain(x) and x.numel()]
    objects, memory = [id(x) for x in tensors], [x.untyped_storage().data_ptr() for x in tensors]
    return [(objects.index(a), memory.index(b)) for a, b in zip(objects, memory, strict=True)]


def steps(x: torch.Tensor) -> list[int]:
    """The strides that are ever taken."""
    return [step for size, step in zip(x.shape, x.stride(), strict=True) if size > 1 and x.numel()]


def pick_alike(x: torch.Tensor, ours: torch.Tensor, theirs: torch.Tensor) -> bool:
    """Whether two tensors of indices pick equal elements of `x` along some dim."""
    for dim in range(x.dim()):
        with suppress(IndexError, RuntimeError):
            indices = [i if i.dim() == x.dim() else i.unsqueeze(dim) for i in (ours, theirs)]
            if torch.allclose(*(x.gather(dim, i) for i in indices), 0, 0, equal_nan=True):
                return True
    return False


def compare(entry: OpInfo, case: Case, ours: Any, theirs: Any) -> None:
    """Raise AssertionError unless two attempts, of which neither raised, did the same."""
    actuals, expecteds = tree_leaves(ours), tree_leaves(theirs)
    free = free_results(entry, len(tree_leaves(theirs[0])), len(expecteds))
    assert len(actuals) == len(expecteds), "gave another number of results"
    for position, (actual, expected) in enumerate(zip(actuals, expecteds, strict=True)):
        if not isinstance(expected, torch.Tensor):
            assert type(actual) is type(expected), f"gave {actual!r}; eager gave {expected!r}"
            assert actual == expected or expected != expected, f"gave {actual}, not {expected}"
            continue
        assert isinstance(actual, torch.Tensor), f"gave {actual!r} for a tensor"
        kinds = [(x.dtype, x.shape, is_plain(x) and steps(x)) for x in (actual, expected)]
        assert kinds[0] == kinds[1], f"dtype, shape and strides are {kinds[0]}, not {kinds[1]}"
        is_unwritten = entry.name in UNWRITTEN or (
            entry.name.endswith(("multi_margin_loss", "multilabel_margin_loss"))
            and not case.tensors[0].numel()
        )
        if (
            entry.has_nondeterministic_output
            or is_unwritten
            or expected.is_meta
            or position in free
        ):
            continue
        is_index = entry.name in ANY_TIE and position == len(expecteds) - 1
        may_tie = is_index and expected.dtype is torch.int64 and "stable=True" not in case.text
        if may_tie and pick_alike(case.tensors[0], actual, expected):
            continue
        try:
            torch.testing.assert_close(actual, expected, equal_nan=True)
        except AssertionError:
            if not is_rounding(case, actual, expected, position - len(expecteds)):
                raise
        if is_elementwise(entry) and expected.is_floating_point() and entry.name not in ANY_ZERO:
            zeros = [x[(actual == 0) & (expected == 0)].signbit() for x in (actual, expected)]
            assert torch.equal(*zeros), "a zero has the other sign"
    if free:
        for actual, expected in zip(
            *(invariants(entry, x[1]) for x in (ours, theirs)), strict=True
        ):
            # The error of a factorisation is relative to the whole matrix, and grows with it.
            scale = expected.nan_to_num(0, 0, 0).abs().sum(-1).max() if expected.numel() else 0
            slack = ROUNDING_RATIO * torch.finfo(expected.dtype).eps * expected.size(-1) * scale
            torch.testing.assert_close(actual, expected, rtol=0, atol=float(slack), equal_nan=True)
    assert sharing(actuals) == sharing(expecteds), "its tensors alias otherwise than eager's"


def both_show_bad_data(entry: OpInfo, case: Case, ours: Any, theirs: Any) -> bool:
    """Whether a library routine was given NaNs or infinities, and neither result hides that."""

    def is_bad(value: Any) -> bool:
        tensors = filter(is_plain, tree_leaves(value))
        return isinstance(value, Exception) or not all(x.isfinite().all() for x in tensors)

    is_routine = any(fnmatch.fnmatchcase(entry.name, pattern) for pattern in LIBRARY_ROUTINES)
    return is_routine and all(map(is_bad, (case.tensors, ours[1], theirs[1])))


def has_no_one_answer(entry: OpInfo, case: Case) -> bool:
    """Whether special values have made a call that eager does not define."""
    x = case.tensors[0] if case.tensors else None
    # These sort by `<`, which is no order among NaNs.
    if entry.name == "mode" or (entry.name == "unique" and "dim=None" not in case.text):
        return bool(x.isnan().any())
    if "_polynomial_" in entry.name:  # Given a NaN, it returns a variable that it never set.
        return not x.isfinite().all()
    # LAPACK reports a bad argument, and goes on.
    if entry.name in ("linalg.pinv", "pinverse", "linalg.lstsq") and x.isinf().any():
        return True
    if entry.name == "linalg.cholesky_ex":  # It stops part of the way.
        return bool(case.function(*case.tensors)[1].any())
    if entry.name in RANK_SENSITIVE and x.numel() and x.isfinite().all():
        return bool((torch.linalg.matrix_rank(x.double()) < min(x.shape[-2:])).any())
    return False


def eager_disagrees(
    entry: OpInfo, case: Case, reference: Callable[..., Any], ours: Any, theirs: Any
) -> bool:
    """Whether each element that is not eager's is what another of eager's kernels gives: the one
    for strided tensors, or for float64. They differ on special values."""
    spaced = [strided(x) if is_plain(x) else x for x in case.tensors]
    for other in (tree_leaves(attempt(reference, spaced)), in_float64(case)):
        for actual, expected, answer in zip(*map(tree_leaves, (ours, theirs)), other, strict=False):
            with suppress(AttributeError, RuntimeError, TypeError):  # They are not like tensors.
                alike = torch.isclose(actual, answer.to(actual.dtype), equal_nan=True)
                alike &= (actual != 0) | (actual.signbit() == answer.signbit())
                expected.copy_(torch.where(alike, actual, expected))
    try:
        compare(entry, case, ours, theirs)
    except AssertionError:
        return False
    return True

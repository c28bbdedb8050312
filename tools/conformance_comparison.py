"""Whether a call did what eager's did, for `conformance.py`."""

import copy
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from conformance_cases import Case, is_elementwise, is_plain, strided
from torch.testing._internal.opinfo.core import OpInfo
from torch.utils._pytree import tree_leaves

# Torch does not say which of several equal elements these give the index of, unless `stable`.
ANY_TIE = ("topk", "kthvalue", "median", "nanmedian", "sort", "argsort")
# Eager leaves some of what these return unwritten.
UNWRITTEN = ("resize_", "resize_as_")
# Which zero these give depends on whether eager's loop is vectorised at that element.
ANY_ZERO = (
    *("max", "min", "maximum", "minimum", "fmax", "fmin", "clamp_min", "clamp_max"),
    "nn.functional.softshrink",
)
# A result that is not close to eager's may be this many times further from the float64 answer.
ROUNDING_RATIO = 4


def attempt(function: Callable[..., Any], tensors: list[torch.Tensor]) -> tuple[list[Any], Any]:
    """Call on copies that alias as the originals do. Gives those, and the result or the error."""
    dense = iter(copy.deepcopy([x.detach() for x in tensors if is_plain(x)]))
    arguments = [next(dense) if is_plain(x) else x.clone() for x in tensors]
    torch.default_generator.manual_seed(0)
    try:
        return arguments, function(*arguments)
    except Exception as error:
        return arguments, error


def sharing(values: list[Any]) -> list[tuple[int, int]]:
    """For each tensor, the first that is the same object, and the first that shares its memory."""
    tensors = [x for x in values if is_plain(x) and x.numel()]
    objects, memory = [id(x) for x in tensors], [x.untyped_storage().data_ptr() for x in tensors]
    return [(objects.index(a), memory.index(b)) for a, b in zip(objects, memory, strict=True)]


def steps(x: torch.Tensor) -> list[int]:
    """The strides that are ever taken."""
    return [step for size, step in zip(x.shape, x.stride(), strict=True) if size > 1 and x.numel()]


def as_accurate(actual: Any, expected: Any, exact: Any) -> bool:
    """Whether a result is about as near to the float64 answer as eager's own is."""
    if not all(is_plain(x) and x.is_floating_point() for x in (actual, expected, exact)):
        return False
    finite = expected.isfinite() & exact.isfinite()
    specials = [x.masked_fill(finite, 0) for x in (actual, expected)]
    if not finite.any() or not torch.allclose(*specials, equal_nan=True):
        return False
    ours, theirs = ((x.double() - exact)[finite].abs().max() for x in (actual, expected))
    last_place = torch.finfo(expected.dtype).eps * exact[finite].abs().max()
    return bool(ours <= ROUNDING_RATIO * max(theirs, last_place))


def pick_alike(x: torch.Tensor, ours: torch.Tensor, theirs: torch.Tensor) -> bool:
    """Whether two tensors of indices pick equal elements of `x` along some dim."""
    for dim in range(x.dim()):
        with suppress(IndexError, RuntimeError):
            indices = [i if i.dim() == x.dim() else i.unsqueeze(dim) for i in (ours, theirs)]
            if torch.allclose(*(x.gather(dim, i) for i in indices), 0, 0, equal_nan=True):
                return True
    return False


def compare(entry: OpInfo, case: Case, ours: Any, theirs: Any) -> None:
    """Raise AssertionError unless two attempts did the same."""
    if isinstance(ours[1], Exception) or isinstance(theirs[1], Exception):
        assert isinstance(ours[1], type(theirs[1])), f"gave {ours[1]!r}; eager gave {theirs[1]!r}"
        return
    actuals, expecteds = tree_leaves(ours), tree_leaves(theirs)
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
        if entry.has_nondeterministic_output or is_unwritten or expected.is_meta:
            continue
        is_index = entry.name in ANY_TIE and position == len(expecteds) - 1
        may_tie = is_index and expected.dtype is torch.int64 and "stable=True" not in case.text
        if may_tie and pick_alike(case.tensors[0], actual, expected):
            continue
        try:
            torch.testing.assert_close(actual, expected, equal_nan=True)
        except AssertionError:
            wide = [x.double() if x.is_floating_point() else x for x in case.tensors]
            exact = tree_leaves(attempt(case.function, wide))
            if len(exact) != len(expecteds) or not as_accurate(actual, expected, exact[position]):
                raise
        if is_elementwise(entry) and expected.is_floating_point() and entry.name not in ANY_ZERO:
            zeros = [x[(actual == 0) & (expected == 0)].signbit() for x in (actual, expected)]
            assert torch.equal(*zeros), "a zero has the other sign"
    assert sharing(actuals) == sharing(expecteds), "its tensors alias otherwise than eager's"


def eager_disagrees(entry: OpInfo, case: Case, ours: Any, theirs: Any) -> bool:
    """Whether each element that is not eager's is what another of eager's kernels gives: the one
    for strided tensors, or for float64. They differ on special values."""
    if isinstance(ours[1], Exception) or isinstance(theirs[1], Exception):
        return False
    spaced = [strided(x) if is_plain(x) else x for x in case.tensors]
    wide = [x.double() if x.is_floating_point() else x for x in case.tensors]
    others = [tree_leaves(attempt(case.function, tensors)) for tensors in (spaced, wide)]
    for other in others:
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

"""Reasoning about addresses that are linear in the loop axes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import lru_cache

from lampwork.ir.expr import (
    ONE,
    ZERO,
    Expr,
    Op,
    Polynomial,
    Terms,
    Var,
    axis,
    const,
    divide,
    polynomial,
    post_order,
    rebuild,
    sum_of_products,
    terms,
)
from lampwork.ir.hints import hint
from lampwork.loops.analysis.assumptions import assume


def axes_of(x: Expr) -> list[Var]:
    return sorted((v for v in x.free if v.extent is not ZERO), key=lambda v: v.serial)


def _direct_coefficient(x: Expr, variable: Var) -> Expr | None:
    found: Terms = {}
    for monomial, scale in terms(x).items():
        others = tuple(atom for atom in monomial if atom is not variable)
        if len(monomial) - len(others) > 1:
            return None
        if len(others) < len(monomial):
            found[others] = scale
    return polynomial(found)


@lru_cache(maxsize=1024)
def coefficient(x: Expr, variable: Var) -> Expr | None:
    """How far `x` moves with each step of `variable`; None if that varies."""
    if variable not in x.free:
        return ZERO
    if any(variable in a.free and a is not variable for monomial in terms(x) for a in monomial):
        return None
    return _direct_coefficient(x, variable)


def constant_step(x: Expr, variable: Var) -> int | None:
    step = coefficient(x, variable)
    return step.integer if step is not None and step.is_const else None


def typical_step(x: Expr, variable: Var) -> int:
    """How far `x` is likely to move with each step; zero if that varies."""
    step = coefficient(x, variable)
    return 0 if step is None else abs(hint(step))


def clamped_run(x: Expr, variable: Var) -> tuple[Expr, Expr] | None:
    """A run that `x` follows along `variable`, and the value at which `x` stops following it."""
    for monomial in terms(x):
        clamp = monomial[0] if len(monomial) == 1 else ZERO
        if clamp.op is Op.MIN and variable in clamp.free and variable not in (x - clamp).free:
            last, run = sorted(clamp.args, key=lambda arg: variable in arg.free)
            if variable not in last.free and constant_step(run, variable) == 1:
                return x - clamp + run, x - clamp + last
    return None


def _limit(index: Expr) -> Expr | None:
    """What an index is below, if it has been checked, or clamped to a symbolic size."""
    if index.op is Op.BELOW:
        return index.args[1]
    if index.op is not Op.MIN or index.low < 0 or not axes_of(index):
        return None
    return next((arg + 1 for arg in index.args if not (arg.is_const or axes_of(arg))), None)


def span(x: Expr) -> tuple[Expr, Expr]:
    """Bounds on `x`, both attainable if it is linear, that depend on no axis."""
    limits = {atom: _limit(atom) for monomial in terms(x) for atom in monomial}
    known = {atom: axis(limit) for atom, limit in limits.items() if limit is not None}
    if known:
        x = known[x] if x in known else rebuild(x, tuple(known.get(arg, arg) for arg in x.args))
    low = high = x
    for variable in axes_of(x):
        step = coefficient(x, variable)
        if step is None or axes_of(step) or step.low < 0 < step.high:
            return const(x.low), const(x.high)
        first, last = step * variable, step * (variable - variable.extent + 1)
        low, high = (low - first, high - last) if step.low >= 0 else (low - last, high - first)
    return low, high


def within(x: Expr, size: Expr) -> bool:
    """Whether 0 <= x < size at every point."""
    if x.low >= 0 and x.high < size.low:
        return True
    low, high = span(x)
    return assume((low >= 0) & (high < size))


def memory_order(shape: Sequence[Expr], strides: Sequence[Expr]) -> list[int]:
    """The dims longer than 1, outermost first."""
    dims = [dim for dim, size in enumerate(shape) if size is not ONE]
    # A size's hint may be 0 or 1, so the strides of a dense tensor are followed exactly.
    by_stride, order, stride = {strides[dim]: dim for dim in dims}, list[int](), ONE
    while stride in by_stride:
        order.append(by_stride.pop(stride))
        stride = stride * shape[order[-1]]
    if len(order) == len(dims):
        return order[::-1]
    return sorted(dims, key=lambda dim: -abs(hint(strides[dim])))


def packed_strides(shape: Sequence[Expr], order: Sequence[int]) -> tuple[Expr, ...]:
    strides, stride = [ZERO] * len(shape), ONE
    for dim in reversed(order):
        strides[dim], stride = stride, stride * shape[dim]
    return tuple(strides)


def is_packed(shape: Sequence[Expr], strides: Sequence[Expr]) -> bool:
    """Whether the elements fill the addresses from 0 up to their count."""
    expected = ONE
    for dim in reversed(memory_order(shape, strides)):
        if strides[dim] is not expected:
            return False
        expected = expected * shape[dim]
    return True


def linearise(indices: Sequence[Expr], strides: Sequence[Expr]) -> Expr:
    """The address of the element at `indices`."""
    return sum_of_products(zip(indices, strides, strict=True), ZERO)


def delinearise(address: Expr, shape: Sequence[Expr], strides: Sequence[Expr]) -> list[Expr] | None:
    """The indices of a valid address in a dense tensor, if they need no division at run time."""
    indices = [ZERO] * len(shape)
    for dim in memory_order(shape, strides):
        stride = strides[dim]
        index, address = divide(address, stride)
        if address is not ZERO and not within(address, stride):
            index, address = index - 1, address + stride  # An axis that runs backwards borrows.
            if not within(address, stride):
                return None
        indices[dim] = index
    return indices


def merge_axes(axes: Sequence[Var], roots: Iterable[Expr]) -> tuple[list[Var], dict[Var, Expr]]:
    """Make one axis of neighbours that `roots` only use as one. Gives the new axes, and what to
    substitute for the old."""
    roots = list(roots)
    if len(axes) < 2:
        return list(axes), {}
    parts = list(post_order(roots, lambda x: () if x.free.isdisjoint(axes) else x.args))
    sums = [x for x in parts if isinstance(x, Polynomial)]
    alone = {*roots, *(arg for x in parts if not isinstance(x, Polynomial) for arg in x.args)}

    def move_together(outer: Var, inner: Var) -> bool:
        for x in sums:
            big, small = _direct_coefficient(x, outer), _direct_coefficient(x, inner)
            if big is None or small is None or big is not small * inner.extent:
                return False
        return outer not in alone and inner not in alone

    runs = [[axes[0]]]
    for variable in axes[1:]:
        if move_together(runs[-1][-1], variable):
            runs[-1].append(variable)
        else:
            runs.append([variable])
    merged, values = [], {}
    for *outers, inner in runs:
        extent = inner.extent
        for outer in outers:
            extent, values[outer] = extent * outer.extent, ZERO
        merged.append(axis(extent, inner.name) if outers else inner)
        if outers:
            values[inner] = merged[-1]
    return merged, values

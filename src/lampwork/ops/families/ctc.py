"""The loss of connectionist temporal classification, by the forward-backward algorithm.

A target of `S` labels has `2 * S + 1` states: a blank, and then each label and another blank.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from lampwork.ir.dtypes import DType
from lampwork.ir.expr import INDEX, ZERO, Expr, Reduction, cast, const, maximum, minimum, select
from lampwork.ops import derivatives
from lampwork.ops.derivatives import Cotangents, zeros
from lampwork.ops.families.factories import from_data
from lampwork.ops.families.selection import where
from lampwork.ops.families.transcendental import exp, log
from lampwork.ops.symbolic.emission import check, current, require
from lampwork.ops.symbolic.primitives import (
    Element,
    accumulate,
    blank,
    check_each,
    compute,
    read_size,
    reduce_over,
    store,
)
from lampwork.ops.symbolic.scalars import Size
from lampwork.ops.symbolic.table import op
from lampwork.ops.symbolic.tensor import Tensor
from lampwork.ops.toolkit.positions import checked_positions, position_at

_NONE, _MEAN, _SUM = range(3)
Lengths = Tensor | Sequence[Size]


class Problem(NamedTuple):
    scores: Tensor  # Log probabilities by time, sample and class.
    labels: Tensor  # The class of each sample's states.
    times: Tensor  # Each sample's own length,
    lengths: Tensor  # and that of its target.

    def states(self, n: Expr) -> Expr:
        return 2 * position_at(self.lengths, n) + 1


def _lengths(given: Lengths, count: Size, most: Size) -> Tensor:
    lengths = given if isinstance(given, Tensor) else from_data(given, DType.INT64)
    check(lengths.dtype.is_integer, RuntimeError, "lengths must be integers")
    check(lengths.count == count, RuntimeError, "each of {} samples needs a length", count)
    return checked_positions(lengths.reshape([count]), most + 1, RuntimeError)


def _problem(x: Tensor, targets: Tensor, times: Lengths, lengths: Lengths, gap: Size) -> Problem:
    require(x.dtype in (DType.FLOAT32, DType.FLOAT64), f"it has no native form for {x.dtype}")
    require(current().substitutes is None, "it has no second derivative")
    require(x.rank in (2, 3) and targets.rank in (1, 2), "its tensors have unusual dims")
    require(targets.dtype in (DType.INT64, DType.INT32), "its targets are not indices")
    x = x if x.rank == 3 else x.unsqueeze(1)
    steps, count, classes = x.shape
    require((x.count != 0) & (targets.count != 0), "it is empty")
    check((gap >= 0) & (gap < classes), RuntimeError, "the blank must be one of the classes")
    times, lengths = _lengths(times, count, steps), _lengths(lengths, count, targets.shape[-1])
    if targets.rank == 1:
        starts = lengths.cumsum(0) - lengths
        fits = lengths.sum().eq(targets.count)
        check_each([], fits.at, RuntimeError, "the lengths do not add up to the targets'")
    else:
        check(targets.shape[0] == count, RuntimeError, "each sample needs a target")
    longest = read_size(reduce_over(Reduction.MAX, [count], lengths.at))

    def label(n: Expr, state: Expr) -> Expr:
        place = state // 2 + (position_at(starts, n) if targets.rank == 1 else 0)
        own = targets.at(*[n][: targets.rank - 1], minimum(place, targets.shape[-1] - 1))
        is_label = (state % 2).eq(1) & (state // 2 < position_at(lengths, n))
        return select(is_label, cast(cast(own, DType.INT64), INDEX), gap)

    labels = checked_positions(compute((count, 2 * longest + 1), label), classes, RuntimeError)
    return Problem(x, labels, times, lengths)


def _log_sum(*terms: Expr) -> Expr:
    peak = terms[0]
    for term in terms[1:]:
        peak = maximum(peak, term)
    peak = select(peak.eq(-math.inf), 0, peak)
    return log(sum((exp(term - peak) for term in terms[1:]), exp(terms[0] - peak))) + peak


def _paths(problem: Problem, score: Element, label: Element) -> Tensor:
    """Row `t` holds the log probability of being in each state after `t` steps."""
    steps, dtype = problem.scores.shape[0], problem.scores.dtype
    shape, never = problem.labels.shape, const(-math.inf, dtype)
    may_skip = compute(shape, lambda n, s: (s > 1) & label(n, s).ne(label(n, maximum(s - 2, 0))))
    paths = blank((steps + 1, *shape), dtype)
    store(paths.select(0, 0), compute(shape, lambda _, s: select(s.eq(0), 0, never)))

    def advance(t: Size, total: Size) -> Size:
        before = paths.restride(shape, paths.strides[1:], t * paths.strides[0])

        def element(n: Expr, s: Expr) -> Expr:
            moved = select(s > 0, before.at(n, maximum(s - 1, 0)), never)
            skipped = select(may_skip.at(n, s), before.at(n, maximum(s - 2, 0)), never)
            return _log_sum(before.at(n, s), moved, skipped) + score(ZERO + t, n, s)

        store(before.restride(shape, before.strides, paths.strides[0]), compute(shape, element))
        return total

    accumulate(steps, advance)
    return paths


def _score(problem: Problem, t: Expr, n: Expr, s: Expr) -> Expr:
    return problem.scores.at(t, n, position_at(problem.labels, n, s))


def _forward(problem: Problem) -> tuple[Tensor, Tensor]:
    """The paths from the start, and each sample's loss."""
    paths = _paths(problem, lambda *point: _score(problem, *point), problem.labels.at)

    def loss(n: Expr) -> Expr:
        t, last = position_at(problem.times, n), problem.states(n) - 1
        on_label = select(last > 0, paths.at(t, n, maximum(last - 1, 0)), -math.inf)
        return -_log_sum(paths.at(t, n, last), on_label)

    return paths, compute(problem.times.shape, loss)


def _shares(problem: Problem) -> Any:
    """What the mean divides each loss by."""
    return problem.lengths.clamp_min(1).to(problem.scores.dtype) * problem.lengths.count


def ctc_loss(x: Tensor, *arguments: Any) -> Any:
    *given, reduction, drops_infinities = arguments
    require(_NONE <= reduction <= _SUM, "its reduction is unknown")
    problem = _problem(x, *given)
    losses = _forward(problem)[1]
    if drops_infinities:
        losses = where(losses.eq(math.inf), 0, losses)
    if reduction == _NONE:
        return losses if x.rank == 3 else losses.squeeze(0)
    return (losses / _shares(problem) if reduction == _MEAN else losses).sum()


for _lengths_type in ("int[]", "Tensor"):
    op(
        f"aten::ctc_loss(Tensor log_probs, Tensor targets, {_lengths_type} input_lengths,"
        f" {_lengths_type} target_lengths, int blank=0, int reduction=Mean,"
        " bool zero_infinity=False) -> Tensor"
    )(ctc_loss)


@derivatives.pullback("ctc_loss")
def _ctc_pullback(g: Cotangents, _: Any, x: Tensor, *arguments: Any) -> Tensor:
    *given, reduction, drops_infinities = arguments
    problem = _problem(x, *given)
    scores, labels, times, _ = problem
    forward, losses = _forward(problem)

    def from_end(t: Expr, n: Expr, s: Expr) -> tuple[Expr, Expr, Expr]:
        return maximum(position_at(times, n) - 1 - t, 0), n, maximum(problem.states(n) - 1 - s, 0)

    backward = _paths(
        problem,
        lambda *point: _score(problem, *from_end(*point)),
        lambda n, s: labels.at(*from_end(ZERO, n, s)[1:]),
    )

    def occupancy(t: Expr, n: Expr, s: Expr) -> Expr:
        left, _, mirror = from_end(t, n, s)
        through = forward.at(t + 1, n, s) + backward.at(left + 1, n, mirror)
        share = exp(through + losses.at(n) - _score(problem, t, n, s))
        return select(s < problem.states(n), share, 0)

    shape = (scores.shape[0], *labels.shape)
    taken = zeros(scores.shape, x.dtype).scatter_add(
        2, labels.expand(shape), compute(shape, occupancy)
    )
    weights = g[0] / _shares(problem) if reduction == _MEAN else g[0].expand(losses.shape)

    def slope(t: Expr, n: Expr, c: Expr) -> Expr:
        # As in eager, the first term assumes that a log softmax made the scores.
        value = (exp(scores.at(t, n, c)) - taken.at(t, n, c)) * weights.at(n)
        impossible = 0 if drops_infinities else math.nan
        value = select(losses.at(n).eq(math.inf), impossible, value)
        return select(t < position_at(times, n), value, 0)

    result = compute(scores.shape, slope)
    return result if x.rank == 3 else result.squeeze(1)


derivatives.declare("ctc_loss", once=True)

"""Reverse mode over the primitives: the statements that one operator's definition wrote.

Each load becomes a sum into its buffer's cotangent. Axes that its address ignores are reduced, so
a product's derivative is a product again. If the other axes visit each element once the sum is an
ordinary new tensor, which fuses; only an address that cannot be inverted needs a scatter.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import reduce as fold
from operator import add

from lampwork.ir.expr import (
    ONE,
    ZERO,
    Expr,
    Op,
    Reduce,
    Reduction,
    Var,
    as_expr,
    axis,
    cast,
    const,
    divide,
    polynomial,
    reduce,
    rewrite,
    select,
    substitute,
    terms,
)
from lampwork.ir.expr.buffers import Buffer, Load, load, loads_in
from lampwork.ir.hints import hint
from lampwork.ir.loops.program import (
    Assign,
    Define,
    Statement,
    Update,
    buffers_read,
    buffers_written,
    walk,
)
from lampwork.ops.derivatives.formulas import pulled_back, sources
from lampwork.ops.symbolic.emission import current, emit, proven, require
from lampwork.ops.symbolic.layout import Sizes, stride_order
from lampwork.ops.symbolic.primitives import compute, reduce_over
from lampwork.ops.symbolic.scalars import wrap
from lampwork.ops.symbolic.tensor import Tensor
from lampwork.ops.toolkit.mutation import clone
from lampwork.ops.toolkit.promotion import working_type

Axes = Sequence[Var]


@dataclass(frozen=True, slots=True)
class _Scatter:
    """Each element of `values`, whose dims are `axes`, is added at `address`."""

    axes: Axes
    address: Expr
    values: Tensor


class Transpose:
    """Emits `statements`, and can then take cotangents from their results back to `inputs`."""

    def __init__(self, statements: Iterable[Statement], inputs: Iterable[Tensor]) -> None:
        self._layouts = {x.buffer: x.pairs if x.is_paired else x for x in inputs}
        self._active = set(self._layouts)
        self._tape: list[Define | Update] = []
        self._before: dict[Update, Buffer] = {}  # A copy of what each update overwrites.
        self._earlier: dict[Buffer, Buffer] = {}
        self._whole: defaultdict[Buffer, list[Tensor]] = defaultdict(list)
        self._scattered: defaultdict[Buffer, list[_Scatter]] = defaultdict(list)
        for statement in statements:
            self._note(statement)
            emit(statement)

    def _note(self, statement: Statement) -> None:
        if not isinstance(statement, (Define, Update)):
            for inner in walk([statement]):
                reads = not self._active.isdisjoint(buffers_read(inner))
                gives = buffers_written(inner) or isinstance(inner, Assign)
                require(not (reads and gives), "its derivative has no native form")
            return
        buffer = statement.buffer
        if isinstance(statement, Define):
            shape, strides = map(wrap, statement.shape), map(wrap, statement.strides)
            self._layouts[buffer] = Tensor(buffer, tuple(shape), tuple(strides))
            values = [piece.body for piece in statement.pieces]
        else:
            require(buffer in self._layouts, "it writes to an operand")
            self._before[statement] = clone(self._layouts[buffer]).buffer
            values = [statement.value]
        if any(map(self._is_active, values)):
            self._active.add(buffer)
        self._tape.append(statement)

    def _is_active(self, x: Expr) -> bool:
        return any(
            part.buffer in self._active if isinstance(part, Load) else self._is_active(part.body)
            for part in sources(x)
        )

    def seed(self, result: Tensor, cotangent: Tensor) -> None:
        axes = [axis(size) for size in result.shape]
        point = _point(axes)
        value, change = result.at(*point), cotangent.at(*point)
        parts = zip(value.args, change.args, strict=True) if result.is_paired else [(value, change)]
        for part, its_change in parts:
            self._pull(axes, part, its_change)

    def run(self) -> None:
        for statement in reversed(self._tape):
            if isinstance(statement, Update):
                self._earlier[statement.buffer] = self._before[statement]
            if statement.buffer in self._whole or statement.buffer in self._scattered:
                total = self.total(statement.buffer)
                if isinstance(statement, Define):
                    self._undefine(statement, total)
                else:
                    self._undo(statement, total)

    def total(self, buffer: Buffer) -> Tensor:
        """All that has been added to a buffer's cotangent, as a new tensor laid out as it is."""
        like, parts = self._layouts[buffer], self._whole.pop(buffer, [])
        zero = const(0, working_type(buffer.dtype))

        def element(*point: Expr) -> Expr:
            return fold(add, [part.at(*point) for part in parts] or [zero])

        total = compute(like.shape, element, stride_order(like.strides))
        total = total.restride(like.shape, like.strides)
        for scatter in self._scattered.pop(buffer, []):
            _add_into(total, scatter)
        return total

    def _undefine(self, define: Define, total: Tensor) -> None:
        start = ZERO
        for piece in define.pieces:
            point = _point(piece.axes)
            if len(define.pieces) > 1:
                point[define.dim] += start
                start += piece.axes[define.dim].extent
            self._pull(piece.axes, piece.body, total.at(*point))

    def _undo(self, write: Update, total: Tensor) -> None:
        address = self._as_it_was(write.address)
        cotangent = _tabulated(write.axes, load(total.buffer, address))
        value = _addend(write)
        if value is None:
            value, zero = write.value, const(0, total.dtype)
            emit(Update(total.buffer, write.axes, address, zero, write.ordered, write.source))
        reread = any(x.buffer is write.buffer and x.after for x in loads_in(value))
        require(not reread, "its derivative has no native form")
        self._whole[write.buffer].append(total)
        self._pull(write.axes, value, cotangent)

    def _as_it_was(self, x: Expr) -> Expr:
        def earlier(part: Expr) -> Expr:
            if isinstance(part, Load) and part.buffer in self._earlier:
                return load(self._earlier[part.buffer], part.address)
            return part

        return rewrite([x], earlier)[0] if self._earlier else x

    def _pull(
        self, axes: Axes, value: Expr, cotangent: Expr, kind: Reduction = Reduction.SUM
    ) -> None:
        """Pass on the cotangent of `value`, which is computed at each point of `axes`."""
        for source in filter(self._is_active, sources(value)):
            if (change := pulled_back(value, source, cotangent)) is None:
                continue
            change = self._as_it_was(change)
            if isinstance(source, Load):
                self._add(source.buffer, self._as_it_was(source.address), axes, change, kind)
            else:
                self._spread(axes, source, _tabulated(axes, change))

    def _spread(self, axes: Axes, reduction: Reduce, cotangent: Expr) -> None:
        kind, inner, body = reduction.kind, reduction.axes, reduction.body
        require(kind is not Reduction.PROD, "the derivative of a product has no native form")
        if kind in (Reduction.MAX, Reduction.MIN):
            term, best = self._as_it_was(body), _tabulated(axes, self._as_it_was(reduction))
            wins = term.eq(best) | (term.ne(term) & best.ne(best))
            ties = _tabulated(axes, reduce(Reduction.SUM, cast(wins, cotangent.dtype), inner))
            cotangent = select(wins, cotangent / ties, 0)
        self._pull([*axes, *inner], body, cotangent, kind if reduction.contracts else Reduction.SUM)

    def _add(self, buffer: Buffer, address: Expr, axes: Axes, value: Expr, kind: Reduction) -> None:
        kept = [a for a in axes if a in address.free]
        kept.sort(key=lambda a: -_reach(address, a))
        summed = [a for a in axes if a not in address.free and a.extent is not ONE]

        def element(*i: Expr) -> Expr:
            def term(*k: Expr) -> Expr:
                return substitute(value, dict(zip([*kept, *summed], [*i, *k], strict=True)))

            is_product = kind is Reduction.DOT and value.op is Op.MUL
            return reduce_over(
                Reduction.DOT if is_product else Reduction.SUM, _extents(summed), term
            )

        part = compute(_extents(kept), element if summed else _at(kept, value))
        if buffer.is_paired and (which := address - 2 * part.address(*kept)) in (ZERO, ONE):
            # Each number's other part gets a zero, which makes a sum over the whole of this too.
            half, shape = part, (*part.shape, 2)
            part = compute(shape, lambda *i: select(i[-1].eq(which), half.at(*i[:-1]), 0))
            kept.append(axis(2))
            address = part.address(*kept)
        if part.address(*kept) is address and as_expr(part.count) is buffer.size:
            like = self._layouts[buffer]
            self._whole[buffer].append(part.restride(like.shape, like.strides))
        else:
            self._scattered[buffer].append(_Scatter(kept, address, part))


def _extents(axes: Axes) -> Sizes:
    return [wrap(a.extent) for a in axes]


def _point(axes: Axes) -> list[Expr]:
    return [ZERO if a.extent is ONE else a for a in axes]


def _at(axes: Axes, value: Expr) -> Callable[..., Expr]:
    return lambda *point: substitute(value, dict(zip(axes, point, strict=True)))


def _tabulated(axes: Axes, value: Expr) -> Expr:
    """`value` read back from a tensor of its own, so that it is not computed for every reader."""
    return compute(_extents(axes), _at(axes, value)).at(*_point(axes))


def _addend(write: Update) -> Expr | None:
    """What an update adds to the element that it writes, if that is what it does."""

    def bare(x: Expr) -> Expr:
        return x.args[0] if x.op is Op.CAST else x

    total = bare(write.value)
    old = bare(total.args[0]) if total.op is Op.ADD else total
    is_own = isinstance(old, Load) and old.buffer is write.buffer and old.address is write.address
    return total.args[1] if total.op is Op.ADD and is_own else None


def _step(address: Expr, a: Var) -> Expr | None:
    """How far the address moves with each step of an axis, if always by as much."""
    step, rest = divide(address, a)
    return None if a in step.free or a in rest.free else step


def _reach(address: Expr, a: Var) -> float:
    step = _step(address, a)
    return float("inf") if step is None else abs(hint(step))


def _is_digit(address: Expr, a: Var, axes: Axes) -> bool:
    """Whether the address tells the value of an axis, so that its steps never meet."""
    if (step := _step(address, a)) is None or step.low < 1 or not step.free.isdisjoint(axes):
        return False
    varying = {m: c for m, c in terms(address - a * step).items() if _varies(m, axes)}
    below = divide(polynomial(varying), step * a.extent)[1]
    is_rising = all(
        c > 0 and all(x.low >= 0 and isinstance(x, Var) for x in m) for m, c in terms(below).items()
    )
    return is_rising and proven(substitute(below, {b: b.extent - 1 for b in axes}) < step)


def _varies(monomial: Iterable[Expr], axes: Axes) -> bool:
    return any(not atom.free.isdisjoint(axes) for atom in monomial)


def _add_into(total: Tensor, scatter: _Scatter) -> None:
    axes = tuple(axis(a.extent) for a in scatter.axes)
    address = _at(scatter.axes, scatter.address)(*axes)
    ordered = tuple(a for a in axes if not _is_digit(address, a, axes))
    value = load(total.buffer, address, *ordered) + scatter.values.at(*axes)
    emit(Update(total.buffer, axes, address, value, ordered, current().source))


def prune(
    statements: Sequence[Statement], results: Iterable[Tensor]
) -> tuple[list[Statement], set[Buffer]]:
    """The statements that the results or a check depend on, and the buffers that those read."""
    live = {result.buffer for result in results}
    kept = []
    for statement in reversed(statements):
        written = buffers_written(statement)
        if not written or not live.isdisjoint(written):
            kept.append(statement)
            live.update(buffer for inner in walk([statement]) for buffer in buffers_read(inner))
    return kept[::-1], live

"""The node that takes cotangents back through one operator.

It is given only the tensors whose contents it reads, which a trial run shows. For the others their
sizes will do, so they need be neither kept nor computed again.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import NamedTuple

from lampwork.autodiff.steps import OperatorCall, Step
from lampwork.ir.dtypes import DType
from lampwork.ir.expr import BOOL, ONE, ZERO, Expr, as_expr, select
from lampwork.ir.expr.buffers import Load
from lampwork.ir.loops.program import Define, Statement, buffers_written
from lampwork.ops.derivatives import COMPLEX_PULLBACKS, PULLBACK, PULLBACKS
from lampwork.ops.derivatives.derived import derived_pullback
from lampwork.ops.derivatives.transpose import prune
from lampwork.ops.symbolic import table
from lampwork.ops.symbolic.closures import Closure
from lampwork.ops.symbolic.emission import current, require
from lampwork.ops.symbolic.layout import Order, channels_last, is_dense, preserved_order, row_major
from lampwork.ops.symbolic.primitives import blank, compute
from lampwork.ops.symbolic.scalars import Scalar, same
from lampwork.ops.symbolic.tensor import Tensor
from lampwork.ops.symbolic.values import Abstract
from lampwork.ops.toolkit.elementwise import converted


@dataclass(frozen=True)
class Pullback:
    """Operands and results are numbered as one list, the results last."""

    step: Step
    wanted: Sequence[int]  # The operands that get a cotangent.
    given: Sequence[int]  # The results that have one.

    @property
    def samples(self) -> list[Abstract]:
        return [*self.step.operands, *self.step.results]

    def trial(self) -> tuple[list[int], list[int]]:
        """The tensors whose contents matter, and the operands whose cotangent is the result's own.

        It needs the trace that the step was specialised in.
        """
        with current().nested() as block:
            values = [_blank_like(x, x.shape) if isinstance(x, Tensor) else x for x in self.samples]
            results = (self.step.results[k] for k in self.given)
            cotangents = [_blank_like(y, y.shape) for y in results]
            gradients = self._rule().gradients(values, cotangents)
        live = prune(block, gradients)[1]
        reads = [n for n, x in enumerate(values) if isinstance(x, Tensor) and x.buffer in live]
        pairs = zip(self.wanted, gradients, strict=True)
        return reads, [n for n, x in pairs if _is_copy(x, cotangents[0], block)]

    def closure(self, reads: Sequence[int]) -> Closure:
        """It takes the tensors read and the cotangents. Its numbers are the operator's own, among
        which the sizes of each other tensor stand in its place, and then any flags."""
        blanks = {
            n: _Blank.like(x)
            for n, x in enumerate(self.samples)
            if isinstance(x, Tensor) and n not in reads
        }
        data = self._rule(), [*reads], blanks
        return Closure(PULLBACK + self.step.name, _pull_back, data)

    def _rule(self) -> _Rule:
        step = self.step
        names = [step.parameters[n].name if n in step.parameters else "" for n in self.wanted]
        counts = len(step.operands), len(step.results)
        return _Rule(
            step.name, step.call, step.is_complex, *counts, [*self.wanted], names, [*self.given]
        )


class _Rule(NamedTuple):
    """A `Pullback` without the values that its step was specialised for."""

    name: str
    call: OperatorCall
    is_complex: bool
    operands: int
    results: int
    wanted: list[int]
    parameters: list[str]  # That take the wanted operands. One in a list has none.
    given: list[int]

    def gradients(self, values: Sequence[Abstract], given: Sequence[Tensor]) -> list[Tensor]:
        call, operands, results = self.call, values[: self.operands], values[self.operands :]
        cotangents = list(map(dict(zip(self.given, given, strict=True)).get, range(len(results))))
        rules = COMPLEX_PULLBACKS if self.is_complex else PULLBACKS
        if (rule := rules.get(call.kind)) is not None:
            operator, arguments = table.resolve(call.kind, *call.bind(operands))
            found = rule(cotangents, results, *arguments)
            if isinstance(found, Tensor):
                found = {operator.schema.parameters[0].name: found}
            if found is not NotImplemented and set(self.parameters) <= set(found):
                pairs = zip(self.wanted, self.parameters, strict=True)
                return [_like(operands[n], found[name]) for n, name in pairs]
        return derived_pullback(self.name, call.run, operands, self.wanted, cotangents)


class _Blank(NamedTuple):
    """A tensor whose contents are not read."""

    sizes: list[int | None]  # None for one that is among the numbers.
    dtype: DType
    order: Order

    @staticmethod
    def like(x: Tensor) -> _Blank:
        sizes = [size if isinstance(size, int) else None for size in x.shape]
        return _Blank(sizes, x.dtype, preserved_order(x.shape, x.strides))


def _pull_back(
    tensors: Sequence[Tensor],
    numbers: Sequence[Scalar],
    rule: _Rule,
    reads: Sequence[int],
    blanks: Mapping[int, _Blank],
) -> list[Tensor]:
    block, contents, rest = current().block, iter(tensors), iter(numbers)
    start, values = len(block), list[Abstract]()
    for n in range(rule.operands + rule.results):
        if n in blanks:
            sizes, dtype, order = blanks[n]
            shape: list[Abstract] = [next(rest) if size is None else size for size in sizes]
            values.append(blank(shape, dtype, _order_among(tensors[: len(reads)], shape) or order))
        else:
            values.append(next(contents if n in reads else rest))
    gradients = rule.gradients(values, list(contents))
    if flags := [as_expr(flag, BOOL) for flag in rest]:
        gradients = [_masked(gradient, reduce(or_, flags)) for gradient in gradients]
    block[start:], live = prune(block[start:], gradients)
    is_kept = live.isdisjoint(values[n].buffer for n in blanks)
    require(is_kept, "its derivative needs a tensor that was not kept")
    return gradients


def _order_among(read: Sequence[Tensor], shape: Sequence[Abstract]) -> Order | None:
    """Beside an image that was saved with its channels last, a cotangent lies in the same way."""
    for x in read:
        if x.rank == len(shape) > 2 and all(map(same, x.shape, shape)):
            order = channels_last(x.rank)
            if is_dense(x.shape, x.strides, order) and not is_dense(
                x.shape, x.strides, row_major(x.rank)
            ):
                return order
    return None


def _like(x: Tensor, gradient: Tensor) -> Tensor:
    return converted(gradient, x.dtype, preserved_order(x.shape, x.strides))


def _blank_like(x: Tensor, shape: Sequence[Abstract]) -> Tensor:
    return blank(shape, x.dtype, preserved_order(x.shape, x.strides))


def _is_copy(x: Tensor, original: Tensor, statements: Sequence[Statement]) -> bool:
    if x.dtype is not original.dtype:
        return False
    buffer = x.buffer
    for statement in reversed(statements):
        if buffer in buffers_written(statement):
            if not isinstance(statement, Define) or len(statement.pieces) != 1:
                return False
            (piece,) = statement.pieces
            steps = (
                a * s
                for a, s in zip(piece.axes, statement.strides, strict=True)
                if a.extent is not ONE
            )
            if not isinstance(piece.body, Load) or piece.body.address is not sum(steps, ZERO):
                return False
            if (buffer := piece.body.buffer) is original.buffer:
                return x.rank == original.rank and all(
                    map(same, x.shape + x.strides, original.shape + original.strides)
                )
    return False


def _masked(x: Tensor, flag: Expr) -> Tensor:
    order = preserved_order(x.shape, x.strides)
    return compute(x.shape, lambda *point: select(flag, x.at(*point), 0), order)

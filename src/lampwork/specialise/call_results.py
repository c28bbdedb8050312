"""Symbols for what a call to the host is predicted to return, and the test that it has."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator, Sequence

from lampwork.hosts.torch.constants import constant_form
from lampwork.ir.expr import BOOL, FALSE, INDEX, TRUE, Expr, Var, as_expr
from lampwork.ir.expr.buffers import Buffer, Origin
from lampwork.ir.loops.program import Target
from lampwork.ops.symbolic.host_calls import (
    ConstantForm,
    ContainerForm,
    Copied,
    Expected,
    ExpectedTensor,
    Form,
    NumberForm,
    OperandForm,
    Prediction,
    TensorForm,
    Unknown,
)
from lampwork.ops.symbolic.host_objects import record_class
from lampwork.ops.symbolic.layout import dense_strides
from lampwork.ops.symbolic.scalars import FLOAT, MAX_SIZE, Size, Sym
from lampwork.ops.symbolic.tensor import Tensor
from lampwork.ops.symbolic.values import Abstract
from lampwork.specialise.heap import make_container
from lampwork.specialise.predictions import described
from lampwork.specialise.state import State

_NUMBER_TYPES = {bool: BOOL, int: INDEX, float: FLOAT}


class Results:
    """`leaves` are the tensors and numbers in `value` that are new. `targets` are the `Call`'s."""

    def __init__(
        self, state: State, operands: Sequence[Abstract], prediction: Prediction | None
    ) -> None:
        self._state, self._operands = state, operands
        returned = Var("returned", BOOL, True)
        self.is_as_expected: Expr = returned
        self.targets: list[Target] = [returned]
        self.leaves: list[Tensor | Sym] = []
        self.value = prediction and self._value(prediction.form, iter(prediction.leaves))

    def _value(self, form: Form, expected: Iterator[ExpectedTensor | Expected]) -> Abstract:
        match form:
            case OperandForm(position):
                return self._operands[position]
            case ConstantForm(_, value):
                return constant_form(value)
            case ContainerForm():
                return self._container(form, [self._value(x, expected) for x in form.items])
        leaf = next(expected)
        if isinstance(leaf, ExpectedTensor):
            assert isinstance(form, TensorForm)
            return self._tensor(form, leaf)
        assert isinstance(form, NumberForm)
        if form.kind is bool and not isinstance(leaf, Unknown):
            leaf = bool(leaf) if isinstance(leaf, int) else Unknown(0)
        actual = Var("result", _NUMBER_TYPES[form.kind], _hint(leaf))
        self.targets.append(actual)
        number = self._number(leaf, actual)
        self.leaves += [Sym(actual)] if isinstance(leaf, Unknown) else []
        return number

    def _container(self, form: ContainerForm, items: list[Abstract]) -> Abstract:
        if issubclass(form.kind, tuple):
            return tuple.__new__(record_class(form.kind), items)
        if form.kind is list:
            return items
        entries = dict(zip(form.keys, items, strict=True))
        return entries if form.kind is dict else make_container(self._state, OrderedDict(entries))

    def _number(self, expected: Expected, actual: Var) -> Size:
        if isinstance(expected, Unknown):
            return Sym(actual)
        number: Size
        if isinstance(expected, Copied):
            operand = described(self._operands[expected.operand])
            assert operand is not None
            number = operand.numbers[expected.place]
        else:
            number = expected
        self.is_as_expected &= actual.eq(as_expr(number, actual.dtype))
        return number

    def _tensor(self, form: TensorForm, expected: ExpectedTensor) -> Tensor:
        sizes = [Var("count", hint=_hint(x), bounds=(0, MAX_SIZE)) for x in expected.sizes]
        shape = list(map(self._number, expected.sizes, sizes))
        wanted = expected.strides or dense_strides(shape, expected.order)
        extents, steps = tuple(map(as_expr, shape)), tuple(map(as_expr, wanted))
        strides = [Var("stride") for _ in shape]
        # The stride of a dim matters only if there is a second element along it.
        is_empty, are_equal = FALSE, TRUE
        for extent, actual, step in zip(extents, strides, steps, strict=True):
            is_empty |= extent.eq(0)
            are_equal &= extent.eq(1) | actual.eq(step)
        self.is_as_expected &= is_empty | are_equal
        buffer = Buffer.holding(Origin.REFERENCE, form.dtype, extents, steps)
        buffer.shared = True
        self.targets += [buffer, *sizes, *strides]
        self.leaves.append(tensor := Tensor.of(buffer))
        return tensor


def _hint(expected: Expected) -> int:
    return max(expected.hint, 2) if isinstance(expected, Unknown) else 0

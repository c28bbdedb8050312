"""Turns a formula on scalars into an operator that promotes, broadcasts and lays out its result."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lampwork.ir.dtypes import DType
from lampwork.ir.expr import BOOL, Expr, cast
from lampwork.ir.schema import parse_schema
from lampwork.ops.layout import result_order
from lampwork.ops.mutation import register_with_in_place
from lampwork.ops.primitives import compute
from lampwork.ops.promotion import (
    broadcast_shapes,
    broadcast_to,
    result_type,
    to_float,
    working_type,
)
from lampwork.ops.scalars import Scalar, unwrap
from lampwork.ops.table import Definition, Operator
from lampwork.ops.tensor import Tensor
from lampwork.ops.trace import require


@dataclass(frozen=True, slots=True)
class Rule:
    """How an operator treats its operands' promoted dtype. Those it does not take go to torch."""

    takes: Callable[[DType], bool] = lambda dtype: True
    converts: Callable[[DType], DType] = lambda dtype: dtype
    gives_bool: bool = False


ANY_TYPE = Rule()
NUMERIC = Rule(takes=lambda dtype: dtype is not BOOL)
FLOATING = Rule(takes=lambda dtype: dtype.is_floating)
BITWISE = Rule(takes=lambda dtype: not dtype.is_floating)
TO_FLOAT = Rule(converts=to_float)
TO_BOOL = Rule(gives_bool=True)


def map_elements(formula: Callable[..., Expr], rule: Rule, *operands: Tensor | Scalar) -> Tensor:
    """`formula` of each set of corresponding elements, all in one working dtype."""
    tensors = [x for x in operands if isinstance(x, Tensor)]
    promoted = result_type(*operands)
    require(rule.takes(promoted), f"it has no native form for {promoted}")
    dtype = rule.converts(promoted)
    shape = broadcast_shapes(x.shape for x in tensors)
    views = [broadcast_to(x, shape) if isinstance(x, Tensor) else x for x in operands]

    def element(*indices: Expr) -> Expr:
        values = []
        for x in views:
            value = x.at(*indices) if isinstance(x, Tensor) else unwrap(x)
            # A number keeps its precision in half arithmetic, but is rounded to be compared.
            if rule.gives_bool or (isinstance(x, Tensor) and x.rank):
                value = cast(value, dtype)
            values.append(cast(value, working_type(dtype)))
        return cast(formula(*values), BOOL if rule.gives_bool else dtype)

    return compute(shape, element, result_order(shape, [(x.shape, x.strides) for x in tensors]))


def elementwise(signature: str, rule: Rule, *aliases: str) -> Callable[[Definition], Definition]:
    """Define an operator and its in-place form from a formula, which stays callable on scalars.

    The formula gets an `Expr` for each `Tensor` or `Operand` parameter, and the rest as they are.
    """
    schema = parse_schema(signature)

    def define(formula: Definition) -> Definition:
        def on_tensors(*arguments: Any) -> Tensor:
            positions = [
                position
                for position, parameter in enumerate(schema.parameters)
                if parameter.type in ("Tensor", "Operand") and arguments[position] is not None
            ]

            def on_elements(*values: Expr) -> Expr:
                given = dict(zip(positions, values, strict=True))
                result: Expr = formula(*(given.get(n, x) for n, x in enumerate(arguments)))
                return result

            return map_elements(on_elements, rule, *(arguments[n] for n in positions))

        register_with_in_place(Operator(schema, on_tensors, elementwise=True), aliases)
        return formula

    return define

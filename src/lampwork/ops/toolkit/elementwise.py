"""Turns a formula on scalars into an operator that promotes, broadcasts and lays out its result."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lampwork.ir.dtypes import DType
from lampwork.ir.expr import BOOL, Expr, cast
from lampwork.ir.schema import parse_schema
from lampwork.ops.symbolic.emission import require
from lampwork.ops.symbolic.layout import (
    Order,
    Sizes,
    dense_strides,
    is_dense,
    preserved_order,
    result_order,
)
from lampwork.ops.symbolic.primitives import compute
from lampwork.ops.symbolic.scalars import Scalar, unwrap
from lampwork.ops.symbolic.table import Definition, Operator
from lampwork.ops.symbolic.tensor import Tensor
from lampwork.ops.toolkit.mutation import register_with_in_place
from lampwork.ops.toolkit.promotion import (
    broadcast_shapes,
    broadcast_to,
    check_fits,
    result_type,
    to_float,
    working_type,
)


@dataclass(frozen=True, slots=True)
class Rule:
    """How an operator treats its operands' promoted dtype. Those it does not take go to torch.

    `checks` is given the result's dtype and the operands, for what the formula cannot see.
    """

    takes: Callable[[DType], bool] = lambda dtype: True
    converts: Callable[[DType], DType] = lambda dtype: dtype
    gives_bool: bool = False
    exact_factor: bool = False  # A number or a 0-dim tensor is not rounded to a half type first.
    has_alpha: bool = False  # The last argument must fit the result, not just the working type.
    wraps_numbers: bool = True  # Eager makes a tensor of a number, and so lays out the result anew.
    checks: Callable[..., object] = lambda dtype, *operands: None


ANY_TYPE = Rule()
NUMERIC = Rule(takes=lambda dtype: dtype is not BOOL)
FLOATING = Rule(takes=lambda dtype: dtype.is_floating)
BITWISE = Rule(takes=lambda dtype: not dtype.is_floating)
TO_FLOAT = Rule(converts=to_float)
TO_BOOL = Rule(gives_bool=True)


def map_unpromoted(
    formula: Callable[..., Expr], *operands: Tensor | Scalar, order: Order | None = None
) -> Tensor:
    """`formula` of each set of corresponding elements, each in its own dtype."""
    tensors = [x for x in operands if isinstance(x, Tensor)]
    shape = broadcast_shapes(x.shape for x in tensors)
    views = [broadcast_to(x, shape) if isinstance(x, Tensor) else x for x in operands]

    def element(*indices: Expr) -> Expr:
        return formula(*(x.at(*indices) if isinstance(x, Tensor) else unwrap(x) for x in views))

    layouts = [(x.shape, x.strides) if isinstance(x, Tensor) else ((), ()) for x in operands]
    order = order or result_order(shape, layouts)
    return compute(shape, element, order)


def _order_once_converted(dtype: DType, tensors: list[Tensor], has_number: bool) -> Order:
    """Eager first copies an operand of another dtype, and a copy has no broadcast dims."""

    def strides(x: Tensor) -> Sizes:
        is_kept = x.dtype is dtype or is_dense(x.shape, x.strides)
        return x.strides if is_kept else dense_strides(x.shape, preserved_order(x.shape, x.strides))

    shape = broadcast_shapes(x.shape for x in tensors)
    return result_order(shape, [(x.shape, strides(x)) for x in tensors] + [((), ())] * has_number)


def map_elements(
    formula: Callable[..., Expr], rule: Rule, *operands: Tensor | Scalar, order: Order | None = None
) -> Tensor:
    """`formula` of each set of corresponding elements, all in one working dtype."""
    promoted = result_type(*operands)
    require(rule.takes(promoted), f"it has no native form for {promoted}")
    dtype = rule.converts(promoted)
    rule.checks(dtype, *operands)
    tensors = [x for x in operands if isinstance(x, Tensor)]
    has_number = rule.wraps_numbers and len(tensors) < len(operands)
    if order is None and (
        len(tensors) < len(operands) or any(x.dtype is not dtype for x in tensors)
    ):
        order = _order_once_converted(dtype, tensors, has_number)

    def promote(operand: Tensor | Scalar, value: Expr) -> Expr:
        if not rule.exact_factor or (isinstance(operand, Tensor) and operand.rank):
            value = cast(value, dtype)
        return cast(value, working_type(dtype))

    def element(*values: Expr) -> Expr:
        return cast(formula(*map(promote, operands, values)), BOOL if rule.gives_bool else dtype)

    return map_unpromoted(element, *operands, order=order)


def converted(x: Tensor, dtype: DType, order: Order | None = None) -> Tensor:
    """A copy of `x` with this dtype, row major unless `order` says otherwise."""
    return compute(x.shape, lambda *indices: cast(x.at(*indices), dtype), order)


def as_type(x: Tensor, dtype: DType) -> Tensor:
    return x if x.dtype is dtype else converted(x, dtype, preserved_order(x.shape, x.strides))


def widened(x: Tensor) -> Tensor:
    """`x` in its working type, so that an operator composed of others rounds only once."""
    return as_type(x, working_type(x.dtype))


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

            operands = [arguments[n] for n in positions]
            if rule.has_alpha:
                check_fits(result_type(*operands), arguments[-1])
            return map_elements(on_elements, rule, *operands)

        register_with_in_place(Operator(schema, on_tensors, elementwise=True), aliases)
        return formula

    return define

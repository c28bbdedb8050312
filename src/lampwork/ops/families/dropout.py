"""Dropout and the randomised leaky ReLU: noise, and then plain arithmetic on it."""

from __future__ import annotations

from functools import partial
from typing import Any

from lampwork.ir.dtypes import DType
from lampwork.ir.expr import BOOL, Expr, Op, apply, as_expr, cast, select
from lampwork.ops import derivatives
from lampwork.ops.derivatives import Call
from lampwork.ops.families.random_fills import check_probability
from lampwork.ops.symbolic.emission import check, decided, require
from lampwork.ops.symbolic.layout import preserved_order
from lampwork.ops.symbolic.primitives import compute, cumulative, read_size
from lampwork.ops.symbolic.scalars import FLOAT, Scalar, unwrap, wrap
from lampwork.ops.symbolic.table import op
from lampwork.ops.symbolic.tensor import Tensor
from lampwork.ops.toolkit.draws import GENERATOR, Generator, Stream, mapped, trials
from lampwork.ops.toolkit.elementwise import converted
from lampwork.ops.toolkit.promotion import floating_type

_SELU_FLOOR = 1.7580993408473766  # What alpha dropout gives a dropped element is minus this.
_LEADING_DIMS = 2  # A batch and its channels.


@op(f"grad::dropout_mask(Tensor self, float p, bool by_channel, {GENERATOR}) -> Tensor")
def dropout_mask(x: Tensor, p: Scalar, by_channel: bool, generator: Generator) -> Tensor:
    """Which elements are kept."""
    if not by_channel:
        return trials(x.shape, preserved_order(x.shape, x.strides), 1.0 - p, generator)
    message = "dropping whole channels needs two dims or more"
    check(x.rank >= _LEADING_DIMS, RuntimeError, message)
    shape = [*x.shape[:_LEADING_DIMS], *[1] * (x.rank - _LEADING_DIMS)]
    return trials(shape, None, 1.0 - p, generator)


def dropout(call: Call, x: Tensor, p: Scalar, train: bool, name: str = "dropout") -> Any:
    check_probability(p)
    if not train or p == 0 or decided(x.count == 0):
        return x
    suffix = "_" * name.endswith("_")
    dtype = floating_type(x)
    if p == 1:
        return call(f"aten::mul{suffix}", x, call("aten::zeros", [], dtype=dtype))
    noise = call("aten::to", call("grad::dropout_mask", x, p, "feature" in name), dtype)
    if "alpha" not in name:
        return call(f"aten::mul{suffix}", x, call("aten::div", noise, 1.0 - p))
    # The mean and the variance stay as they were.
    variance = (_SELU_FLOOR * _SELU_FLOOR * p + 1.0) * (1.0 - p)
    scale = wrap(1 / apply(Op.SQRT, unwrap(variance)))
    dropped = call("aten::mul", call("aten::add", noise, -1), _SELU_FLOOR * scale)
    shift = call("aten::add", dropped, _SELU_FLOOR * scale * p)
    kept = call(f"aten::mul{suffix}", x, call("aten::mul", noise, scale))
    return call(f"aten::add{suffix}", kept, shift)


for _name in ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout"):
    derivatives.composite(f"aten::{_name}(Tensor(a) input, float p, bool train) -> Tensor(a)")(
        partial(dropout, name=_name)
    )
    derivatives.composite(f"aten::{_name}_(Tensor(a!) self, float p, bool train) -> Tensor(a!)")(
        partial(dropout, name=f"{_name}_")
    )


@derivatives.composite(
    "aten::native_dropout(Tensor input, float p, bool? train) -> (Tensor, Tensor)"
)
def native_dropout(call: Call, x: Tensor, p: Scalar, train: bool | None) -> tuple[Tensor, Tensor]:
    floating_type(x)
    require(decided(x.count == 0) is False, "it may have no elements")
    if train is False:
        return call("aten::clone", x), call("aten::ones_like", x, dtype=BOOL)
    check_probability(p)
    mask = call("grad::dropout_mask", x, p, False)
    scale = 0.0 if p == 1 else 1.0 / (1.0 - p)
    return call("aten::mul", call("aten::mul", x, mask), scale), mask


@op("aten::native_dropout_backward(Tensor grad_output, Tensor mask, float scale) -> Tensor")
def dropout_backward(gradient: Tensor, mask: Tensor, scale: Scalar) -> Tensor:
    return gradient * mask * (scale * 1.0)


@op(f"grad::rrelu_slopes(Tensor self, Scalar lower, Scalar upper, {GENERATOR}) -> Tensor")
def rrelu_slopes(x: Tensor, lower: Scalar, upper: Scalar, generator: Generator) -> Tensor:
    """Only an element that is not positive takes a number."""
    flat = converted(x, FLOAT).restride((x.count,), (1,))
    require(decided(x.count == 0) is False, "it may have no elements")

    def takes(i: Expr) -> Expr:
        return cast(flat.at(i) <= 0, DType.INT64)

    taken = cumulative(Op.ADD, flat.shape, 0, takes, DType.INT64)
    count = read_size(taken.at(x.count - 1))
    uniforms = Stream("rrelu", generator).uniforms(count, FLOAT, room=x.count)
    low, high = (cast(unwrap(bound), FLOAT) for bound in (lower, upper))

    def slope(i: Expr) -> Expr:
        drawn = uniforms.at(cast(taken.at(i) - takes(i), DType.INDEX))
        return select(flat.at(i) <= 0, drawn * (high - low) + low, as_expr(1.0, FLOAT))

    return mapped(compute(flat.shape, slope), x.shape, None, lambda y: cast(y, x.dtype))


def rrelu(
    call: Call,
    x: Tensor,
    lower: Scalar,
    upper: Scalar,
    training: bool,
    generator: Generator,
    suffix: str,
) -> Any:
    check(lower <= upper, RuntimeError, "the lower slope {} is above the upper, {}", lower, upper)
    floating_type(x)
    if not training:
        source = x if suffix else call("aten::contiguous", x)
        return call(f"aten::leaky_relu{suffix}", source, (lower + upper) / 2)
    slopes = call("grad::rrelu_slopes", x, lower, upper, generator)
    return call("aten::mul_", x, slopes) if suffix else call("aten::mul", slopes, x)


for _suffix, _tensor in (("", "Tensor"), ("_", "Tensor(a!)")):
    derivatives.composite(
        f"aten::rrelu{_suffix}({_tensor} self, Scalar lower=0.125, Scalar upper=0.3333333333333333,"
        f" bool training=False, {GENERATOR}) -> {_tensor}"
    )(partial(rrelu, suffix=_suffix))

derivatives.declare("native_dropout_backward")
derivatives.declare("grad::dropout_mask grad::rrelu_slopes", is_constant=True)

"""Tensors filled with independent random numbers, new or in place."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from lampwork.ir.dtypes import DType, MemoryFormat
from lampwork.ir.expr import BOOL, Expr, Op, apply, as_expr, cast, const, select
from lampwork.ops import derivatives
from lampwork.ops.derivatives import Cotangents, zeros
from lampwork.ops.families.conversion import order_for
from lampwork.ops.families.factories import factory
from lampwork.ops.symbolic.emission import check, decided, default_dtype, require
from lampwork.ops.symbolic.layout import (
    Order,
    Sizes,
    dense_strides,
    lies_in_order,
    result_order,
    row_major,
)
from lampwork.ops.symbolic.primitives import blank, check_each, compute, store
from lampwork.ops.symbolic.scalars import FLOAT, Scalar, Size, unwrap
from lampwork.ops.symbolic.table import Definition, op
from lampwork.ops.symbolic.tensor import Tensor
from lampwork.ops.toolkit.arguments import checked_shape
from lampwork.ops.toolkit.draws import (
    GENERATOR,
    Generator,
    Stream,
    arranged,
    count_until_invalid,
    mapped,
    remainder,
    trials,
    when,
)
from lampwork.ops.toolkit.elementwise import converted
from lampwork.ops.toolkit.mutation import check_writable, may_share
from lampwork.ops.toolkit.promotion import broadcast_shapes, broadcast_to, working_type

_INT64 = DType.INT64
_DIGITS = {DType.FLOAT16: 11, DType.BFLOAT16: 8, DType.FLOAT32: 24, DType.FLOAT64: 53}
_WIDE_RANGE = 1 << 28  # An integer from a range this large takes two words.


class Target(NamedTuple):
    """What matters of the tensor that is filled."""

    shape: Sizes
    dtype: DType
    order: Order | None = None
    is_contiguous: Any = True

    @staticmethod
    def of(x: Tensor) -> Target:
        order = result_order(x.shape, [(x.shape, x.strides)])
        return Target(x.shape, x.dtype, order, lies_in_order(x.shape, x.strides, row_major(x.rank)))

    @staticmethod
    def like(x: Tensor, dtype: DType | None, layout: MemoryFormat | None) -> Target:
        order = order_for(x.shape, x.strides, layout)
        is_contiguous = lies_in_order(x.shape, dense_strides(x.shape, order), row_major(x.rank))
        return Target(x.shape, x.dtype if dtype is None else dtype, order, is_contiguous)

    @staticmethod
    def new(shape: Sizes, dtype: DType | None) -> Target:
        return Target(checked_shape(shape), default_dtype() if dtype is None else dtype)

    @property
    def size(self) -> Size:
        return math.prod(self.shape)

    def filled(self, drawn: Tensor, formula: Callable[[Expr], Expr]) -> Tensor:
        return mapped(drawn, self.shape, self.order, lambda x: cast(formula(x), self.dtype))

    def require_floating(self) -> None:
        require(self.dtype.is_floating, f"it has no native form for {self.dtype}")


def _real(value: Scalar) -> Expr:
    return cast(unwrap(value), FLOAT)


def _in_place(
    name: str, parameters: str = "", twin: str = ""
) -> Callable[[Definition], Definition]:
    """Define `name_`, from a function that takes a `Target` and gives its new contents.
    Exported programs have the `twin` instead, which fills a copy."""

    def define(contents: Definition) -> Definition:
        def fill(x: Tensor, *arguments: Any) -> Tensor:
            are_apart = not any(isinstance(y, Tensor) and may_share(x, y) for y in arguments)
            require(are_apart, "it may read the tensor that it fills")
            require(all(stride != 0 for stride in x.strides), "it fills a broadcast tensor")
            check_writable(x)
            store(x, contents(Target.of(x), *arguments))
            return x

        def fill_copy(x: Tensor, *arguments: Any) -> Tensor:
            result: Tensor = contents(Target.like(x, None, None), *arguments)
            return result

        own = parameters and f", {parameters}"
        op(f"aten::{name}_(Tensor(a!) self{own}, *, {GENERATOR}) -> Tensor(a!)")(fill)
        if twin:
            op(f"aten::{twin}(Tensor self{own}, *, {GENERATOR}) -> Tensor")(fill_copy)
        return contents

    return define


def _factories(
    name: str, parameters: str, contents: Callable[..., Tensor], usual: DType | None = None
) -> None:
    """Define `name` and `name_like`, each with a generator and without."""

    def new(*arguments: Any) -> Tensor:
        *own, shape, generator, dtype = arguments
        return contents(Target.new(shape, usual if dtype is None else dtype), *own, generator)

    def like(x: Tensor, *arguments: Any) -> Tensor:
        *own, generator, dtype, layout = arguments
        return contents(Target.like(x, dtype, layout), *own, generator)

    random_factory(f"{name}({parameters}int[] size")(new)
    random_factory(f"{name}_like(Tensor self, {parameters}".removesuffix(", "), True)(like)


def random_factory(head: str, formats: bool = False) -> Callable[[Definition], Definition]:
    """Like `factory`, with a generator before the dtype. Printed calls may leave that out."""

    def define(function: Definition) -> Definition:
        def by_default(*arguments: Any) -> Any:
            return function(*arguments[: -1 - formats], None, *arguments[-1 - formats :])

        factory(head, formats)(by_default)
        factory(head, formats, "Generator? generator, ")(function)
        return function

    return define


def _unit(target: Target, generator: Generator) -> Tensor:
    target.require_floating()
    if target.dtype.is_half:
        return uniform(target, 0.0, 1.0, generator)
    return target.filled(Stream("rand", generator).uniforms(target.size, target.dtype), lambda x: x)


@_in_place("uniform", "float from=0, float to=1", "uniform")
def uniform(target: Target, low: Scalar, high: Scalar, generator: Generator) -> Tensor:
    target.require_floating()
    dtype, working = target.dtype, working_type(target.dtype)
    largest = float(np.finfo(np.float16 if dtype.is_half else str(dtype.numpy)).max) / 2
    require((abs(low) <= largest) & (abs(high) <= largest), "its bounds are very large")
    check(low <= high, RuntimeError, "there are no numbers from {} to {}", low, high)
    start, stop = (cast(_real(bound), working) for bound in (low, high))

    def formula(x: Expr) -> Expr:
        value = cast(cast(apply(Op.FMA, x, stop - start, start), dtype), working)
        return select(value.eq(cast(cast(stop, dtype), working)), start, value)

    return target.filled(Stream("uniform", generator).uniforms(target.size, dtype), formula)


@_in_place("normal", "float mean=0, float std=1", "normal_functional")
def normal(target: Target, mean: Scalar, std: Scalar, generator: Generator) -> Tensor:
    target.require_floating()
    check(std >= 0, RuntimeError, "a standard deviation cannot be {}", std)
    stream = Stream("half normal" if target.dtype.is_half else "normal", generator)
    shape, dtype, order, is_contiguous = target
    return stream.normals(shape, order, dtype, mean, std, bool(is_contiguous))


@factory("normal(float mean, float std, int[] size", keywords=f"{GENERATOR}, ")
def normal_of_shape(
    mean: Scalar, std: Scalar, shape: Sizes, generator: Generator, dtype: DType | None
) -> Tensor:
    return normal(Target.new(shape, dtype), mean, std, generator)


@op(f"aten::normal(Tensor mean, Operand std=1, *, {GENERATOR}) -> Tensor")
@op(f"aten::normal(float mean, Tensor std, *, {GENERATOR}) -> Tensor")
def normal_around(mean: Tensor | Scalar, std: Tensor | Scalar, generator: Generator) -> Tensor:
    tensors = [x for x in (mean, std) if isinstance(x, Tensor)]
    require(len({x.dtype for x in tensors}) == 1, "its mean and deviation differ in dtype")
    target = Target(broadcast_shapes(x.shape for x in tensors), tensors[0].dtype)
    target.require_floating()
    if isinstance(std, Tensor):
        message = "a standard deviation cannot be negative or NaN"
        check_each(std.shape, lambda *i: cast(std.at(*i), FLOAT) >= 0, RuntimeError, message)
        deviations = normal(target, 0.0, 1.0, generator) * std
    else:
        deviations = normal(target, 0.0, std, generator)
    return converted(deviations + mean, target.dtype)


@_in_place("bernoulli", "Operand p=0.5")
def bernoulli(target: Target, p: Tensor | Scalar, generator: Generator) -> Tensor:
    shape, dtype, order, _ = target
    if not isinstance(p, Tensor):
        check_probability(p)
        return converted(trials(shape, order, p, generator), dtype, order)
    require(p.dtype.is_floating, f"it has no native form for {p.dtype}")
    chances, working = broadcast_to(p, shape), working_type(p.dtype)

    def is_valid(*indices: Expr) -> Expr:
        chance = cast(chances.at(*indices), working)
        return (chance >= 0) & (chance <= 1)

    valid = count_until_invalid(shape, order, is_valid)
    drawn = Stream("bernoulli tensor", generator).uniforms(valid, working, room=target.size)
    check(valid == target.size, RuntimeError, "a probability must be from 0 to 1")
    numbers = arranged(drawn, shape, order)
    return compute(
        shape, lambda *i: cast(numbers.at(*i) < cast(chances.at(*i), working), dtype), order
    )


def check_probability(p: Scalar) -> None:
    check((p >= 0) & (p <= 1), RuntimeError, "a probability must be from 0 to 1, but is {}", p)


@op(f"aten::bernoulli(Tensor self, *, {GENERATOR}) -> Tensor")
def bernoulli_of(p: Tensor, generator: Generator) -> Tensor:
    return bernoulli(Target(p.shape, p.dtype), p, generator)


@op(f"aten::bernoulli.p(Tensor self, Operand p, *, {GENERATOR}) -> Tensor")
def bernoulli_like(x: Tensor, p: Tensor | Scalar, generator: Generator) -> Tensor:
    require(not isinstance(p, Tensor), "it has no native form for these arguments")
    return bernoulli(Target(x.shape, x.dtype), p, generator)


def _remainders(target: Target, low: Size, span: Size, is_wide: bool, stream: Stream) -> Tensor:
    """`low`, plus what is left of an unsigned number of one or two words after division."""
    start, divisor = (cast(as_expr(x), _INT64) for x in (low, span))
    if not is_wide:
        return target.filled(stream.words(target.size), lambda x: remainder(x, divisor) + start)

    def formula(number: Expr) -> Expr:
        # It may not fit a signed integer, so its lowest bit is put back afterwards.
        half = apply(Op.SHR, number, const(1, _INT64)) & (1 << 63) - 1
        return (half % divisor * 2 + (number & 1)) % divisor + start

    return target.filled(stream.pairs(target.size), formula)


@_in_place("random", "int from, int to")
def integers(target: Target, low: Size, high: Size, generator: Generator) -> Tensor:
    dtype = target.dtype
    if dtype.is_floating:
        least, most = -(1 << _DIGITS[dtype]), 1 << _DIGITS[dtype]
    else:
        least, most = (0, 1) if dtype is BOOL else dtype.limits
    check(low < high, RuntimeError, "there are no integers from {} to {}", low, high)
    least, most = max(least, -(1 << 61)), min(most, 1 << 61)
    require((low >= least) & (high <= most + 1), f"its range is too wide for {dtype}")
    span = high - low
    drawn = partial(_remainders, target, low, span, stream=Stream("randint", generator))
    if (known := decided(span >= _WIDE_RANGE)) is not None:
        return drawn(known)
    result, is_wide = blank(target.shape, dtype, target.order), as_expr(span) >= _WIDE_RANGE
    when(is_wide, lambda: store(result, drawn(True)))
    when(~is_wide, lambda: store(result, drawn(False)))
    return result


@_in_place("random", "int to")
def integers_below(target: Target, high: Size, generator: Generator) -> Tensor:
    return integers(target, 0, high, generator)


@_in_place("random")
def any_integers(target: Target, generator: Generator) -> Tensor:
    dtype, stream = target.dtype, Stream("random", generator)
    if dtype in (_INT64, DType.INT32):
        numbers = stream.pairs(target.size) if dtype is _INT64 else stream.words(target.size)
        return target.filled(numbers, lambda x: x & dtype.limits[1])
    most = 1 << _DIGITS[dtype] if dtype.is_floating else 1 if dtype is BOOL else dtype.limits[1]
    return _remainders(target, 0, most + 1, dtype is FLOAT, stream)


def _transformed(
    name: str, target: Target, generator: Generator, formula: Callable[[Expr], Expr]
) -> Tensor:
    return target.filled(Stream(name, generator).uniforms(target.size, FLOAT), formula)


@_in_place("exponential", "float lambd=1", "exponential")
def exponential(target: Target, rate: Scalar, generator: Generator) -> Tensor:
    target.require_floating()
    check(rate > 0, RuntimeError, "a rate must be positive, but is {}", rate)
    scale = -1 / _real(rate)
    return _transformed("exponential", target, generator, lambda x: scale * apply(Op.LOG1P, -x))


@_in_place("cauchy", "float median=0, float sigma=1")
def cauchy(target: Target, median: Scalar, sigma: Scalar, generator: Generator) -> Tensor:
    target.require_floating()
    check(sigma > 0, RuntimeError, "a scale must be positive, but is {}", sigma)

    def formula(x: Expr) -> Expr:
        return _real(median) + _real(sigma) * apply(Op.TAN, (x - 0.5) * math.pi)

    return _transformed("cauchy", target, generator, formula)


@_in_place("geometric", "float p")
def geometric(target: Target, p: Scalar, generator: Generator) -> Tensor:
    check((p > 0) & (p < 1), RuntimeError, "a probability must be between 0 and 1, but is {}", p)
    is_roomy = target.dtype.is_floating or target.dtype is _INT64
    require(is_roomy, f"it has no native form for {target.dtype}")

    def formula(x: Expr) -> Expr:
        return apply(Op.CEIL, apply(Op.LOG, x) / apply(Op.LOG1P, -_real(p)))

    return _transformed("geometric", target, generator, formula)


@_in_place("log_normal", "float mean=1, float std=2")
def log_normal(target: Target, mean: Scalar, std: Scalar, generator: Generator) -> Tensor:
    target.require_floating()
    check(std > 0, RuntimeError, "a standard deviation must be positive, but is {}", std)
    samples = Stream("log normal", generator).serial_normals(target.size)
    return target.filled(samples, lambda x: apply(Op.EXP, x * _real(std) + _real(mean)))


_factories("rand", "", _unit)
_factories("randn", "", lambda target, generator: normal(target, 0.0, 1.0, generator))
_factories("randint", "int high, ", integers_below, _INT64)
_factories("randint", "int low, int high, ", integers, _INT64)


@derivatives.pullback("bernoulli normal")
def _sample_pullback(g: Cotangents, y: Any, first: Any, second: Any, *_: Any) -> dict[str, Tensor]:
    """Eager gives a sample a history, and a slope of zero."""
    named = {"self": first, "mean": first, "std": second}.items()
    return {name: zeros(x.shape, x.dtype) for name, x in named if isinstance(x, Tensor)}


derivatives.declare("bernoulli normal")
derivatives.declare("rand_like randint_like randn_like", is_constant=True)

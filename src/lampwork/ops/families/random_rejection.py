"""Distributions that are sampled by trial and error, and so one element after another."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from lampwork.ir.dtypes import DType
from lampwork.ir.expr import Expr, Op, apply, as_expr, cast, const, maximum, select
from lampwork.ops.symbolic.emission import prefer_torch, require
from lampwork.ops.symbolic.primitives import (
    accumulate,
    check_each,
    compute,
    repeat_until,
    update,
)
from lampwork.ops.symbolic.scalars import FLOAT, Size
from lampwork.ops.symbolic.table import op
from lampwork.ops.symbolic.tensor import Tensor
from lampwork.ops.toolkit.draws import GENERATOR, Generator, Stream, mapped, when
from lampwork.ops.toolkit.elementwise import converted

# Most tries succeed, so only a parameter that is out of range can use up so many.
_MOST_TRIES = 1000
# Eager takes the generator's mutex once, and is faster from about so many elements.
_MOST_NATIVE = 64
_LEAST_LARGE_RATE = 10

Sampler = Callable[[Expr, Tensor, Stream], None]  # It puts one sample into a tensor with no dims.


def _cell(value: Expr) -> Tensor:
    return compute((), lambda: value)


def _assign(cell: Tensor, value: Expr) -> None:
    new = _cell(value)
    update(cell, (), lambda: ((), new.at()))


def _log(x: Expr) -> Expr:
    return apply(Op.LOG, x)


def _sampled(parameters: Tensor, sampler: Sampler, stream: Stream) -> Tensor:
    """A sample in float64 for each parameter, in row-major order."""
    require(
        parameters.dtype in (DType.FLOAT32, FLOAT), f"it has no native form for {parameters.dtype}"
    )
    prefer_torch(unless=parameters.count <= _MOST_NATIVE, reason="torch draws so many faster")
    flat = converted(parameters, FLOAT).restride((parameters.count,), (1,))
    samples = compute(flat.shape, lambda _: const(0, FLOAT))

    def step(position: Size, total: Size) -> Size:
        sample = _cell(const(0, FLOAT))
        sampler(_cell(flat.at(position)).at(), sample, stream)
        update(samples, (), lambda: ((position,), sample.at()))
        return total

    accumulate(parameters.count, step)
    return samples


def _gamma(alpha: Expr, sample: Tensor, stream: Stream) -> None:
    """Marsaglia and Tsang's method. A shape below one is raised by one, and the sample scaled."""
    scale, is_accepted = _cell(const(1, FLOAT)), _cell(as_expr(False))
    d = select(alpha < 1, alpha + 1, alpha) - float(np.float32(1 / 3))

    def boost() -> None:
        _assign(scale, apply(Op.POW, 1 - stream.uniforms(1, FLOAT).at(0), 1 / alpha))

    def attempt() -> Expr:
        x = stream.serial_normals(1).at(0)
        y = _cell(1 + 1 / apply(Op.SQRT, d * 9) * x).at()

        def judge() -> None:
            u, v, square = 1 - stream.uniforms(1, FLOAT).at(0), y * y * y, x * x
            is_well_within = u < 1 - square * float(np.float32(0.0331)) * square
            _assign(is_accepted, is_well_within | (_log(u) < square * 0.5 + d * (1 - v + _log(v))))
            _assign(sample, scale.at() * d * v)

        when(~(y <= 0), judge)
        return is_accepted.at()

    when((alpha < 1) & ~alpha.eq(0), boost)
    when(~alpha.eq(0), lambda: repeat_until(_MOST_TRIES, attempt))


@op(f"aten::_standard_gamma(Tensor self, {GENERATOR}) -> Tensor")
def standard_gamma(shapes: Tensor, generator: Generator) -> Tensor:
    samples, dtype = _sampled(shapes, _gamma, Stream("gamma", generator)), shapes.dtype
    least = float(np.finfo(str(dtype.numpy)).tiny)
    return mapped(samples, shapes.shape, None, lambda x: maximum(cast(x, dtype), least))


def _poisson(rate: Expr, sample: Tensor, stream: Stream) -> None:
    check_each((), lambda: rate >= 0, RuntimeError, "a rate cannot be negative or NaN")
    product = _cell(const(1, FLOAT))

    def count_arrival() -> Expr:
        """Knuth's method, which multiplies uniform numbers until the product is small enough."""
        _assign(product, product.at() * stream.uniforms(1, FLOAT).at(0))
        has_arrived = product.at() > apply(Op.EXP, -rate)
        _assign(sample, sample.at() + cast(has_arrived, FLOAT))
        return ~has_arrived

    def attempt() -> Expr:
        """Hörmann's transformed rejection, with the names and constants of his paper."""
        b = 0.931 + 2.53 * apply(Op.SQRT, rate)
        a, inverse_alpha = -0.059 + 0.02483 * b, 1.1239 + 1.1328 / (b - 3.4)
        uniforms = stream.uniforms(2, FLOAT)
        u, v = uniforms.at(0) - 0.5, uniforms.at(1)
        us = 0.5 - abs(u)
        _assign(sample, apply(Op.FLOOR, (2 * a / us + b) * u + rate + 0.43))
        k = sample.at()
        is_well_within = (us >= 0.07) & (v <= 0.9277 - 3.6224 / (b - 2))
        is_outside = (k < 0) | ((us < 0.013) & (v > us))
        height = _log(v) + _log(inverse_alpha) - _log(a / (us * us) + b)
        is_under = height <= -rate + k * _log(rate) - apply(Op.LGAMMA, k + 1)
        return is_well_within | (~is_outside & is_under)

    when(rate >= _LEAST_LARGE_RATE, lambda: repeat_until(_MOST_TRIES, attempt))
    when((rate > 0) & (rate < _LEAST_LARGE_RATE), lambda: repeat_until(_MOST_TRIES, count_arrival))


@op(f"aten::poisson(Tensor self, {GENERATOR}) -> Tensor")
def poisson(rates: Tensor, generator: Generator) -> Tensor:
    samples = _sampled(rates, _poisson, Stream("poisson", generator))
    return mapped(samples, rates.shape, None, lambda x: cast(x, rates.dtype))

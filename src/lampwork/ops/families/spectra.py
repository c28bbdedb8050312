"""Fourier transforms over any dims. Each is built as eager builds it, so as to have its strides."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import partial

from lampwork.ir.dtypes import DType
from lampwork.ir.expr import Expr, as_expr, cast, pair, select
from lampwork.ir.expr.pairs import scale
from lampwork.ops import derivatives
from lampwork.ops.families.complex_numbers import conjugated
from lampwork.ops.families.factories import factory
from lampwork.ops.families.views import window
from lampwork.ops.symbolic.emission import check, default_dtype, require
from lampwork.ops.symbolic.layout import Order, Sizes, stride_order, suggested_order
from lampwork.ops.symbolic.primitives import compute
from lampwork.ops.symbolic.scalars import FLOAT, Scalar, Size, same, unwrap
from lampwork.ops.symbolic.table import on_complex, op
from lampwork.ops.symbolic.tensor import Tensor, check_has_dim, replaced, wrap_dims
from lampwork.ops.toolkit.arguments import checked_shape
from lampwork.ops.toolkit.elementwise import as_type
from lampwork.ops.toolkit.fourier import transform
from lampwork.ops.toolkit.mutation import clone
from lampwork.ops.toolkit.promotion import complex_type, to_float

FORWARD, BACKWARD = -1, 1

Lengths = dict[int, int]  # For each dim that is transformed. A real signal's own dim is last.


class Scaling(IntEnum):
    """What the sums are divided by, numbered as torch numbers it."""

    NONE = 0
    ROOT_OF_LENGTH = 1
    LENGTH = 2

    @staticmethod
    def named(norm: str | None, sign: int) -> Scaling:
        is_known = norm in (None, "backward", "forward", "ortho")
        check(is_known, RuntimeError, "there is no normalisation named {}", norm)
        if norm == "ortho":
            return Scaling.ROOT_OF_LENGTH
        return Scaling.LENGTH if (norm == "forward") == (sign == FORWARD) else Scaling.NONE

    def factor(self, length: int) -> float:
        return (1, 1 / math.sqrt(length), 1 / length)[self]


def constant_length(n: Size) -> int:
    check(n > 0, RuntimeError, "a transform cannot have {} points", n)
    return operator.index(n)


def _cropped(x: Tensor, lengths: Lengths) -> tuple[Tensor, Order]:
    """`x` with at most these sizes, and the order in which its dims would lie once padded."""
    require(x.count != 0, "it has no points")
    for dim, n in lengths.items():
        x = window(x, dim, 0, n) if x.shape[dim] >= n else x
    is_padded = not all(same(x.shape[dim], n) for dim, n in lengths.items())
    return x, suggested_order(x.shape, x.strides) if is_padded else stride_order(x.strides)


def _innermost(order: Order, dims: Sequence[int]) -> Order:
    return (*(dim for dim in order if dim not in dims), *dims)


def _is_own_mirror(k: Expr, n: int) -> Expr:
    """Whether a real signal has no imaginary part at this frequency."""
    return k.eq(0) | (2 * k).eq(n)


def _along(
    x: Tensor, dim: int, n: int, sign: int, count: int, is_real: bool = False
) -> Callable[..., Expr]:
    """An element of the transform along one dim, of which `x` has at most `n` points."""
    signal = x.movedim(dim, -1)
    if not isinstance(given := signal.shape[-1], int):
        signal = signal.constant_pad_nd([0, n - given])
    sums = transform(signal, n, sign, count, is_real)
    return lambda *i: sums(*replaced(i, dim), i[dim])


def complex_to_complex(x: Tensor, lengths: Lengths, sign: int, scaling: Scaling) -> Tensor:
    if not lengths:
        return clone(x)
    x, order = _cropped(x, lengths)
    dims = [dim for dim in order if dim in lengths]
    return _over(x, {dim: lengths[dim] for dim in dims}, sign, scaling, _innermost(order, dims))


def _over(x: Tensor, lengths: Lengths, sign: int, scaling: Scaling, order: Order) -> Tensor:
    for dim, n in reversed(lengths.items()):
        sums = _along(x, dim, n, sign, n)
        element = partial(lambda f, by, *i: scale(f(*i), by), sums, scaling.factor(n))
        x = compute(replaced(x.shape, dim, n), element, order)
    return x


def real_to_complex(x: Tensor, lengths: Lengths, scaling: Scaling, is_half: bool) -> Tensor:
    x, order = _cropped(x, lengths)
    *_, (last, n) = lengths.items()
    others = {dim: lengths[dim] for dim in order if dim in lengths and dim != last}
    order, count = _innermost(order, [*others, last]), n // 2 + 1 if is_half else n
    sums = _along(x, last, n, FORWARD, count)

    def element(*i: Expr) -> Expr:
        real, imaginary = scale(sums(*i), scaling.factor(n)).args
        return pair(real, select(_is_own_mirror(i[last], n), 0, imaginary))

    spectrum = compute(replaced(x.shape, last, count), element, order)
    return _over(spectrum, others, FORWARD, scaling, order)


def complex_to_real(x: Tensor, lengths: Lengths, sign: int, scaling: Scaling) -> Tensor:
    """`x` has the first half of the last dim's frequencies, whose mirror images are implied."""
    *others, (last, n) = lengths.items()
    x, order = _cropped(x, {**lengths, last: n // 2 + 1})
    if others:
        dims = [dim for dim in order if dim in lengths and dim != last]
        order = _innermost(order, dims)
        x = _over(x, {dim: lengths[dim] for dim in dims}, sign, scaling, order)

    def with_mirror(*i: Expr) -> Expr:
        """A frequency and its mirror image add up to twice the real part of either."""
        z = x.at(*i)
        return select(_is_own_mirror(i[last], n), cast(z.args[0], z.dtype), scale(z, 2))

    sums = _along(compute(x.shape, with_mirror), last, n, sign, n, is_real=True)
    shape, factor = replaced(x.shape, last, n), scaling.factor(n)
    return compute(shape, lambda *i: sums(*i) * factor, _innermost(order, [last]))


def _inexact(x: Tensor) -> Tensor:
    dtype = to_float(x.dtype)
    complex_type(dtype)
    return as_type(x, dtype)


def _as_complex(x: Tensor) -> Tensor:
    return as_type(x, complex_type(to_float(x.dtype)))


def _as_real(x: Tensor) -> Tensor:
    check(not x.is_paired, RuntimeError, "expected a real signal, not one of {}", x.dtype)
    return _inexact(x)


def _lengths(x: Tensor, sizes: Sizes | None, dims: Sizes | None, is_half: bool = False) -> Lengths:
    """What the arguments `s` and `dim` ask for. With `is_half`, `x` is half of a spectrum."""
    if dims is None:
        count = x.rank if sizes is None else len(sizes)
        check(count <= x.rank, RuntimeError, "{} sizes are given for {} dims", count, x.rank)
        dims = range(x.rank - count, x.rank)
    for dim in dims:
        check_has_dim(x, operator.index(dim))
    chosen, sizes = wrap_dims(dims, x.rank), [-1] * len(dims) if sizes is None else sizes
    check(len(sizes) == len(dims), RuntimeError, "sizes {} do not suit dims {}", sizes, chosen)
    lengths = {}
    for dim, size in zip(chosen, sizes, strict=True):
        own = 2 * (x.shape[dim] - 1) if is_half and dim == chosen[-1] else x.shape[dim]
        lengths[dim] = constant_length(own if size == -1 else size)
    return lengths


def _some(lengths: Lengths) -> Lengths:
    check(bool(lengths), RuntimeError, "it must transform at least one dim")
    return lengths


def _fftn(sign: int, x: Tensor, sizes: Sizes | None, dims: Sizes | None, norm: str) -> Tensor:
    lengths = _lengths(x, sizes, dims)
    return complex_to_complex(_as_complex(x), lengths, sign, Scaling.named(norm, sign))


def _fft(sign: int, x: Tensor, sizes: Sizes | None, dims: Sizes, norm: str) -> Tensor:
    if x.is_paired:
        return _fftn(sign, x, sizes, dims, norm)
    lengths = _lengths(x, sizes, dims)
    spectrum = real_to_complex(_inexact(x), lengths, Scaling.named(norm, sign), is_half=False)
    return spectrum if sign == FORWARD else conjugated(spectrum)


def _rfftn(x: Tensor, sizes: Sizes | None, dims: Sizes | None, norm: str) -> Tensor:
    x = _as_real(x)
    lengths = _some(_lengths(x, sizes, dims))
    return real_to_complex(x, lengths, Scaling.named(norm, FORWARD), is_half=True)


def _ihfftn(x: Tensor, sizes: Sizes | None, dims: Sizes | None, norm: str) -> Tensor:
    x = _as_real(x)
    *others, last = _some(_lengths(x, sizes, dims)).items()
    scaling = Scaling.named(norm, BACKWARD)
    if others:
        require(all(x.shape[dim] >= n for dim, n in others), "it pads more than its last dim")
        x = _cropped(x, dict(others))[0]
    spectrum = conjugated(real_to_complex(x, dict([last]), scaling, is_half=True))
    return complex_to_complex(spectrum, dict(others), BACKWARD, scaling) if others else spectrum


def _to_real(sign: int, x: Tensor, sizes: Sizes | None, dims: Sizes | None, norm: str) -> Tensor:
    lengths = _some(_lengths(x, sizes, dims, is_half=True))
    return complex_to_real(_as_complex(x), lengths, sign, Scaling.named(norm, sign))


Transform = Callable[..., Tensor]


def _define(name: str, over_dims: Transform, over_one: Transform | None = None) -> None:
    def along_one(x: Tensor, n: Size | None, dim: Size, norm: str | None) -> Tensor:
        check_has_dim(x, operator.index(dim))
        sizes = None if n is None else [constant_length(n)]
        return (over_one or over_dims)(x, sizes, [dim], norm)

    for suffix, parameters, define in (
        ("", "int? n=None, int dim=-1", along_one),
        ("2", "int[1]? s=None, int[1] dim=[-2, -1]", over_dims),
        ("n", "int[1]? s=None, int[1]? dim=None", over_dims),
    ):
        kind = f"aten::fft_{name}{suffix}"
        op(f"{kind}(Tensor self, {parameters}, str? norm=None) -> Tensor")(define)
        on_complex(kind)(None)
        derivatives.declare(kind)
        derivatives.declare_complex(kind)


_define("fft", partial(_fftn, FORWARD), partial(_fft, FORWARD))
_define("ifft", partial(_fftn, BACKWARD), partial(_fft, BACKWARD))
_define("rfft", _rfftn)
_define("irfft", partial(_to_real, BACKWARD))
_define("hfft", partial(_to_real, FORWARD))
_define("ihfft", _ihfftn)


def _given(x: Tensor, dims: Sizes, scaling: Size, is_complex: bool) -> tuple[Lengths, Scaling]:
    """The arguments of one of eager's own three transforms, which check almost nothing."""
    is_plain = dims and all(0 <= dim < x.rank for dim in dims) and 0 <= scaling <= 2
    require(is_plain and x.is_paired == is_complex, "its arguments are unusual")
    complex_type(x.dtype)
    return _lengths(x, None, dims), Scaling(operator.index(scaling))


@op("aten::_fft_c2c(Tensor self, int[] dim, int normalization, bool forward) -> Tensor")
def _c2c(x: Tensor, dims: Sizes, normalisation: Size, is_forward: bool) -> Tensor:
    lengths, scaling = _given(x, dims, normalisation, is_complex=True)
    return complex_to_complex(x, lengths, FORWARD if is_forward else BACKWARD, scaling)


@op("aten::_fft_r2c(Tensor self, int[] dim, int normalization, bool onesided) -> Tensor")
def _r2c(x: Tensor, dims: Sizes, normalisation: Size, is_half: bool) -> Tensor:
    return real_to_complex(x, *_given(x, dims, normalisation, is_complex=False), is_half)


@op("aten::_fft_c2r(Tensor self, int[] dim, int normalization, int last_dim_size) -> Tensor")
def _c2r(x: Tensor, dims: Sizes, normalisation: Size, size: Size) -> Tensor:
    lengths, scaling = _given(x, dims, normalisation, is_complex=True)
    last = operator.index(dims[-1])
    require(size > 0 and size // 2 + 1 == lengths[last], "its arguments are unusual")
    return complex_to_real(x, {**lengths, last: constant_length(size)}, BACKWARD, scaling)


on_complex("aten::_fft_c2c", "aten::_fft_c2r")(None)


def _frequencies(is_half: bool, n: Size, spacing: Scalar, dtype: DType | None) -> Tensor:
    dtype = default_dtype() if dtype is None else dtype
    require(dtype.is_floating and not dtype.is_half, f"it has no native form for {dtype}")
    require(n > 0, "it has no points")
    step = cast(1 / (cast(as_expr(n), FLOAT) * cast(unwrap(spacing), FLOAT)), dtype)

    def element(k: Expr) -> Expr:
        return cast(k if is_half else select(2 * k < n, k, k - n), dtype) * step

    return compute(checked_shape([n // 2 + 1 if is_half else n]), element)


factory("fft_fftfreq(int n, float d=1.0")(partial(_frequencies, False))
factory("fft_rfftfreq(int n, float d=1.0")(partial(_frequencies, True))

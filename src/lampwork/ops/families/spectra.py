"""Fourier transforms along one dim, and the short-time transform."""

from __future__ import annotations

import math
from functools import partial

from lampwork.ir.expr import Expr, select
from lampwork.ops.families.complex_numbers import view_as_real
from lampwork.ops.families.factories import filled
from lampwork.ops.families.views import unsqueeze, window
from lampwork.ops.symbolic.complex import Complex, complex_type
from lampwork.ops.symbolic.emission import check, prefer_torch, require
from lampwork.ops.symbolic.layout import Order, stride_order, suggested_order
from lampwork.ops.symbolic.primitives import Element, compute
from lampwork.ops.symbolic.scalars import Size
from lampwork.ops.symbolic.table import on_complex, op
from lampwork.ops.symbolic.tensor import Tensor, replaced, wrap_dim
from lampwork.ops.toolkit.fourier import transform
from lampwork.ops.toolkit.mutation import clone

_FORWARD, _BACKWARD = -1, 1
# The longest transform that was measured to beat torch's, and likewise the most points in a
# whole batch of transforms from complex numbers.
_LONGEST = _MOST_COMPLEX_POINTS = 1 << 14


def _constant_length(n: Size) -> int:
    require(isinstance(n, int), "its length is not a constant")
    check(n > 0, RuntimeError, "a transform cannot have {} points", n)
    require(n <= _LONGEST, f"torch is faster with more than {_LONGEST} points")
    return int(n)


def _scale(norm: str | None, sign: int, n: int) -> float:
    is_known = norm in (None, "backward", "forward", "ortho")
    check(is_known, RuntimeError, "there is no normalisation named {}", norm)
    if norm == "ortho":
        return 1 / math.sqrt(n)
    return 1 / n if (norm == "forward") == (sign == _FORWARD) else 1


def _checked_dim(x: Tensor, dim: Size) -> int:
    complex_type(x.storage.dtype if isinstance(x, Complex) else x.dtype)
    require(x.rank > 0 and x.count != 0, "it has no points")
    return wrap_dim(dim, x.rank)


def _signal(x: Tensor, dim: int, most: int) -> Tensor:
    """At most `most` points of `x` in the last dim, after a dim for its one or two parts."""
    given = _constant_length(most if x.shape[dim] >= most else x.shape[dim])
    x = window(x, dim, 0, given).movedim(dim, -1)
    if not isinstance(x, Complex):
        return unsqueeze(x, -2)
    prefer_torch(unless=x.count <= _MOST_COMPLEX_POINTS, reason="torch is faster at this size")
    real, imaginary = x.parts()
    return compute(
        (*x.shape[:-1], 2, x.shape[-1]),
        lambda *i: select(i[-2].eq(0), real.at(*i[:-2], i[-1]), imaginary.at(*i[:-2], i[-1])),
    )


def _result_order(x: Tensor, dim: int, needed: int) -> Order:
    """Eager puts the transformed dim innermost, and the others as they lie once padded."""
    is_padded = x.shape[dim] < needed
    order = suggested_order(x.shape, x.strides) if is_padded else stride_order(x.strides)
    return (*(other for other in order if other != dim), dim)


def _part(sums: Element, dim: int, scale: float, part: int, *i: Expr) -> Expr:
    value = sums(*replaced(i, dim), part, i[dim])
    return value if scale == 1 else value * scale


def _is_own_mirror(k: Expr, n: int) -> Expr:
    """Whether a real signal has no imaginary part at this frequency."""
    return k.eq(0) | (2 * k).eq(n)


def _spectrum(
    sign: int, is_half: bool, x: Tensor, length: Size | None, dim: Size, norm: str | None
) -> Complex:
    dim, is_real = _checked_dim(x, dim), not isinstance(x, Complex)
    n = _constant_length(x.shape[dim] if length is None else length)
    count, scale = n // 2 + 1 if is_half else n, _scale(norm, sign, n)
    sums = transform(_signal(x, dim, n), n, _FORWARD if is_real else sign, count, 2)
    real, imaginary = (partial(_part, sums, dim, scale, part) for part in range(2))

    def exact(*i: Expr) -> Expr:
        return select(_is_own_mirror(i[dim], n), 0, imaginary(*i))

    shape, order = replaced(x.shape, dim, count), _result_order(x, dim, n)
    result = Complex.computed(shape, real, exact if is_real else imaginary, order)
    return result.conj() if is_real and sign == _BACKWARD else result


_PARAMETERS = "(Tensor self, int? n=None, int dim=-1, str? norm=None) -> Tensor"
op(f"aten::fft_rfft{_PARAMETERS}")(partial(_spectrum, _FORWARD, True))
for _name, _sign in (("aten::fft_fft", _FORWARD), ("aten::fft_ifft", _BACKWARD)):
    on_complex(_name)(op(f"{_name}{_PARAMETERS}")(partial(_spectrum, _sign, False)))


@on_complex("aten::fft_irfft")
@op(f"aten::fft_irfft{_PARAMETERS}")
def real_signal(x: Tensor, length: Size | None, dim: Size, norm: str | None) -> Tensor:
    dim = _checked_dim(x, dim)
    if not isinstance(x, Complex):
        x = clone(x)  # The result is laid out after eager's complex copy, which is dense.
    n = _constant_length(2 * (x.shape[dim] - 1) if length is None else length)
    half, scale = _signal(x, dim, n // 2 + 1), _scale(norm, _BACKWARD, n)

    def with_mirror(*i: Expr) -> Expr:
        """A frequency and its mirror image add up to twice the real part of either."""
        alone = select(i[-2].eq(0), half.at(*i), 0)
        return select(_is_own_mirror(i[-1], n), alone, half.at(*i) * 2)

    sums = transform(compute(half.shape, with_mirror), n, _BACKWARD, n, 1)
    element = partial(_part, sums, dim, scale, 0)
    return compute(replaced(x.shape, dim, n), element, _result_order(x, dim, n // 2 + 1))


@op(
    "aten::stft(Tensor self, int n_fft, int? hop_length=None, int? win_length=None,"
    " Tensor? window=None, bool normalized=False, bool? onesided=None, bool? return_complex=None,"
    " bool? align_to_window=None) -> Tensor"
)
def short_time_transform(
    x: Tensor,
    length: Size,
    hop: Size | None,
    width: Size | None,
    taper: Tensor | None,
    normalised: bool,
    is_half: bool | None,
    as_complex: bool | None,
    is_aligned: bool | None,
) -> Tensor:
    n = _constant_length(length)
    hop, width = n // 4 if hop is None else hop, n if width is None else width
    require(not is_aligned, "it aligns frames to the window")
    require(taper is None or taper.dtype is x.dtype, "its window has another dtype")
    check(as_complex is not None, RuntimeError, "a real signal needs `return_complex`")
    check(x.rank in (1, 2), RuntimeError, "expected 1 or 2 dims, not shape {}", list(x.shape))
    fits = (width > 0) & (width <= n) & (taper is None or taper.shape == (width,))
    check(fits, RuntimeError, "the window must have {} points, and at most {}", width, n)
    frames = x.unfold(-1, n, hop)
    if taper is not None or width < n:
        taper = filled((width,), 1, x.dtype) if taper is None else taper
        before = (n - width) // 2
        frames = frames * taper.constant_pad_nd([before, n - width - before])
    norm = "ortho" if normalised else None
    spectra = _spectrum(_FORWARD, is_half is not False, frames, n, -1, norm)
    result: Complex = spectra.transpose(-2, -1)
    return result if as_complex else view_as_real(result)

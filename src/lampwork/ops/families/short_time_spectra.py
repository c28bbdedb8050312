"""The short-time Fourier transform and its inverse."""

from __future__ import annotations

import operator
from functools import reduce

from lampwork.ir.dtypes import DType
from lampwork.ir.expr import Expr, Reduction, maximum, minimum, select
from lampwork.ops import derivatives
from lampwork.ops.families.complex_numbers import view_as_real
from lampwork.ops.families.factories import filled
from lampwork.ops.families.spectra import (
    BACKWARD,
    FORWARD,
    Scaling,
    complex_to_complex,
    complex_to_real,
    constant_length,
    real_to_complex,
)
from lampwork.ops.families.views import window
from lampwork.ops.symbolic.emission import check, require
from lampwork.ops.symbolic.primitives import check_each, compute, reduce_over
from lampwork.ops.symbolic.scalars import Size
from lampwork.ops.symbolic.table import on_complex, op
from lampwork.ops.symbolic.tensor import Tensor
from lampwork.ops.toolkit.promotion import complex_type

_FRAMING = "int n_fft, int? hop_length=None, int? win_length=None, Tensor? window=None"
_OPTIONS = (
    "bool normalized=False, bool? onesided=None, bool? return_complex=None,"
    " bool? align_to_window=None) -> Tensor"
)
# Up to this many frames that overlap, each is a term of its own rather than a step of a loop.
_MOST_TERMS = 8
_LEAST_COVERAGE = 1e-11  # Eager's bound on the sum of the squared windows at any point.


def _require_no_wider(taper: Tensor | None, signal: Tensor) -> None:
    """`hann_window` and its like give float32 unless told, whatever the signal is."""
    fits = taper is None or taper.dtype is DType.FLOAT32 or taper.dtype.part is signal.dtype.part
    require(fits, "its window has another dtype")


def _centred(taper: Tensor | None, width: Size, n: int, dtype: DType) -> Tensor:
    """The window, padded to the length of a frame."""
    fits = (width > 0) & (width <= n) & (taper is None or taper.shape == (width,))
    check(fits, RuntimeError, "the window must have {} points, and at most {}", width, n)
    taper, before = filled((width,), 1, dtype) if taper is None else taper, (n - width) // 2
    padded: Tensor = taper.constant_pad_nd([before, n - width - before])
    return padded


@op(f"aten::stft(Tensor self, {_FRAMING}, {_OPTIONS}")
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
    n = constant_length(length)
    complex_type(x.dtype)
    hop, width = n // 4 if hop is None else hop, n if width is None else width
    require(not is_aligned, "it aligns frames to the window")
    _require_no_wider(taper, x)
    is_complex = x.is_paired or (taper is not None and taper.is_paired)
    is_told = as_complex is not None or is_complex
    check(is_told, RuntimeError, "a real signal needs `return_complex`")
    check(x.rank in (1, 2), RuntimeError, "expected 1 or 2 dims, not shape {}", list(x.shape))
    check(not (is_complex and is_half), RuntimeError, "a complex signal's spectrum has two sides")
    frames = x.unfold(-1, n, hop)
    if taper is not None or width != n:
        frames = frames * _centred(taper, width, n, x.dtype.part)
    lengths, scaling = {x.rank: n}, Scaling.ROOT_OF_LENGTH if normalised else Scaling.NONE
    if is_complex:
        spectra = complex_to_complex(frames, lengths, FORWARD, scaling)
    else:
        spectra = real_to_complex(frames, lengths, scaling, is_half is not False)
    result: Tensor = spectra.transpose(-2, -1)
    return view_as_real(result) if as_complex is False else result


@op(
    f'aten::stft.center(Tensor self, {_FRAMING}, bool center=True, str pad_mode="reflect",'
    f" {_OPTIONS}"
)
def padded_short_time_transform(
    x: Tensor,
    length: Size,
    hop: Size | None,
    width: Size | None,
    taper: Tensor | None,
    is_centred: bool,
    mode: str,
    *options: bool,
) -> Tensor:
    require(options[-1] is None, "it aligns frames to the window")
    if is_centred and x.rank in (1, 2):
        x = x.unsqueeze(0).pad([length // 2] * 2, mode).squeeze(0)
    return short_time_transform(x, length, hop, width, taper, *options)


def _overlap_added(frames: Tensor, hop: int) -> Tensor:
    """The sum of the frames, each `hop` points after the last. It may end in a few more zeros."""
    *batch, count, n = frames.shape
    depth = -(-int(n) // hop)
    frames = frames.constant_pad_nd([0, depth * hop - n]) if n % hop else frames

    def element(*point: Expr) -> Expr:
        *b, block, t = point

        def term(age: Expr | int) -> Expr:
            frame = block - age
            value = frames.at(*b, minimum(maximum(frame, 0), count - 1), age * hop + t)
            return select((frame >= 0) & (frame < count), value, 0)

        if depth <= _MOST_TERMS:
            return reduce(operator.add, map(term, range(depth)))
        return reduce_over(Reduction.SUM, [depth], term)

    blocks: Tensor = compute((*batch, count + depth - 1, hop), element).flatten(-2)
    return blocks


@op(
    f"aten::istft(Tensor self, {_FRAMING}, bool center=True, bool normalized=False,"
    " bool? onesided=None, int? length=None, bool return_complex=False) -> Tensor"
)
def inverse_short_time_transform(
    z: Tensor,
    length: Size,
    hop: Size | None,
    width: Size | None,
    taper: Tensor | None,
    is_centred: bool,
    normalised: bool,
    is_half: bool | None,
    wanted: Size | None,
    as_complex: bool,
) -> Tensor:
    check(z.is_paired, RuntimeError, "expected a complex spectrum, not one of {}", z.dtype)
    check(z.rank in (2, 3), RuntimeError, "expected 2 or 3 dims, not shape {}", list(z.shape))
    _require_no_wider(taper, z)
    require(taper is None or not taper.is_paired, "its window is complex")
    n, (bins, count) = constant_length(length), z.shape[-2:]
    hop, width = n // 4 if hop is None else hop, n if width is None else width
    is_half = bool(bins != n) if is_half is None else is_half
    message = "a spectrum of {} frequencies does not suit frames of {} points"
    check(bins == (n // 2 + 1 if is_half else n), RuntimeError, message, bins, n)
    message = "frames of {} points cannot be {} apart"
    check((hop > 0) & (hop <= width), RuntimeError, message, width, hop)
    check(not (as_complex and is_half), RuntimeError, "a complex signal's spectrum has two sides")
    hop, taper = operator.index(hop), _centred(taper, width, n, z.dtype.part)

    whole, start = n + hop * (count - 1), n // 2 if is_centred else 0
    kept = whole - 2 * start if wanted is None else wanted
    require(kept > 0 and start + kept <= whole, "its result is empty, or is padded with a warning")
    lengths, scaling = {z.rank - 1: n}, Scaling.ROOT_OF_LENGTH if normalised else Scaling.LENGTH
    inverse = complex_to_complex if as_complex else complex_to_real
    frames = inverse(z.transpose(-2, -1), lengths, BACKWARD, scaling) * taper
    sums = window(_overlap_added(frames, hop), z.rank - 2, start, kept)
    coverage = window(_overlap_added((taper * taper).expand([count, n]), hop), 0, start, kept)
    message = "the windows must overlap so that they cover every point"
    check_each([kept], lambda t: ~(coverage.at(t) < _LEAST_COVERAGE), RuntimeError, message)
    return sums / coverage


on_complex("aten::stft", "aten::istft")(None)
derivatives.declare("istft stft")
derivatives.declare_complex("istft stft")

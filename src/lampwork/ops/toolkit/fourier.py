"""The discrete Fourier transform, in a few passes over its points.

A length `r * m` is `r` interleaved transforms of length `m`, which are turned by twiddle factors
and then combined by transforms of length `r`. Each such pass leaves its results in order
(Stockham's method). It is butterflies if `r` is small, and otherwise a `dot` with a matrix.
A length with a large prime factor becomes a convolution of an easier length (Bluestein's method).
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from lampwork.ir.dtypes import DType
from lampwork.ir.expr import (
    ONE,
    ZERO,
    Expr,
    Op,
    Reduction,
    apply,
    axis,
    cast,
    const,
    minimum,
    pair,
    reduce,
    select,
)
from lampwork.ir.expr.pairs import conjugate, part_of, scale
from lampwork.ir.loops.program import TINY
from lampwork.ops.symbolic.emission import current
from lampwork.ops.symbolic.layout import dense_strides
from lampwork.ops.symbolic.primitives import Element, compute, concatenate, kept
from lampwork.ops.symbolic.scalars import Size
from lampwork.ops.symbolic.tensor import Tensor

# A longer sum would be less accurate than eager's butterflies, as well as slow.
_GREATEST_RADIX = 32
# Up to here one such sum for a prime is still several times less work than a convolution.
_PRIMES = [p for p in range(_GREATEST_RADIX, 128) if all(p % q for q in range(2, p))]
# The length of a vector, and what turning and storing a value costs in multiply-adds.
_LANES, _PASS_COST = 16, 24
# From here on, halving the length of a real transform repays the pass that it adds.
_LEAST_HALVED = 8192


# What a pass of butterflies costs for each element, by radix, in the same unit.
_BUTTERFLY_COSTS = {2: 16, 3: 19, 4: 19, 8: 23}


class _Pass(NamedTuple):
    radix: int
    is_product: bool


@cache
def _plan(length: int, has_butterflies: bool = True, done: int = 1) -> tuple[float, list[_Pass]]:
    """The least cost for each element, and its passes, of what is left after `done` points."""
    if length == 1:
        return 0, []
    plans: list[tuple[float, list[_Pass]]] = [(math.inf, [])]
    for radix in (*range(2, _GREATEST_RADIX + 1), *_PRIMES):
        if length % radix == 0:
            # The first pass has its vectors along its own results, and the rest along those done.
            run, parts = (radix, 1.5) if done == 1 else (done, 2)
            waste = math.ceil(run / _LANES) * _LANES / run
            is_product = done == 1 or not has_butterflies or radix not in _BUTTERFLY_COSTS
            cost = 2 * parts * radix + _PASS_COST if is_product else _BUTTERFLY_COSTS[radix]
            rest, passes = _plan(length // radix, has_butterflies, done * radix)
            plans.append((cost * waste + rest, [_Pass(radix, is_product), *passes]))
    return min(plans)


def _rotations(period: int, sign: int, dtype: DType) -> Element:
    """How much part `source` of a number adds to part `target` when it is turned by `steps`."""

    def cosine(quarter_steps: Expr) -> Expr:
        # Measured from the nearest zero, so that 0 and 1 are exact and the symmetries hold.
        folded = minimum(quarter_steps, 4 * period - quarter_steps)
        angle = cast(period - folded, DType.FLOAT64) * (math.pi / 2 / period)
        return cast(apply(Op.SIN, angle), dtype)

    def rotation(target: Expr, source: Expr, steps: Expr) -> Expr:
        return cosine((4 * steps + sign * (source - target) * period + 4 * period) % (4 * period))

    return rotation


def transform(x: Tensor, length: int, sign: int, count: int, is_real: bool = False) -> Element:
    """The sums of `x[..., t] * exp(sign * 2 pi i k t / length)`, as `element(*batch, k)`.

    `x` is real or complex, and has at most `length` points; the rest are zeros. Only the first
    `count` sums may be asked for. With `is_real` they are given without their imaginary parts.
    """
    if length == 1 or _plan(length)[0] == math.inf:
        whole = _by_convolution(x, length, sign) if length > 1 else x.to(x.dtype.paired).at
        return (lambda *i: whole(*i).args[0]) if is_real else whole
    if length >= _LEAST_HALVED and length % 2 == 0 and current().substitutes is None:
        half, sizes = length // 2, (x.shape[-1], count)
        if not (x.is_paired or is_real) and sizes == (length, half + 1):
            return _from_real(x, half, sign)
        if x.is_paired and is_real and sizes == (half + 1, length):
            return _to_real(x, half, sign)
    if x.is_paired and not x.is_conjugate:
        signal = x.pairs.transpose(-2, -1)
    elif x.is_paired:
        shape = (*x.shape[:-1], 2, x.shape[-1])
        signal = compute(shape, lambda *i: part_of(x.at(*i[:-2], i[-1]), i[-2]))
    else:
        signal = x.unsqueeze(-2)
    sums = _in_passes(signal, length, sign, count, 1 if is_real else 2)

    def element(*i: Expr) -> Expr:
        real = sums.at(*i[:-1], 0, i[-1])
        return real if is_real else pair(real, sums.at(*i[:-1], 1, i[-1]))

    return element


def _unfolded(spectrum: Element, half: int, sign: int, turn: int, dtype: DType) -> Element:
    """A real signal's even and odd points can be the two parts of one complex signal of half its
    length. This gives the real one's spectrum from the other's if `turn` is -1, and back if 1."""
    rotation = _rotations(2 * half, sign, dtype)
    twiddles = kept(compute((2, half + 1), lambda part, k: rotation(part, ZERO, k)))

    def element(*point: Expr) -> Expr:
        *b, k = point
        own, mirror = scale(spectrum(*b, k), 0.5), scale(conjugate(spectrum(*b, half - k)), 0.5)
        odd = (own - mirror) * pair(twiddles.at(0, k), twiddles.at(1, k))
        return own + mirror + _rotated(odd, turn, 1, 4)

    return element


def _from_real(x: Tensor, half: int, sign: int) -> Element:
    sums = _in_passes(x.unflatten(-1, [half, 2]).transpose(-2, -1), half, sign, half, 2)
    sums = kept(concatenate([sums.narrow(-1, 0, half), sums.narrow(-1, 0, 1)], x.rank))

    def spectrum(*i: Expr) -> Expr:
        return pair(*(sums.at(*i[:-1], part, i[-1]) for part in (0, 1)))

    return _unfolded(spectrum, half, sign, -1, x.dtype)


def _to_real(x: Tensor, half: int, sign: int) -> Element:
    def spectrum(*i: Expr) -> Expr:
        """The frequencies at the two ends have no mirror image to share their weight with."""
        (real, imaginary), is_end = x.at(*i).args, i[-1].eq(0) | i[-1].eq(half)
        return pair(select(is_end, real * 2, real), select(is_end, 0, imaginary))

    batch, folded = x.shape[:-1], _unfolded(spectrum, half, sign, 1, x.dtype.part)
    signal = kept(compute((*batch, 2, half), lambda *i: part_of(folded(*i[:-2], i[-1]), i[-2])))
    sums = _in_passes(signal, half, sign, half, 2)
    points = compute((*batch, half, 2), lambda *i: sums.at(*i[:-2], i[-1], i[-2]))
    return points.restride((*batch, 2 * half), dense_strides((*batch, 2 * half))).at


def _by_convolution(x: Tensor, length: int, sign: int) -> Element:
    """Since `2 k t = k^2 + t^2 - (k - t)^2`, each factor is a product of three chirps."""
    least = 2 * length - 1
    easy = (odd << (-(-least // odd) - 1).bit_length() for odd in (1, 3, 5, 7, 9, 15))
    size = min(easy, key=lambda n: n * _plan(n)[0])
    rotation, dtype = _rotations(2 * length, sign, DType.FLOAT64), x.dtype.paired

    def chirp(t: Expr) -> Expr:
        return pair(*(rotation(part, ZERO, t * t % (2 * length)) for part in (ZERO, ONE)))

    def tap(t: Expr) -> Expr:
        lag = minimum(t, size - t)
        return select(lag < length, scale(conjugate(chirp(lag)), 1 / size), 0)

    # These two depend on no data, so they are worked out once, when the code is loaded.
    chirps = compute((length,), lambda t: cast(chirp(t), dtype))
    exact = transform(compute((size,), tap), size, -1, size)
    response = compute((size,), lambda k: cast(exact(k), dtype))

    chirped = compute(x.shape, lambda *i: cast(x.at(*i), dtype) * chirps.at(i[-1]))
    spectrum = transform(chirped, size, -1, size)
    filtered = compute((*x.shape[:-1], size), lambda *i: spectrum(*i) * response.at(i[-1]))
    convolved = transform(filtered, size, 1, length)
    return lambda *i: convolved(*i) * chirps.at(i[-1])


def _in_passes(signal: Tensor, length: int, sign: int, count: int, parts: int) -> Tensor:
    """`signal` and the result end in a dim of one or two parts and a dim of points."""
    # The transpose of a product is a product, but that of a butterfly is many scatters.
    passes = _plan(length, current().substitutes is None)[1]
    radices = [radix for radix, _ in passes]
    *batch, _, given = signal.shape
    left, done = length // radices[0], radices[0]
    rows = -(-given // left)
    padded: Tensor = signal.constant_pad_nd([0, rows * left - given]) if given % left else signal
    # Dims from here on: the batch, the transform, the part, the term or result, and the point.
    terms = padded.unflatten(-1, [rows, left]).movedim(-1, -3).unsqueeze(-1)
    wanted = [(2, radix) for radix in radices[:-1]] + [(parts, -(-count * radices[-1] // length))]
    sums: Tensor = _combined(terms, done, sign, *wanted[0]).flatten(-2)
    for (radix, is_product), results in zip(passes[1:], wanted[1:], strict=True):
        if is_product:
            sums = _combined(_turned(sums, radix, sign), radix, sign, *results).flatten(-2)
        else:
            sums = _butterflies(kept(sums), radix, sign, *results).flatten(-3)
    whole: Tensor = sums.select(len(batch), 0)
    return whole


def _twiddles(radix: int, done: Size, sign: int, dtype: DType) -> Tensor:
    rotation = _rotations(radix * int(done), sign, dtype)
    return kept(compute((2, radix, done), lambda part, t, k: rotation(part, ZERO, t * k)))


def _butterflies(sums: Tensor, radix: int, sign: int, parts: int, results: int) -> Tensor:
    """A whole pass as straight-line code. The results take two dims, each short enough to be
    unrolled, so that they share their partial sums."""
    *batch, count, _, done = sums.shape
    twiddles, left = _twiddles(radix, done, sign, sums.dtype), count // radix
    columns = min(results, TINY)
    rows = -(-results // columns)

    def element(*point: Expr) -> Expr:
        *b, which, part, row, column, k = point
        terms = [pair(*(sums.at(*b, t * left + which, p, k) for p in (0, 1))) for t in range(radix)]
        for t in range(1, radix):
            terms[t] *= pair(twiddles.at(0, t, k), twiddles.at(1, t, k))
        chosen, *others = _butterfly(terms, sign)[: rows * columns]
        for j, value in enumerate(others, 1):
            chosen = select(row.eq(j // columns) & column.eq(j % columns), value, chosen)
        return part_of(chosen, part)

    return kept(compute((*batch, left, parts, rows, columns, done), element))


def _butterfly(terms: Sequence[Expr], sign: int) -> list[Expr]:
    """The transform of 3 complex numbers, or of a power of 2."""
    n = len(terms)
    if n == 1:
        return [*terms]
    if n == 3:
        first, total = terms[0], terms[1] + terms[2]
        middle = first - scale(total, 0.5)
        side = scale(_rotated(terms[1] - terms[2], sign, 1, 4), math.sqrt(0.75))
        return [first + total, middle + side, middle - side]
    evens, odds = _butterfly(terms[::2], sign), _butterfly(terms[1::2], sign)
    halves = [(evens[j], _rotated(odds[j], sign, j, n)) for j in range(n // 2)]
    return [a + b for a, b in halves] + [a - b for a, b in halves]


def _rotated(z: Expr, sign: int, steps: int, period: int) -> Expr:
    if steps == 0:
        return z
    real, imaginary = z.args
    if 4 * steps == period:
        return pair(-imaginary, real) if sign > 0 else pair(imaginary, -real)
    angle = sign * math.tau * steps / period
    return z * pair(const(math.cos(angle), real.dtype), const(math.sin(angle), real.dtype))


def _turned(sums: Tensor, radix: int, sign: int) -> Tensor:
    """The transforms so far, gathered `radix` at a time and times their twiddle factors."""
    *batch, count, _, done = sums.shape
    twiddles, left = _twiddles(radix, done, sign, sums.dtype), count // radix

    def element(*point: Expr) -> Expr:
        *b, which, part, t, k = point
        own, other = (sums.at(*b, t * left + which, p, k) for p in (part, 1 - part))
        crossed = other * twiddles.at(1, t, k)
        return own * twiddles.at(0, t, k) + select(part.eq(0), -crossed, crossed)

    return compute((*batch, left, 2, radix, done), element)


def _combined(terms: Tensor, radix: int, sign: int, parts: int, results: int) -> Tensor:
    """The first `results` of a transform of length `radix`, along the dim of the terms."""
    *outer, sources, rows, done = terms.shape
    rotation = _rotations(radix, sign, terms.dtype)
    matrix = compute(
        (sources, rows, parts, results), lambda source, t, part, j: rotation(part, source, t * j)
    )

    kept(matrix)

    def element(*point: Expr) -> Expr:
        *b, part, j, k = point

        # `reduce_over` would unroll a short sum, and the passes would then fuse and repeat work.
        source, t = axis(sources, "k"), axis(rows, "k")
        product = terms.at(*b, source, t, k) * matrix.at(source, t, part, j)
        return reduce(Reduction.DOT, product, [source, t])

    return compute((*outer, parts, results, done), element)

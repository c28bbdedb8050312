"""Fit the polynomials of the vector maths.

python tools/fit_polynomials.py > src/lampwork/codegen/maths/coefficients.py
"""

import textwrap

import mpmath as mp
import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

mp.mp.prec = 200
POINTS = 400


def minimax(basis, wanted):
    """Lawson's iteration: least squares, reweighted until the error is level."""
    emphasis = np.ones(len(wanted))
    for _ in range(60):
        root = np.sqrt(emphasis)
        solution = np.linalg.lstsq(basis * root[:, None], wanted * root)[0]
        emphasis *= np.abs(basis @ solution - wanted)
        emphasis = emphasis / emphasis.max() + 1e-12
    return solution


def fit(function, weight, low, high, count, dtype):
    """Coefficients are rounded one by one, and those that remain make up for the rounding."""
    nodes = np.cos(np.pi * (np.arange(POINTS) + 0.5) / POINTS)
    grid = low + (high - low) * (nodes + 1) / 2
    samples = [(x, function(x), weight(x)) for x in map(mp.mpf, grid)]
    weights = np.array([float(w) for _, _, w in samples])
    found = np.array([mp.mpf(0)] * count)

    def residual():
        return np.array([float(w * (y - mp.polyval(list(found[::-1]), x))) for x, y, w in samples])

    for first in range(count):
        basis = np.polynomial.chebyshev.chebvander(nodes, count - first - 1)
        basis *= (weights * grid**first)[:, None]
        # The solver works in double precision, so it is applied to what it left over.
        for _ in range(3):
            step = Chebyshev(minimax(basis, residual()), [low, high]).convert(kind=Polynomial).coef
            found[first : first + len(step)] += step
        found[first] = mp.mpf(float(dtype(float(found[first]))))
    return [dtype(float(c)) for c in found], np.abs(residual()).max()


def odd(function):
    """f(x) = x + x**3 P(x**2), as a function of x**2 and the weight of its relative error."""
    return (
        lambda z: (function(mp.sqrt(z)) / mp.sqrt(z) - 1) / z,
        lambda z: z * mp.sqrt(z) / function(mp.sqrt(z)),
    )


def erfc_excess(t):
    x = 4 * (1 + t) / (1 - t)
    return (1 + 2 * x) * mp.exp(x * x) * mp.erfc(x) - 1


def both(low, high, single, double):
    return (low, high, single), (low, high, double)


# The formula, what P should equal, the weight of its error, and then for float32 and for float64
# the interval and the number of coefficients.
FITS = {
    "EXP": (
        "exp(x) = 1 + x P(x)",
        lambda x: mp.expm1(x) / x,
        lambda x: abs(x) / mp.exp(x),
        *both(-0.3467, 0.3467, 5, 11),
    ),
    "EXP2": (
        "2**x = 1 + x P(x)",
        lambda x: (2**x - 1) / x,
        lambda x: abs(x) / 2**x,
        *both(-0.5, 0.5, 5, 11),
    ),
    "EXPM1": (
        "expm1(x) = x + x**2 P(x)",
        lambda x: (mp.expm1(x) - x) / x**2,
        lambda x: x**2 / abs(mp.expm1(x)),
        *both(-0.3467, 0.3467, 5, 11),
    ),
    "SHORT_EXP": (
        "exp(x) = 1 + x P(x), between the entries of a table",
        lambda x: mp.expm1(x) / x,
        lambda x: abs(x) / mp.exp(x),
        (-0.01085, 0.01085, 2),
        (-0.0217, 0.0217, 6),
    ),
    "SHORT_LOG1P": (
        "log1p(x) = x + x**2 P(x), between the entries of a table",
        lambda x: (mp.log1p(x) - x) / x**2,
        lambda x: x**2 / abs(mp.log1p(x)),
        (-0.0209, 0.0209, 3),
        (-0.0417, 0.0417, 9),
    ),
    "LOG1P": (
        "log1p(x) = x + x**2 P(x)",
        lambda x: (mp.log1p(x) - x) / x**2,
        lambda x: x**2 / abs(mp.log1p(x)),
        (-0.2930, 0.4143, 8),
        None,
    ),
    "ATANH": ("atanh(x) = x + x**3 P(x**2)", *odd(mp.atanh), None, (0, 0.02945, 7)),
    "ATANH_TAIL": (
        "atanh(x) = x + x**3 / 3 + x**5 P(x**2)",
        lambda z: (odd(mp.atanh)[0](z) - mp.mpf(1) / 3) / z,
        lambda z: z * z,
        None,
        (0, 0.02945, 8),
    ),
    "SIN": ("sin(x) = x + x**3 P(x**2)", *odd(mp.sin), (0, 2.56, 4), (0, 2.468, 8)),
    "TAN": ("tan(x) = x + x**3 P(x**2)", *odd(mp.tan), (0, 0.65, 6), (0, 0.617, 14)),
    "ATAN": ("atan(x) = x + x**3 P(x**2)", *odd(mp.atan), *both(0, 1, 8, 20)),
    "ASIN": ("asin(x) = x + x**3 P(x**2)", *odd(mp.asin), *both(0, 0.25, 5, 12)),
    "ERF": (
        "erf(x) = x + x P(x**2)",
        lambda z: mp.erf(mp.sqrt(z)) / mp.sqrt(z) - 1,
        lambda z: mp.sqrt(z) / mp.erf(mp.sqrt(z)),
        *both(0, 1, 6, 12),
    ),
    "ERF_TAIL": (
        "erf(1 + x) = 1 - P(x)**4",
        lambda x: mp.erfc(1 + x) ** 0.25,
        # The true weight has the power 0.75. A little less makes the far end round to exactly 1.
        lambda x: 4 * mp.erfc(1 + x) ** 0.7,
        (0, 3, 8),
        (0, 5, 21),
    ),
    "ERFC": (
        "erfc(x) = exp(-x**2) (1 + P((x - 4) / (x + 4))) / (1 + 2 x)",
        erfc_excess,
        lambda t: 1 / (1 + erfc_excess(t)),
        (-0.778, 0.44, 10),
        (-0.778, 0.75, 22),
    ),
}


def main():
    print('"""Minimax polynomials, lowest power first. Written by tools/fit_polynomials.py.\n')
    print("Each has the interval of P's argument, and the relative error of the whole formula.")
    print('"""\n\nfrom lampwork.ir.dtypes import DType\n\n# fmt: off')
    for name, (formula, function, weight, *plans) in FITS.items():
        print(f"\n# {formula}\n{name} = {{")
        for dtype, plan in zip((np.float32, np.float64), plans, strict=True):
            if plan:
                found, error = fit(function, weight, *plan, dtype)
                print(f"    DType.{dtype.__name__.upper()}: (  # {list(plan[:2])}: {error:.1e}")
                print(textwrap.indent(textwrap.fill(", ".join(map(str, found)) + ",", 92), " " * 8))
                print("    ),")
        print("}")


if __name__ == "__main__":
    main()

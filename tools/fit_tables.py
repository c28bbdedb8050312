"""Work out the tables of the vector maths.

python tools/fit_tables.py > src/lampwork/codegen/maths/tables.py
"""

import textwrap

import mpmath as mp
import numpy as np
from fit_polynomials import fit

SIZES = {np.float32: 32, np.float64: 16}
ERF_WIDTH, ERF_TERMS = 1 / 8, 5


def powers(dtype):
    return [2 ** (mp.mpf(j) / SIZES[dtype]) for j in range(SIZES[dtype])]


def reciprocal(m, dtype):
    """Gal's method: of the floats near 1 / m, that whose logarithm is nearest to being a float."""
    nearest = dtype(1 / m)
    candidates = [mp.mpf(float(nearest + n * np.spacing(nearest))) for n in range(-64, 65)]
    return min(candidates, key=lambda c: abs(mp.log(c) - float(dtype(float(mp.log(c))))))


def reciprocals(dtype):
    size = SIZES[dtype]
    mantissas = [j / size if 4 * j >= 3 * size else 1 + j / size for j in range(size)]
    return [reciprocal(m, dtype) if 1 != m <= 1.5 else mp.mpf(1) for m in mantissas]


def erf_piece(centre):
    if centre == 4 - ERF_WIDTH:
        return [1] + [0] * (ERF_TERMS - 1)
    if centre == 0:
        weight, terms = lambda r: r / mp.erf(r), ERF_TERMS - 1
        return [0, *fit(lambda r: mp.erf(r) / r, weight, 0, ERF_WIDTH / 2, terms, np.float32)[0]]
    ends = -ERF_WIDTH / 2, ERF_WIDTH / 2
    return fit(lambda r: mp.erf(centre + r), lambda r: 1, *ends, ERF_TERMS, np.float32)[0]


def row(numbers, dtype, indent):
    text = ", ".join(repr(float(dtype(float(number)))) for number in numbers) + ","
    lines = textwrap.indent(textwrap.fill(text, 96 - indent), " " * (indent + 4))
    return f"(\n{lines}\n{' ' * indent})"


def by_dtype(name, meaning, entries):
    print(f"\n# {meaning}\n{name} = {{")
    for dtype in SIZES:
        print(f"    DType.{dtype.__name__.upper()}: {row(entries(dtype), dtype, 4)},")
    print("}")


def single(name, meaning, entries):
    print(f"\n# {meaning}\n{name} = {row(entries, np.float32, 0)}")


def main():
    print('"""Tables of two registers each. Written by tools/fit_tables.py."""')
    print("\nfrom lampwork.ir.dtypes import DType\n\n# fmt: off")
    by_dtype("POWERS", "2**(j / size)", powers)
    lost = [x - float(np.float32(float(x))) for x in powers(np.float32)]
    single("POWERS_LOW", "What float32 loses of those", lost)
    by_dtype("RECIPROCALS", "About 1 / m, where j is m * size modulo size", reciprocals)
    by_dtype("LOGS", "Minus their logarithms", lambda t: [-mp.log(x) for x in reciprocals(t)])
    logs = [-mp.log(x) for x in reciprocals(np.float32)]
    high = [mp.nint(x * 2**16) / 2**16 for x in logs]
    single("LOGS_HIGH", "Those of float32, in multiples of 2**-16", high)
    single("LOGS_LOW", "And the rest", [x - y for x, y in zip(logs, high, strict=True)])
    print("\n# For each power of r, its coefficient in erf(j / 8 + r)\nERF_PIECES = (")
    for column in zip(*(erf_piece(j * ERF_WIDTH) for j in range(32)), strict=True):
        print(f"    {row(column, np.float32, 4)},")
    print(")")


if __name__ == "__main__":
    main()

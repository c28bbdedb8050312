"""Arithmetic on polynomials, each held as a coefficient for every monomial."""

from __future__ import annotations

from operator import attrgetter
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lampwork.ir.expr.nodes import Monomial, Terms

_serial = attrgetter("serial")


def term_order(term: tuple[Monomial, int]) -> tuple[int, ...]:
    """The normal form has higher degrees first, and then older atoms."""
    monomial = term[0]
    if len(monomial) == 1:
        return -1, monomial[0].serial
    return -len(monomial), *map(_serial, monomial)


def add_product(total: Terms, a: Terms, b: Terms) -> Terms:
    """Add the product of `a` and `b` to `total`."""
    for left, p in a.items():
        for right, q in b.items():
            both = left + right
            monomial = tuple(sorted(both, key=_serial)) if left and right else both
            total[monomial] = total.get(monomial, 0) + p * q
    return total


def divide_terms(dividend: Terms, divisor: Terms) -> tuple[Terms, Terms]:
    """A quotient and a remainder, by the divisor's leading term."""
    quotient: Terms = {}
    rest = dict(dividend)
    lead, scale = next(iter(divisor.items()), ((), 0))
    for monomial in list(rest) if scale else ():
        atoms = list(monomial)
        for atom in lead:
            if atom not in atoms:
                break
            atoms.remove(atom)
        else:
            if rest[monomial] % scale == 0 or not monomial:
                quotient[tuple(atoms)] = times = rest[monomial] // scale
                add_product(rest, {tuple(atoms): -times}, divisor)
    return quotient, rest

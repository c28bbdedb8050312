import pytest
import torch
from operator_cases import (
    HALVES,
    assert_same,
    cases,
    pairs,
    randn,
    specials,
)


@pytest.mark.slow
@cases(
    (lambda x: (x.exp(), x.exp2(), x.expm1(), x.log(), x.log2(), x.log10(), x.log1p()), specials()),
    (lambda x: (x.sin(), x.cos(), x.tan(), x.asin(), x.acos(), x.atan()), specials()),
    (lambda x: (x.sinh(), x.cosh(), x.tanh(), x.asinh(), x.acosh(), x.atanh()), specials()),
    (lambda x: (x.erf(), x.erfc(), x.sigmoid(), x.lgamma(), x.logit(), x.logit(0.1)), specials()),
    (lambda x: (x.sinc(), x.angle(), x.deg2rad(), torch.special.entr(x)), specials()),
    (lambda a, b: (a.atan2(b), a.hypot(b), a.logaddexp(b), a.xlogy(b), a.nextafter(b)), *pairs()),
    *[
        (lambda x: (x.exp(), x.sin()), randn(19, dtype=t))
        for t in (*HALVES, torch.int64, torch.bool)
    ],
)
def test_values(program, arguments):
    assert_same(program, arguments)

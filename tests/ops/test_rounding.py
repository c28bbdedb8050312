import torch
from operator_cases import (
    assert_same,
    cases,
    randn,
    specials,
)


@cases(
    (lambda x: (x.floor(), x.ceil(), x.round(), x.trunc(), x.frac()), specials()),
    (lambda x: (x.floor(), x.round()), torch.tensor([2**60 + 1, -3])),
    (lambda x: (x.round(decimals=2), (x * 100).round(decimals=-1)), randn(19)),
)
def test_values(program, arguments):
    assert_same(program, arguments, signed_zeros=True, rtol=0, atol=0)

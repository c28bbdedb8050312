import torch
from operator_cases import (
    assert_same,
    assert_same_error,
    cases,
    pairs,
    randn,
    specials,
)


@cases(
    (
        lambda a, b: (a.maximum(b), torch.min(a, b), a.fmax(b), a.clamp(min=b), a.heaviside(b)),
        *pairs(),
    ),
    (lambda x: (x.clamp(-1, 2.0), x.clamp(2, 1), x.clamp_max(0), x.nan_to_num(7.0)), specials()),
    (lambda x: (x.clamp(min=0.5), x.clamp(max=3)), randn(19, dtype=torch.int32)),
    (
        lambda x: (torch.where(x > 0, x, 0), torch.where(x > 0, 1, 0.5), x.where(x < 1, -x)),
        randn(19),
    ),
    (lambda x, m: x.masked_fill(m, -torch.inf), randn(9, 4).t(), randn(9, dtype=torch.bool)),
    (lambda x, v: x.masked_fill_(x > 0, v), randn(19, dtype=torch.int32), torch.tensor(2.5)),
)
def test_values(program, arguments):
    assert_same(program, arguments)


@cases(
    (lambda x: x.clamp(), randn(3)),
    (lambda x: x.clamp(max=300), randn(3, dtype=torch.uint8)),
    (lambda x: x.masked_fill(x, 0), randn(3)),
)
def test_errors(program, arguments):
    assert_same_error(program, arguments)

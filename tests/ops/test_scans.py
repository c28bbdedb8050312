import torch
from operator_cases import cases, randn, specials
from structural_cases import assert_same_on_each, some_rows


@cases(
    (
        lambda x: (x.cumsum(0), x.cumsum(-1), x.cumprod(1), x.diff(n=2)),
        randn(19, 5).t(),
        randn(0, 3),
        randn(3, 5, dtype=torch.uint8),
    ),
    (
        lambda x: (x.cummax(0), x.cummin(0), x.logcumsumexp(0)),
        specials(),
        randn(19).round(),
        randn(),
    ),
    (lambda x: x.cumsum(0)[-1], torch.full((100_000,), 0.1)),
    (lambda x, m: x[m].cumsum_(0), *map(some_rows, (0, 1, 5))),
)
def test_as_eager(program, arguments):
    assert_same_on_each(program, arguments)

import torch
from operator_cases import (
    assert_same,
    cases,
    pairs,
    randn,
    specials,
)


@cases(
    (lambda a, b: (a == b, a != b, a < b, a <= b, a > b, a >= b, a.isclose(b)), *pairs()),
    (lambda x: (x.isnan(), x.isinf(), x.isfinite(), x.isneginf(), x.signbit()), specials()),
    (lambda x: (x > 2.5, x >= 3, x.isnan(), x.isfinite()), randn(19, dtype=torch.int32)),
    (lambda x: (x == 0.1, x > 0.1), torch.tensor([0.1, 0.2], dtype=torch.float16)),
    (lambda a, b: (a < b, a >= b), *pairs([0, 1], torch.bool)),
    (lambda x: (x.equal(x + 0), x.equal(x[1:]), x.allclose(x + 1e-2)), randn(19)),
    (lambda a, b: torch.isin(a, b), randn(4, 9, dtype=torch.int64), torch.arange(7)),
)
def test_values(program, arguments):
    assert_same(program, arguments)

import pytest
import torch
import torch.nn.functional as F
from operator_cases import (
    HALVES,
    INTEGERS,
    assert_same,
    assert_same_error,
    cases,
    randn,
)

import lampwork as lw

SHAPES = [
    ((9,), (9,)),
    ((5, 9), (9,)),
    ((9,), (2, 9, 7)),
    ((13, 9), (9, 35)),
    ((2, 1, 5, 9), (3, 9, 7)),
    ((5, 0), (0, 3)),
]


@pytest.mark.slow
@cases(
    *[(lambda a, b: a @ b, randn(*left), randn(*right)) for left, right in SHAPES],
    *[(lambda a: a @ a.t(), randn(5, 9, dtype=t)) for t in (*HALVES, *INTEGERS, torch.float64)],
    (lambda x, w, b: F.linear(x, w, b), randn(2, 5, 9), randn(20, 9), randn(20)),
    (
        lambda c, a: (c.addmm(a, a.t(), beta=0.5, alpha=2), c.addmv(a, a[0]), c.addr(c, c)),
        randn(5),
        randn(5, 9),
    ),
    (lambda c, a: torch.addmm(c, a, a, beta=0), torch.tensor(torch.nan), randn(5, 5)),
    (lambda c, a: (c.baddbmm(a, a), c.addbmm(a, a), a.bmm(a)), randn(5, 5), randn(3, 5, 5)),
    (lambda a, b: (torch.linalg.cross(a, b), torch.linalg.vecdot(a, b)), randn(19, 3), randn(1, 3)),
)
def test_values(program, arguments):
    assert_same(program, arguments)


@cases(
    (lambda a: a @ a, randn(3, 4)),
    (lambda a: a.mm(a), randn(2, 3, 3)),
    (lambda a: a @ a.double(), randn(3, 3)),
    (lambda a: a.bmm(a[:1]), randn(2, 3, 3)),
)
def test_errors(program, arguments):
    assert_same_error(program, arguments)


@cases(
    (lambda a, b: a @ b, randn(2, 0, 3), randn(2, 3, 4).double()),
    (lambda a, b: torch.cdist(a, b), randn(0, 3), randn(2, 3).double()),
)
def test_empty_tensors_may_differ_in_dtype(program, arguments):
    torch.testing.assert_close(lw.script(program)(*arguments), program(*arguments))

import pytest
import torch
import torch.nn.functional as F
from operator_cases import (
    assert_same,
    assert_same_error,
    cases,
    randn,
)

EQUATIONS = [
    ("bhqd,bhkd->bhqk", (2, 3, 5, 6), (2, 3, 7, 6)),
    ("ij,jk->ki", (5, 6), (6, 7)),
    ("...i,i", (2, 3, 6), (1,)),
    ("iij,k->jik", (5, 5, 3), (2,)),
    ("ij,kl->l", (5, 6), (3, 7)),
]


@pytest.mark.slow
@cases(
    *[
        (lambda e, a, b: torch.einsum(e, a, b), e, randn(*left), randn(*right))
        for e, left, right in EQUATIONS
    ],
    (lambda x: (torch.einsum("ii", x), torch.einsum("ij,jk,kl", x, x, x)), randn(5, 5)),
    (lambda x: torch.einsum("ii->i", x).zero_(), randn(5, 5)),
    (lambda x: torch.einsum("ij->i", x[:, :1]).zero_(), randn(5, 5)),
    (
        lambda a, b: (torch.tensordot(a, b, 1), a.inner(b.t()), a.kron(b)),
        randn(2, 3, 5),
        randn(5, 6),
    ),
    (lambda a, b, w: F.bilinear(a, b, w), randn(3, 5), randn(3, 6), randn(7, 5, 6)),
    (lambda x: (torch.linalg.multi_dot([x, x, x, x[0]]), x.matrix_power(5)), randn(5, 5) / 2),
)
def test_values(program, arguments):
    assert_same(program, arguments)


@cases(
    *[
        (lambda e, x: torch.einsum(e, x, x), e, randn(3, 4))
        for e in ("ij,jk", "ijk,ij", "ij,ij->k", "i{,ij", "ij")
    ]
)
def test_errors(program, arguments):
    assert_same_error(program, arguments)


def test_the_power_minus_one_has_the_layout_of_an_inverse():
    assert_same(lambda x: torch.linalg.matrix_power(x, -1), [randn(2, 2, 2) + 3 * torch.eye(2)])

import math

import pytest
import torch
import torch.nn.functional as F
from operator_cases import (
    assert_same,
    assert_same_error,
    cases,
    randn,
)

import lampwork as lw


@pytest.mark.slow
@cases(
    (
        lambda x: (x.norm(), x.norm(1, 0), x.norm(dim=1, p=3), x.norm(torch.inf), x.norm(0)),
        randn(5, 19),
    ),
    (
        lambda x: (
            torch.linalg.norm(x, 1),
            torch.linalg.norm(x, "fro"),
            torch.linalg.norm(x, -1, 1),
        ),
        randn(5, 19),
    ),
    (
        lambda a, b: (torch.cdist(a, b), torch.cdist(a, b, 1.0), F.pdist(b)),
        randn(2, 5, 3),
        randn(9, 3),
    ),
    (lambda x: (torch.cdist(x, x, math.inf), F.pdist(x, math.inf)), randn(4, 3).log()),
    (
        lambda a, b: (F.cosine_similarity(a, b), F.pairwise_distance(a, b), a.dist(b)),
        randn(5, 9),
        randn(9),
    ),
    (
        lambda x, g: (F.normalize(x), x.renorm(2, 0, 3), torch._weight_norm(x, g)),
        randn(5, 9),
        randn(5, 1),
    ),
)
def test_values(program, arguments):
    assert_same(program, arguments)


@cases(
    (lambda x: torch.linalg.vector_norm(x), torch.arange(3)),
    (lambda x: torch.linalg.vector_norm(x, torch.inf), randn(0)),
)
def test_errors(program, arguments):
    assert_same_error(program, arguments)


def test_a_cosine_whose_length_overflows_has_eagers_gradient():
    def f(a, b):
        return F.cosine_similarity(a, b, 0)

    a, b = torch.tensor([1e25, 1.0], requires_grad=True), torch.tensor([1.0, 2.0])
    ours, theirs = ((y, *torch.autograd.grad(y, a)) for y in (lw.script(f)(a, b), f(a, b)))
    torch.testing.assert_close(ours, theirs)


def test_a_spectral_norm_is_a_tensor_of_its_own():
    assert_same(lambda x: [torch.linalg.matrix_norm(x, p) for p in (2, -2)], [randn(5, 3, 2)])

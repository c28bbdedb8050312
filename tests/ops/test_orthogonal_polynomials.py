import pytest
import torch
from operator_cases import assert_same
from torch import special

X = torch.tensor([-1.5, -1, -0.7, -0.2, 0, 0.3, 0.5, 0.9, 1, 1.1], dtype=torch.float64)
NAMES = ["shifted_chebyshev_polynomial_w", "hermite_polynomial_he"]


@pytest.mark.parametrize("name", NAMES)
def test_each_element_has_its_own_degree(name):
    polynomial, degrees = getattr(special, name), torch.tensor([-1, 0, 1, 2.7, 8, 9, 10, 33, 40])
    assert_same(lambda x, n: (polynomial(x, n), polynomial(x, 5)), [X[:, None], degrees])


def test_a_number_as_the_point_or_a_high_degree():
    def program(x, n):
        return special.legendre_polynomial_p(0.25, n), special.laguerre_polynomial_l(x, 50)

    assert_same(program, [X, torch.arange(6)])


def test_huge_degrees_end_at_once():
    def program(x, n):
        return special.chebyshev_polynomial_u(x, n), special.hermite_polynomial_h(x, n)

    assert_same(program, [X[[0, 1, 8, 9]], torch.tensor([[1e12], [1e12 + 1], [1e30]]).double()])

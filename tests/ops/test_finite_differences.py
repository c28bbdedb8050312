import torch
from gradient_checks import check_gradients
from operator_cases import assert_same, assert_same_error, cases, randn

POINTS = torch.tensor([0.0, 0.5, 2.0, 2.25, 4.0, 7.0])


@cases(
    (lambda y: torch.gradient(y), randn(2, 7)),
    (lambda y: torch.gradient(y, spacing=[0.5, 3], dim=[1, 0], edge_order=2), randn(3, 7)),
    (lambda y, x: torch.gradient(y, spacing=[x], dim=0), randn(6, 5), POINTS),
    (lambda y, x: torch.gradient(y, spacing=[x], dim=-1, edge_order=2), randn(5, 6), POINTS),
)
def test_slopes(program, arguments):
    assert_same(program, arguments)


@cases(
    (lambda y: torch.gradient(y, edge_order=2), randn(2, 7)),
    (lambda y: torch.gradient(y, spacing=[1.0]), randn(2, 7)),
)
def test_errors(program, arguments):
    assert_same_error(program, arguments)


def test_gradients():
    arguments = [x.double().requires_grad_() for x in (randn(6), POINTS)]
    check_gradients(lambda y, x: torch.gradient(y, spacing=[x], edge_order=2), arguments)

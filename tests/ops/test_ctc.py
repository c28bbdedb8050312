import pytest
import torch
import torch.nn.functional as F
from gradient_checks import check_gradients
from operator_cases import assert_same_error, cases, randn

TARGETS = torch.tensor([[1, 1, 2], [3, 2, 9], [2, 2, 2], [9, 9, 9]])
TIMES, LENGTHS = torch.tensor([7, 4, 4, 3]), torch.tensor([3, 2, 3, 0])


@pytest.mark.slow
@pytest.mark.parametrize("reduction, drops", [("none", False), ("mean", True)])
def test_repeats_padding_an_empty_target_and_an_impossible_one(reduction, drops):
    def loss(x, targets):
        return F.ctc_loss(x.log_softmax(2), targets, TIMES, LENGTHS, 0, reduction, drops)

    targets = TARGETS[TARGETS < 9] if drops else TARGETS
    check_gradients(loss, [randn(7, 4, 5, dtype=torch.float64).requires_grad_(), targets])


@cases(
    (lambda x: F.ctc_loss(x, TARGETS, TIMES, LENGTHS), randn(6, 4, 5)),
    (lambda x: F.ctc_loss(x, TARGETS, TIMES, LENGTHS + 1), randn(7, 4, 5)),
)
def test_errors(program, arguments):
    assert_same_error(program, arguments)

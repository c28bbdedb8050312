import pytest
import torch
import torch.nn.functional as F
from gradient_checks import check_gradients
from operator_cases import assert_same, assert_same_error, randn

ROWS, OFFSETS = torch.tensor([1, 2, 0, 2, 1, 1]), torch.tensor([0, 2, 2, 6])


@pytest.mark.slow
@pytest.mark.parametrize("has_end, padding", [(False, None), (True, 2)])
@pytest.mark.parametrize("mode", range(3))
def test_every_result_is_eagers(mode, has_end, padding):
    def bags(weight):
        return torch.embedding_bag(
            weight, ROWS, OFFSETS, False, mode, False, None, has_end, padding
        )

    assert_same(bags, [randn(3, 5)])


@pytest.mark.slow
def test_gradients():
    def bags(weight, factors):
        return (
            F.embedding_bag(ROWS, weight, OFFSETS, mode="sum", per_sample_weights=factors),
            F.embedding_bag(ROWS.view(2, 3), weight, mode="mean", padding_idx=0),
            F.embedding_bag(ROWS, weight, OFFSETS, mode="max"),
        )

    check_gradients(bags, [randn(3, 5).round().requires_grad_(), randn(6).requires_grad_()])


def test_a_row_out_of_range():
    assert_same_error(lambda weight: F.embedding_bag(ROWS, weight, OFFSETS), [randn(2, 5)])


def test_rows_are_shortened_in_place_before_they_are_read():
    def program(weight, indices):
        return torch.nn.functional.embedding(indices, weight, max_norm=2.0)

    assert_same(program, [randn(6, 5), torch.tensor([[0, 3, 3], [5, 1, 0]])])


def test_a_nan_is_the_maximum_only_if_it_comes_first():
    def program(weight, indices):
        return torch.nn.functional.embedding_bag(indices, weight, mode="max")

    weight = torch.tensor([[1.0, -torch.inf], [torch.nan, torch.nan], [2.0, -torch.inf]])
    assert_same(program, [weight, torch.tensor([[0, 1, 2], [1, 0, 2], [2, 0, 1]])])

import pytest
import torch
from operator_cases import assert_same, cases, randn
from structural_cases import assert_same_on_each


@pytest.mark.slow
@cases(
    (
        lambda x: (x.unique(return_inverse=True, return_counts=True), x.unique_consecutive()),
        randn(5, 7).mul(2).round(),
        randn(0),
        randn(9, dtype=torch.bool),
    ),
    (
        lambda x: (x.bincount(minlength=4), x.bincount(x * 0.5)),
        *(torch.tensor(x) for x in ([1, 6, 1], [0, 0, 1], [2, -1, 0])),
    ),
    (lambda n: (torch.triu_indices(n, n, 1), torch.tril_indices(n, 3, dtype=torch.int32)), 4, 5, 0),
    (lambda x: (torch.combinations(x), x.nonzero_static(size=3)), randn(5).relu(), randn(2)),
)
def test_as_eager(program, arguments):
    assert_same_on_each(program, arguments)


@cases(
    (lambda x: (x.histc(7), x.histc(4, -1, 1), x[:1].histc(3)), randn(99).round(decimals=1)),
    (
        lambda x: (x.mode(), x.mode(0, True).values),
        torch.tensor([[3, 1, 1, 3, 2], [4, 2, 4, 0, 4]]),
    ),
)
def test_histograms_and_modes(program, arguments):
    assert_same(program, arguments)


@pytest.mark.parametrize("dim", [0, -1])
def test_unique_slices(dim):
    def program(x):
        ordered = x.unique(dim=dim, return_inverse=True, return_counts=True)
        return ordered, x.unique_consecutive(dim=dim, return_inverse=True, return_counts=True)

    bits = (randn(30, 3) > 0).long()
    assert_same(program, [bits.t() if dim else bits])

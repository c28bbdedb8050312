import pytest
import torch
from operator_cases import cases, randn
from structural_cases import assert_same_on_each, ints


def from_a_growing_list(x):
    kept = []
    for i in range(len(x)):
        if x[i] > 0:
            kept.append(i)
    return torch.tensor(kept, dtype=torch.int32)


@pytest.mark.slow
@cases(
    (
        lambda x: (
            torch.zeros(2, 3),
            torch.full([2], 3),
            torch.eye(2, 3),
            x.new_ones(2),
            torch.ones_like(x),
        ),
        randn(3, 4, dtype=torch.float64).t(),
    ),
    (lambda n: torch.ones(int(n), 2), *ints(3, 0, -1, 2**62)),
    (
        lambda a, b, k: torch.arange(int(a), int(b), int(k)),
        *(ints(*a) for a in ((0, 7, 2), (5, -4, -3), (2, 2, 1), (0, 3, 0), (3, 0, 1))),
    ),
    (lambda end: torch.arange(0.5, end, 0.25), 2.0, 3.1, 0.5, torch.inf),
    (lambda n: (torch.linspace(-1, 2, n), torch.logspace(0, 2, n)), 5, 1, 0, 18, -1),
    (
        lambda a, b: (torch.tensor([[1, a], [b, 4]]), torch.tensor([a > 1]), torch.as_tensor(b)),
        (2, 0.5),
        (3, 1.5),
    ),
    (
        lambda x: (torch.tensor([x[0], x[1]]), torch.tensor(list(range(40))), torch.as_tensor(x)),
        randn(2),
    ),
    (lambda x: (torch.arange(x.max()), torch.full([2], x[0])), torch.tensor([2, 5])),
    (lambda n: torch.tensor([[n, 2], [3]]), 1),
    (from_a_growing_list, randn(90), -torch.ones(90)),
)
def test_as_eager(program, arguments):
    assert_same_on_each(program, arguments)

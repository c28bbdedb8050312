import pytest
import torch
from operator_cases import cases, randn
from structural_cases import assert_same_on_each, ints, some_rows

LAYOUTS = (randn(4, 6), randn(6, 4).t(), randn(4, 12)[:, :6], randn(4, 12)[:, ::2], randn(0, 6))


@pytest.mark.slow
@cases(
    (
        lambda x: (x.reshape(-1), x.reshape(-1, 2, 3), x.flatten(), x.unflatten(1, (2, -1))),
        *LAYOUTS,
    ),
    (lambda x: x.view(-1, 3), *LAYOUTS),
    (lambda x: (x.flatten(1, 1), x.ravel(), torch.atleast_3d(x), x.view_as(x)), randn(2, 3)),
    (lambda x: x.view(x.size(0), -1, 2), *(randn(n, 6) for n in (2, 3, 4, 0))),
    (lambda x, m: (x[m].view(-1), x[m][:, 0].reshape(-1, 1)), *map(some_rows, (0, 1, 4))),
    (lambda x, m: x[m][:, 1:].reshape(-1), *map(some_rows, (0, 1, 4))),
    (lambda x, m: x[m][:, 1:].view(-1), *map(some_rows, (0, 1, 4))),
    (lambda x, m: ((y := x[m]).t().reshape(-1).add_(1), y), *map(some_rows, (0, 1, 4))),
    (
        lambda x, a, b: x.view(int(a), int(b)),
        *(
            (randn(12), *ints(*a))
            for a in (
                (3, 4),
                (-1, 6),
                (2, -1),
                (-1, -1),
                (5, -1),
                (0, -1),
                (-3, -4),
                (2**62 + 3, 4),
            )
        ),
    ),
)
def test_as_eager(program, arguments):
    assert_same_on_each(program, arguments)

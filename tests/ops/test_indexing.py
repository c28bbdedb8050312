import pytest
import torch
from operator_cases import cases, randn
from structural_cases import assert_same_on_each, ints, some_rows


def assign(x, index, values):
    x[index] = values
    x[1:, index] += 1
    x[x > 1] = 0.5
    x[..., 0] = 3
    return x


def assign_masked(x, mask, values):
    x[mask] = values


def write_rows(x, count):
    out = torch.zeros(4, 3)
    for t in range(int(count)):
        out[t] = x * t
    return out


INDICES = [torch.tensor(index) for index in ([0, -1], [2, 1], [0, 4], [-5, 0], [2**63 - 1, 0])]


@pytest.mark.slow
@cases(
    (
        lambda x: (
            x[..., None, 1],
            x[True],
            x[False],
            x[[0, 2]],
            x[1, [True, False, True, True]],
            x[...],
        ),
        randn(3, 4),
    ),
    (
        lambda x, i: (x[i], x[:, i, i], x[i, :, i[:, None]], x[0, :, i], x[i[0]]),
        *((randn(4, 3, 4).transpose(0, 2), i) for i in INDICES),
    ),
    (
        lambda x, m: (x[m], x[m, 1:], x[x > 0], x.t()[:, m], x[m][:1], x[m][1:]),
        *map(some_rows, (0, 1, 6)),
    ),
    (lambda x, m: x[m, torch.tensor([0, 2])], *map(some_rows, (1, 2, 3))),
    (
        lambda x, i: x[i],
        (randn(4), torch.ones(3, dtype=torch.bool)),
        (randn(4), randn(2)),
        (randn(0), INDICES[0]),
        (randn(), INDICES[0]),
    ),
    (assign, *((randn(4, 4), index, randn(1, 2, 4)) for index in INDICES)),
    (assign_masked, *((*some_rows(count), randn(2, 3)) for count in (2, 3))),
    (write_rows, *((randn(3), *ints(count)) for count in (0, 4, 5))),
    (
        lambda x, i: x.index_put((i, i * 0), torch.ones(()), accumulate=True),
        (randn(3, 2), torch.tensor([1, 1, 2, 1])),
    ),
)
def test_as_eager(program, arguments):
    assert_same_on_each(program, arguments)

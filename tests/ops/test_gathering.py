import pytest
import torch
import torch.nn.functional as F
from compiled_calls import agree
from operator_cases import cases, randn
from structural_cases import assert_same_on_each

INDICES = [torch.tensor(index) for index in ([[2, 0]], [[1, 3]], [[-1, 0]], [[0, -(2**63)]])]


@pytest.mark.slow
@cases(
    (
        lambda x, i: (x.index_select(0, i[0].int()), F.embedding(i, x)),
        *((randn(3, 5), i) for i in INDICES[:3]),
    ),
    (lambda x, i: x.gather(1, i), *((randn(3, 2).t(), i) for i in INDICES)),
    (lambda x, i: (x.take(i), x.take_along_dim(i, 1)), *((randn(3, 2).t(), i) for i in INDICES)),
    (
        lambda x: (x.nonzero(), torch.where(x), x.masked_select(x > 0)),
        randn(5, 7).relu(),
        torch.zeros(5, 7),
        randn(),
    ),
    (lambda i: F.one_hot(i), *INDICES[:3]),
    (
        lambda x, n: (x.repeat_interleave(n, 1), x.repeat_interleave(2)),
        *((randn(2, 3), torch.tensor(n)) for n in ([2, 0, 3], [0, 0, 0], [0, 1, 0], [1, -1, 1])),
    ),
)
def test_as_eager(program, arguments):
    assert_same_on_each(program, arguments)


def test_a_bad_index_raises_eagers_error_for_every_kind_of_empty_tensor():
    def f(x, dim, index, kept):
        return x[: int(kept)].index_select(dim, index)

    shapes = [((2,), 0), ((2, 2), 0), ((2, 2), 1), ((2, 2, 2), 2)]
    indices = [torch.tensor([n]) for n in (0, 5, -1)]
    for shape, dim in shapes:
        x = torch.ones(shape)
        agree(f, *([x, dim, index, torch.tensor(n)] for index in indices for n in (0, 2)))
    agree(lambda x, i: x.index_select(0, i), *([x, indices[1]] for x in (randn(), randn(0))))

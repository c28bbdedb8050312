import pytest
import torch
from operator_cases import cases, randn, specials
from structural_cases import assert_same_on_each, ints, some_rows


@pytest.mark.slow
@cases(
    (
        lambda x: (x.sort(stable=True), x.argsort(dim=0, descending=True, stable=True)),
        specials().repeat(3),
        specials(torch.float64),
        randn(40, 3, dtype=torch.int32).t(),
        randn(),
    ),
    (lambda x, k: x.topk(int(k), 0), *((randn(9, 2), *ints(k)) for k in (3, 0, 9, 10, -1))),
    (
        lambda x: (x.topk(1), x.topk(2, largest=False), x.kthvalue(2), x.median(1), x.median()),
        randn(3, 6),
    ),
    (lambda x, q: (x.quantile(q, 1), x.nanquantile(q)), (randn(3, 6), 0.3), (randn(3, 6), 1.5)),
    (lambda x: (x.median(), x.nanmedian()), specials()),
    (lambda x, m: x[m].argsort(0), *map(some_rows, (0, 1, 5))),
    (
        lambda s, x: (torch.searchsorted(s, x), torch.bucketize(x, s, right=True)),
        *((torch.arange(n) - 2.0, specials()) for n in (0, 1, 7, 8)),
    ),
)
def test_as_eager(program, arguments):
    assert_same_on_each(program, arguments)

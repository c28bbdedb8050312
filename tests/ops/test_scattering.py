import pytest
import torch
from compiled_calls import agree
from operator_cases import cases, randn
from structural_cases import assert_same_on_each, some_rows

import lampwork as lw

INDICES = [torch.tensor(index) for index in ([2, 0, 2, 2], [0, 1, 2, 3], [0, -1, 0, 0])]
ROWS = [(randn(3, 19), index, randn(4, 19)) for index in INDICES]
SPREAD = [(x, index[:, None].repeat(1, 19), source) for x, index, source in ROWS]


@pytest.mark.slow
@cases(
    (lambda x, i, s: (x.scatter(0, i, s), x.scatter(0, i, 2.0), x.scatter_add_(0, i, s)), *SPREAD),
    (
        lambda x, i, s: [
            x.scatter_reduce(0, i, s, how, include_self=False) for how in ("mean", "amax", "prod")
        ],
        SPREAD[0],
    ),
    (lambda x, i, s: (x.index_add(0, i, s, alpha=2), x.index_copy_(0, i, s)), *ROWS),
    (lambda x, i, s: (x.index_fill(0, i, 1.5), x.t().put_(i, s[:, 0], accumulate=True)), *ROWS),
    (lambda x, i: x.scatter_add(0, i.expand(40), torch.ones(40)), (randn(3), torch.tensor([1]))),
    (
        lambda x, m, s: x.masked_scatter_(m[:, None], s),
        *((*some_rows(n), randn(7)) for n in (0, 2, 3)),
    ),
    (
        lambda x, s: (
            x.select_scatter(s, 0, 1),
            x.diagonal_scatter(s),
            x.slice_scatter(s[None], 0, 2),
        ),
        (randn(3, 3), randn(3)),
    ),
    (
        lambda x, i, s: (
            x.scatter_reduce(0, i, s, "mean"),
            x.index_add(0, i, s),
            x[None].index_add(1, i, s[None]),
            x.scatter_add_(0, i, s),
        ),
        (torch.zeros(2).bfloat16(), torch.zeros(1000).long(), torch.full((1000,), 3.0).bfloat16()),
    ),
    (lambda i: i.scatter_(0, i, 5), torch.tensor([1, 0])),
)
def test_as_eager(program, arguments):
    assert_same_on_each(program, arguments)


def test_a_source_of_another_rank_gets_eagers_error():
    def program(x, index, source):
        return x.scatter_add_(1, index, source)

    for function in (program, lw.script(program)):
        with pytest.raises(IndexError):
            function(randn(3, 4), torch.tensor([[0, 1]]), randn(4))


def test_overlap_is_refused_even_with_an_empty_index():
    def program(index, source):
        return torch.zeros(3).expand(2, 3).scatter_add_(1, index, source)

    for function in (program, lw.script(program)):
        with pytest.raises(RuntimeError, match="more than one element"):
            function(randn(2, 0).long(), randn(2, 0))


@pytest.mark.parametrize(
    "write",
    [
        lambda x, i, s: x.index_fill(1, i, 2.0),
        lambda x, i, s: x.index_copy(1, i, s),
        lambda x, i, s: x.index_add(1, i, s),
        lambda x, i, s: x.index_reduce(1, i, s, "prod", include_self=False),
        lambda x, i, s: x.index_put((i,), s.new_ones(1, 2)),
    ],
)
def test_a_target_that_data_may_leave_empty(write):
    def f(x, index, sizes):
        x = x[: int(sizes[0]), : int(sizes[1])].clone()
        return write(x, index, x.new_ones(x.size(0), 1))

    sizes = [torch.tensor(pair) for pair in ((2, 2), (2, 0), (0, 2), (0, 0), (2, 3))]
    agree(f, *([torch.ones(2, 3), torch.tensor([i]), n] for i in (0, 7) for n in sizes))

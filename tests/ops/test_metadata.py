import torch
from operator_cases import cases, randn
from structural_cases import assert_same_on_each, ints, some_rows


@cases(
    (
        lambda x: (x.size(-1), x.dim(), x.numel(), len(x), x.stride(), x.shape[0]),
        randn(3, 4).t(),
        randn(),
    ),
    (lambda x: (x.is_floating_point(), x.is_cuda, x.dtype == torch.int32), randn(2)),
    (lambda x: x.is_contiguous(), randn(3, 4), randn(3, 4).t(), randn(1, 4).t()),
    (lambda x, m: x[m][:, :2].is_contiguous(), *map(some_rows, (0, 1, 4))),
    (lambda x: (x.item(), float(x), bool(x)), *ints(2.5, 0.0, True, -3), randn(2)),
    (lambda x: int(x), *ints(-2.7, 2.0**62, torch.nan, torch.inf, True, 2**63 - 1), randn(2)),
    (
        lambda x: (x.tolist(), 2 in x),
        torch.tensor([[1, 2], [3, 4]]),
        torch.tensor([[1, 0], [3, 4]]),
    ),
)
def test_as_eager(program, arguments):
    assert_same_on_each(program, arguments)

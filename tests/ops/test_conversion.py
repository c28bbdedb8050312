import pytest
import torch
from operator_cases import cases, channels_last, randn
from structural_cases import assert_same_on_each, some_rows


def overwrite(x, y):
    x[0].copy_(y)
    x[1].zero_()
    x[:, 1].fill_(y[0])
    x[2, :1].expand(4).fill_(2.5)
    return x


@pytest.mark.slow
@cases(
    (
        lambda x: (x.float(), x.to("cpu", torch.half), x.to(x, copy=True), x.cpu(), x.clone()),
        randn(3, 4).t(),
    ),
    (lambda x: (x.long(), x.bool(), x.type_as(x > 0), x.to(dtype=torch.float64)), randn(9) * 5),
    (
        lambda x: (x.contiguous(), x.contiguous(memory_format=torch.channels_last)),
        randn(2, 3, 4, 2),
        channels_last(randn(2, 3, 4, 2)),
        randn(2),
    ),
    (lambda x, m: x[m][:, :2].contiguous().add_(1), *map(some_rows, (0, 1, 4))),
    (overwrite, (randn(3, 4), randn(4, dtype=torch.int32)), (randn(3, 4), randn(5))),
    (lambda x, v: x.fill_(v), *((randn(3, dtype=torch.uint8), v) for v in (7, -1, 256, 2.5, -1.0))),
    (lambda x: x[1:].copy_(x[:-1]), randn(5)),
    (lambda x: x.expand(2, 3).copy_(torch.ones(2, 3)), randn(3)),
)
def test_as_eager(program, arguments):
    assert_same_on_each(program, arguments)

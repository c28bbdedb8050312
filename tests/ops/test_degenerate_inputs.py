"""Empty tensors, missing dims and odd dtypes, where eager's answer or error is easily missed."""

import math

import pytest
import torch
import torch.nn.functional as F
from compiled_calls import agree
from operator_cases import assert_same, cases, channels_last, randn

import lampwork as lw

NUMBER, INDICES = torch.tensor(1.5), torch.tensor([0, 0])


@pytest.mark.slow
@cases(
    (lambda x: torch.std_mean(x, correction=-1), randn(0, 3)),
    (lambda x: F.pad(x, [1] * 6, "reflect"), channels_last(randn(3, 3, 5, 5))),
    (lambda x: (x.var(True), x.std(False)), randn(2, 3)),
    (lambda y: torch.trapezoid(y, dx=2.0), torch.tensor([[math.inf, 1, 2], [1, math.inf, 2]])),
    (lambda a, b: torch.tensordot(a, b, ([0], [0])), torch.tensor([math.inf]), randn(9, 2)),
    (
        lambda a, b, c: torch.linalg.multi_dot([a, b, c]),
        torch.tensor([[2.0, -1.0], [1.0, 1.0]]),
        torch.ones(2, 2),
        torch.tensor([[math.inf, 0.0], [0.0, 1.0]]),
    ),
    (lambda x: F.softshrink(x).signbit(), torch.tensor([-0.25, 0.25, -2.0])),
    (
        lambda x, t, w: F.multi_margin_loss(x, t, weight=w),
        torch.tensor([[0.0, 1.0, -9.0]]),
        INDICES[:1],
        torch.full((3,), math.inf),
    ),
)
@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
def test_values(program, arguments):
    assert_same(program, arguments)


@cases(
    (lambda x: x.max(True), randn(2, 2)),
    (lambda x, i: x.index_reduce(0, i, x, "amax"), torch.tensor([True, False]), INDICES),
    (lambda x, w: F.batch_norm(x, w, w, w), randn(2, 0), randn(0)),
    (lambda x: F.avg_pool2d(x, 2), randn(4, 4)),
    (lambda x, w: F.rms_norm(x, [2], w), NUMBER, NUMBER),
    (lambda x, w: F.bilinear(x, x, w), randn(3), NUMBER),
    (lambda x, w: F.batch_norm(x, w, w), randn(2, 3, dtype=torch.int64), randn(3)),
    (lambda x, i: x.index_add(0, i, x), NUMBER, INDICES),
    (lambda x, i, s: x.index_reduce(1, i, s, "amin"), randn(0, 0), INDICES, randn(0, 2)),
)
@pytest.mark.filterwarnings("ignore:index_reduce")
def test_errors_have_eagers_type(program, arguments):
    with pytest.raises(Exception) as expected:
        program(*arguments)
    with pytest.raises(expected.type):
        lw.script(program)(*arguments)


def test_a_call_with_two_faults_raises_eagers_error():
    def scatter(x, index):
        return x.scatter_add_(1, index, x.view(-1))

    agree(scatter, (torch.ones(2, 2), torch.zeros(2, 2, dtype=torch.int64)), native=None)
    agree(lambda a, b: torch.cat([a, b], 1), (torch.ones(2), torch.ones(2, 2)), native=None)
    agree(lambda a, b: a @ b, (torch.ones(1, 1) > 0, torch.ones(3, 1, 1).double()), native=None)


def test_an_empty_convolution_takes_mixed_dtypes():
    calls = torch.ones(0, 1, dtype=torch.int32), torch.ones(1, 0, 3)
    agree(lambda x, w: torch.conv1d(x, w, padding=1), calls, native=None)


def test_an_empty_tensor_is_not_added_to_itself():
    def repeated(x, y, index, steps):
        for _ in range(int(steps)):
            x.index_add_(0, index, y)
            y = x

    x, index = torch.ones(2, 0), torch.arange(2)
    calls = [(x, x.clone(), index, torch.tensor(n)) for n in (1, 2)]
    agree(repeated, *calls, native=None)
    agree(lambda x, y, i: x.index_add_(0, i, y), calls[0][:3], (x, x, index), native=None)


def test_an_empty_tensor_keeps_its_shape_in_a_list_with_others():
    def last(x, y):
        items = [y * 2]
        if int(x.argmax()):
            items.append(x)
        return items[-1] + 1

    for shape in ((1, 2, 0), (2, 0, 3), (3, 1, 1)):
        agree(last, (torch.zeros(2, 16, 6), torch.ones(shape)))

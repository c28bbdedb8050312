import pytest
import torch
from compiled_calls import agree

import lampwork as lw
from lampwork.ir.expr import Var
from lampwork.ops.symbolic.layout import dense_strides, is_dense, stride_order
from lampwork.ops.symbolic.scalars import MAX_SIZE, Sym


def test_a_size_that_happens_to_be_one_keeps_its_place():
    shape = [Sym(Var("size", hint=hint, bounds=(0, MAX_SIZE))) for hint in (1, 1, 5)]
    for order in ((0, 1, 2), (2, 1, 0), (1, 0, 2), (2, 0, 1)):
        strides = dense_strides(shape, order)
        assert stride_order(strides) == order and is_dense(shape, strides)


def strided(shape, strides, dtype=torch.float32):
    return torch.zeros(64, dtype=dtype).as_strided(shape, strides)


@pytest.mark.parametrize(
    ("function", "args"),
    [
        (lambda x, i: x[i], (strided((3, 3, 1), (3, 1, 1)), strided((3, 3), (1, 3), torch.int64))),
        (lambda x, i: x[i], (strided((3,), (1,)), strided((3, 3), (0, 1), torch.int64))),
        (lambda x, y: (x > 0) * y, (strided((1, 3), (1, 1)), strided((3, 1, 1), (1, 3, 3)))),
        (lambda x: x[x.long() % 3], (strided((3, 1, 2, 1), (3, 1, 1, 3)),)),
    ],
)
def test_a_dim_of_size_one_breaks_ties_as_in_eager(function, args):
    got, want = lw.script(function)(*args), function(*args)
    assert got.squeeze().stride() == want.squeeze().stride()


def test_an_operand_that_data_make_broadcast_has_no_say():
    def function(small, large, other):
        chosen = small if other[0, 0] > 0 else large
        return torch.where(chosen > 0, chosen, other)

    compiled = lw.script(function)
    for sign in (1, -1):
        args = torch.ones(1, 1), torch.ones(2, 8), torch.full((8, 2), sign * 1.0).t()
        assert compiled(*args).stride() == function(*args).stride()


def test_a_channels_last_tensor_stays_so_when_data_cut_it():
    def f(x, kept):
        n = int(kept)
        return torch.cat([x.narrow(1, 0, n).narrow(3, 0, n)], 1).is_contiguous()

    x = torch.ones(2, 2, 2, 2).contiguous(memory_format=torch.channels_last)
    agree(f, [x, torch.tensor(2)])


@pytest.mark.parametrize("cut", [lambda x, n: x.narrow(2, 0, n), lambda x, n: x[:, :, :n]])
def test_a_dim_that_data_keep_at_one_breaks_no_tie(cut):
    def f(x, kept):
        return cut(x, int(kept)).clone().stride()

    agree(f, [torch.ones(2, 1, 3, 2).permute(0, 3, 1, 2), torch.tensor(1)])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_ldexp_lays_its_result_out_by_its_type(dtype):
    x, exponent = torch.ones(5, 1, 4, dtype=dtype), torch.ones(5, 4, 1, dtype=dtype)
    x, exponent = (t.permute(2, 1, 0) for t in (x, exponent))
    result = lw.script(lambda x, exponent: torch.ldexp(x, exponent))(x, exponent)
    torch.testing.assert_close(result, torch.ldexp(x, exponent), check_stride=True)

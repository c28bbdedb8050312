import torch
from operator_cases import assert_same, cases, randn

import lampwork as lw


def rough_inverse_root(x):
    return (0x5F3759DF - (x.view(torch.int32) >> 1)).view(torch.float32)


@cases(
    (rough_inverse_root, randn(3, 20).abs()),
    (lambda x: (x.view(torch.uint8) + 1, x.view(torch.int64) + 1), randn(3, 20)),
    (lambda x: (x.view(torch.int16) & 0x3FFF).view(torch.float16), randn(20).bfloat16()),
    (lambda x: (x & 63).view(torch.float32), randn(3, 20, dtype=torch.int8)),
)
def test_a_view_that_nobody_can_tell_from_a_copy_is_native(program, arguments):
    assert_same(program, arguments, rtol=0, atol=0)


def test_any_other_view_shares_its_memory():
    def program(x):
        y = x + 1
        bits = y.view(torch.int32)
        y.neg_()
        return bits < 0, x.view(torch.int32)

    compiled, x = lw.script(program), torch.ones(8)
    for _ in range(2):
        signs, bits = compiled(x)
        assert signs.all() and bits.data_ptr() == x.data_ptr()

import pytest
import torch
from operator_cases import (
    HALVES,
    INTEGERS,
    assert_same,
    assert_same_error,
    cases,
    channels_last,
    pairs,
    randn,
    specials,
)

import lampwork as lw

WHOLE = [-128, -7, -6, -1, 1, 2, 5, 127]


def augmented(x, n):
    n += x
    x //= 2
    return n


@cases(
    (lambda a, b: (a + b, a - b, a * b, a / b, -a, a.abs(), a.sign(), a.copysign(b)), *pairs()),
    (lambda a, b: (a // b, a.fmod(b), torch.div(a, b, rounding_mode="trunc")), *pairs()),
    (lambda x: (x**0, x**1, x**2, x**3, x**-1, x**-2, x**0.5, x**-0.5, x**1.5, 2**x), specials()),
    (lambda x: (x.sqrt(), x.rsqrt(), x.reciprocal(), x.square(), x + 0.0), specials()),
)
def test_special_values(program, arguments):
    assert_same(program, arguments, signed_zeros=True)


@pytest.mark.slow
@cases(
    *[
        (lambda a, b: (a + b, a - 3 * b, a // b, a % b, a.fmod(b), a / b), *pairs(WHOLE, t))
        for t in INTEGERS
    ],
    (
        lambda a, b: (a.div(b, rounding_mode="trunc"), a**b, a**5, a.abs()),
        *pairs(WHOLE, torch.int64),
    ),
    (lambda a, b: (a + b, a * b, a * 2, a + 0.5), *pairs([0, 1], torch.bool)),
    (lambda a, b: a % b, *pairs([-7.5, -2.0, 0.0, 0.5, 4.0])),
    (lambda x: (2 - x, 1.0 / x, 7 % x, torch.rsub(x, 1, alpha=2)), randn(19)),
    (lambda a, b: a * b + b, randn(19, dtype=torch.int32), torch.tensor(1.5, dtype=torch.float64)),
    (lambda a, b: a + b, channels_last(randn(2, 3, 4, 5)), randn(3, 1, 1)),
    *[
        (lambda a, b: (a * b, a.lerp(b, 0.7)), randn(19, dtype=t), randn(1, dtype=t))
        for t in HALVES
    ],
    (
        lambda a, b: a.add_(b, alpha=0.1).addcmul_(b, b, value=2).addcdiv_(b, b),
        randn(4, 9),
        randn(9),
    ),
    (lambda a, b: a // b, randn(0, 2, dtype=torch.int64), torch.tensor([1, 0])),
    (augmented, randn(9), 3),
)
def test_values(program, arguments):
    assert_same(program, arguments)


@cases(
    (lambda a, b: a + b, randn(3), randn(4)),
    (lambda a, b: a // b, torch.tensor([4, 5]), torch.tensor([1, 0])),
    (lambda x: x % 0, torch.tensor([4, 5])),
    (lambda x: x**-1, torch.tensor([4, 5])),
    (lambda x: x.add(x, alpha=0.5), torch.tensor([4, 5])),
    (lambda x: x.mul_(0.5), torch.tensor([4, 5])),
    (lambda x: 1 - x, torch.tensor([True])),
)
def test_errors(program, arguments):
    assert_same_error(program, arguments)


@cases(
    (lambda: torch.pow(2, 3),),
    (lambda: torch.fmod(2, 3),),
    (lambda: torch.remainder(2.0, 3),),
    (lambda: torch.ldexp(2, 3),),
    (lambda: torch.atan2(2, 3),),
    (lambda: torch.xlogy(2, 3),),
    (lambda: torch.eq(2, 3),),
    (lambda x: torch.ge(2, x), randn(3)),
    (lambda x: torch.less(2, x), randn(3)),
)
def test_misplaced_numbers_are_refused(program, arguments):
    with pytest.raises(TypeError):
        lw.script(program)(*arguments)


@cases(
    (lambda x: x.add(x, alpha=1e6), randn(3).half()),
    (lambda x: torch.rsub(x, x, alpha=1e6), randn(3).half()),
)
def test_alpha_must_fit_a_half_type(program, arguments):
    for function in (program, lw.script(program)):
        with pytest.raises(RuntimeError, match="overflow"):
            function(*arguments)


def test_two_numbers_make_a_tensor():
    torch.testing.assert_close(lw.script(lambda: torch.add(2, 3))(), torch.tensor(5))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_frexp(dtype):
    x = torch.cat([specials(dtype), torch.tensor([torch.finfo(dtype).tiny / 8 * 3], dtype=dtype)])
    assert_same(lambda x: x.frexp(), [x], signed_zeros=True, rtol=0, atol=0)

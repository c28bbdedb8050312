import pytest
import torch
from gradient_checks import check_gradients
from operator_cases import assert_same, randn, specials
from torch import special

import lampwork as lw

WIDE = torch.cat([torch.logspace(-30, 2, 300), -torch.logspace(-30, 0.9, 300)]).double()
MASSES = torch.cat([torch.logspace(-35, -0.01, 300), 1 - torch.logspace(-7, -0.4, 200)]).double()


def gamma_family(x):
    return x.digamma(), x.polygamma(1), x.polygamma(2), special.zeta(2.5, x)


def normal_tails(x):
    return special.erfcx(x), special.log_ndtr(x)


def quantiles(p):
    return p.erfinv(), (-p).erfinv(), special.ndtri(p)


def bessel(x):
    return x.i0(), special.i1(x), special.i0e(x), special.i1e(x)


FAMILIES = [(gamma_family, WIDE), (normal_tails, WIDE), (quantiles, MASSES), (bessel, WIDE * 0.8)]


@pytest.mark.slow
@pytest.mark.parametrize("dtype, tolerance", [(torch.float32, 1e-5), (torch.float64, 1e-9)])
@pytest.mark.parametrize("family, points", FAMILIES)
def test_relative_accuracy(family, points, dtype, tolerance):
    x = points.to(dtype)
    expected = tuple(y.to(dtype) for y in family(x.double()))
    torch.testing.assert_close(
        lw.script(family)(x), expected, rtol=tolerance, atol=1e-37, equal_nan=True
    )


@pytest.mark.slow
@pytest.mark.parametrize("family", [family for family, _ in FAMILIES])
def test_special_values(family):
    assert_same(family, [specials(torch.float64)], rtol=1e-7, atol=1e-12)


@pytest.mark.slow
def test_gradients():
    def everything(p):
        return p.lgamma(), p.digamma(), p.polygamma(1), normal_tails(p), quantiles(p), bessel(p)

    check_gradients(everything, [randn(7, dtype=torch.float64).sigmoid().requires_grad_()])


def test_the_bessel_function_of_order_one_gives_eagers_zeros():
    def program(x):
        return torch.special.i1(x), torch.special.i1e(x)

    assert_same(program, [torch.tensor([-0.0, 0.0, -1.5])], signed_zeros=True)


def test_zeta_of_two_numbers_raises_as_in_eager():
    with pytest.raises(TypeError):
        lw.script(lambda: torch.special.zeta(2, 3))()

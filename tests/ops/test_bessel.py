import pytest
import torch
from operator_cases import assert_same, specials, without_torch
from torch import special

import lampwork as lw


def waves(x):
    return special.bessel_j0(x), special.bessel_j1(x), special.bessel_y0(x), special.bessel_y1(x)


def decays(x):
    plain = special.modified_bessel_k0(x), special.modified_bessel_k1(x)
    return *plain, special.scaled_modified_bessel_k0(x), special.scaled_modified_bessel_k1(x)


def points(dtype):
    return torch.cat([torch.logspace(-20, 1.5, 300), torch.linspace(1.9, 4.2, 200)]).to(dtype)


@pytest.mark.parametrize("dtype, tolerance", [(torch.float32, 1e-6), (torch.float64, 2e-14)])
def test_k_is_accurate(dtype, tolerance):
    expected = tuple(y.to(dtype) for y in decays(points(dtype).double()))
    torch.testing.assert_close(lw.script(decays)(points(dtype)), expected, rtol=tolerance, atol=0)


def test_j_and_y_keep_their_wronskian(tmp_path):
    """Eager's are no reference beyond 5, where they are right only to 1e-6."""
    x = points(torch.float64)
    j0, j1, y0, y1 = without_torch(waves, [x], tmp_path)
    wronskian = (j1 * y0 - j0 * y1) * x * torch.pi / 2
    torch.testing.assert_close(wronskian, torch.ones_like(x), rtol=1e-14, atol=0)


@pytest.mark.parametrize("family", [waves, decays])
def test_agreement_with_eager(family):
    assert_same(family, [torch.cat([specials(), points(torch.float32)])], signed_zeros=True)

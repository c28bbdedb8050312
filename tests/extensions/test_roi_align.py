import math

import pytest
import torch
from gradient_checks import check_gradients, leaves
from library_operators import regions, roi_align
from operator_cases import assert_same, channels_last, randn

import lampwork as lw


def pool(x, rois, ratio, aligned):
    return roi_align(x, rois, 0.3, 3, 2, ratio, aligned)


@pytest.mark.slow
@pytest.mark.parametrize(
    "x, count, ratio, aligned",
    [
        (randn(2, 19, 9, 11), 12, 2, False),
        (channels_last(randn(2, 3, 12, 12)), 2, 1, True),
        (randn(2, 5, 9, 11, dtype=torch.float64), 12, -1, True),
        (randn(2, 2, 1, 1), 9, 0, False),
        (randn(2, 3, 4, 4), 0, 2, False),
        (randn(2, 0, 4, 4), 3, 2, False),
    ],
)
def test_regions_on_and_off_the_image(x, count, ratio, aligned):
    assert_same(pool, (x, regions(count, 2, x.dtype), ratio, aligned))


def test_the_number_of_regions_comes_from_data():
    def chosen(x, rois, wanted):
        return pool(x, rois[wanted], 2, True)

    compiled, x, rois = lw.script(chosen), randn(2, 4, 12, 12), regions(20, 2)
    for count in (0, 2, 20):
        wanted = torch.arange(20) < count
        torch.testing.assert_close(compiled(x, rois, wanted), chosen(x, rois, wanted))
    assert not lw.explain(compiled, x, rois, wanted).fallbacks


@pytest.mark.slow
@pytest.mark.parametrize("ratio", [2, 0])
def test_regions_that_are_empty_backwards_or_far_away(ratio):
    rois = torch.tensor([[0.0, 9, 9, 9, 9], [0, 20, 20, 5, 5], [0, -900, 2000, -890, 2010]])
    assert_same(pool, (randn(1, 2, 9, 9), rois, ratio, True))


def test_a_sample_at_no_finite_place_is_zero():
    rois = torch.tensor([[0, math.nan, 0, 9, 9], [0, 0, 0, 9, math.inf], [0, 1e30, 0, 2e30, 9]])
    assert not lw.script(pool)(randn(1, 2, 9, 9), rois, 2, True).any()


def test_bad_regions_are_errors():
    compiled = lw.script(pool)
    for roi, error in [
        *(([image, 0, 0, 9, 9], IndexError) for image in (-1, 2, 1e20, math.nan)),
        *(([0, 0, 0, right, 30], ValueError) for right in (-30, 1e12, math.inf, math.nan)),
    ]:
        with pytest.raises(error, match=r"(?s)a region.*test_roi_align\.py:\d+"):
            compiled(randn(2, 1, 4, 4), torch.tensor([roi], dtype=torch.float32), 0, True)


@pytest.mark.slow
@pytest.mark.parametrize("ratio", [2, -1])
def test_gradients(ratio):
    calls = [[*leaves((2, 3, n, 7)), regions(n, 2, torch.float64), ratio, True] for n in (6, 9)]
    check_gradients(pool, *calls)

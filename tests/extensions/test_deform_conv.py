import math

import pytest
import torch
from gradient_checks import check_gradients
from library_operators import deform_conv2d
from operator_cases import assert_same, randn

import lampwork as lw


def grouped(x, weight, offset, mask, bias):
    return deform_conv2d(x, weight, offset, mask, bias, 2, 1, 1, 0, 1, 2, 2, 3, True)


def unmasked(x, weight, offset):
    mask, bias = x.new_zeros(1, 1), x.new_zeros(weight.size(0))
    return deform_conv2d(x, weight, offset, mask, bias, 1, 1, 1, 1, 1, 1, 1, 1, False)


def grouped_arguments(batch, height, dtype=torch.float32):
    steps = (height - 1) // 2 + 1, 4
    shapes = (batch, 6, height, 6), (4, 3, 3, 2), (batch, 36, *steps), (batch, 18, *steps), (4,)
    return [randn(*shape, dtype=dtype) for shape in shapes]


@pytest.mark.slow
def test_groups_strides_and_masks_at_several_sizes():
    compiled = lw.script(grouped)
    for arguments in (grouped_arguments(2, 5), grouped_arguments(3, 8), grouped_arguments(0, 5)):
        torch.testing.assert_close(compiled(*arguments), grouped(*arguments))
        assert not lw.explain(compiled, *arguments).fallbacks


def test_offsets_far_off_the_image():
    offset = randn(1, 18, 4, 5) * 3
    offset[0, 0], offset[0, 3] = 1e20, -1e20
    assert_same(unmasked, (randn(1, 2, 4, 5), randn(3, 2, 3, 3), offset))


def test_a_nan_offset_spoils_its_own_result_and_an_infinite_one_reads_nothing():
    offset = torch.zeros(1, 18, 2, 2)
    offset[0, 8, 0, 0], offset[0, 8, 1, 1] = math.nan, math.inf
    result = lw.script(unmasked)(torch.ones(1, 1, 2, 2), torch.ones(1, 1, 3, 3), offset)
    torch.testing.assert_close(result.flatten(), torch.tensor([math.nan, 4, 4, 3]), equal_nan=True)


@pytest.mark.slow
def test_gradients():
    check_gradients(grouped, [x.requires_grad_() for x in grouped_arguments(2, 5, torch.float64)])


def test_gradients_at_the_zero_offsets_that_training_starts_from():
    arguments = randn(1, 2, 3, 4), randn(2, 2, 3, 3), torch.zeros(1, 18, 3, 4)
    check_gradients(unmasked, [x.double().requires_grad_() for x in arguments])


@pytest.mark.parametrize("position", range(5))
def test_a_tensor_that_is_too_small_is_an_error(position):
    arguments = grouped_arguments(2, 5)
    arguments[position] = arguments[position][1:]
    with pytest.raises(RuntimeError, match=r"test_deform_conv\.py:\d+"):
        lw.script(grouped)(*arguments)

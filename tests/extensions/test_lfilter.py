import pytest
import torch
from library_operators import lfilter_core_loop
from operator_cases import assert_same, assert_same_error, randn

import lampwork as lw


def in_place(signal, feedback, output):
    before = output * 2
    lfilter_core_loop(signal, feedback, output)
    return before, output * 2


@pytest.mark.parametrize(
    "shape, order, dtype",
    [
        ((1, 1, 50), 3, torch.float32),
        ((2, 19, 20), 6, torch.float64),
        ((2, 2, 5), 1, torch.float32),
        ((2, 2, 1), 3, torch.float32),
        ((2, 2, 0), 3, torch.float32),
    ],
)
def test_it_carries_on_from_the_output_so_far(shape, order, dtype):
    output = randn(*shape[:2], shape[2] + order - 1, dtype=dtype)
    feedback = randn(shape[1], order, dtype=dtype) * 0.2
    assert_same(in_place, (randn(*shape, dtype=dtype), feedback, output))


def test_an_output_of_the_wrong_length_is_an_error():
    assert_same_error(in_place, (randn(1, 2, 9), randn(2, 3), randn(1, 2, 9)))


def test_too_few_rows_of_coefficients_are_an_error():
    with pytest.raises(RuntimeError, match="each channel needs its coefficients"):
        lw.script(in_place)(randn(1, 3, 9), randn(2, 3), randn(1, 3, 11))

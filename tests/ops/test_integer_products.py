import pytest
import torch
from operator_cases import assert_same


def extremes(dtype, *shape):
    """Mostly the ends of the range, whose products would saturate a 16-bit sum."""
    low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    return torch.randint(4 * low - 300, 4 * high, shape).clamp(low, high).to(dtype)


@pytest.mark.slow
@pytest.mark.parametrize("rows, depth, columns", [(1, 64, 5), (19, 37, 70), (33, 128, 48)])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_int_mm_is_exact(rows, depth, columns, is_transposed):
    a, b = extremes(torch.int8, rows, depth), extremes(torch.int8, depth, columns)
    b = b.t().contiguous().t() if is_transposed else b
    assert_same(lambda a, b: torch._int_mm(a, b), [a, b])

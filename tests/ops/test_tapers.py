import torch
from operator_cases import assert_same, assert_same_error, cases


def every_window(n: int, periodic: bool):
    return (
        torch.hann_window(n, periodic),
        torch.hamming_window(n, periodic=periodic, dtype=torch.float64),
        torch.hamming_window(n, periodic, 0.6, 0.4),
        torch.blackman_window(n, periodic),
        torch.bartlett_window(n, periodic),
        torch.kaiser_window(n, periodic, 8.5),
    )


@cases(*((every_window, n, n % 2 == 0) for n in (0, 1, 2, 19, 400)))
def test_values(program, arguments):
    assert_same(program, arguments)


def test_negative_length():
    assert_same_error(lambda n: torch.hann_window(n), [-1])

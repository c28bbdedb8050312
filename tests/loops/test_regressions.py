import torch
from compiled_calls import agree


def test_a_symbolic_size_that_is_one_does_not_confuse_the_order_of_dims():
    def f(x):
        for _ in range(6):
            x[::2] *= 2
        return x

    shapes = [(2, 33, 3), (8, 4, 2), (8, 4, 5)]
    agree(
        f, *([torch.arange(a * b * c * 1.0).view(a, b, c).permute(2, 1, 0)] for a, b, c in shapes)
    )

"""Gradients where a formula has a pole that the operator as a whole does not."""

import math

import pytest
import torch
import torch.nn.functional as F
from gradient_checks import check_gradients, leaves


def attend(q, k, v, mask):
    return F.scaled_dot_product_attention(q, k, v, mask)


@pytest.mark.parametrize("is_additive", [False, True])
def test_attention_over_a_left_padded_batch(is_additive):
    seen = torch.ones(4, 4, dtype=torch.bool).tril() & (torch.arange(4) >= 2)
    mask = torch.zeros(4, 4, dtype=torch.float64).masked_fill(~seen, -math.inf)
    check_gradients(attend, [*leaves(*[(1, 2, 4, 3)] * 3), mask if is_additive else seen])


def renormed(x):
    return x.renorm(2, 0, 1.0)


def triplet(x):
    return F.triplet_margin_loss(x, x.detach(), x.flip(0), margin=9.0, eps=0.0)


def clamped(x):
    return x.clamp(-1, 1) + F.hardsigmoid(x) + F.elu(x)


def robust_losses(x):
    return [loss(x, x.flip(0) * 2, reduction="none") for loss in (F.huber_loss, F.smooth_l1_loss)]


def renormed_by_cubes(x):
    return x.renorm(3, 0, 1.5), x.renorm(1, 0, 2.0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("program", "row"),
    [(program, 0) for program in (renormed, renormed_by_cubes, triplet)]
    + [(program, math.nan) for program in (clamped, renormed, renormed_by_cubes, robust_losses)],
)
def test_a_row_at_a_singular_point(program, row):
    x = torch.linspace(-2, 2, 12, dtype=torch.float64).view(4, 3)
    x[1] = row
    check_gradients(program, [x.requires_grad_()])


@pytest.mark.parametrize(
    ("mode", "padding"), [("bilinear", "border"), ("bilinear", "reflection"), ("nearest", "zeros")]
)
def test_sampling_on_and_past_the_border(mode, padding):
    def program(x, grid):
        return F.grid_sample(x, grid, mode, padding, align_corners=True)

    grid = torch.linspace(-2, 2, 17, dtype=torch.float64)[:16].view(1, 2, 4, 2)
    check_gradients(program, [*leaves((1, 2, 3, 4)), grid.clone().requires_grad_()])

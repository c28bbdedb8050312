"""Each way of running a loop nest, at constant and then at symbolic sizes with awkward tails."""

import re

import pytest
import torch
import torch.nn.functional as F
from compiled_calls import agree
from torch import nn, randn

import lampwork as lw


def integers(*shape):
    """Floats whose sums and products are exact in any order."""
    return torch.randint(-4, 5, shape).float()


PROGRAMS = {
    "rows": lambda x: (x.sum(1), x.amax(1), x.argmin(1), (x > 3).any(1)),
    "columns": lambda x: (x.sum(0), x.amin(0), x.argmax(0), (x > -4).all(0)),
    "everything": lambda x: (x.sum(), x.max(), x.argmax()),
    "transposed": lambda x: (x.t().contiguous(), x.t().double().contiguous() + 1),
    "strided": lambda x: (x[:, ::2] + 1, x[:, ::3] * 2, x.flip(1) - 1),
    "positions": lambda x: x * (torch.arange(x.size(1)) > torch.arange(x.size(0))[:, None]),
    "running": lambda x: (x.cumsum(0), x.cumsum(1), x.nonzero()),
    "clamped": lambda x: F.pad(x[None], (0, 90), "replicate"),
    "products": lambda x: (x @ x.t(), x.t() @ x, x @ x[0], x[:, 0] @ x),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", PROGRAMS)
def test_sizes_and_tails(name):
    agree(
        PROGRAMS[name], *[(integers(*shape),) for shape in [(37, 70), (19, 133), (67, 9), (2, 3)]]
    )


def test_the_last_panel_of_a_product_may_be_partly_filled():
    def f(a, b):
        return a @ b, a.double() @ b.double()

    agree(f, *[(integers(2, 70, 9), integers(2, 9, width)) for width in (100, 65, 191, 128)])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["rows", "columns", "everything", "transposed"])
def test_threads_share_large_inputs(name):
    agree(PROGRAMS[name], (integers(701, 613),), (integers(9001, 45),))


@pytest.mark.parametrize("width", [2, 3, 4])
def test_tiny_inner_dims_are_interleaved(width):
    agree(
        lambda x, index: (x.flip(1) * x[:, :1], x[index].exp()),
        (randn(75, width), torch.randint(75, (90,))),
    )


@pytest.mark.slow
@pytest.mark.parametrize("width", [2, 3, 4])
def test_tiny_inner_dims_are_reduced_and_scanned(width):
    def program(x, y):
        whole = (x * y).sum(), x.amax(), (x * y[0]).sum(), x[:, 1:].sum(), (x - y[:, :1]).amin()
        return *whole, x.cumsum(1), y.t().cumprod(0)

    agree(program, (integers(75, width), integers(75, width)), (integers(9, width),) * 2)


def test_halves_of_a_symbolic_size_may_differ():
    def program(x):
        half = x.size(1) // 2
        return x + torch.cat([-x[:, half:], x[:, :half]], 1)

    agree(program, *[(randn(3, width),) for width in (20, 36, 70, 37, 2, 3)])


def test_an_index_clamped_to_a_symbolic_size_is_checked_only_where_it_must_be():
    def program(x, index, slack: int):
        return x[index.clamp(0, x.size(0) - 1)], x[index.clamp(0, x.size(0) + slack)]

    index = torch.arange(-5, 40)
    agree(program, *[(randn(size), index, slack) for size, slack in [(9, -1), (21, -2), (30, 0)]])


def test_the_columns_of_a_large_matrix_are_reduced_in_bands():
    shapes = (1301, 1250), (1409, 1201), (3, 5)
    agree(lambda x: (x.sum(0), x.amax(0) - x.amin(0)), *[(integers(*shape),) for shape in shapes])


def test_a_large_scatter_keeps_its_order_within_each_column():
    def program(x, index):
        return x.scatter(0, index, x + 1), x.scatter_add(0, index, x)

    shapes = (331, 307), (5, 3)
    agree(program, *[(integers(*shape), torch.randint(shape[0], shape)) for shape in shapes])


def test_the_tail_of_an_outer_vector_axis_covers_every_inner_step():
    cases = [(randn(n, m).t(), torch.randint(n, (n,))) for n, m in [(3, 9), (4, 31), (7, 50_029)]]
    agree(lambda x, index: x.index_select(1, index), *cases)


def test_the_top_few_keep_the_first_of_each_tie():
    compiled = lw.script(lambda x: x.topk(5, 1))
    for x in (integers(9, 60), torch.arange(120.0).view(2, 60) // 7):
        values, indices = x.sort(dim=1, descending=True, stable=True)
        torch.testing.assert_close(tuple(compiled(x)), (values[:, :5], indices[:, :5]))


def test_a_long_column_sum_does_not_drift():
    x = torch.full((400_001, 3), 0.1)
    total = lw.script(lambda x: x.sum(0))(x)
    torch.testing.assert_close(total, x.double().sum(0).float(), rtol=1e-6, atol=0)


def test_a_resize_tabulates_its_columns():
    agree(lambda x: F.interpolate(x, size=[41, 53], mode="bilinear"), (randn(1, 3, 30, 37),))


def exact(module):
    for parameter in module.parameters():
        parameter.copy_(torch.randint(-1, 2, parameter.shape))
    return module.eval()


def assert_frozen_and_live_agree(module, *shapes):
    for compiled in (lw.freeze(module), lw.script(module)):
        for x in (integers(*shape) for shape in shapes):
            torch.testing.assert_close(compiled(x), module(x), rtol=0, atol=0)
        assert not lw.explain(compiled, x).fallbacks


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_linear_layers(dtype):
    module = exact(nn.Sequential(nn.Linear(301, 277), nn.ReLU(), nn.Linear(277, 10)).to(dtype))
    frozen = lw.freeze(module)
    for rows in (1, 5, 203):
        x = integers(rows, 301).to(dtype)
        torch.testing.assert_close(frozen(x), module(x), rtol=0, atol=0)


@pytest.mark.slow
def test_a_convolutional_network_changes_layout_unseen():
    module = nn.Sequential(
        nn.Conv2d(3, 24, 3, 2, 1), nn.ReLU(), nn.MaxPool2d(3, 1, 1),
        nn.Conv2d(24, 24, 3, padding=1, groups=24), nn.Conv2d(24, 10, 1), nn.Flatten(),
    )  # fmt: skip
    assert_frozen_and_live_agree(exact(module), (2, 3, 21, 19), (3, 3, 11, 30))


def test_a_product_may_be_added_in_place():
    agree(lambda c, a, b: c.add_(a @ b), (integers(23, 50), integers(23, 31), integers(31, 50)))


def test_equal_samples_have_no_variance():
    assert not lw.script(lambda x: x.var(0) + x.std())(torch.full((1003, 3), 0.1)).any()


def test_patches_that_become_tokens_keep_their_channels_together():
    def embed(x, weight, first):
        tokens = torch.cat([first, F.conv2d(x, weight, stride=4).flatten(2).transpose(1, 2)], 1)
        return tokens - tokens.amax(-1, keepdim=True)

    args = integers(1, 3, 20, 28), integers(32, 3, 4, 4), integers(1, 1, 32)
    assert "< 32;" in lw.explain(agree(embed, args), *args).kernels[-1].heading


def test_a_large_frozen_weight_has_the_same_panels_for_any_number_of_rows():
    frozen = lw.freeze(nn.Linear(384, 512).eval())
    nests = [lw.explain(frozen, randn(rows, 384)).kernels[-1].heading for rows in (1, 37, 128)]
    assert len({re.search(r"(\d+) lanes", nest)[1] for nest in nests}) == 1


def test_two_products_and_operands_whose_rows_lie_far_apart():
    def gated(x, a, b):
        return (x @ a).relu() * (x @ b[:, 5:])

    agree(
        gated,
        *[(integers(m, k), integers(k, 531), integers(k, 536)) for m, k in [(17, 21), (30, 9)]],
    )


@pytest.mark.slow
def test_a_transposed_convolution_multiplies_before_it_overlaps():
    layer = exact(nn.ConvTranspose2d(12, 18, 4, 2, 1, groups=2))
    assert_frozen_and_live_agree(layer, (2, 12, 5, 7), (1, 12, 9, 4))
    assert "out of order" in str(lw.explain(lw.freeze(layer), integers(2, 12, 5, 7)))


def test_long_columns_are_copied_into_rows():
    agree(lambda a, b: a.t() @ b, (integers(512, 130), integers(512, 131)))


def worst_error(function, x, exact):
    return (function(x).double() / exact - 1).abs().max()


@pytest.mark.parametrize("depth", [1024, 5000])
def test_a_deep_product_is_about_as_accurate_as_eager(depth):
    x = torch.rand(24, depth) + 1
    compiled, exact = lw.script(lambda x: x @ x.t()), x.double() @ x.double().t()
    assert worst_error(compiled, x, exact) < 8 * torch.finfo().eps


def test_a_float64_sum_does_not_drift():
    steps = torch.rand(3, 1, dtype=torch.float64) + 0.1
    compiled = lw.script(lambda x: x.softmax(1).sum(1))
    error = worst_error(compiled, steps.expand(3, 300_007).contiguous(), 1)
    assert error < 16 * torch.finfo(torch.float64).eps
    infinite = torch.ones(2, 5000, dtype=torch.float64)
    infinite[0, 7] = torch.inf
    agree(lambda x: x.sum(1), (infinite,))

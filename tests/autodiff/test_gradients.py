"""Gradients through control flow, lists, views and writes."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from gradient_checks import check_gradients, leaves
from torch import nn

import lampwork as lw


def branch(x, w, b):
    return (x @ w).tanh() if x.sum() > 0 else x * b


def test_an_input_that_the_path_does_not_use_gets_none():
    x, w, b = leaves((3, 3), (3, 3), (3,))
    up, down = (t.detach().requires_grad_() for t in (x.abs(), -x.abs()))
    check_gradients(branch, [up, w, b], [down, w, b])


def test_a_path_not_taken_makes_no_nan():
    def program(x):
        y = x.log()
        return y if x.min() > 0 else x * 2

    check_gradients(program, [torch.tensor([0.0, 1.0], requires_grad=True)])


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.norm = nn.Linear(5, 10), nn.LayerNorm(10)

    def forward(self, xs, h):
        outputs = []
        for t in range(xs.size(0)):
            gate, value = self.norm(self.cell(xs[t] + h)).chunk(2, 1)
            h = gate.sigmoid() * value.tanh()
            outputs.append(h)
        return torch.stack(outputs), h


@pytest.mark.slow
def test_a_recurrent_loop_of_any_length_and_batch():
    calls = [leaves((steps, batch, 5), (batch, 5)) for steps, batch in [(20, 2), (23, 3), (18, 6)]]
    check_gradients(Recurrent().double(), *calls)


def test_a_while_loop_with_a_branch_inside():
    def program(x, w):
        while x.abs().sum() > 0.5:
            x = (x * w).sin() * 0.5 if x[0] > 0 else -x * 0.7
        return x * 3

    small = [torch.full((4,), 0.01, dtype=torch.float64, requires_grad=True), *leaves((4,))]
    check_gradients(program, leaves((4,), (4,)), small)


@pytest.mark.slow
def test_nested_loops_that_may_not_run():
    def program(x, w, outer: int, inner: int):
        for i in range(outer):
            for _ in range(inner):
                x = (x @ w).tanh() + i
            x = x * 0.5
        return x + 1

    pair = leaves((2, 3), (3, 3))
    check_gradients(program, [*pair, 6, 5], [*pair, 7, 6], [*pair, 0, 2], [*pair, 2, 0])


def test_a_loop_that_reads_parts_of_a_tensor():
    def program(x, y):
        h = y[0]
        for t in range(x.size(0) - 1):
            h = (h * x[t] + x[t : t + 2, 1:].sum() * y[t % 2]).sin() + y.mean()
        return h

    check_gradients(program, leaves((7, 3), (2, 3)), leaves((9, 3), (2, 3)))


def test_a_list_joined_by_cat():
    def program(x):
        parts = [x]
        for _ in range(20):
            x = x.sin()
            parts.append(x)
        return torch.cat(parts, dim=1)

    check_gradients(program, leaves((2, 3)))


def fill_rows(x):
    out = torch.zeros(8, 3, dtype=x.dtype)
    first = out[0]
    for t in range(8):
        out[t] = x[t].exp() * t + x[0]
    return out * 3, first * 2


def update_views(x, y):
    z = x * y
    z[:, 1:].mul_(y[:, :2]).add_(1)
    z.t()[0] += x[:, 2]
    z.view(-1)[::4] = 0
    return z.relu_()


def accumulate(x, y):
    total = torch.zeros_like(x)
    for i in range(6):
        if y[0, 0] * (i - 2.5) > 0:
            total += x * y
    return total


def scatter_rows(x, y):
    index = torch.tensor([0, 2, 0])
    out = torch.zeros_like(x).index_add_(0, index, x * y)
    out[index[:2]] = y[:2]
    return out.masked_fill_(x > 1, 0.5)[x > -1]


def partly_detached(x, y):
    with torch.no_grad():
        scale = y.abs().max()
    return x * x.detach() / scale, y.detach()


@pytest.mark.slow
@pytest.mark.parametrize("program", [update_views, accumulate, scatter_rows, partly_detached])
def test_writes_and_views(program):
    check_gradients(program, leaves((3, 3), (3, 3)))


def test_rows_written_in_a_loop():
    check_gradients(fill_rows, leaves((8, 3)))


def test_images_are_saved_with_their_channels_last():
    def program(x, w):
        hidden = F.conv2d(x, w, padding=1).relu()
        flat = hidden.view(2, -1).sin()
        return F.conv2d(hidden, w).tanh() * 2, flat * flat

    x, w = leaves((2, 8, 5, 5), (8, 8, 3, 3))
    compiled, saved = check_gradients(program, [x, w]), []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda packed: packed):
        result, _ = compiled(x, w)
    assert result.is_contiguous() and any(y.stride() == (200, 1, 40, 8) for y in saved)


@pytest.mark.slow
def test_a_convolutional_network_with_running_statistics():
    layers = [nn.Conv2d(2, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(True), nn.MaxPool2d(2)]
    network = nn.Sequential(*layers, nn.Flatten(), nn.Linear(16, 3)).double()
    check_gradients(network, leaves((3, 2, 4, 4)), leaves((5, 2, 4, 4)))


@pytest.mark.slow
def test_a_transformer_layer():
    check_gradients(nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0).double(), leaves((3, 2, 4)))


@pytest.mark.slow
@pytest.mark.parametrize(
    "layer",
    [
        nn.LSTM,
        partial(nn.GRU, num_layers=2, bidirectional=True, batch_first=True),
        partial(nn.RNN, bias=False, nonlinearity="relu"),
    ],
)
def test_whole_sequence_layers(layer):
    calls = [leaves((6, 5, 4)), leaves((7, 1, 4))][: 1 + (layer is nn.LSTM)]
    check_gradients(layer(4, 3).double(), *calls)


def test_the_output_of_an_lstm_cell_has_its_memory_in_its_history():
    cell, (x,) = nn.LSTMCell(4, 3).double(), leaves((2, 4))
    compiled = check_gradients(cell, [x])
    torch.testing.assert_close(
        *(torch.autograd.grad(h.sum(), c) for h, c in (compiled(x), cell(x)))
    )


@pytest.mark.slow
@pytest.mark.parametrize("cell", [nn.GRUCell, nn.RNNCell, partial(nn.RNNCell, nonlinearity="relu")])
def test_torchs_cells(cell):
    check_gradients(cell(4, 3).double(), leaves((2, 4)))


def test_what_is_not_native_splits_the_call_and_the_rest_stays_native():
    def program(x, w):
        return torch.special.zeta(2, (x @ w).tanh() + 2).sigmoid() * w

    check_gradients(program, leaves((3, 3), (3, 3)), native=False)


def read_list(x):
    items = [x]
    for _ in range(30):
        items.append(items[-1].sin())
    return items[-2]


def write_unseen(x):
    y = x * 2
    y.detach().add_(1)
    return y * y


@pytest.mark.parametrize("program", [read_list, write_unseen, lambda x: x.mode().values])
def test_what_has_no_native_gradient_runs_on_torch(program):
    check_gradients(program, leaves((3,)), native=False)


def change_result(x):
    return x.exp().add_(1)


def change_operand(x):
    y = x + 1
    z = y.sin()
    y[0] = 0
    return z


@pytest.mark.parametrize("program", [change_result, change_operand])
def test_changing_a_tensor_that_eager_saves_raises(program):
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        lw.script(program)(*leaves((3,))).sum().backward()


def test_an_operator_with_no_derivative_in_place_raises():
    with pytest.raises(RuntimeError, match="inplace version of asinh"):
        lw.script(lambda x: (x + 1).asinh_())(*leaves((3,))).sum().backward()


EDGES = [-3.0, -1.0, 0.0, 0.0, 1.0, 1.0, 3.0, 6.0, 6.0, 800.0, -800.0]


def kinks(x):
    return (
        x.relu(), x.abs(), x.clamp(0, 1), F.hardtanh(x), F.relu6(x), F.leaky_relu(x), F.elu(x),
        F.softplus(x), F.logsigmoid(x), F.hardswish(x), x.pow(-2), x.pow(0), x.relu().sqrt(),
    )  # fmt: skip


def ties(x):
    rows = x[:8].view(4, 2)
    return (
        rows.amax(1), rows.max(1)[0], rows.min(), torch.maximum(x, x.flip(0)), rows.norm(dim=1),
        rows.std(1), rows.sort(1)[0], F.max_pool1d(rows[None], 2), rows.logsumexp(1),
    )  # fmt: skip


aten = torch.ops.aten


def spelled_as_in_archives(x):
    line, image = x[:8].view(1, 2, 4), x[:8].view(1, 2, 2, 2)
    cube, rows, ones = image[None], x[:8].view(4, 2), torch.ones(2, dtype=x.dtype)
    index, filters = torch.tensor([1, 0, 1, 1]), x[2:6].view(1, 2, 2)
    return (
        aten._convolution(line, filters, None, [1], [1], [1], False, [0], 1, False, False, False),
        aten.convolution(line, filters, None, [2], [0], [1], False, [0], 1),
        aten._softmax(rows, 1, False)[0], aten._log_softmax(rows, 0, False)[0],
        aten._native_batch_norm_legit_no_training(rows, x[:2], x[2:4], ones, ones, 0.1, 0.1)[0],
        aten.index(rows, [index]), aten._unsafe_index(rows, [index]), aten.alias(rows * 2),
        aten._weight_norm(rows + 0.5, x[4:8].view(4, 1), 0), rows.t().contiguous() * x[:4],
        rows.clone().copy_(x[:2]), aten.fill(rows, x[0]), (rows * 2).zero_(),
        aten.norm(rows, 2, [1]), aten.frobenius_norm(rows, [1]), aten.max_pool1d(line, [2]),
        aten.max_pool2d(image, [2, 1]), aten.max_pool3d(cube, [1, 2, 2]), F.nll_loss(rows, index),
        aten.reflection_pad1d(line, [1, 2]), aten.replication_pad1d(line, [1, 2]),
        aten.reflection_pad2d(image, [1, 0, 0, 1]), aten.replication_pad2d(image, [1, 0, 0, 2]),
        aten.reflection_pad3d(cube, [1] * 6), aten.replication_pad3d(cube, [1] * 6),
        *(F.interpolate(y, scale_factor=2.0) for y in (line, image, cube)),
        aten.select_copy(rows, 0, 1), aten.slice_copy(rows, 0, 1, 3),
        torch.meshgrid(x[:2], x[2:5], indexing="ij")[1] * x[:3],
        F.scaled_dot_product_attention(image, image, image, is_causal=True),
    )  # fmt: skip


@pytest.mark.slow
def test_operators_that_pytorchs_samples_do_not_reach():
    x = torch.tensor(EDGES, dtype=torch.float64, requires_grad=True)
    check_gradients(spelled_as_in_archives, [x])


def products(x):
    rows, index = x[:8].view(2, 4), torch.tensor([0, 1, 1, 1, 2, 2, 0, 3])
    return (
        x[4:9].prod(), x[1:6].prod(), rows.prod(0), x[:9].cumprod(0), x[3:9].flip(0).cumprod(0),
        *(x[:4].scatter_reduce(0, index, x[:8], kind) for kind in ("prod", "amax")),
        x[:4].index_reduce(0, index, x[:8], "amin", include_self=False),
    )  # fmt: skip


def saturated(x):
    p = x.sigmoid()
    return (
        F.binary_cross_entropy(p, (x < 1).double()), p.logit(0.1), x.abs().xlogy(p.flip(0)),
        F.binary_cross_entropy_with_logits(x, p.flip(0), pos_weight=torch.tensor(2.0).double()),
    )  # fmt: skip


def test_second_derivatives_where_a_formula_has_a_kink_that_its_function_lacks():
    def program(x):
        zeros = torch.zeros_like(x)
        losses = (F.smooth_l1_loss, F.huber_loss, F.binary_cross_entropy_with_logits)
        total = sum([loss(x, zeros) for loss in losses]) + torch.logaddexp2(x, zeros).sum()
        return torch.autograd.grad(total, x, create_graph=True)[0]

    check_gradients(program, [torch.tensor(EDGES[:9], dtype=torch.float64, requires_grad=True)])


@pytest.mark.slow
@pytest.mark.parametrize("program", [kinks, ties, products, saturated])
def test_edges_are_eagers(program):
    x = torch.tensor(EDGES, dtype=torch.float64, requires_grad=True)
    compiled = lw.script(program)
    assert not lw.explain(compiled, x).fallbacks
    slopes = []
    for results in (compiled(x), program(x)):
        slopes.append([torch.autograd.grad(y.sum(), x, retain_graph=True) for y in results])
    torch.testing.assert_close(*slopes, equal_nan=True)


@pytest.mark.slow
@pytest.mark.parametrize("spread", [torch.broadcast_tensors, torch.atleast_2d])
@pytest.mark.parametrize("other", [(2, 3), (3,)])
def test_an_operand_that_is_handed_back_gets_its_gradient_once(spread, other):
    def program(x, y):
        a, b = spread(x.sin(), y.cos())
        return a * b, a * 2

    def writing(x, y):
        first = x + 1
        a, b = spread(first, y + 1)
        a[0] += y.sum()
        return first * b, a.exp()

    for function in (program, writing):
        check_gradients(function, leaves((2, 3), other))


def test_a_grid_on_the_border():
    def program(x, grid):
        return F.grid_sample(x, grid, padding_mode="border", align_corners=True)

    grid = torch.tensor([[[[[0.5, 1.0, -1.0]]]]], dtype=torch.float64, requires_grad=True)
    check_gradients(program, [*leaves((1, 1, 2, 2, 2)), grid])


def test_a_quantile_is_left_to_torch():
    def program(x, q):
        return x.quantile(q, dim=-1, interpolation="midpoint")

    q = torch.tensor([0.2, 0.7], dtype=torch.float64, requires_grad=True)
    check_gradients(program, [*leaves((3, 5)), q], native=False)


@pytest.mark.parametrize("order", [-0.5, 2])
def test_a_norm_with_a_zero_element(order):
    def program(x):
        return x.norm(order) + torch.linalg.vector_norm(x, order)

    check_gradients(program, [torch.tensor([0.0, 1.0, -2.0], requires_grad=True)], native=order > 0)


def test_a_spectral_norm_trains():
    layer = nn.utils.parametrizations.spectral_norm(nn.Linear(3, 4)).double()
    check_gradients(layer, leaves((2, 3)))

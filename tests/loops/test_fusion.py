import pytest
import torch
import torch.nn.functional as F
from compiled_calls import agree
from torch import randn

import lampwork as lw


def report_on(function, *args):
    return lw.explain(agree(function, args), *args)


def chain(x, bias):
    return ((x + bias).tanh() * 2).t().relu()


def row_norm(x, weight):
    return F.layer_norm(x.exp(), [x.size(-1)], weight).softmax(-1)


def rotate_halves(x, y):
    half = x.size(-1) // 2
    return x * y + torch.cat([-x[..., half:], x[..., :half]], -1).sin()


def two_updates(a, b):
    a.mul_(0.5).add_(b)
    return b.sub_(a * a)


def assemble_columns(x):
    out = torch.zeros_like(x)
    out[:, :2] = x[:, 2:].exp()
    out[:, 3] = x[:, 0] + x[:, 1]
    return out.clamp_(0, 2)


def pair_forces(p):
    delta = p[:, None] - p
    return (delta / ((delta * delta).sum(-1, keepdim=True) + 1)).sum(1)


def sibling_sums(x, y):
    p = x.sigmoid()
    return (p * y).sum(1) / (p.sum(1) + y.amax(1))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (chain, [(33, 19), (19,)]),
        (row_norm, [(7, 77), (77,)]),
        (rotate_halves, [(5, 3, 22), (3, 22)]),
        (two_updates, [(131,), (131,)]),
        (assemble_columns, [(67, 4)]),
        (sibling_sums, [(9, 150), (9, 150)]),
    ],
)
def test_is_one_kernel_with_no_temporaries(function, shapes):
    report = report_on(function, *map(randn, shapes))
    assert (len(report.kernels), report.temporary_bytes) == (1, 0)


def test_pairs_are_never_stored():
    assert report_on(pair_forces, randn(101, 3)).temporary_bytes < 101 * 101


def test_a_cat_of_unequal_parts_is_written_into_place():
    report = report_on(lambda x, y: torch.cat([x, y]).abs().log1p(), randn(70), randn(31))
    assert (len(report.kernels), report.temporary_bytes) == (2, 0)


def test_a_reduction_of_columns_is_not_fused_into_a_transposition():
    report = report_on(lambda x: x.t().softmax(1), randn(400, 300))
    assert any("reduces columns" in kernel.unfused for kernel in report.kernels)


def test_a_costly_broadcast_is_computed_once():
    report = report_on(lambda x, y: x.exp().sin() * y, randn(9, 40), randn(50, 9, 40))
    assert "costs more to repeat" in report.kernels[0].unfused


def test_a_read_does_not_move_past_a_write():
    def program(x):
        before = x.flip(0) * 2
        x.add_(1)
        return before + x

    assert "overwrit" in report_on(program, randn(50)).kernels[0].unfused


def test_a_few_gathered_elements_do_not_store_the_rest():
    def program(logits, target):
        return logits.log_softmax(-1).gather(1, target[:, None])

    report = report_on(program, randn(9, 501), torch.randint(501, (9,)))
    assert report.temporary_bytes < 9 * 501


def test_a_stencil_step_is_fused_in_a_loop():
    def program(u):
        for _ in range(9):
            following = torch.zeros_like(u)
            following[1:-1, 1:-1] = (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]) / 4
            u = following
        return u

    assert report_on(program, randn(40, 45)).temporary_bytes <= 40 * 45 * 4


def test_the_parts_of_a_cut_kernel_are_scheduled_apart():
    x = randn(27).as_strided((1, 3, 9), (3, 1, 3))
    agree(lambda x: F.avg_pool1d(x, 3, 1, 1, True, False), (x,))


def test_the_arena_is_reused():
    def program(x, w):
        for _ in range(4):
            x = (x @ w).tanh()
        return x.sum(0)

    assert report_on(program, randn(8, 64), randn(64, 64) / 8).temporary_bytes <= 3 * 8 * 64 * 4


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(5, 6, 210, 16), (1, 1, 1201, 8)])
def test_attention_scores_are_made_a_slice_at_a_time(shape):
    def program(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    scores = 4 * shape[0] * shape[1] * shape[2] ** 2
    assert report_on(program, *(randn(shape) for _ in range(3))).temporary_bytes < scores


def test_a_sum_is_rounded_once_however_many_kernels_pick_from_it():
    def program(x, table):
        return table[x.sum(1)[:2].abs().long()]

    report = report_on(program, randn(40, 50), randn(100))
    assert sum("sum(" in kernel.loops for kernel in report.kernels) == 1


def test_a_clamped_index_is_not_checked():
    report = report_on(lambda x, i: x[i.clamp(0, 49)], randn(50), torch.randint(-99, 99, (70,)))
    assert all("min(k" not in kernel.loops for kernel in report.kernels)


def test_a_delayed_write_sees_this_step_of_its_loop():
    def program(total, h, steps: int):
        for i in range(steps):
            total.add_(h * i)
            h = h.flip(0) + 1
        return h

    agree(program, (randn(20), randn(20), 9), (randn(20), randn(20), 7))


def test_a_table_that_needs_no_argument_is_computed_when_compiling():
    report = report_on(lambda x: x * (torch.arange(50) / 7).sin().square(), randn(3, 50))
    assert all("sin" not in kernel.loops for kernel in report.kernels)


@pytest.mark.slow
def test_weights_are_packed_before_a_loop_unless_it_changes_them():
    def program(h, w, decay: bool):
        for _ in range(9):
            h = (h @ w.t()).tanh()
            if decay:
                w.mul_(0.5)
        return h

    for decay in (False, True):
        loops = report_on(program, randn(40, 48), randn(48, 48) / 9, decay).loops
        assert ("arg1[" in loops.partition("while")[2]) == decay


def test_a_row_picked_at_run_time_may_be_any_of_them():
    def program(x, index):
        rows = x.unbind(0)
        return rows[int(index)] is rows[0]

    agree(program, (randn(30, 2), torch.tensor(0)), (randn(30, 2), torch.tensor(3)), native=None)


def cross_of_scaled(a, b):
    return torch.linalg.cross(a.exp() * 2, b)


def pairs_of_rows(x):
    return (x.sin() + x[:, :1]).reshape(-1, 40) * 2


@pytest.mark.parametrize(
    ("function", "args"),
    [(cross_of_scaled, (randn(100, 3), randn(100, 3))), (pairs_of_rows, (randn(6, 10, 40),))],
)
def test_records_and_reshapes_are_fused(function, args):
    assert len(report_on(function, *args).kernels) == 1


@pytest.mark.slow
@pytest.mark.parametrize("share", [0, 0.1, 0.5, 1])
def test_a_mask_is_compressed_at_every_length(share):
    def picked(x, mask):
        return x[mask], mask.nonzero()

    lengths = (*range(14, 20), 0, 1, 3, 32, 1000)
    agree(picked, *((randn(n), torch.rand(n) < share) for n in lengths))

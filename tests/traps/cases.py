"""Small programs that tensor compilers tend to get wrong.

The lambdas given to `case` build the arguments of successive calls to one compiled program.
"""

import torch
import torch.nn.functional as F
from conformance.jobs import BACKWARD
from torch import Tensor, nn, randn, tensor
from traps.kit import (
    INF,
    NAN,
    REPEATS,
    SPECIALS,
    Compiler,
    Observations,
    Raises,
    case,
    outcome,
    pairs,
    scenario,
    tiled,
)

# Mutation through views and aliases


@case(lambda: (randn(4, 9),), lambda: (randn(9, 4).t(),))
def write_through_ops_that_may_or_may_not_copy(x: Tensor):
    before = x * 2 + 1
    x.reshape(-1)[1] = 5.0
    x.contiguous()[2].mul_(3)
    x.detach()[3].neg_()
    return before, x * 2 + 1


@case(lambda: (randn(5, 7),))
def zero_and_fill_reach_earlier_views(x: Tensor):
    y = x.exp() + 1
    row, column = y[1], y[:, 2]
    total = row.sum()
    column.zero_()
    y[:, 4:].fill_(-3.0)
    return row * 2 + total, y


@case(
    lambda: (randn(40), randn(40)),
    lambda: (x := randn(40), x),
    lambda: ((x := randn(50))[:40], x[10:]),
)
def arguments_start_to_alias_each_other(a: Tensor, b: Tensor):
    early = b * 3 - 1
    a.add_(4).relu_()
    return early + b * a


@case(lambda: (randn(70), randn(5)), lambda: (randn(6, 70), randn(6, 5)))
def shift_in_place_from_a_clone(history: Tensor, fresh: Tensor):
    history[..., 5:] = history[..., :-5].clone()
    history[..., :5] = fresh
    return history.sum(-1)


@case(lambda: (randn(9, 9),))
def in_place_update_reads_its_own_transpose(x: Tensor):
    x.copy_(x * 0.5 + x.t() * 2)
    return x + 1


@case(lambda: (randn(19), True), lambda: (randn(19), False))
def branch_decides_which_tensor_is_mutated(x: Tensor, pick: bool):
    y = x * 2
    target = x if pick else y
    target.add_(10)
    return x * y + 1


@case(lambda: (randn(6, 8), 6), lambda: (randn(6, 8), 0), lambda: (randn(6, 8), 1))
def loop_rereads_a_tensor_it_mutates_through_a_view(x: Tensor, steps: int):
    total = torch.zeros_like(x[0])
    for i in range(steps):
        total = total + x.sum(0) * 0.5
        x[i].mul_(-1)
    return total


@case(lambda: (randn(7, 5),))
def equal_constants_rotate_through_a_loop(rows: Tensor):
    old, new = torch.ones(5), torch.ones(5)
    for row in rows:
        old, new = new, old
        new[:] += row
    return old - new


@case(lambda: (randn(11),))
def two_names_for_one_list(x: Tensor):
    items = [x + 1, x + 2]
    same, copied = items, items[:]
    same.append(items[0])
    same[2].mul_(2)
    same[1] = x * 0
    return torch.stack(items), torch.stack(copied)


@case(lambda: (randn(21),))
def augmented_assignment_mutates_but_plain_rebinds(x: Tensor):
    y = x
    y += 1
    z = y
    y = y * 2
    y -= z
    return y, z


@case(lambda: (randn(6, 3), tensor([1, 1, 4, 1, 0, 4]), randn(6, 3)))
def repeated_indices_accumulate_only_when_asked(x: Tensor, index: Tensor, update: Tensor):
    once = x.clone()
    once[index] += 1.0
    return once, x.index_add(0, index, update * 2)


# Merged expressions, folded constants and identity


@case(lambda: (randn(33),))
def equal_expressions_stay_separate_tensors(x: Tensor):
    a, b, c = x.sin() + 1, x.sin() + 1, x.sin() + 1
    a.mul_(2)
    return a, b, c


@case(lambda: (randn(33),))
def arithmetic_no_ops_return_new_tensors(x: Tensor):
    kept = x * 1
    x.add_(1)
    return kept, x + 0, x / 1, x.clone(), torch.cat([x])


@case(lambda: (randn(3),))
def returned_constants_are_fresh_on_every_call(x: Tensor):
    return x * 2 + 1, torch.ones(3) * 2, torch.tensor([1.0, 2.0]), torch.arange(4)[1:]


@case(lambda: (randn(4, 6),))
def returned_views_alias_what_eager_aliases(x: Tensor):
    y = x.tanh() * 2
    return x[1:3], x.float(), y, y.t(), y[0]


@case(lambda: (x := randn(5), x), lambda: (randn(5), randn(5)))
def identity_of_detach_and_of_arguments(x: Tensor, y: Tensor):
    return x is y, x.detach() is x, x.contiguous() is x, x.clone() is x


@case(lambda: (randn(4, 17),))
def random_draws_are_neither_merged_nor_redrawn(x: Tensor):
    noise = torch.rand_like(x[0])
    return torch.rand_like(x) - torch.rand_like(x), x * 0 + noise


# Types


@case(
    lambda: (randn(19), tensor(1.5, dtype=torch.float64)),
    lambda: (randn(19), tensor([1.5], dtype=torch.float64)),
    lambda: (torch.arange(19, dtype=torch.int32), tensor(3)),
    lambda: (torch.arange(19, dtype=torch.int32), tensor(1.5, dtype=torch.float64)),
)
def zero_dim_tensors_promote_weakly(x: Tensor, scale: Tensor):
    return x * scale + scale


@case(lambda: (torch.arange(-9, 10),), lambda: (torch.arange(19) % 3 == 0,))
def neutral_scalars_still_promote(x: Tensor):
    return (x + 0.0) * 2, (x * 1.0) + 1, (x / 1) * 3, (x + 0) * 1


@case(lambda: pairs([0, 1], [0, 1], torch.bool))
def bool_arithmetic_is_logical_until_promoted(a: Tensor, b: Tensor):
    return (a + b).float() * 2, a * 2 + b * -3, (a ^ ~b).sum()


@case(lambda: pairs([0, 3, 130, 255], [1, 128, 250], torch.uint8))
def uint8_wraps_at_every_step(a: Tensor, b: Tensor):
    return (a + b) // 2, (a - b).float() * 0.5, a * b > 100, (a + b).sum()


@case(
    lambda: (randn(35) * 9, randn(1)),
    lambda: (randn(35) * 9, tensor([1])),
    lambda: (randn(35) * 9, tensor([True])),
    lambda: (randn(35) * 9, randn(1).double()),
)
def type_as_follows_the_other_argument(x: Tensor, like: Tensor):
    return (x * 0.5).type_as(like) * 2


@case(lambda: (tiled([1.0004, 2049.0, 70000.0, 1e-9, -0.3]),), tol=(0, 0))
def explicit_half_round_trips_round(x: Tensor):
    return x.half().float() - x, x.to(torch.bfloat16).float() - x


@case(lambda: (tiled([2**53 + 1, -(2**60) - 7, 2**31, 16777217]),))
def int64_never_passes_through_floats(x: Tensor):
    return (x + 2) // 3, (x - 1) % 1000, x + 1 > x, x.clamp(min=16777217) - 1


# Division


@case(
    lambda: pairs([-7, -6, 0, 5, 7], [-3, -1, 2, 7]),
    lambda: pairs([-7.5, -6.0, 0.0, 5.25], [-2.0, 0.5, 4.0]),
)
def division_and_remainder_signs(a: Tensor, b: Tensor):
    return a // b + 1, a % b + 1, torch.fmod(a, b) + 1, torch.div(a, b, rounding_mode="trunc") + 1


@case(lambda: (tiled([-7.5, -0.25, 3.0, 9.5]),), lambda: (tiled([-7, -1, 3, 9]),))
def augmented_modulo_takes_the_sign_of_the_divisor(x: Tensor):
    y = x * 2
    y %= 4
    return y


@case(
    lambda: pairs([5, -8], [3, 2]),
    Raises(lambda: pairs([5, -8], [3, 0])),
    lambda: pairs([5.0, -8.0, 0.0], [3.0, 0.0, -0.0]),
)
def division_by_zero_raises_only_for_integers(a: Tensor, b: Tensor):
    return (a + a) // b + 1


# NaN, infinity and signed zero


@case(lambda: pairs(SPECIALS, SPECIALS), lambda: pairs(SPECIALS, SPECIALS, torch.float64))
def nan_and_inf_survive_max_min_relu_clamp(a: Tensor, b: Tensor):
    return torch.maximum(a, b) * 2, torch.minimum(a, b) * 2, a.relu() * 2, a.clamp(max=1.0) * 0.5


@case(lambda: (tiled(SPECIALS),))
def algebraic_identities_fail_on_nan_and_inf(x: Tensor):
    return x * 0 + 1, x - x + 1, x / x + 1, (x == x) & (x <= x), ~(x > 0)


@case(lambda: (tiled([0.0, -0.0, -0.25, 2.0]),), signed_zero=True)
def sign_of_zero_is_kept(x: Tensor):
    return -x * 2, (x + 0.0) * 2, 1 / (x * 3), x.ceil() * 2, x.abs() * -1


@case(
    lambda: (randn(5, 37).round(),),
    lambda: (tiled([1, 3, NAN, 3, -INF, NAN, 0], 185).view(5, 37),),
    lambda: (torch.full((5, 37), -INF),),
)
def argmax_takes_the_first_tie_or_nan(x: Tensor):
    y = x * 2
    return y.argmax(1), y.argmin(0), y.t().argmax(), y.amax(1)


@case(lambda: (randn(3, 21) * 1e4, tensor([[True], [False], [False]]) | (randn(3, 21) > 0.5)))
def softmax_of_huge_logits_and_fully_masked_rows(x: Tensor, hidden: Tensor):
    x = x.masked_fill(hidden, float("-inf"))
    return x.softmax(-1), x.log_softmax(-1), x.logsumexp(-1)


# Accuracy


@case(lambda: (torch.full((3_000_001,), 0.1),), tol=(1e-4, 0))
def long_sums_do_not_drift(x: Tensor):
    return (x * 3).sum(), (x + 1).mean()


@case(lambda: (randn(4, 300) + 3000,), tol=(5e-3, 5e-3))
def variance_of_data_far_from_zero(x: Tensor):
    return x.var(-1), x.std(), F.layer_norm(x, [300])


@case(lambda: (tiled([-1e30, -200, -60, -1e-6, 1e-20, 3e-4, 25, 88, 1e30]),), tol=(1e-5, 1e-35))
def activations_at_extreme_inputs(x: Tensor):
    return x.tanh() * 2, x.sigmoid() * 2, x.exp() * 0.5, x.expm1() * 0.5, F.softplus(x) * 2


# Shapes and layouts


@case(*[lambda n=n: (torch.rand(3, n) + 1,) for n in (1, 7, 16, 17, 65)])
def vector_tails_do_not_leak_into_reductions(x: Tensor):
    return (x + 1).amin(1), (-x).amax(1), x.exp().sum(1), (x > 0.5).all(1)


@case(lambda: (randn(3, 5),), lambda: (randn(0, 5),), lambda: (randn(3, 0),))
def empty_dimensions_reduce_to_neutral_values(x: Tensor):
    y = x * 2 + 1
    return y, y.sum(0), y.mean(1), y.prod(), y @ y.t()


@case(
    lambda: (randn(6, 6), randn(6, 6)),
    lambda: (randn(6, 1), randn(6, 6)),
    lambda: (randn(6, 1), randn(6)),
    Raises(lambda: (randn(6, 6), randn(6, 3))),
)
def broadcast_pattern_changes_between_calls(a: Tensor, b: Tensor):
    small = a.abs() + 1
    return small, small * b - 1


@case(
    lambda: (randn(8, 8),),
    lambda: (randn(8, 8).t(),),
    lambda: (randn(8).expand(8, 8),),
    lambda: (randn(17, 17)[1::2, 3:11],),
    lambda: (randn(65)[1:].view(8, 8),),
)
def same_shape_arrives_with_other_strides(x: Tensor):
    return (x * 2 + torch.arange(8)).relu(), (x * x).sum(1)


@case(
    lambda: (randn(2, 3, 4, 5), randn(3, 1, 1)),
    lambda: (randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last), randn(3, 1, 1)),
    strides=True,
)
def channels_last_input_gives_channels_last_output(x: Tensor, bias: Tensor):
    y = (x + bias).relu()
    return y, y.flatten(1) * 2


@case(
    lambda: (randn(2, 3), randn(2, 4)),
    lambda: (torch.arange(6).view(2, 3), randn(2, 4).double()),
    lambda: (randn(2, 0).double(), randn(2, 4)),
    lambda: (randn(0), randn(2, 4)),
)
def cat_of_mixed_dtypes_and_empty_tensors(a: Tensor, b: Tensor):
    return torch.cat([a * 2, b + 1], dim=1) * 3


@case(
    lambda: (randn(5, 4), 0.5, 0),
    lambda: (randn(5, 4), 1.0, 0),
    lambda: (randn(5, 4), 0.0, 1),
    lambda: (randn(5, 4), 0.25, -2),
)
def scalar_arguments_change_between_calls(x: Tensor, limit: float, dim: int):
    return (x.clamp(-limit, limit) * (limit + 1)).sum(dim)


@case(lambda: (tiled([1.0, -1.0, 2.0], 12),), lambda: (randn(12),), lambda: (-torch.ones(12),))
def shapes_and_branches_that_depend_on_values(x: Tensor):
    positive = x[x > 0]
    if positive.numel() == 0:
        return x * float(x.max())
    return positive / positive.size(0) + int(x.argmax())


# Errors


@case(
    lambda: (randn(5, 3), tensor([0, 4, 2])),
    Raises(lambda: (randn(5, 3), tensor([0, 5, 2]))),
    Raises(lambda: (randn(5, 3), tensor([0, -1, 2]))),
    lambda: (randn(5, 3), tensor([3, 3, 1])),
)
def embedding_rejects_large_and_negative_indices(table: Tensor, ids: Tensor):
    return F.embedding(ids, table) * 2 + 1


@case(lambda: (randn(4, 3), 1), lambda: (randn(4, 3), -4), Raises(lambda: (randn(4, 3), 4)))
def mutation_before_a_bad_index_stays_and_after_does_not(x: Tensor, i: int):
    x.add_(1)
    row = x[i] * 2
    x.mul_(3)
    return row


@case(lambda: (randn(2, 3), 0), lambda: (randn(2, 3), 1), Raises(lambda: (randn(2, 3), 2)))
def errors_in_untaken_branches_stay_silent(x: Tensor, mode: int):
    if mode == 2:
        x = x + torch.ones(2, 2) @ torch.ones(3, 3)
    if x.size(0) > 5:
        x = x[5].view(7, 7)
    return x * (6 // mode) if mode > 0 else x + 1


# Python semantics


@case(lambda: (randn(9), 8, -1, -3), lambda: (randn(9), 2, 2, 1), lambda: (randn(9), -1, -8, -2))
def negative_ranges_and_clamped_slices(x: Tensor, start: int, stop: int, step: int):
    total = torch.zeros_like(x[0])
    for i in range(start, stop, step):
        total = total * 2 + x[i]
    return total, x[start:100] + 1, x[-100:stop] + 1, start // step, stop % step


@case(lambda: (randn(4), None, 9), lambda: (randn(4), randn(4), 2), lambda: (randn(4), None, 0))
def and_or_short_circuit(x: Tensor, mask: Tensor | None, i: int):
    inside = i < x.size(0) and bool(x[i] > 0)
    touched = mask is None or bool(x.add_(mask).sum() > 0)
    return inside, touched, x * 2


@case(*[lambda limit=limit: (torch.arange(12.0), limit) for limit in (-1.0, 7.0, 1000.0)])
def break_continue_and_early_return(x: Tensor, limit: float):
    total = x[0] * 0
    for i in range(x.size(0)):
        if i % 3 == 1:
            continue
        total = total + x[i]
        if float(total) > limit:
            return total, i
        if i >= 9:
            break
    return -total, -1


@case(lambda: (randn(3), 2.5, 3), lambda: (randn(3), -3.5, 2))
def python_numbers_keep_python_types(x: Tensor, value: float, n: int):
    return x * round(value), torch.arange(3) * n**2, int(value), n / 2, value // 2


# Module state


@case(lambda: (randn(6),), lambda: (randn(6),))
class attributes_and_buffers_carry_over_between_calls(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.calls = 0
        self.register_buffer("level", torch.zeros(6))

    def forward(self, x: Tensor):
        self.calls += 1
        before = self.level + 0
        self.level.mul_(0.5).add_(x)
        return before, self.level * self.calls


@scenario(needs_state=True)
def weights_changed_after_compiling_are_seen(script: Compiler) -> Observations:
    def build() -> nn.Module:
        return nn.Sequential(nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4), nn.ReLU(), nn.Linear(6, 3))

    call, net = script(build().eval(), lambda: (randn(2, 2, 8),))
    changes = {
        "nothing": lambda: None,
        "mul_": lambda: [p.mul_(1.5) for p in net.parameters()],
        "load_state_dict": lambda: net.load_state_dict(build().state_dict()),
    }
    with torch.no_grad():
        for name, change in changes.items():
            change()
            yield f"after {name}", [call(randn(2, 2, 8)) for _ in range(REPEATS)]


@scenario(needs_state=True)
def weights_changed_through_data_are_seen(script: Compiler) -> Observations:
    """A write through `.data` leaves the parameter's version counter as it was."""
    layers = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4)).eval()
    call, net = script(layers, lambda: (randn(2, 16),))
    with torch.no_grad():
        for step in range(2):
            yield f"after {step} updates", [call(randn(2, 16)) for _ in range(REPEATS)]
            for parameter in net.parameters():
                parameter.data.add_(0.25)


@scenario(needs_state=True)
def train_and_eval_switch_after_compiling(script: Compiler) -> Observations:
    layers = nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Dropout(0.5))
    call, net = script(layers, lambda: (randn(8, 4),))
    with torch.no_grad():
        for training in (False, True, False):
            net.train(training)
            yield f"training={training}", [call(randn(8, 4)) for _ in range(REPEATS)]
            yield "state", dict(net.state_dict())


# Gradients


@scenario(BACKWARD)
def gradients_flow_through_in_place_ops_on_views(script: Compiler) -> Observations:
    def program(x: Tensor, w: Tensor):
        y = x * w
        y[0].zero_()
        y[:, 1:3].mul_(3)
        return (y.relu_() + x.detach() * w).sum()

    compiled = script(program, lambda: (randn(4, 5), randn(5))).call
    for needs_grad in [False] * REPEATS + [True] * REPEATS:
        x, w = randn(4, 5, requires_grad=needs_grad), randn(5, requires_grad=needs_grad)
        loss = compiled(x, w)
        yield "loss", loss
        if needs_grad:
            yield "gradients", torch.autograd.grad(loss, (x, w))


@scenario(BACKWARD)
def backward_notices_a_saved_input_was_overwritten(script: Compiler) -> Observations:
    def program(x: Tensor, w: Tensor):
        return (x * w + 1).sum()

    compiled = script(program, lambda: (randn(9), randn(9))).call
    for _ in range(REPEATS):
        x, w = randn(9), randn(9, requires_grad=True)
        expected = x.clone()
        loss = compiled(x, w)
        x.add_(1)
        refused = outcome(loss.backward) is not None
        yield "backward refuses, or uses the old values", refused or torch.equal(w.grad, expected)

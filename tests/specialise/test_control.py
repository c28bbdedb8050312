import pytest
import torch
from compiled_calls import agree, watching

import lampwork as lw

UP, DOWN = torch.arange(1.0, 7).view(2, 3), -torch.arange(1.0, 7).view(2, 3)


def test_branches_may_return_different_types():
    def inner(x):
        if x.sum() > 0:
            return x.long()
        return x[0]

    def f(x):
        items = [inner(x) * 2]
        if x.max() > 5:
            return None, items
        items.append(items[0] + 1)
        return "small", items

    agree(f, [UP], [DOWN], [UP / 2])


def test_branches_may_lay_a_tensor_out_differently():
    def f(x):
        y = x.t() if x.sum() > 0 else x * 2
        y.reshape(-1).add_(1)
        return y * 2, y.is_contiguous()

    agree(f, [UP], [DOWN])


def test_a_loop_decided_by_data_may_start_from_another_type():
    def f(x, y):
        total, last = 0, None
        while x.sum() > 1:
            x = (x * 0.5).contiguous()
            total, last = total + x, x
        for _ in range(int(y.sum())):
            y = y.flatten() * 0.5
        return total, last, y

    agree(f, [UP.t(), UP], [DOWN.t(), UP], [UP.t(), DOWN], [DOWN.t(), DOWN])


def test_a_nest_of_loops_carries_sizes_numbers_and_a_way_out():
    def f(x, steps):
        row, total = x[0] * 1, 0
        for i in range(int(steps)):
            for j in range(i):
                for k in range(j % 3):
                    if row.sum() > 40:
                        row = row[1:]
                        continue
                    row, total = torch.cat([row, row[:1]]), total + k
                    if total > 9:
                        return row, total
        return row * 2, -total

    agree(f, *([UP, torch.tensor(steps)] for steps in (0, 5, 15)))


def test_too_many_disagreeing_branches_are_interpreted():
    def f(x):
        for _ in range(6):
            x = x.double() if x.sum() > 0 else x.float()
            x = -x
        return x

    agree(f, [UP], [DOWN], native=None)


def test_a_tensor_that_is_unset_on_the_path_taken_may_leave_a_region(capsys):
    def f(x):
        if x.sum() > 0:
            return x.flatten(), x * 2
        print("on")
        return x, 1

    agree(f, [DOWN], [UP], [DOWN], native=False)


def test_two_names_for_one_tensor_stay_one_after_a_branch():
    def f(x):
        a = b = x[0] if x.sum() > 0 else x[1]
        if x.max() > 3:
            a = b = x[1]
        return a, b

    a, b = lw.script(f)(UP)
    assert a is b


def test_a_list_keeps_the_sizes_of_a_row_whose_stride_is_odd():
    def f(x, wide):
        items = [x, x[:1, :2].clone()]
        for _ in range(int(x[0, 0])):
            items.append(wide[:1, :4])
        return items[-1] * 1

    agree(f, [UP, torch.arange(18.0).view(2, 9)])


def test_a_list_made_inside_a_loop_may_widen():
    def f(x, n):
        total = x.sum()
        for _ in range(n):
            items = [x[0]]
            if total > 0:
                items.append(x[1])
            total = total - items[-1].sum()
            items.append(x[0, :2])
            total = total + items[-1].sum()
        return total

    agree(f, [UP, 40])


def test_an_index_checked_inside_a_loop_is_not_hoisted_out_of_it():
    def f(x, y, place, steps):
        k, total = int(place), x.sum()
        for _ in range(int(steps)):
            total = total + x[k].sum() * y[k].sum()
        return total

    agree(f, *([UP, DOWN, torch.tensor(k), torch.tensor(n)] for k, n in ((9, 0), (1, 2), (9, 1))))


def test_a_loop_left_to_the_interpreter_is_reported():
    def f(x, steps):
        for i in range(int(steps)):
            x = x.cumsum(i % 2)
        return x

    agree(f, [UP, torch.tensor(3)], native=False)


def test_elementwise_operators_write_into_out():
    def f(x, y):
        return torch.mul(x, y, out=y) is y, torch.tanh(x[0], out=x[1])

    agree(f, [UP, DOWN])
    agree(lambda x, out: torch.add(x, 1, out=out), [UP, torch.empty(0)], native=False)


def test_shapes_that_depend_on_data_are_compared_natively():
    agree(lambda x: (x[x > 2].shape == x[x < 5].shape, x[x > 0].shape != (6,)), [UP], [DOWN])


NUMBERS = [0, 3, -1, 2**31, 2**62, -(2**63), 2**63 - 1, 2**63, 2.5, -0.0, 1e308, -8.0, True]


@pytest.mark.slow
@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: a + b,
        lambda a, b: a * b - 1,
        lambda a, b: (a // b, a % b),
        lambda a, b: (abs(a), -b),
        lambda a, b: (a << 3, ~b),
        lambda a, b: (a**3, abs(b) ** 0.5),
        lambda a, b: (a**0.5, b**-1),
        lambda a, b: (a < b, a == b, max(a, b)),
    ],
)
def test_numbers_follow_python(function):
    pairs = [[a, b] for a in NUMBERS for b in NUMBERS if type(a) is type(b) or a == 3 or b == 2.5]
    agree(function, *pairs, native=None)


def test_an_int_and_a_float_are_compared_exactly():
    def f(n, x):
        return int(n) == float(x), int(n) > float(x), float(x) >= int(n)

    pairs = [
        (2**53 + 1, 2.0**53),
        (2**53, 2.0**53),
        (2**63 - 1, 2.0**63),
        (-(2**60) - 1, -(2.0**60)),
    ]
    agree(f, *([torch.tensor(n), torch.tensor(x, dtype=torch.float64)] for n, x in pairs))


def test_an_int_made_from_data_never_wraps():
    def f(x):
        return int(x[0]) + int(x[1])

    compiled = lw.script(f)
    with watching() as variants:
        assert compiled(torch.tensor([2**63 - 2, 1])) == 2**63 - 1
    assert not variants[0].refusal
    with pytest.raises(OverflowError, match="64 bits"):
        compiled(torch.tensor([2**63 - 1025, 1025]))


def test_a_number_made_only_on_a_way_out_is_computed_for_every_path():
    def from_a_loop(x, start, scale, leaves):
        for step in range(start, 5):
            gap = scale - scale
            if leaves:
                return step, gap, scale, x
        return start, scale, scale, x

    def after_a_loop(x, start, scale, leaves):
        for step in range(start, 5):
            if x[0, 0] > step + 3:
                return x * 1 + 0, scale * 3, x.size(1) + start
        return x + 0, scale * 3, x.size(1) + start

    def after_a_branch(x, start, scale, leaves):
        if x.sum() > 0:
            if x[0, 0] > 5:
                return x * 1 + 0, scale * 3, x.size(1) + start
            x = x + 1
        return x + 0, scale * 3, x.size(1) + start

    calls = [[UP, 1, -1.25, False], [UP[:, :2], -2, 0.75, True], [DOWN, 0, 0.5, True]]
    for function in (from_a_loop, after_a_loop, after_a_branch):
        agree(function, *calls, [UP * 9, 2, 1.5, True])

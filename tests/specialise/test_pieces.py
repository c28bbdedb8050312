"""Programs that take a tensor apart do not compile again for each number of pieces."""

import pytest
import torch
from compiled_calls import agree, assert_same, outcome, watching

import lampwork as lw


def streamed(x):
    total = x[0] * 0
    for piece in x.split(4):
        piece.mul_(2)
        total = total * 0.5 + piece.sum(0)
    return total, torch.split(x, 3, dim=0)[-1]


def by_rows(x):
    rows = x.T.unbind(1)
    return sum(row * row for row in rows), torch.stack(list(x)), len(rows)


def backwards(x):
    total = x[0] * 0
    for i, row in zip(reversed(range(len(x))), reversed(x), strict=False):
        total = total * 0.5 + row * i
    return total


def cropped(x):
    if len(x) > 50:
        x = x[-50:] + x[:50]
    return x[1:] if len(x) % 2 else x


@pytest.mark.parametrize("function", [streamed, by_rows, backwards, cropped])
def test_many_lengths_cost_three_compilations(function):
    compiled = lw.script(function)
    with watching() as variants:
        for length in range(5, 105, 3):
            x = torch.randint(-3, 4, (length, 3)).float()
            assert_same(outcome(compiled, [x]), outcome(function, [x]))
    assert len(set(variants)) <= 3 and not any(variant.refusal for variant in variants)


def test_pieces_that_are_returned_or_unpacked_are_a_tuple():
    def f(x):
        first, second = x.split(len(x) - 1)
        return x.split(2), first, second, x.unbind() + (1,)  # noqa: RUF005

    agree(f, *([torch.randn(length, 2)] for length in (3, 4, 7, 9)))


def test_data_may_decide_the_number_of_pieces():
    def f(x):
        return torch.stack([piece.sum() for piece in x[x > 0].split(2)])

    agree(f, *([torch.arange(5.0) - shift] for shift in (0, 1, 9)))


def from_the_end(x):
    rows, total = x.unbind(0), x[0]
    for row in reversed(rows[1:]):
        total = (total + row).tanh()
    return total + rows[-3::-2][0] * len(rows[2:-1:3])


def turned_round(x):
    outputs = []
    for row in x:
        outputs.append(row * len(outputs))
    kept = list(outputs)
    outputs.pop()
    return torch.stack(kept[::-1]), outputs[-4:9], kept[len(x) // 2 :: 2], outputs[5:2:-1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "is_tracked"), [(from_the_end, False), (from_the_end, True), (turned_round, False)]
)
def test_lists_of_any_length_are_sliced_natively(function, is_tracked):
    compiled = lw.script(function)
    with watching() as variants:
        for length in (20, 21, 25, *range(5, 19)):
            x = torch.randn(length, 2, requires_grad=is_tracked)
            got, want = compiled(x), function(x)
            assert_same(got, want)
            if is_tracked:
                assert_same(*(torch.autograd.grad(y.sum(), x) for y in (got, want)))
    assert len(set(variants)) <= 3
    assert all(not variant.refusal for variant in variants)


def identities(x):
    rows = x.unbind()
    return rows[0] is rows[0], rows[-1] is rows[len(x) - 1], rows[0] is rows[1]


def slope_by_a_piece(x):
    rows, total = x.unbind(), 0
    for row in rows:
        total = total + row.square().sum()
    return rows[1], total


@pytest.mark.slow
def test_a_piece_is_one_object_however_it_is_reached():
    agree(identities, *((torch.ones(n, 2),) for n in range(5, 9)), native=None)
    compiled = lw.script(slope_by_a_piece)
    for length in (5, 6, 7, 30):
        row, total = compiled(torch.ones(length, 2, requires_grad=True))
        assert_same(torch.autograd.grad(total, row)[0], torch.full((2,), 2.0))
